"""The fused backward of `rms_norm`. These run on a GPU if there is one, or else in the interpreter."""

import itertools
from dataclasses import replace

import pytest
import torch
from torch.nn import functional
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import kernelpick as kp
from kernelpick.heuristics.pick.selector import PickOptions
from kernelpick.jit.device import device_of
from kernelpick.packs.rms_norm_backward import kernels
from kernelpick.tuning.harness.host import Expected, Host
from kernelpick.variants.target import TARGETS, find_target

DTYPES = ["fp16", "fp32", pytest.param("bf16", marks=pytest.mark.gpu)]
BOTH = {"grad_summed": True, "grad_weight": True}


@pytest.fixture
def engine():
    engine = kp.engine("rms_norm_backward")
    engine.configure()
    return engine


def case(engine, device, rows, width, dtype="fp16", **more):
    """A problem's tensors, and what is expected of its results."""
    problem = engine._spec.signature.problem({"rows": rows, "width": width, "dtype": dtype, **BOTH, **more})
    host = Host(engine._spec)
    tensors = host.tensors(problem, 0, device)
    return tensors, Expected.from_reference(host, problem, tensors)


def through_autograd(x, weight, grad, grad_summed=None, eps=1e-6, norm=kp.ops.rms_norm, **outputs):
    x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_("grad_weight" in outputs)
    if grad_summed is None:
        norm(x, weight, eps).backward(grad)
    else:
        residual = torch.zeros_like(x, requires_grad=True)
        torch.autograd.backward(norm(x, weight, eps, residual=residual), [grad, grad_summed])
        assert torch.equal(residual.grad, x.grad)
    return {"grad_x": x.grad, "grad_weight": weight.grad}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("rows", "width", "more"),
    [
        (1, 3, {}),
        (21, 40, {"eps": 0.0}),
        (1, 8197, {"grad_summed": False}),
        (3, 1001, {"grad_weight": False, "eps": 0.5}),
        pytest.param(4099, 4096, {}, marks=pytest.mark.gpu),
        pytest.param(301, 16392, {}, marks=pytest.mark.gpu),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # of the interpreter, for rows past the end
def test_shapes(engine, device, dtype, rows, width, more):
    tensors, expected = case(engine, device, rows, width, dtype, **more)
    found = through_autograd(**tensors, eps=more.get("eps", 1e-6))
    assert expected.fault({name: found[name] for name in expected.values}) == ""
    (plan,) = engine._plans.values()
    assert {name: plan.problem.values[name] for name in BOTH} == {name: more.get(name, True) for name in BOTH}


@pytest.mark.parametrize("shape", [(0, 8), (3, 0), (2, 0, 8), (0, 20000)], ids=str)
def test_an_empty_batch_gives_the_weight_zeros(device, shape):
    x, weight = torch.ones(shape, device=device), torch.ones(shape[-1], device=device)
    found = through_autograd(x, weight, x, x, grad_weight=True)
    assert found["grad_x"].shape == shape
    assert torch.equal(found["grad_weight"], 0 * weight)


@pytest.mark.parametrize(("rows", "width"), [(150, 24), (3, 8197)])
def test_a_program_takes_several_blocks_and_gives_the_same_bits_each_time(
    engine, device, monkeypatch, rows, width
):
    small = replace(device_of(device), target=replace(device_of(device).target, cu_count=1))
    monkeypatch.setattr("kernelpick.runtime.engine.device_of", lambda handle: small)
    tensors, expected = case(engine, device, rows, width)
    plan, results = engine.plan(**tensors), []
    assert (
        rows > plan.variant.metadata["block_rows"] * plan.variant.metadata["programs_per_cu"] or width > 8192
    )
    for _ in range(2):
        results.append(
            plan(**tensors | {name: torch.full_like(tensors[name], torch.nan) for name in expected.values})
        )
    assert expected.fault(dict(zip(("grad_x", "grad_weight"), results[0], strict=True))) == ""
    assert all(map(torch.equal, *results))


@torch.inference_mode()
def test_the_reference_works_in_inference_mode_as_a_sweep_needs(engine, device):
    tensors, expected = case(engine, device, 3, 16)
    engine(**tensors)
    assert expected.fault(tensors) == ""


def test_more_shares_than_one_step_adds(device):
    shares, total = torch.arange(50.0, device=device).view(10, 5), torch.zeros(5, device=device)
    kernels.add_up[(2,)](shares, total, 10, 5, 1, BLOCK_PROGRAMS=4, BLOCK_WIDTH=4, WIDE=False, EARLY=False)
    assert torch.equal(total, shares.sum(0))


VIEWS = {
    "transposed": lambda t: t.mT.contiguous().mT,
    "padded rows": lambda t: functional.pad(t, (0, 3))[..., :-3],
    "misaligned": lambda t: functional.pad(t.flatten(), (1, 0))[1:].view(t.shape),
    "negated": lambda t: torch._neg_view(-t),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("shape", [(6, 16), (2, 3, 16)], ids=str)
def test_layouts(engine, device, view, shape):
    tensors, expected = case(engine, device, 6, 16)
    for name in ("grad", "grad_summed", "x"):
        tensors[name] = tensors[name].view(shape)
    tensors["weight"] = tensors["weight"].repeat_interleave(2)[::2]
    for name in ("grad", "grad_summed") if view == "negated" else ("grad", "grad_summed", "x"):
        found = through_autograd(**tensors | {name: VIEWS[view](tensors[name])})
        assert found["grad_x"].shape == shape
        assert expected.fault(found | {"grad_x": found["grad_x"].reshape(6, 16)}) == ""


def test_offsets_past_two_to_the_31(engine, device):
    tensors, expected = case(engine, device, 3, 72, grad_summed=False)
    far = torch.empty(3, 2**30 + 8, dtype=torch.float16, device=device)[:, -72:]
    assert expected.fault(through_autograd(**tensors | {"grad": far.copy_(tensors["grad"])})) == ""


def checkpointed(*args, **kwargs):
    return checkpoint(kp.ops.rms_norm, *args, use_reentrant=False, **kwargs)


@pytest.mark.parametrize("how", ["checkpoint", "aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_it_stays_fused(engine, device, how):
    torch.compiler.reset()
    norm = (
        checkpointed if how == "checkpoint" else torch.compile(kp.ops.rms_norm, fullgraph=True, backend=how)
    )
    tensors, expected = case(engine, device, 6, 16)
    assert expected.fault(through_autograd(**tensors, norm=norm)) == ""
    assert len(engine._plans) == 1


@pytest.mark.gpu
def test_a_cuda_graph_replays_it(engine, device):
    tensors, expected = case(engine, device, 4099, 4096, "bf16")
    through_autograd(**tensors)
    graph, grad = torch.cuda.CUDAGraph(), torch.zeros_like(tensors["grad"])
    with torch.cuda.graph(graph):
        x, weight = (tensors[name].detach().requires_grad_() for name in ("x", "weight"))
        results = kp.ops.rms_norm(x, weight, residual=torch.zeros_like(x))
        found = torch.autograd.grad(results, [x, weight], [grad, tensors["grad_summed"]])
    grad.copy_(tensors["grad"])
    graph.replay()
    assert expected.fault(dict(zip(("grad_x", "grad_weight"), found, strict=True))) == ""


def test_batched_gradients_and_subclasses_work_as_in_torch(device):
    x, weight = torch.rand(2, 2, 3, device=device), torch.rand(3, device=device)
    ours, theirs = (
        torch.autograd.functional.jacobian(each, (x, weight), vectorize=True)
        for each in (kp.ops.rms_norm, lambda x, weight: functional.rms_norm(x, [3], weight, 1e-6))
    )
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-4)
    pair = TwoTensor(x, x.clone()).requires_grad_()
    kp.ops.rms_norm(pair, weight).sum().backward()
    torch.testing.assert_close(pair.grad.b, theirs[0].sum((0, 1, 2)), atol=1e-5, rtol=1e-4)


def test_the_operator_keeps_torchs_rules_and_checks_shapes(device):
    x, operator = torch.rand(2, 3, 8, device=device), torch.ops.kernelpick.rms_norm_backward
    checks = ("test_schema", "test_faketensor")
    assert set(
        torch.library.opcheck(operator, (x, x[0, 0], x, None, 1e-6, True), test_utils=checks).values()
    ) == {"SUCCESS"}
    with pytest.raises(kp.InputError, match=r"grad has shape \[3, 2, 8\]"):
        operator(x, x[0, 0], x.view(3, 2, 8), None, 1e-6, True)


def test_every_target_has_a_variant_for_every_width(engine):
    for target, power in itertools.product({each.arch for each in TARGETS.values()}, range(6, 16)):
        picked = engine.pick(rows=4096, width=2**power, dtype="bf16", target=target)
        assert picked.metadata["block_width"] == 2**power or power > 13


@pytest.mark.parametrize("arch", ["sm_90", "gfx942"])
def test_the_picked_programs_fit_a_compute_unit_at_once(engine, arch):
    target = find_target(arch)
    problem = engine._spec.signature.problem({"rows": 8192, "width": 4096, "dtype": "bf16", **BOTH})
    build = engine._case(problem, target, PickOptions()).build()
    binary, resident = build.binaries[0].binary, build.program.variant.metadata["programs_per_cu"]
    assert (binary.spills, build.passed_over) == (0, [])
    assert resident * binary.threads * binary.registers <= target.registers_per_cu
    assert resident * binary.shared_bytes <= target.lds_per_cu
