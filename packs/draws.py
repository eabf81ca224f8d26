"""What the shipped host modules draw their inputs and problems with."""

import math
import random

import torch

DTYPES = {
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp32": torch.float32,
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e4b8": torch.float8_e4m3fnuz,
    "i32": torch.int32,
    "i64": torch.int64,
}


def draw_normal(generator: torch.Generator, dtype: str, *shape: int, deviation: float = 1.0) -> torch.Tensor:
    empty = torch.empty(shape, dtype=DTYPES[dtype], device=generator.device)
    return empty.normal_(0.0, deviation, generator=generator)


def draw_tokens(rng: random.Random) -> int:
    """Up to 16,384. Servers often fill that limit exactly, so a model's range must reach it."""
    return min(round(2 ** rng.uniform(0, 14.25)), 2**14)


def log_uniform(rng: random.Random, low: int, high: int) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))
