"""The GEMM engine's TMA packs. Launches run on an sm_90 GPU, or else in Triton's interpreter."""

from dataclasses import replace

import gluon_stand_in
import pytest
import torch
from torch.nn import functional

import kernelpick as kp
from kernelpick.jit.backend import lower
from kernelpick.jit.device import device_of
from kernelpick.runtime.compiling import compile_program, default_compiler, load_program

GEMM = kp.engine("gemm")
PACKS = ("gemm_tma", "gemm_persistent")


@pytest.fixture
def normal(device):
    if device_of(device).target.arch != "sm_90":
        pytest.skip("needs sm_90")
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator).to(device, torch.float16)


def knobs(pack, block_m, block_n, split_k=1):
    return {"pack": pack, "block_m": block_m, "block_n": block_n, "split_k": split_k}


def check(wanted, x, weight, bias):
    """The output lies within a larger tensor, so that a stray store shows."""
    m, n = len(x), len(weight)
    frame = x.new_full((m + 2, -(-n // 8) * 8 + 16), torch.nan)
    out = frame[1:-1, 8 : 8 + n]
    GEMM.plan(x, weight, bias, out, knobs=wanted)(x, weight, bias, out)
    assert_correct(out, x, weight, bias)
    assert frame.isnan().sum() == frame.numel() - m * n


def assert_correct(out, x, weight, bias):
    exact = functional.linear(x.float(), weight.float(), None if bias is None else bias.float())
    assert (out - exact).abs().max() <= 2 * (functional.linear(x, weight, bias) - exact).abs().max() + 1e-4


@pytest.mark.parametrize(
    ("wanted", "m", "n", "k"),
    [
        (knobs("gemm_tma", 48, 64), 83, 72, 136),
        (knobs("gemm_tma", 128, 160), 131, 296, 72),
        (knobs("gemm_tma", 192, 128, 3), 131, 40, 264),
        (knobs("gemm_persistent", 128, 256), 1, 392, 8),
        (knobs("gemm_persistent", 128, 192), 131, 328, 72),
        (knobs("gemm_persistent", 144, 256), 281, 8, 72),
    ],
)
def test_ragged_sizes_with_a_bias(normal, wanted, m, n, k):
    check(wanted, normal(m, k), normal(n, k), normal(2 * n)[::2])


@pytest.mark.parametrize("split_k", [1, 2])
@pytest.mark.parametrize("n", [1, 37])
def test_any_n_and_k_within_padded_rows(normal, n, split_k):
    check(knobs("gemm_tma", 16, 64, split_k), normal(5, 264)[:, :259], normal(n, 272)[:, :259], None)


def operands(normal, m, n, k, transposed):
    """x and weight, of which those that `transposed` names are column-major."""
    return (
        normal(k, rows).T if name in transposed else normal(rows, k) for name, rows in [("x", m), ("w", n)]
    )


@pytest.mark.parametrize(
    ("wanted", "m", "n", "k", "transposed"),
    [
        (knobs("gemm_tma", 96, 64), 88, 72, 136, "x"),
        (knobs("gemm_tma", 64, 96), 24, 104, 72, "w"),
        (knobs("gemm_tma", 128, 192, 3), 16, 200, 200, "xw"),
        (knobs("gemm_persistent", 160, 256), 152, 8, 72, "x"),
        (knobs("gemm_persistent", 128, 160), 3, 168, 72, "w"),
    ],
)
def test_transposed_operands(normal, wanted, m, n, k, transposed):
    check(wanted, *operands(normal, m, n, k, transposed), normal(n))


@pytest.mark.gpu
def test_every_shortlisted_variant_reads_transposed_operands(normal):
    """The interpreter cannot show how the compiler lays a transposed block out in shared memory."""
    x, weight = operands(normal, 328, 264, 2053, "xw")
    device, problem = device_of(x.device), GEMM._problem((x, weight), {})[0]
    (model,) = GEMM._resolver(device.target).models.values()
    variants = [
        each for each in model.variants if not each.metadata["tail"] and each.template.name != "padded"
    ]
    programs = [lower(GEMM._spec, each, problem, device.target) for each in variants]
    with default_compiler().pool() as pool:
        list(pool.map(compile_program, programs))
    exact = functional.linear(x.float(), weight.float())
    allowed = 2 * (functional.linear(x, weight) - exact).abs().max()
    errors = {
        each.variant: (load_program(GEMM._spec, each, device)(x, weight) - exact).abs().max()
        for each in programs
    }
    assert not [variant for variant, error in errors.items() if not error <= allowed]


def test_a_weight_gradient_may_have_any_number_of_tokens(normal):
    check(knobs("gemm_persistent", 128, 192), *operands(normal, 136, 200, 77, "xw"), None)


@pytest.mark.parametrize(
    ("wanted", "m", "n", "k", "transposed", "copied"),
    [
        (knobs("gemm_padded", 32, 64), 38, 70, 131, "", (38 + 70) * 192),
        (knobs("gemm_padded", 128, 256), 5, 70, 72, "w", 72 * 128),
        (knobs("gemm_padded", 64, 64), 68, 16, 40, "xw", 40 * 128),
        (knobs("gemm_padded", 64, 128, 3), 8, 20, 196, "x", 20 * 256 + 2 * 3 * 8 * 20),
    ],
)
def test_only_the_operands_that_tma_cannot_address_are_copied(normal, wanted, m, n, k, transposed, copied):
    x, weight = operands(normal, m, n, k, transposed)
    assert GEMM.plan(x, weight, knobs=wanted).workspace_bytes == 2 * copied
    check(wanted, x, weight, normal(n))


def test_a_persistent_program_takes_several_tiles(normal):
    """On a device of five units, and in two bands."""
    x, weight = normal(2100, 72), normal(136, 72)
    device, problem = device_of(x.device), GEMM._problem((x, weight), {})[0]
    variant = GEMM.pick(x, weight, knobs=knobs("gemm_persistent", 96, 128))
    program = lower(GEMM._spec, variant, problem, replace(device.target, cu_count=5))
    assert program.steps[0].grid == (5, 1, 1)
    assert_correct(load_program(GEMM._spec, program, device)(x, weight), x, weight, None)


@pytest.mark.parametrize(
    ("block_m", "m", "units", "tail", "transposed"),
    [
        (128, 260, 4, "halves", ""),
        (128, 520, 8, "quarters", ""),
        (256, 260, 4, "halves", ""),
        (128, 520, 8, "quarters", "w"),
        (256, 264, 4, "halves", "x"),
    ],
)
def test_a_short_last_wave_is_taken_in_pieces(normal, block_m, m, units, tail, transposed):
    (x, weight), bias = operands(normal, m, 328, 72, transposed), normal(328)
    device, problem = device_of(x.device), GEMM._problem((x, weight, bias), {})[0]
    (variant,) = [
        each
        for each in GEMM.variants("h100")
        if each.metadata["tail"] and each.metadata["block_m"] == block_m
    ]
    program = lower(GEMM._spec, variant, problem, replace(device.target, cu_count=units))
    steps = [(step.name, step.grid[0]) for step in program.steps]
    assert steps == [("persistent", units), (tail, units)]
    out = x.new_full((m, 328), torch.nan)
    load_program(GEMM._spec, program, device)(x, weight, bias, out)
    assert_correct(out, x, weight, bias)


def test_tiles_have_a_rest_only_on_their_right_edge():
    variants = [each.metadata for each in GEMM.variants("h100") if each.metadata["swap"] is not None]
    assert variants
    for each in variants:
        left, right = (each["block_n"], each["block_m"])[:: 1 if each["swap"] else -1]
        assert left in (64, 128, 256)
        assert right.bit_count() <= 2
        assert (each["store_block"] or 0) <= right


@pytest.mark.parametrize("pack", PACKS)
@pytest.mark.parametrize(
    "view",
    [
        lambda t: functional.pad(t.T, (0, 4)).contiguous()[:, :-4].T,
        lambda t: t.as_strided(t.shape, (1, 8)),
        lambda t: functional.pad(t, (0, 4))[:, :-4],
        lambda t: functional.pad(t.flatten(), (4, 0))[4:].view(t.shape),
        lambda t: t[:1].expand(t.shape),
        lambda t: t.as_strided(t.shape, (8, 1)),
    ],
    ids=["odd columns", "overlapping columns", "odd rows", "misaligned", "expanded", "overlapping"],
)
def test_operands_that_tma_cannot_address_are_refused(normal, pack, view):
    plain = normal(16, 64)
    for operands in [(view(plain), plain), (plain, view(plain))]:
        with pytest.raises(kp.NoVariantError, match="TMA needs x and weight"):
            GEMM.pick(*operands, knobs={"pack": pack})


@pytest.mark.parametrize(
    ("pack", "sizes", "rule"),
    [
        ("gemm_tma", (8, 8, 0), "TMA needs"),
        ("gemm_tma", (2**31, 8, 8), "TMA needs sizes"),
        ("gemm_persistent", (2**21, 2**21, 8), "TMA needs sizes"),
        ("gemm_persistent", (8, 12, 8), "TMA needs an output"),
    ],
)
def test_sizes_that_tma_cannot_address_are_refused(pack, sizes, rule):
    problem = dict(zip("mnk", sizes, strict=True))
    with pytest.raises(kp.NoVariantError, match=rule):
        GEMM.pick(**problem, dtype="bf16", target="h100", knobs={"pack": pack})


@pytest.mark.parametrize("pack", PACKS)
def test_batch_invariance_never_holds_a_kernel_that_some_layout_rules_out(pack):
    with pytest.raises(kp.NoVariantError, match="for every batch size"):
        GEMM.pick(m=8, n=64, k=64, dtype="bf16", target="h100", knobs={"pack": pack}, batch_invariant=True)


@pytest.mark.parametrize(
    ("block_m", "block_n", "swap", "at_once", "k", "transposed"),
    [
        (128, 256, False, 1, 392, ""),
        (128, 320, False, 1, 8, "w"),
        (192, 256, True, 1, 200, "xw"),
        (128, 192, False, 2, 392, "x"),
        (256, 64, True, 2, 72, ""),
    ],
)
def test_warp_specialised_programs_go_round_their_rings(
    normal, device, monkeypatch, block_m, block_n, swap, at_once, k, transposed
):
    """Two programs share all the tiles."""
    here = device_of(device)
    if here.interpreted:
        gluon_stand_in.install(monkeypatch)
    (x, weight), bias = operands(normal, 584, 712, k, transposed), normal(712)
    wanted = knobs("gemm_hopper", block_m, block_n) | {"swap": swap, "programs_per_cu": at_once}
    problem, variant = GEMM._problem((x, weight, bias), {})[0], GEMM.pick(x, weight, bias, knobs=wanted)
    program = lower(GEMM._spec, variant, problem, replace(here.target, cu_count=2))
    assert_correct(load_program(GEMM._spec, program, here)(x, weight, bias), x, weight, bias)
