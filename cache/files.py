"""Files that other processes may read, replace or remove at any moment."""

import uuid
from contextlib import suppress
from pathlib import Path


def replace_file(file: Path, data: str | bytes) -> None:
    """The file appears whole or not at all, and a failure leaves nothing beside it."""
    file.parent.mkdir(parents=True, exist_ok=True)
    draft = file.with_name(f".{uuid.uuid4().hex}")  # process ids repeat across machines
    try:
        draft.write_bytes(data.encode() if isinstance(data, str) else data)
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)


def bytes_in(folder: Path) -> int:
    total = 0
    for file in folder.rglob("*"):
        with suppress(OSError):  # removed meanwhile
            total += file.stat().st_size if file.is_file() else 0
    return total
