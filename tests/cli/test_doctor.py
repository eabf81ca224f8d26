import json
import shutil
import sys

import pytest

from kernelpick.cache import Cache
from kernelpick.cli import doctor
from kernelpick.cli.doctor import Probe
from kernelpick.jit.backend import compiler_versions
from kernelpick.runtime import registry
from kernelpick.runtime.models import installed_path, shipped_path
from support import run_python, without_gpu, write_toy

MI300X = {"name": "AMD Instinct MI300X", "arch": "gfx942", "product": "mi300x", "cu_count": 304}
H100 = {"name": "NVIDIA H100", "arch": "sm_90", "product": "h100", "cu_count": 132}


@pytest.fixture
def probes(monkeypatch):
    """What the children would report, for a sound machine with an MI300X."""
    found = {
        "torch": Probe({"version": "2.11.0", "build": "ROCm", "gpu": MI300X}),
        "triton": Probe({"version": "3.8.0"}),
        "flydsl": Probe(),
    }
    monkeypatch.setattr(doctor, "probe", found.get)
    return found


def about(topic, ran):
    return [each for each in json.loads(ran.out)["findings"] if each["topic"] == topic]


def install(folder, name, version, package):
    info = folder / f"{name.replace('-', '_')}-{version}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    (info / "RECORD").write_text(f"{package}/__init__.py,,\n")


def test_a_machine_with_no_gpu_is_sound_and_is_left_as_it_was(tmp_path):
    env = without_gpu(KERNELPICK_CACHE_DIR=str(tmp_path / "cache"), HOME=str(tmp_path), TMPDIR=str(tmp_path))
    ran = run_python("-m", "kernelpick", "doctor", "--json", env=env)
    assert ran.json["ok"]
    assert [each["status"] for each in about("gpu", ran)] == ["note"]
    assert about("triton", ran)[0]["found"].startswith(compiler_versions()["triton"])
    assert all(each["advice"] for each in ran.json["findings"] if each["status"] != "ok")
    assert list(tmp_path.iterdir()) == []


def test_it_survives_a_torch_that_exits_and_a_triton_that_raises(tmp_path):
    (tmp_path / "torch.py").write_text("import os; os._exit(9)")
    (tmp_path / "triton.py").write_text("raise ImportError('libtriton.so is missing')")
    ran = run_python("-m", "kernelpick", "doctor", "--json", env=without_gpu(PYTHONPATH=str(tmp_path)))
    assert (ran.code, len(ran.err.splitlines())) == (1, 1)
    assert "exit status 9" in about("torch", ran)[0]["found"]
    assert "libtriton.so is missing" in about("triton", ran)[0]["found"]
    assert about("cache", ran)[0]["status"] == "ok"


def test_the_text_names_the_gpu_and_what_to_do(cli, probes):
    ran = cli("doctor")
    assert ran.code == 0
    assert "AMD Instinct MI300X (gfx942, 304 compute units)" in ran.out
    assert "no model for gfx942" in ran.out and "-> run `kernelpick sweep gemm`" in ran.out


@pytest.mark.parametrize(
    ("version", "status"), [("3.5.1", "problem"), ("3.9.0+git1a2b", "ok"), ("3.10.0", "note")]
)
def test_tritons_version(version, status):
    assert next(doctor.check_triton(Probe({"version": version}))).status == status


