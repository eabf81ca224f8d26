"""What stands for tensors while an engine's function is run, and the place that each has in a plan."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kernelpick.jit.copies import tensors_in
from kernelpick.jit.host_state import storage_id
from kernelpick.jit.meta_tensors import EMPTY
from kernelpick.jit.tensors import torch_dtype
from kernelpick.variants.dispatch import WORKSPACE_ALIGNMENT, Buffer
from kernelpick.variants.dtypes import dtype_name
from kernelpick.variants.errors import InputError
from kernelpick.variants.problem import POINTER_ALIGNMENT, SMALL_STORAGE, Layout, contiguous_strides

_IS_CUDA = Tensor.is_cuda.__get__  # type: ignore[attr-defined]
_SAME_AT_ANY_SIZE = {
    Tensor.element_size,
    *(getattr(Tensor, name).__get__ for name in ("dtype", "device", "itemsize")),
}
# Code that asks for these skips its work on meta tensors, or launches in a way of its own.
_OF_REAL_MEMORY = {Tensor.is_meta.__get__, Tensor.untyped_storage}  # type: ignore[attr-defined]


class Alignment:
    """In place of an address, since a plan serves every address that is as well aligned."""

    def __init__(self, offset: int) -> None:
        self._offset = offset

    def __mod__(self, modulus: int) -> int:
        if POINTER_ALIGNMENT % modulus:
            raise InputError(f"a plan knows an address only modulo {POINTER_ALIGNMENT}, and not {modulus}")
        return self._offset % modulus

    def __and__(self, mask: int) -> int:
        return self % (1 << mask.bit_length()) & mask


class Memory(TorchFunctionMode):
    """Gives the function meta tensors, and what it allocates a place in the workspace."""

    def __init__(self, layouts: Mapping[str, Layout]) -> None:
        super().__init__()
        self.workspace_bytes, self._layouts = 0, layouts
        self._made: dict[int | None, tuple[Tensor, int]] = {}  # each with its offset
        self.tensors = {name: self._stand_in(name, each) for name, each in layouts.items()}

    def _stand_in(self, name: str, layout: Layout) -> Tensor:
        start = 0 if layout.aligned else 1
        memory = torch.empty(start + layout.span, dtype=torch_dtype(layout.dtype), device="meta")
        return memory.as_strided(layout.dims, layout.strides, start)

    def _reserve(self, size: int) -> int:
        offset = -(-self.workspace_bytes // WORKSPACE_ALIGNMENT) * WORKSPACE_ALIGNMENT
        self.workspace_bytes = offset + size
        return offset

    def _name(self, key: int | None) -> str | None:
        return next((name for name, each in self.tensors.items() if storage_id(each) == key), None)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func == _IS_CUDA:
            return True
        if func in _OF_REAL_MEMORY:
            raise InputError(
                "it calls an operation or an engine, or else reads is_meta or a storage; "
                "a plan holds only launches of plain kernels"
            )
        if func is Tensor.data_ptr:
            return Alignment(args[0].storage_offset() * args[0].itemsize)
        result = func(*args, **kwargs or {})
        for tensor in () if isinstance(result, int | torch.Size) else tensors_in(result):
            if (key := storage_id(tensor)) in self._made or self._name(key):
                continue
            if func not in EMPTY:
                raise InputError(f"torch's {func.__name__} makes a tensor, and only kernels may compute")
            if not tensor.is_meta:
                raise InputError(f"it allocates on {tensor.device}; use the device of an argument")
            self._made[key] = tensor, self._reserve(tensor.untyped_storage().nbytes())
        return result

    def check(self) -> None:
        """After the run."""
        if any(each._version for each in (*self.tensors.values(), *(it for it, _ in self._made.values()))):
            raise InputError("an operation of torch's writes to a tensor, and only kernels may")

    def buffer(self, tensor: Tensor) -> Buffer:
        key, start = storage_id(tensor), int(tensor.storage_offset()) * tensor.itemsize
        view = dtype_name(tensor.dtype), tuple(tensor.shape), tensor.stride()
        if key in self._made:
            small = tensor.untyped_storage().nbytes() < SMALL_STORAGE
            layout = Layout(*view, start % POINTER_ALIGNMENT == 0, small)
            return Buffer("workspace", layout, self._made[key][1] + start)
        if not (name := self._name(key)):
            raise InputError("a kernel gets a tensor that is neither an argument nor allocated in the call")
        layout = self._layouts[name]
        if view[0] != layout.dtype or start != (0 if layout.aligned else tensor.itemsize):
            raise InputError(f"a kernel gets a view of {name} with another start or dtype")
        return Buffer(name, Layout(*view, layout.aligned, layout.small))


class TracedMemory(Memory):
    """For sizes that are traced, which torch cannot hold. What `_Sized` lacks makes the trace fail."""

    refused: str | None = None  # remembered, since the function may catch the error

    def _stand_in(self, name: str, layout: Layout) -> Tensor:
        return _Sized.of(self, Buffer(name, layout))

    def allocate(self, dtype: torch.dtype, dims: tuple[int, ...]) -> Tensor:
        if any(each < 0 for each in dims):
            self.refuse("a negative size")
        offset = self._reserve(math.prod(dims) * dtype.itemsize)
        return _Sized.of(self, Buffer("workspace", Layout.contiguous(dtype_name(dtype), dims), offset))

    def refuse(self, what: str) -> NoReturn:
        self.refused = what
        raise TypeError(f"a trace cannot follow {what}")

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func == _IS_CUDA:
            return True
        if func not in _SAME_AT_ANY_SIZE:
            self.refuse(f"torch's {getattr(func, '__self__', func).__name__}")
        return func(*args)

    def check(self) -> None:
        if self.refused:
            self.refuse(self.refused)

    def buffer(self, tensor: Any) -> Buffer:
        found: Buffer = tensor.buffer
        return found


class _Sized(Tensor):
    """Answers from its buffer. These are methods, since torch takes a size's value before a mode sees it."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    memory: TracedMemory
    buffer: Buffer

    @classmethod
    def of(cls, memory: TracedMemory, buffer: Buffer) -> Tensor:
        with torch._C.DisableTorchFunction():
            made = torch.empty(0, dtype=torch_dtype(buffer.layout.dtype), device="meta").as_subclass(cls)
        made.memory, made.buffer = memory, buffer
        return made

    @property
    def shape(self) -> Any:  # type: ignore[override]
        return self.buffer.layout.dims

    @property
    def ndim(self) -> int:  # type: ignore[override]
        return len(self.shape)

    def dim(self) -> int:
        return len(self.shape)

    def size(self, dim: Any = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def stride(self, dim: Any = None) -> Any:
        return self.buffer.layout.strides if dim is None else self.buffer.layout.strides[dim]

    def numel(self) -> Any:
        return math.prod(self.shape)

    def data_ptr(self) -> Any:
        _, layout, offset = self.buffer
        return Alignment(offset or (0 if layout.aligned else self.itemsize))

    def is_contiguous(self, *args: Any, **kwargs: Any) -> bool:
        if args or kwargs:
            self.memory.refuse("a memory format")
        axes = zip(self.shape, self.stride(), contiguous_strides(self.shape), strict=True)
        return all(stride == dense or dim == 1 for dim, stride, dense in axes) or 0 in self.shape

    def contiguous(self, *args: Any, **kwargs: Any) -> Tensor:
        return self if self.is_contiguous(*args, **kwargs) else self.memory.refuse("a copy")

    def new_empty(self, *sizes: Any, dtype: torch.dtype | None = None, **others: Any) -> Tensor:
        if others:
            self.memory.refuse(f"new_empty's {', '.join(others)}")
        return self.memory.allocate(dtype or self.dtype, _dims(sizes))

    def view(self, *sizes: Any, **others: Any) -> Tensor:
        dims = _dims(sizes)
        if others or not (all(isinstance(each, int) for each in dims) and self.is_contiguous()):
            self.memory.refuse("a view that does more than regroup a contiguous tensor")
        known = math.prod(each for each in dims if each >= 0)
        dims = tuple(self.numel() // known if each == -1 else each for each in dims)
        if math.prod(dims) != self.numel():
            self.memory.refuse("a view of another size")
        layout = self.buffer.layout._replace(dims=dims, strides=contiguous_strides(dims))
        return _Sized.of(self.memory, self.buffer._replace(layout=layout))

    def unbind(self, dim: Any = 0) -> tuple[Tensor, ...]:
        name, whole, offset = self.buffer
        if offset is None or dim != 0:
            self.memory.refuse("parts of an argument, or along a later axis")
        parts = []
        for place in range(whole.dims[0]):
            start = offset + place * whole.strides[0] * self.itemsize
            aligned = start % POINTER_ALIGNMENT == 0
            layout = whole._replace(dims=whole.dims[1:], strides=whole.strides[1:], aligned=aligned)
            parts.append(_Sized.of(self.memory, Buffer(name, layout, start)))
        return tuple(parts)


def _dims(sizes: Sequence[Any]) -> tuple[int, ...]:
    return tuple(sizes[0] if len(sizes) == 1 and isinstance(sizes[0], tuple | list) else sizes)
