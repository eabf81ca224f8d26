import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import kernelpick as kp

BACKENDS = ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)]


def whole_numbers(device, *shape):
    """Small enough that every order of summation is exact."""
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randint(-2, 3, shape, generator=generator).to(device, torch.float16).requires_grad_()


def layer(x, weight, bias=None):
    return kp.ops.linear(x, weight, bias).relu()


@pytest.fixture(autouse=True)
def _no_graphs():
    torch.compiler.reset()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("dynamic", "graphs"), [(False, 2), (True, 1)])
def test_each_call_gets_its_own_pick_forward_and_backward(gemm, device, backend, dynamic, graphs):
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(layer, fullgraph=True, dynamic=dynamic, backend=counter)
    for length in (3, 35):
        leaves = [whole_numbers(device, *shape) for shape in [(2, length, 24), (16, 24), (16,)]]
        gemm.configure()
        found = compiled(*leaves)
        gradients = torch.autograd.grad(found.sum(), leaves)
        sizes = {tuple(plan.problem.values[name] for name in "mnk") for plan in gemm._plans.values()}
        assert sizes == {(2 * length, 16, 24), (2 * length, 24, 16), (16, 24, 2 * length)}
        wanted = torch.nn.functional.linear(*leaves).relu()
        assert torch.equal(found, wanted)
        assert all(map(torch.equal, gradients, torch.autograd.grad(wanted.sum(), leaves)))
    assert counter.frame_count == graphs


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_frozen_weight_and_no_bias(device, backend):
    x, weight = whole_numbers(device, 5, 24), whole_numbers(device, 24, 16).detach().T
    found, wanted = torch.compile(layer, fullgraph=True, backend=backend)(x, weight), (x @ weight.T).relu()
    assert torch.equal(found, wanted)
    assert torch.equal(*(torch.autograd.grad(each.sum(), x)[0] for each in (found, wanted)))


def test_a_bad_argument_gets_the_same_error(device):
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    with torch.no_grad(), pytest.raises(kp.InputError, match=r"weight has shape \[16, 8\]"):
        compiled(whole_numbers(device, 5, 24), whole_numbers(device, 16, 8))


def test_the_operator_keeps_torchs_rules(device):
    kp.ops.linear  # noqa: B018 - importing registers the operator
    tensors = [whole_numbers(device, *shape) for shape in [(2, 5, 24), (16, 24), (16,)]]
    assert set(torch.library.opcheck(torch.ops.kernelpick.linear.default, tensors).values()) == {"SUCCESS"}
