"""Attention for many queries on dense keys. A tile is consecutive queries of one head.

A program runs one tile, or with PERSISTENT its share of them all. No length is specialised.
"""

import triton
import triton.language as tl

from .masks import MASK_SIZES, row_numbers, under_mask
from .softmax import no_keys, rounded, seen_by, share, steps_between, store_lse, weigh, widened, within_head

SIZES = ["batch", "heads", "group", "seqlen_q", "seqlen_k", "band", "causal", "window"]


@triton.jit
def _turns(tiles: tl.tensor, PERSISTENT: tl.constexpr) -> tl.tensor:
    turns = 1
    if PERSISTENT:
        whole = tiles // tl.num_programs(0)
        turns = whole + (_number(whole) < tiles)
        tl.assume(turns > 0)
    return turns


@triton.jit
def _number(turn: tl.tensor) -> tl.tensor:
    """Tiles are dealt back and forth, which evens out the programs' work as the tiles get lighter."""
    seat = tl.where(turn % 2 == 0, tl.program_id(0), tl.num_programs(0) - 1 - tl.program_id(0))
    return turn * tl.num_programs(0) + seat


@triton.jit
def in_bands(
    number: tl.tensor, batch: tl.tensor, heads: tl.tensor, tiles: tl.tensor, band: tl.tensor
) -> tuple[tl.tensor, ...]:
    """A tile's sequence, head and position.

    Heads go in equal bands, of at most `band` so that their keys stay in L2. Within a band the last tiles,
    which see most keys, go first.
    """
    band = tl.cdiv(batch * heads, tl.cdiv(batch * heads, band))
    first, within = number // (band * tiles) * band, number % (band * tiles)
    width = tl.minimum(batch * heads - first, band)
    head = first + within % width
    return head // heads, head % heads, tiles - 1 - within // width


