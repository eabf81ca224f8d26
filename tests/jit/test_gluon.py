"""Gluon kernels in descriptors."""

import json

import pytest
import torch
from gluon_toy import write_gluon_toy
from triton.experimental.gluon import language as gl

from kernelpick.heuristics.pick.selector import PickOptions
from kernelpick.jit.backend import lower
from kernelpick.jit.code_object import amdgpu_metadata
from kernelpick.jit.triton_backend.arguments import decode, encode
from kernelpick.runtime.engine import Engine
from kernelpick.variants.descriptors.build import load_engine
from kernelpick.variants.errors import InputError, NoVariantError
from kernelpick.variants.target import find_target
from support import id_of

interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="needs the interpreter")


@pytest.fixture
def engine(tmp_path):
    return Engine(load_engine(write_gluon_toy(tmp_path)))


def built(engine, arch, **knobs):
    problem = engine._spec.signature.problem({"n": 4096})
    build = engine._case(problem, find_target(arch), PickOptions(knobs=knobs)).build()
    assert not build.passed_over
    return build.program.steps[0].request, build.binaries[0].binary


@pytest.mark.parametrize(("arch", "lanes"), [("gfx942", 64), ("gfx950", 64), ("sm_90", 32)])
def test_a_layout_follows_the_fields_and_compiles_to_a_code_object(engine, arch, lanes):
    request, binary = built(engine, arch, pack="scale", block=128)
    assert decode(json.loads(request.spec)["params"][-1][1]) == gl.BlockedLayout([4], [lanes], [1], [0])
    assert (binary.code[:4], binary.name, binary.threads) == (b"\x7fELF", "scale", lanes)
    assert arch == "sm_90" or arch in amdgpu_metadata(binary.code)["amdhsa.target"]


def test_a_descriptor_gets_the_widest_swizzle_that_its_block_allows(engine):
    _, binary = built(engine, "sm_90", pack="by_tma", block=64)
    forms = json.loads(binary.loader)["metadata"]["tensordesc_meta"]
    assert [(each["swizzle"], each["block_size"]) for each in forms] == [(3, [16, 32])] * 2  # 128 bytes
    with pytest.raises(InputError, match="Gluon's tensor descriptors need sm_90 or later, not gfx942"):
        built(engine, "gfx942", pack="by_tma")


def test_the_kind_must_be_the_kernels_own(tmp_path, cli):
    assert cli("validate", write_gluon_toy(tmp_path / "right")).code == 0
    spec = load_engine(write_gluon_toy(tmp_path / "wrong", kind="triton"))
    message = "scale is a @gluon.jit function; its 'kind' is 'gluon'"
    assert message in "".join(cli("validate", tmp_path / "wrong")[1:])
    variant = Engine(spec).pick(n=64, target="h100", knobs={"pack": "scale"})
    with pytest.raises(InputError, match=message):
        lower(spec, variant, spec.signature.problem({"n": 64}), find_target("h100"))


def test_one_catalog_holds_all_three_languages_and_a_knob_chooses(tmp_path):
    pytest.importorskip("flydsl")
    source = {"kind": "flydsl", "source": "fly.py", "entry": "scale"}
    pack = json.loads((write_gluon_toy(tmp_path) / "toy.kdp.json").read_text())
    pack["kernelDescriptors"] = [
        {"version": "1.0", "id": id_of("fly"), "name": "fly", "kernel_source": source}
    ]
    (tmp_path / "fly.kdp.json").write_text(json.dumps(pack | {"id": id_of("fly.kdp"), "name": "fly"}))
    (tmp_path / "fly.py").touch()
    engine, languages = Engine(load_engine(tmp_path)), ["triton", "gluon", "flydsl"]
    picked = [engine.pick(n=512, target="gfx942", knobs={"backend": each}) for each in languages]
    assert [each.template.sources[None].language for each in picked] == languages


@interpreted
def test_the_interpreter_runs_the_triton_variants_and_says_why_not_the_others(engine):
    x = torch.arange(512.0)
    assert engine.pick(x).template.name != "toy"
    assert engine.plan(x).variant.template.name == "toy"
    assert torch.equal(engine(x), 2 * x)
    with pytest.raises(NoVariantError, match="Gluon kernels need a GPU"):
        engine.plan(x, knobs={"backend": "gluon"})


@pytest.mark.gpu
@pytest.mark.parametrize("pack", ["scale", "by_tma"])
def test_on_a_gpu_they_are_right(engine, device, pack):
    if pack == "by_tma" and (torch.version.hip or torch.cuda.get_device_capability() < (9, 0)):
        pytest.skip("needs TMA")
    engine.configure(knobs={"pack": pack, "block": 64})
    for n in (4096, 4128, 4160, 8224):
        x = torch.randn(n, device=device)
        assert torch.equal(engine(x), 2 * x)


def test_layouts_survive_json():
    mma = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16])
    mfma = gl.amd.AMDMFMALayout(3, [32, 32, 8], True, [2, 2])
    for layout in (gl.SliceLayout(1, gl.DotOperandLayout(0, mma, 2)), mfma, gl.NVMMASharedLayout(64, 16)):
        assert decode(json.loads(json.dumps(encode(layout)))) == layout
    with pytest.raises(InputError, match="no Gluon Gone like the recorded one"):
        decode({"gluon": [".language:Gone", {}]})
