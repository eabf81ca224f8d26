"""The launches that a Python function makes, found by running it with every launch skipped."""

import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

import torch
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

from kernelpick.forks import Lock
from kernelpick.jit.copies import map_tensors, tensors_in
from kernelpick.jit.device import current_device
from kernelpick.jit.meta_tensors import OnMeta, addressed
from kernelpick.jit.triton_backend.live import LiveKernel
from kernelpick.jit.triton_backend.writes import written_by
from kernelpick.variants.counts import UnreadableError
from kernelpick.variants.target import Target

MOST_KERNELS = 1024  # that are remembered; a function may define its own at every call
GUESSED = "the values that its host code reads from tensors, which were taken to be zeros"

_patching, _thread = Lock(), threading.local()
_kernels: dict[int, LiveKernel] = {}  # by the id of the `triton.jit` function, which each keeps alive


class Launch(NamedTuple):
    """One launch of a plain kernel, after its heuristics."""

    kernel: LiveKernel
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    grid: tuple[int, int, int]

    @property
    def arguments(self) -> tuple[Sequence[Any], Mapping[str, Any]]:
        """`args` and `kwargs`, as the compiler takes them."""
        args, kwargs = map_tensors(addressed, (self.args, self.kwargs))
        return args, kwargs

    def load(self) -> None:
        """Compile it for the current device. Raises what the launch would, if it does not compile or fit."""
        args, kwargs = self.arguments
        if compiled := self.kernel.wrapped.run(*args, grid=self.grid, warmup=True, **kwargs):
            compiled._init_handles()


class DryRun(NamedTuple):
    """What one call of a function would do."""

    launches: Sequence[Launch]
    unread: Sequence[str]  # what was guessed, or skipped unseen
    arguments: Mapping[str, Any]  # the stand-ins that it was given
    result: Any

    @property
    def written(self) -> list[torch.Tensor]:
        """The stand-ins that it may change: all of them, if anything is unread."""
        targets = [
            value
            for each in self.launches
            for name, value in each.kernel.values(each.args, each.kwargs).items()
            if name in written_by(each.kernel.function)
        ]
        storages = {each.untyped_storage()._cdata for each in tensors_in(targets)}
        return [
            each
            for each in tensors_in(self.arguments)
            if self.unread or each._version or each.untyped_storage()._cdata in storages
        ]


def dry_runs(
    function: Any, arguments: Mapping[str, Any], configs: Sequence[Mapping[str, Any]], target: Target
) -> list[DryRun]:
    """One for each config. No device memory is read or written. Raises UnreadableError."""
    runs: list[DryRun] = []
    guesses = False
    with skipping_launches(target) as (launches, unread), torch.inference_mode(False), torch.no_grad():
        while len(runs) < len(configs):
            mode, config = OnMeta(guesses), configs[len(runs)]
            launches[:], unread[:] = [], [GUESSED] * guesses
            try:
                given = map_tensors(mode.like, dict(arguments))
                with mode:
                    result = function(**given, **config)
            except Exception as error:
                if guesses or not mode.failed:
                    shown = "".join(f", {name}={value}" for name, value in config.items())
                    raise UnreadableError(
                        f"the launches of {function.__name__}, which raises {error!r} on meta tensors{shown}"
                    ) from error
                guesses = True
            else:
                runs.append(DryRun([*launches], [*dict.fromkeys(unread)], given, result))
    return runs


def is_dry_running() -> bool:
    return getattr(_thread, "skips", False)


@contextmanager
def skipping_launches(target: Target) -> Iterator[tuple[list[Launch], list[str]]]:
    """In this thread, launches are only listed, and torch describes the target in place of a GPU.

    Also lists the kernels that are not plain. Nothing stays patched, so that other launches cost no more.
    """
    launches, unread = list[Launch](), list[str]()

    def launch(jit: Any, /, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> None:
        if id(jit) not in _kernels:
            if len(_kernels) >= MOST_KERNELS:
                _kernels.clear()
            _kernels[id(jit)] = LiveKernel(jit)
        kernel = _kernels[id(jit)]
        axes = grid(kernel.values(args, kwargs)) if callable(grid) else grid
        if not warmup:
            launches.append(Launch(kernel, args, kwargs, cast(Any, (*axes, 1, 1)[:3])))

    def skip(kernel: Any, /, *args: Any, **kwargs: Any) -> None:
        name = getattr(kernel, "base_fn", None) or kernel.func
        unread.append(f"the launch of {name.__name__}, which is not a plain Triton kernel")

    index, properties = _gpu(target)
    patches: list[tuple[Any, str, Callable[..., Any]]] = [
        (JITFunction, "run", launch),
        (torch.cuda, "get_device_properties", lambda device=None: properties),
        (torch.cuda, "current_device", lambda: index),
        (torch.cuda.device, "__init__", lambda context, device: context.__dict__.update(idx=-1, prev_idx=-1)),
        *((each, "run", skip) for each in _subclasses(Autotuner)),
        *(
            (each, "__getitem__", lambda kernel, grid: partial(skip, kernel))
            for each in _subclasses(Autotuner)
        ),
    ]
    if interpreter := sys.modules.get("triton.runtime.interpreter"):
        patches.append((interpreter.InterpretedFunction, "run", launch))
    if flydsl := sys.modules.get("flydsl.compiler.jit_function"):
        patches.append((flydsl.JitFunction, "__call__", skip))
    with _patching, ExitStack() as undo:
        for owner, name, replacement in patches:
            if name in vars(owner):
                undo.callback(setattr, owner, name, usual := vars(owner)[name])
                setattr(owner, name, _in_this_thread(replacement, usual))
        undo.callback(setattr, _thread, "skips", is_dry_running())
        _thread.skips = True
        yield launches, unread


def _in_this_thread(replacement: Callable[..., Any], usual: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: (replacement if is_dry_running() else usual)(*args, **kwargs)


def _subclasses(kind: Any) -> list[type]:
    return [kind, *(each for child in kind.__subclasses__() for each in _subclasses(child))]


def _gpu(target: Target) -> tuple[int, Any]:
    """Its index and properties. A function may keep them, so they are the real ones if it is here."""
    if (here := current_device()) and here.handle.type == "cuda" and here.target.arch == target.arch:
        return here.handle.index, torch.cuda.get_device_properties(here.handle)
    digits = target.arch.removeprefix("sm_").removeprefix("gfx")
    nvidia = target.vendor == "nvidia"
    return 0, SimpleNamespace(
        name=target.product,
        gcnArchName=target.arch,
        major=int(digits[: -1 if nvidia else -2]),
        minor=int(digits[-1 if nvidia else -2]),
        multi_processor_count=target.cu_count,
        warp_size=target.warp_size,
        L2_cache_size=target.l2_size,
        shared_memory_per_block_optin=target.lds_size,
    )
