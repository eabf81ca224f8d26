"""RMS normalisation in fp32, rounded once, with a workgroup for each row and waves of either size."""

from types import SimpleNamespace
from typing import Any

import flydsl.compiler as flyc
import flydsl.expr as fx


def _at(tensor: fx.Tensor, column: Any, count: int) -> fx.Pointer:
    """In this workgroup's row. An offset loses the alignment, which the matchers ensure."""
    pointer = tensor.iter + column
    if tensor.layout.rank == 2:
        pointer += fx.Int64(fx.block_idx.x) * tensor.stride.unpack()[0]
    alignment = count * tensor.dtype.width // 8
    return fx.recast_iter(fx.PointerType.get(tensor.dtype.ir_type, tensor.memspace, alignment), pointer)


def _load(tensor: fx.Tensor, column: Any, width: Any, count: int) -> fx.Vector:
    """Past the row's end this reads its last elements again, so that loads need no branch."""
    return (
        _at(tensor, fx.min(column, width - count), count).load(fx.Vector[tensor.dtype, count]).to(fx.Float32)
    )


@flyc.jit
def _store(tensor: fx.Tensor, column: fx.Int32, width: fx.Int32, values: fx.Vector) -> None:
    if column < width:
        _at(tensor, column, values.numel).store(values.to(tensor.dtype))


@flyc.jit
def _workgroup_sum(value: fx.Float32, WAVES: fx.Constexpr[int]) -> fx.Float32:
    """Every thread gets the same bits."""
    lanes = fx.num_warp_threads()
    for bit in fx.range_constexpr(lanes.bit_length() - 1):
        value = value + fx.shuffle_xor(value, 1 << bit, lanes)
    if fx.const_expr(WAVES > 1):
        sums = fx.SharedAllocator().allocate(fx.Array[fx.Float32, WAVES, 16]).peek().ptr
        if fx.thread_idx.x % lanes == 0:
            fx.ptr_store(value, sums + fx.thread_idx.x // lanes)
        fx.barrier()
        value = sum(sums.load(fx.Vector[fx.Float32, WAVES]))
    return value


@flyc.kernel
def rms_norm_row(
    x: fx.Tensor,
    weight: fx.Tensor,
    out: fx.Tensor,
    optional: SimpleNamespace,
    eps: fx.Float32,
    BLOCK: fx.Constexpr[int],
    WAVES: fx.Constexpr[int],
    LOOPS: fx.Constexpr[bool],
) -> None:
    """Keeps the row in registers, or with LOOPS reads it twice, a block at a time."""
    width, threads = x.shape.unpack()[1], WAVES * fx.num_warp_threads()
    count = min(128 // x.dtype.width, BLOCK // threads)  # elements in one access

    def read(step: Any) -> list[tuple[Any, fx.Vector, fx.Vector]]:
        """This thread's columns of a block, `x + residual` as a separate addition rounds it, and `weight`."""
        pieces = []
        for first in fx.range_constexpr(0, BLOCK, threads * count):
            column = step * BLOCK + first + fx.thread_idx.x * count
            values = _load(x, column, width, count)
            if fx.const_expr(hasattr(optional, "residual")):
                values = (values + _load(optional.residual, column, width, count)).to(x.dtype).to(fx.Float32)
            pieces.append((column, values, _load(weight, column, width, count)))
        return pieces

    def squares(pieces: Any) -> Any:
        return sum((column < width).select(sum(values * values), 0.0) for column, values, _ in pieces)

    def factor(own: Any) -> Any:
        return fx.rsqrt(_workgroup_sum(own, WAVES) / fx.Float32(width) + eps)

    def write(pieces: Any, scale: Any) -> None:
        for column, values, gain in pieces:
            if fx.const_expr(hasattr(optional, "summed")):
                _store(optional.summed, column, width, values)
            _store(out, column, width, values * scale * gain)

    if fx.const_expr(LOOPS):
        total = fx.Float32(0.0)
        for step in range(fx.ceildiv(width, BLOCK)):
            total = total + squares(read(step))
        scale = factor(total)
        for step in range(fx.ceildiv(width, BLOCK)):
            write(read(step), scale)
    else:
        held = read(0)
        write(held, factor(squares(held)))


@flyc.jit
def rms_norm(
    x: fx.Tensor,
    weight: fx.Tensor,
    residual: fx.Tensor,
    out: fx.Tensor,
    summed: fx.Tensor,
    eps: fx.Float32,
    BLOCK: fx.Constexpr[int],
    WAVES: fx.Constexpr[int],
    LOOPS: fx.Constexpr[bool],
    stream: fx.Stream,
) -> None:
    given = {"residual": residual, "summed": summed}
    optional = SimpleNamespace(**{name: each for name, each in given.items() if each is not None})
    rms_norm_row(x, weight, out, optional, eps, BLOCK, WAVES, LOOPS).launch(
        grid=(x.shape.unpack()[0], 1, 1), block=(WAVES * fx.num_warp_threads(), 1, 1), stream=stream
    )
