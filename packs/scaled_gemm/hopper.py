"""The scaled GEMM in Gluon, for many rows on sm_90.

A program stays on its SM and takes tiles in turn. One warp loads, and two groups of four multiply, each for
half of a tile's rows. The groups never wait for each other, so one has the matrix unit while the other adds
its last step to its total. In Triton, all of a program's warps would do each of these at the same time.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from kernelpick.packs.gemm.tma.kernels import _corner as corner
from kernelpick.packs.rings import (
    ROWS,
    after,
    fill_next,
    first_to_fill,
    first_to_read,
    make_ring,
    matrices,
    release,
    sync_warp_group,
    tma_store,
    wait_full,
)

from .kernels import SCALE_STRIDES, STEP


@gluon.jit
def _load(sources: gl.tuple, ring: gl.tuple, sizes: gl.tuple) -> None:
    """A slot has a block of the weight, and then x in pieces of one matrix instruction's rows."""
    m, n, steps, tiles = sizes
    PIECES: gl.constexpr = len(sources) - 1
    at = first_to_fill()
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        row, column = corner(tile, m, n, PIECES * ROWS, sources[0].block_shape[0])
        for step in range(steps):
            corners: gl.tuple = ((column, step * STEP),)
            for piece in gl.static_range(PIECES):
                corners += ((row + piece * ROWS, step * STEP),)
            at = fill_next(ring, at, sources, corners)


@gluon.jit
def _now(value: gl.tensor) -> gl.tensor:
    """The same value. LLVM would compute it after the next product, and hold both products in registers."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [value], gl.float32, is_pure=False, pack=1)


@gluon.jit
def _multiply(
    out: tma.tensor_descriptor,
    staging: gl.shared_memory_descriptor,
    ring: gl.tuple,
    sizes: gl.tuple,
    scales: gl.tuple,
    bias: gl.tensor,
    bias_stride: gl.tensor,
    BLOCKS: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    """A group has one piece of the tile, `upper`, or also a second."""
    m, n, steps, tiles = sizes
    x_scale, x_scale_stride, x_scale_step, w_scale, w_scale_stride, w_scale_step = scales
    PIECES: gl.constexpr = len(ring[0]) - 1
    OWN: gl.constexpr = PIECES // 2
    BLOCK_N: gl.constexpr = ring[0][0].shape[1]
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK_N, 32])
    zeros = gl.zeros((ROWS, BLOCK_N), gl.float32, LAYOUT)
    at = first_to_read()
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        row, column = corner(tile, m, n, PIECES * ROWS, BLOCK_N)
        row += GROUP * OWN * ROWS
        rows = row + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
        upper_at = x_scale + gl.minimum(rows, m - 1) * x_scale_stride
        lower_at = x_scale + gl.minimum(rows + ROWS, m - 1) * x_scale_stride
        upper_next, lower_next = gl.load(upper_at), gl.load(lower_at)
        columns = gl.minimum(column + gl.arange(0, BLOCK_N, gl.BlockedLayout([1], [32], [4], [0])), n - 1)
        w_at = w_scale + (column // STEP if BLOCKS else columns) * w_scale_stride
        w_next = gl.load(w_at)
        if bias is not None:
            offsets = gl.load(bias + columns * bias_stride)
        upper, lower = zeros, zeros
        for step in range(steps):
            wait_full(ring, at)
            blocks = matrices(ring, at)
            right = blocks[0].permute((1, 0))
            product = warpgroup_mma(blocks[1 + GROUP * OWN], right, zeros, use_acc=False, is_async=True)
            upper_scale, lower_scale = 1.0, 1.0
            if BLOCKS:
                upper_scale, lower_scale = (upper_next * w_next)[:, None], (lower_next * w_next)[:, None]
                ahead = gl.minimum(step + 1, steps - 1)
                upper_next = gl.load(upper_at + ahead * x_scale_step)
                lower_next = gl.load(lower_at + ahead * x_scale_step)
                w_next = gl.load(w_at + ahead * w_scale_step)
            product = warpgroup_mma_wait(0, deps=[product])
            if OWN == 2:
                upper = _now(upper + product * upper_scale)
                wait_full(ring, at)  # over at once, but ptxas moves no sum across it
                product = warpgroup_mma(blocks[2 + GROUP * OWN], right, zeros, use_acc=False)
            sync_warp_group()
            release(ring, at)
            if OWN == 2:
                lower += product * lower_scale
            else:
                upper += product * upper_scale
            at = after(ring, at)
        if not BLOCKS:
            along = gl.convert_layout(w_next, gl.SliceLayout(0, LAYOUT))[None, :]
            upper, lower = upper * upper_next[:, None] * along, lower * lower_next[:, None] * along
        if bias is not None:
            along = gl.convert_layout(offsets.to(gl.float32), gl.SliceLayout(0, LAYOUT))[None, :]
            upper, lower = upper + along, lower + along
        for piece in gl.static_range(OWN):
            tma.store_wait(0)
            sync_warp_group()
            staging.store((lower if piece else upper).to(out.dtype))
            fence_async_shared()
            sync_warp_group()
            tma_store(out, [row + piece * ROWS, column], staging)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["m", "n", "steps", "tiles", *SCALE_STRIDES])
def scaled_persistent(
    x: tma.tensor_descriptor,
    w: tma.tensor_descriptor,
    x_scale: gl.tensor,
    w_scale: gl.tensor,
    bias: gl.tensor,
    out: tma.tensor_descriptor,
    m: gl.tensor,
    n: gl.tensor,
    steps: gl.tensor,
    tiles: gl.tensor,
    x_scale_stride: gl.tensor,
    x_scale_step: gl.tensor,
    w_scale_stride: gl.tensor,
    w_scale_step: gl.tensor,
    bias_stride: gl.tensor,
    BLOCK_M: gl.constexpr,
    BLOCK_N: gl.constexpr,
    BLOCKS: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    sources = (w, x, x) if BLOCK_M == 2 * ROWS else (w, x, x, x, x)
    ring, sizes = make_ring(sources, STAGES, 2), (m, n, steps, tiles)
    staging = gl.allocate_shared_memory(out.dtype, [2, ROWS, BLOCK_N], out.layout)
    scales = x_scale, x_scale_stride, x_scale_step, w_scale, w_scale_stride, w_scale_step
    gl.warp_specialize(
        [
            (_multiply, (out, staging.index(0), ring, sizes, scales, bias, bias_stride, BLOCKS, 0)),
            (_multiply, (out, staging.index(1), ring, sizes, scales, bias, bias_stride, BLOCKS, 1)),
            (_load, (sources, ring, sizes)),
        ],
        [4, 1],
        [240, 24],
    )
