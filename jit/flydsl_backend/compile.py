"""Compiling a FlyDSL function for any gfx arch. No GPU or ROCm is needed."""

import json
import os
import re
import tempfile
from functools import cache
from pathlib import Path

import flydsl
from flydsl._mlir import ir
from flydsl.compiler.backends import get_backend
from flydsl.compiler.jit_function import MlirCompiler

from kernelpick.jit.backend import Binary, CompileError, Request
from kernelpick.jit.code_object import amdgpu_metadata
from kernelpick.jit.flydsl_backend import toolkit
from kernelpick.jit.flydsl_backend.entry import entry_of
from kernelpick.jit.flydsl_backend.module import read_module
from kernelpick.jit.flydsl_backend.tracing import Traced, compiling_for, trace
from kernelpick.jit.worker import printed

TRACED = ".traced"  # the suffix of a source that holds a `Traced`, in place of Python
_SETTINGS = ("FLYDSL_COMPILE_OPT_LEVEL", "FLYDSL_COMPILE_LLVM_DIR", "FLYDSL_DEBUG_ENABLE_DEBUG_INFO")


def build() -> str:
    changed = [f"{name}={os.environ[name]}" for name in _SETTINGS if os.environ.get(name)]
    return " ".join([_release(), toolkit.identity(), *changed])


@cache
def _release() -> str:
    """The library's size tells apart two builds of one version."""
    libraries = Path(flydsl.__file__).parent.glob("_mlir/_mlir_libs/libFlyPythonCAPI*")
    return f"flydsl-{flydsl.__version__}+{sum(each.stat().st_size for each in libraries)}"


def compile(request: Request) -> Binary:
    if request.source.path.suffix == TRACED:
        traced = Traced(*json.loads(request.source.path.read_bytes()))
    else:
        entry = entry_of(request.source)
        request.check_code(entry.code)
        traced = trace(entry.function, json.loads(request.spec), request.arch)
    text = _lower(traced, request.arch)
    code, launches = read_module(text)
    kernels = {kernel[".name"]: kernel for kernel in amdgpu_metadata(code)["amdhsa.kernels"]}
    return Binary(
        name=launches[0].kernel,
        suffix="hsaco",
        code=code,
        shared_bytes=max(kernels[each.kernel][".group_segment_fixed_size"] + each.lds for each in launches),
        registers=max(kernel[".vgpr_count"] for kernel in kernels.values()),
        spills=max(kernel[".vgpr_spill_count"] for kernel in kernels.values()),
        threads=max(each.threads for each in launches),
        loader=json.dumps({"artifact": {"ir_text": text, "entry": traced.entry}, "slots": traced.slots}),
    )


def _lower(traced: Traced, arch: str) -> str:
    """Below FlyDSL's own cache, which is made of pickles."""
    with (
        tempfile.TemporaryDirectory() as scratch,
        compiling_for(arch, traced.hints, ROCM_PATH=str(toolkit.rocm_path(Path(scratch)))),
    ):
        module = ir.Module.parse(traced.module)
        _, config = MlirCompiler.prepare(module, backend=get_backend(), compile_hints=traced.hints)
        hinted = module.operation.get_asm(enable_debug_info=True)
        try:
            text = str(MlirCompiler.compile(hinted, func_name=traced.entry, config=config))
        except Exception as error:
            if "lld invocation failed" in str(error):  # the machine's fault, so not one to remember
                raise OSError(f"the linker failed: {printed().strip()[-300:]}") from error
            raise
    # LLVM reports some faults only by printing them, and returns a binary that lacks the code concerned.
    if found := re.search(r"^(?:\S+: )?error: .*", printed(), re.MULTILINE):
        raise CompileError(found[0])
    return text
