"""The time that each part of a GPU needs for a call, and the general model's inputs, which follow from it."""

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
_LATENCY, _L2 = [*LIMITS].index("latency"), TERMS.index("l2")
_IN_SIMDS, _PIPES, _WAITS = slice(TERMS.index("shared")), slice(len(PIPES)), slice(len(PIPES), _L2)
_BY_BLOCK = ("trips", *TERMS[:_L2])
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
_LOW, _HIGH = np.array([*FACTS.values()], dtype=np.float32).T[:, :, None]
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
        self.fits = (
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
        self._by_block = _floats([(cycles | own)[name] for name in _BY_BLOCK])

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
        self._fixed = {name: _floats(each) for name, each in fixed.items()}

    def __call__(self, sizes: Sizes) -> Described:
        target, rate = self._target, self._target.peak_memory_bandwidth * CYCLE_SECONDS
        programs, ends, tensor_bytes = map(
            _floats, (np.maximum(sizes.programs, 1), sizes.runs, sizes.tensor_bytes)
        )
        runs = (ends[:, 0] + ends[:, 1]) / 2
        cycles = np.zeros((len(TERMS) + 1, len(programs)), dtype=np.float32)
        term = dict(zip(("trips", *TERMS), cycles, strict=True))  # each a view of its row
        np.einsum("kbc,bc->kc", self._by_block, runs, out=cycles[: len(_BY_BLOCK)])
        issued = np.einsum("bc,bsc->sc", self._by_block[_BY_BLOCK.index("issue")], ends)

        each_unit = programs / target.cu_count
        queue, spread = np.ceil(each_unit), each_unit / self._occupancy
        resident, waves = np.minimum(queue, self._occupancy), np.ceil(queue / self._occupancy)
        running = np.minimum(resident, each_unit) * target.cu_count

        # The bytes of one program, and those of the launch that come from device memory
        times, size = runs.take(self._blocks, axis=0), tensor_bytes[self._tensors]
        moved = times * _floats(sizes.fill) * self._moved
        useful, touched, (needed, sectors, short, widths) = moved[0], moved[1], moved.sum(axis=1)
        needed += 1
        traffic = (1 - self._loads * L1_BYTES / (size + L1_BYTES)).dot(touched) + 1
        unique = np.minimum(self._in_tensor.dot(touched) * programs, tensor_bytes[:, None]).sum(axis=0) + 1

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
            "trips": term["trips"],
            "longest program": (np.maximum(issued[0], issued[1]) + 1) / (term["issue"] + 1),
            "fill": needed / ((times * self._useful).sum(axis=0) + 1),
            "bytes a program": traffic,
            "requests a wait": term["requests"] / (term["loads"] + 1) * (LOAD_CYCLES / REQUEST_CYCLES),
        }

        l2_cost = AMD_L2_COST if target.vendor == "amd" else 1
        term["l2"][:] = traffic * np.maximum(queue * (l2_cost / PORT_BYTES), each_unit * (l2_cost / L2_BYTES))
        term["dram"][:] = unique / rate
        term["short runs"][:] = term["dram"] * short / (2 * sectors + 1)
        if self._has_second_pass:
            evicted = (traffic * running * (2 / target.l2_size) - 1).clip(0, 1)
            term["second pass"][:] = self._again @ touched * programs * evicted / rate
        if self._has_atomics:
            term["atomics"][:] = self._atomics / ATOMIC_BYTES @ touched * each_unit
            contended = self._atomics * CONTENDED_CYCLES / np.maximum(size, LINE)
            term["contention"][:] = contended @ useful * programs
        term["dispatch"][:] = programs
        term["prefetch"][:] = np.maximum(term["prefetch"] - term["own issue"], 0)

        cycles = cycles[1:]
        cycles[_IN_SIMDS] *= np.maximum(self._simds / facts["resident warps"], 1)  # some may be idle
        cycles[_PIPES] *= queue
        cycles[_WAITS] *= (waves + np.maximum(spread, 1)) / 2  # the waves overlap in part
        cycles *= 1 + 2 / 3 * np.minimum(facts["longest program"] - 1, 1) / waves
        return Described(np.fmin(cycles, MOST_CYCLES, out=cycles), _floats([facts[name] for name in FACTS]))


def _floats(values: Any) -> Any:
    return np.asarray(values, dtype=np.float32)


def estimate(cycles: Floats) -> tuple[Floats, Floats]:
    """Each limit's cycles, and the launch's."""
    limits = IN_LIMIT.dot(cycles)
    return limits, np.sqrt(np.einsum("lc,lc->c", limits, limits)) + LAUNCH_CYCLES


def inputs(described: Described, factors: Floats) -> Floats:
    """A row for each of INPUTS. Some compare a config with the others."""
    cycles = described.cycles * factors[:, None]
    limits, total = estimate(cycles)
    best = total.min()
    compared = np.array(
        [np.sqrt(np.einsum("lc,lc->c", limits[_PIPES], limits[_PIPES])), limits[_LATENCY], cycles[_L2]]
    )
    padded, lag = compared + best / 3, np.log2(total / best)
    parts = [
        np.sqrt(cycles / total),
        np.log2(np.fmin(np.fmax(described.facts, _LOW), _HIGH)),
        np.sqrt(compared / total),
    ]
    parts += [
        np.log2(padded / padded.min(axis=1, keepdims=True)),
        [lag, np.sqrt(lag), np.full_like(lag, np.log2(best))],
    ]
    return np.concatenate(parts)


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
