"""Guessing what a kernel does from nothing but the names and values of its columns."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from numbers import Real
from statistics import median
from typing import Any, NamedTuple, TypeAlias

from kernelpick.variants.dispatch import Work, Workload
from kernelpick.variants.expr import Expr, Lit, Ref, op
from kernelpick.variants.problem import is_layout_symbol
from kernelpick.variants.template import COMPILER_OPTIONS

Columns: TypeAlias = Mapping[str, Iterable[Any]]

ELEMENT_BYTES = 2  # half precision, the usual case
PARTIAL_BYTES = 4
SMALLEST_TILE = 16  # a matrix unit's edge; a column of smaller values is a tile only if its name says so
CONTRACTION_AXES = 3
PIPELINED_MULTIPLE = 16  # Triton vectorises, and so pipelines, only rows that it knows to be such a multiple


class Count(NamedTuple):
    """A column of positive whole numbers."""

    name: str
    values: set[int]
    expr: Expr


class Axis(NamedTuple):
    """A problem's size, and the knob that tiles it."""

    size: Count
    tile: Count


def guess_workload(problem_columns: Columns, variant_columns: Columns) -> Workload:
    """The likely launches of a tiled kernel. Each mapping takes a name, without its prefix, to its values."""
    sizes = _counts("problem", problem_columns)
    sizes = [size for size in sizes if not ("stride" in size.name.lower() or is_layout_symbol(size.name))]
    knobs = _counts("kernel", variant_columns)
    given = {knob.name: knob.expr for knob in knobs}
    work = Work(warps=given.get("num_warps", Lit(4)), stages=given.get("num_stages", Lit(2)))

    knobs = [knob for knob in knobs if knob.name not in COMPILER_OPTIONS]
    split = next((knob for knob in knobs if "split" in knob.name.lower() and max(knob.values) > 1), None)
    tiles = [knob for knob in knobs if knob is not split and _is_mostly_powers_of_two(knob.values)]
    axes = _pair(sizes, tiles)
    if not axes:
        return (work,)
    if split:
        axes.sort(key=lambda axis: _affinity(axis.size.name, split.name))

    # The last axis is a loop inside each program when there are three, or when it can be split.
    loop = axes.pop() if split or len(axes) >= CONTRACTION_AXES else None
    tiled = [axis.size for axis in (*axes, loop) if axis]
    batch = [size.expr for size in sizes if size not in tiled]
    return _launches(work, axes, loop, batch, split.expr if split else None)


def _launches(
    work: Work, axes: list[Axis], loop: Axis | None, batch: list[Expr], split: Expr | None
) -> Workload:
    tiles = _product([*batch, *(op("ceil_div", axis.size.expr, axis.tile.expr) for axis in axes)])
    area = _product([axis.tile.expr for axis in axes])
    outputs = _product([*batch, *(axis.size.expr for axis in axes)])
    work = replace(work, programs=tiles, accumulators=area, store_bytes=ELEMENT_BYTES * area)
    if loop is None:  # an element read for each one written
        moved = 2 * ELEMENT_BYTES
        return (replace(work, store_bytes=moved * area, unique_bytes=moved * outputs),)

    size, tile = loop.size.expr, loop.tile.expr
    if len(axes) + 1 >= CONTRACTION_AXES:  # an operand for each pair of axes, as in a matrix product
        edges = op("+", *(axis.tile.expr for axis in axes))
        faces = op("+", *(a.size.expr * b.size.expr for a, b in combinations([*axes, loop], 2)))
        # An operand's rows run along one of the last two axes. One aligned operand is enough to need buffers.
        aligned = (op("divisible", axis.size.expr, PIPELINED_MULTIPLE) for axis in (axes[-1], loop))
        stages = op("if", op("or", *aligned), work.stages, 1)
        work = replace(work, stages=stages, load_bytes=ELEMENT_BYTES * edges * tile, flops=2 * area * tile)
        elements = _product([*batch, faces])
    else:
        work = replace(work, load_bytes=ELEMENT_BYTES * area * tile)
        elements = outputs * size
    work = replace(work, steps=op("ceil_div", size, tile), unique_bytes=ELEMENT_BYTES * elements)
    if split is None:
        return (work,)

    is_split = op(">", split, 1)
    partial = replace(
        work,
        programs=tiles * split,
        steps=op("ceil_div", size, tile * split),
        store_bytes=area * op("if", is_split, PARTIAL_BYTES, ELEMENT_BYTES),
    )
    return partial, Work(when=is_split, unique_bytes=outputs * (split * PARTIAL_BYTES + ELEMENT_BYTES))


