"""From columns of texts to distinct problems or variants, each column with one type."""

import math
import re
import warnings
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from kernelpick.tables.numbers import MISSING, Numbers
from kernelpick.tables.table import Cells, Table
from kernelpick.variants.dtypes import dtype_name
from kernelpick.variants.errors import InputError, KernelpickWarning
from kernelpick.variants.expr import Value
from kernelpick.variants.fields import Field

FLAGS = {"true": True, "false": False, "yes": True, "no": False}
_WITH_UNIT = re.compile(r"[0-9][0-9.,]*(?: [^\W\d]+|[kKMG](?:i?B)?|%)")


def read_values(cells: Cells, decimal: str | None = None, like: Value = None) -> list[Value]:
    """The value of each text: flags, numbers or words, as `like` is, or else as most of the column is."""
    texts = cells.texts
    if isinstance(like, str):
        return [text or None for text in texts]
    if isinstance(like, tuple):
        return [_read_list(cells, code) for code in range(len(texts))]
    present = {text.lower() for text in texts} - MISSING
    if present and present <= FLAGS.keys():
        return [FLAGS.get(text.lower()) for text in texts]
    numbers = Numbers(cells)
    if numbers.words:
        counts = np.bincount(cells.codes)
        flags = [code for code in numbers.words if texts[code].lower() in FLAGS]
        if 2 * counts[flags].sum() > counts.sum():
            odd = next(code for code, text in enumerate(texts) if text.lower() not in {*FLAGS, *MISSING})
            raise cells.fault(odd, ", in a column of flags; write true or false")
        if isinstance(like, int | float) or counts[numbers.codes].sum() > counts[numbers.words].sum():
            raise cells.fault(numbers.words[0], ", in a column of numbers; write a number, or delete the row")
        if all(_WITH_UNIT.fullmatch(texts[code]) for code in numbers.words):
            raise cells.fault(numbers.words[0], "; write the number in full, with no unit")
        return [text or None for text in texts]
    values = numbers.read(decimal)
    for code, value in enumerate(values):
        if value is not None and not math.isfinite(value):
            raise cells.fault(code, "; write a finite number")
    if isinstance(like, bool):
        return [bool(value) if value in (0, 1) else value for value in values]
    return list(values)


def _read_list(cells: Cells, code: int) -> Value:
    try:
        return Field(cells.name, "int_list", nullable=True).read(cells.texts[code])
    except InputError:
        raise cells.fault(code, "; write a list of integers, such as [1 2]") from None


def distinct(
    table: Table,
    names: Sequence[str],
    *,
    may_be_empty: bool,
    decimal: str | None = None,
    like: Mapping[str, Value] | None = None,
    words: Mapping[str, Collection[str]] | None = None,
) -> tuple[pd.DataFrame, NDArray[np.intp]]:
    """The distinct rows of these columns, in order of first appearance, and each row's place among them.

    `words` has those that a model knows in each column, which are then matched in any letter case.
    """
    places = np.zeros(len(table.lines), dtype=np.intp)
    columns = {}
    for name in names:
        cells = table.column(table.place(name))
        values = read_values(cells, decimal, (like or {}).get(name))
        _check_gaps(cells, values, may_be_empty)
        values = _spelt_alike(cells, values, (words or {}).get(name, ()))
        numbered: dict[Value, int] = {}
        codes = np.array([numbered.setdefault(value, len(numbered)) for value in values])[cells.codes]
        places = pd.factorize(places * len(numbered) + codes)[0]
        columns[name] = values, cells.codes
    firsts = np.unique(places, return_index=True)[1]
    series = {
        name: as_series([values[c] for c in codes[firsts]]) for name, (values, codes) in columns.items()
    }
    return pd.DataFrame(series), places


def _spelt_alike(cells: Cells, values: list[Value], known: Collection[str]) -> list[Value]:
    """`BF16` and `bfloat16` become a model's `bf16`. With no model, two spellings give a warning."""
    theirs: dict[str, list[str]] = {}
    for word in known:
        theirs.setdefault(dtype_name(word), []).append(word)
    result, firsts = list(values), dict[str, str]()
    for code, value in enumerate(values):
        if isinstance(value, str) and value not in known:
            key = dtype_name(value)
            if len(theirs.get(key, ())) == 1:
                result[code] = theirs[key][0]
            elif firsts.setdefault(key, value) != value:
                doubt = f", and an earlier row has {firsts[key]!r}; they count as two values"
                warnings.warn(str(cells.fault(code, doubt)), KernelpickWarning, stacklevel=2)
    return result


def as_series(values: list[Value]) -> "pd.Series":
    """Whole numbers stay whole beside a null."""
    return pd.Series(values, dtype=object if None in values else None)


def _check_gaps(cells: Cells, values: list[Value], may_be_empty: bool) -> None:
    """A null that is spelt out is meant. Any other gap may be a slip, or a spreadsheet's merged cell."""
    gaps = [
        code
        for code, value in enumerate(values)
        if value is None and cells.texts[code].lower() not in ("none", "null")
    ]
    if gaps and not (may_be_empty or cells.table.typed):  # the null of JSON and Parquet is read as a gap
        raise cells.fault(gaps[0], "; fill it in, or write null if the problem has no such value")
    if gaps:
        rows = np.isin(cells.codes, gaps).sum()
        message = f"{cells.where(gaps[0])}: {cells.name} has no value in {rows:,} row(s); taking that as null"
        warnings.warn(message, KernelpickWarning, stacklevel=2)
