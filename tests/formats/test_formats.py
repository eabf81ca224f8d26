"""What format 1 of each kind wrote, which every later release must open. Never edit or remake these samples.

They are of a toy engine. Their times come from Triton's interpreter or are made up, and mean nothing.
"""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import kernelpick as kp
from kernelpick.cache import Bundle, Cache
from kernelpick.decorated.records import read_records, timed_problems
from kernelpick.heuristics.general.features import FACTS, TERMS, Described
from kernelpick.heuristics.general.model import load_general
from kernelpick.heuristics.storage import load_model
from kernelpick.jit.compiler import decode, read_key
from kernelpick.jit.device import current_device
from kernelpick.runtime.calls import read_calls, recorded_problem
from kernelpick.runtime.models import find_general
from kernelpick.runtime.rejections import rejected_variants
from kernelpick.runtime.winners import Winners, find_winners, read_winners
from kernelpick.tuning.corpus import timings as corpus_timings
from kernelpick.tuning.dataset import read_sweeps
from kernelpick.variants.errors import NewerFormatError

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

PICKS = [(64, 1), (64, 1), (128, 1)]  # of the sample model


@pytest.fixture
def samples(tmp_path, monkeypatch):
    folder = shutil.copytree(Path(__file__).with_name("1"), tmp_path / "samples")
    monkeypatch.setenv("KERNELPICK_MODEL_DIR", str(folder / "models"))
    return folder


def picks(samples):
    engine = kp.engine(samples / "engine")
    explained = [engine.explain(n=n, target="h100") for n in (64, 256, 768)]
    assert {each.source for each in explained} == {"model"}
    return [tuple(each.winner.metadata.values()) for each in explained]


def check_binary(key, entry):
    binary = decode(entry)
    kind, _, arch = read_key(key)
    assert (kind, arch) == ("triton", "sm_90")
    assert (binary.name, binary.code[:4], binary.threads) == ("scale", b"\x7fELF", 32)
    assert json.loads(binary.loader)["signature"]["x"] == "*fp32"


def test_descriptors(samples, device):
    engine = kp.engine(samples / "engine")
    ids = {tuple(each.metadata.values()): each.id for each in engine.variants()}
    assert len(ids) == 6
    assert ids[64, 2] == json.loads((samples / "plan.json").read_text())["variant"]["id"]
    assert engine(torch.ones(100, device=device)).eq(2).all()


def test_a_model_and_its_rejections(samples):
    assert picks(samples) == PICKS
    (rejected,) = rejected_variants(kp.engine(samples / "engine")._spec, "sm_90")
    assert rejected.metadata == {"block": 32, "passes": 2}


def test_a_calibrations_timings(samples):
    (file,) = (samples / "calibration").iterdir()
    machine, rows = corpus_timings.read(file)
    assert (machine["device"], machine["target"]["cu_count"], len(rows)) == ("interpreter", 132, 12)
    assert {row["kernel"] for row in rows} == {"softmax", "swiglu", "transpose"} == machine["kernels"].keys()
    assert all(row["matched"] and row["us"] > 0 and "num_warps" in row["config"] for row in rows)


def test_a_general_model(samples):
    file, model = find_general("sm_90")
    assert (file, model.origin["device"]) == (samples / "models/general/sm_90.json", "made up")
    configs = Described(np.outer(np.ones(len(TERMS)), [1e5, 1e3, 1e4]), np.zeros((len(FACTS), 3)))
    assert model.rank(configs, np.zeros(3))[0].tolist() == [1, 2, 0]


def test_a_sweeps_timings(samples):
    dataset = read_sweeps([samples / "sweep"])
    timings, target, origin = dataset.timings, dataset.target, dataset.origin
    assert (len(timings.problem), len(timings.problems)) == (70, 12)
    assert (target.product, origin["engine"]) == ("h100", "sample:double")


def test_a_plan(samples, device):
    stored = json.loads((samples / "plan.json").read_text()) | {"arch": current_device().target.arch}
    plan = kp.engine(samples / "engine").load_plan(stored)
    assert plan(torch.ones(512, device=device)[::2]).eq(2).all()
    assert plan.to_json() == stored


def test_a_bundle(samples, monkeypatch):
    bundle = Bundle(samples / "bundle")
    assert bundle.faults == []
    (entry,) = bundle.items()
    check_binary(*entry)
    shutil.rmtree(samples / "models")
    monkeypatch.setenv("KERNELPICK_BUNDLE", str(samples / "bundle"))
    assert picks(samples) == PICKS


