"""What the packs rely on in their machine code for sm_90."""

import itertools
import re
import subprocess
from collections import defaultdict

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


def operands_held_in_loops(code):
    """For each register that a loop's matrix instructions read from before it, whether the loop writes it."""
    lines = [re.sub(r"/\*.*?\*/|@!?U?P\d", "", line).strip() for line in code.splitlines()]
    labels = {line[:-1]: at for at, line in enumerate(lines) if line.endswith(":")}
    jumps = ((re.match(r"BRA .*\((\S+)\)", line), at) for at, line in enumerate(lines))
    loops = sorted((range(labels[jump[1]], at) for jump, at in jumps if jump), key=len)
    writes = defaultdict(list)
    for at, line in enumerate(lines):
        if (found := re.match(r"(\S+) R(\d+)", line)) and not line.startswith(("ST", "BAR")):
            for register in range(int(found[2]), int(found[2]) + (4 if found[1].endswith(".4") else 1)):
                writes[register].append(at)
    for at, line in enumerate(lines):
        if found := re.match(r"HGMMA\S+ R\d+, R(\d+),", line):
            loop, own = next(each for each in loops if at in each), writes[int(found[1])]
            source = max(each for each in own if each < at)
            if source not in loop and lines[source].startswith("LDSM"):
                yield any(each in loop for each in own)


@pytest.mark.parametrize(
    ("engine", "values", "knobs"),
    [
        ("attention", {"head_size": 64, "lse": True}, {"block_m": 128, "block_n": 64, "ping_pong": True}),
        ("attention_backward", {"head_size": 64}, {"splits": 1}),
        ("attention_backward", {"head_size": 128}, {"splits": 1}),
    ],
)
@pytest.mark.skipif(
    not triton.__version__.startswith("3.6."), reason="these run unasked only with Triton 3.6"
)
def test_ptxas_keeps_the_queries_that_a_loop_holds_in_registers(compiled, engine, values, knobs):
    """It has reused them for a later product of the same shape."""
    sizes = {"batch": 1, "heads": 8, "kv_heads": 8, "seqlen_q": 999, "seqlen_k": 999}
    gluon = {"pack": "attention_prefill_hopper"} if engine == "attention" else {"family": "gluon"}
    binary, code = next(compiled(engine, sizes | values, knobs | gluon))
    assert not binary.spills
    assert set(operands_held_in_loops(code)) == {False}


@pytest.mark.parametrize("head_size", [64, 128])
@pytest.mark.skipif(not triton.__version__.startswith("3.6."), reason="these run only with Triton 3.6")
def test_a_splits_sums_go_from_registers_in_pairs(compiled, head_size):
    sizes = {"batch": 1, "heads": 8, "kv_heads": 1, "seqlen_q": 999, "seqlen_k": 999, "head_size": head_size}
    _, (_, code), _ = compiled("attention_backward", sizes, {"family": "gluon", "splits": 2})
    assert set(re.findall(r"STG\S*|UTMASTG", code)) == {"STG.E.64"}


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
