"""These run on the GPU where there is one, and otherwise in Triton's interpreter."""

import math
from dataclasses import replace

import gluon_stand_in
import pytest
import torch
import triton
from attention_inputs import masks, normal
from torch.utils.flop_counter import FlopCounterMode

import kernelpick as kp
from kernelpick.heuristics.pick.selector import PickOptions
from kernelpick.jit.backend import lower
from kernelpick.jit.device import device_of
from kernelpick.runtime.compiling import load_program
from kernelpick.tuning.harness.host import Expected, Host
from kernelpick.variants.target import find_target

needs_gluon = pytest.mark.skipif(
    not triton.__version__.startswith("3.6."), reason="the Gluon kernels need Triton 3.6"
)


@pytest.fixture
def engine():
    engine = kp.engine("attention_backward")
    yield engine
    engine.configure()


def by_definition(q, k, v, is_causal=False, scale=None, *, window=None, sinks=None, attn_mask=None):
    k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    logits = q @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale)
    seen = torch.ones(logits.shape[2:], dtype=torch.bool, device=q.device)
    seen = seen.tril().triu(1 - (window or 2**30)) if is_causal else seen
    if attn_mask is not None:
        seen = seen & (attn_mask > -math.inf if attn_mask.is_floating_point() else attn_mask)
        logits = logits + attn_mask if attn_mask.is_floating_point() else logits
    some = seen.any(-1, keepdim=True)
    logits = logits.masked_fill(~seen, -math.inf).masked_fill(~some, 0)
    if sinks is not None:
        logits = torch.cat([logits, sinks.view(1, -1, 1, 1).expand(*logits.shape[:3], 1)], -1)
    return (logits.softmax(-1)[..., : k.shape[2]] * some) @ v


def gradients(attend, tensors, dtype=None, **options):
    leaves = [each.detach().to(dtype or each.dtype).requires_grad_() for each in tensors]
    out = attend(*leaves[:3], **options, **({"sinks": leaves[3]} if leaves[3:] else {}))
    grad = normal(out.device, *out.shape, 1, dtype=tensors[0].dtype)[..., 0]
    return torch.autograd.grad(out, leaves, grad.to(out.dtype))


def check(*tensors, attend=kp.ops.attention, **options):
    """Each gradient is within two roundings of its largest element."""
    found, exact = (
        gradients(attend, tensors, **options),
        gradients(by_definition, tensors, torch.float32, **options),
    )
    for own, wanted in zip(found, exact, strict=True):
        assert (own - wanted).abs().max() <= 2 * torch.finfo(tensors[0].dtype).eps * wanted.abs().max() + 1e-4
    return found


@pytest.mark.parametrize(
    ("seqlen_q", "seqlen_k", "size", "splits", "options"),
    [
        (150, 150, 16, 1, {"is_causal": True}),
        (200, 170, 20, 2, {"is_causal": True, "window": 140, "scale": -0.2}),
        (20, 140, 136, 1, {"is_causal": True}),
        (130, 9, 72, 4, {}),
    ],
)
def test_gradients_with_grouped_queries(engine, device, seqlen_q, seqlen_k, size, splits, options):
    engine.configure(knobs={"splits": splits})
    q = normal(device, 1, seqlen_q, 2, size).transpose(1, 2)
    k, v = normal(device, 2, 1, 1, seqlen_k, size)
    assert check(q, k, v, **options)[0].stride() == q.stride()


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.gpu if at % 2 else [])
        for at, name in enumerate(masks("cpu", 1, 1))
    ],
)
def test_gradients_under_a_mask(device, name):
    q, (k, v) = normal(device, 2, 2, 17, 16), normal(device, 2, 2, 1, 150, 16)
    check(q, k, v, attn_mask=masks(device, 17, 150)[name], is_causal=name.endswith("keys"))


def test_sinks_have_gradients_and_keys_that_no_query_sees_may_hold_nan(device):
    q, (k, v) = normal(device, 1, 2, 20, 16), normal(device, 2, 1, 1, 30, 16)
    sinks, options = torch.tensor([1.0, -math.inf], device=device), {"is_causal": True}
    options["attn_mask"] = torch.arange(30, device=device) > 3
    found = check(q, k, v, sinks, **options)
    k[:, :, 20:] = v[:, :, 20:] = math.nan
    assert all(map(torch.equal, gradients(kp.ops.attention, (q, k, v, sinks), **options), found))


@pytest.mark.parametrize(("batch", "seqlen_q", "seqlen_k"), [(0, 20, 20), (1, 0, 5), (1, 20, 0)])
def test_empty_tensors_have_gradients_of_zero(device, batch, seqlen_q, seqlen_k):
    q, k = normal(device, batch, 2, seqlen_q, 16), normal(device, batch, 1, seqlen_k, 16)
    for found, like in zip(gradients(kp.ops.attention, (q, k, k)), (q, k, k), strict=True):
        assert torch.equal(found, torch.zeros_like(like))


