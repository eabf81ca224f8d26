"""Copies of a call's arguments, on which kernels can be timed without touching the caller's tensors."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch

from kernelpick.variants.problem import POINTER_ALIGNMENT


class NotCopyableError(Exception):
    """An argument points at memory that cannot be copied faithfully."""


def copy_arguments(arguments: Any, device: torch.device) -> Any:
    """Copies nested arguments, keeping values, strides, alignment and aliasing.

    Whole storages are copied, since a kernel may read past the view that it is given.
    """
    copies: dict[int, torch.UntypedStorage] = {}
    for address, storage in storages_of(arguments, device).items():
        copies[address] = storage.clone()  # type: ignore[no-untyped-call]
        if storage.nbytes() and (copies[address].data_ptr() - address) % POINTER_ALIGNMENT:
            raise NotCopyableError("a tensor's storage is not aligned as torch's own are")

    def on_copy(tensor: torch.Tensor) -> torch.Tensor:
        storage = copies[tensor.untyped_storage().data_ptr()]
        return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())

    return map_tensors(on_copy, arguments)


def map_tensors(change: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """Nested arguments, with each tensor replaced."""
    if type(value) is int:  # most of a launch's are
        return value
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, dict):
        return {name: map_tensors(change, item) for name, item in value.items()}
    if isinstance(value, tuple | list):
        items = [map_tensors(change, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if wraps_tensor(value):
        wrapper = copy.copy(value)
        vars(wrapper).update(map_tensors(change, vars(value)))
        return wrapper
    return value


def tensors_in(value: Any) -> list[torch.Tensor]:
    """In the order in which `map_tensors` meets them."""
    found: list[torch.Tensor] = []
    map_tensors(found.append, value)
    return found


def bytes_to_copy(arguments: Any, device: torch.device) -> int:
    return sum(storage.nbytes() for storage in storages_of(arguments, device).values())


def storages_of(arguments: Any, device: torch.device) -> dict[int, torch.UntypedStorage]:
    """The storages behind the arguments' tensors, by address."""
    storages: dict[int, torch.UntypedStorage] = {}
    for _, tensor in named_tensors(arguments):
        if tensor.device != device or type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            raise NotCopyableError(f"an argument is a {type(tensor).__name__} on {tensor.device}")
        storage = tensor.untyped_storage()
        known = storages.get(storage.data_ptr(), storage)
        storages[storage.data_ptr()] = max(storage, known, key=torch.UntypedStorage.nbytes)
    return storages


def named_tensors(value: Any, name: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """Every tensor in nested arguments, named by its dict key or its position."""
    if isinstance(value, torch.Tensor):
        if value.layout is not torch.strided:
            raise NotCopyableError("an argument is sparse")
        yield name, value
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from named_tensors(item, str(key))
    elif isinstance(value, tuple | list):
        for place, item in enumerate(value):
            yield from named_tensors(item, f"{name or 'arguments'}[{place}]")
    elif wraps_tensor(value):
        for item in vars(value).values():
            yield from named_tensors(item, name)
    elif hasattr(value, "data_ptr") or hasattr(value, "base"):
        raise NotCopyableError(f"an argument is a {type(value).__name__}")


def wraps_tensor(value: Any) -> bool:
    """Whether it is a tensor descriptor, or the result of `triton.reinterpret`."""
    base = getattr(value, "base", None)
    return hasattr(value, "__dict__") and (isinstance(base, torch.Tensor) or hasattr(base, "base"))
