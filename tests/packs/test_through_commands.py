"""The shipped engines' layouts and Gluon variants, through commands whose own tests use toys."""

import csv
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
import triton

import kernelpick as kp
from kernelpick.heuristics.pick.full import BoundModel
from kernelpick.heuristics.pick.rules import PickOptions
from kernelpick.heuristics.search.ledger import Results
from kernelpick.heuristics.search.protocol import OK, Outcome
from kernelpick.heuristics.storage import load_model
from kernelpick.heuristics.workload_guess import guess_workload
from kernelpick.jit.backend import context_of
from kernelpick.jit.device import device_of
from kernelpick.runtime.calls import record_call
from kernelpick.runtime.engine import Engine
from kernelpick.runtime.models import origin_of, shipped_path
from kernelpick.tuning.dataset import Dataset
from kernelpick.tuning.install import install_winners
from kernelpick.tuning.sweep.space import EngineSpace
from kernelpick.variants.target import find_target

H100 = find_target("h100")
GEMM = {"m": 512, "n": 4096, "k": 4096, "dtype": "bf16", "bias": False}
LAYOUTS = [{}, {"weight.order": (1, 0), "weight.alignment": 16}, {"x.alignment": 2}]
PREFILL = {"batch": 2, "heads": 8, "kv_heads": 8, "seqlen_q": 512, "seqlen_k": 512, "head_size": 128}
PREFILL |= {"dtype": "bf16"}
GLUON = {"pack": "attention_prefill_hopper"}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def fresh(name):
    return Engine(kp.engine(name)._spec)


def write(path, rows):
    """None, and a key that a row lacks, are empty cells."""
    pd.DataFrame(rows, dtype=object).to_csv(path, index=False)
    return path


def shortlist(engine):
    spec = engine._spec
    return BoundModel(load_model(shipped_path(spec, "sm_90")), spec, context_of(H100)).variants


def test_rank_and_evaluate_tell_layouts_apart(cli):
    engine, knobs = fresh("gemm"), {"pack": "gemm_tiled", "split_k": 1}
    picks = [engine.pick(**GEMM, **each, target="h100", knobs=knobs) for each in LAYOUTS]
    assert len(set(picks)) > 1
    rows = [
        GEMM
        | {name.upper(): value for name, value in layout.items()}
        | variant.row
        | {"id": variant.id, "us": 1 if variant == pick else 2}
        for layout, pick in zip(LAYOUTS, picks, strict=True)
        for variant in set(picks)
    ]
    table, model = write("t.csv", rows), shipped_path(engine._spec, "sm_90")
    ranked = csv.DictReader(cli("rank", model, table).out.splitlines())
    assert [row["id"] for row in ranked] == [each.id for each in picks]
    scores = cli("evaluate", table, "--model", model, "--time", "us", "--json").json
    assert (scores["problems"], scores["geometric_mean"]) == (3, 1)


def test_a_plain_table_teaches_an_engine_its_layouts(cli, brief):
    variants = [each for each in shortlist(fresh("gemm")) if each.template.name == "tiled"]
    first, second = [each for each in variants if each.metadata["split_k"] == 1][:2]
    rows = [
        GEMM | {"m": m} | layout | variant.row | {"us": m * (1 + ((variant == first) == bool(layout)))}
        for m in range(256, 4096, 256)
        for layout in LAYOUTS[:2]
        for variant in (first, second)
    ]
    columns = ["--problem", ",".join(GEMM | LAYOUTS[1]), "--variant", ",".join(first.row), "--time", "us"]
    where = ["--target", "h100", "--engine", "gemm", "--install", "--force"]
    assert cli("fit", write("t.csv", rows), *columns, *where).code == 0
    assert [fresh("gemm").pick(**GEMM, **each, target="h100") for each in LAYOUTS[:2]] == [first, second]


def test_an_alignment_is_not_guessed_to_be_a_size():
    sizes, tiles = {"m": [64, 512]}, {"block_m": [32, 64]}
    assert guess_workload(sizes | {"x.alignment": [2, 16]}, tiles) == guess_workload(sizes, tiles)


