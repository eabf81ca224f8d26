"""Pins from the environment, the workspace limit, and the log of picks."""

import logging

import pytest
import torch

import kernelpick as kp
from kernelpick.runtime.pins import environment_options
from kernelpick.runtime.registry import shipped
from kernelpick.settings import read_size
from kernelpick.variants.expr import evaluate
from support import launch, run_python, toy_descriptors, without_gpu, write_toy

DEEP = {"m": 8, "n": 128, "k": 16384, "dtype": "fp16", "target": "h100"}  # its pick has a split


@pytest.fixture
def started_with(monkeypatch):
    def start(**settings):
        for name, text in settings.items():
            monkeypatch.setenv(f"KERNELPICK_{name}", text)
        return kp.engine(shipped()["gemm"])

    return start


@pytest.mark.parametrize(
    "text",
    [
        "gemm:split_k=1,block_k=32",
        " other:BLOCK=a:b ; kernelpick:gemm: split_k = 1, block_k = 32 ;",
        "kernelpick:gemm:split_k=1,block_k=32;gemm:split_k=2",
    ],
)
def test_knobs_from_the_environment(started_with, text):
    picked = started_with(PIN=text).pick(**DEEP).metadata
    assert (picked["split_k"], picked["block_k"]) == (1, 32)


def test_a_knob_from_the_environment_may_be_a_list(tmp_path, monkeypatch):
    fields = [
        *toy_descriptors()["kmd"]["fields"],
        {"name": "tile", "type": "int_list", "enum": [[1, 2], [2, 1]]},
    ]
    toy = write_toy(tmp_path, kmd={"fields": fields})
    for tile in ([1, 2], [2, 1]):
        monkeypatch.setenv("KERNELPICK_PIN", f"scale:tile={tile},block=64")
        picked = kp.engine(toy).pick(n=256, target="h100").metadata
        assert (picked["tile"], picked["block"]) == (tuple(tile), 64)


def test_a_pinned_pick_is_refused_just_where_its_explanation_is(gemm):
    outcomes = set()
    for variant in gemm.variants("h100")[::97]:
        for changes in [{}, {"k": 20}, {"k": 3420}, {"max_workspace": 0}, {"m": 10**6}]:
            found = []
            for ask in (gemm.pick, lambda **named: gemm.explain(**named).winner):
                try:
                    found.append(ask(**DEEP | changes, variant=variant) == variant)
                except kp.KernelpickError as error:
                    found.append(str(error))
            assert found[0] == found[1]
            outcomes.add(found[0] is True)
    assert outcomes == {True, False}


def test_a_pin_for_another_engine_is_no_pin(started_with):
    assert not environment_options(started_with(PIN="mine:gemm:split_k=1;emm:split_k=1")._spec)


def test_a_variant_from_the_environment_yields_to_code(gemm, started_with, cli):
    first, second = (gemm.pick(**DEEP, knobs={"block_k": size, "split_k": 1}) for size in (32, 64))
    engine = started_with(PIN=f"gemm:{first.id.upper()}")
    assert (engine.pick(**DEEP), engine.explain(**DEEP).source) == (first, "pin")
    assert engine.pick(**DEEP, variant=second) == second
    assert engine.pick(**DEEP, knobs={"block_k": 64, "split_k": 1}) == second
    why = cli("explain", shipped()["gemm"], "--target", "h100", "-p", "m=8,n=8,k=8,dtype=fp16", "--json")
    assert why.json["winner"]["id"] == first.id


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("PIN", "split_k=1", "cannot read 'split_k=1'; write NAME:ID or"),
        ("PIN", "gemm", "cannot read 'gemm'"),
        ("PIN", "gemm:1234", "cannot read 'gemm:1234'"),
        ("PIN", "gemm:split_k=1,block_k", "cannot read"),
        ("PIN", "gemm:split_k=1,split_k=2", "cannot read"),
        ("PIN", "gemm:split_k=1;gemm:block_k=64", "gemm is pinned twice"),
        ("PIN", "gemm:splitk=1", "did you mean 'split_k'"),
        ("PIN", "gemm:split_k=7", "split_k is 7; it must be one of 1, 2, "),
        ("MAX_WORKSPACE", "-1", "is '-1'; set it to a number of bytes"),
        ("MAX_WORKSPACE", "1,5GiB", "is '1,5GiB'; set it to a number of bytes"),
        ("MAX_WORKSPACE", "2 blocks", "is '2 blocks'; set it to a number of bytes"),
        ("BATCH_INVARIANT", "maybe", "is 'maybe'; set it to 1 or 0"),
    ],
)
def test_bad_settings(started_with, name, text, words):
    with pytest.raises(kp.InputError, match=f"KERNELPICK_{name}.*{words}"):
        started_with(**{name: text})


