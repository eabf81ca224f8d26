"""Fitting a general model to `calibrate`'s timings, installing it, and showing it."""

import itertools
import json
import runpy
from pathlib import Path

import numpy as np
import pytest

from kernelpick.cli import doctor
from kernelpick.heuristics.fitting import general
from kernelpick.heuristics.general.model import load_general
from kernelpick.jit.triton_backend.arguments import encode
from kernelpick.runtime.models import find_general, general_path
from kernelpick.tuning.corpus import CASES, fitting, timings
from kernelpick.tuning.corpus.examples import examples_of
from kernelpick.tuning.sweep import calibration
from kernelpick.tuning.sweep.archive import write_archive
from kernelpick.tuning.sweep.options import SweepOptions
from kernelpick.variants.errors import KernelpickWarning

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
H100 = {"device": "H100", "triton": "3.6.0", "kernels": "60", "timings": "1000"}


@pytest.fixture(scope="module")
def measured():
    """An H100's first line, and one more for each of a dozen kernels."""
    machine, records = timings.read_records(BENCHMARKS / "data/h100_corpus.jsonl.gz")
    whole = (each for each in itertools.islice(records, 400) if all("us" in row for row in each["rows"]))
    lines = {each["kernel"]: each for each in whole if each["kernel"] in CASES}
    assert len(lines) >= 12
    return machine, [*lines.values()][:12]


@pytest.fixture
def write(measured, tmp_path, monkeypatch):
    monkeypatch.setattr(general, "EPOCHS", 2)
    monkeypatch.setattr(general, "EPOCH_ROWS", 2000)

    def write(name, count=None, **machine):
        (file := tmp_path / "timings" / f"{name}{timings.SUFFIX}").parent.mkdir(exist_ok=True)
        log = timings.Log(file, measured[0] | machine)
        for each in measured[1][:count]:
            log.add(each)
        return file

    return write


def test_a_model_is_installed_only_in_place_of_one_that_is_no_better(write, cli):
    folder, place = write("a").parent, general_path("sm_90")
    refused = cli("fit", folder, "--install", "--json")
    report = json.loads(refused.out)
    assert (refused.code, report["replaced"], place.exists()) == (1, False, False)
    assert load_general(Path(report["model"])).origin["kernels"] == "12"
    first = {name: each["first_pick"] for name, each in report["held_out"].items()}
    assert first["random"] < min(first["new"], first["present"])
    place.write_text("an earlier model")
    assert "is ignored" in next(doctor.check_general_models(None)).found
    with pytest.warns(KernelpickWarning, match="ignoring the general model"):
        report = calibration._fit(folder, "sm_90", SweepOptions(force=True))
    assert Path(report["installed"]) == find_general("sm_90")[0] == place
    assert (place.read_bytes(), place.with_suffix(".kept").read_text()) == (
        Path(report["model"]).read_bytes(),
        "an earlier model",
    )
    assert "sm_90: from NVIDIA H100" in cli("cache", "list").out
    gpus = [None, {"arch": "sm_90", "product": "h200"}, {"arch": "gfx942", "product": "mi300x"}]
    found = [each for gpu in gpus for each in doctor.check_general_models(gpu)]
    assert [(each.status, each.found.split()[1]) for each in found] == [
        ("ok", "installed"),
        ("note", "installed"),
        ("note", "shipped"),
    ]
    assert not [each for each in doctor.check_models(None) if each.topic == "models"]


@pytest.mark.parametrize(
    ("new", "lead", "replaces"),
    [
        ({"timings": "10"}, -0.03, True),
        ({"timings": "10"}, -0.01, False),
        ({"timings": "10"}, 0.01, False),
        ({"timings": "2000"}, 0.01, True),
        ({"timings": "2000"}, 0.03, False),
        ({"timings": "10", "device": "MI300X"}, 0.01, True),
        ({"timings": "10", "device": "MI300X"}, 0.03, False),
        ({"device": "interpreter"}, -0.1, False),
    ],
)
def test_a_small_lead_on_kernels_that_a_model_has_seen_decides_nothing(new, lead, replaces):
    scores = {"new": np.full(3, 0.9), "present": np.full(3, 0.9 + lead)}
    assert fitting._verdict(H100 | new, H100, scores)[0] == replaces


