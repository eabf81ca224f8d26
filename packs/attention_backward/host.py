"""The inputs, reference and problems to tune on, which build on the forward pass's."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from kernelpick.packs.attention import host as forward
from kernelpick.packs.attention.host import Problem, Tensors

ERROR_FLOOR = forward.ERROR_FLOOR
TIME_BASELINE = False  # it runs the forward pass too
LARGE_PROBLEMS = [
    {"batch": 1040, "heads": 32, "kv_heads": 8, "seqlen_q": 256, "seqlen_k": 256, "head_size": 128}
    | {"dtype": "bf16", "causal": True}
]

_DENSE = {"page_size": 0, "packed": False, "sinks": False, "lse": False}
_MOST_LOGITS = 2**30  # since the reference keeps a mask of them for its own backward pass


def inputs(problem: Problem, seed: int, device: torch.device) -> dict[str, torch.Tensor]:
    tensors = forward.inputs({**problem, **_DENSE}, seed, device)
    exact = forward.reference({**problem, **_DENSE, "lse": True}, tensors)
    grad = torch.empty_like(tensors["q"]).normal_(generator=torch.Generator(device).manual_seed(seed + 1))
    return tensors | {"out": exact["out"].to(grad.dtype).contiguous(), "lse": exact["lse"], "grad": grad}


def reference(problem: Problem, tensors: Tensors) -> dict[str, torch.Tensor]:
    return _gradients(forward.reference, problem, tensors, torch.float32)


def baseline(problem: Problem, tensors: Tensors) -> dict[str, torch.Tensor]:
    return _gradients(forward.baseline, problem, tensors, tensors["q"].dtype)


def _gradients(
    attend: Callable[..., Tensors], problem: Problem, tensors: Tensors, dtype: torch.dtype
) -> dict[str, torch.Tensor]:
    if not (tensors["q"].numel() and tensors["k"].numel()):
        return {f"grad_{name}": torch.zeros_like(tensors[name], dtype=dtype) for name in "qkv"}
    # A sweep's tensors are made in inference mode, so autograd takes only copies of them.
    with torch.inference_mode(False), torch.enable_grad():
        leaves = {name: tensors[name].detach().to(dtype, copy=True).requires_grad_() for name in "qkv"}
        out = attend({**problem, **_DENSE}, {**tensors, **leaves})["out"]
        found = torch.autograd.grad(out, [*leaves.values()], tensors["grad"].to(dtype))
    return {f"grad_{name}": each for name, each in zip(leaves, found, strict=True)}


def problems(seed: int) -> Iterator[dict[str, Any]]:
    """The forward pass's prefills, so that those which it holds out are held out here too."""
    for problem in forward.problems(seed):
        logits = problem["batch"] * problem["heads"] * problem["seqlen_q"] * problem["seqlen_k"]
        if problem["seqlen_q"] >= 64 and "page_size" not in problem and logits <= _MOST_LOGITS:
            yield {name: value for name, value in problem.items() if name not in _DENSE}
