"""Attention under a mask. `survey` reads it first, so that the kernels need read little of it.

A row's span is its first to its last visible key, and kernels step through spans alone. Under a boolean mask,
a row's gap is its first to its last hidden key within the span. Kernels read such a mask only in gaps, which
masks of padding, causality, windows and documents do not have.

Kernels read rows that follow each other and are aligned, so the survey copies a mask that is not like that.
It always copies a boolean one, into bits.
"""

import triton
import triton.language as tl

MASK_SIZES = ["mask_batch", "mask_heads", "mask_queries"]
FAR = tl.constexpr(2**30)  # past every key
WORD = tl.constexpr(32)  # bits
# Beside a key whose bias is above this, one whose bias is below has no weight in fp32. `finfo.min` is below.
FLOOR = tl.constexpr(-1e38)


@triton.jit
def _including(span: tl.tuple, keys: tl.tensor, chosen: tl.tensor) -> tuple[tl.tensor, ...]:
    begin, end = tl.min(tl.where(chosen, keys, FAR), 1), tl.max(tl.where(chosen, keys, -1), 1) + 1
    return tl.minimum(span[0], begin), tl.maximum(span[1], end)


@triton.jit
def _read(
    rows: tl.tensor, keys: tl.tensor, stride: tl.tensor, count: tl.tensor, other: tl.constexpr
) -> tl.tensor:
    return tl.load(rows[:, None] + keys.to(tl.int64) * stride, keys < count, other=other)


