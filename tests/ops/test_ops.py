"""What holds for every operation, on the GPU where there is one, and otherwise in the interpreter."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import kernelpick as kp
from kernelpick.jit.device import device_of


def paging(x):
    table = torch.zeros(1, 1, dtype=torch.int32, device=x.device)
    return {"block_table": table, "seqlens_k": table[0] + 1, "max_seqlen_k": 1}


# Of one tensor, shaped [1, 1, 320]
OPERATIONS = {
    "linear": lambda x: kp.ops.linear(x, x[0]),
    "rms_norm": lambda x: kp.ops.rms_norm(x, x[0, 0]),
    "attention": lambda x: kp.ops.attention(*[x[None, ..., :256]] * 3),
    "paged_attention": lambda x, **out: kp.ops.paged_attention(
        x[..., :256], *[x[None, ..., :256]] * 2, **paging(x), **out
    ),
    "mla_decode": lambda x, **out: kp.ops.mla_decode(x, x, **paging(x), **out),
}


@pytest.fixture
def x(device):
    return torch.ones(1, 1, 320, dtype=torch.float16, device=device)


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_a_tangent_is_refused_and_not_dropped(x, name):
    with forward_ad.dual_level():
        assert OPERATIONS[name](x).isfinite().all()
        with pytest.raises(kp.InputError, match=f"{name} has no forward-mode derivative"):
            OPERATIONS[name](forward_ad.make_dual(x, x.clone()))


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize("how", [{}, {"pre_dispatch": True}, {"tracing_mode": "fake"}], ids=str)
def test_make_fx_records_the_operation(x, name, how):
    wanted = OPERATIONS[name](-2 * x)
    assert torch.equal(make_fx(lambda x: OPERATIONS[name](x), **how)(x)(-2 * x), wanted)


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.filterwarnings("ignore:`torch.jit.* is deprecated")
def test_other_tracers_are_refused(x, name):
    with pytest.raises(kp.InputError, match=f"torch.jit.trace cannot record {name}"):
        torch.jit.trace(lambda x: OPERATIONS[name](x), x)
    for transformed in torch.vmap(OPERATIONS[name]), torch.func.functionalize(OPERATIONS[name]):
        with pytest.raises(kp.InputError, match=f"{name} does not work under torch.func"):
            transformed(x[None])


@pytest.mark.parametrize("name", ["paged_attention", "mla_decode"])
def test_autograd_notices_that_out_was_overwritten(x, name):
    out = x.new_zeros(1, 1, 256)
    loss = (torch.ones_like(out, requires_grad=True) * out).sum()
    OPERATIONS[name](x, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("name", OPERATIONS)
def test_inference_mode(x, name):
    with torch.inference_mode():
        found = OPERATIONS[name](x.clone())
    assert torch.equal(found, OPERATIONS[name](x))


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_repeated_call_plans_nothing_and_reads_its_own_tensors(x, name, monkeypatch):
    first = OPERATIONS[name](x)
    monkeypatch.delattr(kp.Engine, "_plan_for_call")
    again, negated = OPERATIONS[name](x.clone()), OPERATIONS[name](-2 * x)
    assert torch.equal(again, first)
    assert again.data_ptr() != first.data_ptr()
    assert negated.shape == first.shape
    assert not torch.equal(negated, first)


def test_batches_with_the_same_rows_keep_their_own_shapes_and_order(device):
    rows, weight = (torch.randint(-2, 3, (count, 16), device=device).half() for count in (6, 8))
    views = [rows, rows.view(2, 3, 16), rows.view(3, 2, 16), rows.view(2, 3, 16).transpose(0, 1), rows[0]]
    for x in views * 2:
        assert torch.equal(kp.ops.linear(x, weight), (x.float() @ weight.float().T).half())
        out, summed = kp.ops.rms_norm(x, weight[0], residual=x.contiguous())
        assert torch.equal(summed, 2 * x)
        torch.testing.assert_close(out, torch.nn.functional.rms_norm(2 * x, [16], weight[0], 1e-6))


def test_a_call_that_differs_from_an_earlier_one_only_in_a_type_is_checked(x):
    q = x[None, ..., :64]
    kp.ops.attention(q, q, q, True, window=1)
    for causal, window, words in [(1, 1, "must be a bool"), (True, True, "must be a Python int")]:
        with pytest.raises(kp.InputError, match=words):
            kp.ops.attention(q, q, q, causal, window=window)
    with pytest.raises(kp.InputError, match="scale"):
        kp.ops.attention(q, q, q, True, [1.0], window=1)


def test_the_rms_norm_operator_takes_any_rows(device):
    """Rows that have to be copied must not be read from the original, by the copy's strides."""
    rows = torch.randn(6, 16, device=device).half()
    kp.ops.rms_norm(rows.view(2, 3, 16), rows[0])
    for x in rows.view(2, 3, 16), rows.view(3, 2, 16).transpose(0, 1), rows[:3].expand(2, 3, 16):
        found = torch.ops.kernelpick.rms_norm(x, rows[0], x, 1e-6)
        assert all(map(torch.equal, found, kp.ops.rms_norm(x, rows[0], residual=x)))


