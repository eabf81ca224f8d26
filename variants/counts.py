"""What a kernel does, as read from its source, for all its configs at once. No device is assumed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[np.float64]
PerConfig: TypeAlias = Array | float  # one number if the configs agree
Part: TypeAlias = tuple[int, int]  # a product's place, and 0 or 1 for an operand, or RESULT

RESULT = 2


class Block(NamedTuple):
    """A straight run of code: the kernel's body, a loop's, or a branch."""

    loop: int  # the place of the nearest loop among the blocks, which may be its own; 0 outside all loops
    compiled: PerConfig  # 0 where a constexpr leaves it out
    copies: PerConfig  # made by unrolling
    stages: PerConfig | None  # that `tl.range` asks for
    may_pipeline: PerConfig  # it is a `for` loop with no other inside, and is not known to run only once


class Arithmetic(NamedTuple):
    """An elementwise operation."""

    block: int
    special: bool  # it also takes the special function unit
    elements: PerConfig
    cost: PerConfig  # instructions for each element
    part: Part | None  # whose layout it has


class Access(NamedTuple):
    """A load, a store or an atomic update of one tile."""

    block: int
    kind: Literal["load", "store", "atomic"]
    tensor: int  # its place in `Sizes.tensor_bytes`
    elements: PerConfig
    itemsize: float
    vector: PerConfig  # elements that the compiler may move in one instruction
    run: PerConfig  # elements that are neighbours in memory
    rows: PerConfig  # that neighbouring threads lie across, where they do not lie along a run
    distinct: PerConfig  # the share of the elements that have an address of their own
    scattered: bool  # its addresses are not constant offsets from one another
    bulk: bool  # through a tensor descriptor
    indirect: bool  # its address comes from a load in the same loop
    waits: bool  # it cannot be issued together with the load before it
    feeds: Literal["nothing", "dot", "dot unchanged"]
    part: Part | None  # whose layout it takes, to be changed there


class Dot(NamedTuple):
    """A matrix product, or a batch of them."""

    block: int
    batch: PerConfig
    m: PerConfig
    n: PerConfig
    k: PerConfig
    itemsize: float
    passes: PerConfig  # through the matrix unit; 0 if it is done in full precision without it
    loaded: tuple[bool, bool]  # whether each operand comes unchanged from a load in this loop
    fixed: tuple[bool, bool]  # whether each is the same in every trip
    along_k: tuple[bool, bool]  # whether each is contiguous along the axis that is summed
    chained: bool  # it feeds another product, or is fed by one
    awaited: bool  # its result is read before the next trip


class Reduction(NamedTuple):
    """A reduction, scan or sort along one axis."""

    block: int
    kind: Literal["reduce", "scan", "sort"]
    elements: PerConfig
    length: PerConfig
    cost: float  # instructions to combine two elements
    vector: PerConfig  # neighbours along the axis that one thread holds
    stride: PerConfig  # threads from one such run to the next
    of_dot: bool  # the tile is laid out as a product's result


class Shuffle(NamedTuple):
    """A tile that changes its layout, through shared memory."""

    block: int
    elements: PerConfig
    itemsize: float
    vector: PerConfig | None  # of a loaded row or column, which may instead be loaded as it is needed


class Live(NamedTuple):
    """A tile that is held from one step of the kernel to a later one."""

    start: int
    end: int
    block: int
    elements: PerConfig
    itemsize: float
    load: int | None  # the access that made it
    part: Part | None  # whose layout it has
    is_address: bool  # or a mask, or an index behind one
    joins: bool  # all that is live here is whole in registers, as at a product, a reduction or a loop's start


@dataclass(frozen=True, eq=False)
class Counts:
    """The code of one program. Calls that Triton specialises alike have the same."""

    options: dict[str, Array]  # `num_warps`, and the others of the compiler, which are 0 where unset
    compiles: PerConfig  # 0 where a static assertion fails
    blocks: Sequence[Block]
    arithmetic: Sequence[Arithmetic]
    accesses: Sequence[Access]
    dots: Sequence[Dot]
    reductions: Sequence[Reduction]
    shuffles: Sequence[Shuffle]
    live: Sequence[Live]
    unread: Sequence[str]  # what had to be guessed


class Sizes(NamedTuple):
    """What the sizes of one call add to the counts. The last axis is the configs'."""

    programs: Array
    grid: tuple[PerConfig, PerConfig, PerConfig]
    runs: Array  # of each block, in the grid's first program and in its last
    fill: Array  # of each access: the share of its elements that the mask keeps
    tensor_bytes: Array


class Launched(NamedTuple):
    """One launch, of the variants in `rows`. An engine's variant may have several."""

    rows: NDArray[np.intp] | slice
    counts: Counts
    sizes: Sizes


class UnreadableError(Exception):
    """The kernel's work cannot be counted. The message says why."""
