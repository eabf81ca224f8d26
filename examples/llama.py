"""A Llama-shaped model with random weights, on `kp.ops`, beside the same model in plain PyTorch.

    python examples/llama.py [--batch 1 8] [--training-batch 1 4] [--prompt 1024]

On a GPU it has the sizes of Llama 3.2 1B. Prefill, decode and a training step are each checked and then
timed. With TRITON_INTERPRET=1 it is tiny, and only checked.
"""

import argparse
import time
from functools import partial
from statistics import median
from typing import NamedTuple

import torch
from torch.nn import functional

import kernelpick as kp

PAGE_SIZE, EPS, ROPE_BASE = 64, 1e-5, 500_000
STEPS = 2  # of decoding, after the prompt


class Sizes(NamedTuple):
    layers: int
    hidden: int
    inner: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int


def random_weights(sizes, device, dtype):
    def matrix(rows, columns):
        return torch.empty(rows, columns, device=device, dtype=dtype).normal_(0, columns**-0.5)

    def gain():
        return torch.empty(sizes.hidden, device=device, dtype=dtype).uniform_(0.5, 1.5)

    weights = {"embedding": matrix(sizes.vocabulary, sizes.hidden), "norm": gain()}
    for layer in range(sizes.layers):
        weights |= {
            (layer, "qkv"): matrix((sizes.heads + 2 * sizes.kv_heads) * sizes.head_size, sizes.hidden),
            (layer, "out"): matrix(sizes.hidden, sizes.heads * sizes.head_size),
            (layer, "attention norm"): gain(),
            (layer, "gate and up"): matrix(2 * sizes.inner, sizes.hidden),
            (layer, "down"): matrix(sizes.hidden, sizes.inner),
            (layer, "feed-forward norm"): gain(),
        }
    return weights