def test_the_attention_operators_take_a_window_of_0_for_none(x):
    q, out = x[None, ..., :256], x.new_zeros(1, 1, 256)
    assert torch.equal(torch.ops.kernelpick.attention(q, q, q, None, False, None, 0), q)
    table, lengths, length = paging(x).values()
    torch.ops.kernelpick.paged_attention(q[0], q, q, None, table, lengths, None, out, length, False, None, 0)
    assert torch.equal(out, q[0])


UNREADABLE = {
    "a list": (torch.Tensor.tolist, "must be a tensor, not list"),
    "COO": (torch.Tensor.to_sparse, "must be a dense tensor"),
    "CSR": (torch.Tensor.to_sparse_csr, "must be a dense tensor"),
}


@pytest.mark.parametrize("kind", UNREADABLE)
@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.filterwarnings("ignore:Sparse")
def test_an_argument_that_is_no_dense_tensor_is_named(x, kind, grad):
    make, words = UNREADABLE[kind]
    bad, q, parameter = make(x), x[None, ..., :64], torch.nn.Parameter(x)
    calls = [
        ("x", lambda: kp.ops.linear(bad, x[0])),
        ("weight", lambda: kp.ops.linear(parameter, make(x[0]))),
        ("x", lambda: kp.ops.rms_norm(bad, x[0, 0])),
        ("residual", lambda: kp.ops.rms_norm(parameter, x[0, 0], residual=bad)),
        ("residual", lambda: kp.ops.rms_norm(parameter[0], x[0, 0], residual=make(x[0]))),
        ("q", lambda: kp.ops.attention(make(q), q, q)),
    ]
    for name, call in calls:
        with torch.set_grad_enabled(grad), pytest.raises(kp.InputError, match=f"^{name} {words}"):
            call()


@pytest.mark.gpu
@pytest.mark.parametrize("pack", ["gemm_tiled", "gemm_tma"])
def test_a_launch_can_be_a_threads_first_use_of_the_gpu(device, pack):
    """Such a thread has no current context, and descriptors are encoded before Triton gives it one."""
    if "tma" in pack and device_of(device).target.arch != "sm_90":
        pytest.skip("needs sm_90")
    x = torch.ones(64, 64, dtype=torch.float16, device=device)
    plan = kp.engine("gemm").plan(x, x, knobs={"pack": pack, "split_k": 1})
    out = torch.zeros_like(x)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(plan.launch, x, x, None, out).result()
    assert torch.equal(out, 64 * x)


def test_tma_reads_keys_whose_rows_overlap(device):
    if device_of(device).target.arch != "sm_90":
        pytest.skip("needs sm_90")
    torch.manual_seed(0)
    values = torch.randn(8 * 128 + 320, device=device).half()
    queries, sdpa = (
        torch.randn(1, 1, 32, 320, device=device).half(),
        torch.nn.functional.scaled_dot_product_attention,
    )
    q, keys = queries[..., :64], values.unfold(0, 64, 8)[None, None, :128]
    sizes = {"batch": 1, "kv_heads": 1, "seqlen_q": 32, "seqlen_k": 128}
    plan = kp.engine("attention").plan(q, keys, keys, **sizes, knobs={"pack": "attention_prefill_tma"})
    torch.testing.assert_close(
        plan(q, keys, keys).float(), sdpa(q.float(), keys.float(), keys.float()), atol=5e-3, rtol=0
    )

    cache = values.unfold(0, 320, 8)[None, :128]
    table = torch.zeros(1, 1, dtype=torch.int32, device=device)
    tensors = (queries[0], cache, table, table[0] + 100)
    sizes = {"seqlen_k": 128, "latent": 256, "pages": 1, "table_width": 1}
    found = kp.engine("mla_decode").plan(*tensors, **sizes, knobs={"tma": True})(*tensors)
    wanted = sdpa(queries[0].float(), cache[:, :100].float(), cache[:, :100, :256].float())
    torch.testing.assert_close(found.float(), wanted, atol=5e-3, rtol=0)
