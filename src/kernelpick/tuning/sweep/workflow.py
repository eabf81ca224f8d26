"""The `sweep` command's steps: measure, fit and install; or compare the two search strategies."""

import gc
import math
import random
import re
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import chain, compress
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import numpy as np
import pandas as pd
from rich.console import Console
from rich.progress import Progress

from kernelpick.cache.files import replace_file
from kernelpick.heuristics.fitting.evaluation import evaluate_model
from kernelpick.heuristics.fitting.fit import LEAST_PROBLEMS
from kernelpick.heuristics.search.protocol import OK, REJECTING, Batch, Budget, Outcome, Space, key
from kernelpick.heuristics.search.replay import Replay
from kernelpick.heuristics.search.scouting import study_journal
from kernelpick.heuristics.search.strategies import search
from kernelpick.heuristics.storage import load_model, save_model
from kernelpick.jit.backend import INTERPRETER
from kernelpick.runtime.models import installed_path, origin_of, shipped_path
from kernelpick.tuning.dataset import Dataset, read_sweeps
from kernelpick.tuning.harness.cluster import Cluster, DaskCluster, LocalCluster, common_device
from kernelpick.tuning.harness.host import Host
from kernelpick.tuning.install import fit_model, install, install_winners, selector_of
from kernelpick.tuning.sweep.folder import MODEL, STUDY, RunFolder, SweepOptions
from kernelpick.tuning.sweep.rejecting import Rejecter
from kernelpick.tuning.sweep.scheduler import Clock, Scheduler
from kernelpick.tuning.sweep.space import EngineSpace
from kernelpick.variants.engine import EngineSpec
from kernelpick.variants.errors import InputError, KernelpickError, NoVariantError
from kernelpick.variants.problem import Problem
from kernelpick.variants.target import Target

HELD_OUT_SHARE, MOST_HELD_OUT = 0.2, 200  # of the problems, in a comparison
RETIMING = 0.05  # of the budget, kept for timing the winners again
LARGE_VARIANTS, LARGE_SECONDS = 8, 30  # for each large problem, beyond the budget
FACTS = ["shared_bytes", "registers", "spills"]
LOG_SECONDS = 30  # between lines of progress, where there is no terminal to draw a bar on

Report = dict[str, Any]
_Measure = Callable[[Sequence[Batch]], Iterable[list[Outcome]]]  # gives outcomes as soon as they are known


class SweepSession:
    """The devices that one engine's sweep holds."""

    def __init__(self, engine: EngineSpec, cluster: Cluster, options: SweepOptions) -> None:
        self._engine, self._cluster, self._options = engine, cluster, options
        device = common_device(cluster.devices)
        self.target = Target(**device["target"])
        self.origin = origin_of(engine, self.target.arch, device["name"], device["versions"])
        # What happens in the interpreter says nothing about a GPU.
        self.trusted = device["name"] != INTERPRETER or options.force
        self.rejecter = Rejecter(engine, self.target, self.origin, self._checked, trusted=self.trusted)

    def sweep(self, problems: Sequence[Problem], folder: RunFolder, large: Sequence[int] = ()) -> Report:
        """Search, then time the winners again. Returns what is also written to the folder's result.

        `large` are the places of the problems that must be timed, whatever they cost.
        """
        space, budget = EngineSpace(self._engine, problems, self.target), self._options.budget
        folder.begin(space, self._options, self.origin, FACTS)
        earlier, resumed = folder.result(), len(folder.outcomes)
        if earlier and earlier["budget"] == budget and earlier["spent"] >= (1 - RETIMING) * budget:
            return earlier
        clock = Clock((1 - RETIMING) * budget, folder.spent, self._cluster.compilers)
        scheduler = Scheduler(space, self._cluster, self._options)

        def measure(batches: Sequence[Batch]) -> Iterator[list[Outcome]]:
            for found in scheduler.measure(batches, clock):
                yield found
                self.rejecter.note(problems, found)

        _search(space, measure, clock, folder)
        if earlier and earlier["rows"] == len(folder.outcomes):
            return earlier
        fresh = folder.outcomes[resumed:]
        rate = len(fresh) / (sum(each.cost for each in fresh) * len(self._cluster.devices) or math.inf)
        for batch in _leaders_on(space, large, folder.outcomes):
            scheduler.cancel_compiles()
            for found in scheduler.measure([batch], Clock(LARGE_SECONDS, 0, 1)):
                folder.append(found, clock.spent)
        clock.total = max(budget, clock.spent + RETIMING * budget / 2)
        winners = _retime_winners(scheduler, clock, folder)
        return folder.finish(clock.spent, rows_per_second=round(rate), winners=winners)

    def large_problems(self) -> list[Problem]:
        """Only on AMD's GPUs does Triton compile other binaries for a tensor of 2 GiB or more."""
        return Host(self._engine).large_problems() if self.target.vendor == "amd" else []

    def time(self, problems: Sequence[Problem], batches: Sequence[Batch]) -> list[Outcome]:
        """Check and time these batches, and record nothing."""
        return self._checked(EngineSpace(self._engine, problems, self.target), batches, math.inf)

    def _checked(self, space: EngineSpace, batches: Sequence[Batch], seconds: float) -> list[Outcome]:
        scheduler = Scheduler(space, self._cluster, self._options, checks_all=True)
        return list(chain.from_iterable(scheduler.measure(batches, Clock(seconds, 0, 1))))


