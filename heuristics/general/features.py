"""The time that each part of a GPU needs for a call, and the general model's inputs, which follow from it."""

from functools import lru_cache
from itertools import accumulate, pairwise, starmap
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kernelpick.heuristics.general.demands import (
    LINE,
    PIPES,
    PORT_BYTES,
    REQUEST_CYCLES,
    WAITS,
    Demands,
    Moved,
)
from kernelpick.heuristics.model import Floats
from kernelpick.heuristics.prior import CYCLE_SECONDS, LOAD_CYCLES, traits
from kernelpick.variants.counts import Counts, Sizes
from kernelpick.variants.target import Target

# Round figures, which a model corrects with a factor for each term.
START_CYCLES, CONTENDED_CYCLES, LAUNCH_CYCLES, MOST_CYCLES = 400, 20, 7500, 1e15
L2_BYTES, ATOMIC_BYTES = 48, 8  # a cycle, for one compute unit among all
AMD_L2_COST = 3  # beside NVIDIA's
L1_BYTES = 2**16  # a tensor of this size is found there half the time

# The terms of each limit add up, and the limits overlap.
LIMITS = {
    "vector units": ["issue"],
    "special functions": ["special"],
    "matrix units": ["matrix"],
    "shared memory": ["shared"],
    "memory requests": ["cache"],
    "spills": ["spills"],
    "latency": [*WAITS, "start", "own issue", "own matrix", "own shared"],
    "memory": ["l2", "dram", "short runs", "second pass", "atomics", "contention"],
    "starting programs": ["dispatch"],
}
TERMS = [term for terms in LIMITS.values() for term in terms]
IN_LIMIT = np.array([[term in terms for term in TERMS] for terms in LIMITS.values()], dtype=np.float32)
_ONES = np.ones(len(LIMITS), dtype=np.float32)
_LATENCY, _L2 = [*LIMITS].index("latency"), TERMS.index("l2")
_IN_SIMDS, _PIPES, _WAITS = slice(TERMS.index("shared")), slice(len(PIPES)), slice(len(PIPES), _L2)
_BY_BLOCK = ("trips", *TERMS[:_L2])
_ROW = {name: row for row, name in enumerate(("trips", *TERMS))}
_ACCESSES = ("load", "store", "atomic")

# Each with the range that it is clipped to. Its logarithm is the input.
FACTS = {
    "programs for a unit": (1 / 16, 256),
    "waves": (1 / 4, 32),
    "busy units": (1 / 8, 1),
    "full waves": (1 / 8, 1),
    "resident programs": (1, 32),
    "resident warps": (1, 64),
    "bytes in flight": (1 / 50, 64),
    "bytes a request": (1, 16),
    "wasted sectors": (1, 32),
    "reuse": (1, 1024),
    "stores": (1 / 64, 1),
    "footprint": (1 / 8, 8),
    "trips": (1, 128),
    "longest program": (1, 3),
    "fill": (1 / 16, 1),
    "bytes a program": (256, 2**24),
    "requests a wait": (1 / 2, 256),
    "possible warps": (1, 64),
    "warps": (1, 32),
    "needed share of registers": (1 / 2, 3 / 2),
    "wanted share of registers": (1 / 2, 3 / 2),
    "needed registers": (16, 512),
    "wanted registers": (16, 512),
    "share of shared memory": (1 / 64, 1),
    "trips ahead": (1, 8),
    "warp groups": (1, 2),
    "accumulators": (4, 512),
    "columns a warp": (8, 256),
    "bytes in flight a thread": (2, 2048),
}
_COMPARED = ["units", "latency", "l2"]
INPUTS = [
    *TERMS,
    *FACTS,
    *_COMPARED,
    *(f"{each} over the least" for each in _COMPARED),
    "lag",
    "lead",
    "size",
]
LAG, _LEAD, _SIZE = map(INPUTS.index, ("lag", "lead", "size"))
_ENDS = accumulate(map(len, (TERMS, FACTS, _COMPARED, _COMPARED)), initial=0)
_OF_TERMS, _OF_FACTS, _OF_COMPARED, _OVER_LEAST = starmap(slice, pairwise(_ENDS))


