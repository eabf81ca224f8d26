"""The host's time for a pick, and for whole calls beside Triton's and PyTorch's.

python benchmarks/latency.py          # warm calls, and calls at new shapes; needs a GPU
python benchmarks/latency.py picks    # a pick alone, and how it grows with the catalog
"""

import gc
import json
import math
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import mean, median

PROBLEMS = 5000
PROCESSES = 5
NEW_SHAPES = 400
ROUNDS, BATCH = 40, 50  # of warm calls; a batch is too short to fill the GPU's queue
PEER_SECONDS = 1  # at new shapes, where cuDNN may build a kernel for each


def new_problems(seed):
    """Sizes inside the shipped model's range, none of them twice."""
    rng = random.Random(seed)
    sizes = {
        (int(2 ** rng.uniform(0, 13)), 8 * rng.randint(16, 4096), 8 * rng.randint(16, 2048))
        for _ in range(PROBLEMS)
    }
    return [{"m": m, "n": n, "k": k, "dtype": "bf16"} for m, n, k in sizes]


def each_us(call, arguments):
    times = []
    for each in arguments:
        start = time.perf_counter()
        call(**each)
        times.append(time.perf_counter() - start)
    return 1e6 * median(times)


def grown_engine(folder, size):
    """The GEMM engine and its model, with one more field that multiplies the catalog to about `size`."""
    from kernelpick.runtime.registry import engine, shipped

    shutil.copytree(shipped()["gemm"], folder)
    kmd = json.loads((folder / "gemm.kmd.json").read_text())

    def grow(copies):
        field = {"name": "copy", "type": "int", "enum": list(range(copies)), "default_value": 0}
        (folder / "gemm.kmd.json").write_text(json.dumps(kmd | {"fields": [*kmd["fields"], field]}))
        return len(engine(folder).variants())

    # Not every template takes the new field.
    one, two = grow(1), grow(2)
    grow(1 + max(-((one - size) // (two - one)), 0))
    return folder


def in_new_process(folder):
    """Prints the milliseconds to import, and to load and pick once; then a later pick's microseconds."""
    start = time.perf_counter()
    import kernelpick as kp

    load = kp.engine
    imported = time.perf_counter()
    engine = load(folder)
    engine.pick(m=64, n=4096, k=4096, dtype="bf16", target="h100")
    picked = time.perf_counter()
    later = each_us(engine.pick, [problem | {"target": "h100"} for problem in new_problems(1)])
    print(json.dumps([1e3 * (imported - start), 1e3 * (picked - imported), later]))


def against_catalog_size():
    import kernelpick as kp

    with tempfile.TemporaryDirectory() as scratch:
        folders = [grown_engine(Path(scratch, str(size)), size) for size in (1000, 1_000_000)]
        runs = {folder: [] for folder in folders}
        for folder in folders * PROCESSES:
            runs[folder].append(
                json.loads(subprocess.check_output([sys.executable, __file__, "in_new_process", folder]))
            )
        for folder, figures in runs.items():
            # A shared machine slows whole processes at a time, so the quickest of each size is taken.
            imports, first, later = map(min, zip(*figures, strict=True))
            size = len(kp.engine(folder).variants())
            print(
                f"{size:>9,} variants: imports {imports:.0f} ms, "
                f"load and first pick {first:.1f} ms, then {later:.1f} us"
            )


def picks():
    import kernelpick as kp

    problems, pick = new_problems(0), partial(kp.engine("gemm").pick, target="h100")
    pinned = pick(m=1024, n=4096, k=4096, dtype="bf16", knobs={"pack": "gemm_tiled", "split_k": 1})
    cases = {
        "a pick for a new problem": problems,
        "by the prior, over the whole catalog": [each | {"target": "gfx942"} for each in problems],
        "outside the model's range": [each | {"m": 40_000 + 32 * each["m"]} for each in problems],
        "with a pin": [each | {"variant": pinned} for each in problems],
    }
    for label, arguments in cases.items():
        print(f"{label}: {each_us(pick, arguments):.1f} us")
    against_catalog_size()


def decorated_calls(device):
    """For kernels of 8 and of 19 arguments: ours, and then Triton's plain launch and its autotuner."""
    import torch
    import triton
    import triton.language as tl

    import kernelpick as kp
    from kernelpick.jit.triton_backend.autotuner import cache_key

    class Unpatched(triton.runtime.Autotuner):
        run, __getitem__, best_config = triton.runtime.Autotuner.run, triton.KernelInterface.__getitem__, None

    kp.patch_triton()

    def small(x, y, out, rows, width, stride, scale, BLOCK: tl.constexpr):
        tl.store(out + tl.arange(0, BLOCK), tl.load(x) * scale, tl.arange(0, BLOCK) < width)

    def large(
        x, y, bias, out, m, n, k, x_m, x_k, y_n, y_k, bias_n, out_m, out_n,
        WIDE: tl.constexpr, WRAP: tl.constexpr,
        BLOCK: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    ):  # fmt: skip
        tl.store(out + tl.arange(0, BLOCK), tl.load(x), tl.arange(0, BLOCK) < n)

    def grid(meta):
        return (-(-64 // meta["BLOCK"]),)

    def sides(function, key, fields, *args, **flags):
        configs = [triton.Config({"BLOCK": block, **fields}) for block in (64, 128)]
        # Each side has a function of its own, since the first to load a binary gives it its launcher.
        plain, config = triton.jit(function), configs[0].all_kwargs()
        ours, theirs = kp.autotune(configs, key)(triton.jit(function)), triton.autotune(configs, key)(plain)
        patched = triton.autotune(configs, key)(triton.jit(function))
        theirs.__class__ = Unpatched
        for each in (ours, theirs, patched):  # a winner is given, so that nothing is timed
            each.cache[cache_key(each, args, flags)] = configs[0]
        return {
            "kp.autotune": lambda: ours[grid](*args, **flags),
            "triton.jit": lambda: plain[grid](*args, **flags, **config),
            "patched": lambda: patched[grid](*args, **flags),
            "triton.autotune": lambda: theirs[grid](*args, **flags),
        }

    x, y, out = (torch.zeros(64, 64, device=device) for _ in range(3))
    tensors_and_sizes = x, y, None, out, 64, 64, 64, 64, 1, 64, 1, None, 64, 1
    return {
        "8 arguments": sides(small, ["width"], {}, x, y, out, 64, 64, 64, 0.5),
        "19 arguments": sides(
            large, ["m", "n", "k"], {"BLOCK_N": 64, "BLOCK_K": 64}, *tensors_and_sizes, WIDE=False, WRAP=True
        ),
    }


def operations(device):
    """Each case is our function, PyTorch's, and the arguments of calls that share their binaries."""
    import torch
    from torch.nn import functional

    import kernelpick as kp

    def zeros(*shape):
        return torch.zeros(shape, dtype=torch.bfloat16, device=device)

    def rms_norm(x, weight):
        return functional.rms_norm(x, (4096,), weight, 1e-6)

    def sharing(engine, arguments, **problem):
        """Of sizes that are all specialised alike, those that get the commonest pick."""
        sizes = [size for size in random.Random(0).sample(range(128, 2048), 1920) if size % 16]
        picked = {
            size: kp.engine(engine).pick(**problem, dtype="bf16", **arguments(size)[1]) for size in sizes
        }
        ((variant, _),) = Counter(picked.values()).most_common(1)
        return [arguments(size)[0] for size in sizes if picked[size] == variant][:NEW_SHAPES]

    x, weight, keys = zeros(2048, 4096), zeros(4096, 4096), zeros(8 * 2048 * 128)
    query, prompt = zeros(1, 32, 1, 128), zeros(1, 8, 512, 128)
    sdpa = partial(functional.scaled_dot_product_attention, enable_gqa=True)
    heads = {"batch": 1, "heads": 32, "kv_heads": 8, "seqlen_q": 1, "head_size": 128}

    def decode(size):
        cache = keys[: 8 * size * 128].view(1, 8, size, 128)
        return (query, cache, cache), {"seqlen_k": size}

    rows = sharing("gemm", lambda m: ((x[:m], weight), {"m": m}), n=4096, k=4096)
    norms = sharing("rms_norm", lambda m: ((x[:m], weight[0]), {"rows": m}), width=4096)
    return {
        "linear": (kp.ops.linear, functional.linear, rows),
        "linear, 1 row": (kp.ops.linear, functional.linear, [(x[:1], weight)]),
        "attention, decode": (kp.ops.attention, sdpa, sharing("attention", decode, **heads)),
        "attention, prefill": (kp.ops.attention, sdpa, [(prompt, prompt, prompt)]),
        "rms_norm": (kp.ops.rms_norm, rms_norm, norms),
    }


def calls():
    import torch

    from kernelpick.jit.device import current_device

    if (device := current_device()) is None or device.interpreted:
        sys.exit("timing calls needs a GPU; `python benchmarks/latency.py picks` does not")

    def warm_us(sides):
        times = {name: [] for name in sides}
        for _ in range(ROUNDS):
            for name, call in sides.items():
                torch.cuda.synchronize()
                start = time.perf_counter()
                for _ in range(BATCH):
                    call()
                times[name].append(1e6 * (time.perf_counter() - start) / BATCH)
        return {name: median(each) for name, each in times.items()}

    def once_each_us(call, arguments, seconds=math.inf):
        times = []
        gc.collect()  # or a call would pay for the full collection that importing and compiling have made due
        for each in arguments:
            torch.cuda.synchronize()
            start = time.perf_counter()
            call(*each)
            times.append(1e6 * (time.perf_counter() - start))
            if sum(times) > 1e6 * seconds:
                break
        return times

    cases = operations(device.handle)
    with ThreadPoolExecutor(len(cases)) as pool:
        compiling = [pool.submit(ours, *arguments[0]) for ours, _, arguments in cases.values()]
        kernels = decorated_calls(device.handle)
        for call in (call for sides in kernels.values() for call in sides.values()):
            call()
        for each in compiling:
            each.result()
    print(f"The host's microseconds for a call, on {device.name}")
    for label, sides in kernels.items():
        times = warm_us(sides)
        shown = [f"{name} {us:.1f} ({us / times['triton.jit']:.2f}x)" for name, us in times.items()]
        print(f"warm, {label}: {', '.join(shown)}", flush=True)
    for label, (ours, peer, arguments) in cases.items():
        us, theirs = warm_us({call: partial(call, *arguments[0]) for call in (ours, peer)}).values()
        print(f"warm {label}: {us:.1f}, PyTorch {theirs:.1f} ({us / theirs:.2f}x)", flush=True)
    for label, (ours, peer, (_, *arguments)) in cases.items():
        if arguments:
            us, theirs = once_each_us(ours, arguments), once_each_us(peer, arguments, PEER_SECONDS)
            print(
                f"{label} at {len(us)} new shapes: median {median(us):.1f}, mean {mean(us):.1f}, "
                f"worst {max(us):.0f}; PyTorch at {len(theirs)}: median {median(theirs):.1f}",
                flush=True,
            )


if __name__ == "__main__":
    commands = {command.__name__: command for command in (calls, picks, in_new_process)}
    name, *words = sys.argv[1:] or ["calls"]
    if name not in commands:
        sys.exit(__doc__)
    commands[name](*words)
