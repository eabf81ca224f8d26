"""Real launches on the stand-in GPU, of an engine and of a decorated kernel, while the caches misbehave."""

import json
import os
import sys
import warnings
from pathlib import Path

import torch
import triton
import triton.language as tl
from hip_stand_in.device import HIPDriver, hip, launches

import kernelpick as kp
from kernelpick.jit import plan
from kernelpick.jit.triton_backend import native
from kernelpick.runtime import compiling

X = torch.zeros(64)
hip.get_current_stream = lambda device: 0
os.environ |= {"KERNELPICK_MODE": "predict", "TRITON_STORE_BINARY_ONLY": "1"}


@triton.jit
def fill(x, BLOCK: tl.constexpr):
    tl.store(x + tl.arange(0, BLOCK), 1.0)


def call_engine(folder):
    """As a new process would, with nothing in memory. Returns the code that was launched."""
    plan._kernels.clear()
    native._build.cache_clear()
    native._use_driver.cache_clear()
    compiling.default_compiler()._known.clear()
    kp.engine(folder)(X)
    return launches.pop()["code"]


def call_decorated(block=64):
    fill.device_caches.clear()
    kp.autotune([triton.Config({"BLOCK": block}, num_warps=1)], key=[])(fill)[(1,)](X)
    return launches.pop()["code"]


def damage_each_file(engine, root):
    """For each damaged file's name, whether every call was right, and whether the file is whole again."""
    os.environ |= {"KERNELPICK_CACHE_DIR": f"{root}/ours", "TRITON_CACHE_DIR": f"{root}/triton"}
    calls = [lambda: call_engine(engine), call_decorated]
    expected, results = [call() for call in calls], {}
    for file in [file for file in Path(root).rglob("*") if file.is_file() and file.stat().st_size]:
        for damage in (lambda data: b"", lambda data: data[: len(data) // 2], lambda data: data[::-1]):
            file.write_bytes(broken := damage(file.read_bytes()))
            right = [call() for call in calls] == expected
            results.setdefault(file.name, []).append(right and file.read_bytes() != broken)
    moved = Path(root, "triton").rename(Path(root, "moved"))
    os.environ |= {"KERNELPICK_NO_COMPILE": "1", "TRITON_CACHE_DIR": str(moved)}
    try:
        results["without compiling"] = [call_decorated() == expected[1], call_decorated(32)]
    except kp.KernelpickError as error:
        results["without compiling"] = [call_decorated() == expected[1], str(error)]
    return results


def read_only_home(engine, home):
    """The warnings from launches, and from starting Triton's driver, in a home that cannot be written."""
    for name in ("KERNELPICK_CACHE_DIR", "TRITON_CACHE_DIR", "XDG_CACHE_HOME"):
        os.environ.pop(name, None)
    os.environ |= {"HOME": home, "TRITON_HOME": home}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with compiling.guarding_triton():
            HIPDriver()
        assert call_engine(engine)
        assert call_decorated()
    return [str(each.message) for each in caught if each.category.__module__.startswith("kernelpick")]


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
