"""Timing a call's candidates on copies of its arguments."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any

import torch

from kernelpick.decorated.call import Call
from kernelpick.decorated.space import Choice
from kernelpick.jit.copies import NotCopyableError, bytes_to_copy, copy_arguments
from kernelpick.jit.device import Device
from kernelpick.jit.timing import Timer, ballast_bytes
from kernelpick.jit.triton_backend.live import is_refusal

SAMPLES, LEADER_SAMPLES = 3, 15
LEADERS = 1.15  # within this factor of the best
SPARE_MEMORY = 0.1  # of what is free, left for the program's other threads

# Timings on one GPU would disturb each other, and an autotuner's hooks keep their state on it.
_one_at_a_time = threading.RLock()


def is_capturing(interpreted: bool) -> bool:
    return not interpreted and torch.cuda.is_current_stream_capturing()


def can_measure(call: Call, device: Device) -> bool:
    """Not while a graph is captured, which timing would ruin, nor without the memory for copies."""
    if is_capturing(device.interpreted):
        return False
    try:
        needed = bytes_to_copy((call.args, dict(call.kwargs)), device.handle)
    except NotCopyableError:
        return False
    return device.interpreted or needed + ballast_bytes(device) <= (1 - SPARE_MEMORY) * _free_bytes(device)


def measure(
    autotuner: Any, call: Call, choices: Sequence[Choice], device: Device
) -> list[float | None] | None:
    """Each choice's microseconds, or None for one that cannot run. None if the copies could not be had."""
    with _one_at_a_time, torch.no_grad():
        try:
            args, kwargs = copy_arguments((call.args, dict(call.kwargs)), device.handle)
            return _measure(autotuner, replace(call, args=args, kwargs=kwargs), choices, device)
        except (torch.OutOfMemoryError, NotCopyableError):
            return None


def _measure(autotuner: Any, call: Call, choices: Sequence[Choice], device: Device) -> list[float | None]:
    launches: dict[int, Callable[[], object]] = {}
    refusals = []
    for place, choice in enumerate(choices):
        launch = partial(_trial, autotuner, call, choice)
        try:
            launch()
            launches[place] = launch
        except Exception as error:
            if not is_refusal(error, on_copies=True):
                raise
            refusals.append(error)
    if not launches:
        raise refusals[0]
    if own := autotuner._do_bench:
        results = {place: own(launch, quantiles=(0.5, 0.2, 0.8)) for place, launch in launches.items()}
        times = {
            place: 1000 * float(ms[0] if isinstance(ms, Sequence) else ms) for place, ms in results.items()
        }
    else:
        timer, calls = Timer(device), list(launches.values())
        samples = timer.sample(calls, [1 if device.interpreted else SAMPLES] * len(calls))
        best = min(map(median, samples))
        more = [0 if device.interpreted or min(each) > LEADERS * best else LEADER_SAMPLES for each in samples]
        totals = zip(launches, samples, timer.sample(calls, more), strict=True)
        times = {place: median(first + second) for place, first, second in totals}
    return [
        time if (time := times.get(place)) is not None and time < float("inf") else None
        for place in range(len(choices))
    ]


def _trial(autotuner: Any, call: Call, choice: Choice) -> None:
    """One launch between the autotuner's hooks, which undo its effect on the copies."""
    arguments = {**call.named, **call.kwargs, **choice.kwargs}
    if choice.config.pre_hook:
        choice.config.pre_hook(arguments)
    if autotuner.user_defined_pre_hook:
        autotuner.pre_hook(arguments)
    # Triton's default hooks are not used, since they fail on an optional tensor that is None.
    kept = [
        (arguments[name], arguments[name].clone())
        for name in autotuner.restore_value
        if arguments.get(name) is not None
    ]
    for name in () if autotuner.user_defined_pre_hook else autotuner.reset_to_zero:
        if arguments.get(name) is not None:
            arguments[name].zero_()
    failure = None
    try:
        autotuner.fn.run(*call.args, grid=call.grid, warmup=False, **call.kwargs, **choice.kwargs)
    except Exception as error:
        failure = error
        raise
    finally:
        if autotuner.user_defined_post_hook:
            autotuner.post_hook(arguments, exception=failure)
        for tensor, before in kept:
            tensor.copy_(before)


def _free_bytes(device: Device) -> int:
    idle = torch.cuda.memory_reserved(device.handle) - torch.cuda.memory_allocated(device.handle)
    return torch.cuda.mem_get_info(device.handle)[0] + idle
