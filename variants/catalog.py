"""Catalogs, which hold many variants as columns, and the matchers that filter them."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kernelpick.variants.errors import InputError
from kernelpick.variants.expr import Column, Env, Expr, Value, as_mask, evaluate_columns
from kernelpick.variants.template import TEMPLATE, Template, Variant

MAX_POINTS = 20_000_000
MAX_VALUES = 400_000_000  # points times fields; each takes four bytes
_CHUNK = 2**16  # rows that are evaluated together, which bounds the memory of a formula's parts


def most_points(templates: Sequence[Template]) -> int:
    """The limit on the points to expand, before constraints, given these templates' number of fields."""
    return min(MAX_POINTS, MAX_VALUES // max(len(templates[0].fields), 1))


@dataclass(frozen=True, eq=False, repr=False)
class Catalog(Sequence[Variant]):
    """A sequence of variants, dictionary-encoded by field. A `Variant` is built only when asked for."""

    templates: Sequence[Template]
    levels: Mapping[str, Sequence[Value]]  # each column's distinct values; TEMPLATE comes first
    codes: NDArray[np.uint32]  # columns x variants, indexing `levels`

    @classmethod
    def expand(cls, templates: Sequence[Template], context: Env) -> Catalog:
        """Every variant of the templates. `context` holds the target's facts, or is empty."""
        points = sum(template.points for template in templates)
        if points > (most := most_points(templates)):
            largest = max(templates, key=lambda template: template.points)
            raise InputError(
                f"cannot list {points:,} variants (the limit is {most:,}); the template "
                f"{largest.name!r} has {largest.points:,}. Shorten its enums, or use grid_variants"
            )
        coder = _Coder(templates)
        codes, end = np.empty((len(coder.names), points), dtype=np.uint32), 0
        for template in templates:
            start, identity = end, {TEMPLATE: (str(template.id),)}
            for block in template.blocks:
                end += coder.cross({**identity, **block}, codes[:, end:])
            if constraints := template.constraints_in(context):
                own = cls(templates, coder.levels, codes[:, start:end])
                end = start + _keep(own.codes, own.where(constraints, context))
            if len(template.blocks) > 1:
                end = start + _keep(codes[:, start:end], _firsts(codes[:, start:end]))
        return cls(templates, coder.levels, codes[:, :end].copy() if end < points / 2 else codes[:, :end])

    @classmethod
    def of(cls, templates: Sequence[Template], variants: Sequence[Variant]) -> Catalog:
        """Build a catalog of these variants, in this order."""
        coder = _Coder(templates)
        codes = [[coder.code(name, variant.row[name]) for variant in variants] for name in coder.names]
        return cls(templates, coder.levels, np.array(codes, dtype=np.uint32))

    def __len__(self) -> int:
        return int(self.codes.shape[1])

    def __getitem__(self, row: Any) -> Any:
        """The variant in one row, or the catalog of several."""
        if not isinstance(row, int | np.integer):
            return Catalog(self.templates, self.levels, self.codes[:, row])
        template, *codes = self.codes[:, row].tolist()
        fields = list(self.levels.items())[1:]
        values = {name: levels[code] for (name, levels), code in zip(fields, codes, strict=True)}
        return Variant(self.templates[template], values)

    def __repr__(self) -> str:
        return f"<Catalog of {len(self):,} variants>"

    @cached_property
    def variants(self) -> list[Variant]:
        """All of them, built once."""
        return [*self]

    @property
    def template_rows(self) -> NDArray[np.uint32]:
        """Each variant's index in `templates`."""
        return np.asarray(self.codes[0])

    def columns(self, refs: frozenset[str] | None = None) -> dict[str, Column]:
        """The `kernel.*` columns, or just those that `refs` names."""
        wanted = None if refs is None else {ref.partition("[")[0] for ref in refs}
        return {
            f"kernel.{name}": Column.from_codes(codes, levels)
            for (name, levels), codes in zip(self.levels.items(), self.codes, strict=True)
            if wanted is None or f"kernel.{name}" in wanted
        }

    def places_in(self, variants: Sequence[Variant]) -> NDArray[np.intp]:
        """Each row's index in a short list of variants, or -1."""
        places = np.full(len(self), -1, dtype=np.intp)
        for place, variant in enumerate(variants):
            rows = np.arange(len(self))
            for (name, levels), codes in zip(self.levels.items(), self.codes, strict=True):
                value = variant.row[name]
                rows = rows[codes[rows] == levels.index(value)] if value in levels else rows[:0]
            places[rows] = place
        return places

    def where(self, conditions: Sequence[Expr], env: Env) -> NDArray[np.bool_]:
        """The rows where every condition is true."""
        mask = np.ones(len(self), dtype=bool)
        for start in range(0, len(self), _CHUNK):
            part = self[start : start + _CHUNK]
            for condition in conditions:
                (result,) = evaluate_columns([condition], {**env, **part.columns(condition.refs)})
                mask[start : start + _CHUNK] &= as_mask(result, len(part))
        return mask


class _Coder:
    """Assigns a code to each distinct value of each column."""

    def __init__(self, templates: Sequence[Template]) -> None:
        self.names = [TEMPLATE, *templates[0].fields]
        self.levels: dict[str, list[Value]] = {name: [] for name in self.names}
        self._codes: dict[tuple[str, Value], int] = {}
        for template in templates:
            self.code(TEMPLATE, str(template.id))

    def code(self, name: str, value: Value) -> int:
        if (code := self._codes.get((name, value))) is None:
            code = self._codes[name, value] = len(self.levels[name])
            self.levels[name].append(value)
        return code

    def cross(self, block: Mapping[str, Sequence[Value]], codes: NDArray[np.uint32]) -> int:
        """Write the block's cross product at the start of `codes`, and return its size."""
        axes = [[self.code(name, value) for value in block[name]] for name in self.names]
        run = size = math.prod(map(len, axes))
        if size == 1:
            codes[:, :1] = axes
            return 1
        for column, axis in zip(codes, axes, strict=True):
            run //= len(axis)
            column[:size].reshape(-1, len(axis), run)[:] = np.array(axis)[:, None]
        return size


def _keep(codes: NDArray[np.uint32], mask: NDArray[np.bool_]) -> int:
    """Move the masked points to the front, and return their number."""
    count = int(mask.sum())
    for column in codes:
        column[:count] = column[mask]
    return count


def _firsts(codes: NDArray[np.uint32]) -> NDArray[np.bool_]:
    """A mask of each point's first occurrence."""
    keys, span = np.zeros(codes.shape[1], dtype=np.int64), 1
    for column in codes:
        levels = int(column.max(initial=0)) + 1
        if span * levels >= 2**63:
            keys, span = np.unique(keys, return_inverse=True)[1], len(keys)
        keys, span = keys * levels + column, span * levels
    mask = np.zeros(len(keys), dtype=bool)
    mask[np.unique(keys, return_index=True)[1]] = True
    return mask


@dataclass(frozen=True)
class ExprMatcher:
    """A rule written as an expression, as all of a pack's are. Only these can join the scorer's C path."""

    name: str  # under which a refusal is reported
    criteria: Expr
    exempt: Sequence[Variant] = ()  # it does not apply to these

    def admits(self, candidates: Catalog, env: Env) -> NDArray[np.bool_]:
        """Which candidates apply. `env` holds the problem and the target."""
        passes = candidates.where([self.criteria], env)
        return passes | (candidates.places_in(self.exempt) >= 0) if self.exempt else passes


@dataclass(frozen=True)
class PythonMatcher:
    """A caller's rule, written as a Python predicate on each variant."""

    name: str
    test: Callable[[Variant], bool]

    def admits(self, candidates: Catalog, env: Env) -> NDArray[np.bool_]:
        return np.fromiter(map(self.test, candidates.variants), dtype=bool, count=len(candidates))


Matcher: TypeAlias = ExprMatcher | PythonMatcher