class Described(NamedTuple):
    """The configs of one call. The last axis is theirs."""

    cycles: Floats  # for each of TERMS
    facts: Floats  # for each of FACTS

    def take(self, rows: NDArray[np.intp]) -> "Described":
        return Described(self.cycles.take(rows, axis=1), self.facts.take(rows, axis=1))

    def fact(self, name: str) -> Any:
        return self.facts[[*FACTS].index(name)]


class Describer:
    """For one reading of a kernel, on one target."""

    def __init__(self, counts: Counts, target: Target) -> None:
        demands, accesses = Demands(counts, target), counts.accesses
        self._target, self._simds = target, traits(target).simds
        self._threads = np.asarray(demands.threads, dtype=float)
        self._fits = (
            (demands.shared <= target.lds_size)
            & (demands.threads <= target.max_threads)
            & (counts.compiles > 0)
        )
        self._warps, self._occupancy, self._in_flight = map(
            _floats, (demands.warps, demands.occupancy, demands.in_flight)
        )

        # A program waits for its products, unless a warp group runs them beside the loop.
        cycles, idle = demands.cycles, np.maximum(self._simds / demands.warps, 1)
        beside = demands.grouped * sum(not dot.awaited for dot in counts.dots) / max(len(counts.dots), 1)
        own = {
            "start": np.eye(len(counts.blocks), 1) * np.full_like(idle, START_CYCLES),
            "own issue": cycles["issue"] * 2 * self._simds / demands.warps,
            "own matrix": cycles["matrix"] * idle * (1 - beside) / 2,
            "own shared": (cycles["shared"] + cycles["cache"]) / 4,
        }
        self._by_block = _floats([(cycles | own)[name] for name in _BY_BLOCK]).swapaxes(0, 1).copy()
        self._in_body = np.zeros((len(_ROW), len(idle)), dtype=np.float32)  # the first block, which runs once
        self._in_body[: len(_BY_BLOCK)] = self._by_block[0]

        self._blocks = np.array([each.block for each in accesses], dtype=np.intp)
        self._tensors = np.array([each.tensor for each in accesses], dtype=np.intp)
        self._in_tensor = _floats(np.arange(self._tensors.max(initial=-1) + 1)[:, None] == self._tensors)
        first_loops = {each.tensor: counts.blocks[each.block].loop for each in reversed(accesses)}
        self._loads, self._stores, self._atomics = _floats(
            [[each.kind == kind for each in accesses] for kind in _ACCESSES]
        )
        self._again = self._loads * [
            first_loops[each.tensor] != counts.blocks[each.block].loop for each in accesses
        ]
        self._has_second_pass, self._has_atomics = self._again.any(), self._atomics.any()
        moved = _floats(demands.moved).reshape(-1, len(Moved._fields), len(idle))
        self._useful, touched, short, width = moved.swapaxes(0, 1).copy()
        self._moved = _floats([self._useful, touched, touched * short, self._useful * width])

        fixed = {
            "possible warps": demands.occupancy * demands.warps,
            "warps": demands.warps,
            "needed share of registers": demands.needed / demands.register_limit,
            "wanted share of registers": demands.registers / demands.register_limit,
            "needed registers": demands.needed,
            "wanted registers": demands.registers,
            "share of shared memory": demands.shared / target.lds_size,
            "trips ahead": demands.ahead + 1,
            "warp groups": demands.grouped + 1,
            "accumulators": demands.accumulators,
            "columns a warp": demands.warp_columns,
            "bytes in flight a thread": demands.in_flight / demands.threads,
        }
        self._every = np.ones(len(accesses), dtype=np.float32)  # a product with it is quicker than `sum`
        self._one = np.ones_like(self._warps)  # NumPy takes longer over a number than over a column
        self._units, self._cached = self._one * target.cu_count, self._loads * L1_BYTES
        self._fixed = {name: _floats(each) for name, each in fixed.items()}

    def fits(self, sizes: Sizes) -> NDArray[np.bool_]:
        """Which configs should compile, fit and launch."""
        fits: NDArray[np.bool_] = self._fits
        for amount, most in self._target.grid_bounds(*sizes.grid, self._threads):
            fits = fits & (amount <= most)
        return fits

    def __call__(self, sizes: Sizes) -> Described:
        target, rate = self._target, self._target.peak_memory_bandwidth * CYCLE_SECONDS
        one, units = self._one, self._units
        ends, tensor_bytes = _floats(sizes.runs), _floats(sizes.tensor_bytes)
        programs, runs = np.maximum(_floats(sizes.programs), one), ends[:, 0]
        if is_uneven := runs.tobytes() != ends[:, 1].tobytes():  # the first program is unlike the last
            runs = (runs + ends[:, 1]) / 2
        cycles = self._in_body.copy()
        in_blocks = cycles[: len(_BY_BLOCK)]
        for block in range(1, len(runs)):
            in_blocks += self._by_block[block] * runs[block]
        longest = one
        if is_uneven:
            issued = np.einsum("bc,bsc->sc", self._by_block[:, _ROW["issue"]], ends)
            longest = (np.maximum(issued[0], issued[1]) + 1) / (cycles[_ROW["issue"]] + 1)

        each_unit = programs / units
        queue, spread = np.ceil(each_unit), each_unit / self._occupancy
        resident, waves = np.minimum(queue, self._occupancy), np.ceil(queue / self._occupancy)
        running = np.minimum(resident, each_unit) * units

        # The bytes of one program, and those of the launch that come from device memory
        times, size = runs.take(self._blocks, axis=0), tensor_bytes[self._tensors]
        moved = times * _floats(sizes.fill) * self._moved
        useful, touched, sums = moved[0], moved[1], self._every @ moved
        needed, sectors, short, widths = sums[0] + one, sums[1], sums[2], sums[3]
        traffic = (self._every - self._cached / (size + L1_BYTES)).dot(touched) + one
        unique = np.minimum(self._in_tensor.dot(touched) * programs, tensor_bytes[:, None]).sum(axis=0) + one

        requests, loads = cycles[_ROW["requests"]], cycles[_ROW["loads"]]
        facts = self._fixed | {
            "programs for a unit": each_unit,
            "waves": spread,
            "busy units": each_unit / queue,
            "full waves": each_unit / (waves * resident),
            "resident programs": resident,
            "resident warps": resident * self._warps,
            "bytes in flight": self._in_flight * running / (rate * LOAD_CYCLES),
            "bytes a request": widths / needed,
            "wasted sectors": sectors / needed,
            "reuse": traffic * programs / unique,
            "stores": self._stores.dot(touched) / traffic,
            "footprint": unique / target.l2_size,
            "trips": cycles[_ROW["trips"]],
            "longest program": longest,
            "fill": needed / (self._every.dot(times * self._useful) + one),
            "bytes a program": traffic,
            "requests a wait": requests / (loads + one) * (LOAD_CYCLES / REQUEST_CYCLES),
        }

        l2_cost = AMD_L2_COST if target.vendor == "amd" else 1
        cycles[_ROW["l2"]] = traffic * np.maximum(
            queue * (l2_cost / PORT_BYTES), each_unit * (l2_cost / L2_BYTES)
        )
        cycles[_ROW["dram"]] = unique / rate
        cycles[_ROW["short runs"]] = cycles[_ROW["dram"]] * short / (sectors + sectors + one)
        if self._has_second_pass:
            evicted = (traffic * running * (2 / target.l2_size) - 1).clip(0, 1)
            cycles[_ROW["second pass"]] = self._again @ touched * programs * evicted / rate
        if self._has_atomics:
            cycles[_ROW["atomics"]] = self._atomics / ATOMIC_BYTES @ touched * each_unit
            contended = self._atomics * CONTENDED_CYCLES / np.maximum(size, LINE)
            cycles[_ROW["contention"]] = contended @ useful * programs
        cycles[_ROW["dispatch"]] = programs
        prefetch = cycles[_ROW["prefetch"]]
        prefetch -= np.minimum(prefetch, cycles[_ROW["own issue"]])

        cycles = cycles[1:]
        cycles[_IN_SIMDS] *= np.maximum(self._simds / facts["resident warps"], one)  # some may be idle
        cycles[_PIPES] *= queue
        cycles[_WAITS] *= (waves + np.maximum(spread, one)) / 2  # the waves overlap in part
        if is_uneven:
            cycles *= 1 + 2 / 3 * np.minimum(longest - 1, 1) / waves
        if not cycles.flat[cycles.argmax()] <= MOST_CYCLES:  # or NaN
            np.fmin(cycles, MOST_CYCLES, out=cycles)
        return Described(cycles, _floats([facts[name] for name in FACTS]))


