"""Problems: the sizes, dtypes and layouts of a call. A problem describes its tensors and holds none."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from kernelpick.variants.dtypes import DTYPES, dtype_name
from kernelpick.variants.errors import InputError, listing, suggest
from kernelpick.variants.expr import Env, Expr, Lit, Ref, Value, evaluate, op
from kernelpick.variants.expr.operators import EXACT_INTEGERS
from kernelpick.variants.fields import Field, FieldType

T = TypeVar("T")

POINTER_ALIGNMENT = 16
SMALL_STORAGE = 2**31  # below this many bytes, AMD's compiler may use 32-bit offsets
TENSOR_FACTS = ("dims", "strides", "dtype", "rank", "span", "aligned", "small")
GRAPH_FACTS = ("stride_order", "packed", "hipdnn_dtype")  # also known of a tensor that a `graph_match` binds
LAYOUT_SYMBOLS = (".order", ".alignment")  # after a tensor's name; a problem has them only for odd layouts
_LAYOUT_TYPES: tuple[FieldType, ...] = ("int_list", "int")


def is_layout_symbol(name: str) -> bool:
    return name.endswith(LAYOUT_SYMBOLS)


def contiguous_strides(dims: tuple[int, ...]) -> tuple[int, ...]:
    strides, size = [], 1
    for dim in dims[::-1]:
        strides.append(size)
        size *= dim or 1
    return tuple(strides[::-1])


class Layout(NamedTuple):
    """Everything about a tensor that a binary may rely on."""

    dtype: str
    dims: tuple[int, ...]
    strides: tuple[int, ...]
    aligned: bool  # its address is a multiple of POINTER_ALIGNMENT
    small: bool  # its storage is under SMALL_STORAGE

    @classmethod
    def of(cls, tensor: Any) -> Layout:
        return cls(
            dtype_name(tensor.dtype),
            tuple(tensor.shape),
            tensor.stride(),
            tensor.data_ptr() % POINTER_ALIGNMENT == 0,
            tensor.untyped_storage().nbytes() < SMALL_STORAGE,
        )

    @classmethod
    def contiguous(cls, dtype: str, dims: tuple[int, ...]) -> Layout:
        size, *strides = contiguous_strides((1, *dims))
        return cls(dtype, dims, tuple(strides), True, size * DTYPES[dtype].size < SMALL_STORAGE)

    @property
    def rank(self) -> int:
        return len(self.dims)

    @property
    def span(self) -> int:
        """Elements from the first to the last, gaps included."""
        if 0 in self.dims:
            return 0
        return 1 + sum((dim - 1) * stride for dim, stride in zip(self.dims, self.strides, strict=True))

    @property
    def overlaps_itself(self) -> bool:
        """Whether two elements may share an address, as in an expanded tensor."""
        reach = 1
        for stride, dim in sorted(zip(self.strides, self.dims, strict=True)):
            if dim > 1 and stride < reach and self.span:
                return True
            reach += (dim - 1) * stride
        return False

    @property
    def packed(self) -> bool:
        """Whether the elements fill a block of memory, in any order of the axes."""
        return self.span == math.prod(self.dims) and not self.overlaps_itself

    @property
    def stride_order(self) -> tuple[int, ...]:
        """Each axis's place by its stride, 0 being the least. Ties are broken as hipDNN breaks them."""
        strides, axes = self.strides, list(range(self.rank))
        if len(axes) > 2 and max(strides) == strides[0] and min(strides) == strides[1] < max(strides[2:]):
            axes.append(axes.pop(1))  # channels last
        axes.sort(key=lambda axis: -strides[axis])
        return tuple(self.rank - 1 - axes.index(axis) for axis in range(self.rank))

    @property
    def hipdnn_dtype(self) -> str | None:
        return DTYPES[self.dtype].hipdnn if self.dtype in DTYPES else None

    @property
    def order(self) -> tuple[int, ...] | None:
        """The axes, outermost first, or None if they are in their own order. Those never stepped lead."""
        stepped = self._stepped_axes()
        if stepped == sorted(stepped):
            return None
        return (*(axis for axis in range(self.rank) if axis not in stepped), *stepped)

    @property
    def alignment(self) -> int:
        """The bytes, up to 16, that every contiguous row is known to start at a multiple of."""
        size, strides = DTYPES[self.dtype].size, [self.strides[axis] for axis in self._stepped_axes()]
        if not self.aligned or (strides and strides.pop() != 1):
            return size
        step = POINTER_ALIGNMENT
        while any(stride * size % step for stride in strides):
            step //= 2
        return step

    def _stepped_axes(self) -> list[int]:
        stepped = [axis for axis, dim in enumerate(self.dims) if dim > 1 and self.strides[axis]]
        return sorted(stepped, key=self.strides.__getitem__, reverse=True)

    def arranged(self, order: Sequence[int] | None, alignment: int | None) -> Layout:
        """The densest layout of these sizes with this `order` and `alignment`. None asks for nothing."""
        size, axes = DTYPES[self.dtype].size, order or range(self.rank)
        dims = [self.dims[axis] for axis in axes]
        long = [place for place, dim in enumerate(dims) if dim > 1]
        while alignment and len(long) > 1 and math.gcd(dims[long[-1]] * size, POINTER_ALIGNMENT) != alignment:
            dims[long[-1]] += 1
        padded = Layout.contiguous(self.dtype, tuple(dims))
        strides = tuple(padded.strides[axes.index(axis)] for axis in range(self.rank))
        aligned = len(long) > 1 or alignment in (None, POINTER_ALIGNMENT)
        return padded._replace(dims=self.dims, strides=strides, aligned=aligned)

    def steps_like(self, strides: Iterable[int]) -> bool:
        """Whether these strides reach the same elements. One along a dimension of size 1 is never taken."""
        return all(dim <= 1 or a == b for dim, a, b in zip(self.dims, self.strides, strides, strict=True))

    def env(self, name: str, facts: Iterable[str] = TENSOR_FACTS) -> Env:
        return {f"{name}.{fact}": getattr(self, fact) for fact in facts}


