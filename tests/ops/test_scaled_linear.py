"""These run on a GPU with FP8 where there is one, and otherwise in Triton's interpreter."""

import pytest
import torch
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import kernelpick as kp
from kernelpick.jit.device import device_of
from kernelpick.packs.scaled_gemm import host

ENGINE = kp.engine("scaled_gemm")
KINDS = ["tensor", "row", "block"]


@pytest.fixture
def case(device):
    """Gives a problem's arguments in their order, and a check of its result."""
    dtype = "fp8e4b8" if device_of(device).target.arch == "gfx942" else "fp8e4nv"

    def make(m, n, k, scales, bias=False, out_dtype="fp16"):
        problem = {
            "m": m,
            "n": n,
            "k": k,
            "scales": scales,
            "dtype": dtype,
            "out_dtype": out_dtype,
            "bias": bias,
        }
        tensors = host.inputs(problem, m + n, device)

        def check(found):
            exact, theirs = (each(problem, tensors)["out"] for each in (host.reference, host.baseline))
            assert (found.shape, found.dtype) == (theirs.shape, theirs.dtype)
            if exact.numel():
                assert (found - exact).abs().max() <= 2 * (theirs - exact).abs().max() + host.ERROR_FLOOR

        return [*tensors.values()], check

    return make


def run(*tensors):
    return kp.ops.scaled_linear(*tensors, out_dtype=torch.float16)


def test_the_reference_scales_each_block_by_its_own_factors():
    x, weight = torch.ones(1, 130), torch.ones(129, 130)
    scales = {"x_scale": torch.tensor([[1.0, 10]]), "weight_scale": torch.tensor([[1.0, 2], [3, 4]])}
    found = host.reference({"scales": "block", "n": 129, "k": 130}, {"x": x, "weight": weight, **scales})
    assert found["out"][0, -2:].tolist() == [128 + 2 * 20, 3 * 128 + 2 * 40]


@pytest.mark.parametrize("scales", KINDS)
@pytest.mark.parametrize(
    ("m", "n", "k"), [(1, 1, 1), (33, 144, 272), (5, 37, 131), (0, 8, 16), (3, 0, 16), (3, 8, 0)]
)
def test_sizes(case, m, n, k, scales):
    tensors, check = case(m, n, k, scales, bias=True)
    check(run(*tensors))


@pytest.mark.parametrize("scales", ["row", "block"])
@pytest.mark.parametrize(("block_m", "block_n", "split_k"), [(16, 64, 2), (64, 128, 3)])
def test_splits(case, scales, block_m, block_n, split_k):
    tensors, check = case(19, 136, 592, scales, bias=True)
    knobs = {"block_m": block_m, "block_n": block_n, "split_k": split_k}
    check(ENGINE.plan(*tensors, scales=scales, out_dtype="fp16", knobs=knobs)(*tensors))


VIEWS = {
    "transposed": lambda t: t.T.contiguous().T,
    "padded rows": lambda t: t.repeat(1, 2)[:, : t.shape[1]],
    "misaligned": lambda t: t.flatten().roll(1).repeat(2)[1 : 1 + t.numel()].view(t.shape),
}


@pytest.mark.parametrize("view", VIEWS)
def test_strides(case, view):
    (*tensors, bias), check = case(6, 144, 144, "block", bias=True)
    as_integers = (each.view(torch.int8 if each.itemsize == 1 else torch.int32) for each in tensors)
    views = [VIEWS[view](bits).view(each.dtype) for bits, each in zip(as_integers, tensors, strict=True)]
    check(run(*views, bias.repeat_interleave(2)[::2]))


@pytest.mark.parametrize("scales", ["row", "block"])
def test_broadcast_scales(case, scales):
    (x, weight, *own), check = case(6, 144, 144, scales)
    check(run(x, weight, *(each.fill_(each[0, 0])[:1, :1].expand_as(each) for each in own)))


@pytest.mark.parametrize(
    ("m", "n", "k", "scales"),
    [
        (1, 16, 32, "row"),
        (1, 130, 128, "block"),
        (3, 1, 256, "row"),
        (3, 128, 128, "block"),
        (1, 2, 256, "block"),
    ],
)
def test_scales_whose_shapes_resemble_another_kinds(case, m, n, k, scales):
    tensors, check = case(m, n, k, scales)
    check(run(*tensors))


def test_rows_past_two_to_the_31_elements(case):
    (x, *others), check = case(3, 16, 32, "row")
    memory = x.new_empty(2**31 + 64)  # most of it is never touched
    for start in (0, 1):  # by a descriptor, and by pointers
        check(run(memory.as_strided(x.shape, (2**30, 1), start).copy_(x), *others))


