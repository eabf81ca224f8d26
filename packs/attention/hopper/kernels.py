"""Warp-specialised prefill for Hopper, in which the softmax overlaps the matrix instructions.

Each warp group computes 64 rows of a tile. Three more warps only copy: one the keys, one the values, and one
the queries in and the results out. They meet at rings in shared memory. A ring is its buffers and, for each
slot, a barrier `full` that a load completes and a barrier `free` that its readers complete.

A step starts its own logits and the last step's weighted values, and does its softmax while the second
product runs. A head has one or two parts, each a power of two wide, so whatever spans a head is a tuple.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ..prefill import SIZES, _turns, paired
from ..softmax import FP32_MAX, rescale, rounded, seen_by, share, steps_between

ROWS = gl.constexpr(64)  # of a warp group

# Triton has renamed these since 3.6.
_tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
_tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
_sync_warp_group = getattr(gl, "barrier", None) or gl.thread_barrier


@gluon.constexpr_function
def _layout(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, columns, 16])


@gluon.jit
def _parts(first: tma.tensor_descriptor, rest: tma.tensor_descriptor) -> gl.tuple:
    return (first,) if rest is None else (first, rest)


@gluon.jit
def _barriers(SLOTS: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(SLOTS):
        mbarrier.init(barriers.index(slot), ARRIVALS)
    return barriers


@gluon.jit
def _buffers(part: tma.tensor_descriptor, SLOTS: gl.constexpr) -> gl.shared_memory_descriptor:
    SHAPE: gl.constexpr = [SLOTS, 1, 1, part.block_shape[2], part.block_shape[3]]
    return gl.allocate_shared_memory(part.dtype, SHAPE, part.layout)


@gluon.jit
def _ring(parts: gl.tuple, SLOTS: gl.constexpr, READERS: gl.constexpr) -> gl.tuple:
    ring = [_buffers(part, SLOTS) for part in parts], _barriers(SLOTS, 1), _barriers(SLOTS, READERS)
    fence_async_shared()
    _sync_warp_group()
    return ring


@gluon.jit
def _after(at: gl.tuple, ring: gl.tuple) -> gl.tuple:
    """The next slot of a ring, and the phase of its barriers, which flips with each lap."""
    slot, phase = at
    wraps = slot == ring[1].shape[0] - 1
    return gl.where(wraps, 0, slot + 1), gl.where(wraps, phase ^ 1, phase)


@gluon.jit
def _tile(turn: gl.tensor, sizes: gl.tuple, BLOCK_M: gl.constexpr) -> gl.tuple:
    """The sequence, head and first row of this program's tile of that turn."""
    batch, heads, _, seqlen_q, _, causal, _ = sizes
    sequence, head, tile = paired(turn, batch, heads, gl.cdiv(seqlen_q, BLOCK_M), causal)
    return sequence, head, tile * BLOCK_M


@gluon.jit
def _span(top: gl.tensor, sizes: gl.tuple, BLOCK_M: gl.constexpr, BLOCK_N: gl.constexpr) -> gl.tuple:
    """A tile's first key, and its number of steps."""
    _, _, _, seqlen_q, seqlen_k, causal, window = sizes
    begin, _ = seen_by(top, seqlen_k, causal, window)
    _, end = seen_by(gl.minimum(top + BLOCK_M, seqlen_q) - 1, seqlen_k, causal, window)
    return begin, steps_between(begin, end, BLOCK_N)


@gluon.jit
def _load(
    parts: gl.tuple, ring: gl.tuple, slot: gl.tensor, sequence: gl.tensor, head: gl.tensor, row: gl.tensor
) -> None:
    buffers, full, _ = ring
    BYTES: gl.constexpr = parts[0].block_type.nbytes + (len(parts) - 1) * parts[-1].block_type.nbytes
    mbarrier.expect(full.index(slot), BYTES)
    for i in gl.static_range(len(parts)):
        corner = [sequence, head, row, i * parts[0].block_shape[3]]
        _tma_load(parts[i], corner, full.index(slot), buffers[i].index(slot))