def test_autocast_strided_rows_and_the_gradient_of_a_sum(device):
    x = normal(device, 1, 1, 16, 20, dtype=torch.float32).mT.requires_grad_()
    with torch.autocast(device.type, torch.float16):
        out = kp.ops.attention(x, x, x, True)
    (found,) = torch.autograd.grad(out.sum(), x, create_graph=True)
    (exact,) = torch.autograd.grad(by_definition(x, x, x, True).sum(), x)
    assert out.dtype == torch.float16
    torch.testing.assert_close(found, exact, atol=0.01, rtol=0.01)


@pytest.mark.parametrize("place", [0, 3])
def test_a_second_derivative_raises_even_where_other_terms_have_one(device, place):
    leaves = [normal(device, *shape).requires_grad_() for shape in [*[(1, 2, 20, 16)] * 3, (2,)]]
    loss = kp.ops.attention(*leaves[:3], sinks=leaves[3]).sum() + leaves[place].square().sum()
    (found,) = torch.autograd.grad(loss, leaves[place], create_graph=True)
    with pytest.raises(kp.InputError, match="no second derivative"):
        torch.autograd.grad(found.sum(), leaves[place])


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_a_compiled_graph_gives_the_same_bits(device, backend):
    torch.compiler.reset()
    compiled = torch.compile(kp.ops.attention, fullgraph=True, dynamic=True, backend=backend)
    q, (k, v) = normal(device, 1, 9, 2, 16).transpose(1, 2), normal(device, 2, 1, 1, 9, 16)
    options = {"attn_mask": torch.arange(9, device=device) > 2, "is_causal": True, "window": 4}
    found = check(q, k, v, attend=compiled, **options)
    assert all(map(torch.equal, found, gradients(kp.ops.attention, (q, k, v), **options)))


@pytest.mark.gpu
@pytest.mark.parametrize("size", [64, 80, 128, 256])
def test_long_padded_sequences_give_the_same_bits_at_every_run(device, size):
    q, k, v = normal(device, 2, 12, 1100, size, dtype=torch.bfloat16).split([8, 2, 2], 1)
    keys = torch.arange(1100, device=device)
    options = {"attn_mask": (keys >= keys[[0, 300]].view(2, 1, 1, 1)) & (keys <= keys[:, None])}
    assert all(map(torch.equal, check(q, k, v, **options), gradients(kp.ops.attention, (q, k, v), **options)))


def test_a_training_step_is_counted_and_takes_meta_tensors():
    q, k = normal("meta", 1, 4, 5, 16), normal("meta", 1, 2, 7, 16)
    assert [each.shape for each in gradients(kp.ops.attention, (q, k, k))] == [q.shape, k.shape, k.shape]
    with FlopCounterMode(display=False) as counter:
        kp.ops.attention(q.requires_grad_(), k, k).sum().backward()
    assert counter.get_total_flops() == 14 * q.numel() * 7


@torch.inference_mode()
def check_as_a_sweep(engine, device, values, knobs=None, **target):
    problem, owner, here = engine._spec.signature.problem(values), Host(engine._spec), device_of(device)
    tensors = owner.tensors(problem, 0, device)
    expected = Expected.from_reference(owner, problem, tensors)
    for name in expected.values:
        tensors[name].fill_(math.nan)
    program = lower(engine._spec, engine.pick(**values, knobs=knobs), problem, replace(here.target, **target))
    load_program(engine._spec, program, here)(**tensors)
    assert expected.fault(tensors) == ""


def test_the_host_modules_inputs_and_reference(engine, device):
    sizes = {"batch": 1, "heads": 2, "kv_heads": 1, "seqlen_q": 24, "seqlen_k": 24, "head_size": 16}
    check_as_a_sweep(engine, device, sizes | {"dtype": "fp16", "mask": True, "mask_queries": 24})


