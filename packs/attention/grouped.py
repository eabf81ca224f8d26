"""Attention whose tiles hold every query head of one key head, so that decoding reads each key once.

Row r of a sequence is query `r // group` in head `r % group` of the group. Keys are dense, or paged where
there is a block table. The 2D grid is tiles by key heads; the 3D grid also splits the keys, for `combine`.
No length is specialised. WIDE selects 64-bit offsets. A page outside the cache reads as zeros.
"""

import triton
import triton.language as tl

from .masks import MASK_SIZES, row_numbers, under_mask
from .softmax import (
    FP32_MAX,
    no_keys,
    rescale,
    rounded,
    seen_by,
    share,
    steps_between,
    store_lse,
    weigh,
    widened,
    within_head,
)

SCANNED = tl.constexpr(128)  # sequences at a time


@triton.constexpr_function
def _overlaps(early: bool) -> bool:
    """Whether `combine` is launched while `attend` runs, as sm_90 allows and the interpreter does not."""
    return early and not triton.knobs.runtime.interpret


@triton.jit
def _find_tile(
    tile: tl.tensor,
    cu_seqlens_q: tl.tensor,
    stride: tl.tensor,
    batch: tl.tensor,
    tokens: tl.tensor,
    group: tl.tensor,
    BLOCK_M: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The sequence of a tile of packed queries, and how many of its tiles come after this one.

    The tokens before the first sequence and after the last count as two more, numbered -1 and `batch`.
    """
    sequence, limit, before = -1, 0x7FFFFFFF, 0
    for first in range(-1, batch + 1, SCANNED):
        sequences = first + tl.arange(0, SCANNED)
        _, counts = _queries_of(sequences, cu_seqlens_q, stride, batch, tokens)
        tiles = tl.cdiv(counts * group, BLOCK_M)
        limits = before + tl.cumsum(tiles, 0)
        sequence += tl.sum((limits <= tile).to(tl.int32))
        limit = tl.minimum(limit, tl.min(tl.where(limits > tile, limits, limit)))
        before += tl.sum(tiles)
    return sequence, limit - 1 - tile


@triton.jit
def _queries_of(
    sequence: tl.tensor, cu_seqlens_q: tl.tensor, stride: tl.tensor, batch: tl.tensor, tokens: tl.tensor
) -> tuple[tl.tensor, ...]:
    """The first token and the count, which stay within the tensor whatever the offsets say."""
    offset = cu_seqlens_q + sequence * stride
    first = tl.load(offset, (sequence >= 0) & (sequence <= batch), other=tl.where(sequence < 0, 0, tokens))
    first, end = tl.maximum(first, 0), tl.load(offset + stride, sequence < batch, other=tokens)
    return first, tl.maximum(tl.minimum(end, tokens), first) - first


@triton.jit(
    do_not_specialize=[
        "batch", "kv_heads", "group", "seqlen_q", "most_keys", "causal", "window",
        "page_count", "page_size", "table_stride", *MASK_SIZES,
    ]
)  # fmt: skip
def attend(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    sinks: tl.tensor,
    block_table: tl.tensor,
    seqlens_k: tl.tensor,
    cu_seqlens_q: tl.tensor,
    out: tl.tensor,  # of one split, if there are `stats`
    stats: tl.tensor,  # each split's peak and sum of weights, apart, since a large peak would swamp the sum
    batch: tl.tensor,
    kv_heads: tl.tensor,
    group: tl.tensor,
    seqlen_q: tl.tensor,  # of all sequences together, if they are packed
    most_keys: tl.tensor,
    causal: tl.tensor,
    window: tl.tensor,
    page_count: tl.tensor,
    page_size: tl.tensor,
    scale: tl.tensor,
    q_stride_batch: tl.tensor,
    q_stride_head: tl.tensor,
    q_stride_query: tl.tensor,
    q_stride_d: tl.tensor,
    k_stride_page: tl.tensor,  # a dense sequence is one page
    k_stride_head: tl.tensor,
    k_stride_key: tl.tensor,
    k_stride_d: tl.tensor,
    v_stride_page: tl.tensor,
    v_stride_head: tl.tensor,
    v_stride_key: tl.tensor,
    v_stride_d: tl.tensor,
    out_stride_split: tl.tensor,
    out_stride_batch: tl.tensor,
    out_stride_head: tl.tensor,
    out_stride_query: tl.tensor,
    out_stride_d: tl.tensor,
    sinks_stride: tl.tensor,
    table_stride: tl.tensor,
    table_stride_page: tl.tensor,
    seqlens_stride: tl.tensor,
    cu_stride: tl.tensor,
    mask: tl.tensor,
    mask_copy: tl.tensor,
    spans: tl.tensor,
    mask_batch: tl.tensor,
    mask_heads: tl.tensor,
    mask_queries: tl.tensor,
    mask_width: tl.tensor,
    lse: tl.tensor,
    HEAD: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    FUSED: tl.constexpr,
    WIDE: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    if _overlaps(EARLY):
        tl.extra.cuda.gdc_launch_dependents()
    # A sequence's tiles run from the last, which sees most keys.
    kv_head, tile = widened(tl.program_id(0) % kv_heads, WIDE), tl.program_id(0) // kv_heads
    if cu_seqlens_q is None:
        tiles = tl.cdiv(seqlen_q * group, BLOCK_M)
        sequence, tile, first_token, count = tile // tiles, tiles - 1 - tile % tiles, 0, seqlen_q
    else:
        cu_stride = widened(cu_stride, WIDE)
        sequence, tile = _find_tile(tile, cu_seqlens_q, cu_stride, batch, seqlen_q, group, BLOCK_M)
        first_token, count = _queries_of(sequence, cu_seqlens_q, cu_stride, batch, seqlen_q)
        if tile.to(tl.uint32) >= tl.cdiv(count * group, BLOCK_M):  # a spare tile, or offsets out of order
            return
    sequence = widened(sequence, WIDE)
    k, v = k + kv_head * k_stride_head, v + kv_head * v_stride_head
    if block_table is None:
        k, v = k + sequence * k_stride_page, v + sequence * v_stride_page
        length, cached = most_keys, 0
    else:
        block_table += sequence * table_stride
        length = tl.load(seqlens_k + sequence * seqlens_stride, (sequence >= 0) & (sequence < batch), other=0)
        length = tl.minimum(tl.maximum(length, 0), most_keys)
        cached = length - count

    rows = tile * BLOCK_M + tl.arange(0, BLOCK_M)
    tokens, heads = widened(first_token + rows // group, WIDE), kv_head * group + rows % group
    depth = widened(tl.arange(0, BLOCK_D), WIDE)[None, :]
    in_rows = within_head(rows < count * group, HEAD, BLOCK_D)
    q_rows = sequence * q_stride_batch + heads * q_stride_head + tokens * q_stride_query
    queries = tl.load(q + q_rows[:, None] + depth * q_stride_d, in_rows, other=0.0)

    top, bottom = tile * BLOCK_M // group, tl.minimum((tile * BLOCK_M + BLOCK_M - 1) // group, count - 1)
    begins, ends = seen_by(cached + rows // group, length, causal, window)
    begin, inner_end = seen_by(cached + top, length, causal, window)
    inner_begin, end = seen_by(cached + bottom, length, causal, window)
    limits = begins, ends, inner_begin, inner_end
    own_mask: tl.tuple = ()
    if mask is not None:
        numbers = row_numbers((mask_batch, mask_heads, mask_queries), sequence, heads, tokens)
        limits, begin, end, own_mask = under_mask(mask, mask_copy, spans, mask_width, numbers, limits, end)
    first_key = begin
    if stats is None:  # steps at fixed places, so that a query's sums do not depend on the others in its tile
        begin -= begin % BLOCK_N
    steps = steps_between(begin, end, BLOCK_N)
    if stats is not None:
        each = tl.cdiv(steps, tl.num_programs(1))
        begin += tl.program_id(1) * each * BLOCK_N
        steps = tl.minimum(steps_between(begin, end, BLOCK_N), each)

    columns = widened(tl.arange(0, BLOCK_N), WIDE)
    if block_table is not None:
        page_bits = tl.log2(page_size * 1.5).to(tl.int32)  # of a power of two, with room for rounding
        pages = _pages_of(begin + columns, end, block_table, table_stride_page, page_bits)
        pages = tl.where(begin + columns < first_key, -1, pages)
    peak, total, weighted = no_keys(BLOCK_M, BLOCK_D)
    tl.assume(steps > 0)
    for step in range(steps):
        start = begin + step * BLOCK_N
        if block_table is None:
            present = columns < end - start
            k_rows, v_rows = (start + columns) * k_stride_key, (start + columns) * v_stride_key
        else:
            present = pages.to(tl.uint32) < page_count  # unsigned, so that a negative page is outside too
            slots = (start + columns) & (page_size - 1)
            k_rows = widened(pages, WIDE) * k_stride_page + slots * k_stride_key
            v_rows = widened(pages, WIDE) * v_stride_page + slots * v_stride_key
            # Read a step ahead, so that the table takes none of the pipeline's stages from the keys.
            pages = _pages_of(start + BLOCK_N + columns, end, block_table, table_stride_page, page_bits)
        in_keys = within_head(present, HEAD, BLOCK_D)
        keys = tl.load(k + (k_rows[:, None] + depth * k_stride_d), in_keys, other=0.0)
        values = tl.load(v + (v_rows[:, None] + depth * v_stride_d), in_keys, other=0.0)
        logits = tl.dot(queries, tl.trans(keys))
        weights, shrink, peak, total = weigh(logits, peak, total, start, limits, own_mask, scale, FUSED)
        weighted = tl.dot(weights.to(values.dtype), values, weighted * shrink)

    out_rows = sequence * out_stride_batch + heads * out_stride_head + tokens * out_stride_query
    if stats is not None:
        out_rows += widened(tl.program_id(1), WIDE) * out_stride_split
        tl.store(stats + out_rows // BLOCK_D * 2, peak, rows < count * group)
        tl.store(stats + out_rows // BLOCK_D * 2 + 1, total, rows < count * group)
    if lse is not None:
        own_rows = (sequence * kv_heads * group + heads) * seqlen_q + tokens
        store_lse(lse, own_rows, rows < count * group, peak, total, scale if FUSED else 1.0)
    result = weighted * share(peak, total, scale if FUSED else 1.0, sinks, heads * sinks_stride)[:, None]
    tl.store(out + out_rows[:, None] + depth * out_stride_d, rounded(result, out.dtype.element_ty), in_rows)


@triton.jit
def _pages_of(
    keys: tl.tensor, end: tl.tensor, table: tl.tensor, stride: tl.tensor, page_bits: tl.tensor
) -> tl.tensor:
    return tl.load(table + (keys >> page_bits) * stride, keys < end, other=-1)


@triton.jit(do_not_specialize=["splits", "count", "heads", "seqlen_q"])
def combine(
    partial: tl.tensor,
    stats: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    count: tl.tensor,  # of rows
    heads: tl.tensor,
    seqlen_q: tl.tensor,
    head_size: tl.tensor,
    scale: tl.tensor,  # of the stored peaks, so 1 where `attend` is not FUSED
    partial_stride_row: tl.tensor,
    sinks_stride: tl.tensor,
    out_stride_batch: tl.tensor,
    out_stride_head: tl.tensor,
    out_stride_query: tl.tensor,
    out_stride_d: tl.tensor,
    lse: tl.tensor,
    BLOCK_S: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
    WIDE: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Averages the splits for a stretch of some rows. They are loaded together, to wait for memory once."""
    rows = widened(tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M), WIDE)[:, None]
    depth = widened(tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D), WIDE)[None, :]
    split = widened(tl.arange(0, BLOCK_S), WIDE)[:, None, None]
    stored, inside = split * count + rows[None], (rows < count) & (depth < head_size)
    written = (split < splits) & (rows < count)[None]
    if _overlaps(EARLY):
        tl.extra.cuda.gdc_wait()  # until the splits are written; no memory may be touched before this
    peaks = tl.load(stats + stored * 2, written, other=-FP32_MAX)
    totals = tl.load(stats + stored * 2 + 1, written, other=0.0)
    results = tl.load(partial + stored * partial_stride_row + depth[None], written & inside[None], other=0.0)
    peak = tl.max(peaks, 0)
    weights = totals * rescale(peaks, peak[None], scale)[2]
    total, heads_of = tl.sum(weights, 0), rows // seqlen_q % heads
    if lse is not None:
        store_lse(lse, rows, rows < tl.where(tl.program_id(1) == 0, count, 0), peak, total, scale)
    result = tl.sum(results * weights, 0) * share(peak, total, scale, sinks, heads_of * sinks_stride)
    out += rows // seqlen_q // heads * out_stride_batch + heads_of * out_stride_head
    out += rows % seqlen_q * out_stride_query
    tl.store(out + depth * out_stride_d, rounded(result, out.dtype.element_ty), inside)
