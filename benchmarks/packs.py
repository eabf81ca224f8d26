"""How fast are the operations other than `linear` beside PyTorch, on unseen problems from real models?

    python benchmarks/packs.py -o times [--part rms_norm] [--sweeps unseen]

Each operation is checked, and then timed on the device side by side with its peers. A figure has its mean,
its worst, and the problem where it is worst. With --sweeps, the leaders of an exhaustive sweep are timed too,
which gives the efficiency of the picks, and of the nearest-size rule of vLLM's tables. Make that sweep with:

    kernelpick sweep ENGINE --problems benchmarks/data/LIST.csv --budget all --no-fit -o unseen/PART

This needs a GPU. With TRITON_INTERPRET=1 it is a rehearsal on tiny problems, which prints no speeds.
"""

import argparse
import csv
import json
import math
import multiprocessing
import os
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean

import torch
from contests import PARTS
from leaders import HEADING, leaders_of, ratio_line, timed

import kernelpick as kp
from kernelpick.jit.backend import CompileError, compiler_versions, lower
from kernelpick.jit.device import current_device
from kernelpick.jit.timing import Timer
from kernelpick.ops._checks import coarse
from kernelpick.runtime.compiling import default_compiler
from kernelpick.tables.problems import read_problems
from kernelpick.tuning.harness.host import Expected, Host
from kernelpick.tuning.sweep.folder import RunFolder

DATA = Path(__file__).parent / "data"
LEADERS = 4
LARGE = 250e6  # bytes of a problem's tensors, above which its bandwidth is reported
TABLE_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 1536, 2048, 3072, 4096)  # vLLM's
COLUMNS = ["problem", "bytes", "call", "variant", "us", "fault", "error"]


def cases(name, args):
    """The part's problems, each with its leaders and a table's variant."""
    part = PARTS[name]
    engine = kp.engine(part.engine)
    signature = engine._spec.signature
    if current_device().interpreted:
        problems = [signature.problem({"dtype": "fp16"} | values) for values in part.tiny]
    else:
        problems = read_problems(DATA / f"{part.problems}.csv", signature)
    swept = {}
    if args.sweeps and (args.sweeps / name).is_dir():
        found = leaders_of(RunFolder(args.sweeps / name), engine, LEADERS)
        swept = {str(problem): variants for problem, variants in found}

    def applies(variant, problem):
        """A split that suits the table's size may have too many programs for this one."""
        with suppress(kp.NoVariantError):
            return engine.pick(**problem.values, variant=variant)

    def rivals(problem):
        found = [("leader", each) for each in swept.get(str(problem), [])]
        if (size := problem.values.get(part.table_size)) and size not in TABLE_SIZES:
            nearest = min(TABLE_SIZES, key=lambda each: abs(each - size))
            entry = signature.problem(problem.values | {part.table_size: nearest})
            found += [("table", each) for each in swept.get(str(entry), []) if applies(each, problem)][:1]
        return found

    return [(problem, rivals(problem)) for problem in problems[: args.count]]


def precompile(engine, cases):
    """The picks and the leaders, on up to 16 cores."""
    target, requests = current_device().target, {}
    for problem, leaders in cases:
        values = problem.values
        if values.get("page_size"):  # as the paged operations rank it
            values["seqlen_k"] = coarse(values["seqlen_k"])
        ranked = problem.signature.problem(values)
        for variant, own in [(engine.pick(**values), ranked), *((each, problem) for _, each in leaders)]:
            requests |= dict.fromkeys(
                step.request for step in lower(engine._spec, variant, own, target).steps
            )

    def build(request):
        with suppress(CompileError):  # the launch will say so, or pass over it
            default_compiler().get(request, target)

    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 16)) as pool:
        list(pool.map(build, requests))


def checked(call, expected):
    """What is wrong with a call's result, or nothing; and its largest error."""
    try:
        results = call()
    except (RuntimeError, ValueError, kp.KernelpickError) as error:  # as from a back end that lacks the shape
        return f"{type(error).__name__}: {str(error).strip().splitlines()[0]}", None
    pairs = zip(expected.values.items(), results if isinstance(results, tuple) else [results], strict=True)
    found = {name: result.reshape(wanted.shape) for (name, wanted), result in pairs}
    return expected.fault(found), max(expected.errors(found))


