"""What a FlyDSL binary may assume about its arguments, and the values that its host code takes."""

import json
import struct
from collections.abc import Sequence
from inspect import Parameter
from typing import Any

import flydsl.expr as fx

from kernelpick.jit.backend import Request
from kernelpick.jit.flydsl_backend.entry import entry_of
from kernelpick.variants.dispatch import Argument, Buffer, Launch
from kernelpick.variants.dtypes import DTYPES
from kernelpick.variants.errors import InputError, suggest
from kernelpick.variants.problem import POINTER_ALIGNMENT
from kernelpick.variants.target import Target

CONSTEXPR, STREAM, TENSOR, SCALAR = "constexpr", "stream", "tensor", "scalar"
# Each scalar type's code in `struct`.
SCALARS = {
    "Boolean": "?",
    "Int32": "i",
    "Int64": "q",
    "Uint32": "I",
    "Uint64": "Q",
    "Float32": "f",
    "Float64": "d",
}
_PYTHON_TYPES = {bool: "Boolean", int: "Int32", float: "Float32"}
_HINTS = ("waves_per_eu", "fast_fp_math", "unsafe_fp_math")
_ESTIMATES = ("num_warps", "num_stages")  # the filter and the prior read these; the compiler does not


def specialise(launch: Launch, target: Target) -> tuple[Request, Sequence[Argument]]:
    """The spec has each parameter's kind and details. A tensor is two arguments: address and layout."""
    where = f"the launch {launch.name!r}: {launch.source.path.name}:{launch.source.entry}"
    if target.vendor != "amd":
        raise InputError(f"{where} is a FlyDSL kernel, which cannot be compiled for {target.arch}")
    entry = entry_of(launch.source)
    values = {**launch.args, **launch.constants}
    names = [name for name, param in entry.params.items() if param.annotation is not fx.Stream]
    for name in values.keys() - names:
        raise InputError(f"{where} has no parameter {name!r}; {suggest(name, names)}")
    for name in launch.options.keys() - (known := {*_HINTS, *_ESTIMATES}):
        raise InputError(f"{where}: FlyDSL has no option {name!r}; {suggest(name, known)}")
    params: list[list[Any]] = []
    args: list[Argument] = []
    for name, param in entry.params.items():
        if name not in names:
            params.append([STREAM])
            continue
        if (value := values.get(name, param.default)) is Parameter.empty:
            raise InputError(f"{where} needs {name!r}; add it to the launch's args or constants")
        try:
            described, passed = _param(param.annotation, value, name in launch.constants)
        except InputError as error:
            raise InputError(f"{where}: {name} {error}") from None
        params.append(described)
        args += passed
    hints = {name: value for name, value in launch.options.items() if name in _HINTS}
    spec = json.dumps({"params": params, "options": hints}, sort_keys=True, separators=(",", ":"))
    return Request(launch.source, target.arch, target.warp_size, entry.code, spec), args


def _param(annotation: Any, value: Any, constant: bool) -> tuple[list[Any], list[Argument]]:
    if fx.Constexpr.is_constexpr_annotation(annotation):
        if isinstance(value, Buffer) or not (value is None or isinstance(value, int | float | str | tuple)):
            raise InputError("is an fx.Constexpr; give it a number, a string or a list")
        return [CONSTEXPR, value], []
    if constant:
        raise InputError("is among the constants; annotate it as fx.Constexpr, or move it to args")
    if isinstance(value, Buffer) and annotation in (fx.Tensor, Parameter.empty):
        return _tensor(value)
    if value is None:
        raise InputError("is null or absent, which FlyDSL cannot pass; use a launch without it")
    declared = type(value) if annotation is Parameter.empty else annotation
    kind = _PYTHON_TYPES.get(declared) or getattr(declared, "__name__", "")
    if kind not in SCALARS and annotation is not fx.Tensor:
        raise InputError(f"must be annotated as fx.Tensor, fx.Constexpr or one of fx.{', fx.'.join(SCALARS)}")
    try:
        struct.pack(f"<{SCALARS[kind]}", value)
    except (KeyError, struct.error, OverflowError):
        shown = f"the tensor {value.name}" if isinstance(value, Buffer) else repr(value)
        raise InputError(f"is {shown}, which does not fit fx.{kind}") from None
    return [SCALAR, kind], [value]


def _tensor(buffer: Buffer) -> tuple[list[Any], list[Argument]]:
    """As in FlyDSL's own launch, one stride of 1 is compiled in, and the rest of the layout is passed."""
    layout = buffer.layout
    if 1 not in layout.strides:
        raise InputError(f"has the strides {layout.strides}, and FlyDSL needs one of 1; add a matcher for it")
    if max(layout.dims) >= 2**31:
        raise InputError(f"has the shape {list(layout.dims)}, past FlyDSL's 32 bits; add a matcher for it")
    # The last, so that a dimension of one element does not make a row-major tensor look transposed.
    unit = max(axis for axis, stride in enumerate(layout.strides) if stride == 1)
    alignment = POINTER_ALIGNMENT if layout.aligned else DTYPES[layout.dtype].size
    passed = (*layout.dims, *layout.strides[:unit], *layout.strides[unit + 1 :])
    return [TENSOR, layout.dtype, layout.rank, unit, alignment], [buffer, passed]
