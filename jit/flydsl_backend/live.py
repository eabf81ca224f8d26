"""A FlyDSL function in the user's own process, which is traced here, and compiled in a worker.

A worker could not import it: it may be in a script or a notebook, or made by another function.
"""

import json
import shutil
import struct
import time
import weakref
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any

import flydsl.expr as fx
import torch
from flydsl.compiler.jit_function import JitFunction

from kernelpick.cache.files import scratch_folder
from kernelpick.forks import Lock
from kernelpick.jit.backend import CompileError, Request
from kernelpick.jit.compiler import Compiler
from kernelpick.jit.device import Device, current_device
from kernelpick.jit.flydsl_backend.compile import TRACED, trace
from kernelpick.jit.flydsl_backend.launch import load
from kernelpick.jit.flydsl_backend.specialise import (
    OPTIONS,
    Watched,
    describe,
    params_of,
    passed_layout,
    unit_axis,
)
from kernelpick.jit.parallel import RETRY_SECONDS, Task
from kernelpick.jit.tensors import check_tensor
from kernelpick.variants.dispatch import Buffer
from kernelpick.variants.errors import InputError
from kernelpick.variants.problem import POINTER_ALIGNMENT, Layout
from kernelpick.variants.target import Target
from kernelpick.variants.template import Source

# Never unloaded: a captured graph may launch a kernel long after its function has gone.
_loaded: dict[tuple[str, str, Device], Any] = {}


