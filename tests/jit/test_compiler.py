from contextlib import closing
from dataclasses import replace

import pytest

import kernelpick as kp
from kernelpick.heuristics.pick.selector import PickOptions
from kernelpick.jit.backend import CompileError, backend, lower
from kernelpick.jit.code_object import amdgpu_metadata
from kernelpick.jit.compiler import Compiler, cache_key, pack_request
from kernelpick.jit.worker import Worker
from kernelpick.runtime.compiling import default_compiler
from kernelpick.runtime.registry import shipped
from kernelpick.variants.descriptors.build import load_engine
from kernelpick.variants.errors import InputError
from kernelpick.variants.problem import Layout
from kernelpick.variants.target import find_target
from support import HELPERS, KERNELS, launch, write_toy

GFX942 = find_target("gfx942")
GEMM = load_engine(shipped()["gemm"])
TILE = {"block_m": 64, "block_n": 64, "block_k": 64, "num_warps": 4, "num_stages": 2}


def toy_request(folder, n=64, layouts=None, target=GFX942):
    engine = load_engine(folder)
    problem = engine.signature.problem({"n": n}, layouts)
    return lower(engine, engine.expand({})[0], problem, target).steps[0].request


def gemm_requests(target=GFX942, tile=TILE, **sizes):
    problem = GEMM.signature.problem({"m": 64, "n": 4096, "k": 4096, "dtype": "bf16"} | sizes)
    return [step.request for step in lower(GEMM, GEMM.find(tile, {}), problem, target).steps]


@pytest.mark.parametrize("arch", ["gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201", "sm_80", "sm_90"])
def test_gemm_compiles_for_every_arch(compiler, arch):
    target = find_target(arch)
    binary = compiler.get(*gemm_requests(target), target).binary
    assert binary.code[:4] == b"\x7fELF"
    assert 8192 <= binary.shared_bytes <= 65536
    assert (binary.spills, binary.threads) == (0, 4 * target.warp_size)
    assert 16 < binary.registers <= 256
    if target.vendor == "amd":
        metadata = amdgpu_metadata(binary.code)
        assert metadata["amdhsa.target"].endswith(arch)
        assert metadata["amdhsa.kernels"][0][".name"] == "gemm"


def test_a_worker_compiles_without_importing_torch(tmp_path):
    with closing(Worker({"TRITON_INTERPRET": "0"})) as worker:
        request = pack_request(toy_request(write_toy(tmp_path), target=find_target("h100")))
        assert worker.call("kernelpick.jit.compiler:compile_here", request, timeout=120)["code"]
        assert worker.call("builtins:eval", "'torch' in __import__('sys').modules", timeout=60) is False


def test_batch_size_and_split_count_need_no_new_binary():
    assert gemm_requests(m=1) == gemm_requests(m=15) == gemm_requests(m=16)
    two, four = (gemm_requests(tile=TILE | {"split_k": count}) for count in (2, 4))
    assert two[0] == four[0]


def test_specialisation_is_part_of_the_key(tmp_path):
    folder, layout = write_toy(tmp_path), Layout.contiguous("fp32", (64,))
    requests = [
        toy_request(folder),
        toy_request(folder, n=65),
        toy_request(folder, n=1),
        toy_request(folder, n=2**31),
        toy_request(folder, layouts={"x": layout._replace(aligned=False)}),
        toy_request(folder, layouts={"x": layout._replace(small=False)}),
        toy_request(folder, target=find_target("gfx90a")),
    ]
    assert len(set(map(cache_key, requests))) == len(requests)
    assert cache_key(toy_request(folder, n=4096)) == cache_key(requests[0])


def test_the_compilers_figure_rejects_what_does_not_fit(compiler):
    with pytest.raises(CompileError, match=r"needs [\d,]+ bytes of shared memory; .* has 4,096"):
        compiler.get(*gemm_requests(), replace(GFX942, lds_size=4096))


