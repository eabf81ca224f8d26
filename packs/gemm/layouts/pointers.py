"""The tiled kernels, told what their sizes and strides are multiples of, so that their loads are wide.

Triton loads a vector only if it knows that each row starts at a multiple of it, and that no mask ends within
it. A plain launch tells it that for one multiple, and never for `m`. Here each `*_BY` is 1, 2, 4 or 8.
"""

import triton
import triton.language as tl

from ..kernels import gemm, gemm_split


@triton.jit
def multiple(value: tl.tensor, OF: tl.constexpr) -> tl.tensor:
    """The same value. `tl.multiple_of` has no effect on a kernel's argument."""
    return value // OF * OF


@triton.jit
def _strides(
    first: tl.tensor, second: tl.tensor, BY: tl.constexpr, TRANSPOSED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    return multiple(first, 1 if TRANSPOSED else BY), multiple(second, BY if TRANSPOSED else 1)


@triton.jit(do_not_specialize=["m", "steps"])
def gemm_any(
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
    steps: tl.tensor,  # of each split. With them, `out` is [split, m, n]
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    WIDE: tl.constexpr,
    X_TRANSPOSED: tl.constexpr,
    WEIGHT_TRANSPOSED: tl.constexpr,
    M_BY: tl.constexpr,
    N_BY: tl.constexpr,
    K_BY: tl.constexpr,
    X_BY: tl.constexpr,
    WEIGHT_BY: tl.constexpr,
    OUT_BY: tl.constexpr,
) -> None:
    m, n, k = multiple(m, M_BY), multiple(n, N_BY), multiple(k, K_BY)
    x_stride_m, x_stride_k = _strides(x_stride_m, x_stride_k, X_BY, X_TRANSPOSED)
    weight_stride_n, weight_stride_k = _strides(
        weight_stride_n, weight_stride_k, WEIGHT_BY, WEIGHT_TRANSPOSED
    )
    WRAP_M: tl.constexpr = BLOCK_M > 64 and not X_TRANSPOSED
    WRAP_N: tl.constexpr = not WEIGHT_TRANSPOSED
    if steps is None:
        gemm(
            x, weight, bias, out, m, n, k, x_stride_m, x_stride_k, weight_stride_n, weight_stride_k,
            bias_stride, multiple(out_stride_m, OUT_BY), out_stride_n,
            BLOCK_M, BLOCK_N, BLOCK_K, WIDE, WRAP_M, WRAP_N,
        )  # fmt: skip
    else:
        gemm_split(
            x, weight, out, m, n, k, x_stride_m, x_stride_k, weight_stride_n, weight_stride_k, steps,
            BLOCK_M, BLOCK_N, BLOCK_K, WIDE, WRAP_M, WRAP_N,
        )  # fmt: skip
