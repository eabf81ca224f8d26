"""The resolver of a decorated kernel: its problems come from calls, and it has a tuning key."""

from __future__ import annotations

import glob
import hashlib
import json
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from kernelpick import settings
from kernelpick.decorated.call import CallProblem
from kernelpick.decorated.live import Live, calls_of, chooses, is_function, is_refusal, kind_of, step_of
from kernelpick.decorated.space import Space
from kernelpick.heuristics.model import Model, without
from kernelpick.heuristics.pick.counted import Count, Counted
from kernelpick.heuristics.pick.full import BoundModel
from kernelpick.heuristics.pick.selector import PickOptions, Selector
from kernelpick.jit.backend import INTERPRETER, Program, Step, backend, compiler_versions, context_of
from kernelpick.jit.triton_backend.autotuner import waits_for_other_ranks
from kernelpick.jit.triton_backend.live import LiveKernel
from kernelpick.runtime import timings
from kernelpick.runtime.calls import HOW_TO_RECORD
from kernelpick.runtime.models import compiler_staleness, installed_path, shipped_path
from kernelpick.runtime.pins import environment_options
from kernelpick.runtime.resolver import Case, Decision, Resolver
from kernelpick.runtime.stores import scorer_to_load
from kernelpick.runtime.timings import Measure, TakeTimes, Times, by_time, shared_times
from kernelpick.runtime.winners import KEPT, Found, problem_text
from kernelpick.variants.counts import Launched
from kernelpick.variants.errors import InputError, warn_once
from kernelpick.variants.expr import Value
from kernelpick.variants.problem import Problem
from kernelpick.variants.target import Target
from kernelpick.variants.template import Variant

if TYPE_CHECKING:  # `rank` measures nothing, so it does not wait for these
    from kernelpick.decorated.records import Record
    from kernelpick.jit.triton_backend.dry_run import Launch

TUNED = 256  # of a template's leaders
LEADERS = 12  # that a first call times; twice as many where the general model has to guess
SHARE = 20  # one key and set of shapes gets at most this fraction of the problems that `tune` times
MOST_KEYS = 4096  # whose times are kept in memory
_LATEST = "latest"  # the cache's entry for the last times of a key's values, whatever the tensors were


