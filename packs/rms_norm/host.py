"""The RMSNorm engine's inputs, reference and problems to tune on."""

import random
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from kernelpick.packs.draws import DTYPES, log_uniform

# Outputs reach about 10, so this allows for fp32 sums taken in another order, and a fast reciprocal root.
ERROR_FLOOR = 1e-5

# Of public language models: the sizes of their heads and latent vectors, and their hidden sizes.
_WIDTHS = (64, 128, 256, 512, 768, 1024, 1536, 2048, 2560, 2880, 3072, 3584, 4096, 5120, 7168, 8192, 16384)

# With a tensor past 2 GiB.
LARGE_PROBLEMS = [{"rows": 139264, "width": 8192, "dtype": "bf16"}]


def inputs(problem: Mapping[str, Any], seed: int, device: torch.device) -> dict[str, torch.Tensor]:
    rows, width = problem["rows"], problem["width"]
    generator = torch.Generator(device).manual_seed(seed)

    def empty(*shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=DTYPES[problem["dtype"]], device=device)

    # Rows differ in size, so that one scaled by another's factor is wrong.
    sizes = empty(rows, 1).uniform_(0.25, 4.0, generator=generator)
    tensors = {
        "x": empty(rows, width).normal_(generator=generator).mul_(sizes),
        "weight": empty(width).uniform_(0.5, 1.5, generator=generator),
    }
    if problem["residual"]:
        tensors["residual"] = empty(rows, width).normal_(generator=generator)
    return tensors


def reference(problem: Mapping[str, Any], tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return baseline(problem, {name: tensor.float() for name, tensor in tensors.items()})


def baseline(problem: Mapping[str, Any], tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    summed = tensors["x"] + tensors["residual"] if problem["residual"] else tensors["x"]
    out = torch.nn.functional.rms_norm(summed, [problem["width"]], tensors["weight"], problem["eps"])
    return {"out": out} | ({"summed": summed} if problem["summed"] else {})


def problems(seed: int) -> Iterator[dict[str, Any]]:
    """Widths of real models and log-uniform ones. A real width with 2**n rows is kept for benchmarks."""
    rng = random.Random(seed)
    while True:
        width = rng.choice(_WIDTHS) if rng.random() < 0.6 else 8 * round(log_uniform(rng, 4, 8192))
        width += rng.randint(1, 7) if rng.random() < 0.04 else 0
        rows = round(log_uniform(rng, 1, 2**27 // width))
        if width in _WIDTHS and rows.bit_count() == 1:
            continue
        residual = rng.random() < 0.35
        yield {
            "rows": rows,
            "width": width,
            "dtype": rng.choices(["fp16", "bf16", "fp32"], weights=[1, 8, 1])[0],
            "residual": residual,
            "summed": residual,
        }
