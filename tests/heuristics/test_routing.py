"""Packs that run only when asked for, and packs that come first."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest

import kernelpick as kp
from kernelpick.heuristics.pick.fast import in_symbols
from kernelpick.heuristics.pick.full import BoundModel
from kernelpick.heuristics.pick.selector import PickOptions, Selector
from kernelpick.heuristics.storage import load_model
from kernelpick.jit.backend import context_of
from kernelpick.runtime.models import origin_of, shipped_path, staleness
from kernelpick.runtime.registry import shipped
from kernelpick.tuning.harness.host import Host
from kernelpick.tuning.sweep.space import EngineSpace
from kernelpick.variants.expr import Ref, evaluate
from kernelpick.variants.target import find_target
from support import KERNELS, id_of, toy_descriptors, write_toy

H100 = find_target("h100")


def with_second(folder, first=(), **second):
    """The toy engine, and a second pack in a folder of its own whose template has the lower priority."""
    write_toy(folder, kdp=dict(first))
    toy = toy_descriptors()
    template = toy["ukd"] | {"id": id_of("second"), "name": "second", "priority": -1}
    pack = toy["kdp"] | {"id": id_of("pack"), "name": "test:second", "kernelDescriptors": [template]} | second
    (folder / "second").mkdir()
    (folder / "second" / "second.kdp.json").write_text(json.dumps(pack))
    (folder / "second" / "kernels.py").write_text(KERNELS)
    return kp.engine(folder)


def winner(engine, n=1000, **options):
    picked = engine.pick(n=n, target="h100", **options)
    assert picked == engine.explain(n=n, target="h100", **options).winner
    return picked.template.name


def test_precedence_reads_the_problem_and_keeps_the_order_within_a_pack(tmp_path):
    engine = with_second(tmp_path / "two", precedence="1 if n > 512 else -1")
    alone = kp.engine(write_toy(tmp_path / "one"))
    assert (winner(engine, 512), winner(engine, 513)) == ("toy", "second")
    for n in (64, 512, 513, 10**7):
        assert engine.pick(n=n, target="h100").metadata == alone.pick(n=n, target="h100").metadata
    why = engine.explain(n=513, target="h100")
    assert (why.removed["another pack has precedence"], why.admitted, len(why.leaders)) == (3, 3, 3)


def test_a_pack_that_refuses_gives_way_whatever_its_precedence(tmp_path):
    engine = with_second(tmp_path, precedence=5, arch=["gfx942"])
    assert winner(engine) == "toy"
    assert engine.pick(n=1000, target="gfx942").template.name == "second"


@pytest.mark.parametrize("runs", ["once_checked", "when_named"])
def test_an_opt_in_pack_runs_when_named(tmp_path, runs, cli, monkeypatch):
    engine = with_second(tmp_path, runs=runs, precedence=1)
    assert winner(engine) == winner(engine, knobs={"backend": "triton"}) == "toy"
    removed = engine.explain(n=1000, target="h100").removed
    assert [count for rule, count in removed.items() if "test:second runs only when named" in rule] == [3]
    assert (
        winner(engine, knobs={"pack": "second"}) == winner(engine, knobs={"pack": "test:second"}) == "second"
    )
    named = engine.pick(n=1000, target="h100", knobs={"pack": "second"})
    assert winner(engine, variant=named.id) == "second"
    why = cli("explain", tmp_path, "--target", "h100", "-p", "n=1000", "--knob", "pack=second", "--json")
    assert (why.json["winner"]["id"], why.json["pack"]) == (named.id, "test:second")
    monkeypatch.setenv("KERNELPICK_PIN", "scale:pack=second")
    assert winner(kp.engine(tmp_path)) == "second"


@pytest.mark.parametrize(("runs", "swept"), [("once_checked", 6), ("when_named", 3)])
def test_a_sweep_takes_the_packs_that_await_one(tmp_path, runs, swept):
    spec = with_second(tmp_path, runs=runs)._spec
    assert len(EngineSpace(spec, [spec.signature.problem({"n": 1000})], H100).listed()) == swept


def test_only_the_variants_that_a_sweep_checked_run_unasked():
    gemm = kp.engine(shipped()["gemm"])._spec
    spec = replace(gemm, packs=tuple(replace(pack, runs="once_checked") for pack in gemm.packs))
    model = BoundModel(load_model(shipped_path(spec, "sm_90")), spec, context_of(H100))
    for m in (64, 10**7):  # within the model's range, and outside it
        problem = spec.signature.problem({"m": m, "n": 4096, "k": 4096, "dtype": "bf16"})
        found = set(Selector(spec, H100, context_of(H100), [model], None).candidates(problem, PickOptions()))
        assert found and found <= set(model.variants)
    with pytest.raises(kp.NoVariantError, match="until a sweep checks it"):
        Selector(spec, H100, context_of(H100), [], None).pick(problem)


@pytest.mark.parametrize(
    ("knobs", "words"),
    [({"pack": "secnd"}, "no pack 'secnd'.*second"), ({"backend": "flydsl"}, "no backend 'flydsl'")],
)
def test_naming_what_the_engine_lacks(tmp_path, knobs, words):
    with pytest.raises(kp.InputError, match=words):
        with_second(tmp_path).pick(n=1000, target="h100", knobs=knobs)


def test_a_selection_id_names_the_request_and_the_variant():
    def selection(**changes):
        why = kp.engine("gemm").explain(
            **{"m": 8, "n": 64, "k": 64, "dtype": "bf16", "target": "h100"} | changes
        )
        request, variant = why.to_json()["selection_id"].split(":")
        assert variant == why.winner.id
        return request

    assert selection() == selection(dtype="BF16") == selection(knobs={"block_m": 32})
    assert len({selection(), selection(m=9), selection(dtype="fp16"), selection(target="gfx942")}) == 4


def test_a_model_is_stale_only_for_the_packs_that_it_measured(tmp_path):
    def measured():
        return SimpleNamespace(origin=origin_of(kp.engine(tmp_path)._spec, "sm_90", "a GPU", {}))

    write_toy(tmp_path)
    before = measured()
    spec = with_second(tmp_path)._spec
    after = measured()
    assert (staleness(spec, before), staleness(spec, after)) == (None, None)
    (tmp_path / "second" / "kernels.py").write_text(KERNELS + "CHANGED = 1\n")
    assert staleness(spec, before) is None
    assert "source has changed" in staleness(spec, after)
    assert len({each.origin["kernels"] for each in (before, after, measured())}) == 3


@pytest.mark.parametrize("name", sorted(shipped()))
def test_a_contiguous_tensors_facts_follow_from_the_symbols(name):
    spec = kp.engine(name)._spec
    facts = [
        "aligned",
        "rank",
        "span",
        "small",
        *(f"{each}[{axis}]" for each in ("dims", "strides") for axis in range(4)),
    ]
    refs = [Ref(f"{tensor}.{fact}") for tensor in spec.signature.tensors for fact in facts]
    for problem in (each for each in Host(spec).problems(20, 0) if not each.given):
        for ref in refs:
            assert evaluate(in_symbols(ref, spec.signature), problem.env) == evaluate(ref, problem.env), ref


@pytest.mark.parametrize("target", ["h100", "gfx942"])
@pytest.mark.parametrize("knobs", [{"split_k": 1}, {"block_m": 256}, {"pack": "gemm_tiled", "block_k": 32}])
def test_the_quick_pick_with_knobs_is_the_explained_one(target, knobs):
    gemm = kp.engine("gemm")
    for m, k in [(1, 4096), (70, 1001), (3000, 512), (10**7, 64)]:
        request = {"m": m, "n": 4096, "k": k, "dtype": "bf16", "target": target, "knobs": knobs}
        assert gemm.pick(**request) == gemm.explain(**request).winner
