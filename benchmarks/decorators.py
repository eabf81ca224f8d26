"""What the decorators cost and save, beside plain Triton. Needs a GPU.

python benchmarks/decorators.py launch                  # the host's time for a warm launch
kernelpick tune -- python benchmarks/decorators.py train
python benchmarks/decorators.py unseen                  # 100 new shapes, against triton.autotune
"""

import csv
import itertools
import sys
import time
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median

import torch
import triton
from gemm import TUTORIAL
from latency import each_us

import kernelpick as kp
from kernelpick.jit.device import current_device
from kernelpick.jit.timing import Timer
from kernelpick.packs.gemm import host, kernels

TRAINING, UNSEEN, LAUNCHES = 300, 100, 10_000
CONFIGS = [
    triton.Config({"BLOCK_M": m, "BLOCK_N": n, "BLOCK_K": k, "WRAP_M": m > 64}, warps, stages)
    for m, n, k, stages, warps in TUTORIAL
]
FLAGS = {"WIDE": False, "WRAP_N": True}


def decorated(decorator):
    return decorator(CONFIGS, key=["m", "n", "k"])(kernels.gemm)


def arguments(m, n, k):
    x, weight, out = (
        torch.randn(shape, dtype=torch.bfloat16, device="cuda") for shape in [(m, k), (n, k), (m, n)]
    )
    return x, weight, None, out, m, n, k, k, 1, k, 1, None, n, 1


def grid(meta):
    return (-(-meta["m"] // meta["BLOCK_M"]) * -(-meta["n"] // meta["BLOCK_N"]),)


def launch():
    args, ours, theirs = arguments(16, 16, 64), decorated(kp.autotune), decorated(triton.autotune)
    compiled = ours[grid](*args, **FLAGS)
    config = ours.best_config.all_kwargs()
    values = [*args, *((config | FLAGS)[name] for name in kernels.gemm.arg_names[len(args) :])]
    head = (1, 1, 1, torch.cuda.current_stream().cuda_stream, compiled.function, compiled.packed_metadata)
    plan = kp.engine("gemm").plan(*args[:2], knobs={"split_k": 1})
    calls = {
        "triton.autotune": lambda: theirs[grid](*args, **FLAGS),
        "triton.jit": lambda: kernels.gemm[grid](*args, **FLAGS, **config),
        "kp.autotune": lambda: ours[grid](*args, **FLAGS),
        "the compiled kernel's run": lambda: compiled.run(*head, None, None, None, *values),
        "plan.launch": lambda: plan.launch(*args[:4]),
    }
    for label, call in calls.items():
        print(f"{label}: {each_us(call, [{}] * LAUNCHES):.1f} us")


def is_plain(m, n, k):
    """One specialisation, so that compiling takes little time; and no offset needs 64 bits."""
    return n % 16 == k % 16 == 0 and max(m * k, n * k, m * n) < 2**30


def train():
    kernel = decorated(kp.autotune)
    shapes = ((each["m"], each["n"], each["k"]) for each in host.problems(0))
    for shape in itertools.islice((shape for shape in shapes if is_plain(*shape)), TRAINING):
        kernel[grid](*arguments(*shape), **FLAGS)


def unseen():
    with (Path(__file__).parent / "data" / "gemm_unseen.csv").open() as file:
        shapes = [tuple(int(row[name]) for name in "mnk") for row in csv.DictReader(file)]
    workload = [arguments(*shape) for shape in [shape for shape in shapes if is_plain(*shape)][:UNSEEN]]
    decorated(triton.autotune)[grid](*arguments(16, 16, 64), **FLAGS)  # compiles every binary, for both
    ours, theirs, seconds = decorated(kp.autotune), decorated(triton.autotune), []
    if not ours._runner.chooser().predictor.models:
        sys.exit("there is no model yet; run the `train` command under `kernelpick tune`")
    for kernel in (ours, theirs):
        start = time.perf_counter()
        for args in workload:
            kernel[grid](*args, **FLAGS)
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    timer, ratios = Timer(current_device()), []
    for args in workload:
        calls = [partial(kernel[grid], *args, **FLAGS) for kernel in (ours, theirs)]
        our_us, their_us = map(median, timer.sample(calls, [21, 21]))
        ratios.append(their_us / our_us)
    print(f"{len(workload)} shapes: {seconds[0]:.2f} s against {seconds[1]:.1f} s")
    print(
        f"the kernels' speed over triton.autotune's: {geometric_mean(ratios):.3f}, at worst {min(ratios):.3f}"
    )


if __name__ == "__main__":
    commands = {command.__name__: command for command in (launch, train, unseen)}
    if len(sys.argv) != 2 or sys.argv[1] not in commands:
        sys.exit(__doc__)
    commands[sys.argv[1]]()