@contextmanager
def open_session(engine: EngineSpec, options: SweepOptions) -> Iterator[SweepSession]:
    with open_cluster(options.dask) as cluster:
        yield SweepSession(engine, cluster, options)


@contextmanager
def open_cluster(dask: str | None, compile_timeout: float = math.inf) -> Iterator[Cluster]:
    def on_wait(what: str) -> None:
        print(f"Waiting for {what}; the budget has not started.", file=sys.stderr)

    cluster = DaskCluster(dask, on_wait) if dask else LocalCluster(on_wait, compile_timeout)
    # The threads that feed the devices would wait 5 ms for the GIL at every message, and up to half a second
    # for a full garbage collection.
    interval, thresholds = sys.getswitchinterval(), gc.get_threshold()
    sys.setswitchinterval(0.0002)
    gc.set_threshold(*thresholds[:2], 100 * thresholds[2])
    try:
        with closing(cluster):
            yield cluster
    finally:
        sys.setswitchinterval(interval)
        gc.set_threshold(*thresholds)


def read_seconds(text: str) -> float:
    """`90s`, `5m`, `1.5h`, or `all` for no limit."""
    if (plain := text.strip().lower()) == "all":
        return math.inf
    with suppress(ValueError, OverflowError):
        seconds = pd.Timedelta(f"0{plain}").total_seconds()
        # pandas takes "5" as nanoseconds, and "1,5h" as 15 hours.
        if seconds and re.fullmatch(r"([0-9]*\.?[0-9]+ *[a-z]+ *)+", plain):
            return seconds
    raise InputError(f"the budget {text!r} is not a time; write 90s, 5m or 1.5h, or 'all' for every variant")


def sweep_engine(engine: EngineSpec, problems: Sequence[Problem], out: Path, options: SweepOptions) -> Report:
    with RunFolder(out).held() as folder:
        with open_session(engine, options) as session:
            large = session.large_problems() if options.adds_large else []
            added = set(map(str, large))
            problems = [*(each for each in problems if str(each) not in added), *large]
            result = session.sweep(problems, folder, range(len(problems) - len(large), len(problems)))
            session.rejecter.finish(problems, folder.outcomes)
        if not result["statuses"].get(OK):
            reason = next((each.reason for each in folder.outcomes if each.reason), None)
            cause = f"the first failure was: {reason}" if reason else "raise the budget"
            raise KernelpickError(f"nothing was timed in {out}; {cause}")
        return _fit(folder, result, options, engine if options.install and session.trusted else None)


def sweep_table(table: Dataset, budget: str, out: Path, options: SweepOptions) -> Report:
    """Sweep a table's rows in place of a GPU. The search sees only the rows that it pays for."""
    options = replace(options, budget=_read_rows(budget, len(table.timings.merged().time)), samples=1)
    space = Replay(table.timings, table.target, options.budget)
    with RunFolder(out).held() as folder:
        folder.begin(space, options, {**table.origin, "rows": str(len(table.timings.time))}, [])
        space.budget.charged = len(folder.outcomes)
        _search(space, lambda batches: [space.measure(batches)], space.budget, folder)
        return _fit(folder, folder.finish(space.budget.spent), options, None)


