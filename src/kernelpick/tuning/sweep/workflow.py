"""The `sweep` command's steps: measure, fit and install."""

import math
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, compress
from pathlib import Path
from statistics import geometric_mean

from kernelpick.cache.files import replace_file
from kernelpick.heuristics.fitting.fit import LEAST_PROBLEMS
from kernelpick.heuristics.search.protocol import OK, REJECTING, Batch, Budget, Outcome, Space, key
from kernelpick.heuristics.search.replay import Replay
from kernelpick.heuristics.search.scouting import study_journal
from kernelpick.heuristics.search.strategies import search
from kernelpick.heuristics.storage import save_model
from kernelpick.jit.backend import INTERPRETER
from kernelpick.runtime.models import installed_path, origin_of, shipped_path
from kernelpick.tuning.dataset import Dataset, read_sweeps
from kernelpick.tuning.harness.cluster import Cluster, common_device, open_cluster
from kernelpick.tuning.harness.host import Host
from kernelpick.tuning.install import fit_model, install, install_winners, selector_of
from kernelpick.tuning.progress import showing_progress
from kernelpick.tuning.sweep.folder import MODEL, STUDY, Report, RunFolder
from kernelpick.tuning.sweep.options import SweepOptions, read_rows
from kernelpick.tuning.sweep.rejecting import Rejecter
from kernelpick.tuning.sweep.scheduler import Clock, Scheduler
from kernelpick.tuning.sweep.space import EngineSpace
from kernelpick.variants.engine import EngineSpec
from kernelpick.variants.errors import InputError, KernelpickError
from kernelpick.variants.problem import Problem
from kernelpick.variants.target import Target
from kernelpick.variants.template import Metadata

RETIMING = 0.05  # of the budget, kept for timing the winners again
LARGE_VARIANTS, LARGE_SECONDS = 8, 30  # for each large problem, beyond the budget
FACTS = ["shared_bytes", "registers", "spills"]

_Measure = Callable[[Sequence[Batch]], Iterable[list[Outcome]]]  # gives outcomes as soon as they are known


class SweepSession:
    """The devices that one engine's sweep holds."""

    def __init__(self, engine: EngineSpec, cluster: Cluster, options: SweepOptions) -> None:
        self._engine, self._cluster, self._options = engine, cluster, options
        device = common_device(cluster.devices)
        self.target = Target(**device["target"])
        self.origin = origin_of(engine, self.target.arch, device["name"], device["versions"])
        # What happens in the interpreter says nothing about a GPU.
        self.interpreted = device["name"] == INTERPRETER
        trusted = not self.interpreted or options.force
        self.installs_for = engine if options.install and trusted else None
        self.rejecter = Rejecter(engine, self.target, self.origin, self._checked, trusted=trusted)

    def space(self, problems: Sequence[Problem]) -> EngineSpace:
        """What a sweep of these problems searches. Any large problems that it adds come last."""
        large = self._added_problems()
        added = set(map(str, large))
        problems = [*(each for each in problems if str(each) not in added), *large]
        return EngineSpace(self._engine, problems, self.target, interpreted=self.interpreted)

    def sweep(self, space: EngineSpace, folder: RunFolder) -> Report:
        """Returns what is also written to the folder's result. Raises if nothing was timed."""
        result = self._measure(space, folder)
        self.rejecter.finish(space.bound, folder.outcomes)
        if not folder.outcomes:
            _check_applies(self._engine, space.bound, self.target)
        if not result["statuses"].get(OK):
            reason = next((each.reason for each in folder.outcomes if each.reason), None)
            cause = f"the first failure was: {reason}" if reason else "raise the budget"
            raise KernelpickError(f"nothing was timed in {folder.path}; {cause}")
        return result

    def _measure(self, space: EngineSpace, folder: RunFolder) -> Report:
        """Search, time the leaders on the large problems, and then time the winners again."""
        problems, budget = space.bound, self._options.budget
        folder.begin(space, self._options, self.origin, FACTS)
        earlier, resumed = folder.result(), len(folder.outcomes)
        if earlier and earlier["budget"] == budget and earlier["spent"] >= (1 - RETIMING) * budget:
            return earlier
        space.classify()  # which is not charged to the budget
        clock = Clock((1 - RETIMING) * budget, folder.spent, self._cluster.compilers)
        scheduler = Scheduler(space, self._cluster, self._options)

        def measure(batches: Sequence[Batch]) -> Iterator[list[Outcome]]:
            for found in scheduler.measure(batches, clock):
                yield found
                self.rejecter.note(problems, found)

        _search(space, measure, clock, folder, space.favourites())
        scheduler.cancel_compiles()
        if earlier and earlier["rows"] == len(folder.outcomes):
            return earlier
        fresh = folder.outcomes[resumed:]
        rate = len(fresh) / (sum(each.cost for each in fresh) * len(self._cluster.devices) or math.inf)
        large = range(len(problems) - len(self._added_problems()), len(problems))
        for batch in _leaders_on(space, large, folder.outcomes):
            for found in scheduler.measure([batch], Clock(LARGE_SECONDS, 0, 1)):
                folder.append(found, clock.spent)
            scheduler.cancel_compiles()
        clock.total = max(budget, clock.spent + RETIMING * budget / 2)
        winners = _retime_winners(scheduler, clock, folder)
        return folder.finish(clock.spent, rows_per_second=round(rate), winners=winners)

    def large_problems(self) -> list[Problem]:
        """Only on AMD's GPUs does Triton compile other binaries for a tensor of 2 GiB or more."""
        return Host(self._engine).large_problems() if self.target.vendor == "amd" else []

    def _added_problems(self) -> list[Problem]:
        return self.large_problems() if self._options.adds_large else []

    def start(self, problems: Sequence[Problem], batches: Sequence[Batch]) -> Callable[[], list[Outcome]]:
        """Starts compiling. Gives a function that checks and times the batches, and records nothing."""
        space = EngineSpace(self._engine, problems, self.target)
        scheduler = Scheduler(space, self._cluster, self._options, checks_all=True)
        scheduler.start_compiling(batches)
        return lambda: list(chain.from_iterable(scheduler.measure(batches, Clock(math.inf, 0, 1))))

    def _checked(self, space: EngineSpace, batches: Sequence[Batch], seconds: float) -> list[Outcome]:
        scheduler = Scheduler(space, self._cluster, self._options, checks_all=True)
        return list(chain.from_iterable(scheduler.measure(batches, Clock(seconds, 0, 1))))


