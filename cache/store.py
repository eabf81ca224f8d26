"""The cache: checksummed bytes on diskcache. Damage is a miss, and no fault of the disk is an error."""

import hashlib
import threading
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import diskcache

from kernelpick.cache.disk import BytesDisk
from kernelpick.cache.locks import file_lock

FORMAT = "v1"  # the folder that this layout lives in; another layout gets another folder
SIZE_LIMIT = 4 * 2**30


class CacheWarning(UserWarning):
    """The cache cannot be used, so work is repeated in every process."""


class Cache:
    """Nothing is created until the first `put` or `lock`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder / FORMAT
        self._store: Any = None
        self._guard = threading.Lock()
        self._warned = False

    def get(self, key: str) -> bytes | None:
        def read() -> Any:
            return self._open().get(_digest(key)) if (self.folder / "cache.db").exists() else None

        entry = self._attempt(read)
        if entry is None:
            return None
        # An entry is a checksum, the full key, a zero byte and the value.
        checksum, body = entry[:32], entry[32:]
        prefix = key.encode() + b"\0"
        sound = hashlib.sha256(body).digest() == checksum and body.startswith(prefix)
        return bytes(body[len(prefix) :]) if sound else None

    def put(self, key: str, value: bytes) -> None:
        body = key.encode() + b"\0" + value
        self._attempt(lambda: self._open().set(_digest(key), hashlib.sha256(body).digest() + body))

    def lock(self, key: str, timeout: float) -> AbstractContextManager[bool]:
        """Held while making a key's value, so that other processes wait for it and do not repeat it."""
        # Keys share 4,096 files, so that the folder stays bounded.
        return file_lock(self.folder / "locks" / _digest(key)[:3], timeout)

    def _open(self) -> Any:
        with self._guard:
            if self._store is None:
                self._store = diskcache.Cache(self.folder, timeout=5, disk=BytesDisk, size_limit=SIZE_LIMIT)
            return self._store

    def _attempt(self, action: Callable[[], Any]) -> Any:
        try:
            return action()
        except Exception as error:  # a damaged database raises almost anything
            if not self._warned:
                self._warned = True
                warnings.warn(
                    f"the cache in {self.folder} cannot be used ({type(error).__name__}: {error}), so "
                    "kernels are compiled again in every process; delete it, or set KERNELPICK_CACHE_DIR",
                    CacheWarning,
                    stacklevel=2,
                )
            return None


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()
