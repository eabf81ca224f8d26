"""Guessing what a kernel does from nothing but its columns' names and values."""

import re
from collections.abc import Iterable, Mapping
from functools import reduce
from itertools import combinations
from numbers import Real
from operator import add, mul
from typing import Any, NamedTuple, TypeAlias

from kernelpick.variants.expr import Expr, Lit, Ref, op
from kernelpick.variants.workload import Work, Workload

Columns: TypeAlias = Mapping[str, Iterable[Any]]
Sizes: TypeAlias = dict[str, set[int]]

ELEMENT_BYTES = 2  # half precision, the usual case
PARTIAL_BYTES = 4
SMALLEST_TILE = 16  # a column that never reaches a matrix unit's edge counts something else
MOST_AXES = 3
DEFAULT_WARPS, DEFAULT_STAGES = 4, 2
_OPTIONS = {"num_warps", "num_stages", "num_ctas", "maxnreg", "waves_per_eu", "matrix_instr_nonkdim", "kpack"}


class Axis(NamedTuple):
    size: Expr
    tile: Expr


def guess_workload(problem_columns: Columns, variant_columns: Columns) -> Workload:
    """The likely launches of a tiled kernel. Columns map a name, without its prefix, to its values."""
    sizes, knobs = _counts(problem_columns), _counts(variant_columns)
    warps = _knob("num_warps", DEFAULT_WARPS) if "num_warps" in knobs else Lit(DEFAULT_WARPS)
    stages = _knob("num_stages", DEFAULT_STAGES) if "num_stages" in knobs else Lit(DEFAULT_STAGES)
    knobs = {name: values for name, values in knobs.items() if name not in _OPTIONS}
    split = next((name for name in knobs if "split" in name.lower() and max(knobs[name]) > 1), None)
    tiles = {name: values for name, values in knobs.items() if name != split and _is_tile(values)}
    pairs = _pair(sizes, tiles)
    axes = [Axis(_size(size), _knob(tile, min(tiles[tile]))) for size, tile in pairs]
    if not axes:
        return (Work(warps=warps, stages=stages),)
    if len(axes) < MOST_AXES:
        return (_streaming(axes, warps, stages),)
    return _contraction(axes, warps, stages, _knob(split, 1) if split else None)


def _counts(columns: Columns) -> Sizes:
    found = {}
    for name, column in columns.items():
        values = [value for value in set(column) if value is not None and value == value]
        if values and all(isinstance(v, Real) and not isinstance(v, bool) and v % 1 == 0 for v in values):
            found[name] = set(map(int, values))
    return found


def _is_tile(values: set[int]) -> bool:
    return max(values) >= SMALLEST_TILE and 2 * sum(value.bit_count() == 1 for value in values) >= len(values)


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z]+|\d+", re.sub(r"([a-z])([A-Z])", r"\1 \2", name).lower())


def _pair(sizes: Sizes, tiles: Sizes) -> list[tuple[str, str]]:
    named = {}
    for size in sizes:
        for tile in sorted(tiles, key=lambda name: -max(tiles[name])):
            if tile not in named.values() and _words(tile)[-1:] == _words(size)[-1:]:
                named[size] = tile
                break
    rest = zip(
        [s for s in sizes if s not in named], [t for t in tiles if t not in named.values()], strict=False
    )
    return [*named.items(), *rest][:MOST_AXES]


def _size(name: str) -> Expr:
    return op("value_or_default", Ref(f"problem.{name}"), 1)


def _knob(name: str, default: int) -> Expr:
    return op("max", op("value_or_default", Ref(f"kernel.{name}"), default), 1)


def _streaming(axes: list[Axis], warps: Expr, stages: Expr) -> Work:
    tile = reduce(mul, (axis.tile for axis in axes))
    return Work(
        programs=reduce(mul, (op("ceil_div", *axis) for axis in axes)),
        warps=warps,
        stages=stages,
        store_bytes=2 * ELEMENT_BYTES * tile,
        accumulators=tile,
        unique_bytes=2 * ELEMENT_BYTES * reduce(mul, (axis.size for axis in axes)),
    )


def _contraction(axes: list[Axis], warps: Expr, stages: Expr, split: Expr | None) -> Workload:
    rows, columns, inner = axes
    tiles = op("ceil_div", *rows) * op("ceil_div", *columns)
    area, outputs = rows.tile * columns.tile, rows.size * columns.size
    operands = ELEMENT_BYTES * reduce(add, (a.size * b.size for a, b in combinations(axes, 2)))
    main = Work(
        programs=tiles * split if split else tiles,
        warps=warps,
        stages=stages,
        steps=op("ceil_div", inner.size, inner.tile * split if split else inner.tile),
        load_bytes=ELEMENT_BYTES * (rows.tile + columns.tile) * inner.tile,
        flops=2 * area * inner.tile,
        store_bytes=area
        * (op("if", op(">", split, 1), PARTIAL_BYTES, ELEMENT_BYTES) if split else ELEMENT_BYTES),
        accumulators=area,
        unique_bytes=operands,
    )
    if split is None:
        return (main,)
    return main, Work(when=op(">", split, 1), unique_bytes=outputs * (split * PARTIAL_BYTES + ELEMENT_BYTES))
