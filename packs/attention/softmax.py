"""What every attention kernel shares: which keys a tile of queries sees, and the running softmax over them.

Causality and the window are run-time values, so they need no binaries of their own. There is one loop over
the keys, and only its steps on an edge take the branch that masks: a second loop would drain the pipeline.
"""

import triton
import triton.language as tl

from .masks import add_biases, hide_keys

LOG2_E = tl.constexpr(1.4426950408889634)
FP32_MAX, FP16_MAX = tl.constexpr(3.4028234e38), tl.constexpr(65504.0)


@triton.jit
def widened(index: tl.tensor, WIDE: tl.constexpr) -> tl.tensor:
    if WIDE:
        index = tl.cast(index, tl.int64)
    return index


@triton.jit
def within_head(rows: tl.tensor, HEAD: tl.constexpr, BLOCK_D: tl.constexpr) -> tl.tensor:
    """A mask on rows, as one on a tile whose width is the head size rounded up."""
    mask = rows[:, None]
    if HEAD != BLOCK_D:
        mask = mask & (tl.arange(0, BLOCK_D) < HEAD)[None, :]
    return mask


@triton.jit
def seen_by(
    place: tl.tensor, length: tl.tensor, causal: tl.tensor, window: tl.tensor
) -> tuple[tl.tensor, ...]:
    """The first key that a query sees, and the one after its last. `place` is the query's own key."""
    return tl.maximum(place + 1 - window, 0), tl.where(causal != 0, tl.minimum(place + 1, length), length)


@triton.jit
def steps_between(begin: tl.tensor, end: tl.tensor, BLOCK_N: tl.constexpr) -> tl.tensor:
    """At least one, wholly masked if need be. If a loop may not run, ptxas serialises the products."""
    return tl.maximum(tl.cdiv(end - begin, BLOCK_N), 1)


@triton.jit
def no_keys(BLOCK_M: tl.constexpr, BLOCK_D: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Each row's greatest logit, and relative to its offset the sums of weights and of weighted values."""
    peak = tl.full((BLOCK_M,), -FP32_MAX, tl.float32)  # finite, so that infinities are never subtracted
    return peak, tl.zeros((BLOCK_M,), tl.float32), tl.zeros((BLOCK_M, BLOCK_D), tl.float32)


@triton.jit
def rescale(old: tl.tensor, peak: tl.tensor, scale: tl.tensor) -> tuple[tl.tensor, ...]:
    """The terms of a row's weights, `exp2(logit * factor - offset)`, and what its older sums shrink by."""
    # An offset below 2**28 is rounded by at most 8, which scales the whole row and keeps it within fp16.
    # Past that, logits are at least 16 apart and only the peak has weight, so an exact factor of 1 serves.
    factor = tl.where(tl.abs(peak) < 2.68e8 / LOG2_E / scale, scale * LOG2_E, 1.0)
    offset = tl.fma(peak, factor, 0.0)  # a plain product could fuse with a later sum, and not be rounded
    return factor, offset, tl.exp2(tl.fma(old, factor, 0.0) - offset)


@triton.jit
def visible(logits: tl.tensor, start: tl.tensor, limits: tl.tuple, mask: tl.tuple) -> tl.tensor:
    """The logits of the keys from `start`, with their biases, and with minus infinity for those not seen.

    Each row sees its own `begins` to `ends`, and all see `inner_begin` to `inner_end`. `mask` is empty, or
    from `under_mask`.
    """
    begins, ends, inner_begin, inner_end = limits
    # Only a column's low bits differ between threads. Apart, the high ones are constants in no register.
    columns = tl.arange(0, logits.shape[1])[None, :]
    high, low = columns & -16, columns & 15
    on_edge, in_gap = (start < inner_begin) | (start + logits.shape[1] > inner_end), None
    if len(mask) > 0:
        if mask[0].dtype.element_ty.is_floating():
            logits = add_biases(logits, mask, start)
        else:
            in_gap = (start + logits.shape[1] > mask[2]) & (start < mask[3])
            on_edge |= in_gap
    masked = logits
    if on_edge:
        if in_gap is not None:  # noqa: SIM102 (known when compiling)
            if in_gap:
                masked = hide_keys(masked, mask, start)
        masked = tl.where(high < (ends - start)[:, None] - low, masked, float("-inf"))
        if start < inner_begin:
            masked = tl.where(high >= (begins - start)[:, None] - low, masked, float("-inf"))
    # This costs nothing. Triton must see one product feed the other, or it splits a row among warps.
    return tl.where(on_edge, masked, logits)


@triton.jit
def weigh(
    logits: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    start: tl.tensor,
    limits: tl.tuple,
    mask: tl.tuple,
    scale: tl.tensor,
    FUSED: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The weights of the keys from `start`, what earlier sums shrink by, and the new peak and total."""
    if not FUSED:  # only a scale in (0, 1] can wait, since it keeps the logits' order and range
        logits, scale = logits * scale, 1.0
    logits = visible(logits, start, limits, mask)
    new_peak = tl.maximum(peak, tl.max(logits, 1))
    factor, offset, shrink = rescale(peak, new_peak, scale)
    weights = tl.exp2(logits * factor[:, None] - offset[:, None])
    return weights, shrink[:, None], new_peak, total * shrink + tl.sum(weights, 1)


@triton.jit
def share(peak: tl.tensor, total: tl.tensor, scale: tl.tensor, sinks: tl.tensor, at: tl.tensor) -> tl.tensor:
    """What turns a row's weighted sum into its result. A row with no key has a sum of zero, and keeps it."""
    if sinks is not None:
        factor, offset, _ = rescale(peak, peak, scale)
        above = tl.load(sinks + at).to(tl.float32) - peak * scale
        total += tl.exp2(tl.minimum(above * LOG2_E + (peak * factor - offset), 126.0))
    return 1.0 / tl.where(total == 0, 1.0, total)


@triton.jit
def store_lse(
    lse: tl.tensor, rows: tl.tensor, inside: tl.tensor, peak: tl.tensor, total: tl.tensor, scale: tl.tensor
) -> None:
    """Each row's log-sum-exp over its keys, as its greatest logit and the rest, which that could swamp."""
    factor, offset, _ = rescale(peak, peak, scale)
    rest = (tl.log2(tl.where(total == 0, 1.0, total)) - (peak * factor - offset)) * (1 / LOG2_E)
    lse += rows.to(tl.int64) * 2
    tl.store(lse, tl.where(total == 0, 0.0, peak * scale), inside)
    tl.store(lse + 1, tl.where(total == 0, float("-inf"), rest), inside)


@triton.jit
def rounded(result: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if dtype == tl.float16:  # weights that were rounded up can lift a finite average past the range
        result = tl.where(tl.abs(result) <= FP32_MAX, tl.clamp(result, -FP16_MAX, FP16_MAX), result)
    return result.to(dtype)
