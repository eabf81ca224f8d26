"""Counting the work of a kernel's configs at one call after another."""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import closing
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
import triton.language as tl

from kernelpick.jit.triton_backend.counting.inputs import Configs, Inputs
from kernelpick.jit.triton_backend.counting.language import MISSING, Language, Window
from kernelpick.jit.triton_backend.counting.symbols import (
    ALIGNMENT,
    Symbol,
    Tape,
    is_exactly,
    known_divisor,
)
from kernelpick.jit.triton_backend.counting.tally import Tally
from kernelpick.jit.triton_backend.counting.tiles import Graph, Tile, is_number
from kernelpick.jit.triton_backend.counting.walk import Walk
from kernelpick.jit.triton_backend.gluon import is_gluon
from kernelpick.variants.counts import Array, Counts, Launched, Sizes, UnreadableError
from kernelpick.variants.dtypes import dtype_name

MOST_READINGS = 32  # of one kernel, each for the calls that Triton specialises alike
MOST_GROUPS = 16
LIKELY_CONSTEXPR = 64
_OPTIONS = {"num_warps": 4, "num_stages": 0, "maxnreg": 0, "waves_per_eu": 0, "matrix_instr_nonkdim": 0}
_TYPES = {"u1": "int1", "i8": "int8", "i16": "int16", "i32": "int32", "i64": "int64", "u8": "uint8"}
_TYPES |= {"float8_e5m2fnuz": "fp8e5b16", "float8_e8m0fnu": "uint8", "float4_e2m1fn_x2": "uint8"}


class _Reading(NamedTuple):
    """One walk of the kernel."""

    kinds: Hashable  # of the arguments
    assumed: Tape
    counts: Counts
    sizes: Tape  # the programs, each block's runs, and each access's fill
    tensors: Mapping[str | None, bool]  # by name, whether it is an operand of a product


class WorkCounter:
    """For one kernel and its configs. It reads no device memory, and compiles nothing."""

    def __init__(
        self, wrapped: Any, jit: Any, configs: Sequence[Mapping[str, Any]], hooks: Sequence[Any] = ()
    ) -> None:
        """`wrapped` is the `triton.jit` function under its `triton.heuristics`. `hooks` has each config's."""
        self._jit, self._configs = jit, Configs(wrapped, jit, configs, hooks)
        self._readings: list[_Reading] = []

    def count(self, args: Sequence[Any], kwargs: Mapping[str, Any], grid: Any) -> tuple[Counts, Sizes]:
        """With no grid, arguments may be left out too, and likely ones are taken. Raises UnreadableError."""
        if is_gluon(self._jit):
            raise UnreadableError(f"{self._jit.fn.__name__}: the general model does not read Gluon")
        what = "the grid, heuristics or hooks"
        try:
            with np.errstate(all="ignore"):
                inputs, what = self._configs.inputs(args, kwargs, grid), self._jit.fn.__name__
                with closing(inputs):
                    reading = self._reading(inputs)
                    return reading.counts, self._sizes(reading, inputs)
        except UnreadableError:
            raise
        except Exception as error:
            raise UnreadableError(f"{what}: {error!r}") from error

    def _sizes(self, reading: _Reading, inputs: Inputs) -> Sizes:
        programs, *results = reading.sizes(inputs)
        rows, blocks = len(self._configs), len(reading.counts.blocks)
        runs, fill = np.empty((blocks, 2, rows)), np.empty((len(results) - blocks, rows))
        for place, each in enumerate(results[:blocks]):
            runs[place] = each
        for place, each in enumerate(results[blocks:]):
            fill[place] = each
        sizes = [inputs.bytes_of(name, reused) for name, reused in reading.tensors.items()]
        grid = inputs["grid", 0], inputs["grid", 1], inputs["grid", 2]
        return Sizes(np.full(rows, programs, dtype=float), grid, runs, fill, np.array(sizes))

    def _reading(self, inputs: Inputs) -> _Reading:
        options = (
            name for name in _OPTIONS if name in inputs.arguments and name not in self._configs.columns
        )
        kinds = (*inputs.kinds, *((name, np.asarray(inputs.arguments[name]).tolist()) for name in options))
        for reading in self._readings:
            if reading.kinds == kinds and reading.assumed.holds(inputs):
                return reading
        try:
            reading = self._read(inputs, kinds, Graph())
        except UnreadableError:  # a loop may build a tuple, or a shape from its counter
            reading = self._read(inputs, kinds, Graph(unrolls=True))
        self._readings = [reading, *self._readings[: MOST_READINGS - 1]]
        return reading

    def _read(self, inputs: Inputs, kinds: Hashable, graph: Graph) -> _Reading:
        arguments = _Arguments(graph, inputs)
        language = Language(graph, arguments.read)
        given = {param: inputs.arguments.get(param.name, MISSING) for param in self._jit.params}
        named = {param.name: arguments.held(param.name, value, param) for param, value in given.items()}
        Walk(graph, language, self._jit, [0]).run(named)
        tally = Tally(graph)
        options = {
            name: self._option(inputs.arguments.get(name), default) for name, default in _OPTIONS.items()
        }
        programs = reduce(graph.multiply, (arguments.read(("grid", axis)) for axis in range(3)))
        if not inputs.has_grid:
            programs = tally.likely_programs(len(language.grid_axes))
            graph.unread["the launch's grid and tensors, which were not given"] = None
        lists = (tally.blocks, tally.arithmetic, tally.accesses, tally.dots, tally.reductions, tally.shuffles)
        counts = Counts(options, language.compiles, *lists, tally.live, [*graph.unread])
        assumed, sizes = Tape([*graph.assumed]), Tape([programs, *tally.runs, *tally.fills])
        return _Reading(kinds, assumed, counts, sizes, tally.tensors)

    def _option(self, given: Any, default: int) -> Array:
        values = np.array(given, dtype=float)  # None becomes NaN
        return np.full(len(self._configs), np.where(np.isnan(values), default, values))


