"""The scaled GEMM's machine code, and its Gluon kernel's results."""

import re
import subprocess
from pathlib import Path

import gluon_stand_in
import pytest
import triton

import kernelpick as kp
from kernelpick.heuristics.pick.selector import PickOptions
from kernelpick.jit.device import device_of
from kernelpick.tables.problems import read_problems
from kernelpick.tuning.harness.host import Expected, Host
from kernelpick.variants.target import find_target

ENGINE = kp.engine("scaled_gemm")
SIZES = {"m": 4100, "n": 4096, "k": 7168, "scales": "block", "bias": True}
IN_GLUON = triton.__version__.startswith("3.6.")
needs_gluon = pytest.mark.skipif(not IN_GLUON, reason="the persistent kernel needs Triton 3.6")


def built(target, knobs, **values):
    problem = ENGINE._spec.signature.problem(SIZES | values)
    build = ENGINE._case(problem, find_target(target), PickOptions(knobs=knobs)).build()
    assert not build.passed_over
    return [each.binary for each in build.binaries]


def machine_code(binary, folder):
    (folder / "cubin").write_bytes(binary.code)
    command = [triton.knobs.nvidia.nvdisasm.path, "-c", folder / "cubin"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize("target", ["l40s", "h100"])
def test_the_total_is_kept_outside_the_matrix_unit(tmp_path, target):
    (binary,) = built(target, {"block_m": 64, "block_n": 32, "split_k": 1}, scales="row", bias=False)
    assert machine_code(binary, tmp_path).count("FADD") >= 64 * 32 // binary.threads


@needs_gluon
def test_each_group_of_warps_holds_one_product_at_a_time(tmp_path):
    (binary,) = built("h100", {"persistent": True, "block_m": 256})
    assert (binary.spills, binary.threads) == (0, 3 * 128)
    found = "".join(each[0] for each in re.findall(r"QGMMA|FFMA", machine_code(binary, tmp_path)))
    assert re.findall("Q+F+", found) == ["Q" * 4 + "F" * 64] * 4  # two groups, of two pieces each


@pytest.mark.parametrize(("arch", "dtype"), [("gfx942", "fp8e4b8"), ("gfx950", "fp8e4nv")])
def test_amd_has_its_own_options_and_dtype(arch, dtype):
    options = {
        (each.metadata["matrix_instr_nonkdim"], each.metadata["waves_per_eu"])
        for each in ENGINE.variants(arch)
    }
    assert options == {(size, waves) for size in (16, 32) for waves in (None, 2)}
    (binary,) = built(arch, {"block_m": 64, "block_n": 64, "split_k": 1}, dtype=dtype)
    assert (binary.suffix, binary.spills) == ("hsaco", 0)
    with pytest.raises(kp.NoVariantError, match="dtype"):
        ENGINE.pick(**SIZES, dtype={"fp8e4b8": "fp8e4nv", "fp8e4nv": "fp8e4b8"}[dtype], target=arch)


def test_rdna_gets_only_its_own_matrix_instruction():
    assert {each.metadata["matrix_instr_nonkdim"] for each in ENGINE.variants("gfx1201")} == {16}


def test_gluon_runs_only_with_the_triton_that_checked_it():
    assert ENGINE.pick(**SIZES, target="h100").metadata["persistent"] == IN_GLUON


@needs_gluon
@pytest.mark.parametrize(
    "values", [{"k": 7176}, {"n": 4100}, {"out_dtype": "fp32"}, {"weight.order": (1, 0)}, {"x.alignment": 8}]
)
def test_what_tma_cannot_address_is_left_to_triton(values):
    assert ENGINE.pick(**SIZES, target="h100").metadata["persistent"]
    assert not ENGINE.pick(**SIZES | values, target="h100").metadata["persistent"]


def test_batch_invariance_holds_one_order_of_sums():
    picks = [
        ENGINE.pick(**SIZES | {"m": m}, target="h100", batch_invariant=True).metadata for m in (1, 300, 9000)
    ]
    assert len({(each["block_m"], each["split_k"], each["persistent"]) for each in picks}) == 1


def test_tuning_never_draws_an_unseen_layer():
    file = Path(__file__).parents[2] / "benchmarks/data/scaled_gemm_unseen.csv"
    unseen, drawn = (
        {(each.values["n"], each.values["k"]) for each in problems}
        for problems in (read_problems(file, ENGINE._spec.signature), Host(ENGINE._spec).problems(3000, 0))
    )
    assert unseen and not unseen & drawn


@pytest.mark.parametrize("target", ["a100", "gfx1101"])
def test_a_gpu_without_fp8_is_told_so(target):
    with pytest.raises(kp.NoVariantError, match=r"none; this target fails the rule 'the GPU has FP8'$"):
        ENGINE.pick(**SIZES, target=target)


def check_persistent(device, block_m, block_n, **values):
    if device_of(device).target.arch != "sm_90":
        pytest.skip("needs sm_90")
    host, problem = Host(ENGINE._spec), ENGINE._spec.signature.problem(SIZES | values)
    tensors = host.tensors(problem, 0, device)
    tensors["out"].fill_(float("nan"))
    knobs = {"persistent": True, "block_m": block_m, "block_n": block_n}
    ENGINE.plan(**problem.values, knobs=knobs)(**tensors)
    assert not Expected.from_reference(host, problem, tensors).fault(tensors)


@needs_gluon
@pytest.mark.parametrize(
    ("block_m", "block_n", "values"),
    [
        (256, 128, {"x_scale.order": (1, 0), "weight_scale.order": (1, 0)}),
        (256, 128, {"scales": "row"}),
        (128, 128, {"scales": "tensor", "bias": False}),
        (128, 64, {"m": 2050, "k": 144}),  # two bands
    ],
    ids=str,
)
def test_the_persistent_kernels_warps_may_run_in_any_order(device, monkeypatch, block_m, block_n, values):
    if device_of(device).interpreted:
        gluon_stand_in.install(monkeypatch)
        launch = gluon_stand_in.StandIn.__getitem__  # two programs, so that each takes several tiles
        monkeypatch.setattr(gluon_stand_in.StandIn, "__getitem__", lambda kernel, _: launch(kernel, (2,)))
    check_persistent(device, block_m, block_n, **{"m": 300, "n": 136, "k": 592, "out_dtype": "fp16"} | values)


@needs_gluon
@pytest.mark.gpu
@pytest.mark.parametrize(
    ("block_m", "block_n", "scales"), [(256, 128, "block"), (128, 128, "row"), (128, 64, "block")]
)
def test_a_persistent_program_takes_several_ragged_tiles(device, block_m, block_n, scales):
    check_persistent(device, block_m, block_n, n=2120, k=1296, scales=scales)
