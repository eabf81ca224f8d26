"""A split-K GEMM as a function template: how well it picks after `tune`, and what a warm call adds.

kernelpick tune -- python benchmarks/split_k.py train [SECONDS]   # 45 by default, compiling included
python benchmarks/split_k.py unseen [COUNT]                       # picks against the best of the whole space
python benchmarks/split_k.py warm                                 # the host's time, beside the bare function
"""

import itertools
import random
import sys
import time
from contextlib import suppress
from functools import partial
from statistics import geometric_mean, median

import torch
import triton
import triton.language as tl

import kernelpick as kp
from kernelpick.jit.device import current_device
from kernelpick.jit.timing import Timer
from kernelpick.runtime.models import installed_path

TILES = [(16, 32, 256, 4), (16, 64, 128, 4), (16, 128, 128, 4), (32, 64, 128, 4), (64, 32, 128, 4)]
TILES += [(64, 64, 128, 4), (64, 128, 64, 4), (128, 64, 64, 4), (128, 128, 64, 8)]
FIELDS = ("BLOCK_M", "BLOCK_N", "BLOCK_K", "num_warps")
CALLS = 100  # in a burst, and bursts of each side


@triton.jit(do_not_specialize=["m", "steps"])
def partial_products(
    x, weight, out, m, n, k, steps, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr
):
    rows = (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    columns = (tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in range(steps):
        depth = (tl.program_id(2) * steps + step) * BLOCK_K + tl.arange(0, BLOCK_K)
        left = tl.load(x + rows * k + depth[None, :], (rows < m) & (depth < k)[None, :], other=0.0)
        right = tl.load(
            weight + columns * k + depth[:, None], (columns < n) & (depth < k)[:, None], other=0.0
        )
        total = tl.dot(left, right, total)
    tl.store(out + (tl.program_id(2) * m + rows) * n + columns, total, (rows < m) & (columns < n))


@triton.jit
def add_parts(parts, out, size, PARTS: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(parts + tl.arange(0, PARTS)[:, None] * size + at[None, :], (at < size)[None, :])
    tl.store(out + at, tl.sum(values, 0), at < size)


@kp.template(
    key=["x_0", "weight_0", "weight_1"],
    enum={"SPLIT_K": [1, 2, 4, 8, 16], "num_stages": [4]},
    grid_variants=[dict(zip(FIELDS, tile, strict=True)) for tile in TILES],
)
def linear(x, weight, *, SPLIT_K, BLOCK_M, BLOCK_N, BLOCK_K, num_warps, num_stages):
    """`x @ weight.T`, of contiguous tensors."""
    (m, k), n = x.shape, len(weight)
    out = x.new_empty(m, n)
    parts = out if SPLIT_K == 1 else x.new_empty(SPLIT_K, m, n, dtype=torch.float32)
    grid, steps = (-(-m // BLOCK_M), -(-n // BLOCK_N), SPLIT_K), -(-k // (BLOCK_K * SPLIT_K))
    partial_products[grid](
        x,
        weight,
        parts,
        m,
        n,
        k,
        steps,
        BLOCK_M,
        BLOCK_N,
        BLOCK_K,
        num_warps=num_warps,
        num_stages=num_stages,
    )
    if SPLIT_K > 1:
        add_parts[(-(-m * n // 512),)](parts, out, m * n, SPLIT_K, 512)
    return out


def shapes(seed):
    """From one token to a small batch, where splitting k can pay."""
    rng = random.Random(seed)
    while True:
        yield tuple(
            step * round(2 ** rng.uniform(*ends))
            for step, ends in [(1, (0, 9)), (128, (1, 6)), (128, (3, 7))]
        )


def tensors(m, n, k):
    device = current_device().handle
    return torch.randn(m, k, dtype=torch.half, device=device), torch.randn(
        n, k, dtype=torch.half, device=device
    ) / k**0.5


def train(seconds=45):
    end = time.monotonic() + float(seconds)
    for count, shape in enumerate(shapes(0), 1):
        linear(*tensors(*shape))
        if time.monotonic() > end:
            return print(f"{count} shapes timed")
    return None


def unseen(count=100):
    device, space = current_device(), linear._runner.space
    if not installed_path(space.spec, device.target.arch).exists():
        sys.exit("there is no model yet; run the `train` command under `kernelpick tune`")
    seen, timer, scores = set(itertools.islice(shapes(0), 5000)), Timer(device), []
    for shape in itertools.islice(itertools.filterfalse(seen.__contains__, shapes(1)), int(count)):
        x, weight = tensors(*shape)
        picked, calls = linear.pick(x, weight), {}  # a call would measure a shape outside the model's range
        out = linear.using(picked)(x, weight)
        torch.testing.assert_close(out.float(), x.float() @ weight.float().T, atol=4e-3, rtol=2e-3)
        for variant in space.variants(device.target):
            with suppress(triton.OutOfResources):
                (call := partial(linear.__wrapped__, x, weight, **variant.metadata))()
                calls[variant] = call
        first = dict(zip(calls, map(median, timer.sample([*calls.values()], [5] * len(calls))), strict=True))
        # The leaders are timed again, so that the best is not merely the luckiest of many.
        finalists = [*dict.fromkeys([picked, *sorted(first, key=first.get)[:3]])]
        times = [*map(median, timer.sample([calls[each] for each in finalists], [21] * len(finalists)))]
        scores.append(min(times) / times[0])
    mean, worst = geometric_mean(scores), min(scores)
    print(f"{len(scores)} unseen shapes: picks reach {mean:.3f} of the best, and at worst {worst:.3f}")


def warm():
    """Both sides run the same variant, in alternating bursts, from an empty queue."""
    x, weight = tensors(16, 256, 1024)
    linear(x, weight)
    bare, config = linear.__wrapped__, linear.best_config.all_kwargs()
    config.pop("num_ctas", None)
    sides, bursts = [lambda: bare(x, weight, **config), lambda: linear(x, weight)], [[], []]
    for _, (call, times) in itertools.product(range(CALLS), zip(sides, bursts, strict=True)):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(CALLS):
            call()
        times.append(1e6 * (time.perf_counter() - start) / CALLS)
    added = median(ours - theirs for theirs, ours in zip(*bursts, strict=True))
    print(f"the bare function takes {median(bursts[0]):.1f} us, and a warm call adds {added:.2f} us")


if __name__ == "__main__":
    commands = {command.__name__: command for command in (train, unseen, warm)}
    if len(sys.argv) < 2 or sys.argv[1] not in commands:
        sys.exit(__doc__)
    commands[sys.argv[1]](*sys.argv[2:])
