"""The cache: checksummed bytes on diskcache. Damage is a miss, and no fault of the disk is an error."""

import hashlib
import os
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

from kernelpick.cache.files import file_lock
from kernelpick.forks import delaying_forks

FORMAT = 1  # each has a folder of its own, so that releases can share a cache
SIZE_LIMIT = 4 * 2**30
BACKOFF = 60.0  # seconds for which a locked database is left alone, so that not every request waits for it

T = TypeVar("T")

_warned: dict[Path, object] = {}
_CHECKSUM_BYTES = hashlib.sha256().digest_size


class CacheWarning(UserWarning):
    """The cache or a bundle cannot be used, so work is repeated."""


class Cache:
    """One part of the cache under `root`. Nothing is created until the first `put` or `lock`."""

    def __init__(self, root: Path, limit: float = SIZE_LIMIT, part: str = "binaries") -> None:
        # As diskcache would expand it, or its writes would go where no read looks.
        self.root = Path(os.path.expandvars(os.path.expanduser(root))).absolute()  # noqa: PTH111
        self.limit = limit
        self.folder = self.root / f"v{FORMAT}" / part
        self._retry_at = 0.0

    def get(self, key: str) -> bytes | None:
        found = self._attempt(lambda: self._read(digest(key)))
        return found[1] if found else None

    def put(self, key: str, value: bytes) -> None:
        self._attempt(lambda: self._write(digest(key), seal(key, value)))

    def lock(
        self, key: str, timeout: float, on_wait: Callable[[], None] | None = None
    ) -> AbstractContextManager[bool]:
        """Held while making a key's value, so that other processes wait for it and do not repeat it."""
        # Keys share 4,096 files, so that the folder stays bounded.
        return file_lock(self.folder / "locks" / digest(key)[:3], timeout, on_wait)

    def items(self) -> Iterator[tuple[str, bytes]]:
        """Yields the intact entries, oldest first."""
        for name in self._attempt(lambda: _database().names(self.folder)) or ():
            if found := self._attempt(lambda: self._read(name)):  # noqa: B023 (called at once)
                yield found

    def verify(self, *, mend: bool = False) -> list[str]:
        """Lists what is damaged. `mend` removes it, and the files that killed writers left."""
        try:
            _database().check(self.folder)
            unread = {name for name in _database().names(self.folder) if not self._read(name)}
            # Another process may have evicted or replaced one just as it was read.
            damaged = [
                name for name in _database().names(self.folder) if name in unread and not self._read(name)
            ]
            if mend and self.folder.exists():
                with self._writing():
                    for name in damaged:
                        _database().delete(self.folder, name)
                    for file in _database().strays(self.folder):
                        file.unlink()
        except Exception as error:
            if not _database().is_damage(error):
                raise OSError(f"the cache in {self.folder} cannot be used: {error}") from None
            if mend:
                self.clear()
            return [f"{self.folder / _database().NAME} is damaged ({error})"]
        return [f"the entry {name[:16]} in {self.folder} is damaged" for name in damaged]

    def clear(self) -> None:
        if self.folder.exists():
            with self._writing():
                _database().discard(self.folder)

    def _read(self, name: str) -> tuple[str, bytes] | None:
        entry = _database().read(self.folder, name)
        return unseal(entry, name) if entry else None

    def _write(self, name: str, entry: bytes) -> None:
        with self._writing():
            try:
                _database().write(self.folder, name, entry, self.limit)
            except Exception as error:
                if not _database().is_damage(error):
                    raise
                _database().discard(self.folder)
                _database().write(self.folder, name, entry, self.limit)
                raise  # for the warning

    def _writing(self) -> AbstractContextManager[bool]:
        """Writers queue here. One that gives up goes ahead, and SQLite's own lock decides."""
        return file_lock(self.folder / "locks" / "writer", _database().PATIENCE)

    def _attempt(self, action: Callable[[], T]) -> T | None:
        if time.monotonic() < self._retry_at:
            return None
        try:
            with delaying_forks():
                return action()
        except Exception as error:
            if _database().is_busy(error):
                self._retry_at = time.monotonic() + BACKOFF
            self._warn(error)
            return None

    def _warn(self, error: Exception) -> None:
        if _warned.setdefault(self.root, mine := object()) is not mine:
            return
        cause = f"{type(error).__name__}: {error}"
        if _database().is_damage(error):
            message = f"is damaged ({cause}), so it starts afresh and kernels are compiled again"
        else:
            message = (
                f"cannot be used ({cause}), so kernels may be compiled again in every process; "
                "set KERNELPICK_CACHE_DIR to a local folder that has room and can be written"
            )
        warnings.warn(f"the cache in {self.folder} {message}", CacheWarning, stacklevel=4)


@cache
def _database() -> Any:
    """SQLite and diskcache are slow to import, and a pick reads no entry."""
    return import_module("kernelpick.cache.database")


def digest(data: str | bytes) -> str:
    return hashlib.sha256(data.encode() if isinstance(data, str) else data).hexdigest()


def seal(key: str, value: bytes) -> bytes:
    """An entry of the cache or a bundle: a checksum, the full key, a zero byte and the value."""
    body = key.encode() + b"\0" + value
    return hashlib.sha256(body).digest() + body


def unseal(entry: bytes, name: str) -> tuple[str, bytes] | None:
    """The key and value, if the entry is whole and `name` is its key's digest."""
    checksum, body = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
    key, _, value = body.partition(b"\0")
    if hashlib.sha256(body).digest() != checksum or digest(key) != name:
        return None
    return key.decode(), value
