import json
import shutil
import warnings

import pytest

from kernelpick import settings
from kernelpick.decorated.records import ALL_KEPT_FILE, Record, add, keep_first_call, timed_problems
from kernelpick.heuristics.storage import load_model
from kernelpick.runtime.models import installed_path
from kernelpick.runtime.winners import Winners, find_winners, kept_path, problem_text, read_winners
from kernelpick.settings import most_tuned_problems
from kernelpick.tuning.dataset import Columns, read_dataset
from kernelpick.tuning.install import fit_model
from kernelpick.tuning.tune.finish import finish
from kernelpick.variants.errors import InputError, KernelpickWarning
from kernelpick.variants.expr import evaluate
from kernelpick.variants.target import find_target
from support import run_python

NAME, GPU = "app.ops:make.<locals>.scale", "NVIDIA H100 80GB HBM3"
SMALL, LARGE, BROKEN = ({"template": "t", "BLOCK": block, "maxnreg": None} for block in (32, 1024, 4096))
SIZES = [2**power for power in range(6, 16)]


def problem(n):
    return {"n": n, "x_0": n, "x_dtype": "fp16", "bias": None, "EVEN": True}


def record(sizes, device=GPU, kernels="aaaa", name=NAME, large=1000.0, add=add):
    """SMALL wins below n = `large`."""
    origin = {"engine": name, "kernels": kernels, "device": device, "triton": "3.6.0"}
    for n in sizes:
        timings = [(SMALL, float(n)), (LARGE, large), (BROKEN, None)]
        add(Record(origin, find_target("h100"), problem(n), "key", timings))


def concluded(**options):
    return [(each.problems, each.new, each.model) for each in finish(settings.model_dir(), **options)]


def files(pattern="*"):
    return sorted(file for file in settings.model_dir().rglob(pattern) if file.is_file())


def winners(device=GPU, kernels="aaaa"):
    return Winners([*map(read_winners, find_winners(NAME, "sm_90", lambda: [kernels], device))])


def winner(n, device=GPU, kernels="aaaa"):
    return next((row for _, row in winners(device, kernels).exact([problem(n)], {})), None)


def installed():
    return load_model(installed_path(NAME, "sm_90"))


def test_reading_creates_nothing_and_imports_nothing_heavy():
    assert (timed_problems(NAME, "sm_90", "aaaa", GPU), winners().tables) == (set(), [])
    assert not any(settings.model_dir().iterdir())
    code = "import sys, kernelpick.decorated.records; print(*sys.modules)"
    assert not {"pandas", "sklearn", "torch", "triton"} & set(run_python("-c", code).out.split())


def test_few_problems_give_exact_winners():
    record([64, 4096])
    assert winner(64) is None
    assert concluded() == [(2, 2, "none")]
    assert [winner(n) for n in (64, 4096, 128)] == [SMALL, LARGE, None]
    assert list(winners().for_keys(["key"])) == [("tuned", SMALL)]
    assert winner(64, kernels="bbbb") is None
    assert {file.parts[-3] for file in files()} == {"app.ops-make.-locals-.scale"}
    assert [file.suffix for file in files()] == [".jsonl", ".json"]
    assert concluded() == []


def test_only_the_same_source_and_device_count_as_measured():
    record([64])
    concluded()
    record([128])
    assert timed_problems(NAME, "sm_90", "aaaa", GPU) == {problem_text(problem(n)) for n in (64, 128)}
    for device, kernels in [(GPU, "bbbb"), ("NVIDIA H200", "aaaa"), ("interpreter", "aaaa")]:
        assert timed_problems(NAME, "sm_90", kernels, device) == set()
    assert winner(64, "NVIDIA H200") == SMALL


def test_folders_of_two_branches_merge(tmp_path, monkeypatch, brief):
    for branch, sizes in [("theirs", SIZES[::2]), ("ours", SIZES[1::2])]:
        monkeypatch.setenv("KERNELPICK_MODEL_DIR", str(tmp_path / branch))
        record(sizes)
        assert concluded() == [(5, 5, "none")]
    shutil.copytree(tmp_path / "theirs", tmp_path / "ours", dirs_exist_ok=True)
    assert concluded() == [(10, 0, "installed")]
    assert [winner(n) for n in SIZES] == [SMALL] * 4 + [LARGE] * 6
    assert concluded() == concluded(force=True) == []
    assert not any(str(tmp_path).encode() in file.read_bytes() for file in files())

    model, env = installed(), {f"problem.{name}": value for name, value in problem(100).items()}
    assert (model.origin["engine"], model.origin["kernels"], model.origin["device"]) == (NAME, "aaaa", GPU)
    assert not any("problem.x_0" in feature.refs for feature in model.ranker.features)
    assert evaluate(model.in_range, env) is True
    assert evaluate(model.in_range, env | {"problem.x_0": 10**6}) is False


def test_the_interpreter_never_outranks_a_gpu(brief):
    record(SIZES, "interpreter", large=1.0)
    assert concluded() == [(10, 10, "installed")]
    assert winner(64) is None
    record(SIZES[:8])
    assert concluded() == [(8, 8, "installed")]
    record([100], "interpreter", large=1.0)
    assert concluded(force=True) == [(11, 1, "none")]
    assert installed().origin["device"] == GPU
    assert (winner(64), winner(64, "interpreter")) == (SMALL, LARGE)


