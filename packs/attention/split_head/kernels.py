"""Prefill through tensor descriptors, with a head in two parts that are each a power of two wide.

A head of 80 is 64 and 16, where `prefill_tma` would compute 128.
"""

import triton
import triton.language as tl

from ..prefill import SIZES, _place
from ..softmax import no_keys, rounded, seen_by, share, steps_between, weigh


@triton.jit
def _load(first: tl.tensor_descriptor, rest: tl.tensor_descriptor, corner: tl.tuple) -> tuple[tl.tensor, ...]:
    sequence, head, row = corner
    ROWS: tl.constexpr = first.block_shape[2]
    WIDTH: tl.constexpr = first.block_shape[3]
    return (
        first.load([sequence, head, row, 0]).reshape(ROWS, WIDTH),
        rest.load([sequence, head, row, WIDTH]).reshape(ROWS, rest.block_shape[3]),
    )


@triton.jit
def _add_values(
    weighted: tl.tuple, shrink: tl.tensor, weights: tl.tensor, values: tl.tuple
) -> tuple[tl.tensor, ...]:
    weights = weights.to(values[0].dtype)
    first, rest = weighted[0] * shrink, weighted[1] * shrink
    return tl.dot(weights, values[0], first), tl.dot(weights, values[1], rest)


@triton.jit(do_not_specialize=SIZES)
def prefill(
    q: tl.tensor_descriptor,
    q_rest: tl.tensor_descriptor,
    k: tl.tensor_descriptor,
    k_rest: tl.tensor_descriptor,
    v: tl.tensor_descriptor,
    v_rest: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    out_rest: tl.tensor_descriptor,
    batch: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    seqlen_q: tl.tensor,
    seqlen_k: tl.tensor,
    band: tl.tensor,
    causal: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    sinks: tl.tensor,
    sinks_stride: tl.tensor,
    FUSED: tl.constexpr,
) -> None:
    BLOCK_M: tl.constexpr = q.block_shape[2]
    BLOCK_N: tl.constexpr = k.block_shape[2]
    sequence, head, tile = _place(tl.program_id(0), batch, heads, tl.cdiv(seqlen_q, BLOCK_M), band)
    top = tile * BLOCK_M
    queries = _load(q, q_rest, (sequence, head, top))

    begins, ends = seen_by(top + tl.arange(0, BLOCK_M), seqlen_k, causal, window)
    begin, inner_end = seen_by(top, seqlen_k, causal, window)
    inner_begin, end = seen_by(tl.minimum(top + BLOCK_M, seqlen_q) - 1, seqlen_k, causal, window)
    steps = steps_between(begin, end, BLOCK_N)
    peak, total, first = no_keys(BLOCK_M, q.block_shape[3])
    weighted = first, tl.zeros(queries[1].shape, tl.float32)
    tl.assume(steps > 0)
    for step in range(steps):
        start = begin + step * BLOCK_N
        values = _load(v, v_rest, (sequence, head // group, start))  # first, as in `prefill_tma`
        keys = _load(k, k_rest, (sequence, head // group, start))
        logits = tl.dot(queries[1], tl.trans(keys[1]), tl.dot(queries[0], tl.trans(keys[0])))
        weights, shrink, peak, total = weigh(
            logits, peak, total, start, begins, ends, inner_begin, inner_end, scale, FUSED
        )
        weighted = _add_values(weighted, shrink, weights, values)

    shares = share(peak, total, scale if FUSED else 1.0, sinks, head.to(tl.int64) * sinks_stride)[:, None]
    out.store([sequence, head, top, 0], rounded(weighted[0] * shares, out.dtype)[None, None])
    out_rest.store(
        [sequence, head, top, q.block_shape[3]], rounded(weighted[1] * shares, out.dtype)[None, None]
    )
