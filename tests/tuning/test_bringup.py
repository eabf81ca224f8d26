"""`kernelpick bringup`, in Triton's interpreter."""

import getpass
import json
import os
import shutil
import signal
import socket
import time
import zipfile
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import hip_stand_in
import pytest
from planted import KERNELS, write_planted

import kernelpick as kp
from kernelpick.heuristics.search.protocol import Batch, Outcome
from kernelpick.heuristics.storage import load_model
from kernelpick.jit.backend import INTERPRETER
from kernelpick.runtime import registry
from kernelpick.tuning.corpus import timings
from kernelpick.tuning.dataset import read_sweeps
from kernelpick.tuning.harness.host import Host
from kernelpick.tuning.sweep import background, bringup
from kernelpick.tuning.sweep.archive import scrubber, write_archive
from kernelpick.tuning.sweep.options import SweepOptions
from kernelpick.tuning.sweep.space import EngineSpace
from kernelpick.tuning.sweep.workflow import SweepSession, _leaders_on
from kernelpick.variants.errors import KernelpickError
from kernelpick.variants.target import find_target
from support import HOST, run_python, without_gpu, write_toy

SAMPLES = Path(__file__).parents[1] / "formats" / "1"
interpreted = pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="needs the interpreter")


def test_sound_engines_are_checked_swept_and_fitted_by_few_processes(tmp_path, cli, brief):
    first = write_toy(tmp_path / "toy", kdp={"runs": "once_checked"})
    second, out = write_toy(tmp_path / "other", ued={"name": "test:other"}), tmp_path / "out"
    command = ["bringup", first, second, "-o", out, "--budget", "all", "--json"]
    with patch.object(bringup, "open_cluster", wraps=bringup.open_cluster) as opening:
        report = cli(*command).json
    assert opening.call_count == 2  # for the checks, and for the sweeps
    for found in report["engines"].values():
        assert found["packs"] == {
            "toy": {"backend": "triton", "passed": True, "statuses": {"ok": 14}, "faults": None}
        }
        assert found["sweep"]["statuses"] == {"ok": 14}
        assert load_model(Path(found["sweep"]["model"])).shortlist
    assert len(report["engines"]) == 2
    assert json.loads((out / "report.json").read_text()) == report
    with patch.object(bringup, "bring_up", return_value=report):
        lines = cli(*command[:-1]).out.splitlines()
    assert lines[3:5] == ["  passed  toy", "  timed   6 problems: 14 ok"]
    assert lines[-1].endswith(f"{report['file']}.")


@interpreted
def test_a_fault_ends_only_its_own_engines_turn(tmp_path, cli):
    broken = write_toy(
        tmp_path / "broken", ued={"name": "test:broken"}, host=HOST.partition("def problems")[0]
    )
    foreign = write_toy(tmp_path / "foreign", ued={"name": "test:foreign"}, kdp={"arch": ["gfx950"]})
    planted = write_planted(tmp_path / "planted", faults=["half", "abort"], blocks=[32])
    # These have the same variant ids, and are checked after it by the same process.
    mended = KERNELS.replace("os.abort()", "pass")
    sound = write_planted(tmp_path / "sound", ["abort"], mended, blocks=[32], name="test:sound")
    unfed = write_toy(tmp_path / "unfed", ued={"name": "test:unfed"}, host=HOST.replace("inputs", "other"))
    engines = broken, foreign, planted, sound, unfed
    ran = cli("bringup", *engines, "-o", tmp_path / "out", "--no-sweep", "--json")
    assert (ran.code, ran.err.splitlines()[-1].partition(";")[0]) == (
        1,
        "error: test:broken, toy, test:unfed did not pass",
    )
    engines = json.loads(ran.out)["engines"]
    assert "must define problems()" in engines["test:broken"]["failed"]
    assert engines["test:foreign"]["packs"]["toy"]["skipped"] == "it is not for sm_90"
    faults = engines["test:scale"]["packs"]["toy"]["faults"]
    found = {(json.loads(case.partition(" with ")[2])["fault"], why[:5]) for case, why in faults.items()}
    assert found == {("half", "wrong"), ("abort", "abort")}
    assert engines["test:sound"]["packs"]["toy"]["statuses"] == {"ok": 12}
    assert "must define inputs()" in engines["test:unfed"]["failed"]
    with patch.object(bringup, "bring_up", return_value=json.loads(ran.out)):
        summary = cli("bringup", sound).out
    assert "  skipped toy: it is not for sm_90" in summary
    assert summary.count("FAILED") == 3


