"""Copies of a call's arguments, on which kernels can be timed without touching the caller's tensors."""

import copy
from collections.abc import Iterator
from typing import Any

import torch

from kernelpick.variants.problem import POINTER_ALIGNMENT


class NotCopyableError(Exception):
    """An argument points at memory that cannot be copied faithfully."""


def copy_arguments(arguments: Any, device: torch.device) -> Any:
    """Values, strides, alignment and aliasing are kept.

    Whole storages are copied, since a kernel may read past the view that it is given.
    """
    copies: dict[int, torch.UntypedStorage] = {}
    for address, storage in _storages(arguments, device).items():
        copies[address] = storage.clone()  # type: ignore[no-untyped-call]
        if storage.nbytes() and (copies[address].data_ptr() - address) % POINTER_ALIGNMENT:
            raise NotCopyableError("a tensor's storage is not aligned as torch's own are")

    def again(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            storage = copies[value.untyped_storage().data_ptr()]
            return value.new_empty(0).set_(storage, value.storage_offset(), value.shape, value.stride())
        if isinstance(value, dict):
            return {name: again(item) for name, item in value.items()}
        if isinstance(value, tuple | list):
            items = map(again, value)
            return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
        if _wraps_tensor(value):
            wrapper = copy.copy(value)
            vars(wrapper).update(again(vars(value)))
            return wrapper
        return value

    return again(arguments)


def bytes_to_copy(arguments: Any, device: torch.device) -> int:
    return sum(storage.nbytes() for storage in _storages(arguments, device).values())


def _storages(arguments: Any, device: torch.device) -> dict[int, torch.UntypedStorage]:
    storages: dict[int, torch.UntypedStorage] = {}
    for tensor in _tensors(arguments):
        if tensor.device != device or type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            raise NotCopyableError(f"an argument is a {type(tensor).__name__} on {tensor.device}")
        storage = tensor.untyped_storage()
        known = storages.get(storage.data_ptr())
        storages[storage.data_ptr()] = (
            known if known is not None and known.nbytes() > storage.nbytes() else storage
        )
    return storages


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, dict | tuple | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)
    elif _wraps_tensor(value):
        yield from _tensors(vars(value))
    elif hasattr(value, "data_ptr") or hasattr(value, "base"):
        raise NotCopyableError(f"an argument is a {type(value).__name__}")


def _wraps_tensor(value: Any) -> bool:
    """As a tensor descriptor does, and `triton.reinterpret`."""
    base = getattr(value, "base", None)
    return hasattr(value, "__dict__") and (isinstance(base, torch.Tensor) or hasattr(base, "base"))
