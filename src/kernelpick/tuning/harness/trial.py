"""The measuring process: it holds one device, checks and times variants, and may die of any of them."""

import gc
import math
import pickle
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import cache, partial
from statistics import median
from typing import Any

import torch

from kernelpick.heuristics.search.protocol import COMPILE_ERROR, ERROR, OK, UNCHECKED, WRONG
from kernelpick.jit.backend import Binary, CompileError, Request, backend, compiler_versions
from kernelpick.jit.device import Device, current_device, gpus_left_out
from kernelpick.jit.plan import Launcher, make_launcher
from kernelpick.jit.timing import Timer
from kernelpick.jit.worker import note
from kernelpick.runtime import registry
from kernelpick.tuning.harness.device_worker import Job, Reading
from kernelpick.tuning.harness.host import Expected, Host, Vote, checksums, poison
from kernelpick.variants.errors import InputError

SEEDS = 3  # on which a variant's binaries are checked before their first timing
RECHECKED = 3  # fastest variants of every batch, even if they have passed before
NEAR, NEAREST = 1.25, 1.08  # within these factors of the best, a variant gets three samples, or all
SHORT_US = 200  # longer kernels vary less and cost more, so they get fewer samples
CHUNK = 64  # rows timed between two looks at the clock
HOST_TRIES = 3  # problems; a host module that fails on them all is broken, and ends the sweep

NO_MEMORY = "the problem does not fit in memory"
_WROTE_INPUT = "it changed a tensor that it may only read"

_host_served: dict[str, dict[str, bool]] = defaultdict(dict)  # by engine and problem
_binaries: dict[Request, Binary] = {}
_timer = cache(Timer)
_host = cache(lambda address: Host(registry.load(address)))


def open_device(index: int) -> dict[str, Any]:
    """Take a device, and describe it."""
    if torch.cuda.is_available():
        torch.cuda.set_device(index)
    device = measured_device()
    backend("triton")  # imported now, before any time limit applies
    gc.freeze()  # or else the device waits while each full collection walks through all of torch
    return {
        "name": device.name,
        "uuid": device.uuid,
        "target": asdict(device.target),
        "sweeps_on": [0] if device.interpreted else _sweeps_on(),
        "memory": 0 if device.interpreted else torch.cuda.get_device_properties(index).total_memory,
        "versions": {"torch": str(torch.__version__), **compiler_versions()},
    }


def _sweeps_on() -> list[int]:
    """The indices of the GPUs that a sweep of this machine takes."""
    return sorted(set(range(torch.cuda.device_count())) - {index for index, _ in gpus_left_out()})


def run_job(sent: bytes) -> tuple[Sequence[Reading | None], float | None]:
    """Each row's reading, and the baseline's time. The job comes with the binaries that are new here."""
    job, binaries, proven = pickle.loads(sent)
    _binaries.update(binaries)
    if job.engine not in _host_served:
        torch.cuda.empty_cache()  # the driver needs memory too, and cannot take an earlier engine's
    trial, served = Trial(job), _host_served[job.engine]
    try:
        trial.run(proven)
    except InputError as error:
        served[str(trial.problem)] = False
        if len(served) >= HOST_TRIES and not any(served.values()):
            raise
        return [Reading(UNCHECKED, None, str(error))] * len(job.rows), None
    served[str(trial.problem)] = True
    return trial.readings, trial.baseline


@cache
def measured_device() -> Device:
    device = current_device()
    if device is None:
        raise InputError(
            "there is no GPU to measure on; `kernelpick doctor` says why. Without one, `sweep --check` "
            "validates an engine, and `sweep --replay` and `fit` take recorded timings"
        )
    return device


