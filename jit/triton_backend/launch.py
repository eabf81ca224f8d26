"""Launching a stored binary, without its source and without compiling."""

import json
from collections import namedtuple
from collections.abc import Callable, Sequence
from functools import cache, partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel, make_backend
from triton.runtime import driver
from triton.runtime.errors import OutOfResources
from triton.tools.tensor_descriptor import TensorDescriptor

from kernelpick.jit.backend import Binary, CompileError, Request, as_tuples
from kernelpick.jit.tensors import torch_dtype
from kernelpick.jit.triton_backend import native
from kernelpick.jit.triton_backend.gluon import NO_INTERPRETER, is_gluon
from kernelpick.jit.triton_backend.specialise import entry_of
from kernelpick.variants.dispatch import Argument, Buffer, TensorDescriptorArg
from kernelpick.variants.dtypes import AS_BYTES, dtype_name
from kernelpick.variants.errors import InputError

MOST_ENCODED = 16_384  # at about 500 bytes each

# What a descriptor of some form, shape and strides, at some address, becomes among a launch's arguments.
_encoded: dict[tuple[Any, int], list[Any]] = {}


class _Loaded:
    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel  # Triton unloads the module when this is collected
        self.run = kernel.run  # reading this loads the binary
        self.library = native.library() if isinstance(self.run, native.Launcher) else None

    def bind(self, grid: tuple[int, int, int]) -> tuple[Callable[..., object], list[Any], int]:
        # After the metadata come the launch's description and its two hooks.
        head = [*grid, None, self._kernel.function, self._kernel.packed_metadata, None, None, None]
        return self.run, head, 3

    def step(self, grid: tuple[int, int, int], args: Sequence[Argument], order: Sequence[str]) -> native.Step:
        """The launch as `library` takes it. `order` names the plan's tensors."""
        kernel, values, used = self.run.kernel, list[Any](), set()
        forms = zip(
            getattr(self._kernel.metadata, "tensordesc_meta", None) or (), kernel.expanders, strict=True
        )
        for arg in args:
            buffer = arg.buffer if isinstance(arg, TensorDescriptorArg) else arg
            if not isinstance(buffer, Buffer):
                values.append(arg)
                continue
            value: tuple[Any, ...] = (
                (order.index(buffer.name), 0) if buffer.offset is None else (-1, buffer.offset)
            )
            if isinstance(arg, TensorDescriptorArg):
                form, expand = next(forms)
                encode = partial(_encode, expand, _view_class((*map(int, arg.block),), buffer.layout.dtype))
                value += (repr(form), arg.shape, arg.strides), _encoded.get, encode
            values.append(value)
            used.add(value[0])
        return native.Step(kernel, self._kernel.function, grid, values, (*used,))


class _Address(int):
    """All that encoding reads of a tensor."""

    __slots__ = ()
    data_ptr = int.__index__


class _View(NamedTuple):
    """What differs among the descriptors of one block. Encoding takes it for one, and it is quick to make."""

    base: _Address
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@cache
def _view_class(block: tuple[int, ...], dtype: str) -> type:
    others = {
        name: each for name, each in _checked(block, torch_dtype(dtype)).items() if name not in _View._fields
    }
    return type("View", (_View,), {"__slots__": (), **others})


def _encode(expand: Any, view: type[_View], key: tuple[Any, int]) -> list[Any]:
    if len(_encoded) >= MOST_ENCODED:
        _encoded.clear()
    (_, shape, strides), address = key
    arguments: list[Any] = expand(tuple.__new__(view, (_Address(address), shape, strides)))
    _encoded[key] = arguments
    return arguments


class _Interpreted(NamedTuple):
    kernel: Any

    def bind(self, grid: tuple[int, int, int]) -> tuple[Callable[..., object], list[Any], int]:
        return self.run, [grid, None], 1

    def run(self, grid: tuple[int, int, int], stream: object, *args: Any) -> None:
        with np.errstate(over="ignore"):  # as on a GPU, where a float overflows to infinity
            self.kernel[grid](*map(_readable, args))


def _readable(arg: Any) -> Any:
    """As the compiled kernel sees it."""
    return arg.view(torch_dtype("u8")) if dtype_name(getattr(arg, "dtype", "")) in AS_BYTES else arg


def load(binary: Binary) -> _Loaded:
    native.use_our_launcher()
    try:
        return _Loaded(compiled_kernel(binary))
    except OutOfResources as error:
        raise CompileError(f"{binary.name} does not fit the device: {error}") from None


def build_launcher(binary: Binary) -> None:
    """Leave in Triton's cache the C code that launching needs, which takes up to a second to build."""
    kernel = compiled_kernel(binary)
    native.use_our_launcher()
    driver.active.launcher_cls(kernel.src, kernel.metadata)


def build_launchers(binary: Binary) -> None:
    """Load it, and build Triton's own launcher too, which a decorated kernel needs under a profiler."""
    getattr(load(binary).run, "tritons", None)


def compiled_kernel(binary: Binary, source: Any = None) -> Any:
    """Triton's object for a binary, not yet on a device. Without its `source`, it can still be launched."""
    loader = json.loads(binary.loader)
    signature = {name: as_tuples(kind) for name, kind in loader["signature"].items()}
    fields = loader["metadata"] | {"target": GPUTarget(**loader["metadata"]["target"])}
    metadata: Any = namedtuple("KernelMetadata", fields)(**fields)
    # Its constructor reads files, and a server may have no disk to write them to.
    kernel = CompiledKernel.__new__(CompiledKernel)
    vars(kernel).update(
        dict.fromkeys(("module", "function", "_run", "_module_pid")),
        src=source or native.Stored(signature),
        metadata=metadata,
        packed_metadata=make_backend(metadata.target).pack_metadata(metadata),
        metadata_group={},
        hash=metadata.hash,
        name=metadata.name,
        asm={binary.suffix: binary.code},
        kernel=binary.code,
    )
    return kernel


def interpret(request: Request) -> _Interpreted:
    if is_gluon(entry_of(request.source).kernel):
        raise CompileError(f"{request.source.entry} {NO_INTERPRETER}")
    if any(
        kind.startswith(("*bf16", "*kbf16", "tensordesc<bf16"))
        for kind, _ in json.loads(request.spec)["params"]
    ):
        raise InputError("Triton's interpreter gives wrong results in bf16; use fp16 there")
    return _Interpreted(entry_of(request.source).kernel)


def describer(block: Sequence[int], dtype: Any) -> Callable[..., Any]:
    """A function from a shape, strides and a tensor to their descriptor."""
    checked = _checked(block, dtype)

    def describe(shape: Sequence[int], strides: Sequence[int], tensor: Any) -> Any:
        descriptor = object.__new__(TensorDescriptor)
        descriptor.__dict__ = {**checked, "base": tensor, "shape": [*shape], "strides": [*strides]}
        return descriptor

    return describe


def _checked(block: Sequence[int], dtype: Any) -> dict[str, Any]:
    """A descriptor's fields. Triton checks the block here, once. The dispatch checks the rest."""
    nowhere, sizes = SimpleNamespace(dtype=dtype, data_ptr=lambda: 0), [*map(int, block)]
    return {**vars(TensorDescriptor(nowhere, sizes, [16] * (len(sizes) - 1) + [1], sizes))}