def test_a_worse_model_needs_force(brief, monkeypatch):
    record(SIZES)
    concluded()
    before = installed().origin
    monkeypatch.setattr("kernelpick.tuning.install._no_worse", lambda *_: False)
    record([100])
    assert concluded() == [(11, 1, "kept")]
    assert (installed().origin, winner(100), concluded()) == (before, SMALL, [])
    assert concluded(force=True) == [(11, 0, "installed")]
    record(SIZES, kernels="bbbb")
    assert concluded() == [(10, 10, "installed")]
    assert concluded(force=True) == []
    assert installed().origin["kernels"] == "bbbb"
    kept = kept_path(installed_path(NAME, "sm_90"), before)
    assert load_model(kept).origin["kernels"] == "aaaa"
    shutil.rmtree(kept)
    assert concluded(force=True) == [(11, 0, "installed")]
    assert (installed().origin["kernels"], load_model(kept).origin["kernels"]) == ("bbbb", "aaaa")


def test_timings_that_another_tune_files_during_a_fit_are_not_lost(brief, monkeypatch):
    def fit_slowly(*args):
        monkeypatch.setattr("kernelpick.tuning.install.fit_model", fit_model)
        record([2**20, 2**21])
        concluded()
        return fit_model(*args)

    monkeypatch.setattr("kernelpick.tuning.install.fit_model", fit_slowly)
    record(SIZES)
    assert concluded() == [(12, 10, "installed")]
    assert winner(2**21) == LARGE
    assert installed().covers({f"problem.{name}": value for name, value in problem(2**21).items()})


def test_newer_winners_are_left_alone():
    record([64])
    concluded()
    files("*.json")[0].write_text('{"format": 2}')
    with pytest.warns(KernelpickWarning), pytest.raises(InputError, match="has format 2"):
        concluded()
    assert files("*.json")[0].read_text() == '{"format": 2}'


def test_a_failed_fit_keeps_winners_and_is_tried_again(brief):
    record(SIZES)
    installed_path(NAME, "sm_90").write_text("in the way")
    assert concluded() == [(10, 10, "failed")]
    assert winner(64) == SMALL
    installed_path(NAME, "sm_90").unlink()
    assert concluded() == [(10, 0, "installed")]


def test_a_half_written_line_costs_only_itself():
    record([64, 128])
    (file,) = files()
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.warns(KernelpickWarning, match="damaged") as caught:
        assert timed_problems(NAME, "sm_90", "aaaa", GPU) == {problem_text(problem(64))}
        assert concluded() == [(1, 1, "none")]
    assert len(caught) == 1


@pytest.mark.parametrize("text", ["", "<<<<<<< HEAD", "[]", '{"format": 1, "variants": [3]}'])
def test_damaged_winners_warn_once_and_are_rebuilt(text):
    record([64])
    concluded()
    files("*.json")[0].write_text(text)
    with pytest.warns(KernelpickWarning, match="damaged") as caught:
        assert winner(64) is winner(64) is None
        assert concluded() == [(1, 0, "none")]
    assert (len({str(each.message) for each in caught}), winner(64)) == (1, SMALL)


def test_newer_timings_are_named_and_left_alone():
    record([64])
    (file,) = files()
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format": 2}))
    with pytest.warns(KernelpickWarning, match="has format 2"):
        assert concluded() == []
    assert files() == [file]


def test_an_unwritable_folder_is_one_warning_and_tune_is_told(tmp_path, monkeypatch):
    (all_kept := tmp_path / "all-kept").touch()
    monkeypatch.setenv(ALL_KEPT_FILE, str(all_kept))
    settings.model_dir().rmdir()
    settings.model_dir().write_text("")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        record([64, 128])
    assert ["cannot keep timings" in str(each.message) for each in caught] == [True]
    assert not all_kept.exists()


def test_the_limit_on_problems(monkeypatch):
    assert most_tuned_problems() == 500
    monkeypatch.setenv("KERNELPICK_TUNE_PROBLEMS", "many")
    with pytest.raises(InputError, match="KERNELPICK_TUNE_PROBLEMS is 'many'"):
        most_tuned_problems()


@pytest.fixture
def first_calls(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELPICK_CACHE_DIR", str(tmp_path))
    return tmp_path / "first-calls"


def test_first_calls_add_to_what_tune_measured_only_when_named_and_never_replace_it(first_calls):
    record([64, 128], large=1.0, add=keep_first_call)
    assert (concluded(), files()) == ([], [])
    record([64])
    assert (concluded(), winner(64), winner(128)) == ([(1, 1, "none")], SMALL, None)
    both = read_dataset([first_calls, settings.model_dir()], Columns(), None)
    assert sorted(both.timings.time) == [1, 64, 128, 1000]


def test_first_calls_take_bounded_room(first_calls, monkeypatch):
    monkeypatch.setattr("kernelpick.decorated.records.MOST_BYTES", 1000)
    for source in range(10):
        record(SIZES, kernels=f"source{source}", add=keep_first_call)
    sizes = [file.stat().st_size for file in first_calls.rglob("*.jsonl")]
    assert (len(sizes), max(sizes) < 2000) == (8, True)
