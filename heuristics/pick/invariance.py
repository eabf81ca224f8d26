"""Batch invariance: fixing the fields that change a sum's order, at values that suit every batch size."""

from collections import defaultdict
from collections.abc import Mapping
from functools import lru_cache
from typing import TypeAlias

import numpy as np

from kernelpick.heuristics.pick.counted import Order
from kernelpick.heuristics.pick.full import FullPath, Ranked
from kernelpick.heuristics.pick.rules import knob_matchers, routes
from kernelpick.variants.catalog import ExprMatcher
from kernelpick.variants.errors import InputError, NoVariantError
from kernelpick.variants.expr import Expr, Lit, Ref, Value, op
from kernelpick.variants.problem import Problem, is_layout_symbol
from kernelpick.variants.template import TEMPLATE

Pairs: TypeAlias = tuple[tuple[str, Value], ...]

BATCHES = (1, 16, 256, 4096)  # the held values are those that do best over these together
MOST_HELD = 4096  # problems, ignoring their batch, whose held values are cached


class Invariance:
    """Chooses the values to hold. Raises InputError for an engine that declares no batch."""

    def __init__(self, full: FullPath) -> None:
        self._full, engine = full, full.engine
        self._batch = {f"problem.{name}" for name, each in engine.signature.symbols.items() if each.batch}
        if not self._batch:
            raise InputError(
                f"{engine.name} has no batch-invariant mode, since it declares no batch; turn the mode off, "
                'or mark its batch symbols with "batch" and its fields with "changes_sum_order"'
            )
        self._fields = [name for name, field in engine.fields.items() if field.changes_sum_order]
        if len(engine.templates) > 1:
            self._fields.append(TEMPLATE)  # another source may sum in any order
        # Null means unknown, so a matcher that is true of a null batch is true of every batch.
        self._for_every_batch = [
            ExprMatcher(
                f"{matcher.name}, for every batch size",
                op("if", pack.holds, matcher.criteria.substitute(self._without_batch), True),
            )
            for pack in engine.packs
            for matcher in pack.matchers
        ]
        self._choose = lru_cache(MOST_HELD)(self._best_values)

    def held(self, problem: Problem, knobs: Mapping[str, Value]) -> Pairs:
        """The fields to hold, with their values.

        These depend on nothing that may differ between two batches of one layer: not on the layouts, and
        not on knobs that set other fields.
        """
        symbols = {**problem.symbols, **problem.signature.held_for}
        rest = tuple(
            item for item in symbols.items() if not (item[0] in self._batch or is_layout_symbol(item[0]))
        )
        relevant = {*self._fields, *routes(self._full.engine, knobs)}
        return self._choose(rest, tuple(item for item in knobs.items() if item[0] in relevant))

    def _best_values(self, rest: Pairs, knobs: Pairs) -> Pairs:
        if not self._fields:
            return ()
        rules = [*knob_matchers(self._full.engine, dict(knobs)), *self._for_every_batch]
        scores: defaultdict[Pairs, list[float]] = defaultdict(list)
        for size in BATCHES:
            problem = Problem(self._full.engine.signature, dict.fromkeys(self._batch, size) | dict(rest))
            try:
                found = next(self._full.open(problem, rules, dict(knobs)))
            except NoVariantError as error:
                if scores:
                    break  # this batch is past the hardware's limits
                raise NoVariantError(
                    f"batch-invariant mode needs a variant that suits every batch size, but {error}"
                ) from None
            for values, score in self._best_scores(found).items():
                scores[values].append(score)
        return max(sorted(scores, key=repr), key=lambda values: (len(scores[values]), sum(scores[values])))

    def _best_scores(self, found: Ranked) -> dict[Pairs, float]:
        """For each choice of the held values, the score of its best variant."""
        if isinstance(found.ranking, Order):
            ranked = [*found.ranked()][: len(found.ranking.rows)]
            return {
                tuple((name, each.row[name]) for name in self._fields): score
                for each, score in reversed(ranked)
            }
        columns, scores = found.admitted.columns(), np.nan_to_num(found.ranking.scores, nan=-np.inf)
        rows = list(zip(*(columns[f"kernel.{name}"].tolist() for name in self._fields), strict=True))
        best = {rows[row]: float(scores[row]) for row in found.ranking.order[::-1]}
        return {tuple(zip(self._fields, values, strict=True)): score for values, score in best.items()}

    def _without_batch(self, ref: Ref) -> Expr:
        """Gives null for a name whose value depends on the batch."""
        owner, _, fact = ref.name.partition(".")
        reads: tuple[Expr, ...] = (ref,)
        if tensor := self._full.engine.signature.tensors.get(owner):
            whole = fact in ("dims", "strides", "small")
            reads = tensor.shape if whole else (tensor.contiguous.get(fact, ref),)
        return Lit(None) if any(each.refs & self._batch for each in reads) else ref
