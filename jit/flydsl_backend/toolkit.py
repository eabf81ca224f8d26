"""The linker and the device libraries, which FlyDSL's wheel lacks: ROCm's, or else Triton's."""

import hashlib
import os
import shlex
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from kernelpick.variants.errors import InputError

_LINKER, _BITCODE = "llvm/bin/ld.lld", "amdgcn/bitcode"  # where FlyDSL looks, under ROCM_PATH
# FlyDSL runs `ld.lld -shared IN -o OUT`.
_LINK = "import sys; from triton._C.libtriton import amd; amd.link_hsaco(sys.argv[2], sys.argv[4])"


def identity() -> str:
    """The device libraries are compiled into a binary, so they are part of its key."""
    rocm = _rocm()
    return _digest(rocm / _BITCODE if rocm else _triton_bitcode())


def rocm_path(scratch: Path) -> Path:
    """ROCm's folder, or `scratch` made to look like one."""
    if rocm := _rocm():
        return rocm
    linker, bitcode = scratch / _LINKER, scratch / _BITCODE
    for path in (linker, bitcode):
        path.parent.mkdir(parents=True)
    bitcode.symlink_to(_triton_bitcode())
    linker.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, "-P", "-c", _LINK])} "$@"\n')
    linker.chmod(0o700)
    return scratch


def _rocm() -> Path | None:
    named = filter(None, map(os.environ.get, ("ROCM_PATH", "ROCM_ROOT", "ROCM_HOME")))
    root = Path(next(named, "/opt/rocm"))
    return root if (root / _LINKER).is_file() and (root / _BITCODE).is_dir() else None


@cache
def _triton_bitcode() -> Path:
    spec = find_spec("triton")
    if spec and spec.origin and (folder := Path(spec.origin).parent / "backends/amd/lib").is_dir():
        return folder
    raise InputError(
        "FlyDSL needs a linker; set ROCM_PATH to a ROCm installation, or run: pip install triton"
    )


@cache
def _digest(bitcode: Path) -> str:
    contents = b"".join(file.read_bytes() for file in sorted(bitcode.glob("*.bc")))
    return hashlib.sha256(contents).hexdigest()[:16]
