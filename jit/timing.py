"""Timing launches on a device: device events, a cold L2, warm clocks and a shuffled order."""

import math
import random
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kernelpick.jit.device import Device
from kernelpick.variants.target import last_level_cache

_IDLE_SECONDS = 0.5  # after which the clocks may have dropped
# An eviction takes the device longer than the host, so each one lets the host get further ahead.
_HEAD_START, _PATIENT_EVICTIONS = 5, 4
_LEAST_EVICTION_SECONDS = 40e-6  # as on an H100; the host could not keep ahead of much shorter ones

_last_use: dict[Device, float] = {}


def ballast_bytes(device: Device) -> int:
    """The memory that a timer takes, to read through the caches."""
    target = device.target
    least = int(target.peak_memory_bandwidth * _LEAST_EVICTION_SECONDS) if target.vendor == "amd" else 0
    return max(5 * last_level_cache(target) // 2, least)


class Timer:
    """Times launches on the current device. In the interpreter, which has no events, it reads the clock."""

    def __init__(self, device: Device, warm_up_seconds: float = 0.25) -> None:
        self._device, self._warm_up_seconds = device, warm_up_seconds
        self._random = random.Random(0)
        self._events: list[tuple[Any, Any]] = []
        if not device.interpreted:
            rows = ballast_bytes(device) // 4 // 4096
            self._ballast = torch.ones(rows, 4096, dtype=torch.float32, device=device.handle)
            self._sums = self._ballast.new_empty(rows)

    def sample(self, launches: Sequence[Callable[[], object]], counts: Sequence[int]) -> list[list[float]]:
        """Microseconds, `counts[i]` of them for `launches[i]`. Each must have run once before."""
        order = [index for index, count in enumerate(counts) for _ in range(count)]
        self._random.shuffle(order)
        take = self._by_clock if self._device.interpreted else self._by_events
        samples: list[list[float]] = [[] for _ in launches]
        for index, micros in zip(order, take([launches[index] for index in order]), strict=True):
            samples[index].append(micros)
        return samples

    def _by_events(self, launches: Sequence[Callable[[], object]]) -> list[float]:
        if launches and time.monotonic() - _last_use.get(self._device, -math.inf) > _IDLE_SECONDS:
            self._warm_up()
        times, late = self._pass(launches, evictions=1)
        again, _ = self._pass([launches[place] for place in late], _PATIENT_EVICTIONS)
        for place, micros in zip(late, again, strict=True):
            times[place] = micros
        return times

    def _pass(
        self, launches: Sequence[Callable[[], object]], evictions: int
    ) -> tuple[list[float], list[int]]:
        """The times, and which of them may include a wait for the host."""
        if not launches:
            return [], []
        while len(self._events) < len(launches):
            self._events.append((torch.Event(enable_timing=True), torch.Event(enable_timing=True)))
        stream, late = torch.accelerator.current_stream(), []
        self._evict(_HEAD_START)
        for place, (launch, (start, end)) in enumerate(zip(launches, self._events, strict=False)):
            self._evict(evictions)
            start.record(stream)
            launch()
            end.record(stream)
            if start.query():  # the device got there before the host had queued everything
                late.append(place)
                self._evict(_HEAD_START)  # or else every later short launch would be late too
        stream.synchronize()
        _last_use[self._device] = time.monotonic()
        return [1000 * start.elapsed_time(end) for start, end in self._events[: len(launches)]], late

    def _evict(self, times: int) -> None:
        """Reading, unlike writing, leaves no dirty lines for the timed kernel to write back."""
        for _ in range(times):
            torch.sum(self._ballast, 1, out=self._sums)

    def _warm_up(self) -> None:
        deadline = time.monotonic() + self._warm_up_seconds
        while time.monotonic() < deadline:
            self._evict(20)
            torch.cuda.synchronize()

    @staticmethod
    def _by_clock(launches: Sequence[Callable[[], object]]) -> list[float]:
        times = []
        for launch in launches:
            start = time.perf_counter()
            launch()
            times.append(1e6 * (time.perf_counter() - start))
        return times


def is_capturing(interpreted: bool) -> bool:
    """Timing would ruin a graph that is being captured."""
    return not interpreted and torch.cuda.is_current_stream_capturing()