def test_two_distributions_that_provide_triton(cli, probes, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    install(tmp_path, "triton", "3.8.0", "triton")
    install(tmp_path, "pytorch-triton-rocm", "3.6.0", "triton")
    ran = cli("doctor", "--json")
    assert ran.code == 1
    assert about("triton", ran)[1]["advice"].startswith("pip uninstall pytorch-triton-rocm triton;")


@pytest.mark.parametrize(
    ("triton", "numpy", "interpret", "gaps"),
    [
        ("3.6.0", "2.4.0", "0", ["note"]),
        ("3.6.0", "2.4.0", "1", ["problem"]),
        ("3.6.0", "2.3.5", "1", []),
        ("3.8.0", "2.4.0", "1", []),
    ],
)
def test_the_interpreter_beside_a_new_numpy(triton, numpy, interpret, gaps, tmp_path, monkeypatch):
    install(tmp_path, "numpy", numpy, "numpy")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("TRITON_INTERPRET", interpret)
    assert [each.status for each in doctor.check_triton(Probe({"version": triton}))] == ["ok", *gaps]


def test_only_a_gpu_needs_the_c_compiler(cli, probes, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", str(tmp_path / "absent"))
    assert cli("doctor").code == 1
    probes["torch"] = Probe({"version": "2.11.0", "build": "the CPU"})
    assert about("c compiler", cli("doctor", "--json"))[0]["status"] == "note"


def test_a_bad_setting_is_a_problem(cli, probes, monkeypatch):
    monkeypatch.setenv("KERNELPICK_MAX_WORKSPACE", "lots")
    ran = cli("doctor", "--json")
    assert ran.code == 1
    assert "KERNELPICK_MAX_WORKSPACE" in about("settings", ran)[0]["found"]


def test_a_sound_a_damaged_and_an_unwritable_cache(tmp_path, monkeypatch):
    def found(folder):
        monkeypatch.setenv("KERNELPICK_CACHE_DIR", str(folder))
        before = sorted(tmp_path.rglob("*"))
        (finding,) = doctor.check_cache()
        assert sorted(tmp_path.rglob("*")) == before
        return finding.found

    Cache(tmp_path / "sound").put("key", b"value")
    assert "can be read and written" in found(tmp_path / "sound")
    database = Cache(tmp_path / "damaged").folder / "cache.db"
    database.parent.mkdir(parents=True)
    database.write_bytes(b"not a database" * 100)
    assert "cannot be read" in found(tmp_path / "damaged")
    assert "cannot be written" in found(database / "below a file")


def test_models_that_are_present_borrowed_stale_or_damaged(monkeypatch):
    def found(gpu):
        return next(each.found for each in doctor.check_models(gpu) if each.topic == "gemm")

    monkeypatch.setattr("kernelpick.runtime.models.compiler_versions", dict)
    assert found(H100) == "the shipped model for sm_90 is present, from h100"
    assert "borrowed from h100" in found(H100 | {"cu_count": 114})
    monkeypatch.setattr("kernelpick.runtime.models.compiler_versions", lambda: {"triton": "9.9"})
    assert "stale" in found(H100)
    engine = registry.engine("gemm")._spec
    copy = shutil.copytree(shipped_path(engine, "sm_90"), installed_path(engine, "sm_90"))
    (copy / "ranker.npz").write_bytes(b"")
    assert found(H100).startswith("the installed model for sm_90 is damaged")


def test_a_functions_model_is_checked_unless_torch_is_broken(cli, probes):
    installed_path("kernelpick:moe", "gfx942").mkdir(parents=True)
    assert "is damaged" in about("moe", cli("doctor", "--json"))[0]["found"]
    probes["torch"] = Probe(absence="installed, but broken")
    assert not any("damaged" in each["found"] for each in about("moe", cli("doctor", "--json")))


def test_the_linker_is_rocms_or_else_tritons(tmp_path, monkeypatch):
    pytest.importorskip("flydsl")
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    assert doctor.facts_here("flydsl")["linker"] == "Triton's"
    for folder in ("llvm/bin", "amdgcn/bitcode"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "llvm/bin/ld.lld").touch()
    assert doctor.facts_here("flydsl")["linker"] == f"ROCm's, in {tmp_path}"


def test_no_linker_is_a_note():
    findings = doctor.check_flydsl(Probe({"version": "0.5.0", "linker": None}))
    assert [(each.topic, each.status) for each in findings] == [("flydsl", "ok"), ("linker", "note")]


def test_another_flydsl_is_a_note_whose_advice_keeps_it():
    (finding,) = doctor.check_flydsl(Probe({"version": "0.3.1"}))
    assert (finding.status, "set aside" in finding.found) == ("note", True)
    assert "in another environment" in finding.advice


def test_a_gpu_that_sweeps_leave_out_is_a_note():
    _, note, *_ = doctor.check_gpu(Probe({"gpu": MI300X, "left_out": [(1, "it has the same UUID as GPU 0")]}))
    assert (note.status, note.found) == ("note", "sweeps leave out GPU 1: it has the same UUID as GPU 0")


def test_a_bundle_that_cannot_be_opened_is_a_problem_if_compiling_is_forbidden(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELPICK_BUNDLE", str(tmp_path))
    for forbidden, status in {"0": "note", "1": "problem"}.items():
        monkeypatch.setenv("KERNELPICK_NO_COMPILE", forbidden)
        (finding,) = doctor.check_bundles()
        assert (finding.status, "is not a bundle" in finding.found) == (status, True)


def test_other_engines_are_listed_and_a_broken_one_is_a_note(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELPICK_PACK_PATH", f"{write_toy(tmp_path / 'toy')}:{tmp_path / 'absent'}")
    found = [each for each in doctor.check_packs() if str(tmp_path) in each.found]
    assert [(each.status, each.found.startswith("test:scale")) for each in found] == [
        ("ok", True),
        ("note", False),
    ]