@triton.jit(do_not_specialize=[*MASK_SIZES, "causal"])
def survey(
    mask: tl.tensor,
    mask_copy: tl.tensor,
    spans: tl.tensor,  # for each row, the two ends of its span and of its gap
    mask_batch: tl.tensor,
    mask_heads: tl.tensor,
    mask_queries: tl.tensor,
    mask_width: tl.tensor,  # of a row of the copy
    seqlen_k: tl.tensor,
    stride_batch: tl.tensor,
    stride_head: tl.tensor,
    stride_query: tl.tensor,
    stride_key: tl.tensor,
    causal: tl.tensor,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    ADDITIVE: tl.constexpr = mask.dtype.element_ty.is_floating()
    numbers = tl.minimum(
        tl.program_id(0) * ROWS + tl.arange(0, ROWS), mask_batch * mask_heads * mask_queries - 1
    )
    rows = mask + (numbers // mask_queries // mask_heads).to(tl.int64) * stride_batch
    rows += (numbers // mask_queries % mask_heads).to(tl.int64) * stride_head
    rows += (numbers % mask_queries).to(tl.int64) * stride_query
    numbers, columns = numbers.to(tl.int64), tl.arange(0, KEYS)[None, :]
    visible = tl.zeros((ROWS,), tl.int32)
    empty = visible + FAR, visible
    span, above_floor, gap = empty, empty, empty
    for start in range(0, seqlen_k, KEYS):
        keys = start + columns
        if ADDITIVE:
            biases = _read(rows, keys, stride_key, seqlen_k, float("-inf"))
            span = _including(span, keys, biases != float("-inf"))
            above_floor = _including(above_floor, keys, ~(biases.to(tl.float32) < FLOOR))
            if mask_copy is not None:
                tl.store(mask_copy + numbers[:, None] * mask_width + keys, biases, keys < mask_width)
        else:
            seen = _read(rows, keys, stride_key, seqlen_k, 0)
            span, visible = _including(span, keys, seen), visible + tl.sum(seen.to(tl.int32), 1)
            bits = tl.where(seen, 1 << columns % WORD, 0).reshape(ROWS, KEYS // WORD, WORD)
            words = start // WORD + tl.arange(0, KEYS // WORD)[None, :]
            tl.store(mask_copy + numbers[:, None] * mask_width + words, tl.sum(bits, 2), words < mask_width)

    if ADDITIVE:
        narrower = (above_floor[1] > 0) & (causal == 0)  # causality may hide every key above the floor
        span = tl.where(narrower, above_floor[0], span[0]), tl.where(narrower, above_floor[1], span[1])
    else:
        has_gap = visible < span[1] - span[0]
        first, last = tl.min(tl.where(has_gap, span[0], FAR)), tl.max(tl.where(has_gap, span[1], 0))
        for start in range(first // KEYS * KEYS, last, KEYS):
            keys = start + columns
            inside = (keys >= span[0][:, None]) & (keys < span[1][:, None])
            gap = _including(gap, keys, inside & ~_read(rows, keys, stride_key, seqlen_k, 0))
    found = span + gap
    for place in tl.static_range(4):
        tl.store(spans + numbers * 4 + place, found[place])


@triton.jit
def row_numbers(shape: tl.tuple, sequence: tl.tensor, head: tl.tensor, queries: tl.tensor) -> tl.tensor:
    """Of these queries' rows in a mask of this shape. An axis of one is broadcast."""
    plane = tl.minimum(sequence, shape[0] - 1) * shape[1] + tl.minimum(head, shape[1] - 1)
    return (plane * shape[2] + tl.minimum(queries, shape[2] - 1)).to(tl.int64)


@triton.jit
def _extremes(a0, a1, a2, a3, a4, a5, b0, b1, b2, b3, b4, b5):  # type: ignore[no-untyped-def]
    """The least and the greatest in turn. Six reductions would each wait at three barriers."""
    return min(a0, b0), max(a1, b1), min(a2, b2), max(a3, b3), min(a4, b4), max(a5, b5)


@triton.jit
def under_mask(
    mask: tl.tensor,
    mask_copy: tl.tensor,
    spans: tl.tensor,
    width: tl.tensor,
    rows: tl.tensor,
    limits: tl.tuple,
    end: tl.tensor,
) -> tl.tuple:
    """Narrows `weigh`'s limits and the keys to step through, and gives its mask. `rows` are numbers."""
    begins, ends = limits[0], tl.minimum(limits[1], end)
    gap_begins, gap_ends = begins, ends
    if spans is not None:
        spans += rows * 4
        begins, ends = tl.maximum(begins, tl.load(spans)), tl.minimum(ends, tl.load(spans + 1))
        if not mask.dtype.element_ty.is_floating():
            gap_begins, gap_ends = tl.load(spans + 2), tl.load(spans + 3)
    firsts, lasts = tl.where(begins < ends, begins, FAR), tl.where(begins < ends, ends, 0)
    bounds = firsts, lasts, ends, begins, gap_begins, gap_ends
    begin, end, inner_end, inner_begin, gap_begin, gap_end = tl.reduce(bounds, 0, _extremes)
    own = (mask if mask_copy is None else mask_copy) + rows * width, width, gap_begin, gap_end
    return (begins, ends, inner_begin, inner_end), tl.minimum(begin, end) // WORD * WORD, end, own


@triton.jit
def add_biases(logits: tl.tensor, mask: tl.tuple, start: tl.tensor) -> tl.tensor:
    """To the scaled logits of the keys from `start`."""
    keys = start + tl.arange(0, logits.shape[1])[None, :]
    return logits + tl.load(mask[0][:, None] + keys, keys < mask[1], other=0.0).to(tl.float32)


@triton.jit
def hide_keys(logits: tl.tensor, mask: tl.tuple, start: tl.tensor) -> tl.tensor:
    """A word for each row loads straight into the logits' layout. A tile would pass through shared memory."""
    columns, words = tl.arange(0, logits.shape[1])[None, :], tl.zeros(logits.shape, tl.int32)
    for place in tl.static_range((logits.shape[1] + WORD - 1) // WORD):
        word = tl.load(mask[0] + tl.minimum(start // WORD + place, mask[1] - 1)) >> start % WORD
        words = tl.where((columns & -WORD) == place * WORD, word[:, None], words)
    # Only two bits of a column differ between threads.
    return tl.where((words >> (columns & 6)) & (1 << (columns & 25)) != 0, logits, float("-inf"))
