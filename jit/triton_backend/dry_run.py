"""The launches that a Python function makes, found by running it with every launch skipped."""

import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

from kernelpick.forks import Lock
from kernelpick.jit.copies import map_tensors, tensors_in
from kernelpick.jit.device import current_device
from kernelpick.jit.host_state import Globals, PrivateCopy, leaving_no_trace, storage_id
from kernelpick.jit.meta_tensors import OnMeta, layout_of
from kernelpick.jit.triton_backend.arguments import stand_in
from kernelpick.jit.triton_backend.live import LiveKernel
from kernelpick.jit.triton_backend.writes import written_by
from kernelpick.variants.counts import UnreadableError
from kernelpick.variants.target import Target

MOST_KERNELS = 1024  # that are remembered; a function may define its own at every call
GUESSED = "the values that its host code reads from tensors, which were taken to be zeros"


class _Thread(threading.local):
    listed: "Listed | None" = None  # while its launches are skipped


_patching, this_thread = Lock(), _Thread()
_kernels: dict[int, LiveKernel] = {}  # by the id of the `triton.jit` function, which each keeps alive


class Launch(NamedTuple):
    """One launch of a plain kernel, after its heuristics, or one call of a kernel of another kind."""

    kernel: Any
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    grid: Any

    @property
    def arguments(self) -> tuple[Sequence[Any], Mapping[str, Any]]:
        """`args` and `kwargs`, as the compiler takes them."""
        args, kwargs = map_tensors(lambda each: stand_in(layout_of(each)), (self.args, self.kwargs))
        return args, kwargs

    def load(self) -> None:
        """Compile a plain Triton kernel here. Raises what the launch would, if it does not compile or fit."""
        if isinstance(self.kernel, LiveKernel):
            args, kwargs = self.arguments
            if compiled := self.kernel.wrapped.run(*args, grid=self.grid, warmup=True, **kwargs):
                compiled._init_handles()


@dataclass
class Listed:
    """The launches that were skipped."""

    target: Target
    launches: list[Launch] = field(default_factory=list)  # of plain Triton kernels, which can be counted
    calls: list[Launch] = field(default_factory=list)  # of every kind, as the function's own code makes them
    unread: list[str] = field(default_factory=list)  # what was guessed, or skipped unseen
    recorded: list[Launch] = field(default_factory=list)  # made while autograd records

    def add(self, launch: Launch, unread: str | None = None) -> None:
        self.calls.append(launch)
        if unread is None:
            self.launches.append(launch)
        elif unread not in self.unread:
            self.unread.append(unread)
        if torch.is_grad_enabled():
            self.recorded.append(launch)