class Trial:
    """Runs one job inside the measuring process."""

    def __init__(self, job: Job) -> None:
        self._job, self._host, self._device = job, _host(job.engine), measured_device()
        self.problem = self._host.engine.signature.problem(job.problem)
        self._specs = self.problem.signature.tensors
        self.readings: list[Reading | None] = [None] * len(job.rows)
        self._launchers: dict[int, Launcher] = {}  # of the rows still in the running
        self.baseline: float | None = None
        self._expected: Expected | None = None

    @torch.inference_mode()
    def run(self, proven: Sequence[bool]) -> None:
        """`proven` marks the rows whose binaries have already passed their checks on another problem."""
        try:
            size = max(row.workspace_bytes for row in self._job.rows)
            self._workspace = torch.empty(size, dtype=torch.uint8, device=self._device.handle)
            for row, entry in enumerate(self._job.rows):
                with self._watched(row, closely=not proven[row]):
                    self._launchers[row] = make_launcher(entry.steps, [*self._specs], _binaries, self._device)
            new = [row for row in self._launchers if not proven[row]]
            for seed in reversed(range(SEEDS if new else 1)):
                self._new_inputs(seed)
                self._check(new)
            self._time()
        except torch.OutOfMemoryError:
            left = [*self._launchers] or range(len(proven))
            self._drop(left, UNCHECKED, NO_MEMORY)

    def _new_inputs(self, seed: int) -> None:
        """New inputs, and the result that they should give."""
        self._seed, specs = seed, self._specs
        self._tensors = self._host.tensors(self.problem, seed, self._device.handle)
        self._arguments = [self._tensors.get(name) for name in specs]
        self._outputs = {name: tensor for name, tensor in self._tensors.items() if specs[name].written}
        self._initial = {name: tensor.clone() for name, tensor in self._outputs.items() if specs[name].read}
        self._inputs = [tensor for name, tensor in self._tensors.items() if not specs[name].written]
        self._checksums = checksums(self._inputs)
        if self._host.has("reference"):
            self._expected = Expected.from_reference(self._host, self.problem, self._tensors)
            return
        vote = Vote(self._host, self.problem)
        for row in list(self._launchers):
            with self._watched(row):
                self._launch_poisoned(row)
                vote.cast(self._outputs)
            if checksums(self._inputs) != self._checksums:
                self._drop([row], WRONG, _WROTE_INPUT)
                self._new_inputs(seed)
                return
        self._expected = vote.result()
        if self._expected is None:
            self._drop([*self._launchers], UNCHECKED, "the variants do not agree, and there is no reference")

    def _check(self, rows: Iterable[int]) -> None:
        for row in rows:
            if self._out_of_time() and self.readings[row] is None:
                self._launchers.pop(row, None)
            # An earlier variant may have damaged the inputs, so a fault counts only on new ones.
            if self._fault(row):
                self._new_inputs(self._seed)
                if fault := self._fault(row):
                    self._drop([row], WRONG, fault)
                    self._new_inputs(self._seed)

    def _fault(self, row: int) -> str:
        if self._expected and row in self._launchers:
            with self._watched(row):
                self._launch_poisoned(row)
                intact = checksums(self._inputs) == self._checksums
                return self._expected.fault(self._tensors) or ("" if intact else _WROTE_INPUT)
        return ""

    def _time(self) -> None:
        rows = [row for row in self._launchers if self._job.rows[row].timed]
        samples: dict[int, list[float]] = {}

        def top_up(counts: Mapping[int, int]) -> None:
            note(None)
            launches = [partial(self._launchers[row], self._arguments, self._workspace) for row in counts]
            missing = [max(count - len(samples.setdefault(row, [])), 0) for row, count in counts.items()]
            for row, taken in zip(counts, _timer(self._device).sample(launches, missing), strict=True):
                samples[row] += taken

        for start in range(0, len(rows), CHUNK):
            if not self._out_of_time():
                top_up(dict.fromkeys(rows[start : start + CHUNK], 1))
        if not samples:
            return
        best = min(map(min, samples.values()))
        asked = self._job.samples
        most = min(asked, max(math.ceil(asked * SHORT_US / best), asked // 3))
        for factor, count in [(NEAR, min(3, most)), (NEAREST, most)]:
            best = min(map(median, samples.values()))
            top_up({row: count for row, taken in samples.items() if min(taken) <= factor * best})
        for row, taken in samples.items():
            self.readings[row] = Reading(OK, round(median(taken), 3))
        self._time_baseline(min(most, 5) if len(rows) > 1 else most)
        passed = 0
        for row in sorted(samples, key=lambda row: median(samples[row])):
            if passed < RECHECKED:
                self._check([row])
                passed += row in self._launchers

    def _time_baseline(self, count: int) -> None:
        if self._host.times_baseline:
            inputs = {name: tensor for name, tensor in self._tensors.items() if self._specs[name].read}
            baseline = partial(self._host.call, "baseline", self.problem.declared_values, inputs)
            try:
                baseline()
            except InputError:
                if self.problem.given:  # it need take only contiguous tensors
                    return
                raise
            self.baseline = round(median(_timer(self._device).sample([baseline], [count])[0]), 3)

    def _launch_poisoned(self, row: int) -> None:
        for name, output in self._outputs.items():
            if name in self._initial:
                output.copy_(self._initial[name])
            else:
                poison(output)
        poison(self._workspace[: self._job.rows[row].workspace_bytes])
        self._launchers[row](self._arguments, self._workspace)

    @contextmanager
    def _watched(self, row: int, *, closely: bool = True) -> Iterator[None]:
        """Whatever goes wrong inside is this row's fault, even if the process does not live to say so."""
        if closely:
            note(row)
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except CompileError as error:  # it cannot be loaded here, which says nothing of its results
            self._drop([row], COMPILE_ERROR, str(error))
        except Exception as error:
            if not self._device.interpreted:
                torch.cuda.synchronize()  # raises again if the device is lost, which ends this process
            self._drop([row], ERROR, f"{type(error).__name__}: {error}")
        if closely:
            note(None)

    def _drop(self, rows: Iterable[int], status: str, reason: str) -> None:
        for row in rows:
            self._launchers.pop(row, None)
            self.readings[row] = Reading(status, None, reason)

    def _out_of_time(self) -> bool:
        return time.monotonic() > self._job.deadline
