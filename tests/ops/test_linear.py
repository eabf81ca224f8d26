"""These run on the GPU where there is one, and otherwise in Triton's interpreter."""

import itertools

import pytest
import torch
from torch.nn import functional

import kernelpick as kp

DTYPES = [torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]


def normal(device, *shape, dtype=torch.float16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(device, dtype)


def assert_correct(found, x, weight, bias=None):
    """At most twice torch's own error against float32, plus a floor."""
    exact = functional.linear(x.float(), weight.float(), None if bias is None else bias.float())
    theirs = functional.linear(x, weight, bias)
    assert (found.shape, found.dtype) == (theirs.shape, theirs.dtype)
    if exact.numel():
        floor = 1e-5 * max(float(exact.abs().max()), 1)
        assert (found - exact).abs().max() <= 2 * (theirs - exact).abs().max() + floor


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("m", "n", "k"), [(1, 1, 1), (33, 80, 264), (5, 37, 1031), (300, 40, 16), (0, 8, 8), (3, 0, 8), (3, 8, 0)]
)
def test_sizes(device, dtype, m, n, k):
    x, weight, bias = (normal(device, *shape, dtype=dtype) for shape in [(m, k), (n, k), (n,)])
    assert_correct(kp.ops.linear(x, weight, bias), x, weight, bias)


VIEWS = {
    "transposed": lambda t: t.T.contiguous().T,
    "padded rows": lambda t: functional.pad(t, (0, 3))[:, :-3],
    "misaligned": lambda t: functional.pad(t.flatten(), (1, 0))[1:].view(t.shape),
    "every other": lambda t: t.repeat_interleave(2, 1)[:, ::2],
    "expanded": lambda t: t[:1].expand(t.shape),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("split_k", [1, 4])
def test_strides(device, view, split_k):
    x, weight = VIEWS[view](normal(device, 24, 320)), VIEWS[view](normal(device, 48, 320))
    bias = normal(device, 96)[::2]
    plan = kp.engine("gemm").plan(x, weight, bias, knobs={"pack": "gemm_tiled", "split_k": split_k})
    assert plan.workspace_bytes == (0 if split_k == 1 else 4 * 24 * 48 * 4)
    assert_correct(plan(x, weight, bias), x, weight, bias)


@pytest.mark.parametrize(("m", "n", "k", "split_k"), [(20, 34, 132, 2), (22, 36, 66, 1), (24, 33, 37, 1)])
def test_sizes_that_allow_only_narrow_loads(device, m, n, k, split_k):
    x, weight, turn = normal(device, m, k), normal(device, n, k), VIEWS["transposed"]
    for operands in itertools.product([x, turn(x)], [weight, turn(weight)]):
        plan = kp.engine("gemm").plan(*operands, knobs={"pack": "gemm_tiled", "split_k": split_k})
        assert_correct(plan(*operands), *operands)


@pytest.mark.parametrize(
    ("transposed", "k", "template"),
    [
        ([], 4096, "persistent"),
        (["weight"], 4096, "persistent"),
        (["x", "weight"], 4099, "persistent"),  # k counts tokens, and no rows run along it
        ([], 3420, "padded"),
    ],
)
def test_the_shipped_model_takes_tma_for_large_problems_of_any_layout(transposed, k, template):
    sizes = {"m": 8192, "n": 4096, "k": k, "dtype": "bf16", "target": "h100"}
    found = kp.engine("gemm").explain(**sizes, **{f"{name}.order": (1, 0) for name in transposed})
    assert found.winner.template.name in (template, "tma")
    assert "source has changed" not in (found.stale or "")


def test_one_shape_with_two_alignments_gets_two_plans(device):
    x, weight = normal(device, 8, 64), normal(device, 32, 64)
    for each in (x, VIEWS["misaligned"](x), x):
        assert_correct(kp.ops.linear(each, weight), each, weight)


@pytest.mark.parametrize(
    ("x_shape", "weight_shape"),
    [((2, 3, 16), (8, 16)), ((16,), (8, 16)), ((4, 16), (16,)), ((2, 0, 16), (8, 16))],
)
def test_other_ranks(device, x_shape, weight_shape):
    x, weight = normal(device, *x_shape), normal(device, *weight_shape)
    assert_correct(kp.ops.linear(x, weight), x, weight)


def test_gradients(device):
    leaves = [normal(device, *shape).requires_grad_() for shape in [(2, 5, 24), (16, 24), (16,)]]
    exact = [leaf.detach().float().requires_grad_() for leaf in leaves]
    upstream = normal(device, 2, 5, 16)
    kp.ops.linear(*leaves).backward(upstream)
    functional.linear(*exact).backward(upstream.float())
    for leaf, wanted in zip(leaves, exact, strict=True):
        torch.testing.assert_close(leaf.grad.float(), wanted.grad, atol=1e-2, rtol=1e-3)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda x, w: (x.float(), w.float()), "dtype is 'fp32'; it must be one of fp16, bf16"),
        (lambda x, w: (x, w.bfloat16()), r"weight is bf16; it must be fp16 \(from x\)"),
        (
            lambda x, w: (x, w[:, :8]),
            r"weight has shape \[8, 8\]; it must be \[n, k\], and k is 16 \(from x\)",
        ),
        (lambda x, w: (x[None], w[:, :8]), r"x has shape \[1, 4, 16\] and weight \[8, 8\]"),
        (lambda x, w: (x, w, x[0]), r"bias has shape \[16\]; it must be \[n\], and n is 8 \(from weight\)"),
        (lambda x, w: (x, w, w), r"bias has shape \[8, 16\]"),
        (lambda x, w: (x, w.to("meta")), "weight has no memory"),
        (lambda x, w: (x, w.to_sparse()), "weight must be a dense tensor"),
        (lambda x, w: (x, w._neg_view()), "resolve_neg"),
        (lambda x, w: (x, w.tolist()), "weight must be a tensor, not list"),
    ],
)
def test_bad_arguments(device, change, words):
    with pytest.raises(kp.InputError, match=words):
        kp.ops.linear(*change(normal(device, 4, 16), normal(device, 8, 16)))


