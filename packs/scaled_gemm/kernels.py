"""The scaled GEMM in Triton, for any GPU and any strides.

A step is 128 of k. Ada's and Hopper's matrix units keep about 14 bits of an FP8 sum, so each step starts from
zero and is added to the total in fp32. Block scales are applied then, and others at the end.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from kernelpick.packs.gemm.tma.kernels import _corner as corner

STEP = tl.constexpr(128)
SCALE_STRIDES = ("x_scale_stride", "x_scale_step", "w_scale_stride", "w_scale_step")


@triton.constexpr_function
def _overlaps(early: bool) -> bool:
    """The interpreter has no inline assembly, and never overlaps two launches."""
    return early and not triton.knobs.runtime.interpret


@triton.jit
def _load(
    operand: tl.tensor,
    stride: tl.tensor,
    stride_k: tl.tensor,
    first: tl.tensor,
    rows: tl.tensor,
    step: tl.tensor,
    k: tl.tensor,
    TMA: tl.constexpr,
) -> tl.tensor:
    """One step of `rows`, which start at `first`."""
    if TMA:
        block = operand.load([first, step * STEP])
    else:
        depth = tl.arange(0, STEP)[None, :]
        offsets = rows[:, None] * stride + depth.to(rows.dtype) * stride_k
        block = tl.load(
            operand + tl.cast(step, rows.dtype) * STEP * stride_k + offsets, depth < k - step * STEP, 0.0
        )
    return block


@triton.jit(do_not_specialize=["m", "share", *SCALE_STRIDES])
def scaled_product(
    x: tl.tensor,
    w: tl.tensor,
    x_scale: tl.tensor,
    w_scale: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    share: tl.tensor,  # the steps of each split
    x_stride: tl.tensor,
    x_stride_k: tl.tensor,
    w_stride: tl.tensor,
    w_stride_k: tl.tensor,
    x_scale_stride: tl.tensor,
    x_scale_step: tl.tensor,
    w_scale_stride: tl.tensor,
    w_scale_step: tl.tensor,
    bias_stride: tl.tensor,
    out_stride: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCKS: tl.constexpr,  # the scales are those of blocks
    SWAP: tl.constexpr,  # the weight goes on the left of Hopper's matrix instruction, which takes 64 rows
    TMA: tl.constexpr,  # `x` and `w` are descriptors
    EARLY: tl.constexpr,  # the next launch may start before this one ends
    WIDE: tl.constexpr,  # offsets need 64 bits
    ADA: tl.constexpr,  # there Triton would otherwise leave the total to the matrix unit
) -> None:
    """A program for each tile. A second axis shares out the steps, and then `out` is [split, m, n]."""
    INDEX: tl.constexpr = tl.int64 if WIDE else tl.int32
    if _overlaps(EARLY):
        gdc_launch_dependents()
    row, column = corner(tl.program_id(0), m, n, BLOCK_M, BLOCK_N)
    rows, columns = row.to(INDEX) + tl.arange(0, BLOCK_M), column.to(INDEX) + tl.arange(0, BLOCK_N)
    # Loads need no mask, and the extra sums are never stored. Many loads of one row of x would queue.
    x_rows = tl.minimum(rows, m - 1) if TMA else rows % m
    w_rows = tl.minimum(columns, n - 1) if TMA else columns % n
    split = tl.program_id(1)
    first, last = split * share, tl.minimum((split + 1) * share, tl.cdiv(k, STEP))
    x_scale += x_rows * x_scale_stride
    w_scale += (column.to(INDEX) // STEP if BLOCKS else w_rows) * w_scale_stride
    if BLOCKS:  # if k is 0, there are none
        x_next = tl.load(x_scale + first.to(INDEX) * x_scale_step, tl.full((BLOCK_M,), k, tl.int32) > 0)
        w_next = tl.load(w_scale + first.to(INDEX) * w_scale_step, k > 0)
    total = tl.zeros((BLOCK_N, BLOCK_M) if SWAP else (BLOCK_M, BLOCK_N), tl.float32)
    for step in range(first, last):
        left = _load(x, x_stride, x_stride_k, row, x_rows, step, k, TMA)
        right = _load(w, w_stride, w_stride_k, column, w_rows, step, k, TMA)
        if BLOCKS:  # a step ahead, since the compiler pipelines only the loads that feed a dot
            scale, ahead = x_next * w_next, tl.minimum(step + 1, last - 1).to(INDEX)
            x_next, w_next = tl.load(x_scale + ahead * x_scale_step), tl.load(w_scale + ahead * w_scale_step)
        if SWAP:
            product = tl.dot(right, left.T)
        else:
            product = tl.dot(left, right.T, max_num_imprecise_acc=STEP if ADA else None)
        if BLOCKS:
            product *= scale[None, :] if SWAP else scale[:, None]
        total += product
    if SWAP:
        total = total.T
    if not BLOCKS:
        total *= tl.load(x_scale)[:, None] * tl.load(w_scale)[None, :]
    if bias is not None:
        total += tl.load(bias + w_rows * bias_stride).to(tl.float32)[None, :]
    places = out + (split * m + rows[:, None]) * out_stride + columns[None, :]
    tl.store(places, total.to(out.dtype.element_ty), (rows < m)[:, None] & (columns < n)[None, :])


@triton.jit(do_not_specialize=["m"])
def scaled_sum(
    partial: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    bias_stride: tl.tensor,
    out_stride: tl.tensor,
    SPLITS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Adds up the splits, in order, for a stretch of one row."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    if _overlaps(EARLY):
        gdc_wait()  # until the splits are written; no memory may be touched before this
    total = tl.zeros((BLOCK_N,), tl.float32)
    for split in tl.static_range(SPLITS):
        total += tl.load(partial + (split * m + row) * n + columns, columns < n)
    if bias is not None:
        total += tl.load(bias + columns.to(tl.int64) * bias_stride, columns < n).to(tl.float32)
    tl.store(out + row * out_stride + columns, total.to(out.dtype.element_ty), columns < n)
