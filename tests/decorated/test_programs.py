import json
import os
import signal
import subprocess
import sys
import venv
from functools import partial

import pytest

from kernelpick import settings
from support import run_python

KERNELS = """
import torch
import triton
import triton.language as tl

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@triton.autotune([triton.Config({"BLOCK": block}) for block in (16, 1024)], key=["n"])
@triton.jit
def double(x, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + offsets, 2 * tl.load(x + offsets, offsets < n), offsets < n)


def call(n, dtype="float32"):
    x = torch.ones(n, dtype=getattr(torch, dtype), device=DEVICE)
    double[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, n)
    assert x.tolist() == [2] * n
    return double.best_config.kwargs["BLOCK"]
"""
IN_A_CHILD = """
import subprocess, sys
subprocess.run([sys.executable, "-c", "import kernels; print('block', kernels.call(200))"], check=True)
sys.exit(3)
"""
# Stands in for Triton where only the hook is under test.
AUTOTUNER = "class Autotuner:\n    def __init__(self, value):\n        self.value = value\n"


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "kernels.py").write_text(KERNELS)


def kernelpick(*args, **env):
    return run_python("-m", "kernelpick", *args, env=os.environ | env)


def test_tune_then_drive_then_run(tmp_path):
    first = kernelpick("tune", "--models", "models", "--", sys.executable, "-c", IN_A_CHILD)
    assert first.code == 3, first.err
    assert "kernels:double on " in first.out
    assert "1 problem(s), 1 new; kept the exact winners only, as a model needs 8 problems" in first.out

    (tmp_path / "sizes.csv").write_text("n,dtype\n" + "".join(f"{n},\n" for n in range(100, 300, 20)))
    flags = "--models", "models", "--json", "--driver", "kernels.py:call", "--problems", "sizes.csv"
    (kernel,) = kernelpick("tune", *flags).json["kernels"]
    assert (kernel["problems"], kernel["new"], kernel["model"]) == (10, 9, "installed")

    def stored():
        return {file: file.read_bytes() for file in (tmp_path / "models").rglob("*") if file.is_file()}

    before = stored()
    assert {file.suffix for file in before} == {".json", ".jsonl", ".npz"}
    (winners,) = [json.loads(data) for file, data in before.items() if file.parent.name == "winners"]
    (place,) = [place for text, place in winners["problems"].items() if json.loads(text)["n"] == 200]
    code = "import kernels; print(kernels.call(200)); kernels.call(150)"
    ran = kernelpick("run", "--models", "models", sys.executable, "-c", code)
    assert ran == (0, f"{winners['variants'][place]['BLOCK']}\n", "")
    assert stored() == before
    assert not any(settings.model_dir().iterdir())


def test_the_hook_is_light_and_runs_the_one_that_it_shadows(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("MARK = 'theirs'")
    code = "import sys, sitecustomize; print(sitecustomize.MARK, {'kernelpick', 'triton'} & {*sys.modules})"
    nested = sys.executable, "-m", "kernelpick", "run", sys.executable, "-c", code
    assert kernelpick("run", *nested, PYTHONPATH=str(tmp_path / "site")) == (0, "theirs set()\n", "")


def test_a_python_without_kernelpick_carries_on(tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    (tmp_path / "triton/runtime").mkdir(parents=True)
    (tmp_path / "triton/runtime/autotuner.py").write_text(AUTOTUNER)
    code = "from triton.runtime.autotuner import Autotuner as A; print(A(1).value + A(2).value)"
    ran = kernelpick("run", "--", tmp_path / "bare/bin/python", "-c", code, PYTHONPATH="")  # may hold src
    assert (ran.code, ran.out) == (0, "3\n")
    (warning,) = ran.err.splitlines()
    assert "cannot use kernelpick (No module named 'kernelpick')" in warning


def test_with_nothing_to_tune_it_says_what_tunes_an_engine():
    ran = kernelpick("tune", sys.executable, "-c", "pass")
    assert (ran.code, "`kernelpick sweep`" in ran.out) == (0, True)


def test_untouched_kernels_are_listed_once_and_json_is_alone():
    code = "from kernelpick.decorated.untouched import report_untouched as r; [r('a:k', 'odd') for _ in 'ab']"
    ran = kernelpick("tune", "--json", sys.executable, "-c", f"{code}; print('hello')")
    assert (ran.json["untouched"], ran.json["kernels"]) == ({"a:k": "odd"}, [])
    assert ran.err == "hello\nkernelpick left a:k to Triton: odd\n"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_reaches_the_program_and_its_timings_are_kept(number):
    code = """
import time
from kernelpick.decorated.records import Record, add
from kernelpick.variants.target import find_target
origin = {"engine": "a:k", "kernels": "aaaa", "device": "gpu"}
add(Record(origin, find_target("h100"), {"n": 1}, "key", [({"BLOCK": 1}, 1.0)]))
print("ready", flush=True)
time.sleep(60)
"""
    command = [sys.executable, "-m", "kernelpick", "tune", sys.executable, "-c", code]
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job inherits SIG_IGN
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, start_new_session=True, preexec_fn=heed
    ) as tune:
        assert tune.stdout.readline() == "ready\n"
        tune.send_signal(number)
        assert "a:k on gpu: 1 problem(s), 1 new" in tune.stdout.read()
    assert tune.returncode == 128 + number


def test_the_driver_gets_typed_values_and_outlives_a_bad_row(tmp_path):
    (tmp_path / "drive.py").write_text("def f(n, flag, name='usual'):\n    print([8 // n, flag, name])\n")
    (tmp_path / "rows.csv").write_text("n,flag,name\n0,true,a\n2,false,\n4,true,b\n")
    ran = kernelpick("tune", "--driver", "drive.py:f", "--problems", "rows.csv")
    assert (ran.code, ran.out.splitlines()[:2]) == (1, ["[4, False, 'usual']", "[2, True, 'b']"])
    assert "rows.csv: line 2: f failed" in ran.err

    (tmp_path / "rows.csv").write_text("m\n1\n")
    ran = kernelpick("tune", "--driver", "drive.py:f", "--problems", "rows.csv")
    assert "rows.csv: line 2 does not fit f(n, flag, name='usual')" in ran.refused()


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("tune", "name a program"),
        ("run", "name a program"),
        ("tune --driver kernels.py:call", "together"),
        ("tune --driver kernels.py --problems x.csv", "write it as FILE.py:FUNCTION"),
        ("tune --driver gone.py:call --problems x.csv", "cannot find gone.py"),
        ("tune --driver kernels.py:call --problems x.csv", "cannot read x.csv"),
        ("tune --models kernels.py true", "cannot make the folder"),
        ("run --models gone true", "gone is not a folder"),
        ("run -- kernels.py", "try `python kernels.py`"),
    ],
)
def test_bad_input(cli, args, message):
    assert message in cli(*args.split()).refused()
