"""A sample of benchmarks/gfx_picks.py."""

import runpy
from pathlib import Path

import pytest

import kernelpick as kp
from kernelpick.heuristics.selector import Wishes
from kernelpick.variants.target import find_target
from support import write_toy

BENCHMARK = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/gfx_picks.py"))


@pytest.mark.parametrize("arch", BENCHMARK["ARCHS"])
def test_the_first_shapes_pick_is_a_sound_code_object(arch):
    outcomes = BENCHMARK["survey"]("gemm", arch, 1)
    assert [each.faults for each in outcomes] == [{}]


@pytest.mark.parametrize("arch", ["gfx942", "gfx1201"])
def test_an_elementwise_kernel_has_no_matrix_instruction(arch, tmp_path):
    engine = kp.engine(write_toy(tmp_path))
    problem = engine._spec.signature.problem({"n": 4096})
    (compiled,) = engine._build(problem, find_target(arch), Wishes()).binaries
    assert BENCHMARK["matrix_instructions"](compiled.binary.code, arch) == 0
