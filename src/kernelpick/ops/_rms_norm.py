"""`rms_norm`, with its gradients."""

import math
from numbers import Real
from typing import Any, overload

import torch

from kernelpick.jit.tensors import check_tensor
from kernelpick.ops._checks import check_shape, refuse_tangents
from kernelpick.registry import engine
from kernelpick.variants.errors import InputError


@overload
def rms_norm(
    x: torch.Tensor, weight: torch.Tensor, eps: float = ..., *, residual: None = None
) -> torch.Tensor: ...
@overload
def rms_norm(
    x: torch.Tensor, weight: torch.Tensor, eps: float = ..., *, residual: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]: ...
def rms_norm(
    x: torch.Tensor, weight: torch.Tensor, eps: float = 1e-6, *, residual: torch.Tensor | None = None
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """As `torch.nn.functional.rms_norm` over the last axis, in fp16, bf16 or fp32.

    With `residual`, this normalises `x + residual` and returns that sum too: `(normalised, sum)`.
    """
    try:
        shape = x.shape
        tracked = x.requires_grad or weight.requires_grad or (residual is not None and residual.requires_grad)
    except AttributeError:
        for name, tensor in {"x": x, "weight": weight, "residual": residual}.items():
            check_tensor(name, tensor)
        raise
    if not shape or weight.shape != shape[-1:]:
        raise InputError(
            f"x has shape {list(shape)} and weight {list(weight.shape)}; "
            "they must be [..., width] and [width]"
        )
    if residual is not None:
        check_shape("residual", residual, shape, "x")
    if not isinstance(eps, (float, Real, torch.SymFloat)):
        raise InputError(f"eps must be a number, not {type(eps).__name__}")
    refuse_tangents("rms_norm", x, weight, residual)
    run = _opaque if torch.compiler.is_compiling() or (tracked and torch.is_grad_enabled()) else _normalise
    if len(shape) == 2:
        results: list[torch.Tensor] = run(x, weight, residual, eps)
    else:
        # Not `Size.numel`, which would fix a dynamic size at its first value.
        flat = math.prod(shape[:-1]), shape[-1]
        results = run(x.reshape(flat), weight, None if residual is None else residual.reshape(flat), eps)
        results = [each.view(shape) for each in results]
    return results[0] if residual is None else (results[0], results[1])


def _normalise(
    x: torch.Tensor, weight: torch.Tensor, residual: torch.Tensor | None, eps: float
) -> list[torch.Tensor]:
    if residual is None:
        return [engine("rms_norm")(x, weight, eps=eps)]
    return list(engine("rms_norm")(x, weight, residual, None, x.new_empty(x.shape), eps=eps))


# torch.compile cannot see into this, so each call of a graph gets its own pick. Inference goes round it.
_opaque = torch.library.custom_op("kernelpick::rms_norm", _normalise, mutates_args=())


@_opaque.register_fake
def _empty_outputs(
    x: torch.Tensor, weight: torch.Tensor, residual: torch.Tensor | None, eps: float
) -> list[torch.Tensor]:
    return [x.new_empty(x.shape) for _ in range(1 if residual is None else 2)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[torch.Tensor]) -> None:
    x, weight, residual, ctx.eps = inputs
    ctx.save_for_backward(x if residual is None else output[1], weight)


def _gradients(ctx: Any, grads: list[torch.Tensor]) -> tuple[torch.Tensor | None, ...]:
    """In torch's own operations, which torch.compile fuses, and which have gradients in their turn."""
    summed, weight = ctx.saved_tensors
    values, grad = summed.float(), grads[0].float()
    factor = torch.rsqrt(values.square().mean(1, keepdim=True) + ctx.eps)
    unit, scaled = values * factor, grad * weight
    for_sum = factor * (scaled - unit * (scaled * unit).mean(1, keepdim=True))
    fused = len(grads) == 2
    for_sum = (for_sum + grads[1] if fused else for_sum).to(summed.dtype)
    for_weight = (grad * unit).sum(0).to(weight.dtype) if ctx.needs_input_grad[1] else None
    return for_sum, for_weight, for_sum if fused else None, None


_opaque.register_autograd(_gradients, setup_context=_save)
