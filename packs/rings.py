"""Rings of buffers in shared memory, through which the warps of a Gluon kernel on Hopper pass their tiles.

A ring has buffers for each of some descriptors and, for each slot, a barrier `full` that the loads complete
and a barrier `free` that the readers complete. A place in it, `at`, is a slot and the phase of its barriers.
"""

from collections.abc import Sequence
from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

ROWS = gl.constexpr(64)  # of a matrix instruction, which a warp group issues

# Triton has renamed these since 3.6.
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
sync_warp_group = getattr(gl, "barrier", None) or gl.thread_barrier


def descriptor(
    tensor: Any, shape: Sequence[int], strides: Sequence[int], block: list[int]
) -> TensorDescriptor:
    layout = gl.NVMMASharedLayout.get_default_for(block, getattr(gl, f"int{8 * tensor.itemsize}"))
    return TensorDescriptor(tensor, [*shape], [*strides], block, layout)


@gluon.constexpr_function
def mma_layout(columns: int) -> gl.NVMMADistributedLayout:
    """Of a warp group's sums of 16-bit products."""
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, columns, 16])


@gluon.jit
def no_sums(COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.full([ROWS, COLUMNS], 0, gl.float32, mma_layout(COLUMNS))


@gluon.jit
def barriers(SLOTS: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    made = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(SLOTS):
        mbarrier.init(made.index(slot), ARRIVALS)
    return made


@gluon.constexpr_function
def _stacked(slots: int, block: Sequence[int]) -> list[int]:
    return [slots, *block]


@gluon.jit
def _buffers(source: tma.tensor_descriptor, SLOTS: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(source.dtype, _stacked(SLOTS, source.block_shape), source.layout)


@gluon.jit
def make_ring(sources: gl.tuple, SLOTS: gl.constexpr, READERS: gl.constexpr) -> gl.tuple:
    ring = (
        [_buffers(each, SLOTS) for each in sources],
        barriers(SLOTS, len(sources)),
        barriers(SLOTS, READERS),
    )
    fence_async_shared()
    sync_warp_group()
    return ring


@gluon.jit
def first_to_fill() -> gl.tuple:
    return gl.to_tensor(0), gl.to_tensor(1)  # a new barrier's phase 1 counts as complete


@gluon.jit
def first_to_read() -> gl.tuple:
    return gl.to_tensor(0), gl.to_tensor(0)


@gluon.jit
def after(ring: gl.tuple, at: gl.tuple) -> gl.tuple:
    """The phase flips with each lap."""
    slot, phase = at
    wraps = slot == ring[1].shape[0] - 1
    return gl.where(wraps, 0, slot + 1), gl.where(wraps, phase ^ 1, phase)


@gluon.jit
def fill(ring: gl.tuple, slot: gl.tensor, sources: gl.tuple, corners: gl.tuple) -> None:
    buffers, full, _ = ring
    for i in gl.static_range(len(sources)):
        mbarrier.expect(full.index(slot), sources[i].block_type.nbytes)
        tma_load(sources[i], corners[i], full.index(slot), buffers[i].index(slot))


@gluon.jit
def fill_next(ring: gl.tuple, at: gl.tuple, sources: gl.tuple, corners: gl.tuple) -> gl.tuple:
    """Fills a slot once it is free, and gives the place after it."""
    wait_free(ring, at)
    fill(ring, at[0], sources, corners)
    return after(ring, at)


@gluon.jit
def wait_full(ring: gl.tuple, at: gl.tuple) -> None:
    mbarrier.wait(ring[1].index(at[0]), at[1])


@gluon.jit
def wait_free(ring: gl.tuple, at: gl.tuple) -> None:
    mbarrier.wait(ring[2].index(at[0]), at[1])


@gluon.jit
def release(ring: gl.tuple, at: gl.tuple) -> None:
    """One thread arrives for its warp group."""
    mbarrier.arrive(ring[2].index(at[0]))


@gluon.jit
def matrices(ring: gl.tuple, at: gl.tuple) -> gl.tuple:
    """A slot's buffers, without their leading axes of one."""
    return [each.index(at[0]).reshape([each.shape[-2], each.shape[-1]]) for each in ring[0]]
