"""`kernelpick calibrate`: its scheduler on a made-up GPU, its checks, and its files."""

import gzip
import json
import math
import pickle
import shutil
from collections import Counter
from concurrent.futures import Future
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path

import pytest
import triton

from kernelpick.heuristics.search.protocol import Outcome
from kernelpick.jit.backend import Binary
from kernelpick.jit.worker import WorkerError
from kernelpick.tuning.corpus import CASES, sampling, scheduler, timings, trial
from kernelpick.tuning.harness import device_worker
from kernelpick.tuning.sweep import calibration
from kernelpick.tuning.sweep.scheduler import Clock
from kernelpick.variants.errors import InputError, KernelpickWarning, NewerFormatError
from kernelpick.variants.target import find_target

SAMPLE = Path(__file__).parents[1] / "formats/1/calibration/sample.jsonl.gz"
H100 = find_target("h100")


class Counted(Clock):
    """Only the made-up GPU spends it."""

    spent = property(lambda self: self.charged)


class MadeUp:
    """A cluster whose `judge` gives a row's status, and whose jobs take `seconds` by kernel."""

    def __init__(self, judge=lambda job, row: "ok", seconds=None, budget=math.inf, compilers=100):
        self.devices = [{"name": "made up", "target": asdict(H100), "memory": 2**36}]
        self.judge, self.seconds, self.compilers = judge, seconds or {}, compilers
        self.clock = Counted(budget, 0, compilers)

    def compile(self, request, target):
        return done(Binary("kernel", "cubin", b"", 0, 32, 0, 128, ""))

    def measure(self, job, binaries):
        seconds = self.seconds.get(job.engine, 0.01)
        self.clock.charged += seconds
        statuses = [(row, self.judge(job, row)) for row in job.rows]
        statuses = [each for each in statuses if each[1] in ("crash", "hang")][:1] or statuses
        cost = seconds / len(statuses)
        return done(
            [
                Outcome(0, row.variant, status, 5.0 if status == "ok" else None, "", {}, cost, row.variant_id)
                for row, status in statuses
            ]
        )

    def lines(self, *names, earlier=()):
        return list(scheduler.CorpusScheduler(names, Counter(earlier), self, 0).measure(self.clock))


def done(result):
    future = Future()
    future.set_result(result)
    return future


@pytest.fixture
def small(monkeypatch):
    for name, value in {"ROUNDS": 1, "PROBLEMS": 3, "MOST_CONFIGS": 6, "build_launcher": id}.items():
        monkeypatch.setattr(scheduler, name, value)


def test_a_slow_kernel_does_not_starve_the_others(small, monkeypatch):
    monkeypatch.setattr(scheduler, "PROBLEMS", 12)
    monkeypatch.setattr(scheduler, "QUEUED_JOBS", 1)
    cluster = MadeUp(seconds={"transpose": 5, "swiglu": 1, "row_norm": 1}, budget=24)
    counts = Counter(line["kernel"] for line in cluster.lines("transpose", "swiglu", "row_norm"))
    assert counts["transpose"] <= 3
    assert min(counts["swiglu"], counts["row_norm"]) >= 5


def test_few_compilers_mean_fewer_configs_and_not_fewer_kernels(small):
    names = ["transpose", "swiglu", "row_norm"]
    for compilers, configs in [(1, scheduler.LEAST_FIRST_CONFIGS), (100, 6)]:
        lines = MadeUp(budget=3, compilers=compilers).lines(*names)
        assert {(line["kernel"], len(line["rows"])) for line in lines} == {(name, configs) for name in names}


def test_a_later_run_begins_with_the_kernels_that_had_least(small):
    lines = MadeUp().lines("transpose", "swiglu", earlier={"transpose": 2})
    assert list(dict.fromkeys((line["kernel"], line["round"]) for line in lines)) == [
        ("swiglu", 0),
        ("transpose", 2),
    ]


@pytest.mark.parametrize(
    ("status", "faulty", "timed", "failed"),
    [("wrong", "0", 15, 1), ("crash", "0", 15, 1), ("crash", "012", 0, 2), ("hang", "0", 0, 1)],
)
def test_a_fault_costs_only_its_own_kernel(small, status, faulty, timed, failed):
    cluster = MadeUp(
        lambda job, row: status if job.engine == "swiglu" and row.variant_id[-1] in faulty else "ok"
    )
    rows = [(line["kernel"], row) for line in cluster.lines("swiglu", "transpose") for row in line["rows"]]
    counts = Counter((name, "us" in row) for name, row in rows)
    assert counts == Counter({("transpose", True): 18, ("swiglu", True): timed, ("swiglu", False): failed})


def test_a_kernel_that_never_compiles_is_given_up(small, monkeypatch):
    monkeypatch.setattr(scheduler, "ROUNDS", 8)
    assert len(MadeUp(lambda job, row: "compile_error").lines("swiglu")) == scheduler.MOST_FAULTS


def tiny_job(name, count):
    case = CASES[name]
    return scheduler.Round(case, 0, sampling.space(name)[:count], [case.tiny_problem], H100).job(1)


