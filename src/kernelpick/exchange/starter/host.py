"""What a sweep needs: inputs, the right answer, and problems to tune on."""

import random
from collections.abc import Iterator, Mapping
from typing import Any

import torch

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}


def inputs(problem: Mapping[str, Any], seed: int, device: torch.device) -> dict[str, torch.Tensor]:
    generator, dtype = torch.Generator(device).manual_seed(seed), DTYPES[problem["dtype"]]
    return {
        name: torch.randn(problem["n"], generator=generator, dtype=dtype, device=device)
        for name in ("gate", "up")
    }


def reference(problem: Mapping[str, Any], tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {"out": torch.nn.functional.silu(tensors["gate"].float()) * tensors["up"].float()}


def problems(seed: int) -> Iterator[dict[str, Any]]:
    rng = random.Random(seed)
    # Without a GPU, launches run in Triton's interpreter, which is slow and has no bf16.
    bits, dtypes = (26, list(DTYPES)) if torch.cuda.is_available() else (13, ["fp16", "fp32"])
    while True:
        yield {"n": 16 * round(2 ** rng.uniform(2, bits - 4)), "dtype": rng.choice(dtypes)}
