"""A warp-specialised GEMM for Hopper. One warp loads, as far ahead as shared memory allows.

A program stays on its SM and takes tiles in turn. Two warp groups each multiply half of a tile's left edge.
With PING_PONG each takes whole tiles instead, and stores one while the other has the matrix unit.
Left, right, rest, SWAP and the transposes are as in the TMA kernels.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from kernelpick.packs.rings import (
    ROWS,
    after,
    barriers,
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
    wait_full,
)

from ..tma.kernels import _corner


class Form(NamedTuple):
    block_m: int
    block_n: int
    swap: bool
    left_t: bool
    right_t: bool


@gluon.jit
def _edges(tile: gl.tensor, sizes: gl.tuple, FORM: gl.constexpr) -> gl.tuple:
    """Where a tile starts in the left and in the right operand."""
    row, column = _corner(tile, sizes[0], sizes[1], FORM.block_m, FORM.block_n)
    return (column, row) if FORM.swap else (row, column)


@gluon.jit
def _at(row: gl.tensor, depth: gl.tensor, TRANSPOSED: gl.constexpr) -> gl.tuple:
    return (depth, row) if TRANSPOSED else (row, depth)


@gluon.jit
def _load(sources: gl.tuple, ring: gl.tuple, sizes: gl.tuple, FORM: gl.constexpr) -> None:
    """A slot has the left operand in pieces of one matrix instruction's rows, and then the right."""
    _, _, steps, tiles = sizes
    PIECES: gl.constexpr = (FORM.block_n if FORM.swap else FORM.block_m) // ROWS
    BLOCK_K: gl.constexpr = sources[0].block_shape[0 if FORM.left_t else 1]
    MAIN: gl.constexpr = sources[PIECES].block_shape[1 if FORM.right_t else 0]
    at = first_to_fill()
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        left, right = _edges(tile, sizes, FORM)
        for step in range(steps):
            corners: gl.tuple = ()
            for piece in gl.static_range(PIECES):
                corners += (_at(left + piece * ROWS, step * BLOCK_K, FORM.left_t),)
            corners += (
                _at(right, step * BLOCK_K, FORM.right_t),
                _at(right + MAIN, step * BLOCK_K, FORM.right_t),
            )
            at = fill_next(ring, at, sources, corners)


@gluon.jit
def _send(
    total: gl.tensor, left: gl.tensor, right: gl.tensor, output: gl.tuple, sent: gl.tensor, SWAP: gl.constexpr
) -> gl.tensor:
    """Stores a sum in squares, through two buffers in turn, and counts them."""
    out, staging, bias, bias_stride, n = output
    HALF: gl.constexpr = total.shape[1] // 2
    if HALF >= ROWS:
        near, far = total.reshape([ROWS, 2, HALF]).permute([0, 2, 1]).split()
        sent = _send(gl.convert_layout(near, mma_layout(HALF), True), left, right, output, sent, SWAP)
        sent = _send(gl.convert_layout(far, mma_layout(HALF), True), left, right + HALF, output, sent, SWAP)
    else:
        if len(bias) > 0:
            columns = (left if SWAP else right) + gl.arange(
                0, ROWS, gl.SliceLayout(1 if SWAP else 0, mma_layout(ROWS))
            )
            offsets = gl.load(bias[0] + gl.minimum(columns, n - 1).to(gl.int64) * bias_stride).to(gl.float32)
            total += offsets[:, None] if SWAP else offsets[None, :]
        buffer = staging.index(sent & 1)
        tma.store_wait(1)
        sync_warp_group()
        (buffer.permute([1, 0]) if SWAP else buffer).store(total.to(out.dtype))
        fence_async_shared()
        sync_warp_group()
        tma_store(out, _at(left, right, SWAP), buffer)
        sent += 1
    return sent


