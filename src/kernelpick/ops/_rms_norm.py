"""`rms_norm`, with its gradients."""

from collections.abc import Callable
from numbers import Real
from typing import Any, overload

import torch
from torch._C import _has_storage, _is_any_autocast_enabled

from kernelpick.jit.launch_checks import check_memory, is_traced, refuse_tangents
from kernelpick.ops._checks import as_rows, autocast, blame_tensors, check_shape, with_rows
from kernelpick.ops._warm import Bound, launch
from kernelpick.runtime.registry import engine
from kernelpick.variants.errors import InputError

_PLAIN = {torch.Tensor, torch.nn.Parameter, type(None)}  # a subclass may unwrap itself for an operator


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
        traced = is_traced("rms_norm")
        if _is_any_autocast_enabled() and x.is_cuda:  # torch's is cast only on a GPU
            x, weight, residual = autocast(x, weight, residual, dtype=torch.float32)
        tracked = x.requires_grad or weight.requires_grad or (residual is not None and residual.requires_grad)
        refuse_tangents("rms_norm", x, weight, residual)
        plain = not (traced or (tracked and torch.is_grad_enabled()))
        contiguous = x.is_contiguous() and (residual is None or residual.is_contiguous())
        if plain and contiguous:
            found: torch.Tensor = launch("rms_norm", _bind, [x, weight, residual, None, None], eps)
            return found
        if contiguous and not (traced or x.is_meta) and {type(x), type(weight), type(residual)} <= _PLAIN:
            return _with_gradients(x, weight, residual, eps)
        _check(x, weight, residual, eps)
        run, shape = _normalise if plain else _opaque, x.shape
        if contiguous or len(shape) == 2:  # it saves what `_Norm` does, as a checkpoint expects
            results: list[torch.Tensor] = run(x, weight, residual, eps)
        else:
            if not (traced or x.is_meta):
                check_memory(["x", "residual"], [x, residual])  # torch would copy them unchecked
            results = [each.view(shape) for each in run(as_rows(x), weight, as_rows(residual), eps)]
    except (AttributeError, RuntimeError):
        blame_tensors("rms_norm", x, weight, residual=residual)
        raise
    return results[0] if residual is None else (results[0], results[1])


def rms_norm_again(x: Any, weight: Any, eps: float) -> Any:
    """As `linear_again`."""
    return engine("rms_norm")._plans.run([x, weight, None, None, None], _bind, eps)


def _check(x: torch.Tensor, weight: torch.Tensor, residual: torch.Tensor | None, eps: float) -> None:
    if not x.shape or weight.shape != x.shape[-1:]:
        raise InputError(
            f"x has shape {list(x.shape)} and weight {list(weight.shape)}; "
            "they must be [..., width] and [width]"
        )
    if residual is not None:
        check_shape("residual", residual, x.shape, "x")
    if not isinstance(eps, (float, Real, torch.SymFloat)):
        raise InputError(f"eps must be a number, not {type(eps).__name__}")


def _bind(
    x: torch.Tensor, weight: torch.Tensor, residual: torch.Tensor | None, out: None, summed: None, eps: float
) -> Bound:
    """The rows must be views: `x` and `residual` are matrices, or contiguous."""
    _check(x, weight, residual, eps)
    rows = as_rows(x)
    example = None if residual is None else rows.new_empty(rows.shape)
    return Bound([rows, weight, as_rows(residual), out, example], {"eps": eps}, tuple(x.shape))


def _normalise(
    x: torch.Tensor, weight: torch.Tensor, residual: torch.Tensor | None, eps: float
) -> list[torch.Tensor]:
    results = launch("rms_norm", _bind, [with_rows(x), weight, with_rows(residual), None, None], eps)
    return [results] if residual is None else list(results)


# torch.compile cannot see into this, so each call of a graph gets its own pick. Most eager calls go round it.
_opaque = torch.library.custom_op("kernelpick::rms_norm", _normalise, mutates_args=())


@_opaque.register_fake
def _empty_outputs(x: torch.Tensor, weight: object, residual: object, eps: float) -> list[torch.Tensor]:
    return [x.new_empty(x.shape) for _ in range(1 if residual is None else 2)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[torch.Tensor]) -> None:
    x, weight, residual, ctx.eps = inputs
    ctx.save_for_backward(x if residual is None else output[1], weight)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, weight: torch.Tensor, residual: torch.Tensor | None, eps: float
    ) -> Any:
        results = launch("rms_norm", _bind, [x, weight, residual, None, None], eps)
        ctx.eps = eps
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x if residual is None else results[1], weight)
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[torch.Tensor | None, ...]:
        return _gradients(ctx, *grads)


