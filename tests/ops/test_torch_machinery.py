"""Operations, engines and plans under autograd, autocast, tracers, subclasses and freed storages."""

import copy
import pickle

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import kernelpick as kp
from kernelpick.ops._flops import count_flops
from support import write_toy

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.* is deprecated")


@pytest.fixture
def x(device):
    return torch.ones(16, 16, dtype=torch.float16, device=device)


@pytest.fixture(params=["cold engine", "warm engine", "plan"])
def call(request, gemm, x):
    if request.param == "warm engine":
        gemm(x, x)
    return gemm.plan(x, x) if request.param == "plan" else gemm


def test_an_engine_or_plan_refuses_to_drop_a_derivative(call, x):
    weight = torch.nn.Parameter(x)
    with pytest.raises(kp.InputError, match="weight needs a gradient"):
        call(x, weight)
    with forward_ad.dual_level(), pytest.raises(kp.InputError, match="no forward-mode derivative"):
        call(x, forward_ad.make_dual(x, x.clone()))
    with torch.no_grad():
        assert call(x, weight).eq(16).all()


def test_autograd_notices_what_an_engine_or_plan_overwrote(call, x):
    out = x.clone()
    loss = (torch.nn.Parameter(x) * out).sum()
    call(x, x, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("how", [{}, {"pre_dispatch": True}, {"tracing_mode": "fake"}], ids=str)
def test_make_fx_of_an_engine_or_plan_is_refused(call, x, how):
    with pytest.raises(kp.InputError, match="cannot see its launch"):
        make_fx(lambda x: call(x, x), **how)(x)


def test_other_tracers_of_an_engine_or_plan_are_refused(call, x):
    with pytest.raises(kp.InputError, match=r"torch\.jit\.trace cannot record"):
        torch.jit.trace(lambda x: call(x, x), x)
    with pytest.raises(kp.InputError, match=r"under torch\.func"):
        torch.vmap(lambda x: call(x, x))(x[None])


def test_an_engine_or_plan_is_traced_inside_a_custom_operator(call, x):
    square = torch.library.custom_op(
        "tests::square", lambda x: call(x, x), mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    assert make_fx(lambda x: square(x))(x)(2 * x).eq(64).all()


def test_an_engine_or_plan_runs_between_compiled_graphs(call, x):
    torch.compiler.reset()
    compiled = torch.compile(lambda x: call(x * 2, x) + 1, backend="aot_eager")
    assert [compiled(each).unique().item() for each in (x, 2 * x)] == [33, 129]


def test_a_traced_graph_refuses_a_tangent(x):
    with forward_ad.dual_level():
        graph = make_fx(lambda x: kp.ops.rms_norm(x, x.detach()[0]))(x)
        with pytest.raises(kp.InputError, match="no forward-mode derivative"):
            graph(forward_ad.make_dual(x, x.clone()))


def shrunk(x, nbytes):
    x = x.clone()
    x.untyped_storage().resize_(nbytes)
    return x


UNREADABLE = {
    "wrapper": (lambda x: TwoTensor(x, x), "is of the subclass TwoTensor"),
    "fake": (lambda x: FakeTensorMode().from_tensor(x), "is of the subclass FakeTensor"),
    "freed": (lambda x: shrunk(x, 0), "has no memory"),
    "shrunk": (lambda x: shrunk(x, x.nbytes - 2), "has no memory"),
    "zeros": (lambda x: torch._efficientzerotensor(x.shape, dtype=x.dtype, device=x.device), "has no memory"),
}


@pytest.mark.parametrize("kind", UNREADABLE)
@pytest.mark.filterwarnings("ignore:Accessing the data pointer")
def test_a_tensor_without_its_own_memory_is_never_launched_on(call, x, kind):
    make, words = UNREADABLE[kind]
    kp.ops.linear(x, x)
    for each in (call, kp.ops.linear):
        with pytest.raises(kp.InputError, match=f"^weight {words}"):
            each(x, make(x))
    with pytest.raises(kp.InputError, match=f"^out {words}"):
        call(x, x, out=make(x))


def test_a_freed_tensor_is_not_copied_into_rows(x):
    freed = shrunk(x.view(2, 8, 16).transpose(0, 1), 0)
    for operation, weight in (kp.ops.linear, x), (kp.ops.rms_norm, x[0]):
        with pytest.raises(kp.InputError, match="x has no memory"):
            operation(freed, weight)


def test_a_subclass_with_its_own_memory_runs(call, x):
    class Labelled(torch.Tensor):
        pass

    assert call(x, x.as_subclass(Labelled)).eq(16).all()


def test_autocast_casts_what_it_casts_for_torch(x):
    x = torch.nn.Parameter(x.float())
    q = x.detach()[None, None]
    with torch.autocast(x.device.type, torch.float16):
        ours, theirs = kp.ops.linear(x, x, x[0]), functional.linear(x, x, x[0])
        torch.testing.assert_close(ours, theirs)
        torch.testing.assert_close(
            kp.ops.attention(q, q, q), functional.scaled_dot_product_attention(q, q, q)
        )
        assert kp.ops.rms_norm(ours, ours[0]).dtype == (torch.float32 if x.is_cuda else torch.float16)
        with torch.no_grad():
            compiled = torch.compile(kp.ops.linear, fullgraph=True, backend="aot_eager")
            torch.testing.assert_close(compiled(x, x, x[0]), theirs)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), x) for each in (ours, theirs)))


