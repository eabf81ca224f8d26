"""Makes plans for a gfx942 out of the cache alone, calls each, and prints what reached the stand-in.

The argument is a JSON list of `[engine's folder, problem, knobs]`. TRITON_LIBHIP_PATH names the library.
"""

import contextlib
import ctypes
import hashlib
import json
import os
import sys
from pathlib import Path

import torch
from triton.backends.amd.driver import HIPDriver
from triton.runtime import driver

from hip_stand_in import STREAM
from kernelpick import runtime
from kernelpick.jit.code_object import amdgpu_metadata
from kernelpick.jit.compiler import Compiler
from kernelpick.jit.device import Device
from kernelpick.jit.launcher import torch_dtype
from kernelpick.variants.descriptors import load_engine
from kernelpick.variants.target import find_target

POINTER = ctypes.c_void_p
launches = []


@ctypes.CFUNCTYPE(
    None,
    POINTER,
    ctypes.c_size_t,
    ctypes.c_char_p,
    ctypes.POINTER(ctypes.c_uint),
    POINTER,
    ctypes.POINTER(POINTER),
)
def record(image, size, name, sizes, stream, params):
    """Like HIP, this learns the arguments' number and sizes from the code object."""
    code = ctypes.string_at(image, size)
    (kernel,) = (each for each in amdgpu_metadata(code)["amdhsa.kernels"] if each[".name"] == name.decode())
    args = [arg for arg in kernel[".args"] if not arg[".value_kind"].startswith("hidden")]
    launches.append(
        {
            "code": hashlib.sha256(code).hexdigest(),
            "name": name.decode(),
            "grid": sizes[0:3],
            "block": sizes[3:6],
            "lds": sizes[6],
            "stream": stream,
            "args": [ctypes.string_at(params[place], arg[".size"]).hex() for place, arg in enumerate(args)],
        }
    )


def call(folder, problem, knobs):
    plan = runtime.Engine(load_engine(Path(folder))).plan(**problem, knobs=knobs)
    tensors = {
        name: torch.empty(layout.dims, dtype=torch_dtype(layout.dtype))
        for name, layout in plan.problem.layouts.items()
    }
    tensors["workspace"] = torch.empty(plan.workspace_bytes, dtype=torch.uint8)
    launches.clear()
    plan(**tensors)
    return {
        "launches": launches.copy(),
        "addresses": {name: each.data_ptr() for name, each in tensors.items()},
    }


if __name__ == "__main__":
    library = ctypes.CDLL(os.environ["TRITON_LIBHIP_PATH"], ctypes.RTLD_GLOBAL)
    POINTER.in_dll(library, "on_launch").value = ctypes.cast(record, POINTER).value
    hip = HIPDriver()
    hip.get_current_device = lambda: 0
    driver.set_active(hip)
    device = Device(torch.device("cpu"), "stand-in", find_target("gfx942"), "stand-in", lambda: STREAM)
    runtime.current_device = lambda: device
    torch.cuda.device = contextlib.nullcontext
    del Compiler._compile
    print(json.dumps([call(*case) for case in json.loads(sys.argv[1])]))
