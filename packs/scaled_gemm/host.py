"""The scaled GEMM's inputs, reference and problems to tune on."""

import random
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from kernelpick.packs.draws import DTYPES, draw_normal, draw_tokens

# Outputs are near 1, and Hopper's matrix unit keeps about 14 bits of a sum of FP8 products.
ERROR_FLOOR = 2e-3
TIME_BASELINE = False  # it copies its inputs into torch's layouts, or falls back to the reference

# Layers as (n, k): those whose n is sharded, those whose k is, and those that every GPU holds whole.
_MODELS = {
    "DeepSeek-V3": (
        [(24576, 1536), (32768, 512), (36864, 7168), (4096, 7168)],
        [(7168, 16384), (7168, 18432), (7168, 2048)],
        [(2112, 7168), (1536, 7168), (576, 7168)],
    ),
    "Qwen3-8B": ([(6144, 4096), (24576, 4096)], [(4096, 4096), (4096, 12288)], []),
    "Qwen3-32B": ([(10240, 5120), (51200, 5120)], [(5120, 8192), (5120, 25600)], []),
    "Qwen3-30B-A3B": ([(5120, 2048)], [(2048, 4096)], []),
    "Qwen3-235B-A22B": ([(9216, 4096)], [(4096, 8192)], []),
    "Mixtral-8x7B": ([(6144, 4096), (28672, 4096)], [(4096, 4096), (4096, 14336)], []),
    "Mixtral-8x22B": ([(8192, 6144), (32768, 6144)], [(6144, 6144), (6144, 16384)], []),
    "gpt-oss": ([(5120, 2880)], [(2880, 4096)], [(5760, 2880), (2880, 2880)]),
    "Llama-3-70B": ([(10240, 8192), (57344, 8192)], [(8192, 8192), (8192, 28672)], []),
}

# With a tensor past 2 GiB.
LARGE_PROBLEMS = [
    {"m": 8200, "n": 131072, "k": 256, "scales": scales, "dtype": dtype}
    for scales in ("row", "block")
    for dtype in ("fp8e4nv", "fp8e4b8")
]


def problems(seed: int) -> Iterator[dict[str, Any]]:
    """Real layers, whole or sharded over up to 8 GPUs. Each comes in both dtypes, of which a GPU has one."""
    rng = random.Random(seed)
    while True:
        by_n, by_k, whole = rng.choice([*_MODELS.values()])
        ranks, m = rng.choice([1, 2, 4, 8]), draw_tokens(rng)
        n, k = rng.choice([*((n // ranks, k) for n, k in by_n), *((n, k // ranks) for n, k in by_k), *whole])
        if 2 * m * n * k > (4e12 if rng.random() < 0.2 else 6e11):  # these are slow to time, and all alike
            continue
        problem = {"m": m, "n": n, "k": k, "scales": rng.choices(["tensor", "row", "block"], [1, 4, 5])[0]}
        oddity = rng.choices([None, "bias", "fp16"], [92, 4, 4])[0]  # each needs binaries of its own
        problem |= {"bias": oddity == "bias", "out_dtype": "fp16" if oddity == "fp16" else "bf16"}
        yield from (problem | {"dtype": dtype} for dtype in ("fp8e4nv", "fp8e4b8"))


def inputs(problem: Mapping[str, Any], seed: int, device: torch.device) -> dict[str, torch.Tensor]:
    m, n, k = problem["m"], problem["n"], problem["k"]
    generator, steps = torch.Generator(device).manual_seed(seed), -(-k // 128)
    shapes = {
        "tensor": [(1, 1), (1, 1)],
        "row": [(m, 1), (n, 1)],
        "block": [(m, steps), (-(-n // 128), steps)],
    }

    def normal(dtype: str, deviation: float, *shape: int) -> torch.Tensor:
        return draw_normal(generator, "fp16", *shape, deviation=deviation).to(DTYPES[dtype])

    tensors = {"x": normal(problem["dtype"], 16, m, k), "weight": normal(problem["dtype"], 16, n, k)}
    for name, shape in zip(["x_scale", "weight_scale"], shapes[problem["scales"]], strict=True):
        tensors[name] = (0.5 + torch.rand(shape, generator=generator, device=device)) / 16 / max(k, 1) ** 0.25
    return tensors | ({"bias": normal(problem["out_dtype"], 1, n)} if problem["bias"] else {})


def reference(problem: Mapping[str, Any], tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    x_scale, weight_scale, bias = tensors["x_scale"], tensors["weight_scale"], tensors.get("bias")
    if problem["scales"] == "block":
        weight_scale = weight_scale.repeat_interleave(128, 0)[: problem["n"]]
        x_scale, weight_scale = (
            each.repeat_interleave(128, 1)[:, : problem["k"]] for each in (x_scale, weight_scale)
        )
    x, weight = tensors["x"].float() * x_scale, tensors["weight"].float() * weight_scale
    return {"out": functional.linear(x, weight, None if bias is None else bias.float())}


def baseline(problem: Mapping[str, Any], tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """torch's scaled GEMM, or the rounded reference where that lacks the device, the sizes or the scales."""
    try:
        return {"out": torchs_call(problem, tensors)()}
    except (RuntimeError, ValueError, AttributeError):
        return {"out": reference(problem, tensors)["out"].to(DTYPES[problem["out_dtype"]])}


def torchs_call(
    problem: Mapping[str, Any], tensors: Mapping[str, torch.Tensor]
) -> Callable[[], torch.Tensor]:
    """torch's scaled GEMM without its fast accumulation, on scales that are already laid out for it."""
    x, weight, x_scale, weight_scale = (tensors[name] for name in ("x", "weight", "x_scale", "weight_scale"))
    bias, dtype, m = tensors.get("bias"), DTYPES[problem["out_dtype"]], problem["m"]
    if problem["scales"] != "block":
        return partial(torch._scaled_mm, x, weight.T, x_scale, weight_scale.T, bias, out_dtype=dtype)
    # cuBLAS takes rows, and a weight's blocks along k, in fours.
    x, x_scale = (functional.pad(each, (0, 0, 0, -m % 4)) for each in (x.view(torch.uint8), x_scale))
    x, x_scale = x.view(weight.dtype), x_scale.T.contiguous().T
    weight_scale = functional.pad(weight_scale, (0, -weight_scale.shape[1] % 4)).T
    kinds = functional.ScalingType.BlockWise1x128, functional.ScalingType.BlockWise128x128
    return lambda: functional.scaled_mm(
        x, weight.T, x_scale, kinds[0], weight_scale, kinds[1], bias=bias, output_dtype=dtype
    )[:m]
