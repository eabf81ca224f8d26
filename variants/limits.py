"""The limits on what any reader takes in, and the reading of bytes and JSON within them."""

import errno
import json
from pathlib import Path
from typing import Any

MAX_BYTES = 512 * 2**20  # of a file, once it is unpacked
MAX_NESTING = 300  # of JSON's brackets; each level of an expression takes two
_NUMBERS = frozenset([int, float])


class NestingError(ValueError):
    """JSON has more than MAX_NESTING levels."""

    def __str__(self) -> str:
        return f"the JSON is nested too deeply; the limit is {MAX_NESTING} brackets"


def check_size(size: int) -> None:
    """Raise an OSError past the limit, which readers report as they do any file that cannot be read."""
    if size > MAX_BYTES:
        raise OSError(errno.EFBIG, f"it holds over {MAX_BYTES >> 20} MiB, which is the limit")


def read_bytes(file: Path) -> bytes:
    check_size(file.stat().st_size)
    return file.read_bytes()


def load_json(text: str | bytes, **hooks: Any) -> Any:
    """`json.loads`, which raises a ValueError for nesting that would overflow the stack, here or later."""
    try:
        value = json.loads(text, **hooks)
    except RecursionError:
        raise NestingError from None
    check_nesting(value)
    return value


def check_nesting(value: object) -> None:
    level: list[Any] = [[value]]
    for _ in range(MAX_NESTING + 1):
        children = (each.values() if isinstance(each, dict) else each for each in level)
        mixed = (own for own in children if not _NUMBERS.issuperset(map(type, own)))  # a model has few
        if not (level := [child for own in mixed for child in own if isinstance(child, (dict, list))]):
            return
    raise NestingError
