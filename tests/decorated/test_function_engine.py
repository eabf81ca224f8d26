"""A function template that declares its tensors, as an engine."""

import pickle
import shutil

import pytest
import torch

import kernelpick as kp
from kernelpick.runtime import registry

ENGINE = """
import torch
import triton
import triton.language as tl

import kernelpick as kp


@triton.jit
def add(x, bias, out, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + offsets, offsets < n)
    if bias is not None:
        values += tl.load(bias + offsets, offsets < n)
    tl.store(out + offsets, values + 1, offsets < n)


@kp.template(
    name="test:add_two",
    problem={"n": int, "dtype": ["fp32", "fp16"]},
    inputs={"x": "dtype[n]", "bias": "dtype[max(n, min(n, 1))]"},
    outputs={"out": "dtype[n]"},
    grid_variants=[{"BLOCK": 32}, {"BLOCK": 64}, {"BLOCK": 128, "waves_per_eu": 2}],
    constraints=["x.strides[0] == 1", "device.vendor == 'amd' or not_present(waves_per_eu)"],
    workspace="8 * n",
)
def add_two(x, out, bias=None, *, n, BLOCK, waves_per_eu):
    half = x.new_empty(2, n)[1]
    add[(triton.cdiv(n, BLOCK),)](x, bias, half, n, BLOCK, waves_per_eu=waves_per_eu)
    add[(triton.cdiv(n, BLOCK),)](half, None, out, n, BLOCK=BLOCK)
"""
HOST = """
import torch


def inputs(problem, seed, device):
    return {"x": torch.randn(problem["n"], generator=torch.Generator().manual_seed(seed)).to(device)}


def problems(seed):
    return [{"n": n, "dtype": "fp32"} for n in range(128, 528, 16)]


def reference(problem, tensors):
    return {"out": tensors["x"] + 2}
"""


def write(folder, *change):
    folder.mkdir(parents=True)
    (folder / "engine.py").write_text(ENGINE.replace(*change) if change else ENGINE)
    (folder / "host.py").write_text(HOST)
    return folder


def test_it_runs_at_each_size_and_alignment(tmp_path, device):
    engine = kp.engine(write(tmp_path / "add"))
    for n in (0, 1, 33, 50, 51, 96, 200):
        x = torch.randn(n + 1, device=device)[n % 2 :][:n]
        torch.testing.assert_close(engine(x), x + 2)
        torch.testing.assert_close(engine(x, bias=x), 2 * x + 2)
    assert engine.plan(x).workspace_bytes == 8 * 200
    with pytest.raises(kp.NoVariantError, match="strides"):
        engine(x[::2])
    with pytest.raises(kp.NoVariantError, match="workspace"):
        engine.pick(x, max_workspace=1599)


CAUGHT = """try:
        half = x.new_empty(n if x.nbytes < 160 else 2 * n)
    except TypeError:
        half = x.new_empty(n)"""


@pytest.mark.parametrize(
    ("code", "traced"),
    [
        ("half = x.contiguous().new_empty((1 + (x.is_cuda and x.size(0) > 39), x.numel())).view(-1)", True),
        ("half = x.new_empty(1 + (n > 39), n).unbind()[-1]", True),
        ("half = torch.empty(n if n < 40 else 2 * n, dtype=x.dtype, device=x.device)", False),
        ("half = x.new_empty(n if len(x) < 40 else 2 * n)", False),
        (CAUGHT, False),
    ],
)
def test_a_new_size_is_traced_only_through_what_keeps_a_trace(tmp_path, device, code, traced):
    engine = kp.engine(write(tmp_path / "add", "half = x.new_empty(2, n)[1]", code))
    for n in (33, 34, 35, 41, 42, 37):
        x = torch.randn(n, device=device)
        torch.testing.assert_close(engine(x), x + 2)
    assert [each.workspace_bytes // 4 for each in engine._plans.values()] == [33, 34, 35, 82, 84, 37]
    assert [not kind.untraceable for kind in engine._traces.kinds.values()] == [traced]


def test_it_is_found_by_name_folder_or_file(tmp_path, monkeypatch, cli):
    folder = write(tmp_path / "packs" / "add")
    monkeypatch.setenv("KERNELPICK_PACK_PATH", str(folder.parent))
    for name in ("add", "add_two", "test:add_two", folder, f"{folder}/engine.py:add_two"):
        assert cli("expand", name, "--target", "h100", "--count").out == "2\n"
        assert cli("validate", name, "--json").code == 0
        assert pickle.loads(pickle.dumps(kp.engine(name))).name == "test:add_two"
    assert len(kp.engine("add").variants("gfx942")) == 3
    assert "function" in cli("export", "add", "-o", tmp_path / "out").refused()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (("x.new_empty(2, n)", "x.new_zeros(2, n)"), "new_zeros makes a tensor"),
        (("x.new_empty(2, n)", "x.new_empty(2, n).zero_()"), "writes to a tensor"),
        (("x.new_empty(2, n)", "torch.empty(2, n)"), "allocates on cpu"),
        (("(x, bias, half", "(kp.ops.rms_norm(x, x), bias, half"), "calls an operation or an engine"),
        (("(x, bias, half", "(add_two(x), bias, half"), "calls an operation or an engine"),
        (("(x, bias, half", "(x[1:], bias, half"), "view of x with another start"),
        (("x.new_empty(2, n)[1]", "x.new_empty(2, n)[2]"), "raises IndexError"),
        (("(half, None, out,", "(half, None, x.new_empty(n),"), "no kernel is given the output out"),
        (("(x, bias, half", "(x.data_ptr(), bias, half"), "cannot pass a kernel an address"),
        (("x.new_empty(2, n)[1]", "x.new_empty(2, n)[x.data_ptr() % 128]"), "only modulo 16"),
        (("*, n, BLOCK", "*, m, BLOCK"), "'m' is no tensor, symbol or field"),
        (('"out": "dtype[n]"', '"out": "dtype[k]"'), "'k' cannot be read here"),
        (('"out": "dtype[n]"', '"out": "n"'), "not a dtype and a shape"),
        (('"n": int', '"n": 3'), "must be a type"),
        (('workspace="8 * n"', 'work=[{"step": 1}]'), "'step' is not a hint"),
    ],
)
def test_what_a_plan_could_not_repeat_is_refused(tmp_path, device, change, message):
    with pytest.raises(kp.InputError, match=message):
        kp.engine(write(tmp_path / "add", *change))(torch.ones(8, device=device))


def test_a_sweep_fits_a_model_that_can_be_shipped_and_bundled(tmp_path, cli, brief):
    wrong = "values + 1,", "values + 1 + (BLOCK == 16),"
    folder = write(tmp_path / "add", *wrong)
    (folder / "engine.py").write_text(ENGINE.replace(*wrong).replace("[{", '[{"BLOCK": 16}, {'))
    swept = cli(
        "sweep", f"{folder}/engine.py:add_two", "--budget", "all", "-o", tmp_path / "run", "--json"
    ).json
    assert swept["statuses"].keys() == {"ok", "wrong"}
    shutil.copytree(swept["model"], folder / "models" / "sm_90")
    problem = "-p", "n=200,dtype=fp32"
    why = cli("explain", folder, *problem, "--target", "sm_90", "--json").json
    assert why["source"] in ("model", "borrowed")
    assert why["winner"]["metadata"]["BLOCK"] != 16
    assert cli("bundle", folder, *problem, "--target", "gfx942", "-o", tmp_path / "bundle").code == 0
    assert registry.load(folder).host == folder / "host.py"
