"""Choosing among an engine's variants for one target: the pick, what to try next, and why."""

import hashlib
import itertools
import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from kernelpick.heuristics.model import Model
from kernelpick.heuristics.pick.counted import Counted, Order
from kernelpick.heuristics.pick.full import BoundModel, FullPath, Ranked, Source
from kernelpick.heuristics.pick.invariance import Invariance, Pairs
from kernelpick.heuristics.pick.rules import (
    PickOptions,
    Reorder,
    held_back,
    is_dispatched,
    knob_matchers,
    outranking,
)
from kernelpick.variants.catalog import Catalog, ExprMatcher
from kernelpick.variants.engine import EngineSpec
from kernelpick.variants.errors import InputError
from kernelpick.variants.expr import Env, as_numbers, evaluate_columns
from kernelpick.variants.problem import Problem
from kernelpick.variants.target import Target
from kernelpick.variants.template import Variant

if TYPE_CHECKING:
    from kernelpick.heuristics.pick.fast import FastPath

__all__ = ["Explanation", "PickOptions", "Reorder", "Selector"]

_SCALE = "0 is a problem's best, and -0.1 about 10% slower"
_SOURCES = {
    "pin": "the pin",
    "batch invariance": "the order of the configs, for batch invariance",
    "swept": "a look-up of a sweep's winners",
    "tuned": "a look-up of `tune`'s winners",
    "measured": "the times that a first call took",
    "only": "nothing, as there is no choice",
    "model": "a model measured on this device",
    "borrowed": "a model borrowed from another device",
    "imported": "a look-up of imported winners",
    "general": "the general model, from the work that the kernel does",
    "prior": "the analytic prior",
}
SHOWN = 5  # leaders in an explanation
MOST_RESTRICTIONS = 32  # sets of a workspace limit, held values and knobs, whose fast paths are kept


@dataclass(frozen=True, repr=False)
class Explanation:
    """The steps from an engine's catalog to its pick for one problem."""

    engine: str
    target: Target
    problem: Problem
    source: Source
    catalog: int | None  # its size, or None if it is too large to count
    shortlist: int | None  # its size, or None if the rules ran over the whole catalog
    removed: dict[str, int]  # by each rule, in order
    admitted: int
    leaders: Sequence[tuple[Variant, float]]  # scores are about log efficiency; a look-up has NaN
    pack: str  # the winner's
    model: dict[str, str] | None  # where and how the model that was consulted was measured
    stale: str | None  # why that model may no longer hold
    out_of_range: bool  # the problem lies outside that model's training
    general: dict[str, str] | None  # where the general model was measured, if it was consulted
    limits: dict[str, str]  # by a leader's id: what it spends most of its time on, by the general model
    unread: list[str]  # what could not be read in the kernel
    to_measure: int = 0  # how many leaders a launch will time, in which case it may take another winner

    @property
    def winner(self) -> Variant:
        return self.leaders[0][0]

    @property
    def selection_id(self) -> str:
        """The request's hash and the winner's id. The request is the engine, the arch and the problem."""
        request = json.dumps([self.engine, self.target.arch, self.problem.env], sort_keys=True)
        return f"{hashlib.sha256(request.encode()).hexdigest()[:16]}:{self.winner.id}"

    def to_json(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)} | {
            "target": self.target.to_json(),
            "problem": self.problem.values,
            "leaders": [
                {**variant.to_json(), "score": score if math.isfinite(score) else None}
                for variant, score in self.leaders
            ],
            "winner": self.winner.to_json(),
            "selection_id": self.selection_id,
        }

    def __repr__(self) -> str:
        funnel = [("many" if self.catalog is None else self.catalog, "variants in the catalog")]
        funnel += [] if self.shortlist is None else [(self.shortlist, "on the shortlist")]
        funnel += [(-count, f"by the rule: {rule}") for rule, count in self.removed.items() if count]
        funnel += [(self.admitted, f"ranked by {_SOURCES[self.source]}")]
        notes = [f"Winner: {self.winner} ({self.winner.id}), of the pack {self.pack}"]
        origin = self.model or {}
        if measured := [f"{key} {origin[key]}" for key in ("device", "triton") if key in origin]:
            notes.append(f"Model: {', '.join(measured)}")
        if self.general:
            notes.append(
                f"General model: device {self.general.get('device')}, triton {self.general.get('triton')}"
            )
        notes += [f"Could not read {each}" for each in self.unread]
        if self.out_of_range and self.general:
            notes.append(
                "This problem lies outside the model's training range, so the general model counts too."
            )
        elif self.out_of_range:
            notes.append(
                "This problem lies outside the model's training range, so the order is not by score alone: "
                "shortlisted variants come first, and those that the prior finds far too slow come last."
            )
        if self.to_measure:
            notes.append(f"A first launch will time the leading {self.to_measure}, and keep the fastest.")
        if self.stale:
            notes.append(f"The model is stale: {self.stale}. Sweep or tune again to refit it.")
        mixed = len({variant.template.id for variant, _ in self.leaders}) > 1
        paragraphs = [
            [f"{self.engine} on {self.target}: {self.problem}"],
            [f"{count:>8}  {text}" for count, text in funnel],
            [f"   score  ({_SCALE})"]
            + [
                f"{'winner' if math.isnan(score) else f'{score:.3f}':>8}  "
                f"{f'{variant.template.name}: ' * mixed}{variant}"
                + (f"  (limit: {self.limits[variant.id]})" if variant.id in self.limits else "")
                for variant, score in self.leaders
            ],
            notes,
        ]
        return "\n\n".join("\n".join(lines) for lines in paragraphs)


