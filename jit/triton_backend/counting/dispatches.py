"""Counting the work of an engine's variants, launch by launch, as their dispatches describe it."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache, reduce
from types import SimpleNamespace
from typing import Any

import numpy as np
from triton.runtime.autotuner import Heuristics

from kernelpick.jit.triton_backend.arguments import stand_in
from kernelpick.jit.triton_backend.counting.counter import flag_groups
from kernelpick.jit.triton_backend.counting.walk import column
from kernelpick.jit.triton_backend.live import LiveKernel
from kernelpick.jit.triton_backend.specialise import entry_of
from kernelpick.variants.catalog import Catalog
from kernelpick.variants.counts import Counts, Launched, Sizes, UnreadableError
from kernelpick.variants.dispatch import ExprDispatch, LaunchFormula, TensorDescriptorFormula
from kernelpick.variants.engine import EngineSpec
from kernelpick.variants.errors import InputError
from kernelpick.variants.expr import Column, ColumnEnv, Env, Expr, as_mask, evaluate_columns, op
from kernelpick.variants.problem import Layout, Problem
from kernelpick.variants.template import Source, Variant

MOST_GROUPS = 32  # of one launch's variants, whose counters are kept


class DispatchCounter:
    """For some of an engine's variants. Counting imports their Triton kernels; others count as no work."""

    def __init__(self, engine: EngineSpec, context: Env, variants: Sequence[Variant]) -> None:
        catalog, rows = Catalog.of(engine.templates, variants), defaultdict[Any, list[int]](list)
        for pack in engine.packs:
            if not isinstance(dispatch := pack.dispatch, ExprDispatch):
                continue
            for template in pack.templates:
                own = np.flatnonzero(catalog.template_rows == engine.templates.index(template))
                for place, formula in enumerate(dispatch.launches):
                    source = template.sources.get(formula.name) or template.sources[None]
                    rows[dispatch, place, source].extend(own)
        self._launches = [
            _Launch(dispatch, dispatch.launches[place], source, context, catalog, np.array(own))
            for (dispatch, place, source), own in rows.items()
            if own and source.language == "triton"
        ]

    def __call__(self, problem: Problem) -> list[Launched]:
        """Raises UnreadableError. A launch will word any fault of the variant that it takes."""
        try:
            return [each for launch in self._launches for each in launch.count(problem)]
        except (InputError, TypeError, ValueError) as error:
            raise UnreadableError(f"the launches: {error}") from error


class _Launch:
    """One launch of a dispatch, for the variants that run the same kernel in it."""

    def __init__(
        self,
        dispatch: ExprDispatch,
        formula: LaunchFormula,
        source: Source,
        context: Env,
        catalog: Catalog,
        rows: Any,
    ) -> None:
        self._intermediates, self._formula, self._source = dispatch.intermediates, formula, source
        self._rows, self._known = rows, {**context, **catalog[rows].columns()}
        self._counter = lru_cache(MOST_GROUPS)(self._new_counter)
        self._runs = op("and", formula.when, op(">", op("*", *formula.grid), 0))
        blocks = [each.block for each in formula.args.values() if isinstance(each, TensorDescriptorFormula)]
        self._given = [op(">", op("*", 1, *block), 0) for block in blocks]
        self._given += [each.when for each in self._intermediates]

    def count(self, problem: Problem) -> Iterator[Launched]:
        """Variants are read together if their flags agree, and they get the same tensors and descriptors."""
        env = {**self._known, **problem.env}
        for each in self._intermediates:
            facts = evaluate_columns(
                (op("if", each.when, fact, None) for fact in each.contiguous.values()), env
            )
            env |= {f"{each.name}.{name}": fact for name, fact in zip(each.contiguous, facts, strict=True)}
        tests = evaluate_columns([self._runs, *self._given], env)
        runs, *given = (as_mask(each, len(self._rows)) for each in tests)
        groups = reduce(lambda groups, each: 2 * groups + each, given, self._flag_groups)
        for group in np.unique(groups[runs]):
            rows = np.flatnonzero(runs & (groups == group))
            own, layouts = _take(env, rows), dict(problem.layouts)
            for each in self._intermediates:
                exists, dtype, *dims = _values([each.when, each.dtype, *each.shape], own)
                if exists:
                    layouts[each.name] = Layout.contiguous(dtype, tuple(int(np.max(dim)) for dim in dims))
            arguments = {
                name: _argument(each, layouts, own) for name, each in self._bound(fixed=False).items()
            }
            count = self._counter(tuple(rows.tolist()))
            yield Launched(self._rows[rows], *count((), arguments, _values(self._formula.grid, own)))

    def _bound(self, *, fixed: bool) -> dict[str, Any]:
        """The formulas of the parameters and options that the variant alone decides, or else of the rest."""
        formula, required = self._formula, entry_of(self._source).required
        bound = {**formula.by_name(required), **formula.args, **formula.constants, **formula.options}
        return {
            name: each
            for name, each in bound.items()
            if fixed == (isinstance(each, Expr) and each.refs <= self._known.keys())
        }

    @cached_property
    def _configs(self) -> list[dict[str, Any]]:
        rows, fixed = self._rows, self._bound(fixed=True)
        results = evaluate_columns(fixed.values(), self._known)
        columns = [each.tolist() if isinstance(each, Column) else [each] * len(rows) for each in results]
        return [dict(zip(fixed, values, strict=True)) for _, *values in zip(rows, *columns, strict=True)]

    @cached_property
    def _flag_groups(self) -> Any:
        return flag_groups(self._configs)

    def _new_counter(self, rows: Sequence[int]) -> Callable[..., tuple[Counts, Sizes]]:
        entry, configs = entry_of(self._source), [self._configs[row] for row in rows]
        return LiveKernel(Heuristics(entry.kernel, (), entry.heuristics)).counter(configs)


def _take(env: ColumnEnv, rows: Any) -> ColumnEnv:
    return {name: each.take(rows) if isinstance(each, Column) else each for name, each in env.items()}


def _argument(
    formula: Expr | TensorDescriptorFormula | str, layouts: Mapping[str, Layout], env: ColumnEnv
) -> Any:
    if isinstance(formula, Expr):
        return _values([formula], env)[0]
    if isinstance(formula, str):
        return stand_in(layouts[formula]) if formula in layouts else None
    block, layout = _values(formula.block, env), layouts.get(formula.tensor)
    if layout is None or not all(map(np.all, block)):
        return None
    shape = layout.dims if formula.shape is None else _values(formula.shape, env)
    strides = layout.strides if formula.strides is None else _values(formula.strides, env)
    return SimpleNamespace(base=stand_in(layout), shape=shape, strides=strides, block_shape=block)


def _values(exprs: Iterable[Expr], env: ColumnEnv) -> list[Any]:
    """For each, one value if the variants agree, or else an array."""
    results = evaluate_columns(exprs, env)
    return [column(each.tolist()) if isinstance(each, Column) else each for each in results]