@gluon.jit
def _skip(ring: gl.tuple, at: gl.tuple, steps: gl.tensor) -> gl.tuple:
    SLOTS: gl.constexpr = ring[1].shape[0]
    return (at[0] + steps) % SLOTS, at[1] ^ ((at[0] + steps) // SLOTS & 1)


@gluon.jit
def _release_last(ring: gl.tuple, at: gl.tuple) -> None:
    """The slot before `at`. A loop cannot carry it: Triton takes `last = at` for no change."""
    release(ring, (gl.where(at[0] == 0, ring[1].shape[0], at[0]) - 1, at[1]))


@gluon.jit
def _multiply(
    ring: gl.tuple, order: gl.shared_memory_descriptor, sizes: gl.tuple, output: gl.tuple,
    FORM: gl.constexpr, PING_PONG: gl.constexpr, GROUP: gl.constexpr,
) -> None:  # fmt: skip
    _, _, steps, tiles = sizes
    PIECES: gl.constexpr = (FORM.block_n if FORM.swap else FORM.block_m) // ROWS
    OWN: gl.constexpr = PIECES if PING_PONG else PIECES // 2
    FIRST: gl.constexpr = 0 if PING_PONG else GROUP * OWN
    PARTS: gl.constexpr = len(ring[0]) - PIECES
    WIDTH_AXIS: gl.constexpr = 2 if FORM.right_t else 1
    at, sent, turn = first_to_read(), gl.to_tensor(0), gl.to_tensor(1 - GROUP)
    first, programs = gl.program_id(0), gl.num_programs(0)
    if PING_PONG:
        at, first, programs = _skip(ring, at, GROUP * steps), first + GROUP * programs, 2 * programs
    gl.assume(steps > 0)
    for tile in range(first, tiles, programs):
        left, right = _edges(tile, sizes, FORM)
        sums: gl.tuple = ()
        for i in gl.static_range(OWN * PARTS):
            sums += (no_sums(ring[0][PIECES + i % PARTS].shape[WIDTH_AXIS]),)
        if PING_PONG:  # a group that ran a lap ahead would misread the ring's phases
            mbarrier.wait(order.index(GROUP), turn)
        for step in range(steps):
            wait_full(ring, at)
            blocks = matrices(ring, at)
            started: gl.tuple = ()
            for i in gl.static_range(OWN * PARTS):
                a, b = blocks[FIRST + i // PARTS], blocks[PIECES + i % PARTS]
                started += (
                    warpgroup_mma(
                        a.permute([1, 0]) if FORM.left_t else a,
                        b if FORM.right_t else b.permute([1, 0]),
                        sums[i],
                        is_async=True,
                    ),
                )
            sums = _wait_for(started, OWN * PARTS)  # for the step before this one
            if step > 0:
                _release_last(ring, at)
            at = after(ring, at)
        if PING_PONG:
            mbarrier.arrive(order.index(1 - GROUP))
        sums = _wait_for(sums, 0)
        _release_last(ring, at)
        if PING_PONG:
            at, turn = _skip(ring, at, steps), turn ^ 1
        for i in gl.static_range(OWN * PARTS):
            edges = left + (FIRST + i // PARTS) * ROWS, right + i % PARTS * sums[0].shape[1]
            sent = _send(sums[i], edges[0], edges[1], output, sent, FORM.swap)
    tma.store_wait(0)


@gluon.jit
def _wait_for(sums: gl.tuple, RUNNING: gl.constexpr) -> gl.tuple:
    found = warpgroup_mma_wait(RUNNING, deps=sums)
    sync_warp_group()
    return found if len(sums) > 1 else (found,)


@gluon.jit(do_not_specialize=["m", "n", "steps", "tiles"])
def gemm_hopper(
    x: tma.tensor_descriptor, x_rest: tma.tensor_descriptor,
    weight: tma.tensor_descriptor, weight_rest: tma.tensor_descriptor,
    bias: gl.tensor, out: tma.tensor_descriptor,
    m: gl.tensor, n: gl.tensor, steps: gl.tensor, tiles: gl.tensor, bias_stride: gl.tensor,
    BLOCK_M: gl.constexpr, BLOCK_N: gl.constexpr, SWAP: gl.constexpr,
    LEFT_T: gl.constexpr, RIGHT_T: gl.constexpr, STAGES: gl.constexpr, PING_PONG: gl.constexpr,
) -> None:  # fmt: skip
    FORM: gl.constexpr = Form(BLOCK_M, BLOCK_N, SWAP, LEFT_T, RIGHT_T)
    sources: gl.tuple = ()
    for _ in gl.static_range((BLOCK_N if SWAP else BLOCK_M) // ROWS):
        sources += (weight if SWAP else x,)
    sources += (x if SWAP else weight,)
    if (x_rest if SWAP else weight_rest) is not None:
        sources += (x_rest if SWAP else weight_rest,)
    order, sizes = barriers(2, 1), (m, n, steps, tiles)
    ring = make_ring(sources, STAGES, 1 if PING_PONG else 2)
    upper = gl.allocate_shared_memory(out.dtype, [2, ROWS, ROWS], out.layout)
    lower = gl.allocate_shared_memory(out.dtype, [2, ROWS, ROWS], out.layout)
    biases = () if bias is None else (bias,)
    stride = 0 if bias is None else bias_stride
    gl.warp_specialize(
        [
            (_multiply, (ring, order, sizes, (out, upper, biases, stride, n), FORM, PING_PONG, 0)),
            (_multiply, (ring, order, sizes, (out, lower, biases, stride, n), FORM, PING_PONG, 1)),
            (_load, (sources, ring, sizes, FORM)),
        ],
        [4, 1],
        [232, 40],
    )