class Llama:
    """All but what the two models differ in: `linear`, `norm`, `add_norm`, `causal` and `attender`."""

    def __init__(self, sizes, weights, batch, capacity):
        self.sizes, self.weights, like = sizes, weights, weights["norm"]
        half = sizes.head_size // 2
        angles = torch.arange(capacity)[:, None] * ROPE_BASE ** (-torch.arange(half) / half)
        self.cos = torch.cat([angles.cos(), angles.cos()], 1).to(like)
        self.sin = torch.cat([-angles.sin(), angles.sin()], 1).to(like)
        self.cache = like.new_zeros(sizes.layers, 2, batch * capacity * sizes.kv_heads * sizes.head_size)

    def __call__(self, tokens, positions, length):
        """The next token's logits, after a whole prompt or one more token. `length` counts all so far."""
        x = self.layers(tokens, positions, self.attender(positions, length))
        return self.linear(x[:, -1], self.weights["embedding"])

    def training_step(self, tokens, positions):
        """Every weight's gradient, with no optimiser."""

        def attend(layer, *qkv):
            return self.causal(*(each.transpose(1, 2) for each in qkv)).transpose(1, 2)

        logits = self.linear(self.layers(tokens[:, :-1], positions, attend), self.weights["embedding"])
        loss = functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        return torch.autograd.grad(loss, [*self.weights.values()])

    def layers(self, tokens, positions, attend):
        sizes, weights = self.sizes, self.weights
        cos, sin = self.cos[positions][:, None], self.sin[positions][:, None]
        residual = functional.embedding(tokens, weights["embedding"])
        x = self.norm(residual, weights["norm"])
        for layer in range(sizes.layers):
            qkv = self.linear(x, weights[layer, "qkv"]).unflatten(2, (-1, sizes.head_size))
            qk, v = qkv.split([sizes.heads + sizes.kv_heads, sizes.kv_heads], 2)
            q, k = (qk * cos + qk.roll(sizes.head_size // 2, 3) * sin).split([sizes.heads, sizes.kv_heads], 2)
            x = self.linear(attend(layer, q, k, v).flatten(2), weights[layer, "out"])
            x, residual = self.add_norm(x, residual, weights[layer, "attention norm"])
            gate, up = self.linear(x, weights[layer, "gate and up"]).chunk(2, 2)
            x = self.linear(functional.silu(gate) * up, weights[layer, "down"])
            x, residual = self.add_norm(x, residual, weights[layer, "feed-forward norm"])
        return x


class OnKernelpick(Llama):
    """Its cache is paged, and the lengths are on the device: a captured step replays at any position."""

    def __init__(self, sizes, weights, batch, capacity):
        super().__init__(sizes, weights, batch, capacity)
        self.cache = self.cache.view(sizes.layers, 2, -1, PAGE_SIZE, sizes.kv_heads, sizes.head_size)
        self.table = torch.randperm(self.cache.shape[2]).view(batch, -1).to(self.cache.device, torch.int32)
        self.capacity = capacity
        self.pages, self.slots = ([*map(tuple, each)] for each in (self.cache, self.cache.flatten(2, 3)))

    def linear(self, x, weight):
        return kp.ops.linear(x, weight)

    def norm(self, x, weight):
        return kp.ops.rms_norm(x, weight, EPS)

    def add_norm(self, x, residual, weight):
        return kp.ops.rms_norm(x, weight, EPS, residual=residual)

    def causal(self, q, k, v):
        return kp.ops.attention(q, k, v, is_causal=True)

    def attender(self, positions, length):
        slots = self.table[:, positions // PAGE_SIZE].long() * PAGE_SIZE + positions % PAGE_SIZE
        lengths = (positions[-1:] + 1).int().repeat(len(self.table))

        def attend(layer, q, k, v):
            (keys, values), (key_slots, value_slots) = self.pages[layer], self.slots[layer]
            key_slots[slots], value_slots[slots] = k, v
            if len(positions) > 1:
                return self.causal(*(each.transpose(1, 2) for each in (q, k, v))).transpose(1, 2)
            bounds = {"max_seqlen_k": self.capacity, "typical_seqlen_k": length}
            return kp.ops.paged_attention(q[:, 0], keys, values, self.table, lengths, **bounds)[:, None]

        return attend


class OnTorch(Llama):
    """Its cache is dense and cut to the length, which is SDPA's best case. A captured step keeps it."""

    def __init__(self, sizes, weights, batch, capacity):
        super().__init__(sizes, weights, batch, capacity)
        self.cache = self.cache.view(sizes.layers, 2, batch, sizes.kv_heads, capacity, sizes.head_size)
        self.caches = [*map(tuple, self.cache)]

    def linear(self, x, weight):
        return functional.linear(x, weight)

    def norm(self, x, weight):
        return functional.rms_norm(x, weight.shape, weight, EPS)

    def add_norm(self, x, residual, weight):
        summed = x + residual
        return self.norm(summed, weight), summed

    def causal(self, q, k, v):
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    def attender(self, positions, length):
        def attend(layer, q, k, v):
            q, k, v = (each.transpose(1, 2) for each in (q, k, v))
            keys, values = (each.narrow(2, 0, length) for each in self.caches[layer])
            keys[:, :, -len(positions) :], values[:, :, -len(positions) :] = k, v
            if len(positions) > 1:
                return self.causal(q, k, v).transpose(1, 2)
            return functional.scaled_dot_product_attention(q, keys, values, enable_gqa=True).transpose(1, 2)

        return attend


def check(name, ours, theirs, exact):
    """Each is a list of tensors. Correct means at most twice PyTorch's own error against float32."""
    error, allowed = (
        torch.stack([(found - wanted).abs().max() for found, wanted in zip(each, exact, strict=True)])
        .max()
        .item()
        for each in (ours, theirs)
    )
    assert error <= 2 * allowed + 1e-5, f"{name} is off by {error:.3g}, and PyTorch by {allowed:.3g}"
    print(f"{name} is correct: its largest error is {error:.3g}, and PyTorch's {allowed:.3g}")


def milliseconds(call):
    """By the wall clock, so the host's time counts too."""
    times = []
    for _ in range(25):
        torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        times.append(1e3 * (time.perf_counter() - start))
    return median(times[5:])


def captured(call):
    """The replay of a CUDA graph, which must give what the call gives."""
    graph, wanted = torch.cuda.CUDAGraph(), call()
    with torch.cuda.graph(graph):
        found = call()
    graph.replay()
    torch.testing.assert_close(found, wanted, atol=0.1, rtol=0.02)
    return graph.replay


def compare_times(ours, theirs):
    for mode, wrap in {"eager": partial, "CUDA graph": captured}.items() if torch.cuda.is_available() else ():
        mine, plain = (milliseconds(wrap(each)) for each in (ours, theirs))
        print(f"  {mode:<10}  kernelpick {mine:8.3f} ms  PyTorch {plain:8.3f} ms  {plain / mine:.2f}x")


def models(sizes, weights, batch, length, trained=False):
    """Ours, PyTorch's, and PyTorch's in float32."""
    capacity, dtype = -(-length // PAGE_SIZE) * PAGE_SIZE, weights["norm"].dtype
    for kind, own in ((OnKernelpick, dtype), (OnTorch, dtype), (OnTorch, torch.float32)):
        leaves = {name: each.detach().to(own).requires_grad_(trained) for name, each in weights.items()}
        yield kind(sizes, leaves, batch, capacity)


def serve(sizes, weights, batch, prompt):
    device, (ours, theirs, exact) = weights["norm"].device, models(sizes, weights, batch, prompt + STEPS)
    tokens = torch.randint(sizes.vocabulary, (batch, prompt + STEPS), device=device)
    spans = {"prefill": [(0, prompt)], "decode": [(at, at + 1) for at in range(prompt, prompt + STEPS)]}
    for phase, steps in spans.items():
        calls = [(tokens[:, start:end], torch.arange(start, end, device=device), end) for start, end in steps]
        logits = ([model(*call) for call in calls] for model in (ours, theirs, exact))
        check(f"{phase} of {batch} x {prompt} tokens", *logits)
        compare_times(partial(ours, *calls[-1]), partial(theirs, *calls[-1]))


def train(sizes, weights, batch, prompt):
    device = weights["norm"].device
    call = (
        torch.randint(sizes.vocabulary, (batch, prompt + 1), device=device),
        torch.arange(prompt, device=device),
    )
    steps = [
        partial(model.training_step, *call) for model in models(sizes, weights, batch, prompt, trained=True)
    ]
    check(f"a training step of {batch} x {prompt} tokens", *(step() for step in steps))
    compare_times(*steps[:2])


def main():
    gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--batch", type=int, nargs="+", default=[2], help="sequences at a time")
    parser.add_argument("--training-batch", type=int, nargs="+", default=[2], help="the same, in training")
    parser.add_argument("--prompt", type=int, default=1024 if gpu else 7, help="tokens of each sequence")
    args = parser.parse_args()
    if min(args.batch + args.training_batch) < 1 or args.prompt < 2:
        parser.error("a batch needs at least one sequence, and a prompt at least two tokens")
    torch.manual_seed(0)
    sizes = Sizes(16, 2048, 8192, 32, 8, 64, 128256) if gpu else Sizes(2, 64, 32, 2, 1, 64, 32)
    weights = random_weights(sizes, *(("cuda", torch.bfloat16) if gpu else ("cpu", torch.float16)))
    if gpu:
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {sizes}")
    for batch in args.batch:
        serve(sizes, weights, batch, args.prompt)
    for batch in args.training_batch:
        train(sizes, weights, batch, args.prompt)


if __name__ == "__main__":
    main()
