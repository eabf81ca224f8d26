"""What the decorators cost and save, beside plain Triton. Needs a GPU.

kernelpick tune -- python benchmarks/decorators.py train
python benchmarks/decorators.py unseen [FILE.csv]       # 100 new shapes, against triton.autotune
"""

import csv
import itertools
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median

import torch
import triton
from gemm import CONFIGS
from precompile import in_parallel

import kernelpick as kp
from kernelpick.jit.device import current_device
from kernelpick.jit.timing import Timer
from kernelpick.packs.gemm import host, kernels
from kernelpick.runtime.models import installed_path

TRAINING, UNSEEN = 300, 100
FLAGS = {"WIDE": False, "WRAP_N": True}


def decorated(decorator):
    return decorator(CONFIGS, key=["m", "n", "k"])(kernels.gemm)


def normal(shape):
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def dtype_only(shape):
    return torch.bfloat16


def arguments(m, n, k, make=normal):
    x, weight, out = map(make, [(m, k), (n, k), (m, n)])
    return x, weight, None, out, m, n, k, k, 1, k, 1, None, n, 1


def grid(meta):
    return (-(-meta["m"] // meta["BLOCK_M"]) * -(-meta["n"] // meta["BLOCK_N"]),)


def is_plain(m, n, k):
    """One specialisation, so that compiling takes little time; and no offset needs 64 bits."""
    return n % 16 == k % 16 == 0 and max(m * k, n * k, m * n) < 2**30


def compile_for(shapes):
    """Every binary that these shapes need, compiled and loaded. Both autotuners then share them."""

    def binaries():
        return {
            kernels.gemm.warmup(
                *arguments(*shape, make=dtype_only), grid=grid, **FLAGS, **config.all_kwargs()
            )
            for shape in shapes
            for config in CONFIGS
        }

    with in_parallel():
        binaries()
    for binary in binaries():
        with suppress(triton.OutOfResources):
            binary[1, 1, 1]  # loads it


def train():
    drawn = ((each["m"], each["n"], each["k"]) for each in host.problems(0))
    shapes = list(itertools.islice((shape for shape in drawn if is_plain(*shape)), TRAINING))
    kernel, start = decorated(kp.autotune), time.perf_counter()
    compile_for(shapes)
    print(f"compiled after {time.perf_counter() - start:.0f} s", flush=True)
    for shape in shapes:
        kernel[grid](*arguments(*shape), **FLAGS)
    print(f"{len(shapes)} shapes timed after {time.perf_counter() - start:.0f} s")


def first_calls(kernel, workload):
    """The config that each call got, and the seconds that it took."""
    for args in workload:
        start = time.perf_counter()
        kernel[grid](*args, **FLAGS)
        torch.cuda.synchronize()
        yield kernel.best_config, time.perf_counter() - start


def unseen(table="unseen.csv"):
    if not installed_path(decorated(kp.autotune)._runner.space.spec, current_device().target.arch).exists():
        sys.exit("there is no model yet; run the `train` command under `kernelpick tune`")
    with (Path(__file__).parent / "data" / "gemm_unseen.csv").open() as file:
        shapes = [tuple(int(row[name]) for name in "mnk") for row in csv.DictReader(file)]
    shapes = [shape for shape in shapes if is_plain(*shape)][:UNSEEN]
    compile_for(shapes)
    workload = [arguments(*shape) for shape in shapes]
    sides = {"kernelpick": decorated(kp.autotune), "triton": decorated(triton.autotune)}
    timer, firsts, ratios = Timer(current_device()), [], []
    torch.cuda.synchronize()
    with Path(table).open("w", newline="", buffering=1) as file:
        for name, kernel in sides.items():
            firsts.append(list(first_calls(kernel, workload)))
            print(f"{name}: {len(shapes)} shapes in {sum(s for _, s in firsts[-1]):.2f} s", flush=True)
        out = csv.writer(file)
        out.writerow([*"mnk", *(f"{name}_{what}" for name in sides for what in ("config", "first_s", "us"))])
        for shape, args, ours, theirs in zip(shapes, workload, *firsts, strict=True):
            # Both go the same way, so that neither side's time on the host can count.
            calls = [partial(kernels.gemm[grid], *args, **FLAGS, **c.all_kwargs()) for c, _ in (ours, theirs)]
            our_us, their_us = map(median, timer.sample(calls, [21, 21]))
            out.writerow([*shape, *ours, our_us, *theirs, their_us])
            ratios.append(their_us / our_us)
    print(
        f"the kernels' speed over triton.autotune's: {geometric_mean(ratios):.3f}, at worst {min(ratios):.3f}"
    )


if __name__ == "__main__":
    commands = {command.__name__: command for command in (train, unseen)}
    if len(sys.argv) < 2 or sys.argv[1] not in commands:
        sys.exit(__doc__)
    commands[sys.argv[1]](*sys.argv[2:])