def _floats(values: Any) -> Any:
    return np.asarray(values, dtype=np.float32)


def estimate(cycles: Floats) -> tuple[Floats, Floats]:
    """Each limit's cycles, and the launch's."""
    limits = IN_LIMIT.dot(cycles)
    return limits, _overlapped(limits) + LAUNCH_CYCLES


def _overlapped(limits: Floats) -> Any:
    return np.sqrt(_ONES[: len(limits)].dot(limits * limits))


def inputs(described: Described, factors: Floats) -> Floats:
    """A row for each of INPUTS. Some compare a config with the others."""
    cycles = described.cycles * factors[:, None]
    limits, total = estimate(cycles)
    best, (low, high) = total[total.argmin()], _ranges(len(total))
    compared = np.array([_overlapped(limits[_PIPES]), limits[_LATENCY], cycles[_L2]])
    padded, rows = compared + best / 3, np.empty((len(INPUTS), len(total)), dtype=cycles.dtype)
    np.sqrt(cycles / total, out=rows[_OF_TERMS])
    np.log2(np.fmin(np.fmax(described.facts, low), high), out=rows[_OF_FACTS])
    np.sqrt(compared / total, out=rows[_OF_COMPARED])
    np.log2(padded / padded.min(axis=1, keepdims=True), out=rows[_OVER_LEAST])
    np.sqrt(np.log2(total / best, out=rows[LAG]), out=rows[_LEAD])
    rows[_SIZE] = np.log2(best)
    return rows


@lru_cache(8)
def _ranges(configs: int) -> tuple[Floats, Floats]:
    low, high = _floats([*FACTS.values()]).T
    return widened(low, configs), widened(high, configs)


def widened(values: Floats, configs: int) -> Floats:
    """A column for each config. NumPy takes three times as long if it has to broadcast one."""
    return values[:, None].repeat(configs, axis=1)


def limit_of(described: Described, factors: Floats) -> list[str]:
    """What each config's time is mostly spent on."""
    limits, total = estimate(described.cycles * factors[:, None])
    found = []
    facts = map(described.fact, ("programs for a unit", "waves", "busy units", "full waves"))
    for place, cycles, each_unit, waves, busy, full in zip(limits.argmax(axis=0), total, *facts, strict=True):
        name = [*LIMITS][place]
        if cycles < 2 * LAUNCH_CYCLES:
            name = "the launch"
        elif name != "memory" and each_unit < 0.75:
            name = "too few programs"
        elif name != "memory" and (full if name == "latency" else busy) < 0.75:
            name = "a last wave"
        elif name == "latency" and waves > 1:
            name = "occupancy"
        found.append(name)
    return found
