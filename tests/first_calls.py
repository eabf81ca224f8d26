"""Scenes in which a first call really compiles, in forks. The driver only records launches."""

import contextlib
import os
import signal
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import patch

import recording_driver
import torch
import triton
import triton.language as tl
from triton import knobs

import kernelpick as kp
from kernelpick.decorated import function, runner
from kernelpick.jit import parallel
from kernelpick.runtime import measuring, resolver

PARENT = os.getpid()
CRASHES, HANGS = 32, 16


class Timer:
    """The larger the block, the faster, by a few percent."""

    def __init__(self, device, **options):
        pass

    def sample(self, launches, counts):
        blocks = [each.args[0].metadata["BLOCK"] for each in launches]
        return [[100 - block / 16] * count for block, count in zip(blocks, counts, strict=True)]


def install():
    driver = recording_driver.install()
    del os.environ["KERNELPICK_MODE"]
    device = runner.device_of(torch.device("cpu"))
    runner.device_of, resolver.current_device = lambda handle: device, lambda: device
    torch.cuda.device = contextlib.nullcontext
    measuring.Trials._copies_fit = lambda trials: True
    measuring.Timer = Timer
    ask = driver.get_current_target
    driver.get_current_target = lambda: ask() if os.getpid() == PARENT else os.abort()
    return driver


def first_call(blocks, folder):
    """Of a kernel in a closure, from a thread, as in a backward pass."""
    driver, hooked, compiles = install(), [], Path(folder, "compiles")
    parallel.LOCKS, parallel.STRAGGLER_SECONDS, parallel.STRAGGLER_FACTOR = Path(folder, "locks"), 0, 2
    parallel.usable_cores = lambda: range(4)
    compiles.write_text("")

    def note(block):
        with compiles.open("a") as file:
            print(block, os.getpid() == PARENT, file=file)
        if block == CRASHES:
            os.kill(os.getpid(), signal.SIGSEGV)
        time.sleep(300 * (block == HANGS))

    make_ir = triton.compiler.ASTSource.make_ir
    triton.compiler.ASTSource.make_ir = lambda src, *args: note(src.constants[2,]) or make_ir(src, *args)
    knobs.runtime.jit_post_compile_hook = lambda **_: hooked.append(os.getpid() == PARENT)

    @kp.autotune([triton.Config({"BLOCK": block}, num_warps=1) for block in blocks], key=["n"])
    @triton.jit
    def fill(x, n, BLOCK: tl.constexpr):
        tl.static_assert(BLOCK != 8 and tl.target_info.is_hip())
        tl.store(x + tl.arange(0, BLOCK), 1.0)

    x, picks = torch.zeros(256), []
    try:
        with warnings.catch_warnings(record=True) as caught, ThreadPoolExecutor(1) as thread:
            for n in (2, 3):
                picks.append(thread.submit(lambda n=n: (fill[(1,)](x, n), fill.best_config)[1]).result())
    finally:
        triton.compiler.ASTSource.make_ir = make_ir
    return {
        "picks": [each.kwargs["BLOCK"] for each in picks],
        "compiles": sorted(compiles.read_text().splitlines()),
        "hooked": hooked,
        "warnings": [str(each.message) for each in caught if each.category is kp.KernelpickWarning],
        "on_own_tensor": sum(id(x) in launch[-1] for launch in driver.launches),
    }


def wrapped_timer(distributed):
    """The pick, its time, the calls of a timer that wraps Triton's, and the launches outside them."""
    driver, inside = install(), []

    def timer(launch, quantiles):
        before = len(driver.launches)
        millis = triton.runtime.driver.active.get_benchmarker()(launch, quantiles=quantiles)
        inside.append(len(driver.launches) - before)
        return [2 * each for each in millis]

    configs = [triton.Config({"BLOCK": block}, num_warps=1) for block in (64, 512)]
    kernel = kp.autotune(configs, key=["n"], do_bench=timer)(recording_driver.scale)
    with patch("torch.distributed.is_initialized", lambda: distributed):
        kernel[(1,)](torch.zeros(64), None, 2 + distributed, 2)
    assert driver.get_benchmarker() is triton.testing.do_bench
    millis = kernel.configs_timings[kernel.best_config][0]
    return kernel.best_config.kwargs["BLOCK"], millis, len(inside), len(driver.launches) - sum(inside)


@triton.jit
def zero(x):
    tl.store(x, 0.0)


@triton.jit
def fill(x, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK != 256)
    tl.store(x + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), 1.0)


@kp.template(key=[], enum={"BLOCK": [64, 128, 256]})
def two_steps(x, *, BLOCK):
    zero[(1,)](x, num_warps=1)
    fill[(len(x) // BLOCK,)](x, BLOCK, num_warps=1)


def function_call(folder):
    """Of a function whose variants share their first kernel. One's second does not compile."""
    driver, x, compiles = install(), torch.zeros(256), Path(folder, "compiles")
    function.current_device, parallel.LOCKS = resolver.current_device, Path(folder, "locks")
    compiles.write_text("")

    def note(source):
        with compiles.open("a") as file:
            print(source.name, os.getpid() == PARENT, file=file)

    make_ir = triton.compiler.ASTSource.make_ir
    triton.compiler.ASTSource.make_ir = lambda source, *args: note(source) or make_ir(source, *args)
    two_steps(x)
    # A compile that fails in a fork is repeated by its launch, which words the error.
    lines = sorted(line for line in compiles.read_text().splitlines() if line != "fill True")
    assert compiles.read_text().count("True") <= 1
    launches = sum(id(x) in launch[-1] for launch in driver.launches)
    return {"pick": two_steps.best_config.kwargs["BLOCK"], "compiles": lines, "on_own_tensor": launches}


def function_gives_way():
    """The pick and the launches, if the first choice's second kernel does not compile: in place, and not."""
    driver, steps, seen = recording_driver.install(), two_steps.__wrapped__, []
    zero.device_caches.clear(), fill.device_caches.clear()
    function.current_device = lambda: runner.device_of(torch.device("cpu"))
    for body in (
        lambda x, *, BLOCK: steps(x, BLOCK=BLOCK),
        lambda x, *, BLOCK: steps(x.clone(), BLOCK=BLOCK),
    ):
        driver.launches.clear()
        with patch.object(resolver.Resolver, "_ranked", lambda self, *_: iter(self.spec.expand({}))):
            (template := kp.template(key=[], enum={"BLOCK": [256, 128]})(body))(torch.zeros(256))
        seen.append((template.best_config.kwargs["BLOCK"], len(driver.launches)))
    return seen
