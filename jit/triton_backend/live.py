"""A kernel in the user's own process, which Triton compiles: its keys, and a short way to launch it."""

import sys
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from functools import cached_property
from importlib import import_module
from inspect import Parameter
from typing import Any, TypeAlias

import torch
from triton import knobs
from triton._C.libtriton import native_specialize_impl
from triton.backends.compiler import BaseBackend
from triton.compiler import make_backend
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.errors import TritonError
from triton.runtime import driver
from triton.runtime.autotuner import Autotuner, Heuristics
from triton.runtime.errors import InterpreterError, OutOfResources, PTXASError
from triton.runtime.jit import JITFunction

from kernelpick.jit.backend import Request
from kernelpick.jit.compiler import Compiler
from kernelpick.jit.fingerprint import fingerprint
from kernelpick.jit.parallel import Task
from kernelpick.jit.triton_backend.ahead import task_for
from kernelpick.jit.triton_backend.counting.counter import GroupCounter, WorkCounter
from kernelpick.jit.triton_backend.gluon import is_gluon
from kernelpick.jit.triton_backend.launch import shortcut
from kernelpick.jit.triton_backend.requests import request_for
from kernelpick.jit.triton_backend.user_kernels import heuristics_of, layers
from kernelpick.variants.counts import Counts, Launched, Sizes
from kernelpick.variants.target import Target

__all__ = [
    "Autotuner",
    "Bind",
    "Direct",
    "LiveKernel",
    "is_refusal",
    "watch_plain_launches",
    "with_heuristics",
]

# Takes a call's arguments. Gives its key, and every parameter's value in order.
Bind: TypeAlias = Callable[..., tuple[Hashable, list[Any]]]
# Takes those values and the grid. Gives the compiled kernel, or None if only Triton's own path will do.
Direct: TypeAlias = Callable[[list[Any], Any], Any]

_MOST_INTEGERS = 256


