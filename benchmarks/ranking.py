"""Host time of `kernelpick.rank`: a kernel's first call, and later calls at new shapes.

    python benchmarks/ranking.py [--cpu]

Each kernel of the corpus is put under `triton.autotune` with 500 configs, or all that it has.
The last line is over those with 500. No GPU is needed.
On a busy machine, `--cpu` counts only the time for which the thread runs.
"""

import random
import statistics
import sys
import time

import triton

import kernelpick as kp
from kernelpick.tuning.corpus import CASES
from kernelpick.tuning.corpus.sampling import space

CONFIGS, SHAPES = 500, 20
clock = time.thread_time if "--cpu" in sys.argv else time.perf_counter


def milliseconds(name: str) -> tuple[int, float, list[float]]:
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


def main() -> None:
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
    main()
