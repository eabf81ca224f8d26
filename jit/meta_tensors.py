"""Running host code on tensors that have no memory, to learn what it would launch."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kernelpick.jit.copies import map_tensors, tensors_in
from kernelpick.jit.host_state import storage_id
from kernelpick.variants.dtypes import dtype_name
from kernelpick.variants.problem import POINTER_ALIGNMENT, SMALL_STORAGE, Layout

META, CPU = torch.device("meta"), torch.device("cpu")
EMPTY = {torch.empty, torch.empty_like, torch.empty_strided, Tensor.new_empty, Tensor.new_empty_strided}
MOST_GUESSED = 2**20  # elements of a tensor that is given values


class _Address:
    """Tells its alignment. It is no int, so that no launcher can pass it to a GPU."""

    def __init__(self, tensor: Tensor) -> None:
        self._offset = int(tensor.storage_offset()) * tensor.element_size()

    def __mod__(self, modulus: int) -> int:
        return self._offset % modulus

    def __and__(self, mask: int) -> int:
        return self._offset & mask


_ANSWERS: dict[Any, Callable[[Tensor], Any]] = {
    Tensor.data_ptr: _Address,
    Tensor.is_cuda.__get__: lambda _: True,  # type: ignore[attr-defined]
    Tensor.device.__get__: lambda _: META,
}
_DATA = Tensor.data.__get__  # type: ignore[attr-defined]
_FACTS = {Tensor.stride, Tensor.size, Tensor.shape.__get__, Tensor.dtype.__get__}  # type: ignore[attr-defined]


class OnMeta(TorchFunctionMode):
    """Whatever is meant for a device is done on `meta`.

    With `guesses`, integers and scalars have values, which are computed on the CPU. Those that the caller
    or a kernel would supply are zeros. A tensor from outside, such as a global, gets a stand-in too.
    """

    failed = False  # an operation of torch's raised, perhaps for want of values

    def __init__(self, guesses: bool) -> None:
        super().__init__()
        self._guesses = guesses
        self._own = set[int | None]()  # the storages of the stand-ins, and of what was made from them
        self.outside: dict[int, tuple[Tensor, Tensor]] = {}  # each with its stand-in, by id
        self.custom: list[Tensor] = []  # given to an operator of a library's own, which may write unseen

    def stand_in(self, tensor: Tensor) -> Tensor:
        """For any tensor that host code uses. One on the CPU keeps its values, which may be lengths."""
        with torch._C.DisableTorchFunction():
            if storage_id(tensor) in self._own:
                return tensor
            if id(tensor) not in self.outside:
                with torch.enable_grad():
                    made = tensor.clone() if tensor.is_cpu else self.like(tensor)
                self._own.add(storage_id(made))
                self.outside[id(tensor)] = tensor, made
            return self.outside[id(tensor)][1]

    def like(self, tensor: Tensor) -> Tensor:
        """A stand-in with the same layout and alignment, and a storage on the same side of 2 GiB."""
        shape, strides = tuple(tensor.shape), tensor.stride()
        offset = int(tensor.data_ptr() % POINTER_ALIGNMENT != 0) if not _is_bare(tensor) else 0
        span = offset + 1 + sum(max(size - 1, 0) * step for size, step in zip(shape, strides, strict=True))
        if self._has_values(tensor.dtype, span):
            self._own.add(storage_id(zeros := torch.zeros(span, dtype=tensor.dtype, device=CPU)))
            return zeros.as_strided(shape, strides, offset)
        if _storage_bytes(tensor) >= SMALL_STORAGE:
            span = max(span, SMALL_STORAGE // tensor.element_size())
        whole = torch.empty(span, dtype=tensor.dtype, device=META, requires_grad=tensor.requires_grad)
        self._own.add(storage_id(whole := whole.clone()))  # a leaf could not be written
        return _sealed(whole.as_strided(shape, strides, offset))

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func in _FACTS:
            return func(*args, **kwargs or {})
        if func in _ANSWERS:
            return _ANSWERS[func](*args)
        args, kwargs = map_tensors(self.stand_in, (args, kwargs or {}))
        func, args = (Tensor.to, (args[0], META)) if func is Tensor.cuda else (func, args)
        func = Tensor.detach if func == _DATA else func  # so that a write through it counts
        if str(getattr(func, "__module__", "")).startswith("torch._ops.") and "aten" not in func.__module__:
            self.custom += tensors_in([args, kwargs])
        try:
            result = self._run(func, args, {name: kwargs[name] for name in kwargs if name != "generator"})
        except Exception:
            self.failed = True
            raise
        self._own.update(map(storage_id, tensors_in(result)))
        return result

    def _run(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        def on(device: torch.device, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
            if func is Tensor.to:
                args = [device if isinstance(each, torch.device | str | int) else each for each in args[:2]]
            result = func(*args, **{**kwargs, **({"device": device} if kwargs.get("device") else {})})
            return result.zero_() if func in EMPTY and result.is_cpu else result

        on_host = all(each.is_cpu for each in tensors_in([args, kwargs]))
        if on_host and not (kwargs.get("device") or func is Tensor.to):
            result = on(CPU, args, kwargs)  # on the default device, which may be a GPU
            return (
                self._guessed(_to_meta(result))
                if isinstance(result, Tensor) and not result.is_cpu
                else result
            )
        if func in (Tensor.__getitem__, Tensor.__setitem__):  # a mask's values give the result's shape
            moved = [_to_meta(args[0]), args[1], *map_tensors(_to_meta, args[2:])], kwargs
        else:
            moved = map_tensors(_to_meta, (args, kwargs))
        result = on(META, *moved)
        if on_host and isinstance(result, Tensor) and self._has_values(result.dtype, result.numel()):
            return on(CPU, args, kwargs)
        return map_tensors(self._guessed, result)

    def _guessed(self, tensor: Tensor) -> Tensor:
        if self._has_values(tensor.dtype, tensor.numel()):
            return torch.zeros_like(tensor, device=CPU)
        return _sealed(tensor)

    def _has_values(self, dtype: torch.dtype, elements: int) -> bool:
        return self._guesses and elements <= (2 if dtype.is_floating_point else MOST_GUESSED)


def layout_of(tensor: Tensor) -> Layout:
    """Of the tensor that this one stands for."""
    aligned, small = _Address(tensor) % POINTER_ALIGNMENT == 0, _storage_bytes(tensor) < SMALL_STORAGE
    return Layout(dtype_name(tensor.dtype), tuple(tensor.shape), tensor.stride(), aligned, small)


def _is_bare(tensor: Tensor) -> bool:
    """Whether it has no address, not even a recorded one."""
    return tensor.is_meta and "data_ptr" not in vars(tensor)


def _storage_bytes(tensor: Any) -> int:
    return int(tensor.ptr_range() if hasattr(tensor, "ptr_range") else tensor.untyped_storage().nbytes())


def _to_meta(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_meta else tensor.to(META)


def _sealed(tensor: Tensor) -> Tensor:
    """C++ code that asks for its address gets an error, and not a null pointer."""
    if tensor.is_meta:
        torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor
