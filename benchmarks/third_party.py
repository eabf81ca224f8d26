"""Unmodified liger-kernel and fla-core with and without kernelpick. Needs a GPU and both packages.

`same` compares results, forward and backward. `speed` compares tuned picks with `triton.autotune`'s.
`checked` counts the configs that `tune` compares, and those that it rejects.
This process is Triton's side, and compiles for both. One child runs under kernelpick, and does as it is told.
"""

import argparse
import gc
import os
import subprocess
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from statistics import geometric_mean, median
from unittest.mock import patch

import torch
import triton
from precompile import compile_before_tuning, shorten_timing
from triton.runtime.autotuner import Autotuner

import kernelpick as kp
from kernelpick.decorated.measuring import KernelTrials
from kernelpick.jit.device import current_device
from kernelpick.jit.timing import Timer
from kernelpick.runtime.models import installed_path

START = time.monotonic()
TOLERANCE = 0.01  # in relative L2 norm. Configs sum in different orders, and bf16 keeps 8 bits.
WIDTHS = {"dyt": (2048, 8192), "l2norm": (128, 512), "swiglu": (2048, 8192)}
TUNED_ROWS, UNSEEN_ROWS = (256, 1024, 2048, 4096, 16384, 32768), (640, 6144, 24576)


def normal(*shape, scale=1.0):
    return (scale * torch.randn(shape, device="cuda")).bfloat16()


def decay(*shape):
    return torch.nn.functional.logsigmoid(torch.randn(shape, device="cuda"))


def public(module, name):
    return getattr(import_module(module), name)


def dyt(rows=1024, width=2048):
    inputs = [normal(rows, width), normal(1), normal(width), normal(width)]
    return public("liger_kernel.ops", "LigerDyTFunction").apply, inputs


def mlp():
    weights = [normal(*shape, scale=0.05) for shape in [(1024, 512), (1024, 512), (512, 1024)]]
    apply = public("liger_kernel.ops", "LigerMLPFunction").apply
    return lambda *tensors: apply(*tensors, 1.0, 1.0), [normal(2, 256, 512), *weights]


def l2norm(rows=1024, width=128):
    return public("fla.modules.norm.l2norm", "l2norm"), [normal(rows, width)]


def swiglu(rows=1024, width=2048):
    return public("fla.modules.activations", "swiglu"), [normal(rows, width), normal(rows, width)]


def layer_norm():
    return public("fla.modules.norm.layernorm", "layer_norm"), [normal(1024, 2048), *normal(2, 2048)]


def token_shift():
    return public("fla.modules.token_shift", "token_shift"), [normal(2, 512, 1024)]


def fused_recurrent_hgrn():
    inputs = [normal(2, 256, 512), decay(2, 256, 512).bfloat16()]
    return public("fla.ops.hgrn", "fused_recurrent_hgrn"), inputs


def chunk_gated_delta_rule():
    q, k, v = normal(3, 2, 512, 4, 64)
    q, k = (torch.nn.functional.normalize(each, dim=-1) for each in (q, k))
    inputs = [q, k, v, decay(2, 512, 4), normal(2, 512, 4).sigmoid()]
    return public("fla.ops.gated_delta_rule", "chunk_gated_delta_rule"), inputs


OPERATIONS = {
    make.__name__: make
    for make in (
        chunk_gated_delta_rule,
        mlp,
        dyt,
        l2norm,
        swiglu,
        layer_norm,
        token_shift,
        fused_recurrent_hgrn,
    )
}


def both_ways(name):
    """The output, and the gradient of each input."""
    torch.manual_seed(0)
    function, inputs = OPERATIONS[name]()
    inputs = [each.clone().requires_grad_() for each in inputs]
    output = function(*inputs)
    output = output[0] if isinstance(output, tuple) else output
    torch.manual_seed(1)
    gradients = torch.autograd.grad(output, inputs, torch.randn_like(output))
    return [each.detach().float().cpu() for each in (output, *gradients)]


def forwards(rows):
    for name, widths in WIDTHS.items():
        for shape in [(count, width) for width in widths for count in rows]:
            function, inputs = OPERATIONS[name](*shape)
            yield (name, *shape), partial(function, *inputs)