def test_closing_ends_the_fits_that_run_and_those_that_wait(tmp_path, monkeypatch):
    monkeypatch.setattr(background, "usable_cores", lambda: [0])
    fits = background.BackgroundFits()
    first, second = (fits.start(tmp_path / name, SweepOptions(), None) for name in "ab")
    while not first.running():
        time.sleep(0.001)
    fits.close()
    assert second.cancelled()
    with pytest.raises(KernelpickError, match="the fit failed: the process ended with SIGKILL"):
        first.result()


def test_a_failed_calibration_is_reported(tmp_path, cli, monkeypatch):
    def fail(out, options):
        raise KernelpickError(f"nothing was timed in {options.budget:g} s")

    monkeypatch.setattr(registry, "shipped", list)
    monkeypatch.setattr(bringup, "calibrate", fail)
    assert "calibration" not in cli("bringup", "-o", tmp_path, "--no-sweep", "--json").json
    ran = cli("bringup", "-o", tmp_path, "--budget", "1m", "--json")
    assert (ran.code, ran.err.splitlines()[-1].partition(";")[0]) == (1, "error: calibration did not pass")
    assert json.loads(ran.out)["calibration"] == {"failed": "nothing was timed in 60 s"}


def test_any_error_is_survived_and_a_second_run_does_only_what_is_left(tmp_path, cli, monkeypatch):
    toys = [write_toy(tmp_path / name, ued={"name": f"test:{name}"}) for name in "ab"]
    done, broken = [], {"test:a"}

    def check(spec, problems, cluster):
        done.append(spec.name)
        if spec.name in broken:
            raise ImportError("a private name is gone")
        return lambda: {"toy": {"passed": True, "statuses": {"ok": 1}}}

    def run(budget="1m"):
        done.clear()
        return cli("bringup", *toys, "-o", tmp_path / "out", "--no-sweep", "--calibrate", "--budget", budget)

    monkeypatch.setattr(bringup, "_start_check", check)
    monkeypatch.setattr(bringup, "calibrate", lambda *_: done.append("corpus") or {"timings": str(tmp_path)})
    first = run()
    assert (first.code, done) == (1, ["test:a", "test:b", "corpus"])
    assert "ImportError: a private name is gone" in first.out
    (file,) = (tmp_path / "out").glob("*.zip")
    assert "holds no timings" in cli("fit", file, "-o", tmp_path / "models").refused()
    broken.clear()
    assert (run().code, done) == (0, ["test:a"])
    assert (run("2m").code, done) == (0, ["corpus"])
    monkeypatch.setattr(bringup, "source_digests", lambda spec: ["edited"])
    assert (run("2m").code, done) == (0, ["test:a", "test:b"])
    monkeypatch.setattr(bringup, "compiler_versions", lambda: {"triton": "9.9"})
    assert (run("2m").code, done) == (0, ["test:a", "test:b", "corpus"])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_calibration_that_is_stopped_is_in_the_file_and_is_resumed(tmp_path, cli, monkeypatch, number):
    machine, records = timings.read_records(SAMPLES / "calibration" / "sample.jsonl.gz")
    clock, budgets, handler = [0], [], signal.getsignal(number)

    def calibrate(out, options):
        budgets.append(options.budget)
        if len(budgets) == 1:
            (tmp_path / "timed").mkdir()
            timings.Log(tmp_path / "timed" / "a.jsonl.gz", machine).add(next(records))
            clock[0] += 200
            signal.raise_signal(number)
        return {}

    monkeypatch.setattr(registry, "shipped", list)
    monkeypatch.setattr(bringup, "calibrate", calibrate)
    monkeypatch.setattr(bringup, "usual_folder", lambda *_: tmp_path / "timed")
    monkeypatch.setattr(bringup, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    assert cli("bringup", "-o", tmp_path / "out").code == 130
    with zipfile.ZipFile(*(tmp_path / "out").glob("*.zip")) as archive:
        assert archive.read("calibration/0.jsonl").count(b"\n") == 2
    assert [cli("bringup", "-o", tmp_path / "out").code for _ in range(2)] == [0, 0]
    assert (budgets, signal.getsignal(number)) == ([300, 100], handler)


def test_a_sweep_with_another_compiler_is_kept_aside_and_done_again(tmp_path, cli):
    command = ["bringup", write_toy(tmp_path / "toy"), "-o", tmp_path / "out", "--budget", "all", "--no-fit"]
    old = shutil.copytree(SAMPLES / "sweep", tmp_path / "out" / "test-scale")
    report = cli(*command, "--json").json
    assert report["engines"]["test:scale"]["sweep"]["statuses"] == {"ok": 14}
    (kept,) = (tmp_path / "out" / "earlier").glob(f"*/{old.name}/timings.csv")
    assert kept.read_bytes() == (SAMPLES / "sweep" / "timings.csv").read_bytes()


@pytest.mark.parametrize("form", ["renamed", "unpacked", "top folder", "run folder", "run folder, zipped"])
def test_fit_takes_the_file_as_people_pass_it_on(tmp_path, cli, monkeypatch, form):
    run, origin = tmp_path / "run", read_sweeps([SAMPLES / "sweep"]).origin
    run.mkdir()
    (run / "report.json").write_text("{}")
    write_archive(run / "kernelpick-a.zip", {"device": origin["device"]}, [SAMPLES / "sweep"], str)
    shutil.unpack_archive(run / "kernelpick-a.zip", tmp_path / "kernelpick-a 2")
    source = {
        "renamed": shutil.copy(run / "kernelpick-a.zip", tmp_path / "attachment"),
        "unpacked": tmp_path / "kernelpick-a 2",
        "top folder": shutil.make_archive(tmp_path / "again", "zip", tmp_path, "kernelpick-a 2"),
        "run folder": run,
        "run folder, zipped": shutil.make_archive(tmp_path / "whole", "zip", tmp_path, "run"),
    }[form]

    def install(dataset, *_, **__):
        return SimpleNamespace(replaced=True, summary=dataset.timings.time.tolist())

    monkeypatch.setattr("kernelpick.tuning.sweep.archive.install", install)
    (fitted,) = cli("fit", source, "-o", tmp_path / "models", "--json").json["models"].values()
    assert fitted["summary"] == read_sweeps([SAMPLES / "sweep"]).timings.time.tolist()


def test_the_file_to_send_names_no_person_or_machine_and_keeps_every_timing(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/Ada Byron")
    monkeypatch.setattr(getpass, "getuser", lambda: "ok")  # which is also a status
    monkeypatch.setattr(socket, "gethostname", lambda: "node7.lab.example")
    told = "ok@NODE7: /home/Ada Byron/secret/kernels.py:3 and /data/secret on node7.lab.example GPU-123"
    sweep = shutil.copytree(SAMPLES / "sweep", tmp_path / "sweep")
    table = sweep / "timings.csv"
    table.write_text(table.read_text().rstrip() + told + "\n")
    machine, records = timings.read_records(SAMPLES / "calibration" / "sample.jsonl.gz")
    log = timings.Log(tmp_path / "a.jsonl.gz", machine)
    log.add(next(records) | {"rows": [{"config": {}, "failure": f"error: {told}"}]})
    device = read_sweeps([sweep]).origin["device"]
    report = {"device": device, "calibration": {"timings": str(tmp_path)}, "engines": {"a": {"failed": told}}}
    write_archive(tmp_path / "sent.zip", report, [sweep], scrubber(tmp_path, "GPU-123"))
    with zipfile.ZipFile(tmp_path / "sent.zip") as archive:
        texts = {name: archive.read(name).decode() for name in archive.namelist()}
        archive.extractall(tmp_path / "got")
    for name in ("report.json", "sweep/timings.csv", "calibration/0.jsonl"):
        assert "<user>@<host>: kernels.py:3 and <path> on <host> <gpu>" in texts[name]
    assert not any(str(tmp_path) in text for text in texts.values())
    got, sent = (read_sweeps([each]).timings for each in (tmp_path / "got" / "sweep", sweep))
    assert got.time.tolist() == sent.time.tolist()


@pytest.mark.parametrize(
    ("members", "message"),
    [
        (None, "is damaged"),
        ({"a.csv": "m,n"}, "has no readable report.json"),
        ({"report.json": '{"format": 7}'}, "format 7"),
        ({"report.json": '{"format": 1, "device": "interpreter"}'}, "say nothing of a GPU"),
        ({"report.json": '{"format": 1}', "../settings.json": "{}"}, "holds no timings"),
    ],
)
def test_fit_refuses_a_zip_that_it_cannot_use(tmp_path, cli, members, message):
    with zipfile.ZipFile(file := tmp_path / "sent.zip", "w") as archive:
        for name, text in (members or {}).items():
            archive.writestr(name, text)
    if members is None:
        file.write_bytes(file.read_bytes()[:-5])
    assert message in cli("fit", file, "--install").refused()


def test_on_the_stand_in_large_tensors_are_swept_and_the_file_gives_the_gpus_model(tmp_path, cli, brief):
    host = HOST + "\nLARGE_PROBLEMS = [{'n': 2**29}]"
    toy, library = (
        write_toy(tmp_path / "toy", host=host, ukd={"enum": {"block": [32, 64]}}),
        hip_stand_in.build(tmp_path),
    )
    command = ["bringup", toy, "-o", tmp_path / "out", "--budget", "all", "--no-fit", "--json"]
    report = hip_stand_in.run(library, "-m", "hip_stand_in.measuring", *command)
    assert report["engines"]["test:scale"]["sweep"]["statuses"] == {"ok": 13}
    assert report["file"] == str(tmp_path / "out" / "kernelpick-mi300x.zip")
    (fitted,) = cli("fit", report["file"], "-o", tmp_path / "models", "--json").json["models"].values()
    assert fitted["model"] == str(tmp_path / "models" / "test-scale" / "gfx942")
    cli("fit", report["file"], "--install")
    explained = kp.engine(toy).explain(n=2**29, target="mi300x")
    assert (explained.source, explained.out_of_range) == ("model", False)


def test_a_sweeps_most_frequent_winners_are_timed_on_the_large_problems_that_it_left(tmp_path):
    spec = kp.engine(write_toy(tmp_path / "toy"))._spec
    problems = [spec.signature.problem({"n": n}) for n in (128, 256, 512, 64, 2**29)]
    space = EngineSpace(spec, problems, find_target("gfx942"))
    small, middle, wide = sorted(space.listed(), key=lambda row: row["block"])
    runs = [(0, middle, 1.0), (0, small, 2.0), (1, wide, 1.0), (2, wide, 1.0), (4, middle, 9.0)]
    outcomes = [Outcome(place, row, "ok", time) for place, row, time in runs]
    assert list(_leaders_on(space, [3, 4], outcomes)) == [Batch(3, [middle]), Batch(4, [wide])]


def test_without_a_gpu(tmp_path):
    ran = run_python("-m", "kernelpick", "bringup", "gemm", "-o", tmp_path / "out", env=without_gpu())
    assert "no GPU" in ran.refused()
    assert not (tmp_path / "out").exists()


def checked_problems(spec, usual, target, name="a GPU"):
    """Those that the check would run, and its report so far."""
    device = {"name": name, "target": asdict(find_target(target)), "versions": {}}
    with patch.object(SweepSession, "start", return_value=list) as start:
        packs = bringup._start_check(spec, usual, lambda: SimpleNamespace(devices=[device]))()
    return start.call_args.args[0], packs


@pytest.mark.parametrize("name", registry.shipped())
def test_on_amd_each_engine_is_checked_past_two_gibibytes(name):
    spec = registry.engine(name)._spec
    usual = Host(spec).problems(2, 0)  # an FP8 problem comes in each GPU's dtype
    for target, large in [("gfx942", True), ("h100", False)]:
        timed, _ = checked_problems(spec, usual, target)
        past = {str(each) for each in timed if not all(layout.small for layout in each.layouts.values())}
        assert past == {
            str(each) for each in Host(spec).large_problems() if large and "fp8e4nv" not in str(each)
        }
        assert (bool(past), any(each in timed for each in usual)) == (large, True)


@pytest.mark.parametrize("name", registry.shipped())
@pytest.mark.parametrize("target", ["gfx942", "gfx1201", "sm_80"])
def test_each_engine_can_start_a_sweep_with_variants_of_that_target(name, target):
    spec = registry.engine(name)._spec
    space = EngineSpace(spec, Host(spec).problems(4, 0), find_target(target))
    assert all(space.holds(each.row) for each in space._probes())
    assert len(space.classes) == 4


def test_a_flydsl_pack_is_skipped_with_a_plain_reason(monkeypatch):
    monkeypatch.setattr(bringup, "context_of", lambda _: {"compiler.flydsl": None})
    spec = registry.engine("rms_norm")._spec
    packs = checked_problems(spec, Host(spec).problems(1, 0), "gfx942")[1]
    assert packs["kernelpick:rms_norm_flydsl"]["skipped"].startswith("it needs a supported FlyDSL")


def test_the_interpreter_checks_no_gluon_pack():
    spec = registry.engine("attention")._spec
    sizes = {"batch": 2, "heads": 8, "kv_heads": 8, "seqlen_q": 1024, "seqlen_k": 1024, "head_size": 128}
    usual = [spec.signature.problem(sizes | {"dtype": "fp16", "causal": True})]
    on_gpu, in_interpreter = (
        checked_problems(spec, usual, "h100", name)[1]["kernelpick:attention_prefill_hopper"]
        for name in ("a GPU", INTERPRETER)
    )
    assert "skipped" not in on_gpu
    assert "Gluon kernels need a GPU" in in_interpreter["skipped"]


def test_a_check_lowers_only_the_problems_that_it_runs(tmp_path):
    spec = kp.engine(write_toy(tmp_path / "toy"))._spec
    usual = [spec.signature.problem({"n": 128 * n}) for n in range(1, 30)]
    assert checked_problems(spec, usual, "h100")[0] == usual[: bringup.PROBLEMS]


def test_an_engine_that_is_named_twice_is_refused(tmp_path, cli):
    assert "2 of the engines" in cli("bringup", "gemm", "gemm", "-o", tmp_path).refused()
