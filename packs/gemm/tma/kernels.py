"""GEMM kernels whose operands arrive by Hopper's tensor memory accelerator (TMA), which pads edges with 0.

A tile is `left @ right.T`. The matrix instruction takes 64 rows of `left`, but any multiple of 8 of `right`,
so SWAP puts the weight on the left, for a tile with an awkward number of rows of x. The right edge may be the
sum of two powers of two, such as 192, to bring the tiles closer to a whole number of waves. The smaller part
is the `rest`, which has a descriptor and an accumulator of its own, or else is None.

LEFT_T and RIGHT_T say that an operand is transposed: its descriptor has k as its first axis. Its blocks stay
as they arrive in shared memory, since the matrix instruction reads 16-bit operands in either order.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

# Tiles are taken in bands of this many rows, so that a wave of large ones covers about a square.
BAND_ROWS = tl.constexpr(2048)


@triton.constexpr_function
def _compiled() -> bool:
    """The interpreter has no inline assembly, and never overlaps two launches."""
    return not triton.knobs.runtime.interpret


@triton.jit
def _corner(
    tile: tl.tensor, m: tl.tensor, n: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's first row and column."""
    BAND: tl.constexpr = BAND_ROWS // BLOCK_M
    tiles_in_band = BAND * tl.cdiv(n, BLOCK_N)
    top = tile // tiles_in_band * BAND
    place = tile % tiles_in_band
    height = tl.minimum(tl.cdiv(m, BLOCK_M) - top, BAND)
    return (top + place % height) * BLOCK_M, place // height * BLOCK_N


