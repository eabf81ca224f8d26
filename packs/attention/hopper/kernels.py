"""Warp-specialised prefill for Hopper, in which the softmax overlaps the matrix instructions.

Each warp group computes 64 rows of a tile. Three more warps only copy: one the keys, one the values, and one
the queries in and the results out. They meet at rings in shared memory.

A step starts its own logits and the last step's weighted values, and does its softmax while the second
product runs. A head has one or two parts, each a power of two wide, so whatever spans a head is a tuple.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from kernelpick.packs.rings import (
    ROWS,
    after,
    fill,
    fill_next,
    first_to_fill,
    first_to_read,
    make_ring,
    matrices,
    mma_layout,
    no_sums,
    release,
    sync_warp_group,
    tma_store,
    wait_free,
    wait_full,
)

from ..prefill import SIZES, _turns, paired
from ..softmax import FP32_MAX, rescale, rounded, seen_by, share, steps_between, store_lse


@gluon.jit
def _parts(first: tma.tensor_descriptor, rest: tma.tensor_descriptor) -> gl.tuple:
    return (first,) if rest is None else (first, rest)


@gluon.jit
def tile_of(turn: gl.tensor, sizes: gl.tuple, BLOCK_M: gl.constexpr) -> gl.tuple:
    """The sequence, head and first row of this program's tile of that turn."""
    batch, heads, _, seqlen_q, _, causal, _ = sizes
    sequence, head, tile = paired(turn, batch, heads, gl.cdiv(seqlen_q, BLOCK_M), causal)
    return sequence, head, tile * BLOCK_M


@gluon.jit
def keys_seen(top: gl.tensor, sizes: gl.tuple, BLOCK_M: gl.constexpr, BLOCK_N: gl.constexpr) -> gl.tuple:
    """A tile's first key, and its number of steps."""
    _, _, _, seqlen_q, seqlen_k, causal, window = sizes
    begin, _ = seen_by(top, seqlen_k, causal, window)
    _, end = seen_by(gl.minimum(top + BLOCK_M, seqlen_q) - 1, seqlen_k, causal, window)
    return begin, steps_between(begin, end, BLOCK_N)


@gluon.jit
def _corners(parts: gl.tuple, sequence: gl.tensor, head: gl.tensor, row: gl.tensor) -> gl.tuple:
    return (sequence, head, row, 0), (sequence, head, row, gl.to_tensor(parts[0].block_shape[3]))