def test_an_empty_cell_of_a_sweeps_own_table_is_null(cli):
    engine = fresh("attention")
    values, pick = engine._spec.signature.problem(PREFILL).values, engine.pick(**PREFILL, target="h100")
    assert values["scale"] is None
    model, row = shipped_path(engine._spec, "sm_90"), values | pick.row
    assert "scale is empty" in cli("rank", model, write("mine.csv", [row])).refused()
    own = dict.fromkeys(["variant_id", "baseline_us", "cost", "spent", "reason"])
    ran = cli("rank", model, write("timings.csv", [row | own]))
    assert (ran.code, ran.err, ran.out) == (0, "", Path("timings.csv").read_text())


@pytest.fixture
def calls(monkeypatch):
    spec = kp.engine("gemm")._spec
    with monkeypatch.context() as patch:
        patch.setenv("KERNELPICK_RECORD", str(Path("calls").resolve()))
        for m, layout in zip((1, 2, 3), LAYOUTS, strict=True):
            record_call(spec, spec.signature.problem(GEMM | layout | {"m": m}), PickOptions())
    return ["--calls", "calls", "--target", "h100"]


@pytest.mark.parametrize(
    ("values", "found"),
    [("weight.order=null", [1, 3]), ("dtype=bfloat16,bias=0", [1, 2, 3])],
)
def test_recorded_calls_are_chosen_by_values_as_p_spells_them(cli, calls, values, found):
    explained = cli("explain", "gemm", *calls, "-p", values, "--json").json
    assert [each["problem"]["m"] for each in explained] == found


def test_a_recorded_call_is_chosen_by_its_layout(cli, calls):
    assert cli("explain", "gemm", *calls, "-p", "weight.order=[1,0]", "--json").json["problem"]["m"] == 2


def test_varied_calls_add_to_the_recorded_ones(cli, calls):
    assert cli("bundle", *calls, "--vary", "m=2..5", "--count").out.endswith(" and 13 calls\n")


def test_a_sweep_in_the_interpreter_skips_gluon():
    engine = fresh("attention")
    rows = [engine.pick(**PREFILL, target="h100", knobs=each).row for each in (GLUON, {"backend": "triton"})]
    problems = [engine._spec.signature.problem(PREFILL)]
    for interpreted in False, True:
        space = EngineSpace(engine._spec, problems, H100, interpreted=interpreted)
        assert space.applies(rows).tolist() == [[not interpreted, True]]


def test_a_gluon_winner_holds_only_for_the_triton_that_checked_it(device):
    spec = kp.engine("attention")._spec

    def swept(version, knobs, **sizes):
        problem = spec.signature.problem(PREFILL | sizes).values
        outcome = Outcome(0, fresh("attention").pick(**problem, target="h100", knobs=knobs).row, OK, 1.0)
        origin = origin_of(spec, "sm_90", device_of(device).name, {"triton": version})
        dataset = Dataset(Results([problem], [0]).add([outcome]).timings(), H100, "sweep", origin, True)
        assert install_winners(dataset, spec) == 1

    def sources():
        return [fresh("attention").explain(**PREFILL | {"batch": n}, target="h100").source for n in (1, 2, 3)]

    swept("3.5.0", GLUON, batch=1)
    swept("3.5.0", {"backend": "triton"}, batch=2)
    assert sources() == ["model", "swept", "model"]
    swept(triton.__version__, GLUON, batch=3)
    assert sources() == ["model", "swept", "swept"]


def test_a_tables_model_does_not_vouch_for_gluon():
    spec = kp.engine("attention")._spec
    model = load_model(shipped_path(spec, "sm_90"))
    for origin, has_gluon in ({"triton": triton.__version__}, True), ({}, False):
        variants = BoundModel(replace(model, origin=origin), spec, context_of(H100)).variants
        assert any(each.template.name == "warp-specialised prefill" for each in variants) == has_gluon
