"""One launch of a decorated kernel, and the problem that it poses."""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kernelpick.variants.dtypes import dtype_name
from kernelpick.variants.expr import Value

MOST_DIMS = 8
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


@dataclass(frozen=True)
class Call:
    names: Sequence[str]  # of the kernel's parameters
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    grid: Any

    @property
    def named(self) -> dict[str, Any]:
        """The arguments that were given, in the order of the parameters."""
        given = {**dict(zip(self.names, self.args, strict=False)), **self.kwargs}
        return {name: given[name] for name in self.names if name in given}

    def problem(self, key: Sequence[str]) -> dict[str, Value]:
        """The key, the other integers and flags, and then the tensors' dtypes and shapes.

        Strides are left out, since they follow from the shapes.
        """
        named, problem = self.named, dict[str, Value]()
        for name in dict.fromkeys([*key, *named]):
            value = named.get(name)
            if name in named and not _is_tensor(value):
                telling = not isinstance(value, float | tuple) and "stride" not in name.lower()
                if name in key or telling:
                    problem[name] = plain(value)
        for name, value in named.items():
            if _is_tensor(value):
                dims = {f"{name}_{axis}": int(size) for axis, size in enumerate(value.shape[:MOST_DIMS])}
                problem = problem | {f"{name}_dtype": _dtype(value)} | dims | problem
        return problem

    @property
    def magnitude(self) -> int:
        """The tensors' size, as a power of 16."""
        elements = sum(math.prod(value.shape) for value in self.named.values() if _is_tensor(value))
        return int(elements).bit_length() // 4

    def key_text(self, key: Sequence[str]) -> str:
        """What `triton.autotune` tunes once for: the key's values, and the dtypes."""
        named = self.named
        values = {name: plain(named[name]) for name in key if name in named}
        return json.dumps([values, [_dtype(value) for value in named.values() if _is_tensor(value)]])


def symbols_of(names: Sequence[str]) -> Iterator[str]:
    """Every name that a problem of these parameters may have."""
    for name in names:
        yield from (name, f"{name}_dtype", *(f"{name}_{axis}" for axis in range(MOST_DIMS)))


def plain(value: Any) -> Value:
    """A value that can be stored, and is the same in every process."""
    if type(value).__name__ == "constexpr":
        value = value.value
    if value is None or type(value) in (bool, int, str):
        result: Value = value
        return result
    if _is_tensor(value) and value.shape:
        return str(list(value.shape))
    if type(value) is float and value - value == 0:
        return value
    return getattr(value, "__qualname__", None) or _ADDRESS.sub("", str(value))


def _is_tensor(value: Any) -> bool:
    """Or a descriptor of one. A Gluon layout has a shape too."""
    return hasattr(value, "shape") and (hasattr(value, "dtype") or hasattr(value, "base"))


def _dtype(value: Any) -> str:
    return dtype_name(value.dtype if hasattr(value, "dtype") else value.base.dtype)
