"""The one place that decides which variant serves a problem. Every command and every launch asks it."""

import itertools
import logging
import math
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, TypeVar

from kernelpick import settings
from kernelpick.heuristics.general.model import GeneralModel
from kernelpick.heuristics.model import Model
from kernelpick.heuristics.pick.counted import MOST_COUNTED, Counted
from kernelpick.heuristics.pick.full import BoundModel, Source
from kernelpick.heuristics.pick.rules import has_hints, is_dispatched, packs_for, unchecked_with
from kernelpick.heuristics.pick.selector import Explanation, PickOptions, Selector
from kernelpick.jit.backend import (
    CompileError,
    MissingBinaryError,
    Program,
    backend,
    context_of,
    interpreting,
    lower,
)
from kernelpick.jit.device import current_device
from kernelpick.runtime import models
from kernelpick.runtime.calls import log, log_pick
from kernelpick.runtime.compiling import compile_program
from kernelpick.runtime.imported import ImportedConfigs
from kernelpick.runtime.rejections import Rejections
from kernelpick.runtime.stores import bundled, scorer_to_load
from kernelpick.runtime.timings import Measure, TakeTimes, Times, by_time, shared_times, time_batches
from kernelpick.runtime.winners import Found, Row, Winners, find_winners, ranked_values, read_winners
from kernelpick.variants.engine import EngineSpec
from kernelpick.variants.expr import Env
from kernelpick.variants.problem import Problem
from kernelpick.variants.target import Target
from kernelpick.variants.template import Variant
from kernelpick.variants.tracing import decide

if TYPE_CHECKING:
    from kernelpick.jit.compiler import Compiled

Failures: TypeAlias = Sequence[tuple[Variant, Exception]]
T = TypeVar("T")

MOST_ADMITTED = 4096
_COUNTED = "counted"  # the key of an engine's selector that uses the general model


class Decision(NamedTuple):
    """The variants to try, best first, and what ordered them."""

    source: Source | None  # None for the selector: a model, or else the prior
    variants: Iterable[Variant]
    timed: Mapping[Variant, float | None] = {}  # the fastest first
    to_time: Callable[[], Sequence[Variant]] | None = None  # the leaders, if a launch would time them


class Build(NamedTuple):
    """The best variant that compiles and fits."""

    program: Program
    binaries: Sequence["Compiled"]  # for each step
    passed_over: Failures  # better variants that did not