@gluon.jit
def _copy_steps(
    parts: gl.tuple, ring: gl.tuple, turns: gl.tensor, sizes: gl.tuple, BLOCK_M: gl.constexpr
) -> None:
    """Loads each step's keys, or its values."""
    _, _, free = ring
    _, _, group, _, _, _, _ = sizes
    BLOCK_N: gl.constexpr = parts[0].block_shape[2]
    slot, phase = gl.to_tensor(0), gl.to_tensor(1)  # a new barrier's phase 1 counts as complete
    for turn in range(turns):
        sequence, head, top = _tile(turn, sizes, BLOCK_M)
        begin, steps = _span(top, sizes, BLOCK_M, BLOCK_N)
        for step in range(steps):
            mbarrier.wait(free.index(slot), phase)
            _load(parts, ring, slot, sequence, head // group, begin + step * BLOCK_N)
            slot, phase = _after((slot, phase), ring)


@gluon.jit
def _copy_rows(
    q: gl.tuple, out: gl.tuple, ring: gl.tuple, turns: gl.tensor, sizes: gl.tuple, BLOCK_M: gl.constexpr
) -> None:
    """A warp group leaves its result where its queries were. Once that is stored, others take its place."""
    buffers, full, free = ring
    GROUPS: gl.constexpr = BLOCK_M // ROWS
    Q_STAGES: gl.constexpr = free.shape[0] // GROUPS
    mbarrier.wait(full.index(0), 0)  # so that the first keys do not queue behind later queries
    for turn in range(1, turns + Q_STAGES):
        new_sequence, new_head, new_top = _tile(gl.minimum(turn, turns - 1), sizes, BLOCK_M)
        for group in range(GROUPS):
            slot = turn % Q_STAGES * GROUPS + group
            if turn >= Q_STAGES:
                sequence, head, top = _tile(turn - Q_STAGES, sizes, BLOCK_M)
                mbarrier.wait(free.index(slot), (turn // Q_STAGES - 1) & 1)
                for i in gl.static_range(len(out)):
                    corner = [sequence, head, top + group * ROWS, i * out[0].block_shape[3]]
                    _tma_store(out[i], corner, buffers[i].index(slot))
                tma.store_wait(0)
            if turn < turns:
                _load(q, ring, slot, new_sequence, new_head, new_top + group * ROWS)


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
def _wait_full(ring: gl.tuple, at: gl.tuple) -> None:
    mbarrier.wait(ring[1].index(at[0]), at[1])


@gluon.jit
def _release(ring: gl.tuple, at: gl.tuple) -> None:
    mbarrier.arrive(ring[2].index(at[0]))


@gluon.jit
def _matrices(ring: gl.tuple, at: gl.tuple) -> gl.tuple:
    return [buffers.index(at[0]).reshape([buffers.shape[3], buffers.shape[4]]) for buffers in ring[0]]


@gluon.jit
def _start_logits(queries: gl.tuple, ring: gl.tuple, at: gl.tuple) -> gl.tensor:
    keys = _matrices(ring, at)
    BLOCK_N: gl.constexpr = keys[0].shape[0]
    logits = gl.full([ROWS, BLOCK_N], 0, gl.float32, _layout(BLOCK_N))
    for i in gl.static_range(len(queries)):
        logits = warpgroup_mma(queries[i], keys[i].permute([1, 0]), logits, use_acc=i > 0, is_async=True)
    return logits


@gluon.jit
def _start_values(weights: gl.tensor, weighted: gl.tuple, ring: gl.tuple, at: gl.tuple) -> gl.tuple:
    _wait_full(ring, at)
    values = _matrices(ring, at)
    started: gl.tuple = ()
    for i in gl.static_range(len(weighted)):
        operand = gl.convert_layout(weights, gl.DotOperandLayout(0, weighted[i].type.layout, 2), True)
        started += (warpgroup_mma(operand, values[i], weighted[i], is_async=True),)
    return started


@gluon.jit
def _end_values(started: gl.tuple, ring: gl.tuple, at: gl.tuple) -> gl.tuple:
    # This passes at once, but it is a branch. Without one, ptxas moves the next wait above the softmax.
    _wait_full(ring, at)
    weighted = warpgroup_mma_wait(0, deps=started)
    _release(ring, at)
    return weighted if len(started) > 1 else (weighted,)


@gluon.jit
def _own_sums(weights: gl.tensor) -> gl.tensor:
    """Four threads share a row, in runs of two columns. Their sums are not added until the tile ends."""
    return gl.sum(gl.sum(weights.reshape([ROWS, weights.shape[1] // 8, 4, 2]), 3), 1)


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
    _, _, _, _, seqlen_k, causal, window = sizes
    LAYOUT: gl.constexpr = logits.type.layout
    if not FUSED:
        logits, scale = logits * scale, 1.0
    _, inner_end = seen_by(top, seqlen_k, causal, window)
    inner_begin, _ = seen_by(top + ROWS - 1, seqlen_k, causal, window)
    if (start < inner_begin) | (start + logits.shape[1] > inner_end):
        begins, ends = seen_by(top + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT)), seqlen_k, causal, window)
        columns = gl.arange(0, logits.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
        fixed, own = columns & ~6, columns & 6  # only two bits of a column differ between threads
        logits = gl.where(fixed < (ends - start)[:, None] - own, logits, float("-inf"))
        if start < inner_begin:
            logits = gl.where(fixed >= (begins - start)[:, None] - own, logits, float("-inf"))
    new_peak = gl.maximum(peak, gl.max(logits, 1))
    factor, offset, shrink = rescale(peak, new_peak, scale)
    weights = gl.exp2(logits * factor[:, None] - offset[:, None])
    return weights, shrink, new_peak, _times(total, shrink) + _own_sums(weights)


@gluon.jit
def _times(part: gl.tensor, by_row: gl.tensor) -> gl.tensor:
    return part * gl.convert_layout(by_row, gl.SliceLayout(1, part.type.layout), True)[:, None]


@gluon.jit
def _no_values(buffers: gl.shared_memory_descriptor) -> gl.tensor:
    return gl.full([ROWS, buffers.shape[4]], 0, gl.float32, _layout(buffers.shape[4]))


@gluon.jit
def _leave_result(weighted: gl.tuple, shares: gl.tensor, ring: gl.tuple, at: gl.tuple) -> None:
    results = _matrices(ring, at)
    for i in gl.static_range(len(results)):
        results[i].store(rounded(_times(weighted[i], shares), results[i].dtype))
    fence_async_shared()
    _sync_warp_group()  # one thread arrives for all
    _release(ring, at)


@gluon.jit
def _compute(
    shared: gl.tuple,
    sinks: gl.tensor,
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
    no_peak = gl.full([ROWS], -FP32_MAX, gl.float32, gl.SliceLayout(1, _layout(BLOCK_N)))
    no_total = gl.zeros_like(_own_sums(gl.full([ROWS, BLOCK_N], 0, gl.float32, _layout(BLOCK_N))))
    if NEXT == 0:
        _let_issue(NEXT, PING_PONG)

    q_at, k_at = (gl.to_tensor(GROUP), gl.to_tensor(0)), (gl.to_tensor(0), gl.to_tensor(0))
    head, top = _tile(0, sizes, BLOCK_M)[1:]
    next_head, next_top = _tile(gl.minimum(1, turns - 1), sizes, BLOCK_M)[1:]
    begin = _span(top, sizes, BLOCK_M, BLOCK_N)[0]
    _wait_full(q_ring, q_at)
    _wait_full(k_ring, k_at)
    logits = warpgroup_mma_wait(0, deps=[_start_logits(_matrices(q_ring, q_at), k_ring, k_at)])
    _release(k_ring, k_at)
    exact, _, peak, total = _weigh(logits, no_peak, no_total, top + GROUP * ROWS, begin, sizes, scale, FUSED)
    weights = exact.to(DTYPE)

    for turn in range(1, turns + 1):  # of the next tile
        # Triton 3.6 takes a carried value that only bounds an inner loop for dead, and keeps its first value.
        steps = _span(top, sizes, BLOCK_M, BLOCK_N)[1]
        weighted = [_no_values(buffers) for buffers in v_ring[0]]
        queries = _matrices(q_ring, q_at)
        if Q_IN_REGISTERS:  # which spares shared memory's bandwidth
            queries = [each.load(gl.DotOperandLayout(0, _layout(BLOCK_N), 2)) for each in queries]
        for step in range(1, steps):
            v_at, k_at = k_at, _after(k_at, k_ring)
            _wait_full(k_ring, k_at)
            _wait_to_issue(GROUP, PING_PONG)
            pending = _start_logits(queries, k_ring, k_at)
            started = _start_values(weights, weighted, v_ring, v_at)
            _let_issue(NEXT, PING_PONG)
            logits = warpgroup_mma_wait(PARTS, deps=[pending])
            _release(k_ring, k_at)
            exact, shrink, peak, total = _weigh(
                logits, peak, total, top + GROUP * ROWS, begin + step * BLOCK_N, sizes, scale, FUSED
            )
            weighted = [_times(part, shrink) for part in _end_values(started, v_ring, v_at)]
            weights = exact.to(DTYPE)

        v_at, k_at, out_at = k_at, _after(k_at, k_ring), q_at
        sums = gl.convert_layout(gl.sum(total, 1), peak.type.layout, True)
        shares = share(peak, sums, scale if FUSED else 1.0, sinks, gl.cast(head, gl.int64) * sinks_stride)
        if Q_STAGES == 1:
            started = _start_values(weights, weighted, v_ring, v_at)
            _leave_result(_end_values(started, v_ring, v_at), shares, q_ring, out_at)
        if turn < turns:
            q_at = turn % Q_STAGES * GROUPS + GROUP, turn // Q_STAGES & 1
            head, top = next_head, next_top
            begin = _span(top, sizes, BLOCK_M, BLOCK_N)[0]
            _wait_full(q_ring, q_at)
            _wait_full(k_ring, k_at)
            _wait_to_issue(GROUP, PING_PONG)
            pending = _start_logits(_matrices(q_ring, q_at), k_ring, k_at)
            if Q_STAGES > 1:
                started = _start_values(weights, weighted, v_ring, v_at)
            _let_issue(NEXT, PING_PONG)
            logits = warpgroup_mma_wait(PARTS if Q_STAGES > 1 else 0, deps=[pending])
            _release(k_ring, k_at)
            exact, _, peak, total = _weigh(
                logits, no_peak, no_total, top + GROUP * ROWS, begin, sizes, scale, FUSED
            )
            # A tile early, so that the softmax hides its divisions.
            next_head, next_top = _tile(gl.minimum(turn + 1, turns - 1), sizes, BLOCK_M)[1:]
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
    sequence, head, top = _tile(0, sizes, BLOCK_M)
    q_ring = _ring(qs, Q_STAGES * GROUPS, 1)
    for each in gl.static_range(GROUPS):  # before any keys, which would delay them
        _load(qs, q_ring, each, sequence, head, top + each * ROWS)
    k_ring, v_ring = _ring(ks, STAGES, GROUPS), _ring(vs, STAGES, GROUPS)
    turns = _turns(batch * heads * gl.cdiv(seqlen_q, BLOCK_M), True)
    shared = q_ring, k_ring, v_ring, turns, sizes, scale, sinks_stride
    # The first partition runs in the kernel's own four warps, with the registers that the others leave.
    if GROUPS == 2:
        gl.warp_specialize(
            [
                (_compute, (shared, sinks, 0, BLOCK_M, PING_PONG, Q_IN_REGISTERS, FUSED)),
                (_compute, (shared, sinks, 1, BLOCK_M, PING_PONG, Q_IN_REGISTERS, FUSED)),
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
                (_compute, (shared, sinks, 0, BLOCK_M, PING_PONG, Q_IN_REGISTERS, FUSED)),
                (_compute, (shared, sinks, 1, BLOCK_M, PING_PONG, Q_IN_REGISTERS, FUSED)),
                (_compute, (shared, sinks, 2, BLOCK_M, PING_PONG, Q_IN_REGISTERS, FUSED)),
                (_copy_rows, (qs, outs, q_ring, turns, sizes, BLOCK_M)),
                (_copy_steps, (ks, k_ring, turns, sizes, BLOCK_M)),
                (_copy_steps, (vs, v_ring, turns, sizes, BLOCK_M)),
            ],
            [4, 4, 1, 1, 1],
            [160, 160, 32, 32, 32],
        )
