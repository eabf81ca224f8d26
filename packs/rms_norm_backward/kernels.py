"""The gradients of RMS normalisation, in fp32, rounded once.

With `unit = x * factor` and `scaled = grad * weight`, a row's gradient is
`factor * (scaled - unit * mean(scaled * unit))`, and the weight's is the sum over rows of `grad * unit`.
Each program sums its own rows, and `add_up` sums the programs in a fixed order, so there are no atomics.

`rows` is never specialised, so that a change of batch size needs no new binary. WIDE selects 64-bit offsets.
"""

import triton
import triton.language as tl


@triton.constexpr_function
def _overlaps(early: bool) -> bool:
    """Whether `add_up` may start before `gradients` ends. The interpreter has no such launch."""
    return early and not triton.knobs.runtime.interpret


@triton.jit
def _factor_and_mean(squares: tl.tensor, products: tl.tensor, width: tl.tensor, eps: tl.tensor) -> tl.tensor:
    """For each row, from its `x * x` and `scaled * x`. Joined, they need one exchange between warps."""
    square, product = tl.split(tl.sum(tl.join(squares, products), 1, keep_dims=True) / width)
    factor = tl.rsqrt(square + eps)
    return factor, product * factor


@triton.jit
def row_statistics(
    x: tl.tensor,
    weight: tl.tensor,
    grad: tl.tensor,
    statistics: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    x_stride_row: tl.tensor,
    x_stride: tl.tensor,
    weight_stride: tl.tensor,
    grad_stride_row: tl.tensor,
    grad_stride: tl.tensor,
    BLOCK_WIDTH: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """The factor and the mean of one row that is too wide for a program of `gradients`."""
    index: tl.constexpr = tl.int64 if WIDE else tl.int32
    row = tl.program_id(0).to(index)
    squares = tl.zeros((1, BLOCK_WIDTH), tl.float32)
    products = tl.zeros((1, BLOCK_WIDTH), tl.float32)
    for step in range((width - 1) // BLOCK_WIDTH + 1):
        column = (tl.cast(step, index) * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH))[None, :]
        inside = column < width
        values = tl.load(x + (row * x_stride_row + column * x_stride), inside, 0.0).to(tl.float32)
        given = tl.load(grad + (row * grad_stride_row + column * grad_stride), inside, 0.0).to(tl.float32)
        gain = tl.load(weight + column * weight_stride, inside, 0.0).to(tl.float32)
        squares += values * values
        products += given * gain * values
    factor, mean = _factor_and_mean(squares, products, width, eps)
    tl.store(statistics + 2 * row, tl.sum(factor))
    tl.store(statistics + 2 * row + 1, tl.sum(mean))


@triton.jit(do_not_specialize=["rows"])
def gradients(
    x: tl.tensor,
    weight: tl.tensor,
    grad: tl.tensor,
    grad_summed: tl.tensor,
    grad_x: tl.tensor,
    grad_weight: tl.tensor,
    statistics: tl.tensor,
    partial: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    x_stride_row: tl.tensor,
    x_stride: tl.tensor,
    weight_stride: tl.tensor,
    grad_stride_row: tl.tensor,
    grad_stride: tl.tensor,
    grad_summed_stride_row: tl.tensor,
    grad_summed_stride: tl.tensor,
    grad_x_stride_row: tl.tensor,
    grad_x_stride: tl.tensor,
    grad_weight_stride: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    STAGES: tl.constexpr,
    WIDE: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """The programs along y take the blocks of rows in turn. With `statistics`, those along x share a row."""
    if _overlaps(EARLY):
        tl.extra.cuda.gdc_launch_dependents()
    index: tl.constexpr = tl.int64 if WIDE else tl.int32
    columns = tl.arange(0, BLOCK_WIDTH).to(index)
    if statistics is not None:
        columns += tl.program_id(0).to(index) * BLOCK_WIDTH
    column = columns[None, :]
    total = tl.zeros((BLOCK_ROWS, BLOCK_WIDTH), tl.float32)
    # In the block's shape, so that it needs no exchange between threads.
    gain = tl.load(tl.broadcast_to(weight + column * weight_stride, total.shape), column < width, 0.0)
    blocks = (tl.cast(rows, index) + BLOCK_ROWS - 1) // BLOCK_ROWS
    for block in tl.range(tl.program_id(1), blocks, tl.num_programs(1), num_stages=STAGES):
        row = (tl.cast(block, index) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS))[:, None]
        in_rows = row < rows if BLOCK_ROWS > 1 else True
        inside = (column < width) & in_rows
        values = tl.load(x + (row * x_stride_row + column * x_stride), inside, 0.0).to(tl.float32)
        given = tl.load(grad + (row * grad_stride_row + column * grad_stride), inside, 0.0).to(tl.float32)
        if grad_summed is not None:
            more = tl.load(
                grad_summed + (row * grad_summed_stride_row + column * grad_summed_stride), inside, 0.0
            )
        scaled = given * gain.to(tl.float32)
        if statistics is None:
            factor, mean = _factor_and_mean(values * values, scaled * values, width, eps)
        else:
            factor, mean = (
                tl.load(statistics + 2 * row, row < rows),
                tl.load(statistics + 2 * row + 1, row < rows),
            )
        if BLOCK_ROWS > 1:
            factor = tl.where(in_rows, factor, 0.0)  # which is infinite past the end, if eps is 0
        unit = values * factor
        total += given * unit
        result = factor * (scaled - unit * mean)
        if grad_summed is not None:
            result += more.to(tl.float32)
        tl.store(grad_x + (row * grad_x_stride_row + column * grad_x_stride), result, inside)
    if partial is not None:
        tl.store(partial + (tl.program_id(1).to(index) * width + columns), tl.sum(total, 0), columns < width)
    elif grad_weight is not None:
        tl.store(grad_weight + columns * grad_weight_stride, tl.sum(total, 0), columns < width)


@triton.jit(do_not_specialize=["programs"])
def add_up(
    partial: tl.tensor,
    grad_weight: tl.tensor,
    programs: tl.tensor,
    width: tl.tensor,
    grad_weight_stride: tl.tensor,
    BLOCK_PROGRAMS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    WIDE: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Sums the programs' shares of a stretch of the weight's gradient."""
    index: tl.constexpr = tl.int64 if WIDE else tl.int32
    columns = tl.program_id(0).to(index) * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH)
    total = tl.zeros((BLOCK_PROGRAMS, BLOCK_WIDTH), tl.float32)
    if _overlaps(EARLY):
        tl.extra.cuda.gdc_wait()  # until the shares are written; no memory may be touched before this
    for first in range(0, programs, BLOCK_PROGRAMS):
        share = (first + tl.arange(0, BLOCK_PROGRAMS).to(index))[:, None]
        total += tl.load(
            partial + (share * width + columns[None, :]), (share < programs) & (columns[None, :] < width), 0.0
        )
    tl.store(grad_weight + columns * grad_weight_stride, tl.sum(total, 0), columns < width)