class KernelResolver(Resolver):
    """For one list of configs, or one template, on one target."""

    measures_a_miss = True
    uses_stale_model = False  # it could pick worse than a measurement would
    most_measured: int | None = 32  # of a template that cannot be read; such a list is timed whole

    def __init__(
        self,
        autotuner: Any,
        live: Live,
        space: Space,
        target: Target,
        cases_of: Callable[[Launch, Target], list[Case]],
        **options: Any,
    ) -> None:
        """`cases_of` is for a function's call of a kernel that has a choice. The first is its pick."""
        self._cases_of = cases_of
        self.space, self._autotuner, self._live, self._kind = space, autotuner, live, kind_of(live.wrapped)
        self._is_read = self._kind == "triton"  # a FlyDSL kernel's work is guessed from its names
        if space.listed:
            self.most_measured = self.most_failures = None
        self._tunings = Counter[str]()  # by key and shapes
        self.defaults = environment_options(space.spec)
        self._known_times: dict[Hashable, Times] = {}
        super().__init__(space.spec, target, **options)

    def resolve(self, problem: Problem, options: PickOptions, measure: Measure | None = None) -> Decision:
        """Under `kernelpick tune`, a launch first times each problem that is new."""
        fixed, call = options.variant is not None or options.batch_invariant, _call(problem)
        if fixed or not (measure and settings.tuning()) or problem_text(problem.values) in self._tuned:
            return super().resolve(problem, options, measure)
        # A seed or a step makes every call a new problem, so one set of shapes may take only a share.
        most, shapes = (
            settings.most_tuned_problems(),
            repr([call.tuning_keys, [each.shape for each in call.tensors.values()]]),
        )
        if self._tunings.total() >= most:
            warn_once(
                self, f"{self.spec.name}: only {most:,} problems are tuned; raise KERNELPICK_TUNE_PROBLEMS"
            )
        spent = self._tunings.total() >= most or self._tunings[shapes] >= max(most // SHARE, 2)
        leaders = [] if spent else self._leaders(problem, options, None if self.space.listed else TUNED)
        if len(leaders) < 2:  # Triton never times a lone config, which may do what no copy redirects
            return super().resolve(problem, options, measure)
        if (times := self._time(problem, iter([leaders]), measure)) is None:
            return Decision(None, self._ranked(problem, options), to_time=lambda: leaders)
        self._tunings[shapes] += 1
        self._tuned.add(problem_text(problem.values))
        from kernelpick.decorated import records

        records.add(self.record(problem, times))
        rejected = self.rejected
        left = by_time({each: time for each, time in times.items() if each not in rejected})
        return Decision("measured", left, left)

    def order(self, problem: Problem, options: PickOptions) -> tuple[list[Variant], bool]:
        """What `resolve` would try, and sooner if nothing is stored for this kernel or its key.

        Also whether the counts alone gave it, in which case the grid and the heuristics have worked.
        """
        if options or self.models or self.winners.tables or self._was_timed(problem):
            return [*self.resolve(problem, options).variants], False
        if self._imported or not self.selector(problem).counts_all:
            return [*self._ranked(problem, options)], False
        return self._counted.ranked(problem)

    def record(self, problem: Problem, times: Mapping[Variant, float | None]) -> Record:
        from kernelpick.decorated.records import Record

        identity = {"engine": self.spec.name, "engine_id": str(self.spec.id), "kernels": self.sources[0]}
        origin = {**identity, "device": str(self.device), self._kind: compiler_versions()[self._kind] or ""}
        rows = [(variant.row, time) for variant, time in times.items()]
        return Record(origin, self.target, problem.values, _call(problem).tuning_keys[0], rows)

    @property
    def reads_sizes(self) -> bool:
        """Whether anything but the key can change a decision. If not, calls that share the key share one."""
        by_problem = self.models or any(table.problems or table.ranges for table in self.winners.tables)
        learned = by_problem and settings.mode() != "measure"
        predicted = settings.mode() == "predict" and self._is_read
        return bool(settings.tuning() or learned or predicted or self.spec.packs[0].matchers)

    @property
    def code(self) -> str:
        return self._live.code

    @cached_property
    def sources(self) -> Sequence[str]:
        """Of the source, configs and compiler's version. A pruner's own configs count as the kernel's."""
        version, digests = compiler_versions()[self._kind], []
        for space in dict.fromkeys([self.space.parent or self.space, self.space]):
            blocks = sorted(json.dumps(block, sort_keys=True) for block in space.spec.templates[0].blocks)
            digests.append(hashlib.sha256(repr([self.code, blocks, version]).encode()).hexdigest()[:16])
        return digests

    def lower(self, variant: Variant, problem: Problem) -> Program:
        """A bundle needs more of an inner kernel than its pick, and asks `inner_cases`."""
        steps: list[Step] = []
        for call in self._calls(variant, problem):
            if not chooses(call):
                steps.append(step_of(call, self.target))
            elif not self._for_bundle:
                steps += self._cases_of(call, self.target)[0].build().program.steps
        return Program(variant, problem, self.target, tuple(steps), 0)

    def inner_cases(self, variant: Variant, problem: Problem) -> list[Case]:
        calls = self._calls(variant, problem) if is_function(self._live) else ()
        return [case for call in calls if chooses(call) for case in self._cases_of(call, self.target)]

    def _calls(self, variant: Variant, problem: Problem) -> list[Launch]:
        call, choice = _call(problem), self.space.choice(variant)
        if call is None:
            raise InputError(f"{self.spec.name} takes its arguments from a program's calls; {HOW_TO_RECORD}")
        kwargs = {**call.kwargs, **choice.kwargs}
        try:
            if choice.config.pre_hook:  # it may set a descriptor's block
                choice.config.pre_hook({**call.named, **kwargs, "grid": call.grid})
            values = self._live.values(call.args, kwargs)
        except Exception as error:
            raise InputError(
                f"{self.spec.name}: a hook or heuristic needs real tensors: {error!r}"
            ) from error
        return calls_of(self._live, call.args, kwargs, call.grid_for(values), self.target)

    @cached_property
    def _tuned(self) -> set[str]:
        from kernelpick.decorated.records import timed_problems

        return timed_problems(self.spec.name, self.target.arch, self.sources[0], str(self.device))

    def _load_models(self, paths: Sequence[Path]) -> dict[Path, BoundModel]:
        """A `models` folder beside the source is someone else's. The interpreter's model serves only it."""
        place = installed_path(self.spec, self.target.arch)
        others = [] if self._bundled else sorted(glob.glob(f"{glob.escape(str(place))}.*.*.{KEPT}"))  # noqa: PTH207
        kept = [Path(each) for each in others if each.split(".")[-3] in self.sources]
        own = [path for path in paths if path != shipped_path(self.spec, self.target.arch)]
        loaded = {
            path: each
            for path, each in super()._load_models([*own, *kept]).items()
            if each.model.origin.get("device") != INTERPRETER or self.device == INTERPRETER
        }

        def misfit(path: Path) -> tuple[bool, bool]:
            model = loaded[path].model
            return bool(self._staleness(model)), model.origin.get("device", self.device) != self.device

        return {path: loaded[path] for path in sorted(loaded, key=misfit)[:1]} if kept else loaded

    def _staleness(self, model: Model) -> str | None:
        if model.origin.get("kernels", self.sources[0]) in self.sources:
            return None
        return compiler_staleness(model) or "the source or configs have changed since it was measured"

    def _selector_key(self, problem: Problem | None) -> Hashable:
        """The names that a guess is made from and, if the problem is partial, all its names."""
        assert problem
        sizes = (
            ()
            if self._is_read
            else tuple(name for name, value in problem.values.items() if type(value) is int)
        )
        return sizes, None if _call(problem) else frozenset(problem.symbols)

    def _new_selector(self, key: Any, rejected: Sequence[Variant]) -> Selector:
        """A partial problem is not out of a model's range for what it leaves unsaid."""
        (sizes, given), context, models = key, context_of(self.target), [*self.models.values()]
        for place, each in enumerate(models if given is not None else ()):
            in_range = without(each.model.in_range, each.model.in_range.refs - given)
            models[place] = BoundModel(replace(each.model, in_range=in_range), self.spec, context)
        spec, counted = (
            (self.spec, lambda: self._counted) if self._is_read else (self.space.for_sizes(sizes), None)
        )
        return Selector(spec, self.target, context, models, scorer_to_load(), rejected, counted)

    def _to_rank(self, problem: Problem, options: PickOptions) -> tuple[Problem, PickOptions]:
        """Only the key counts if its calls share one guess, or if other sizes may follow the batch."""
        if options.batch_invariant and not self.space.has_batch:
            options = options._replace(batch_invariant=False)
        if options.batch_invariant or not (self._is_read or self.reads_sizes):
            return CallProblem(problem.signature, self._key_values(problem)), options
        return problem, options

    def _invariant(self, problem: Problem, options: PickOptions) -> Decision:
        """If nothing says which fields matter, all are held: the first variant that applies is taken."""
        ranked = self._ranked(problem, options)
        if not self.space.has_batch:
            ranked = filter(set(ranked).__contains__, self.space.variants(self.target))
        return Decision("batch invariance", ranked)

    def _exact_winners(self, problem: Problem) -> Found:
        if not self.winners.tables:
            return iter(())
        values = problem.values
        if call := _call(problem):  # a winner that was stored without layouts holds for them all
            bare = {name: value for name, value in values.items() if name not in call.layouts}
            return self.winners.exact([values, bare], values)
        timed = [dict(each) for each in self.winners.problems if each >= values.items()]
        return self.winners.exact(timed, values)

    def _key_winners(self, problem: Problem) -> Found:
        if not self.winners.tables:
            return iter(())
        if call := _call(problem):
            return self.winners.for_keys(call.tuning_keys)
        start = json.dumps([self._key_values(problem)])[:-1]
        known = [key for table in self.winners.tables for key in table.keys if key.startswith(start)]
        return self.winners.for_keys(known)

    def _times(
        self,
        problem: Problem,
        leaders: Sequence[Variant],
        measure: TakeTimes | None,
        meanwhile: Callable[[], None] | None = None,
    ) -> Times | None:
        if self.device is None or not (measure or self._was_timed(problem)):
            return None
        kernel = [self.device, self.code, backend(self._kind).build()]
        latest, ids = [*kernel, self._key_values(problem)], [variant.id for variant in leaders]
        if (call := _call(problem)) is None:
            by_id = timings.load(_LATEST, latest) or {}
            return [by_id.get(each) for each in ids] if any(map(by_id.get, ids)) else None
        if known := self._known_times.get(key := (call.tuning_keys[0], *ids)):
            return known
        # Sizes may be outside the key, and a tiny trial run must not decide for every later process.
        own, bare = ([*kernel, each, *ids, call.magnitude] for each in call.tuning_keys)
        if measure and waits_for_other_ranks(self._autotuner):
            times = measure()
        else:
            # With compiling forbidden only some variants can be timed, which must not decide for others.
            times = shared_times(bare, None) or shared_times(
                own, measure, meanwhile, store=settings.may_compile()
            )
        if times and measure:
            self._marks.add(self._mark(problem))
            timings.save(_LATEST, latest, dict(zip(ids, times, strict=True)))
            if len(self._known_times) >= MOST_KEYS:
                self._known_times = {}
            self._known_times[key] = times
        return times

    def _was_timed(self, problem: Problem) -> bool:
        return self.device is not None and self._mark(problem) in self._marks

    @cached_property
    def _marks(self) -> timings.Marks:
        return timings.Marks()

    def _mark(self, problem: Problem) -> list[object]:
        return [self.device, self.spec.name, self._key_values(problem)]

    def _rivals(self, problem: Problem, options: PickOptions) -> list[Variant]:
        """All that could lead, by id, so that their times are found whatever the sizes and the models."""
        counted = self._selector_to_time(problem).counted(problem, options) if self._is_read else []
        return counted or sorted(super()._rivals(problem, options), key=attrgetter("id"))

    def _batches(
        self, problem: Problem, options: PickOptions, rivals: Sequence[Variant]
    ) -> Iterator[Sequence[Variant]]:
        if len(rivals) <= LEADERS or not self._is_read:
            yield rivals
            return
        if waits_for_other_ranks(self._autotuner):  # they must time the same, whatever their other sizes are
            problem = CallProblem(problem.signature, self._key_values(problem))
            ranked = self._counted.ranked(problem)[0]
        else:
            ranked = self._leaders(problem, options, len(rivals))
        order = [*filter(set(rivals).__contains__, ranked)] or rivals
        most = self.most_measured or len(order)
        if not settings.may_compile():  # the binaries that there are may be another size's leaders
            yield from filter(None, (order[:most], order[most:]))
            return
        doubts = self._counted.doubts(problem)
        size = most if doubts is None else min(LEADERS * (2 if doubts else 1), most)
        fitting = set() if doubts is None else self._counted.fitting(problem)
        yield (first := _with_witnesses(order[:size], [*filter(fitting.__contains__, order)]))
        leaders = [each for each in order[:most] if each not in first]
        for start in range(0, len(leaders), size):
            yield leaders[start : start + size]

    def _is_a_guess(self, problem: Problem) -> bool:
        return self._is_read and not self._model_covers(problem)

    @cached_property
    def _counted(self) -> Counted:
        def counter(variants: Sequence[Variant]) -> Count:
            choices = [*map(self.space.choice, variants)]
            live, configs = self._live, [each.kwargs for each in choices]
            if is_function(live):
                count = live.group_counter(configs, self.target)
            else:
                count = cast(LiveKernel, live).group_counter(
                    configs, [each.config.pre_hook for each in choices]
                )

            def count_at(problem: Problem) -> list[Launched]:
                call = _call(problem)
                launch = (call.args, call.kwargs, call.grid) if call else ((), problem.values, None)
                return count(*launch)

            return count_at

        return Counted(self.general, self.target, self.space.catalog(self.target), counter)

    def _is_refusal(self, error: Exception) -> bool:
        return is_refusal(error, self.spec.name, on_copies=False)

    def _key_values(self, problem: Problem) -> dict[str, Value]:
        values = call.key_values if (call := _call(problem)) else problem.values
        return {name: values[name] for name in self._autotuner.keys if name in values}


def _with_witnesses(leaders: Sequence[Variant], order: Sequence[Variant]) -> list[Variant]:
    """Adds variants until each constexpr's least and greatest value is there.

    Leaders are alike, and a tile that skips work looks fast, so they may all give the same wrong result.
    """
    batch, items = [*leaders], {item for each in order for item in each.constants if item[1] is not None}
    values: dict[str, list[Any]] = {
        name: sorted(value for each, value in items if each == name) for name, _ in items
    }
    for end in (0, -1):
        ends = {(name, each[end]) for name, each in values.items()}
        while missing := ends.difference(*(each.constants for each in batch)):
            # One variant may have all the least. One with all the greatest would seldom fit.
            found = [len(missing.intersection(each.constants)) for each in order]
            batch.append(order[found.index(max(found) if end == 0 else next(filter(None, found)))])
    return batch


def _call(problem: Problem) -> Any:
    """Its `Call`, or None if it is partial."""
    return getattr(problem, "call", None)
