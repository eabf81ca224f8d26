"""Makes this process take the stand-in for its GPU, and CPU tensors for that GPU's. Import it first."""

import contextlib
import ctypes
import hashlib
import io
import struct

import torch
from elftools.elf.elffile import ELFFile
from triton.backends.nvidia.driver import CudaDriver
from triton.runtime import driver

from kernelpick.jit import device
from kernelpick.variants.target import find_target

POINTER = ctypes.c_void_p
STREAM = 0x5EED0
SIZED, PARAMETER, WIDE_PARAMETER = 4, 0x17, 0x45  # a format and two attributes in a cubin's .nv.info
sizes, launches = {}, []


def parameter_sizes(name, code):
    info = ELFFile(io.BytesIO(code)).get_section_by_name(f".nv.info.{name}").data()
    found, at = {}, 0
    while at < len(info):
        form, attribute, length = struct.unpack_from("<BBH", info, at)
        if attribute in (PARAMETER, WIDE_PARAMETER):
            ordinal, word = struct.unpack_from("<4xH2xI", info, at + 4)
            found[ordinal] = word >> 18 if attribute == PARAMETER else word & 0xFFFF
        at += 4 + length * (form == SIZED)
    return [found[ordinal] for ordinal in range(len(found))]


def load_binary(name, code, *others):
    """The stand-in knows a function by its name, so each binary gets its own."""
    unique = f"{name} {hashlib.sha256(code).hexdigest()}"
    sizes[unique] = parameter_sizes(name, code)
    return tritons_load_binary(unique, code, *others)


@ctypes.CFUNCTYPE(
    None, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint), ctypes.c_int, POINTER, ctypes.POINTER(POINTER)
)
def record(name, words, count, stream, params):
    """Like CUDA, this learns the arguments' number and sizes from the binary."""
    args = [ctypes.string_at(params[place], size).hex() for place, size in enumerate(sizes[name.decode()])]
    shape = {"grid": words[:3], "block": words[3:6], "shared": words[6], "attributes": words[7:count]}
    launches.append({"name": name.decode(), **shape, "stream": stream, "args": args})


library = ctypes.CDLL("libcuda.so.1")
POINTER.in_dll(library, "on_launch").value = ctypes.cast(record, POINTER).value
cuda = CudaDriver()
cuda.get_current_device, cuda.get_device_capability = lambda: 0, lambda index: (9, 0)
cuda.get_current_stream, cuda.get_active_torch_device = lambda index: STREAM, lambda: torch.device("cpu")
tritons_load_binary, cuda.utils.load_binary = cuda.utils.load_binary, load_binary
driver.set_active(cuda)
current = device.Device(
    torch.device("cpu"), "stand-in", find_target("h100"), "stand-in", lambda: cuda.get_current_stream(0)
)
device._finder = lambda: lambda: current
device.device_of = lambda handle: current
torch.cuda.device = contextlib.nullcontext
torch.cuda.is_current_stream_capturing = lambda: False
