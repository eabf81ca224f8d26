"""Times third-party packages' kernels on an H100 within a budget, in wide spaces, and writes one file.

    PYTHONPATH=benchmarks python -m packages.measure --budget 480 --out packages.jsonl.gz

It needs the packages in `requirements.txt`, installed with `--no-deps`. The file is like `calibrate`'s, and
`launches.rebuild` gives back each launch without a GPU. A time leaves out the author's `pre_hook`.
With TRITON_INTERPRET=1 it runs each workload's smallest problem on the CPU, and its times mean nothing.
"""

import argparse
import importlib.metadata
import json
import os
import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from kernelpick.jit.backend import interpreting
from kernelpick.jit.worker import Worker, WorkerError
from kernelpick.tuning.corpus import timings
from kernelpick.variants.errors import InputError

from .launches import Row
from .workloads import WORKLOADS

JOBS = f"{__package__}.jobs"
DISTRIBUTIONS = {"fla": "fla-core"}  # where the name differs from the import's
IMPORT_SECONDS, COMPILE_SECONDS, LAUNCH_SECONDS = 120, 20, 20  # limits on one step of a job
KERNEL_SECONDS = 10  # of timing, after which a kernel's larger problems are dropped
LEAST_CONFIGS = 4
MOST_CRASHES = 3  # of one kernel, after which it is dropped
SLOW_US, SLOW_FACTOR = 5000, 20  # a config past both is not run on larger problems
LANES = 8  # workloads of one package that are under way at once
SPARES = 2  # timing processes that have imported the packages, and wait to replace a crashed one


def _in_background(work: Callable[[], Any]) -> Future[Any]:
    """In a thread that does not hold up the exit when the budget ends."""
    future: Future[Any] = Future()
    threading.Thread(target=_settle, args=(future, work), daemon=True).start()
    return future


def _settle(future: Future[Any], work: Callable[[], Any]) -> None:
    try:
        future.set_result(work())
    except Exception as error:
        future.set_exception(error)


def _load(worker: Worker, workload: str) -> None:
    worker.call(f"{JOBS}:load", workload, timeout=IMPORT_SECONDS)


class Compilers:
    """Processes without a GPU. A free one serves the package that has had the least of their time."""

    def __init__(self, count: int) -> None:
        self.spent: Counter[str] = Counter()
        self._waiting: dict[str, deque[tuple[Future[Any], str, str, Any]]] = {}
        self._changed = threading.Condition()
        for _ in range(count):
            _in_background(self._serve)

    def submit(self, workload: str, job: str, *args: Any) -> Future[tuple[Any, float]]:
        """The job's result and its seconds."""
        future: Future[Any] = Future()
        with self._changed:
            self._waiting.setdefault(WORKLOADS[workload].package, deque()).append(
                (future, workload, job, args)
            )
            self._changed.notify()
        return future

    def _serve(self) -> None:
        worker = Worker({"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"})
        while True:
            with self._changed:
                self._changed.wait_for(lambda: any(self._waiting.values()))
                package = min(
                    (name for name, jobs in self._waiting.items() if jobs), key=self.spent.__getitem__
                )
                future, *job = self._waiting[package].popleft()
                self.spent[package] += 1  # in advance, so that free workers spread over the packages
            _settle(future, partial(self._run, worker, package, *job))

    def _run(self, worker: Worker, package: str, workload: str, job: str, args: Any) -> tuple[Any, float]:
        _load(worker, workload)
        start = time.monotonic()
        try:
            return worker.call(f"{JOBS}:{job}", *args, timeout=COMPILE_SECONDS), time.monotonic() - start
        finally:
            with self._changed:
                self.spent[package] += time.monotonic() - start - 1


