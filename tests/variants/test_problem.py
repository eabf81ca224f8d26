import numpy as np
import pytest

from kernelpick.runtime.registry import shipped
from kernelpick.variants.descriptors.build import load_engine
from kernelpick.variants.errors import InputError
from kernelpick.variants.problem import Layout
from kernelpick.variants.target import TARGETS, find_target
from support import launch, write_toy

GEMM = load_engine(shipped()["gemm"])
SIZES = {"m": 3, "n": 40, "k": 512, "dtype": "bf16"}
SPLIT = {"block_m": 16, "block_n": 32, "block_k": 64, "num_warps": 4, "num_stages": 3, "split_k": 4}


def test_spellings_are_normalised_once():
    problem = GEMM.signature.problem(SIZES | {"m": np.int64(3), "dtype": "torch.BFloat16"})
    assert problem.values == SIZES | {"bias": False}
    assert type(problem.values["m"]) is int


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"m": -1}, "m is -1; it must be at least 0"),
        ({"m": 2.0}, "m is 2.0; it must be a 64-bit integer"),
        ({"dtype": "float32"}, "dtype is 'fp32'; it must be one of fp16, bf16"),
        ({"dtpye": "fp16"}, "did you mean 'dtype'"),
    ],
)
def test_bad_symbols(change, words):
    with pytest.raises(InputError, match=words):
        GEMM.signature.problem(SIZES | change)


def test_symbols_follow_from_tensors():
    layouts = {
        name: Layout.contiguous("fp16", dims)
        for name, dims in {"x": (3, 8), "weight": (5, 8), "bias": (5,)}.items()
    }
    problem = GEMM.signature.problem({}, layouts)
    assert problem.values == {"m": 3, "n": 5, "k": 8, "dtype": "fp16", "bias": True}
    assert problem.layouts["out"] == Layout("fp16", (3, 5), (5, 1), True, True)


def test_a_split_has_two_launches_and_a_workspace():
    schedule = GEMM.schedule(GEMM.find(SPLIT, {}), GEMM.signature.problem(SIZES), {})
    assert [(each.name, each.grid) for each in schedule.launches] == [
        ("split", (2, 4, 1)),
        ("reduce", (3, 1, 1)),
    ]
    assert schedule.workspace_bytes == 4 * 3 * 40 * 4
    assert schedule.launches[1].by_name(["bias"]) == {"bias": None}


def test_an_empty_grid_is_no_launch():
    assert GEMM.schedule(GEMM.find(SPLIT, {}), GEMM.signature.problem(SIZES | {"m": 0}), {}).launches == ()


def test_intermediates_are_aligned(tmp_path):
    udd = {
        "intermediates": [{"name": name, "dtype": "fp16", "shape": ["n"]} for name in "ab"],
        "launches": [launch(args={"x": "a", "out": "b", "n": "n"})],
    }
    engine = load_engine(write_toy(tmp_path, udd=udd))
    schedule = engine.schedule(engine.expand({})[0], engine.signature.problem({"n": 33}), {})
    assert [schedule.launches[0].args[name].offset for name in ("x", "out")] == [0, 256]
    assert schedule.workspace_bytes == 256 + 66


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"grid": {"x": "n / 2"}}, "16.5"),
        ({"grid": {"x": "n * 2**53"}}, "whole"),
        ({"when": "1 / 0 > 1"}, "None"),
    ],
)
def test_a_formula_with_no_sound_value_is_an_error(tmp_path, change, words):
    engine = load_engine(write_toy(tmp_path, udd={"launches": [launch(**change)]}))
    with pytest.raises(InputError, match=words):
        engine.schedule(engine.expand({})[0], engine.signature.problem({"n": 33}), {})


def test_targets():
    archs = {"gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1101", "gfx1151", "gfx1200", "gfx1201", "gfx1250"}
    archs |= {"sm_80", "sm_89", "sm_90", "sm_100", "sm_120"}
    assert {target.arch for target in TARGETS.values()} == archs
    assert find_target("gfx942:sramecc+:xnack-") is find_target("MI300X")
    with pytest.raises(InputError, match="unknown target 'gfx943'; did you mean 'gfx942'"):
        find_target("gfx943")