def say(text):
    print(f"[{time.monotonic() - START:3.0f} s] {text}", flush=True)


def autotuners():
    return [each for each in gc.get_objects() if issubclass(type(each), Autotuner)]


def results(name):
    """With the config of each autotuned kernel so far, and the names of those that kernelpick chose for."""
    try:
        tensors = both_ways(name)
    except Exception as error:
        traceback.print_exc()
        return {"error": f"{type(error).__name__}: {error}"}
    launched = {
        f"{each.base_fn.__module__}:{each.base_fn.__name__}": each
        for each in autotuners()
        if hasattr(each, "best_config")
    }
    return {
        "tensors": tensors,
        "configs": {kernel: str(each.best_config) for kernel, each in launched.items()},
        # Triton's table of winners would have an entry, had it tuned the kernel itself.
        "taken": [
            k for k, each in launched.items() if vars(each).get("_kernelpick_runner") and not each.cache
        ],
    }


def tune_shapes(_):
    for _, call in forwards(TUNED_ROWS):
        call()
    torch.cuda.synchronize()
    return {}


def serve(job, folder, *names):
    """The child. It imports while the parent compiles, then answers each line of its input with a file."""
    for name in names:
        with suppress(Exception):  # the job will fail too, and say why
            OPERATIONS[name]()
    for request in map(str.strip, sys.stdin):
        torch.save(globals()[job](request), Path(folder, "part"))
        Path(folder, "part").rename(Path(folder, request))


class Child(subprocess.Popen):
    def __init__(self, under, job, folder, names):
        own = [sys.executable, __file__, "child", job.__name__, folder, *names]
        command = [sys.executable, "-m", "kernelpick", under, "--", *own]
        super().__init__(command, stdin=subprocess.PIPE, bufsize=0)
        self.folder = folder

    def ask(self, request):
        with suppress(BrokenPipeError):
            self.stdin.write(f"{request}\n".encode())

    def answer(self, request):
        file = self.folder / request
        while self.poll() is None and not file.exists():
            time.sleep(0.05)
        return torch.load(file) if file.exists() else {"error": f"it ended with status {self.returncode}"}


def verdict(name, theirs, child, kernels):
    """Whether they agree. `kernels` gains whether each new kernel was taken over."""
    ours = child.answer(name)
    runs = {"without": theirs, "with": ours}
    if errors := [f"{side} kernelpick, {run['error']}" for side, run in runs.items() if "error" in run]:
        say(f"{name} FAILED {'; '.join(errors)}")
        return False
    pairs = zip(ours["tensors"], theirs["tensors"], strict=True)
    gaps = torch.stack([(a - b).norm() / b.norm() for a, b in pairs])
    agrees = bool((gaps <= TOLERANCE).all())
    new = {each: each in ours["taken"] for each in theirs["configs"] | ours["configs"] if each not in kernels}
    kernels.update(new)
    say(
        f"{name} {'same' if agrees else 'DIFFERENT'}: forward {gaps[0]:.1e}, backward {gaps[1:].max():.1e}; "
        f"{sum(new.values())} of its {len(new)} new autotuned kernels taken over"
    )
    for each in () if agrees else new:
        say(f"  {each}: {theirs['configs'].get(each)} against {ours['configs'].get(each)}")
    return agrees


def same(folder):
    compile_before_tuning()
    release = tuple(map(int, triton.__version__.split("+")[0].split(".")[:3]))
    if torch.cuda.get_device_capability()[0] == 9 and release < (3, 7, 1):
        say(
            f"chunk_gated_delta_rule will fail on both sides: fla refuses its backward on Hopper with Triton "
            f"3.4 to 3.7.0, and this is {triton.__version__}. Install 3.7.1 or later."
        )
    kernels, verdicts = {}, []
    with Child("run", results, folder, OPERATIONS) as child, ThreadPoolExecutor(1) as judge:
        for name in OPERATIONS:
            theirs = results(name)
            child.ask(name)
            verdicts.append(judge.submit(verdict, name, theirs, child, kernels))
            say(f"{name} has run without kernelpick")
        agreed = sum(each.result() for each in verdicts)
        for label, wanted in [("Taken over", True), ("Left to Triton", False)]:
            names = sorted(name for name, taken in kernels.items() if taken == wanted)
            say("\n  ".join([f"{label}: {len(names)}", *names]))
        say(f"{agreed} of {len(OPERATIONS)} operations agree to {TOLERANCE} in relative L2 norm.")
    return agreed != len(OPERATIONS) or not any(kernels.values())


