"""From a program's recorded calls to binaries, with no GPU, and from a bundle back to a live launch."""

import json
import shutil
import sys

import pytest

from kernelpick.jit.worker import Worker
from kernelpick.runtime.calls import read_calls
from support import run_python, without_gpu

SCRIPT = """
import sys

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import kernelpick as kp

ROWS = int(sys.argv[1]) if sys.argv[1:] else 8
DEVICE = "cpu" if triton.knobs.runtime.interpret else "cuda"


@triton.jit
def twice(values):
    return 2 * values


@kp.autotune([triton.Config({"BLOCK": block}, num_warps=1) for block in (32, 64)], key=["columns"])
@triton.heuristics({"EVEN": lambda args: args["columns"] % args["BLOCK"] == 0})
@triton.jit
def apply(x, out, bias, columns, strides, FN: tl.constexpr, TYPE: tl.constexpr,
          BLOCK: tl.constexpr, EVEN: tl.constexpr):
    row, at = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + row * strides[0] + at * strides[1], EVEN | (at < columns))
    tl.store(out + row * columns + at, FN(values).to(TYPE) + SHIFT, at < columns)


@triton.jit
def clear(out):
    tl.store(out + tl.arange(0, 8), 0)


SHIFT = tl.constexpr(1)
print("starting")
values = torch.rand(2)  # as a local of the kernel is called
for x in (torch.ones(ROWS, 96, device=DEVICE), torch.ones(96, ROWS, device=DEVICE).T) * 2:
    out = torch.empty(ROWS, 96, device=DEVICE)
    clear[(1,)](out)
    grid = lambda meta: (triton.cdiv(96, meta["BLOCK"]), ROWS)
    apply[grid](x, out, None, 96, x.stride(), twice, tl.float16)
    assert out.eq(3).all()
results = open(__file__ + ".results", "w")
results.write("kept")
results.close()
"""


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recorded")
    (script := folder / "script.py").write_text(SCRIPT)
    env = without_gpu(TRITON_INTERPRET="1", KERNELPICK_RECORD=str(folder / "calls"))
    done = run_python("-m", "kernelpick", "run", "--", sys.executable, script, env=env)
    assert done.code == 0, done.err
    return folder


def command(recorded, name, *more, calls=None):
    words = [name, *more, "--calls", calls or recorded / "calls", "--target", "gfx942", "--json"]
    done = run_python("-m", "kernelpick", *words, env=without_gpu())
    assert ("not the code" in done.err, (recorded / "script.py.results").read_text()) == (False, "kept")
    return done.json


def test_a_matrix_and_its_transpose_are_two_problems(recorded):
    assert len((recorded / "calls/script-apply.calls").read_text().splitlines()) == 2
    explained = command(recorded, "explain", f"{recorded}/script.py:apply")
    assert [(each["problem"]["x_layout"], each["to_measure"]) for each in explained] == [
        ("row_major", 2),
        ("axes_1_0", 2),
    ]


