"""The MoE engine's inputs, reference and problems to tune on."""

import random
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from kernelpick.packs.draws import DTYPES, draw_normal, draw_tokens

ERROR_FLOOR = 1e-4
TIME_BASELINE = False  # it waits for the host, and is no rival for speed

# Experts, those of a token, hidden size and an expert's inner size.
_MODELS = {
    "DeepSeek-V3": (256, 8, 7168, 2048),
    "Qwen3-30B": (128, 8, 2048, 768),
    "Qwen3-235B": (128, 8, 4096, 1536),
    "Qwen3-Next": (512, 10, 2048, 512),
    "Mixtral-8x7B": (8, 2, 4096, 14336),
    "Mixtral-8x22B": (8, 2, 6144, 16384),
    "gpt-oss-20b": (32, 4, 2880, 2880),
    "gpt-oss-120b": (128, 4, 2880, 2880),
}
_SCALES = {"gate_up_scale": True, "down_scale": True}
_SKEW = 0.6  # the deviation of the experts' log popularity

# With a tensor past 2 GiB, and past 2^31 elements.
LARGE_PROBLEMS = [
    {"tokens": tokens, "top_k": 8, "experts": 160, "hidden": 7168, "inner": 1024}
    | {"dtype": "bf16", "weight_dtype": "bf16"}
    for tokens in (16, 4096)
]


def inputs(problem: Mapping[str, Any], seed: int, device: torch.device) -> dict[str, torch.Tensor]:
    """Routing is skewed: of 128 experts, the busiest gets about four times the mean."""
    tokens, experts, hidden, inner = (problem[name] for name in ("tokens", "experts", "hidden", "inner"))
    generator = torch.Generator(device).manual_seed(seed)
    normal = partial(draw_normal, generator, problem["dtype"])
    noise = torch.empty(tokens, experts, device=device).exponential_(generator=generator).log()
    logits, ids = (draw_normal(generator, "fp32", experts, deviation=_SKEW) - noise).topk(problem["top_k"])
    tensors = {
        "x": normal(tokens, hidden),
        "topk_weights": logits.softmax(-1).to(DTYPES[problem["routing_dtype"]]),
        "topk_ids": ids.to(DTYPES[problem["id_dtype"]]),
    }
    for name, (n, k) in {"gate_up": (2 * inner, hidden), "down": (hidden, inner)}.items():
        if problem[f"{name}_scale"]:
            tensors[name] = normal(experts, n, k, deviation=16).to(DTYPES[problem["weight_dtype"]])
            scales = draw_normal(generator, "fp32", experts, -(-n // 128), -(-k // 128), deviation=0.3)
            tensors[f"{name}_scale"] = scales.exp_() * k**-0.5 / 16
        else:
            tensors[name] = normal(experts, n, k, deviation=k**-0.5)
    return tensors


def reference(problem: Mapping[str, Any], tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {"out": _layer(tensors, torch.float32)}


def baseline(problem: Mapping[str, Any], tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {"out": _layer(tensors, tensors["x"].dtype)}


def problems(seed: int) -> Iterator[dict[str, Any]]:
    """Real models, whole or sharded over up to 8 GPUs by their inner size or by their experts."""
    rng = random.Random(seed)
    while True:
        experts, top_k, hidden, inner = rng.choice([*_MODELS.values()])
        # A short sweep passes over most costly problems, and the model's range must still reach a full batch.
        ranks, tokens = rng.choice([1, 2, 4, 8]), 2**14 if rng.random() < 0.15 else draw_tokens(rng)
        if rng.random() < 0.7:
            inner //= ranks
        else:  # a GPU is sent only the pairs of its own experts
            experts, top_k = experts // ranks, max(top_k // ranks, 1)
        dtype = "fp16" if rng.random() < 0.05 else "bf16"
        sizes = {"tokens": tokens, "top_k": top_k, "experts": experts, "hidden": hidden, "inner": inner}
        problem = sizes | {"dtype": dtype, "weight_dtype": dtype}
        # The largest are slow to make and to check, and pick as smaller ones do.
        if experts * hidden * inner > 5e8 or tokens * top_k * hidden * inner > 4e11:
            continue
        if dtype == "bf16" and inner % 128 == hidden % 128 == 0 and rng.random() < 0.4:
            yield from (problem | _SCALES | {"weight_dtype": each} for each in ("fp8e4nv", "fp8e4b8"))
        else:
            yield problem


def _layer(tensors: Mapping[str, torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
    """In float32 nothing is rounded. Otherwise, FP8 weights meet activations that are rounded to FP8."""

    def linear(x: torch.Tensor, name: str, group: list[int]) -> torch.Tensor:
        weight = tensors[name][group].to(dtype)
        if (scales := tensors.get(f"{name}_scale")) is not None:
            n, k = weight.shape[1:]
            weight *= scales[group].repeat_interleave(128, 1)[:, :n].repeat_interleave(128, 2)[..., :k]
            x = x if dtype == torch.float32 else _rounded(x, tensors[name].dtype)
        return x @ weight.mT

    x, ids, experts = tensors["x"].to(dtype), tensors["topk_ids"], len(tensors["down"])
    keys, order = ids.flatten().long().clamp(-1, experts).sort()
    starts = torch.searchsorted(keys, torch.arange(experts + 1, device=x.device))
    counts, results = starts.diff().tolist(), x.new_zeros(ids.numel(), x.shape[1])
    busy, size = sorted(filter(counts.__getitem__, range(experts)), key=counts.__getitem__), -(-experts // 8)
    # Experts of like loads go together, padded with their last row, so that a check takes few launches.
    for group in (busy[start : start + size] for start in range(0, len(busy), size)):
        places = starts[group, None] + torch.arange(counts[group[-1]], device=x.device)
        pairs = order[places.minimum(starts[1:][group, None] - 1)]
        gate, up = linear(x[pairs // ids.shape[1]], "gate_up", group).chunk(2, -1)
        results[pairs] = linear(F.silu(gate) * up, "down", group)
    weights = tensors["topk_weights"].where((ids >= 0) & (ids < experts), 0)
    return (results.view(*ids.shape, x.shape[1]) * weights[..., None]).sum(1).to(dtype)


def _rounded(x: torch.Tensor, fp8: torch.dtype) -> torch.Tensor:
    blocks = F.pad(x.float(), (0, -x.shape[-1] % 128)).view(*x.shape[:-1], -1, 128)
    scales = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-30) / torch.finfo(fp8).max
    return ((blocks / scales).to(fp8).float() * scales).flatten(-2)[..., : x.shape[-1]].to(x.dtype)
