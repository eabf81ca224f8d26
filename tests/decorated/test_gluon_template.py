"""Gluon kernels under the decorators."""

from contextlib import closing, suppress

import gluon_templates
import pytest
import torch
from triton.experimental import gluon
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

import kernelpick as kp
from kernelpick.decorated import patch
from kernelpick.jit.fingerprint import fingerprint
from kernelpick.jit.worker import Worker

FILE = gluon_templates.__file__


@pytest.fixture
def calls(tmp_path, monkeypatch, device):
    """One call of each kernel, which the interpreter records although it cannot run it."""
    monkeypatch.setenv("KERNELPICK_RECORD", str(tmp_path / "calls"))
    monkeypatch.setenv("KERNELPICK_MODE", "predict")
    monkeypatch.setattr(Autotuner, "run", patch._run)
    for kernel in (gluon_templates.double._runner, vars(gluon_templates.height).get(patch._RUNNER)):
        kernel and kernel._reset()
    x = torch.zeros(1024, device=device)
    with suppress(kp.InputError):
        gluon_templates.launch_double(x, x)
    with suppress(kp.InputError):
        gluon_templates.launch_height(x.view(32, 32), x)
    monkeypatch.delenv("KERNELPICK_RECORD")
    monkeypatch.delenv("KERNELPICK_MODE")
    return tmp_path / "calls"


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs the interpreter")
def test_the_interpreter_says_that_it_cannot_run_them():
    with pytest.raises(
        kp.InputError, match="double is a Gluon kernel, which Triton's interpreter cannot run"
    ):
        gluon_templates.launch_double(torch.zeros(8), torch.zeros(8))

    @kp.template(key=[], enum={"BLOCK": [128]})
    def function(x, *, BLOCK):
        gluon_templates.double.fn[(1,)](x, x, len(x), BLOCK)

    with pytest.raises(RuntimeError, match="cannot run a Gluon kernel"):
        function(torch.zeros(8))


def test_explain_says_that_the_general_model_does_not_read_them(calls, cli):
    found = cli("explain", f"{FILE}:double", "--calls", calls, "--target", "gfx942", "--json").json
    assert (found["source"], found["to_measure"]) == ("prior", 2)
    assert found["unread"] == ["double: the general model does not read Gluon"]


@pytest.mark.parametrize(
    ("name", "target"), [("double", "gfx942"), ("double", "gfx950"), ("double", "h100"), ("height", "h100")]
)
def test_recorded_calls_compile_for_any_target(calls, cli, tmp_path, name, target):
    done = cli("compile", f"{FILE}:{name}", "--calls", calls, "--target", target, "-o", tmp_path / "out")
    assert done.code == 0, done.err
    assert [file.read_bytes()[:4] for file in (tmp_path / "out").iterdir()] == [b"\x7fELF"]


def test_a_first_call_times_every_variant_of_a_bundle_and_compiles_none(calls, cli, tmp_path):
    words = [f"{FILE}:double", "--calls", calls, "--target", "gfx942", "-o", tmp_path / "bundle", "--json"]
    assert cli("bundle", *words).json["binaries"] == 2
    settings = {"KERNELPICK_BUNDLE": "bundle", "KERNELPICK_CACHE_DIR": "ours", "TRITON_CACHE_DIR": "theirs"}
    env = {name: str(tmp_path / folder) for name, folder in settings.items()}
    with closing(Worker(env | {"TRITON_INTERPRET": "0", "KERNELPICK_NO_COMPILE": "1"})) as worker:
        assert worker.call("gluon_templates:first_calls", timeout=200) == (256, 2, 1)
    assert not [*tmp_path.glob("theirs/*/*.hsaco")]


def test_the_dialect_is_part_of_a_kernels_identity():
    def kernel(x):
        pass

    assert fingerprint(gluon.jit(kernel)) != fingerprint(JITFunction(kernel))


@pytest.mark.gpu
def test_on_a_gpu_it_is_tuned_and_right(device):
    x = torch.randn(100_001, device=device)
    gluon_templates.launch_double(x, out := torch.empty_like(x))
    assert torch.equal(out, 2 * x)
    assert len(gluon_templates.double.configs_timings) == 2
