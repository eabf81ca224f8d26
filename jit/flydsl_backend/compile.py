"""Compiling a FlyDSL function for any gfx arch. No GPU or ROCm is needed."""

import copy
import ctypes
import itertools
import json
import os
import re
import struct
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any
from unittest.mock import patch

import flydsl
import flydsl.compiler as flyc
import flydsl.expr as fx
import torch

from kernelpick.jit.backend import Binary, CompileError, Request
from kernelpick.jit.code_object import amdgpu_metadata
from kernelpick.jit.flydsl_backend import toolkit
from kernelpick.jit.flydsl_backend.entry import entry_of
from kernelpick.jit.flydsl_backend.module import read_module
from kernelpick.jit.flydsl_backend.specialise import CONSTEXPR, SCALAR, SCALARS, STREAM, TENSOR
from kernelpick.jit.worker import printed
from kernelpick.variants.dtypes import DTYPES

_SETTINGS = ("FLYDSL_COMPILE_OPT_LEVEL", "FLYDSL_COMPILE_LLVM_DIR", "FLYDSL_DEBUG_ENABLE_DEBUG_INFO")
_FORCED = {
    "FLYDSL_RUNTIME_ENABLE_CACHE": "0",  # its own cache is made of pickles
    "FLYDSL_RUNTIME_RUN_ONLY": "0",
    "FLYDSL_KTRACE_ENABLE": "0",
    "COMPILE_ONLY": "0",  # under which nothing is returned
}


def build() -> str:
    changed = [f"{name}={os.environ[name]}" for name in _SETTINGS if os.environ.get(name)]
    return " ".join([_release(), toolkit.identity(), *changed])


@cache
def _release() -> str:
    """The library's size tells apart two builds of one version."""
    libraries = Path(flydsl.__file__).parent.glob("_mlir/_mlir_libs/libFlyPythonCAPI*")
    return f"flydsl-{flydsl.__version__}+{sum(each.stat().st_size for each in libraries)}"


def compile(request: Request) -> Binary:
    entry = entry_of(request.source)
    request.check_code(entry.code)
    spec = json.loads(request.spec)
    compiled = _compile(entry.function, spec, request.arch)
    artifact = compiled._keepalive
    if artifact._post_load_processors:
        raise CompileError("it runs Python when it is loaded, which cannot be stored")
    slots = _slots(spec["params"])
    if [struct.calcsize(code) for _, code in slots] != [
        ctypes.sizeof(each[1]) for each in compiled._call_spec
    ]:
        raise CompileError(f"FlyDSL {flydsl.__version__} passes arguments in a way that is not known")
    code, launches = read_module(artifact.ir)
    kernels = {kernel[".name"]: kernel for kernel in amdgpu_metadata(code)["amdhsa.kernels"]}
    state = {
        "ir_text": artifact.ir,
        "entry": artifact._entry,
        "uses_explicit_module": artifact._uses_explicit_module,
    }
    return Binary(
        name=launches[0].kernel,
        suffix="hsaco",
        code=code,
        shared_bytes=max(kernels[each.kernel][".group_segment_fixed_size"] + each.lds for each in launches),
        registers=max(kernel[".vgpr_count"] for kernel in kernels.values()),
        spills=max(kernel[".vgpr_spill_count"] for kernel in kernels.values()),
        threads=max(each.threads for each in launches),
        loader=json.dumps({"artifact": state, "slots": slots}),
    )


def _compile(function: Any, spec: dict[str, Any], arch: str) -> Any:
    # On a copy: hints stick to a function, and a binary that it remembers would not print its errors again.
    function = copy.copy(function)
    function._mem_cache = {}
    with tempfile.TemporaryDirectory() as scratch:
        # Without an arch FlyDSL assumes gfx942. Some of its parts read one name, and some the other.
        settings = {"FLYDSL_GPU_ARCH": arch, "ARCH": arch, "ROCM_PATH": str(toolkit.rocm_path(Path(scratch)))}
        with patch.dict(os.environ, _FORCED | settings):
            try:
                compiled = flyc.compile[spec["options"]](function, *map(_placeholder, spec["params"]))
            except Exception as error:
                if "lld invocation failed" in str(error):  # the machine's fault, so not one to remember
                    raise OSError(f"the linker failed: {printed().strip()[-300:]}") from error
                raise
    # LLVM reports some faults only by printing them, and returns a binary that lacks the code concerned.
    if found := re.search(r"^(?:\S+: )?error: .*", printed(), re.MULTILINE):
        raise CompileError(found[0])
    return compiled


def _placeholder(param: Sequence[Any]) -> Any:
    """A value of the right type. FlyDSL compiles for tensors without memory, and does not launch."""
    kind, *details = param
    if kind == CONSTEXPR:
        return _tuples(details[0])
    if kind == STREAM:
        return fx.Stream(None)
    if kind == SCALAR:
        return getattr(fx, details[0])(0)
    dtype, rank, unit, alignment = details
    strides = [1 if axis == unit else 2 for axis in range(rank)]
    tensor = torch.empty_strided(
        [2] * rank, strides, dtype=getattr(torch, DTYPES[dtype].torch), device="meta"
    )
    return flyc.from_torch_tensor(tensor, assumed_align=alignment).mark_layout_dynamic(unit)


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _slots(params: Sequence[Sequence[Any]]) -> list[tuple[int, str]]:
    """For each value that the host code takes, its place in `(stream, *args)` and its `struct` format."""
    slots, places = [], itertools.count(1)
    for kind, *details in params:
        if kind == STREAM:
            slots.append((0, "<Q"))
        elif kind == SCALAR:
            slots.append((next(places), f"<{SCALARS[details[0]]}"))
        elif kind == TENSOR:
            rank = details[1]
            slots += [(next(places), "<Q"), (next(places), "<" + "i" * rank + "q" * (rank - 1))]
    # A function that declares no stream is given one as its last parameter.
    return slots if [STREAM] in params else [*slots, (0, "<Q")]
