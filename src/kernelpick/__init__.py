"""Picks the fastest GPU kernel variant in microseconds, and compiles only that one."""

import gc
import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

importlib.import_module("kernelpick.forks")  # its hooks must precede the first lazy import

if TYPE_CHECKING:
    from kernelpick import ops as ops
    from kernelpick.cache import CacheWarning as CacheWarning
    from kernelpick.decorated.api import autotune as autotune
    from kernelpick.decorated.api import template as template
    from kernelpick.decorated.patch import patch_triton as patch_triton
    from kernelpick.decorated.ranking import rank as rank
    from kernelpick.jit.backend import CompileError as CompileError
    from kernelpick.jit.plan import Plan as Plan
    from kernelpick.patching.model import patch_model as patch_model
    from kernelpick.runtime.engine import Engine as Engine
    from kernelpick.runtime.registry import engine as engine
    from kernelpick.variants.errors import InputError as InputError
    from kernelpick.variants.errors import KernelpickError as KernelpickError
    from kernelpick.variants.errors import KernelpickWarning as KernelpickWarning
    from kernelpick.variants.errors import NoVariantError as NoVariantError
    from kernelpick.variants.template import Variant as Variant

__version__ = "0.1.0"

# The public names, each imported on first use: `import kernelpick` must not wait for torch or NumPy.
_HOMES = {
    "CacheWarning": "cache",
    "CompileError": "jit.backend",
    "Engine": "runtime.engine",
    "InputError": "variants.errors",
    "KernelpickError": "variants.errors",
    "KernelpickWarning": "variants.errors",
    "NoVariantError": "variants.errors",
    "Plan": "jit.plan",
    "Variant": "variants.template",
    "autotune": "decorated.api",
    "engine": "runtime.registry",
    "ops": "ops",
    "patch_model": "patching.model",
    "patch_triton": "decorated.patch",
    "rank": "decorated.ranking",
    "template": "decorated.api",
}


@contextmanager
def _without_collections() -> Iterator[None]:
    """An import or a first ranking makes enough objects to start a full collection: 0.2 s beside torch."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with _without_collections():
        module = importlib.import_module(f"{__name__}.{_HOMES[name]}")
    globals()[name] = module if name == _HOMES[name] else getattr(module, name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted(_HOMES)
