"""Real sweeps, in worker processes: on the GPU where there is one, and otherwise in Triton's interpreter."""

import csv
import json
import os
import signal
import subprocess
import sys
import time
from collections import Counter

import pytest
from planted import FAULTS, KERNELS, write_planted

import kernelpick as kp
from support import HOST, run_python, without_gpu, write_toy

interpreted = pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="needs the interpreter")

MANY_PROBLEMS = HOST.replace("(48, 80, 112, 160, 208, 256)", "range(128, 528, 16)")
NO_REFERENCE = HOST.partition("def reference")[0]
ILLEGAL = """
import triton
import triton.language as tl


@triton.jit
def scale(x, out, n, BLOCK: tl.constexpr, FAULT: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + offsets, offsets < n) * (float("nan") if FAULT == "nan" else 2.0)
    if FAULT == "illegal":
        tl.store(out + offsets.to(tl.int64) + 2**44, values)
    if FAULT == "late":  # its binary passes on other problems first
        tl.store(out + offsets.to(tl.int64) + 2**44, values, n == 256)
    if FAULT == "hang":
        while tl.load(x, volatile=True) < 1e9:
            tl.store(out, 0.0)
    tl.static_assert(FAULT != "raise")
    tl.store(out + offsets, values, offsets < (n // 2 if FAULT == "half" else n))
"""


def rows_of(folder):
    file = folder / "timings.csv"
    return list(csv.DictReader(file.read_text().splitlines())) if file.exists() else []


def statuses(folder):
    found = {}
    for row in rows_of(folder):
        found.setdefault(row["fault"], set()).add(row["status"])
        assert bool(row["reason"]) == (row["status"] != "ok") == (not row["time_us"])
    return found


def start_sweep(*args):
    command = [sys.executable, "-m", "kernelpick", "sweep", *map(str, args), "--budget", "all", "--no-fit"]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL)


def wait_for_rows(folder, count, process):
    while len(rows_of(folder)) < count:
        assert process.poll() is None
        time.sleep(0.02)


def assert_each_pair_once(folder, problems, variants):
    pairs = Counter((row["n"], row["variant_id"]) for row in rows_of(folder))
    assert (len(pairs), set(pairs.values())) == (problems * variants, {1})


@interpreted
def test_planted_faults_are_recorded_and_never_picked(cli, tmp_path, brief):
    folder, run = write_planted(tmp_path / "engine"), tmp_path / "run"
    result = cli("sweep", folder, "-o", run, "--budget", "10m", "--timeout", 5, "--force", "--json").json
    assert statuses(run) == {"none": {"ok"}} | {fault: {status} for fault, status in FAULTS.items()}
    assert result["winners"]["timed_again"] == 6
    engine = kp.engine(folder)
    assert engine.explain(n=100, target="h100").source == "model"
    assert (result["exact_winners"], engine.explain(n=256, target="h100").source) == (6, "swept")
    for n in (32, 48, 100, 256, 10**6):
        assert engine.pick(n=n, target="h100").metadata["fault"] == "none"
        for fault in FAULTS:
            with pytest.raises(kp.NoVariantError, match="no sweep found it faulty"):
                engine.pick(n=n, target="h100", knobs={"fault": fault})

    before = (run / "timings.csv").read_bytes()
    assert cli("sweep", folder, "-o", run, "--budget", "10m", "--force", "--json").json == result
    assert (run / "timings.csv").read_bytes() == before


@interpreted
def test_a_fault_is_remembered_with_no_model_until_the_kernel_is_mended(cli, tmp_path):
    folder = write_planted(tmp_path / "engine", ["half"], blocks=[32])
    options = ["--draw", 1, "--budget", "all", "--no-fit", "--force"]
    assert cli("sweep", folder, "-o", tmp_path / "a", *options).code == 0
    with pytest.raises(kp.NoVariantError, match="no sweep found it faulty"):
        kp.engine(folder).pick(n=64, target="h100", knobs={"fault": "half"})
    write_planted(folder, ["half"], KERNELS.replace("n // 2", "n"), blocks=[32])
    assert "differs in its kernels" in cli("sweep", folder, "-o", tmp_path / "a", *options).refused()
    assert cli("sweep", folder, "-o", tmp_path / "b", *options).code == 0
    assert kp.engine(folder).pick(n=64, target="h100", knobs={"fault": "half"}).metadata["fault"] == "half"