def test_a_file_is_written_and_not_replaced_by_a_model_that_cannot_be_scored(write, cli, tmp_path):
    file, out = write("a", 8), tmp_path / "model.json"
    assert "timings of 8 kernels" in cli("fit", file, file.parent, "-o", out).out
    again = cli("fit", file, "-o", out)
    assert (again.code, "it takes 11 kernels" in again.err) == (1, True)
    assert out.read_bytes() == out.with_suffix(".json.refused").read_bytes()


def test_force_replaces_a_damaged_model_from_a_zip_too(write, cli, tmp_path):
    sent, place = tmp_path / "sent.zip", tmp_path / "out" / "general" / "sm_90.json"
    report = {"device": "H100", "calibration": {"timings": str(write("a", 8).parent)}}
    write_archive(sent, report, [], str)
    place.parent.mkdir(parents=True)
    place.write_text("{")
    assert (cli("fit", sent, "-o", tmp_path / "out").code, place.read_text()) == (1, "{")
    assert cli("fit", sent, "-o", tmp_path / "out", "--force").code == 0
    assert load_general(place).origin["kernels"] == "8"


def test_bad_input(write, cli, tmp_path):
    few, notes = write("few", 2), tmp_path / "notes"
    notes.write_text("mine")
    for words, cause in [
        ([few, "--install"], "8 kernels or more, and there are 2"),
        ([few, "-o", notes], "is no general model"),
        ([few, "-o", few, "--force"], "is also the input"),
        ([few, "--install", "--target", "h100"], "drop those options"),
        ([few, tmp_path, "--install"], "has none of"),
        ([few, write("amd", 2, arch="gfx942"), "--install"], "is for one arch"),
        ([write("cpu", 2, device="interpreter"), "--install"], "say nothing of a GPU"),
        ([write("damaged", 2, target={"arch": "sm_90"}), "--install"], "target"),
    ]:
        assert cause in cli("fit", *words).refused()
    assert notes.read_text() == "mine"


def test_a_calibration_of_few_kernels_keeps_its_timings_and_installs_nothing(write):
    report = calibration._fit(write("a", 2).parent, "sm_90", SweepOptions(force=True))
    assert (report["model"], report["installed"], "8 kernels" in report["summary"]) == (None, None, True)


def test_a_recorded_launch_is_counted_as_the_corpus_counts_it(measured):
    machine, (line, other, *_) = measured
    case = CASES[line["kernel"]]
    module, args = case.function.__module__, case.build(line["problem"], "meta").args
    launch = {"place": [case.name, 0], "args": [*map(encode, args)], "kwargs": {}}
    recorded = line | {"kernel": f"{module}:{case.name}", "package": "kernelpick", "launch": launch}
    absent = recorded | {"kernel": "absent:kernel", "package": "absent"}
    edited = machine | {"kernels": machine["kernels"] | {other["kernel"]: {"digest": "another"}}}
    with pytest.warns(KernelpickWarning) as caught:
        ours, theirs = examples_of(edited, [line, recorded, absent, other])
    assert np.array_equal(ours.described.cycles, theirs.described.cycles)
    assert [str(each.message).partition(" of ")[2] for each in caught] == [
        "absent:kernel: ModuleNotFoundError(\"No module named 'absent'\")",
        f"{other['kernel']}: the source has changed since it was timed",
    ]


def test_the_benchmark_scores_no_kernel_with_a_model_that_saw_it(write, monkeypatch, capsys):
    monkeypatch.syspath_prepend(BENCHMARKS)
    main, scored = runpy.run_path(str(BENCHMARKS / "general.py"))["main"], []

    def efficiencies(model, examples):
        if isinstance(model, set):
            assert model.isdisjoint(each.kernel for each in examples)
            scored.extend(examples)
        return general.efficiencies(None, examples)

    main.__globals__.update(
        efficiencies=efficiencies, fit_general=lambda examples, _: {each.kernel for each in examples}
    )
    main(["across", "--fit", file := str(write("a")), "--score", file, "--replay", "30/60"])
    said = capsys.readouterr().out
    assert "REPLAY of the first 50%" in said and "timings of 6 kernels" in said
    assert f"{len(scored)} calls" in said
