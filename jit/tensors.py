"""Taking a call's tensors: putting them in order, describing them, and refusing what no kernel can read."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, TypeAlias

from kernelpick.variants.dtypes import DTYPES
from kernelpick.variants.errors import InputError, suggest
from kernelpick.variants.problem import POINTER_ALIGNMENT, SMALL_STORAGE, Layout, Signature

# A call's kind, and its sizes: each tensor's dimensions and strides, and then the integers among its values.
Described: TypeAlias = tuple[Hashable, tuple[int, ...]]


def arrange(signature: Signature, args: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
    """A call's tensors in their declared order, with None for each that is not given."""
    order = signature.tensors
    if len(args) > len(order):
        signature.check_runnable()
        raise InputError(f"got {len(args)} tensors; the engine takes {', '.join(order)}")
    tensors = [*args, *[None] * (len(order) - len(args))]
    for name, tensor in named.items():
        if name not in order:
            signature.check_runnable()
            raise InputError(f"the engine has no tensor {name!r}; {suggest(name, order)}")
        place = list(order).index(name)
        if place < len(args):
            raise InputError(f"{name} is given twice, by position and by name")
        tensors[place] = tensor
    return tensors


def layouts_of(signature: Signature, tensors: Sequence[Any]) -> tuple[dict[str, Layout], Any]:
    """The layouts of arranged tensors, and the one torch device that they are on."""
    given = {name: each for name, each in zip(signature.tensors, tensors, strict=True) if each is not None}
    if not given:
        return {}, None
    first = next(iter(given))
    for name, tensor in given.items():
        check_tensor(name, tensor)
        if tensor.device != given[first].device:
            raise InputError(f"{name} is on {tensor.device}, but {first} is on {given[first].device}")
    return {name: Layout.of(tensor) for name, tensor in given.items()}, given[first].device


def check_tensor(name: str, tensor: Any) -> None:
    """Refuse what has no plain strided memory behind it."""
    import torch

    if not isinstance(tensor, torch.Tensor):
        raise InputError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise InputError(f"{name} must be a dense tensor")
    if tensor.is_neg():
        raise InputError(f"{name} is a negated view; pass {name}.resolve_neg()")


def torch_dtype(name: str) -> Any:
    import torch

    return getattr(torch, DTYPES[name].torch)


def describe_call(tensors: Sequence[Any], values: Mapping[str, Any]) -> Described:
    """All that `Layout` and `check_tensor` look at, the devices, and the values. launcher.c has a copy."""
    kind: list[Any] = []
    sizes: list[int] = []
    for tensor in tensors:
        if tensor is None:
            kind.append(None)
            continue
        aligned = tensor.data_ptr() % POINTER_ALIGNMENT == 0
        small = tensor.untyped_storage().nbytes() < SMALL_STORAGE
        kind += 8 * tensor.dim() + 4 * aligned + 2 * small + tensor.is_neg(), tensor.dtype, tensor.device
        sizes += tensor.shape
        sizes += tensor.stride()
    for name, value in values.items():
        kind += name, type(value)  # since True == 1.0
        (sizes if type(value) is int else kind).append(value)
    return (*kind,), (*sizes,)
