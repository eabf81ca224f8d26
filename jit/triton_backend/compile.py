"""Compiling a Triton kernel for any target. No GPU or driver is needed."""

import hashlib
import json
import os
import re
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import triton
from triton import knobs
from triton._C.libtriton import get_cache_invalidating_env_vars
from triton.language import target_info

from kernelpick.jit.backend import Binary, Request, as_tuples
from kernelpick.jit.triton_backend.gluon import source_type
from kernelpick.jit.triton_backend.specialise import CONSTEXPR, entry_of, gpu_target

# Triton's own list of the settings that change its output lacks several. So all of its compilers' count,
# except these.
_HARMLESS = re.compile(
    r"TRITON_(INTERPRET|ALWAYS_COMPILE|KERNEL_(DUMP|OVERRIDE)|DUMP_PTXAS_LOG|FRONT_END_DEBUGGING"
    r"|STORE_BINARY_ONLY|(CUOBJDUMP|NVDISASM|LIBCUDA|LIBHIP)_PATH)"
)
_SETTINGS = {"TRITON_OVERRIDE_ARCH"} | {
    knob.key
    for group in (knobs.compilation, knobs.language, knobs.nvidia, knobs.amd)
    for knob in vars(type(group)).values()
    if isinstance(knob, knobs.env_base)
}
_WHEEL = re.compile(r"(pytorch_)?triton(_rocm)?-")


def build() -> str:
    settings = {name: os.environ.get(name) for name in _SETTINGS} | get_cache_invalidating_env_vars()
    changed = sorted(
        f"{name}={value}" for name, value in settings.items() if value and not _HARMLESS.fullmatch(name)
    )
    return " ".join([_release(), *changed])


@cache
def _release() -> str:
    """Identifies the release, alike on every Python. Triton's own key is slow: it reads its whole library."""
    root = Path(triton.__file__).parent
    # A wheel's name has the commit of a build that is no release. A source tree has only its library's size.
    names = [each.name for each in root.parent.glob("*triton*.dist-info") if _WHEEL.match(each.name)]
    sizes = [each.stat().st_size for each in root.glob("_C/libtriton.*")]
    digest = hashlib.sha256(repr(sorted(names) or sorted(sizes)).encode())
    for pattern in ("compiler/*.py", "language/*.py", "backends/*/compiler.py"):
        for file in sorted(root.glob(pattern)):
            digest.update(file.read_bytes())
    return f"{triton.__version__}+{digest.hexdigest()[:16]}"


def compile(request: Request) -> Binary:
    """For a worker process, since it changes Triton's globals."""
    function, signature, constants, attributes, options = _unpack(request)
    target = gpu_target(request.arch, request.warp_size)
    # A kernel may choose its layouts by `target_info`, which would describe this machine.
    target_info.driver = SimpleNamespace(active=SimpleNamespace(get_current_target=lambda: target))
    # Triton's own cache is keyed more loosely than ours and has no checksums, so it gets an empty folder.
    triton.runtime.cache.triton_key = _release  # which saves reading its whole library for that key
    with tempfile.TemporaryDirectory() as scratch, knobs.cache.scope():
        knobs.cache.dir, knobs.cache.manager_class = scratch, None
        source = source_type(function)(function, signature, constants, attributes)
        kernel = triton.compile(source, target=target, options=options)
        amd = request.arch.startswith("gfx")
        registers, spills = _amd_usage(kernel.kernel) if amd else _nvidia_usage(kernel.kernel, Path(scratch))
    metadata = kernel.metadata
    return Binary(
        name=metadata.name,
        suffix="hsaco" if amd else "cubin",
        code=kernel.kernel,
        shared_bytes=metadata.shared,
        registers=registers,
        spills=spills,
        threads=metadata.num_warps * request.warp_size,
        loader=json.dumps({"metadata": metadata._asdict(), "signature": signature}, default=vars),
    )


def _unpack(request: Request) -> tuple[Any, dict[str, Any], dict[Any, Any], dict[Any, Any], dict[str, Any]]:
    spec = json.loads(request.spec)
    if "signature" in spec:
        from kernelpick.jit.triton_backend import requests  # it imports torch, which a pack may not need

        return requests.unpack(request)
    entry = entry_of(request.source)
    request.check_code(entry.code)
    signature, constants, attributes = {}, {}, {}
    for place, (param, (kind, detail)) in enumerate(zip(entry.params, spec["params"], strict=True)):
        signature[param.name] = kind
        if kind == CONSTEXPR:
            constants[param.name] = _object(detail) if isinstance(detail, dict) else as_tuples(detail)
        elif detail:
            attributes[(place,)] = detail
    return entry.kernel, signature, constants, attributes, spec["options"]


def _object(stored: Any) -> Any:
    from kernelpick.jit.triton_backend.arguments import decode  # it imports torch

    return decode(stored)


def _amd_usage(code: bytes) -> tuple[int, int]:
    from kernelpick.jit.code_object import amdgpu_metadata  # slow to import, and a launch needs none

    kernel = amdgpu_metadata(code)["amdhsa.kernels"][0]
    return kernel[".vgpr_count"], kernel[".vgpr_spill_count"]


def _nvidia_usage(code: bytes, scratch: Path) -> tuple[int, int]:
    cubin = scratch / "kernel.cubin"
    cubin.write_bytes(code)
    command = [knobs.nvidia.cuobjdump.path, "-res-usage", str(cubin)]
    report = subprocess.run(command, capture_output=True, text=True, check=False)
    usage = re.search(r"REG:(\d+) STACK:(\d+)", report.stdout)
    if not usage:
        raise OSError(f"cuobjdump gave no resource usage: {report.stderr.strip()}")
    return int(usage[1]), int(usage[2]) // 4
