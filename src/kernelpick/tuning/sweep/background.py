"""Fitting finished sweeps' models in other processes, while the GPU goes on to the next engine."""

from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import asdict
from math import inf
from pathlib import Path
from typing import Any

from kernelpick.jit.parallel import usable_cores
from kernelpick.jit.worker import Worker, WorkerError
from kernelpick.runtime import registry
from kernelpick.tuning.sweep.folder import Report
from kernelpick.tuning.sweep.options import SweepOptions
from kernelpick.tuning.sweep.workflow import fit_sweep
from kernelpick.variants.engine import EngineSpec
from kernelpick.variants.errors import KernelpickError

CORE_SHARE = 4  # one core in so many may be fitting; the others are compiling
_ONE_CORE = {"LOKY_MAX_CPU_COUNT": "1"}


class BackgroundFits:
    """Each fit has a process of its own. Closing ends those that are not done."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(max(len(usable_cores()) // CORE_SHARE, 1))
        self._workers: dict[Future[Report], Worker] = {}

    def start(self, out: Path, options: SweepOptions, engine: EngineSpec | None) -> Future[Report]:
        """As `fit_sweep`."""
        worker = Worker(_ONE_CORE)
        fit = self._pool.submit(_ask, worker, str(out), asdict(options), engine and engine.address)
        self._workers[fit] = worker
        return fit

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        for fit, worker in self._workers.items():
            while not fit.done():  # its process may be only starting
                worker.kill()
                wait([fit], 0.05)


def _ask(worker: Worker, *args: Any) -> Report:
    try:
        with closing(worker):
            return dict(worker.call(f"{__name__}:fit_here", *args, timeout=inf))
    except WorkerError as error:
        raise KernelpickError(f"the fit failed: {error}") from None


def fit_here(out: str, options: dict[str, Any], address: str | None) -> Report:
    return fit_sweep(Path(out), SweepOptions(**options), registry.load(address) if address else None)