@needs_gluon
@pytest.mark.parametrize(
    ("head_size", "k_step", "splits", "extra"),
    [
        (128, 64, 1, {"causal": True}),
        (128, 64, 8, {"causal": True}),  # some splits of the last keys have no step
        (72, 64, 2, {"causal": True, "window": 70}),
        (64, 128, 1, {"seqlen_k": 77, "scale": -0.1}),
        (56, 128, 4, {"seqlen_k": 77}),
        (64, 128, 1, {"causal": True, "seqlen_q": 130}),  # no query sees the last keys
        (64, 64, 2, {"causal": True, "seqlen_q": 130}),
        (40, 64, 1, {"causal": True, "window": 20, "seqlen_k": 100}),  # later queries see nothing
        (96, 64, 1, {"seqlen_q": 1, "seqlen_k": 1, "heads": 2}),
    ],
)
def test_warp_specialised_programs_go_round_their_rings(
    engine, device, monkeypatch, head_size, k_step, splits, extra
):
    """Two programs share all the tiles."""
    if device_of(device).target.arch != "sm_90":
        pytest.skip("needs sm_90")
    if device_of(device).interpreted:
        gluon_stand_in.install(monkeypatch)
    sizes = {"batch": 2, "heads": 4, "kv_heads": 2, "seqlen_q": 260, "seqlen_k": 300, "head_size": head_size}
    knobs = {"family": "gluon", "k_step": k_step, "splits": splits}
    check_as_a_sweep(engine, device, sizes | {"dtype": "fp16"} | extra, knobs, cu_count=2)


@pytest.mark.parametrize("family", ["hopper", pytest.param("gluon", marks=needs_gluon)])
def test_splits_are_added_before_they_are_rounded(engine, device, monkeypatch, family):
    """Each of two heads is a split. Their sums are too large for fp16, and cancel."""
    if device_of(device).target.arch != "sm_90":
        pytest.skip("needs sm_90")
    if device_of(device).interpreted:
        gluon_stand_in.install(monkeypatch)
    engine.configure(knobs={"family": family, "k_step": 64, "splits": 2})
    q = normal(device, 1, 2, 64, 64)
    v = q.new_zeros(1, 1, 1, 64, requires_grad=True)
    grad = torch.tensor([2048, -2047], dtype=q.dtype, device=device).view(1, 2, 1, 1).expand_as(q)
    (found,) = torch.autograd.grad(kp.ops.attention(q, v.detach(), v), v, grad.contiguous())
    assert torch.equal(found, torch.full_like(v, 64))


@needs_gluon
@pytest.mark.parametrize("name", ["q", "k", "v", "out", "grad", "grad_q", "grad_k", "grad_v"])
def test_gluon_is_not_picked_for_a_tensor_that_tma_cannot_address(engine, name):
    shape, names = (1, 8, 512, 128), ["q", "k", "v", "out", "grad", "grad_q", "grad_k", "grad_v"]
    tensors = dict.fromkeys(names, normal("cpu", *shape)) | {"lse": torch.empty(*shape[:3], 2)}
    assert engine.pick(**tensors, target="h100", knobs={"family": "gluon"})
    tensors[name] = normal("cpu", math.prod(shape) + 1)[1:].view(shape)
    with pytest.raises(kp.NoVariantError, match="suit TMA"):
        engine.pick(**tensors, target="h100", knobs={"family": "gluon"})


LONG = {"batch": 8, "heads": 32, "kv_heads": 32, "seqlen_q": 2048, "seqlen_k": 2048, "dtype": "bf16"}


@pytest.mark.parametrize("target", ["gfx942", "gfx950"])
def test_the_pick_compiles_for_cdna(engine, target):
    problem = engine._spec.signature.problem(LONG | {"head_size": 64})
    build = engine._case(problem, find_target(target), PickOptions()).build()
    assert len(build.binaries) == 2 and not build.passed_over


def test_the_largest_tiles_leave_room_for_an_additive_mask(engine):
    masked = LONG | {"head_size": 256, "mask": True, "mask_queries": 2048, "target": "h100"}
    engine.pick(**masked, knobs={"k_rows": 128})
    with pytest.raises(kp.NoVariantError):
        engine.pick(**masked, mask_dtype="bf16", knobs={"k_rows": 128})


@pytest.mark.parametrize(
    ("values", "rule"),
    [
        ({"window": 8}, "a window needs causal"),
        *(({"mask": True, f"mask_{axis}": 2}, "one or whole") for axis in ("batch", "heads", "queries")),
    ],
)
def test_a_refusal_names_the_rule_that_is_broken(engine, values, rule):
    """A bundle leaves out such calls, which `--vary` makes, only if no variant admits them."""
    with pytest.raises(kp.NoVariantError, match=f"{rule}'$"):
        engine.pick(**LONG, **values, head_size=64, target="h100")


def test_batch_invariant_mode_holds_one_order_of_sums(engine):
    layer = {"heads": 8, "kv_heads": 2, "head_size": 128, "dtype": "bf16", "causal": True, "mask": True}
    sizes = [
        {"batch": batch, "seqlen_q": length, "seqlen_k": length} for batch, length in [(1, 700), (64, 90)]
    ]
    picks = [engine.pick(**layer | each, target="h100", batch_invariant=True).metadata for each in sizes]
    assert len({(pick["splits"], pick["q_step"], pick["k_step"]) for pick in picks}) == 1
