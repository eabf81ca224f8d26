"""What the operations refuse before they reach an engine."""

from typing import Any

import torch

from kernelpick.jit.tensors import check_tensor
from kernelpick.variants.errors import InputError


def refuse_gradients(operation: str, **tensors: Any) -> None:
    """Refuse a tensor that needs a gradient, and anything that is neither a tensor nor None."""
    for name, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor):
            if tensor is not None:
                check_tensor(name, tensor)
        elif tensor.requires_grad and torch.is_grad_enabled():
            raise InputError(
                f"{name} needs a gradient, and {operation} has none; "
                f"call it under torch.no_grad(), or pass {name}.detach()"
            )


def shape_of(name: str, tensor: Any, *axes: str) -> torch.Size:
    """The shape of a tensor that must have these axes."""
    if not isinstance(tensor, torch.Tensor):
        check_tensor(name, tensor)
    shape: torch.Size = tensor.shape
    if len(shape) != len(axes):
        raise InputError(f"{name} has shape {list(shape)}; it must be [{', '.join(axes)}]")
    return shape


def check_count(name: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int | torch.SymInt):
        raise InputError(f"{name} must be a Python int, not {type(value).__name__}")
    if value < least:
        raise InputError(f"{name} is {value}; it must be at least {least}")
