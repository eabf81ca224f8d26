"""A stand-in for the HIP library, which shows what the real launchers would hand to an AMD GPU."""

import subprocess
from importlib.util import find_spec
from pathlib import Path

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
    headers = Path(find_spec("triton").origin).parent / "backends/amd/include"
    (folder / "idle.c").write_text("".join(f"int hip{name}(void) {{ return 0; }}\n" for name in IDLE.split()))
    (folder / "versions").write_text("hip_4.2 { global: *; };")
    flags = ["-shared", "-fPIC", "-D__HIP_PLATFORM_AMD__", f"-Wl,-soname,{NAME}.7,--version-script=versions"]
    sources = [Path(__file__).with_name("hip.c"), "idle.c"]
    subprocess.run(["cc", *flags, "-I", headers, *sources, "-ldl", "-o", NAME], cwd=folder, check=True)
    return folder / NAME