def test_gradients_under_a_dispatch_mode(x):
    weight = torch.nn.Parameter(x)
    before = kp.ops.linear(x, weight)
    with FlopCounterMode(display=False):
        (before + kp.ops.linear(x, weight)).sum().backward()
    assert weight.grad.eq(32).all()


ROW_WISE = pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (kp.ops.linear, functional.linear),
        (lambda x, w: kp.ops.rms_norm(x, w[0]), lambda x, w: functional.rms_norm(x, [16], w[0], 1e-6)),
    ],
    ids=["linear", "rms_norm"],
)


def leaves(device):
    values = torch.randn(22, 16, generator=torch.Generator().manual_seed(0)).to(device, torch.float16) / 4
    return [each.clone().requires_grad_() for each in (values[:6].view(2, 3, 16), values[6:])]


@ROW_WISE
def test_a_checkpoint_under_a_mode_an_edited_result_and_second_derivatives(ours, theirs, device):
    def derivatives(operation):
        with FlopCounterMode(display=False):  # and run again without it
            out = checkpoint(operation, *inputs, use_reentrant=False)
        out = operation(*inputs).mul_(2) * out
        first = torch.autograd.grad(out.sum() / 16, inputs, create_graph=True)
        return first, torch.autograd.grad(sum(each.square().sum() for each in first) / 16, inputs)

    inputs = leaves(device)
    torch.testing.assert_close(derivatives(ours), derivatives(theirs), atol=1e-2, rtol=1e-2)


@ROW_WISE
def test_a_traced_graph_takes_other_strides(ours, theirs, device):
    x, weight = (each.detach() for each in leaves(device))
    graph = make_fx(lambda x, weight: ours(x, weight))(x, weight)
    found = graph(x.transpose(0, 1).contiguous().transpose(0, 1), weight)
    torch.testing.assert_close(found, theirs(x, weight), atol=1e-3, rtol=2e-3)


def test_a_frozen_linear_keeps_no_activation(x):
    rows = (leaf := torch.nn.Parameter(x))[None] * 1
    out = kp.ops.linear(rows, x)
    rows.zero_()  # which autograd would refuse, had it been saved
    assert torch.autograd.grad(out.sum(), leaf)[0].eq(16).all()


