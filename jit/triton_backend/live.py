"""A kernel in the user's own process, which Triton compiles: its keys, and a short way to launch it."""

import itertools
import sys
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from functools import cached_property, partial
from importlib import import_module
from inspect import Parameter, isbuiltin
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from triton import knobs
from triton._C.libtriton import native_specialize_impl
from triton.backends.compiler import BaseBackend
from triton.compiler import make_backend
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.errors import TritonError
from triton.language import constexpr
from triton.runtime import driver
from triton.runtime.autotuner import Autotuner, Heuristics
from triton.runtime.errors import InterpreterError, OutOfResources, PTXASError
from triton.runtime.jit import JITFunction

from kernelpick.jit.backend import Request
from kernelpick.jit.triton_backend import native
from kernelpick.jit.triton_backend.counting.counter import GroupCounter, WorkCounter
from kernelpick.jit.triton_backend.gluon import is_gluon
from kernelpick.jit.triton_backend.native import Mode, Test
from kernelpick.jit.triton_backend.user_kernels import heuristics_of, layers
from kernelpick.variants.counts import Counts, Launched, Sizes
from kernelpick.variants.target import Target

if TYPE_CHECKING:  # `rank` compiles nothing, so it does not wait for these
    from kernelpick.jit.compiler import Compiler
    from kernelpick.jit.parallel import Task

__all__ = [
    "Autotuner",
    "Bind",
    "Direct",
    "LiveKernel",
    "Test",
    "in_one_call",
    "is_refusal",
    "watch_plain_launches",
    "with_heuristics",
]

# Takes a call's arguments. Gives its key, and every parameter's value in order.
Bind: TypeAlias = Callable[..., tuple[Hashable, list[Any]]]
# Takes those values and the grid. Gives the compiled kernel, or None if only Triton's own path will do.
Direct: TypeAlias = Callable[[list[Any], Any], Any]

