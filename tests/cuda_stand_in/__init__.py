"""A stand-in for the CUDA driver, which shows what Triton's real launcher would hand to an H100."""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from support import without_gpu

# Triton's modules do not load without these.
IDLE = """
    CtxGetLimit CtxSetLimit FuncSetAttribute FuncSetCacheConfig ModuleUnload OccupancyMaxActiveClusters
    StreamIsCapturing
"""


def environment(folder):
    """Builds the library against the header in Triton's wheel, for a process that imports `device`."""
    if torch.version.hip is not None or torch.cuda.is_available() or not shutil.which("cc"):
        pytest.skip("needs a C compiler, and no real driver")
    headers = Path(find_spec("triton").origin).parent / "backends/nvidia/include"
    (folder / "idle.c").write_text("".join(f"int cu{name}(void) {{ return 0; }}\n" for name in IDLE.split()))
    flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-I", headers, "-o", "libcuda.so.1"]
    subprocess.run(["cc", *flags, Path(__file__).with_name("cuda.c"), "idle.c"], cwd=folder, check=True)
    (folder / "libcuda.so").symlink_to("libcuda.so.1")
    return without_gpu(
        LD_LIBRARY_PATH=str(folder),
        TRITON_LIBCUDA_PATH=str(folder),
        TRITON_CACHE_DIR=str(folder / "triton"),
        PYTHONPATH=os.pathsep.join(filter(None, sys.path)),
    )
