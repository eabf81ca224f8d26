"""What a kernel's code asks of one compute unit of a target, whatever the call's sizes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from kernelpick.heuristics.general.products import product
from kernelpick.heuristics.prior import GENERAL_REGISTERS, LOAD_CYCLES, SHARED_BYTES_PER_CYCLE, traits
from kernelpick.variants.counts import Access, Array, Counts, Dot, Part, Reduction, Shuffle
from kernelpick.variants.target import Target

# What one run of a block takes, in cycles: of a compute unit's pipes, and of its own program's waiting.
PIPES = ("issue", "special", "matrix", "shared", "cache", "spills")
WAITS = ("loads", "transfers", "prefetch", "barriers", "chains", "requests", "fences")
KINDS = (*PIPES, *WAITS, "trips")

SECTOR, LINE = 32, 128  # bytes
PORT_BYTES = 96  # a cycle, from L2 to a compute unit that has it alone
SPECIAL_LANES = 16  # of a compute unit
MOST_PROGRAMS = 32  # on one compute unit
RESERVED_SHARED, MOST_SCRATCH = 1024, 32768  # bytes for each program
SHUFFLE_CYCLES, BARRIER_CYCLES, REQUEST_CYCLES = 25, 30, 60
STAGE_REGISTERS = 3  # for the offsets and mask of each copy that is in flight
NARROW_ATOMIC_COST = 8  # less than a word is updated by a loop that compares and swaps
AMD_REQUEST_CYCLES, AMD_SPILL_COST = 40, 6  # of a wave, however few bytes it asks for; beside NVIDIA's


class Moved(NamedTuple):
    """The bytes of one access."""

    useful: Array
    touched: Array  # in whole sectors
    short: Array  # the share of a line that a run leaves for another program
    width: Array  # of one thread's request


class Demands:
    """Every array's last axis is the configs'."""

    def __init__(self, counts: Counts, target: Target) -> None:
        self._counts, self._blocks, self._target, self._traits = counts, counts.blocks, target, traits(target)
        self._amd, self._hopper = target.vendor == "amd", target.arch == "sm_90"
        self.warps, stages = counts.options["num_warps"], counts.options["num_stages"]
        self.threads, self._stages = (
            self.warps * target.warp_size,
            np.where(stages, stages, 2 if self._amd else 3),
        )
        self._zero = zero = np.zeros_like(self.warps)
        self.cycles = {kind: np.zeros((len(self._blocks), len(zero))) for kind in KINDS}  # by block
        self.cycles["trips"][[block.loop for block in self._blocks]] = 1

        # Under each loop: bytes of shared memory, and then registers of a thread
        self._buffers, self._scratch, self._staging, self._addresses = np.zeros(
            (4, len(self._blocks), len(zero))
        )
        self.grouped = zero  # the share of the products that warp groups run
        self.accumulators = self.warp_columns = self._fragments = zero  # of the largest product
        self.in_flight = self._together = zero  # the bytes that a program awaits at once
        self.ahead = zero  # the trips by which its loads are early

        self._copies = [*map(self._dot, counts.dots)]
        for each in counts.arithmetic:
            held = self._per_thread(each.elements * self._copies_of(each.part))
            self._issue(each.block, held * each.cost)
            if each.special:
                self.cycles["special"][each.block] += held * self.threads / SPECIAL_LANES
        for reduction in counts.reductions:
            self._reduction(reduction)
        for shuffle in counts.shuffles:
            self._shuffle(shuffle)
        self.moved = [*map(self._access, counts.accesses)]

        self.shared = (self._buffers + self._scratch).max(axis=0)
        (self.needed, self.registers), self.register_limit = self._registers(), self._register_limit()
        spilled = np.maximum(self.needed - self.register_limit, 0)
        cost = 1 + 4 * self.grouped + 16 * spilled / self.register_limit  # only a few stay in the cache
        self.cycles["spills"] = (
            self.cycles["trips"] * spilled * cost * self.warps * (AMD_SPILL_COST if self._amd else 1)
        )
        self.occupancy = self._occupancy()

    def _per_thread(self, elements: Any) -> Any:
        """A tile with fewer elements than threads is computed several times over."""
        return np.maximum(elements / self.threads, 1)

    def _copies_of(self, part: Part | None) -> Any:
        return self._copies[part[0]][part[1]] if part else 1

    def _issue(self, block: int, instructions: Any) -> None:
        self.cycles["issue"][block] += (
            instructions * self.warps * self._traits.issue_cycles / self._traits.simds
        )

    def _barriers(self, block: int, count: Any) -> None:
        self.cycles["barriers"][block] += count * (self.warps > 1) * BARRIER_CYCLES * np.sqrt(self.warps / 4)

    def _borrow(self, block: int, size: Any) -> None:
        """Shared memory, for a moment. A large tile goes through it in parts."""
        loop, size = self._blocks[block].loop, np.minimum(size, MOST_SCRATCH) * self._blocks[block].compiled
        self._scratch[loop] = np.maximum(self._scratch[loop], size)

    def _through_shared(self, block: int, size: Any, reads: int) -> None:
        self.cycles["shared"][block] += (1 + reads) * size / SHARED_BYTES_PER_CYCLE
        self.cycles["chains"][block] += 2 * SHUFFLE_CYCLES * (size > 0)
        self._issue(block, 2 * np.ceil(size / self.threads / 8))
        self._barriers(block, 2 * (size > 0))
        self._borrow(block, size)

    def _shuffle(self, shuffle: Shuffle) -> None:
        """A loaded row needs none if it spans all the threads, or is so short that it is loaded again."""
        each = shuffle.elements / self.threads
        needed = 1 if shuffle.vector is None else (each >= 1) & (each < shuffle.vector)
        self._through_shared(shuffle.block, shuffle.elements * shuffle.itemsize * needed, 1)

    def _dot(self, dot: Dot) -> Sequence[Array]:
        cost, block = product(dot, self.warps, self._target), self._blocks[dot.block]
        self.cycles["matrix"][dot.block] += cost.cycles
        self.cycles["shared"][dot.block] += cost.shared_bytes / SHARED_BYTES_PER_CYCLE
        self.cycles["chains"][dot.block] += cost.latency
        self._issue(dot.block, cost.instructions)
        for side, extent in enumerate((dot.m, dot.n)):
            operand = dot.batch * extent * dot.k * dot.itemsize
            if dot.fixed[side]:
                self._buffers[block.loop] += operand * block.compiled * (cost.grouped | side)
            elif not (dot.loaded[side] or (side == 0 and dot.chained)):
                self._through_shared(dot.block, operand, 0)
            elif dot.loaded[side] and dot.itemsize != 2 and not dot.along_k[side]:
                # A warp group transposes only 16-bit operands.
                self._through_shared(dot.block, operand * cost.grouped, 4)
        self.grouped = self.grouped + cost.grouped / len(self._counts.dots)
        self.accumulators = np.maximum(self.accumulators, cost.accumulators * block.compiled)
        self.warp_columns = np.maximum(self.warp_columns, cost.columns * block.compiled)
        self._fragments = np.maximum(self._fragments, cost.fragments * block.compiled)
        return cost.copies

    def _reduction(self, each: Reduction) -> None:
        spread, others = np.maximum(each.length / each.vector, 1), each.elements / each.length
        # The lanes and the warps that lie along the axis
        if each.of_dot:
            lanes = np.minimum(np.where(each.stride > 1, 8, 4), spread)
            warps = np.where(each.stride > 1, each.length / 16, self.warps * 16 / others)
        else:
            lanes = np.clip(self._target.warp_size / each.stride, 1, spread)
            warps = np.minimum(self.threads / each.stride, spread) / lanes
        warps, held = np.clip(warps, 1, self.warps), self._per_thread(each.elements)
        alone = np.maximum(each.length / (lanes * warps), 1)  # elements that one thread combines
        results, steps, rounds = np.maximum(held / alone, 1), np.log2(lanes * warps), 1
        if each.kind == "scan":
            results, held = np.maximum(held / each.vector, 1), 2 * held
        elif each.kind == "sort":
            bits = np.maximum(np.log2(each.length), 1)
            results, steps, rounds = held, steps / bits, bits * (bits + 1) / 2
        self._issue(each.block, rounds * (held * each.cost + results * steps * (1 + each.cost)))
        self.cycles["shared"][each.block] += (rounds * steps + 4 * (warps > 1)) * results * self.warps
        self.cycles["chains"][each.block] += rounds * (
            steps * SHUFFLE_CYCLES + 4 * alone / np.minimum(results, 4)
        )
        self._barriers(each.block, 3 * rounds * (warps > 1))
        self._borrow(each.block, (warps > 1) * warps * 4 * others)

    def _vector(self, access: Access) -> Any:
        return access.vector if access.bulk else np.minimum(access.vector, self._per_thread(access.elements))

    def _access(self, access: Access) -> Moved:
        block, vector = self._blocks[access.block], self._vector(access)
        useful = access.elements * access.itemsize * access.distinct + self._zero
        run = np.minimum(access.run, access.elements) * access.itemsize
        by_hardware = access.bulk and self._hopper
        requests = self._zero if by_hardware else self._per_thread(access.elements) / vector
        self._issue(access.block, 8 if by_hardware else requests * (4 if access.kind == "atomic" else 2))
        repeats = np.clip(self.threads / access.elements, 1, self.warps) if access.kind == "load" else 1
        least = requests * self.warps * (AMD_REQUEST_CYCLES if self._amd else 1)
        least = np.maximum(least, requests * self.warps * np.minimum(access.rows, self._target.warp_size))
        self.cycles["cache"][access.block] += np.maximum(useful / np.minimum(run, LINE) * repeats, least)
        if block.loop and access.scattered:
            self._addresses[block.loop] += 2 * requests * block.compiled
        if access.kind == "load":
            self._load(access, useful, requests)
        elif access.kind == "atomic":
            self.cycles["fences"][access.block] += requests * LOAD_CYCLES
            self.cycles["loads"][access.block] += access.waits * LOAD_CYCLES
            useful = useful * np.where(vector * access.itemsize < 4, NARROW_ATOMIC_COST, 1)
        return Moved(
            useful,
            useful * np.maximum(SECTOR / run, 1),
            np.maximum(1 - run / LINE, self._zero),
            vector * access.itemsize + self._zero,
        )

    def _load(self, access: Access, useful: Array, requests: Any) -> None:
        place, block, ahead = access.block, self._blocks[access.block], self._trips_ahead(access)
        self._together = useful + (0 if access.waits else self._together)
        awaited = self._together * np.maximum(ahead, 1) * block.copies * block.compiled
        self.in_flight, self.ahead = np.maximum(self.in_flight, awaited), np.maximum(self.ahead, ahead)

        # Only NVIDIA's pipelined loops copy straight to shared memory.
        unchanged, size = access.feeds == "dot unchanged", access.elements * access.itemsize
        shared, direct = (ahead > 0) | unchanged, (ahead > 0) & (not self._amd)
        in_use = unchanged & (self.grouped > 0)  # a warp group reads its operands in its own time
        self._buffers[block.loop] += size * shared * np.maximum(ahead + in_use, 1) * block.compiled
        writes = np.maximum(size / SHARED_BYTES_PER_CYCLE, requests * self.warps)
        self.cycles["shared"][place] += shared * writes * (1 if unchanged else 2)
        self.cycles["shared"][place] += size * (self._copies_of(access.part) - 1) / SHARED_BYTES_PER_CYCLE
        self.cycles["requests"][place] += requests * ~direct * REQUEST_CYCLES
        staged = requests * (shared & ~direct)
        self._issue(place, 2 * staged)
        words = np.ceil(self._vector(access) * access.itemsize / 4) + 2 * access.scattered
        self._staging[block.loop] += (staged * words + direct * ahead * STAGE_REGISTERS) * block.compiled

        hidden = 1 if self._amd else np.maximum(ahead, 1)  # AMD's registers hold one trip's loads
        self.cycles["transfers"][place] += (ahead == 0) * useful / PORT_BYTES
        self.cycles["prefetch"][place] += (ahead > 0) * useful / PORT_BYTES / hidden
        if access.waits:
            self._barriers(place, 2 * shared)
            self.cycles["loads"][place] += (ahead == 0) * LOAD_CYCLES / np.sqrt(np.maximum(block.copies, 1))
            self.cycles["prefetch"][place] += (ahead > 0) * LOAD_CYCLES / hidden

    def _trips_ahead(self, access: Access) -> Any:
        """How early the compiler issues a load. It pipelines those of products, or all if the loop asks."""
        place = self._blocks[access.block].loop
        loop = self._blocks[place]
        if loop.stages is None and access.feeds == "nothing" and not (access.bulk and self._hopper):
            return self._zero
        ahead = np.maximum((self._stages if loop.stages is None else loop.stages + self._zero) - 1, 0)
        if any(each.indirect and self._blocks[each.block].loop == place for each in self._counts.accesses):
            ahead = np.floor(ahead / 2)
        return ahead * loop.may_pipeline * (self._vector(access) * access.itemsize >= 4)

    def _registers(self) -> tuple[Array, Array]:
        """Of one thread: what it must hold at once, and what it would hold with every load issued early.

        The shares are from a regression on compiled kernels.
        """
        live, sizes = self._counts.live, []
        for each in live:
            elements = self._per_thread(each.elements * self._copies_of(each.part))
            held = elements * max(each.itemsize, 1) / 4
            if each.load is not None:
                access = self._counts.accesses[each.load]
                held = np.maximum(held, elements / self._vector(access)) * (access.feeds != "dot unchanged")
            sizes.append(held * self._blocks[each.block].compiled)
        starts, ends, is_address = np.reshape([(x.start, x.end, x.is_address) for x in live], (-1, 3)).T

        def peak(points: list[int], *, addresses: bool) -> Any:
            at = np.array(points)[:, None]
            held = (starts <= at) & (at < ends) & (is_address == addresses)
            return (held @ np.reshape(sizes, (-1, len(self.warps)))).max(axis=0, initial=0)

        joins = [each.start for each in live if each.joins]
        loads = [each.start for each in live if each.load is not None]
        firm = np.maximum(peak(joins, addresses=False), self.accumulators)
        staging, addresses = self._staging.max(axis=0), self._addresses.max(axis=0)
        needed = 20 + 1.05 * firm + 0.5 * self._fragments + 0.6 * staging + 0.35 * addresses
        early = 0.65 * np.maximum(peak(loads, addresses=False) - firm, 0)
        early += 0.35 * peak(loads, addresses=True) + 0.4 * addresses
        return needed, needed + np.minimum(early, 100)

    def _register_limit(self) -> Array:
        target, options = self._target, self._counts.options
        limit = np.minimum(
            target.registers_per_cu / self.threads, min(target.registers_per_thread, GENERAL_REGISTERS)
        )
        limit = np.minimum(limit, target.registers_per_thread / np.maximum(options["waves_per_eu"], 1))
        return np.where(options["maxnreg"], np.minimum(options["maxnreg"], limit), limit)

    def _occupancy(self) -> Any:
        """The programs that one compute unit holds at once; at least 1."""
        target, simds = self._target, self._traits.simds
        registers = np.ceil(np.minimum(self.registers, self.register_limit) / 8) * 8
        each_simd = np.floor(target.registers_per_cu / target.warp_size / simds / registers)
        by_warps = np.minimum(each_simd * simds, target.warps_per_cu) / self.warps
        by_shared = target.lds_per_cu / (self.shared + RESERVED_SHARED)
        return np.clip(np.floor(np.minimum(by_warps, by_shared)), 1, MOST_PROGRAMS)
