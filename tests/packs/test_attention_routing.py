"""Which pack gets which problem. Nothing here launches."""

import itertools
import shutil
from contextlib import suppress
from pathlib import Path

import pytest

import kernelpick as kp
from kernelpick.heuristics.pick.full import BoundModel
from kernelpick.heuristics.pick.selector import Selector
from kernelpick.heuristics.storage import load_model
from kernelpick.jit.backend import context_of, lower
from kernelpick.packs.attention import host
from kernelpick.tables.problems import read_problems
from kernelpick.variants.target import find_target

LLAMA = {"batch": 1, "heads": 32, "kv_heads": 8, "head_size": 128, "dtype": "bf16"}
PAGED = {"page_size": 16, "block_table": True, "seqlens_k": True, "causal": True}
DECODE = LLAMA | {"seqlen_q": 1, "seqlen_k": 8192}
PREFILL = LLAMA | {"seqlen_q": 2048, "seqlen_k": 2048, "causal": True}


@pytest.fixture(scope="module")
def untrained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("untrained") / "attention"
    shutil.copytree(Path(host.__file__).parent, folder, ignore=shutil.ignore_patterns("models", "flydsl"))
    return kp.engine(folder)


@pytest.fixture(scope="module")
def rocke(untrained, tmp_path_factory):
    """With packs that say what AMD's rocKE says in Python."""
    folder = shutil.copytree(untrained._spec.folder, tmp_path_factory.mktemp("rocke") / "attention")
    shutil.copytree(Path(__file__).parent / "rocke_rules", folder, dirs_exist_ok=True)
    return kp.engine(folder)


def pack_of(engine, problem, target, **options):
    winner = engine.explain(**problem, target=target, **options).winner
    return next(pack.name for pack in engine._spec.packs if winner.template in pack.templates).split(":")[1]


@pytest.mark.parametrize("target", ["h100", "mi300x", "gfx1201"])
@pytest.mark.parametrize(
    ("problem", "pack"),
    [
        (DECODE, "3d"),
        (DECODE | {"seqlen_q": 4}, "3d"),
        (DECODE | PAGED, "3d"),
        (DECODE | PAGED | {"seqlen_k": 513}, "3d"),
        (DECODE | PAGED | {"seqlen_k": 512}, "2d"),
        (DECODE | PAGED | {"window": 4096}, "2d"),
        (DECODE | PAGED | {"batch": 128}, "2d"),
        (PREFILL | PAGED | {"batch": 2, "cu_seqlens_q": True, "packed": True}, "2d"),
        (PREFILL, "prefill"),
        (PREFILL | {"causal": False}, "prefill"),
    ],
)
def test_the_untrained_rule(untrained, target, problem, pack):
    assert pack_of(untrained, problem, target) == f"attention_{pack}"


@pytest.mark.parametrize(
    ("target", "problem", "pack"),
    [
        ("gfx942", PREFILL | {"dtype": "fp16"}, "gfx942_fp16"),
        ("gfx942", PREFILL, "attention_prefill"),
        ("gfx950", PREFILL | {"dtype": "fp16"}, "attention_prefill"),
        ("gfx950", PREFILL | {"head_size": 256}, "gfx950_bf16_256"),
        ("gfx950", PREFILL | {"head_size": 256, "dtype": "fp16"}, "attention_prefill"),
        ("gfx942", PREFILL | {"head_size": 256}, "attention_prefill"),
        ("gfx942", DECODE | {"head_size": 256}, "decode_bf16_256"),
        ("gfx950", DECODE | {"head_size": 256}, "decode_bf16_256"),
        ("gfx90a", DECODE | {"head_size": 256}, "attention_3d"),
        ("gfx950", DECODE, "attention_3d"),
    ],
)
def test_packs_limited_to_an_arch_and_a_dtype(rocke, target, problem, pack):
    assert pack_of(rocke, problem, target) == pack


def test_priority_decides_between_equals(rocke):
    why = rocke.explain(**PREFILL | {"dtype": "fp16"}, target="gfx942")
    assert [variant.template.name for variant, _ in why.leaders[:2]] == ["preferred", "plain"]
    assert why.leaders[0][1] == why.leaders[1][1]


def test_an_opt_in_pack_runs_only_when_named(rocke):
    assert pack_of(rocke, PREFILL, "gfx942") == "attention_prefill"
    assert pack_of(rocke, PREFILL, "gfx942", knobs={"pack": "experimental"}) == "experimental"


def test_a_forced_algorithm_runs_or_says_why_not(rocke):
    assert pack_of(rocke, DECODE, "gfx942", knobs={"pack": "attention_2d"}) == "attention_2d"
    assert (
        pack_of(rocke, DECODE | {"seqlen_k": 100}, "gfx942", knobs={"pack": "attention_3d"}) == "attention_3d"
    )
    with pytest.raises(kp.NoVariantError, match="the keys are dense"):
        rocke.pick(**DECODE | PAGED, target="gfx942", knobs={"pack": "attention_prefill"})


