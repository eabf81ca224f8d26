"""What a check reports."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    topic: str
    status: Literal["ok", "note", "problem"]  # only a problem would stop a launch or a compile
    found: str
    advice: str | None = None
