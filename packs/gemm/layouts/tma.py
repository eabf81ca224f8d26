"""The TMA kernels, for operands either way round, and a copy for those that TMA cannot address.

A transposed operand's descriptor has k as its first axis. Its blocks stay as they arrive in shared memory,
since the matrix instruction reads 16-bit operands in either order.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ..tma.kernels import _beyond, _compiled, _corner, _finished, _send, _store
from .pointers import multiple


@triton.jit
def _load(
    operand: tl.tensor_descriptor, row: tl.tensor, step: tl.tensor, TRANSPOSED: tl.constexpr
) -> tl.tensor:
    """Some rows of x or weight, by one block of k."""
    if TRANSPOSED:
        block = operand.load([step * operand.block_shape[0], row]).T
    else:
        block = operand.load([row, step * operand.block_shape[1]])
    return block


@triton.jit
def _zeros(
    left: tl.tensor_descriptor, right: tl.tensor_descriptor, LEFT_T: tl.constexpr, RIGHT_T: tl.constexpr
) -> tl.tensor:
    HEIGHT: tl.constexpr = left.block_shape[1 if LEFT_T else 0]
    WIDTH: tl.constexpr = 1 if right is None else right.block_shape[1 if RIGHT_T else 0]
    return tl.zeros((HEIGHT, WIDTH), tl.float32)


@triton.jit
def _step(
    total: tl.tensor,
    extra: tl.tensor,
    left: tl.tensor_descriptor,
    right: tl.tensor_descriptor,
    rest: tl.tensor_descriptor,
    row: tl.tensor,
    column: tl.tensor,
    step: tl.tensor,
    SWAP: tl.constexpr,
    LEFT_T: tl.constexpr,
    RIGHT_T: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    if SWAP:
        row, column = column, row
    shared, wide = _load(left, row, step, LEFT_T), _load(right, column, step, RIGHT_T)
    if rest is None:
        total = tl.dot(shared, wide.T, total)
    else:
        narrow = _load(rest, column + total.shape[1], step, RIGHT_T)
        total, extra = tl.dot(shared, wide.T, total), tl.dot(shared, narrow.T, extra)
    return total, extra


@triton.jit(do_not_specialize=["m", "steps"])
def gemm_tma_any(
    x: tl.tensor_descriptor,
    x_rest: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    weight_rest: tl.tensor_descriptor,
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
) -> None:
    """As `gemm_tma`. The last two say whether `left` and `right` are transposed."""
    row, column = _corner(tl.program_id(0), m, n, BLOCK_M, BLOCK_N)
    first = 0
    if SPLIT:
        if _compiled():
            gdc_launch_dependents()
        split, splits = tl.program_id(1), tl.num_programs(1)
        first = split * steps // splits
        steps = (split + 1) * steps // splits - first
        out += split.to(tl.int64) * m * out_stride
    if SWAP:
        left, right, rest = weight, x, x_rest
    else:
        left, right, rest = x, weight, weight_rest
    total, extra = _zeros(left, right, LEFT_T, RIGHT_T), _zeros(left, rest, LEFT_T, RIGHT_T)
    tl.assume(steps > 0)  # or else ptxas waits after every matrix instruction
    for step in range(steps):
        total, extra = _step(
            total, extra, left, right, rest, row, column, first + step, SWAP, LEFT_T, RIGHT_T
        )
    _store(_finished(total, bias, bias_stride, column, n, SWAP), out, out_stride, row, column, m, n)
    if rest is not None:
        row, column = _beyond(total, row, column, SWAP)
        _store(_finished(extra, bias, bias_stride, column, n, SWAP), out, out_stride, row, column, m, n)


@triton.jit(do_not_specialize=["m", "steps", "tiles"])
def gemm_persistent_any(
    x: tl.tensor_descriptor,
    x_rest: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    weight_rest: tl.tensor_descriptor,
    bias: tl.tensor,
    out: tl.tensor_descriptor,
    out_rest: tl.tensor_descriptor,
    m: tl.tensor,
    n: tl.tensor,
    steps: tl.tensor,
    tiles: tl.tensor,
    bias_stride: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SWAP: tl.constexpr,
    LEFT_T: tl.constexpr,
    RIGHT_T: tl.constexpr,
) -> None:
    """As `gemm_persistent`, whose comments say why the loop has this form."""
    if _compiled():
        gdc_launch_dependents()
    if SWAP:
        left, right, rest = weight, x, x_rest
    else:
        left, right, rest = x, weight, weight_rest
    total, extra = _zeros(left, right, LEFT_T, RIGHT_T), _zeros(left, rest, LEFT_T, RIGHT_T)
    loading, storing, programs = tl.program_id(0), tl.program_id(0), tl.num_programs(0)
    step, load_row, load_column, row, column = 0, 0, 0, 0, 0
    length = tl.cdiv(tiles - loading, programs) * steps
    tl.assume(length > 0)
    for _ in range(length):
        if step == 0:
            load_row, load_column = _corner(loading, m, n, BLOCK_M, BLOCK_N)
            loading += programs
        total, extra = _step(
            total, extra, left, right, rest, load_row, load_column, step, SWAP, LEFT_T, RIGHT_T
        )
        step += 1
        if step == steps:
            row, column = _corner(storing, m, n, BLOCK_M, BLOCK_N)
            storing += programs
            _send(total, out, bias, bias_stride, row, column, n, SWAP)
            total = _zeros(left, right, LEFT_T, RIGHT_T)
        if rest is not None and step >= steps:
            row, column = _beyond(total, row, column, SWAP)
            _send(extra, out_rest, bias, bias_stride, row, column, n, SWAP)
            extra = _zeros(left, rest, LEFT_T, RIGHT_T)
        step = tl.where(step == steps, 0, step)


@triton.jit(do_not_specialize=["m", "steps", "first"])
def gemm_tail_any(
    x: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    bias: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    steps: tl.tensor,
    first: tl.tensor,
    bias_stride: tl.tensor,
    out_stride: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    LEFT_T: tl.constexpr,
    RIGHT_T: tl.constexpr,
) -> None:
    """As `gemm_tail`."""
    total = _zeros(x, weight, LEFT_T, RIGHT_T)
    DOWN: tl.constexpr = BLOCK_M // total.shape[0]
    PIECES: tl.constexpr = DOWN * (BLOCK_N // total.shape[1])
    piece = tl.program_id(0) % PIECES
    row, column = _corner(first + tl.program_id(0) // PIECES, m, n, BLOCK_M, BLOCK_N)
    row, column = row + piece % DOWN * total.shape[0], column + piece // DOWN * total.shape[1]
    tl.assume(steps > 0)
    for step in range(steps):
        total, _ = _step(total, total, x, weight, None, row, column, step, False, LEFT_T, RIGHT_T)
    _store(_finished(total, bias, bias_stride, column, n, False), out, out_stride, row, column, m, n)
    if _compiled():
        gdc_wait()  # the next launch may wait for this one alone, so it must end after the other tiles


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
    gemm_tma_any(
        x if x_copy is None else x_copy, None, weight if weight_copy is None else weight_copy, None,
        bias, out, m, multiple(n, OUT_BY), steps, bias_stride, multiple(out_stride, OUT_BY),
        BLOCK_M, BLOCK_N, SWAP, SPLIT, LEFT_T, RIGHT_T,
    )  # fmt: skip
