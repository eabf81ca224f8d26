"""The fast path of a pick: scorers, built once, that filter and rank in one call."""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from kernelpick.heuristics.model import Ranker, edge, unmet
from kernelpick.heuristics.pick.full import BoundModel, FullPath, in_tie_order
from kernelpick.heuristics.pick.rules import held_back, knob_matchers, prior_of, with_precedence
from kernelpick.heuristics.ranking import margin, rank_by
from kernelpick.heuristics.scorer.lowering import Program
from kernelpick.heuristics.scorer.scorer import Scorer
from kernelpick.variants.catalog import Catalog, ExprMatcher
from kernelpick.variants.expr import ColumnEnv, Env, Expr, Lit, Ref, Value, op
from kernelpick.variants.expr.columns import Doubles
from kernelpick.variants.problem import Problem, Signature
from kernelpick.variants.template import Variant
from kernelpick.variants.tracing import decide

MOST_PRESORTED = 20_000  # variants; a scorer over the catalog needs every id, to break ties


class _Candidates:
    """A fixed set of variants, in the order that breaks ties, with their columns and their rules."""

    def __init__(self, path: "FastPath", variants: Sequence[Variant], columns: ColumnEnv) -> None:
        full, templates = path.full, {variant.template.id for variant in variants}
        self.path, self.variants, self.known = path, variants, {**full.context, **columns}
        # Only their own packs, since the rules and launches of others would only cost time.
        self.packs = [pack for pack in full.engine.packs if any(t.id in templates for t in pack.templates)]
        self.admit = op("and", full.rules.criteria(self.packs), *path.extra)


class _VariantScorer:
    """A scorer that takes problems and gives variants."""

    def __init__(self, of: _Candidates, score: Ranker | Expr, admit: Expr) -> None:
        self._variants, signature = of.variants, of.path.full.engine.signature
        admit = in_symbols(admit, signature) if of.path.contiguous else admit
        self._scorer = Scorer(score, admit, of.known, len(of.variants), build_dir=of.path.build_dir)
        self._reads_tensors = any(name.partition(".")[0] in signature.tensors for name in self._scorer.names)

    def best(self, problem: Problem) -> Variant | None:
        prepared = problem.derive(self._prepare)
        row = self._scorer.search(*prepared) if prepared else self._scorer.best(self._env(problem))
        return self._variants[row] if row >= 0 else None

    def traced_best(self, problem: Problem) -> Variant | None:
        """`best`, so that a trace of it searches again for its own sizes. None too if NumPy would search."""
        prepared = self._prepare(problem)
        row = decide(self._scorer.search, *prepared) if prepared else -1
        return self._variants[row] if row >= 0 else None

    def scores(self, problem: Problem, changes: Env) -> Doubles:
        if changes or not (prepared := problem.derive(self._prepare)):
            return self._scorer.scores({**self._env(problem), **changes})
        scores = np.full(len(self._variants), -np.inf)
        self._scorer.search(*prepared, scores.ctypes.data)
        return scores

    def _prepare(self, problem: Problem) -> tuple[Program, list[Value]] | None:
        return self._scorer.prepare(self._env(problem))

    def _env(self, problem: Problem) -> Env:
        return problem.env if self._reads_tensors else problem.symbols


class OutOfRangePick:
    """Picks for a problem outside a model's range, where the prior may veto the model's choice."""

    def __init__(self, bound: BoundModel, catalog: _Candidates) -> None:
        model, shortlist = bound.model, _Candidates(catalog.path, bound.variants, bound.columns)
        self._in_range, self._variants = model.in_range, catalog.variants
        self._rows = {variant: row for row, variant in enumerate(catalog.variants)}
        listed = set(shortlist.variants)
        self._shortlisted = np.array([variant in listed for variant in catalog.variants])
        self._favourite = _VariantScorer(shortlist, model.ranker, shortlist.admit)
        prior = prior_of(catalog.packs, catalog.path.full.target)
        self._admitted = _VariantScorer(catalog, prior, catalog.admit)
        # These two also score the edge of the range, where other variants may be admitted.
        self._ranker = _VariantScorer(catalog, model.ranker, Lit(True))
        self._seconds = _VariantScorer(catalog, prior, Lit(True))

    def pick(self, problem: Problem) -> Variant | None:
        seconds, favourite = self._admitted.scores(problem, {}), self._favourite.best(problem)
        outside = edge(problem.derive(self._unmet), problem.symbols)
        if favourite and (own := seconds[self._rows[favourite]]) > 0:
            logs = np.log([own, seconds[seconds > 0].min()])  # as in `lags`, which takes the whole catalog's
            if logs[0] - logs[1] <= margin(outside):
                return favourite

        def by_prior(changes: Env) -> Doubles:
            return self._seconds.scores(problem, changes) if changes else seconds

        by_model = partial(self._ranker.scores, problem)
        order = rank_by(by_model, by_prior, outside, self._shortlisted, seconds != -np.inf).order
        return self._variants[order[0]] if len(order) else None

    def _unmet(self, problem: Problem) -> Expr:
        return unmet(self._in_range, problem.symbols)


