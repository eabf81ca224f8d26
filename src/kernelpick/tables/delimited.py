"""CSV and its relatives: finding the delimiter and the header, and holding each row to them."""

import csv
import io
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kernelpick.tables.table import Table, clean, folded
from kernelpick.variants.errors import InputError

DELIMITERS = ",;\t|"
HEAD_LINES = 200  # in which the header must lie


class _Header(NamedTuple):
    names: list[str]
    delimiter: str
    start: int  # the lines above it
    end: int


def read_delimited(path: Path, text: str, wanted: Sequence[str]) -> Table:
    source = io.StringIO(text, newline=None)
    header = _find_header(path, list(islice(source, HEAD_LINES)), wanted)
    source.seek(0)
    reader = csv.reader(
        islice(source, header.end, None), delimiter=header.delimiter, skipinitialspace=True, strict=True
    )
    first = folded(header.names[0])
    headings = [folded(name) for name in header.names]
    rows, lines, line = [], [], header.end + 1
    try:
        for row in reader:
            # Most rows start with a digit, and so are neither blank, a comment nor the header again.
            if (row and row[0][:1].isdigit() and row[0] != first) or _is_data(row, headings):
                rows.append(tuple(map(sys.intern, row)))
                lines.append(line)
            line = header.end + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}: line {line} has a stray or unclosed quote ({error}); mend it") from None
    width = _width(path, header, rows, lines)
    if header.delimiter == "," and width == len(header.names) and not header.names[-1]:
        _refuse_split_numbers(path, rows, lines)
    cells = np.array(rows, dtype=object).reshape(len(rows), width)[:, : len(header.names)]
    return Table(path, header.names[:width], cells, np.array(lines, dtype=np.intp))


def _find_header(path: Path, head: list[str], wanted: Sequence[str]) -> _Header:
    """The first line with the most wanted names. Failing that, the first with the most names of any kind."""
    names = set(map(folded, wanted))
    candidates = []
    for delimiter in DELIMITERS:
        for start in range(len(head)):
            reader = csv.reader(head[start : start + 5], delimiter=delimiter, skipinitialspace=True)
            with suppress(csv.Error):
                cells = [clean(cell) for cell in next(reader)]
                candidates.append(_Header(cells, delimiter, start, start + reader.line_num))

    def merit(header: _Header) -> tuple[int, int]:
        found = len(names.intersection(map(folded, header.names)))
        return found, 0 if found else sum(map(bool, header.names))

    header = max(candidates, key=merit, default=None)
    if header is None or not any(header.names):
        raise InputError(f"{path} is empty; it needs a header and some rows")
    if not merit(header)[0] and _mostly_numbers(header.names):
        raise InputError(
            f"{path} has no header; add a first line that names the columns ({', '.join(wanted)})"
        )
    for above in candidates:
        same_shape = (above.delimiter, len(above.names)) == (header.delimiter, len(header.names))
        if same_shape and above.start < header.start and _mostly_numbers(above.names):
            raise InputError(
                f"{path}: line {above.start + 1} is a row, but the header is line {header.start + 1}; "
                "move the header above every row"
            )
    return header


def _mostly_numbers(cells: list[str]) -> bool:
    return 2 * sum(bool(re.fullmatch(r"[-+]?\d[\d.,]*", cell)) for cell in cells) > len(cells)


def _is_data(row: list[str], headings: list[str]) -> bool:
    """False for a blank row, a comment, and the header that joining two files repeats."""
    if not clean("".join(row)) or (row[0].startswith("# ") or (row[0].startswith("#") and len(row) == 1)):
        return False
    return not all(folded(cell) == heading for cell, heading in zip(row, headings, strict=False))


def _width(path: Path, header: _Header, rows: list[tuple[str, ...]], lines: list[int]) -> int:
    """The number of cells in every row. Either the header or all rows may end in spare delimiters."""
    width = len(header.names)
    sizes = set(map(len, rows))
    if len(sizes) == 1 and (size := min(sizes)) != width:
        spare = header.names[size:] if size < width else [cell for row in rows for cell in row[width:]]
        if not clean("".join(spare)):
            return size
    for row, line in zip(rows, lines, strict=True):
        if len(row) != width:
            fix = "quote any cell that holds the delimiter" if len(row) > width else "complete or delete it"
            raise InputError(
                f"{path}: line {line} has {len(row)} cell{'s' * (len(row) != 1)} and the header has {width} "
                f"({header.delimiter.join(row)[:60]!r}); {fix}"
            )
    return width


def _refuse_split_numbers(path: Path, rows: list[tuple[str, ...]], lines: list[int]) -> None:
    for row, line in zip(rows, lines, strict=True):
        if row[-1].strip().isdigit():
            raise InputError(
                f"{path}: line {line} ends in {row[-1]!r} under no name, as if a decimal comma had split a "
                "number; quote such numbers, or name the column"
            )