class Resolver:
    """For one engine on one target. A decorated kernel's is a subclass, with the same order."""

    measures_a_miss = False  # unless KERNELPICK_MODE says
    uses_stale_model = True
    most_measured: int | None = 8  # leaders
    most_failures: int | None = 24  # in a row; more is a fault of the kernel, not of its variants

    def __init__(
        self,
        spec: EngineSpec,
        target: Target,
        *,
        for_bundle: bool = False,
        forget: Callable[[], None] = lambda: None,
    ) -> None:
        """`forget` drops the front end's warm launches, and is called when a variant is rejected.

        One `for_bundle` ignores the interpreter.
        """
        self.spec, self._asked, self._forget, self._for_bundle = spec, target, forget, for_bundle
        self._bundled = bundled(spec, target, self.code) if settings.bundle_dirs() else None
        self.target = self._bundled.target if self._bundled else target
        self.models = self._load_models(
            self._bundled.models if self._bundled else models.paths_for_picks(spec, target.arch)
        )
        self._rejections = Rejections(spec, self.target.arch, lambda: self.sources, self._on_rejection)
        self._selectors: dict[Hashable, Selector] = {}
        self._admitted: dict[Hashable, Variant] = {}  # winners, by problem

    def resolve(self, problem: Problem, options: PickOptions, measure: Measure | None = None) -> Decision:
        """Only a launch has a `measure`. Without one, what earlier launches measured still counts."""
        mode, ranked = settings.mode(), self._ranked(problem, options)
        if options.variant is not None:
            return Decision("pin", ranked)
        if options.batch_invariant:
            return self._invariant(problem, options)
        if options.ranker or self._only_ranks(problem):
            return Decision(None, ranked)
        if mode != "measure":
            if decision := self._first_admitted(self._exact_winners(problem), problem, options):
                return decision
            if self._model_covers(problem):
                return Decision(None, ranked)
            if decision := self._first_admitted(self._key_winners(problem), problem, options):
                return decision
        if mode == "measure" or (mode is None and self.measures_a_miss):
            return self._measured(problem, options, measure)
        return Decision(None, ranked)

    def pick(self, problem: Problem, options: PickOptions) -> Variant:
        return self.plain_pick(problem, options) or self.first_that_works(
            problem, self.resolve(problem, options), lambda each, _: each
        )

    def plain_pick(self, problem: Problem, options: PickOptions) -> Variant | None:
        """What `resolve` would put first, and sooner, if there is nothing to look up, measure or log."""
        if self._only_ranks(problem) and not log.isEnabledFor(logging.DEBUG):
            return self.selector(problem).pick(problem, options)
        return None

    def traced_pick(self, problem: Problem, options: PickOptions) -> Variant | None:
        """An engine's `plain_pick` while nothing is measured or logged, or None if no trace can give it."""
        if self._imported or self._has_ranges:
            return None
        if self._won and decide(self._won.__contains__, self._ranked_key(problem.symbols)):
            return None
        return self.selector().traced_pick(problem, options)

    def explain(self, problem: Problem, options: PickOptions) -> Explanation:
        decision = self.resolve(problem, options)
        winner, (ranked, how) = next(iter(decision.variants)), self._to_rank(problem, options)
        how = how if decision.source else self._within_imports(problem, how)
        found = replace(self.selector(ranked).explain(ranked, how, self._staleness), problem=problem)
        if decision.source in (None, "pin"):
            return replace(found, to_measure=len(decision.to_time()) if decision.to_time else 0)
        pack = next(pack.name for pack in self.spec.packs if winner.template in pack.templates)
        leaders = [(winner, math.nan), *(each for each in found.leaders if each[0] != winner)]
        return replace(found, source=decision.source, pack=pack, leaders=leaders, out_of_range=False)

    def first_that_works(
        self, problem: Problem, decision: Decision, attempt: Callable[[Variant, Failures], T]
    ) -> T:
        """What `attempt` gives for the best variant that does not fail to compile or fit."""
        failures: list[tuple[Variant, Exception]] = []
        missing = ""  # what the first variant without a binary lacks
        for variant in itertools.islice(decision.variants, MOST_COUNTED):
            if len(failures) == self.most_failures:
                break
            try:
                result = attempt(variant, failures)
            except MissingBinaryError as error:
                if decision.source or not self._is_a_guess(problem):
                    raise
                missing = missing or str(error)
                continue
            except Exception as error:
                if not self._is_refusal(error):
                    raise
                log.info("%s: passing over %s: %s", self.spec.name, variant, error)
                failures.append((variant, error))
                continue
            if log.isEnabledFor(logging.DEBUG):
                source = decision.source or self.selector(problem).source(problem, variant)
                log_pick(self.spec.name, problem, variant, source)
            return result
        if missing:
            raise MissingBinaryError(missing)
        variant, first = failures[0]
        if not isinstance(first, CompileError):  # the compiler's own error, which its callers may catch
            raise first
        tried = "the only candidate" if len(failures) == 1 else f"the {len(failures)} best variants"
        raise CompileError(f"{self.spec.name}: {tried} failed for {problem}; {variant}: {first}")

    def selector(self, problem: Problem | None = None) -> Selector:
        """The filter and the ranker. An engine has one for all problems."""
        return self._selector_for(self._selector_key(problem))

    def _selector_for(self, key: Hashable) -> Selector:
        if (found := self._selectors.get(key)) is None:
            found = self._selectors.setdefault(key, self._new_selector(key, self.rejected))
        return found

    @cached_property
    def general(self) -> GeneralModel:
        """A bundle brings the one that chose its binaries."""
        return models.general_model(self.target, self._bundled.general if self._bundled else None)

    @cached_property
    def winners(self) -> Winners:
        if self._bundled:
            files = self._bundled.winners
        else:
            files = find_winners(self.spec.name, self.target.arch, lambda: self.sources, self.device)
        tables, context = map(read_winners, files), context_of(self.target)
        return Winners([each.without(unchecked_with(self.spec, each.triton, context)) for each in tables])

    @property
    def rejected_rows(self) -> list[Row]:
        own = [each.variant for each in self._rejections.known]
        return [*own, *self._bundled.rejected] if self._bundled else own

    @property
    def rejected(self) -> list[Variant]:
        return [variant for row in self.rejected_rows if (variant := self.spec.find(row, {}))]

    @cached_property
    def device(self) -> str | None:
        """The name of the device here, if it is the target. A pick does not import torch to learn it."""
        known = "torch" in sys.modules or interpreting() or settings.mode() == "measure"
        here = current_device() if known else None
        same = here and (here.target.arch, here.target.product) == (self._asked.arch, self._asked.product)
        return here.name if here and same and not (here.interpreted and self._for_bundle) else None

    def _only_ranks(self, problem: Problem) -> bool:
        """Whether there is no winner to look up and nothing to measure, which is an engine's usual case."""
        if self.measures_a_miss or settings.mode() == "measure" or self._imported:
            return False
        return not (self.winners.tables and any(self._exact_winners(problem)))

    def _ranked(self, problem: Problem, options: PickOptions) -> Iterator[Variant]:
        """Nothing is ranked until a variant is asked for."""

        def later() -> Iterator[Iterator[Variant]]:
            ranked, how = self._to_rank(problem, self._within_imports(problem, options))
            yield self.selector(ranked).candidates(ranked, how)

        return itertools.chain.from_iterable(later())

    @cached_property
    def _imported(self) -> ImportedConfigs:
        fitted = [each.model for each in self.models.values()]
        return ImportedConfigs(self.spec, self.target.arch, self.winners.tables, fitted)

    def _within_imports(self, problem: Problem, options: PickOptions) -> PickOptions:
        """Only a pin, or a comparison of results, takes an imported config beyond what its file covers."""
        if options.variant is not None or not self._imported:
            return options
        rule = self._imported.rule(problem.values, bool(options.batch_invariant))
        return options._replace(rules=(*options.rules, rule))

    def _first_admitted(self, found: Found, problem: Problem, options: PickOptions) -> Decision | None:
        """The first stored winner that is still a variant, and that this call's rules allow."""
        for source, row in found:
            case = (*row.items(), *problem.symbols.items(), *problem.given.items())
            if options or not (winner := self._admitted.get(case)):  # the rules take longer than a pick
                winner = self.spec.find(row, context_of(self.target))
                winner = (
                    winner if winner and self.selector(problem).admits(winner, problem, options) else None
                )
            if winner:
                if not options and len(self._admitted) < MOST_ADMITTED:
                    self._admitted[case] = winner
                others = filter(winner.__ne__, self._ranked(problem, options))
                return Decision(source, itertools.chain([winner], others))
        return None

    def _model_covers(self, problem: Problem) -> bool:
        fresh = self.uses_stale_model or not any(self._staleness(each.model) for each in self.models.values())
        return fresh and self.selector(problem).covers(problem)

    def _measured(self, problem: Problem, options: PickOptions, measure: Measure | None) -> Decision:
        rivals, ranked = self._rivals(problem, options), self._ranked(problem, options)
        if len(rivals) == 1:
            return Decision("only", ranked)

        def leaders() -> Sequence[Variant]:
            return next(self._batches(problem, options, rivals))

        def take() -> Times | None:
            times = measure and self._time(problem, self._batches(problem, options, rivals), measure)
            return [*map(times.get, rivals)] if times else None

        helping = (lambda: measure.help_compile(leaders())) if measure else None
        if (times := self._times(problem, rivals, take if measure else None, helping)) is None:
            return Decision(None, ranked, to_time=leaders)
        if None in times:  # another process may have rejected it
            self._rejections.reload()
        rejected = self.rejected
        left = {each: time for each, time in zip(rivals, times, strict=True) if each not in rejected}
        if measure and len(left) < len(rivals):  # later calls will have other rivals, and must agree
            later = self._rivals(problem, options)
            self._times(problem, later, lambda: [*map(left.get, later)])
        timed = by_time({each: time for each, time in left.items() if time})
        others = (each for each in ranked if each not in timed)
        return Decision("measured" if timed else None, itertools.chain(timed, others), timed)

    def _time(
        self, problem: Problem, batches: Iterator[Sequence[Variant]], measure: Measure
    ) -> dict[Variant, float | None] | None:
        return time_batches(batches, measure, partial(self._rejections.learn, problem, self.device))

    def _leaders(self, problem: Problem, options: PickOptions, most: int | None) -> list[Variant]:
        problem, options = self._to_rank(problem, options)
        return list(itertools.islice(self._selector_to_time(problem).candidates(problem, options), most))

    def _selector_to_time(self, problem: Problem) -> Selector:
        """A variant that failed on this problem is tried again once the source changes."""
        due = [each.variant for each in self._rejections.known if each.is_due(problem, self.sources[0])]
        key = _COUNTED if self.counts_leaders else self._selector_key(problem)
        if retried := {self.spec.find(row, {}) for row in due}:
            return self._new_selector(key, [*set(self.rejected) - retried])
        return self._selector_for(key)

    def _on_rejection(self) -> None:
        self._selectors, self._admitted = {}, {}
        self._forget()

    # What follows is an engine's way. A decorated kernel has its own.

    @property
    def code(self) -> str | None:
        """What tells this kernel from others with its id, in a bundle."""
        return None

    @cached_property
    def sources(self) -> Sequence[str]:
        """The source digests that its measurements may be stored under. New ones go under the first."""
        return models.source_digests(self.spec)

    def lower(self, variant: Variant, problem: Problem) -> Program:
        return lower(self.spec, variant, problem, self.target)

    def inner_cases(self, variant: Variant, problem: Problem) -> list["Case"]:
        """The calls that this variant makes of kernels that have a choice of their own."""
        return []

    def _load_models(self, paths: Sequence[Path]) -> dict[Path, BoundModel]:
        return models.load_models(self.spec, self.target, paths)

    def _staleness(self, model: Model) -> str | None:
        return models.staleness(self.spec, model)

    def _selector_key(self, problem: Problem | None) -> Hashable:
        return None

    def _new_selector(self, key: Hashable, rejected: Sequence[Variant]) -> Selector:
        bound, context = [*self.models.values()], context_of(self.target)
        counted = (lambda: self._counted) if key == _COUNTED else None
        return Selector(self.spec, self.target, context, bound, scorer_to_load(), rejected, counted)

    @cached_property
    def counts_leaders(self) -> bool:
        """Whether the general model chooses which of an engine's variants are timed.

        It imports the kernels, as finding their times does. A plain pick must not, so that has the prior.
        """
        packs = packs_for(self.spec, self.target.arch)
        by_prior = self._bundled and not self._bundled.general  # that chose its binaries
        if self.models or by_prior or not (is_dispatched(packs) and (self._for_bundle or self.device)):
            return False
        # Only a sample of a larger catalog is counted, and it could miss the variants that hints favour.
        return not has_hints(packs) or len(self.selector().native()) <= MOST_COUNTED

    @cached_property
    def _counted(self) -> Counted:
        backend("triton")  # says so if it is not installed
        from kernelpick.jit.triton_backend.counting.dispatches import DispatchCounter

        counter = partial(DispatchCounter, self.spec, context_of(self.target))
        return Counted(self.general, self.target, self.selector().native(), counter)

    def _to_rank(self, problem: Problem, options: PickOptions) -> tuple[Problem, PickOptions]:
        return problem, options

    def _rivals(self, problem: Problem, options: PickOptions) -> list[Variant]:
        """The variants whose times are stored together."""
        return self._leaders(problem, options, self.most_measured)

    def _batches(
        self, problem: Problem, options: PickOptions, rivals: Sequence[Variant]
    ) -> Iterator[Sequence[Variant]]:
        """The rivals to time first, and those to time if they fail."""
        yield rivals

    def _is_a_guess(self, problem: Problem) -> bool:
        """Whether its order follows sizes that no build could foresee, so that any stored binary will do."""
        return False

    def _invariant(self, problem: Problem, options: PickOptions) -> Decision:
        return Decision(None, self._ranked(problem, options))

    def _exact_winners(self, problem: Problem) -> Found:
        """A winner holds for the layouts that its problem's symbols name, and else for contiguous tensors."""
        if not self._has_ranges and self._ranked_key(problem.symbols) not in self._won:
            return
        for source, row in self.winners.exact([ranked_values(problem)], problem.values):
            plain, given = Problem(problem.signature, problem.symbols), problem.given.items()
            if source == "imported" or all(
                f"problem.{name}.alignment" in problem.symbols
                or (each.aligned and each.steps_like(plain.layouts[name].strides))
                for name, each in given
            ):
                yield source, row

    @cached_property
    def _has_ranges(self) -> bool:
        return any(table.ranges for table in self.winners.tables)

    @cached_property
    def _won(self) -> set[Hashable]:
        """The `_ranked_key` of each problem that has a winner in some layout."""
        stored = ({f"problem.{name}": value for name, value in each} for each in self.winners.problems)
        return set(map(self._ranked_key, stored))

    @cached_property
    def _ranked_names(self) -> list[str]:
        return [f"problem.{name}" for name, each in self.spec.signature.symbols.items() if each.ranked]

    def _ranked_key(self, symbols: Env) -> Hashable:
        return tuple(map(symbols.get, self._ranked_names))

    def _key_winners(self, problem: Problem) -> Found:
        return iter(())

    def _times(
        self,
        problem: Problem,
        leaders: Sequence[Variant],
        measure: TakeTimes | None,
        meanwhile: Callable[[], None] | None = None,
    ) -> Times | None:
        """The times that any process has stored for these leaders, or else `measure`'s."""
        from kernelpick.jit.compiler import cache_key
        from kernelpick.jit.stored_plan import store

        if self.device is None:
            return None
        programs = [self.lower(variant, problem) for variant in leaders]
        binaries = [cache_key(step.request) for program in programs for step in program.steps]
        plans = [store(self.spec, variant, problem, self.target) for variant in leaders]
        return shared_times([self.device, binaries, plans], measure, meanwhile)

    def _is_refusal(self, error: Exception) -> bool:
        return isinstance(error, CompileError)


class Case(NamedTuple):
    """One call, as the resolver takes it."""

    resolver: Resolver
    problem: Problem
    options: PickOptions

    def explain(self) -> Explanation:
        return self.resolver.explain(self.problem, self.options)

    def build(self) -> Build:
        """Compile the pick, or the next that compiles and fits. No GPU is needed."""
        resolver, problem, options = self

        def build(variant: Variant, passed_over: Failures) -> Build:
            program = resolver.lower(variant, problem)
            return Build(program, compile_program(program), passed_over)

        return resolver.first_that_works(problem, resolver.resolve(problem, options), build)
