"""The gradients of attention in Gluon, for sm_90 and no mask. The two passes are those of `kernels.py`.

A program stays on its SM and takes tiles in turn. Each of two warp groups holds 64 rows of a tile, and they
never wait for each other, so one has the matrix unit while the other computes weights. One more warp loads
the steps. Another loads the held rows, and stores the results, which a group leaves in their place.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from kernelpick.packs.attention.hopper.kernels import keys_seen, tile_of, visible
from kernelpick.packs.attention.prefill import SIZES, _turns, paired
from kernelpick.packs.attention.softmax import LOG2_E, seen_by, steps_between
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

TILE = gl.constexpr(128)


@gluon.jit
def _held_at(turn: gl.tensor, group: gl.tensor) -> gl.tuple:
    """Each group has two slots, so that its next rows load while it works."""
    return turn % 2 * 2 + group, turn // 2 & 1


@gluon.jit
def _keys_tile(turn: gl.tensor, sizes: gl.tuple, splits: gl.tensor) -> gl.tuple:
    """As `tile_of`, with the heads of the results: a split's follow the last split's."""
    batch, heads, group, _, seqlen_k, causal, _ = sizes
    tiles = gl.cdiv(seqlen_k, TILE)
    sequence, head, tile = paired(turn, batch, splits * (heads // group), tiles, causal)
    return sequence, head, (tiles - 1 - tile) * TILE  # the first keys are seen most


@gluon.jit
def _copy_held(
    sources: gl.tuple, results: gl.tuple, ring: gl.tuple, turns: gl.tensor, sizes: gl.tuple, splits: gl.tensor
) -> None:
    """Of queries if `splits` is None, and otherwise of keys."""
    _, heads, group, _, _, _, _ = sizes
    for turn in range(-2, turns):
        if turn == -1:  # so that the first steps do not queue behind the second tile
            wait_full(ring, first_to_read())
        for own in range(2):
            slot, phase = _held_at(turn + 2, own)
            if turn >= 0:
                done = tile_of(turn, sizes, TILE) if splits is None else _keys_tile(turn, sizes, splits)
                wait_free(ring, (slot, phase ^ 1))
                for i in gl.static_range(len(results)):
                    tma_store(results[i], (done[0], done[1], done[2] + own * ROWS, 0), ring[0][i].index(slot))
                tma.store_wait(0)
            if turn + 2 < turns:
                if splits is None:
                    sequence, head, top = tile_of(turn + 2, sizes, TILE)
                else:
                    sequence, head, top = _keys_tile(turn + 2, sizes, splits)
                    head %= heads // group
                corner = sequence, head, top + own * ROWS, 0
                fill(ring, slot, sources, (corner, corner))


@gluon.jit
def _start_product(held: gl.tensor, stepped: gl.shared_memory_descriptor) -> gl.tensor:
    return warpgroup_mma(
        held, stepped.permute([1, 0]), no_sums(stepped.shape[0]), use_acc=False, is_async=True
    )


@gluon.jit
def _start_adding(total: gl.tensor, weights: gl.tensor, stepped: gl.shared_memory_descriptor) -> gl.tensor:
    operand = gl.convert_layout(weights.to(stepped.dtype), gl.DotOperandLayout(0, total.type.layout, 2), True)
    return warpgroup_mma(operand, stepped, total, is_async=True)


@gluon.jit
def _end_step(ring: gl.tuple, at: gl.tuple) -> gl.tuple:
    sync_warp_group()
    release(ring, at)
    return after(ring, at)


@gluon.jit
def _skip(ring: gl.tuple, at: gl.tuple, steps: gl.tensor) -> gl.tuple:
    """Those that only the other group needs, beside the diagonal."""
    for _ in range(steps):
        wait_full(ring, at)
        at = _end_step(ring, at)
    return at


@gluon.jit
def _leave_results(results: gl.tuple, ring: gl.tuple, at: gl.tuple) -> None:
    buffers = matrices(ring, at)
    for i in gl.static_range(len(results)):
        buffers[i].store(results[i].to(buffers[i].dtype))
    fence_async_shared()
    sync_warp_group()
    release(ring, at)


@gluon.jit
def _load_keys(
    sources: gl.tuple, out: tma.tensor_descriptor, ring: gl.tuple, turns: gl.tensor, sizes: gl.tuple
) -> None:
    """Before a tile's keys and values, one slot brings each group its rows of the forward pass's result."""
    _, _, group, _, _, _, _ = sizes
    STEP: gl.constexpr = out.block_shape[2]
    at = first_to_fill()
    for turn in range(turns):
        sequence, head, top = tile_of(turn, sizes, TILE)
        at = fill_next(ring, at, (out, out), ((sequence, head, top, 0), (sequence, head, top + ROWS, 0)))
        begin, steps = keys_seen(top, sizes, TILE, STEP)
        for step in range(steps):
            corner = sequence, head // group, begin + step * STEP, 0
            at = fill_next(ring, at, sources, (corner, corner))


@gluon.jit
def _sum_over_keys(shared: gl.tuple, GROUP: gl.constexpr) -> None:
    held_ring, ring, turns, sizes, lse, terms, padded, scale = shared
    _, heads, _, seqlen_q, seqlen_k, causal, window = sizes
    STEP: gl.constexpr = ring[0][0].shape[3]
    HEAD: gl.constexpr = ring[0][0].shape[4]
    BY_ROW: gl.constexpr = gl.SliceLayout(1, mma_layout(STEP))
    at = first_to_read()
    for turn in range(turns):
        sequence, head, top = tile_of(turn, sizes, TILE)
        begin, every = keys_seen(top, sizes, TILE, STEP)
        top, plane, held_at = top + GROUP * ROWS, sequence * heads + head, _held_at(turn, GROUP)
        end = seen_by(gl.minimum(top + ROWS, seqlen_q) - 1, seqlen_k, causal, window)[1]
        rows = top + gl.arange(0, ROWS, BY_ROW)
        own = lse + (plane * seqlen_q + gl.minimum(rows, seqlen_q - 1)) * 2
        peak, rest = gl.load(own), gl.load(own + 1)

        wait_full(held_ring, held_at)
        wait_full(ring, at)
        held, results = matrices(held_ring, held_at), matrices(ring, at)[GROUP].slice(0, ROWS)
        products = held[1].load(mma_layout(HEAD)).to(gl.float32) * results.load(mma_layout(HEAD)).to(
            gl.float32
        )
        mean = gl.convert_layout(gl.sum(products, 1), BY_ROW, True)
        at = _end_step(ring, at)
        # In registers they spare shared memory's bandwidth. If STEP were HEAD, ptxas would overwrite them.
        gl.static_assert(STEP != HEAD)
        queries, grads = [each.load(gl.DotOperandLayout(0, mma_layout(STEP), 2)) for each in held]
        offset = gl.where((rows >= seqlen_q) | (rest == float("-inf")), float("inf"), (peak + rest) * LOG2_E)
        gl.store(terms + plane * 3 * padded + rows, offset)
        gl.store(terms + (plane * 3 + 1) * padded + rows, mean)

        total, steps = no_sums(HEAD), steps_between(begin, end, STEP)
        gl.assume(steps > 0)
        for step in range(steps):
            wait_full(ring, at)
            keys, values = matrices(ring, at)
            first, second = _start_product(queries, keys), _start_product(grads, values)
            powers = warpgroup_mma_wait(1, deps=[first]) * (scale * LOG2_E) - offset[:, None]
            weights = gl.exp2(visible(powers, top, begin + step * STEP, sizes))
            wait_full(ring, at)  # over at once, but ptxas moves no wait above a branch
            for_logits = weights * (warpgroup_mma_wait(0, deps=[second]) - mean[:, None])
            total = warpgroup_mma_wait(0, deps=[_start_adding(total, for_logits, keys)])
            at = _end_step(ring, at)
        at = _skip(ring, at, every - steps)
        _leave_results((total * scale,), held_ring, held_at)


@gluon.jit(do_not_specialize=SIZES)
def for_queries(
    q: tma.tensor_descriptor, grad: tma.tensor_descriptor, grad_q: tma.tensor_descriptor,
    k: tma.tensor_descriptor, v: tma.tensor_descriptor, out: tma.tensor_descriptor,
    lse: gl.tensor,
    terms: gl.tensor,  # [batch, heads, 3, padded]
    padded: gl.tensor,  # queries, in whole tiles
    batch: gl.tensor, heads: gl.tensor, group: gl.tensor, seqlen_q: gl.tensor, seqlen_k: gl.tensor,
    causal: gl.tensor, window: gl.tensor, scale: gl.tensor, STAGES: gl.constexpr,
) -> None:  # fmt: skip
    sizes = batch, heads, group, seqlen_q, seqlen_k, causal, window
    turns = _turns(batch * heads * (padded // TILE), True)
    held_ring, ring = make_ring((q, grad), 4, 1), make_ring((k, v), STAGES, 2)
    shared = held_ring, ring, turns, sizes, lse, terms, padded, scale
    gl.warp_specialize(
        [
            (_sum_over_keys, (shared, 0)),
            (_sum_over_keys, (shared, 1)),
            (_copy_held, ((q, grad), (grad_q,), held_ring, turns, sizes, None)),
            (_load_keys, ((k, v), out, ring, turns, sizes)),
        ],
        [4, 1, 1],
        [232, 40, 40],
    )


@gluon.jit
def _queries_seeing(
    head: gl.tensor, top: gl.tensor, sizes: gl.tuple, splits: gl.tensor, STEP: gl.constexpr
) -> gl.tuple:
    """A tile's steps go back from the last query, through each head of the group in turn.

    Gives the first query of step 0, and the first step of this split and the one after its last.
    """
    _, heads, group, seqlen_q, _, causal, window = sizes
    last = (gl.minimum(top + TILE - 1 + window, seqlen_q) - 1) // STEP * STEP
    every = _steps_back(last, gl.where(causal != 0, top, 0), group, STEP)
    share, split = gl.cdiv(every, splits), head // (heads // group)
    return last, split * share, gl.minimum((split + 1) * share, every)


@gluon.jit
def _steps_back(last: gl.tensor, begin: gl.tensor, group: gl.tensor, STEP: gl.constexpr) -> gl.tensor:
    return gl.maximum(last // STEP + 1 - begin // STEP, 0) * group


@gluon.jit
def _load_queries(
    sources: gl.tuple, ring: gl.tuple, turns: gl.tensor, sizes: gl.tuple, splits: gl.tensor
) -> None:
    _, heads, group, _, _, _, _ = sizes
    STEP: gl.constexpr = sources[0].block_shape[2]
    at = first_to_fill()
    for turn in range(turns):
        sequence, head, top = _keys_tile(turn, sizes, splits)
        last, begin, end = _queries_seeing(head, top, sizes, splits, STEP)
        for step in range(begin, end):
            own, start = head % (heads // group) * group + step % group, last - step // group * STEP
            rows, offsets, means = (
                (sequence, own, start, 0),
                (sequence, own, 0, start),
                (sequence, own, 1, start),
            )
            at = fill_next(ring, at, sources, (rows, rows, offsets, means))


@gluon.jit
def _seeing(powers: gl.tensor, top: gl.tensor, start: gl.tensor, sizes: gl.tuple) -> gl.tensor:
    """As `visible`, for the keys from `top` by the queries from `start`."""
    _, _, _, _, _, causal, window = sizes
    LAYOUT: gl.constexpr = powers.type.layout
    if (causal != 0) & ((start < top + ROWS - 1) | (start + powers.shape[1] > top + window)):
        columns = gl.arange(0, powers.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
        fixed = columns & ~6
        firsts = (top - start + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT)))[:, None] - (columns & 6)
        powers = gl.where((fixed >= firsts) & (fixed < firsts + window), powers, float("-inf"))
    return powers


@gluon.jit
def _store_parts(
    results: gl.tuple, parts: gl.tuple, corner: gl.tuple, sizes: gl.tuple, splits: gl.tensor,
    WIDTH: gl.constexpr,
) -> None:  # fmt: skip
    """From registers, since a split's sums stay in 32 bits and the held rows' buffers have 16."""
    _, heads, group, _, seqlen_k, _, _ = sizes
    sequence, head, top = corner
    LAYOUT: gl.constexpr = results[0].type.layout
    rows = top + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    columns = gl.arange(0, results[0].shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    places = ((sequence * splits * (heads // group) + head) * seqlen_k + rows) * WIDTH + columns
    for i in gl.static_range(len(results)):
        gl.store(parts[i] + places, results[i], (rows < seqlen_k) & (columns < WIDTH))


@gluon.jit
def _sum_over_queries(shared: gl.tuple, GROUP: gl.constexpr, WIDTH: gl.constexpr) -> None:
    """Logits are transposed."""
    held_ring, ring, turns, sizes, splits, scale, outputs = shared
    _, _, group, _, _, causal, _ = sizes
    STEP: gl.constexpr = ring[0][0].shape[3]
    HEAD: gl.constexpr = ring[0][0].shape[4]
    at = first_to_read()
    for turn in range(turns):
        sequence, head, top = _keys_tile(turn, sizes, splits)
        last, begin, end = _queries_seeing(head, top, sizes, splits, STEP)
        top, held_at = top + GROUP * ROWS, _held_at(turn, GROUP)
        own_end = gl.minimum(_steps_back(last, gl.where(causal != 0, top, 0), group, STEP), end)
        wait_full(held_ring, held_at)
        keys, values = matrices(held_ring, held_at)
        total_k, total_v = no_sums(HEAD), no_sums(HEAD)
        for step in range(begin, own_end):
            wait_full(ring, at)
            queries, grads, offset, mean = matrices(ring, at)
            first, second = _start_product(keys, queries), _start_product(values, grads)
            start, offsets = last - step // group * STEP, offset.load(mma_layout(STEP))
            powers = warpgroup_mma_wait(1, deps=[first]) * (scale * LOG2_E) - offsets
            weights = gl.exp2(_seeing(powers, top, start, sizes))
            adding_v = _start_adding(total_v, weights, grads)
            for_logits = weights * (warpgroup_mma_wait(1, deps=[second]) - mean.load(mma_layout(STEP)))
            total_v, total_k = warpgroup_mma_wait(
                0, deps=[adding_v, _start_adding(total_k, for_logits, queries)]
            )
            at = _end_step(ring, at)
        at = _skip(ring, at, end - gl.maximum(begin, own_end))
        results = total_k * scale, total_v
        if WIDTH is None:
            _leave_results(results, held_ring, held_at)
        else:
            sync_warp_group()
            release(held_ring, held_at)
            _store_parts(results, outputs, (sequence, head, top), sizes, splits, WIDTH)


@gluon.jit(do_not_specialize=[*SIZES, "splits"])
def for_keys(
    k: tma.tensor_descriptor, v: tma.tensor_descriptor,
    grad_k: tma.tensor_descriptor | gl.tensor, grad_v: tma.tensor_descriptor | gl.tensor,
    q: tma.tensor_descriptor, grad: tma.tensor_descriptor, terms: tma.tensor_descriptor, splits: gl.tensor,
    batch: gl.tensor, heads: gl.tensor, group: gl.tensor, seqlen_q: gl.tensor, seqlen_k: gl.tensor,
    causal: gl.tensor, window: gl.tensor, scale: gl.tensor, STAGES: gl.constexpr, WIDTH: gl.constexpr,
) -> None:  # fmt: skip
    """The results are descriptors if WIDTH is None, and otherwise the splits' parts, with rows that wide."""
    sizes, stepped = (batch, heads, group, seqlen_q, seqlen_k, causal, window), (q, grad, terms, terms)
    turns = _turns(batch * splits * (heads // group) * gl.cdiv(seqlen_k, TILE), True)
    held_ring, ring = make_ring((k, v), 4, 1), make_ring(stepped, STAGES, 2)
    shared = held_ring, ring, turns, sizes, splits, scale, (grad_k, grad_v)
    copied = (grad_k, grad_v) if WIDTH is None else ()
    gl.warp_specialize(
        [
            (_sum_over_queries, (shared, 0, WIDTH)),
            (_sum_over_queries, (shared, 1, WIDTH)),
            (_copy_held, ((k, v), copied, held_ring, turns, sizes, splits)),
            (_load_queries, (stepped, ring, turns, sizes, splits)),
        ],
        [4, 1, 1],
        [240, 24, 24],
    )
