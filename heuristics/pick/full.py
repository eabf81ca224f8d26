"""The full path of a pick: each model's shortlist and then the catalog, filtered and ranked."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kernelpick.heuristics.model import Floats, Model, edge, without
from kernelpick.heuristics.pick.counted import UNFIT, Counted, Order
from kernelpick.heuristics.pick.rules import (
    Rules,
    has_hints,
    held_back,
    is_dispatched,
    knob_matchers,
    outranking,
    prior_of,
    unchecked_with,
    with_precedence,
)
from kernelpick.heuristics.ranking import Ranking, lags, rank_candidates
from kernelpick.variants.catalog import Catalog, Matcher, most_points
from kernelpick.variants.engine import EngineSpec
from kernelpick.variants.errors import InputError, NoVariantError
from kernelpick.variants.expr import Column, Env, Expr, as_numbers, evaluate_columns
from kernelpick.variants.problem import Problem
from kernelpick.variants.target import Target
from kernelpick.variants.template import TEMPLATE, Variant

Source: TypeAlias = Literal[
    "pin",
    "batch invariance",
    "swept",
    "tuned",
    "imported",
    "model",
    "borrowed",
    "measured",
    "only",
    "general",
    "prior",
]

LEAST_MATCHES = 8  # variants of a shortlist that must match a caller's knobs
ADVICE = 4.0  # the weight of a kernel's own model at the edge of its range, beside 1 for the general model
HINTED, UNHINTED = 1.0, 0.1  # the prior's weight, with and without `work` hints
OUTRANKED = 64.0  # taken off a score for each pack that has precedence; more than scores can differ


class BoundModel:
    """A model whose rows are an engine's variants, found with no catalog. Raises InputError on a misfit."""

    def __init__(self, model: Model, engine: EngineSpec, context: Env) -> None:
        symbols = engine.signature.symbols
        if unranked := {f"problem.{name}" for name, each in symbols.items() if not each.ranked}:
            model = replace(model, in_range=without(model.in_range, unranked))
        self.model = model
        if model.origin.get("engine_id", str(engine.id)) != str(engine.id):
            raise InputError(f"it was fitted for the engine {model.origin.get('engine')}")
        known = {f"kernel.{name}" for name in (TEMPLATE, *engine.fields)}
        known |= {f"problem.{name}" for name in (*symbols, *engine.signature.layout_symbols)}
        for name in sorted(model.in_range.refs.union(*(feature.refs for feature in model.ranker.features))):
            if name.startswith(("kernel.", "problem.")) and name.partition("[")[0] not in known:
                raise InputError(f"it reads {name}, which {engine.name} does not have")
        # A variant that has left the catalog leaves the shortlist.
        found = {engine.find(row, context): place for place, row in enumerate(model.shortlist)}
        unchecked = unchecked_with(engine, model.origin.get("triton"), context)
        self.variants = in_tie_order(each for each in found if each and each.template not in unchecked)
        if not self.variants:
            raise InputError(f"{engine.name} has none of the variants on its shortlist")
        self.rejected = [variant for row in model.rejected if (variant := engine.find(row, context))]
        self.catalog = Catalog.of(engine.templates, self.variants)
        self._stored_at = np.array([*(found[variant] for variant in self.variants), -1])

    @cached_property
    def columns(self) -> dict[str, Column]:
        return self.catalog.columns() | self.facts(np.arange(len(self.variants)))

    def covers(self, problem: Problem) -> bool:
        return self.model.covers(problem.symbols)

    def facts(self, places: NDArray[np.intp]) -> dict[str, Column]:
        """The compile facts of these places in `variants`. A place of -1 gives nulls."""
        return self.model.facts_at(self._stored_at[places])


def in_tie_order(variants: Iterable[Variant]) -> list[Variant]:
    return sorted(variants, key=lambda variant: (-variant.template.priority, variant.id))


