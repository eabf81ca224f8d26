import json
from ctypes.util import find_library
from pathlib import Path

import pytest
import torch
from hip_stand_in.toy import ARGS, HELPERS, KERNELS, write_flydsl_toy

from kernelpick.cache import Cache
from kernelpick.jit.backend import CompileError, backend, lower
from kernelpick.jit.code_object import amdgpu_metadata
from kernelpick.jit.compiler import Compiler, cache_key
from kernelpick.variants.descriptors.build import load_engine
from kernelpick.variants.errors import InputError, KernelpickError
from kernelpick.variants.problem import Layout
from kernelpick.variants.target import find_target

pytest.importorskip("flydsl")

GFX942 = find_target("gfx942")


def request_of(folder, n=1000, layouts=None, target=GFX942):
    engine = load_engine(folder)
    problem = engine.signature.problem({"n": n}, layouts)
    return lower(engine, engine.find({"block": 128}, {}), problem, target).steps[0].request


def computing(expression):
    return f"import flydsl.expr as fx\n{HELPERS.replace('value * factor', expression)}"


def test_static_and_dynamic_lds_are_added_up(compiler, tmp_path):
    assert compiler.get(request_of(write_flydsl_toy(tmp_path)), GFX942).binary.shared_bytes == 128 * 4 + 512


def test_the_environment_neither_picks_the_arch_nor_gets_pickles(tmp_path, monkeypatch):
    settings = {"ARCH": "gfx90a", "COMPILE_ONLY": "1", "FLYDSL_RUNTIME_CACHE_DIR": str(tmp_path / "theirs")}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    request = request_of(write_flydsl_toy(tmp_path / "toy", helpers=computing("fx.math.sin(value)")))
    binary = Compiler(Cache(tmp_path / "ours"), timeout=120).get(request, GFX942).binary
    assert amdgpu_metadata(binary.code)["amdhsa.target"].endswith("gfx942")
    assert json.loads(binary.loader)["artifact"]["entry"] == "scale"
    assert not (tmp_path / "theirs").exists()


def test_an_installed_rocm_is_preferred_and_its_linkers_fault_is_not_remembered(tmp_path, monkeypatch):
    request = request_of(write_flydsl_toy(tmp_path / "toy"))
    before, linker = cache_key(request), tmp_path / "rocm/llvm/bin/ld.lld"
    (tmp_path / "rocm/amdgcn/bitcode").mkdir(parents=True)
    linker.parent.mkdir(parents=True)
    linker.write_text("#!/bin/sh\necho no room >&2; exit 1\n")
    linker.chmod(0o700)
    monkeypatch.setenv("ROCM_PATH", str(tmp_path / "rocm"))
    assert cache_key(request) != before
    cache = Cache(tmp_path / "ours")
    with pytest.raises(CompileError, match="the linker failed: no room"):
        Compiler(cache, timeout=120).get(request, GFX942)
    assert cache.get(cache_key(request)) is None


def test_what_the_key_holds(tmp_path):
    def key(name, n=1000, layouts=None, **changes):
        return cache_key(request_of(write_flydsl_toy(tmp_path / name, **changes), n, layouts))

    assert key("a") == key("b", n=777, kernels="# a remark\n\n" + KERNELS, options={"num_warps": 2})
    keys = [
        key("a"),
        key("d", kernels=KERNELS.replace("smem=512", "smem=256")),
        key("f", constants={"BLOCK": 64}),
        key("g", options={"waves_per_eu": 2}),
        key("h", layouts={"x": Layout.contiguous("fp32", (1000,))._replace(aligned=False)}),
    ]
    assert len(set(keys)) == len(keys)


def test_an_option_does_not_stick(compiler, tmp_path):
    folder = write_flydsl_toy(tmp_path, helpers=computing("value / factor"))
    plain = request_of(folder)
    hinted = plain._replace(spec=plain.spec.replace("{}", '{"fast_fp_math":true}'))
    assert compiler.get(hinted, GFX942).binary.code != compiler.get(plain, GFX942).binary.code


ABORTS = """
from flydsl._mlir.dialects import llvm


def times(value, factor):
    llvm.call_intrinsic(None, "llvm.amdgcn.s.wait.event.export.ready", [], [], [])  # RDNA only
    return value
"""
LINKS = """
from flydsl.compiler.kernel_function import CompilationContext


def times(value, factor):
    CompilationContext.get_current().add_link_lib("theirs.bc")
    return value
"""


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"helpers": computing("fx.math.tanh(value)")}, "error: .*no libcall available for ftanh"),
        ({"helpers": ABORTS}, "SIGABRT: LLVM ERROR: Cannot select"),
        ({"helpers": LINKS}, "links a library"),
        ({"kernels": KERNELS.replace(", stream=stream", "")}, "would not run on the caller's stream"),
        ({"kernels": KERNELS.replace("smem=512", "smem=n")}, "must be known when compiling"),
    ],
)
def test_a_failure_is_recorded(compiler, tmp_path, monkeypatch, changes, words):
    request = request_of(write_flydsl_toy(tmp_path, **changes))
    with pytest.raises(CompileError, match=words):
        compiler.get(request, GFX942)
    monkeypatch.delattr(Compiler, "_compile")
    with pytest.raises(CompileError, match=words):
        Compiler(compiler.cache, timeout=120).get(request, GFX942)


def test_a_block_that_is_too_large_is_rejected(compiler, tmp_path):
    with pytest.raises(CompileError, match="needs 2,048 threads"):
        compiler.get(request_of(write_flydsl_toy(tmp_path, constants={"BLOCK": 2048})), GFX942)


@pytest.mark.skipif(
    bool(torch.version.hip or find_library("amdhip64") or Path("/opt/rocm").exists()),
    reason="HIP is installed",
)
def test_loading_without_hip_is_an_error_and_not_an_abort(compiler, tmp_path):
    request = request_of(write_flydsl_toy(tmp_path))
    with pytest.raises(KernelpickError, match="libamdhip64"):
        backend("flydsl").load(compiler.get(request, GFX942).binary)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"options": {"waves_per_ue": 2}}, "did you mean 'waves_per_eu'"),
        ({"options": {"kpack": 2}}, "FlyDSL has no option 'kpack'"),
        ({"args": ARGS | {"n": 2**31}}, "n is 2147483648, which does not fit fx.Int32"),
        ({"args": ARGS | {"n": "x"}}, "n is the tensor x, which does not fit fx.Int32"),
        ({"args": ARGS | {"x": 1}}, "x is 1, which does not fit fx.Tensor"),
        ({"args": ARGS | {"n": None}}, "n is null"),
        (
            {
                "args": {"out": "out", "n": "n", "factor": 2.0},
                "tensor_descriptors": {"x": {"tensor": "x", "block": [32]}},
            },
            "x is a tensor descriptor",
        ),
        ({"kernels": KERNELS.replace("fx.Constexpr[int]", "fx.Int32")}, "annotate it as fx.Constexpr"),
        ({"kernels": KERNELS.replace("def scale(", "def scales(")}, "no @flyc.jit function 'scale'"),
    ],
)
def test_wiring_faults(tmp_path, changes, words):
    with pytest.raises(InputError, match=words):
        request_of(write_flydsl_toy(tmp_path, **changes))
