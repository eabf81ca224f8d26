"""The gradients of attention, without atomics. Each kernel computes the weights again, from the log-sum-exp.

`for_queries` runs first, and leaves each row's terms for `for_keys`. Strides are in units of UNIT elements.
With TMA, the two tensors that a kernel steps through are descriptors. Those that it holds never are, since
Triton would wait for each before it asked for the next. No length is specialised.
"""

import triton
import triton.language as tl

from kernelpick.packs.attention.masks import FAR, MASK_SIZES, WORD, row_numbers, under_mask
from kernelpick.packs.attention.prefill import SIZES, in_bands, keys_of
from kernelpick.packs.attention.softmax import LOG2_E, steps_between, visible, within_head

STRIDES = [
    f"{name}_{axis}" for name in ("q", "k", "v", "out", "grad", "result") for axis in ("batch", "head", "row")
]
SCANNED = tl.constexpr(1024)  # spans at a time


@triton.jit
def _addresses(tensor: tl.tuple, corner: tl.tuple, ROWS: tl.constexpr, FORM: tl.constexpr) -> tl.tensor:
    base, batch_stride, head_stride, row_stride = tensor
    sequence, head, row = corner
    start = (
        sequence.to(tl.int64) * batch_stride + head.to(tl.int64) * head_stride + row.to(tl.int64) * row_stride
    )
    rows = tl.arange(0, ROWS)[:, None] * row_stride * FORM[2]
    return base + start * FORM[2] + (rows + tl.arange(0, FORM[1])[None, :])


@triton.jit
def _load(
    tensor: tl.tuple,
    corner: tl.tuple,
    count: tl.tensor,
    ROWS: tl.constexpr,
    FORM: tl.constexpr,
    TMA: tl.constexpr = False,
) -> tl.tensor:
    """The rows from a sequence, head and row, with zeros from row `count`. FORM is HEAD, BLOCK_D and UNIT."""
    if TMA:
        tile = tensor[0].load([corner[0], corner[1], corner[2], 0]).reshape(ROWS, FORM[1])
    else:
        inside = within_head(tl.arange(0, ROWS) < count - corner[2], FORM[0], FORM[1])
        tile = tl.load(_addresses(tensor, corner, ROWS, FORM), inside, other=0.0)
    return tile


@triton.jit
def _store(tensor: tl.tuple, corner: tl.tuple, count: tl.tensor, tile: tl.tensor, FORM: tl.constexpr) -> None:
    inside = within_head(tl.arange(0, tile.shape[0]) < count - corner[2], FORM[0], FORM[1])
    tl.store(_addresses(tensor, corner, tile.shape[0], FORM), tile, inside)


