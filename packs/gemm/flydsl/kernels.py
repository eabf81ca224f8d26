"""An MFMA GEMM: `out[m, n] = x[m, k] @ weight[n, k].T + bias[n]`, accumulated in fp32.

A workgroup owns one tile of `out`. While it multiplies one block of k out of LDS, the next is on its way into
registers. FlyDSL makes device code of `if` and `for` only in the kernel; the helpers' loops are unrolled.
"""

from types import SimpleNamespace
from typing import Any

import flydsl.compiler as flyc
import flydsl.expr as fx

WAVE = 64
SIDE = 16  # of the square that one MFMA adds to
CHUNK = 8  # elements in a 16-byte load
RUN = 4  # neighbouring columns of a square that one lane holds
BAND = 8  # workgroups walk the tiles in bands of this many rows, so that neighbours share operands in L2


def _aligned(pointer: fx.Pointer, count: int) -> fx.Pointer:
    """An offset loses the alignment that a vector access needs. The matchers make this promise true."""
    return fx.recast_iter(fx.PointerType.get(pointer.dtype.ir_type, pointer.memspace, 2 * count), pointer)


def _load(pointer: fx.Pointer, count: int) -> fx.Vector:
    return fx.generic_load(_aligned(pointer, count), count=count)


def _store(pointer: fx.Pointer, values: fx.Vector) -> None:
    fx.generic_store(_aligned(pointer, values.numel), values)


def _row(matrix: fx.Tensor, row: fx.Int32) -> fx.Pointer:
    return matrix.iter + fx.Int64(row) * matrix.stride.unpack()[0]


