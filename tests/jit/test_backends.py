"""What every back end must do. Each test runs on the toy engine, written once for each."""

import json
import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from hip_stand_in.toy import write_flydsl_toy

from kernelpick.jit.backend import CompileError, backend, lower
from kernelpick.jit.code_object import amdgpu_metadata
from kernelpick.jit.compiler import Compiler, cache_key
from kernelpick.variants.descriptors.build import load_engine
from kernelpick.variants.errors import InputError
from kernelpick.variants.problem import Layout
from kernelpick.variants.target import find_target
from support import launch, write_toy

GFX942 = find_target("gfx942")
# For each back end: a file, a text in it, and what replaces it.
EDITS = {
    "the kernel": {
        "triton": ("kernels.py", "times(values)", "times(values + 1)"),
        "flydsl": ("kernels.py", "= x[place]", "= x[place] + 1.0"),
    },
    "a helper": {
        "triton": ("helpers.py", "values * FACTOR", "values + FACTOR"),
        "flydsl": ("helpers.py", "value * factor", "value + factor"),
    },
    "a helper's global": {
        "triton": ("helpers.py", "constexpr(2)", "constexpr(3)"),
        "flydsl": ("helpers.py", "SHIFT = 0.0", "SHIFT = 3.0"),
    },
    "another module's constant": {
        "triton": ("helpers.py", "constexpr(0)", "constexpr(5)"),
        "flydsl": ("helpers.py", "SPARE = 512", "SPARE = 256"),
    },
}


class Toy:
    def __init__(self, kind, folder):
        self.kind, self.folder = kind, folder
        self.write()

    def write(self, **changes):
        """`changes` are merged into the launch."""
        if self.kind == "triton":
            write_toy(self.folder, udd={"launches": [launch(**changes)]})
        else:
            write_flydsl_toy(self.folder, **changes)
            self.edit("kernels.py", "smem=512", "smem=helpers.SPARE")
            self.edit("helpers.py", "\nSHIFT", "\nSPARE = 512\nSHIFT")

    def edit(self, file, old, new):
        text = (self.folder / file).read_text()
        assert old in text
        (self.folder / file).write_text(text.replace(old, new))

    def make_new(self, number):
        """Gives it a binary that no other test has compiled."""
        file, old, new = EDITS["a helper's global"][self.kind]
        self.edit(file, old, new.replace("3", str(number)))

    def ids(self):
        return [variant.id for variant in load_engine(self.folder).expand({})]

    def request(self, target=GFX942, layouts=None):
        engine = load_engine(self.folder)
        problem = engine.signature.problem({"n": 1000}, layouts)
        return lower(engine, engine.find({"block": 128}, {}), problem, target).steps[0].request


@pytest.fixture(params=["triton", "flydsl"])
def toy(request, tmp_path):
    pytest.importorskip(request.param)
    return Toy(request.param, tmp_path / "toy")


@pytest.mark.parametrize("arch", ["gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201"])
def test_it_compiles_for_every_gfx_arch(compiler, toy, arch):
    target = find_target(arch)
    binary = compiler.get(toy.request(target), target).binary
    metadata = amdgpu_metadata(binary.code)
    (kernel,) = metadata["amdhsa.kernels"]
    assert metadata["amdhsa.target"].endswith(arch)
    assert (kernel[".name"], kernel[".wavefront_size"]) == (binary.name, target.warp_size)
    assert (binary.suffix, binary.spills, binary.threads) == ("hsaco", 0, kernel[".max_flat_workgroup_size"])
    assert 2 < binary.registers < 32


def test_a_stored_binary_needs_neither_a_compiler_nor_pickle(compiler, toy, monkeypatch):
    binary = compiler.get(toy.request(), GFX942).binary
    monkeypatch.delattr(Compiler, "_compile")
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.delattr(pickle, name)
    again = Compiler(compiler.cache, timeout=120).get(toy.request(), GFX942)
    assert (again.cached, again.binary) == (True, binary)
    assert json.loads(binary.loader)


@pytest.mark.parametrize("what", EDITS)
def test_an_edit_gives_a_new_binary_and_keeps_the_ids(compiler, toy, what):
    before, ids = compiler.get(toy.request(), GFX942).binary, toy.ids()
    toy.edit(*EDITS[what][toy.kind])
    after = compiler.get(toy.request(), GFX942)
    assert not after.cached
    assert (after.binary.code, after.binary.facts) != (before.code, before.facts)
    assert toy.ids() == ids


def test_a_comment_or_a_move_keeps_the_key(toy, tmp_path):
    moved = Toy(toy.kind, tmp_path / "moved")
    moved.edit("kernels.py", "from . import", "# a remark\n\nfrom . import")
    assert cache_key(moved.request()) == cache_key(toy.request())


def test_the_arch_the_alignment_and_the_compiler_are_in_the_key(toy, monkeypatch):
    misaligned = {"x": Layout.contiguous("fp32", (1000,))._replace(aligned=False)}
    requests = toy.request(), toy.request(find_target("gfx90a")), toy.request(layouts=misaligned)
    keys = set(map(cache_key, requests))
    monkeypatch.setattr(backend(toy.kind), "build", lambda: "9.9")
    assert len({*keys, cache_key(requests[0])}) == 4


def test_threads_compile_a_binary_once(compiler, toy):
    toy.make_new(77)
    request = toy.request()
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: compiler.get(request, GFX942), range(4)))
    assert sorted(result.cached for result in results) == [False, True, True, True]


def test_a_refusal_is_remembered_on_disk(compiler, toy, monkeypatch):
    toy.edit("helpers.py", "return", "return undefined +")
    with pytest.raises(CompileError, match="undefined"):
        compiler.get(toy.request(), GFX942)
    monkeypatch.delattr(Compiler, "_compile")
    with pytest.raises(CompileError, match="undefined"):
        Compiler(compiler.cache, timeout=120).get(toy.request(), GFX942)


def test_a_time_out_is_not_remembered_on_disk(compiler, toy):
    toy.make_new(78)
    with pytest.raises(CompileError, match=r"no answer within 0\.001 s"):
        Compiler(compiler.cache, timeout=0.001).get(toy.request(), GFX942)
    assert not compiler.get(toy.request(), GFX942).cached


def test_what_does_not_fit_is_rejected(compiler, toy):
    with pytest.raises(CompileError, match=r"needs \d+ threads; .* has 32"):
        compiler.get(toy.request(), replace(GFX942, max_threads=32))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"options": {"num_wraps": 2}}, "did you mean 'num_warps'"),
        ({"constants": {}}, "needs 'BLOCK'"),
        ({"constants": {"BLOK": 32}}, "did you mean 'BLOCK'"),
    ],
)
def test_wiring_faults(toy, changes, words):
    toy.write(**changes)
    with pytest.raises(InputError, match=words):
        toy.request()
