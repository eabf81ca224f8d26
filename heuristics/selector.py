"""Choosing among an engine's variants for one target: filter, rank, and what to try next."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kernelpick.heuristics import prior
from kernelpick.heuristics.explanation import Explanation, Source
from kernelpick.heuristics.model import Model, Ranker
from kernelpick.heuristics.ranking import Ranking, rank_candidates
from kernelpick.heuristics.rules import Rules, has_value
from kernelpick.heuristics.scorer import Scorer
from kernelpick.heuristics.shortlisted import Shortlisted, in_tie_order
from kernelpick.variants.catalog import MAX_POINTS, Catalog
from kernelpick.variants.engine import EngineSpec
from kernelpick.variants.errors import InputError, NoVariantError, suggest
from kernelpick.variants.expr import ColumnEnv, Env, Expr, Value, op
from kernelpick.variants.matcher import ExprMatcher, Matcher
from kernelpick.variants.problem import Problem
from kernelpick.variants.target import Target
from kernelpick.variants.template import Variant

Reorder: TypeAlias = Callable[[Mapping[str, Value], Sequence[Variant]], Sequence[Variant]]

LEADERS = 5  # that an explanation shows
FEW_SURVIVORS = 8
MOST_PRESORTED = 20_000  # variants; the compiled prior needs every id, to break ties


class Wishes(NamedTuple):
    """What a caller asks of a pick."""

    variant: Variant | str | None = None
    knobs: Mapping[str, object] | None = None
    ranker: Reorder | None = None
    rules: Sequence[Matcher] = ()  # beside the engine's own

    def __bool__(self) -> bool:
        return self.variant is not None or bool(self.knobs or self.ranker or self.rules)


class _Round(NamedTuple):
    """Some candidates, put through the rules and scored."""

    source: Source
    model: Shortlisted | None
    shortlisted: bool  # the candidates were the model's shortlist, not the catalog
    removed: Counter[str]
    admitted: Catalog
    order: NDArray[np.intp]
    scores: NDArray[np.float64]

    def ranked(self) -> Iterator[tuple[Variant, float]]:
        """Best first; among equals, higher priority and then lower id."""
        scores = np.nan_to_num(self.scores, nan=-np.inf)
        for score, rows in itertools.groupby(self.order, scores.__getitem__):
            yield from ((variant, float(score) + 0.0) for variant in in_tie_order(self.admitted[list(rows)]))


class Selector:
    """The same inputs give the same pick in every process. Threads may share one."""

    def __init__(
        self,
        engine: EngineSpec,
        target: Target,
        context: Env,
        models: Sequence[Shortlisted],
        build_dir: Path | None,
        rejected: Sequence[Variant] = (),
    ) -> None:
        """Of `models`, the first whose training covers a problem ranks it."""
        self._engine, self._target, self._context, self._build_dir = engine, target, context, build_dir
        self._models = models
        self._rules = Rules(
            engine,
            target,
            list(dict.fromkeys(itertools.chain(rejected, *(each.rejected for each in models)))),
        )

    def pick(self, problem: Problem, wishes: Wishes | None = None) -> Variant:
        if not wishes:
            for scorer, variants, reads_tensors in self._compiled:
                row = scorer.best(problem.env if reads_tensors else problem.symbols)
                if row >= 0:
                    return variants[row]
        return next(self._ranked(problem, wishes or Wishes()))

    def candidates(self, problem: Problem, wishes: Wishes) -> Iterator[Variant]:
        """The pick, and then what to try in its place."""
        if wishes:
            yield from self._ranked(problem, wishes)
            return
        yield (first := self.pick(problem))
        yield from (variant for variant in self._ranked(problem, wishes) if variant != first)

    def explain(
        self, problem: Problem, wishes: Wishes, staleness: Callable[[Model], str | None]
    ) -> Explanation:
        found = next(self._rounds(problem, wishes))
        model = found.model
        return Explanation(
            engine=self._engine.name,
            target=self._target,
            problem=problem,
            source=found.source,
            catalog=len(self._catalog) if self._listable else None,
            shortlist=len(found.admitted) + found.removed.total() if found.shortlisted else None,
            removed=dict(found.removed),
            admitted=len(found.admitted),
            leaders=list(itertools.islice(found.ranked(), LEADERS)),
            model=model.model.origin if model else None,
            stale=staleness(model.model) if model else None,
            out_of_range=bool(model and not model.covers(problem)),
        )

    def native(self) -> Catalog:
        """The variants for this target's arch."""
        runs = np.array([template.runs_on(self._target.arch) for template in self._engine.templates])
        native: Catalog = self._catalog[runs[self._catalog.template_rows]]
        return native

    @cached_property
    def _catalog(self) -> Catalog:
        return self._engine.expand(self._context)

    @property
    def _listable(self) -> bool:
        return sum(template.points for template in self._engine.templates) <= MAX_POINTS

    @cached_property
    def _seconds(self) -> Expr:
        return prior.estimate(self._engine.workload, self._target)

    @cached_property
    def _compiled(self) -> list[tuple[Scorer, Sequence[Variant], bool]]:
        """The common cases of `_rounds`, each as one call that filters and ranks."""
        rules = self._rules.criteria
        if rules is None:
            return []
        cases: list[tuple[Ranker | Expr, Expr, Sequence[Variant], ColumnEnv]] = [
            (each.model.ranker, op("and", each.model.in_range, rules), each.variants, each.columns)
            for each in self._models
        ]
        if not self._models and len(self._catalog) <= MOST_PRESORTED:
            variants = in_tie_order(self._catalog)
            cases.append(
                (0 - self._seconds, rules, variants, Catalog.of(self._engine.templates, variants).columns())
            )
        tensors = tuple(f"{name}." for name in self._engine.signature.tensors)
        compiled = []
        for score, admit, candidates, columns in cases:
            scorer = Scorer(
                score, admit, {**self._context, **columns}, len(candidates), build_dir=self._build_dir
            )
            refs = admit.refs.union(
                *(each.refs for each in (score.features if isinstance(score, Ranker) else [score]))
            )
            compiled.append((scorer, candidates, any(ref.startswith(tensors) for ref in refs)))
        return compiled

    def _ranked(self, problem: Problem, wishes: Wishes) -> Iterator[Variant]:
        seen: set[Variant] = set()
        for found in self._rounds(problem, wishes):
            variants: Iterator[Variant] = (variant for variant, _ in found.ranked() if variant not in seen)
            if wishes.ranker and (admitted := list(variants)):
                variants = iter(_reordered(wishes.ranker, problem, admitted))
            for variant in variants:
                seen.add(variant)
                yield variant
            if wishes.ranker:
                return

    def _rounds(self, problem: Problem, wishes: Wishes) -> Iterator[_Round]:
        """Each has at least one variant. If there is none at all, this raises and says why."""
        env = {**self._context, **problem.env}
        knobs = [*wishes.rules, *self._knobs(wishes.knobs or {})]
        if wishes.variant is not None:
            yield self._pinned(wishes.variant, problem, env, knobs)
            return
        covering = [model for model in self._models if model.covers(problem)]
        tries: list[tuple[Shortlisted | None, bool]] = [(model, True) for model in covering]
        model = next(iter(covering or self._models), None)
        tries.append((model, model is not None and not self._listable))
        any_found = False
        for model, shortlisted in tries:
            candidates = model.catalog if model and shortlisted else self._catalog
            passed, removed = self._rules.apply(candidates, env, knobs)
            # The shortlist was not chosen with these knobs in mind, and may have little left for them.
            if passed.sum() >= (FEW_SURVIVORS if wishes.knobs and shortlisted and self._listable else 1):
                any_found = True
                admitted = candidates[passed]
                ranking = self._rank(model, admitted, env, favour_shortlist=not covering or shortlisted)
                source = self._source(model)
                yield _Round(source, model, shortlisted, removed, admitted, ranking.order, ranking.scores)
        if not any_found:
            reasons = [f"{count} by the rule '{rule}'" for rule, count in removed.items() if count]
            cause = f"of {len(candidates)} variants, these were removed: {'; '.join(reasons)}"
            raise NoVariantError(
                f"no variant of {self._engine.name} can run {problem} on {self._target}: "
                + (cause if reasons else "the templates' constraints leave none")
            )

    def _rank(
        self, model: Shortlisted | None, admitted: Catalog, env: Env, favour_shortlist: bool
    ) -> Ranking:
        places = admitted.places_in(model.variants if model else [])
        columns = {**env, **admitted.columns(), **(model.facts(places) if model else {})}
        return rank_candidates(
            model.model if model else None, self._seconds, columns, (places >= 0) & favour_shortlist
        )

    def _source(self, model: Shortlisted | None) -> Source:
        if model is None:
            return "prior"
        theirs, ours = model.model.target, self._target
        return "model" if (theirs.product, theirs.cu_count) == (ours.product, ours.cu_count) else "borrowed"

    def _pinned(self, pin: Variant | str, problem: Problem, env: Env, knobs: Sequence[Matcher]) -> _Round:
        if isinstance(pin, Variant):
            variant = self._engine.find(pin.row, self._context)
        else:
            variant = self._by_id.get(str(pin).strip().lower())
        if variant is None:
            shown = pin.id if isinstance(pin, Variant) else pin
            raise InputError(
                f"{self._engine.name} has no variant {shown} for {self._target}; `expand` lists them"
            )
        alone = Catalog.of(self._engine.templates, [variant])
        passed, removed = self._rules.apply(alone, env, knobs)
        if not passed[0]:
            rule = removed.most_common(1)[0][0]
            raise NoVariantError(
                f"the pinned variant {variant} cannot run {problem}: it breaks the rule '{rule}'"
            )
        return _Round("pin", None, False, removed, alone, np.zeros(1, dtype=np.intp), np.zeros(1))

    @cached_property
    def _by_id(self) -> dict[str, Variant]:
        return {variant.id: variant for variant in self._catalog}

    def _knobs(self, knobs: Mapping[str, object]) -> list[Matcher]:
        fields, matchers = self._engine.fields, list[Matcher]()
        for name, given in knobs.items():
            if name not in fields:
                raise InputError(f"{self._engine.name} has no field {name!r}; {suggest(name, fields)}")
            value = fields[name].normalise(given)
            matchers.append(ExprMatcher(f"{name} must be {value}", has_value(name, value)))
        return matchers


def _reordered(ranker: Reorder, problem: Problem, admitted: list[Variant]) -> Sequence[Variant]:
    order = list(ranker(problem.values, admitted))
    if not order or not set(order) <= set(admitted):
        raise InputError("a ranker must return one or more of the variants that it was given")
    return order
