"""From requests to binaries: from memory, a bundle or the disk cache, or compiled in a worker process."""

import json
import math
import os
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import msgpack

from kernelpick.cache import Bundle, Cache
from kernelpick.forks import Lock
from kernelpick.jit.backend import (
    Binary,
    CompileError,
    MissingBinaryError,
    Request,
    backend,
    compiler_versions,
)
from kernelpick.jit.parallel import RETRY_SECONDS, Task, usable_cores
from kernelpick.jit.worker import LLVM_ERROR, Worker, WorkerError
from kernelpick.variants.errors import InputError, warn_once
from kernelpick.variants.target import Target
from kernelpick.variants.template import Source

FORMAT = 1  # of an entry; part of every key
# Messages of a compiler or its tools that show a fault of the machine, and not of the kernel.
_TRANSIENT = re.compile(
    r"out of memory|IO failure|bad_alloc|Cannot allocate|Memory allocation fail|No space left|quota exceeded"
    r"|Stale file handle|Input/output error|resource busy|temporarily unavailable|Too many open files"
    r"|(Could not|cannot) (open|write)|could not be opened|error code -(9|15|25)\b|SIG(KILL|TERM|XFSZ)"
    r"|Cannot find (ptxas|cuobjdump)|Permission denied",
    re.IGNORECASE,
)
# An override swaps in code from a folder that no key covers.
_WORKER_ENV = {"TRITON_INTERPRET": "0", "TRITON_KERNEL_OVERRIDE": "0", "OPENBLAS_NUM_THREADS": "1"}


class Compiled(NamedTuple):
    """The result of `Compiler.get`."""

    binary: Binary
    cached: bool  # it was found, not compiled for this caller


