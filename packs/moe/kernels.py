"""The kernels of a mixture of experts.

A pair is one token's choice of one expert, and is numbered as in the flattened `topk_ids`. Pairs are sorted
by expert, without padding. One whose id is no expert's is left out.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

SCALED = tl.constexpr(128)  # the edge of a block of FP8 values that share a scale
CHUNK = tl.constexpr(1024)  # pairs that are sorted at a time
# Tiles are taken in bands of this many rows, so that a wave covers about a square.
BAND_ROWS = tl.constexpr(2048)


@triton.constexpr_function
def _interpreted() -> bool:
    """The interpreter has no inline assembly, and never overlaps two launches."""
    return bool(triton.knobs.runtime.interpret)


@triton.jit
def _follow(EARLY: tl.constexpr) -> None:
    """A kernel that was launched early waits for the one before it, and then lets the next one start."""
    if EARLY and not _interpreted():
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def _experts_of(
    ids: tl.tensor, pair: tl.tensor, pairs: tl.tensor, experts: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Each pair's expert, and whether it has one."""
    expert = tl.load(ids + pair, pair < pairs, other=-1)
    routed = (expert >= 0) & (expert < experts)
    return tl.where(routed, expert, 0).to(tl.int32), routed


@triton.jit
def _count(
    ids: tl.tensor, pairs: tl.tensor, span: tl.tensor, experts: tl.tensor, BINS: tl.constexpr
) -> tl.tensor:
    """For each expert, its pairs within this program's span."""
    counts = tl.zeros((BINS,), tl.int32)
    for start in range(0, span, CHUNK):
        expert, routed = _experts_of(
            ids, tl.program_id(0) * span + start + tl.arange(0, CHUNK), pairs, experts
        )
        counts += tl.histogram(expert, BINS, mask=routed)
    return counts


@triton.jit(do_not_specialize=["pairs", "span", "experts"])
def moe_count(
    ids: tl.tensor,
    counts: tl.tensor,
    pairs: tl.tensor,
    span: tl.tensor,
    experts: tl.tensor,
    BINS: tl.constexpr,
) -> None:
    tl.store(counts + tl.program_id(0) * BINS + tl.arange(0, BINS), _count(ids, pairs, span, experts, BINS))


