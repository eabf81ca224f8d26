"""What the packs rely on in their machine code for sm_90."""

import itertools
import re
import subprocess

import pytest
import triton

import kernelpick as kp
from kernelpick.heuristics.pick.selector import PickOptions
from kernelpick.variants.target import find_target

GEMM = {"m": 1280, "n": 4096, "k": 4096, "bias": True}
SPLIT = {"pack": "gemm_tma", "block_m": 192, "block_n": 128, "split_k": 2}
PERSISTENT = {"pack": "gemm_persistent", "block_m": 128, "block_n": 192}
TRANSPOSED = {"x.order": (1, 0), "weight.order": (1, 0)}
DECODE = {"batch": 1, "heads": 16, "seqlen_k": 4096}


@pytest.fixture
def compiled(tmp_path):
    def launches(name, values, knobs):
        """Each launch's binary and its machine code."""
        engine = kp.engine(name)
        problem = engine._spec.signature.problem(values | {"dtype": "bf16"})
        build = engine._case(problem, find_target("h100"), PickOptions(knobs=knobs)).build()
        assert not build.passed_over
        for each in build.binaries:
            (tmp_path / "cubin").write_bytes(each.binary.code)
            command = [triton.knobs.nvidia.nvdisasm.path, "-c", tmp_path / "cubin"]
            yield each.binary, subprocess.run(command, capture_output=True, text=True, check=True).stdout

    return launches


@pytest.mark.parametrize(
    ("knobs", "values"), [(PERSISTENT, {"m": 300}), (SPLIT, {"m": 300}), (PERSISTENT, TRANSPOSED)]
)
def test_matrix_instructions_overlap_each_other_and_the_loads(compiled, knobs, values):
    binary, code = next(compiled("gemm", GEMM | values, knobs))
    assert not binary.spills
    assert code[: code.index("HGMMA")].count("UTMALDG") >= 3 * 3  # three steps ahead
    # All eight of a step are issued before a wait, which leaves both of its groups running.
    assert re.findall(r"HGMMA|gsb0, 0x\d", code)[:9] == [*["HGMMA"] * 8, "gsb0, 0x2"]


@pytest.mark.parametrize(
    ("values", "widths"),
    [
        (TRANSPOSED | {"n": 3420, "k": 999}, {".128", ".64"}),
        ({"k": 1366}, {""}),
    ],
)
def test_pointers_load_as_widely_as_the_rows_allow(compiled, values, widths):
    knobs = {"pack": "gemm_tiled", "block_m": 64, "block_n": 64, "block_k": 64, "split_k": 1}
    binary, code = next(compiled("gemm", GEMM | {"bias": False} | values, knobs))
    assert not binary.spills
    assert "LDG." not in code
    assert set(re.findall(r"LDGSTS\S*?(\.64|\.128|) ", code)) == widths


def test_mla_loads_ahead_and_computes_each_score_once(compiled):
    binary, code = next(compiled("mla_decode", DECODE | {"heads": 128}, {"block_heads": 64}))
    assert not binary.spills
    loop = code[code.index("SYNCS.PHASECHK") :]  # from the wait for a step's own tokens
    # Each group of four warps takes 32 of the 64 tokens, then 256 of the 512 values.
    rotary, latent, values = ["64x32x16"] * 4, ["64x32x16"] * 32, ["64x256x16"] * 4
    steps = [each for each, _ in itertools.groupby(re.findall(r"UTMALDG|HGMMA", loop))]
    assert steps == ["UTMALDG", "HGMMA"]
    assert re.findall(r"64x\d+x16|gsb0, ", loop) == [*rotary, "gsb0, ", *latent, "gsb0, ", *values, "gsb0, "]


def test_a_softmax_runs_while_the_last_steps_values_are_summed(compiled):
    sizes = {"batch": 1, "heads": 8, "kv_heads": 8, "seqlen_q": 999, "seqlen_k": 999, "head_size": 80}
    knobs = {"pack": "attention_prefill_hopper", "block_m": 128, "block_n": 64, "ping_pong": True}
    binary, code = next(compiled("attention", sizes, knobs))
    assert not binary.spills
    # Two warp groups each have a loop of steps, and then the next tile's first. A thread has 32 weights.
    between = re.findall(r"gsb0, 0x2(.*?)gsb0, 0x0", code, re.DOTALL)
    assert [each.count("MUFU.EX2") >= 32 for each in between[::2]] == [True] * 2


@pytest.mark.parametrize(
    ("engine", "values", "knobs"),
    [
        ("gemm", GEMM | {"m": 300}, SPLIT),
        ("attention", DECODE | {"kv_heads": 2, "seqlen_q": 1, "head_size": 64}, {"pack": "attention_3d"}),
        ("mla_decode", DECODE, {}),
    ],
)
def test_an_early_reduction_waits_for_the_splits_before_it_reads(compiled, engine, values, knobs):
    (_, splits), (_, reduction) = compiled(engine, values, knobs)
    assert "PREEXIT" in splits
    assert re.findall(r"ACQBULK|LDG|STG", reduction)[:2] == ["ACQBULK", "LDG"]


def test_the_early_tail_ends_after_the_other_tiles(compiled):
    (_, waves), (_, tail) = compiled("gemm", GEMM, {"pack": "gemm_persistent", "tail": True})
    assert "PREEXIT" in waves
    assert re.findall(r"ACQBULK|HGMMA|STG", tail)[-1] == "ACQBULK"