def _counts(prefix: str, columns: Columns) -> list[Count]:
    counts = []
    for name, column in columns.items():
        distinct = set(column)
        numbers = [float(v) for v in distinct if isinstance(v, Real) and not isinstance(v, bool)]
        numbers = [number for number in numbers if math.isfinite(number)]
        values = {int(number) for number in numbers if number >= 1}
        if values and all(number.is_integer() for number in numbers):
            expr: Expr = Ref(f"{prefix}.{name}")
            if len(values) < len(distinct):  # nulls, zeros or words, which usually ask for a default
                expr = op("value_or_default", op("max", expr, min(values)), min(values))
            counts.append(Count(name, values, expr))
    return counts


def _is_mostly_powers_of_two(values: set[int]) -> bool:
    """Three times a power of two counts, as in 96 and 192, but only beside a true one."""
    odd_parts = [value // (value & -value) for value in values]
    return 1 in odd_parts and 2 * sum(part <= 3 for part in odd_parts) > len(values)


def _pair(sizes: list[Count], tiles: list[Count]) -> list[Axis]:
    """Each tile with the size that it cuts, in the sizes' order: by name, and failing that by position."""
    found: dict[str, Count] = {}
    related = [Axis(size, tile) for size in sizes for tile in tiles if _affinity(size.name, tile.name)]
    related.sort(key=_plausibility, reverse=True)
    for size, tile in related:
        if size.name not in found and tile not in found.values():
            found[size.name] = tile

    named = [tile for _, tile in related]
    spare = [tile for tile in tiles if tile not in named and max(tile.values) >= SMALLEST_TILE]
    spare = _largest(spare, max(CONTRACTION_AXES - len(found), 0))
    uncut = _largest([size for size in sizes if size.name not in found], len(spare))
    found |= {size.name: tile for size, tile in zip(uncut, _largest(spare, len(uncut)), strict=True)}
    return [Axis(size, found[size.name]) for size in sizes if size.name in found]


def _plausibility(axis: Axis) -> tuple[float, ...]:
    """Of two columns named after one size, the larger is its tile and the smaller groups such tiles."""
    tile = median(axis.tile.values)
    return tile >= SMALLEST_TILE, _affinity(axis.size.name, axis.tile.name), tile, median(axis.size.values)


def _largest(counts: list[Count], number: int) -> list[Count]:
    """The `number` columns of largest values, in their own order."""
    kept = sorted(counts, key=lambda count: -median(count.values))[:number]
    return [count for count in counts if count in kept]


def _affinity(size: str, knob: str) -> int:
    """How clearly the knob's name points at the size's; 0 when it does not."""
    ours, theirs = _words(size), _words(knob)
    if not (ours and theirs):
        return 0
    if set(ours) <= set(theirs):  # M and BLOCK_SIZE_M
        return 3
    last = theirs[-1]
    letter = last[-1] if len(last) <= 2 else None
    if last in ours or [letter] == ours:  # head_dim and BLOCK_DIM; T and BT
        return 2
    return int(any(word[0] == letter for word in ours))  # seq_len and BLOCK_S


def _words(name: str) -> list[str]:
    words = re.findall(r"[a-z]+\d*|\d+", re.sub(r"([a-z])([A-Z])", r"\1 \2", name).lower())
    return [word for word in words if word != "size"]  # sizes and tiles alike carry it


def _product(factors: Sequence[Expr]) -> Expr:
    return op("*", *factors) if len(factors) > 1 else factors[0] if factors else Lit(1)