@triton.jit(do_not_specialize=["pairs", "span", "experts"])
def moe_sort(
    ids: tl.tensor,
    counts: tl.tensor,  # of each program's span, or None if there is one program
    cursors: tl.tensor,
    totals: tl.tensor,
    order: tl.tensor,
    pairs: tl.tensor,
    span: tl.tensor,
    experts: tl.tensor,
    BINS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A counting sort. An expert's pairs come in any order, which changes no row's result."""
    _follow(EARLY)
    program, bins = tl.program_id(0), tl.arange(0, BINS)
    total, before = tl.zeros((BINS,), tl.int32), tl.zeros((BINS,), tl.int32)
    if counts is None:
        total = _count(ids, pairs, span, experts, BINS)
    else:
        for start in range(0, tl.num_programs(0), 16):
            others = start + tl.arange(0, 16)[:, None]
            theirs = tl.load(counts + others * BINS + bins[None, :], others < tl.num_programs(0), other=0)
            total += tl.sum(theirs, 0)
            before += tl.sum(tl.where(others < program, theirs, 0), 0)
    if program == 0:
        tl.store(totals + bins, total)
    cursors += program * BINS
    tl.store(cursors + bins, tl.cumsum(total, 0) - total + before)
    tl.debug_barrier()
    for start in range(0, span, CHUNK):
        pair = program * span + start + tl.arange(0, CHUNK)
        expert, routed = _experts_of(ids, pair, pairs, experts)
        tl.store(order + tl.atomic_add(cursors + expert, 1, routed, sem="relaxed"), pair, routed)


@triton.jit(do_not_specialize=["rows"])
def moe_quantise(
    x: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    LARGEST: tl.constexpr,
    ROWS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    _follow(EARLY)
    blocks = tl.cdiv(width, SCALED)
    block = tl.program_id(0) % blocks
    row = (tl.program_id(0) // blocks * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    columns = block * SCALED + tl.arange(0, SCALED)[None, :]
    places, inside = row[:, None] * width + columns, (row < rows)[:, None] & (columns < width)
    values = tl.load(x + places, inside, other=0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values), 1), 1e-30) / LARGEST
    values *= (1 / scale)[:, None]
    if _interpreted():  # its cast loses the carry into the exponent, so round to three bits first
        bits = values.to(tl.int32, bitcast=True)
        values = ((bits + 0x7FFFF + (bits >> 20 & 1)) & -0x100000).to(tl.float32, bitcast=True)
    tl.store(out + places, values.to(out.dtype.element_ty), inside)
    tl.store(scales + row * blocks + block, scale, row < rows)


@triton.jit
def _block(
    source: tl.tensor, row: tl.tensor, start: tl.tensor, inside: tl.tensor, step: tl.tensor, TMA: tl.constexpr
) -> tl.tensor:
    """An operand's block from `start` along k. `source` is a descriptor, or the first block's pointers."""
    return source.load([row, start]) if TMA else tl.load(source + start * step, inside, other=0.0)


@triton.jit(do_not_specialize=["top_k"])
def moe_product(
    a: tl.tensor,
    weight: tl.tensor,
    a_scale: tl.tensor,
    weight_scale: tl.tensor,
    out: tl.tensor,
    order: tl.tensor,
    totals: tl.tensor,
    top_k: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    stride_e: tl.tensor,
    stride_n: tl.tensor,
    stride_k: tl.tensor,
    GATED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BINS: tl.constexpr,
    ALIGN: tl.constexpr,  # divides the sizes and the outer strides; Triton itself tests only for 16
    ONE_SCALE: tl.constexpr,  # a tile's weights lie in one row of their scales
    TMA: tl.constexpr,  # the weight is a descriptor, and unless GATED so is `a`
    EARLY: tl.constexpr,
) -> None:
    """One tile of one expert's rows. Programs beyond the last tile do nothing.

    With GATED it gathers the tokens, and writes `silu(gate) * up` in sorted order. Otherwise it reads those
    rows, and writes each to its pair's place.
    """
    if EARLY and not _interpreted():
        gdc_wait()
    n, k = n // ALIGN * ALIGN, k // ALIGN * ALIGN
    stride_e, stride_n = stride_e // ALIGN * ALIGN, stride_n // ALIGN * ALIGN
    bins, across = tl.arange(0, BINS), tl.cdiv(n, BLOCK_N)
    counts = tl.load(totals + bins)
    tiles = tl.cdiv(counts, BLOCK_M)
    earlier = tl.cumsum(tiles, 0) <= tl.program_id(0) // across
    expert = tl.sum(earlier.to(tl.int32))
    if expert == BINS:
        return
    count, first = tl.load(totals + expert), tl.sum(tl.where(earlier, counts, 0))
    tile = tl.program_id(0) - tl.sum(tl.where(earlier, tiles, 0)) * across
    BAND: tl.constexpr = BAND_ROWS // BLOCK_M
    top, tile = tile // (BAND * across) * BAND, tile % (BAND * across)
    height = tl.minimum(tl.cdiv(count, BLOCK_M) - top, BAND)
    row, column = first + (top + tile % height) * BLOCK_M, tile // height * BLOCK_N

    rows, columns, depths = row + tl.arange(0, BLOCK_M), column + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K)
    has_row, has_column = rows < first + count, columns < n
    pair = tl.load(order + rows, has_row, other=0)
    sources, targets = (pair // top_k, rows) if GATED else (rows, pair)
    A_TMA: tl.constexpr = TMA and not GATED
    if not A_TMA:
        a += sources.to(tl.int64)[:, None] * k + depths[None, :]
    weight_rows = 2 * n if GATED else n
    up = weight
    if not TMA:
        stride_k = tl.cast(stride_k, tl.int64)
        weight += expert.to(tl.int64) * stride_e + columns.to(tl.int64)[:, None] * stride_n
        weight += depths[None, :] * stride_k
        up = weight + tl.cast(n, tl.int64) * stride_n
    steps = tl.cdiv(k, BLOCK_K)
    if a_scale is not None:
        a_scale += tl.where(has_row, sources, 0).to(tl.int64)[:, None] * steps
        own = column if ONE_SCALE else tl.minimum(columns, n - 1)[None, :]
        weight_scale += expert * tl.cdiv(weight_rows, SCALED) * steps
        weight_scale, up_scale = (
            weight_scale + own // SCALED * steps,
            weight_scale + (weight_rows - n + own) // SCALED * steps,
        )
        scales = tl.load(a_scale), tl.load(weight_scale), tl.load(up_scale)

    total, gated = tl.zeros((BLOCK_M, BLOCK_N), tl.float32), tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    tl.assume(steps > 0)  # or else ptxas waits after every matrix instruction
    for step in range(steps):
        start, place = step * BLOCK_K, expert * weight_rows + column
        within = (depths < k - start)[None, :]
        left = _block(a, row, start, has_row[:, None] & within, 1, A_TMA)
        right = _block(weight, place, start, has_column[:, None] & within, stride_k, TMA)
        if GATED:
            second = _block(up, place + n, start, has_column[:, None] & within, stride_k, TMA)
        if a_scale is None:
            total = tl.dot(left, right.T, total)
            if GATED:
                gated = tl.dot(left, second.T, gated)
        else:
            ahead = tl.minimum(step + 1, steps - 1)  # Triton pipelines only a product's operands
            later = tl.load(a_scale + ahead), tl.load(weight_scale + ahead), tl.load(up_scale + ahead)
            total += tl.dot(left, right.T) * (scales[0] * scales[1])
            if GATED:
                gated += tl.dot(left, second.T) * (scales[0] * scales[2])
            scales = later
    if EARLY and not _interpreted():
        gdc_launch_dependents()
    if GATED:
        total = total * tl.sigmoid(total) * gated
    places = out + targets.to(tl.int64)[:, None] * n + columns[None, :]
    tl.store(places, total.to(out.dtype.element_ty), has_row[:, None] & has_column[None, :])


@triton.jit(do_not_specialize=["experts", "top_k"])
def moe_sum(
    results: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    hidden: tl.tensor,
    experts: tl.tensor,
    top_k: tl.tensor,
    CHOICES: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """The weighted sum of a token's results, for a stretch of its row."""
    if EARLY and not _interpreted():
        gdc_wait()
    stretches = tl.cdiv(hidden, BLOCK)
    token = (tl.program_id(0) // stretches).to(tl.int64)
    columns = tl.program_id(0) % stretches * BLOCK + tl.arange(0, BLOCK)
    pair = token * top_k + tl.arange(0, CHOICES)[:, None]
    _, routed = _experts_of(ids, pair, (token + 1) * top_k, experts)
    parts = tl.load(
        results + pair * hidden + columns[None, :], routed & (columns < hidden)[None, :], other=0.0
    )
    total = tl.sum(parts.to(tl.float32) * tl.load(weights + pair, routed, other=0.0).to(tl.float32), 0)
    tl.store(out + token * hidden + columns, total.to(out.dtype.element_ty), columns < hidden)
