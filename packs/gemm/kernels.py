"""Tiled GEMM kernels: `out[m, n] = x[m, k] @ weight[n, k].T + bias[n]`, accumulated in fp32.

`m` is never specialised, so that a change of batch size needs no new binary. WIDE selects 64-bit offsets.
"""

import triton
import triton.language as tl

# Programs walk the tiles in bands of this many rows, so that neighbours in time share operands in L2.
BAND = tl.constexpr(8)


@triton.jit
def _indices(block: tl.tensor, SIZE: tl.constexpr, WIDE: tl.constexpr) -> tl.tensor:
    if WIDE:
        block = tl.cast(block, tl.int64)
    return block * SIZE + tl.arange(0, SIZE)


@triton.jit
def _own_tile(
    m: tl.tensor, n: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, WIDE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The rows and columns of this program's tile."""
    tiles_in_band = BAND * ((n - 1) // BLOCK_N + 1)
    top = tl.program_id(0) // tiles_in_band * BAND
    place = tl.program_id(0) % tiles_in_band
    height = tl.minimum((m - 1) // BLOCK_M + 1 - top, BAND)
    return _indices(top + place % height, BLOCK_M, WIDE), _indices(place // height, BLOCK_N, WIDE)


@triton.jit
def _product(
    x_rows: tl.tensor,
    weight_columns: tl.tensor,
    row_valid: tl.tensor,
    column_valid: tl.tensor,
    x_stride_k: tl.tensor,
    weight_stride_k: tl.tensor,
    k: tl.tensor,
    first_step: tl.tensor,
    steps: tl.tensor,
    BLOCK_K: tl.constexpr,
    WIDE: tl.constexpr,
) -> tl.tensor:
    """One tile's sum over `steps` blocks of k."""
    depth = _indices(first_step, BLOCK_K, WIDE)
    x_tile = x_rows[:, None] + depth[None, :] * x_stride_k
    weight_tile = weight_columns[None, :] + depth[:, None] * weight_stride_k
    advance = tl.full((), BLOCK_K, depth.dtype)
    total = tl.zeros((x_rows.shape[0], weight_columns.shape[0]), tl.float32)
    for step in range(steps):
        depth_valid = depth < k - step * advance
        left = tl.load(x_tile, row_valid[:, None] & depth_valid[None, :], other=0.0)
        right = tl.load(weight_tile, depth_valid[:, None] & column_valid[None, :], other=0.0)
        total = tl.dot(left, right, total)
        x_tile += advance * x_stride_k
        weight_tile += advance * weight_stride_k
    return total


@triton.jit(do_not_specialize=["m"])
def gemm(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    x_stride_m: tl.tensor,
    x_stride_k: tl.tensor,
    weight_stride_n: tl.tensor,
    weight_stride_k: tl.tensor,
    bias_stride: tl.tensor,
    out_stride_m: tl.tensor,
    out_stride_n: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    rows, columns = _own_tile(m, n, BLOCK_M, BLOCK_N, WIDE)
    total = _product(
        x + rows * x_stride_m,
        weight + columns * weight_stride_n,
        rows < m,
        columns < n,
        x_stride_k,
        weight_stride_k,
        k,
        0,
        (k - 1) // BLOCK_K + 1,
        BLOCK_K,
        WIDE,
    )
    if bias is not None:
        total += tl.load(bias + columns * bias_stride, columns < n, other=0.0).to(tl.float32)[None, :]
    tile = out + rows[:, None] * out_stride_m + columns[None, :] * out_stride_n
    tl.store(tile, total.to(out.dtype.element_ty), (rows < m)[:, None] & (columns < n)[None, :])


@triton.jit(do_not_specialize=["m", "steps"])
def gemm_split(
    x: tl.tensor,
    weight: tl.tensor,
    partial: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    x_stride_m: tl.tensor,
    x_stride_k: tl.tensor,
    weight_stride_n: tl.tensor,
    weight_stride_k: tl.tensor,
    steps: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """Writes `partial[split, m, n]`. Unlike atomic adds, this gives the same bits on every run."""
    rows, columns = _own_tile(m, n, BLOCK_M, BLOCK_N, WIDE)
    split = tl.program_id(1).to(rows.dtype)
    total = _product(
        x + rows * x_stride_m,
        weight + columns * weight_stride_n,
        rows < m,
        columns < n,
        x_stride_k,
        weight_stride_k,
        k,
        split * steps,
        steps,
        BLOCK_K,
        WIDE,
    )
    tile = partial + (split * m + rows[:, None]) * n + columns[None, :]
    tl.store(tile, total, (rows < m)[:, None] & (columns < n)[None, :])


@triton.jit(do_not_specialize=["m"])
def gemm_reduce(
    partial: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    bias_stride: tl.tensor,
    out_stride_m: tl.tensor,
    out_stride_n: tl.tensor,
    SPLITS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """Adds up the splits for a stretch of one row. They are loaded together, to wait for memory only once."""
    stretches = (n - 1) // BLOCK_N + 1
    columns = _indices(tl.program_id(0) % stretches, BLOCK_N, WIDE)
    row = (tl.program_id(0) // stretches).to(columns.dtype)
    starts = (_indices(0, SPLITS, WIDE) * m + row) * n
    total = tl.sum(
        tl.load(partial + starts[:, None] + columns[None, :], (columns < n)[None, :], other=0.0), 0
    )
    if bias is not None:
        total += tl.load(bias + columns * bias_stride, columns < n, other=0.0).to(tl.float32)
    tl.store(out + row * out_stride_m + columns * out_stride_n, total.to(out.dtype.element_ty), columns < n)
