"""A diskcache `Disk` that holds only text keys and bytes.

The default one unpickles whatever it finds (CVE-2025-69872), and opens or deletes any file that a row names.
"""

import re
from typing import Any

from diskcache import Disk
from diskcache.core import MODE_BINARY, MODE_RAW, UNKNOWN

_OWN_FILE = re.compile(r"[0-9a-f]{2}/[0-9a-f]{2}/[0-9a-f]{28}\.val")


class BytesDisk(Disk):  # type: ignore[misc]
    latest: str | None = None  # the last file that was begun, which a failed write must not leave behind

    def filename(self, key: Any = UNKNOWN, value: Any = UNKNOWN) -> tuple[str, str]:
        name, path = super().filename(key, value)
        self.latest = name
        return name, path

    def put(self, key: Any) -> tuple[str, bool]:
        if type(key) is not str:
            raise TypeError("a cache key must be a string")
        return key, True

    def get(self, key: Any, raw: bool) -> str:
        return str(key)

    def store(self, value: Any, read: bool, key: Any = UNKNOWN) -> Any:
        if type(value) is not bytes:
            raise TypeError("a cached value must be bytes")
        return super().store(value, read, key)

    def fetch(self, mode: int, filename: Any, value: Any, read: bool) -> bytes:
        """Any other kind of row counts as absent."""
        if mode == MODE_RAW and isinstance(value, bytes):
            return value
        if mode == MODE_BINARY and _OWN_FILE.fullmatch(str(filename)):
            return bytes(super().fetch(mode, filename, value, False))
        raise FileNotFoundError("not an entry of this cache")

    def remove(self, file_path: Any) -> None:
        if _OWN_FILE.fullmatch(str(file_path)):
            super().remove(file_path)
