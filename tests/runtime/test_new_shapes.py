"""A call at a new shape launches just what it would without traces. Kernels here only record launches."""

import logging
import random
from ast import literal_eval
from types import SimpleNamespace

import pytest
import torch

import kernelpick as kp
from kernelpick.heuristics.scorer.scorer import Scorer
from kernelpick.jit import plan as plans
from kernelpick.jit.device import Device
from kernelpick.jit.triton_backend import native
from kernelpick.runtime import registry, shapes
from kernelpick.runtime.winners import Table, problem_text, save_winners, winners_file
from kernelpick.variants.target import find_target
from support import KERNELS, launch, write_toy

# Never touched, so never resident. The second is too large for 32-bit offsets.
MEMORY = [torch.empty(size, dtype=torch.uint8) for size in (2**30, 2**31 + 2**28)]
OUTPUT = torch.empty(16, dtype=torch.uint8)


class Recorder:
    """A GPU whose kernels and allocator add what they are given to `seen`."""

    def __init__(self, patch):
        self.seen, self.target, self.lowered = [], "h100", 0
        allocator = {"empty": self.allocate, "empty_strided": self.allocate}
        patch.setattr(plans, "torch", SimpleNamespace(**vars(torch) | allocator))
        patch.setattr(plans, "_kernel", self.kernel)
        patch.setattr("kernelpick.runtime.compiling.compile_program", self.compile)
        patch.setattr("kernelpick.runtime.engine.device_of", self.device)
        patch.setattr(registry, "_by_shipped_name", {})
        self.patch = patch

    def device(self, handle):
        return Device(handle, "recorder", find_target(self.target), "", lambda: 7)

    def allocate(self, *layout, dtype, device):
        self.seen.append(repr((layout, dtype)))
        return MEMORY[1].view(dtype) if dtype is torch.uint8 else OUTPUT

    def compile(self, program):
        self.lowered += 1
        return []

    def kernel(self, request, binaries, device):
        def run(*args):
            plain = [
                vars(each) | {"base": each.base.data_ptr()} if hasattr(each, "base") else each
                for each in args
            ]
            self.seen.append((request, repr(plain)))

        return SimpleNamespace(bind=lambda grid: (run, [*grid, None], 3))

    def outcomes(self, engine, calls, most_traces):
        """`run`, with no traces to start from."""
        self.patch.setattr(shapes, "MOST_TRACES", most_traces)
        engine._forget_plans()
        engine._traces.library = native.library() if self.target == "h100" else None  # else in Python
        return self.run(engine, calls)

    def run(self, engine, calls):
        """Each call's variant, problem, allocations and launches, or its error."""
        found, self.lowered = [], 0
        for call in calls:
            engine._plans.clear()
            self.seen = []
            try:
                call()
                (plan,) = engine._plans.values()
                found.append((plan.variant, repr(plan.problem.env), plan.workspace_bytes, self.seen))
            except kp.KernelpickError as error:
                found.append(str(error))
        return found

    def compare(self, engine, calls):
        """The outcomes, which are the same both ways, and how many of the plans came from traces."""
        slow, lowered = self.outcomes(engine, calls, 0), self.lowered
        for quick, wanted in zip(self.outcomes(engine, calls, 10**6), slow, strict=True):
            assert quick == wanted
        assert not any(kind.untraceable for kind in engine._traces.kinds.values())
        return slow, lowered - self.lowered

    def shipped(self, name, **options):
        engine = registry._by_shipped_name[name] = kp.Engine(
            registry._loaded_once(registry.shipped()[name])._spec
        )
        engine.configure(**options)
        return engine


@pytest.fixture
def gpu(monkeypatch):
    return Recorder(monkeypatch)


