"""Where a sweep compiles and measures: on this machine, or on a Dask cluster.

A cluster has `devices`, as `open_device` describes them, and holds each alone. It runs `compilers` compiles
at once. Its `compile` and `measure` return futures.
"""

import gc
import math
import os
import queue
import sys
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from logging import ERROR
from typing import Any, TypeAlias

from kernelpick.heuristics.search.protocol import Outcome
from kernelpick.jit.backend import Binary, CompileError, Request
from kernelpick.jit.parallel import usable_cores
from kernelpick.runtime.compiling import default_compiler
from kernelpick.tuning.harness.device_worker import DeviceWorker, Job, first_device
from kernelpick.variants.errors import InputError, KernelpickError
from kernelpick.variants.target import Target

WAIT_SECONDS = 600  # for the first GPU worker, which a batch system may be slow to start
_GPU = {"GPU": 1}
_LOOPBACK = "127.0.0.1"

_workers: dict[str, DeviceWorker] = {}  # in a Dask worker: its device, by the sweep that holds it
_clock_leads: dict[str, float] = {}  # and how far its clock is ahead of that sweep's


def common_device(devices: Sequence[Mapping[str, Any]]) -> Mapping[str, Any]:
    """Times from unlike devices or compilers cannot be compared, so a sweep takes only one kind."""
    first = devices[0]
    for other in devices:
        if (other["target"], other["versions"]) != (first["target"], first["versions"]):
            kinds = " and ".join(f"{each['name']} with {each['versions']}" for each in (first, other))
            raise InputError(f"a sweep needs GPUs of one kind, but has {kinds}; give it only one of them")
    return first


def _visible_gpus(device: Mapping[str, Any]) -> tuple[str, list[str]]:
    """The variable that narrows a process to one GPU, and its value for each GPU that a sweep takes."""
    # HIP reads CUDA's variable only if its own is empty.
    hip = device["target"]["arch"].startswith("gfx") and os.environ.get("HIP_VISIBLE_DEVICES")
    variable = "HIP_VISIBLE_DEVICES" if hip else "CUDA_VISIBLE_DEVICES"
    listed = os.environ.get(variable)
    return variable, [listed.split(",")[index] if listed else str(index) for index in device["sweeps_on"]]


def _compile(request: Request, target: Target, timeout: float = math.inf) -> Binary | str:
    """The binary, or why there is none."""
    try:
        return default_compiler(timeout).get(request, target).binary
    except CompileError as error:
        return str(error)


def _spare_cores(devices: int) -> int:
    """For compiling: measuring takes a core for each device, and the sweep itself another."""
    return max(len(usable_cores()) - devices - 1, 1)


class LocalCluster:
    """This machine's first GPU, those like it, and its cores."""

    def __init__(self, on_wait: Callable[[str], None], compile_timeout: float = math.inf) -> None:
        self._timeout = compile_timeout
        with ExitStack() as stack:
            self._workers = [stack.enter_context(closing(DeviceWorker(0, on_wait)))]
            for index in self._workers[0].device["sweeps_on"][1:]:
                self._workers.append(stack.enter_context(closing(DeviceWorker(index, on_wait))))
            self._close_workers = stack.pop_all().close
        self.devices: Sequence[Mapping[str, Any]] = [worker.device for worker in self._workers]
        self.compilers = _spare_cores(len(self._workers))
        self._free: queue.SimpleQueue[DeviceWorker] = queue.SimpleQueue()
        for worker in self._workers:
            self._free.put(worker)
        self._compiling = ThreadPoolExecutor(self.compilers)
        self._measuring = ThreadPoolExecutor(len(self._workers))

    def compile(self, request: Request, target: Target) -> Future[Binary | str]:
        return self._compiling.submit(_compile, request, target, self._timeout)

    def measure(self, job: Job, binaries: Sequence[Future[Binary | str]]) -> Future[list[Outcome]]:
        return self._measuring.submit(self._measure, job, [each.result() for each in binaries])

    def drop_compiles(self) -> None:
        """End those that are waiting or running, so that the next sweep has every core."""
        self._compiling.shutdown(wait=False, cancel_futures=True)
        default_compiler(self._timeout).interrupt(only_busy=True)
        self._compiling = ThreadPoolExecutor(self.compilers)

    def close(self) -> None:
        pools = (self._compiling, self._measuring)
        for pool in pools:
            pool.shutdown(wait=False, cancel_futures=True)
        default_compiler(self._timeout).interrupt()
        for worker in self._workers:
            worker.interrupt()
        for pool in pools:
            pool.shutdown()
        self._close_workers()

    def _measure(self, job: Job, binaries: Sequence[Binary | str]) -> list[Outcome]:
        worker = self._free.get()
        try:
            return worker.measure(job, binaries)
        finally:
            self._free.put(worker)