@triton.jit
def _beyond(
    total: tl.tensor, row: tl.tensor, column: tl.tensor, SWAP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The corner that follows this sum along the right edge."""
    if SWAP:
        row += total.shape[1]
    else:
        column += total.shape[1]
    return row, column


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
    """Adds one block of k to the sums for `right` and for its rest."""
    if SWAP:
        row, column = column, row
    shared, wide = _load(left, row, step, LEFT_T), _load(right, column, step, RIGHT_T)
    if rest is None:
        total = tl.dot(shared, wide.T, total)
    else:
        narrow = _load(rest, column + total.shape[1], step, RIGHT_T)
        total, extra = tl.dot(shared, wide.T, total), tl.dot(shared, narrow.T, extra)
    return total, extra


@triton.jit
def _finished(
    total: tl.tensor,
    bias: tl.tensor,
    bias_stride: tl.tensor,
    column: tl.tensor,
    n: tl.tensor,
    SWAP: tl.constexpr,
) -> tl.tensor:
    """The sum as it lies in the output, with its bias."""
    if SWAP:
        total = total.T
    if bias is not None:
        columns = (column + tl.arange(0, total.shape[1])).to(tl.int64)
        total += tl.load(bias + columns * bias_stride, columns < n, other=0.0).to(tl.float32)[None, :]
    return total


@triton.jit
def _store(
    total: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
) -> None:
    rows, columns = row + tl.arange(0, total.shape[0]), column + tl.arange(0, total.shape[1])
    places = out + rows.to(tl.int64)[:, None] * out_stride + columns[None, :]
    tl.store(places, total.to(out.dtype.element_ty), (rows < m)[:, None] & (columns < n)[None, :])


@triton.jit(do_not_specialize=["m", "steps"])
def gemm_tma(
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
    """A program for each tile. With SPLIT, a second axis shares out the steps, and `out` is [split, m, n]."""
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


@triton.jit(do_not_specialize=["m"])
def gemm_sum(
    partial: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    bias_stride: tl.tensor,
    out_stride: tl.tensor,
    SPLITS: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Adds up the splits, in order, for a stretch of one row. It starts early, to hide its launch."""
    stretches = tl.cdiv(n, BLOCK_N)
    row, column = tl.program_id(0) // stretches, tl.program_id(0) % stretches * BLOCK_N
    columns = column + tl.arange(0, BLOCK_N)[None, :]
    places = partial + row.to(tl.int64) * n + columns
    if _compiled():
        gdc_wait()  # until the splits are written; no memory may be touched before this
    total = tl.zeros((1, BLOCK_N), tl.float32)
    for _ in tl.static_range(SPLITS):
        total += tl.load(places, columns < n, other=0.0)
        places += tl.cast(m, tl.int64) * n
    _store(_finished(total, bias, bias_stride, column, n, False), out, out_stride, row, column, m, n)


@triton.jit
def _send(
    total: tl.tensor,
    out: tl.tensor_descriptor,
    bias: tl.tensor,
    bias_stride: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    n: tl.tensor,
    SWAP: tl.constexpr,
) -> None:
    """Stores a sum in pieces of the descriptor's block, which leaves more shared memory to the loads."""
    HALF: tl.constexpr = total.shape[1] // 2
    if out.block_shape[0 if SWAP else 1] <= HALF:
        near, far = total.reshape(total.shape[0], 2, HALF).permute(0, 2, 1).split()
        _send(near, out, bias, bias_stride, row, column, n, SWAP)
        row, column = _beyond(near, row, column, SWAP)
        _send(far, out, bias, bias_stride, row, column, n, SWAP)
    else:
        out.store([row, column], _finished(total, bias, bias_stride, column, n, SWAP).to(out.dtype))


@triton.jit(do_not_specialize=["m", "steps", "tiles"])
def gemm_persistent(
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
    tiles: tl.tensor,  # any after these are left to `gemm_tail`
    bias_stride: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SWAP: tl.constexpr,
    LEFT_T: tl.constexpr,
    RIGHT_T: tl.constexpr,
) -> None:
    """A program takes the steps of all its tiles in one loop, so the loads run on while a tile is stored."""
    if _compiled():
        gdc_launch_dependents()
    if SWAP:
        left, right, rest = weight, x, x_rest
    else:
        left, right, rest = x, weight, weight_rest
    total, extra = _zeros(left, right, LEFT_T, RIGHT_T), _zeros(left, rest, LEFT_T, RIGHT_T)
    # The loads are some steps ahead of the stores, so each side keeps its own place.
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
        # The same test in other words. Merged into one branch, the two make ptxas wait at every instruction.
        if rest is not None and step >= steps:
            row, column = _beyond(total, row, column, SWAP)
            _send(extra, out_rest, bias, bias_stride, row, column, n, SWAP)
            extra = _zeros(left, rest, LEFT_T, RIGHT_T)
        step = tl.where(step == steps, 0, step)


@triton.jit(do_not_specialize=["m", "steps", "first"])
def gemm_tail(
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
    """The tiles from `first`, too few for a wave, in pieces. A piece starts as soon as an SM is free."""
    HEIGHT: tl.constexpr = x.block_shape[1 if LEFT_T else 0]
    WIDTH: tl.constexpr = weight.block_shape[1 if RIGHT_T else 0]
    DOWN: tl.constexpr = BLOCK_M // HEIGHT
    PIECES: tl.constexpr = DOWN * (BLOCK_N // WIDTH)
    piece = tl.program_id(0) % PIECES
    row, column = _corner(first + tl.program_id(0) // PIECES, m, n, BLOCK_M, BLOCK_N)
    row, column = row + piece % DOWN * HEIGHT, column + piece // DOWN * WIDTH
    total = _zeros(x, weight, LEFT_T, RIGHT_T)
    tl.assume(steps > 0)
    for step in range(steps):
        total, _ = _step(total, total, x, weight, None, row, column, step, False, LEFT_T, RIGHT_T)
    _store(_finished(total, bias, bias_stride, column, n, False), out, out_stride, row, column, m, n)
    if _compiled():
        gdc_wait()  # the next launch may wait for this one alone, so it must end after the other tiles
