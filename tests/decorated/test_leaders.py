"""A first call times only the leaders of a long list, and which those are depends on the call's sizes."""

import gc
import weakref

import pytest
import torch
import triton
import triton.language as tl

import kernelpick as kp
from kernelpick.decorated.lookup import FoundKernel
from kernelpick.decorated.resolver import LEADERS
from kernelpick.heuristics.pick.rules import PickOptions
from kernelpick.jit.backend import CompileError, MissingBinaryError
from kernelpick.jit.device import target_of
from kernelpick.runtime import measuring

BLOCKS, TAGS = [2**power for power in range(5, 15)], range(4)
SMALL, LARGE = 64, 2**26


@triton.jit
def fill(x, n, BLOCK: tl.constexpr, TAG: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, 1.0, at < n)


def grid(meta):
    return (triton.cdiv(meta["n"], meta["BLOCK"]),)


class Scene:
    """40 configs. `body` stands in for the kernel, and `tried` has each config that reached it."""

    def __init__(self, kind, device):
        self.kind, self.device, self.tried = kind, device, {}
        self.body = lambda x, config: x.fill_(1)

    def kernel(self, **options):
        def run(x, n, BLOCK, TAG, **more):
            self.tried[BLOCK, TAG] = None
            self.body(x, (BLOCK, TAG))

        (jit := triton.jit(fill.fn)).run = run
        if self.kind == "template":
            space = {"enum": {"BLOCK": BLOCKS, "TAG": TAGS}, "constraints": ["BLOCK <= 1024 * n"]}
            return kp.template([], **space, **options)(jit)
        configs = [triton.Config({"BLOCK": block, "TAG": tag}) for block in BLOCKS for tag in TAGS]
        return kp.autotune(configs, [], **options)(jit)

    def order(self, n):
        ranked = kp.rank(self.kernel(), grid, (torch.empty(8, device="meta"), n))
        return [(each.metadata["BLOCK"], each.metadata["TAG"]) for each in ranked]

    def launch(self, n, **options):
        kernel, x = self.kernel(**options), torch.zeros(8, device=self.device)
        kernel[grid](x, n)
        assert x.tolist() == [1] * 8
        return kernel.best_config.kwargs["BLOCK"], kernel.best_config.kwargs["TAG"]

    def refuse(self, error, *, but):
        def body(x, config):
            if config not in but:
                raise error()
            x.fill_(1)

        self.body = body


@pytest.fixture(params=["list", "template"])
def scene(request, tmp_path, monkeypatch, device):
    monkeypatch.setenv("KERNELPICK_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("KERNELPICK_SCORER", "numpy")
    return Scene(request.param, device)


def too_large():
    return triton.OutOfResources(2, 1, "shared memory")


def test_when_no_leader_fits_the_next_are_timed(scene):
    order = scene.order(LARGE)
    scene.refuse(too_large, but=[])
    with pytest.raises(triton.OutOfResources):
        scene.launch(LARGE)
    scene.refuse(too_large, but=order[2 * LEADERS :])
    assert scene.launch(LARGE) in order[2 * LEADERS : 4 * LEADERS]


def test_times_are_found_in_a_cache_that_was_chosen_after_a_ranking(scene, tmp_path, monkeypatch):
    kernel, x = scene.kernel(), torch.zeros(8, device=scene.device)
    kp.rank(kernel, grid, (x, LARGE))
    monkeypatch.setenv("KERNELPICK_CACHE_DIR", str(tmp_path / "other"))
    kernel[grid](x, LARGE)
    runner = FoundKernel(scene.kernel()).runner
    case = runner.case(runner.call((x, LARGE), {}, grid), target_of(None), PickOptions())
    assert case.explain().source == "measured"


def test_when_every_fork_is_lost_the_launch_compiles_its_own_pick(scene, monkeypatch):
    def compile_all(name, tasks, *args, **options):
        yield from dict.fromkeys(tasks, CompileError("the compiler crashed")).items()

    monkeypatch.setattr(measuring, "compile_all", compile_all)
    with pytest.warns(kp.KernelpickWarning, match="the compiler crashed"):
        assert [scene.launch(LARGE)] == [*scene.tried] == scene.order(LARGE)[:1]


def test_leaders_that_share_a_fault_do_not_outvote_the_right_ones(scene):
    faulty = scene.order(LARGE)[: LEADERS - 2]
    scene.body = lambda x, config: x.fill_(2 if config in faulty else 1)
    with pytest.warns(kp.KernelpickWarning, match="rejecting") as caught:
        assert scene.launch(LARGE) not in faulty
    assert len(caught) == len(faulty)


def test_ranks_whose_timer_may_wait_time_the_same_configs_at_any_size(scene, monkeypatch):
    assert {*scene.order(SMALL)[:LEADERS]} != {*scene.order(LARGE)[:LEADERS]}
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    timed = {SMALL: [], LARGE: []}
    for n, seen in timed.items():
        scene.launch(n, do_bench=lambda launch, quantiles, seen=seen: seen.append(launch.args[0].id) or 1.0)
    assert timed[SMALL] == timed[LARGE]
    assert len(timed[SMALL]) <= 2 * LEADERS


@pytest.mark.parametrize("mode", ["predict", "measure"])
def test_with_compiling_forbidden_another_sizes_binary_serves(scene, monkeypatch, mode):
    monkeypatch.setenv("KERNELPICK_MODE", mode)
    monkeypatch.setenv("KERNELPICK_NO_COMPILE", "1")
    order = scene.order(LARGE)
    scene.refuse(MissingBinaryError, but=[])
    with pytest.raises(MissingBinaryError, match=f"BLOCK={order[0][0]}"):
        scene.launch(LARGE)
    scene.refuse(MissingBinaryError, but=order[-1:])
    assert scene.launch(LARGE) == order[-1]


def test_reading_a_kernel_keeps_no_tensor_alive_until_a_collection(scene):
    kernel, x = scene.kernel(), torch.zeros(8, device=scene.device)
    gc.disable()
    try:
        kernel[grid](x, LARGE)
        x = weakref.ref(x)
        assert x() is None
    finally:
        gc.enable()
