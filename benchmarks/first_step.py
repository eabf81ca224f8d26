"""A first forward and backward pass of unmodified fla-core and liger-kernel, from empty caches. Needs a GPU.

Each workload runs in three fresh processes, one at a time:

- `floor` compiles and launches only the first config that each kernel's pruning leaves.
- `kernelpick` runs under `kernelpick run`, and says where its time went.
- `autotune` is `triton.autotune`, with a 30 ms `do_bench`. Its configs are compiled side by side, so its
  first step says nothing and is not reported. Its later steps alternate with kernelpick's.
"""

import argparse
import json
import os
import select
import subprocess
import sys
import tempfile
import time
import traceback
from collections import Counter
from contextlib import ExitStack
from functools import partial, wraps
from pathlib import Path
from statistics import median

import torch
import triton.runtime.build
import triton.testing
from third_party import compile_before_tuning, decay, l2norm, normal, public, say
from triton.runtime.autotuner import Autotuner

from kernelpick.decorated.measuring import KernelTrials
from kernelpick.decorated.resolver import KernelResolver
from kernelpick.decorated.runner import Runner
from kernelpick.jit.forked import Forked
from kernelpick.jit.parallel import usable_cores

ROUNDS, STEPS = 7, 20  # of later steps
SAMPLED = 1024  # elements of each result, which the arms must agree on
PARTS = {
    "set-up": (Runner, "_first"),
    "ranking": (KernelResolver, "resolve"),
    "copies": (KernelTrials, "measure"),
    "cache keys": (KernelTrials, "_tasks"),  # with Triton's hash of its own library, which the floor pays too
    "forks": (Forked, "__init__"),
    "compiles": (KernelTrials, "_time"),  # the wait for them
    "C launchers": (triton.runtime.build, "_build"),
    "loading": (KernelTrials, "_try"),
    "timing": (KernelTrials, "_race"),
    "checking": (KernelTrials, "_vote"),
    "launch": (Runner, "launch"),
}


def chunk_gla(tokens):
    inputs = [*normal(3, 4, tokens, 8, 128), (decay(4, tokens, 8, 128) / 16).bfloat16()]
    return public("fla.ops.gla", "chunk_gla"), inputs


def chunk_delta_rule(tokens):
    """With no gate, since fla refuses the gated backward on Hopper before Triton 3.7.1."""
    function = partial(public("fla.ops.delta_rule", "chunk_delta_rule"), use_qk_l2norm_in_kernel=True)
    return function, [*normal(3, 4, tokens, 8, 128), normal(4, tokens, 8).sigmoid()]


def liger_moe(tokens):
    scores, experts = normal(4 * tokens, 8).softmax(1).topk(2)
    apply, experts = public("liger_kernel.ops", "LigerFusedMoEFunction").apply, experts.int()
    inputs = [normal(4 * tokens, 1024), normal(8, 2048, 1024, scale=0.03), normal(8, 1024, 1024, scale=0.03)]
    return lambda *tensors: apply(*tensors[:3], experts, tensors[3]), [*inputs, scores]


WORKLOADS = {each.__name__: each for each in (chunk_gla, chunk_delta_rule, liger_moe)}
WARM_UP = "l2norm"  # reads the compilers from disk, which the first arm would otherwise pay for


