"""`fused_moe`, in the interpreter or on a GPU, and compiled for the GPUs that are not here."""

from types import SimpleNamespace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import kernelpick as kp
from kernelpick.heuristics.pick.selector import PickOptions
from kernelpick.jit.backend import lower
from kernelpick.jit.device import device_of
from kernelpick.tuning.harness.host import Expected, Host
from kernelpick.variants.target import find_target
from support import operations_in

SMALL = {
    "tokens": 4,
    "top_k": 2,
    "experts": 5,
    "hidden": 72,
    "inner": 40,
    "dtype": "fp16",
    "weight_dtype": "fp16",
}
FP8 = {"weight_dtype": "fp8e4nv", "gate_up_scale": True, "down_scale": True}
REAL = {"tokens": 4096, "top_k": 8, "experts": 128, "hidden": 2048, "inner": 768}
REAL |= {"dtype": "bf16", "weight_dtype": "bf16"}


@pytest.fixture
def engine():
    yield (engine := kp.engine("moe"))
    engine.configure()


def inputs(device, **values):
    spec = kp.engine("moe")._spec
    if values.get("weight_dtype") == "fp8e4nv" and device_of(device).target.arch == "gfx942":
        values["weight_dtype"] = "fp8e4b8"
    tensors = Host(spec).tensors(spec.signature.problem(SMALL | values), 0, device)
    del tensors["out"]
    return tensors


def check(tensors, out=None):
    engine = kp.engine("moe")
    problem, _ = engine._problem((), tensors)
    found = tensors | {"out": kp.ops.fused_moe(**tensors) if out is None else out}
    assert found["out"].dtype == tensors["x"].dtype
    assert not Expected.from_reference(Host(engine._spec), problem, found).fault(found)


def test_the_reference_is_the_plain_formula(engine):
    tensors = {
        name: each.double() if each.is_floating_point() else each
        for name, each in inputs(torch.device("cpu")).items()
    }
    ids = tensors["topk_ids"].long()
    gate, up = torch.einsum("th,tknh->tkn", tensors["x"], tensors["gate_up"][ids]).chunk(2, -1)
    wanted = torch.einsum(
        "tkn,tkhn,tk->th", gate * gate.sigmoid() * up, tensors["down"][ids], tensors["topk_weights"]
    )
    torch.testing.assert_close(Host(engine._spec).call("reference", {}, tensors)["out"], wanted.float())


@pytest.mark.parametrize(
    ("block_m", "values"),
    [
        (16, {"tokens": 1, "id_dtype": "i64", "routing_dtype": "fp16"}),
        (16, {"tokens": 18, "experts": 2, "hidden": 136, "inner": 72}),
        (16, {"experts": 300, "tokens": 2}),
        (16, FP8 | {"hidden": 256, "inner": 128, "experts": 2}),
        (64, {"hidden": 136, "inner": 72}),
        (64, {"hidden": 37, "inner": 21, "top_k": 3}),
        (64, {"gate_up.order": (0, 2, 1), "down.order": (2, 1, 0)}),
        (64, FP8 | {"hidden": 144, "inner": 176, "experts": 2}),
    ],
    ids=str,
)
def test_it_is_correct(engine, device, block_m, values):
    engine.configure(knobs={"block_m": block_m})
    check(inputs(device, **values))


@pytest.mark.parametrize("values", [{"tokens": 0}, {"top_k": 0}])
def test_no_pairs_give_zeros(device, values):
    tensors = inputs(device, **values)
    assert torch.equal(kp.ops.fused_moe(**tensors), torch.zeros_like(tensors["x"]))


def test_one_hot_expert_among_idle_ones_whose_weights_are_never_used(engine, device):
    engine.configure(knobs={"block_m": 128})
    # The pairs are sorted in parts, and fill two bands.
    tensors = inputs(device, tokens=65, top_k=32, experts=32, hidden=16, inner=16)
    tensors["topk_ids"].fill_(3)
    for name in ("gate_up", "down"):
        tensors[name][:3] = tensors[name][4:] = torch.nan
    check(tensors)


def test_an_id_that_is_no_experts_adds_nothing(device):
    tensors = inputs(device, id_dtype="i64")
    tensors["topk_ids"][:3] = torch.tensor([[-1, 5], [2**32 + 1, 2], [255, -(2**40)]])
    tensors["topk_weights"][0] = torch.nan
    check(tensors, out := kp.ops.fused_moe(**tensors))
    assert [bool(each.any()) for each in out[:3]] == [False, True, False]
    tensors["topk_ids"].fill_(-1)
    assert not kp.ops.fused_moe(**tensors).any()


def test_strided_tokens_and_routes(device):
    tensors = inputs(device)
    strided = {name: tensors[name].T.contiguous().T for name in ("x", "topk_ids", "topk_weights")}
    assert torch.equal(kp.ops.fused_moe(**tensors | strided), kp.ops.fused_moe(**tensors))


def test_weights_at_an_odd_address(engine, device):
    engine.configure(knobs={"block_m": 64})
    tensors = inputs(device)
    down = tensors["down"].new_empty(tensors["down"].numel() + 1)[1:].view_as(tensors["down"])
    wanted = kp.ops.fused_moe(**tensors)
    torch.testing.assert_close(kp.ops.fused_moe(**tensors | {"down": down.copy_(tensors["down"])}), wanted)