def measure(part, timer, problem, leaders):
    """A row for the pick, each leader and each peer. Only right results are timed."""
    engine = kp.engine(part.engine)
    host = Host(engine._spec)
    tensors = host.tensors(problem, 0, current_device().handle)
    ours, peers = part.contest(problem.values, tensors)
    expected = Expected.from_reference(host, problem, tensors)
    # A peer need only show that it computes the same thing.
    roughly = Expected(expected.values, {name: 25 * each for name, each in expected.allowed.items()})

    engine.configure()  # forgets its plans, so that the one that the operation makes can be found
    verdict = checked(ours, expected)
    pick = next((plan.variant for plan in engine._plans.values()), None)
    entries = [("pick", pick, ours, *verdict)]
    calls = {pick: ours}
    for role, variant in leaders:
        call = calls.setdefault(variant, launcher(engine, problem, variant, tensors))
        entries.append((role, variant, call, *checked(call, expected)))
    entries += [(name, None, call, *checked(call, roughly)) for name, call in peers.items()]

    # A pick that is also a leader is timed once, or else the luckier of its two times would count against it.
    sound = list(dict.fromkeys(call for _, _, call, fault, _ in entries if not fault))
    times = dict(zip(sound, timed(timer, sound), strict=True))
    size = sum(tensor.nbytes for tensor in tensors.values())
    return [
        [json.dumps(problem.values), size, name, variant, None if fault else times[call], fault, error]
        for name, variant, call, fault, error in entries
    ]


def launcher(engine, problem, variant, tensors):
    """With outputs of its own, so that it cannot pass on what another variant wrote."""
    specs = problem.signature.tensors
    own = {
        name: each if specs[name].read else torch.full_like(each, math.nan) for name, each in tensors.items()
    }
    return partial(engine.plan(variant=variant, **problem.values), **own)


def copy_row(timer):
    device = current_device()
    source = torch.ones(2**10 if device.interpreted else 2**28, device=device.handle)
    copy = partial(torch.empty_like(source).copy_, source)
    copy()
    return [None, 2 * source.nbytes, "copy", None, *timed(timer, [copy]), None, None]


