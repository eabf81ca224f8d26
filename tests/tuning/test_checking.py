import pytest
import torch
from gluon_toy import write_gluon_toy

from kernelpick.jit.backend import context_of, lower
from kernelpick.jit.device import current_device
from kernelpick.tuning.harness.device_worker import Job, Row
from kernelpick.tuning.harness.host import Expected, Host, Vote, poison
from kernelpick.tuning.harness.trial import Trial
from kernelpick.variants.descriptors.build import load_engine
from support import HOST, write_toy


def expected_with_baseline(folder, result):
    engine = load_engine(
        write_toy(folder, host=f'{HOST}\ndef baseline(problem, t): return {{"out": {result}}}')
    )
    host, problem = Host(engine), engine.signature.problem({"n": 8})
    return Expected.from_reference(host, problem, host.tensors(problem, 0, torch.device("cpu")))


def fault(expected, shift):
    return expected.fault({"out": expected.values["out"] + shift})


def test_correct_is_twice_the_baselines_error(tmp_path):
    expected = expected_with_baseline(tmp_path, '2 * t["x"] + 0.5')
    assert fault(expected, 0.99) == ""
    assert fault(expected, 1.01) == "out is off by 1.01, where 1 is allowed"


def test_a_broken_baseline_excuses_nothing(tmp_path):
    assert "is off by" in fault(expected_with_baseline(tmp_path, 't["x"] * torch.nan'), 0.1)


@pytest.mark.parametrize("timed", [True, False])
def test_a_baseline_may_serve_only_for_its_error(tmp_path, timed):
    host = f"{HOST}\nbaseline = reference\nTIME_BASELINE = {timed}"
    engine = load_engine(write_toy(tmp_path, host=host))
    trial = Trial(Job(engine.address, 0, {"n": 8}, [], [], 1, 20, 1, False))
    trial._new_inputs(0)
    trial._time_baseline(1)
    assert (trial.baseline is not None) == timed


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs the interpreter")
def test_a_variant_that_cannot_be_loaded_is_not_rejected(tmp_path):
    engine = load_engine(write_gluon_toy(tmp_path))
    problem, target = engine.signature.problem({"n": 512}), current_device().target
    variants = {each.template.name: each for each in engine.expand(context_of(target))}
    rows = [
        Row(each.row, each.id, lower(engine, each, problem, target).steps, 0, True)
        for each in (variants["toy"], variants["scale"])
    ]
    trial = Trial(Job(engine.address, 0, problem.values, rows, [], 1, 20, 1))
    trial.run([False, False])
    assert [each.status for each in trial.readings] == ["ok", "compile_error"]


@pytest.mark.parametrize(("tail", "wrong"), [([7.0, 8.0], True), ([0.0, 0.0], False)])
def test_a_majority_may_leave_padding_but_not_a_tail(tmp_path, tail, wrong):
    engine = load_engine(write_toy(tmp_path))
    whole = torch.tensor([1.0, 2, 3, 4, 5, 6, *tail])
    short = whole.clone()
    poison(short[6:])
    vote = Vote(Host(engine), engine.signature.problem({"n": 8}))
    for out in (short, short, short, whole):
        vote.cast({"out": out})
    expected = vote.result()
    faults = [bool(expected.fault({"out": out})) for out in (whole, short)]
    assert faults == [False, wrong]


@pytest.mark.parametrize(
    "dtype", ["float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu", "float4_e2m1fn_x2"]
)
def test_a_narrow_output_that_is_left_unwritten_is_wrong(tmp_path, dtype):
    engine = load_engine(write_toy(tmp_path))
    whole = torch.arange(64, 72, dtype=torch.uint8).view(getattr(torch, dtype))
    short = whole.view(torch.uint8).clone().view(whole.dtype)
    poison(short[6:])
    vote = Vote(Host(engine), engine.signature.problem({"n": 8}))
    for out in (short, whole, whole):
        vote.cast({"out": out})
    assert [bool(vote.result().fault({"out": out})) for out in (whole, short)] == [False, True]
    assert dtype == "float4_e2m1fn_x2" or short[6:].isnan().all()
