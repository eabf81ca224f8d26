from types import SimpleNamespace

import pytest

from kernelpick.jit.device import live_target
from kernelpick.variants.errors import KernelpickWarning
from kernelpick.variants.target import find_target


def nvidia(name, major=9, minor=0, count=132, shared=232448):
    properties = SimpleNamespace(
        name=name, major=major, minor=minor, multi_processor_count=count, shared_memory_per_block_optin=shared
    )
    return live_target(properties, amd=False)


def test_a_known_product():
    assert nvidia("NVIDIA H100 80GB HBM3") == find_target("h100")


def test_the_devices_own_figures_win():
    assert nvidia("NVIDIA H100 PCIe", count=114).cu_count == 114
    properties = SimpleNamespace(
        name="AMD Instinct MI308X", gcnArchName="gfx942:sramecc+:xnack-", multi_processor_count=80
    )
    target = live_target(properties, amd=True)
    assert (target.arch, target.product, target.cu_count, target.warp_size) == (
        "gfx942",
        "amd-instinct-mi308x",
        80,
        64,
    )


def test_an_unknown_arch_names_its_fallback():
    with pytest.warns(KernelpickWarning, match="sm_89 is not a known arch; using the rates of sm_80"):
        target = nvidia("NVIDIA L40S", 8, 9, 142, 101376)
    assert (target.arch, target.lds_size) == ("sm_89", 101376)
