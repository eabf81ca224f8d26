import warnings
from dataclasses import asdict
from types import SimpleNamespace

import pytest

import kernelpick as kp
from kernelpick.heuristics.pick.selector import PickOptions
from kernelpick.jit import compiler
from kernelpick.jit.device import live_target
from kernelpick.jit.timing import ballast_bytes
from kernelpick.variants.errors import KernelpickWarning
from kernelpick.variants.target import MIB, find_target, stored_target
from support import launch, write_toy


def nvidia(name, major=9, minor=0, count=132, shared=232448, **figures):
    figures |= {"multi_processor_count": count, "shared_memory_per_block_optin": shared}
    properties = SimpleNamespace(name=name, major=major, minor=minor, **figures)
    return live_target(properties, amd=False)


def amd(name, arch, count, **figures):
    properties = SimpleNamespace(name=name, gcnArchName=arch, multi_processor_count=count, **figures)
    return live_target(properties, amd=True)


def picks(target):
    engine = kp.engine("gemm")
    problems = [{"m": m, "n": 4096, "k": 4096, "dtype": "bf16"} for m in (1, 48, 700, 8192)]
    return [
        engine._resolver(target).selector().pick(engine._spec.signature.problem(each)) for each in problems
    ]


def test_a_known_product():
    assert nvidia("NVIDIA H100 80GB HBM3") == find_target("h100")
    assert nvidia("NVIDIA H200") == find_target("h200")
    assert nvidia("NVIDIA GeForce RTX 5090", 12, 0, 170, 101376) == find_target("sm_120")
    assert amd("AMD Instinct MI308X", "gfx942", 80) == find_target("mi308x")


def test_only_rdna_counts_its_compute_units_in_pairs():
    assert amd("AMD Radeon 8060S Graphics", "gfx1151", 20) == find_target("gfx1151")
    assert amd("AMD Instinct MI455X", "gfx1250", 256) == find_target("gfx1250")


def test_an_unknown_product_has_its_own_name_and_figures():
    target = nvidia("NVIDIA GH200 480GB", memory_clock_rate=2_619_000, memory_bus_width=6144)
    assert (target.product, round(target.peak_memory_bandwidth / 1e9)) == ("nvidia-gh200-480gb", 4023)
    target = amd("AMD Radeon RX 7900 GRE", "gfx1100", 40, L2_cache_size=4 * MIB)
    assert (target.product, target.cu_count, target.l2_size) == ("amd-radeon-rx-7900-gre", 80, 4 * MIB)


def test_an_h200_borrows_the_h100s_model():
    assert picks(find_target("h200")) == picks(find_target("h100"))
    assert kp.engine("gemm").explain(m=48, n=4096, k=4096, dtype="bf16", target="h200").source == "borrowed"


def test_a_target_that_was_stored_under_its_devices_name_is_that_product():
    h200 = find_target("h200")
    assert stored_target(asdict(h200) | {"product": "nvidia-h200"}) == h200


def test_the_devices_own_figures_win():
    assert nvidia("NVIDIA H100 PCIe", count=114).cu_count == 114
    target = amd("AMD Instinct MI308X", "gfx942:sramecc+:xnack-", 80)
    assert (target.arch, target.product, target.cu_count) == ("gfx942", "mi308x", 80)
    assert target.warp_size == 64


def test_a_partition_has_its_share_of_the_dies_and_the_rate():
    whole, part = find_target("mi300x"), amd("AMD Instinct MI300X", "gfx942", 38)
    assert (part.xcd_count, part.l2_size, part.peak_flops) == (1, whole.l2_size / 8, whole.peak_flops / 8)


@pytest.mark.parametrize(("name", "plain"), [("gfx90a:sramecc+:xnack-", "gfx90a"), ("sm_90a", "sm_90")])
def test_an_archs_suffix_is_dropped(name, plain):
    assert find_target(name) == find_target(plain)


def test_a_renamed_device_picks_the_same():
    assert picks(nvidia("NVIDIA H800")) == picks(find_target("h100"))
    assert picks(amd("AMD Radeon Graphics", "gfx942:xnack-", 304)) == picks(find_target("mi300x"))


def test_an_unknown_arch_gets_a_pick_that_compiles_and_one_warning():
    engine = kp.engine("gemm")
    problem = engine._spec.signature.problem({"m": 16, "n": 8192, "k": 64, "dtype": "bf16"})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", KernelpickWarning)
        target = amd("AMD Radeon RX 7600", "gfx1102", 16, warp_size=32, shared_memory_per_block=65536)
        build = engine._case(problem, target, PickOptions()).build()
    (message,) = (str(each.message) for each in caught if each.category is KernelpickWarning)
    assert message.startswith("gfx1102 is not a known arch; using the rates of gfx1100")
    assert not build.passed_over
    assert b"gfx1102" in build.binaries[0].binary.code


def test_a_failure_on_gfx1250_names_the_triton_that_it_needs(tmp_path, monkeypatch):
    monkeypatch.setattr(compiler.Compiler, "_fetch", lambda *_: ("LLD failed", False))
    monkeypatch.setattr(compiler, "compiler_versions", lambda: {"triton": "3.6.0"})
    engine = kp.engine(write_toy(tmp_path / "toy"))
    with pytest.raises(kp.KernelpickError, match=r"LLD failed; gfx1250 needs Triton 3\.7"):
        engine._case(engine._spec.signature.problem({"n": 64}), find_target("gfx1250"), PickOptions()).build()


def test_an_unknown_arch_names_its_fallback():
    with pytest.warns(KernelpickWarning, match="sm_86 is not a known arch; using the rates of sm_89"):
        target = nvidia("NVIDIA A40", 8, 6, 84, 101376)
    assert (target.arch, target.lds_size) == ("sm_86", 101376)


@pytest.mark.parametrize("axis", "yz")
def test_hips_limit_on_a_grid(tmp_path, axis):
    engine = kp.engine(write_toy(tmp_path, udd={"launches": [launch(grid={"x": 1, axis: "n"})]}))
    assert engine.pick(n=65536, target="gfx942")
    with pytest.raises(kp.NoVariantError, match="the grid fits the device"):
        engine.pick(n=65537, target="gfx942")


@pytest.mark.parametrize(
    ("product", "size"),
    [("mi300x", 640), ("rx7900xtx", 240), ("rx9070xt", 160), ("mi250", 61), ("h100", 125)],
)
def test_a_timer_flushes_the_cache_that_the_gpu_has(product, size):
    assert ballast_bytes(SimpleNamespace(target=find_target(product))) // MIB == size