def test_a_job_ends_at_its_first_crash(tmp_path, monkeypatch):
    calls = []

    class Child:
        alive = True

        def call(self, function, sent, timeout, on_note):
            calls.append(function)
            on_note(1)
            raise WorkerError("illegal access", "raised")

        def close(self):
            pass

    monkeypatch.setattr(device_worker, "LOCKS", tmp_path)
    monkeypatch.setattr(device_worker, "Worker", Child)
    monkeypatch.setattr(device_worker, "_open", lambda worker, index: {"uuid": "gpu"})
    with closing(device_worker.DeviceWorker(0)) as worker:
        (outcome,) = worker.measure(job := tiny_job("swiglu", 3), [])
    assert (outcome.variant, outcome.status, calls) == (job.rows[1].variant, "crash", [job.runner])


def test_only_a_config_with_the_right_result_is_timed(monkeypatch):
    job, case = tiny_job("swiglu", 3), CASES["swiglu"]

    def launcher(case, launch, row, device):
        right = lambda: case.kernel.fn[launch.grid](*launch.args, **row.variant)  # noqa: E731
        return [right, lambda: None, lambda: 1 / 0][job.rows.index(row)]

    monkeypatch.setattr(trial, "launcher", launcher)
    monkeypatch.setattr(pickle, "loads", lambda job: (job, {}, []))
    readings, _ = trial.run_job(job)
    assert [(each.status, bool(each.time_us)) for each in readings] == [
        ("ok", True),
        ("wrong", False),
        ("error", False),
    ]
    monkeypatch.setitem(CASES, "swiglu", replace(case, host=lambda *args, **sizes: {}["no reference"]))
    assert {each.status for each in trial.run_job(job)[0]} == {"unchecked"}


def test_a_run_adds_to_a_killed_one(tmp_path, cli, small, monkeypatch):
    monkeypatch.setenv("KERNELPICK_CACHE_DIR", str(tmp_path))
    if triton.knobs.runtime.interpret:
        (folder := tmp_path / "calibration/sm_90.interpreter").mkdir(parents=True)
        (folder / "0.jsonl.gz").write_bytes(SAMPLE.read_bytes()[:-40])
    report = cli("calibrate", "--kernels", "softmax", "--budget", "all", "--no-fit", "--json").json
    *earlier, new = sorted(Path(report["timings"]).iterdir())
    machine, rows = timings.read(new)
    assert machine["kernels"] == {"softmax": {"kind": "reductions", "digest": CASES["softmax"].digest}}
    assert (report["kernels"], report["statuses"], report["faults"]) == (1, {"ok": len(rows)}, None)
    assert [len(timings.read(file)[1]) for file in earlier] == [8] * triton.knobs.runtime.interpret
    for row in rows:
        count, width = row["problem"]["rows"], row["problem"]["cols"]
        layout = {"shape": [count, width], "strides": [width, 1], "dtype": "float16"}
        assert row["arguments"] == {"x_ptr": layout, "y_ptr": layout, "n_rows": count, "n_cols": width}
        assert row["heuristics"] == {"ROW": triton.next_power_of_2(width)}
        assert row["grid"] == [triton.cdiv(count, row["config"]["ROWS_PER_PROGRAM"])]
        assert row["matched"] and row["us"] > 0 and row["round"] == len(earlier)


def test_a_config_that_was_wrong_once_is_never_fitted_to():
    rows = [{"kernel": name, "config": {"BLOCK": block}, "us": 1.0} for name in "ab" for block in (1, 2, 3)]
    failures = ["wrong: it is off", "crash: illegal access", "compile_error: no room"]
    failed = [{"kernel": "a", "config": {"BLOCK": n}, "failure": why} for n, why in enumerate(failures, 1)]
    assert timings.sound(rows + failed) == rows[2:]


def test_the_first_run_needs_no_folder(tmp_path):
    assert calibration._rounds_in(tmp_path / "calibration" / "gfx942.mi300x", "MI300X") == {}


def test_bad_options(cli):
    assert "did you mean 'softmax'" in cli("calibrate", "--kernels", "sofmax").refused()
    assert "is not a time" in cli("calibrate", "--budget", "5").refused()


def test_files_that_are_damaged_or_not_ours(tmp_path):
    file, (head, *lines) = tmp_path / "file", gzip.decompress(SAMPLE.read_bytes()).splitlines(keepends=True)
    for data, error, message in [
        (b"", InputError, "is not a file of"),
        (b'{"m": 1, "time": 2}\n', InputError, "is not a file of"),
        (json.dumps(json.loads(head) | {"format": 2}).encode(), NewerFormatError, "upgrade"),
        (head + lines[0] + b"[]\n", InputError, "line 3: 'kernel'"),
        (head + lines[0].replace(b'"us": ', b'"us": -'), InputError, "line 2: -.* is not a time"),
    ]:
        file.write_bytes(data)
        with pytest.raises(error, match=message):
            timings.read(file)
    with shutil.copy(SAMPLE, file).open("ab") as out:
        out.write(b"rubbish")
    with pytest.warns(KernelpickWarning, match="damaged after line 4"):
        assert timings.read(file) == timings.read(SAMPLE)