def test_a_gpu_with_less_shared_memory_gets_a_pick_that_fits_and_remembers_what_does_not(monkeypatch):
    engine = kp.engine("gemm")
    target = replace(find_target("a100"), arch="sm_89", product="l40s", lds_size=101_376, lds_per_cu=102_400)
    problem = GEMM.signature.problem({"m": 4096, "n": 4096, "k": 4096, "dtype": "bf16"})
    built = engine._case(problem, target, PickOptions()).build()
    assert (built.passed_over, built.binaries[0].binary.shared_bytes <= 101_376) == ([], True)
    wide = {"block_m": 64, "block_n": 128, "block_k": 128, "num_stages": 4, "split_k": 1}
    ranked = engine._resolver(target).selector().candidates(problem, PickOptions())
    large = next(each for each in ranked if wide.items() <= each.metadata.items())
    options = PickOptions(ranker=lambda problem, variants: [large, built.program.variant])
    for _ in range(2):
        program, _, ((passed_over, reason),) = engine._case(problem, target, options).build()
        assert (program.variant, passed_over) == (built.program.variant, large)
        assert "bytes of shared memory; sm_89 (l40s) has 101,376" in str(reason)
        monkeypatch.setattr(Compiler, "_compile", None)
        default_compiler()._known.clear()  # as in another process


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"udd": {"launches": [launch(options={"maxnreg": 64})]}}, "gfx942 has no option 'maxnreg'"),
        ({"kernels": KERNELS.replace("def scale", "def scales")}, "no Triton kernel 'scale'"),
        ({"kernels": KERNELS.replace("from . import", "import")}, r"write `from \.helpers import"),
        ({"kernels": "def ("}, "SyntaxError"),
    ],
)
def test_wiring_faults(tmp_path, changes, words):
    with pytest.raises(InputError, match=words):
        toy_request(write_toy(tmp_path, **changes))


def test_triton_heuristics_are_honoured(tmp_path):
    wrapper = '@triton.heuristics({"BLOCK": lambda args: triton.next_power_of_2(args["x"].shape[0])})\n'
    kernels = KERNELS.replace("@triton.jit", wrapper + "@triton.jit")
    request = toy_request(
        write_toy(tmp_path, kernels=kernels, udd={"launches": [launch(constants={})]}), n=100
    )
    assert '["constexpr",128]' in request.spec


@pytest.mark.parametrize(
    ("use", "helper"),
    [
        ("alias: tl.constexpr = helpers; shift = alias.S", "S = 3"),
        ("shift = getattr(helpers, 'S')", "S = 3"),
        ("shift = helpers.f()", "import functools\n@functools.cache\ndef f(): return 3"),
        ("shift = helpers.C().f()", "class C:\n    @staticmethod\n    def f(): return 3"),
        ("shift = helpers.c.f()", "class C:\n    def f(self): return self.s\nc = C(); c.s = 3"),
    ],
)
def test_a_helper_counts_however_it_is_reached(tmp_path, use, helper):
    kernels = KERNELS.replace("    offsets =", f"    {use}\n    offsets =")
    keys = [
        cache_key(toy_request(write_toy(tmp_path / name, kernels=kernels, helpers=HELPERS + text)))
        for name, text in {"a": helper, "b": helper, "c": helper.replace("3", "5")}.items()
    ]
    assert keys[0] == keys[1] != keys[2]


def test_a_setting_changed_on_the_way_reaches_both_the_key_and_the_compiler(compiler, tmp_path, monkeypatch):
    request = toy_request(write_toy(tmp_path))
    with_lines = compiler.get(request, GFX942).binary.code
    monkeypatch.setenv("TRITON_DISABLE_LINE_INFO", "1")
    without = compiler.get(toy_request(tmp_path), GFX942)
    assert not without.cached
    assert b"kernels.py" in with_lines
    assert b"kernels.py" not in without.binary.code


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("AMDGCN_SCALARIZE_PACKED_FOPS", True),
        ("AMDGCN_ANALYZE_SMALL_TENSOR_RANGE", True),
        ("TRITON_PTXAS_BLACKWELL_PATH", True),
        ("TRITON_ALLOW_NON_CONSTEXPR_GLOBALS", True),
        ("TRITON_LIBCUDA_PATH", False),
        ("TRITON_KERNEL_DUMP", False),
    ],
)
def test_the_key_has_settings_that_tritons_own_lacks(monkeypatch, name, counts):
    before = backend("triton").build()
    monkeypatch.setenv(name, "1")
    assert (backend("triton").build() != before) == counts


def test_heuristics_see_a_tensors_alignment(tmp_path):
    wrapper = (
        '@triton.heuristics({"BLOCK": lambda args: 32 if args["x"].data_ptr() % 16 else 64})\n@triton.jit'
    )
    write_toy(
        tmp_path, kernels=KERNELS.replace("@triton.jit", wrapper), udd={"launches": [launch(constants={})]}
    )
    misaligned = {"x": Layout.contiguous("fp32", (64,))._replace(aligned=False)}
    assert '["constexpr",64]' in toy_request(tmp_path).spec
    assert '["constexpr",32]' in toy_request(tmp_path, layouts=misaligned).spec
