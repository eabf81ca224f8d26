"""A pack's Triton kernel, and what its binary may assume about its arguments, as in a plain launch."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime.autotuner import Heuristics
from triton.runtime.jit import JITFunction, KernelInterface
from triton.tools.tensor_descriptor import TensorDescriptor

from kernelpick.jit.backend import Request, spec_text
from kernelpick.jit.fingerprint import fingerprint
from kernelpick.jit.sources import find_entry, once_per_source
from kernelpick.jit.triton_backend import gluon
from kernelpick.variants.dispatch import Argument, Buffer, Launch, TensorDescriptorArg
from kernelpick.variants.dtypes import AS_BYTES
from kernelpick.variants.errors import InputError, suggest
from kernelpick.variants.problem import POINTER_ALIGNMENT
from kernelpick.variants.target import Target
from kernelpick.variants.template import Source
from kernelpick.variants.tracing import decide

CONSTEXPR = "constexpr"
_ELEMENTS = {"float8_e5m2fnuz": "fp8e5b16"} | dict.fromkeys(AS_BYTES, "u8")  # where Triton's name differs
_INTEGERS = {f"i{bits}": range(-(2 ** (bits - 1)), 2 ** (bits - 1)) for bits in (8, 16, 32, 64)} | {
    f"u{bits}": range(2**bits) for bits in (1, 8, 16, 32, 64)
}


class Entry(NamedTuple):
    """A pack's Triton kernel, without its autotuner."""

    kernel: Any  # a JITFunction, or the interpreter's stand-in for one
    params: Sequence[Any]  # Triton's KernelParam
    heuristics: Mapping[str, Callable[[dict[str, Any]], Any]]  # from `triton.heuristics`, outermost first
    required: Sequence[str]  # the parameters with no default and no heuristic
    code: str


@once_per_source
def entry_of(source: Source) -> Entry:
    kernel, heuristics = find_entry(source, KernelInterface, "Triton kernel"), {}
    while isinstance(kernel.fn, KernelInterface):
        if isinstance(kernel, Heuristics):
            heuristics.update(kernel.values)
        elif getattr(kernel, "reset_to_zero", None) or any(
            each.pre_hook for each in getattr(kernel, "configs", ())
        ):
            raise InputError(
                f"{source.path}: {source.entry} relies on its autotuner's hooks, which a dispatch "
                "does not run; do their work in a launch of its own"
            )
        kernel = kernel.fn
    declared = kernel if isinstance(kernel, JITFunction) else JITFunction(kernel.fn, **kernel.kwargs)
    required = [each.name for each in declared.params if not (each.has_default or each.name in heuristics)]
    return Entry(kernel, declared.params, heuristics, required, fingerprint(declared))


def gpu_target(arch: str, warp_size: int) -> Any:
    if arch.startswith("gfx"):
        return GPUTarget("hip", arch, warp_size)
    return GPUTarget("cuda", int(arch.removeprefix("sm_")), warp_size)


def specialise(launch: Launch, target: Target) -> tuple[Request, Sequence[Argument]]:
    """The request's spec has, for each parameter, `[type, attributes]` or `["constexpr", value]`."""
    entry = entry_of(launch.source)
    if gluon.is_gluon(entry.kernel) != launch.source.gluon:
        kind = "triton" if launch.source.gluon else "gluon"
        raise InputError(f"{launch.source.entry} is a @{kind}.jit function; its 'kind' is {kind!r}")
    values, options = _bind(entry, launch)
    # `triton.compile` drops an unknown option without a word.
    for name in options.keys() - (known := _options(target.arch, target.warp_size)):
        raise InputError(
            f"the launch {launch.name!r}: {target.arch} has no option {name!r}; {suggest(name, known)}"
        )
    described = any(isinstance(value, TensorDescriptorArg) for value in values.values())
    if described and launch.source.gluon and (target.vendor == "amd" or int(target.arch[3:]) < 90):
        raise InputError(
            f"the launch {launch.name!r}: Gluon's tensor descriptors need sm_90 or later, not {target.arch}; "
            "list the pack's 'arch'"
        )
    small_pointers = target.vendor == "amd" and knobs.amd.use_buffer_ops
    params = [_param(param, values[param.name], launch, small_pointers) for param in entry.params]
    options.setdefault("enable_fp_fusion", knobs.language.default_fp_fusion)  # Triton warns if it is left out
    options |= instrumentation()
    if entry.kernel.__dict__.get("debug") or knobs.runtime.debug:
        options.setdefault("debug", True)
    spec = spec_text(params, options)
    request = Request(launch.source, target.arch, target.warp_size, entry.code, spec)
    return request, [values[param.name] for param in entry.params]


