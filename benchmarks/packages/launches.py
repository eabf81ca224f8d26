"""A package's Triton launches: intercepted as it makes them, stored as JSON, and rebuilt without a GPU."""

import copy
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import triton
from triton.runtime.autotuner import Autotuner, Heuristics
from triton.runtime.jit import KernelInterface
from triton.tools.tensor_descriptor import TensorDescriptor

from kernelpick.jit.triton_backend.arguments import decode_all, encode, encode_all
from kernelpick.jit.triton_backend.autotuner import copy_of, prune
from kernelpick.jit.triton_backend.user_kernels import layers, name_of
from kernelpick.tuning.corpus.examples import recorded_launch

from .mock import mock_h100

Row = dict[str, Any]
OPTIONS = {"num_warps": 4, "num_stages": 3}  # and Triton's defaults for them


class Launch(NamedTuple):
    """`kernel[grid](*args, **kwargs)`. Any `triton.heuristics` above the kernel have added their values."""

    kernel: Any  # an autotuner, or else a `triton.jit` function
    grid: Any
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    configs: Sequence[triton.Config]  # the author's; a `triton.jit` function has one, of its options

    @property
    def name(self) -> str:
        return name_of([*layers(self.kernel)][-1])

    @property
    def jit(self) -> Any:
        return [*layers(self.kernel)][-2]

    @property
    def named(self) -> Row:
        return {**dict(zip(self.jit.arg_names, self.args, strict=False)), **self.kwargs}

    def bind(self, values: Mapping[str, Any], hook: Callable[[Row], None] | None = None) -> Row:
        """All that the `triton.jit` function is given under a config, with tensor descriptors of its own."""
        named = {k: copy.copy(v) if isinstance(v, TensorDescriptor) else v for k, v in self.named.items()}
        named |= values
        if hook:
            hook(named)
        for layer in layers(self.kernel):
            for name, rule in layer.values.items() if isinstance(layer, Heuristics) else ():
                named[name] = rule(named)
        return named

    def grid_of(self, bound: Row) -> tuple[int, ...]:
        defaults = {name: each.default for name, each in parameters(self.jit).items()}
        return tuple(map(int, self.grid(defaults | bound) if callable(self.grid) else self.grid))

    def run(self, bound: Row) -> Any:
        return self.jit.run(grid=self.grid_of(bound), warmup=False, **bound)


def parameters(jit: Any) -> Mapping[str, Any]:
    return inspect.signature(jit.fn).parameters


def allowed(launch: Launch, configs: Sequence[triton.Config]) -> list[triton.Config]:
    """What the author's early pruning leaves or makes of these configs. Their cost model has no say."""
    if not getattr(launch.kernel, "early_config_prune", None):
        return list(configs)
    view = copy.copy(launch.kernel)
    view.perf_model = None
    return prune(view, [*map(copy_of, configs)], launch.args, {**launch.kwargs, "grid": launch.grid})


@contextmanager
def intercepted(handle: Callable[[Launch], Any]) -> Iterator[None]:
    """Each `kernel[grid](...)` goes to `handle`, and nothing is tuned or launched unless that does it."""

    def launch(kernel: Any, grid: Any, /, *args: Any, **kwargs: Any) -> Any:
        while isinstance(kernel.fn, KernelInterface) and not isinstance(kernel, Autotuner):
            for name, rule in kernel.values.items() if isinstance(kernel, Heuristics) else ():
                kwargs[name] = rule({**dict(zip(kernel.arg_names, args, strict=False)), **kwargs})
            kernel = kernel.fn
        if not isinstance(kernel, Autotuner):
            options = {name: kwargs.pop(name, None) or default for name, default in OPTIONS.items()}
            return handle(Launch(kernel, grid, args, kwargs, [triton.Config({}, **options)]))
        configs = allowed(Launch(kernel, grid, args, kwargs, []), kernel.configs)
        kernel.best_config = configs[0]  # some packages pass it on to their next kernel
        return handle(Launch(kernel, grid, args, kwargs, configs))

    with (
        patch.object(KernelInterface, "__getitem__", lambda kernel, grid: partial(launch, kernel, grid)),
        torch.compiler.set_stance("force_eager"),
        torch.autograd.set_multithreading_enabled(False),
    ):
        yield


def store(launch: Launch) -> Row:
    """Its arguments, and its place: the global of its module that holds it, and under how many wrappers."""
    module = sys.modules[launch.name.partition(":")[0]]
    places = [
        [name, depth]
        for name, value in vars(module).items()
        if isinstance(value, KernelInterface)
        for depth, layer in enumerate(layers(value))
        if layer is launch.kernel
    ]
    if not places:
        raise LookupError(f"{launch.name} is not a global of its module")
    return {"place": places[0], "args": [*map(encode, launch.args)], "kwargs": encode_all(launch.kwargs)}


def rebuild(rows: Sequence[Row]) -> Launch:
    """The launch that one problem's rows timed, as `timings.read` gives them, with tensors on `meta`.

    It has a config for each row, and its grid is a function that looks up the row's.
    """
    with mock_h100():
        kernel, grid, args, kwargs, hooks = recorded_launch(rows)
    configs = [as_config(decode_all(row["config"]), hook) for row, hook in zip(rows, hooks, strict=True)]
    return Launch(kernel, grid, args, kwargs, configs)


def values_of(config: triton.Config) -> Row:
    return {name: value for name, value in config.all_kwargs().items() if (name, value) != ("num_ctas", 1)}


def as_config(values: Mapping[str, Any], hook: Callable[[Row], None] | None = None) -> triton.Config:
    options = {name: value for name, value in values.items() if name in (*OPTIONS, "num_ctas", "maxnreg")}
    return triton.Config({k: v for k, v in values.items() if k not in options}, pre_hook=hook, **options)
