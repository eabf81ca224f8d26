"""Scenes for a process in which Triton really compiles, and a driver records launches in place of a GPU."""

import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

import kernelpick as kp
from kernelpick.decorated import runner
from kernelpick.jit.device import Device
from kernelpick.jit.triton_backend.user_kernels import import_module
from kernelpick.variants.target import find_target

SCALE = tl.constexpr(2)
CONFIGS = [triton.Config({"BLOCK": block}, num_warps=1) for block in (64, 4096)]


class Driver:
    def __init__(self):
        self.device, self.stream, self.launches = 0, 0, []
        self.utils = SimpleNamespace(
            load_binary=lambda name, code, shared, device: (1, object(), 0, 0, 1024),
            unload_module=lambda module: None,
            get_device_properties=lambda device: {"max_shared_mem": 65536},
        )

    def launcher_cls(self, source, metadata):
        def launch(x, y, z, stream, function, packed, description, enter, leave, *args):
            if enter:
                enter(description)
            self.launches.append(
                ((x, y, z), stream, function, packed, [id(a) if hasattr(a, "data_ptr") else a for a in args])
            )

        return launch

    def get_current_device(self):
        return self.device

    def get_current_stream(self, device):
        return self.stream

    def get_benchmarker(self):
        return triton.testing.do_bench

    def get_current_target(self):
        return GPUTarget("hip", "gfx942", 64)


class Huge(torch.Tensor):
    def ptr_range(self):
        return 2**32


def install():
    os.environ["KERNELPICK_MODE"] = "predict"
    driver = Driver()
    scale.device_caches.clear()
    triton.runtime.driver.set_active(driver)
    runner.device_of = lambda handle: Device(handle, "recorder", find_target("gfx942"), "", int)
    runner.is_capturing = lambda interpreted: False
    return driver


@triton.jit
def scale(x, bias, n, step, BLOCK: tl.constexpr, FLAG: tl.constexpr = 0):
    offsets = (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)) * step
    values = tl.load(x + offsets, offsets < n) * SCALE + FLAG
    tl.store(x + offsets, values if bias is None else values + tl.load(bias), offsets < n)


def grid(meta):
    return (triton.cdiv(meta["n"], meta["BLOCK"]), 3)


def warm_launches_match_tritons():
    """For each kind of call, whether a warm launch is Triton's own in every part. Then how many binaries."""
    driver, kernel = install(), kp.autotune(CONFIGS[:1], key=[])(scale)
    x = torch.zeros(256)
    calls = [
        (x, None, 64, 2),
        (x, None, 65, 2),
        (x, None, 2**31, 2),
        (x, None, 64, 1),
        (x[1:], None, 64, 2),
        (x.half(), None, 64, 2),
        (x.as_subclass(Huge), None, 64, 2),
        (x, x, 64, 2),
    ]
    scenes = [(args, {}) for args in calls] + [(calls[0], {"FLAG": 3}), (calls[0], {"waves_per_eu": 8})]
    for args, kwargs in scenes:
        kernel[grid](*args, **kwargs)
    through_triton, same = [], []
    slow = kernel._runner.launch
    kernel._runner.launch = lambda *args: through_triton.append(1) or slow(*args)
    for driver.device in (0, 1):
        for driver.stream, (args, kwargs) in enumerate(scenes):
            kernel[grid](*args, **kwargs)
            scale[grid](*args, **kwargs, **CONFIGS[0].all_kwargs())
            same.append(driver.launches[-2] == driver.launches[-1])
    return same, len({launch[2] for launch in driver.launches}), len(through_triton)


def hooks_and_edited_globals_are_noticed():
    global SCALE
    install()
    kernel, x, seen = kp.autotune(CONFIGS[:1], key=[])(scale), torch.zeros(64), []
    kernel[(1,)](x, None, 64, 2)
    triton.knobs.runtime.launch_enter_hook.add(hook := lambda description: seen.append("hook"))
    kernel[(1,)](x, None, 64, 2)
    triton.knobs.runtime.launch_enter_hook.remove(hook)
    before, SCALE = SCALE, tl.constexpr(3)
    try:
        kernel[(1,)](x, None, 64, 2)
    except RuntimeError as error:
        seen.append(str(error))
    SCALE = before
    return seen


def many_lengths():
    """The launches, binaries and remembered calls after 10,000 random lengths."""
    driver, kernel = install(), kp.autotune(CONFIGS, key=["n"])(scale)
    x, rng = torch.zeros(64), random.Random(0)
    for _ in range(10_000):
        kernel[grid](x, None, rng.randrange(2, 10**7), 2)
    return len(driver.launches), len({launch[2] for launch in driver.launches}), len(kernel._runner._known)


def threads_read_their_own_configs():
    install()
    only = {"early_config_prune": lambda configs, args, **kwargs: [configs[args["n"] // 16 % 2]]}
    kernel, x, together = (
        kp.autotune(CONFIGS, key=["n"], prune_configs_by=only)(scale),
        torch.zeros(64),
        threading.Barrier(16),
    )

    def launch(number):
        together.wait()
        kernel[grid](x, None, 16 * (number + 2), 2)
        together.wait()
        return kernel.best_config.kwargs["BLOCK"]

    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(launch, range(16)))


def serve_script(file, measured):
    """How many of a recorded script's launches are served, and the error of one that was not recorded."""
    driver, script = install(), import_module(Path(file), "script")
    if measured:
        del os.environ["KERNELPICK_MODE"]
    kp.patch_triton()
    x, out = torch.ones(8, 96), torch.ones(8, 96)
    script.clear[(1,)](out)
    try:
        for each in (x, x.T.contiguous().T, x.half()):
            script.apply[(2, 8)](each, out, None, 96, each.stride(), script.twice, tl.float16)
    except kp.KernelpickError as error:
        return len(driver.launches), str(error)
