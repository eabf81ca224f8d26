"""These run on the GPU where there is one, and otherwise in Triton's interpreter."""

import itertools
import math
from dataclasses import replace

import gluon_stand_in
import numpy as np
import pytest
import torch
from attention_inputs import DTYPES, masks, normal
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

import kernelpick as kp
from kernelpick.jit.backend import lower
from kernelpick.jit.device import device_of
from kernelpick.packs.attention import host
from kernelpick.runtime.compiling import load_program
from kernelpick.tuning.harness.host import Expected, Host

PAGED = {"page_size": 16, "block_table": True, "seqlens_k": True}
SPLIT = {"pack": "attention_3d", "splits": 2}


@pytest.fixture
def engine():
    engine = kp.engine("attention")
    yield engine
    engine.configure()


@pytest.fixture
def hopper(device, monkeypatch):
    """With no GPU, Gluon kernels run in a stand-in."""
    if device_of(device).target.arch != "sm_90":
        pytest.skip("needs sm_90")
    if device_of(device).interpreted:
        gluon_stand_in.install(monkeypatch)


@pytest.fixture(params=["2d", "3d", "prefill", "prefill_tma"])
def each_pack(request, engine):
    if request.param.startswith("prefill_"):
        request.getfixturevalue("hopper")
    engine.configure(knobs={"pack": f"attention_{request.param}"})


@pytest.fixture
def fma(monkeypatch):
    """Makes the interpreter round a product and a subtraction from it once, as a GPU does."""
    multiply, subtract, latest = InterpreterBuilder.create_fmul, InterpreterBuilder.create_fsub, [None, None]

    def fmul(self, a, b):
        latest[:] = multiply(self, a, b), a.data.astype(float) * b.data
        return latest[0]

    def fsub(self, a, b):
        if a is not latest[0]:
            return subtract(self, a, b)
        return TensorHandle((latest[1] - b.data).astype(a.data.dtype), a.dtype.scalar)

    monkeypatch.setattr(InterpreterBuilder, "create_fmul", fmul)
    monkeypatch.setattr(InterpreterBuilder, "create_fsub", fsub)


