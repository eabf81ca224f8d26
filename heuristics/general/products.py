"""How the warps of a program share a matrix product, and what it costs each of them."""

from typing import Any, NamedTuple

import numpy as np

from kernelpick.heuristics.prior import CYCLE_SECONDS, traits
from kernelpick.variants.counts import Array, Dot
from kernelpick.variants.target import Target

WARP_GROUP, GROUP_ROWS = 4, 64  # the warps and rows of Hopper's own matrix instruction
WARP_RATE = 0.62  # of Hopper's peak, which the older instructions of one warp reach
WARP_CYCLES, GROUP_CYCLES = 33, 90  # until an instruction's result can be used
DEPTH_BYTES = 32  # of an instruction, along k
FETCH_BYTES = 16  # that a lane reads from shared memory at once


class Product(NamedTuple):
    """One `tl.dot`, for each config."""

    grouped: Any  # whether warp groups run it, from shared memory
    cycles: Array  # of the compute unit's matrix units
    latency: Array
    instructions: Array  # of each warp
    shared_bytes: Array  # that the program reads
    columns: Array  # of a warp's tile
    accumulators: Array  # the registers of a thread
    fragments: Array  # those that hold operands
    copies: tuple[Array, Array, Array]  # the warps that hold each element of an operand, and of the result


def product(dot: Dot, warps: Array, target: Target) -> Product:
    lanes, size = target.warp_size, dot.itemsize
    in_unit = np.broadcast_to(dot.passes, warps.shape) > 0
    whole_groups = (warps % WARP_GROUP == 0) & (dot.m % GROUP_ROWS == 0) & (dot.batch == 1)
    grouped = in_unit & whole_groups & (target.arch == "sm_90")
    large = traits(target).matrix_tile == 32 * 32 and np.minimum(dot.m, dot.n) >= 32
    rows, columns = np.where(large, 32, 16), np.where(large, 32, 16 if target.vendor == "amd" else 8)

    # Warps take rows first where that saves a change of layout, and otherwise make a square.
    sharing, items = np.maximum(warps / dot.batch, 1), np.maximum(dot.batch / warps, 1)
    square = 2 ** np.ceil(np.log2(sharing * dot.m / dot.n) / 2)
    down = np.clip(np.where(grouped | dot.chained, sharing, square), 1, sharing)
    down = np.where(grouped & dot.chained, down, np.minimum(down, np.maximum(dot.m / rows, 1)))
    tile_m, tile_n = np.maximum(dot.m / down, rows), np.maximum(dot.n * down / sharing, columns)
    area = items * np.where(in_unit, tile_m * tile_n, np.maximum(dot.m * dot.n / sharing, lanes))

    # A warp group reads the right operand once for its four warps.
    left_is_shared = dot.loaded[0] or (dot.fixed[0] and not dot.chained)
    edges = np.where(
        grouped, tile_m * left_is_shared + tile_n / WARP_GROUP, tile_m * (not dot.fixed[0]) + tile_n
    )
    if target.vendor == "amd":  # it reads one element at a time from an operand that does not run along k
        edges = edges + 3 * (tile_m * (not dot.along_k[0]) + tile_n * (not dot.along_k[1]))
    read = edges * dot.k * size * items

    peak = target.peak_flops / target.cu_count * CYCLE_SECONDS * 2 / size
    rate = peak * np.where(grouped | (target.arch != "sm_90"), 1, WARP_RATE)
    depth = np.maximum(dot.k * size / DEPTH_BYTES, 1) * np.maximum(dot.passes, 1)
    fetches = read / (FETCH_BYTES * lanes)
    issued = np.where(grouped, 4 * depth * tile_m / rows, depth * area / (rows * columns) + fetches)
    fragments = np.where(grouped, 0, (tile_m + tile_n) * np.minimum(dot.k * size, 128) / 4 / lanes)
    return Product(
        grouped=grouped,
        cycles=2 * area * warps * dot.k * dot.passes / rate,
        latency=np.where(grouped, GROUP_CYCLES * (1 + dot.awaited), WARP_CYCLES * (depth + 1)),
        instructions=np.where(in_unit, issued, area * dot.k / lanes + 4 * fetches),
        shared_bytes=read * warps,
        columns=tile_n,
        accumulators=area / lanes,
        # With no matrix unit, a thread holds whole rows and columns.
        fragments=np.where(in_unit, fragments, 1.5 * np.sqrt(area / lanes) * dot.k),
        copies=(
            np.where(in_unit, sharing * tile_m / dot.m, 1),
            np.where(in_unit & ~grouped, sharing * tile_n / dot.n, 1),
            np.where(in_unit, sharing * tile_m * tile_n / (dot.m * dot.n), 1),
        ),
    )
