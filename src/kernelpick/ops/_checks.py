"""Checking the operations' arguments, and reducing them to what an engine takes."""

from typing import Any

import torch

from kernelpick.jit.launch_checks import check_memory, is_traced
from kernelpick.jit.tensors import check_tensor
from kernelpick.variants.errors import InputError

RANKED_BITS = 4  # of a length, so that a growing sequence does not need a new plan at every step


def autocast(*tensors: Any, dtype: torch.dtype | None = None) -> list[Any]:
    """Cast the tensors that `torch.autocast` would, to `dtype` or else to its own."""

    def cast(tensor: Any) -> Any:
        if not isinstance(tensor, torch.Tensor) or not tensor.is_floating_point():
            return tensor
        kind = tensor.device.type
        if kind in ("cuda", "cpu") and torch.is_autocast_enabled(kind) and tensor.dtype != torch.float64:
            return tensor.to(dtype or torch.get_autocast_dtype(kind))
        return tensor

    return [cast(tensor) for tensor in tensors]


def blame_tensors(operation: str, x: Any, weight: Any, **optional: Any) -> None:
    """After an error of torch's or Python's, name any argument that a kernel cannot read."""
    given = {name: each for name, each in optional.items() if each is not None}
    for name, tensor in {"x": x, "weight": weight, **given}.items():
        check_tensor(name, tensor)
        if not is_traced(operation):
            check_memory([name], [tensor])


def is_meta(tensor: Any) -> bool:
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.is_meta


def shape_of(name: str, tensor: Any, *axes: str) -> torch.Size:
    """The shape of a tensor that must have these axes."""
    if not isinstance(tensor, torch.Tensor):
        check_tensor(name, tensor)
    shape: torch.Size = tensor.shape
    if len(shape) != len(axes):
        raise InputError(f"{name} has shape {list(shape)}; it must be [{', '.join(axes)}]")
    return shape


def check_shape(name: str, tensor: Any, shape: tuple[int, ...], other: str) -> None:
    """Refuse a shape that is not the one which the tensor named `other` calls for."""
    if not isinstance(tensor, torch.Tensor):
        check_tensor(name, tensor)
    if tensor.shape != shape:
        raise InputError(f"{name} has shape {list(tensor.shape)}; to suit {other}, it must be {list(shape)}")


def as_rows(tensor: Any) -> Any:
    """Flattens the leading axes."""
    if tensor is None or tensor.dim() == 2:
        return tensor
    return tensor.flatten(0, -2) if tensor.dim() > 2 else tensor.reshape(1, tensor.shape[-1])


def with_rows(tensor: Any) -> Any:
    """So that `as_rows` is a view. An exported graph may be given other strides than it was traced with."""
    return tensor if tensor is None or tensor.dim() == 2 else tensor.contiguous()


def check_count(name: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int | torch.SymInt):
        raise InputError(f"{name} must be a Python int, not {type(value).__name__}")
    if value < least:
        raise InputError(f"{name} is {value}; it must be at least {least}")


def expected_length(
    page_size: int, block_table: object, max_seqlen_k: int, typical_seqlen_k: int | None
) -> int:
    """The length to pick for: the typical one, or else the bound."""
    width = shape_of("block_table", block_table, "batch", "pages of a sequence")[1]
    if page_size < 1 or page_size & (page_size - 1):
        raise InputError(f"the cache has pages of {page_size} keys; their size must be a power of two")
    check_count("max_seqlen_k", max_seqlen_k, 0)
    if max_seqlen_k > width * page_size:
        raise InputError(
            f"max_seqlen_k is {max_seqlen_k}, but block_table has room for {width} pages of {page_size} keys"
        )
    if typical_seqlen_k is None:
        return max_seqlen_k
    check_count("typical_seqlen_k", typical_seqlen_k, 0)
    return min(typical_seqlen_k, max_seqlen_k)


def coarse(length: int) -> int:
    """Rounds up to RANKED_BITS significant bits."""
    step = 1 << max(length.bit_length() - RANKED_BITS, 0)
    return -(-length // step) * step
