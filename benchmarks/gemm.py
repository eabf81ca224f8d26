"""How fast is `kp.ops.linear` on problems that its model never saw? Needs a GPU.

    python benchmarks/gemm.py

times the forward pass and both gradients beside torch, which calls cuBLAS or hipBLASLt. To score the picks:

    kernelpick sweep gemm --problems benchmarks/data/gemm_unseen.csv \\
        --budget all --samples 7 --no-fit -o unseen
    python benchmarks/gemm.py unseen

The sweep times the whole catalog. This then times each shape's leaders again, side by side with the pick,
`triton.autotune`'s choice and torch, so that the best time is not just the luckiest of hundreds.
"""

import argparse
import csv
from collections import defaultdict
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import median

import torch
import triton
from leaders import HEADING, leaders_of, ratio_line, timed
from precompile import in_parallel

import kernelpick as kp
from kernelpick.heuristics.pick.full import BoundModel
from kernelpick.heuristics.pick.selector import Selector
from kernelpick.heuristics.storage import load_model
from kernelpick.jit.backend import CompileError, context_of, lower
from kernelpick.jit.device import current_device
from kernelpick.jit.tensors import torch_dtype
from kernelpick.jit.timing import Timer
from kernelpick.packs.gemm import kernels
from kernelpick.runtime.compiling import default_compiler
from kernelpick.tables.problems import read_problems
from kernelpick.tuning.harness.host import Expected, Host
from kernelpick.tuning.sweep.folder import RunFolder

LEADERS = 12
REAL = 79  # of the list's first shapes are layers of real models
REGIMES = [(1, 16), (17, 128), (129, 1024), (1025, 8192)]

LAYOUTS = Path(__file__).parent / "data" / "gemm_layouts_unseen.csv"
# By whether x and weight are transposed: the name, the size that counts tokens, and the ends of its regimes
PRODUCTS = {
    (False, False): ("forward", "m", (16, 256, 6000)),
    (False, True): ("input gradient", "m", (256, 2048, 12000)),
    (True, True): ("weight gradient", "k", (256, 2048, 12000)),
    (True, False): ("x alone transposed", "m", (6000,)),
}
WORST = 8  # cases that are listed

# block_m, block_n, block_k, num_stages and num_warps of the 16 CUDA configs in Triton's matmul tutorial
TUTORIAL = [
    (128, 256, 64, 3, 8), (64, 256, 32, 4, 4), (128, 128, 32, 4, 4), (128, 64, 32, 4, 4),
    (64, 128, 32, 4, 4), (128, 32, 32, 4, 4), (64, 32, 32, 5, 2), (32, 64, 32, 5, 2),
    (128, 256, 128, 3, 8), (256, 128, 128, 3, 8), (256, 64, 128, 4, 4), (64, 256, 128, 4, 4),
    (128, 128, 128, 4, 4), (128, 64, 64, 4, 4), (64, 128, 64, 4, 4), (128, 32, 64, 4, 4),
]  # fmt: skip
CONFIGS = [
    triton.Config({"BLOCK_M": m, "BLOCK_N": n, "BLOCK_K": k, "WRAP_M": m > 64}, warps, stages)
    for m, n, k, stages, warps in TUTORIAL
]


def autotuned(timer, problems):
    """The pack's own kernel under `triton.autotune`, which chooses with the timer that later scores it."""

    def do_bench(call, quantiles):
        call()
        return [median(timer.sample([call], [5])[0])] * 3

    kernel = triton.autotune(CONFIGS, key=["m", "n", "k"], do_bench=do_bench)(kernels.gemm)

    def run(method, x, weight, out, m, n, k):
        def grid(meta):
            return (triton.cdiv(m, meta["BLOCK_M"]) * triton.cdiv(n, meta["BLOCK_N"]),)

        method(x, weight, None, out, m, n, k, k, 1, k, 1, None, n, 1, WIDE=False, WRAP_N=True, grid=grid)

    with in_parallel():
        for problem in problems:
            values = problem.values
            run(kernel.warmup, *[torch_dtype(values["dtype"])] * 3, values["m"], values["n"], values["k"])

    launch = partial(kernel.run, warmup=False)
    return lambda x, weight, out: run(launch, x, weight, out, *out.shape, x.shape[1])


def check(engine, host, problem):
    """`kp.ops.linear` must be correct, and must launch nothing but its pick."""
    tensors = host.tensors(problem, 1, current_device().handle)
    expected = Expected.from_reference(host, problem, tensors)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        out = kp.ops.linear(tensors["x"], tensors["weight"])
        torch.cuda.synchronize()
    launched = [event.name for event in profile.events() if event.device_type.name == "CUDA"]
    steps = lower(engine._spec, engine.pick(**problem.values), problem, current_device().target).steps
    assert sorted(launched) == sorted(step.request.source.entry for step in steps), (problem, launched)
    fault = expected.fault({"out": out})
    assert not fault, (problem, fault)


def measure(engine, host, timer, autotune, problem, leaders, others):
    tensors = host.tensors(problem, 0, current_device().handle)
    x, weight, out = tensors["x"], tensors["weight"], tensors["out"]
    picks = {"pick": engine.pick(x, weight)} | {name: other.pick(problem) for name, other in others.items()}
    variants = list(dict.fromkeys([*picks.values(), *leaders]))
    calls = [
        partial(kp.ops.linear, x, weight),
        *(partial(engine.plan(x, weight, variant=variant), x, weight) for variant in variants[1:]),
        partial(autotune, x, weight, out),
        partial(torch.nn.functional.linear, x, weight),
    ]
    for call in calls:
        call()
    first, second = timed(timer, calls), timed(timer, calls)
    catalog = first[: len(variants)]
    return {
        **{name: problem.values[name] for name in "mnk"},
        **{f"{name}_us": first[variants.index(variant)] for name, variant in picks.items()},
        "best_us": min(catalog),
        # What choosing by a measurement would score, in the very terms that a pick is scored in
        "measured_choice_us": first[min(range(len(variants)), key=second.__getitem__)],
        "sweep_winner_us": first[variants.index(leaders[0])],
        "autotune_us": first[-2],
        "torch_us": first[-1],
    }