class LiveKernel:
    """The `triton.jit` function under an autotuner."""

    def __init__(self, wrapped: Any) -> None:
        """Raises TypeError unless this is a `triton.jit` function, perhaps under `triton.heuristics`."""
        self.wrapped = wrapped
        inner = next(each for each in layers(wrapped) if not isinstance(each, Heuristics))
        self.interpreted = type(inner).__name__ == "InterpretedFunction"
        if not (self.interpreted or isinstance(inner, JITFunction)):
            raise TypeError(f"it wraps a {type(inner).__name__}, not a triton.jit function")
        self.function, self.gluon = inner.fn, is_gluon(inner)
        self._jit = JITFunction(inner.fn, **inner.kwargs) if self.interpreted else inner
        self.interpreted |= (
            self.gluon and knobs.runtime.interpret
        )  # so that its call is recorded, and refused
        self.names: Sequence[str] = self._jit.arg_names
        kinds = [each.kind for each in self._jit.signature.parameters.values()]
        self.star = kinds.index(Parameter.VAR_POSITIONAL) if Parameter.VAR_POSITIONAL in kinds else None
        self.constexprs = {each.name for each in self._jit.params if each.is_constexpr}
        derived = dict(heuristics_of(wrapped))
        unfilled = [each for each in self._jit.params if not (each.has_default or each.name in derived)]
        self.unfilled = [each.name for each in unfilled if each.num != self.star]  # by a default or heuristic
        self.required = [each.name for each in unfilled if not each.is_constexpr]

    @cached_property
    def code(self) -> str:
        return fingerprint(self._jit)

    def device_index(self) -> int | None:
        return None if self.interpreted else int(driver.active.get_current_device())

    def values(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """A launch's arguments by name, with the defaults and what its `triton.heuristics` add."""
        named = {
            **dict(zip(self.names[: self.star], args, strict=False)),
            **with_heuristics(self.wrapped, args, kwargs),
        }
        return {param.name: param.default for param in self._jit.params if param.has_default} | named

    def counter(
        self, configs: Sequence[Mapping[str, Any]], hooks: Sequence[Any] = ()
    ) -> Callable[..., tuple[Counts, Sizes]]:
        """Counts these configs' work, given a launch's `args`, `kwargs` and `grid`."""
        return WorkCounter(self.wrapped, self._jit, configs, hooks).count

    def group_counter(
        self, configs: Sequence[Mapping[str, Any]], hooks: Sequence[Any]
    ) -> Callable[..., list[Launched]]:
        """As `counter`, for configs whose flags may need a walk each."""
        return GroupCounter(self.wrapped, self._jit, configs, hooks).count

    def request(self, args: Sequence[Any], kwargs: Mapping[str, Any], target: Target) -> Request:
        """The binary that this launch needs on any target. The tensors may be stand-ins."""
        return request_for(self._jit, self.code, args, self._keywords(args, kwargs), target)

    def task(self, args: Sequence[Any], kwargs: Mapping[str, Any], compiler: Compiler) -> Task | None:
        """What this launch needs compiled on the current device."""
        return task_for(self._jit, self.code, args, self._keywords(args, kwargs), compiler)

    def _keywords(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        positional = self.names[: self.star][: len(args)]
        return {name: each for name, each in self.values(args, kwargs).items() if name not in positional}

    def binder(self, exact: Collection[str], *, sizes: bool, strides: bool) -> Bind:
        """Calls with equal keys share a binary, whichever config is added to them.

        They also have equal values for the `exact` parameters and, with `sizes`, equal shapes and integers.
        The function is generated, since a loop over the parameters would take longer than the launch. Its
        text holds only their names, which Python has already accepted as such.
        """
        backend = BaseBackend if self.interpreted else make_backend(driver.active.get_current_target())
        scope = {
            "_kp_device": int if self.interpreted else _device_reader(),
            "_kp_backend": backend,
            "_kp_kind": native_specialize_impl,
            "_kp_size": _layout if strides else _size,
            "_kp_value": _value,
            "_kp_type": type,
            "_kp_int": int,
            "_kp_text": str,
        }
        header, parts = [], ["_kp_device()", "_kp_text(_kp_options) if _kp_options else None"]
        for place, param in enumerate(self._jit.params):
            name = param.name
            scope[f"_kp_default_{place}"] = param.default if param.has_default else None
            header.append(f"*{name}" if place == self.star else f"{name}=_kp_default_{place}")
            if param.is_constexpr:
                parts += [name, f"_kp_type({name})"]  # Python holds that True == 1 == 1.0
                continue
            flags = (param.is_const, not param.do_not_specialize, not param.do_not_specialize_on_alignment)
            kind = f"_kp_kind(_kp_backend, {name}, {', '.join(map(str, flags))})"
            if name in exact or sizes:
                integer, other = name, f"({kind}, {'_kp_value' if name in exact else '_kp_size'}({name}))"
            else:
                scope[f"_kp_kinds_{place}"] = _IntegerKinds(backend, flags)
                integer, other = f"_kp_kinds_{place}[{name}]", kind
            parts.append(f"{integer} if _kp_type({name}) is _kp_int else None if {name} is None else {other}")
        taken, key, values = map(", ".join, ([*header, "**_kp_options"], parts, self.names))
        bind: Bind = eval(f"lambda {taken}: (({key}), [{values}])", scope)
        return bind

    @cached_property
    def _by_name(self) -> Callable[[list[Any]], dict[str, Any]]:
        """`dict(zip(names, values))`, in half the time."""
        scope: dict[str, Any] = {"blank": dict.fromkeys(self.names).copy}
        targets = ", ".join(f"named[{name!r}]" for name in self.names)
        exec(f"def by_name(values): named = blank(); [{targets}] = values; return named", scope)
        by_name: Callable[[list[Any]], dict[str, Any]] = scope["by_name"]
        return by_name

    def direct(self, compiled: Any, config: Mapping[str, Any]) -> Direct | None:
        """A launch of what Triton has just compiled and run, for calls with the same key and config."""
        jit = self._jit
        if (
            self.wrapped is not jit
            or type(jit).run is not JITFunction.run
            or not hasattr(compiled, "function")
        ):
            return None
        names, by_name, runtime, debug = self.names, self._by_name, knobs.runtime, knobs.runtime.debug
        compilation, instrumentation = knobs.compilation, knobs.compilation.instrumentation_mode
        own = [(place, config[name]) for place, name in enumerate(names) if name in config]
        watched = [(scope, name, scope[name]) for (name, _), (_, scope) in jit.used_global_vals.items()]
        run, fixed, packs = shortcut(compiled)
        stream, device = driver.active.get_current_stream, self.device_index()

        def launch(values: list[Any], grid: Any) -> Any:
            # Profilers' hooks, and the error for an edited global, are Triton's to see to.
            enter, leave = runtime.launch_enter_hook, runtime.launch_exit_hook
            if getattr(enter, "calls", enter) or getattr(leave, "calls", leave):
                return None
            if (
                jit.pre_run_hooks
                or runtime.add_stages_inspection_hook
                or runtime.debug != debug
                or compilation.instrumentation_mode != instrumentation
            ):
                return None
            for scope, name, value in watched:
                if scope.get(name) is not value:
                    return None
            for place, value in own:
                values[place] = value
            if callable(grid):
                grid = grid(by_name(values))
            axes = len(grid)
            y, z = grid[1] if axes > 1 else 1, grid[2] if axes > 2 else 1
            if packs:
                run(grid[0], y, z, stream(device), *fixed, tuple(values))
            else:
                run(grid[0], y, z, stream(device), *fixed, *values)
            return compiled

        return launch


def with_heuristics(kernel: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """A launch's keywords, and what the `triton.heuristics` around this kernel add to them."""
    added = dict(kwargs)
    for name, heuristic in heuristics_of(kernel):
        added[name] = heuristic({**dict(zip(kernel.arg_names, args, strict=False)), **added})
    return added


class _IntegerKinds(dict[int, str]):
    """How Triton specialises each recent value of a parameter. A look-up is faster than asking it."""

    def __init__(self, backend: Any, flags: tuple[bool, bool, bool]) -> None:
        self._backend, self._flags = backend, flags

    def __missing__(self, value: int) -> str:
        if len(self) >= _MOST_INTEGERS:
            self.clear()
        kind = self[value] = sys.intern(repr(native_specialize_impl(self._backend, value, *self._flags)))
        return kind


def _device_reader() -> Callable[[], int]:
    """Torch's public one first checks that CUDA is initialised, as it is by now."""
    read: Callable[[], int] = driver.active.get_current_device
    return getattr(torch._C, "_cuda_getDevice", read) if read is torch.cuda.current_device else read


def watch_plain_launches(seen: Callable[[Any, Sequence[Any], Mapping[str, Any], Any], None]) -> None:
    """Call `seen(kernel, args, kwargs, grid)` before each launch of a `triton.jit` function from now on."""
    kind: Any = JITFunction
    if knobs.runtime.interpret:
        kind = import_module("triton.runtime.interpreter").InterpretedFunction
    launch = kind.run

    def run(kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        seen(kernel, args, kwargs, grid)
        return launch(kernel, *args, grid=grid, warmup=warmup, **kwargs)

    kind.run = run


def is_refusal(error: BaseException, *, on_copies: bool) -> bool:
    """Whether a config failed before it could run, so that another may be tried.

    The interpreter meets such a fault only while running, when the tensors may be half written.
    """
    if isinstance(error, InterpreterError):
        return on_copies
    return isinstance(error, TritonError) or "PassManager::run failed" in str(error)


def is_expected(error: BaseException) -> bool:
    """Whether Triton's autotuner excuses it: a config that does not fit, or fails a static assertion."""
    asserted = isinstance(error, InterpreterError) and "AssertionError" in str(error)
    return asserted or isinstance(error, OutOfResources | CompileTimeAssertionFailure | PTXASError)


def _size(value: Any) -> Hashable:
    if isinstance(value, torch.Tensor):
        return value.shape
    if isinstance(value, int):
        return value
    return tuple(value.shape) if hasattr(value, "shape") else None


def _layout(value: Any) -> Hashable:
    return (value.shape, value.stride()) if isinstance(value, torch.Tensor) else _size(value)


def _value(value: Any) -> Hashable:
    """A key must not keep a tensor alive."""
    if isinstance(value, int | float | str):
        return value
    return tuple(map(_value, value)) if isinstance(value, tuple) else _size(value)