def run_part(name, args):
    """In a process of its own, since a fault leaves a GPU's context unusable."""
    part, own = PARTS[name], cases(name, args)
    precompile(kp.engine(part.engine), own)
    if name == "attention_backward":  # and its forward pass
        forward = kp.engine("attention")
        problems = (forward._spec.signature.problem(each.values | {"lse": True}) for each, _ in own)
        precompile(forward, [(each, []) for each in problems])
    timer = Timer(current_device())
    with (args.out / f"{name}.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerows([COLUMNS, copy_row(timer)])
        for problem, leaders in own:
            try:
                writer.writerows(measure(part, timer, problem, leaders))
            except (RuntimeError, kp.KernelpickError) as error:
                writer.writerow([json.dumps(problem.values), 0, "pick", None, None, repr(error), None])
                if isinstance(error, torch.AcceleratorError):
                    raise
            file.flush()


def summarise(part, rows, rehearsal):
    """Prints the part's figures, and returns whether every pick was correct."""
    times, errors, sizes, copy = defaultdict(dict), defaultdict(list), {}, None
    for row in rows:
        if row["fault"]:
            print(f"  {row['call']} {row['variant']} on {row['problem']}: {row['fault']}")
        elif row["call"] == "copy":
            copy = int(row["bytes"]) / float(row["us"])
        else:
            own, sizes[row["problem"]] = times[row["problem"]], int(row["bytes"])
            own[row["call"]] = min(own.get(row["call"], math.inf), float(row["us"]))
            errors[row["call"]].append(float(row["error"]))
    times = {problem: own for problem, own in times.items() if "pick" in own}

    def report(label, ratios):
        for group, holds in {None: lambda _: True, **part.groups}.items():
            chosen = [ratio for problem, ratio in ratios.items() if holds(json.loads(problem))]
            if chosen:
                line = ratio_line(f"  {group}" if group else label, chosen)
                print(line[: HEADING.index(" geomean")] if rehearsal else line)
        if ratios:
            worst = json.loads(min(ratios, key=ratios.get))
            print("  the worst:", *(f"{name}={value}" for name, value in worst.items() if value))

    def over(calls):
        rivals = {problem: [own[call] for call in calls if call in own] for problem, own in times.items()}
        return {problem: min(found) / times[problem]["pick"] for problem, found in rivals.items() if found}

    print(HEADING)
    for label, calls in part.rivals.items():
        report(f"speed over {label}", over(calls))
    report("efficiency of the pick", {problem: min(ratio, 1) for problem, ratio in over(["leader"]).items()})
    between = {problem: own for problem, own in times.items() if {"table", "leader"} <= own.keys()}
    for call, label in {"pick": "the pick", "table": "the nearest size's winner"}.items():
        ratios = {problem: min(own["leader"] / own[call], 1) for problem, own in between.items()}
        report(f"off a table's sizes: {label}", ratios)
    if part.streams and copy:
        large = [problem for problem in times if sizes[problem] > LARGE or rehearsal]
        shares = {problem: sizes[problem] / times[problem]["pick"] / copy for problem in large}
        detail = "" if rehearsal else f" ({copy / 1e6:.2f} TB/s), above {LARGE / 1e6:.0f} MB"
        report(f"share of copy bandwidth{detail}", shares)
    for call in (each for each in errors if each not in ("leader", "table")):
        print(
            f"error of {call} against fp32: mean {fmean(errors[call]):.2e}, largest {max(errors[call]):.2e}"
        )
    picks = sum(row["call"] == "pick" for row in rows)
    print(f"{len(times)} of {picks} results are correct.")
    return 0 < len(times) == picks


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "-o", "--out", type=Path, required=True, help="a folder for each part's times, as CSV"
    )
    parser.add_argument(
        "--part", action="append", choices=PARTS, help="default: all whose peers are installed"
    )
    parser.add_argument("--sweeps", type=Path, help="holds the exhaustive sweeps, each named after its part")
    parser.add_argument("--count", type=int, help="how many of each part's problems to take")
    parser.add_argument("--seconds", type=float, default=300, help="after which a part is cut short")
    args = parser.parse_args()
    able = [name for name, part in PARTS.items() if not part.package or find_spec(part.package)]
    names, device = args.part or able, current_device()
    for name in (each for each in names if each not in able):
        parser.error(f"{name} needs the package {PARTS[name].package}")
    if device is None:
        parser.error("there is no GPU; set TRITON_INTERPRET=1 for a rehearsal")
    if args.sweeps and not any((args.sweeps / name).is_dir() for name in names):
        parser.error(f"{args.sweeps} has no folder named {' or '.join(names)}")
    for file in (file for name in names if (file := args.out / f"{name}.csv").exists()):
        parser.error(f"{file} exists; remove it, or choose another folder")
    args.out.mkdir(parents=True, exist_ok=True)
    sys.stdout.reconfigure(line_buffering=True)
    print(f"{device.name}, torch {torch.__version__}, Triton {compiler_versions()['triton']}")

    failed = []
    for name in names:
        start, file = time.monotonic(), args.out / f"{name}.csv"
        child = multiprocessing.get_context("spawn").Process(target=run_part, args=(name, args))
        child.start()
        child.join(args.seconds)
        child.kill()
        child.join()
        ending = "was CUT SHORT" if child.exitcode else "ended"
        print(f"\n{name} {ending} after {time.monotonic() - start:.0f} s")
        rows = list(csv.DictReader(file.read_text().splitlines())) if file.exists() else []
        if not summarise(PARTS[name], rows, device.interpreted) or child.exitcode:
            failed.append(name)
    sys.exit(f"\nFailed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