def test_other_ranks(case):
    (x, weight, x_scale, weight_scale), check = case(6, 16, 32, "row")
    for each in x_scale, x_scale.view(2, 3, 1), x_scale.view(2, 3, 1).mT.contiguous().mT:
        found = run(x.view(2, 3, 32), weight, each, weight_scale)
        assert found.shape == (2, 3, 16)
        check(found.view(6, 16))
    (x, weight, x_scale, weight_scale), check = case(1, 16, 32, "tensor")
    check(run(x[0], weight, x_scale[0, 0], weight_scale[0])[None])


def test_fp32_results(case):
    tensors, check = case(4, 16, 256, "row", bias=True, out_dtype="fp32")
    check(kp.ops.scaled_linear(*tensors, torch.float32))


def test_a_shape_whose_pick_is_in_gluon(case):
    """The interpreter takes the next variant."""
    tensors, check = case(130, 136, 16, "block")
    ENGINE.configure(knobs={"block_m": 128})
    try:
        check(run(*tensors))
    finally:
        ENGINE.configure()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda x, w, a, b: (x.half(), w, a, b), "x is torch.float16; it must be torch.float8_e4m3fn"),
        (lambda x, w, a, b: (x, w.view(torch.float8_e5m2), a, b), "weight is fp8e5; it must be"),
        (lambda x, w, a, b: (x, w[:, :16], a, b), r"x has shape \[4, 256\] and weight \[8, 16\]"),
        (
            lambda x, w, a, b: (x, w, a, b.T),
            r"\[4, 1\] and \[8, 1\] for rows, or \[4, 2\] and \[1, 2\] for blocks",
        ),
        (lambda x, w, a, b: (x, w, a[:1], b), "one element each"),
        (lambda x, w, a, b: (x, w, a.half(), b), "x_scale is fp16; it must be fp32"),
        (lambda x, w, a, b: (x, w, 1.0, b), "x_scale must be a tensor, not float"),
        (lambda x, w, a, b: (x, w, a, None), "weight_scale must be a tensor"),
        (lambda x, w, a, b: (x, w, a, b, b[:, 0]), "bias is torch.float32; it must be torch.float16"),
        (lambda x, w, a, b: (x, w, a, b, a[:, 0].half()), r"bias has shape \[4\]"),
        (lambda x, w, a, b: (x, w, a.requires_grad_(), b), "x_scale needs a gradient"),
        (lambda x, w, a, b: (x, w.to("meta"), a, b), "weight has no memory"),
    ],
)
def test_bad_arguments(case, change, words):
    with pytest.raises(kp.InputError, match=words):
        run(*change(*case(4, 8, 256, "row")[0]))


def test_the_other_form_of_e4m3_is_refused(case):
    (x, weight, *scales), _ = case(4, 8, 32, "row")
    (other,) = {torch.float8_e4m3fn, torch.float8_e4m3fnuz} - {x.dtype}
    with pytest.raises(kp.InputError, match=f"x is {other}, but .* multiplies only {x.dtype}"):
        run(x.view(other), weight.view(other), *scales)
    with pytest.raises(kp.InputError, match=r"out_dtype is torch\.int8"):
        kp.ops.scaled_linear(x, weight, *scales, out_dtype=torch.int8)


def test_meta_tensors_and_the_flop_counter(case):
    tensors, _ = case(6, 16, 256, "block")
    x, *others = (each.to("meta") for each in tensors)
    found = kp.ops.scaled_linear(x.view(2, 3, 256), *others)
    assert (found.shape, found.dtype, found.is_meta) == ((2, 3, 16), torch.bfloat16, True)
    with FlopCounterMode(display=False) as counter:
        run(*tensors)
    assert counter.get_total_flops() == 2 * 6 * 16 * 256


def test_one_compiled_graph_serves_every_number_of_rows(case):
    graphs = []
    compiled = torch.compile(
        run, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True, dynamic=True
    )
    for m in 5, 9:
        tensors, check = case(m, 144, 272, "block")
        check(compiled(*tensors))
    assert len(graphs) == 1


@pytest.mark.gpu
@pytest.mark.parametrize(("m", "scales"), [(7, "block"), (60, "row"), (4100, "block")])
def test_a_first_call_inside_a_graph_capture_and_then_a_compiled_one(case, m, scales):
    tensors, check = case(m, 1040, 8192, scales, out_dtype="bf16")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = kp.ops.scaled_linear(*tensors)
    tensors[2].neg_()
    graph.replay()
    check(out)
    compiled = torch.compile(kp.ops.scaled_linear, fullgraph=True)
    assert torch.equal(compiled(*tensors), out)


@pytest.mark.gpu
def test_an_output_past_two_to_the_31(case):
    (x, weight, x_scale, weight_scale), check = case(300, 32768, 32, "row")
    x, x_scale = (functional.pad(each, (0, 0, 65700, 0)) for each in (x.view(torch.int8), x_scale))
    check(run(x.view(weight.dtype), weight, x_scale, weight_scale)[-300:])
