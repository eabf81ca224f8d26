"""The general model on kernels that were never timed: `kp.rank`, a first call's leaders, and `explain`."""

import itertools

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

import kernelpick as kp
from kernelpick.decorated.lookup import FoundKernel
from kernelpick.decorated.measuring import KernelTrials
from kernelpick.decorated.resolver import LEADERS
from kernelpick.heuristics.pick import counted
from kernelpick.heuristics.pick.rules import PickOptions
from kernelpick.runtime.timings import Measured
from kernelpick.tuning.corpus import CASES
from kernelpick.variants.target import find_target
from support import run_python

MATMUL = CASES["matmul"]
TILES = [
    triton.Config(
        {"BLOCK_M": m, "BLOCK_N": n, "BLOCK_K": 64, "GROUP_M": 8}, num_warps=warps, num_stages=stages
    )
    for m, n, warps, stages in itertools.product([16, 64, 128, 256], [32, 128, 256], [2, 4, 8], [1, 3, 8])
]


def matmul(m, n, k):
    launch = MATMUL.build({"m": m, "n": n, "k": k, "dtype": "float16"}, "meta")
    return launch.grid, launch.args


def explain(kernel, grid, args, target="h100"):
    runner = FoundKernel(kernel).runner
    return runner.case(runner.call(args, {}, grid), find_target(target), PickOptions()).explain()


@pytest.fixture
def gemm():
    return triton.autotune(TILES, ["M", "N", "K"])(MATMUL.kernel.fn)


@pytest.mark.parametrize("target", ["h100", "gfx942"])
def test_the_tile_follows_the_shape(gemm, target):
    large, thin = (kp.rank(gemm, *matmul(m, 4096, 4096), target=target) for m in (8192, 8))
    assert sorted(each.id for each in large) == sorted({each.id for each in thin})
    assert len(large) == len(TILES)
    assert large[0].metadata["BLOCK_M"] * large[0].metadata["BLOCK_N"] >= 128 * 128
    assert (thin[0].metadata["BLOCK_M"] <= 64, thin[0].metadata["BLOCK_N"]) == (True, 32)
    assert set(large[0].metadata) == {"BLOCK_M", "BLOCK_N", "BLOCK_K", "GROUP_M", "num_warps", "num_stages"}


def test_ranking_does_not_wait_for_the_imports_that_compile_and_measure():
    loaded = run_python("-c", "import sys, kernelpick; kernelpick.rank; print(*sys.modules)").out.split()
    assert "kernelpick.decorated.ranking" in loaded
    unused = "jit.compiler jit.vote jit.fingerprint jit.triton_backend.dry_run jit.triton_backend.launch"
    unused += " runtime.engine decorated.records heuristics.scorer"
    assert not {"diskcache", *(f"kernelpick.{name}" for name in unused.split())} & {*loaded}


def test_a_rule_that_admits_all_leaves_the_order_as_it_was(gemm):
    keep_all = {"early_config_prune": lambda configs, *_, **__: configs}
    pruned = triton.autotune(TILES, ["M", "N", "K"], keep_all)(MATMUL.kernel.fn)
    for call in (matmul(8, 4096, 4096), matmul(4096, 512, 1000)):
        assert kp.rank(gemm, *call, target="h100") == kp.rank(pruned, *call, target="h100")


def test_a_constraint_on_the_problem_is_applied():
    kernel = kp.template(key=["n"], enum={"BLOCK": [16, 64, 256]}, constraints=["BLOCK <= n"])(copy)
    x = torch.empty(64, device="meta")
    assert {each.metadata["BLOCK"] for each in kp.rank(kernel, (1,), (x, x, 64), target="h100")} == {16, 64}


def test_what_cannot_fit_comes_last(gemm):
    def fits(variant):
        tile = variant.metadata
        return (tile["BLOCK_M"] + tile["BLOCK_N"]) * 64 * 2 * (tile["num_stages"] - 1) <= 227 * 1024

    order = [*map(fits, kp.rank(gemm, *matmul(4096, 4096, 4096), target="h100"))]
    assert all(order[:80])
    assert not all(order)


@triton.jit
def copy(x, y, n, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + index, tl.load(x + index, index < n), index < n)