def test_a_cache(samples):
    binaries, timings = Cache(samples / "cache"), Cache(samples / "cache", part="timings")
    assert binaries.verify() == timings.verify() == []
    (entry,) = binaries.items()
    check_binary(*entry)
    assert timings.get('["timings", 1, "interpreter", "sample"]') == b"[2.5, null]"


def test_recorded_calls(samples):
    (line,) = read_calls([samples / "calls"])["sample:double"]
    problem, options = recorded_problem(line, kp.engine(samples / "engine")._spec.signature)
    assert (problem.declared_values, problem.layouts["x"].strides) == ({"n": 256}, (2,))
    assert options.knobs == {"block": 64, "passes": 2}


def test_a_decorated_kernels_records(samples):
    (file,) = (samples / "models/sample-fill/timings").iterdir()
    assert [[time for _, time in each.timings] for each in read_records(file)] == [
        [64.0, 1000.0, None],
        [4096.0, 1000.0, None],
    ]
    assert [tuned(64), tuned(4096)] == [[("tuned", {"BLOCK": 32})], [("tuned", {"BLOCK": 1024})]]


def tuned(n):
    files = find_winners("sample:fill", "sm_90", lambda: ["aaaa"], "interpreter")
    return list(Winners([*map(read_winners, files)]).exact([{"n": n}], {}))


def test_bringups_file(samples, cli, brief):
    models = cli("fit", samples / "bringup.zip", "-o", samples / "fitted", "--json").json["models"]
    assert load_model(Path(models["sweep"]["model"])).origin["engine"] == "sample:double"


def later(samples, pattern):
    (file,) = samples.glob(pattern)
    text, changes = re.subn(r'("format": ?|"version": ")1', r"\g<1>7", file.read_text())
    assert changes
    file.write_text(text)
    return file


@pytest.mark.parametrize(
    ("pattern", "read"),
    [
        ("models/*/sm_90/model.json", lambda file: load_model(file.parent)),
        ("models/general/sm_90.json", load_general),
        ("sweep/settings.json", lambda file: read_sweeps([file.parent])),
        ("bundle/bundle.json", lambda file: Bundle(file.parent)),
        ("calls/*.calls", lambda file: read_calls([file.parent])),
        ("plan.json", lambda file: kp.engine(file.parent / "engine").load_plan(json.loads(file.read_text()))),
    ],
)
def test_a_newer_format_is_refused_by_name(samples, pattern, read):
    with pytest.raises(NewerFormatError, match=r"format 7\b.* reads (up to|format) 1"):
        read(later(samples, pattern))


@pytest.mark.parametrize("version", ["0", '"1"', "null"])
def test_a_version_that_never_was_is_damage(samples, version):
    file = samples / "sweep/settings.json"
    file.write_text(file.read_text().replace('"format": 1', f'"format": {version}'))
    with pytest.raises(kp.InputError, match="is damaged: its format is"):
        read_sweeps([file.parent])


@pytest.mark.parametrize("kind", ["ued", "kmd", "umd", "udd", "ukd", "kdp"])
def test_a_newer_descriptor_is_refused_by_name(samples, kind):
    with pytest.raises(
        kp.InputError, match=rf"double\.{kind}\.json: version: .* reads format 1\.0 .* not 7\.0"
    ):
        kp.engine(later(samples, f"engine/*.{kind}.json").parent)


@pytest.mark.parametrize(
    ("pattern", "read"),
    [
        (
            "*/*.rejected.json",
            lambda samples: rejected_variants(kp.engine(samples / "engine")._spec, "sm_90"),
        ),
        ("*/timings/*", lambda _: timed_problems("sample:fill", "sm_90", "aaaa", "interpreter")),
        ("*/winners/*", lambda _: tuned(64)),
    ],
)
def test_what_a_launch_can_do_without_is_named_in_a_warning(samples, pattern, read):
    later(samples / "models", pattern)
    with pytest.warns(kp.KernelpickWarning, match="has format 7; this kernelpick reads format 1"):
        assert not read(samples)


def test_a_newer_cache_is_named_and_left_alone(samples, cli, monkeypatch):
    newer = (samples / "cache/v1").rename(samples / "cache/v7")
    monkeypatch.setenv("KERNELPICK_CACHE_DIR", str(samples / "cache"))
    assert f"{newer} has cache format 7, and this kernelpick uses 1" in cli("cache").out
    assert cli("cache", "clear", "--timings").code == 0
    assert len(list(newer.rglob("cache.db"))) == 2