class FastPath:
    """Picks what `FullPath.open` would, or nothing. With a model, it lists the catalog only if it must."""

    def __init__(
        self,
        full: FullPath,
        extra: Sequence[ExprMatcher],
        knobs: Mapping[str, Value],
        contiguous: bool,  # the problems give no layouts
        build_dir: Path | None,
        pin: Variant | None = None,  # the only candidate
    ) -> None:
        self.full, self._knobs, self.contiguous, self.build_dir = full, knobs, contiguous, build_dir
        matchers = extra if pin else (*extra, *held_back(full.engine, knobs, None))
        self.extra, self._pinned = [op("==", matcher.criteria, True) for matcher in matchers], bool(pin)
        if pin:
            alone = _Candidates(self, [pin], Catalog.of(full.engine.templates, [pin]).columns())
            self._first = [_VariantScorer(alone, Lit(0), alone.admit)]
            return
        self._first = [
            _in_range(model, _Candidates(self, model.variants, model.columns))
            for model in full.shortlists(knobs)
        ]
        if not full.models and (catalog := self._catalog(None)):
            score = 0 - with_precedence(prior_of(catalog.packs, full.target), full.engine)
            self._first.append(_VariantScorer(catalog, score, catalog.admit))

    def pick(self, problem: Problem) -> Variant | None:
        for each in self._first:
            if variant := each.best(problem):
                return variant
        if self._pinned or not (self.full.models and self.full.listable):
            return None
        for model in self.full.models:
            if problem.derive(model.covers):
                return self._unlisted[model].best(problem) if model in self._unlisted else None
        return self._out_of_range.pick(problem) if self._out_of_range else None

    def traced_pick(self, problem: Problem) -> Variant | None:
        return self._first[0].traced_best(problem) if self._first else None

    @cached_property
    def _unlisted(self) -> dict[BoundModel, _VariantScorer]:
        """Scorers over the catalog, for problems in a model's range that no shortlisted variant can run."""
        catalogs = {model: self._catalog(model) for model in self.full.models}
        return {model: _in_range(model, catalog) for model, catalog in catalogs.items() if catalog}

    @cached_property
    def _out_of_range(self) -> OutOfRangePick | None:
        model = self.full.models[0]
        return OutOfRangePick(model, catalog) if (catalog := self._catalog(model)) else None

    def _catalog(self, model: BoundModel | None) -> _Candidates | None:
        full, engine, knobs = self.full, self.full.engine, self._knobs
        if len(full.catalog) > MOST_PRESORTED:
            return None
        left = full.native
        for matcher in (*knob_matchers(engine, knobs), *held_back(engine, knobs, full.checked)):
            left = left[matcher.admits(left, full.context)]
        if not (variants := in_tie_order(left)):
            return None
        catalog = Catalog.of(engine.templates, variants)
        facts = model.facts(catalog.places_in(model.variants)) if model else {}
        return _Candidates(self, variants, catalog.columns() | facts)


def _in_range(model: BoundModel, candidates: _Candidates) -> _VariantScorer:
    return _VariantScorer(candidates, model.model.ranker, op("and", model.model.in_range, candidates.admit))


def in_symbols(expr: Expr, signature: Signature) -> Expr:
    """Rewrites contiguous tensors' facts in the problem's symbols, so that a pick lays no tensor out."""

    def resolve(ref: Ref) -> Expr:
        owner, _, fact = ref.name.partition(".")
        if not ((tensor := signature.tensors.get(owner)) and (found := tensor.contiguous.get(fact))):
            return ref
        return op("if", Ref(f"problem.{owner}"), found, None) if tensor.optional else found

    return expr.substitute(resolve)