def test_sizes():
    sizes = {"0": 0, "65536": 65536, "32MiB": 2**25, "2 GiB": 2**31, "1.5KiB": 1536, "10MB": 10**7}
    assert {text: read_size("size", text) for text in sizes} == sizes


def test_configure_reaches_calls_that_have_a_plan_already(gemm, device):
    x = torch.ones(4, 256, dtype=torch.float16, device=device)
    for split_k in (1, 4):
        gemm.configure(knobs={"split_k": split_k})
        assert kp.ops.linear(x, x).eq(256).all()
        assert [plan.variant.metadata["split_k"] for plan in gemm._plans.values()] == [split_k]


@pytest.mark.parametrize("target", ["h100", "gfx942"])
def test_a_workspace_limit(gemm, target):
    problem = DEEP | {"target": target}
    free = gemm.pick(**problem)
    needed = 4 * 8 * 128 * free.metadata["split_k"]
    assert gemm.pick(**problem, max_workspace=needed) == free
    less = gemm.pick(**problem, max_workspace=needed - 1)
    assert less.metadata["split_k"] < free.metadata["split_k"]
    why = gemm.explain(**problem, max_workspace=needed - 1)
    assert why.winner == less
    assert why.removed[f"the workspace is at most {needed - 1:,} bytes"] > 0
    with pytest.raises(kp.NoVariantError, match="breaks the rule 'the workspace is at most 0 bytes'"):
        gemm.pick(**problem, variant=free, max_workspace=0)


def test_a_workspace_limit_from_the_environment_yields_to_code(gemm, started_with):
    engine = started_with(MAX_WORKSPACE="1KiB")
    assert engine.plan(m=8, n=128, k=16384, dtype="fp16").workspace_bytes == 0
    assert "the workspace is at most 1,024 bytes" in engine.explain(**DEEP).removed
    assert engine.pick(**DEEP, max_workspace=2**30) == gemm.pick(**DEEP)


@pytest.mark.parametrize("wish", [{"max_workspace": -1}, {"max_workspace": "1"}, {"batch_invariant": "no"}])
def test_bad_wishes(gemm, wish):
    with pytest.raises(kp.InputError, match=f"{next(iter(wish))} is .*; it must be"):
        gemm.pick(**DEEP, **wish)


def test_the_limit_counts_the_bytes_that_a_plan_takes(tmp_path):
    intermediates = [
        {"name": "a", "dtype": "fp16", "shape": ["n"]},
        {"name": "b", "dtype": "x.dtype", "shape": ["block", 3], "when": "block > 32"},
        {"name": "c", "dtype": "i8", "shape": []},
    ]
    engine = kp.engine(write_toy(tmp_path, udd={"launches": [launch()], "intermediates": intermediates}))
    for block, size in [(32, 513), (64, 1281), (128, 2049)]:
        plan = engine.plan(n=129, knobs={"block": block}, max_workspace=size)
        assert plan.workspace_bytes == size
        assert evaluate(engine._spec.workspace, {**plan.problem.env, **plan.variant.env}) == size


def test_each_pick_is_logged_once(gemm, device, caplog):
    x = torch.ones(4, 64, dtype=torch.float16, device=device)
    with caplog.at_level(logging.DEBUG, "kernelpick"):
        picked = gemm.pick(**DEEP)
        gemm.pick(**DEEP, variant=picked)
        gemm.pick(**DEEP | {"target": "gfx942"})
        for _ in range(3):
            kp.ops.linear(x, x)
    lines = [record.getMessage() for record in caplog.records if "source: " in record.getMessage()]
    assert lines[0] == (
        f"kernelpick:gemm: m=8,n=128,k=16384,dtype=fp16,bias=False -> {picked} ({picked.id}), source: model"
    )
    sources = [line.rpartition(" ")[2] for line in lines]
    assert sources == ["model", "pin", "prior", gemm.explain(x, x).source]


@pytest.mark.parametrize(("setting", "lines"), [("1", 1), ("0", 0)])
def test_the_log_needs_no_set_up(setting, lines):
    script = f"import kernelpick as kp; kp.engine('gemm').pick(**{DEEP})"
    ran = run_python("-c", script, env=without_gpu(KERNELPICK_LOG=setting))
    assert (ran.code, ran.out, ran.err.count("source: model\n")) == (0, "", lines)
