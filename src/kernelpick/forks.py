"""What keeps a child process from outliving its parent, or waiting for a thread that only its parent has."""

import concurrent.futures.thread  # noqa: F401 (its fork hooks and logging's take locks, so ours must run first)
import itertools
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from importlib import _bootstrap
from types import FrameType
from weakref import WeakSet

PATIENCE = 30.0  # seconds for which a fork waits for other threads

_locks: WeakSet["Lock"] = WeakSet()
_delays: set[object] = set()


class Lock:
    """A re-entrant lock between threads. In a forked child it is free, unless the forking thread held it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _locks.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *raised: object) -> None:
        self._lock.release()


@contextmanager
def delaying_forks() -> Iterator[None]:
    """For short work under locks that a child cannot reset, such as SQLite's."""
    _delays.add(token := object())
    try:
        yield
    finally:
        _delays.discard(token)


def exit_with_parent(parent: int, leave: Callable[[], object] = lambda: os._exit(1)) -> None:
    """Call this in a child, which a kernel or a full pipe could otherwise keep alive for ever."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        leave()

    threading.Thread(target=watch, daemon=True).start()


def _wait_for_threads() -> None:
    """A lazy import, such as torch's, cannot be taken up again halfway."""
    deadline = time.monotonic() + PATIENCE
    while time.monotonic() < deadline:
        others = [frame for thread, frame in sys._current_frames().items() if thread != threading.get_ident()]
        if not (_delays or any(map(_imports_for_us, others))):
            return
        time.sleep(0.001)


def _imports_for_us(frame: FrameType) -> bool:
    modules = (str(each.f_globals.get("__name__")) for each, _ in traceback.walk_stack(frame))
    callers = itertools.dropwhile(lambda name: name != _bootstrap.__name__, modules)
    return any(name.partition(".")[0] == "kernelpick" for name in callers)


def _reset_locks() -> None:
    _delays.clear()
    importing = vars(_bootstrap)["_module_locks"]
    for name, lock in list(importing.items()):  # Python leaves these held, so the child starts them again
        if getattr(lock(), "owner", None) not in (None, threading.get_ident()):
            importing.pop(name, None)
            if getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False):
                del sys.modules[name]
    for each in _locks:
        if each._lock.acquire(blocking=False):
            each._lock.release()
        else:
            each._lock = threading.RLock()
    if sys.version_info < (3, 12):  # until then, each cached property has a lock
        modules = [module for name, module in sys.modules.items() if name.startswith("kernelpick.")]
        classes = {each for module in modules for each in vars(module).values() if isinstance(each, type)}
        for member in (member for each in classes for member in vars(each).values()):
            if isinstance(member, cached_property):
                vars(member)["lock"] = threading.RLock()


os.register_at_fork(before=_wait_for_threads, after_in_child=_reset_locks)