class Bench:
    """The one process that launches kernels. Any error ends it, since the GPU may be lost to it."""

    def __init__(self, workloads: Sequence[str]) -> None:
        self.lock = threading.Lock()
        self._imports = list({WORKLOADS[name].package: name for name in workloads}.values())
        self._worker = Worker()
        self._spares: deque[Future[Worker]] = deque()

    def start(self) -> Row:
        _load(self._worker, self._imports[0])
        machine: Row = self._worker.call(f"{JOBS}:machine", timeout=IMPORT_SECONDS)
        self._spares += [_in_background(self._spare) for _ in range(0 if interpreting() else SPARES)]
        return machine

    def _spare(self) -> Worker:
        worker = Worker()
        for workload in self._imports:
            with suppress(WorkerError):  # its own jobs will say why
                _load(worker, workload)
        return worker

    def call(self, workload: str, job: str, *args: Any, on_note: Callable[[Any], None] | None = None) -> Any:
        _load(self._worker, workload)
        try:
            return self._worker.call(f"{JOBS}:{job}", *args, timeout=LAUNCH_SECONDS, on_note=on_note)
        except WorkerError:
            self._worker.close()
            if self._spares:
                self._spares.append(_in_background(self._spare))
                self._worker = self._spares.popleft().result()
            raise


class Sweep:
    """Takes each workload through planning, a first run, and the compiling and timing of each kernel."""

    def __init__(self, options: argparse.Namespace, versions: Mapping[str, str]) -> None:
        self._options, self._versions, self._start = options, versions, time.monotonic()
        self._compilers, self._bench = Compilers(options.workers), Bench(options.workloads)
        self._claimed: dict[str, str] = {}  # the workload that times each kernel
        self._writing = threading.Lock()

    def run(self) -> None:
        """Until the budget or the workloads end."""
        lanes = []
        with self._bench.lock:  # the compilers can start meanwhile
            for package in self._versions:
                names = iter([name for name in self._options.workloads if WORKLOADS[name].package == package])
                lanes += [_in_background(partial(self._lane, names)) for _ in range(LANES)]
            machine = self._bench.start() | {"packages": self._versions, "kernels": {}}
            self._log = timings.Log(self._options.out, machine)
        self._say(json.dumps(machine))
        wait(lanes, self._start + self._options.budget - time.monotonic())
        self._writing.acquire()  # for good, so that the exit cuts no line short
        self._say(
            f"seconds of compiling: { {name: round(each) for name, each in self._compilers.spent.items()} }"
        )

    def _say(self, text: str) -> None:
        sys.stdout.write(f"{time.monotonic() - self._start:4.0f} s  {text}\n")
        sys.stdout.flush()

    def _lane(self, names: Iterator[str]) -> None:
        timed = []
        for name in names:
            try:
                timed += self._workload(name)
            except Exception as error:
                self._say(f"{name} failed: {error!r:.400}")
        wait(timed)

    def _workload(self, name: str) -> list[Future[None]]:
        """Returns once its kernels are compiled."""
        options, submit = self._options, partial(self._compilers.submit, name)
        (problems, lines), _ = submit("plan", name, options.problems, options.seed).result()
        wait([submit("compile_first", line | {"launcher": True}) for line in lines])
        with self._bench.lock:
            kernels, failure = self._bench.call(name, "survey", name, problems, options.configs, options.seed)
        if failure:
            self._say(f"{name}: {failure}")
        timed, compiled = [], []
        for lines in kernels:
            kernel = lines[0]["kernel"]
            if len(lines[0]["rows"]) >= LEAST_CONFIGS and self._claimed.setdefault(kernel, name) == name:
                jobs = {_binary(row): line | {"rows": [row]} for line in lines for row in line["rows"]}
                futures = {key: submit("compile_first", job) for key, job in jobs.items()}
                timed.append(_in_background(partial(self._kernel, lines, futures)))
                compiled += futures.values()
        wait(compiled)
        return timed

    def _kernel(self, lines: Sequence[Row], compiles: Mapping[str, Future[Any]]) -> None:
        outcomes = {key: _outcome(future) for key, future in compiles.items()}
        for line in lines:
            line["rows"] = [outcomes[_binary(row)] | row for row in line["rows"]]
        with self._bench.lock:
            start = time.monotonic()
            rows = self._time(lines)
        compiling = sum(each.get("compile_s", COMPILE_SECONDS) for each in outcomes.values())
        costs = f"compile {compiling:.0f} s, GPU {time.monotonic() - start:.1f} s"
        self._say(f"{lines[0]['kernel']}: {tally(rows)}; {costs}")

    def _time(self, lines: Sequence[Row]) -> list[Row]:
        """A config that crashes, is wrong or is very slow is left out of the later problems."""
        waiting, rows, out, crashes, seconds = deque(lines), [], {}, 0, 0.0
        while waiting and crashes < MOST_CRASHES and seconds < KERNEL_SECONDS:
            line, notes, start = waiting.popleft(), [None], time.monotonic()
            line["rows"] = [out.get(place, {}) | row for place, row in enumerate(line["rows"])]
            try:
                line = self._bench.call(line["workload"], "measure", line, on_note=notes.append)
            except WorkerError as error:
                crashes += 1
                self._say(f"{line['kernel']} crashed: {error!s:.200}")
                if notes[-1] is not None:
                    out |= {
                        at: {"failure": "skipped: like a crash"} for at in _suspects(line["rows"], notes[-1])
                    }
                    out[notes[-1]] = {"failure": f"crash: {error!s:.200}"}
                    waiting.appendleft(line)
                continue
            seconds += time.monotonic() - start
            with self._writing:
                self._log.add(line | {"version": self._versions[line["package"]]})
            rows += line["rows"]
            best = min((row["us"] for row in line["rows"] if "us" in row), default=0)
            for place, row in enumerate(line["rows"]):
                if row.get("matched") is False:
                    out[place] = {"failure": "skipped: wrong on a smaller problem"}
                elif row.get("us", 0) > max(SLOW_US, SLOW_FACTOR * best):
                    out[place] = {"failure": "skipped: too slow on a smaller problem"}
        return rows


