"""`linear`, with its gradients."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import torch
from torch._C import _is_any_autocast_enabled

from kernelpick.jit.launch_checks import check_memory, is_traced, refuse_tangents
from kernelpick.ops._checks import as_rows, autocast, blame_tensors, with_rows
from kernelpick.ops._flops import count_flops
from kernelpick.ops._warm import Bound, launch, shown_as
from kernelpick.runtime.registry import engine
from kernelpick.variants.errors import InputError


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """`x @ weight.T + bias`, as `torch.nn.functional.linear`, in fp16 or bf16."""
    out: torch.Tensor
    try:
        traced = is_traced("linear")
        if _is_any_autocast_enabled():
            x, weight, bias = autocast(x, weight, bias)
        has_rows = weight.dim() == 2 and (x.dim() == 2 or (x.is_contiguous() and not x.is_meta))
        tracked = x.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad)
        refuse_tangents("linear", x, weight, bias)
        if not has_rows:
            if not (traced or x.is_contiguous() or x.is_meta):
                check_memory(["x"], [x])  # torch would copy it unchecked
            out = _batched_linear(x, weight, bias)
        elif traced:
            out = _opaque_linear(x, weight, bias)
        elif tracked and torch.is_grad_enabled():
            out = _with_gradients(x, weight, bias)
        else:
            out = launch("gemm", _bind, [x, weight, bias, None])
    except (AttributeError, RuntimeError):
        blame_tensors("linear", x, weight, bias=bias)
        raise
    return out


def linear_again(x: Any, weight: Any, bias: Any) -> Any:
    """None unless C code has launched a call like this. The caller rules out what else `linear` heeds."""
    return engine("gemm")._plans.run([x, weight, bias, None], _bind)


@shown_as("linear")
def _bind(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, out: None) -> Bound:
    if x.dim() == 2:
        return Bound([x, weight, bias, out], {})
    _check_shapes(x, weight)
    return Bound([as_rows(x), weight, bias, out], {}, (*x.shape[:-1], weight.shape[0]))


def _check_shapes(x: torch.Tensor, weight: torch.Tensor) -> None:
    if x.dim() == 0 or weight.dim() not in (1, 2) or x.shape[-1] != weight.shape[-1]:
        raise InputError(
            f"x has shape {list(x.shape)} and weight {list(weight.shape)}; they must be [..., k] and [n, k]"
        )


def _batched_linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    _check_shapes(x, weight)
    batch, features = x.shape[:-1], weight.shape[:-1]
    if bias is not None and bias.dim() == len(features) == 0:
        bias = bias.unsqueeze(0)
    return linear(as_rows(x), as_rows(weight), bias).view(batch + features)


def _save_operands(ctx: Any, inputs: tuple[Any, ...], output: object = None) -> None:
    """Each serves only the other's gradient, so a frozen layer keeps no activation."""
    for_x, for_weight = ctx.needs_input_grad[:2]
    ctx.save_for_backward(inputs[0] if for_weight else None, inputs[1] if for_x else None)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> Any:
        _save_operands(ctx, (x, weight))
        return launch("gemm", _bind, [x, weight, bias, None])

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return _gradients(linear, ctx, *grads)


# `_Linear.apply` first spends microseconds on torch.func, which `is_traced` has ruled out.
_with_gradients: Callable[..., torch.Tensor] = super(torch.autograd.Function, _Linear).apply


def _gradients(
    product: Callable[..., torch.Tensor], ctx: Any, grad: torch.Tensor
) -> tuple[torch.Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    for_x, for_weight, for_bias = ctx.needs_input_grad
    rows = as_rows(grad)
    return (
        product(rows, weight.T, None).view(*grad.shape[:-1], weight.shape[1]) if for_x else None,
        product(rows.T, as_rows(x).T, None) if for_weight else None,
        rows.sum(0) if for_bias else None,
    )


# torch.compile cannot see into a custom operator, so each call of the graph gets its own pick. Eager calls go
# round it, to save its dispatch.
@torch.library.custom_op("kernelpick::linear", mutates_args=())
def _opaque_linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    out: torch.Tensor = launch("gemm", _bind, [with_rows(x), weight, bias, None])
    return out


@_opaque_linear.register_fake
def _empty_output(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return x.new_empty(*x.shape[:-1], weight.shape[0])


_opaque_linear.register_autograd(partial(_gradients, _opaque_linear), setup_context=_save_operands)
count_flops("linear", lambda x, weight, bias: 2 * prod(x) * weight[0])