@triton.jit
def paired(
    turn: tl.tensor, batch: tl.tensor, heads: tl.tensor, tiles: tl.tensor, causal: tl.tensor
) -> tuple[tl.tensor, ...]:
    """The sequence, head and position of a persistent program's tile of that turn.

    Tiles are listed head by head, so that few heads' keys are in use at a time. A program takes them in
    pairs, one from each end of the list, which under a causal mask always add up to the same work. The last
    two to four turns are dealt singly from the middle, where heads are interleaved to put heavy tiles first.
    """
    count, programs = batch * heads * tiles, tl.num_programs(0)
    pairs = tl.maximum(count // (2 * programs) - 1, 0) * programs
    pair = turn // 2 * programs + tl.program_id(0)
    number = tl.where(pair < pairs, tl.where(turn % 2 == 0, pair, count - 1 - pair), _number(turn) - pairs)
    outer, head = pairs // tiles, number // tiles
    in_middle = (causal != 0) & (head >= outer) & (head < batch * heads - outer)
    first, width = tl.where(in_middle, outer, head), tl.where(in_middle, batch * heads - 2 * outer, 1)
    within = number - first * tiles
    head = first + within % width
    return head // heads, head % heads, tiles - 1 - within // width


@triton.jit
def keys_of(
    top: tl.tensor,
    seqlen_q: tl.tensor,
    seqlen_k: tl.tensor,
    causal: tl.tensor,
    window: tl.tensor,
    BLOCK_M: tl.constexpr,
) -> tl.tuple:
    """`weigh`'s limits for the tile of queries from `top`, and the keys to step through."""
    begins, ends = seen_by(top + tl.arange(0, BLOCK_M), seqlen_k, causal, window)
    begin, inner_end = seen_by(top, seqlen_k, causal, window)
    inner_begin, end = seen_by(tl.minimum(top + BLOCK_M, seqlen_q) - 1, seqlen_k, causal, window)
    return (begins, ends, inner_begin, inner_end), begin, end


@triton.jit(do_not_specialize=SIZES + MASK_SIZES)
def prefill(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    batch: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    seqlen_q: tl.tensor,
    seqlen_k: tl.tensor,
    band: tl.tensor,
    causal: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    q_stride_batch: tl.tensor,
    q_stride_head: tl.tensor,
    q_stride_query: tl.tensor,
    q_stride_d: tl.tensor,
    k_stride_batch: tl.tensor,
    k_stride_head: tl.tensor,
    k_stride_key: tl.tensor,
    k_stride_d: tl.tensor,
    v_stride_batch: tl.tensor,
    v_stride_head: tl.tensor,
    v_stride_key: tl.tensor,
    v_stride_d: tl.tensor,
    out_stride_batch: tl.tensor,
    out_stride_head: tl.tensor,
    out_stride_query: tl.tensor,
    out_stride_d: tl.tensor,
    sinks_stride: tl.tensor,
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
    PERSISTENT: tl.constexpr,
    FUSED: tl.constexpr,
    ONE_MASK_ROW: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    tiles = tl.cdiv(seqlen_q, BLOCK_M)
    for turn in tl.range(_turns(batch * heads * tiles, PERSISTENT), num_stages=1):
        if PERSISTENT:
            sequence, head, tile = paired(turn, batch, heads, tiles, causal)
        else:
            sequence, head, tile = in_bands(tl.program_id(0), batch, heads, tiles, band)
        sequence, head = widened(sequence, WIDE), widened(head, WIDE)
        rows = tile * BLOCK_M + tl.arange(0, BLOCK_M)
        columns = widened(tl.arange(0, BLOCK_N), WIDE)
        depth = widened(tl.arange(0, BLOCK_D), WIDE)[None, :]
        in_rows = within_head(rows < seqlen_q, HEAD, BLOCK_D)
        q_tile = widened(rows, WIDE)[:, None] * q_stride_query + depth * q_stride_d
        queries = tl.load(q + (sequence * q_stride_batch + head * q_stride_head) + q_tile, in_rows, other=0.0)
        own_k = k + (sequence * k_stride_batch + head // group * k_stride_head)
        own_v = v + (sequence * v_stride_batch + head // group * v_stride_head)
        k_tile = columns[:, None] * k_stride_key + depth * k_stride_d
        v_tile = columns[:, None] * v_stride_key + depth * v_stride_d

        limits, begin, end = keys_of(tile * BLOCK_M, seqlen_q, seqlen_k, causal, window, BLOCK_M)
        own_mask: tl.tuple = ()
        if mask is not None:
            numbers = row_numbers(
                (mask_batch, mask_heads, mask_queries),
                sequence,
                head,
                tl.arange(0, 1) if ONE_MASK_ROW else rows,
            )
            limits, begin, end, own_mask = under_mask(
                mask, mask_copy, spans, mask_width, numbers, limits, end
            )
        steps = steps_between(begin, end, BLOCK_N)
        peak, total, weighted = no_keys(BLOCK_M, BLOCK_D)
        tl.assume(steps > 0)
        for step in range(steps):
            start = begin + step * BLOCK_N
            in_keys = within_head(columns < end - start, HEAD, BLOCK_D)
            keys = tl.load(own_k + widened(start, WIDE) * k_stride_key + k_tile, in_keys, other=0.0)
            values = tl.load(own_v + widened(start, WIDE) * v_stride_key + v_tile, in_keys, other=0.0)
            logits = tl.dot(queries, tl.trans(keys))
            weights, shrink, peak, total = weigh(logits, peak, total, start, limits, own_mask, scale, FUSED)
            weighted = tl.dot(weights.to(values.dtype), values, weighted * shrink)

        if lse is not None:
            own_rows = (sequence * heads + head) * seqlen_q + rows
            store_lse(lse, own_rows, rows < seqlen_q, peak, total, scale if FUSED else 1.0)
        result = weighted * share(peak, total, scale if FUSED else 1.0, sinks, head * sinks_stride)[:, None]
        out_tile = widened(rows, WIDE)[:, None] * out_stride_query + depth * out_stride_d
        own_out = out + (sequence * out_stride_batch + head * out_stride_head)
        tl.store(own_out + out_tile, rounded(result, out.dtype.element_ty), in_rows)


@triton.jit
def _load(
    first: tl.tensor_descriptor,
    rest: tl.tensor_descriptor,
    sequence: tl.tensor,
    head: tl.tensor,
    row: tl.tensor,
) -> tl.tuple:
    """The one or two parts of these rows."""
    ROWS: tl.constexpr = first.block_shape[2]
    WIDTH: tl.constexpr = first.block_shape[3]
    parts: tl.tuple = (first.load([sequence, head, row, 0]).reshape(ROWS, WIDTH),)
    if rest is not None:
        parts += (rest.load([sequence, head, row, WIDTH]).reshape(ROWS, rest.block_shape[3]),)
    return parts


@triton.jit
def _store(
    out: tl.tensor_descriptor,
    part: tl.tensor,
    sequence: tl.tensor,
    head: tl.tensor,
    row: tl.tensor,
    column: tl.constexpr,
) -> None:
    out.store(
        [sequence, head, row, column], rounded(part, out.dtype).reshape(1, 1, part.shape[0], part.shape[1])
    )


@triton.jit
def _add_values(weighted: tl.tuple, shrink: tl.tensor, weights: tl.tensor, values: tl.tuple) -> tl.tuple:
    weights, shrunk = weights.to(values[0].dtype), [part * shrink for part in weighted]
    sums: tl.tuple = ()
    for part in tl.static_range(len(values)):
        sums += (tl.dot(weights, values[part], shrunk[part]),)
    return sums


@triton.jit(do_not_specialize=SIZES + MASK_SIZES)
def prefill_tma(
    q: tl.tensor_descriptor,
    k: tl.tensor_descriptor,
    v: tl.tensor_descriptor,
    sinks: tl.tensor,
    out: tl.tensor_descriptor,
    batch: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    seqlen_q: tl.tensor,
    seqlen_k: tl.tensor,
    band: tl.tensor,
    causal: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    sinks_stride: tl.tensor,
    mask: tl.tensor,
    mask_copy: tl.tensor,
    spans: tl.tensor,
    mask_batch: tl.tensor,
    mask_heads: tl.tensor,
    mask_queries: tl.tensor,
    mask_width: tl.tensor,
    lse: tl.tensor,
    PERSISTENT: tl.constexpr,
    LAG: tl.constexpr,
    FUSED: tl.constexpr,
    ONE_MASK_ROW: tl.constexpr,
    q_rest: tl.tensor_descriptor = None,
    k_rest: tl.tensor_descriptor = None,
    v_rest: tl.tensor_descriptor = None,
    out_rest: tl.tensor_descriptor = None,
) -> None:
    """Descriptors read zeros and write nothing past a tensor's end, so no tile needs a mask.

    With the descriptors `*_rest`, a head has two parts that are each a power of two wide: 80 is 64 and 16.
    With LAG, a step's weights meet their values in the next step, and that product runs during its softmax.
    It costs one more step, which is wholly masked.
    """
    BLOCK_M: tl.constexpr = q.block_shape[2]
    BLOCK_N: tl.constexpr = k.block_shape[2]
    tiles = tl.cdiv(seqlen_q, BLOCK_M)
    for turn in tl.range(_turns(batch * heads * tiles, PERSISTENT), num_stages=1):
        if PERSISTENT:
            sequence, head, tile = paired(turn, batch, heads, tiles, causal)
        else:
            sequence, head, tile = in_bands(tl.program_id(0), batch, heads, tiles, band)
        rows = tile * BLOCK_M + tl.arange(0, BLOCK_M)
        queries = _load(q, q_rest, sequence, head, tile * BLOCK_M)

        limits, begin, end = keys_of(tile * BLOCK_M, seqlen_q, seqlen_k, causal, window, BLOCK_M)
        own_mask: tl.tuple = ()
        if mask is not None:
            numbers = row_numbers(
                (mask_batch, mask_heads, mask_queries),
                sequence,
                head,
                tl.arange(0, 1) if ONE_MASK_ROW else rows,
            )
            limits, begin, end, own_mask = under_mask(
                mask, mask_copy, spans, mask_width, numbers, limits, end
            )
        steps = steps_between(begin, end, BLOCK_N)
        peak, total, _ = no_keys(BLOCK_M, q.block_shape[3])
        weighted = [tl.zeros(part.shape, tl.float32) for part in queries]
        weights, shrink = tl.zeros((BLOCK_M, BLOCK_N), tl.float32), tl.zeros((BLOCK_M, 1), tl.float32)
        tl.assume(steps > 0)
        for step in range(steps + LAG):
            start = begin + step * BLOCK_N
            # In the other order, a barrier after the first product keeps the warp groups' softmaxes in step,
            # and so neither overlaps the other's products.
            values = _load(v, v_rest, sequence, head // group, tl.maximum(start - LAG * BLOCK_N, begin))
            keys = _load(k, k_rest, sequence, head // group, start)
            logits = tl.dot(queries[0], tl.trans(keys[0]))
            if q_rest is not None:
                logits = tl.dot(queries[1], tl.trans(keys[1]), logits)
            if LAG:
                weighted = _add_values(weighted, shrink, weights, values)
            weights, shrink, peak, total = weigh(logits, peak, total, start, limits, own_mask, scale, FUSED)
            if not LAG:
                weighted = _add_values(weighted, shrink, weights, values)

        if lse is not None:
            own_rows = (sequence * heads + head) * seqlen_q + rows
            store_lse(lse, own_rows, rows < seqlen_q, peak, total, scale if FUSED else 1.0)
        shares = share(peak, total, scale if FUSED else 1.0, sinks, head.to(tl.int64) * sinks_stride)[:, None]
        _store(out, weighted[0] * shares, sequence, head, tile * BLOCK_M, 0)
        if out_rest is not None:
            _store(out_rest, weighted[1] * shares, sequence, head, tile * BLOCK_M, q.block_shape[3])