def instrumentation() -> dict[str, Any]:
    """The options that a plain launch takes from Triton's settings, and `triton.compile` does not."""
    names = ("instrumentation_mode", "fpsan_homomorphic_casts")
    return {name: value for name in names if (value := getattr(knobs.compilation, name, None))}


@cache
def _options(arch: str, warp_size: int) -> frozenset[str]:
    return frozenset(
        vars(make_backend(gpu_target(arch, warp_size)).parse_options({"enable_fp_fusion": True}))
    )


def _bind(entry: Entry, launch: Launch) -> tuple[dict[str, Any], dict[str, Any]]:
    """Every parameter's value, and the options."""
    names = [param.name for param in entry.params]
    values: dict[str, Any] = {**launch.by_name(entry.required), **launch.args, **launch.constants}
    options: dict[str, Any] = dict(launch.options)
    where = f"the launch {launch.name!r}: {launch.source.path.name}:{launch.source.entry}"
    for name in values.keys() - names:
        raise InputError(f"{where} has no parameter {name!r}; {suggest(name, names)}")
    if entry.heuristics:
        for name, value in decide(_run_heuristics, entry.heuristics, values, options, where).items():
            (values if name in names else options)[name] = value
    for param in entry.params:
        if param.name not in values:
            if not param.has_default:
                raise InputError(f"{where} needs {param.name!r}; add it to the launch's args or constants")
            values[param.name] = getattr(param.default, "value", param.default)
    return values, options


def _run_heuristics(
    heuristics: Mapping[str, Any], values: dict[str, Any], options: dict[str, Any], where: str
) -> dict[str, Any]:
    seen = {name: _stand_in(value) for name, value in values.items()} | options
    for name, heuristic in heuristics.items():
        try:
            seen[name] = heuristic(seen)
        except Exception as error:
            raise InputError(f"{where}: the heuristic for {name} raised {error!r}") from error
    return {name: seen[name] for name in heuristics}


def _stand_in(value: Argument) -> Any:
    """Heuristics expect tensors; one without memory has the same shape, strides and dtype."""
    if isinstance(value, TensorDescriptorArg):
        return TensorDescriptor(
            _stand_in(value.buffer), list(value.shape), list(value.strides), list(value.block)
        )
    if not isinstance(value, Buffer):
        return value
    from kernelpick.jit.triton_backend.arguments import stand_in  # it imports torch

    return stand_in(value.layout)


def _fits(value: float, kind: str) -> bool:
    return _INTEGERS[kind].start <= value < _INTEGERS[kind].stop


def _param(param: Any, value: Any, launch: Launch, small_pointers: bool) -> list[Any]:
    divisible = not (param.do_not_specialize or param.do_not_specialize_on_alignment)
    if isinstance(value, Buffer):
        attributes = [["tt.divisibility", POINTER_ALIGNMENT]] if divisible and value.layout.aligned else []
        if small_pointers and value.layout.small and not param.do_not_specialize:
            attributes.append(["tt.pointer_range", 32])
        return [
            ("*k" if param.is_const else "*") + _ELEMENTS.get(value.layout.dtype, value.layout.dtype),
            attributes,
        ]
    if isinstance(value, TensorDescriptorArg):
        if (dtype := value.buffer.layout.dtype) in AS_BYTES:
            raise InputError(
                f"the launch {launch.name!r}: a tensor descriptor cannot hold {dtype}; declare it as u8"
            )
        element = _ELEMENTS.get(dtype, dtype)
        layout = f",{gluon.descriptor_layout(value.block, element)!r}" if launch.source.gluon else ""
        return [f"tensordesc<{element}{list(value.block)}{layout}>", []]
    if gluon.is_gluon_object(value):  # a layout, which a heuristic has made
        from kernelpick.jit.triton_backend.arguments import encode  # it imports torch

        return [CONSTEXPR, encode(value)]
    if param.is_constexpr or param.name in launch.constants or not isinstance(value, int | float):
        if not (value is None or isinstance(value, int | float | str | tuple)):
            raise InputError(f"the launch {launch.name!r}: {param.name} cannot be a {type(value).__name__}")
        return [CONSTEXPR, value]
    declared = param.annotation_type
    if declared not in _INTEGERS and (declared or isinstance(value, float)):
        return [declared or "fp32", []]
    if isinstance(value, bool):
        return [declared or "u1", []]
    if value == 1 and not (param.do_not_specialize or declared):
        return [CONSTEXPR, 1]
    kind = declared or ("i32" if _fits(value, "i32") else "i64")
    if not isinstance(value, int) or not _fits(value, kind):
        raise InputError(f"the launch {launch.name!r}: {param.name} is {value}, which does not fit {kind}")
    step = launch.int_alignment
    return [kind, [["tt.divisibility", step]] if divisible and step > 1 and value % step == 0 else []]
