import os

import pytest

import kernelpick as kp
from kernelpick.heuristics.search.protocol import Outcome
from kernelpick.runtime.rejections import Check, rejected_variants, store
from kernelpick.tuning.sweep.options import SweepOptions
from kernelpick.tuning.sweep.rejecting import Rejecter
from kernelpick.tuning.sweep.workflow import sweep_engine
from kernelpick.variants.descriptors.build import load_engine
from kernelpick.variants.target import find_target

interpreted = pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="needs the interpreter")


def test_a_rejection_from_before_a_new_field_can_be_cleared():
    engine = kp.engine("gemm")
    variant = engine.pick(m=8, n=64, k=64, dtype="bf16", target="h100", knobs={"pack": "gemm_tiled"})
    older = {name: value for name, value in variant.row.items() if name != "tail"}
    store(engine._spec, "sm_90", Check("before", [(older, "wrong")], []))
    store(engine._spec, "sm_90", Check("before", [], [variant.row]))
    assert rejected_variants(engine._spec, "sm_90") == [variant]
    store(engine._spec, "sm_90", Check("edited", [], [variant.row]))
    assert rejected_variants(engine._spec, "sm_90") == []


def test_each_failure_must_be_passed_and_on_a_gpu_if_it_was_found_on_one():
    engine = kp.engine("gemm")
    variant = engine.pick(m=8, n=64, k=64, dtype="bf16", target="h100")
    for m in (1, 2):
        store(engine._spec, "sm_90", Check("before", [(variant.row, "wrong")], [], {"m": m}, "H100"))
    for m, device in [(3, "H100"), (2, "H100"), (1, "interpreter"), (1, "H100")]:
        assert variant in rejected_variants(engine._spec, "sm_90")
        store(engine._spec, "sm_90", Check("edited", [], [variant.row], {"m": m}, device))
    assert rejected_variants(engine._spec, "sm_90") == []


@interpreted
def test_a_sweep_clears_a_variant_only_on_the_problem_where_it_failed(cli, tmp_path):
    cli("new", tmp_path / "engine")
    kernels = tmp_path / "engine/kernels.py"
    right = kernels.read_text()

    def rejected_after(source, n, **options):
        kernels.write_text(source)
        engine = load_engine(kernels.parent)
        problem = engine.signature.problem({"n": n, "dtype": "fp32"})
        sweep_engine(engine, [problem], tmp_path / f"run{n}", SweepOptions(samples=1, fit=False, **options))
        return {each.metadata["block"] for each in rejected_variants(engine, "sm_90")}

    wrong = right.replace("offsets < n", "(offsets < n) & ((BLOCK != 1024) | (offsets < LIMIT))")
    assert rejected_after(wrong.replace("LIMIT", "512"), 1024) == {1024}
    assert rejected_after(wrong.replace("LIMIT", "600"), 256, force=True) == {1024}
    assert rejected_after(right, 128, force=True) == set()


@pytest.mark.parametrize("second_look", ["ok", "wrong"])
def test_a_wrong_result_binds_siblings_unless_one_passes_a_check(cli, tmp_path, second_look):
    cli("new", tmp_path / "engine")
    engine = kp.engine(tmp_path / "engine")
    siblings = max((each.siblings() for each in engine._spec.expand({})), key=len)
    wrong, timed = siblings[:2]

    def checked(space, batches, seconds):
        return [Outcome(0, row, second_look) for batch in batches for row in batch.variants]

    origin = {"kernels": "source", "device": "H100"}
    problem = engine._spec.signature.problem({"n": 4096, "dtype": "fp32"})
    rejecter = Rejecter(engine._spec, find_target("h100"), origin, checked, trusted=True)
    rejecter.finish([problem], [Outcome(0, wrong.row, "wrong"), Outcome(0, timed.row, "ok", 1.0)])
    assert {*rejected_variants(engine._spec, "sm_90")} == ({wrong} if second_look == "ok" else {*siblings})
