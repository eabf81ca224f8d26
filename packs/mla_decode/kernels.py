"""Decoding with multi-head latent attention, over a paged cache that is split along each sequence.

Every head reads the same row of the cache, `[latent | rotary]`. All of it is the key, and its latent part is
also the value. Nothing that follows the batch, the heads or the lengths is specialised.
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.constexpr_function
def _overlaps(early: bool) -> bool:
    """Whether `combine` is launched while `attend` runs, as sm_90 allows and the interpreter does not."""
    return early and not triton.knobs.runtime.interpret


@triton.jit
def _page(
    table: tl.tensor, start: tl.tensor, end: tl.tensor, PAGE_SIZE: tl.constexpr, BLOCK_N: tl.constexpr
) -> tl.tensor:
    """The page of a block of tokens, or of each token where a block holds several pages."""
    tokens = start if PAGE_SIZE >= BLOCK_N else start + tl.arange(0, BLOCK_N)
    return tl.load(table + tokens // PAGE_SIZE, tokens < end, other=0)


@triton.jit
def _rows(starts: tl.tensor, wanted: tl.tensor, first: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """COUNT columns. Rows that are not wanted may hold NaN, so they are not read, and give zeros."""
    return tl.load(starts[:, None] + (first + tl.arange(0, COUNT))[None, :], wanted[:, None], other=0.0)


@triton.jit(do_not_specialize=["heads", "capacity", "table_stride"])
def attend(
    q: tl.tensor,
    kv_cache: tl.tensor,
    block_table: tl.tensor,
    seqlens_k: tl.tensor,
    out: tl.tensor,
    partial: tl.tensor,
    log_sums: tl.tensor,
    heads: tl.tensor,
    size: tl.tensor,
    capacity: tl.tensor,
    scale: tl.tensor,
    q_stride_batch: tl.tensor,
    q_stride_head: tl.tensor,
    page_stride: tl.tensor,
    table_stride: tl.tensor,
    seqlens_stride: tl.tensor,
    out_stride_batch: tl.tensor,
    out_stride_head: tl.tensor,
    LATENT: tl.constexpr,
    ROTARY: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    TOKEN_STRIDE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    HOLDS_Q: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A block of heads over one split of one sequence. Each sequence is divided by its own length.

    With `partial`, this writes the split's own result there and log2 of its softmax's sum to `log_sums`.

    Hopper's matrix instruction needs 64 rows. TRANSPOSED puts the tokens on that side, so that fewer heads
    can use it. Without HOLDS_Q the queries are read again at each step, for GPUs that would spill them.
    """
    if _overlaps(EARLY):
        tl.extra.cuda.gdc_launch_dependents()
    tl.static_assert(HOLDS_Q or not TRANSPOSED)
    HEAD_AXIS: tl.constexpr = 1 if TRANSPOSED else 0
    OTHER_AXIS: tl.constexpr = 1 - HEAD_AXIS
    # Programs that read the same tokens are neighbours, so that they share them in L2.
    head_blocks = tl.cdiv(heads, BLOCK_HEADS)
    sequence = (tl.program_id(0) // head_blocks).to(tl.int64)
    head = tl.program_id(0) % head_blocks * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    in_heads = head < heads
    split, splits = tl.program_id(1), tl.num_programs(1)

    length = tl.minimum(tl.maximum(tl.load(seqlens_k + sequence * seqlens_stride), 0), capacity)
    queries = q + sequence * q_stride_batch + head.to(tl.int64) * q_stride_head
    if HOLDS_Q:
        q_latent, q_rotary = _rows(queries, in_heads, 0, LATENT), _rows(queries, in_heads, LATENT, ROTARY)
    share = tl.cdiv(tl.cdiv(length, BLOCK_N), splits) * BLOCK_N
    first = split * share
    end = tl.minimum(first + share, length)

    table, token = block_table + sequence * table_stride, tl.arange(0, BLOCK_N)
    page = _page(table, first, end, PAGE_SIZE, BLOCK_N)
    peak = tl.full((BLOCK_HEADS,), float("-inf"), tl.float32)
    total = tl.zeros((BLOCK_HEADS,), tl.float32)
    mixed = tl.zeros((LATENT, BLOCK_HEADS) if TRANSPOSED else (BLOCK_HEADS, LATENT), tl.float32)
    # Addresses that were hoisted out of this loop would spill.
    for start in tl.range(first, end, BLOCK_N, disable_licm=True):
        used = token < end - start
        keys = kv_cache + (page.to(tl.int64) * page_stride + start % PAGE_SIZE * TOKEN_STRIDE)
        keys += token % PAGE_SIZE * TOKEN_STRIDE
        if HOLDS_Q:
            values, rotary = _rows(keys, used, 0, LATENT), _rows(keys, used, LATENT, ROTARY)
            if TRANSPOSED:
                scores = tl.dot(values, q_latent.T, tl.dot(rotary, q_rotary.T))
            else:
                scores = tl.dot(q_latent, values.T, tl.dot(q_rotary, rotary.T))
        else:
            scores = tl.zeros((BLOCK_HEADS, BLOCK_N), tl.float32)
            for column in range(0, size, ROTARY):  # with a constant bound, LLVM unrolls this and spills
                piece = _rows(keys, used, column, ROTARY)
                scores = tl.dot(_rows(queries, in_heads, column, ROTARY), piece.T, scores)
            values = _rows(keys, used, 0, LATENT)
        # A step ahead, or else this load would take half of the pipeline's stages from the cache's.
        page = _page(table, start + BLOCK_N, end, PAGE_SIZE, BLOCK_N)

        # Every step has a token, so from the first one on the peak is finite.
        scores = tl.where(tl.expand_dims(used, HEAD_AXIS), scores * (scale * LOG2_E), float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, OTHER_AXIS))
        weights = tl.exp2(scores - tl.expand_dims(higher, OTHER_AXIS))
        fade = tl.exp2(peak - higher)
        peak, total = higher, total * fade + tl.sum(weights, OTHER_AXIS)
        mixed *= tl.expand_dims(fade, OTHER_AXIS)
        weights = weights.to(values.dtype)
        mixed = tl.dot(values.T, weights, mixed) if TRANSPOSED else tl.dot(weights, values, mixed)

    total = tl.where(first < end, total, 1.0)
    mixed *= tl.expand_dims(1 / total, OTHER_AXIS)
    if TRANSPOSED:
        mixed = mixed.T
    latent = tl.arange(0, LATENT)[None, :]
    if partial is None:
        results = out + sequence * out_stride_batch + head[:, None].to(tl.int64) * out_stride_head
        tl.store(results + latent, mixed.to(out.dtype.element_ty), in_heads[:, None])
    else:
        part = (sequence * splits + split) * heads
        tl.store(log_sums + part + head, peak + tl.log2(total), in_heads)
        results = partial + part * LATENT + head[:, None] * LATENT
        tl.store(results + latent, mixed, head[:, None] < tl.where(first < end, heads, 0))