class Compiler:
    """Finds or compiles binaries. Each thread that compiles gets a worker process of its own."""

    def __init__(
        self, cache: Cache, timeout: float, bundles: Sequence[Bundle] = (), *, may_compile: bool = True
    ) -> None:
        self.cache = cache
        self.timeout = timeout
        self.bundles, self.may_compile = bundles, may_compile
        self._retry_at: dict[Request, float] = {}
        self._known: dict[Request, Binary | str] = {}  # a string is the reason for a failure
        # Whether each worker is busy. A forked child cannot use its parent's workers, nor can a compiler's
        # new settings reach the running ones, so they are kept by process and build.
        self._workers: dict[tuple[int, str], dict[Worker, bool]] = {}
        self._guard = Lock()

    def get(self, request: Request, target: Target) -> Compiled:
        """The binary, if it compiles and fits the target; otherwise a CompileError."""
        cached = True
        result = self._known.get(request)
        if result is None or time.monotonic() >= self._retry_at.get(request, math.inf):
            result, cached = self._fetch(request)
            self._known[request] = result
        if isinstance(result, str):
            if target.arch == "gfx1250" and (compiler_versions()["triton"] or "").startswith("3.6."):
                result += "; gfx1250 needs Triton 3.7 or later"
            raise CompileError(f"{request.source.entry} did not compile for {target.arch}: {result}")
        for needed, limit, what in [
            (result.shared_bytes, target.lds_size, "bytes of shared memory"),
            (result.threads, target.max_threads, "threads"),
        ]:
            if needed > limit:
                raise CompileError(f"{request.source.entry} needs {needed:,} {what}; {target} has {limit:,}")
        return Compiled(result, cached)

    def bundled(self, request: Request) -> bytes | None:
        """A bundle's entry. A miss is silent, unless the bundles hold only another version of this kernel."""
        key = cache_key(request)
        entry = next(filter(None, (bundle.get(key) for bundle in self.bundles)), None)
        if entry is None and self.may_compile:
            versions = {bundle: _versions_in(bundle, request) for bundle in self.bundles}
            faults = [_staleness(bundle, request, theirs) for bundle, theirs in versions.items() if theirs]
            for fault in faults if all(faults) else ():
                warn_once(fault, f"{fault}; until then kernels are compiled")
        return entry

    def why_missing(self, request: Request) -> str:
        reasons = "; ".join(_why_not_in(bundle, request) for bundle in self.bundles)
        return reasons or "it is not in the cache, and KERNELPICK_BUNDLE names no bundle"

    def entry(self, request: Request) -> bytes:
        """What `get` has found, be it a binary or a failure, as it is stored."""
        return _encode(self._known[request])

    def will_retry(self, request: Request) -> bool:
        """Whether `get` failed for a reason that another try may not meet."""
        return request in self._retry_at

    def task(self, requests: Sequence[Request], target: Target) -> Task:
        """Compiles these in a worker, while the caller goes on."""
        keys = {request: cache_key(request) for request in requests}

        def is_stored() -> bool:
            return all(
                each in self._known or self.bundled(each) or self.cache.get(keys[each]) for each in keys
            )

        def start() -> _Background:
            return _Background(lambda: [self.get(request, target) for request in requests])

        return Task(" ".join([str(self.cache.folder), *keys.values()]), is_stored, start, starts_slowly=True)

    def close_spare_workers(self) -> None:
        """Each idle one holds a few hundred MB, so only one is kept."""
        with self._guard:
            for (process, _), workers in self._workers.items():
                idle = [each for each, busy in workers.items() if not busy and process == os.getpid()]
                for worker in idle[1:]:
                    worker.close()
                    del workers[worker]

    @contextmanager
    def pool(self, jobs: int | None = None) -> Iterator[ThreadPoolExecutor]:
        """Threads to compile in parallel, by default one for each core. An exception ends their compiles."""
        pool = ThreadPoolExecutor(jobs or len(usable_cores()))
        try:
            yield pool
        except BaseException:
            pool.shutdown(wait=False, cancel_futures=True)
            self.interrupt()
            raise
        pool.shutdown()

    def interrupt(self, *, only_busy: bool = False) -> None:
        """End the workers. Later requests start new ones."""
        with self._guard:
            for (process, _), workers in self._workers.items():
                for worker, busy in workers.items() if process == os.getpid() else ():
                    if busy or not only_busy:
                        worker.kill()

    def _fetch(self, request: Request) -> tuple[Binary | str, bool]:
        key = cache_key(request)
        self._retry_at.pop(request, None)
        if entry := self.bundled(request) or self.cache.get(key):
            return decode(entry), True
        if not self.may_compile:
            raise MissingBinaryError(self.why_missing(request))
        # A holder that has been stopped is waited for only as long as its compile could have taken.
        with self.cache.lock(key, self.timeout):
            if entry := self.cache.get(key):
                return decode(entry), True
            result, lasting = self._compile(request)
            if lasting:
                self.cache.put(key, _encode(result))
            else:
                self._retry_at[request] = time.monotonic() + RETRY_SECONDS
            return result, False

    def _compile(self, request: Request) -> tuple[Binary | str, bool]:
        """The binary or the reason why there is none, and whether another try would give the same."""
        build = backend(request.source.kind).build()
        with self._guard:
            workers = self._workers.setdefault((os.getpid(), build), {})
            worker = next((each for each, busy in workers.items() if not busy), None) or Worker(_WORKER_ENV)
            workers[worker] = True
        try:
            if worker.alive:
                try:
                    return self._ask(worker, request), True
                except InputError:  # it may have imported a helper that was edited since
                    worker.close()
            return self._ask(worker, request), True
        except (WorkerError, OSError) as error:  # the latter if no worker can be started
            reason = str(error)
            return reason, LLVM_ERROR in reason and not _TRANSIENT.search(reason)
        finally:
            with self._guard:
                workers[worker] = False

    def _ask(self, worker: Worker, request: Request) -> Binary | str:
        reply = worker.call(f"{__name__}:compile_here", pack_request(request), timeout=self.timeout)
        return reply if isinstance(reply, str) else Binary(**reply)


class _Background:
    """A thread that waits for a worker. If it is given up, the worker's own time limit still holds."""

    def __init__(self, get: Callable[[], object]) -> None:
        def run() -> None:
            with suppress(Exception):  # the launch will meet it again
                get()

        self._thread = threading.Thread(target=run, daemon=True)
        self._thread.start()

    def is_done(self) -> bool:
        return not self._thread.is_alive()

    def close(self) -> None:
        pass


