"""One launch of a decorated kernel, and the problem that it poses."""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

from kernelpick.jit.copies import tensors_in
from kernelpick.variants.dtypes import dtype_name
from kernelpick.variants.expr import Env, Value
from kernelpick.variants.problem import Problem, Signature

MOST_DIMS = 8
_dtype_name = cache(dtype_name)
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


@dataclass(frozen=True)
class Call:
    """The arguments and the grid of one launch, live or recorded."""

    names: Sequence[str]  # of the kernel's parameters
    key: Sequence[str]  # those that it is tuned for
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    grid: Any
    star: int | None = None  # the place of a `*args` parameter, from which no argument has a name

    @cached_property
    def named(self) -> dict[str, Any]:
        """The arguments that were given, in the order of the parameters."""
        given = {**dict(zip(self.names[: self.star], self.args, strict=False)), **self.kwargs}
        return {name: given[name] for name in self.names if name in given}

    @cached_property
    def tensors(self) -> dict[str, Any]:
        return {name: value for name, value in self.named.items() if _is_tensor(value)}

    @cached_property
    def layouts(self) -> dict[str, Value]:
        """The order of each tensor's strides, under its name in the problem."""
        named = self.tensors.items()
        return {f"{name}_layout": _layout(each) for name, each in named if f"{name}_layout" not in self.named}

    @cached_property
    def values(self) -> dict[str, Value]:
        """The key, the other integers and flags, and then the tensors' dtypes, shapes and layouts.

        Arguments that are strides are left out, since they follow from those.
        """
        named, values = self.named, dict[str, Value]()
        for name in dict.fromkeys([*self.key, *named]):
            if name in named and name not in self.tensors:
                value = named[name]
                if name in self.key or not ("stride" in name.lower() or _says_little(value)):
                    values[name] = plain(value)
        for name, value in self.tensors.items():
            facts: list[Value] = [_dtype(value), *map(int, value.shape)]
            for fact, each in zip(_facts(name), facts, strict=False):
                values.setdefault(fact, each)
        return values | self.layouts

    @property
    def key_values(self) -> dict[str, Value]:
        """The key's part of `values`, and sooner if it names only integers."""
        named = self.named
        values = named if all(type(named.get(name)) is int for name in self.key) else self.values
        return {name: values[name] for name in self.key if name in values}

    @cached_property
    def tuning_keys(self) -> tuple[str, str]:
        """What is measured once: the key's values, dtypes and layouts. Then the same without layouts."""
        given = self.named if self.named.keys() >= {*self.key} else self.values | self.named
        values = {name: plain(given[name]) for name in self.key if name in given}
        bare = [values, [*map(_dtype, self.tensors.values())]]
        return json.dumps([*bare, [*self.layouts.values()]]), json.dumps(bare)

    @property
    def magnitude(self) -> int:
        """The tensors' size, as a power of 16."""
        return int(sum(math.prod(value.shape) for value in self.tensors.values())).bit_length() // 4

    def grid_for(self, values: Mapping[str, Any]) -> Any:
        """The grid's three axes for these arguments, a config's included. None if it is not known."""
        grid = self.grid(values) if callable(self.grid) else self.grid
        return None if grid is None else (*map(int, grid), 1, 1)[:3]


class CallProblem(Problem):
    """A decorated kernel's problem. One without its `call` is partial: it has only what someone named."""

    def __init__(self, signature: Signature, source: Call | Mapping[str, Value]) -> None:
        """A call's values are listed on first use, since the general model needs none of them."""
        self.signature, self.given, self._source = signature, {}, source
        self.call = source if isinstance(source, Call) else None

    @property
    def values(self) -> dict[str, Value]:
        return dict(self._source.values if isinstance(self._source, Call) else self._source)

    @cached_property
    def symbols(self) -> Env:  # type: ignore[override]
        return {f"problem.{name}": value for name, value in self.values.items()}

    @cached_property
    def env(self) -> Env:
        return self.symbols


def symbols_of(names: Sequence[str]) -> Iterator[str]:
    """Every name that a problem of these parameters may have."""
    for name in names:
        dtype, *dims = _facts(name)
        yield from (name, dtype, f"{name}_layout", *dims)


@cache
def _facts(name: str) -> list[str]:
    return [f"{name}_{fact}" for fact in ("dtype", *range(MOST_DIMS))]


def _says_little(value: Any) -> bool:
    return isinstance(value, (float, tuple, dict)) or (isinstance(value, list) and bool(tensors_in(value)))


def plain(value: Any) -> Value:
    """A value that can be stored, and is the same in every process."""
    if value is None or type(value) in (int, bool, str):
        result: Value = value
        return result
    if type(value).__name__ == "constexpr":
        return plain(value.value)
    if _is_tensor(value) and value.shape:
        return str(list(value.shape))
    if type(value) is float and value - value == 0:
        return value
    return getattr(value, "__qualname__", None) or _ADDRESS.sub("", str(value))


def _is_tensor(value: Any) -> bool:
    """Or a descriptor of one. A Gluon layout has a shape too."""
    return hasattr(value, "shape") and (hasattr(value, "dtype") or hasattr(value, "base"))


def _dtype(value: Any) -> str:
    return _dtype_name(value.dtype if hasattr(value, "dtype") else value.base.dtype)


def _layout(value: Any) -> str:
    """`row_major`, or the axes from the outermost, as in `axes_1_0`; with `_strided` if no stride is 1."""
    if hasattr(value, "is_contiguous") and value.is_contiguous():
        return "row_major"
    strides = value.stride() if hasattr(value, "stride") else getattr(value, "strides", ())
    steps = {axis: step for axis, step in enumerate(strides) if step and value.shape[axis] > 1}
    order = sorted(steps, key=lambda axis: -steps[axis])
    name = "row_major" if order == [*steps] else "_".join(map(str, ["axes", *order]))
    return name if min(steps.values(), default=1) == 1 else f"{name}_strided"