@triton.jit(do_not_specialize=["heads", "splits"])
def combine(
    partial: tl.tensor,
    log_sums: tl.tensor,
    out: tl.tensor,
    heads: tl.tensor,
    splits: tl.tensor,
    out_stride_batch: tl.tensor,
    out_stride_head: tl.tensor,
    LATENT: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_LATENT: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Weighs the splits of a stretch of one head."""
    sequence, head = (tl.program_id(0) // heads).to(tl.int64), (tl.program_id(0) % heads).to(tl.int64)
    latent = tl.program_id(1) * BLOCK_LATENT + tl.arange(0, BLOCK_LATENT)
    split = tl.arange(0, BLOCK_SPLITS)[:, None]
    part = (sequence * splits + split) * heads + head
    if _overlaps(EARLY):
        tl.extra.cuda.gdc_wait()  # until the splits are written; no memory may be touched before this
    logs = tl.load(log_sums + part, split < splits, other=float("-inf"))
    results = tl.load(partial + part * LATENT + latent[None, :], split < splits)
    # A split with no tokens wrote no result, and a sequence may have nothing but such splits.
    empty = logs == float("-inf")
    weights = tl.exp2(logs - tl.max(tl.where(empty, -3e38, logs)))
    total = tl.sum(weights)
    mixed = tl.sum(weights * tl.where(empty, 0.0, results), 0) / tl.where(total == 0, 1.0, total)
    tl.store(
        out + sequence * out_stride_batch + head * out_stride_head + latent, mixed.to(out.dtype.element_ty)
    )