@contextmanager
def open_session(engine: EngineSpec, options: SweepOptions) -> Iterator[SweepSession]:
    with open_cluster(options.dask) as cluster:
        yield SweepSession(engine, cluster, options)


def sweep_engine(engine: EngineSpec, problems: Sequence[Problem], out: Path, options: SweepOptions) -> Report:
    with RunFolder(out).held() as folder:
        with open_session(engine, options) as session:
            result = session.sweep(session.space(problems), folder)
        return _fit(folder, result, options, session.installs_for)


def _check_applies(engine: EngineSpec, problems: Sequence[Problem], target: Target) -> None:
    """If no variant applies to any problem, a pick raises, and says which rule removed what."""
    space = EngineSpace(engine, problems, target)
    if (listed := space.listed()) is not None and not space.applies(listed).any():
        selector_of(engine, target).pick(problems[0])


def sweep_table(table: Dataset, budget: str, out: Path, options: SweepOptions) -> Report:
    """Sweep a table's rows in place of a GPU. The search sees only the rows that it pays for."""
    options = replace(options, budget=read_rows(budget, len(table.timings.merged().time)), samples=1)
    space = Replay(table.timings, table.target, options.budget)
    with RunFolder(out).held() as folder:
        folder.begin(space, options, {**table.origin, "rows": str(len(table.timings.time))}, [])
        space.budget.charged = len(folder.outcomes)
        _search(space, lambda batches: [space.measure(batches)], space.budget, folder)
        return _fit(folder, folder.finish(space.budget.spent), options, None)


def _search(
    space: Space, measure: _Measure, budget: Budget, folder: RunFolder, favourites: Sequence[Metadata] = ()
) -> None:
    """Search from where the folder left off, append to it, and show the progress on stderr."""
    exhaustive, failed = math.isinf(budget.total), sum(each.status != OK for each in folder.outcomes)

    def recorded(batches: Sequence[Batch]) -> list[Outcome]:
        nonlocal failed
        before = len(folder.outcomes)
        for found in measure(batches):
            folder.append(found, budget.spent)
            failed += sum(each.status != OK for each in found)
            rows = len(folder.outcomes)
            show(rows if exhaustive else budget.spent, f"{rows:,} rows, {failed:,} failed")
        return folder.outcomes[before:]

    if folder.outcomes:
        print(f"Resuming after {len(folder.outcomes):,} rows.", file=sys.stderr)
    total = int(space.applies(space.listed() or []).sum()) if exhaustive else budget.total
    with showing_progress(total) as show:
        history, strategy, seed = list(folder.outcomes), folder.settings.strategy, folder.settings.seed
        ledger = search(
            space, recorded, budget, history=history, strategy=strategy, seed=seed, favourites=favourites
        )
    replace_file(folder.path / STUDY, study_journal(ledger))


