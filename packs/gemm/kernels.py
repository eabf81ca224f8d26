"""Tiled GEMM kernels: `out[m, n] = x[m, k] @ weight[n, k].T + bias[n]`, accumulated in fp32.

`m` is never specialised, so that a change of batch size needs no new binary. WIDE selects 64-bit offsets.

Triton loads a vector only if it knows that each row starts at a multiple of it, and that no mask ends within
it. A launch tells it only of multiples of 8, and never for `m`. Each `*_BY` tells it of another multiple.
"""

import triton
import triton.language as tl

# Programs walk the tiles in bands of this many rows, so that neighbours in time share operands in L2.
BAND = tl.constexpr(8)


@triton.jit
def multiple(value: tl.tensor, OF: tl.constexpr) -> tl.tensor:
    """The same value. `tl.multiple_of` has no effect on a kernel's argument."""
    return value // OF * OF


@triton.jit
def _strides(
    first: tl.tensor, second: tl.tensor, BY: tl.constexpr, TRANSPOSED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    return multiple(first, 1 if TRANSPOSED else BY), multiple(second, BY if TRANSPOSED else 1)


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
def _load_block(start: tl.tensor, offsets: tl.tensor, in_k: tl.tensor, in_rows: tl.tensor) -> tl.tensor:
    return tl.load(start + offsets, in_k if in_rows is None else in_k & in_rows, other=0.0)


@triton.jit
def _product(
    x: tl.tensor,
    weight: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    x_stride_m: tl.tensor,
    x_stride_k: tl.tensor,
    weight_stride_n: tl.tensor,
    weight_stride_k: tl.tensor,
    first_step: tl.tensor,
    steps: tl.tensor,
    BLOCK_K: tl.constexpr,
    WIDE: tl.constexpr,
    WRAP_M: tl.constexpr,
    WRAP_N: tl.constexpr,
) -> tl.tensor:
    """One tile's sum over `steps` blocks of k.

    A mask on rows costs instructions at every load. With WRAP, rows past the end start again from the
    first instead, and their sums are never stored. (Repeating the last row would queue the loads on one line
    of the cache.)
    """
    in_m = None if WRAP_M else (rows < m)[:, None]
    in_n = None if WRAP_N else (columns < n)[None, :]
    if WRAP_M:
        rows = rows % m
    if WRAP_N:
        columns = columns % n
    depth = _indices(first_step, BLOCK_K, WIDE)
    x_offsets = rows[:, None] * x_stride_m + depth[None, :] * x_stride_k
    weight_offsets = columns[None, :] * weight_stride_n + depth[:, None] * weight_stride_k
    advance = tl.full((), BLOCK_K, depth.dtype)
    total = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
    tl.assume(steps > 0)  # or else ptxas waits after every matrix instruction
    for step in range(steps):
        done = step * advance
        in_k = depth < k - done
        left = _load_block(x + done * x_stride_k, x_offsets, in_k[None, :], in_m)
        right = _load_block(weight + done * weight_stride_k, weight_offsets, in_k[:, None], in_n)
        total = tl.dot(left, right, total)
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
    WRAP_M: tl.constexpr,
    WRAP_N: tl.constexpr,
    X_T: tl.constexpr = False,
    WEIGHT_T: tl.constexpr = False,
    M_BY: tl.constexpr = 1,
    N_BY: tl.constexpr = 1,
    K_BY: tl.constexpr = 1,
    X_BY: tl.constexpr = 1,
    WEIGHT_BY: tl.constexpr = 1,
    OUT_BY: tl.constexpr = 1,
) -> None:
    m, n, k = multiple(m, M_BY), multiple(n, N_BY), multiple(k, K_BY)
    x_stride_m, x_stride_k = _strides(x_stride_m, x_stride_k, X_BY, X_T)
    weight_stride_n, weight_stride_k = _strides(weight_stride_n, weight_stride_k, WEIGHT_BY, WEIGHT_T)
    rows, columns = _own_tile(m, n, BLOCK_M, BLOCK_N, WIDE)
    total = _product(
        x, weight, rows, columns, m, n, k, x_stride_m, x_stride_k, weight_stride_n, weight_stride_k,
        0, tl.maximum((k - 1) // BLOCK_K + 1, 1), BLOCK_K, WIDE, WRAP_M, WRAP_N,
    )  # fmt: skip
    if bias is not None:
        total += tl.load(bias + columns * bias_stride, columns < n, other=0.0).to(tl.float32)[None, :]
    tile = out + rows[:, None] * multiple(out_stride_m, OUT_BY) + columns[None, :] * out_stride_n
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
    WRAP_M: tl.constexpr,
    WRAP_N: tl.constexpr,
    X_T: tl.constexpr = False,
    WEIGHT_T: tl.constexpr = False,
    M_BY: tl.constexpr = 1,
    N_BY: tl.constexpr = 1,
    K_BY: tl.constexpr = 1,
    X_BY: tl.constexpr = 1,
    WEIGHT_BY: tl.constexpr = 1,
) -> None:
    """Writes `partial[split, m, n]`. Unlike atomic adds, this gives the same bits on every run."""
    m, n, k = multiple(m, M_BY), multiple(n, N_BY), multiple(k, K_BY)
    x_stride_m, x_stride_k = _strides(x_stride_m, x_stride_k, X_BY, X_T)
    weight_stride_n, weight_stride_k = _strides(weight_stride_n, weight_stride_k, WEIGHT_BY, WEIGHT_T)
    rows, columns = _own_tile(m, n, BLOCK_M, BLOCK_N, WIDE)
    split = tl.program_id(1).to(rows.dtype)
    total = _product(
        x, weight, rows, columns, m, n, k, x_stride_m, x_stride_k, weight_stride_n, weight_stride_k,
        split * steps, steps, BLOCK_K, WIDE, WRAP_M, WRAP_N,
    )  # fmt: skip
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