class DaskCluster:
    """A Dask scheduler's workers: an existing scheduler, or with the address `local` a new one.

    Every worker compiles. One started with `--resources GPU=1` also measures, on the first GPU that it sees.
    Dask runs a lost worker's tasks again, and only the sweep records results, so no row is lost or doubled.
    """

    def __init__(self, address: str, on_wait: Callable[[str], None]) -> None:
        try:
            from distributed import Client
        except ImportError:
            raise InputError("--dask needs Dask; install kernelpick with its 'dask' extra") from None
        self._sweep = sweep = uuid.uuid4().hex
        with ExitStack() as stack:
            security = None  # for an address, as Dask's own settings say
            if address == "local":
                cluster = stack.enter_context(_local_cluster())
                address, security = cluster.scheduler_address, cluster.security
            try:
                self._client: Any = stack.enter_context(
                    Client(address, security=security, timeout=20, set_as_default=False)
                )
            except (OSError, ValueError) as error:
                raise InputError(f"cannot reach a Dask scheduler at {address}: {error}") from None
            stack.callback(self._release)
            workers = self._wait_for_gpus(on_wait)
            submit = partial(self._client.submit, pure=False, resources=_GPU)
            opening = [submit(lambda: _device_worker(sweep).device, workers=[each]) for each in workers]
            self.devices: Sequence[Mapping[str, Any]] = self._client.gather(opening)
            self.compilers = max(sum(self._client.nthreads().values()) - len(workers), 1)
            self.close = stack.pop_all().close

    def compile(self, request: Request, target: Target) -> Any:
        return self._client.submit(partial(_compile, request, target), pure=False)

    def measure(self, job: Job, binaries: Sequence[Any]) -> Any:
        # Passed as futures, binaries travel to each worker once. The job is bound in a partial so that Dask,
        # which looks through arguments for futures, does not walk its rows.
        task = partial(_measure, self._sweep, time.monotonic(), job, self.devices[0])
        return self._client.submit(task, binaries, pure=False, resources=_GPU, priority=1)

    def _wait_for_gpus(self, on_wait: Callable[[str], None]) -> list[str]:
        for second in range(WAIT_SECONDS):
            workers = self._client.scheduler_info(n_workers=-1)["workers"]
            if found := [address for address, worker in workers.items() if worker["resources"].get("GPU")]:
                return found
            if not second:
                on_wait("a Dask worker started with --resources GPU=1")
            time.sleep(1)
        raise KernelpickError("no Dask worker has a GPU; start one for each with --resources GPU=1")

    def _release(self) -> None:
        with suppress(OSError):  # the scheduler has gone
            self._client.run(_close_worker, self._sweep, on_error="ignore")


Cluster: TypeAlias = LocalCluster | DaskCluster


@contextmanager
def open_cluster(dask: str | None, compile_timeout: float = math.inf) -> Iterator[Cluster]:
    def on_wait(what: str) -> None:
        print(f"Waiting for {what}; the budget has not started.", file=sys.stderr)

    cluster = DaskCluster(dask, on_wait) if dask else LocalCluster(on_wait, compile_timeout)
    # The threads that feed the devices would wait 5 ms for the GIL at every message, and up to half a second
    # for a full garbage collection.
    interval, thresholds = sys.getswitchinterval(), gc.get_threshold()
    sys.setswitchinterval(0.0002)
    gc.set_threshold(*thresholds[:2], 100 * thresholds[2])
    try:
        with closing(cluster):
            yield cluster
    finally:
        sys.setswitchinterval(interval)
        gc.set_threshold(*thresholds)


@contextmanager
def _local_cluster() -> Iterator[Any]:
    """One worker for each GPU, on loopback. Only this process has the key that admits a client."""
    import dask.config
    from distributed import Nanny, Scheduler, Security, SpecCluster

    try:
        security = Security.temporary()
    except ImportError:
        raise InputError(
            "--dask local needs cryptography; install kernelpick with its 'dask' extra"
        ) from None
    variable, visible = _visible_gpus(first_device())
    local = {
        "host": _LOOPBACK,
        "protocol": "tls",
        "security": security,
        "dashboard": False,
        "dashboard_address": f"{_LOOPBACK}:0",
    }
    threads = 1 + max(_spare_cores(len(visible)) // len(visible), 1)
    options = local | {"nthreads": threads, "resources": _GPU, "memory_limit": 0, "silence_logs": ERROR}
    workers = {gpu: {"cls": Nanny, "options": options | {"env": {variable: gpu}}} for gpu in visible}
    scheduler = {"cls": Scheduler, "options": local | {"port": 0}}
    # Dask's HTTP servers cannot be turned off and admit anyone, so they are given nothing to serve.
    no_pages: dict[str, Any] = {f"distributed.{each}.http.routes": [] for each in ("scheduler", "worker")}
    with (
        dask.config.set(no_pages),
        SpecCluster(workers, scheduler, security=security, silence_logs=ERROR) as cluster,
    ):
        yield cluster


def _device_worker(sweep: str) -> DeviceWorker:
    if sweep not in _workers:
        for other in list(_workers):
            _close_worker(other)
        _workers[sweep] = DeviceWorker(0, sweep=sweep)
    return _workers[sweep]


def _close_worker(sweep: str) -> None:
    if worker := _workers.pop(sweep, None):
        worker.interrupt()
        worker.close()


def _measure(
    sweep: str, sent: float, job: Job, device: Mapping[str, Any], binaries: Sequence[Any]
) -> list[Outcome]:
    """`sent` and the job's deadline are by the sweep's clock. The job that waited least relates the two."""
    lead = _clock_leads[sweep] = min(_clock_leads.get(sweep, math.inf), time.monotonic() - sent)
    worker = _device_worker(sweep)
    common_device([device, worker.device])  # a worker may have joined since the start
    return worker.measure(job._replace(deadline=job.deadline + lead), binaries)