class _Operand:
    """A tile's rows of `x` or `weight`, on their way from memory through LDS to the matrix cores."""

    def __init__(self, matrix: fx.Tensor, top: Any, rows: int, depth: int, threads: int, lds: Any) -> None:
        length, self.k = matrix.shape.unpack()
        self.depth, self.chunks = depth, depth // CHUNK
        self.staged = lds.allocate(fx.Array[matrix.dtype, rows * depth, 16]).peek().ptr
        self.chunk = fx.thread_idx.x % self.chunks
        self.rows = [
            first + fx.thread_idx.x // self.chunks for first in range(0, rows, threads // self.chunks)
        ]
        # Rows past the end repeat the last, and their sums are never stored.
        self.starts = [_row(matrix, fx.min(top + row, length - 1)) for row in self.rows]

    def fetch(self, step: Any) -> list[fx.Vector]:
        """Past the end of k this reads the last chunk again, which `stage` replaces with zeros."""
        column = fx.min(step * self.depth + self.chunk * CHUNK, self.k - CHUNK)
        return [_load(start + column, CHUNK) for start in self.starts]

    def stage(self, step: Any, fetched: list[fx.Vector], ragged: bool) -> None:
        inside = step * self.depth + self.chunk * CHUNK < self.k
        for row, values in zip(self.rows, fetched, strict=True):
            kept = inside.select(values, fx.zeros_like(values)) if ragged else values
            _store(self._place(row, self.chunk), kept)

    def read(self, row: Any, chunk: Any) -> fx.Vector:
        return _load(self._place(row, chunk), CHUNK)

    def _place(self, row: Any, chunk: Any) -> fx.Pointer:
        """Each row's chunks are in another order, so that a column of them is spread over the banks."""
        rows_in_line = max(8 // self.chunks, 1)
        return self.staged + (row * self.depth + (chunk ^ row // rows_in_line % self.chunks) * CHUNK)


def _mfma(left: fx.Vector, right: fx.Vector, total: fx.Vector, mfma_k: int) -> fx.Vector:
    """Adds `left @ right.T` over 32 of k. Lane `l` gives a chunk of row `l % 16` of each.

    It gets rows `l // 16 * 4` and the next three of column `l % 16`. Both operands are cut up alike, so it
    does not matter which of the 32 an instruction takes first.
    """
    half = left.dtype is fx.Float16
    if mfma_k == 32:
        instruction = fx.rocdl.mfma_f32_16x16x32_f16 if half else fx.rocdl.mfma_f32_16x16x32_bf16
        return fx.Vector(instruction(total.type, [left, right, total]))
    instruction = fx.rocdl.mfma_f32_16x16x16f16 if half else fx.rocdl.mfma_f32_16x16x16bf16_1k
    for part in ([0, 1, 2, 3], [4, 5, 6, 7]):
        operands = [
            each.shuffle(each, part).bitcast(fx.Float16 if half else fx.Int16) for each in (left, right)
        ]
        total = fx.Vector(instruction(total.type, [*operands, total]))
    return total


class _Wave:
    """One wave's squares of the tile. `weight` is the left operand, so that a lane's sums lie in a row."""

    def __init__(self, block_m: int, block_n: int, waves: int) -> None:
        height, width = block_m, block_n
        for _ in range(waves.bit_length() - 1):
            height, width = (height // 2, width) if height > width else (height, width // 2)
        wave, lane = divmod(fx.thread_idx.x, WAVE)
        self.group, self.member = divmod(lane, SIDE)
        top, left = divmod(wave, block_n // width)
        self.tops = [top * height + each for each in range(0, height, SIDE)]
        self.lefts = [left * width + each for each in range(0, width, SIDE)]

    def zeros(self) -> list[list[fx.Vector]]:
        return [[fx.full(RUN, 0.0, fx.Float32) for _ in self.lefts] for _ in self.tops]

    def add(self, totals: Any, x: _Operand, weight: _Operand, mfma_k: int) -> Any:
        for first in range(0, x.chunks, WAVE // SIDE):
            rows = [x.read(top + self.member, first + self.group) for top in self.tops]
            columns = [weight.read(left + self.member, first + self.group) for left in self.lefts]
            totals = [
                [_mfma(column, row, total, mfma_k) for column, total in zip(columns, line, strict=True)]
                for row, line in zip(rows, totals, strict=True)
            ]
        return totals


def _own_tile(m: Any, n: Any, block_m: int, block_n: int) -> tuple[Any, Any]:
    """The first row and column of this workgroup's tile."""
    band, place = divmod(fx.block_idx.x, BAND * fx.ceildiv(n, block_n))
    height = fx.min(fx.ceildiv(m, block_m) - band * BAND, BAND)
    return (band * BAND + place % height) * block_m, place // height * block_n


@flyc.kernel
def mfma_gemm(
    x: fx.Tensor,
    weight: fx.Tensor,
    out: fx.Tensor,
    optional: SimpleNamespace,
    BLOCK_M: fx.Constexpr[int],
    BLOCK_N: fx.Constexpr[int],
    BLOCK_K: fx.Constexpr[int],
    WAVES: fx.Constexpr[int],
    MFMA_K: fx.Constexpr[int],
    RAGGED: fx.Constexpr[bool],
) -> None:
    (m, k), (n, _) = x.shape.unpack(), weight.shape.unpack()
    top, left = _own_tile(m, n, BLOCK_M, BLOCK_N)
    lds, wave = fx.SharedAllocator(), _Wave(BLOCK_M, BLOCK_N, WAVES)
    rows = _Operand(x, top, BLOCK_M, BLOCK_K, WAVES * WAVE, lds)
    columns = _Operand(weight, left, BLOCK_N, BLOCK_K, WAVES * WAVE, lds)

    # FlyDSL would try to carry any object whose method a loop calls, so the loop calls a function.
    def advance(step: Any, fetched: Any, totals: Any) -> tuple[Any, Any]:
        fx.barrier()  # the last block has been read
        rows.stage(step, fetched[0], RAGGED)
        columns.stage(step, fetched[1], RAGGED)
        fx.barrier()
        ahead = [rows.fetch(step + 1), columns.fetch(step + 1)]
        fx.rocdl.sched_barrier(0)  # or the loads would be put off until they are needed
        return ahead, wave.add(totals, rows, columns, MFMA_K)

    fetched, totals = [rows.fetch(0), columns.fetch(0)], wave.zeros()
    for step in range(fx.ceildiv(k, BLOCK_K)):
        fetched, totals = advance(step, fetched, totals)

    for j in fx.range_constexpr(len(wave.lefts)):
        column = left + wave.lefts[j] + wave.group * RUN
        shifts = [_load(bias.iter + fx.min(column, n - RUN), RUN) for bias in vars(optional).values()]
        for i in fx.range_constexpr(len(wave.tops)):
            row = top + wave.tops[i] + wave.member
            values = sum((each.to(fx.Float32) for each in shifts), totals[i][j]).to(out.dtype)
            if (row < m) & (column < n):
                _store(_row(out, row) + column, values)


@flyc.jit
def gemm(
    x: fx.Tensor,
    weight: fx.Tensor,
    bias: fx.Tensor,
    out: fx.Tensor,
    BLOCK_M: fx.Constexpr[int],
    BLOCK_N: fx.Constexpr[int],
    BLOCK_K: fx.Constexpr[int],
    WAVES: fx.Constexpr[int],
    MFMA_K: fx.Constexpr[int],
    RAGGED: fx.Constexpr[bool],
    stream: fx.Stream,
) -> None:
    m, n = out.shape.unpack()
    optional = SimpleNamespace() if fx.const_expr(bias is None) else SimpleNamespace(bias=bias)
    mfma_gemm(x, weight, out, optional, BLOCK_M, BLOCK_N, BLOCK_K, WAVES, MFMA_K, RAGGED).launch(
        grid=(fx.ceildiv(m, BLOCK_M) * fx.ceildiv(n, BLOCK_N), 1, 1),
        block=(WAVES * WAVE, 1, 1),
        stream=stream,
    )
