"""RMS normalisation of rows, in fp32, rounded once.

`rows` is never specialised, so that a change of batch size needs no new binary. WIDE selects 64-bit offsets.
"""

import triton
import triton.language as tl


@triton.jit
def _read(
    x: tl.tensor,
    residual: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    inside: tl.tensor,
    x_stride_row: tl.tensor,
    x_stride: tl.tensor,
    residual_stride_row: tl.tensor,
    residual_stride: tl.tensor,
) -> tl.tensor:
    """A block of `x + residual`, rounded as a separate addition would round it."""
    block = tl.load(x + (row * x_stride_row + column * x_stride), inside, other=0.0)
    if residual is not None:
        more = tl.load(residual + (row * residual_stride_row + column * residual_stride), inside, other=0.0)
        block = (block.to(tl.float32) + more.to(tl.float32)).to(block.dtype)
    return block


@triton.jit(do_not_specialize=["rows"])
def rms_norm(
    x: tl.tensor,
    weight: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    summed: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    x_stride_row: tl.tensor,
    x_stride: tl.tensor,
    weight_stride: tl.tensor,
    residual_stride_row: tl.tensor,
    residual_stride: tl.tensor,
    out_stride_row: tl.tensor,
    out_stride: tl.tensor,
    summed_stride_row: tl.tensor,
    summed_stride: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    LOOPS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """Keeps the rows in registers, or with LOOPS reads them twice, a block at a time."""
    index: tl.constexpr = tl.int64 if WIDE else tl.int32
    row = (tl.program_id(0).to(index) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS))[:, None]
    first = tl.arange(0, BLOCK_WIDTH).to(index)[None, :]
    # With one row a program the grid is exact, and with one step the loop below is compiled away.
    in_rows = row < rows if BLOCK_ROWS > 1 else True
    steps = (width - 1) // BLOCK_WIDTH + 1 if LOOPS else 1
    if LOOPS:
        squares = tl.zeros((BLOCK_ROWS, BLOCK_WIDTH), tl.float32)
        for step in range(steps):
            column = first + tl.cast(step, index) * BLOCK_WIDTH
            values = _read(
                x, residual, row, column, (column < width) & in_rows,
                x_stride_row, x_stride, residual_stride_row, residual_stride,
            ).to(tl.float32)  # fmt: skip
            squares += values * values
        factor = tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / width + eps)
    for step in range(steps):
        column = first + tl.cast(step, index) * BLOCK_WIDTH
        inside = (column < width) & in_rows
        # In the block's shape, so that it needs no exchange between threads.
        gain = tl.load(tl.broadcast_to(weight + column * weight_stride, inside.shape), inside)
        block = _read(
            x, residual, row, column, inside, x_stride_row, x_stride, residual_stride_row, residual_stride
        )
        if summed is not None:
            tl.store(summed + (row * summed_stride_row + column * summed_stride), block, inside)
        values = block.to(tl.float32)
        if not LOOPS:
            factor = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / width + eps)
        result = values * factor * gain.to(tl.float32)
        tl.store(out + (row * out_stride_row + column * out_stride), result.to(block.dtype), inside)
