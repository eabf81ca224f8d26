import json
import shutil
from pathlib import Path

import pytest
import torch

import kernelpick as kp
from kernelpick.jit.device import current_device
from kernelpick.registry import shipped
from kernelpick.variants.errors import NewerFormatError
from support import write_toy


@pytest.fixture
def sample():
    """A plan that every later release must read, moved to this machine's arch."""
    stored = json.loads(Path(__file__).with_name("plan_format_1.json").read_text())
    return stored | {"arch": current_device().target.arch}


def test_a_stored_plan_runs_its_own_variant_whatever_is_pinned(gemm, sample, device):
    gemm.configure(knobs={"split_k": 1})
    plan = gemm.load_plan(sample)
    assert (plan.variant.id, plan.workspace_bytes) == (sample["variant"]["id"], 2 * 4 * 32 * 4)
    x, weight = torch.ones(4, 256, device=device).half(), torch.ones(256, 32, device=device).half().T
    assert plan(x, weight).eq(256).all()
    with pytest.raises(kp.InputError, match="weight has strides"):
        plan(x, weight.contiguous())
    assert plan.to_json() == sample


def test_a_plan_survives_text(gemm, device):
    flat = torch.ones(1 + 5 * 64, dtype=torch.float16, device=device)
    x, bias = flat[1:].view(5, 64), flat[:5]
    plan = gemm.plan(x, x, bias)
    loaded = gemm.load_plan(json.loads(json.dumps(plan.to_json())))
    assert (loaded.variant, loaded.problem.layouts) == (plan.variant, plan.problem.layouts)
    assert loaded(x, x, bias).eq(65).all()


def with_fields(folder, change):
    file = shutil.copytree(shipped()["gemm"], folder / "gemm", ignore=shutil.ignore_patterns("models"))
    kmd = json.loads((file / "gemm.kmd.json").read_text())
    change(kmd["fields"])
    (file / "gemm.kmd.json").write_text(json.dumps(kmd))
    return kp.engine(file)


def test_a_new_field_with_a_default_changes_nothing(sample, tmp_path):
    engine = with_fields(
        tmp_path, lambda fields: fields.append({"name": "new", "type": "int", "default_value": 0})
    )
    assert engine.load_plan(sample).variant.id == sample["variant"]["id"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda fields: fields[-1].update(default_value=2), "a default of kernelpick:gemm has changed"),
        (lambda fields: fields[-1].update(enum=[1, 4]), "no longer has the plan's variant .* split_k=2"),
    ],
)
def test_an_engine_that_has_changed(sample, tmp_path, change, words):
    with pytest.raises(kp.InputError, match=words):
        with_fields(tmp_path, change).load_plan(sample)


def test_a_newer_format_is_refused_by_name(gemm):
    with pytest.raises(NewerFormatError, match="the plan has format 2, and this kernelpick reads up to 1"):
        gemm.load_plan({"format": 2})


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda plan: plan.update(arch="gfx803"), "the plan is for gfx803, and this GPU is"),
        (lambda plan: plan.pop("format"), "not a stored plan"),
        (lambda plan: plan.pop("variant"), "damaged at variant: Field required"),
        (lambda plan: plan["layouts"]["x"].update(strides=[1]), "damaged at layouts.x"),
        (lambda plan: plan["layouts"]["x"].update(strides=[-1, 1]), "damaged at layouts.x.strides.0"),
        (lambda plan: plan["layouts"].update(y=plan["layouts"]["x"]), "no longer has the plan's tensor 'y'"),
        (lambda plan: plan["problem"].update(m=5), r"does not fit kernelpick:gemm: x has shape \[4, 256\]"),
    ],
)
def test_a_plan_that_does_not_fit(gemm, sample, change, words):
    change(sample)
    with pytest.raises(kp.InputError, match=words):
        gemm.load_plan(sample)


def test_another_engines_plan(sample, tmp_path):
    with pytest.raises(kp.InputError, match=r"is for the engine kernelpick:gemm .*, not test:scale"):
        kp.engine(write_toy(tmp_path)).load_plan(sample)


def test_a_workspace_limit_holds_for_a_stored_plan(gemm, sample):
    gemm.configure(max_workspace=0)
    with pytest.raises(kp.NoVariantError, match="the workspace is at most 0 bytes"):
        gemm.load_plan(sample)
