"""Turning a program into one function that launches it, with everything but the addresses worked out."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from kernelpick.jit.backend import Binary, Kernel, Request, backend
from kernelpick.jit.device import Device
from kernelpick.jit.program import Program
from kernelpick.variants.dispatch import Buffer
from kernelpick.variants.dtypes import DTYPES

# Takes the engine's tensors in their declared order, with None for an absent one, and the workspace.
Launcher: TypeAlias = Callable[[Sequence[Any], Any], None]

# Never unloaded: a captured graph may launch a kernel long after its plan has gone.
_kernels: dict[tuple[Request, Device], Kernel] = {}


def torch_dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, DTYPES[name].torch)
    return dtype


def make_launcher(program: Program, binaries: Sequence[Binary], device: Device) -> Launcher:
    """`binaries` has one for each step, or none for the interpreter."""
    order = list(program.problem.signature.tensors)
    calls = []
    for index, step in enumerate(program.steps):
        kernel = _kernel(step.request, binaries[index] if binaries else None, device)
        run, args, stream_place = kernel.bind(step.grid)
        buffers = [(len(args) + place, arg) for place, arg in enumerate(step.args) if isinstance(arg, Buffer)]
        given = [(place, order.index(buffer.name)) for place, buffer in buffers if buffer.offset is None]
        own = [
            (place, buffer.offset, buffer.layout) for place, buffer in buffers if buffer.offset is not None
        ]
        calls.append((run, [*args, *step.args], stream_place, given, own))
    current_stream = device.stream

    def launch(tensors: Sequence[Any], workspace: Any) -> None:
        stream = current_stream()
        for run, fixed, stream_place, given, own in calls:
            args = fixed.copy()
            args[stream_place] = stream
            # Given an address, Triton's launcher skips asking the driver about each tensor.
            for place, index in given:
                args[place] = tensors[index].data_ptr()
            for place, offset, _ in own:
                args[place] = workspace.data_ptr() + offset
            run(*args)

    def interpret(tensors: Sequence[Any], workspace: Any) -> None:
        for run, fixed, _, given, own in calls:
            args = fixed.copy()
            for place, index in given:
                args[place] = tensors[index].detach()
            for place, offset, layout in own:
                size = layout.span * DTYPES[layout.dtype].size
                args[place] = workspace[offset : offset + size].view(torch_dtype(layout.dtype))
            run(*args)

    return interpret if device.interpreted else launch


def _kernel(request: Request, binary: Binary | None, device: Device) -> Kernel:
    key = (request, device)
    if key not in _kernels:
        chosen = backend(request.source.kind)
        if binary is None:
            return chosen.interpret(request)
        with torch.cuda.device(device.handle):
            _kernels.setdefault(key, chosen.load(request, binary))
    return _kernels[key]
