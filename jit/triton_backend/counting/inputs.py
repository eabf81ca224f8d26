"""The numbers of one call, for all configs at once: its arguments, its heuristics' values and its grid."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import cache
from typing import Any, ClassVar

import numpy as np

from kernelpick.jit.triton_backend.counting.language import MISSING
from kernelpick.jit.triton_backend.counting.walk import column
from kernelpick.jit.triton_backend.user_kernels import Reads, heuristics_of

LIKELY_SIZE, LIKELY_GRID = 4096, (16, 16, 16)  # of a launch that is not given whole
MOST_BRANCHES = 8
LEAST_EXTENT = 4  # that a loaded integer is taken to be


class Inputs(dict[Any, Any]):
    """The numbers by name. Everything else about the arguments is in `kinds`."""

    def __init__(self, arguments: Mapping[str, Any], has_grid: bool) -> None:
        super().__init__({MISSING: LIKELY_SIZE})
        self.has_grid, self.arguments = has_grid, arguments  # a column where the configs differ
        self.kinds: list[Any] = [has_grid]
        self.parts: dict[str, tuple[Any, ...]] = {}  # each descriptor's shape, strides and block
        self._tensors: dict[str | None, Any] = {}

    def add(self, name: str, value: Any, block: Any = None) -> None:
        if type(value) is int:
            self["value", name] = value
            self.kinds.append(value == 1)
        elif hasattr(value, "data_ptr"):
            self._tensors[name] = value if hasattr(value, "numel") else value.base
            self.kinds.append(value.dtype)
        elif isinstance(value, np.ndarray):
            self["value", name] = value
            self.kinds.append(repr(value.tolist()) if value.dtype == object else np.ndarray)
        elif isinstance(value, tuple | list) and value is not MISSING:
            self.kinds.append(len(value))
            for place, each in enumerate(value):
                self.add(f"{name}.{place}", each)
        elif hasattr(value, "block_shape"):
            self.parts[name] = (value.shape, value.strides, block or value.block_shape)
            self.add(name, self.parts[name])
            self.add(name, value.base)
        else:
            self.kinds.append(float if isinstance(value, float) else repr(value))

    def close(self) -> None:
        """A walk leaves cycles, which would keep the call's tensors until a collection."""
        self.arguments, self._tensors = {}, {}

    def bytes_of(self, name: str | None, reused: bool) -> float:
        if (tensor := self._tensors.get(name)) is None:  # it was not given, or a table has its address
            return 2.0**22 if reused else 2.0**40
        steps = tensor.stride()
        count = (
            math.prod(size for size, step in zip(tensor.shape, steps, strict=True) if step)
            if 0 in steps
            else tensor.numel()
        )
        return float(count * tensor.element_size())

    def __missing__(self, key: tuple[str, str | None]) -> float:
        """A loaded integer is usually a length, or the bound of one item's share of the largest tensor."""
        if not self._tensors:
            return LIKELY_SIZE / 4
        largest = max(self._tensors.values(), key=lambda each: each.numel()).shape or (1,)
        items = max(self._tensors[key[1]].numel(), 1) if key[1] in self._tensors else 1
        if len(largest) > 1 and largest[0] == items:
            return float(max(*largest[1:], LEAST_EXTENT))
        # Its rows may lie along its longest axis, beside heads, or along two axes, as in pages.
        rows = math.sqrt(max(largest) * max(math.prod(largest[:-1]), *largest))
        return max(rows // items, LEAST_EXTENT)


class Configs:
    """A kernel's configs, as a column for each field."""

    def __init__(
        self, wrapped: Any, jit: Any, configs: Sequence[Mapping[str, Any]], hooks: Sequence[Any]
    ) -> None:
        self._configs, self._hooks = configs, hooks if any(hooks) else ()
        self._names, self._heuristics = jit.arg_names, heuristics_of(wrapped)
        self._constexprs = [param.name for param in jit.params if param.is_constexpr]
        # The constexprs that hooks last read, their values, and the blocks that were set
        self._blocks: tuple[list[str], str, dict[str, Any]] = ([], "", {})
        self._defaults = {param.name: param.default for param in jit.params if param.has_default}
        names = dict.fromkeys(name for config in configs for name in config)
        fields = {name: [each.get(name, self._defaults.get(name)) for each in configs] for name in names}
        self.columns = {name: column(values) for name, values in fields.items()}
        self._same = {name: each[0] for name, each in fields.items() if each.count(each[0]) == len(each)}
        self._varying = {name: _array(each) for name, each in fields.items() if name not in self._same}
        self._one_by_one: dict[Any, list[str]] = {}  # what each function that takes no arrays reads
        self._branching: set[Any] = set()  # the grids that take no plain arrays
        self._distinct = cache(lambda *read: _distinct(self._varying, read))

    def __len__(self) -> int:
        return len(self._configs)

    def inputs(self, args: Sequence[Any], kwargs: Mapping[str, Any], grid: Any) -> Inputs:
        same = {**self._defaults, **dict(zip(self._names, args, strict=False)), **kwargs, **self._same}
        varying, derived = self._varying, {}
        for name, heuristic in self._heuristics:
            try:
                value, places = self._evaluate(heuristic, same, varying)
            except (LookupError, AttributeError):
                if grid is not None:
                    raise
                continue
            value = value if places is None else _array(value)[places]
            if isinstance(value, np.ndarray):
                varying = varying | {name: value}
                derived[name] = column(value.tolist()) if value.dtype == object else value.astype(float)
            else:
                same[name] = value
        inputs = Inputs(same | self.columns | derived, grid is not None)
        axes = self._grid(grid, same, varying) if callable(grid) else grid or LIKELY_GRID
        for axis, size in enumerate((*axes, 1, 1)[:3]):
            inputs["grid", axis] = size.astype(float) if isinstance(size, np.ndarray) else int(size)
        blocks = self._descriptor_blocks(same, grid) if self._hooks else {}
        for name in self._names:
            if name not in self.columns:
                inputs.add(name, inputs.arguments.get(name, MISSING), blocks.get(name))
        return inputs

    def _grid(self, grid: Callable[[Any], Any], same: Mapping[str, Any], varying: Mapping[str, Any]) -> Any:
        """One that branches on a field, as `min` does, is called once for each way through it."""
        if (code := _code_of(grid)) not in self._branching:
            with suppress(Exception):
                return (*grid({**same, **varying}),)
            self._branching.add(code)
        if code not in self._one_by_one:
            with suppress(Exception):
                return _by_branches(grid, same, varying, len(self))
            self._one_by_one[code] = []
        axes, places = self._evaluate(grid, same, varying)
        if places is None:
            return axes
        return np.array([(*each, 1, 1)[:3] for each in axes]).T.take(places, axis=1)

    def _evaluate(
        self, function: Callable[[Any], Any], same: Mapping[str, Any], varying: Mapping[str, Any]
    ) -> tuple[Any, Any]:
        """Most take whole columns, and give one result. Another is called once for each set of the values
        that it reads, and gives a list of results, with each config's place in it.
        """
        if (code := _code_of(function)) not in self._one_by_one:
            try:
                if (result := function({**same, **varying})) is not None:
                    return result, None
            except Exception:
                self._one_by_one[code] = []
        read = [name for name in self._one_by_one.get(code, ()) if name in varying]
        while True:
            are_fields = all(varying[name] is self._varying.get(name) for name in read)
            rows, places = self._distinct(*read) if are_fields else _distinct(varying, read)
            values = zip(*(each[rows].tolist() for each in varying.values()), strict=True)
            given = [Reads(same) for _ in rows]
            for each, row in zip(given, values, strict=False):
                each.data.update(zip(varying, row, strict=True))
            results = [*map(function, given)]
            if not (more := varying.keys() & set().union(*(each.read for each in given)) - set(read)):
                return (results, places) if read else (results[0], None)
            self._one_by_one[code] = read = [*read, *more]

    def _descriptor_blocks(self, same: Mapping[str, Any], grid: Any) -> dict[str, Any]:
        """A config's hook may set them. It gets no tensor that it could change."""
        names = [name for name, each in same.items() if hasattr(each, "block_shape")]
        read, key, blocks = self._blocks
        if not names or key == repr([names, *map(same.get, read)]):
            return blocks
        stand_ins, found, seen = {name: _stand_in(each) for name, each in same.items()}, [], set[str]()
        for config, hook in zip(self._configs, self._hooks, strict=True):
            if hook:
                hook(given := Reads({**stand_ins, **config, "grid": grid}))
                seen.update(given.read)
            found.append([tuple(stand_ins[name].block_shape) for name in names])
        blocks = dict(zip(names, map(column, zip(*found, strict=True)), strict=True))
        read = [name for name in self._constexprs if name in seen]
        self._blocks = read, repr([names, *map(same.get, read)]), blocks
        return blocks


class _Lanes(np.ndarray[Any, Any]):
    """A column that can be tested, as a warp's lanes are: the configs that differ from the first drop out."""

    active: ClassVar[ContextVar[Any]] = ContextVar("active")

    def __bool__(self) -> bool:
        active, truths = self.active.get(), np.array(self, dtype=bool)
        taken = bool(truths[active.argmax()])
        active &= truths == taken
        return taken


def _by_branches(
    grid: Callable[[Any], Any], same: Mapping[str, Any], varying: Mapping[str, Any], rows: int
) -> Any:
    lanes = {name: each.view(_Lanes) for name, each in varying.items()}
    axes, left = np.ones((3, rows)), np.ones(rows, dtype=bool)
    for _ in range(MOST_BRANCHES):
        _Lanes.active.set(active := left.copy())
        for axis, size in zip(axes, grid({**same, **lanes}), strict=False):
            np.copyto(axis, size, where=active)
        if not (left := left & ~active).any():
            return axes
    raise ValueError("too many ways through the grid")


def _code_of(function: Callable[[Any], Any]) -> Any:
    return getattr(function, "__code__", type(function))


def _distinct(columns: Mapping[str, Any], names: Sequence[str]) -> tuple[Any, Any]:
    """A row for each set of values of these columns, and the place of every row's among those."""
    keys = [*zip(*(columns[name].tolist() for name in names), strict=True)] or [()]
    rows = dict(zip(keys, range(len(keys)), strict=True))
    places = dict(zip(rows, range(len(rows)), strict=True))
    return np.array([*rows.values()]), np.array([*map(places.get, keys)])


def _array(values: Sequence[Any]) -> Any:
    plain = set(map(type, values)) in ({int}, {bool}, {float})
    array = np.array(values) if plain else np.fromiter(values, dtype=object)
    array.flags.writeable = False
    return array


def _stand_in(value: Any) -> Any:
    if hasattr(value, "block_shape"):
        descriptor = object.__new__(type(value))
        vars(descriptor).update(vars(value), base=_stand_in(value.base), block_shape=[*value.block_shape])
        return descriptor
    return value.to("meta") if hasattr(value, "numel") else value
