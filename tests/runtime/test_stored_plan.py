import json
import shutil
from pathlib import Path

import pytest
import torch

import kernelpick as kp
from kernelpick.jit.device import current_device
from support import write_toy

SAMPLES = Path(__file__).parents[1] / "formats" / "1"


@pytest.fixture
def engine():
    return kp.engine(SAMPLES / "engine")


@pytest.fixture
def sample():
    """Moved to this machine's arch."""
    return json.loads((SAMPLES / "plan.json").read_text()) | {"arch": current_device().target.arch}


def test_a_stored_plan_runs_its_own_variant_whatever_is_pinned(engine, sample, device):
    engine.configure(knobs={"passes": 1})
    plan = engine.load_plan(sample)
    assert (plan.variant.id, plan.workspace_bytes) == (sample["variant"]["id"], 4 * 256)
    with pytest.raises(kp.InputError, match="x has strides"):
        plan(torch.ones(256, device=device))


def test_a_plan_survives_text(gemm, device):
    flat = torch.ones(1 + 5 * 64, dtype=torch.float16, device=device)
    x, bias = flat[1:].view(5, 64), flat[:5]
    plan = gemm.plan(x, x, bias)
    loaded = gemm.load_plan(json.loads(json.dumps(plan.to_json())))
    assert (loaded.variant, loaded.problem.layouts) == (plan.variant, plan.problem.layouts)
    assert loaded(x, x, bias).eq(65).all()


def with_fields(folder, change):
    file = shutil.copytree(SAMPLES / "engine", folder / "engine") / "double.kmd.json"
    kmd = json.loads(file.read_text())
    change(kmd["fields"])
    file.write_text(json.dumps(kmd))
    return kp.engine(file.parent)


def test_a_new_field_with_a_default_changes_nothing(sample, tmp_path):
    engine = with_fields(
        tmp_path, lambda fields: fields.append({"name": "new", "type": "int", "default_value": 0})
    )
    assert engine.load_plan(sample).variant.id == sample["variant"]["id"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda fields: fields[-1].update(default_value=2), "a default of sample:double has changed"),
        (lambda fields: fields[-1].update(enum=[1, 4]), "no longer has the plan's variant .* passes=2"),
    ],
)
def test_an_engine_that_has_changed(sample, tmp_path, change, words):
    with pytest.raises(kp.InputError, match=words):
        with_fields(tmp_path, change).load_plan(sample)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda plan: plan.update(arch="gfx803"), "the plan is for gfx803, and this GPU is"),
        (lambda plan: plan.pop("format"), "not a stored plan"),
        (lambda plan: plan.pop("variant"), "damaged at variant: Field required"),
        (lambda plan: plan["layouts"]["x"].update(strides=[1, 1]), "damaged at layouts.x"),
        (lambda plan: plan["layouts"]["x"].update(strides=[-1]), "damaged at layouts.x.strides.0"),
        (lambda plan: plan["layouts"].update(y=plan["layouts"]["x"]), "no longer has the plan's tensor 'y'"),
        (lambda plan: plan["problem"].update(n=5), r"does not fit sample:double: x has shape \[256\]"),
    ],
)
def test_a_plan_that_does_not_fit(engine, sample, change, words):
    change(sample)
    with pytest.raises(kp.InputError, match=words):
        engine.load_plan(sample)


def test_another_engines_plan(sample, tmp_path):
    with pytest.raises(kp.InputError, match=r"is for the engine sample:double .*, not test:scale"):
        kp.engine(write_toy(tmp_path)).load_plan(sample)


def test_a_workspace_limit_holds_for_a_stored_plan(engine, sample):
    engine.configure(max_workspace=0)
    with pytest.raises(kp.NoVariantError, match="the workspace is at most 0 bytes"):
        engine.load_plan(sample)
