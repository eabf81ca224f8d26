"""A kernel's values as a graph of tiles, and what is known of the indices and masks among them."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import triton.language as tl

from kernelpick.jit.triton_backend.counting import symbols
from kernelpick.jit.triton_backend.counting.symbols import ALIGNMENT, Formulas, Number, Symbol, is_exactly

ON_NUMBERS: dict[str, Any] = {
    **{
        name: getattr(operator, name)
        for name in ("add", "sub", "mul", "pow", "lt", "le", "gt", "ge", "eq", "ne")
    },
    **{
        name: symbols.on_integers(getattr(operator, name))
        for name in ("and_", "or_", "xor", "lshift", "rshift")
    },
    "truediv": np.divide,
    "floordiv": symbols.floor_div,
    "cdiv": symbols.ceil_div,
    "mod": symbols.remainder,
    "minimum": symbols.least_but_at_the_edge,
    "maximum": symbols.most,
}
MOST_INDEX = 2**53
COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
DIVISION, CONSTANT_DIVISION, FLOAT_DIVISION = 8.0, 2.0, 2.0  # instructions for each element


@dataclass(eq=False)
class Scope:
    """The kernel's body, a loop's, or a branch."""

    parent: "Scope | None"
    kind: str  # body, for, while, unrolled or branch
    start: int  # the place of its first tile
    end: int = 0
    runs: Number = 1  # for each run of its parent
    compiled: Any = 1.0
    copies: Any = 1.0
    stages: Any = None

    @property
    def loop(self) -> "Scope":
        """The nearest loop that is not unrolled, or else the body."""
        return self if self.kind in ("for", "while") or not self.parent else self.parent.loop

    @property
    def configs(self) -> Any:
        """1 for each config that has this code."""
        return self.compiled * self.parent.configs if self.parent else 1.0

    def holds(self, other: "Scope | None") -> bool:
        return other is self or (other is not None and self.holds(other.parent))


class Axis(NamedTuple):
    """How an index, an address or a mask changes along one axis of its tile."""

    step: Number | None = 0  # from one element to the next; None if it is irregular
    align: Number = 1  # the compiler's divisor of each run's first element
    run: Number | None = None  # the elements for which the step holds; None for all
    known: Number | None = None  # those for which the compiler knows it
    limit: Number | None = None  # of a mask: the leading elements that it keeps


IRREGULAR = Axis(None)


@dataclass(eq=False)
class Tile:
    """The result of one operation. A scalar has no axes."""

    operation: str
    shape: tuple[Any, ...]
    dtype: Any
    inputs: list["Tile"]
    scope: Scope
    place: int
    cost: float = 1.0
    base: Number | None = None  # the first element of an index
    align: Number = 1  # the compiler's divisor of every element
    axes: tuple[Axis, ...] = ()
    tensor: str | None = None  # that a pointer points into
    details: dict[str, Any] = field(default_factory=dict)

    @property
    def is_index(self) -> bool:
        return not self.dtype.is_floating()

    @property
    def itemsize(self) -> float:
        return 8.0 if self.dtype.is_ptr() else self.dtype.primitive_bitwidth / 8


class Graph(Formulas):
    """The tiles of one walk, in the order in which they are made."""

    def __init__(self, unrolls: bool = False) -> None:
        """With `unrolls`, each trip of a `static_range` is walked, and its counter is a plain number."""
        super().__init__()
        self.unrolls = unrolls
        self.tiles: list[Tile] = []
        self.scope = Scope(None, "body", 0)
        self.scopes = [self.scope]
        self.unread: dict[str, None] = {}
        self._same: dict[tuple[Any, ...], Tile] = {}

    def tile(
        self, operation: str, shape: Sequence[Any], dtype: Any, inputs: Sequence[Tile], **known: Any
    ) -> Tile:
        """Work that does not depend on a loop is moved out of it, as the compiler does."""
        scope = self.scope
        if operation not in ("load", "store", "atomic", "carried"):
            while scope.parent and _may_leave(scope) and not any(scope.holds(each.scope) for each in inputs):
                scope = scope.parent
        known.setdefault("axes", (IRREGULAR,) * len(shape))
        self.tiles.append(Tile(operation, tuple(shape), dtype, list(inputs), scope, len(self.tiles), **known))
        return self.tiles[-1]

    def view(self, tile: Tile, operation: str = "view", **changes: Any) -> Tile:
        """The same elements, which costs nothing."""
        kept = {name: getattr(tile, name) for name in ("shape", "dtype", "base", "align", "axes", "tensor")}
        return self.tile(operation, inputs=[tile], cost=0.0, **kept | changes)

    def lift(self, value: Any) -> Tile:
        """A constexpr as a scalar."""
        if isinstance(value, Tile):
            return value
        key = (type(value), value if isinstance(value, int | float) else id(value))
        if key not in self._same:
            present = symbols.now(value)
            if isinstance(present, np.ndarray):
                whole = not (present % 1).any()
            elif isinstance(present, int | float | np.number | np.bool_):
                whole = not isinstance(present, float) or type(value) is Symbol
            else:
                raise TypeError(f"{present!r} is used as a number")
            dtype = tl.int1 if isinstance(present, bool) else tl.int32 if whole else tl.float32
            known: Any = {"base": value, "align": self.apply(symbols.divisor, value)} if whole else {}
            if isinstance(present, int) and abs(present) > MOST_INDEX:  # a mask of bits, or a hash's factor
                known = {}
            self._same[key] = self.tile("constant", (), dtype, [], cost=0.0, details={"of": value}, **known)
        return self._same[key]

    def arange(self, start: Number, end: Number) -> Tile:
        size = self.fixed(self.subtract(end, start))
        axis = Axis(1, self.apply(symbols.divisor, start))
        return self.tile("range", (size,), tl.int32, [], base=start, axes=(axis,))

    def expand(self, tile: Tile, at: int) -> Tile:
        shape, axes = [*tile.shape], [*tile.axes]
        at %= len(shape) + 1
        shape.insert(at, 1)
        axes.insert(at, Axis(0, tile.align))
        return self.view(tile, shape=tuple(shape), axes=tuple(axes))

    def elementwise(
        self, values: Sequence[Any], dtype: Any = None, cost: float = 1.0, operation: str = "math"
    ) -> Tile:
        """Of its result, nothing is known but the axes along which it is constant."""
        tiles = [self.lift(each) for each in values]
        shape = self.common_shape(tiles)
        axes = tuple(map(self._constancy, zip(*(axes_of(each, len(shape)) for each in tiles), strict=True)))
        return self.tile(operation, shape, dtype or promoted(tiles), tiles, cost=cost, axes=axes)

    def common_shape(self, tiles: Sequence[Tile]) -> tuple[Any, ...]:
        rank = max(len(each.shape) for each in tiles)
        sizes = zip(*((1,) * (rank - len(each.shape)) + each.shape for each in tiles), strict=True)
        return tuple(reduce(self._larger, each) for each in sizes)

    def binary(self, name: str, left: Any, right: Any) -> Any:
        if not (isinstance(left, Tile) or isinstance(right, Tile)):
            return self._on_constexprs(name, left, right)
        a, b = self.lift(left), self.lift(right)
        if name == "lshift" and b.operation == "constant":
            name, b = "mul", self.lift(self.apply(ON_NUMBERS[name], 1, b.base))
        if name == "rshift" and b.operation == "constant":
            name, b = "floordiv", self.lift(self.apply(ON_NUMBERS["lshift"], 1, b.base))
        if name in ("gt", "ge"):
            name, a, b = "lt" if name == "gt" else "le", b, a
        earlier = self._same.get((name, a, b))
        if earlier and earlier.scope.holds(self.scope):
            return earlier
        if name == "mul" and (is_exactly(a.base, 1) or is_exactly(b.base, 1)):
            one, other = (a, b) if is_exactly(a.base, 1) else (b, a)
            if one.operation == "constant":
                return other
        if name == "floordiv" and b.operation == "constant" and is_exactly(b.base, 1) and a.is_index:
            return a
        result = self._same[name, a, b] = self.elementwise([a, b])
        if name in COMPARISONS:
            result.dtype = tl.int1
        if name == "truediv":
            result.dtype, result.cost = tl.float32, FLOAT_DIVISION if b.shape else 1.0
            result.operation = "special" if b.shape else "math"
        elif a.is_index and b.is_index:
            self._follow(name, a, b, result)
        elif name in ("add", "sub") and "mul" in (a.details.get("by"), b.details.get("by")):
            result.cost = 0.0  # a fused multiply-add
        result.details["by"] = name
        return result

    def select(self, condition: Any, a: Any, b: Any) -> Tile:
        test, first, second = map(self.lift, (condition, a, b))
        result = self.elementwise([test, first, second], promoted([first, second]))
        result.tensor = first.tensor or second.tensor
        if result.is_index:
            result.align = self.least(first.align, second.align)
            known = [each.base for each in (first, second) if each.base is not None]
            both = len(known) == 2 and test.base is not None
            result.base = self.apply(symbols.choose, test.base, *known) if both else next(iter(known), None)
            rank = len(result.shape)
            result.axes = tuple(
                self._either(*each)
                for each in zip(*(axes_of(x, rank) for x in (test, first, second)), strict=True)
            )
        return result

    def _either(self, test: Axis, a: Axis, b: Axis) -> Axis:
        """One side is usually a stand-in for elements that are out of bounds."""
        kept = b if is_exactly(a.step, 0) else a
        same = a.step is b.step or (
            is_exactly(test.step, 0) and is_exactly(a.step, 1) == is_exactly(b.step, 1)
        )
        known = self.least(self.least(a.known, b.known), constancy(test)) if same else 1
        step = None if is_exactly(kept.step, 0) and not is_exactly(test.step, 0) else kept.step
        return Axis(step, self.least(a.align, b.align), kept.run, known, kept.limit)

    def _on_constexprs(self, name: str, a: Any, b: Any) -> Any:
        if is_number(a) and is_number(b):
            function = ON_NUMBERS[name]
            plain = isinstance(a, int | float) and isinstance(b, int | float)
            return getattr(operator, name, function)(a, b) if plain and b else self.apply(function, a, b)
        a, b = self.fixed(a), self.fixed(b)
        if isinstance(a, np.ndarray) or isinstance(
            b, np.ndarray
        ):  # a field that holds strings, None or dtypes
            return np.vectorize(getattr(operator, name), otypes=[float])(*map(_boxed, (a, b)))
        return getattr(operator, name)(a, b)

    def _larger(self, a: Any, b: Any) -> Any:
        return b if is_exactly(a, 1) else a if a is b or is_exactly(b, 1) else self.apply(symbols.most, a, b)

    def _constancy(self, axes: Sequence[Axis]) -> Axis:
        if not all(is_exactly(each.step, 0) for each in axes):
            return IRREGULAR
        run, known = (reduce(self.least, (getattr(each, name) for each in axes)) for name in ("run", "known"))
        return Axis(0, 1, run, known)

    def _follow(self, name: str, a: Tile, b: Tile, result: Tile) -> None:
        """What Triton's axis analysis would know of an integer result, and what is true in memory."""
        pairs = [*zip(axes_of(a, len(result.shape)), axes_of(b, len(result.shape)), strict=True)]
        if a.base is not None and b.base is not None:
            quick = {"add": self.add, "sub": self.subtract, "mul": self.multiply}.get(name)
            result.base = quick(a.base, b.base) if quick else self.apply(ON_NUMBERS[name], a.base, b.base)
        if name in ("add", "sub"):
            result.tensor, result.align = a.tensor or b.tensor, self.least(a.align, b.align)
            result.axes = tuple(self._sum(x, y, name == "sub") for x, y in pairs)
        elif name == "mul":
            result.align = self._product(a.align, b.align)
            result.axes = tuple(self._scaled(x, y, a, b, result.align) for x, y in pairs)
        elif name in ("floordiv", "cdiv", "mod"):
            result.cost = CONSTANT_DIVISION if b.operation == "constant" else DIVISION
            result.align = self.least(a.align, b.align) if name == "mod" else 1
            result.axes = tuple(self._divided(x, y, b, name == "mod") for x, y in pairs)
        elif name in ("minimum", "maximum"):
            result.align = self.least(a.align, b.align)
            result.axes = tuple(self._either(self._constancy([x, y]), x, y) for x, y in pairs)
        elif name in ("lt", "le"):
            moving = sum(not (is_exactly(x.step, 0) and is_exactly(y.step, 0)) for x, y in pairs)
            result.axes = tuple(self._compared(x, y, a, b, name == "le", moving == 1) for x, y in pairs)
        elif name == "and_":
            limits = (self.least(x.limit, y.limit) for x, y in pairs)
            result.axes = tuple(
                axis._replace(limit=each) for axis, each in zip(result.axes, limits, strict=True)
            )

    def _product(self, a: Number, b: Number) -> Number:
        if is_exactly(a, ALIGNMENT) or is_exactly(b, ALIGNMENT):
            return ALIGNMENT
        return self.least(self.multiply(a, b), ALIGNMENT)

    def _sum(self, a: Axis, b: Axis, negated: bool) -> Axis:
        if a.step is None or b.step is None:
            return IRREGULAR
        step = self.subtract(a.step, b.step) if negated else self.add(a.step, b.step)
        return Axis(
            step, self.least(a.align, b.align), self.least(a.run, b.run), self.least(a.known, b.known)
        )

    def _scaled(self, x: Axis, y: Axis, a: Tile, b: Tile, align: Number) -> Axis:
        moving, still, factor = (y, x, a.base) if is_exactly(x.step, 0) else (x, y, b.base)
        if is_exactly(moving.step, 0):
            return self._constancy([x, y])._replace(align=align)
        if moving.step is None or factor is None or not is_exactly(still.step, 0):
            return Axis(None, align)
        return Axis(self.multiply(moving.step, factor), align, self.least(x.run, y.run), 1)

    def _divided(self, x: Axis, y: Axis, by: Tile, wraps: bool) -> Axis:
        if not (is_exactly(x.step, 1) and is_exactly(y.step, 0) and by.base is not None):
            return self._constancy([x, y])
        known = self.least(x.known, self.least(x.align, by.align))
        return Axis(int(wraps), known if wraps else 1, self.least(x.run, by.base), known)

    def _compared(self, x: Axis, y: Axis, a: Tile, b: Tile, or_equal: bool, alone: bool) -> Axis:
        rising, still = (x, y) if is_exactly(x.step, 1) else (y, x)
        if not (is_exactly(rising.step, 1) and is_exactly(still.step, 0)):
            return self._constancy([x, y])
        # `index < size` and `start <= index` change only at a multiple of both divisors.
        known = self.least(self.least(x.known, y.known), self.least(x.align, y.align))
        bounded = rising is x and alone and a.base is not None and b.base is not None and x.run is None
        limit = self.add(self.subtract(b.base, a.base), int(or_equal)) if bounded else None
        return Axis(0, 1, 1, known if (rising is x) != or_equal else 1, limit)


def axes_of(tile: Tile, rank: int) -> list[Axis]:
    """After broadcasting."""
    sizes = (1,) * (rank - len(tile.shape)) + tile.shape
    axes = (IRREGULAR,) * (rank - len(tile.shape)) + tile.axes
    return [
        Axis(0, tile.align) if is_exactly(size, 1) else axis for size, axis in zip(sizes, axes, strict=True)
    ]


def constancy(axis: Axis) -> Number | None:
    """The elements over which the compiler knows a mask to be the same. None for all."""
    return axis.known if is_exactly(axis.step, 0) else 1


def promoted(tiles: Sequence[Tile]) -> Any:
    def rank(tile: Tile) -> tuple[bool, bool, bool, float]:
        return tile.dtype.is_ptr(), tile.dtype.is_floating(), tile.operation != "constant", tile.itemsize

    return max(tiles, key=rank).dtype


def is_number(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return bool(value.dtype != object)
    return isinstance(value, int | float | Symbol | np.number | np.bool_)


def _may_leave(scope: Scope) -> bool:
    return scope.kind != "branch" or (scope.runs is scope.compiled and scope.loop.parent is not None)


def _boxed(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value
    box = np.empty((), dtype=object)
    box[()] = value
    return box
