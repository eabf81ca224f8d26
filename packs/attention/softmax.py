"""What every attention kernel shares: which keys a tile of queries sees, and the running softmax over them.

Causality and the window are run-time values, so they need no binaries of their own. There is one loop over
the keys, and only its steps on an edge take the branch that masks: a second loop would drain the pipeline.
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
# Where a row's greatest logit starts. It is finite, so that a row with no key yet never subtracts infinities.
NO_PEAK = tl.constexpr(-1e38)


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
    """Each row's greatest logit in base 2, and relative to it the sums of weights and of weighted values."""
    peak = tl.full((BLOCK_M,), NO_PEAK, tl.float32)
    return peak, tl.zeros((BLOCK_M,), tl.float32), tl.zeros((BLOCK_M, BLOCK_D), tl.float32)


@triton.jit
def weigh(
    logits: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    start: tl.tensor,
    begins: tl.tensor,
    ends: tl.tensor,
    inner_begin: tl.tensor,
    inner_end: tl.tensor,
    scale: tl.tensor,
    POSITIVE: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The weights of the keys from `start`, what earlier sums shrink by, and the new peak and total.

    Each row sees its own `begins` to `ends`, and all see `inner_begin` to `inner_end`.
    """
    # A positive scale keeps the order, so it can wait and share an instruction with the subtraction.
    factor = scale * LOG2_E
    if not POSITIVE:
        logits, factor = logits * factor, 1.0
    # Only a column's low bits differ between threads. Apart, the high ones are constants in no register.
    columns = tl.arange(0, logits.shape[1])[None, :]
    high, low = columns & -16, columns & 15
    on_edge, masked = (start < inner_begin) | (start + logits.shape[1] > inner_end), logits
    if on_edge:
        masked = tl.where(high < (ends - start)[:, None] - low, masked, float("-inf"))
        if start < inner_begin:
            masked = tl.where(high >= (begins - start)[:, None] - low, masked, float("-inf"))
    # This costs nothing. Triton must see one product feed the other, or it splits a row among warps.
    logits = tl.where(on_edge, masked, logits)
    new_peak = tl.maximum(peak, tl.max(logits, 1) * factor)
    weights = tl.exp2(logits * factor - new_peak[:, None])
    shrink = tl.exp2(peak - new_peak)
    return weights, shrink[:, None], new_peak, total * shrink + tl.sum(weights, 1)


@triton.jit
def share(peak: tl.tensor, total: tl.tensor, sinks: tl.tensor, sink_offsets: tl.tensor) -> tl.tensor:
    """What turns a row's weighted sum into its result. A row with no key has a sum of zero, and keeps it."""
    if sinks is not None:
        total += tl.exp2(tl.minimum(tl.load(sinks + sink_offsets).to(tl.float32) * LOG2_E - peak, 126.0))
    return 1.0 / tl.where(total == 0, 1.0, total)
