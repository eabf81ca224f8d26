"""The start-up hook of `kernelpick tune` and `kernelpick run`, which put this folder on PYTHONPATH.

Every Python that the program starts runs this file, whatever its version and packages. So it imports next to
nothing, and leaves kernelpick alone until Triton makes its first autotuner.
"""

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec

TYPE_CHECKING = False  # importing `typing` would slow every start
if TYPE_CHECKING:
    from typing import Any

AUTOTUNER = "triton.runtime.autotuner"


class _Watcher:
    """A finder that only looks on as Triton's autotuner is imported."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != AUTOTUNER:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target)
            if spec and spec.loader:
                spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _patch_on_first_use(module.Autotuner)


def _patch_on_first_use(autotuner: Any) -> None:
    """Triton is only half imported now, and so may be torch or kernelpick, if either asked for it."""
    from functools import lru_cache, wraps

    original, patch_once = autotuner.__init__, lru_cache(None)(_patch)

    @wraps(original)
    def construct(*args: Any, **kwargs: Any) -> None:
        patch_once()
        original(*args, **kwargs)

    autotuner.__init__ = construct


def _patch() -> None:
    try:
        import kernelpick

        kernelpick.patch_triton()
    except Exception as error:  # the program must run, with or without us
        message = f"warning: {sys.executable} cannot use kernelpick ({error}), so Triton tunes its kernels"
        print(message, file=sys.stderr)


def _run_shadowed() -> None:
    """Run the `sitecustomize` that Python would have found without this one."""
    folders = [os.path.realpath(entry) for entry in sys.path]
    own = folders.index(os.path.realpath(os.path.dirname(__file__)))  # noqa: PTH120
    later = [entry for place, entry in enumerate(sys.path) if place > own and folders[place] != folders[own]]
    spec = PathFinder.find_spec(__name__, later)
    if spec and spec.loader:
        sys.modules[__name__] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules[__name__])


if __name__ == "sitecustomize":
    if AUTOTUNER in sys.modules:  # by a .pth file
        _patch_on_first_use(sys.modules[AUTOTUNER].Autotuner)
    else:
        sys.meta_path.insert(0, _Watcher())
    _run_shadowed()
