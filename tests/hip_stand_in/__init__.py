"""A stand-in for the HIP library, which shows what the real launchers would hand to an AMD GPU."""

import hashlib
import json
import os
import shutil
import struct
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from support import run_python, without_gpu

NAME = "libamdhip64.so"
STREAM = 0x5EED0
# FlyDSL's runtime does not load without these.
IDLE = """
    DeviceSynchronize EventCreateWithFlags EventDestroy EventRecord EventSynchronize Free GetErrorName
    GetLastError HostGetDevicePointer HostRegister HostUnregister Malloc Memcpy MemcpyAsync Memset
    MemsetD16Async MemsetD32Async ModuleOccupancyMaxActiveBlocksPerMultiprocessor ModuleUnload SetDevice
    StreamCreate StreamDestroy StreamSynchronize StreamWaitEvent
"""


def build(folder):
    """Compile the library against the HIP headers in Triton's wheel."""
    if torch.version.hip is not None or not shutil.which("cc"):
        pytest.skip("needs a C compiler, and no real HIP")
    headers = Path(find_spec("triton").origin).parent / "backends/amd/include"
    (folder / "idle.c").write_text("".join(f"int hip{name}(void) {{ return 0; }}\n" for name in IDLE.split()))
    (folder / "versions").write_text("hip_4.2 { global: *; };")
    flags = ["-shared", "-fPIC", "-D__HIP_PLATFORM_AMD__", f"-Wl,-soname,{NAME}.7,--version-script=versions"]
    sources = [Path(__file__).with_name("hip.c"), "idle.c"]
    subprocess.run(["cc", *flags, "-I", headers, *sources, "-ldl", "-o", NAME], cwd=folder, check=True)
    return folder / NAME


def run(library, *args):
    """What Python prints as JSON, in a process that may import `hip_stand_in.device`."""
    env = without_gpu(
        TRITON_LIBHIP_PATH=str(library),
        TRITON_CACHE_DIR=str(library.parent / "triton"),
        PYTHONPATH=os.pathsep.join(filter(None, sys.path)),
    )
    return run_python(*args, env=env).json


def launched(library, *cases):
    """See `launch.py`."""
    return run(library, "-m", "hip_stand_in.launch", json.dumps(cases, default=str))


def expected(binary, name, grid, threads, lds, *args):
    """Each argument is a `struct` format followed by its values."""
    return {
        "code": hashlib.sha256(binary.code).hexdigest(),
        "name": name,
        "grid": grid,
        "block": [threads, 1, 1],
        "lds": lds,
        "stream": STREAM,
        "args": [struct.pack(f"<{code}", *values).hex() for code, *values in args],
    }
