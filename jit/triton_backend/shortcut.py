"""The shortest way from Python to a loaded kernel's launch."""

import copy
from collections.abc import Callable
from typing import Any

_PER_LAUNCH = ("global_scratch_size", "profile_scratch_size", "gsan_enabled")


def shortcut(compiled: Any) -> tuple[Callable[..., object], tuple[Any, ...], bool]:
    """What to call, what it takes after the grid and stream, and whether the values then go as one tuple.

    With no scratch memory to allocate, NVIDIA's launcher only rearranges its arguments for a C function.
    How it does differs between releases, so a copy of it is watched once.
    """
    run, fixed = compiled.run, (compiled.function, compiled.packed_metadata, None, None, None)
    if type(run).__name__ == "CudaLauncher" and not any(getattr(run, name, 0) for name in _PER_LAUNCH):
        probe, value = copy.copy(run), object()
        seen: list[Any] = []
        probe.launch = lambda *args: seen.extend(args)
        probe(2, 3, 5, 7, *fixed, value)
        if seen[:4] == [2, 3, 5, 7] and seen[-1] in (value, (value,)):
            return run.launch, tuple(seen[4:-1]), seen[-1] is not value
    return run, fixed, False