def _suspects(rows: Sequence[Row], culprit: int) -> list[int]:
    """The rows that share with a crashed config a value that its author never used."""
    own = [item for row in rows if row["author"] for item in row["config"].items()]
    new = [item for item in rows[culprit]["config"].items() if item not in own]
    return [place for place, row in enumerate(rows) if any(item in row["config"].items() for item in new)]


def _binary(row: Row) -> str:
    return str([row["config"], row["heuristics"]])


def _outcome(compiling: Future[tuple[str | None, float]]) -> Row:
    try:
        failure, seconds = compiling.result()
    except (WorkerError, InputError) as error:
        return {"failure": f"compile: {error!s:.240}"}
    return {"compile_s": round(seconds, 2)} | ({"failure": f"compile: {failure}"} if failure else {})


def tally(rows: Sequence[Row]) -> str:
    counts = Counter(row.get("failure", "timed").partition(":")[0] for row in rows)
    return ", ".join(f"{count} {status}" for status, count in counts.most_common()) or "nothing"


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--budget", type=float, required=True, help="seconds, after this script's imports")
    parser.add_argument("--out", type=Path, required=True, help="a file that does not exist yet")
    parser.add_argument(
        "--workloads", nargs="+", default=[""], metavar="PREFIX", help="such as fla or fla.gla"
    )
    parser.add_argument("--configs", type=int, default=32, help="of a kernel")
    parser.add_argument("--problems", type=int, default=8, help="of a workload")
    parser.add_argument("--workers", type=int, default=max(len(os.sched_getaffinity(0)) - 1, 1))
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(argv)
    for name in ("budget", "configs", "problems", "workers"):
        if not getattr(options, name) > 0:
            parser.error(f"--{name} must be positive")
    if options.out.exists():
        parser.error(f"{options.out} exists; name a new file")
    for prefix in options.workloads:
        if not any(name.startswith(prefix) for name in WORKLOADS):
            parser.error(f"no workload's name starts with {prefix!r}")
    options.workloads = [name for name in WORKLOADS if name.startswith(tuple(options.workloads))]
    try:
        packages = dict.fromkeys(WORKLOADS[name].package for name in options.workloads)
        versions = {name: importlib.metadata.version(DISTRIBUTIONS.get(name, name)) for name in packages}
        Sweep(options, versions).run()
    except (importlib.metadata.PackageNotFoundError, InputError, WorkerError) as error:
        parser.error(f"nothing can be timed: {error}")
    rows = timings.read(options.out)[1]
    for package in packages:
        own = [row for row in rows if row["package"] == package]
        print(f"{package}: {len({row['kernel'] for row in own if 'us' in row})} kernels; {tally(own)}")
    return 0 if any("us" in row for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