@triton.jit(do_not_specialize=SIZES + MASK_SIZES + STRIDES)
def for_queries(
    q: tl.tensor, q_batch: tl.tensor, q_head: tl.tensor, q_row: tl.tensor,
    k: tl.tensor, k_batch: tl.tensor, k_head: tl.tensor, k_row: tl.tensor,
    v: tl.tensor, v_batch: tl.tensor, v_head: tl.tensor, v_row: tl.tensor,
    grad: tl.tensor, grad_batch: tl.tensor, grad_head: tl.tensor, grad_row: tl.tensor,
    out: tl.tensor, out_batch: tl.tensor, out_head: tl.tensor, out_row: tl.tensor,
    grad_q: tl.tensor, result_batch: tl.tensor, result_head: tl.tensor, result_row: tl.tensor,
    lse: tl.tensor,
    terms: tl.tensor,  # [batch, heads, 3, padded]
    padded: tl.tensor,  # queries, in whole tiles
    batch: tl.tensor, heads: tl.tensor, group: tl.tensor, seqlen_q: tl.tensor, seqlen_k: tl.tensor,
    band: tl.tensor, causal: tl.tensor, window: tl.tensor, scale: tl.tensor,
    mask_copy: tl.tensor, spans: tl.tensor, mask_width: tl.tensor,
    mask_batch: tl.tensor, mask_heads: tl.tensor, mask_queries: tl.tensor,
    ADDITIVE: tl.constexpr, ONE_MASK_ROW: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr,
    HEAD: tl.constexpr, BLOCK_D: tl.constexpr, UNIT: tl.constexpr, TMA: tl.constexpr,
) -> None:  # fmt: skip
    """A program holds a tile of queries, and steps through the keys that they see."""
    FORM: tl.constexpr = HEAD, BLOCK_D, UNIT
    sequence, head, tile = in_bands(tl.program_id(0), batch, heads, padded // ROWS, band)
    corner, rows = (sequence, head, tile * ROWS), tile * ROWS + tl.arange(0, ROWS)
    lse += ((sequence * heads + head) * seqlen_q + rows).to(tl.int64) * 2
    peak, rest = (
        tl.load(lse, rows < seqlen_q, other=0.0),
        tl.load(lse + 1, rows < seqlen_q, other=float("-inf")),
    )
    results = _load((out, out_batch, out_head, out_row), corner, seqlen_q, ROWS, FORM)
    grads = _load((grad, grad_batch, grad_head, grad_row), corner, seqlen_q, ROWS, FORM)
    queries = _load((q, q_batch, q_head, q_row), corner, seqlen_q, ROWS, FORM)

    # A weight is exp2(logit * LOG2_E - offset). A bias can be huge, so under one the peak comes off apart.
    offset = tl.where(rest == float("-inf"), float("inf"), (rest if ADDITIVE else peak + rest) * LOG2_E)
    mean = tl.sum(results.to(tl.float32) * grads.to(tl.float32), 1)  # of the weights' gradients, by weight
    terms += (sequence * heads + head) * 3 * padded + rows
    tl.store(terms, offset)
    tl.store(terms + padded, mean)
    if ADDITIVE:
        tl.store(terms + 2 * padded, peak)

    limits, begin, end = keys_of(tile * ROWS, seqlen_q, seqlen_k, causal, window, ROWS)
    own_mask: tl.tuple = ()
    if spans is not None:
        numbers = row_numbers(
            (mask_batch, mask_heads, mask_queries), sequence, head, tl.arange(0, 1) if ONE_MASK_ROW else rows
        )
        limits, begin, end, own_mask = under_mask(
            mask_copy, mask_copy, spans, mask_width, numbers, limits, end
        )
    steps = steps_between(begin, end, STEP)
    total = tl.zeros((ROWS, BLOCK_D), tl.float32)
    tl.assume(steps > 0)
    for step in range(steps):
        start = begin + step * STEP
        values = _load((v, v_batch, v_head, v_row), (sequence, head // group, start), end, STEP, FORM, TMA)
        keys = _load((k, k_batch, k_head, k_row), (sequence, head // group, start), end, STEP, FORM, TMA)
        for_weights = tl.dot(grads, tl.trans(values))
        logits = tl.dot(queries, tl.trans(keys))
        if ADDITIVE:
            logits = visible(logits * scale, start, limits, own_mask) - peak[:, None]
            powers = logits * LOG2_E - offset[:, None]
        else:
            powers = visible(logits * (scale * LOG2_E) - offset[:, None], start, limits, own_mask)
        for_logits = tl.exp2(powers) * (for_weights - mean[:, None])
        total = tl.dot(for_logits.to(keys.dtype), keys, total)
    _store((grad_q, result_batch, result_head, result_row), corner, seqlen_q, total * scale, FORM)


@triton.jit
def _terms(
    terms: tl.tensor, padded: tl.tensor, plane: tl.tensor, start: tl.tensor, STEP: tl.constexpr
) -> tl.tuple:
    own = terms + (plane * 3 * padded + start // STEP * STEP) + tl.arange(0, STEP)
    return tl.load(own), tl.load(own + padded), tl.load(own + 2 * padded)


@triton.jit
def _queries_under_mask(
    spans: tl.tensor, shape: tl.tuple, sequence: tl.tensor, first_head: tl.tensor, group: tl.tensor,
    top: tl.tensor, bottom: tl.tensor,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """The queries that see a key from `top` to `bottom` in some head, and those that see all in all."""
    heads, count = tl.minimum(group, shape[1]), tl.zeros((SCANNED,), tl.int32)
    begin, end, inner_begin, inner_end = count + FAR, count, count + FAR, count
    for first in range(0, heads * shape[2], SCANNED):
        places = first + tl.arange(0, SCANNED)
        queries, inside = places % shape[2], places < heads * shape[2]
        own = spans + row_numbers(shape, sequence, first_head + places // shape[2], queries) * 4
        some = inside & (tl.load(own) < bottom) & (tl.load(own + 1) > top)
        whole = inside & (tl.load(own) <= top) & (tl.load(own + 1) >= bottom)
        whole &= (tl.load(own + 2) >= bottom) | (tl.load(own + 3) <= top)
        begin, end = (
            tl.where(some, tl.minimum(begin, queries), begin),
            tl.where(some, tl.maximum(end, queries + 1), end),
        )
        inner_begin = tl.where(whole, tl.minimum(inner_begin, queries), inner_begin)
        inner_end, count = tl.where(whole, tl.maximum(inner_end, queries + 1), inner_end), count + whole
    inner_begin, inner_end = tl.min(inner_begin), tl.max(inner_end)
    inner_end = tl.where(tl.sum(count) == heads * tl.maximum(inner_end - inner_begin, 0), inner_end, 0)
    each = tl.where(shape[2] == 1, FAR, 1)  # the queries of a row
    return tl.min(begin), tl.max(end) * each, inner_begin, inner_end * each


@triton.jit
def _bits(rows: tl.tensor, width: tl.tensor, top: tl.tensor, KEYS: tl.constexpr) -> tl.tensor:
    """Whether each key from `top`, by each query, is visible."""
    places = tl.minimum(top // WORD + tl.arange(0, KEYS // WORD), width - 1)
    words = tl.load(rows[None, None, :] + places[:, None, None])
    words = words.broadcast_to(KEYS // WORD, WORD, rows.shape[0]).reshape(KEYS, rows.shape[0])
    return words & (1 << tl.arange(0, KEYS) % WORD)[:, None] != 0


@triton.jit(do_not_specialize=SIZES + MASK_SIZES + STRIDES + ["keys_read", "splits"])
def for_keys(
    q: tl.tensor, q_batch: tl.tensor, q_head: tl.tensor, q_row: tl.tensor,
    k: tl.tensor, k_batch: tl.tensor, k_head: tl.tensor, k_row: tl.tensor,
    v: tl.tensor, v_batch: tl.tensor, v_head: tl.tensor, v_row: tl.tensor,
    grad: tl.tensor, grad_batch: tl.tensor, grad_head: tl.tensor, grad_row: tl.tensor,
    grad_k: tl.tensor, grad_v: tl.tensor,  # either may be None; a split's heads follow the last split's
    result_batch: tl.tensor, result_head: tl.tensor, result_row: tl.tensor,
    terms: tl.tensor, padded: tl.tensor, keys_read: tl.tensor, splits: tl.tensor,
    batch: tl.tensor, heads: tl.tensor, group: tl.tensor, seqlen_q: tl.tensor, seqlen_k: tl.tensor,
    band: tl.tensor, causal: tl.tensor, window: tl.tensor, scale: tl.tensor,
    mask_copy: tl.tensor, spans: tl.tensor, mask_width: tl.tensor,
    mask_batch: tl.tensor, mask_heads: tl.tensor, mask_queries: tl.tensor,
    ADDITIVE: tl.constexpr, ONE_MASK_ROW: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr,
    HEAD: tl.constexpr, BLOCK_D: tl.constexpr, UNIT: tl.constexpr, TMA: tl.constexpr,
) -> None:  # fmt: skip
    """A program holds a tile of keys, and takes its split of the steps through the queries of their group.

    Logits are transposed. Steps go from the last query, so that a head's programs read together.
    """
    FORM: tl.constexpr = HEAD, BLOCK_D, UNIT
    tiles, kv_heads, split = tl.cdiv(seqlen_k, ROWS), heads // group, tl.program_id(0) % splits
    sequence, kv_head, tile = in_bands(tl.program_id(0) // splits, batch, kv_heads, tiles, band)
    top = (tiles - 1 - tile) * ROWS  # the first keys are seen most
    bottom, shape = tl.minimum(top + ROWS, seqlen_k), (mask_batch, mask_heads, mask_queries)
    keys = _load((k, k_batch, k_head, k_row), (sequence, kv_head, top), keys_read, ROWS, FORM)
    if grad_k is not None:
        values = _load((v, v_batch, v_head, v_row), (sequence, kv_head, top), keys_read, ROWS, FORM)

    # Some of these keys are seen from `begin` to `end`, and all from `inner_begin` to `inner_end`.
    begin, end = tl.where(causal != 0, top, 0), tl.minimum(bottom - 1 + window, seqlen_q)
    inner_begin, inner_end = tl.where(causal != 0, bottom - 1, 0), top + window
    if spans is not None:
        own = _queries_under_mask(spans, shape, sequence, kv_head * group, group, top, bottom)
        begin, end = tl.maximum(begin, own[0]), tl.minimum(end, own[1])
        inner_begin, inner_end = tl.maximum(inner_begin, own[2]), tl.minimum(inner_end, own[3])
    every = tl.where(begin < end, tl.cdiv(end, STEP) - begin // STEP, 0) * group
    each = tl.cdiv(every, splits)
    steps = tl.minimum(each, every - split * each)
    start = tl.maximum(tl.cdiv(end, STEP) - 1 - split * each // group, 0) * STEP
    member = split * each % group

    total_k, total_v = tl.zeros((ROWS, BLOCK_D), tl.float32), tl.zeros((ROWS, BLOCK_D), tl.float32)
    places, columns = top + tl.arange(0, ROWS), tl.arange(0, STEP)
    taken = tl.maximum(steps, 1)  # if a loop may not run, ptxas serialises the products
    offset, mean, peak = _terms(terms, padded, sequence * heads + kv_head * group + member, start, STEP)
    tl.assume(taken > 0)
    for _ in range(taken):
        head, start = kv_head * group + member, tl.multiple_of(start, STEP)
        grads = _load(
            (grad, grad_batch, grad_head, grad_row), (sequence, head, start), seqlen_q, STEP, FORM, TMA
        )
        queries = _load((q, q_batch, q_head, q_row), (sequence, head, start), seqlen_q, STEP, FORM, TMA)
        if grad_k is not None:
            for_weights = tl.dot(values, tl.trans(grads))
        logits = tl.dot(keys, tl.trans(queries))
        if spans is not None:
            rows = row_numbers(shape, sequence, head, tl.arange(0, 1) if ONE_MASK_ROW else start + columns)
            rows = mask_copy + rows * mask_width
        if ADDITIVE:
            biases = tl.load(
                rows[:, None] + places[None, :], places[None, :] < mask_width, other=float("-inf")
            ).T
            logits = logits * scale + biases.to(tl.float32) - peak[None, :]
        powers = logits * (LOG2_E if ADDITIVE else scale * LOG2_E) - offset[None, :]

        on_edge, masked = (start < inner_begin) | (start + STEP > inner_end), powers
        if on_edge:
            high, low = (columns & -16)[None, :], (columns & 15)[None, :]  # as in `visible`
            firsts = tl.where(causal != 0, places, 0)[:, None] - start
            masked = tl.where(high >= firsts - low, masked, float("-inf"))
            if start + STEP > top + window:
                masked = tl.where(high < (places + window - start)[:, None] - low, masked, float("-inf"))
            if spans is not None and not ADDITIVE:
                masked = tl.where(_bits(rows, mask_width, top, ROWS), masked, float("-inf"))
        weights = tl.exp2(tl.where(on_edge, masked, powers))
        if grad_v is not None:
            total_v = tl.dot(weights.to(grads.dtype), grads, total_v)
        if grad_k is not None:
            for_logits = weights * (for_weights - mean[None, :])
            total_k = tl.dot(for_logits.to(queries.dtype), queries, total_k)
        wraps = member == group - 1
        start, member = tl.where(wraps, tl.maximum(start - STEP, 0), start), tl.where(wraps, 0, member + 1)
        # Read a step ahead. In the pipeline, they would put barriers between the products.
        offset, mean, peak = _terms(terms, padded, sequence * heads + kv_head * group + member, start, STEP)

    corner = sequence, split * kv_heads + kv_head, top
    if grad_k is not None:
        total_k = tl.where(steps > 0, total_k * scale, 0.0)
        _store((grad_k, result_batch, result_head, result_row), corner, seqlen_k, total_k, FORM)
    if grad_v is not None:
        total_v = tl.where(steps > 0, total_v, 0.0)
        _store((grad_v, result_batch, result_head, result_row), corner, seqlen_k, total_v, FORM)


@triton.jit(do_not_specialize=[*STRIDES, "splits", "kv_heads", "seqlen_k"])
def add_splits(
    parts: tl.tensor,  # [2, batch, splits, kv_heads, seqlen_k, HEAD]
    grad_k: tl.tensor, grad_v: tl.tensor,
    result_batch: tl.tensor, result_head: tl.tensor, result_row: tl.tensor,
    splits: tl.tensor, kv_heads: tl.tensor, seqlen_k: tl.tensor,
    ROWS: tl.constexpr, HEAD: tl.constexpr, BLOCK_D: tl.constexpr, UNIT: tl.constexpr,
) -> None:  # fmt: skip
    FORM: tl.constexpr = HEAD, BLOCK_D, UNIT
    tiles = tl.cdiv(seqlen_k, ROWS)
    plane, top = tl.program_id(0) // tiles, tl.program_id(0) % tiles * ROWS
    sequence, kv_head = plane // kv_heads, plane % kv_heads
    width, own = HEAD // UNIT, sequence + tl.program_id(1) * (tl.num_programs(0) // tiles // kv_heads)
    head_stride = seqlen_k.to(tl.int64) * width
    total = tl.zeros((ROWS, BLOCK_D), tl.float32)
    for split in range(splits):
        corner = own, split * kv_heads + kv_head, top
        total += _load(
            (parts, splits * kv_heads * head_stride, head_stride, width), corner, seqlen_k, ROWS, FORM
        )
    result = grad_k if tl.program_id(1) == 0 else grad_v
    _store((result, result_batch, result_head, result_row), (sequence, kv_head, top), seqlen_k, total, FORM)
