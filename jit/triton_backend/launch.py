"""Launching a stored binary, without its source and without compiling."""

import copy
import inspect
import json
import sys
from collections import namedtuple
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel, make_backend
from triton.runtime import driver
from triton.runtime.errors import OutOfResources
from triton.tools.tensor_descriptor import TensorDescriptor

from kernelpick.jit.backend import Binary, CompileError, Request, as_tuples
from kernelpick.jit.tensors import torch_dtype
from kernelpick.jit.triton_backend.gluon import NO_INTERPRETER, is_gluon
from kernelpick.jit.triton_backend.specialise import entry_of
from kernelpick.variants.dispatch import TensorDescriptorArg
from kernelpick.variants.dtypes import AS_BYTES, dtype_name
from kernelpick.variants.errors import InputError

_PER_LAUNCH = ("global_scratch_size", "profile_scratch_size", "gsan_enabled")

# A launch's descriptors and their dtypes, by their places among the kernel's own arguments.
Descriptors: TypeAlias = Mapping[int, tuple[TensorDescriptorArg, Any]]

MOST_ENCODED = 16_384  # at about 500 bytes each
_HEAD = 9  # of a launcher's arguments come before the kernel's own

# What a descriptor of some form, shape and strides, at some address, becomes among a launch's arguments.
_encoded: dict[tuple[Any, ...], list[Any]] = {}


class _Loaded:
    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel  # Triton unloads the module when this is collected
        self._run = kernel.run  # reading this loads the binary

    def bind(self, grid: tuple[int, int, int]) -> tuple[Callable[..., object], list[Any], int]:
        # After the metadata come the launch's description and its two hooks.
        head = [*grid, None, self._kernel.function, self._kernel.packed_metadata, None, None, None]
        return self._run, head, 3

    @cached_property
    def by_address(self) -> Callable[[Any], Callable[..., None]] | None:
        return by_address(self._kernel)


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
    try:
        return _Loaded(compiled_kernel(binary))
    except OutOfResources as error:
        raise CompileError(f"{binary.name} does not fit the device: {error}") from None


def build_launcher(binary: Binary) -> None:
    """Triton 3.6 takes a second to build a C launcher for each signature. This leaves one in its cache."""
    kernel = compiled_kernel(binary)
    driver.active.launcher_cls(kernel.src, kernel.metadata)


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
        src=source or SimpleNamespace(signature=signature),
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


def shortcut(compiled: Any) -> tuple[Callable[..., object], tuple[Any, ...], bool]:
    """The fastest launch function, its arguments after the grid and stream, and whether values go as a tuple.

    With no scratch memory to allocate, NVIDIA's launcher only rearranges its arguments for a C function.
    How it does differs between releases, so a copy of it is watched once.
    """
    run, fixed = compiled.run, (compiled.function, compiled.packed_metadata, None, None, None)
    if type(run).__name__ == "CudaLauncher" and not any(getattr(run, name, 0) for name in _PER_LAUNCH):
        probe, value = copy.copy(run), object()
        seen: list[Any] = []
        probe.launch = lambda *args: seen.extend(args)
        probe(2, 3, 5, 7, *fixed, value)
        if seen[:4] == [2, 3, 5, 7] and seen[-1] in (value, (value,)):
            return run.launch, tuple(seen[4:-1]), seen[-1] is not value
    return run, fixed, False


def describer(block: Sequence[int], dtype: Any) -> Callable[..., Any]:
    """A function from a shape, strides and a tensor to their descriptor.

    Triton checks the block here, once. The dispatch has checked the shape and the strides.
    """
    nowhere, sizes = SimpleNamespace(dtype=dtype, data_ptr=lambda: 0), [*map(int, block)]
    checked = vars(TensorDescriptor(nowhere, sizes, [16] * (len(sizes) - 1) + [1], sizes))

    def describe(shape: Sequence[int], strides: Sequence[int], tensor: Any) -> Any:
        descriptor = object.__new__(TensorDescriptor)
        descriptor.__dict__ = {**checked, "base": tensor, "shape": [*shape], "strides": [*strides]}
        return descriptor

    return describe


def by_address(kernel: Any) -> Callable[[Descriptors], Callable[..., None]] | None:
    """Makes functions like the kernel's `run`, which take an address for a descriptor, and encode each once.

    Gives None unless this is NVIDIA's launcher, wrapped as in Triton 3.6 to 3.9, with hardware descriptors.
    """
    wrapper, fixed, packs = shortcut(kernel)
    forms = getattr(kernel.metadata, "tensordesc_meta", None)
    launch = inspect.isfunction(wrapper) and inspect.getclosurevars(wrapper).nonlocals.get("launcher")
    if not (launch and forms):
        return None
    wrap = sys.modules[type(kernel.run).__module__].wrap_handle_tensordesc
    kinds, head = list(kernel.src.signature.values()), (0, 0, 0, 0, *fixed)
    places = [place for place, kind in enumerate(kinds) if kind.startswith("tensordesc")]
    expanders = {
        place: (repr(form), wrap(lambda *args: args, {0: kinds[place]}, [form]))
        for place, form in zip(places, forms, strict=True)
    }

    def encode(expand: Any, describe: Any, key: tuple[Any, ...]) -> list[Any]:
        if len(_encoded) >= MOST_ENCODED:
            _encoded.clear()
        _, shape, strides, address = key
        descriptor = describe(shape, strides, SimpleNamespace(data_ptr=address.__index__))
        found = expand(*head, (descriptor,))[-1] if packs else expand(*head, descriptor)[len(head) :]
        arguments = _encoded[key] = list(found)
        return arguments

    def run(encoders: Sequence[Any], *args: Any) -> None:
        values = [*args[_HEAD:]]
        for place, form, shape, strides, expand, describe in encoders:
            key = form, shape, strides, values[place]
            values[place : place + 1] = _encoded.get(key) or encode(expand, describe, key)
        if packs:
            launch(*args[:4], *fixed, values)
        else:
            launch(*args[:4], *fixed, *values)

    def bind(descriptors: Descriptors) -> Callable[..., None]:
        encoders = []
        for place in reversed(places):  # from the last, since each becomes several arguments
            (form, expand), (arg, dtype) = expanders[place], descriptors[place]
            encoders.append((place, form, arg.shape, arg.strides, expand, describer(arg.block, dtype)))
        return partial(run, encoders)

    return bind
