"""Finding engines, by name or by folder."""

import os
from functools import cache
from pathlib import Path

from kernelpick import packs
from kernelpick.runtime import Engine
from kernelpick.variants.descriptors import load_engine
from kernelpick.variants.errors import InputError, suggest

_NAMESPACE = "kernelpick:"


def engine(name: str | os.PathLike[str]) -> Engine:
    """A shipped engine (`gemm` or `kernelpick:gemm`), or the engine in a folder of descriptors.

    A shipped engine is loaded once. A folder is read on every call, so keep what this returns. Its kernels
    are code, which runs when one is compiled.
    """
    if isinstance(name, str) and (short := name.removeprefix(_NAMESPACE)) in shipped():
        return _shipped_engine(short)
    if ".py:" in str(name):
        raise InputError(
            f"{name} takes its arguments from a program's calls; measure it with `kernelpick tune`"
        )
    path = Path(name).expanduser()
    if path.is_file():
        raise InputError(f"{path} is a file; name the folder that holds the engine's descriptors")
    if not (str(name) and path.is_dir()):
        hint = suggest(str(name).removeprefix(_NAMESPACE), shipped())
        raise InputError(f"{str(name)!r} is neither an engine nor a folder; {hint}")
    return Engine(load_engine(path))


@cache
def shipped() -> dict[str, Path]:
    return {ued.parent.name: ued.parent for ued in sorted(Path(packs.__file__).parent.glob("*/*.ued.json"))}


@cache
def _shipped_engine(name: str) -> Engine:
    return Engine(load_engine(shipped()[name]))