class Steps:
    """One arm of one workload, in the child."""

    def __init__(self, arm, name, tokens):
        torch.manual_seed(0)
        self.function, inputs = (l2norm if name == WARM_UP else WORKLOADS[name])(int(tokens))
        self.inputs = [each.clone().requires_grad_() for each in inputs]
        self.arm, self.launches, self.parts, self.inner = arm, [], Counter(), [0.0]
        torch.cuda.synchronize()

    def step(self):
        output = self.function(*self.inputs)
        output = output[0] if isinstance(output, tuple) else output
        return output, *torch.autograd.grad(output, self.inputs, output.detach())

    def first(self):
        if self.arm == "floor":
            prune, Autotuner._bench = Autotuner.prune_configs, lambda *args, **kwargs: [1.0] * 3
            Autotuner.prune_configs = lambda kernel, kwargs: prune(kernel, kwargs)[:1]
        elif self.arm == "autotune":
            triton.testing.do_bench = partial(triton.testing.do_bench, warmup=5, rep=25)
            compile_before_tuning()
        with ExitStack() as undo:
            self.wrap(undo, Autotuner, "run", self.noting)
            for part, (owner, name) in PARTS.items() if self.arm == "kernelpick" else ():
                self.wrap(undo, owner, name, partial(self.timing, part))
            start = time.perf_counter()
            results = self.step()
            torch.cuda.synchronize()
            seconds = time.perf_counter() - start
        sampled = [each.detach().flatten()[:: each.numel() // SAMPLED | 1].tolist() for each in results]
        return {"seconds": seconds, "launches": self.launches, "sampled": sampled}

    def later(self):
        """Milliseconds a step."""
        self.step()
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(STEPS):
            self.step()
        torch.cuda.synchronize()
        return 1000 * (time.perf_counter() - start) / STEPS

    def wrap(self, undo, owner, name, around):
        own = getattr(owner, name)
        setattr(owner, name, wraps(own)(lambda *args, **kwargs: around(own, *args, **kwargs)))
        undo.callback(setattr, owner, name, own)

    def noting(self, run, kernel, /, *args, **kwargs):
        vars(kernel).pop("configs_timings", None)
        start, self.parts = time.perf_counter(), Counter()
        compiled = run(kernel, *args, **kwargs)
        timings = getattr(kernel, "configs_timings", {}) if self.arm != "floor" else {}
        self.launches.append(
            {
                "kernel": kernel.base_fn.__name__,
                "seconds": time.perf_counter() - start,
                "parts": dict(self.parts),
                "config": str(kernel.best_config),
                "micros": {str(c): 1000 * t[0] if t[0] < float("inf") else None for c, t in timings.items()},
            }
        )
        return compiled

    def timing(self, part, function, /, *args, **kwargs):
        """A part's time leaves out the parts within it."""
        start = time.perf_counter()
        self.inner.append(0.0)
        try:
            return function(*args, **kwargs)
        finally:
            seconds = time.perf_counter() - start
            self.parts[part] += seconds - self.inner.pop()
            self.inner[-1] += seconds


def serve(*which):
    """The child. It says when it has imported, and then answers each line of its input with a line."""
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    try:
        steps = Steps(*which)
        print("{}", file=answers, flush=True)
        for request in sys.stdin:
            print(json.dumps(getattr(steps, request.strip())()), file=answers, flush=True)
    except Exception:
        traceback.print_exc()


class Child(subprocess.Popen):
    def __init__(self, arm, name, folder, tokens, deadline):
        self.what, self.deadline = f"{name}, {arm}", deadline
        own = folder / name / arm
        env = {
            "KERNELPICK_CACHE_DIR": own / "cache",
            "KERNELPICK_MODEL_DIR": "",
            # By its turn, kernelpick's arm has compiled some of its binaries.
            "TRITON_CACHE_DIR": (own.with_name("kernelpick") if arm == "autotune" else own) / "triton",
            "CUDA_CACHE_PATH": own / "cuda",
            "FLA_CACHE_RESULTS": "0",
            "TRITON_CACHE_AUTOTUNING": "0",
        }
        under = [sys.executable, "-m", "kernelpick", "run", "--"] if arm == "kernelpick" else []
        command = [*under, sys.executable, sys.argv[0], "child", arm, name, str(tokens)]
        super().__init__(command, env=os.environ | env, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def ask(self, request=None):
        if request:
            os.write(self.stdin.fileno(), f"{request}\n".encode())
        if not select.select([self.stdout], [], [], max(self.deadline - time.monotonic(), 0))[0]:
            self.terminate()
            raise OSError(f"{self.what}: the budget is spent")
        if not (line := self.stdout.readline()):
            raise OSError(f"{self.what}: the process failed")
        return json.loads(line)


def imports(arms, _):
    """Every process has started before any is timed."""
    for child in arms.values():
        child.ask()


def first_steps(arms, found):
    found |= {arm: arms[arm].ask("first") for arm in ("floor", "kernelpick")}
    floor, ours = found["floor"], found["kernelpick"]
    found["over_floor"] = ours["seconds"] / floor["seconds"]
    say(f"  floor {floor['seconds']:.1f} s, kernelpick {ours['seconds']:.1f} s: {found['over_floor']:.2f}x")
    print(f"{'':42} {'timed':>6} {'floor':>6} {'ours':>6}", *(f"{part:>6}" for part in PARTS))
    rows = [
        (each["kernel"], each["micros"], [theirs["seconds"], each["seconds"]], each["parts"])
        for each, theirs in zip(ours["launches"], floor["launches"], strict=False)
    ]
    totals = [sum(each["seconds"] for each in arm["launches"]) for arm in (floor, ours)]
    rows.append(("all autotuned kernels", {}, totals, sum((Counter(row[3]) for row in rows), Counter())))
    for kernel, micros, seconds, parts in rows:
        timed = f"{sum(map(bool, micros.values()))}/{len(micros)}" if micros else ""
        cells = (f"{parts.get(part, 0):{max(len(part), 6)}.2f}" for part in PARTS)
        print(f"{kernel[:42]:42} {timed:>6}", *(f"{each:6.2f}" for each in seconds), *cells, flush=True)


def later_steps(arms, found):
    theirs, ours = arms["autotune"].ask("first"), found["kernelpick"]
    found["autotune"] = {"launches": theirs["launches"]}
    pairs = zip(map(torch.tensor, ours["sampled"]), map(torch.tensor, theirs["sampled"]), strict=True)
    found["difference"] = float(torch.stack([(a - b).norm() / b.norm() for a, b in pairs]).max())
    millis = found["later_millis"] = {"autotune": [], "kernelpick": []}
    for arm in [*millis] * ROUNDS:
        millis[arm].append(arms[arm].ask("later"))
    slow, fast = map(median, millis.values())
    found["later_speed"] = slow / fast
    say(f"  later steps: triton.autotune {slow:.3f} ms, kernelpick {fast:.3f} ms: speed {slow / fast:.3f}")
    say(f"  results differ by {found['difference']:.1e} in relative L2 norm. By triton.autotune's own times:")
    for each, other in zip(ours["launches"], theirs["launches"], strict=False):
        if micros := {config: time for config, time in other["micros"].items() if time}:
            best, picked = min(micros.values()), micros.get(each["config"], float("nan"))
            led = "timed" if each["micros"].get(other["config"]) else "NOT TIMED"
            print(
                f"{each['kernel'][:42]:42} {picked:8.1f} us, the best of {len(micros)} {best:.1f} us ({led})"
            )


def main():
    if sys.argv[1:2] == ["child"]:
        return serve(*sys.argv[2:])
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, help="the raw results, as JSON")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=[*WORKLOADS])
    parser.add_argument("--tokens", type=int, default=2048, help="in each of 4 sequences")
    parser.add_argument("--budget", type=float, default=270, help="seconds, after which it stops")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    about = {"device": torch.cuda.get_device_name(), "cores": len(usable_cores()), "tokens": options.tokens}
    about |= {"torch": torch.__version__, "triton": triton.__version__}
    say(str(about))
    results, deadline = {name: {} for name in options.workloads}, time.monotonic() + options.budget
    with tempfile.TemporaryDirectory() as folder, ExitStack() as children:

        def start(arm, name):
            child = children.enter_context(Child(arm, name, Path(folder), options.tokens, deadline))
            children.callback(child.terminate)
            return child

        warm_up = start("kernelpick", WARM_UP)
        arms = {n: {arm: start(arm, n) for arm in ("floor", "kernelpick", "autotune")} for n in results}
        warm_up.ask()
        warm_up.ask("first")
        for stage in (imports, first_steps, later_steps):
            for name, found in results.items():
                if "error" not in found:
                    say(f"{name}: {stage.__name__.replace('_', ' ')}")
                    try:
                        stage(arms[name], found)
                    except OSError as error:
                        found["error"] = str(error)
                        say(f"  FAILED: {error}")
                    options.out.write_text(json.dumps(about | {"workloads": results}))
    return int(any("error" in found for found in results.values()))


if __name__ == "__main__":
    sys.exit(main())