def cache_key(request: Request) -> str:
    """Everything that makes a binary what it is. Where its source lies is no part of that."""
    kind = request.source.kind
    parts = [FORMAT, kind, backend(kind).build(), request.arch, request.warp_size, request.code, request.spec]
    return json.dumps(parts, separators=(",", ":"))


def read_key(key: str) -> tuple[str, ...] | None:
    """The back end, compiler build and arch in a key, or None if it is not a binary's."""
    return tuple(json.loads(key)[1:4]) if key.startswith(f"[{FORMAT},") else None


def _encode(result: Binary | str) -> bytes:
    return bytes(msgpack.packb(asdict(result) if isinstance(result, Binary) else result))


def decode(entry: bytes) -> Binary | str:
    stored = msgpack.unpackb(entry)
    return stored if isinstance(stored, str) else Binary(**stored)


def pack_request(request: Request) -> list[Any]:
    source = request.source
    return [source.kind, str(source.folder), str(source.path), source.entry, *request[1:]]


def unpack_request(packed: Sequence[Any]) -> Request:
    kind, folder, path, entry, arch, warp_size, code, spec = packed
    return Request(_source(kind, folder, path, entry, code), arch, warp_size, code, spec)


@cache
def _source(kind: str, folder: str, path: str, entry: str, code: str) -> Source:
    """One object for each version of the code, so that a worker reads the file again after an edit."""
    return Source(kind, Path(folder), Path(path), entry)


def compile_here(packed: list[Any]) -> dict[str, Any] | str:
    """A worker's job. Returns the binary, or why the compiler refused; a transient fault raises."""
    request = unpack_request(packed)
    try:
        return asdict(backend(request.source.kind).compile(request))
    except (InputError, OSError, MemoryError):
        raise
    except Exception as error:
        cause = _cause(error)
        if isinstance(cause, OSError | MemoryError | ImportError) or _TRANSIENT.search(str(cause)):
            raise OSError(_reason(cause)) from None
        return _reason(cause)


def _cause(error: BaseException) -> BaseException:
    """A compiler wraps the cause in one error for each call on the way to it, with pages of source."""
    return _cause(error.__cause__) if error.__cause__ else error


def _reason(error: BaseException) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    text = " | ".join(lines if len(lines) <= 5 else [*lines[:2], "...", *lines[-3:]])
    return f"{type(error).__name__}: {text[:1000]}"


def provenance(request: Request) -> dict[str, str]:
    """What a manifest says of each kernel, under `kernels`."""
    source = request.source
    return {
        "kind": source.kind,
        "compiler": backend(source.kind).build(),
        "arch": request.arch,
        "name": f"{source.folder.name}/{source.path.name}:{source.entry}",
        "code": request.code,
    }


def _versions_in(bundle: Bundle, request: Request, *, moved: bool = False) -> list[dict[str, str]]:
    """The bundle's versions of this kernel for this arch. With `moved`, the folder's name may differ."""
    ours = provenance(request)
    ending = "/" + (ours["name"].partition("/")[2] if moved else ours["name"])
    return [
        each
        for each in bundle.about["kernels"]
        if each["arch"] == ours["arch"]
        and (f"/{each['name']}".endswith(ending) or each["code"] == ours["code"])
    ]


def _staleness(bundle: Bundle, request: Request, theirs: Sequence[dict[str, str]]) -> str | None:
    ours = provenance(request)
    if all(each["compiler"] != ours["compiler"] for each in theirs):
        what = f"another compiler: {ours['kind']} {theirs[0]['compiler']}, and this is {ours['compiler']}"
    elif all(each["code"] != ours["code"] for each in theirs):
        what = f"other source: {ours['name']} or one of its helpers has changed"
    else:
        return None
    return f"the bundle {bundle.folder} was built for {what}; build it again"


def _why_not_in(bundle: Bundle, request: Request) -> str:
    if not (theirs := _versions_in(bundle, request, moved=True)):
        return f"the bundle {bundle.folder} has no binary of this kernel for {request.arch}"
    if stale := _staleness(bundle, request, theirs):
        return stale
    if bundle.faults:  # a damaged model changes the picks
        return bundle.faults[0]
    return (
        f"the bundle {bundle.folder} was built for other sizes, layouts, settings or GPUs; "
        "record this call with KERNELPICK_RECORD, and add it with `kernelpick bundle --calls`"
    )