def test_compile_writes_each_calls_code_object(recorded, tmp_path):
    results = command(recorded, "compile", f"{recorded}/script.py:apply", "-o", tmp_path)
    for each in results:
        assert each["launches"][0]["grid"] == [-(-96 // each["winner"]["metadata"]["BLOCK"]), 8, 1]
    assert [(file.suffix, file.read_bytes()[:4]) for file in tmp_path.iterdir()] == [
        (".hsaco", b"\x7fELF")
    ] * 2


@pytest.mark.parametrize("measured", [False, True])
def test_a_live_launch_is_served_from_the_bundle_and_compiles_nothing(recorded, tmp_path, measured, cli):
    calls = shutil.copytree(recorded / "calls", tmp_path / "calls")
    if measured:  # on the target, so that the bundle holds winners in place of leaders
        lines = [*map(json.loads, (file := calls / "script-apply.calls").read_text().splitlines())]
        for line in lines:
            line["launched"] |= {"device": "recorder", "arch": "gfx942"}
        file.write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    built = command(recorded, "bundle", "-o", tmp_path / "bundle", calls=calls)
    assert built["binaries"] == (2 if measured else 2 * 2) + 1
    assert cli("cache", "verify", tmp_path / "bundle", "--calls", recorded / "calls").code == 0
    settings = {"KERNELPICK_BUNDLE": "bundle", "KERNELPICK_CACHE_DIR": "ours", "TRITON_CACHE_DIR": "theirs"}
    env = {name: str(tmp_path / folder) for name, folder in settings.items()}
    worker = Worker(env | {"TRITON_INTERPRET": "0", "KERNELPICK_NO_COMPILE": "1"})
    try:
        launches, miss = worker.call(
            "recording_driver:serve_script", str(recorded / "script.py"), measured, timeout=200
        )
    finally:
        worker.close()
    built = {file.name.partition(".")[0] for file in tmp_path.glob("theirs/*/*")}
    assert (launches, built) == (3, {"kernelpick_launcher"})
    assert "KERNELPICK_NO_COMPILE is set" in miss and "other sizes, layouts" in miss


def test_a_kernel_that_cannot_be_imported_is_named(recorded, tmp_path, cli):
    line = json.loads((recorded / "calls/script-apply.calls").read_text().splitlines()[0])
    (tmp_path / "gone.calls").write_text(
        json.dumps(line | {"engine": "gone:apply", "kernel": {"file": "gone.py"}})
    )
    said = cli("bundle", "--calls", tmp_path, "--target", "gfx942", "--count").err
    assert "leaving out gone:apply: gone.py does not exist" in said and "none of the recorded" in said


def test_compiling_a_kernel_asks_for_its_calls(front, cli, tmp_path):
    done = cli("compile", front.reference, "-p", "n=64", "--target", "gfx942", "-o", tmp_path / "out")
    assert done.code == 0 if front.is_engine else "KERNELPICK_RECORD=DIR" in done.refused()


def test_every_front_ends_record_gives_a_bundle_without_what_was_rejected(
    front, fastest, cli, tmp_path, monkeypatch
):
    front.write("writes nothing")
    monkeypatch.setenv("KERNELPICK_MODE", "measure")
    monkeypatch.setenv("KERNELPICK_RECORD", str(tmp_path / "calls"))
    with pytest.warns(UserWarning, match="rejecting"):
        assert front.launch(100)
    target = "gfx942" if front.device.type == "cpu" else "h100"
    words = [
        "bundle",
        front.reference,
        "--calls",
        tmp_path / "calls",
        "--target",
        target,
        "--count",
        "--json",
    ]
    assert cli(*words).json == {"binaries": 2}


def test_a_module_that_ran_as_main_is_found_under_its_own_name(tmp_path, cli, monkeypatch):
    package = tmp_path / "namespace" / "app"
    package.mkdir(parents=True)
    head, helper, rest = SCRIPT.split("@triton.jit", 2)
    helper, decorators = helper.split("@kp")
    (package / "helpers.py").write_text(f"import triton, triton.language as tl\n@triton.jit{helper}")
    (package / "train.py").write_text(f"{head}from .helpers import twice\n@kp{decorators}@triton.jit{rest}")
    monkeypatch.chdir(tmp_path)
    env = without_gpu(TRITON_INTERPRET="1", KERNELPICK_RECORD="calls", KERNELPICK_MODE="predict")
    assert run_python("-m", "namespace.app.train", env=env).code == 0
    explained = cli(
        "explain", package / "train.py:apply", "--calls", "calls", "--target", "gfx942", "--json"
    ).json
    assert {each["engine"] for each in explained} == {"namespace.app.train:apply"}


@pytest.mark.parametrize("damage", [{"kernel": None}, {"launched": {}}, {"grids": [3]}, {"args": 1}])
def test_a_damaged_line_costs_only_itself(recorded, tmp_path, damage):
    line = (recorded / "calls/script-apply.calls").read_text().splitlines()[0]
    (tmp_path / "a.calls").write_text(f"{json.dumps(json.loads(line) | damage)}\n{line}")
    with pytest.warns(UserWarning, match="line 1, which is damaged"):
        assert len(read_calls([tmp_path])["script:apply"]) == 1
