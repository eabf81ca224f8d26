"""A kernel in the user's own process, which Triton compiles: its keys, and a short way to launch it."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeAlias

import torch
from triton import knobs
from triton._C.libtriton import native_specialize_impl
from triton.backends.compiler import BaseBackend
from triton.compiler import make_backend
from triton.errors import TritonError
from triton.runtime import driver
from triton.runtime.autotuner import Autotuner, Heuristics
from triton.runtime.errors import InterpreterError
from triton.runtime.jit import JITFunction

from kernelpick.jit.fingerprint import fingerprint

__all__ = ["Autotuner", "Bind", "Direct", "LiveKernel", "is_refusal"]

# Takes a call's arguments. Gives its key, and every parameter's value in order.
Bind: TypeAlias = Callable[..., tuple[Hashable, list[Any]]]
# Takes those values and the grid. Gives the compiled kernel, or None if only Triton's own path will do.
Direct: TypeAlias = Callable[[list[Any], Any], Any]


class LiveKernel:
    def __init__(self, wrapped: Any) -> None:
        """Raises TypeError unless this is a `triton.jit` function, perhaps under `triton.heuristics`."""
        self.wrapped = inner = wrapped
        while isinstance(inner, Heuristics):
            inner = inner.fn
        self.interpreted = type(inner).__name__ == "InterpretedFunction"
        if not (self.interpreted or isinstance(inner, JITFunction)):
            raise TypeError(f"it wraps a {type(inner).__name__}, not a triton.jit function")
        self.function = inner.fn
        self._jit = JITFunction(inner.fn, **inner.kwargs) if self.interpreted else inner
        self.names: Sequence[str] = self._jit.arg_names

    @cached_property
    def code(self) -> str:
        return fingerprint(self._jit)

    def device_index(self) -> int | None:
        return None if self.interpreted else int(driver.active.get_current_device())

    def binder(self, exact: Collection[str], *, sizes: bool) -> Bind:
        """Calls with equal keys share a binary, whichever config is added to them.

        They also have equal values for the `exact` parameters and, with `sizes`, equal shapes and integers.
        The function is generated, since a loop over the parameters would take longer than the launch. Its
        text holds only their names, which Python has already accepted as such.
        """
        scope = {
            "_kp_device": int if self.interpreted else driver.active.get_current_device,
            "_kp_backend": BaseBackend
            if self.interpreted
            else make_backend(driver.active.get_current_target()),
            "_kp_kind": native_specialize_impl,
            "_kp_size": _size,
            "_kp_value": _value,
            "_kp_type": type,
            "_kp_text": str,
        }
        header, parts = [], ["_kp_device()", "_kp_text(_kp_options) if _kp_options else None"]
        for place, param in enumerate(self._jit.params):
            name = param.name
            scope[f"_kp_default_{place}"] = param.default if param.has_default else None
            header.append(f"{name}=_kp_default_{place}")
            if param.is_constexpr:
                parts += [name, f"_kp_type({name})"]  # Python holds that True == 1 == 1.0
                continue
            flags = (param.is_const, not param.do_not_specialize, not param.do_not_specialize_on_alignment)
            parts.append(f"_kp_kind(_kp_backend, {name}, {', '.join(map(str, flags))})")
            if name in exact or sizes:
                parts.append(f"{'_kp_value' if name in exact else '_kp_size'}({name})")
        taken, key, values = map(", ".join, ([*header, "**_kp_options"], parts, self.names))
        bind: Bind = eval(f"lambda {taken}: (({key}), [{values}])", scope)
        return bind

    def direct(self, compiled: Any, config: Mapping[str, Any]) -> Direct | None:
        """A launch of what Triton has just compiled and run, for calls with the same key and config."""
        jit = self._jit
        if (
            self.wrapped is not jit
            or type(jit).run is not JITFunction.run
            or not hasattr(compiled, "function")
        ):
            return None
        names, runtime, debug = self.names, knobs.runtime, knobs.runtime.debug
        compilation, instrumentation = knobs.compilation, knobs.compilation.instrumentation_mode
        own = [(place, config[name]) for place, name in enumerate(names) if name in config]
        watched = [(scope, name, scope[name]) for (name, _), (_, scope) in jit.used_global_vals.items()]
        run, function, metadata = compiled.run, compiled.function, compiled.packed_metadata
        stream, device = driver.active.get_current_stream, self.device_index()

        def launch(values: list[Any], grid: Any) -> Any:
            # Profilers' hooks, and the error for an edited global, are Triton's to see to.
            enter, leave = runtime.launch_enter_hook, runtime.launch_exit_hook
            if getattr(enter, "calls", enter) or getattr(leave, "calls", leave):
                return None
            if (
                jit.pre_run_hooks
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
                grid = grid(dict(zip(names, values)))  # noqa: B905 (`strict` takes time)
            axes = len(grid)
            y, z = grid[1] if axes > 1 else 1, grid[2] if axes > 2 else 1
            run(grid[0], y, z, stream(device), function, metadata, None, None, None, *values)
            return compiled

        return launch


def is_refusal(error: BaseException, *, on_copies: bool) -> bool:
    """Whether a config failed before it could run, so that another may be tried.

    The interpreter meets such a fault only while running, when the tensors may be half written.
    """
    if isinstance(error, InterpreterError):
        return on_copies
    return isinstance(error, TritonError) or "PassManager::run failed" in str(error)


def _size(value: Any) -> Hashable:
    if isinstance(value, torch.Tensor):
        return value.shape
    if isinstance(value, int):
        return value
    return tuple(value.shape) if hasattr(value, "shape") else None


def _value(value: Any) -> Hashable:
    """A key must not keep a tensor alive."""
    if isinstance(value, int | float | str):
        return value
    return tuple(map(_value, value)) if isinstance(value, tuple) else _size(value)