def _winners(outcomes: Sequence[Outcome]) -> dict[int, Outcome]:
    rejected = {key(each.variant) for each in outcomes if each.status in REJECTING}
    timed = [each for each in outcomes if each.status == OK and key(each.variant) not in rejected]
    return {each.problem: each for each in sorted(timed, key=lambda each: each.time or 0, reverse=True)}


def _leaders_on(space: EngineSpace, places: Sequence[int], outcomes: Sequence[Outcome]) -> Iterator[Batch]:
    """The variants that won most often, on problems that the search passes over for their cost."""
    winners = [each.variant for each in _winners(outcomes).values()] if places else []
    wins, tried = Counter(map(key, winners)), {(each.problem, key(each.variant)) for each in outcomes}
    leaders = sorted({key(each): each for each in winners}.values(), key=lambda each: -wins[key(each)])
    for place in places:
        own = list(compress(leaders, space.applies(leaders)[place]))[:LARGE_VARIANTS]
        yield Batch(place, [each for each in own if (place, key(each)) not in tried])


def _retime_winners(scheduler: Scheduler, clock: Clock, folder: RunFolder) -> Report:
    """Time each problem's winner again: the least of many noisy times is biased low."""
    winners = _winners(folder.outcomes)
    again: list[Outcome] = []
    for found in scheduler.measure([Batch(each, [winners[each].variant]) for each in sorted(winners)], clock):
        folder.append([each for each in found if each.status in REJECTING], clock.spent)
        again += found
    folder.write_winners(again, [winners[each.problem].time for each in again])
    return {
        "timed_again": len(again),
        "again_over_search": mean_ratio([(each.time, winners[each.problem].time) for each in again]),
        "speed_over_baseline": mean_ratio([(each.baseline, each.time) for each in again]),
    }


def mean_ratio(pairs: Sequence[Sequence[float | None]]) -> float | None:
    """The geometric mean of first over second, where both times are known."""
    ratios = [over / under for over, under in pairs if over and under]
    return round(geometric_mean(ratios), 4) if ratios else None


def needs_fit(result: Report, options: SweepOptions, engine: EngineSpec | None) -> bool:
    settled = not engine or ("exact_winners" in result and (result["installed"] or not options.force))
    return options.fit and not ("model" in result and settled)


def fit_sweep(out: Path, options: SweepOptions, engine: EngineSpec | None) -> Report:
    """The last step of `sweep_engine`, for a sweep that `SweepSession.sweep` has finished."""
    with RunFolder(out).held() as folder:
        result = folder.result()
        assert result
        return _fit(folder, result, options, engine)


def _fit(folder: RunFolder, result: Report, options: SweepOptions, engine: EngineSpec | None) -> Report:
    """Fit the folder's model. For `engine`, install it and the exact winners. Nothing is done twice."""
    if not needs_fit(result, options, engine):
        return result
    dataset, own = read_sweeps([folder.path]), folder.path / MODEL
    try:
        if not engine:
            save_model(fit_model(dataset, options.seed), own)
        elif len(dataset.timings.merged().compared()) < LEAST_PROBLEMS:
            result |= {"installed": None, "verdict": f"a model needs {LEAST_PROBLEMS} problems with a choice"}
        else:
            place, shipped = (path(engine, dataset.target.arch) for path in (installed_path, shipped_path))
            verdict = install(dataset, place, shipped, force=options.force, seed=options.seed, earlier=own)
            save_model(verdict.model, own)
            result |= {"installed": str(place) if verdict.replaced else None, "verdict": verdict.summary}
    except InputError as error:
        raise KernelpickError(f"no model was fitted to the timings in {folder.path}: {error}") from None
    if engine:
        result["exact_winners"] = install_winners(dataset, engine)
    return folder.write_result(result | {"model": str(own) if own.exists() else None})
