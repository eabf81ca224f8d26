"""Jobs for one device, and running them in a child process, which a faulty variant may kill."""

import copyreg
import math
import pickle
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, NamedTuple

from kernelpick.cache import file_lock
from kernelpick.heuristics.search.protocol import ABORT, COMPILE_ERROR, CRASH, HANG, OK, UNCHECKED, Outcome
from kernelpick.jit.backend import Binary, Request, Step
from kernelpick.jit.compiler import pack_request, unpack_request
from kernelpick.jit.worker import Worker, WorkerError
from kernelpick.variants.errors import InputError, KernelpickError
from kernelpick.variants.expr import Value

# Not the user's own temporary folder: every user and container of a machine must meet the same lock.
LOCKS = Path("/tmp")
START_SECONDS = 300

_OPEN, _RUN = "kernelpick.tuning.harness.trial:open_device", "kernelpick.tuning.harness.trial:run_job"
_STATUSES = {"timeout": HANG, "aborted": ABORT, "killed": ABORT, "raised": CRASH}

# A source is compared by identity, so a request must be rebuilt around the receiving process's own.
copyreg.pickle(Request, lambda request: (unpack_request, (pack_request(request),)))


class Row(NamedTuple):
    """One variant on the job's problem."""

    variant: Mapping[str, Value]  # its `Variant.row`
    variant_id: str
    steps: Sequence[Step]
    workspace_bytes: int
    timed: bool  # false for a variant that is there only to vote on the right result


class Job(NamedTuple):
    """One batch, as a device receives it."""

    engine: str  # its address, or the name of a kernel of the corpus
    place: int  # of the problem, among the sweep's
    problem: Mapping[str, Value]
    rows: list[Row]
    requests: list[Request]  # of the binaries that come with it; the interpreter needs none
    samples: int  # for the fastest variants
    timeout: float  # for one launch
    devices: int  # that share the sweep's budget
    checks_all: bool = False  # also the variants that have passed on another problem
    deadline: float = math.inf  # by `time.monotonic`, after which no more rows are started
    most_fatal: float = math.inf  # rows that may end the process, before the others are given up
    runner: str = _RUN  # the function that the measuring process calls


class Reading(NamedTuple):
    """One row's result."""

    status: str
    time_us: float | None = None
    reason: str = ""


class DeviceWorker:
    """Holds one device's lock, and restarts its measuring process whenever a variant kills it."""

    def __init__(self, index: int, on_wait: Callable[[str], None] | None = None, sweep: str = "") -> None:
        """Waits until no other sweep is timing on the device. Workers that open apart name their `sweep`."""
        self._index = index
        self._worker = Worker()
        self._proven: set[tuple[object, ...]] = set()
        self._fatal: set[tuple[str, str]] = set()  # engines' variants; another try would cost a new process
        self._interrupted = False
        self.device = self._start()
        self._held = ExitStack()
        lock = LOCKS / f"kernelpick-{self.device['uuid']}.lock"
        if sweep:
            self._claim(lock.with_suffix(f".{sweep}"))
        waiting = (lambda: on_wait(f"another sweep to leave the {self.device['name']}")) if on_wait else None
        if not self._held.enter_context(file_lock(lock, on_wait=waiting)):
            self.close()
            raise KernelpickError(f"cannot lock {lock}, which keeps two sweeps from timing on one GPU")

    def _claim(self, claim: Path) -> None:
        """A second worker of one sweep would wait for the device's lock for ever."""
        if not self._held.enter_context(file_lock(claim, timeout=0)):
            self.close()
            raise InputError(
                f"two workers of this sweep have GPUs with the UUID {self.device['uuid']}: the same GPU, or "
                "partitions of one; start one worker for each UUID"
            )
        self._held.callback(claim.unlink, missing_ok=True)

    def measure(self, job: Job, binaries: Sequence[Binary | str]) -> list[Outcome]:
        """The outcomes of the timed rows that were reached. A text in `binaries` is a compile error."""
        started, built = time.monotonic(), dict(zip(job.requests, binaries, strict=True))
        outcomes, runnable = [], []
        for row in job.rows:
            errors = [each for step in row.steps if isinstance(each := built.get(step.request), str)]
            if not errors and (job.engine, row.variant_id) not in self._fatal:
                runnable.append(row)
            elif errors and row.timed:
                failure = Reading(COMPILE_ERROR, None, errors[0])
                outcomes.append(Outcome(job.place, row.variant, *failure, {}, 0, row.variant_id))
        codes = {request: each for request, each in built.items() if isinstance(each, Binary)}
        readings, baseline = self._run(job, runnable, codes)
        readings = [(row, reading) for row, reading in readings if row.timed]
        cost = (time.monotonic() - started) / job.devices / max(len(readings), 1)
        for row, reading in readings:
            main = codes.get(row.steps[0].request) if row.steps else None
            facts = main.facts if main else {}
            outcomes.append(Outcome(job.place, row.variant, *reading, facts, cost, row.variant_id, baseline))
        return outcomes

    def _run(
        self, job: Job, rows: list[Row], codes: Mapping[Request, Binary]
    ) -> tuple[list[tuple[Row, Reading]], float | None]:
        """The readings, and the baseline's time. If a variant ends the process, the others start again."""
        fatal: list[tuple[Row, Reading]] = []
        one_by_one = job.checks_all
        while any(row.timed for row in rows) and not self._interrupted and time.monotonic() < job.deadline:
            if len(fatal) >= job.most_fatal:
                break
            if not self._worker.alive:
                self._start()
            proven = [not one_by_one and _identity(job, row) in self._proven for row in rows]
            new = {request: codes[request] for request in codes.keys() - self._sent}
            self._sent.update(new)
            sent = pickle.dumps((job._replace(rows=rows), new, proven))
            notes: list[int | None] = [None]
            try:
                found, baseline = self._worker.call(
                    job.runner, sent, timeout=job.timeout, on_note=notes.append
                )
            except WorkerError as error:
                self._worker.close()
                if notes[-1] is not None:
                    self._fatal.add((job.engine, rows[notes[-1]].variant_id))
                    fatal.append((rows.pop(notes[-1]), Reading(_STATUSES[error.kind], None, str(error))))
                elif not one_by_one:  # it happened among many launches, so check each alone for the culprit
                    one_by_one = True
                else:
                    unchecked = Reading(UNCHECKED, None, f"while timing this problem: {error}")
                    return fatal + [(row, unchecked) for row in rows], None
            else:
                readings = [(row, Reading(*each)) for row, each in zip(rows, found, strict=True) if each]
                self._proven.update(_identity(job, row) for row, each in readings if each.status == OK)
                return fatal + readings, baseline
        return fatal, None

    def interrupt(self) -> None:
        """From another thread, end the job that is running."""
        self._interrupted = True
        self._worker.kill()

    def close(self) -> None:
        self._worker.close()
        self._held.close()

    def _start(self) -> dict[str, Any]:
        self._sent: set[Request] = set()
        return _open(self._worker, self._index)


def _identity(job: Job, row: Row) -> tuple[object, ...]:
    """A variant together with the binaries that it uses here."""
    return (job.engine, row.variant_id, *(step.request for step in row.steps))


def first_device() -> dict[str, Any]:
    """Asked of a child, so that this process holds no GPU."""
    with closing(Worker()) as worker:
        return _open(worker, 0)


def _open(worker: Worker, index: int) -> dict[str, Any]:
    try:
        return dict(worker.call(_OPEN, index, timeout=START_SECONDS))
    except WorkerError as error:
        raise KernelpickError(f"cannot start measuring on GPU {index}: {error}") from None