# `_Norm.apply` first spends microseconds on torch.func, which `is_traced` has ruled out.
_with_gradients: Callable[..., torch.Tensor] = super(torch.autograd.Function, _Norm).apply


def _gradients(ctx: Any, grad: Any, grad_summed: Any = None) -> tuple[torch.Tensor | None, ...]:
    """From the gradients of the two results. One that was not used may have None."""
    summed, weight = ctx.saved_tensors
    _, trains_weight, has_residual, _ = ctx.needs_input_grad
    call = (summed, weight, grad, grad_summed, ctx.eps, trains_weight)
    if grad is None:
        results = [grad_summed]
    elif torch.is_grad_enabled():
        results = _backward_in_torch(*call)
    elif is_traced("rms_norm"):
        results = _opaque_backward(*call)
    else:
        results = (_backward if all(map(_is_readable, call[:4])) else _backward_in_torch)(*call)
    return results[0], results[1] if len(results) > 1 else None, results[0] if has_residual else None, None


_opaque.register_autograd(lambda ctx, grads: _gradients(ctx, *grads), setup_context=_save)


def _is_readable(tensor: torch.Tensor | None) -> bool:
    """Autograd may bring what no kernel can read, such as the batch of `is_grads_batched`."""
    return tensor is None or (type(tensor) in _PLAIN and _has_storage(tensor) and not tensor.is_neg())


def _backward_in_torch(
    x: torch.Tensor,
    weight: torch.Tensor,
    grad: torch.Tensor,
    grad_summed: Any,
    eps: float,
    trains_weight: bool,
) -> list[torch.Tensor]:
    """As `_backward`, in operations that have gradients in their turn."""
    values, grad = x.float(), grad.float()
    factor = torch.rsqrt(values.square().mean(-1, keepdim=True) + eps)
    unit, scaled = values * factor, grad * weight
    for_x = factor * (scaled - unit * (scaled * unit).mean(-1, keepdim=True))
    for_x = (for_x if grad_summed is None else for_x + grad_summed).to(x.dtype)
    return [for_x, (grad * unit).sum_to_size(weight.shape).to(weight.dtype)] if trains_weight else [for_x]


def _backward(
    x: torch.Tensor,
    weight: torch.Tensor,
    grad: torch.Tensor,
    grad_summed: torch.Tensor | None,
    eps: float,
    trains_weight: bool,
) -> list[torch.Tensor]:
    """The gradient of `x`, which is what was normalised, and that of the weight if it is trained."""
    shape = x.shape
    if not (
        x.is_contiguous() and grad.is_contiguous() and (grad_summed is None or grad_summed.is_contiguous())
    ):
        x, grad, grad_summed = as_rows(x), as_rows(grad), as_rows(grad_summed)
    tensors = [x, weight, grad, grad_summed, None, None]
    results = launch("rms_norm_backward", _bind_backward, tensors, eps, trains_weight)
    return [results[0].view(shape), results[1]] if trains_weight else [results.view(shape)]


def _bind_backward(
    x: Any,
    weight: Any,
    grad: Any,
    grad_summed: Any,
    grad_x: None,
    grad_weight: None,
    eps: float,
    trains: bool,
) -> Bound:
    _check(x, weight, None, eps)
    for name, given in {"grad": grad, "grad_summed": x if grad_summed is None else grad_summed}.items():
        check_shape(name, given, x.shape, "x")
    example = weight.new_empty(weight.shape) if trains else None
    return Bound([as_rows(x), weight, as_rows(grad), as_rows(grad_summed), grad_x, example], {"eps": eps})


_opaque_backward = torch.library.custom_op("kernelpick::rms_norm_backward", _backward, mutates_args=())


@_opaque_backward.register_fake
def _empty_gradients(
    x: torch.Tensor, weight: torch.Tensor, grad: object, grad_summed: object, eps: float, trains_weight: bool
) -> list[torch.Tensor]:
    return [each.new_empty(each.shape) for each in ((x, weight) if trains_weight else (x,))]