def test_an_expert_past_two_to_the_31_elements(device):
    tensors = inputs(device, experts=3)
    wanted = kp.ops.fused_moe(**tensors)
    memory = torch.empty(2**31 + 2**20, dtype=torch.float16, device=device)  # most of it is never touched
    for name, start in [("gate_up", 0), ("down", 2**16)]:
        near = tensors[name]
        tensors[name] = memory.as_strided(near.shape, (2**30, *near.stride()[1:]), start).copy_(near)
    torch.testing.assert_close(kp.ops.fused_moe(**tensors), wanted)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("x", lambda x: x[None], "it must be \\[tokens, hidden\\]"),
        ("x", lambda x: None, "x must be a tensor"),
        ("x", lambda x: x.requires_grad_(), "x needs a gradient"),
        ("gate_up", lambda each: each[:, 1:], "gate_up has shape"),
        ("gate_up", lambda each: each.float(), "gate_up is torch.float32"),
        ("gate_up", lambda each: each.to(torch.float8_e4m3fn), "gate_up_scale must be given"),
        ("down", lambda each: each.float(), "down is fp32"),
        ("topk_weights", lambda each: each[1:], "topk_weights has shape"),
        ("x", lambda x: x.float(), "x is torch.float32; it must be one of torch.bfloat16, torch.float16"),
        ("topk_weights", lambda each: each.double(), "topk_weights is torch.float64"),
        ("topk_ids", lambda each: each.short(), "topk_ids is torch.int16"),
    ],
)
def test_bad_input_is_named(device, name, change, message):
    tensors = inputs(device)
    with pytest.raises(kp.InputError, match=message):
        kp.ops.fused_moe(**tensors | {name: change(tensors[name])})


@pytest.mark.parametrize(
    ("target", "words"), [("gfx942", "only torch.float8_e4m3fnuz"), ("sm_80", "no FP8"), ("gfx90a", "no FP8")]
)
def test_a_gpu_that_lacks_the_weights_dtype(engine, device, monkeypatch, target, words):
    tensors, gpu = inputs(device, **FP8), SimpleNamespace(target=find_target(target))
    monkeypatch.setattr("kernelpick.ops._fp8.device_of", lambda _: gpu)
    with pytest.raises(kp.InputError, match=f"gate_up is torch.float8_e4m3fn, but {target} .*{words}"):
        kp.ops.fused_moe(**tensors)
    with pytest.raises(kp.NoVariantError, match="FP8"):
        engine.pick(**REAL | FP8, target=target)


def test_the_profiler_and_the_flop_counter_see_it(device):
    tensors = inputs(device, tokens=1)
    with operations_in() as seen:
        kp.ops.fused_moe(**tensors)
    assert seen == {"fused_moe": 1}
    with FlopCounterMode(display=False) as counter:
        kp.ops.fused_moe(**tensors)
    assert counter.get_total_flops() == 2 * 2 * 3 * 72 * 40  # two experts, of three matrices each


def test_meta_tensors_and_torch_compile(device):
    tensors = inputs(device)
    meta = {name: each.to("meta") for name, each in tensors.items()}
    out = kp.ops.fused_moe(**meta)
    assert (out.is_meta, out.shape, out.dtype) == (True, tensors["x"].shape, torch.float16)
    with pytest.raises(kp.InputError, match=r"topk_ids is torch\.float32"):
        kp.ops.fused_moe(**meta | {"topk_ids": meta["topk_weights"]})
    compiled = torch.compile(kp.ops.fused_moe, fullgraph=True, dynamic=True, backend="aot_eager")
    for each in (tensors, inputs(device, tokens=3)):
        check(each, compiled(**each))


def test_fp8_compiles_for_gfx942_in_its_own_format(engine):
    problem = engine._spec.signature.problem(REAL | FP8 | {"weight_dtype": "fp8e4b8", "tokens": 4})
    build = engine._case(problem, find_target("gfx942"), PickOptions()).build()
    assert not build.passed_over
    assert build.program.variant.metadata["matrix_instr_nonkdim"] == 16


def test_batch_invariance_holds_the_tiles_height_and_depths(engine):
    picks = [
        engine.pick(**REAL | {"tokens": each}, target="h100", batch_invariant=True) for each in (1, 9999)
    ]
    assert len({(*map(each.metadata.get, ("block_m", "up_k", "down_k")),) for each in picks}) == 1


def test_the_declared_workspace_is_enough(engine):
    target = find_target("h100")
    for problem in Host(engine._spec).problems(10, 0):
        if problem.values["weight_dtype"] != "fp8e4b8":
            variant = engine.pick(**problem.values, target="h100")
            needed = lower(engine._spec, variant, problem, target).workspace_bytes
            with pytest.raises(kp.NoVariantError):
                engine.pick(**problem.values, target="h100", variant=variant, max_workspace=needed - 1)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [4, 2100])
@pytest.mark.parametrize(
    "values",
    [{"experts": 256, "hidden": 4096, "inner": 1040}, FP8 | {"experts": 16}],
    ids=["bf16 past 2^31 elements", "fp8"],
)
def test_a_graph_replays_with_other_routes(device, values, tokens):
    tensors = inputs(device, **REAL | values | {"tokens": tokens})
    torch.compiler.reset()
    check(tensors, torch.compile(kp.ops.fused_moe, fullgraph=True)(**tensors))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = kp.ops.fused_moe(**tensors)
    for ids in (tensors["topk_ids"].flip(0), values["experts"] - 1, tensors["topk_ids"] - 3):
        tensors["topk_ids"][:] = ids
        graph.replay()
        check(tensors, out)