def compare_on_gpu(engine: EngineSpec, problems: list[Problem], out: Path, options: SweepOptions) -> Report:
    """Time the picks of the two strategies' models side by side, on problems that neither saw."""
    unseen = [problems[place] for place in _held_out(len(problems), options.seed)]
    offered = [problem for problem in problems if problem not in unseen]
    report = _sweep_twice(partial(sweep_engine, engine, offered), out, options)
    with open_session(engine, options) as session:
        selectors = [selector_of(engine, session.target, [Path(each["model"])]) for each in report.values()]
        picks = {}
        for place, problem in enumerate(unseen):
            with suppress(NoVariantError):
                picks[place] = [selector.pick(problem) for selector in selectors]
        batches = [Batch(place, [each.row for each in dict.fromkeys(pair)]) for place, pair in picks.items()]
        times = {(each.problem, *each.variant.values()): each.time for each in session.time(unseen, batches)}
    pairs = [[times.get((place, *each.row.values())) for each in pair[::-1]] for place, pair in picks.items()]
    speed = _mean_ratio(pairs)
    return report | {"held_out_problems": sum(map(all, pairs)), "speed_of_guided_over_random": speed}


def compare_on_table(table: Dataset, budget: str, out: Path, options: SweepOptions) -> Report:
    """Score the two strategies' models on the table's times for problems that neither saw."""
    held_out = np.isin(table.timings.problem, _held_out(len(table.timings.problems), options.seed))
    offered = replace(table, timings=table.timings.take(~held_out))
    report = _sweep_twice(partial(sweep_table, offered, budget), out, options)
    for result in report.values():
        model = load_model(Path(result["model"]))
        scored = evaluate_model(model, table.timings.take(held_out)).pickers["model"].summary()
        result["held_out_problems"] = scored.problems
        result |= {name: round(getattr(scored, name), 4) for name in ("geometric_mean", "tenth_percentile")}
    return report


def _search(space: Space, measure: _Measure, budget: Budget, folder: RunFolder) -> None:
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
        ledger = search(space, recorded, budget, history=history, strategy=strategy, seed=seed)
    replace_file(folder.path / STUDY, study_journal(ledger))


@contextmanager
def showing_progress(total: float) -> Iterator[Callable[[float, str], None]]:
    """Gives a function of how much is done and a description, which it shows on stderr."""
    console, logged, known = Console(stderr=True), time.monotonic(), math.isfinite(total)

    def show(done: float, line: str) -> None:
        nonlocal logged
        bar.update(task, completed=done, description=line)
        if not console.is_terminal and time.monotonic() - logged > LOG_SECONDS:
            logged = time.monotonic()
            console.print(f"{line}, {bar.tasks[0].percentage:.0f}% done" if known else line)

    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("compiling", total=total if known else None)
        yield show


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
        "again_over_search": _mean_ratio([(each.time, winners[each.problem].time) for each in again]),
        "speed_over_baseline": _mean_ratio([(each.baseline, each.time) for each in again]),
    }


def _mean_ratio(pairs: Sequence[Sequence[float | None]]) -> float | None:
    """The geometric mean of first over second, where both times are known."""
    ratios = [over / under for over, under in pairs if over and under]
    return round(geometric_mean(ratios), 4) if ratios else None


def _read_rows(text: str, available: int) -> int:
    """`10%` of the rows of a table, `5000` of them, or `all`."""
    match = re.fullmatch(
        r"([0-9]*\.?[0-9]+) *(%?)", "100%" if text.strip().lower() == "all" else text.strip()
    )
    if not match or not 0 < float(match[1]) <= (100 if match[2] else math.inf):
        raise InputError(f"the budget {text!r} is not a share of the table; write 10%, or a number of rows")
    rows = float(match[1]) * available / 100 if match[2] else float(match[1])
    return min(max(round(rows), 1), available)


def _sweep_twice(sweep: Callable[[Path, SweepOptions], Report], out: Path, options: SweepOptions) -> Report:
    both = [replace(options, strategy=name, fit=True, install=False) for name in ("guided", "random")]
    return {each.strategy: sweep(out / each.strategy, each) for each in both}


def _held_out(problems: int, seed: int) -> list[int]:
    if problems < 5:
        raise InputError(f"--compare holds out a fifth of the problems, so it needs 5, not {problems}")
    count = min(int(HELD_OUT_SHARE * problems), MOST_HELD_OUT)
    return sorted(random.Random(seed).sample(range(problems), count))


def _fit(folder: RunFolder, result: Report, options: SweepOptions, engine: EngineSpec | None) -> Report:
    """Fit the folder's model. For `engine`, install it and the exact winners. Nothing is done twice."""
    settled = not engine or ("exact_winners" in result and (result["installed"] or not options.force))
    if not options.fit or ("model" in result and settled):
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
