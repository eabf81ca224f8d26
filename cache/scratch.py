"""Temporary folders, even when the usual disk is full or read-only."""

import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

ROOM = 32 * 2**20  # for one compile
_IN_MEMORY = "/dev/shm"


def scratch_folder() -> Path:
    """A new, private folder, which the caller removes. Raises OSError if there can be none."""
    for parent in (tempfile.gettempdir, lambda: _IN_MEMORY):
        with suppress(OSError):
            if shutil.disk_usage(parent()).free >= ROOM:
                return Path(tempfile.mkdtemp(prefix="kernelpick-", dir=parent()))
    return Path(tempfile.mkdtemp(prefix="kernelpick-"))