def speed(folder):
    cases, latest = [], compile_before_tuning()
    with Child("tune", tune_shapes, folder, WIDTHS) as child:
        for _, call in forwards(TUNED_ROWS[:1]):
            call()
        tuned = [each for each in autotuners() if each.cache]
        torch.cuda.synchronize()
        say("compiled")
        child.ask("shapes")
        child.stdin.close()
        if failure := child.answer("shapes"):
            sys.exit(f"kernelpick tune failed: {failure['error']}")
        say("kernelpick tune has measured, and is fitting")
        for case, call in forwards(UNSEEN_ROWS):
            # These kernels' keys leave out the rows, so Triton would otherwise keep its first shape's config.
            for each in tuned:
                each.cache.clear()
            call()
            cases.append((case, call, *latest, latest[0].best_config))
        say("triton.autotune has tuned")
    os.environ["KERNELPICK_MODE"] = "predict"
    kp.patch_triton()
    timer, ratios = Timer(current_device()), {name: [] for name in WIDTHS}
    for case, call, kernel, arguments, their_config in cases:
        kernel.cache.clear()
        call()
        configs = [their_config, kernel.best_config]
        # Bare launches, so that neither side's time on the host can count.
        calls = [partial(kernel.fn.run, **arguments, **config.all_kwargs()) for config in configs]
        if not installed_path(kernel._kernelpick_runner.space.spec, current_device().target.arch).exists():
            say(f"{case[0]} has NO MODEL, so this is the prior's pick")
        theirs, ours = map(median, timer.sample(calls, [41, 41]))
        ratios[case[0]].append(theirs / ours)
        say(
            f"{case}: triton.autotune {theirs:.1f} us ({configs[0]}), kernelpick {ours:.1f} us ({configs[1]})"
        )
    for name, own in ratios.items():
        say(f"{name}: efficiency {geometric_mean(own):.3f}, worst {min(own):.3f}")
    return child.returncode


def compared(name):
    """Under `tune`."""
    counts, measure = {"kernels": 0, "configs": 0, "rejected": []}, KernelTrials.measure

    def counting(trials, variants):
        kernel, found = trials._autotuner, measure(trials, variants)
        counts["kernels"] += 1
        counts["configs"] += sum(map(bool, found.times)) + len(found.wrong)
        counts["rejected"] += [
            f"{kernel.base_fn.__name__} {variants[at]}: {why}" for at, why in found.wrong.items()
        ]
        return found

    with patch.object(KernelTrials, "measure", counting):
        return {"error": results(name).get("error")} | counts


def checked(folder):
    children = {name: Child("tune", compared, folder, [name]) for name in OPERATIONS}
    for name, child in children.items():
        child.ask(name)
    lost = 0
    for name, child in children.items():
        with child:
            found = child.answer(name)
        lost += len(rejected := found.get("rejected", ()))
        tally = (
            f"{len(rejected)} of {found.get('configs')} configs rejected, in {found.get('kernels')} launches"
        )
        say("\n  ".join([f"{name}: {tally}", *filter(None, [found["error"]]), *rejected]))
    return bool(lost)


def main():
    shorten_timing()  # on both sides
    if sys.argv[1:2] == ["child"]:
        return serve(*sys.argv[2:])
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=["same", "speed", "checked"])
    command = parser.parse_args().command
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    say(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}")
    with tempfile.TemporaryDirectory() as folder:
        # Nothing that an earlier run chose may be reused. Binaries may.
        os.environ.update(KERNELPICK_CACHE_DIR=f"{folder}/cache", KERNELPICK_MODEL_DIR=f"{folder}/models")
        os.environ.update(FLA_CACHE_RESULTS="0", TRITON_CACHE_AUTOTUNING="0")
        return int({"same": same, "speed": speed, "checked": checked}[command](Path(folder)))


if __name__ == "__main__":
    sys.exit(main())
