"""Measuring batches on a cluster, with compilation running ahead of the devices."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future

from kernelpick.heuristics.search.protocol import Batch, Budget, Outcome
from kernelpick.jit.backend import INTERPRETER, Binary, Request, lower
from kernelpick.tuning.harness.cluster import Cluster
from kernelpick.tuning.harness.device_worker import Job, Row
from kernelpick.tuning.harness.host import Host
from kernelpick.tuning.sweep.options import SweepOptions
from kernelpick.tuning.sweep.space import EngineSpace
from kernelpick.variants.template import Variant

LOOK_AHEAD = 20_000  # rows whose binaries may be compiling
QUEUED_JOBS = 3  # for each device, so that it never waits for the next
VOTERS = 7  # at least, where there is no reference
GRACE_SECONDS = 5  # beyond a hang's time limit, for the jobs that are running when the budget ends

_Binaries = deque[Future[Binary | str]]


class Clock(Budget):
    """A budget in seconds, which runs from the moment that it is made."""

    def __init__(self, total: float, spent: float, compilers: int) -> None:
        # On an H100, a GEMM's batch takes about 13 ms, and each of its rows 0.35 ms more.
        super().__init__(total, spent, batch_cost=36)
        self._started, self._compiling, self._variants = time.monotonic(), 0.0, 0
        self.note_compiling(8, 8 * compilers)  # a first guess: one second each, weighted as eight compiles

    def note_compiling(self, seconds: float, variants: int) -> None:
        """The compilers were busy for this long, to build this many variants for a specialisation class."""
        self._compiling, self._variants = self._compiling + seconds, self._variants + variants
        self.binary_cost = self._compiling / self._variants

    @property
    def spent(self) -> float:
        return self.charged + time.monotonic() - self._started


class Scheduler:
    """Compiles the binaries of upcoming batches, and sends each batch to a device once they are ready."""

    def __init__(
        self, space: EngineSpace, cluster: Cluster, options: SweepOptions, *, checks_all: bool = False
    ) -> None:
        self._space, self._cluster, self._options, self._checks_all = space, cluster, options, checks_all
        self._voting = not Host(space.engine).has("reference")
        self._pending: dict[Request, Future[Binary | str]] = {}
        self._compiling: _Binaries = deque()
        self._used: set[tuple[int, Variant]] = set()  # with the specialisation class that it was used in

    def measure(self, batches: Sequence[Batch], budget: Clock) -> Iterator[list[Outcome]]:
        """Yields each batch's outcomes. Batches go in order, except that one that is ready need not wait."""
        waiting = deque(batch for batch in batches if batch.variants)
        ordered: list[tuple[Job, _Binaries]] = []  # with the binaries not yet seen to be ready
        running: list[Future[list[Outcome]]] = []
        rows_ordered, cutoff = 0, time.monotonic() + budget.left + self._options.timeout + GRACE_SECONDS
        used, looked, compiling = len(self._used), time.monotonic(), 0.0
        while (running and time.monotonic() < cutoff) or ((waiting or ordered) and budget.left > 0):
            before, looked = looked, time.monotonic()
            compiling += (looked - before) * (not _all_done(self._compiling))
            for done in [each for each in running if each.done()]:
                running.remove(done)
                yield done.result()
            has_room = len(running) < QUEUED_JOBS * len(self._cluster.devices) and budget.left > 0
            ready = (place for place, (_, missing) in enumerate(ordered) if _all_done(missing))
            if has_room and (place := next(ready, None)) is not None:
                job = ordered.pop(place)[0]._replace(deadline=time.monotonic() + budget.left)
                rows_ordered -= len(job.rows)
                running.append(self._cluster.measure(job, [self._pending[each] for each in job.requests]))
            elif waiting and rows_ordered < LOOK_AHEAD and budget.left > 0:
                job = self._job(waiting.popleft())
                ordered.append((job, deque(self._pending[each] for each in job.requests)))
                rows_ordered += len(job.rows)
            else:
                time.sleep(0.002)
        for each in running:
            each.cancel()
        budget.note_compiling(compiling, len(self._used) - used)

    def start_compiling(self, batches: Sequence[Batch]) -> None:
        """For batches that will be measured later."""
        for batch in batches:
            self._job(batch)

    def cancel_compiles(self) -> None:
        """Those that were ordered for batches which the budget did not reach would hold up later ones."""
        for request in [request for request, binary in self._pending.items() if not binary.done()]:
            self._pending.pop(request).cancel()
        self._compiling.clear()

    def _job(self, batch: Batch) -> Job:
        """Starts compiling the binaries that are new."""
        space, options, devices = self._space, self._options, self._cluster.devices
        variants = list(filter(None, map(space.find, batch.variants)))
        timed = len(variants)
        self._used.update((space.classes[batch.problem], each) for each in variants)
        if self._voting and timed < VOTERS:
            variants = list(dict.fromkeys([*variants, *space.sample(batch.problem, 4 * VOTERS)]))[:VOTERS]
        programs = [lower(space.engine, each, space.bound[batch.problem], space.target) for each in variants]
        rows = [
            Row(each.variant.row, each.variant.id, each.steps, each.workspace_bytes, place < timed)
            for place, each in enumerate(programs)
        ]
        steps = [] if devices[0]["name"] == INTERPRETER else [step for row in rows for step in row.steps]
        requests = list(dict.fromkeys(step.request for step in steps))
        for request in requests:
            if request not in self._pending:
                self._pending[request] = self._cluster.compile(request, space.target)
                self._compiling.append(self._pending[request])
        where = space.engine.address, batch.problem, space.problems[batch.problem]
        return Job(*where, rows, requests, options.samples, options.timeout, len(devices), self._checks_all)


def _all_done(binaries: _Binaries) -> bool:
    """Drops those at the front that are done, so that none is asked twice."""
    while binaries and binaries[0].done():
        binaries.popleft()
    return not binaries