@triton.jit
def copy_by_other_names(stride, K, out_ptr, GROUP_M: tl.constexpr):
    M = tl.program_id(0) * GROUP_M + tl.arange(0, GROUP_M)
    tl.store(K + M, tl.load(stride + M, out_ptr > M), out_ptr > M)


def copies(function, size, tile):
    return kp.template(key=[size], enum={tile: [2**n for n in range(4, 15)], "num_warps": [1, 4, 16]})(
        function
    )


@pytest.mark.parametrize("n", [2**12, 2**26])
def test_no_name_is_read(n):
    found = []
    for function, size, tile in [(copy, "n", "BLOCK"), (copy_by_other_names, "out_ptr", "GROUP_M")]:
        kernel, x = copies(function, size, tile), torch.empty(n, device="meta")
        order = kp.rank(
            kernel, lambda meta, tile=tile: (triton.cdiv(n, meta[tile]),), (x, x, n), target="h100"
        )
        order.append(kernel.pick(target="h100", **{size: n}))
        found.append([[*each.metadata.values()] for each in (*order[:4], order[-1])])
    assert found[0] == found[1]


def test_heuristics_around_the_autotuner_and_keywords_are_followed():
    inner = triton.autotune([triton.Config({"BLOCK": block}) for block in (16, 1024)], ["n"])(copy)
    kernel, x = (
        triton.heuristics({"n": lambda args: args["x"].numel()})(inner),
        torch.empty(2**24, device="meta"),
    )
    order = kp.rank(kernel, lambda meta: (meta["n"] // meta["BLOCK"],), (x,), {"y": x}, "h100")
    assert [each.metadata["BLOCK"] for each in order] == [1024, 16]
    assert not inner.cache


def test_a_pruner_that_edits_at_one_size_leaves_the_others_as_they_were():
    def prune(configs, named, **_):
        if named["n"] == 1:
            configs[0].kwargs["BLOCK"] = 32
        added = [triton.Config({"BLOCK": 16})] if named["n"] == 2 else []
        return [each for each in configs if each.kwargs["BLOCK"] <= max(named["n"], 64)] + added

    configs = [triton.Config({"BLOCK": block}) for block in (64, 128, 256)]
    kernel, x = triton.autotune(configs, ["n"], {"early_config_prune": prune})(copy), torch.empty(256)
    for n, blocks in [(128, {64, 128}), (2, {16, 64}), (1, {32}), (256, {64, 128, 256}), (2, {16, 64})]:
        assert {each.metadata["BLOCK"] for each in kp.rank(kernel, (1,), (x, x, n), target="h100")} == blocks


def test_a_grid_that_fails_is_not_ranked_in_silence():
    x = torch.empty(64, device="meta")
    with pytest.warns(kp.KernelpickWarning, match="may be arbitrary.*BLOK"):
        kp.rank(copies(copy, "n", "BLOCK"), lambda meta: (meta["BLOK"],), (x, x, 64), target="h100")


def test_a_heuristic_that_fails_is_reported_without_a_grid_too():
    inner = triton.heuristics({"n": lambda args: args["absent"]})(copy)
    x = torch.empty(64, device="meta")
    with pytest.warns(kp.KernelpickWarning, match="may be arbitrary.*absent"):
        kp.rank(copies(inner, "n", "BLOCK"), None, (x, x), target="h100")


@pytest.mark.parametrize("wrap", [tl.constexpr, np.int64])
def test_a_configs_numbers_may_be_wrapped(wrap):
    kernel = triton.autotune([triton.Config({"BLOCK": wrap(block)}) for block in (16, 1024)], [])(copy)
    x = torch.empty(2**24, device="meta")
    said = explain(kernel, lambda meta: (meta["n"] // int(meta["BLOCK"]),), (x, x, 2**24))
    assert (said.source, said.unread, int(said.winner.metadata["BLOCK"])) == ("general", [], 1024)


def test_counts_that_make_no_sense_leave_every_config_to_be_timed(gemm, monkeypatch):
    monkeypatch.setattr(counted.Describer, "__call__", lambda *_: 1 / 0)
    said = explain(gemm, *matmul(512, 512, 512))
    assert (said.to_measure, "ZeroDivisionError" in said.unread[0]) == (len(TILES), True)


def test_a_catalog_too_large_to_count_is_ranked_by_a_sample(gemm, monkeypatch):
    monkeypatch.setattr(counted, "MOST_COUNTED", 40)
    order = kp.rank(gemm, *matmul(8192, 4096, 4096), target="h100")
    assert len(set(order)) == len(order) == len(TILES)
    assert order[0].metadata["BLOCK_M"] >= 128


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda x: (copy, (1,), (x, x, 4)), "decorators or triton.autotune"),
        (lambda x: (copies(copy, "n", "BLOCK"), (1,), x), "as a tuple"),
        (lambda x: (copies(copy, "n", "BLOCK"), (1,), (x,)), "needs a value for y, n"),
        (lambda x: (copies(copy, "n", "BLOCK"), (1,), (x, x, 4), "h100"), "keywords as a dict"),
        (lambda x: (copies(copy, "n", "BLOCK"), 1, (x, x, 4)), "a grid is a tuple"),
        (
            lambda x: (
                triton.heuristics({"n": lambda args: args["m"]})(copies(copy, "n", "BLOCK")),
                (1,),
                (x, x),
            ),
            "a heuristic of .*copy fails on these arguments: KeyError",
        ),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(kp.InputError, match=message):
        kp.rank(*arguments(torch.empty(4)), target="h100")


@pytest.mark.parametrize(
    ("shape", "limit"),
    [((8192, 8192, 8192), "matrix units"), ((8, 16384, 16384), "memory"), ((16, 64, 64), "the launch")],
)
def test_explain_says_what_limits_each_leader(gemm, shape, limit):
    said = explain(gemm, *matmul(*shape))
    assert (said.source, said.limits[said.winner.id], len(said.limits)) == ("general", limit, 5)
    assert f"(limit: {limit})" in str(said)
    assert (0 <= said.to_measure - LEADERS <= 3, said.unread, said.to_json()["general"]["arch"]) == (
        True,
        [],
        "sm_90",
    )


@pytest.mark.parametrize(("target", "most"), [("h100", 65535), ("gfx942", 65536), ("gfx1201", 65536)])
def test_a_grid_that_the_gpu_refuses_comes_last(target, most):
    kernel, x = copies(copy, "n", "BLOCK"), torch.empty(2**27, device="meta")
    order = kp.rank(kernel, lambda meta: (1, 2**27 // meta["BLOCK"]), (x, x, 2**27), target=target)
    refused = [2**27 // each.metadata["BLOCK"] > most for each in order]
    assert refused == sorted(refused) and len(set(refused)) == 2


def test_hip_limits_the_threads_along_x():
    kernel = kp.template(key=["n"], enum={"BLOCK": [256], "num_warps": [1, 2, 4, 8]})(copy)
    x = torch.empty(2**33, device="meta")
    order = kp.rank(kernel, (2**25,), (x, x, 2**33), target="gfx942")
    assert order[0].metadata["num_warps"] == 1  # two would make 2**32


@triton.jit
def either_way(x, y, n, BLOCK: tl.constexpr, AXIS: tl.constexpr):
    index = tl.expand_dims(tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), AXIS)
    tl.store(y + index, tl.load(x + index, index < n), index < n)


def test_configs_whose_tiles_differ_in_kind_are_read_apart():
    kernel = kp.template(key=["n"], enum={"BLOCK": [16, 1024], "AXIS": [0, 1]})(either_way)
    x = torch.empty(2**24, device="meta")
    said = explain(kernel, lambda meta: (2**24 // meta["BLOCK"],), (x, x, 2**24))
    assert (said.source, said.unread) == ("general", [])
    assert [each.metadata["BLOCK"] for each, _ in said.leaders] == [1024, 1024, 16, 16]


@triton.jit
def unreadable(x, y, n, BLOCK: tl.constexpr):
    tl.store(y, (lambda: 1)())


def test_more_are_timed_where_the_model_must_guess(gemm):
    assert 0 <= explain(gemm, *matmul(512, 512, 512), "gfx942").to_measure - 2 * LEADERS <= 3
    x = torch.empty(64, device="meta")
    said = explain(copies(unreadable, "n", "BLOCK"), (1,), (x, x, 64))
    assert (said.source, said.to_measure) == ("prior", 32)
    runner = copies(unreadable, "n", "BLOCK")._runner
    resolver, problem, _ = runner.case(runner.call((x, x, 64), {}, (1,)), find_target("h100"), PickOptions())
    assert resolver.selector(problem).source(problem, said.winner) == "prior"  # as the log gives it
    assert "Could not read `tl.store(y, (lambda: 1)())` in unreadable" in str(said)


@pytest.fixture
def measurements(monkeypatch):
    """The variants of each measurement. Those in `failing` do not run."""

    class Seen(list):
        failing = ()

    def measure(trials, variants):
        seen.append(variants)
        return Measured(
            [None if each in seen.failing else 20.0 - place for place, each in enumerate(variants)], {}
        )

    seen = Seen()
    monkeypatch.setattr(KernelTrials, "measure", measure)
    return seen


def test_the_next_are_timed_beside_a_lone_leader_that_runs(device, measurements):
    kernel, x = copies(copy, "n", "BLOCK"), torch.rand(16, device=device)
    order = kp.rank(kernel, (1,), (x, x, 16))
    measurements.failing = [
        *order[1:LEADERS],
        *(each for each in order[LEADERS:] if each.metadata["BLOCK"] in (16, 2**14)),
    ]
    kernel[(1,)](x, x, 16)
    first, second = measurements
    assert (first[:LEADERS], second) == (
        order[:LEADERS],
        [order[0], *[each for each in order if each not in first][:LEADERS]],
    )
    assert (
        kp.rank(kernel, (1,), (x, x, 16))[0]
        == [each for each in second if each not in measurements.failing][-1]
    )


def test_a_first_call_times_the_leaders_once_for_every_size_of_its_key(device, measurements):
    def launch(n):
        kernel = kp.template(key=[], enum={"BLOCK": [2**n for n in range(5, 11)], "num_warps": [1, 2, 4]})(
            copy
        )
        x, grid = torch.rand(n, device=device), lambda meta: (triton.cdiv(n, meta["BLOCK"]),)
        order = kp.rank(kernel, grid, (x, y := torch.empty_like(x), n))
        kernel[grid](x, y, n)
        assert torch.equal(x, y)
        return order, {name: kernel.best_config.all_kwargs()[name] for name in order[0].metadata}

    (predicted, winner), (known, again) = launch(200), launch(1000)
    (timed,) = measurements
    assert timed[:LEADERS] == predicted[:LEADERS]
    assert {32, 1024} <= {each.metadata["BLOCK"] for each in timed}
    assert known[0].metadata == winner == again == {**timed[-1].metadata, "num_stages": 3}


@triton.jit
def first_block(x, y, n, BLOCK: tl.constexpr):
    index = tl.arange(0, BLOCK)
    tl.store(y + index, tl.load(x + index, index < n), index < n)


def test_a_fault_that_all_the_leaders_share_is_found(device):
    kernel = kp.template(key=["n"], enum={"BLOCK": [32, 64, 128, 256, 512, 2**16], "num_warps": [1, 2, 4]})(
        first_block
    )
    x, y = torch.rand(2**16, device=device), torch.zeros(2**16, device=device)
    assert all(each.metadata["BLOCK"] <= 512 for each in kp.rank(kernel, (1,), (x, y, 2**16))[:LEADERS])
    with pytest.warns(kp.KernelpickWarning, match="rejecting"):
        kernel[(1,)](x, y, 2**16)
    assert torch.equal(x, y)


def test_options_that_a_template_leaves_to_the_launch_are_shown(device):
    kernel, x = kp.template(key=["n"], enum={"BLOCK": [16, 32]})(copy), torch.rand(16, device=device)
    best = kp.rank(kernel, (1,), (x, y := torch.empty_like(x), 16), {"num_warps": 2}, "h100")[0]
    assert best.metadata == {"BLOCK": best.metadata["BLOCK"], "num_warps": 2, "num_stages": 3}
    assert (best in kp.rank(kernel, (1,), (x, y, 16), target="h100"), "BLOCK" in repr(best)) == (True, True)
    kernel.using(best)[(1,)](x, y, 16)
    assert torch.equal(x, y)
