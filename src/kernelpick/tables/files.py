"""Telling a table's format and encoding from its bytes, whatever the file is called."""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from kernelpick.tables.delimited import read_delimited
from kernelpick.tables.table import Table, clean
from kernelpick.variants.errors import InputError

MOST_BYTES = 2**29  # unpacked: some ten million rows
_REMARKS = re.compile(r"^(?:```|//)[^\r\n]*", re.MULTILINE)  # a code fence, or a comment


def read_table(path: Path, wanted: Sequence[str]) -> Table:
    """The table in this file. The names of the `wanted` columns show which line is the header."""
    data = _unpacked(path)
    if data.startswith(b"PAR1"):
        table = _read_parquet(path, data)
    else:
        text = _REMARKS.sub("", _decoded(path, data))
        is_json = re.match(r"\s*(\{\s*[\"}]|\[\s*[\[\]{\"\d])", text)
        table = _read_json(path, text) if is_json else read_delimited(path, text, wanted)
    if not len(table.lines):
        raise InputError(f"{path} has no rows; add some")
    return table


def _unpacked(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(MOST_BYTES + 1)
    except IsADirectoryError:
        raise InputError(f"{path} is a folder; name the table in it, such as a .csv or .jsonl file") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if data.startswith(b"\x1f\x8b") and len(data) <= MOST_BYTES:
        try:
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(MOST_BYTES + 1)
        except (EOFError, OSError, zlib.error):
            raise InputError(f"{path} is a gzip file that is cut short or damaged; copy it again") from None
    if len(data) > MOST_BYTES:
        raise InputError(f"{path} holds over {MOST_BYTES // 2**20} MiB; keep fewer rows or columns")
    return data


def _decoded(path: Path, data: bytes) -> str:
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{path} is a workbook or a zip archive; save the table as CSV")
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encodings = ["utf-32"]
    elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encodings = ["utf-16"]
    elif 0 in data[:2]:
        encodings = ["utf-16-le" if data[0] else "utf-16-be"]
    else:
        encodings = ["utf-8-sig", "cp1252"]  # Excel's plain CSV is the latter
    for encoding in encodings:
        try:
            text = data.decode(encoding)
        except UnicodeError:
            continue
        if not re.search(r"[\x00-\x08]", text):
            return text.removesuffix("\x1a")  # the end-of-file mark of Windows' `copy`
    raise InputError(f"{path} is not text, or is damaged; save it as CSV in UTF-8, or as Parquet")


def _read_parquet(path: Path, data: bytes) -> Table:
    try:
        pa, parquet = import_module("pyarrow"), import_module("pyarrow.parquet")
    except ImportError:
        raise InputError(
            f"{path} is Parquet, which needs pyarrow; run `pip install pyarrow`, or save it as CSV"
        ) from None
    try:
        table = parquet.ParquetFile(pa.BufferReader(data)).read()
        columns = [list(map(_text, column.to_pylist())) for column in table.columns]
    except (pa.ArrowException, OSError, ValueError):
        raise InputError(f"{path} is a Parquet file that is cut short or damaged; copy it again") from None
    return _typed_table(path, table.column_names, columns, len(table), "row")


def _read_json(path: Path, text: str) -> Table:
    """A list of objects, or one object after another."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        names = [name for name, _ in pairs]
        if len(set(names)) < len(names):
            raise ValueError(f"an object has {max(names, key=names.count)!r} twice")
        return dict(pairs)

    decoder, between = json.JSONDecoder(object_pairs_hook=unique), re.compile(r"[\s\ufeff]*")
    items: list[Any] = []
    at = 0
    try:
        while (gap := between.match(text, at)) and gap.end() < len(text):
            value, at = decoder.raw_decode(text, gap.end())
            items += value if isinstance(value, list) else [value]
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    for number, item in enumerate(items, 1):
        if not isinstance(item, dict):
            raise InputError(f'{path}: item {number} is not an object; write each row like {{"m": 64}}')
    names = list(dict.fromkeys(name for item in items for name in item))
    columns = [[_text(item.get(name)) for item in items] for name in names]
    return _typed_table(path, names, columns, len(items), "item")


def _typed_table(path: Path, names: list[str], columns: list[list[str]], count: int, unit: str) -> Table:
    cells = np.array(columns, dtype=object).reshape(len(names), count).T
    table = Table(path, [clean(name) for name in names], cells, np.arange(1, count + 1), unit, typed=True)
    return table.take((cells != "").any(axis=1))


def _text(value: object) -> str:
    if isinstance(value, bytes):  # some Parquet writers do not mark their strings as text
        return value.decode(errors="backslashreplace")
    return "" if value is None else str(value)
