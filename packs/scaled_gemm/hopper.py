"""The scaled GEMM in Gluon, for many rows on sm_90.

A program stays on its SM and takes tiles in turn. One warp loads, and two groups of four multiply, each for
half of a tile's rows. The groups never wait for each other, so one has the matrix unit while the other adds
its last step to its total. In Triton, all of a program's warps would do each of these at the same time.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from .kernels import SCALE_STRIDES, STEP, corner

PIECE = gl.constexpr(64)  # the rows of one matrix instruction, and of a block of `x` or `out`

# Triton renamed these after 3.6.
_sync_warp_group = getattr(gl, "barrier", None) or gl.thread_barrier
_tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
_tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global


def descriptor(tensor: Any, *block: int) -> TensorDescriptor:
    """A block's rows are at least 128 bytes long, which allows the widest swizzle."""
    return TensorDescriptor.from_tensor(
        tensor, [*block], gl.NVMMASharedLayout(128, 8 * tensor.itemsize, rank=2)
    )


@gluon.jit
def _load(x: tma.tensor_descriptor, w: tma.tensor_descriptor, ring: gl.tuple, sizes: gl.tuple) -> None:
    x_blocks, w_blocks, full, empty = ring
    m, n, steps, tiles = sizes
    STAGES: gl.constexpr = w_blocks.shape[0]
    PIECES: gl.constexpr = x_blocks.shape[0] // STAGES
    BLOCK_N: gl.constexpr = w_blocks.shape[1]
    stage, phase = 0, 1  # a new barrier counts as having finished phase 1
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        row, column = corner(tile, m, n, PIECES * PIECE, BLOCK_N)
        for step in range(steps):
            mbarrier.wait(empty.index(stage), phase)
            mbarrier.expect(full.index(stage), (PIECES * PIECE + BLOCK_N) * STEP)
            _tma_load(w, [column, step * STEP], full.index(stage), w_blocks.index(stage))
            for piece in gl.static_range(PIECES):
                block = x_blocks.index(stage * PIECES + piece)
                _tma_load(x, [row + piece * PIECE, step * STEP], full.index(stage), block)
            stage, phase = _next(stage, phase, STAGES)


@gluon.jit
def _next(stage: gl.tensor, phase: gl.tensor, STAGES: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    wraps = stage == STAGES - 1
    return gl.where(wraps, 0, stage + 1), gl.where(wraps, phase ^ 1, phase)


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
    x_blocks, w_blocks, full, empty = ring
    m, n, steps, tiles = sizes
    x_scale, x_scale_stride, x_scale_step, w_scale, w_scale_stride, w_scale_step = scales
    STAGES: gl.constexpr = w_blocks.shape[0]
    PIECES: gl.constexpr = x_blocks.shape[0] // STAGES
    OWN: gl.constexpr = PIECES // 2
    BLOCK_N: gl.constexpr = w_blocks.shape[1]
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK_N, 32])
    zeros = gl.zeros((PIECE, BLOCK_N), gl.float32, LAYOUT)
    stage, phase = 0, 0
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        row, column = corner(tile, m, n, PIECES * PIECE, BLOCK_N)
        row += GROUP * OWN * PIECE
        rows = row + gl.arange(0, PIECE, gl.SliceLayout(1, LAYOUT))
        upper_at = x_scale + gl.minimum(rows, m - 1) * x_scale_stride
        lower_at = x_scale + gl.minimum(rows + PIECE, m - 1) * x_scale_stride
        upper_next, lower_next = gl.load(upper_at), gl.load(lower_at)
        columns = gl.minimum(column + gl.arange(0, BLOCK_N, gl.BlockedLayout([1], [32], [4], [0])), n - 1)
        w_at = w_scale + (column // STEP if BLOCKS else columns) * w_scale_stride
        w_next = gl.load(w_at)
        if bias is not None:
            offsets = gl.load(bias + columns * bias_stride)
        upper, lower = zeros, zeros
        for step in range(steps):
            mbarrier.wait(full.index(stage), phase)
            first, right = stage * PIECES + GROUP * OWN, w_blocks.index(stage).permute((1, 0))
            product = warpgroup_mma(x_blocks.index(first), right, zeros, use_acc=False, is_async=True)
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
                mbarrier.wait(full.index(stage), phase)  # over at once, but ptxas moves no sum across it
                product = warpgroup_mma(x_blocks.index(first + 1), right, zeros, use_acc=False)
            _sync_warp_group()  # one thread arrives for all four warps
            mbarrier.arrive(empty.index(stage))
            if OWN == 2:
                lower += product * lower_scale
            else:
                upper += product * upper_scale
            stage, phase = _next(stage, phase, STAGES)
        if not BLOCKS:
            along = gl.convert_layout(w_next, gl.SliceLayout(0, LAYOUT))[None, :]
            upper, lower = upper * upper_next[:, None] * along, lower * lower_next[:, None] * along
        if bias is not None:
            along = gl.convert_layout(offsets.to(gl.float32), gl.SliceLayout(0, LAYOUT))[None, :]
            upper, lower = upper + along, lower + along
        for piece in gl.static_range(OWN):
            tma.store_wait(0)
            _sync_warp_group()
            staging.store((lower if piece else upper).to(out.dtype))
            fence_async_shared()
            _sync_warp_group()
            _tma_store(out, [row + piece * PIECE, column], staging)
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
    x_blocks = gl.allocate_shared_memory(x.dtype, [STAGES * BLOCK_M // PIECE, PIECE, STEP], x.layout)
    w_blocks = gl.allocate_shared_memory(w.dtype, [STAGES, BLOCK_N, STEP], w.layout)
    staging = gl.allocate_shared_memory(out.dtype, [2, PIECE, BLOCK_N], out.layout)
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), 1)
        mbarrier.init(empty.index(stage), 2)  # one for each group
    fence_async_shared()
    ring, sizes = (x_blocks, w_blocks, full, empty), (m, n, steps, tiles)
    scales = x_scale, x_scale_stride, x_scale_step, w_scale, w_scale_stride, w_scale_step
    gl.warp_specialize(
        [
            (_multiply, (out, staging.index(0), ring, sizes, scales, bias, bias_stride, BLOCKS, 0)),
            (_multiply, (out, staging.index(1), ring, sizes, scales, bias, bias_stride, BLOCKS, 1)),
            (_load, (x, w, ring, sizes)),
        ],
        [4, 1],
        [240, 24],
    )