_MISSING, _serials = object(), itertools.count()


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
        self._defaults = {each.name: each.default for each in self._jit.params if each.has_default}
        derived = dict(heuristics_of(wrapped))
        unfilled = [each for each in self._jit.params if not (each.has_default or each.name in derived)]
        self.unfilled = [each.name for each in unfilled if each.num != self.star]  # by a default or heuristic
        self.required = [each.name for each in unfilled if not each.is_constexpr]

    @cached_property
    def code(self) -> str:
        from kernelpick.jit.fingerprint import fingerprint

        return fingerprint(self._jit)

    def device_index(self) -> int | None:
        return None if self.interpreted else int(driver.active.get_current_device())

    def values(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """A launch's arguments by name, with the defaults and what its `triton.heuristics` add."""
        named = {
            **dict(zip(self.names[: self.star], args, strict=False)),
            **with_heuristics(self.wrapped, args, kwargs),
        }
        return self._defaults | named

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
        from kernelpick.jit.triton_backend.requests import request_for

        return request_for(self._jit, self.code, args, self._keywords(args, kwargs), target)

    def task(self, args: Sequence[Any], kwargs: Mapping[str, Any], compiler: "Compiler") -> "Task | None":
        """What this launch needs compiled on the current device."""
        from kernelpick.jit.triton_backend.ahead import task_for

        return task_for(self._jit, self.code, args, self._keywords(args, kwargs), compiler)

    def _keywords(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        positional = self.names[: self.star][: len(args)]
        return {name: each for name, each in self.values(args, kwargs).items() if name not in positional}

    def binder(self, exact: Collection[str], *, sizes: bool, strides: bool) -> Bind:
        """Calls with equal keys share a binary, whichever config is added to them.

        They also have equal values for the `exact` parameters and, with `sizes`, equal shapes and integers.
        """
        backend = BaseBackend if self.interpreted else make_backend(driver.active.get_current_target())
        shared = Mode.SIZES * sizes | Mode.STRIDES * strides | Mode.RANGED * hasattr(backend, "is_within_2gb")
        params = self._jit.params
        signature = native.Signature(
            next(_serials),
            {param.name: param.num for param in params if param.num != self.star},
            tuple(param.default if param.has_default else _MISSING for param in params),
            _MISSING,
            bytes(shared | _mode(param) | Mode.EXACT * (param.name in exact) for param in params),
            -1 if self.star is None else self.star,
            int if self.interpreted else _device_reader(),
            partial(_describe, backend),
        )
        if library := self._library():
            native.use_our_launcher()
        return partial(library.bind if library else _bind, signature)

    def _library(self) -> Any:
        return None if self.interpreted or len(self.names) > native.MOST_VALUES else native.library()

    def direct(self, compiled: Any, config: Mapping[str, Any]) -> Direct | None:
        """A launch of what Triton has just compiled and run, for calls with the same key and config."""
        jit, runtime, device = self._jit, knobs.runtime, self.device_index()
        plain = self.wrapped is jit and type(jit).run is JITFunction.run and "run" not in vars(jit)
        altered = runtime.add_stages_inspection_hook or knobs.compilation.instrumentation_mode
        if altered or device is None or not (plain and hasattr(compiled, "function") and self._library()):
            return None
        # Profilers' hooks, and the error for an edited global, are Triton's to see to.
        settings = [(jit, "debug"), (runtime, "debug"), (knobs.compilation, "instrumentation_mode")]
        if compiled.metadata.target.backend == "hip":
            settings.append((knobs.amd, "use_buffer_ops"))
        guards: list[tuple[int, Any, Any, Any]] = [
            *((Test.NO_HOOK, runtime, f"launch_{when}_hook", None) for when in ("enter", "exit")),
            (Test.ATTRIBUTE_EQUALS, runtime, "add_stages_inspection_hook", None),
            (Test.ATTRIBUTE_EQUALS, jit, "pre_run_hooks", []),
            *((Test.ATTRIBUTE_EQUALS, owner, name, getattr(owner, name)) for owner, name in settings),
        ]
        for (name, _), (copied, scope) in jit.used_global_vals.items():
            guards.append((Test.ITEM_IS, scope, name, value := scope[name]))
            if isinstance(value, constexpr) and isinstance(copied, constexpr):  # it may be edited in place
                held = value.value if isinstance(value.value, Hashable) else copied.value
                guards.append((Test.ATTRIBUTE_EQUALS, value, "value", held))
        run = compiled.run
        ours = isinstance(run, native.Launcher)
        return native.Direct(  # type: ignore[return-value]
            [(test, owner, sys.intern(name), value) for test, owner, name, value in guards],
            tuple((place, config[name]) for place, name in enumerate(self.names) if name in config),
            tuple(self.names),
            dict.fromkeys(self.names),
            driver.active.get_current_stream,
            device,
            run.kernel if ours else native.kernel_for(type(run), compiled.src, compiled.metadata),
            run,
            (compiled.function, compiled.packed_metadata, None, None, None),
            compiled,
        )


def in_one_call(bind: Bind, decisions: Mapping[Hashable, Any], otherwise: Callable[..., Any]) -> Any:
    """`otherwise(grid, *args, **kwargs)`, but that C code launches a call whose key has a decision.

    A decision starts with a `Direct`, more guards, and `(owner, name, value)` for each attribute to set.
    """
    if isinstance(bind, partial) and isbuiltin(bind.func):
        return partial(native.library().on_grid, *bind.args, decisions, otherwise)
    return otherwise


def _mode(param: Any) -> int:
    if param.is_constexpr:
        return Mode.CONSTANT
    aligned = not param.do_not_specialize_on_alignment
    return 0 if param.do_not_specialize else Mode.SPECIALISED | Mode.ALIGNED * aligned


def _bind(signature: native.Signature, /, *args: Any, **kwargs: Any) -> tuple[Hashable, list[Any]]:
    """As the C code's `bind`, for where that is not used."""
    star, options = signature.star, []
    given = dict(enumerate(args) if star < 0 else [*enumerate(args[:star]), (star, args[star:])])
    for name, value in kwargs.items():
        if (place := signature.places.get(name)) is None:
            options.append((name, repr(value)))
        elif given.setdefault(place, value) is not value or place < len(args):
            raise TypeError(f"{name} is given twice")
    head = signature.device(), frozenset(given), *options
    values = [given.pop(place, default) for place, default in enumerate(signature.defaults)]
    if given:
        raise TypeError("there are too many arguments")
    return (*head, *map(signature.describe, values, signature.modes)), values


def _describe(backend: Any, value: Any, mode: int) -> tuple[Any, ...]:
    if mode & Mode.CONSTANT or value is None or value is _MISSING:
        return type(value), value  # Python holds that True == 1 == 1.0
    kind = native_specialize_impl(
        backend, value, False, bool(mode & Mode.SPECIALISED), bool(mode & Mode.ALIGNED)
    )
    if mode & Mode.EXACT:
        return kind, _value(value), mode & Mode.STRIDES and _layout(value)
    return kind, mode & Mode.SIZES and (_layout(value) if mode & Mode.STRIDES else _size(value))


def with_heuristics(kernel: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """A launch's keywords, and what the `triton.heuristics` around this kernel add to them."""
    added = dict(kwargs)
    for name, heuristic in heuristics_of(kernel):
        added[name] = heuristic({**dict(zip(kernel.arg_names, args, strict=False)), **added})
    return added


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