class GroupCounter:
    """Counts all configs in one walk, or else one for each setting of their flags, or of all constexprs."""

    def __init__(
        self, wrapped: Any, jit: Any, configs: Sequence[Mapping[str, Any]], hooks: Sequence[Any]
    ) -> None:
        self._kernel, self._configs, self._hooks = (wrapped, jit), configs, hooks
        self._counters: list[tuple[Any, WorkCounter]] = [
            (slice(None), WorkCounter(wrapped, jit, configs, hooks))
        ]

    def count(self, args: Sequence[Any], kwargs: Mapping[str, Any], grid: Any) -> list[Launched]:
        """As `WorkCounter.count`."""
        counters = self._counters
        while True:
            try:
                found = [Launched(rows, *counter.count(args, kwargs, grid)) for rows, counter in counters]
            except UnreadableError:
                if not (counters := self._finer(len(counters))):
                    raise
            else:
                self._counters = counters
                return found

    def _finer(self, count: int) -> list[tuple[Any, WorkCounter]]:
        """More counters than `count`, or none."""
        fields = {name for config in self._configs for name in config}
        for groups in flag_groups(self._configs), _groups(self._configs, fields):
            if count <= groups.max() < MOST_GROUPS:
                return [self._counter(np.flatnonzero(groups == each)) for each in range(groups.max() + 1)]
        return []

    def _counter(self, rows: Any) -> tuple[Any, WorkCounter]:
        configs, hooks = ([each[row] for row in rows] for each in (self._configs, self._hooks))
        return rows, WorkCounter(*self._kernel, configs, hooks)


def flag_groups(configs: Sequence[Mapping[str, Any]]) -> Any:
    """A number for each config, which is the same where their flags are.

    A flag is a field with a value that is no size. It may change a tile's rank, or an axis.
    """
    items = (item for config in configs for item in config.items())
    return _groups(configs, {name for name, value in items if type(value) is not int or value == 0})


def _groups(configs: Sequence[Mapping[str, Any]], fields: set[str]) -> Any:
    names, groups = fields - _OPTIONS.keys(), dict[str, int]()
    return np.array([groups.setdefault(repr([*map(each.get, names)]), len(groups)) for each in configs])


class _Arguments:
    """A call's arguments, as the walk holds them."""

    def __init__(self, graph: Graph, inputs: Inputs) -> None:
        self._graph, self._inputs = graph, inputs

    def read(self, name: Any) -> Symbol:
        symbol = self._graph.input(name, self._inputs[name])
        symbol.guessed, symbol.runtime = name[0] == "likely", name[0] != "value"
        return symbol

    def held(self, name: str, value: Any, param: Any) -> Any:
        graph, scalar = self._graph, partial(self._graph.tile, "argument", (), inputs=[])
        if value is MISSING:
            likely = scalar(tl.int32, base=self.read(MISSING), align=ALIGNMENT, tensor=name)
            return LIKELY_CONSTEXPR if param.is_constexpr else likely
        if is_exactly(value, 1):
            return 1
        if ("value", name) in self._inputs and is_number(value):
            symbol = self.read(("value", name))
            if param.is_constexpr:
                return symbol
            symbol.runtime = True
            plain = param.do_not_specialize or param.do_not_specialize_on_alignment
            return scalar(tl.int32, base=symbol, align=1 if plain else graph.apply(known_divisor, symbol))
        if isinstance(value, tuple | list):
            parts = [self.held(f"{name}.{place}", each, param) for place, each in enumerate(value)]
            return type(value)(*parts) if hasattr(value, "_fields") else tuple(parts)
        if hasattr(value, "block_shape"):
            shape, strides, block = self.held(name, self._inputs.parts[name], param)
            sizes = [graph.fixed(each.base if isinstance(each, Tile) else each) for each in block]
            return Window(self.held(name, value.base, param), shape, strides, sizes)
        if hasattr(value, "data_ptr"):
            return scalar(tl.pointer_type(_element_type(value.dtype)), base=0, align=ALIGNMENT, tensor=name)
        if isinstance(value, float | bool) and not param.is_constexpr:
            return scalar(tl.int1, base=int(value)) if isinstance(value, bool) else scalar(tl.float32)
        return value.value if isinstance(value, tl.constexpr) else value


def _element_type(dtype: Any) -> Any:
    name = dtype_name(dtype)
    return dtype if isinstance(dtype, tl.dtype) else tl.dtype(_TYPES.get(name, name))
