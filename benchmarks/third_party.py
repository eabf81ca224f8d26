"""Unmodified liger-kernel and fla-core with and without kernelpick. Needs a GPU and both packages.

`same` compares results, forward and backward. `speed` compares tuned picks with `triton.autotune`'s.
"""

import argparse
import gc
import os
import statistics
import subprocess
import sys
import tempfile
import traceback
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import import_module
from pathlib import Path

import torch
from triton.runtime.autotuner import Autotuner
from triton.testing import do_bench

TOLERANCE = 0.01  # in relative L2 norm. Configs sum in different orders, and bf16 keeps 8 bits.
CORES = len(os.sched_getaffinity(0))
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


def compile_share(command, share):
    """Triton compiles a kernel's configs one by one, so each core first puts a share of them in its cache."""
    prune = Autotuner.prune_configs

    def own_configs(self, kwargs):
        configs = list(prune(self, kwargs))
        return configs[int(share) % len(configs) :: CORES]

    def run_once(self, call, quantiles):
        call()
        return [1.0] * len(quantiles)

    Autotuner.prune_configs, Autotuner.do_bench = own_configs, run_once
    if command == "same":
        calls = [partial(both_ways, name) for name in OPERATIONS]
    else:
        calls = [call for _, call in forwards(TUNED_ROWS[:1])]
    for call in calls:
        try:
            call()
        except Exception:  # no config of this share fits, or else the real run will fail too, and say why
            continue


def save_results(name, file):
    trials, bench = [], Autotuner._bench
    Autotuner._bench = lambda *args, **kwargs: trials.append(1) or bench(*args, **kwargs)
    try:
        torch.save({"tensors": both_ways(name), "trials": len(trials)}, file)
    except Exception as error:
        traceback.print_exc()
        torch.save({"error": f"{type(error).__name__}: {error}"}, file)


def call_tuned_shapes():
    for _, call in forwards(TUNED_ROWS):
        call()


def save_times(file, afresh):
    times = {}
    for case, call in forwards(UNSEEN_ROWS):
        # These kernels' keys leave out the rows, so Triton would otherwise keep its first shape's config.
        for each in gc.get_objects() if afresh == "afresh" else ():
            if issubclass(type(each), Autotuner):
                each.cache.clear()
        times[case] = do_bench(call, return_mode="median")
    torch.save(times, file)


def child(function, *args, under=(), **env):
    prefix = [sys.executable, "-m", "kernelpick", *under, "--"] if under else []
    command = [*prefix, sys.executable, __file__, "child", function.__name__, *map(str, args)]
    return subprocess.run(command, env=os.environ | env, check=False).returncode


def same(folder):
    sides = {"without": (), "with": ("run",)}
    with ThreadPoolExecutor(CORES) as pool:
        for name in OPERATIONS:
            for side, under in sides.items():
                pool.submit(child, save_results, name, folder / f"{name}.{side}", under=under)
    agreed = 0
    for name in OPERATIONS:
        files = {side: folder / f"{name}.{side}" for side in sides}
        runs = {side: torch.load(f) if f.exists() else {"error": "it crashed"} for side, f in files.items()}
        if errors := [f"{side} kernelpick, {run['error']}" for side, run in runs.items() if "error" in run]:
            print(f"{name:24} FAILED {'; '.join(errors)}")
            continue
        theirs, ours = runs.values()
        pairs = zip(ours["tensors"], theirs["tensors"], strict=True)
        gaps = torch.stack([(a - b).norm() / b.norm() for a, b in pairs])
        agrees = bool((gaps <= TOLERANCE).all())
        agreed += agrees
        print(
            f"{name:24} {'same' if agrees else 'DIFFERENT'}: forward {gaps[0]:.1e}, "
            f"backward {gaps[1:].max():.1e}; Triton timed {theirs['trials']} configs, "
            f"and {ours['trials']} under kernelpick"
        )
    print(f"{agreed} of {len(OPERATIONS)} operations agree to {TOLERANCE} in relative L2 norm.")
    return agreed != len(OPERATIONS)


def speed(folder):
    if (
        child(call_tuned_shapes, under=["tune"])
        or child(save_times, folder / "theirs", "afresh")
        or child(save_times, folder / "ours", "as is", under=["run"], KERNELPICK_MODE="predict")
    ):
        return 1
    theirs, ours = (torch.load(folder / side) for side in ("theirs", "ours"))
    for case in ours:
        print(f"{case}: triton.autotune {1e3 * theirs[case]:.1f} us, kernelpick {1e3 * ours[case]:.1f} us")
    for name in WIDTHS:
        ratios = [theirs[case] / ours[case] for case in ours if case[0] == name]
        print(f"{name}: efficiency {statistics.geometric_mean(ratios):.3f}, worst {min(ratios):.3f}")
    return 0


def main():
    if sys.argv[1:2] == ["child"]:
        return globals()[sys.argv[2]](*sys.argv[3:])
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=["same", "speed"])
    command = parser.parse_args().command
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    print(torch.cuda.get_device_name(), flush=True)
    with tempfile.TemporaryDirectory() as folder:
        # Nothing that an earlier run chose may be reused. Binaries may.
        os.environ.update(KERNELPICK_CACHE_DIR=folder, KERNELPICK_MODEL_DIR=f"{folder}/models")
        os.environ.update(FLA_CACHE_RESULTS="0", TRITON_CACHE_AUTOTUNING="0", OMP_NUM_THREADS="1")
        with ThreadPoolExecutor(CORES) as pool:
            list(pool.map(partial(child, compile_share, command), range(CORES)))
        return int({"same": same, "speed": speed}[command](Path(folder)))


if __name__ == "__main__":
    sys.exit(main())