@dataclass(frozen=True)
class TensorSpec:
    """A declared tensor or intermediate, whose shape and dtype are expressions of the problem's symbols."""

    name: str
    shape: tuple[Expr, ...]
    dtype: Expr
    written: bool = False
    read: bool = True
    optional: bool = False  # then the problem has a boolean of the same name
    any_rank: bool = False  # then `shape` is one expression, which gives all the dimensions
    facts: tuple[str, ...] = TENSOR_FACTS
    when: Expr = Lit(True)  # of an intermediate: whether it exists

    @property
    def nbytes(self) -> Expr:
        width: Expr = Lit(max(dtype.size for dtype in DTYPES.values()))
        for name, dtype in DTYPES.items():
            width = op("if", op("==", self.dtype, name), dtype.size, width)
        return op("*", width, *self.shape)

    def sizes(self, layout: Layout) -> tuple[Value, ...]:
        """This tensor's value for each expression of `shape`."""
        return (layout.dims,) if self.any_rank else layout.dims

    @cached_property
    def contiguous(self) -> dict[str, Expr]:
        """Facts such as `strides[0]`, as expressions of the symbols, if it is contiguous and aligned."""
        steps = [op("max", dim, 1) for dim in self.shape]
        facts = {"aligned": Lit(True), "rank": Lit(len(steps)), "span": op("*", 1, *self.shape)}
        for axis, dim in enumerate(self.shape):
            facts |= {f"dims[{axis}]": dim, f"strides[{axis}]": op("*", 1, *steps[axis + 1 :])}
        if isinstance(self.dtype, Lit) and self.dtype.value in DTYPES:
            facts["small"] = op("<", op("*", DTYPES[self.dtype.value].size, *steps), SMALL_STORAGE)
        return {} if self.any_rank else facts

    def layout(self, env: Env) -> Layout:
        """The contiguous, aligned tensor that the problem calls for."""
        sizes = [(dim, evaluate(dim, env)) for dim in self.shape]
        if self.any_rank and isinstance(listed := sizes[0][1], tuple):
            sizes = [(self.shape[0], size) for size in listed]
        dims = tuple(whole(size, f"the dimension {dim} of {self.name}") for dim, size in sizes)
        dtype = dtype_name(evaluate(self.dtype, env))
        if dtype not in DTYPES:
            raise InputError(f"the dtype of {self.name} is {dtype!r}; {suggest(dtype, DTYPES)}")
        whole(math.prod(dims) * DTYPES[dtype].size, f"the bytes of {self.name}")
        return Layout.contiguous(dtype, dims)