def test_the_interpreter_refuses_bf16(device):
    if device.type != "cpu":
        pytest.skip("there is a GPU")
    with pytest.raises(kp.InputError, match="wrong results in bf16"):
        kp.ops.linear(normal(device, 4, 16).bfloat16(), normal(device, 8, 16).bfloat16())


@pytest.mark.gpu
def test_cpu_tensors_are_refused():
    with pytest.raises(kp.InputError, match="move them to a GPU"):
        kp.ops.linear(normal("cpu", 4, 16), normal("cpu", 8, 16))


@pytest.mark.gpu
@pytest.mark.parametrize("split_k", [1, 2])
def test_offsets_past_two_to_the_31(device, split_k):
    weight = torch.randn(528, 2**22, dtype=torch.bfloat16, device=device)[:, -4096:]
    x = normal(device, 3, 4096, dtype=torch.bfloat16)
    found = kp.engine("gemm").plan(x, weight, knobs={"split_k": split_k})(x, weight)
    assert_correct(found, x, weight.contiguous())


@pytest.mark.gpu
@pytest.mark.parametrize("pitch", [2**22, 2**22 + 4])
def test_transposed_offsets_past_two_to_the_31(device, pitch):
    weight = torch.randn(528, pitch, dtype=torch.bfloat16, device=device)[:, :4096].T
    x = normal(device, 3, 528, dtype=torch.bfloat16)
    hopper = torch.version.cuda and torch.cuda.get_device_capability() == (9, 0)
    for pack in ["gemm_tiled", "gemm_padded" if pitch % 8 else "gemm_tma"][: 2 if hopper else 1]:
        found = kp.engine("gemm").plan(x, weight, knobs={"pack": pack})(x, weight)
        assert_correct(found, x, weight.contiguous())


@pytest.mark.gpu
def test_an_output_past_two_to_the_31(device):
    x, weight = normal(device, 66000, 16), normal(device, 32768, 16)
    assert_correct(kp.ops.linear(x, weight)[-300:], x[-300:], weight)


@pytest.mark.gpu
def test_a_first_call_inside_a_graph_capture(device):
    x, weight = normal(device, 7, 8192), normal(device, 264, 8192)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = kp.ops.linear(x, weight)
    x.neg_()
    graph.replay()
    assert_correct(out, x, weight)
