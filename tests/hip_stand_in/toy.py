"""The toy engine with a FlyDSL kernel."""

from support import launch, write_toy

KERNELS = """
import flydsl.compiler as flyc
import flydsl.expr as fx

from . import helpers


@flyc.kernel
def scale_kernel(x: fx.Tensor, out: fx.Tensor, n: fx.Int32, factor: fx.Float32, BLOCK: fx.Constexpr[int]):
    staged = fx.SharedAllocator().allocate(fx.Array[fx.Float32, BLOCK]).peek()
    thread = fx.thread_idx.x
    place = fx.block_idx.x * BLOCK + thread
    if place < n:
        staged[BLOCK - 1 - thread] = x[place]
    fx.gpu.barrier()
    if place < n:
        out[place] = helpers.times(staged[BLOCK - 1 - thread], factor)


@flyc.jit
def scale(
    x: fx.Tensor, out: fx.Tensor, n: fx.Int32, factor: fx.Float32, BLOCK: fx.Constexpr[int], stream: fx.Stream
):
    grid = ((n + BLOCK - 1) // BLOCK, 1, 1)
    scale_kernel(x, out, n, factor, BLOCK).launch(grid=grid, block=(BLOCK, 1, 1), smem=512, stream=stream)
"""
HELPERS = """
SHIFT = 0.0


def times(value, factor):
    return value * factor + SHIFT
"""
SOURCE = {"kind": "flydsl", "source": "kernels.py", "entry": "scale"}
ARGS = {"x": "x", "out": "out", "n": "n", "factor": 2.0}


def write_flydsl_toy(folder, *, kernels=KERNELS, helpers=HELPERS, ued=None, intermediates=(), **changes):
    """`changes` are merged into the launch."""
    udd = {"launches": [launch(**{"args": ARGS} | changes)], "intermediates": intermediates}
    return write_toy(
        folder, kernels=kernels, helpers=helpers, ued=ued or {}, ukd={"kernel_source": SOURCE}, udd=udd
    )
