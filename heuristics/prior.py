"""The untrained prior: a launch's time, estimated from what it does and from the target's published facts."""

from kernelpick.variants.expr import Expr, Lit, op
from kernelpick.variants.target import Target
from kernelpick.variants.workload import Work, Workload

LAUNCH_SECONDS = 2e-6
MEMORY_LATENCY = 6e-7
STEP_SECONDS = 3e-8
L2_SPEEDUP = 2
BASE_REGISTERS = 32
SIMDS = 4
OVERFLOW_PENALTY = 100


def estimate(workload: Workload, target: Target) -> Expr:
    """The estimated seconds of a variant on a problem."""
    return op("+", *(op("if", work.when, _seconds(work, target), 0) for work in workload))


def shared_bytes(work: Work, target: Target) -> Expr:
    return work.load_bytes * op("max", work.stages - (target.vendor == "amd"), 1)


def registers(work: Work, target: Target) -> Expr:
    held = work.accumulators + work.load_bytes / 4 if target.vendor == "amd" else work.accumulators
    return held / (work.warps * target.warp_size) + BASE_REGISTERS


def occupancy(work: Work, target: Target) -> Expr:
    """The programs that one compute unit holds at once; at least 1."""
    by_shared = target.lds_per_cu / op("max", shared_bytes(work, target), 1)
    by_registers = target.registers_per_cu / target.warp_size / registers(work, target)
    return op(
        "max", op("//", op("min", by_shared, op("min", by_registers, target.warps_per_cu) / work.warps), 1), 1
    )


def _seconds(work: Work, target: Target) -> Expr:
    queue = op("ceil_div", work.programs, target.cu_count)
    rounds = op("ceil_div", queue, occupancy(work, target))
    bandwidth = L2_SPEEDUP * target.peak_memory_bandwidth / target.cu_count
    step = work.flops / (target.peak_flops / target.cu_count) + work.load_bytes / bandwidth
    busy = queue * (work.steps * step + work.store_bytes / bandwidth)
    waiting = rounds * (MEMORY_LATENCY + work.steps * (MEMORY_LATENCY / op("max", work.stages - 1, 1)))
    seconds = op("max", busy, waiting, work.unique_bytes / target.peak_memory_bandwidth)
    overflows = op(
        "or",
        op(">", shared_bytes(work, target), target.lds_size),
        op(">", registers(work, target), target.registers_per_thread),
    )
    return (LAUNCH_SECONDS + seconds) * op("if", overflows, OVERFLOW_PENALTY, Lit(1))