@pytest.mark.gpu
def test_an_illegal_access_or_a_hang_costs_one_variant(cli, tmp_path):
    faults = {"illegal": "crash", "hang": "hang", "raise": "compile_error", "half": "wrong", "nan": "wrong"}
    folder, run = write_planted(tmp_path / "engine", [*faults, "late"], ILLEGAL), tmp_path / "run"
    assert cli("sweep", folder, "-o", run, "--budget", "all", "--timeout", 5, "--no-fit").code == 0
    expected = {"none": {"ok"}, "late": {"ok", "crash"}} | {fault: {each} for fault, each in faults.items()}
    assert statuses(run) == expected
    assert sum(row["fault"] == "none" for row in rows_of(run)) == 17


@interpreted
def test_with_no_reference_the_variants_vote(cli, tmp_path):
    # No variant writes the last element, which a reference would hold against all of them.
    kernels = KERNELS.replace('"half" else n)', '"half" else n - 1)')
    folder, run = (
        write_planted(tmp_path / "engine", ["half", "nan", "trespass"], kernels, NO_REFERENCE),
        tmp_path / "run",
    )
    assert cli("sweep", folder, "-o", run, "--budget", "all", "--no-fit").code == 0
    assert statuses(run) == {"none": {"ok"}, "half": {"wrong"}, "nan": {"wrong"}, "trespass": {"wrong"}}


@interpreted
def test_a_killed_sweep_resumes_and_repeats_nothing(cli, tmp_path):
    folder, run = (
        write_planted(tmp_path / "engine", [], host=MANY_PROBLEMS, blocks=[64, 128]),
        tmp_path / "run",
    )
    with start_sweep(folder, "-o", run) as process:
        wait_for_rows(run, 6, process)
        process.send_signal(signal.SIGSTOP)  # or it might finish first
        assert "in use by another sweep" in cli("sweep", folder, "-o", run).refused()
        process.kill()
    kept = (run / "timings.csv").read_bytes()
    assert len(rows_of(run)) < 50
    (run / "timings.csv").write_bytes(kept + b"512,half a ro")
    assert "differs in its seed (0, now 1)" in cli("sweep", folder, "-o", run, "--seed", 1).refused()
    assert cli("sweep", folder, "-o", run, "--budget", "all", "--no-fit", "--json").json["rows"] == 50
    assert (run / "timings.csv").read_bytes().startswith(kept)
    assert_each_pair_once(run, 25, 2)


@interpreted
def test_a_dask_worker_is_lost_and_no_row_with_it(tmp_path):
    distributed = pytest.importorskip("distributed")
    folder, run = (
        write_planted(tmp_path / "engine", [], host=MANY_PROBLEMS, blocks=[32, 64]),
        tmp_path / "run",
    )
    local = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0"}
    scheduler = {"cls": distributed.Scheduler, "options": local | {"port": 0, "dashboard": False}}
    with distributed.SpecCluster({}, scheduler) as cluster:
        command = [
            sys.executable,
            "-m",
            "distributed.cli.dask_worker",
            cluster.scheduler_address,
            "--no-nanny",
        ]
        options = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        workers = [
            subprocess.Popen([*command, *options, "--nthreads", "1", "--resources", "GPU=1"], cwd=tmp_path)
            for _ in range(2)
        ]
        try:
            cluster.wait_for_workers(2, timeout=120)
            with start_sweep(folder, "-o", run, "--dask", cluster.scheduler_address) as process:
                wait_for_rows(run, 10, process)
                workers[0].kill()
                assert len(rows_of(run)) < 50
                assert process.wait(300) == 0
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()
    assert_each_pair_once(run, 25, 2)
    assert json.loads((run / "result.json").read_text())["statuses"] == {"ok": 50}


