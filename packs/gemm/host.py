"""The GEMM engine's inputs, reference and problems to tune on."""

import random
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch

from kernelpick.packs.draws import draw_normal, log_uniform

# Outputs are near 1, so this allows for fp32 sums taken in another order.
ERROR_FLOOR = 1e-5

# Hidden size, feed-forward size, fused QKV width and vocabulary of some public language models.
_MODELS = (
    (768, 3072, 2304, 50304),
    (1024, 4096, 3072, 32000),
    (1536, 8960, 2048, 151936),
    (2048, 8192, 3072, 128256),
    (2560, 10240, 7680, 51200),
    (2880, 2880, 5120, 201088),
    (3072, 8192, 5120, 128256),
    (3584, 18944, 4608, 152064),
    (4096, 11008, 12288, 32000),
    (4096, 14336, 6144, 128256),
    (5120, 13824, 15360, 32000),
    (5120, 27648, 7168, 152064),
    (7168, 18432, 2112, 129280),
    (8192, 28672, 10240, 128256),
    (16384, 53248, 18432, 128256),
)

# With a tensor past 2 GiB.
LARGE_PROBLEMS = [{"m": m, "n": n, "k": 8192, "dtype": "bf16"} for m, n in [(64, 152064), (147456, 128)]]
LARGE_PROBLEMS += [{**LARGE_PROBLEMS[1], "x.order": (1, 0), "weight.order": (1, 0)}]


def inputs(problem: Mapping[str, Any], seed: int, device: torch.device) -> dict[str, torch.Tensor]:
    m, n, k = problem["m"], problem["n"], problem["k"]
    normal = partial(draw_normal, torch.Generator(device).manual_seed(seed), problem["dtype"])
    tensors = {"x": normal(m, k), "weight": normal(n, k, deviation=max(k, 1) ** -0.5)}
    return tensors | ({"bias": normal(n)} if problem["bias"] else {})


def reference(problem: Mapping[str, Any], tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return baseline(problem, {name: tensor.float() for name, tensor in tensors.items()})


def baseline(problem: Mapping[str, Any], tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {"out": torch.nn.functional.linear(tensors["x"], tensors["weight"], tensors.get("bias"))}


def problems(seed: int) -> Iterator[dict[str, Any]]:
    """Layers of real models and log-uniform shapes, half and half, in forward and backward passes."""
    rng = random.Random(seed)
    while True:
        m = _batch(rng)
        n, k = _layer(rng) if rng.random() < 0.5 else (_size(rng, 65536), _size(rng, 32768))
        # Large problems are slow to time and all alike, so few are kept.
        if 2 * m * n * k > (4e12 if rng.random() < 0.2 else 3e11) or n * k > 1.1e9:
            continue
        # Each oddity needs binaries of its own, so they come one at a time.
        oddity = rng.choices([None, "n", "k", "fp16", "bias"], weights=[74, 7, 11, 4, 4])[0]
        n, k = (size + rng.choice([1, 2, 4]) * (oddity == name) for name, size in [("n", n), ("k", k)])
        problem = {
            "m": m,
            "n": n,
            "k": k,
            "dtype": "fp16" if oddity == "fp16" else "bf16",
            "bias": oddity == "bias",
        }
        yield problem | ({} if oddity in ("fp16", "bias") else _product(rng, max(m, 2), n, k))


def _product(rng: random.Random, tokens: int, n: int, k: int) -> dict[str, Any]:
    """A layer's forward pass, its input or weight gradient, or the one layout that is none of these."""
    products: list[dict[str, Any]] = [
        {},
        {"n": k, "k": n, "weight.order": (1, 0)},
        {"m": n, "n": k, "k": tokens, "x.order": (1, 0), "weight.order": (1, 0)},
        {"m": -(-tokens // 8) * 8, "x.order": (1, 0)},
    ]
    # Training seldom has so few tokens.
    weights = [80, 12, 8, 0] if tokens < 32 else [25, 33, 39, 3 * (n % 8 == k % 8 == 0)]
    return rng.choices(products, weights)[0]


def _batch(rng: random.Random) -> int:
    return 2 ** rng.randint(0, 15) if rng.random() < 0.3 else round(log_uniform(rng, 1, 16384))


def _size(rng: random.Random, most: int) -> int:
    step = rng.choice([8, 16, 64, 128])
    size = round(log_uniform(rng, 16 if rng.random() < 0.15 else 128, most))
    return -(-size // step) * step


def _layer(rng: random.Random) -> tuple[int, int]:
    hidden, inner, qkv, vocabulary = rng.choice(_MODELS)
    ranks = rng.choice([1, 1, 2, 4, 8])  # tensor parallelism
    layers = [
        (qkv // ranks, hidden),
        (hidden, hidden // ranks),
        (inner // ranks, hidden),
        (2 * inner // ranks, hidden),
        (hidden, inner // ranks),
        (vocabulary // ranks // 8 * 8, hidden),
    ]
    return rng.choices(layers, weights=[2, 2, 1, 2, 2, 1])[0]
