"""Makes this process take the stand-in for its GPU, and CPU tensors for that GPU's. Import it first."""

import contextlib
import ctypes
import hashlib
import os

import torch
from triton.backends.amd.driver import HIPDriver
from triton.runtime import driver

from hip_stand_in import STREAM
from kernelpick.jit import device
from kernelpick.jit.code_object import amdgpu_metadata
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


def become(arch):
    """Triton's driver goes on seeing a gfx942, which matters only to its limit on LDS."""
    global current
    current = device.Device(torch.device("cpu"), "stand-in", find_target(arch), "stand-in", lambda: STREAM)


library = ctypes.CDLL(os.environ["TRITON_LIBHIP_PATH"], ctypes.RTLD_GLOBAL)
POINTER.in_dll(library, "on_launch").value = ctypes.cast(record, POINTER).value
hip = HIPDriver()
hip.get_current_device, hip.get_current_stream = lambda: 0, lambda index: STREAM
hip.get_active_torch_device = lambda: torch.device("cpu")
driver.set_active(hip)
become("gfx942")
device._finder = lambda: lambda: current
device.device_of = lambda handle: current
torch.cuda.device = contextlib.nullcontext
torch.cuda.is_current_stream_capturing = lambda: False
torch.cuda.mem_get_info = lambda handle: (2**40, 2**40)
torch.cuda.memory_reserved = torch.cuda.memory_allocated = lambda handle: 0