class Problem:
    """The values of an engine's symbols, and its tensors' layouts: contiguous and aligned unless given.

    An input with another layout adds the symbols `NAME.alignment` and, if it is transposed, `NAME.order`.
    Sweeps, models and winners know a layout by those.
    """

    def __init__(self, signature: Signature, symbols: Env, given: Mapping[str, Layout] | None = None) -> None:
        self.signature = signature
        self.symbols = symbols  # under their full names, such as `problem.m`
        self.given = given or {}  # the layouts that came from real tensors, or from layout symbols

    def derive(self, function: Callable[[Problem], T]) -> T:
        """`function(self)`, for a pure function that can be traced. A new shape has a quicker way."""
        return function(self)

    @property
    def values(self) -> dict[str, Value]:
        return {name.removeprefix("problem."): value for name, value in self.symbols.items()}

    @property
    def declared_values(self) -> dict[str, Value]:
        """`values`, without the layout symbols."""
        return {name: value for name, value in self.values.items() if name in self.signature.symbols}

    @cached_property
    def layouts(self) -> Mapping[str, Layout]:
        """The layouts of the tensors that are present."""
        return {
            name: self.given.get(name) or spec.layout(self.symbols)
            for name, spec in self.signature.tensors.items()
            if not spec.optional or self.symbols[f"problem.{name}"]
        }

    @cached_property
    def env(self) -> Env:
        env = dict(self.symbols)
        for name, layout in self.layouts.items():
            env.update(layout.env(name, self.signature.tensors[name].facts))
        return env

    def __str__(self) -> str:
        return ",".join(f"{name}={value}" for name, value in self.values.items())

    def __repr__(self) -> str:
        return f"<Problem {self}>"