class DryRun(NamedTuple):
    """What one call of a function would do."""

    launches: Sequence[Launch]
    calls: Sequence[Launch]
    unread: Sequence[str]
    arguments: Mapping[str, Any]  # the stand-ins that it was given
    result: Any
    mode: OnMeta
    changes_objects: bool  # among its arguments, or a list or dict
    drops_gradient: bool  # it gives a kernel a tensor that needs one, outside any autograd.Function

    @property
    def written(self) -> list[torch.Tensor]:
        """The arguments' stand-ins that it may change: all of them, if anything is unread."""
        return self._changed(tensors_in(self.arguments))

    @property
    def written_outside(self) -> list[torch.Tensor]:
        """The other tensors that it may change, such as globals. These are the real ones."""
        pairs = self.mode.outside.values()
        changed = {*map(id, self._changed([each for _, each in pairs]))}
        return [real for real, each in pairs if id(each) in changed]

    def _changed(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        targets = [
            value
            for each in (self.launches if tensors else ())
            for name, value in each.kernel.values(each.args, each.kwargs).items()
            if name in written_by(each.kernel.function)
        ]
        storages = {*map(storage_id, tensors_in([targets, self.mode.custom]))}
        return [each for each in tensors if self.unread or each._version or storage_id(each) in storages]


def dry_runs(
    function: Any,
    arguments: Mapping[str, Any],
    configs: Sequence[Mapping[str, Any]],
    target: Target,
    *,
    grad: bool = False,
    used: Globals | None = None,
) -> list[DryRun]:
    """One for each config. No device memory is read or written. Raises UnreadableError."""

    def run(config: Mapping[str, Any], mode: OnMeta) -> DryRun:
        listed = this_thread.listed = Listed(target, unread=[GUESSED] if guesses else [])
        own = {*map(id, tensors_in(dict(arguments)))}
        given = PrivateCopy(arguments, lambda each: mode.like(each) if id(each) in own else each)
        with mode:
            result = function(**given.value, **config)
        drops = any(each.requires_grad for each in tensors_in([each[1:3] for each in listed.recorded]))
        placed = {id(each): each for each in (*listed.launches, *listed.calls)}
        placed = {key: _standing_in(mode, each) for key, each in placed.items()}
        launches, calls = ([placed[id(each)] for each in some] for some in (listed.launches, listed.calls))
        return DryRun(launches, calls, listed.unread, given.value, result, mode, given.changed, drops)

    runs: list[DryRun] = []
    guesses = False
    with (
        skipping_launches(target),
        leaving_no_trace(arguments, used or Globals()) as originals,
        torch.inference_mode(False),
        torch.set_grad_enabled(grad),
    ):
        while len(runs) < len(configs):
            mode, config = OnMeta(guesses), configs[len(runs)]
            try:
                runs.append(run(config, mode))
            except Exception as error:
                if guesses or not mode.failed:
                    shown = "".join(f", {name}={value}" for name, value in config.items())
                    raise UnreadableError(
                        f"the launches of {function.__name__}, which raises {error!r} on meta tensors{shown}"
                    ) from error
                guesses = originals.guessed = True
    return runs


def _standing_in(mode: OnMeta, launch: Launch) -> Launch:
    args, kwargs = map_tensors(mode.stand_in, (launch.args, launch.kwargs))
    return launch._replace(args=args, kwargs=kwargs)


def skip(kernel: Any, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], grid: Any) -> None:
    """In a dry run, list the call of a kernel that is not a plain Triton one."""
    assert this_thread.listed
    unread = f"the launch of {function.__name__}, which is not a plain Triton kernel"
    this_thread.listed.add(Launch(kernel, args, kwargs, grid), unread)


@contextmanager
def skipping_launches(target: Target) -> Iterator[None]:
    """In this thread, launches are only listed, and torch describes the target in place of a GPU.

    Nothing stays patched, so that other launches cost no more.
    """

    def launch(jit: Any, /, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> None:
        if id(jit) not in _kernels:
            if len(_kernels) >= MOST_KERNELS:
                _kernels.clear()
            _kernels[id(jit)] = LiveKernel(jit)
        kernel = _kernels[id(jit)]
        axes = grid(kernel.values(args, kwargs)) if callable(grid) else grid
        if this_thread.listed and not warmup:
            this_thread.listed.add(Launch(kernel, args, kwargs, (*axes, 1, 1)[:3]))

    def tuned(kernel: Any, /, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> None:
        if not warmup:
            skip(kernel, kernel.base_fn, args, kwargs, grid)

    index, properties = _gpu(target)
    patches: list[tuple[Any, str, Callable[..., Any]]] = [
        (JITFunction, "run", launch),
        (torch.cuda, "get_device_properties", lambda device=None: properties),
        (torch.cuda, "current_device", lambda: index),
        (torch.cuda.device, "__init__", lambda context, device: context.__dict__.update(idx=-1, prev_idx=-1)),
        *((each, "run", tuned) for each in _subclasses(Autotuner)),
        *(
            (each, "__getitem__", lambda kernel, grid: partial(tuned, kernel, grid=grid))
            for each in _subclasses(Autotuner)
        ),
    ]
    if interpreter := sys.modules.get("triton.runtime.interpreter"):
        patches.append((interpreter.InterpretedFunction, "run", launch))
    if flydsl := sys.modules.get("flydsl.compiler.jit_function"):
        patches.append(
            (flydsl.JitFunction, "__call__", lambda jit, /, *a, **k: skip(jit, jit.func, a, k, None))
        )
    if not torch.cuda.is_available():
        patches.append((torch.cuda, "current_stream", lambda device=None: SimpleNamespace(cuda_stream=0)))
    with _patching, ExitStack() as undo:
        for owner, name, replacement in patches:
            if name in vars(owner):
                undo.callback(setattr, owner, name, usual := vars(owner)[name])
                setattr(owner, name, _in_this_thread(replacement, usual))
        undo.callback(setattr, this_thread, "listed", this_thread.listed)
        this_thread.listed = Listed(target)
        yield


def _in_this_thread(replacement: Callable[..., Any], usual: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: (replacement if this_thread.listed else usual)(*args, **kwargs)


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
