"""A launch's arguments as JSON, and back as stand-ins that Triton specialises as it did the real ones."""

import importlib
from collections import namedtuple
from typing import Any

import torch
import triton.language as tl
from triton.runtime.jit import KernelInterface, TensorWrapper
from triton.tools.tensor_descriptor import TensorDescriptor

from kernelpick.jit.fingerprint import fingerprint
from kernelpick.jit.triton_backend import gluon
from kernelpick.jit.triton_backend.user_kernels import kernels_named, layers, name_of
from kernelpick.variants.dtypes import DTYPES
from kernelpick.variants.errors import InputError
from kernelpick.variants.problem import POINTER_ALIGNMENT, SMALL_STORAGE, Layout


def encode(value: Any) -> Any:
    """Of a tensor, only its layout is kept. Anything but a number or a string is `{kind: contents}`."""
    match value:
        case None | bool() | int() | float() | str():
            return value
        case torch.Tensor():
            return {"tensor": Layout.of(value)._asdict()}
        case tuple() if hasattr(value, "_fields"):
            return {"namedtuple": [type(value).__name__, encode_all(value._asdict())]}  # type: ignore[attr-defined]
        case tuple() | list():
            return {"list" if isinstance(value, list) else "tuple": [*map(encode, value)]}
        case dict() if all(isinstance(name, str) for name in value):
            return {"dict": encode_all(value)}
        case TensorDescriptor():
            return {"descriptor": encode_all(vars(value))}
        case TensorWrapper():
            return {"reinterpreted": [encode(value.base), encode(value.dtype)]}
        case tl.constexpr():
            return {"constexpr": encode(value.value)}
        case tl.dtype() if type(value) is tl.dtype:
            return {"dtype": value.name}
        case torch.dtype():
            return {"torch_dtype": str(value).removeprefix("torch.")}
        case KernelInterface():
            return {"function": [name_of([*layers(value)][-1]), fingerprint(value)]}
        case _ if gluon.is_gluon_object(value):
            name, fields = gluon.taken_apart(value)
            return {"gluon": [name, encode_all(fields)]}
    return {"unknown": type(value).__name__}


def encode_all(named: Any) -> dict[str, Any]:
    return {name: encode(value) for name, value in named.items()}


def decode(stored: Any) -> Any:
    """Tensors come back on the `meta` device."""
    match stored:
        case {"tensor": layout}:
            return stand_in(Layout(**layout))
        case {"namedtuple": [name, fields]}:
            return namedtuple(name, fields)(**decode_all(fields))
        case {"tuple": items}:
            return tuple(map(decode, items))
        case {"list": items}:
            return list(map(decode, items))
        case {"dict": items}:
            return decode_all(items)
        case {"descriptor": fields}:
            descriptor = object.__new__(TensorDescriptor)  # its block may be one that a hook has yet to set
            vars(descriptor).update(decode_all(fields))
            return descriptor
        case {"reinterpreted": [base, dtype]}:
            return TensorWrapper(decode(base), decode(dtype))
        case {"constexpr": value}:
            return tl.constexpr(decode(value))
        case {"dtype": name}:
            return tl.dtype(name)
        case {"torch_dtype": name}:
            return getattr(torch, name)
        case {"function": [name, _]}:
            for function in kernels_named(importlib.import_module(name.partition(":")[0]), name):
                return function
            raise InputError(f"the argument {name} is not a global of its module")
        case {"gluon": [name, fields]}:
            return gluon.put_together(name, decode_all(fields))
        case {"unknown": kind}:
            raise InputError(f"an argument is a {kind}, which cannot be recorded")
    return stored


def decode_all(stored: Any) -> dict[str, Any]:
    return {name: decode(value) for name, value in stored.items()}


def stand_in(layout: Layout) -> Any:
    """A tensor without memory. Its address says only whether it is aligned."""
    dtype = getattr(torch, DTYPES[layout.dtype].torch if layout.dtype in DTYPES else layout.dtype)
    tensor: Any = torch.empty_strided(layout.dims, layout.strides, dtype=dtype, device="meta")
    tensor.data_ptr = lambda: POINTER_ALIGNMENT if layout.aligned else dtype.itemsize
    tensor.ptr_range = lambda: 0 if layout.small else SMALL_STORAGE
    return tensor
