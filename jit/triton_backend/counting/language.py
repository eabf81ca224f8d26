"""What each function of `triton.language` does to tiles. Those written in Triton are walked instead."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
import triton
import triton.language as tl

from kernelpick.jit.triton_backend.counting import symbols
from kernelpick.jit.triton_backend.counting.symbols import ALIGNMENT, Number, Symbol, is_exactly
from kernelpick.jit.triton_backend.counting.tiles import IRREGULAR, Axis, Graph, Tile, axes_of, constancy

SECTOR = 32  # bytes that memory moves at the least
FAR = 64  # elements; a step of this or more reaches another line of the cache
# Where it knows of no contiguous axis, Triton 3.6 lays threads along the first. Later ones take the last.
FIRST_AXIS_FIRST = triton.__version__.startswith("3.6")

# Instructions for each element, beside one of the special function unit
_SPECIAL = {
    "exp": 1,
    "exp2": 0,
    "rsqrt": 0,
    "sqrt": 0,
    "rcp": 0,
    "fdiv": 1,
    "dividef": 1,
    "cosf": 1,
    "sinf": 1,
    "expf": 1,
    "logf": 1,
}
_SPECIAL |= {
    "log2f": 0,
    "tanhf": 4,
    "sigmoid": 4,
    "sqrt_rn": 6,
    "div_rn": 8,
    "tanh": 12,
    "erf": 20,
    "pow": 40,
}
_SPECIAL |= dict.fromkeys(
    ["log", "log2", "log10", "log1p", "expm1", "sin", "cos", "tan", "atan", "atan2"], 18
)
_PLAIN = {
    "abs": 0,
    "fma": 1,
    "clamp": 2,
    "floor": 1,
    "ceil": 1,
    "round": 3,
    "rint": 1,
    "llrint": 1,
    "trunc": 1,
}
_PLAIN |= {"nearbyint": 1, "umulhi": 1, "isnan": 1, "isinf": 1, "signbit": 1, "copysign": 1, "fmod": 20}
_PLAIN |= {"popc": 1, "clz": 1, "ffs": 2, "ldexp": 2}
_BINARY = {name: name for name in ("add", "sub", "mul", "minimum", "maximum", "cdiv")}
_BINARY |= {"logical_and": "and_", "logical_or": "or_"}
_MODES = re.compile("^fast_|_r[nzdu]$")  # of libdevice's functions: how exact, and how they round
_NOTHING = ("static_print", "device_assert", "device_print", "assume", "debug_barrier")
MISSING = ("missing", None)  # the input that stands for every integer that was not given
OF_DESCRIPTOR = "_tensor_descriptor"  # ends the name of the function for a descriptor's method
_PHILOX = 70.0  # instructions for four random numbers


class Range(NamedTuple):
    start: Any
    stop: Any
    step: Any
    unrolled: bool
    stages: Any


@dataclass(frozen=True, eq=False)
class Window:
    """A block pointer, or a tensor descriptor, which has no offsets."""

    base: Tile
    shape: Sequence[Any]
    strides: Sequence[Any]
    block_shape: Sequence[Any]
    offsets: Sequence[Any] | None = None

    @property
    def dtype(self) -> Any:
        return element_type(self.base.dtype) if self.offsets is None else self.base.dtype

    @property
    def type(self) -> Any:
        return self.base.dtype


class Language:
    """Each public method is the function of that name, with the parameters that matter here."""

    def __init__(self, graph: Graph, read: Callable[[Any], Symbol]) -> None:
        """`read` gives the grid's axes, and a likely value of a tensor's integers."""
        self._graph, self._read = graph, read
        self.compiles: Any = 1.0
        self.grid_axes: set[int] = set()  # that the kernel reads
        self._integer_loads: dict[str | None, int] = {}

    def find(self, name: str) -> Callable[..., Any] | None:
        graph, plain = self._graph, name if name in _SPECIAL else _MODES.sub("", name)
        if plain in _BINARY:
            return lambda x, y, *_, **__: graph.binary(_BINARY[plain], x, y)
        if name in ("globaltimer", "smid"):
            return lambda: graph.tile("argument", (), tl.int32, [])
        if name in _NOTHING or name.startswith("gdc_"):
            return lambda *_, **__: None
        if plain in _SPECIAL or plain in _PLAIN:
            kind, cost = ("special", _SPECIAL[plain]) if plain in _SPECIAL else ("math", _PLAIN[plain])
            return lambda *args, **_: graph.elementwise(
                [each for each in args if each is not None], None, cost, kind
            )
        if name.startswith("atomic_"):
            if name.endswith(OF_DESCRIPTOR):
                return self._atomic_tensor_descriptor
            return self._atomic_cas if name == "atomic_cas" else self._atomic
        if name.startswith("rand"):
            return partial(self._random, name)
        if name in ("sum", "max", "min", "argmax", "argmin", "xor_sum", "reduce_or"):
            return partial(self._reduce, name)
        return getattr(self, name) if name in vars(Language) and name != "find" and name[0] != "_" else None

    def program_id(self, axis: int) -> Tile:
        last = self._graph.apply(symbols.first_and_last, self._read(("grid", axis)))
        last.of_program = True
        self.grid_axes.add(axis)
        return self._graph.tile("argument", (), tl.int32, [], base=last)

    def num_programs(self, axis: int) -> Tile:
        return self._graph.tile("argument", (), tl.int32, [], base=self._read(("grid", axis)))

    def range(self, arg1: Any, arg2: Any = None, step: Any = None, num_stages: Any = None, **_: Any) -> Range:
        start, stop = (0, arg1) if arg2 is None else (arg1, arg2)
        return Range(start, stop, 1 if step is None else step, False, self._graph.fixed(num_stages))

    def static_range(self, *args: Any, **kwargs: Any) -> Range:
        return self.range(*args, **kwargs)._replace(unrolled=True)

    def static_assert(self, cond: Any, msg: Any = "") -> None:
        if isinstance(cond, np.ndarray | bool):
            self.compiles = self.compiles * (1 - self._graph.scope.configs * np.logical_not(cond))

    def constexpr(self, value: Any) -> Any:
        return value

    def condition(self, value: Any, **_: Any) -> Any:
        return value

    def tuple(self, items: Any) -> Any:
        return (*items,)

    def to_tensor(self, value: Any) -> Tile:
        return self._graph.lift(value)

    def arange(self, start: Any, end: Any) -> Tile:
        return self._graph.arange(self._size(start), self._size(end))

    def full(self, shape: Sequence[Any], value: Any, dtype: Any) -> Tile:
        return self.broadcast_to(self._graph.view(self._graph.lift(value), dtype=_dtype(dtype)), shape)

    def zeros(self, shape: Sequence[Any], dtype: Any) -> Tile:
        return self.full(shape, 0, dtype)

    def broadcast_to(self, input: Any, *shape: Any) -> Tile:
        tile, sizes = self._graph.lift(input), self._shape(shape)
        return self._graph.view(tile, shape=sizes, axes=(*axes_of(tile, len(sizes)),))

    def broadcast(self, input: Any, other: Any) -> Any:
        shape = self._graph.common_shape([*map(self._graph.lift, (input, other))])
        return self.broadcast_to(input, shape), self.broadcast_to(other, shape)

    def expand_dims(self, input: Any, axis: Any) -> Tile:
        axes = sorted(axis) if isinstance(axis, Sequence) else [axis]
        return reduce(self._graph.expand, axes, self._graph.lift(input))

    def reshape(self, input: Any, *shape: Any, **_: Any) -> Tile:
        tile, sizes = self._graph.lift(input), self._shape(shape)
        kept = [axis for size, axis in zip(tile.shape, tile.axes, strict=True) if not is_exactly(size, 1)]
        if len(kept) == sum(not is_exactly(size, 1) for size in sizes):
            axes = [Axis(0, tile.align) if is_exactly(size, 1) else kept.pop(0) for size in sizes]
        else:
            axes = [*[IRREGULAR] * len(sizes), *kept[-1:]][len(kept[-1:]) :]
        return self._graph.view(tile, "reshape", shape=sizes, axes=(*axes,))

    view = reshape

    def ravel(self, x: Tile, **_: Any) -> Tile:
        return self.reshape(x, [reduce(self._graph.multiply, x.shape, 1)])

    def item(self, x: Tile) -> Tile:
        return self.reshape(x, [])

    def permute(self, input: Tile, *dims: Any) -> Tile:
        rank = len(input.shape)
        order = [*(dims[0] if dims and isinstance(dims[0], Sequence) else dims)]
        order = order or [*range(rank - 2), rank - 1, rank - 2]
        shape, axes = ((*(each[axis] for axis in order),) for each in (input.shape, input.axes))
        return self._graph.view(input, shape=shape, axes=axes, details={"order": order})

    trans = permute

    def join(self, a: Any, b: Any) -> Tile:
        pair = self._graph.elementwise([a, b], cost=0.0)
        return self._graph.view(pair, "reshape", shape=(*pair.shape, 2), axes=(*pair.axes, IRREGULAR))

    def split(self, a: Tile) -> Any:
        return (*(self._graph.view(a, "reshape", shape=a.shape[:-1], axes=a.axes[:-1]) for _ in range(2)),)

    def cat(self, input: Tile, other: Tile, can_reorder: bool = False, dim: int = 0) -> Tile:
        shape = [*input.shape]
        shape[dim] = shape[dim] + other.shape[dim]
        return self._graph.tile("shuffle", shape, input.dtype, [input, other])

    def flip(self, x: Tile, dim: Any = None) -> Tile:
        return self._along("scan", [x], -1 if dim is None else dim, x.shape, x.dtype, 2.0)

    def gather(self, src: Tile, index: Tile, axis: int) -> Tile:
        return self._graph.tile("shuffle", index.shape, src.dtype, [src, index])

    def histogram(self, input: Tile, num_bins: Any, mask: Any = None) -> Tile:
        bins = self._graph.fixed(num_bins)
        return self._along("reduce", [input], 0, [bins], tl.int32, 8.0 + float(np.max(bins)) / 4)

    def cast(self, input: Any, dtype: Any, fp_downcast_rounding: Any = None, bitcast: bool = False) -> Tile:
        tile, dtype = self._graph.lift(input), _dtype(dtype)
        if tile.dtype == dtype:
            return tile
        if bitcast or (tile.is_index and not dtype.is_floating()):
            return self._graph.view(tile, dtype=dtype)
        return self._graph.elementwise(
            [tile], dtype, 2.0 if tile.is_index or not dtype.is_floating() else 0.75
        )

    to = cast

    def where(self, condition: Any, x: Any, y: Any) -> Tile:
        return self._graph.select(condition, x, y)

    def multiple_of(self, input: Any, values: Any) -> Any:
        if not isinstance(input, Tile):
            return input
        each = [
            self._graph.least(one, ALIGNMENT)
            for one in (values if isinstance(values, Sequence) else [values])
        ]
        if not input.shape:
            input.align = each[0]
        input.axes = (*(axis._replace(align=one) for axis, one in zip(input.axes, each, strict=False)),)
        return input

    def max_contiguous(self, input: Tile, values: Any) -> Tile:
        def told(axis: Axis, known: Any) -> Axis:
            return axis if is_exactly(known, 1) else axis._replace(step=1, known=known)

        input.axes = (*map(told, input.axes, values if isinstance(values, Sequence) else [values]),)
        return input

    def max_constancy(self, input: Any, values: Any) -> Any:
        return input

    def inline_asm_elementwise(
        self, asm: str, constraints: str, args: Any, dtype: Any, *_: Any, **how: Any
    ) -> Any:
        cost = max(asm.count(";"), 1) / how.get("pack", 1)
        if isinstance(dtype, Sequence):
            return (*(self._graph.elementwise(args or [0], each, cost / len(dtype)) for each in dtype),)
        return self._graph.elementwise(args or [0], dtype, cost)

    def cumsum(self, input: Tile, axis: int = 0, *_: Any, **__: Any) -> Tile:
        return self._along("scan", [input], axis, input.shape, _summed(input), 1.0)

    cumprod = cumsum

    def associative_scan(self, input: Any, axis: int, combine_fn: Any, reverse: bool = False) -> Any:
        tiles = input if isinstance(input, Sequence) else [input]
        results = [self._along("scan", [each, *tiles], axis, each.shape, each.dtype, 2.0) for each in tiles]
        return (*results,) if tiles is input else results[0]

    def reduce(self, input: Any, axis: Any, combine_fn: Any, keep_dims: bool = False) -> Any:
        tiles = input if isinstance(input, Sequence) else [input]
        results = [
            self._reduced([each, *tiles], axis, keep_dims, each.dtype, 1.5 * len(tiles)) for each in tiles
        ]
        return (*results,) if tiles is input else results[0]

    def sort(self, x: Tile, dim: Any = None, *_: Any, **__: Any) -> Tile:
        return self._along("sort", [x], -1, x.shape, x.dtype, 3.0)

    def topk(self, x: Tile, k: Any, *_: Any, **__: Any) -> Tile:
        return self._along("sort", [x], -1, [*x.shape[:-1], self._graph.fixed(k)], x.dtype, 2.0)

    def dot(
        self,
        input: Tile,
        other: Tile,
        acc: Tile | None = None,
        input_precision: Any = None,
        allow_tf32: Any = None,
        max_num_imprecise_acc: Any = None,
        out_dtype: Any = tl.float32,
    ) -> Tile:
        def passes(precision: str | None, tf32: Any) -> float:
            named = precision or ("tf32" if tf32 is None or tf32 else "ieee")
            return {"ieee": 0, "tf32x3": 3, "bf16x3": 1.5, "bf16x6": 3}.get(named, 1)

        how = map(self._graph.fixed, (input_precision, allow_tf32))
        count = np.vectorize(passes, otypes=[float])(*how)[()] if input.itemsize >= 4 else 1.0
        dtype = tl.int32 if input.is_index else acc.dtype if acc else _dtype(out_dtype)
        inputs = [input, other, *([acc] if acc else [])]
        return self._graph.tile(
            "dot", (*input.shape[:-1], other.shape[-1]), dtype, inputs, details={"passes": count}
        )

    def dot_scaled(
        self,
        lhs: Tile,
        lhs_scale: Any,
        lhs_format: str,
        rhs: Tile,
        rhs_scale: Any,
        rhs_format: str,
        acc: Any = None,
        *_: Any,
        **__: Any,
    ) -> Tile:
        """As where there is no instruction for it: each operand is scaled in 16 bits first."""

        def scaled(tile: Tile, scale: Any, kind: str, axis: int) -> Tile:
            shape = [*tile.shape]
            shape[axis] = shape[axis] * (2 if kind == "e2m1" else 1)
            inputs = [tile, *([scale] if isinstance(scale, Tile) else [])]
            return self._graph.tile("math", shape, tl.bfloat16, inputs, cost=2.0)

        return self.dot(scaled(lhs, lhs_scale, lhs_format, -1), scaled(rhs, rhs_scale, rhs_format, -2), acc)

    def make_block_ptr(
        self, base: Tile, shape: Any, strides: Any, offsets: Any, block_shape: Any, order: Any
    ) -> Window:
        return Window(base, _listed(shape), _listed(strides), self._shape([block_shape]), _listed(offsets))

    def advance(self, base: Window, offsets: Any) -> Window:
        moved = map(partial(self._graph.binary, "add"), base.offsets or (), _listed(offsets))
        return replace(base, offsets=[*moved])

    def make_tensor_descriptor(
        self, base: Tile, shape: Any, strides: Any, block_shape: Any, *_: Any, **__: Any
    ) -> Window:
        return Window(base, shape, strides, self._shape([block_shape]))

    def load(
        self, pointer: Any, mask: Any = None, other: Any = None, boundary_check: Any = (), *_: Any, **how: Any
    ) -> Tile:
        if isinstance(pointer, Window):
            return self._through("load", pointer, None, boundary_check, [])
        result = self._access("load", pointer, mask, [])
        if result.is_index and result.itemsize >= 4:
            # The second integer that a program reads from a tensor usually ends what the first one starts.
            count = self._integer_loads[pointer.tensor] = self._integer_loads.get(pointer.tensor, 0) + 1
            result.base = self._graph.multiply(self._read(("likely", pointer.tensor)), count)
        return result

    def store(
        self, pointer: Any, value: Any, mask: Any = None, boundary_check: Any = (), *_: Any, **__: Any
    ) -> None:
        if isinstance(pointer, Window):
            self._through("store", pointer, None, boundary_check, [value])
        else:
            self._access("store", pointer, mask, [value])

    def load_tensor_descriptor(self, desc: Window, offsets: Any, **_: Any) -> Tile:
        return self._through("load", desc, offsets, (), [])

    def store_tensor_descriptor(self, desc: Window, offsets: Any, value: Any) -> None:
        self._through("store", desc, offsets, (), [value])

    def _atomic(self, pointer: Tile, val: Any, mask: Any = None, *_: Any, **__: Any) -> Tile:
        return self._access("atomic", pointer, mask, [val])

    def _atomic_cas(self, pointer: Tile, cmp: Any, val: Any, *_: Any, **__: Any) -> Tile:
        return self._atomic(pointer, val)

    def _atomic_tensor_descriptor(self, desc: Window, offsets: Any, value: Any) -> Tile:
        return self._through("atomic", desc, offsets, (), [value])

    def _random(self, name: str, seed: Any, offset: Any, *_: Any, **__: Any) -> Any:
        dtype, count = tl.uint32 if "int" in name else tl.float32, 4 if name.endswith("4x") else 1
        cost = _PHILOX / count + 20 * name.startswith("randn")
        results = [self._graph.elementwise([offset, seed], dtype, cost) for _ in range(count)]
        return (*results,) if count > 1 else results[0]

    def _reduce(self, name: str, input: Any, axis: Any = None, *flags: Any, **how: Any) -> Any:
        tile, extreme = self._graph.lift(input), name in ("max", "min")
        both = extreme and (how.get("return_indices") or (flags and flags[0]))
        keep = how.get("keep_dims") or (name == "sum" and flags and flags[0])
        if both or name.startswith("arg"):
            index = self._reduced([tile], axis, keep, tl.int32, 5.0)
            return (self._graph.view(index, dtype=tile.dtype), index) if both else index
        result = self._reduced([tile], axis, keep, _summed(tile), 1.0)
        if tile.is_index and not result.shape:
            result.base = tile.base
        return result

    def _reduced(self, tiles: Sequence[Tile], axis: Any, keep: Any, dtype: Any, cost: float) -> Tile:
        tile = tiles[0]
        if axis is None:
            tiles, shape = [self.ravel(tile), *tiles[1:]], [1] * len(tile.shape) * bool(keep)
            return self._along("reduce", tiles, 0, shape, dtype, cost)
        axis %= len(tile.shape)
        shape = [*tile.shape[:axis], *[1] * bool(keep), *tile.shape[axis + 1 :]]
        return self._along("reduce", tiles, axis, shape, dtype, cost)

    def _along(
        self, kind: str, tiles: Sequence[Tile], axis: int, shape: Any, dtype: Any, cost: float
    ) -> Tile:
        return self._graph.tile(
            kind, shape, dtype, tiles, cost=cost, details={"axis": axis % len(tiles[0].shape)}
        )

    def _size(self, value: Any) -> Number:
        """One that follows the counter of an unrolled loop is taken at the first trip."""
        number = self._graph.at_first(value.base if isinstance(value, Tile) else value)
        return number.item() if isinstance(number, np.ndarray) and number.size == 1 else number

    def _shape(self, given: Sequence[Any]) -> Any:
        sizes = given[0] if len(given) == 1 and isinstance(given[0], Sequence) else given
        return (*(self._graph.fixed(self._size(each)) for each in sizes),)

    def _through(self, kind: str, window: Window, offsets: Any, checked: Any, values: list[Any]) -> Tile:
        """As the pointers and the mask that the window stands for."""
        graph, rank, bulk = self._graph, len(window.block_shape), window.offsets is None
        pointer, mask = window.base, None
        for axis, offset in enumerate(offsets if bulk else window.offsets or ()):
            index = graph.binary("add", offset, graph.arange(0, window.block_shape[axis]))
            index = self.expand_dims(index, [each for each in range(rank) if each != axis])
            pointer = graph.binary("add", pointer, graph.binary("mul", index, window.strides[axis]))
            if bulk or axis in _listed(checked):
                inside = graph.binary("lt", index, window.shape[axis])
                mask = graph.binary("and_", mask, inside) if mask else inside
        result = self._access(kind, pointer, mask, values)
        if bulk:
            result.details |= {
                "bulk": True,
                "addresses": 0,
                "rows": 1.0,
                "vector": ALIGNMENT / result.itemsize,
            }
            starts = [each for each in offsets if isinstance(each, Tile)]
            result.inputs = [*result.inputs[-len(values) :] * len(values), *starts]
        return result

    def _access(self, kind: str, pointer: Tile, mask: Any, values: list[Any]) -> Tile:
        graph, dtype = self._graph, element_type(pointer.dtype)
        addresses = [pointer, *([] if mask is None else [graph.lift(mask)])]
        inputs = [*addresses, *(self.cast(each, dtype) for each in values)]
        shape = graph.common_shape(inputs)
        axes = axes_of(pointer, len(shape))
        strided = [place for place, axis in enumerate(axes) if is_missing(axis.step)]
        if strided and not any(is_exactly(axis.step, 1) for axis in axes):  # it is taken to be row-major
            axes[strided[-1]] = Axis(1, ALIGNMENT)
        masks = axes_of(addresses[-1], len(shape)) if mask is not None else [Axis()] * len(shape)
        result = graph.tile(
            kind, shape, tl.int8 if dtype == tl.int1 else dtype, inputs, tensor=pointer.tensor
        )
        result.axes = (
            *(Axis(0, 1, each.run, each.known) if is_exactly(each.step, 0) else IRREGULAR for each in axes),
        )
        fastest, vector, distinct = len(shape) - 1, 1.0, 1.0
        run: Any = 1.0
        # With no rows that could follow one another, all steps of a sector or more are alike.
        far = FAR if any(is_exactly(axis.step, 1) for axis in axes) else SECTOR / result.itemsize
        steps = [self._near(axis.step, far) for axis in axes]
        for place, (size, axis) in enumerate(zip(shape, axes, strict=True)):
            if is_exactly(axis.step, 0):
                distinct = distinct / self._near(graph.least(axis.run, size), np.max(size))
            elif is_exactly(axis.step, 1):
                most = [axis.known, axis.align, constancy(masks[place]), size]
                fastest, vector = place, graph.fixed_by_parts(reduce(graph.least, most))
                run = self._near(graph.least(axis.run, size), 2 * FAR)
                # Rows that follow one another in memory make one run.
                following = (
                    np.where(steps[other] == size, shape[other], 1)
                    for other in range(len(shape))
                    if other != place
                )
                run = run * reduce(symbols.most, following, 1)
            elif np.all(run == 1):
                run = np.maximum(run, SECTOR / result.itemsize / np.maximum(steps[place], 1))
        rows: Any = 1.0
        if FIRST_AXIS_FIRST and len(shape) > 1:
            known = axes[fastest].known if is_exactly(axes[fastest].step, 1) else 1
            unknown = np.equal(graph.fixed_by_parts(graph.least(known, 2)), 1)
            apart = (np.where(step > 1, size, 1) for step, size in zip(steps[:-1], shape, strict=False))
            rows = np.where(unknown, reduce(np.multiply, apart), 1.0)
        limits = [
            (each.limit, size)
            for each, size in zip(masks, shape, strict=True)
            if each.limit is not None and not getattr(each.limit, "guessed", False)
        ]
        result.details = {"addresses": len(addresses), "fastest": fastest, "run": run, "distinct": distinct}
        result.details |= {"vector": np.minimum(vector, ALIGNMENT / result.itemsize), "bulk": False}
        result.details["fill"] = reduce(
            graph.multiply, (graph.apply(_fill, graph.at_first(limit), size) for limit, size in limits), 1
        )
        result.details |= {"limits": limits, "rows": rows}
        result.details["scattered"] = any(
            each.step is None or getattr(each.step, "runtime", False) for each in axes
        )
        return result

    def _near(self, number: Number | None, far: Any = FAR) -> Any:
        """A step or a length, roughly, so that most new sizes change nothing."""
        if number is None or (type(number) is Symbol and (number.sampled or number.guessed)):
            return far
        return self._graph.fixed(self._graph.apply(_magnitude, number, int(far)))


def element_type(pointer: Any) -> Any:
    """An argument that was not given is held as an integer, and may prove to be a pointer."""
    return getattr(pointer, "element_ty", tl.float16)


def is_missing(number: Number) -> bool:
    return type(number) is Symbol and number.args[0] is MISSING


def _magnitude(value: Any, most: int) -> Any:
    """The next power of two, up to `most`."""
    if isinstance(value, int):
        return min(1 << (abs(value) - 1).bit_length(), most) if value else 0
    return np.minimum(np.exp2(np.ceil(np.log2(np.abs(value)))), most)


def _fill(limit: Any, size: Any) -> Any:
    """The share of whole tiles that `limit` elements fill."""
    tiles = symbols.most(limit, 1) / size
    return tiles / np.ceil(tiles)


def _dtype(dtype: Any) -> Any:
    dtype = dtype[0] if isinstance(dtype, np.ndarray) else dtype
    return dtype if isinstance(dtype, tl.dtype) else tl.float32


def _summed(tile: Tile) -> Any:
    return tile.dtype if tile.itemsize >= 4 else tl.int32 if tile.is_index else tl.float32


def _listed(value: Any) -> Sequence[Any]:
    return value if isinstance(value, Sequence) else [value]