def every_operation(device):
    """Each one's call, and its flops."""

    def ones(*shape, dtype=torch.float16):
        return torch.ones(shape, dtype=dtype, device=device)

    x, q, cache = ones(3, 2, 16).transpose(0, 1), ones(1, 5, 4, 16).transpose(1, 2), ones(2, 16, 2, 16)
    k, paging, ops = ones(1, 2, 7, 16), [ones(3, 1, dtype=torch.int32), ones(3, dtype=torch.int32)], kp.ops
    return {
        "linear": (lambda: ops.linear(x, ones(8, 16)), 2 * 6 * 8 * 16),
        "rms_norm": (lambda: ops.rms_norm(x, ones(16), residual=x)[1], 0),
        "attention": (lambda: ops.attention(q, k, k), 4 * 4 * 5 * 7 * 16),
        "paged_attention": (
            lambda: ops.paged_attention(ones(3, 4, 16), cache, cache, *paging, max_seqlen_k=9),
            4 * 3 * 4 * 9 * 16,
        ),
        "mla_decode": (
            lambda: ops.mla_decode(ones(3, 4, 320), ones(2, 16, 320), *paging, max_seqlen_k=9),
            2 * 3 * 4 * 9 * (320 + 256),
        ),
    }


@pytest.mark.parametrize("name", every_operation("meta"))
def test_an_operation_is_profiled_counted_and_takes_meta_tensors(name, device):
    (call, flops), (on_meta, _) = every_operation(device)[name], every_operation("meta")[name]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as seen:
        real, _ = call(), call()
    events = [each for each in seen.events() if "kernelpick" in each.name]
    assert [each.name for each in events] == [f"kernelpick::{name}"] * 2 and events[1].input_shapes[0]
    meta = on_meta()
    assert (meta.is_meta, meta.shape, meta.stride(), meta.dtype) == (
        True,
        real.shape,
        real.stride(),
        real.dtype,
    )
    with FlopCounterMode(display=False) as counter:
        on_meta()
    assert counter.get_total_flops() == flops


def test_meta_tensors_are_checked_and_have_gradients():
    x, weight = (
        torch.ones(rows, 16, dtype=torch.float16, device="meta", requires_grad=True) for rows in (4, 8)
    )

    def step(linear, rms_norm):
        return torch.autograd.grad(linear(rms_norm(x, weight[0]), weight).sum(), [x, weight])

    assert [each.shape for each in step(kp.ops.linear, kp.ops.rms_norm)] == [x.shape, weight.shape]
    with FlopCounterMode(display=False) as ours:
        step(kp.ops.linear, kp.ops.rms_norm)
    with FlopCounterMode(display=False) as theirs:
        step(functional.linear, torch.mul)
    assert ours.get_total_flops() == theirs.get_total_flops() > 0
    for result in kp.ops.linear(x[None], weight), kp.ops.rms_norm(x[None], weight[0]):
        assert result.relu_().requires_grad
    with pytest.raises(kp.InputError, match="weight has shape"):
        kp.ops.linear(x, weight[:, :8])


def test_a_counter_learns_of_an_operator_that_is_defined_under_it():
    with FlopCounterMode(display=False) as counter:
        schema = "(Tensor x) -> Tensor"
        late = torch.library.custom_op("kernelpick::late", torch.clone, mutates_args=(), schema=schema)
        count_flops("late", lambda x: x[0])
        late(torch.ones(3))
    assert counter.get_total_flops() == 3


def test_copies_of_a_module_share_its_engine_and_plan(gemm, x):
    module = torch.nn.Module()
    module.gemm, module.plan = gemm, gemm.plan(x, x)
    twin = copy.deepcopy(module)
    assert (twin.gemm, twin.plan, copy.copy(module.plan)) == (gemm, module.plan, module.plan)
    with pytest.raises(kp.InputError, match=r"store plan\.to_json"):
        pickle.dumps(module)


def test_a_pickled_engine_keeps_its_configuration(gemm, x, tmp_path):
    assert pickle.loads(pickle.dumps(gemm)) is gemm
    gemm.configure(knobs={"split_k": 2})
    stored = pickle.dumps(gemm)
    gemm.configure(knobs={"split_k": 1})
    engines = pickle.loads(stored), gemm
    assert [each.pick(m=4, n=32, k=256, dtype="fp16").metadata["split_k"] for each in engines] == [2, 1]
    toy = pickle.loads(pickle.dumps(kp.engine(write_toy(tmp_path))))
    assert toy(x.float().flatten()).eq(2).all()
