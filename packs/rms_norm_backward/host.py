"""The inputs, reference and problems of RMSNorm's gradients."""

import math
import random
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from kernelpick.packs.rms_norm import host as forward

# Gradients reach about 30, so this allows for fp32 sums taken in another order, and a fast reciprocal root.
ERROR_FLOOR = 4e-5

# With a tensor past 2 GiB.
LARGE_PROBLEMS = [{"rows": 139264, "width": 8192, "dtype": "bf16", "grad_weight": True}]


def inputs(problem: Mapping[str, Any], seed: int, device: torch.device) -> dict[str, torch.Tensor]:
    tensors = forward.inputs({**problem, "residual": False}, seed, device)
    generator = torch.Generator(device).manual_seed(seed + 1)
    # Both results then have the same size, however many rows are summed.
    scale = math.sqrt(max(problem["rows"], 1))
    tensors["weight"].mul_(scale)
    tensors["grad"] = torch.empty_like(tensors["x"]).normal_(0, 1 / scale, generator=generator)
    if problem["grad_summed"]:
        tensors["grad_summed"] = torch.empty_like(tensors["x"]).normal_(generator=generator)
    return tensors


def reference(problem: Mapping[str, Any], tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return baseline(problem, {name: tensor.float() for name, tensor in tensors.items()})


def baseline(problem: Mapping[str, Any], tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    # A sweep's tensors are made in inference mode, so autograd takes only copies of them.
    with torch.inference_mode(False), torch.enable_grad():
        x, weight = (tensors[name].detach().clone().requires_grad_() for name in ("x", "weight"))
        out = torch.nn.functional.rms_norm(x, [problem["width"]], weight, problem["eps"])
        grad_x, grad_weight = torch.autograd.grad(out, [x, weight], tensors["grad"])
    results = {"grad_x": grad_x + tensors["grad_summed"] if problem["grad_summed"] else grad_x}
    return results | ({"grad_weight": grad_weight} if problem["grad_weight"] else {})


def problems(seed: int) -> Iterator[dict[str, Any]]:
    """The forward's, so that the same ones are kept for benchmarks. A few have a frozen weight."""
    rng = random.Random(seed)
    for each in forward.problems(seed):
        sizes = {name: each[name] for name in ("rows", "width", "dtype")}
        yield sizes | {"grad_summed": each["residual"], "grad_weight": rng.random() < 0.85}