def test_a_sweep_too_small_for_a_model_stores_its_exact_winner(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELPICK_MODEL_DIR", str(tmp_path / "yet/to/be/made"))
    folder, run = write_toy(tmp_path / "engine"), tmp_path / "run"
    (tmp_path / "one.csv").write_text("n\n256\n")
    ran = cli(
        "sweep", folder, "--problems", tmp_path / "one.csv", "--budget", "all", "-o", run, "--force", "--json"
    )
    assert (ran.json["installed"], ran.json["exact_winners"], "warning" in ran.err) == (None, 1, False)
    fastest = min(rows_of(run), key=lambda row: float(row["time_us"]))
    engine = kp.engine(folder)
    assert [engine.explain(n=n, target="h100").source for n in (256, 255)] == ["swept", "prior"]
    assert engine.pick(n=256, target="h100").id == fastest["variant_id"]


def test_check_needs_no_device(cli, tmp_path):
    report = cli("sweep", write_toy(tmp_path), "--check", "--target", "gfx942", "--json").json["test:scale"]
    assert (report["problems"], report["gfx942"]) == (6, "3 variants, 1 compiled as a sample")


def test_a_host_that_fails_on_one_problem_costs_that_problem(cli, tmp_path):
    def sweep(name, failing):
        host = HOST.replace('    return {"out"', f'    assert not {failing}, "unlucky"\n    return {{"out"')
        engine = write_toy(tmp_path / name, host=host)
        return cli("sweep", engine, "--budget", "all", "--no-fit", "-o", engine / "run")

    assert sweep("once", 'problem["n"] == 48').code == 0
    rows = rows_of(tmp_path / "once" / "run")
    assert {(row["n"] == "48", row["status"]) for row in rows} == {(True, "unchecked"), (False, "ok")}
    assert all("reference() failed" in row["reason"] for row in rows if row["n"] == "48")
    broken = sweep("always", "True")
    assert (broken.code, "AssertionError: unlucky" in broken.err) == (2, True)


def test_a_sweep_that_cannot_start_leaves_no_folder(tmp_path):
    ran = run_python(
        "-m", "kernelpick", "sweep", write_toy(tmp_path), "-o", tmp_path / "run", env=without_gpu()
    )
    assert "there is no GPU" in ran.refused()
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("host", "words"),
    [
        (HOST.replace('"x": torch', '"y": torch'), "gave 'y', which is not one of its tensors"),
        (HOST.replace(".to(device)", ".half()"), "x must be a new, contiguous fp32 tensor of shape [48]"),
        (HOST.replace('tensors["x"]', 'tensors["z"]'), "reference() failed with KeyError: 'z' (for n=48"),
        (HOST.replace('2 * tensors["x"]', 'tensors["x"][1:]'), "must return a dict of tensors shaped"),
        (HOST.replace("def problems", "def other"), "must define problems()"),
        (HOST.replace('[{"n": n} for n in', "[(n,) for n in"), "problems() failed with TypeError"),
        (
            HOST.replace('{"out": 2 * tensors["x"]}', '{"out": 2}'),
            "reference() must return a dict of tensors",
        ),
        (HOST.replace('2 * tensors["x"]', '(-tensors["x"].abs()).sqrt()'), "has NaN in out"),
    ],
    ids=range(8),
)
def test_check_finds_a_hosts_faults(cli, tmp_path, host, words):
    assert words in cli("sweep", write_toy(tmp_path, host=host), "--check").refused()


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ([], "name an ENGINE"),
        (["gemm", "--budget", "10%"], "is not a time"),
        (["gemm", "--target", "h100"], "--target cannot be used without --replay"),
        (["--replay", "table.csv", "--problem", "m"], "--replay needs --variant, --time, --target"),
    ],
)
def test_bad_options(cli, args, words):
    assert words in cli("sweep", *args).refused()


def test_compare_times_both_models_picks_on_held_out_problems(cli, tmp_path, brief):
    folder = write_toy(tmp_path / "engine", host=MANY_PROBLEMS)
    report = cli("sweep", folder, "-o", tmp_path / "run", "--budget", "10m", "--compare", "--json").json
    assert [report[name]["rows"] for name in ("guided", "random")] == [60, 60]
    assert report["held_out_problems"] == 5
    assert report["speed_of_guided_over_random"] > 0


def test_dask_local_starts_its_own_cluster(tmp_path):
    pytest.importorskip("distributed")
    pytest.importorskip("cryptography")
    options = ["--budget", "all", "--no-fit", "--dask", "local", "--json"]
    ran = run_python(
        "-m", "kernelpick", "sweep", write_toy(tmp_path / "engine"), "-o", tmp_path / "run", *options
    )
    assert ran.json["statuses"] == {"ok": 14}


@interpreted
def test_a_sweep_that_no_variant_applies_to_names_the_rule(tmp_path, cli):
    (table := tmp_path / "sizes.csv").write_text("m,n,k,scales,dtype\n4,32,128,row,fp8e4b8\n")
    ran = cli("sweep", "scaled_gemm", "--problems", table, "--budget", "all", "-o", tmp_path / "out")
    assert ran.code == 1
    assert "the dtype is e4m3fnuz on gfx942" in ran.err
