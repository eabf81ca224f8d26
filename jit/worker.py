"""Calling functions in a child process that may hang or abort without harm to its parent.

The child is a fresh interpreter, so the parent's `__main__` is not imported again and no GPU context is
inherited. Arguments and results travel as msgpack.
"""

import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import msgpack

from kernelpick.cache.files import scratch_folder
from kernelpick.forks import exit_with_parent
from kernelpick.variants.errors import InputError

LLVM_ERROR = "LLVM ERROR: "  # starts the last message of a compiler that gives up and aborts
# In the lines that give the cause of an abort, which other lines may follow. The last two are ROCm's.
_CAUSES = (LLVM_ERROR, "Memory access fault by GPU", "aborting with error")
_NO_GPU_CORE = {"HSA_DISABLE_COREDUMP_ON_EXCEPTION": "1"}  # or a fault dumps the GPU's memory into a file
_UNPACKING = {"max_buffer_size": 0, "use_list": False}  # no limit on size, and arrays as tuples
_parent: socket.socket | None = None  # in a child, the socket to its parent


class WorkerError(Exception):
    """The function raised, or its process ended."""

    def __init__(self, message: str, kind: str) -> None:
        super().__init__(message)
        self.kind = kind  # "raised", "aborted" (it ended itself), "killed" (from outside) or "timeout"


class Worker:
    """One child process, started on the first call and again after a call that ended it."""

    def __init__(self, env: Mapping[str, str] | None = None) -> None:
        self._env = {**_NO_GPU_CORE, **os.environ, **(env or {})}  # as it is now, for every start
        self._stop: Callable[[], object] | None = None

    @property
    def alive(self) -> bool:
        return self._stop is not None and self._process.poll() is None

    def call(
        self, function: str, *args: Any, timeout: float, on_note: Callable[[Any], None] | None = None
    ) -> Any:
        """Run `module:function` in the child. Each `note` that it sends restarts the time limit."""
        if not self.alive:
            self._start()
        os.ftruncate(self._log, 0)
        try:
            with suppress(OSError):  # a child that has just died is found out below
                self._socket.sendall(msgpack.packb([function, args]))
            while (message := self._receive(timeout))[0] == "note":
                if on_note:
                    on_note(message[1])
        except BaseException:
            self.close()
            raise
        status, value = message
        if status == "input":
            raise InputError(value)
        if status == "raised":
            raise WorkerError(value, "raised")
        return value

    def kill(self) -> None:
        """Kill the child, from any thread. A running call raises WorkerError."""
        if self.alive:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> None:
        if self._stop:
            self._stop()
        self._stop = None

    def _start(self) -> None:
        self.close()
        scratch = scratch_folder()
        self._log = os.open(scratch / "log", os.O_RDWR | os.O_CREAT | os.O_APPEND)
        self._socket, theirs = socket.socketpair()
        self._unpacker = msgpack.Unpacker(**_UNPACKING)
        path = os.pathsep.join(filter(None, sys.path))
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"import {__name__} as w; w.serve({theirs.fileno()})"],
                env={**self._env, "PYTHONPATH": path, "TMPDIR": str(scratch)},
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # so that ending it also ends the assembler that it started
            )
        self._stop = weakref.finalize(
            self, _end, os.getpid(), self._process, self._socket, self._log, scratch
        )

    def _receive(self, timeout: float) -> Any:
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        while (message := next(self._unpacker, None)) is None:
            if not poller.poll(min(timeout, 86400) * 1000):
                raise WorkerError(f"no answer within {timeout:g} s", "timeout")
            data = b""
            with suppress(OSError):
                data = self._socket.recv(2**20)
            if not data:
                raise self._exit_error()
            self._unpacker.feed(data)
        return message

    def _exit_error(self) -> WorkerError:
        code = self._process.wait()
        cause = signal.Signals(-code).name if code < 0 else f"exit status {code}"
        tail = os.pread(self._log, 8000, max(os.fstat(self._log).st_size - 8000, 0)).decode(errors="replace")
        lines = tail.strip().splitlines()
        fatal = [line for line in lines if any(cause in line for cause in _CAUSES)]
        message = "".join(f": {line}" for line in (fatal or lines)[-1:])
        kind = "killed" if -code in (signal.SIGKILL, signal.SIGTERM) else "aborted"
        return WorkerError(f"the process ended with {cause}{message}", kind)


def _end(
    owner: int, process: "subprocess.Popen[bytes]", link: socket.socket, log: int, scratch: Path
) -> None:
    if os.getpid() != owner:  # a forked copy of the parent
        return
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    link.close()
    os.close(log)
    shutil.rmtree(scratch, ignore_errors=True)


def note(value: Any) -> None:
    """In a child, tell the parent how far the call has got."""
    if _parent:
        _parent.sendall(msgpack.packb(["note", value]))


def printed() -> str:
    """In a child, all that the running call and its subprocesses have printed."""
    sys.stdout.flush()
    sys.stderr.flush()
    log = sys.stderr.fileno()
    return os.pread(log, os.fstat(log).st_size, 0).decode(errors="replace")


def serve(descriptor: int) -> None:
    global _parent
    _parent = link = socket.socket(fileno=descriptor)
    link.set_inheritable(False)
    exit_with_parent(os.getppid(), _leave)
    for function, args in msgpack.Unpacker(link.makefile("rb", 0), **_UNPACKING):
        try:
            reply = ["done", resolve_name(function)(*args)]
        except InputError as error:
            reply = ["input", str(error)]
        except Exception as error:
            reply = ["raised", f"{type(error).__name__}: {error}"]
        link.sendall(msgpack.packb(reply))
    _leave()


def _leave() -> None:
    shutil.rmtree(os.environ["TMPDIR"], ignore_errors=True)
    os.killpg(os.getpid(), signal.SIGKILL)