class LiveFunction:
    """A `@flyc.jit` function, with the interfaces of `LiveKernel` and of a `triton.jit` function."""

    interpreted = False
    star = None
    options = OPTIONS

    def __init__(self, jit: Any, compiler: Callable[[], Compiler]) -> None:
        if not isinstance(jit, JitFunction):
            raise TypeError(f"it wraps a {type(jit).__name__}, not the @flyc.jit function that launches it")
        self._jit, self._compiler, self._params = jit, compiler, params_of(jit)
        self.wrapped = self
        self.function = self.fn = jit.func
        types = {name: each.annotation for name, each in self._params.items()}
        self._streams = [(place, name) for place, name in enumerate(types) if types[name] is fx.Stream]
        self.names = self.arg_names = [name for name in types if types[name] is not fx.Stream]
        self.required = [name for name in self.names if not fx.Constexpr.is_constexpr_annotation(types[name])]
        for name in {"grid", "warmup"} & set(self.names):
            raise TypeError(f"its parameter {name!r} has a name that is reserved; rename it")
        self._watched: Watched | None = None
        self._kernels: dict[tuple[Watched, str, Device], Any] = {}
        self._failures: dict[tuple[Watched, str, Device], tuple[CompileError, float]] = {}  # until when
        self._requests: dict[tuple[str, Target], Request] = {}
        self._ahead: dict[tuple[Watched, str, Device], Request] = {}  # traced for a task, and not yet loaded
        self._guard = Lock()

    @property
    def code(self) -> str:
        return self._current_source().code

    def device_index(self) -> int | None:
        index: int | None = self._device().handle.index
        return index

    def plain(
        self, args: Sequence[Any], kwargs: dict[str, Any], *, any_stream: bool = False
    ) -> tuple[list[Any], dict[str, Any]]:
        """A call's arguments without its stream, and with Python's numbers for FlyDSL's."""
        args = list(args)
        for place, name in reversed(self._streams):
            stream = args.pop(place) if place < len(args) else kwargs.pop(name, None)
            inner = stream.value if isinstance(stream, fx.Stream) else stream
            if any_stream or stream is None:
                continue
            if (getattr(inner, "cuda_stream", inner) or 0) != self._device().stream():
                raise InputError(
                    f"{self.function.__name__} runs on torch's current stream, and {name} is another; "
                    "leave it out, and call it under `with torch.cuda.stream(...)`"
                )
        return list(map(_number, args)), {name: _number(value) for name, value in kwargs.items()}

    def binder(
        self, exact: Collection[str], *, sizes: bool, strides: bool
    ) -> Callable[..., tuple[Hashable, list[Any]]]:
        """Calls with equal keys share a binary, the `exact` values and, with `sizes`, all sizes."""
        names, defaults = self.names, {name: self._params[name].default for name in self.names}
        held = [name in exact or name not in self.required for name in names]

        def bind(*args: Any, **kwargs: Any) -> tuple[Hashable, list[Any]]:
            values = [*args, *[kwargs.get(name, defaults[name]) for name in names[len(args) :]]]
            key: list[Any] = [self._current_source(), current_device(), len(args), *kwargs]
            for value, whole in zip(values, held, strict=False):
                if isinstance(value, torch.Tensor):
                    aligned = value.data_ptr() % POINTER_ALIGNMENT == 0
                    shape = (value.shape if whole or sizes else value.ndim), strides and value.stride()
                    key.append(
                        (value.dtype, value.device, shape, unit_axis(value.stride()), aligned, value.is_neg())
                    )
                else:
                    key.append((type(value), value if whole or (sizes and isinstance(value, int)) else None))
            key += [(name, kwargs[name]) for name in kwargs if name not in defaults]
            return tuple(key), values

        return bind

    def run(self, *args: Any, grid: None, warmup: bool, **kwargs: Any) -> Any:
        """Check the arguments, compile if need be, and launch. The host code has the grid."""
        where, device, given = self.function.__name__, self._device(), self.values(args, kwargs)
        tensors = {name: value for name, value in given.items() if isinstance(value, torch.Tensor)}
        for name, tensor in tensors.items():
            check_tensor(name, tensor)
            if tensor.device != device.handle:
                raise InputError(
                    f"{where}: {name} is on {tensor.device}, but the current GPU is {device.handle}"
                )
        spec, passed = self._describe(given)
        kernel = self._kernel(spec, device)
        kernel(
            device.stream(),
            *(tensors[each.name].data_ptr() if isinstance(each, Buffer) else each for each in passed),
        )
        return kernel

    def values(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """A launch's arguments by name."""
        where = self.function.__name__
        if len(args) > len(self.names):
            raise InputError(f"{where} got {len(args)} arguments; it takes {', '.join(self.names)}")
        for name in kwargs.keys() & self.names[: len(args)]:
            raise InputError(f"{where}: {name} is given twice, by position and by name")
        return {**dict(zip(self.names, args, strict=False)), **kwargs}

    def request(self, args: Sequence[Any], kwargs: Mapping[str, Any], target: Target) -> Request:
        """The binary that this launch needs on any target. The tensors may be stand-ins."""
        key = self._describe(self.values(args, kwargs))[0], target
        if key not in self._requests:
            self._requests[key] = self._traced(*key)
        return self._requests[key]

    def task(self, args: Sequence[Any], kwargs: Mapping[str, Any], compiler: Compiler) -> Task | None:
        """What this launch needs compiled on the current device."""
        spec, device = self._describe(self.values(args, kwargs))[0], self._device()
        with self._guard:
            if (key := (self._current_source(), spec, device)) in self._kernels or key in self._failures:
                return None
            if key not in self._ahead:
                self._ahead[key] = self._traced(spec, device.target)
            return compiler.task([self._ahead[key]], device.target)

    def direct(self, kernel: Any, config: Mapping[str, Any]) -> Callable[[list[Any], Any], Any]:
        """A launch of what `run` has just launched, for calls with the same key and config."""
        own = [(place, config[name]) for place, name in enumerate(self.names) if name in config]
        passed = [self.names.index(name) for name in self.required]
        stream = self._device().stream

        def launch(values: list[Any], grid: None) -> Any:
            for place, value in own:
                values[place] = value
            args: list[Any] = []
            for place in passed:
                if isinstance(value := values[place], torch.Tensor):
                    strides = value.stride()
                    args += value.data_ptr(), passed_layout(value.shape, strides, unit_axis(strides) or 0)
                elif value is not None:
                    args.append(value)
            try:
                kernel(stream(), *args)
            except (struct.error, OverflowError):  # nothing was launched, and `run` words the error
                return None
            return kernel

        return launch

    def _describe(self, given: dict[str, Any]) -> tuple[str, Sequence[Any]]:
        options = {name: given.pop(name) for name in OPTIONS if name in given and name not in self.names}
        buffers = {
            name: Buffer(name, Layout.of(each)) for name, each in given.items() if torch.is_tensor(each)
        }
        return describe(self.function.__name__, self._params, given | buffers, {}, options)

    def _device(self) -> Device:
        device = current_device()
        if device is None or device.target.vendor != "amd":
            raise InputError(f"{self.function.__name__} is a FlyDSL kernel, and there is no AMD GPU here")
        return device

    def _current_source(self) -> Watched:
        """Fingerprints the function again, and drops its kernels, if a global that it reads has changed."""
        if self._watched is None or self._watched.changed():
            self._watched, self._kernels, self._failures, self._ahead = Watched(self._jit), {}, {}, {}
        return self._watched

    def _kernel(self, spec: str, device: Device) -> Any:
        key = (self._current_source(), spec, device)
        with self._guard:
            if (found := self._kernels.get(key)) is not None:
                return found
            failure, until = self._failures.get(key, (None, 0))
            if failure and time.monotonic() < until:
                raise failure.with_traceback(None)
            try:
                found = self._kernels[key] = self._build(spec, device)
            except CompileError as error:  # it may be a time-out
                self._failures[key] = error, time.monotonic() + RETRY_SECONDS
                raise
            return found

    def _build(self, spec: str, device: Device) -> Any:
        ahead = self._ahead.pop((self._current_source(), spec, device), None)
        request = ahead or self._traced(spec, device.target)
        try:
            if (key := (request.code, spec, device)) not in _loaded:
                _loaded.setdefault(key, load(self._compiler().get(request, device.target).binary).launch)
        finally:
            shutil.rmtree(request.source.folder, ignore_errors=True)
        return _loaded[key]

    def _traced(self, spec: str, target: Target) -> Request:
        """Its source is a file that lasts as long as the request."""
        name = self.function.__name__
        try:
            traced = trace(self._jit, json.loads(spec), target.arch)
        except Exception as error:
            reason = f"{type(error).__name__}: {error}"
            raise CompileError(f"{name} did not compile for {target.arch}: {reason}") from error
        scratch = scratch_folder()
        source = Source("flydsl", scratch, scratch / f"module{TRACED}", name)
        weakref.finalize(source, shutil.rmtree, scratch, ignore_errors=True)
        source.path.write_text(json.dumps(traced), encoding="utf-8")
        return Request(source, target.arch, target.warp_size, traced.code, spec)


def _number(value: Any) -> Any:
    return value.value if isinstance(value, fx.Numeric) else value
