"""Counting the work of a Python function's variants, launch by launch, from a dry run of each."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
import torch

from kernelpick.jit.triton_backend.counting.walk import column
from kernelpick.jit.triton_backend.dry_run import DryRun, Launch
from kernelpick.jit.triton_backend.live import LiveKernel
from kernelpick.variants.counts import Counts, Launched, Sizes, UnreadableError

MOST_GROUPS = 128  # of one function's launches, whose counters are kept


class LaunchCounter:
    """Launches of one kernel are read together if only their sizes differ."""

    def __init__(self) -> None:
        self._counter = lru_cache(MOST_GROUPS)(_new_counter)

    def __call__(self, runs: Sequence[DryRun]) -> list[Launched]:
        """There is a run for each variant. Raises UnreadableError."""
        groups = defaultdict[Hashable, dict[int, tuple[Launch, dict[str, Any]]]](dict)
        for row, run in enumerate(runs):
            seen = Counter[Hashable]()
            for launch in (each for each in run.launches if all(each.grid)):
                values = launch.kernel.values(launch.args, launch.kwargs)
                kind = launch.kernel, *((name, _kind(each)) for name, each in values.items())
                seen[kind] += 1
                groups[kind, seen[kind]][row] = launch, values
        if not groups:
            raise UnreadableError("the function's work, since it launches no Triton kernel")
        try:
            found = [self._count(group) for group in groups.values()]
        except (TypeError, ValueError) as error:
            raise UnreadableError(f"the launches: {error}") from error
        unread = cast(list[str], found[0].counts.unread)
        unread += dict.fromkeys(each for run in runs for each in run.unread if each not in unread)
        return found

    def _count(self, group: dict[int, tuple[Launch, dict[str, Any]]]) -> Launched:
        launches, calls = zip(*group.values(), strict=True)
        kernel = launches[0].kernel
        fixed = [
            name
            for name, each in calls[0].items()
            if type(each) is int and (name in kernel.constexprs or name not in kernel.names)
        ]
        count = self._counter(kernel, tuple(fixed), tuple(tuple(map(call.get, fixed)) for call in calls))
        arguments = {name: _merged([call[name] for call in calls]) for name in calls[0] if name not in fixed}
        grid = _merged([tuple(map(int, each.grid)) for each in launches])
        return Launched(np.array([*group]), *count((), arguments, grid))


def _new_counter(
    kernel: LiveKernel, names: Sequence[str], rows: Sequence[Sequence[int]]
) -> Callable[..., tuple[Counts, Sizes]]:
    return kernel.counter([dict(zip(names, row, strict=True)) for row in rows])


def _kind(value: Any) -> Hashable:
    """All but its sizes."""
    if isinstance(value, torch.Tensor):
        return value.dtype
    if isinstance(value, tuple | list):
        return tuple(map(_kind, value))
    if hasattr(value, "block_shape"):
        return value.base.dtype, len(value.block_shape)
    return value == 0 if type(value) is int else float if type(value) is float else repr(value)


def _merged(values: Sequence[Any]) -> Any:
    """One argument of a group: a column where its numbers differ, or the largest of its tensors."""
    first = values[0]
    if isinstance(first, torch.Tensor):
        return max(values, key=torch.Tensor.numel)
    if isinstance(first, tuple | list):
        parts = [*map(_merged, zip(*values, strict=True))]
        return type(first)(*parts) if hasattr(first, "_fields") else tuple(parts)
    if hasattr(first, "block_shape"):
        names = ("base", "shape", "strides", "block_shape")
        return SimpleNamespace(**{name: _merged([getattr(each, name) for each in values]) for name in names})
    return column(values) if type(first) is int else first