class Ranked(NamedTuple):
    """One set of candidates, after the rules and the ranking."""

    source: Source
    model: BoundModel | None
    shortlisted: bool  # the candidates were the model's shortlist, not the catalog
    removed: Counter[str]
    admitted: Catalog
    ranking: Ranking | Order
    variants: Iterator[Variant] | None = None  # of an `Order`

    def ranked(self) -> Iterator[tuple[Variant, float]]:
        """Yields variants with their scores, best first. A ranking's ties go by priority, and then by id."""
        if isinstance(self.ranking, Order):
            yield from zip(
                self.variants or (),
                itertools.chain(self.ranking.scores.tolist(), itertools.repeat(-np.inf)),
                strict=False,
            )
            return
        scores, tiers = np.nan_to_num(self.ranking.scores, nan=-np.inf), self.ranking.tiers
        for (_, score), rows in itertools.groupby(self.ranking.order, lambda row: (tiers[row], scores[row])):
            yield from ((variant, float(score) + 0.0) for variant in in_tie_order(self.admitted[list(rows)]))


class FullPath:
    """An engine's candidates, rules and models on one target."""

    def __init__(
        self,
        engine: EngineSpec,
        target: Target,
        context: Env,
        models: Sequence[BoundModel],
        rejected: Sequence[Variant],
        counted: Callable[[], Counted] | None = None,
    ) -> None:
        self.counted = counted
        self.engine, self.target, self.context, self.models = engine, target, context, models
        self.checked = [variant for each in models for variant in each.variants]
        faulty = itertools.chain(rejected, *(each.rejected for each in models))
        self.rules = Rules(engine, target, list(dict.fromkeys(faulty)))

    @cached_property
    def catalog(self) -> Catalog:
        return self.counted().catalog if self.counted else self.engine.expand(self.context)

    @cached_property
    def listable(self) -> bool:
        templates = self.engine.templates
        return sum(template.points for template in templates) <= most_points(templates)

    @cached_property
    def seconds(self) -> Expr:
        """The prior's estimate."""
        return prior_of(self.rules.packs, self.target)

    @cached_property
    def native(self) -> Catalog:
        """The variants for the target's arch."""
        runs = np.array([template.runs_on(self.target.arch) for template in self.engine.templates])
        native: Catalog = self.catalog[runs[self.catalog.template_rows]]
        return native

    def shortlists(self, knobs: Env) -> Sequence[BoundModel]:
        """The models whose shortlists have enough variants that match the caller's knobs."""
        if not (knobs and self.listable):
            return self.models
        wanted = [matcher.criteria for matcher in knob_matchers(self.engine, knobs)]
        return [
            each for each in self.models if each.catalog.where(wanted, self.context).sum() >= LEAST_MATCHES
        ]

    def open(self, problem: Problem, extra: Sequence[Matcher], knobs: Env) -> Iterator[Ranked]:
        """Ranks the shortlists, and then the catalog. `extra` must include the knobs' matchers.

        Each result has at least one variant. If there is none at all, this raises and says why.
        """
        env = {**self.context, **problem.env}
        covering = [model for model in self.models if model.covers(problem)]
        tries: list[tuple[BoundModel | None, bool]]
        tries = [(each, True) for each in self.shortlists(knobs) if each in covering]
        model = next(iter(covering or self.models), None)
        tries.append((model, model is not None and not self.listable))
        any_found = False
        for model, shortlisted in tries:
            candidates = model.catalog if model and shortlisted else self.catalog
            opt_in = held_back(self.engine, knobs, None if shortlisted else self.checked)
            passed, removed = self.rules.apply(candidates, env, [*extra, *opt_in])
            if (refused := removed.total()) < len(candidates):
                any_found = True
                admitted = candidates[passed] if refused else candidates
                if self.counted and not (covering or shortlisted):
                    counted = self.counted()
                    order = counted.rank(
                        problem, passed, self._advice(model, env) if model else self._hints(env)
                    )
                    source = self.source(model) if model else "general" if order.described else "prior"
                    yield Ranked(
                        source, model, False, removed, admitted, order, counted.variants(order, passed)
                    )
                    continue
                ranking = self._rank(model, admitted, env, favour_shortlist=not covering or shortlisted)
                yield Ranked(self.source(model), model, shortlisted, removed, admitted, ranking)
        if not any_found:
            reasons = [f"{count} by the rule '{rule}'" for rule, count in removed.items() if count]
            cause = f"of {len(candidates)} variants, these were removed: {'; '.join(reasons)}"
            if not reasons:
                unmet = {name: None for each in self.engine.templates for name in each.unmet_by(self.context)}
                cause = "the templates' constraints leave none" + "".join(
                    f"; this target fails the rule '{name}'" for name in unmet
                )
            raise NoVariantError(
                f"no variant of {self.engine.name} can run {problem} on {self.target}: {cause}"
            )

    def find(self, pin: Variant | str) -> Variant:
        if isinstance(pin, Variant):
            variant = self.engine.find(pin.row, self.context)
        else:
            variant = self._by_id.get(str(pin).strip().lower())
        if variant is None:
            shown = pin.id if isinstance(pin, Variant) else pin
            raise InputError(
                f"{self.engine.name} has no variant {shown} for {self.target}; `expand` lists them"
            )
        return variant

    def pinned(self, pin: Variant | str, problem: Problem, extra: Sequence[Matcher]) -> Ranked:
        """Ranks this variant alone, or raises if it is unknown or breaks a rule."""
        variant = self.find(pin)
        alone = Catalog.of(self.engine.templates, [variant])
        passed, removed = self.rules.apply(alone, {**self.context, **problem.env}, extra)
        if not passed[0]:
            rule = removed.most_common(1)[0][0]
            raise NoVariantError(
                f"the pinned variant {variant} cannot run {problem}: it breaks the rule '{rule}'"
            )
        first = np.zeros(1, dtype=np.intp)
        return Ranked("pin", None, False, removed, alone, Ranking(first, np.zeros(1), first, False))

    def source(self, model: BoundModel | None) -> Source:
        if model is None:
            return "prior"
        if "imported" in model.model.origin:
            return "imported"
        theirs, ours = model.model.target, self.target
        return "model" if (theirs.product, theirs.cu_count) == (ours.product, ours.cu_count) else "borrowed"

    def _advice(self, model: BoundModel, env: Env) -> Floats:
        """A model's scores outside its range, where they count for less the farther out the problem is."""
        from kernelpick.heuristics.scorer.bulk import score_columns  # the general model needs no scorer

        columns = {**env, **self.catalog.columns(), **model.facts(self.catalog.places_in(model.variants))}
        scores = np.nan_to_num(score_columns(model.model.ranker, columns, len(self.catalog)))
        return np.asarray(scores - scores.max(), dtype=np.float32) * np.float32(
            ADVICE / (1 + edge(model.model.in_range, env).distance)
        )

    def _hints(self, env: Env) -> Floats | None:
        """What an engine's descriptors say of each variant, as a score: its precedence, and the prior's."""
        if not is_dispatched(self.rules.packs):
            return None
        results = evaluate_columns([self.seconds, outranking(self.engine)], {**env, **self.catalog.columns()})
        seconds, above = (as_numbers(each, len(self.catalog)) for each in results)
        lag = np.fmin(lags(seconds, np.ones(len(seconds), dtype=bool)), UNFIT)
        weight = HINTED if has_hints(self.rules.packs) else UNHINTED
        return np.asarray(-weight * lag - OUTRANKED * above, dtype=np.float32)

    def _rank(self, model: BoundModel | None, admitted: Catalog, env: Env, favour_shortlist: bool) -> Ranking:
        places = admitted.places_in(model.variants if model else [])
        columns = {**env, **admitted.columns(), **(model.facts(places) if model else {})}
        seconds = self.seconds if model else with_precedence(self.seconds, self.engine)
        favoured = (places >= 0) & favour_shortlist
        return rank_candidates(model.model if model else None, seconds, columns, favoured)

    @cached_property
    def _by_id(self) -> dict[str, Variant]:
        return {variant.id: variant for variant in self.catalog}