class Selector:
    """Filters and ranks. The same inputs give the same pick in every process, and threads may share one."""

    def __init__(
        self,
        engine: EngineSpec,
        target: Target,
        context: Env,
        models: Sequence[BoundModel],
        build_dir: Path | None,
        rejected: Sequence[Variant] = (),
        counted: Callable[[], Counted] | None = None,
    ) -> None:
        """Of `models`, the first whose training covers a problem ranks it. `counted` replaces the prior."""
        self._engine, self._build_dir = engine, build_dir
        self._full = FullPath(engine, target, context, models, rejected, counted)
        self._fast_path = lru_cache(MOST_RESTRICTIONS)(self._new_fast_path)
        self._pinned_path = lru_cache(MOST_RESTRICTIONS)(self._new_fast_path)  # so that pins evict no others

    def pick(self, problem: Problem, options: PickOptions | None = None) -> Variant:
        path = self._path_for(problem, options)
        return (path and path.pick(problem)) or next(self._ranked(problem, options or PickOptions()))

    def traced_pick(self, problem: Problem, options: PickOptions) -> Variant | None:
        """`pick`, for a problem that may be traced. None unless one search of one scorer gives it."""
        path = None if options.batch_invariant or self._full.counted else self._path_for(problem, options)
        return path.traced_pick(problem) if path else None

    def _path_for(self, problem: Problem, options: PickOptions | None) -> "FastPath | None":
        contiguous = not problem.given
        if not options:
            return None if self._is_counted(problem) else self._fast_path(None, (), (), contiguous)
        if isinstance(options.variant, Variant | str) and not (options.ranker or options.rules):
            knobs = tuple(options.knob_values(self._engine).items())
            return self._pinned_path(options.max_workspace, (), knobs, contiguous, options.variant)
        if options.singles_out or self._is_counted(problem):
            return None
        held, knobs = self._held(problem, options), tuple(options.knob_values(self._engine).items())
        return self._fast_path(options.max_workspace, held, knobs, contiguous)

    def candidates(self, problem: Problem, options: PickOptions) -> Iterator[Variant]:
        """The pick, and then what to try in its place."""
        if self._is_counted(problem) and options.variant is None and not options.ranker:
            return next(self._open(problem, options)).variants or self._ranked(problem, options)
        return (
            self._ranked(problem, options) if options.singles_out else self._pick_and_others(problem, options)
        )

    def _pick_and_others(self, problem: Problem, options: PickOptions) -> Iterator[Variant]:
        yield (first := self.pick(problem, options))
        yield from (variant for variant in self._ranked(problem, options) if variant != first)

    def admits(self, variant: Variant, problem: Problem, options: PickOptions) -> bool:
        """Whether the rules and the caller's options allow this variant."""
        engine, full = self._engine, self._full
        extra = [
            *options.rules,
            *options.matchers(engine),
            *held_back(engine, options.knob_values(engine), None),
        ]
        alone = Catalog.of(engine.templates, [variant])
        return bool(full.rules.apply(alone, {**full.context, **problem.env}, extra)[0][0])

    def counted(self, problem: Problem, options: PickOptions) -> list[Variant]:
        """The admitted variants that the general model would rank, by id. Nothing is read for it."""
        full, extra = self._full, [*options.rules, *options.matchers(self._engine)]
        passed = full.rules.apply(full.catalog, {**full.context, **problem.env}, extra)[0]
        return full.counted().admitted(passed) if full.counted else []

    @cached_property
    def counts_all(self) -> bool:
        """Whether, with no options, the counts alone rank the whole catalog of any problem."""
        full, packs = self._full, self._engine.packs
        decided = full.models or full.rules or is_dispatched(packs) or held_back(self._engine, {}, [])
        return bool(full.counted and not decided and full.catalog and full.counted().is_whole)

    def covers(self, problem: Problem) -> bool:
        """Whether the problem lies within a model's training range."""
        return any(model.covers(problem) for model in self._full.models)

    def source(self, problem: Problem, variant: Variant) -> Source:
        """What ranked this candidate."""
        if self._full.counted and not self._full.models:
            return "prior" if self._full.counted().doubts(problem) is None else "general"
        covering = [model for model in self._full.models if model.covers(problem)]
        listing = [model for model in covering if variant in model.variants]
        return self._full.source(next(iter(listing or covering or self._full.models), None))

    def explain(
        self, problem: Problem, options: PickOptions, staleness: Callable[[Model], str | None]
    ) -> Explanation:
        found = next(self._open(problem, options))
        model, outranked = found.model, self._outranked(found, problem)
        admitted = len(found.admitted) - outranked
        leaders = list(itertools.islice(found.ranked(), min(SHOWN, admitted)))
        order = found.ranking if isinstance(found.ranking, Order) else None
        counted = self._full.counted() if order and self._full.counted else None
        limits = counted.limits(order, len(leaders)) if counted and order else []
        return Explanation(
            engine=self._engine.name,
            target=self._full.target,
            problem=problem,
            source=found.source,
            catalog=len(self._full.catalog) if self._full.listable else None,
            shortlist=len(found.admitted) + found.removed.total() if found.shortlisted else None,
            removed=dict(found.removed) | ({"another pack has precedence": outranked} if outranked else {}),
            admitted=admitted,
            leaders=leaders,
            pack=next(pack.name for pack in self._engine.packs if leaders[0][0].template in pack.templates),
            model=dict(model.model.origin) if model else None,
            stale=staleness(model.model) if model else None,
            out_of_range=bool(model and not model.covers(problem)),
            general=dict(counted.model.origin) if counted and limits else None,
            limits={variant.id: limit for (variant, _), limit in zip(leaders, limits, strict=False)},
            unread=[*order.unread] if order else [],
        )

    def native(self) -> Catalog:
        """The variants for this target's arch."""
        return self._full.native

    def _is_counted(self, problem: Problem) -> bool:
        return self._full.counted is not None and not self.covers(problem)

    def _outranked(self, found: Ranked, problem: Problem) -> int:
        if found.source != "prior":
            return 0
        env = {**self._full.context, **problem.env, **found.admitted.columns()}
        above = as_numbers(evaluate_columns([outranking(self._engine)], env)[0], len(found.admitted))
        return int(np.count_nonzero(above > above.min()))

    def _ranked(self, problem: Problem, options: PickOptions) -> Iterator[Variant]:
        seen: set[Variant] = set()
        for found in self._open(problem, options):
            variants: Iterator[Variant] = (variant for variant, _ in found.ranked() if variant not in seen)
            if options.ranker and (admitted := list(variants)):
                variants = iter(_reordered(options.ranker, problem, admitted))
            for variant in variants:
                seen.add(variant)
                yield variant
            if options.ranker:
                return

    def _open(self, problem: Problem, options: PickOptions) -> Iterator[Ranked]:
        extra = [*options.rules, *self._matchers(options, self._held(problem, options))]
        if options.variant is not None:
            return iter([self._full.pinned(options.variant, problem, extra)])
        return self._full.open(problem, extra, options.knob_values(self._engine))

    def _matchers(self, options: PickOptions, held: Pairs) -> list[ExprMatcher]:
        invariance = knob_matchers(self._engine, dict(held), ", for batch invariance") if held else []
        return [*options.matchers(self._engine), *invariance]

    def _held(self, problem: Problem, options: PickOptions) -> Pairs:
        if not options.batch_invariant or options.variant is not None:
            return ()
        return self._invariance.held(problem, options.knob_values(self._engine))

    @cached_property
    def _invariance(self) -> Invariance:
        return Invariance(self._full)

    def _new_fast_path(
        self,
        max_workspace: int | None,
        held: Pairs,
        knobs: Pairs,
        contiguous: bool,
        pin: Variant | str | None = None,
    ) -> "FastPath":
        from kernelpick.heuristics.pick.fast import FastPath  # the general model needs no scorer

        extra = self._matchers(PickOptions(knobs=dict(knobs), max_workspace=max_workspace), held)
        variant = None if pin is None else self._full.find(pin)
        return FastPath(self._full, extra, dict(knobs), contiguous, self._build_dir, variant)


def _reordered(ranker: Reorder, problem: Problem, admitted: list[Variant]) -> Sequence[Variant]:
    result, given = ranker(problem.values, admitted), set(admitted)
    order = list(result) if isinstance(result, Iterable) else []
    if not (order and all(isinstance(each, Variant) and each in given for each in order)):
        raise InputError("a ranker must return a list of one or more of the variants that it was given")
    return order
