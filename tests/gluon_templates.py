"""Decorated Gluon kernels, and scenes that launch them on a driver that only records."""

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.language.target_info import is_hip

import kernelpick as kp


@kp.template(key=["n"], enum={"BLOCK": [128, 256], "num_warps": [1]})
@gluon.jit
def double(x, out, n, BLOCK: gl.constexpr):
    lanes: gl.constexpr = 64 if is_hip() else 32
    layout: gl.constexpr = gl.BlockedLayout([BLOCK // lanes], [lanes], [gl.num_warps()], [0])
    offsets = gl.program_id(0) * BLOCK + gl.arange(0, BLOCK, layout)
    gl.store(out + offsets, 2 * gl.load(x + offsets, offsets < n), offsets < n)


def launch_double(x, out):
    double[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, out, len(x))


@triton.autotune([triton.Config({"LAYOUT": gl.BlockedLayout([n], [32], [4], [0])}) for n in (1, 2)], key=[])
@gluon.jit
def height(tiles, out, LAYOUT: gl.constexpr):
    gl.store(out + gl.arange(0, 256, LAYOUT), tiles.shape[0] + tiles.layout.swizzle_byte_width)


def launch_height(x, out):
    height[(1,)](TensorDescriptor.from_tensor(x, [8, 16], gl.NVMMASharedLayout(64, 32)), out)


def first_calls():
    """The pick, the configs that were timed, and the launches of a second call."""
    import first_calls

    driver, x = first_calls.install(), torch.zeros(1024)
    launch_double(x, x)
    before = len(driver.launches)
    launch_double(x, x)
    return double.best_config.kwargs["BLOCK"], len(double.configs_timings), len(driver.launches) - before