class Draws:
    """A walk over calls: the length is new at each step, and any other choice is seldom."""

    def __init__(self, seed):
        self.rng, self.held = random.Random(seed), {}

    def choose(self, name, usual, *others):
        odds = 0.02 if self.held.get(name, usual) == usual else 0.15
        if self.rng.random() < odds:
            self.held[name] = self.rng.choice([usual, *others])
        return self.held.get(name, usual)

    def length(self):
        most = self.choose("most", 300, 4, 5000)
        return self.rng.choice([self.rng.randint(0, most), 16 * self.rng.randint(1, 1 + most // 16)])

    def tensor(self, name, *dims, dtype=None):
        dtype = dtype or self.choose("dtype", torch.bfloat16, torch.float16)
        form = self.choose(
            name, "dense", "padded", "odd", "transposed", "swapped", "shifted", "large", "far", "wrong"
        )
        dims = [*dims[:-1], dims[-1] + (form == "wrong")]
        order = [*range(len(dims))]
        if len(dims) > (first := {"transposed": 1, "swapped": 2}.get(form, 9)):
            order[-first], order[-first - 1] = order[-first - 1], order[-first]
        strides, step = [0] * len(dims), 1
        for axis in reversed(order):
            strides[axis] = step
            step *= max(dims[axis], 1) + {"padded": 16, "odd": 3}.get(form, 0) * (axis == order[-1])
        if form == "far":
            strides[0] = 2**31 // dtype.itemsize // max(dims[0] - 1, 1) // 16 * 16
        return (
            MEMORY[form in ("large", "far")].view(dtype).as_strided(dims, strides, 64 + (form == "shifted"))
        )


def linear(draw):
    m, n, k = draw.length(), draw.choose("n", 1024, 1, 100, 4096), draw.choose("k", 1024, 0, 72, 3420)
    bias = draw.tensor("bias", n) if draw.choose("biased", False, True) else None
    x = draw.tensor("x", m, k)
    x, weight = (
        x[None] if draw.choose("batched", False, True) and x.is_contiguous() else x,
        draw.tensor("w", n, k),
    )
    return lambda: kp.ops.linear(x, weight, bias)


def gemm_into(draw):
    m, n, k = draw.length(), draw.choose("n", 512, 1, 100), draw.choose("k", 8192, 64)
    x, weight, out = draw.tensor("x", m, k), draw.tensor("w", n, k), draw.tensor("out", 8192 + m, n)
    x, weight = (each.as_strided(each.shape, each.stride(), 2**25) for each in (x, weight))
    return lambda: kp.engine("gemm")(x, weight, out=out[:m])


def rms_norm(draw):
    rows, width = draw.length(), draw.choose("width", 1024, 1, 40, 2881, 16384)
    x, weight, eps = draw.tensor("x", rows, width), draw.tensor("w", width), draw.choose("eps", 1e-6, 1, 0.5)
    residual = draw.tensor("residual", rows, width) if draw.choose("fused", False, True) else None
    return lambda: kp.ops.rms_norm(x, weight, eps, residual=residual)


def rms_norm_backward(draw):
    rows, width = draw.length(), draw.choose("width", 1024, 40, 2881, 16384)
    x, grad, weight = draw.tensor("x", rows, width), draw.tensor("grad", rows, width), draw.tensor("w", width)
    more = grad if draw.choose("fused", False, True) else None
    total = x.new_empty(width) if draw.choose("trains", True, False) else None
    return lambda: kp.engine("rms_norm_backward")(x, weight, grad, more, grad_weight=total)


def attention(draw):
    batch, (heads, kv_heads) = draw.choose("batch", 2, 1, 5), draw.choose("heads", (8, 2), (4, 4), (1, 1))
    keys, size = draw.length(), draw.choose("size", 128, 64, 72)
    queries = draw.choose("queries", 1, 77, None, None) or keys
    q = draw.tensor("q", batch, heads, queries, size)
    k, v = (draw.tensor("kv", batch, kv_heads, keys, size) for _ in range(2))
    causal, window = draw.choose("mask", (False, None), (True, None), (True, 32))
    scale, sinks = draw.choose("scale", None, 0.25), draw.tensor("sinks", heads, dtype=torch.float32)
    sinks = sinks if draw.choose("sunk", False, True) else None
    return lambda: kp.ops.attention(q, k, v, causal, scale, window=window, sinks=sinks)


def masked_attention(draw):
    keys, heads = draw.length(), draw.choose("heads", 4, 1)
    queries = draw.choose("queries", 77, 1, None) or keys
    q, k = draw.tensor("q", 2, heads, queries, 64), draw.tensor("kv", 2, 1, keys, 64)
    forms = [(2, 1, queries, keys), (keys,), (heads, queries, keys), (queries, 1)]
    dtype = draw.choose("mask dtype", torch.bool, torch.float32)
    mask = draw.tensor("mask", *forms[draw.choose("axes", 0, 1, 2, 3)], dtype=dtype)
    q = q.detach().requires_grad_(draw.choose("lse", True, False))
    return lambda: kp.ops.attention(q, k, k, attn_mask=mask)


def attention_backward(draw):
    keys, size = draw.length(), draw.choose("size", 128, 72)
    q, k = draw.tensor("q", 2, 8, keys, size), draw.tensor("kv", 2, 2, keys, size)
    lse, causal = torch.empty(2, 8, keys, 2), draw.choose("causal", True, False)
    mask = torch.empty(2, 1, 1, keys) if draw.choose("masked", True, False) else None
    return lambda: kp.engine("attention_backward")(q, k, k, q, q, lse, mask, causal=causal)


def paging(draw, batch, page_size):
    longest = 1 + draw.length()
    table = draw.tensor("table", batch, -(-longest // page_size), dtype=torch.int32)
    lengths = draw.tensor("lengths", batch, dtype=torch.int32)
    return {"block_table": table, "seqlens_k": lengths, "max_seqlen_k": longest}


def paged_attention(draw):
    batch, page_size = draw.choose("batch", 4, 1, 33), draw.choose("page", 16, 1, 128)
    tokens = draw.length() if draw.choose("packed", False, True) else None
    q, named = draw.tensor("q", batch if tokens is None else tokens, 8, 64), paging(draw, batch, page_size)
    cache = draw.tensor("cache", draw.choose("pages", 100, 1, 4096), page_size, 2, 64)
    if tokens is not None:
        named["cu_seqlens_q"] = draw.tensor("starts", batch + 1, dtype=torch.int32)
    return lambda: kp.ops.paged_attention(q, cache, cache, **named)


def mla_decode(draw):
    batch, page_size, size = (
        draw.choose("batch", 4, 1, 33),
        draw.choose("page", 64, 1),
        draw.choose("size", 576, 320),
    )
    q, named = draw.tensor("q", batch, draw.choose("heads", 16, 128), size), paging(draw, batch, page_size)
    cache = draw.tensor("cache", 100, page_size, size)
    return lambda: kp.ops.mla_decode(q, cache, **named)


def scaled_linear(draw):
    m, n, k = draw.length() or 3, draw.choose("n", 1024, 100), draw.choose("k", 4096, 72)
    x, weight = (draw.tensor(*each, k, dtype=torch.float8_e4m3fn) for each in [("x", m), ("w", n)])
    rows, steps = (-(-n // 128), -(-k // 128)) if draw.choose("blocks", True, False) else (n, 1)
    scales = [draw.tensor("scales", each, steps, dtype=torch.float32) for each in (m, rows)]
    return lambda: kp.ops.scaled_linear(x, weight, *scales)


def fused_moe(draw):
    tokens, top_k, experts = draw.length(), draw.choose("top_k", 4, 1, 0), draw.choose("experts", 8, 1, 300)
    hidden, inner = draw.choose("hidden", 256, 100), draw.choose("inner", 128, 1)
    weights = draw.tensor("gate_up", experts, 2 * inner, hidden), draw.tensor("down", experts, hidden, inner)
    x = MEMORY[0].view(weights[0].dtype)[: tokens * hidden].view(tokens, hidden)
    ids = torch.empty(tokens, top_k, dtype=torch.int32)
    return lambda: kp.ops.fused_moe(x, *weights, ids.view(torch.float32), ids)


FLYDSL = {"knobs": {"backend": "flydsl"}}
WALKS = [
    ("gemm", linear, "h100", {}),
    ("gemm", linear, "h100", {"batch_invariant": True}),
    ("gemm", gemm_into, "h100", {"max_workspace": 2**18}),
    ("gemm", linear, "gfx942", FLYDSL),
    ("rms_norm", rms_norm, "h100", {}),
    ("rms_norm", rms_norm, "gfx942", {}),
    ("rms_norm_backward", rms_norm_backward, "h100", {}),
    ("attention", attention, "h100", {}),
    ("attention", masked_attention, "h100", {}),
    ("attention", paged_attention, "h100", {}),
    ("attention_backward", attention_backward, "h100", {}),
    ("mla_decode", mla_decode, "h100", {}),
    ("scaled_gemm", scaled_linear, "h100", {}),
    ("moe", fused_moe, "h100", {}),
]


@pytest.mark.parametrize(("name", "operation", "target", "options"), WALKS)
def test_random_shapes_layouts_and_alignments(gpu, name, operation, target, options, count=120, seed=0):
    if options is FLYDSL:
        pytest.importorskip("flydsl")
    gpu.target, draw = target, Draws(seed)
    engine, calls = gpu.shipped(name, **options), [operation(draw) for _ in range(count)]
    outcomes, traced = gpu.compare(engine, calls)
    assert traced > sum(type(each) is tuple for each in outcomes) / 6 > 0
    for _ in range(2):  # a kind's first call may leave no trace
        assert gpu.run(engine, calls) == outcomes
    assert gpu.lowered == 0


def doubling(engine, lengths):
    return [lambda n=n: engine(MEMORY[0].view(torch.float32)[:n]) for n in lengths]


def test_heuristics_and_compiled_in_sizes_choose_their_own_binaries(gpu, tmp_path):
    kernels = KERNELS.replace(
        "BLOCK: tl.constexpr)", "BLOCK: tl.constexpr, WIDTH: tl.constexpr, ODD: tl.constexpr)"
    )
    kernels = kernels.replace(
        "@triton.jit", "@triton.heuristics({'ODD': lambda a: len(a['x']) % 3 == 1})\n@triton.jit"
    )
    udd = {"launches": [launch(constants={"BLOCK": "block", "WIDTH": "next_pow2(n)"})]}
    engine = kp.engine(write_toy(tmp_path, kernels=kernels, udd=udd))
    outcomes, traced = gpu.compare(engine, doubling(engine, range(200, 300)))
    assert len({seen[-1][0] for *_, seen in outcomes}) == 7  # of the 8 ways to differ, one has no such length
    assert traced > 80


def test_winners_pins_rejections_the_log_and_the_record_still_count(gpu, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("KERNELPICK_RECORD", str(tmp_path / "calls"))
    engine = kp.engine(write_toy(tmp_path / "toy"))
    usual = engine.pick(n=1005, target="h100")
    winner, pin = (each for each in engine.variants() if each != usual)
    engine = kp.engine(tmp_path / "toy")
    resolver = engine._resolver(find_target("h100"))
    file = winners_file(engine.name, "sm_90", resolver.sources[0], resolver.device or "")
    save_winners(file, Table(problems={problem_text({"n": 1005}): winner.row}))

    def picks(lengths):
        for call in doubling(engine, lengths):
            call()
        return [plan.variant for plan in engine._plans.values()][-len(lengths) :]

    with caplog.at_level(logging.DEBUG, "kernelpick"):
        assert picks(range(1001, 1007)) == [usual] * 4 + [winner, usual]
    assert gpu.lowered == 2
    assert len(caplog.records) == len((tmp_path / "calls/test-scale.jsonl").read_text().splitlines()) == 6
    engine.configure(variant=pin)
    assert picks(range(1001, 1007)) == [pin] * 6
    engine.configure()
    assert picks(range(1001, 1004)) == [usual] * 3
    resolver._rejections.replace([SimpleNamespace(variant=usual.row)])
    assert usual not in picks(range(1006, 1010))


def test_a_shortcut_gives_way_to_a_winner_the_log_and_the_record(gpu, tmp_path, monkeypatch, caplog):
    engine = kp.engine(write_toy(tmp_path / "toy"))
    usual = engine.pick(n=1005, target="h100")
    winner = next(each for each in engine.variants() if each != usual)
    engine = kp.engine(tmp_path / "toy")
    resolver = engine._resolver(find_target("h100"))
    file = winners_file(engine.name, "sm_90", resolver.sources[0], resolver.device or "")
    save_winners(file, Table(problems={problem_text({"n": 1005}): winner.row}))
    asked, ask = [], engine._plan_for_call
    monkeypatch.setattr(engine, "_plan_for_call", lambda *args: asked.append(len(args[0][0])) or ask(*args))
    calls = iter(doubling(engine, [*range(1001, 1008), 1009, 1010]))
    for _ in range(6):
        next(calls)()
    with caplog.at_level(logging.DEBUG, "kernelpick"):
        next(calls)()
    next(calls)()
    monkeypatch.setenv("KERNELPICK_RECORD", str(tmp_path / "calls"))
    next(calls)()
    assert [plan.variant for plan in engine._plans.values()] == [usual] * 4 + [winner] + [usual] * 4
    assert asked == [1001, 1005, 1007, 1010]
    assert len(caplog.records) == len((tmp_path / "calls/test-scale.jsonl").read_text().splitlines()) == 1


def test_a_scorers_program_may_be_replaced_before_it_is_traced(gpu, monkeypatch):
    """As when two threads make their first calls together, and each builds one."""
    engine, x, made = gpu.shipped("rms_norm", batch_invariant=True), torch.empty(8, 64), []
    build, load = Scorer._add_program, shapes.load_program
    monkeypatch.setattr(Scorer, "_add_program", lambda *args: made.append(args) or build(*args))
    monkeypatch.setattr(shapes, "load_program", lambda *args: (build(*made[-1]), load(*args))[1])
    gpu.outcomes(engine, [lambda n=n: kp.ops.rms_norm(x[:n], x[0]) for n in (3, 5, 7)], 99)
    assert [kind.untraceable for kind in engine._traces.kinds.values()] == [set()]


def test_a_traced_shape_still_has_its_tensors_checked(gpu):
    gpu.shipped("gemm")
    weight = torch.empty(64, 64, dtype=torch.float16)
    for rows in (3, 4, 5):
        kp.ops.linear(weight[:rows], weight)
    freed, launches = weight[:6].clone(), len(gpu.seen)
    freed.untyped_storage().resize_(0)
    for x, error in [
        (freed, "has no memory"),
        (torch._neg_view(weight[:7]), "negated"),
        (weight[:7, :32], "k is 32"),
    ]:
        with pytest.raises(kp.InputError, match=error):
            kp.ops.linear(x, weight)
    assert (gpu.lowered, len(gpu.seen)) == (1, launches)


def test_traces_and_kinds_are_bounded(gpu, tmp_path, monkeypatch):
    engine = kp.engine(write_toy(tmp_path, udd={"launches": [launch(constants={"BLOCK": "n"})]}))
    assert len(set(map(repr, gpu.outcomes(engine, doubling(engine, range(200, 220)), 5)))) == 20
    assert engine._traces.count == 5
    monkeypatch.setattr(shapes, "MOST_KINDS", 2)
    engine, x = gpu.shipped("rms_norm"), torch.empty(8, 64)
    gpu.outcomes(
        engine, [lambda n=n: kp.ops.rms_norm(x[: 2 + n % 2], x[0], n // 2 / 64) for n in range(9)], 99
    )
    assert len(engine._traces.kinds) == 2 >= len(engine._traces.paths)


def test_a_call_without_tensors_runs_on_the_current_gpu(gpu, tmp_path, monkeypatch):
    tensors = [{"name": "out", "shape": ["n"], "dtype": "fp32", "access": "write"}]
    udd = {"launches": [launch(args={"x": "out", "out": "out", "n": "n"})]}
    engine = kp.engine(write_toy(tmp_path, ued={"tensors": tensors}, udd=udd))
    gpus = [Device(torch.device("cuda", at), "", find_target("h100"), "", lambda at=at: at) for at in (0, 1)]
    for n in (201, 201, 203):
        for at in (0, 1):
            monkeypatch.setattr("kernelpick.runtime.engine.current_device", lambda at=at: gpus[at])
            engine(n=n)
            assert literal_eval(gpu.seen[-1][1])[3] == at  # the stream