@gluon.jit
def _copy_steps(
    parts: gl.tuple, ring: gl.tuple, turns: gl.tensor, sizes: gl.tuple, BLOCK_M: gl.constexpr
) -> None:
    """Loads each step's keys, or its values."""
    _, _, group, _, _, _, _ = sizes
    BLOCK_N: gl.constexpr = parts[0].block_shape[2]
    at = first_to_fill()
    for turn in range(turns):
        sequence, head, top = tile_of(turn, sizes, BLOCK_M)
        begin, steps = keys_seen(top, sizes, BLOCK_M, BLOCK_N)
        for step in range(steps):
            at = fill_next(ring, at, parts, _corners(parts, sequence, head // group, begin + step * BLOCK_N))


@gluon.jit
def _copy_rows(
    q: gl.tuple, out: gl.tuple, ring: gl.tuple, turns: gl.tensor, sizes: gl.tuple, BLOCK_M: gl.constexpr
) -> None:
    """A warp group leaves its result where its queries were. Once that is stored, others take its place."""
    buffers, _, free = ring
    GROUPS: gl.constexpr = BLOCK_M // ROWS
    Q_STAGES: gl.constexpr = free.shape[0] // GROUPS
    wait_full(ring, first_to_read())  # so that the first keys do not queue behind later queries
    for turn in range(1, turns + Q_STAGES):
        new_sequence, new_head, new_top = tile_of(gl.minimum(turn, turns - 1), sizes, BLOCK_M)
        for group in range(GROUPS):
            slot = turn % Q_STAGES * GROUPS + group
            if turn >= Q_STAGES:
                sequence, head, top = tile_of(turn - Q_STAGES, sizes, BLOCK_M)
                wait_free(ring, (slot, (turn // Q_STAGES - 1) & 1))
                corners = _corners(out, sequence, head, top + group * ROWS)
                for i in gl.static_range(len(out)):
                    tma_store(out[i], corners[i], buffers[i].index(slot))
                tma.store_wait(0)
            if turn < turns:
                fill(ring, slot, q, _corners(q, new_sequence, new_head, new_top + group * ROWS))


@gluon.constexpr_function
def _named_barrier(instruction: str, group: int) -> str:
    return f"bar.{instruction} {13 + group}, 256;"  # Triton numbers its own from 0


@gluon.jit
def _wait_to_issue(GROUP: gl.constexpr, PING_PONG: gl.constexpr) -> None:
    """Warp groups issue their products in rotation, so that one's softmax falls during the others'."""
    if PING_PONG:
        gl.inline_asm_elementwise(_named_barrier("sync", GROUP), "=r", [], gl.int32, False, 1)


@gluon.jit
def _let_issue(GROUP: gl.constexpr, PING_PONG: gl.constexpr) -> None:
    if PING_PONG:
        gl.inline_asm_elementwise(_named_barrier("arrive", GROUP), "=r", [], gl.int32, False, 1)


@gluon.jit
def _start_logits(queries: gl.tuple, ring: gl.tuple, at: gl.tuple) -> gl.tensor:
    keys = matrices(ring, at)
    BLOCK_N: gl.constexpr = keys[0].shape[0]
    logits = no_sums(BLOCK_N)
    for i in gl.static_range(len(queries)):
        logits = warpgroup_mma(queries[i], keys[i].permute([1, 0]), logits, use_acc=i > 0, is_async=True)
    return logits


@gluon.jit
def _start_values(weights: gl.tensor, weighted: gl.tuple, ring: gl.tuple, at: gl.tuple) -> gl.tuple:
    wait_full(ring, at)
    values = matrices(ring, at)
    started: gl.tuple = ()
    for i in gl.static_range(len(weighted)):
        operand = gl.convert_layout(weights, gl.DotOperandLayout(0, weighted[i].type.layout, 2), True)
        started += (warpgroup_mma(operand, values[i], weighted[i], is_async=True),)
    return started


@gluon.jit
def _end_values(started: gl.tuple, ring: gl.tuple, at: gl.tuple) -> gl.tuple:
    # This passes at once, but it is a branch. Without one, ptxas moves the next wait above the softmax.
    wait_full(ring, at)
    weighted = warpgroup_mma_wait(0, deps=started)
    release(ring, at)
    return weighted if len(started) > 1 else (weighted,)


@gluon.jit
def _own_sums(weights: gl.tensor) -> gl.tensor:
    """Four threads share a row, in runs of two columns. Their sums are not added until the tile ends."""
    return gl.sum(gl.sum(weights.reshape([ROWS, weights.shape[1] // 8, 4, 2]), 3), 1)


@gluon.jit
def visible(logits: gl.tensor, top: gl.tensor, start: gl.tensor, sizes: gl.tuple) -> gl.tensor:
    """The logits of the rows from `top` and the keys from `start`, with minus infinity for those not seen."""
    _, _, _, _, seqlen_k, causal, window = sizes
    LAYOUT: gl.constexpr = logits.type.layout
    _, inner_end = seen_by(top, seqlen_k, causal, window)
    inner_begin, _ = seen_by(top + ROWS - 1, seqlen_k, causal, window)
    if (start < inner_begin) | (start + logits.shape[1] > inner_end):
        begins, ends = seen_by(top + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT)), seqlen_k, causal, window)
        columns = gl.arange(0, logits.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
        fixed, own = columns & ~6, columns & 6  # only two bits of a column differ between threads
        logits = gl.where(fixed < (ends - start)[:, None] - own, logits, float("-inf"))
        if start < inner_begin:
            logits = gl.where(fixed >= (begins - start)[:, None] - own, logits, float("-inf"))
    return logits


@gluon.jit
def _weigh(
    logits: gl.tensor,
    peak: gl.tensor,
    total: gl.tensor,
    top: gl.tensor,
    start: gl.tensor,
    sizes: gl.tuple,
    scale: gl.tensor,
    FUSED: gl.constexpr,
) -> gl.tuple:
    """As `softmax.weigh`, for the rows from `top` and the keys from `start`."""
    if not FUSED:
        logits, scale = logits * scale, 1.0
    logits = visible(logits, top, start, sizes)
    new_peak = gl.maximum(peak, gl.max(logits, 1))
    factor, offset, shrink = rescale(peak, new_peak, scale)
    weights = gl.exp2(logits * factor[:, None] - offset[:, None])
    return weights, shrink, new_peak, _times(total, shrink) + _own_sums(weights)


@gluon.jit
def _times(part: gl.tensor, by_row: gl.tensor) -> gl.tensor:
    return part * gl.convert_layout(by_row, gl.SliceLayout(1, part.type.layout), True)[:, None]


@gluon.jit
def _leave_result(weighted: gl.tuple, shares: gl.tensor, ring: gl.tuple, at: gl.tuple) -> None:
    results = matrices(ring, at)
    for i in gl.static_range(len(results)):
        results[i].store(rounded(_times(weighted[i], shares), results[i].dtype))
    fence_async_shared()
    sync_warp_group()  # one thread arrives for all
    release(ring, at)


@gluon.jit
def _compute(
    shared: gl.tuple,
    sinks: gl.tensor,
    lse: gl.tensor,
    GROUP: gl.constexpr,
    BLOCK_M: gl.constexpr,
    PING_PONG: gl.constexpr,
    Q_IN_REGISTERS: gl.constexpr,
    FUSED: gl.constexpr,
) -> None:
    """With two stages of queries, a tile's first logits start beside the last values of the tile before."""
    q_ring, k_ring, v_ring, turns, sizes, scale, sinks_stride = shared
    GROUPS: gl.constexpr = BLOCK_M // ROWS
    NEXT: gl.constexpr = (GROUP + 1) % GROUPS
    Q_STAGES: gl.constexpr = q_ring[1].shape[0] // GROUPS
    PARTS: gl.constexpr = len(k_ring[0])  # each is one product to wait for
    BLOCK_N: gl.constexpr = k_ring[0][0].shape[3]
    DTYPE: gl.constexpr = k_ring[0][0].dtype
    no_peak = gl.full([ROWS], -FP32_MAX, gl.float32, gl.SliceLayout(1, mma_layout(BLOCK_N)))
    no_total = gl.zeros_like(_own_sums(no_sums(BLOCK_N)))
    if NEXT == 0:
        _let_issue(NEXT, PING_PONG)

    q_at, k_at = (gl.to_tensor(GROUP), gl.to_tensor(0)), first_to_read()
    sequence, head, top = tile_of(0, sizes, BLOCK_M)
    following = tile_of(gl.minimum(1, turns - 1), sizes, BLOCK_M)
    begin = keys_seen(top, sizes, BLOCK_M, BLOCK_N)[0]
    wait_full(q_ring, q_at)
    wait_full(k_ring, k_at)
    logits = warpgroup_mma_wait(0, deps=[_start_logits(matrices(q_ring, q_at), k_ring, k_at)])
    release(k_ring, k_at)
    exact, _, peak, total = _weigh(logits, no_peak, no_total, top + GROUP * ROWS, begin, sizes, scale, FUSED)
    weights = exact.to(DTYPE)

    for turn in range(1, turns + 1):  # of the next tile
        # Triton 3.6 takes a carried value that only bounds an inner loop for dead, and keeps its first value.
        steps = keys_seen(top, sizes, BLOCK_M, BLOCK_N)[1]
        weighted = [no_sums(buffers.shape[4]) for buffers in v_ring[0]]
        queries = matrices(q_ring, q_at)
        if Q_IN_REGISTERS:  # which spares shared memory's bandwidth
            queries = [each.load(gl.DotOperandLayout(0, mma_layout(BLOCK_N), 2)) for each in queries]
        for step in range(1, steps):
            v_at, k_at = k_at, after(k_ring, k_at)
            wait_full(k_ring, k_at)
            _wait_to_issue(GROUP, PING_PONG)
            pending = _start_logits(queries, k_ring, k_at)
            started = _start_values(weights, weighted, v_ring, v_at)
            _let_issue(NEXT, PING_PONG)
            logits = warpgroup_mma_wait(PARTS, deps=[pending])
            release(k_ring, k_at)
            exact, shrink, peak, total = _weigh(
                logits, peak, total, top + GROUP * ROWS, begin + step * BLOCK_N, sizes, scale, FUSED
            )
            weighted = [_times(part, shrink) for part in _end_values(started, v_ring, v_at)]
            weights = exact.to(DTYPE)

        v_at, k_at, out_at = k_at, after(k_ring, k_at), q_at
        sums = gl.convert_layout(gl.sum(total, 1), peak.type.layout, True)
        shares = share(peak, sums, scale if FUSED else 1.0, sinks, gl.cast(head, gl.int64) * sinks_stride)
        if lse is not None:
            heads, seqlen_q = sizes[1], sizes[3]
            rows = top + GROUP * ROWS + gl.arange(0, ROWS, peak.type.layout)
            own_rows = (sequence * heads + head) * seqlen_q + rows
            store_lse(lse, own_rows, rows < seqlen_q, peak, sums, scale if FUSED else 1.0)
        if Q_STAGES == 1:
            started = _start_values(weights, weighted, v_ring, v_at)
            _leave_result(_end_values(started, v_ring, v_at), shares, q_ring, out_at)
        if turn < turns:
            q_at = turn % Q_STAGES * GROUPS + GROUP, turn // Q_STAGES & 1
            sequence, head, top = following
            begin = keys_seen(top, sizes, BLOCK_M, BLOCK_N)[0]
            wait_full(q_ring, q_at)
            wait_full(k_ring, k_at)
            _wait_to_issue(GROUP, PING_PONG)
            pending = _start_logits(matrices(q_ring, q_at), k_ring, k_at)
            if Q_STAGES > 1:
                started = _start_values(weights, weighted, v_ring, v_at)
            _let_issue(NEXT, PING_PONG)
            logits = warpgroup_mma_wait(PARTS if Q_STAGES > 1 else 0, deps=[pending])
            release(k_ring, k_at)
            exact, _, peak, total = _weigh(
                logits, no_peak, no_total, top + GROUP * ROWS, begin, sizes, scale, FUSED
            )
            # A tile early, so that the softmax hides its divisions.
            following = tile_of(gl.minimum(turn + 1, turns - 1), sizes, BLOCK_M)
            if Q_STAGES > 1:
                _leave_result(_end_values(started, v_ring, v_at), shares, q_ring, out_at)
            weights = exact.to(DTYPE)
        elif Q_STAGES > 1:
            started = _start_values(weights, weighted, v_ring, v_at)
            _leave_result(_end_values(started, v_ring, v_at), shares, q_ring, out_at)


@gluon.jit(do_not_specialize=SIZES)
def prefill(
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    out: tma.tensor_descriptor,
    q_rest: tma.tensor_descriptor,
    k_rest: tma.tensor_descriptor,
    v_rest: tma.tensor_descriptor,
    out_rest: tma.tensor_descriptor,
    sinks: gl.tensor,
    lse: gl.tensor,
    batch: gl.tensor,
    heads: gl.tensor,
    group: gl.tensor,
    seqlen_q: gl.tensor,
    seqlen_k: gl.tensor,
    causal: gl.tensor,
    window: gl.tensor,
    scale: gl.tensor,
    sinks_stride: gl.tensor,
    BLOCK_M: gl.constexpr,
    STAGES: gl.constexpr,
    Q_STAGES: gl.constexpr,
    PING_PONG: gl.constexpr,
    Q_IN_REGISTERS: gl.constexpr,
    FUSED: gl.constexpr,
) -> None:
    """The descriptors `*_rest` are for the second part of a head, and None if it has one."""
    GROUPS: gl.constexpr = BLOCK_M // ROWS
    qs, ks, vs, outs = _parts(q, q_rest), _parts(k, k_rest), _parts(v, v_rest), _parts(out, out_rest)
    sizes = batch, heads, group, seqlen_q, seqlen_k, causal, window
    sequence, head, top = tile_of(0, sizes, BLOCK_M)
    q_ring = make_ring(qs, Q_STAGES * GROUPS, 1)
    for each in gl.static_range(GROUPS):  # before any keys, which would delay them
        fill(q_ring, each, qs, _corners(qs, sequence, head, top + each * ROWS))
    k_ring, v_ring = make_ring(ks, STAGES, GROUPS), make_ring(vs, STAGES, GROUPS)
    turns = _turns(batch * heads * gl.cdiv(seqlen_q, BLOCK_M), True)
    shared = q_ring, k_ring, v_ring, turns, sizes, scale, sinks_stride
    # The first partition runs in the kernel's own four warps, with the registers that the others leave.
    if GROUPS == 2:
        gl.warp_specialize(
            [
                (_compute, (shared, sinks, lse, 0, BLOCK_M, PING_PONG, Q_IN_REGISTERS, FUSED)),
                (_compute, (shared, sinks, lse, 1, BLOCK_M, PING_PONG, Q_IN_REGISTERS, FUSED)),
                (_copy_rows, (qs, outs, q_ring, turns, sizes, BLOCK_M)),
                (_copy_steps, (ks, k_ring, turns, sizes, BLOCK_M)),
                (_copy_steps, (vs, v_ring, turns, sizes, BLOCK_M)),
            ],
            [4, 1, 1, 1],
            [232, 40, 40, 40],
        )
    else:
        gl.static_assert(GROUPS == 3, "a tile has 128 or 192 rows")
        gl.warp_specialize(
            [
                (_compute, (shared, sinks, lse, 0, BLOCK_M, PING_PONG, Q_IN_REGISTERS, FUSED)),
                (_compute, (shared, sinks, lse, 1, BLOCK_M, PING_PONG, Q_IN_REGISTERS, FUSED)),
                (_compute, (shared, sinks, lse, 2, BLOCK_M, PING_PONG, Q_IN_REGISTERS, FUSED)),
                (_copy_rows, (qs, outs, q_ring, turns, sizes, BLOCK_M)),
                (_copy_steps, (ks, k_ring, turns, sizes, BLOCK_M)),
                (_copy_steps, (vs, v_ring, turns, sizes, BLOCK_M)),
            ],
            [4, 4, 1, 1, 1],
            [160, 160, 32, 32, 32],
        )
