"""An engine with a Triton template and a FlyDSL one, which its priority favours."""

import runpy
from pathlib import Path

import pytest
import torch
from hip_stand_in.toy import SOURCE

from kernelpick.jit import backend
from kernelpick.runtime.engine import Engine
from kernelpick.variants.descriptors.build import load_engine
from kernelpick.variants.errors import KernelpickError
from support import id_of, run_python, without_gpu, write_toy

PICK = """
import json, sys
from pathlib import Path
from kernelpick.runtime.engine import Engine
from kernelpick.variants.descriptors.build import load_engine

if sys.argv[2] == "absent":
    sys.modules["flydsl"] = None
engine = Engine(load_engine(Path(sys.argv[1])))
picked, removed = engine.pick(n=512, target="gfx942"), engine.explain(n=512, target="gfx942").removed
imported = [name for name in ("flydsl", "triton") if sys.modules.get(name)]
print(json.dumps([picked.template.name, {rule: count for rule, count in removed.items() if count}, imported]))
"""


@pytest.fixture
def folder(tmp_path):
    template = {
        "version": "1.0",
        "id": id_of("fly"),
        "name": "fly",
        "kernel_source": SOURCE | {"source": "fly.py"},
        "priority": 1,
    }
    write_toy(tmp_path, kdp={"kernelDescriptors": [id_of("ukd"), template]})
    (tmp_path / "fly.py").write_text("import flydsl")
    return tmp_path


def test_with_flydsl_its_variants_compete_and_picking_imports_no_compiler(folder):
    pytest.importorskip("flydsl")
    assert run_python("-c", PICK, folder, "present", env=without_gpu()).json == ["fly", {}, []]


def test_without_flydsl_its_variants_drop_out(folder):
    removed = {"FlyDSL kernels need a supported FlyDSL (see `kernelpick doctor`)": 3}
    assert run_python("-c", PICK, folder, "absent", env=without_gpu()).json == ["toy", removed, []]


def test_with_another_release_of_flydsl_its_variants_drop_out(folder, tmp_path_factory):
    (site := tmp_path_factory.mktemp("site") / "flydsl").mkdir()
    (site / "__init__.py").write_text('__version__ = "0.3.1"')
    script = f"import sys; sys.path.insert(0, {str(site.parent)!r}){PICK}"
    removed = {"FlyDSL kernels need a supported FlyDSL (see `kernelpick doctor`)": 3}
    assert run_python("-c", script, folder, "present", env=without_gpu()).json == ["toy", removed, []]


@pytest.mark.parametrize(
    ("kind", "version", "needed"), [("triton", "3.5.1", "3.6 or later"), ("flydsl", "0.4.2", "0.5")]
)
def test_a_back_end_names_the_release_that_it_needs(monkeypatch, kind, version, needed):
    monkeypatch.setattr(backend, "compiler_versions", lambda: {kind: version})
    with pytest.raises(KernelpickError, match=f"needs {kind} {needed}, and this is {version}"):
        runpy.run_path(Path(backend.__file__).with_name(f"{kind}_backend") / "__init__.py")


@pytest.mark.skipif(torch.version.hip is not None, reason="FlyDSL runs here")
def test_off_amd_the_triton_variants_run(folder, device):
    engine, x = Engine(load_engine(folder)), torch.arange(512.0, device=device)
    assert engine.explain(n=512, target="h100").removed["FlyDSL kernels need an AMD GPU"] == 3
    assert torch.equal(engine(x), 2 * x)
