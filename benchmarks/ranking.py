"""Host time of `kernelpick.rank`: a kernel's first call, and later calls at new shapes.

    python benchmarks/ranking.py [--cpu]

Each kernel of the corpus is put under `triton.autotune` with 500 configs, or all that it has.
The last line is over those with 500. No GPU is needed.
On a busy machine, `--cpu` counts only the time for which the thread runs.
"""

import itertools
import os
import random
import statistics
import subprocess
import sys
import time

import torch
import triton
import triton.language as tl

CONFIGS, SHAPES, PROCESSES = 500, 20, 3
clock = time.thread_time if "--cpu" in sys.argv else time.perf_counter


def milliseconds(name: str) -> tuple[int, float, list[float]]:
    import kernelpick as kp
    from kernelpick.tuning.corpus import CASES
    from kernelpick.tuning.corpus.sampling import space

    case, rng = CASES[name], random.Random(0)
    configs = []
    for each in rng.sample(space(name), min(CONFIGS, len(space(name)))):
        options = {option: each[option] for option in ("num_warps", "num_stages") if option in each}
        configs.append(triton.Config({key: each[key] for key in each if key not in options}, **options))
    kernel, times = triton.autotune(configs, case.kernel.keys)(case.kernel.fn), []
    for launch in [case.build(case.draw(rng), "meta") for _ in range(SHAPES + 1)]:
        start = clock()
        kp.rank(kernel, launch.grid, launch.args, target="h100")
        times.append(1000 * (clock() - start))
    return len(configs), times[0], times[1:]


def first_in_process() -> None:
    """Prints the milliseconds from before `import kernelpick` to the end of a first ranking."""

    @triton.jit
    def matmul(a, b, c, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
        m, n = tl.program_id(0) * BM + tl.arange(0, BM)[:, None], tl.program_id(1) * BN + tl.arange(0, BN)
        total = tl.zeros((BM, BN), tl.float32)
        for first in range(0, K, BK):
            k = first + tl.arange(0, BK)
            left = tl.load(a + m * K + k, (m < M) & (k < K), 0.0)
            total = tl.dot(left, tl.load(b + k[:, None] * N + n, (k[:, None] < K) & (n < N), 0.0), total)
        tl.store(c + m * N + n, total.to(tl.float16), (m < M) & (n < N))

    def grid(meta):
        return triton.cdiv(meta["M"], meta["BM"]), triton.cdiv(meta["N"], meta["BN"])

    configs = [
        triton.Config({"BM": m, "BN": n, "BK": k}, num_warps=warps, num_stages=stages)
        for m, n, k, warps, stages in itertools.product(*[[16, 32, 64, 128, 256]] * 3, [4, 8], [2, 3])
    ]
    kernel = triton.autotune(configs, ["M", "N", "K"])(matmul)
    x = torch.empty(4096, 4096, dtype=torch.float16, device="cuda" if torch.cuda.is_available() else "meta")
    start = clock()
    import kernelpick as kp

    kp.rank(kernel, grid, (x, x, x, 4096, 4096, 4096), target="h100")
    print(1000 * (clock() - start))


def main() -> None:
    from kernelpick.jit.device import current_device
    from kernelpick.tuning.corpus import CASES

    # An installed package has its bytecode. In a checkout, the first process writes it.
    command, env = [sys.executable, *sys.argv, "--first"], os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    first = statistics.median(float(subprocess.check_output(command, env=env)) for _ in range(PROCESSES))
    print(f"A process's first ranking, of a GEMM with {CONFIGS} configs: {first:.0f} ms with its imports")
    current_device()  # starts the GPU
    print(f"{'kernel':<26}{'configs':>8}{'first, ms':>11}{'later: median':>15}{'mean':>8}")
    firsts, medians = [], []
    for name in CASES:
        count, first, later = milliseconds(name)
        print(
            f"{name:<26}{count:>8}{first:>11.1f}{statistics.median(later):>15.2f}{statistics.mean(later):>8.2f}"
        )
        if count == CONFIGS:
            firsts.append(first)
            medians.append(statistics.median(later))
    print(
        f"{len(firsts)} kernels with {CONFIGS} configs: "
        f"first call, worst {max(firsts):.0f} ms and median {statistics.median(firsts):.0f}; "
        f"later medians, worst {max(medians):.2f} ms and median {statistics.median(medians):.2f}"
    )


if __name__ == "__main__":
    first_in_process() if "--first" in sys.argv else main()
