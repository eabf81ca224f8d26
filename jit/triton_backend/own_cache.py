"""Checksums and a fallback for Triton's own cache folder.

Triton keeps there the C launchers that it builds, and the binaries of decorated kernels. It trusts what it
finds, and fails if it cannot write. Within a `Guard` each file has a checksum beside it, one without is a
miss, and what cannot be written goes to our cache. Other threads and kernels meet Triton's usual manager.
"""

import json
import os
import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any

from triton import knobs
from triton.runtime.cache import FileCacheManager

from kernelpick.cache import Cache
from kernelpick.cache.files import replace_file, scratch_folder
from kernelpick.cache.store import digest
from kernelpick.jit.backend import MissingBinaryError
from kernelpick.variants.limits import load_json

_CHECKSUM = ".sha256"
_GROUP = "__grp__"  # starts the name of a file that lists one kernel's files
_LIBRARY = ".so"

_guard: ContextVar["Guard | None"] = ContextVar("guard", default=None)
_libraries: dict[str, bytes] = {}  # so that none is built twice in a process that can store nothing


class Guard:
    """A context in which Triton's cache is checked. Unless `may_compile`, a missing kernel is an error.

    Both arguments are functions, since most launches need neither answer.
    """

    def __init__(self, fallback: Callable[[], Cache], may_compile: Callable[[], bool]) -> None:
        self.fallback, self.may_compile = fallback, may_compile
        self._scratch: Path | None = None

    def __enter__(self) -> None:
        vars(knobs.cache).setdefault("manager_class", _manager)  # a program's own stays
        self._token = _guard.set(self)

    def __exit__(self, *raised: object) -> None:
        _guard.reset(self._token)
        if self._scratch:
            shutil.rmtree(self._scratch, ignore_errors=True)

    def private_copy(self, key: str, name: str, data: bytes) -> Path:
        """Write a private file that lasts as long as the guard."""
        self._scratch = self._scratch or scratch_folder()
        replace_file(self._scratch / key / name, data)
        return self._scratch / key / name


def is_guarded() -> bool:
    return _guard.get() is not None


def may_compile() -> bool:
    guard = _guard.get()
    return guard is None or guard.may_compile()


def guard_again() -> Callable[[], AbstractContextManager[None]]:
    """Makes a guard like the present one, if there is one, for work that is put off."""
    guard = _guard.get()
    return partial(Guard, guard.fallback, guard.may_compile) if guard else nullcontext


def folder() -> Path:
    return Path(knobs.cache.dir)


def _manager(key: str, **kind: bool) -> Any:
    theirs = vars(type(knobs.cache))["manager_class"].get()  # that TRITON_CACHE_MANAGER names
    guard = _guard.get()
    if theirs or kind or guard is None:
        return (theirs or FileCacheManager)(key, **kind)
    return _Checked(key, guard)


class _Checked:
    """Triton's `CacheManager`, for the files of one key."""

    def __init__(self, key: str, guard: Guard) -> None:
        self._key, self._guard, self._folder = key, guard, folder() / key

    def get_file(self, filename: str) -> str | None:
        file, key = self._folder / filename, self._fallback_key(filename)
        with suppress(OSError):
            data = file.read_bytes()
            if Path(f"{file}{_CHECKSUM}").read_bytes() == digest(data).encode():
                return self._path(filename, data, file)
        fallback = _libraries.get(key) or self._guard.fallback().get(key)
        return None if fallback is None else self._path(filename, fallback, None)

    def put(self, data: object, filename: str, binary: bool = True) -> str:
        file, content = self._folder / filename, data if isinstance(data, bytes) else str(data).encode()
        try:
            replace_file(file, content)
            replace_file(Path(f"{file}{_CHECKSUM}"), digest(content))
        except OSError:
            self._guard.fallback().put(self._fallback_key(filename), content)
            if filename.endswith(_LIBRARY):
                _libraries[self._fallback_key(filename)] = content
            return self._path(filename, content, None)
        return self._path(filename, content, file)

    def get_group(self, filename: str) -> dict[str, str | None] | None:
        if listing := self.get_file(_GROUP + filename):
            with suppress(OSError, ValueError):
                # By name, not by the paths that it lists, so that the folder can be moved.
                names = load_json(Path(listing).read_bytes())["child_paths"]
                if all((group := {name: self.get_file(name) for name in names}).values()):
                    return group
        if not self._guard.may_compile():
            raise MissingBinaryError(
                f"Triton's cache {folder()} lacks it, and KERNELPICK_BUNDLE names no bundle; record this "
                "call with KERNELPICK_RECORD, and build one with `kernelpick bundle --calls`"
            )
        return None

    def put_group(self, filename: str, group: dict[str, str]) -> str:
        return self.put(json.dumps({"child_paths": group}), _GROUP + filename)

    def _fallback_key(self, filename: str) -> str:
        return json.dumps(["triton's own", self._key, filename])

    def _path(self, filename: str, data: bytes, stored: Path | None) -> str:
        if stored is None:
            return str(self._guard.private_copy(self._key, filename, data))
        if filename.endswith(_LIBRARY):  # truncating a mapped library kills the process that runs it
            with suppress(OSError):
                copy = self._guard.private_copy(self._key, filename, data)
                if not os.statvfs(copy).f_flag & os.ST_NOEXEC:
                    return str(copy)
        return str(stored)
