import pytest
import torch

import kernelpick as kp
from kernelpick.tables.problems import read_problems
from support import KERNELS, launch, toy_descriptors, write_toy

SIZES = {"m": 4, "n": 32, "k": 256, "dtype": "fp16"}


@pytest.fixture
def tensors(device):
    return torch.ones(4, 256, device=device).half(), torch.ones(32, 256, device=device).half()


@pytest.fixture
def plan():
    return kp.engine("kernelpick:gemm").plan(**SIZES, knobs={"split_k": 2})


def test_a_plan_from_sizes_takes_tensors_by_place_or_name(plan, tensors):
    x, weight = tensors
    out = torch.empty(4, 32, dtype=x.dtype, device=x.device)
    assert plan(x, weight=weight, out=out) is out
    assert out.eq(256).all()


def test_launch_uses_what_it_is_given(plan, tensors, device):
    out = torch.empty(4, 32, dtype=torch.float16, device=device)
    workspace = torch.empty(plan.workspace_bytes, dtype=torch.uint8, device=device)
    plan.launch(*tensors, None, out, workspace=workspace)
    assert out.eq(256).all()
    assert workspace.view(torch.float32).eq(128).all()


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (
            lambda plan, x, w: plan(x.bfloat16(), w),
            "x has dtype torch.bfloat16, but this plan needs torch.float16",
        ),
        (lambda plan, x, w: plan(x[:3], w), r"x has shape \[3, 256\]"),
        (lambda plan, x, w: plan(x, w.T.contiguous().T), r"weight has strides \(1, 32\)"),
        (lambda plan, x, w: plan(w.view(-1)[1:1025].view(4, 256), w), "needs a multiple of 16"),
        (lambda plan, x, w: plan(x, w, x[0, :32]), "made without bias"),
        (lambda plan, x, w: plan(x), "weight must be a tensor"),
        (lambda plan, x, w: plan(x, wieght=w), "did you mean 'weight'"),
        (lambda plan, x, w: plan(x, w, x=x), "given twice"),
        (
            lambda plan, x, w: plan(x, w, out=w.view(-1)[:128].view(4, 32)),
            "out is written, but shares memory with weight",
        ),
        (lambda plan, x, w: plan(x, w, workspace=x.new_empty(8, dtype=torch.uint8)), "at least 1,024 bytes"),
    ],
)
def test_arguments_that_do_not_fit(plan, tensors, call, words):
    with pytest.raises(kp.InputError, match=words):
        call(plan, *tensors)


def test_an_output_may_not_overlap_itself(tensors):
    with pytest.raises(kp.InputError, match="make elements overlap"):
        kp.engine("gemm")(*tensors, out=tensors[0].new_empty(1, 32).expand(4, 32))


def test_a_users_engine_runs_and_keeps_few_plans(tmp_path, device, monkeypatch):
    monkeypatch.setattr("kernelpick.runtime.engine.MOST_PLANS", 3)
    engine = kp.engine(write_toy(tmp_path))
    for n in range(33, 40):
        x = torch.randn(n, device=device)
        assert torch.equal(engine(x), 2 * x)
    assert len(engine._plans) == 3


def test_scalars_go_by_name_and_an_updated_tensor_may_not_overlap(tmp_path, device):
    ued = toy_descriptors()["ued"]
    ued["problem"].append({"name": "count", "type": "int"})
    ued["tensors"][1]["access"] = "read_write"
    udd = {"launches": [launch(args={"x": "x", "out": "out", "n": "count"})]}
    engine, x = kp.engine(write_toy(tmp_path, ued=ued, udd=udd)), torch.ones(65, device=device)
    assert [int(engine(x[:64], torch.zeros(64, device=device), count=count).sum()) for count in (5, 7)] == [
        10,
        14,
    ]
    with pytest.raises(kp.InputError, match="out is written, but shares memory with x"):
        engine(x[:64], x[1:], count=5)


def test_mode_measure_times_an_engines_leaders_once_on_copies(tmp_path, device, monkeypatch):
    races = []

    def last_is_fastest(trials, launches):
        races.append(len(launches))
        return [3.0, 2.0, 1.0]

    monkeypatch.setattr("kernelpick.runtime.measuring.Trials._race", last_is_fastest)
    monkeypatch.setenv("KERNELPICK_MODE", "measure")
    ued = toy_descriptors()["ued"]
    ued["tensors"][1]["access"] = "read_write"
    folder = write_toy(
        tmp_path, ued=ued, kernels=KERNELS.replace("helpers.SHIFT", "tl.load(out + offsets, offsets < n)")
    )
    x, out = torch.ones(128, device=device), torch.zeros(128, device=device)
    last = kp.engine(folder).explain(x, out).leaders[2][0]
    for engine in (kp.engine(folder), kp.engine(folder)):
        engine(x, out)
        assert [plan.variant for plan in engine._plans.values()] == [last]
    assert (races, out.tolist()) == ([3], [4] * 128)


def test_recorded_calls_are_problems_to_sweep(tensors, tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELPICK_RECORD", str(tmp_path / "calls"))
    engine, (x, weight) = kp.engine("gemm"), tensors
    for bias in (None, None, x[0, :32]):
        engine.plan(x, weight, bias)
    problems = read_problems(tmp_path / "calls" / "kernelpick-gemm.jsonl", engine._spec.signature)
    assert [problem.values for problem in problems] == [SIZES | {"bias": bias} for bias in (False, True)]


def test_an_empty_intermediate_needs_no_workspace(tmp_path, device):
    kernels = KERNELS.replace("def scale(x, out, n,", "def scale(x, out, spare, n,")
    udd = {
        "intermediates": [{"name": "spare", "dtype": "fp32", "shape": ["n % 32"]}],
        "launches": [launch(args={"x": "x", "out": "out", "spare": "spare", "n": "n"})],
    }
    engine, x = kp.engine(write_toy(tmp_path, kernels=kernels, udd=udd)), torch.ones(64, device=device)
    plan = engine.plan(x)
    assert plan.workspace_bytes == 0
    assert torch.equal(plan(x), 2 * x)
    assert torch.equal(engine(x), 2 * x)