def by_definition(q, k, v, first_place, causal=True, window=None, sinks=None, scale=None):
    """One sequence's [heads, length, head_size] tensors, a query at a time, in float64."""
    out = torch.zeros_like(q, dtype=torch.float64)
    scale = q.shape[2] ** -0.5 if scale is None else scale
    for head, query in itertools.product(range(len(q)), range(q.shape[1])):
        end = max(first_place + query + 1, 0) if causal else None
        seen = slice(max(end - window, 0) if window else 0, end)
        keys, values = (each[head * len(k) // len(q), seen].double() for each in (k, v))
        logits = keys @ q[head, query].double() * scale
        if sinks is not None:
            logits = torch.cat([logits, sinks[head, None].double()])
        out[head, query] = logits.softmax(0)[: len(keys)] @ values
    return out


def assert_close(found, exact):
    """Within two roundings of the largest result."""
    assert found.shape == exact.shape
    assert (found - exact).abs().max() <= torch.finfo(found.dtype).eps * exact.abs().max()


class Cache:
    """Paged sequences. Slots that no query sees hold NaN, and unused entries of the table are far outside."""

    def __init__(self, device, counts, lengths, page_size=16, window=None, dtype=torch.float16, spare=0):
        self.counts, self.window, width = counts, window, 208 // page_size + 1
        self.q = normal(device, sum(counts) + spare, 3, 64, dtype=dtype)
        self.dense = [normal(device, 2, 1, length, 64, dtype=dtype) for length in lengths]
        cache = torch.full((len(lengths) * width, 2, page_size, 1, 64), math.nan, dtype=dtype, device=device)
        table = torch.full((len(lengths), width), 2**30, device=device)
        order = torch.randperm(len(cache), generator=torch.Generator().manual_seed(0)).to(device)
        for place, (count, length) in enumerate(zip(counts, lengths, strict=True)):
            keys = torch.arange(max(length - count + 1 - window, 0) if window else 0, length, device=device)
            pages = table[place, keys // page_size] = order[place * width + keys // page_size]
            cache[pages, :, keys % page_size] = self.dense[place][:, :, keys].permute(2, 0, 1, 3)
        lengths = torch.tensor(lengths, dtype=torch.int32, device=device)
        self.tensors = (self.q, cache[:, 0], cache[:, 1], table.int(), lengths)
        self.offsets = torch.tensor([0, *itertools.accumulate(counts)], dtype=torch.int32, device=device)

    def exact(self, **options):
        out = torch.zeros_like(self.q, dtype=torch.float64)
        for first, count, (k, v) in zip(self.offsets.tolist(), self.counts, self.dense, strict=False):
            q = self.q[first : first + count].transpose(0, 1)
            result = by_definition(q, k, v, k.shape[1] - count, window=self.window, **options)
            out[first : first + count] = result.transpose(0, 1)
        return out


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("seqlen_q", "seqlen_k", "head_size", "causal"),
    [(70, 70, 128, True), (20, 90, 64, True), (90, 20, 64, True), (33, 150, 256, False), (1, 600, 80, False)],
)
def test_as_sdpa_with_grouped_queries(device, dtype, seqlen_q, seqlen_k, head_size, causal):
    q = normal(device, 1, seqlen_q, 2, head_size, dtype=dtype).transpose(1, 2)
    k, v = normal(device, 2, 1, 1, seqlen_k, head_size, dtype=dtype)
    options = {"is_causal": causal, "enable_gqa": True}
    exact = scaled_dot_product_attention(q.float(), k.float(), v.float(), **options)
    theirs = scaled_dot_product_attention(q, k, v, **options)
    error = (kp.ops.attention(q, k, v, causal) - exact).abs().max()
    assert error <= 2 * (theirs - exact).abs().max() + host.ERROR_FLOOR


@pytest.mark.parametrize("pack", ["2d", "3d", "prefill"])
@pytest.mark.parametrize("scale", [-0.2, 0.0, 30.0])
def test_odd_strides_and_any_scale(engine, device, pack, scale):
    engine.configure(knobs=SPLIT if pack == "3d" else {"pack": f"attention_{pack}"})
    q = normal(device, 1, 1, 17, 49)[..., 1::2]
    k = normal(device, 1, 1, 24, 21).transpose(2, 3)
    v = normal(device, 1, 1, 21, 1).expand(1, 1, 21, 24)
    found = kp.ops.attention(q, k, v, True, scale)
    assert_close(found[0], by_definition(q[0], k[0], v[0], 0, scale=scale))


@pytest.mark.parametrize(
    "knobs",
    [
        {"pack": "attention_2d"},
        {"pack": "attention_prefill", "block_m": 64, "block_n": 32},
        {"pack": "attention_prefill_tma", "block_m": 64, "block_n": 32, "lag": False},
        {"pack": "attention_prefill_tma", "block_m": 64, "block_n": 32, "lag": True},
    ],
)
def test_a_window_and_sinks_on_dense_keys(engine, device, knobs):
    if "tma" in knobs["pack"] and device_of(device).target.arch != "sm_90":
        pytest.skip("needs sm_90")
    engine.configure(knobs=knobs)
    q, (k, v) = normal(device, 1, 1, 190, 64), normal(device, 2, 1, 1, 170, 64)
    sinks = torch.tensor([2.0], device=device)
    found = kp.ops.attention(q, k, v, True, window=110, sinks=sinks)
    assert_close(found[0], by_definition(q[0], k[0], v[0], 0, window=110, sinks=sinks))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("scale", [0.3, -1e20])
def test_huge_logits_that_tie_share_the_softmax(each_pack, fma, device, dtype, scale):
    q, k, v = normal(device, 3, 1, 1, 150, 16, dtype=dtype)
    q, k = q[:, :, :16].sign() * 2**15, k.sign() * 2**15
    assert_close(
        kp.ops.attention(q, k, v, scale=scale)[0], by_definition(q[0], k[0], v[0], 0, False, scale=scale)
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("scale", [0.3, 1.0, -2.0])
def test_huge_logits_of_every_size_as_the_peak_rises(each_pack, fma, device, dtype, scale):
    """Rows' peaks have either sign and sizes of 2**12 to 2**31, and rise by an eighth after 140 keys.

    The logits are exact in fp32, and the keys at a peak differ in their last bits.
    """
    q, k = torch.zeros(1, 1, 128, 16), torch.zeros(1, 1, 280, 16)
    size = 2 ** torch.cat([torch.linspace(12, 25, 24), torch.linspace(25, 31, 40)]).repeat(2)
    sign = torch.tensor([1, -1]).repeat_interleave(64)
    q[..., 0], q[..., 1] = sign * size / 2**16, 2 ** size.log2().floor() / 2**18
    q[..., 2], q[..., 3] = q[..., 0], size / 2**16
    k[..., 0], k[..., 1], k[..., 2], k[..., 140:, 3] = 2**15, -(torch.arange(280) % 5) / 16, 2**15, 2**13
    q, k = q.to(device, dtype), (k * math.copysign(1, scale)).to(device, dtype)
    v = normal(device, 1, 1, 280, 16, dtype=dtype) + 1
    assert_close(
        kp.ops.attention(q, k, v, scale=scale)[0], by_definition(q[0], k[0], v[0], 0, False, scale=scale)
    )


@pytest.mark.parametrize(("scale", "size"), [(1.0, 2732), (0.25, 43712), (-2.0, 43712)])
def test_sinks_among_huge_logits(each_pack, fma, device, scale, size):
    q, k = torch.zeros(2, 1, 4, 20, 16, device=device)
    q[..., 0], k[..., 0] = torch.tensor([-1.0, 1.0]).repeat(10) * size, 2**15
    q, k, v = q.half(), k.half(), normal(device, 1, 4, 20, 16)
    sinks = torch.tensor([-math.inf, -1, 0.99, 1], device=device) * abs(scale) * size * 2**15
    found = kp.ops.attention(q, k, v, True, scale, sinks=sinks)
    assert_close(found[0], by_definition(q[0], k[0], v[0], 0, sinks=sinks, scale=scale))


def test_an_average_of_the_greatest_fp16_value_is_finite_and_of_infinity_is_not(each_pack, device):
    q, k = torch.zeros(2, 1, 1, 64, 16, dtype=torch.float16, device=device)
    v = torch.full_like(k, 65504)
    q[..., 0], k[:, :, 1:, 0], v[..., 1] = 1, -1, math.inf
    found = kp.ops.attention(q, k, v, scale=-math.log(0.50025))  # a weight that fp16 rounds up
    assert (found[..., 0] == 65504).all() and not found[..., 1].isfinite().any()


def test_keys_after_the_last_causal_query_may_hold_nan(each_pack, device):
    q, cache = normal(device, 1, 1, 20, 16), normal(device, 1, 1, 40, 16)
    cache[:, :, 20:] = math.nan
    assert_close(kp.ops.attention(q, cache, cache, True)[0], by_definition(q[0], cache[0], cache[0], 0))


@pytest.mark.parametrize("pack", ["attention_prefill", "attention_prefill_tma"])
def test_persistent_programs_share_every_tile(engine, device, pack):
    """On a device of one unit, so that tiles go in pairs and then singly."""
    here = device_of(device)
    if "tma" in pack and here.target.arch != "sm_90":
        pytest.skip("needs sm_90")
    target = replace(here.target, cu_count=1)
    sizes = {"batch": 1, "heads": 5, "kv_heads": 5, "seqlen_q": 70, "seqlen_k": 70, "head_size": 16}
    problem = engine._spec.signature.problem(sizes | {"dtype": "fp16", "causal": True})
    many = problem.values | {"batch": 4096}
    variant = engine.pick(**many, knobs={"pack": pack, "persistent": 2, "block_m": 64})
    program = lower(engine._spec, variant, problem, target)
    assert program.steps[0].grid == (2, 1, 1)
    check_program(engine, program, device)


@pytest.mark.parametrize(
    ("head_size", "block_m", "block_n", "ping_pong", "extra"),
    [
        (128, 128, 128, True, {"causal": True}),
        (72, 128, 64, False, {"causal": True, "window": 70, "sinks": True}),
        (96, 128, 128, True, {"seqlen_k": 77}),
        (64, 192, 128, True, {"causal": True, "window": 20, "seqlen_k": 100}),  # later rows see nothing
        (160, 128, 128, True, {"seqlen_k": 256, "scale": -0.1}),  # one stage of queries
        (192, 128, 64, True, {"seqlen_q": 17, "seqlen_k": 1}),  # two
    ],
)
def test_warp_specialised_programs_go_round_their_rings(
    engine, device, hopper, head_size, block_m, block_n, ping_pong, extra
):
    """Two programs share all the tiles."""
    sizes = {"batch": 3, "heads": 3, "kv_heads": 1, "seqlen_q": 260, "seqlen_k": 300, "head_size": head_size}
    problem = engine._spec.signature.problem(sizes | {"dtype": "fp16"} | extra)
    knobs = {"pack": "attention_prefill_hopper", "block_m": block_m, "block_n": block_n}
    variant = engine.pick(**problem.values, knobs=knobs | {"ping_pong": ping_pong})
    program = lower(engine._spec, variant, problem, replace(device_of(device).target, cu_count=2))
    assert [step.grid for step in program.steps] == [(2, 1, 1)]
    check_program(engine, program, device)


@pytest.mark.parametrize(("head_size", "rest"), [(40, 16), (72, 16), (88, 32), (192, 64)])
def test_a_head_in_two_parts(engine, device, hopper, head_size, rest):
    sizes = {"batch": 1, "heads": 2, "kv_heads": 1, "seqlen_q": 90, "seqlen_k": 77, "head_size": head_size}
    values = sizes | {"dtype": "fp16", "causal": True, "window": 50, "sinks": True}
    variant = engine.pick(**values, knobs={"pack": "attention_prefill_tma", "block_n": 32, "lag": rest == 32})
    program = lower(engine._spec, variant, engine._spec.signature.problem(values), device_of(device).target)
    assert f"[1, 1, 32, {rest}]" in program.steps[0].request.spec
    check_program(engine, program, device)


def by_math(q, k, v, mask, causal=False, scale=None):
    if causal:
        seen = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).tril()
        mask = mask & seen if mask.dtype == torch.bool else torch.where(seen, mask, -math.inf)
    mask = mask.expand(*q.shape[:3], k.shape[2])
    with sdpa_kernel(SDPBackend.MATH):
        given = q.float(), k.float(), v.float(), mask if mask.dtype == torch.bool else mask.float()
        return scaled_dot_product_attention(*given, scale=scale, enable_gqa=True)


@pytest.mark.parametrize(
    ("name", "each_pack"),
    [  # the interpreter is slow, so there the packs take turns
        pytest.param(name, pack, marks=[] if (row - column) % 4 == 0 else pytest.mark.gpu)
        for row, name in enumerate(masks("cpu", 1, 1))
        for column, pack in enumerate(["prefill_tma", "2d", "prefill", "3d"])
    ],
    indirect=["each_pack"],
)
def test_masks_as_sdpa(each_pack, device, name):
    q, (k, v) = normal(device, 2, 2, 17, 16), normal(device, 2, 2, 1, 150, 16)
    mask, causal = masks(device, 17, 150)[name], name.endswith("keys")
    scale = -0.3 if name == "scattered" else None
    assert_close(
        kp.ops.attention(q, k, v, causal, scale, attn_mask=mask), by_math(q, k, v, mask, causal, scale)
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("additive", [False, True])
def test_a_step_of_decoding_reads_only_the_used_part_of_a_static_cache(engine, device, dtype, additive):
    engine.configure(knobs=SPLIT)
    q, (k, v) = normal(device, 2, 2, 1, 16, dtype=dtype), normal(device, 2, 2, 1, 5000, 16, dtype=dtype)
    keys = torch.arange(5000, device=device)
    mask = (keys < 4200) & (keys >= keys[[4100, 4199]].view(2, 1, 1, 1))
    mask = torch.where(mask, 0, torch.finfo(torch.float32).min) if additive else mask
    exact = by_math(q, k, v, mask)
    v[:, :, :3900] = v[:, :, 4200:] = math.nan
    assert_close(kp.ops.attention(q, k, v, attn_mask=mask), exact)


@pytest.mark.parametrize(
    ("pack", "extra"),
    [
        ("2d", {"mask_dtype": "fp16", "mask_queries": 20, "seqlen_k": 24}),
        ("3d", {"mask_queries": 20, "sinks": True}),
        ("prefill", {"mask_dtype": "fp16", "mask_heads": 2, "seqlen_k": 24}),
        ("prefill_tma", {"mask": False, "sinks": True}),
        ("prefill_hopper", {"mask": False, "sinks": True, "batch": 2, "seqlen_q": 150}),
    ],
)
def test_the_log_sum_exp_under_the_host_modules_masks(engine, device, hopper, pack, extra):
    sizes = {"batch": 1, "heads": 2, "kv_heads": 1, "seqlen_q": 20, "seqlen_k": 19, "head_size": 40}
    values = sizes | {"dtype": "fp16", "causal": True, "window": 9, "mask": True, "lse": True} | extra
    problem = engine._spec.signature.problem(values)
    variant = engine.pick(**values, knobs={"pack": f"attention_{pack}"})
    check_program(engine, lower(engine._spec, variant, problem, device_of(device).target), device)


def check_program(engine, program, device):
    """As a sweep checks it, with NaN in the output and the workspace."""
    owner = Host(engine._spec)
    tensors = owner.tensors(program.problem, 0, device)
    expected = Expected.from_reference(owner, program.problem, tensors)
    for name in expected.values:
        tensors[name].fill_(math.nan)
    workspace = torch.full((program.workspace_bytes,), 255, dtype=torch.uint8, device=device)
    load_program(engine._spec, program, device_of(device))(**tensors, workspace=workspace)
    assert expected.fault(tensors) == ""


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("knobs", [{"pack": "attention_2d", "block_m": 16}, SPLIT | {"block_m": 16}])
@pytest.mark.parametrize(
    ("page_size", "window", "causal"), [(16, None, True), (32, 70, True), (64, None, False)]
)
def test_ragged_queries_on_a_paged_cache(engine, device, dtype, knobs, page_size, window, causal):
    engine.configure(knobs=knobs)
    cache = Cache(device, [1, 7, 0, 2, 4], [200, 90, 30, 0, 2], page_size, window, dtype, spare=2)
    sinks = torch.tensor([-math.inf, 1.0, 200.0], dtype=dtype, device=device) if window else None
    out = torch.full((len(cache.q), 3, 65), math.nan, dtype=dtype, device=device)[..., 1:]
    options = {"cu_seqlens_q": cache.offsets, "is_causal": causal, "window": window, "sinks": sinks}
    assert kp.ops.paged_attention(*cache.tensors, max_seqlen_k=200, out=out, **options) is out
    assert_close(out, cache.exact(causal=causal, sinks=sinks))
    assert not out[8:10].any() and not out[-2:].any()


@pytest.mark.parametrize("knobs", [{"pack": "attention_2d"}, SPLIT])
def test_a_page_outside_the_cache_reads_as_zeros(engine, device, knobs):
    engine.configure(knobs=knobs)
    q, memory = normal(device, 1, 3, 64), normal(device, 4, 16, 1, 64)
    table = torch.tensor([[0, -1, 2, 2**31 - 1, -(2**31), 1]], dtype=torch.int32, device=device)
    found = kp.ops.paged_attention(q, memory[1:3], memory[1:3], table, table[0, 3:4], max_seqlen_k=96)
    keys = torch.cat([memory[1], *[memory[0] * 0] * 4, memory[2]]).transpose(0, 1)
    assert_close(found[0], by_definition(q.transpose(0, 1), keys, keys, 95)[:, 0])


@pytest.mark.parametrize("knobs", [{"pack": "attention_2d"}, SPLIT])
@pytest.mark.parametrize("offsets", [[3, -(2**31), 4], [-9, 2, 2**31 - 1], [4, 0, 4], [9, 5, 1]], ids=str)
def test_no_offsets_reach_outside_q_or_out(engine, device, knobs, offsets):
    engine.configure(knobs=knobs)
    cache = Cache(device, [2, 2], [20, 20])
    around_q, around_out = cache.q.new_full((2, 64, 3, 64), math.nan)
    q, out = around_q[30:34].copy_(cache.q), around_out[30:34].zero_()
    options = {"cu_seqlens_q": cache.offsets.new_tensor(offsets), "max_seqlen_k": 20}
    kp.ops.paged_attention(q, *cache.tensors[1:], **options, out=out)
    assert out.isfinite().all() and around_out.isfinite().sum() == out.numel()


@pytest.mark.parametrize("knobs", [{"pack": "attention_2d"}, SPLIT])
def test_tokens_before_the_first_sequence_give_zeros(engine, device, knobs):
    engine.configure(knobs=knobs)
    cache = Cache(device, [2, 1], [20, 5], spare=8)
    options = {"cu_seqlens_q": cache.offsets + 7, "out": torch.full_like(cache.q, math.nan)}
    found = kp.ops.paged_attention(cache.q.roll(7, 0), *cache.tensors[1:], max_seqlen_k=20, **options)
    assert_close(found.roll(-7, 0), cache.exact())


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("window", [None, 70])
def test_a_token_has_the_same_bits_however_its_prompt_is_cut(engine, device, monkeypatch, dtype, window):
    # The interpreter's BLAS rounds by a row's place in the tile, which a GPU does not.
    monkeypatch.setattr(np, "matmul", lambda a, b, dtype: (a.astype(float) @ b).astype(dtype))
    engine.configure(batch_invariant=True)
    cache = Cache(device, [140], [140], dtype=dtype)
    q, *paging, length = cache.tensors
    dense = q.transpose(0, 1)[None], *cache.dense[0][:, None]
    whole = kp.ops.attention(*dense, True, window=window)[0].transpose(0, 1)
    for first, end in [(0, 101), (101, 138), (138, 139), (139, 140)]:
        offsets = length.new_tensor([0, end - first]) if end - first > 1 else None
        options = {"cu_seqlens_q": offsets, "max_seqlen_k": end, "window": window}
        part = kp.ops.paged_attention(q[first:end], *paging, length.new_tensor([end]), **options)
        assert torch.equal(part, whole[first:end])
    if window is None:
        assert torch.equal(kp.ops.attention(dense[0][:, :, -1:], *dense[1:])[0, :, 0], whole[-1])


def test_more_sequences_than_one_scan_reads(engine, device):
    counts = [0] * 126 + [1, 1, 0, 1]
    cache = Cache(device, counts, [3 * count for count in counts], page_size=256)
    found = kp.ops.paged_attention(*cache.tensors, max_seqlen_k=3, cu_seqlens_q=cache.offsets)
    assert_close(found, cache.exact())


@pytest.mark.parametrize("splits", [1, 3])
def test_one_plan_serves_any_lengths_whatever_the_typical_one(engine, device, splits):
    engine.configure(knobs={"splits": splits, "block_n": 32})
    for lengths in ([200, 1], [0, 65]):
        cache = Cache(device, [1, 1], lengths)
        found = kp.ops.paged_attention(*cache.tensors, max_seqlen_k=200, typical_seqlen_k=100)
        assert_close(found, cache.exact())
    assert len(engine._plans) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("knobs", [{"pack": "attention_2d"}, SPLIT])
def test_a_captured_graph_replays_at_any_ragged_lengths(engine, device, knobs):
    engine.configure(knobs=knobs)
    held = Cache(device, [4, 4, 4], [200, 200, 200])
    options = {"max_seqlen_k": 200, "cu_seqlens_q": held.offsets, "out": torch.empty_like(held.q)}
    kp.ops.paged_attention(*held.tensors, **options)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = kp.ops.paged_attention(*held.tensors, **options)
    for counts, lengths in [([1, 11, 0], [200, 11, 7]), ([1, 1, 1], [0, 64, 129])]:
        cache = Cache(device, counts, lengths, spare=12 - sum(counts))
        for old, new in zip((*held.tensors, held.offsets), (*cache.tensors, cache.offsets), strict=True):
            old.copy_(new)
        graph.replay()
        assert_close(out, cache.exact())


@pytest.mark.parametrize("knobs", [{"pack": "attention_2d"}, SPLIT, {"pack": "attention_prefill"}])
def test_offsets_past_31_bits(engine, device, knobs):
    """Only the pages of memory that are written are ever mapped."""
    engine.configure(knobs=knobs)
    storage = torch.empty(2**31 + 2**28, dtype=torch.float16, device=device)
    q, k, v = (storage.as_strided((1, 1, 17, 16), (0, 0, 2**27 + 16, 1), 16 * place) for place in range(3))
    for tensor, values in zip((q, k, v), normal(device, 3, 17, 16), strict=True):
        tensor[0, 0] = values
    assert_close(kp.ops.attention(q, k, v)[0], by_definition(q[0], k[0], v[0], 0, causal=False))
    if "prefill" not in knobs["pack"]:
        table = torch.tensor([[16, 3]], dtype=torch.int32, device=device)
        caches = (each[0, 0, :, None, None] for each in (k, v))
        found = kp.ops.paged_attention(q[0, :, 16:], *caches, table, table[0, 1:] - 1, max_seqlen_k=2)
        assert_close(found, by_definition(q[0, :, 16:], k[0, :, [16, 3]], v[0, :, [16, 3]], 1))


@pytest.mark.parametrize(("batch", "seqlen_q", "seqlen_k"), [(0, 20, 20), (1, 0, 5), (1, 1, 0), (1, 20, 0)])
def test_empty_tensors(device, batch, seqlen_q, seqlen_k):
    q, k = normal(device, batch, 2, seqlen_q, 64), normal(device, batch, 1, seqlen_k, 64)
    for mask in (None, q.new_ones(1, 1, dtype=torch.bool)):
        assert torch.equal(kp.ops.attention(q, k, k, attn_mask=mask), torch.zeros_like(q))


def test_no_sequences(device):
    cache = Cache(device, [], [])
    assert kp.ops.paged_attention(*cache.tensors, max_seqlen_k=0).shape == (0, 3, 64)


@pytest.mark.parametrize("extra", [{}, PAGED, PAGED | {"cu_seqlens_q": True, "packed": True, "tokens": 7}])
def test_the_host_modules_inputs_and_reference(engine, device, extra):
    sizes = {"batch": 2, "heads": 4, "kv_heads": 2, "seqlen_q": 3, "seqlen_k": 40, "head_size": 16}
    values = sizes | {"dtype": "fp16", "causal": True, "window": 2, "sinks": True} | extra
    problem, variant = engine._spec.signature.problem(values), engine.pick(**values, knobs=SPLIT)
    check_program(engine, lower(engine._spec, variant, problem, device_of(device).target), device)


@pytest.mark.parametrize("fault", ["ignores the sinks", "loses a step of keys"])
def test_a_sweeps_check_sees_a_fault_in_a_long_sequence(engine, device, fault):
    sizes = {"batch": 1, "heads": 8, "kv_heads": 1, "seqlen_q": 1024, "seqlen_k": 1024, "head_size": 64}
    values = sizes | {"dtype": "bf16", "causal": True, "sinks": True}
    problem, owner = engine._spec.signature.problem(values), Host(engine._spec)
    tensors = owner.tensors(problem, 0, device)
    expected = Expected.from_reference(owner, problem, tensors)
    if fault == "ignores the sinks":
        tensors["sinks"].fill_(-math.inf)
    else:
        tensors["v"][:, :, 512:544] = 0
    out = expected.values["out"].clone()
    out[:, :, -16:] = owner.outputs("reference", problem, tensors)["out"][:, :, -16:]
    assert expected.errors({"out": out})[0] > 4 * expected.allowed["out"]


def test_a_sweep_never_waits_for_a_plan_of_cudnn(engine, device, monkeypatch):
    enabled = []

    def spy(*tensors, **options):
        enabled.append(torch.backends.cuda.cudnn_sdp_enabled())
        return scaled_dot_product_attention(*tensors, **options)

    monkeypatch.setattr(host, "scaled_dot_product_attention", spy)
    sizes = {"batch": 1, "heads": 2, "kv_heads": 1, "seqlen_q": 3, "seqlen_k": 9, "head_size": 16}
    for extra in ({}, PAGED):
        problem = engine._spec.signature.problem(sizes | extra | {"dtype": "fp16"}).values
        host.baseline(problem, host.inputs(problem, 0, device))
    assert enabled == [False, False]


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_one_compiled_graph_serves_every_length(device, backend):
    def both(q, k, tensors, bound):
        dense = kp.ops.attention(q, k, k, True, sinks=q[0, :, 0, 0], attn_mask=k[0, 0, :, 0] > 0)
        return dense * 2, kp.ops.paged_attention(*tensors, max_seqlen_k=bound) * 2

    torch.compiler.reset()
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(both, fullgraph=True, dynamic=True, backend=counter)
    for length in (5, 9):
        q, k = normal(device, 1, 2, length, 32), normal(device, 1, 1, length, 32)
        arguments = (q, k, Cache(device, [1], [length]).tensors, length + 2)
        assert all(map(torch.equal, compiled(*arguments), both(*arguments)))
    assert counter.frame_count == 1


def test_dense_refusals(device):
    q, k = normal(device, 1, 4, 5, 64), normal(device, 1, 2, 5, 64)
    wide = normal(device, 1, 1, 1, 320)
    for arguments, options, words in [
        ((q[:, :0], k, k), {}, "0 query heads"),
        ((q, k[:, :0], k[:, :0]), {}, "0 key heads"),
        ((q[:, :3], k, k), {}, "3 query heads and 2 key heads"),
        ((q[0], k, k), {}, r"q has shape \[4, 5, 64\]"),
        ((q, k, k[:, :, :4]), {}, r"v has shape \[1, 2, 4, 64\]; to suit k"),
        ((q, k[..., :32], k), {}, r"to suit q, it must be \[1, 2, 5, 64\]"),
        ((q, k, k, q > 0), {"window": 4}, "name a mask attn_mask="),
        ((q, k, k), {"attn_mask": q[0, 0, :, :5].int()}, "attn_mask is torch.int32"),
        ((q, k, k), {"attn_mask": k[..., :5] > 0}, r"\[1, 2, 5, 5\]; it must broadcast"),
        ((q, k, k), {"attn_mask": [True]}, "attn_mask must be a tensor"),
        ((q, k, k), {"attn_mask": q[..., :5].clone().requires_grad_()}, "attn_mask needs a gradient"),
        ((q, k, None), {}, "v must be a tensor"),
        ((q, k.float(), k), {}, "k is fp32"),
        ((q.float(), k.float(), k.float()), {}, "fp16, bf16"),
        ((q, k, k), {"window": 4}, "is_causal=True"),
        ((q, k, k, True), {"window": 0}, "window is 0"),
        ((q, k, k), {"scale": math.nan}, "finite"),
        ((wide, wide, wide), {}, "head_size is at most 256"),
    ]:
        with pytest.raises(kp.KernelpickError, match=words):
            kp.ops.attention(*arguments, **options)


def test_paged_refusals(device):
    cache = Cache(device, [1, 1], [5, 5])
    names = ("q", "k_cache", "v_cache", "block_table", "seqlens_k")
    given = dict(zip(names, cache.tensors, strict=True), max_seqlen_k=5)
    for changes, words in [
        ({"sinks": torch.zeros(3, device=device, requires_grad=True)}, "sinks needs a gradient"),
        ({"q": cache.q[:1]}, "pass cu_seqlens_q"),
        ({"max_seqlen_k": 1000}, "room for 14 pages"),
        ({"max_seqlen_k": given["seqlens_k"].max()}, "Python int"),
        (dict.fromkeys(names[1:3], given["k_cache"][:, :12]), "power of two"),
        ({"v_cache": given["v_cache"][:3]}, r"v_cache has shape \[3, 16, 1, 64\]"),
        ({"q": cache.q[..., :32]}, r"to suit q, it must be \[28, 16, 1, 32\]"),
        ({"block_table": given["block_table"].long()}, "block_table is i64; it must be i32"),
        ({"cu_seqlens_q": cache.offsets[:2]}, r"cu_seqlens_q has shape \[2\]"),
        ({"out": cache.q}, "shares memory"),
        ({"out": cache.q[:1]}, r"out has shape \[1, 3, 64\]"),
    ]:
        with pytest.raises(kp.InputError, match=words):
            kp.ops.paged_attention(**given | changes)
