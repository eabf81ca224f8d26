"""A copy of the operands that TMA cannot address, and the TMA kernel on that copy."""

import triton
import triton.language as tl

from ..kernels import multiple
from ..tma.kernels import gemm_tma


@triton.jit
def _pad(
    program: tl.tensor,
    source: tl.tensor,
    copy: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    pitch: tl.tensor,
    stride: tl.tensor,
    copy_pitch: tl.tensor,
    BY: tl.constexpr,
) -> None:
    """Writes 32 lines of 64 elements. They follow each other in the copy, so short rows waste no threads."""
    first, in_row, along = program.to(tl.int64) * 32, copy_pitch // 64, tl.arange(0, 64)[None, :]
    lines = (first % in_row).to(tl.int32) + tl.arange(0, 32)[:, None]  # a 64-bit division is slow
    row, columns = first // in_row + lines // in_row, lines % in_row * 64 + along
    places = source + row * multiple(pitch, BY) + columns.to(tl.int64) * stride
    values = tl.load(places, (row < rows) & (columns < multiple(width, BY)), other=0.0)
    tl.store(copy + (first + tl.arange(0, 32)[:, None]) * 64 + along, values, row < rows)


@triton.jit(do_not_specialize=["x_rows", "x_width", "x_programs", "weight_rows", "weight_width"])
def gemm_pad(
    x: tl.tensor,
    x_copy: tl.tensor,
    x_rows: tl.tensor,
    x_width: tl.tensor,
    x_pitch: tl.tensor,
    x_stride: tl.tensor,
    x_copy_pitch: tl.tensor,
    x_programs: tl.tensor,
    weight: tl.tensor,
    weight_copy: tl.tensor,
    weight_rows: tl.tensor,
    weight_width: tl.tensor,
    weight_pitch: tl.tensor,
    weight_stride: tl.tensor,
    weight_copy_pitch: tl.tensor,
    X_BY: tl.constexpr,
    WEIGHT_BY: tl.constexpr,
) -> None:
    """Copies either operand or both, as they lie, into longer rows. The copy of one that is left is None."""
    program = tl.program_id(0)
    if x_copy is not None and program < x_programs:
        _pad(program, x, x_copy, x_rows, x_width, x_pitch, x_stride, x_copy_pitch, X_BY)
    if weight_copy is not None and program >= x_programs:
        _pad(
            program - x_programs, weight, weight_copy, weight_rows, weight_width, weight_pitch,
            weight_stride, weight_copy_pitch, WEIGHT_BY,
        )  # fmt: skip


@triton.jit(do_not_specialize=["m", "steps"])
def gemm_padded(
    x: tl.tensor_descriptor,
    x_copy: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    weight_copy: tl.tensor_descriptor,
    bias: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    steps: tl.tensor,
    bias_stride: tl.tensor,
    out_stride: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SWAP: tl.constexpr,
    SPLIT: tl.constexpr,
    LEFT_T: tl.constexpr,
    RIGHT_T: tl.constexpr,
    OUT_BY: tl.constexpr,
) -> None:
    """Of an operand and its copy, one is None."""
    gemm_tma(
        x if x_copy is None else x_copy, None, weight if weight_copy is None else weight_copy, None,
        bias, out, m, multiple(n, OUT_BY), steps, bias_stride, multiple(out_stride, OUT_BY),
        BLOCK_M, BLOCK_N, SWAP, SPLIT, LEFT_T, RIGHT_T,
    )  # fmt: skip
