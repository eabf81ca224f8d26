"""A function template leaves the program as one call of the bare function would, eager or compiled."""

import random
import warnings
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts, noop_context_fn

import kernelpick as kp

blocks = kp.template(key=[], enum={"BLOCK": [16, 32]})
pytestmark = pytest.mark.filterwarnings("error::kernelpick.KernelpickWarning")


@triton.jit
def add(x, y, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < n) + tl.load(y + at, at < n), at < n)


def plus(x, y, block, out=None):
    out = torch.empty_like(x) if out is None else out
    add[(-(-len(x) // block),)](x, y, out, x.shape[0], block)
    return out


def was_timed(template):
    return len(template.fn.configs_timings) == 2


@pytest.fixture(autouse=True)
def _own_timings(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELPICK_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("KERNELPICK_SCORER", "numpy")


@pytest.fixture
def x(device):
    return torch.ones(8, device=device)


@pytest.mark.parametrize("readable", [True, False])
def test_a_tensor_that_is_no_argument_is_written_once(x, readable):
    total, steps, by_device = torch.zeros_like(x), torch.zeros(()), {x.device: torch.zeros_like(x)}

    @blocks
    def accumulate(x, *, BLOCK):
        steps.add_(1)
        assert readable or x.tolist()
        kept = by_device.setdefault(x.device, torch.zeros_like(x))
        return plus(total, x, BLOCK, total) + plus(kept, x, BLOCK, kept)

    assert accumulate(x).eq(2).all() and was_timed(accumulate)
    assert (total.unique().tolist(), int(steps), by_device[x.device].unique().tolist()) == ([1], 1, [1])


WORKSPACE, WORKSPACES = None, {}


def test_globals_keep_nothing_of_other_runs(x):
    calls = 0

    @blocks
    def cached(x, *, BLOCK):
        global WORKSPACE
        nonlocal calls
        WORKSPACE, calls = torch.empty_like(x) if WORKSPACE is None else WORKSPACE, calls + 1
        return plus(x, plus(x, x, BLOCK, WORKSPACE), BLOCK, WORKSPACES.setdefault(x.shape, x + 0)) + calls

    kp.rank(cached, None, (x,))
    assert (cached(x).unique().tolist(), calls, was_timed(cached)) == ([4], 1, True)


def test_a_value_that_a_dry_run_made_up_is_not_cached(x):
    lengths = {}

    @blocks
    def head(x, length, *, BLOCK):
        return plus(x, x, BLOCK)[: lengths.setdefault(x.shape, int(length))]

    kp.rank(head, None, args := (x, torch.tensor(5, device=x.device)))
    assert len(head(*args)) == 5


def test_a_method_changes_its_object_once(x):
    @dataclass(slots=True)
    class Cache:
        rows: torch.Tensor
        length: int = 0

    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.cache, self.base, self.workspace = Cache(x.new_zeros(2, 8)), 10000, None

        @blocks
        def forward(self, x, *, BLOCK):
            self.workspace = torch.empty_like(x) if self.workspace is None else self.workspace
            row = self.cache.rows[self.cache.length]
            self.cache.length += 1
            return plus(row, plus(x, x, BLOCK, self.workspace), BLOCK, row) + 0

    layer = Layer()
    assert layer(x).eq(2).all() and was_timed(Layer.forward)
    assert (layer.cache.length, layer.cache.rows[:, 0].tolist()) == (1, [2, 0])
    layer(x + 1)
    assert (layer.cache.length, layer.cache.rows[:, 0].tolist()) == (2, [2, 4])


def test_every_run_starts_from_the_callers_arguments(x):
    @blocks
    def append(x, same, rows, position, queue, counts, seen, *, BLOCK):
        assert same is x and x.dim() == 1
        rows[int(position.add_(1))] = plus(x, x * x.scale, BLOCK) * queue.pop()
        counts["calls"] += 1
        seen += 1
        x.unsqueeze_(0)

    rows, position = x.new_zeros(2, 8), torch.tensor(0, device=x.device)
    queue, counts, seen, x.scale = [2], defaultdict(int), np.zeros(1), x[0] * 3
    append(x, x, rows, position, queue, counts, seen)
    assert (rows[:, 0].tolist(), int(position), queue, counts, seen) == ([0, 8], 1, [], {"calls": 1}, [1])
    assert x.shape == (1, 8) and was_timed(append)


def test_numpys_values_among_its_arguments_do_not_stop_the_timing(x):
    @blocks
    def scaled(x, factor, others, *, BLOCK):
        return plus(x, others[0], BLOCK) * int(factor * others[1].sum())

    assert scaled(x, np.int64(3), [x, np.ones(2)]).eq(12).all() and was_timed(scaled)


@pytest.mark.parametrize("key", [[], ["x_0"]])
def test_it_may_call_itself(x, key):
    @kp.template(key=key, enum={"BLOCK": [16, 32]})
    def total(x, *, BLOCK):
        halves = plus(*x.chunk(2), BLOCK)
        return halves if len(halves) == 1 else total(halves)

    assert total(x[:4]) == 4 and was_timed(total)


@pytest.mark.parametrize(
    "context", [noop_context_fn, partial(create_selective_checkpoint_contexts, [torch.ops.aten.mv.default])]
)
def test_a_checkpoint_replays_only_the_real_call(x, context):
    weight = torch.eye(8, device=x.device, requires_grad=True)
    layer = blocks(lambda x, *, BLOCK: (weight @ x).square())
    twice = checkpoint(lambda x: layer(layer(2 * x)), x, use_reentrant=False, context_fn=context)
    (found,) = torch.autograd.grad(twice.sum(), weight)
    assert found.eq(2 * 4 * 4 + 4 * 8 * 2).all() and was_timed(layer)


def test_a_sparse_argument_is_not_timed(x):
    assert blocks(lambda x, mask, *, BLOCK: plus(x, x, BLOCK))(x, x.to_sparse()).eq(2).all()


def test_random_numbers_are_those_of_one_call(x):
    own = torch.Generator(x.device)

    def noisy(x, *, BLOCK):
        seed = int(torch.randint(99, ())) + random.random() + np.random.rand()
        noise = torch.empty_like(x).normal_(generator=own)
        return plus(torch.nn.functional.dropout(x), noise, BLOCK) + seed

    def twice(function):
        torch.manual_seed(1), own.manual_seed(2), random.seed(3), np.random.seed(4)
        return [function(x).tolist() for _ in range(2)]

    assert twice(template := blocks(noisy)) == twice(lambda x: noisy(x, BLOCK=16))
    assert was_timed(template)


def test_a_dry_run_skips_no_launch_of_another_thread(x):
    with ThreadPoolExecutor(1) as thread:
        seen = []
        waits = blocks(lambda y, *, BLOCK: seen.append(thread.submit(plus, x, x, BLOCK).result()))
        kp.rank(waits, None, (x,))
    assert seen and all(each.eq(2).all() for each in seen)


def test_a_gradient_that_a_launch_drops_gives_a_warning(x):
    class Twice(torch.autograd.Function):
        @staticmethod
        def forward(context, x, block):
            return plus(x, x, block)

        @staticmethod
        def backward(context, gradient):
            return 2 * gradient, None

    weight = torch.nn.Parameter(torch.ones(8, 8, device=x.device))

    @blocks
    def kept(x, *, BLOCK):
        return Twice.apply(x, BLOCK)[None] @ weight

    @blocks
    def partly(x, *, BLOCK):
        return plus(x, x, BLOCK) + x

    partly(x)
    with torch.autocast(x.device.type, torch.bfloat16):
        kept(x.requires_grad_()).sum().backward()
    assert (x.grad.unique().tolist(), weight.grad.unique().tolist()) == ([16], [2])
    with torch.no_grad():
        partly(x)
    with pytest.warns(kp.KernelpickWarning, match="needs a gradient, and the launch has none"):
        partly(x)


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", **options)


def test_compiled_it_keeps_a_gradient(x):
    @blocks
    def copy(x, out, *, BLOCK):
        out.copy_(x * 2)

    def model(x):
        copy(x * 3, out := torch.zeros_like(x))
        return out + x

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The .grad attribute")  # Dynamo reads it after a break
        compiled(model)(x.requires_grad_()).sum().backward()
    assert x.grad.unique().tolist() == [7]


def test_compiled_it_keeps_autocast_and_a_write_through_data(x):
    @blocks
    def square(x, total, *, BLOCK):
        total.data.add_(1)
        return x[:, None] @ plus(x, x, BLOCK)[None] / 3

    def model(x):
        with torch.autocast(x.device.type, torch.bfloat16):
            return square(x, total := x + 1) + 1, total

    for got, wanted in zip(compiled(model, fullgraph=True)(x), model(x), strict=True):
        torch.testing.assert_close(got, wanted, atol=0, rtol=0)
    assert ["!" in str(each._opoverload._schema) for each in square._runner.operators.values()] == [True]


TOTAL = torch.zeros(())


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (lambda x, log, *, BLOCK: x[:4], "a view of an argument"),
        (lambda x, log, *, BLOCK: (x + 1, 3), "more than tensors"),
        (lambda x, log, *, BLOCK: log.append(1), "changes a list"),
        (lambda x, log, *, BLOCK: TOTAL.add_(1) + 0, "a tensor that is not an argument"),
        (lambda x, log, *, BLOCK: x.new_ones(BLOCK), "different shapes"),
        (lambda x, log, *, BLOCK: x.new_ones(int(x.int().sum())), "follow from values"),
        (lambda x, log, *, BLOCK: x * x.tolist()[0], "could not read"),
    ],
)
def test_what_no_operator_can_stand_for_is_declined(x, body, reason):
    """At this error Dynamo breaks the graph, as it does above for a gradient."""
    with torch._subclasses.FakeTensorMode() as mode, pytest.raises(NotImplementedError, match=reason):
        blocks(body)(mode.from_tensor(x), [])