def test_each_refusal_has_a_reason(rocke):
    why = rocke.explain(**PREFILL, target="gfx942")
    assert why.removed["the dtype is fp16"] == 2
    assert why.removed["the dtype is bf16 and the head size 256"] == 2
    assert why.removed["the template must be for gfx942"] > 0


def test_a_selection_id_is_the_requests_hash_and_the_variants(rocke):
    def selection(**changes):
        why = rocke.explain(**DECODE | changes, target="gfx942")
        request, variant = why.selection_id.split(":")
        assert variant == why.winner.id
        return request, variant

    assert selection(dtype="BF16") == selection()
    assert selection(seqlen_k=8191)[0] != selection()[0]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ("heads=0", "heads is 0; it must be at least 1"),
        ("heads=12", "heads is a multiple of kv_heads"),
        ("heads=8,page_size=16", "paged keys have a block_table"),
        ("heads=8,window=4", "a window is causal"),
    ],
)
def test_a_problem_that_makes_no_sense_is_a_clear_error(cli, changes, words):
    problem = f"batch=1,kv_heads=8,seqlen_q=1,seqlen_k=64,head_size=64,dtype=BF16,{changes}"
    ran = cli("explain", "attention", "--target", "gfx942", "-p", problem)
    assert ran.code and words in ran.err


@pytest.mark.parametrize(
    "problem", [DECODE, DECODE | PAGED, DECODE | PAGED | {"cu_seqlens_q": True, "packed": True}, PREFILL]
)
def test_lengths_heads_and_masks_need_no_new_binary(untrained, problem):
    variant, spec = untrained.pick(**problem, target="h100"), untrained._spec

    def binaries(**changes):
        program = lower(spec, variant, spec.signature.problem(problem | changes), find_target("h100"))
        return [step.request for step in program.steps]

    other = {
        "batch": 3,
        "heads": 5,
        "kv_heads": 1,
        "seqlen_q": 17,
        "seqlen_k": 1,
        "causal": True,
        "window": 1,
    }
    assert binaries() == binaries(**other, scale=1.0, page_size=4 * problem.get("page_size", 0))


@pytest.mark.parametrize("target", ["h100", "mi300x"])
def test_batch_invariant_mode_holds_one_tile_for_every_call_of_a_layer(untrained, target):
    packed = PAGED | {"seqlen_q": 700, "packed": True, "cu_seqlens_q": True}
    calls = [{}, PREFILL, PAGED, PAGED | {"batch": 300, "seqlen_k": 100, "page_size": 64}, packed]
    calls += [PREFILL | {"mask": True, "mask_queries": 2048, "lse": True}]
    picks = [untrained.pick(**DECODE | each, target=target, batch_invariant=True) for each in calls]
    held = {
        tuple(pick.metadata[name] for name in ("block_m", "block_n", "num_warps", "splits")) for pick in picks
    }
    assert len(held) == 1


@pytest.mark.parametrize("tensor", ["mask", "lse"])
def test_a_pack_takes_an_optional_tensor_or_declines_the_call(untrained, tensor):
    spec, target, values = untrained._spec, find_target("h100"), PREFILL | {"seqlen_q": 16, tensor: True}
    takers = 0
    for pack in spec.packs:
        with suppress(kp.NoVariantError):
            variant = untrained.pick(**values, target="h100", knobs={"pack": pack.name})
            steps = lower(spec, variant, spec.signature.problem(values), target).steps
            assert tensor in [
                getattr(arg, "name", None) for step in steps if step.name != "survey" for arg in step.args
            ]
            takers += 1
    assert takers >= 4


@pytest.mark.parametrize("seqlen_q", [2048, 40000])  # inside the model's range, and outside
@pytest.mark.parametrize(("triton", "in_gluon"), [((3, 6, 1), True), ((3, 7, 0), False)])
def test_gluon_runs_unasked_only_with_the_triton_that_checked_it(triton, in_gluon, seqlen_q):
    spec, target = kp.engine("attention")._spec, find_target("h100")
    context = {**context_of(target), "compiler.triton": triton}
    model = BoundModel(load_model(Path(host.__file__).with_name("models") / "sm_90"), spec, context)
    problem = spec.signature.problem(PREFILL | {"seqlen_q": seqlen_q, "seqlen_k": seqlen_q})
    picked = Selector(spec, target, context, [model], None).pick(problem)
    assert any(source.gluon for source in picked.template.sources.values()) == in_gluon


def test_sweeps_never_see_the_unseen_problems(untrained):
    files = sorted((Path(__file__).parents[2] / "benchmarks/data").glob("attention_*_unseen.csv"))
    unseen = [problem for file in files for problem in read_problems(file, untrained._spec.signature, {})]
    assert len(unseen) == 218 and all(host.is_held_out(problem.values) for problem in unseen)
    assert not any(map(host.is_held_out, itertools.islice(host.problems(0), 500)))