@dataclass(frozen=True, eq=False)
class Signature:
    """The symbols and tensors that an engine is called with."""

    symbols: Mapping[str, Field]
    tensors: Mapping[str, TensorSpec]
    refusal: str | None = None  # why nothing of the engine can run here
    held_for: Env = field(default_factory=dict)  # replace a call's symbols when held fields are chosen

    def check_runnable(self) -> None:
        if self.refusal:
            raise InputError(self.refusal)

    @cached_property
    def _slots(self) -> list[tuple[str, str, Field]]:
        return [(name, f"problem.{name}", symbol) for name, symbol in self.symbols.items()]

    @cached_property
    def layout_symbols(self) -> dict[str, Field]:
        """Those of the tensors that are only read."""
        return {
            name + suffix: Field(name + suffix, kind, has_default=True, nullable=True)
            for name, spec in self.tensors.items()
            for suffix, kind in zip(LAYOUT_SYMBOLS, _LAYOUT_TYPES, strict=True)
            if not spec.written
        }

    def problem(self, values: Mapping[str, object], layouts: Mapping[str, Layout] | None = None) -> Problem:
        """The problem with these symbols. Any that `layouts` implies may be left out."""
        self.check_runnable()
        asked = {
            name: self.symbol(name).normalise(values[name])
            for name in sorted(values.keys() - self.symbols.keys())
        }
        origins: dict[str, str] = {}
        if layouts:
            values = dict(values)
            origins = self._infer(values, layouts)
        symbols = {}
        for name, key, symbol in self._slots:
            if name in values:
                symbols[key] = symbol.normalise(values[name])
            elif symbol.has_default:
                symbols[key] = symbol.default
            else:
                missing = [
                    name for name, _, each in self._slots if name not in values and not each.has_default
                ]
                raise InputError(f"the problem needs a value for {', '.join(missing)}")
        if asked:
            layouts = self._asked_layouts(asked, symbols) | dict(layouts or {})
        for name, layout in layouts.items() if layouts else ():
            plain = (spec := self.tensors[name]).layout(symbols)
            _check(spec, layout, plain, origins)
            if not (spec.written or (layout.aligned and layout.strides == plain.strides)):
                order, alignment = layout.order, layout.alignment
                if order:
                    symbols[f"problem.{name}.order"] = order
                if order or alignment != plain.alignment:
                    symbols[f"problem.{name}.alignment"] = alignment
        return Problem(self, symbols, layouts)

    def read(self, texts: Mapping[str, str]) -> Problem:
        """The problem whose symbols are given as text."""
        self.check_runnable()
        return self.problem({name: self.symbol(name).read(text) for name, text in texts.items()})

    def symbol(self, name: str) -> Field:
        if found := self.symbols.get(name) or self.layout_symbols.get(name):
            return found
        known = self.layout_symbols if "." in name and self.layout_symbols else self.symbols
        raise InputError(f"the problem has no {name!r}; {suggest(name, known)}")

    def _asked_layouts(self, asked: Mapping[str, Any], symbols: Env) -> dict[str, Layout]:
        """The layouts that these layout symbols stand for."""
        layouts = {}
        for name, spec in self.tensors.items():
            order, alignment = (asked.get(name + suffix) for suffix in LAYOUT_SYMBOLS)
            if (order, alignment) == (None, None) or (spec.optional and not symbols[f"problem.{name}"]):
                continue
            plain = spec.layout(symbols)
            axes = [*range(plain.rank)]
            steps = [step for step in (1, 2, 4, 8, 16) if step >= DTYPES[plain.dtype].size]
            if order is not None and sorted(order) != axes:
                raise InputError(
                    f"{name}.order is {list(order)}; it must list the axes {axes}, outermost first"
                )
            if alignment not in (None, *steps):
                raise InputError(f"{name}.alignment is {alignment}; it must be one of {listing(steps)}")
            layouts[name] = plain.arranged(order, alignment)
        return layouts

    def _infer(self, values: dict[str, object], layouts: Mapping[str, Layout]) -> dict[str, str]:
        """Add the symbols that the tensors imply, and say which tensor gave each."""
        origins = {}
        for name, layout in layouts.items():
            spec = self.tensors[name]
            if len(sizes := spec.sizes(layout)) != len(spec.shape):
                shape = ", ".join(map(str, spec.shape))
                raise InputError(f"{name} has shape {list(layout.dims)}; it must have shape [{shape}]")
            if spec.optional:
                values[name] = True
            for expr, value in zip((*spec.shape, spec.dtype), (*sizes, layout.dtype), strict=True):
                if isinstance(expr, Ref) and (symbol := expr.name.removeprefix("problem.")) not in values:
                    values[symbol] = value
                    origins[expr.name] = name
        return origins


def _check(spec: TensorSpec, layout: Layout, wanted: Layout, origins: Mapping[str, str]) -> None:
    def because(expr: Expr) -> str:
        tensors = sorted({origins[ref] for ref in expr.refs if ref in origins})
        return f" (from {' and '.join(tensors)})" if tensors else ""

    if layout.dtype != wanted.dtype:
        raise InputError(f"{spec.name} is {layout.dtype}; it must be {wanted.dtype}{because(spec.dtype)}")
    for expr, size, wanted_size in zip(spec.shape, spec.sizes(layout), spec.sizes(wanted), strict=True):
        if size != wanted_size:
            raise InputError(
                f"{spec.name} has shape {list(layout.dims)}; it must be [{', '.join(map(str, spec.shape))}], "
                f"and {expr} is {wanted_size}{because(expr)}"
            )
    if spec.written and layout.overlaps_itself:
        raise InputError(f"{spec.name} is written, but its strides {layout.strides} make elements overlap")


def whole(value: Any, what: str) -> int:
    """Check that a formula's result is a size. Arithmetic past 2**53 gives a float, which is refused."""
    if value.__class__ is not int or not 0 <= value <= EXACT_INTEGERS:
        raise InputError(f"{what} is {value!r}; it must be a whole number from 0 to 2**53")
    return value
