import os
import runpy
import sys
from pathlib import Path

import cc_once
import pytest
import torch
from hypothesis import settings

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    # Launches run in Triton's interpreter. Compiling is unaffected, since it happens in worker processes.
    os.environ["TRITON_INTERPRET"] = "1"

STARTUP = str(Path(__file__).with_name("startup"))
runpy.run_path(f"{STARTUP}/sitecustomize.py")
sys.path.append(STARTUP)  # for compile and device workers
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), STARTUP]))

settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("KERNELPICK_")]:
            patch.delenv(name)
        patch.setenv("KERNELPICK_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def _c_libraries_built_once(tmp_path_factory):
    own = tmp_path_factory.getbasetemp()
    shared = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", cc_once.install(tmp_path_factory.mktemp("bin"), shared / "libraries"))
        yield


@pytest.fixture(autouse=True)
def _own_models(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("KERNELPICK_MODEL_DIR", str(tmp_path_factory.mktemp("installed")))


@pytest.fixture
def device():
    return torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")


@pytest.fixture
def cli(capsys):
    """Runs a command in this process."""
    from kernelpick.cli import main
    from support import Ran

    def run(*args):
        with pytest.raises(SystemExit) as exit:
            main([str(arg) for arg in args])
        return Ran(exit.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def brief(monkeypatch):
    """A fraction of the usual training."""
    from kernelpick.heuristics.fitting import fit

    monkeypatch.setattr(fit, "TEACHER", fit.TEACHER._replace(networks=2, epochs=12, rows=15_000))
    monkeypatch.setattr(fit, "STUDENT", fit.STUDENT._replace(epochs=12, rows=15_000))


@pytest.fixture
def gemm(monkeypatch):
    """The shipped engine, which `kp.ops` share, with no plans and nothing left over from this test."""
    from kernelpick.runtime import registry

    engine = registry.engine("gemm")
    engine.configure()
    yield engine
    monkeypatch.undo()
    engine.configure()