def summarise(rows, others):
    def line(label, over, under, chosen=rows):
        print(ratio_line(label, [row[f"{over}_us"] / row[f"{under}_us"] for row in chosen]))

    print(HEADING)
    line("efficiency of the pick", "best", "pick")
    for name in others:
        line(f"efficiency of {name}", "best", name)
    line("efficiency of the exhaustive sweep's winner", "best", "sweep_winner")
    line("efficiency of timing the leaders again", "best", "measured_choice")
    line("speed over triton.autotune", "autotune", "pick")
    line("speed over torch", "torch", "pick")
    line("  on layers of real models", "torch", "pick", rows[:REAL])
    for low, high in REGIMES:
        chosen = [row for row in rows if low <= row["m"] <= high]
        if len(chosen) > 1:
            line(f"  m {low} to {high}: efficiency", "best", "pick", chosen)
            line("    speed over triton.autotune", "autotune", "pick", chosen)
            line("    speed over torch", "torch", "pick", chosen)
            if real := [row for row in rows[:REAL] if row in chosen]:
                line("      on layers of real models", "torch", "pick", real)


def beside_torch(engine, host, timer, problems):
    """Yields a row for each problem. A wrong result ends the run."""
    device, compiler = current_device(), default_compiler()
    picks = [engine.pick(**problem.values) for problem in problems]
    programs = [lower(engine._spec, *each, device.target) for each in zip(picks, problems, strict=True)]

    def build(request):
        with suppress(CompileError):  # the launch will pass over it
            compiler.get(request, device.target)

    with compiler.pool() as pool:
        list(pool.map(build, dict.fromkeys(step.request for each in programs for step in each.steps)))
    for problem, pick in zip(problems, picks, strict=True):
        tensors, values = host.tensors(problem, 0, device.handle), problem.values
        calls = [
            partial(each, tensors["x"], tensors["weight"])
            for each in (kp.ops.linear, torch.nn.functional.linear)
        ]
        ours, _ = (call() for call in calls)
        fault = Expected.from_reference(host, problem, tensors).fault({"out": ours})
        assert not fault, (problem, pick, fault)
        name, tokens, ends = PRODUCTS["x.order" in values, "weight.order" in values]
        yield {
            "product": name,
            **{size: values[size] for size in "mnk"},
            "tokens": next((f"up to {end}" for end in ends if values[tokens] <= end), "more"),
            "aligned": all(values[size] % 8 == 0 for size in "mnk" if size != tokens),
            "pick": f"{pick.template.name}: {pick}",
            **dict(zip(("pick_us", "torch_us"), timed(timer, calls), strict=True)),
        }


def summarise_products(rows):
    def speed(row):
        return row["torch_us"] / row["pick_us"]

    print(f"Speed over torch\n{HEADING}")
    for name, *_ in PRODUCTS.values():
        groups = defaultdict(list)
        for row in (row for row in rows if row["product"] == name):
            regime = f"{row['tokens']} tokens" if row["aligned"] else "a width that is no multiple of 8"
            for label in name, f"  {regime}":
                groups[label].append(speed(row))
        for label, ratios in groups.items():
            print(ratio_line(label, ratios))
    print("The worst, by m, n and k:")
    for row in sorted(rows, key=speed)[:WORST]:
        print(f"{speed(row):.3f}  {row['product']}, {row['m']} {row['n']} {row['k']}, {row['pick']}")


def report(rows, path):
    if path:
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)
    print(f"{current_device().name}, torch {torch.__version__}, Triton {triton.__version__}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sweep", type=Path, nargs="?", help="the folder of an exhaustive sweep")
    parser.add_argument("--problems", type=Path, default=LAYOUTS, help="those to time, with no sweep")
    parser.add_argument("--model", type=Path, action="append", default=[], help="also score this model")
    parser.add_argument("--csv", type=Path, help="write every time here")
    args = parser.parse_args()

    engine, device = kp.engine("gemm"), current_device()
    spec, context = engine._spec, context_of(device.target)
    host, timer = Host(spec), Timer(device)
    if not args.sweep:
        rows = list(beside_torch(engine, host, timer, read_problems(args.problems, spec.signature)))
        report(rows, args.csv)
        summarise_products(rows)
        print(f"All {len(rows)} results are correct.")
        return
    others = {
        path.name: Selector(spec, device.target, context, [BoundModel(load_model(path), spec, context)], None)
        for path in args.model
    }
    problems = list(leaders_of(RunFolder(args.sweep), engine, LEADERS))
    if not all(leaders for _, leaders in problems):
        parser.error(f"the catalog has none of a shape's leaders in {args.sweep}; sweep it again")
    autotune = autotuned(timer, [problem for problem, _ in problems])
    rows = [measure(engine, host, timer, autotune, *each, others) for each in problems]
    report(rows, args.csv)
    summarise(rows, others)
    # Last, since the profiler slows every later launch. With no plans kept, each call is a shape's first.
    engine._plans.clear()
    for problem, _ in problems:
        check(engine, host, problem)
    print(f"All {len(problems)} results are correct, and each first call launched only its pick.")


if __name__ == "__main__":
    main()
