"""Options and output that several commands share."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from kernelpick.variants.errors import InputError

EngineArgument = Annotated[
    str, typer.Argument(metavar="ENGINE", help="An engine's name or folder, or file.py:kernel.")
]
TargetOption = Annotated[
    str | None,
    typer.Option(help="An arch (gfx942, sm_90) or a product (mi300x, h100). Default: the GPU present."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print only JSON.")]


def read_names(text: str | None) -> list[str]:
    """Parse `m,n,k`."""
    return [name.strip() for name in (text or "").split(",") if name.strip()]


def make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the folder {path}: {error.strerror}") from None


def counted(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def printable(text: str) -> str:
    """Escape control characters, since names from users' files may hold anything."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def printable_lines(text: object) -> str:
    return "\n".join(map(printable, str(text).split("\n")))


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Plain text, never wrapped or cut, so that it survives a pipe."""
    lines = [[printable(str(cell)) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(cell.rjust(width) for cell, width in zip(line, widths, strict=True)))
