"""Tables of text cells, whatever their format, and parsing their columns into typed values."""

import math
import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from kernelpick.tables.writing import FORMULA
from kernelpick.variants.dtypes import dtype_name
from kernelpick.variants.errors import InputError, suggest, warn
from kernelpick.variants.expr import Value
from kernelpick.variants.fields import Field
from kernelpick.variants.problem import is_layout_symbol

_INVISIBLE = re.compile("[\ufeff\u200b\u200e\u200f]|\x1b\\[[0-9;]*m")
FLAGS = {"true": True, "false": False, "yes": True, "no": False}
_WITH_UNIT = re.compile(r"[0-9][0-9.,]*(?: [^\W\d]+|[kKMG](?:i?B)?|%)")
_MISSING = frozenset(("", "-", "nan", "-nan", "na", "n/a", "#n/a", "<na>", "none", "null", "\\n"))
_THOUSANDS = {".": ",", ",": "."}  # by decimal mark
_SPACED = re.compile(r"[-+]?[0-9]{1,3}(?:[ '\u2019_][0-9]{3})+(?:[.,][0-9]*)?")
_NUMBER = {
    mark: re.compile(
        rf"[-+]?(?:(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{group}][0-9]{{3}})+)(?:[{mark}][0-9]*)?|[{mark}][0-9]+)"
        r"(?:e[-+]?[0-9]+)?"
    )
    for mark, group in _THOUSANDS.items()
}


def clean(text: str) -> str:
    """Remove padding, invisible marks, colour codes, typographic spaces and a spreadsheet's quoting."""
    text = unicodedata.normalize("NFKC", _INVISIBLE.sub("", text)).strip()
    text = text[1:] if text.startswith("'") and FORMULA.match(text, 1) else text
    return text[2:-1].strip() if text.startswith('="') and text.endswith('"') else text


def folded(name: str) -> str:
    """Normalise a column's name for comparison. NumPy starts its header with `#`."""
    return "_".join(clean(name).lstrip("#").casefold().replace("-", " ").split())


@dataclass(frozen=True, eq=False)
class Table:
    """A file's header and cells, as text, with each row's line for error messages."""

    path: Path
    header: list[str]
    cells: NDArray[np.object_]  # rows x columns
    lines: NDArray[np.intp]  # where each row is in the file
    unit: str = "line"  # what `lines` counts

    @property
    def typed(self) -> bool:
        """Whether the format is JSON or Parquet, where 1.234 is never ambiguous."""
        return self.unit != "line"

    def find(self, name: str) -> int | None:
        """The index of the column with this name. Letter case is ignored if none matches exactly."""
        places = [place for place, heading in enumerate(self.header) if heading == name]
        places = places or [place for place, each in enumerate(self.header) if folded(each) == folded(name)]
        if len(places) > 1:
            raise InputError(
                f"{self.path}: columns {places[0] + 1} and {places[1] + 1} are both called {name!r}; "
                "rename or delete one"
            )
        return places[0] if places else None

    def place(self, name: str) -> int:
        place = self.find(name)
        if place is None:
            raise InputError(f"{self.path} has no column {name!r}; {self.suggest(name)}")
        return place

    def suggest(self, name: str) -> str:
        if len(self.header) == 1 and folded(name) in map(folded, self.header[0].split()):
            return "separate the columns with commas or tabs, not spaces"
        headings = [" ".join(heading.split())[:40] for heading in self.header[:40] if heading]
        hints = suggest(name, headings), suggest(name.upper(), headings), suggest(name.lower(), headings)
        return next((hint for hint in hints if hint.endswith("?")), f"it has {', '.join(headings)}")

    def column(self, place: int) -> "Cells":
        codes, texts = pd.factorize(self.cells[:, place])
        return Cells(self, self.header[place], [clean(text) for text in texts], codes)

    def take(self, rows: NDArray[np.bool_] | Sequence[int]) -> "Table":
        return replace(self, cells=self.cells[rows], lines=self.lines[rows])

    def where(self, row: int) -> str:
        return f"{self.path}: {self.unit} {self.lines[row]}"


@dataclass(frozen=True, eq=False)
class Cells:
    """One column, dictionary-encoded so that each distinct text is parsed once."""

    table: Table
    name: str
    texts: list[str]  # in order of first appearance
    codes: NDArray[np.intp]  # for each row, its place in `texts`

    def where(self, code: int) -> str:
        return self.table.where(int(np.argmax(self.codes == code)))

    def fault(self, code: int, complaint: str) -> InputError:
        text = self.texts[code]
        return InputError(
            f"{self.where(code)}: {self.name} is {repr(text[:60]) if text else 'empty'}{complaint}"
        )


class Numbers:
    """The numbers of a column, in any locale. The decimal mark is never guessed."""

    def __init__(self, cells: Cells) -> None:
        self.cells = cells
        self.found = {code: each for code, text in enumerate(cells.texts) if (each := _readings(text))}
        present = (code for code, text in enumerate(cells.texts) if text.lower() not in _MISSING)
        self.words = [code for code in present if code not in self.found]
        # For each decimal mark, the first text that is a number only under that mark.
        self._proofs = {min(each): code for code, each in reversed(self.found.items()) if len(each) == 1}
        self.decimal = next(iter(self._proofs), "." if cells.table.typed else None)

    def read(
        self, decimal: str | None = None, *, integers: bool = False, relative: bool = False
    ) -> list[int | float | None]:
        """Each text's value, or None where it is no number.

        A text such as 4,096 is ambiguous unless the column shows its decimal mark. It is in thousands if
        another column's `decimal` mark is the opposite one, or if the column holds `integers` (4,000 stays
        ambiguous). It is a fraction if only `relative` values matter and every value has that form.
        """
        if len(self._proofs) > 1:
            first, second = sorted(self._proofs.values())
            earlier = self.cells.texts[first]
            raise self.cells.fault(second, f", but an earlier row has {earlier!r}; use one decimal mark")
        mark = self.decimal or self._infer_decimal(decimal, integers, relative)
        return [self.found.get(code, {}).get(mark) for code in range(len(self.cells.texts))]

    def _infer_decimal(self, decimal: str | None, integers: bool, relative: bool) -> str:
        unsure = {code: self.cells.texts[code] for code, each in self.found.items() if each["."] != each[","]}
        if not unsure:
            return "."
        code, text = next(iter(unsure.items()))
        if all(each[-4] == text[-4] for each in unsure.values()):
            other = _THOUSANDS[text[-4]]
            if decimal == other or (integers and not all(each.endswith("000") for each in unsure.values())):
                return other
            if relative and not any(each["."] == each[","] > 0 for each in self.found.values()):
                return text[-4]
        fix = f"write {text[:-4]}{text[-3:]}, or {text}0 for the fraction"
        raise self.cells.fault(code, f", which can be read two ways; {fix}")


def _readings(text: str) -> dict[str, int | float]:
    """A text's value under each decimal mark with which it is a number."""
    digits, readings = text.lower().replace("\u2212", "-"), {}
    if _SPACED.fullmatch(digits):
        digits = re.sub("[ '\u2019_]", "", digits)
    for mark, group in _THOUSANDS.items():
        grouped_mantissa = "e" in digits and digits.count(group) == 1 and mark not in digits  # 1.234e5
        if len(digits) <= 64 and _NUMBER[mark].fullmatch(digits) and not grouped_mantissa:
            value = float(plain := digits.replace(group, "").replace(mark, "."))
            whole = abs(value) < 2**63 and value.is_integer()
            readings[mark] = int(plain if plain.isdigit() else value) if whole else value
    return readings


def read_values(cells: Cells, decimal: str | None = None, like: Value = None) -> list[Value]:
    """Parse each text as the type of `like`, or else as most of the column is: flags, numbers or words."""
    texts = cells.texts
    if isinstance(like, str):
        return [text or None for text in texts]
    if isinstance(like, tuple):
        return [_read_list(cells, code) for code in range(len(texts))]
    present = {text.lower() for text in texts} - _MISSING
    if present and present <= FLAGS.keys():
        return [FLAGS.get(text.lower()) for text in texts]
    numbers = Numbers(cells)
    if numbers.words:
        counts = np.bincount(cells.codes)
        flags = [code for code in numbers.words if texts[code].lower() in FLAGS]
        if 2 * counts[flags].sum() > counts.sum():
            odd = next(code for code, text in enumerate(texts) if text.lower() not in {*FLAGS, *_MISSING})
            raise cells.fault(odd, ", in a column of flags; write true or false")
        if isinstance(like, int | float) or counts[list(numbers.found)].sum() > counts[numbers.words].sum():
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
    gaps_are_null: bool = False,
    decimal: str | None = None,
    like: Mapping[str, Value] | None = None,
    words: Mapping[str, Collection[str]] | None = None,
) -> tuple[pd.DataFrame, NDArray[np.intp]]:
    """Return the distinct rows of these columns, in order of first appearance, and each row's index in them.

    `words` has the strings that a model knows in each column, which are matched in any letter case.
    """
    places = np.zeros(len(table.lines), dtype=np.intp)
    columns = {}
    for name in names:
        cells = table.column(table.place(name))
        values = read_values(cells, decimal, (like or {}).get(name, () if _lists_axes(name, cells) else None))
        if not (gaps_are_null or is_layout_symbol(name)):  # a contiguous tensor's layout is left empty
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


def _lists_axes(name: str, cells: Cells) -> bool:
    return is_layout_symbol(name) and any(text.startswith(("[", "(")) for text in cells.texts)


def _spelt_alike(cells: Cells, values: list[Value], known: Collection[str]) -> list[Value]:
    """`BF16` and `bfloat16` become a model's `bf16`. With no model, two spellings give a warning."""
    theirs: dict[str, list[str]] = {}
    for word in known:
        theirs.setdefault(dtype_name(word), []).append(word)
    result, firsts, doubts = list(values), dict[str, str](), []
    for code, value in enumerate(values):
        if isinstance(value, str) and value not in known:
            key = dtype_name(value)
            if len(theirs.get(key, ())) == 1:
                result[code] = theirs[key][0]
            elif firsts.setdefault(key, value) != value:
                doubts.append((code, f", and an earlier row has {firsts[key]!r}; they count as two values"))
    for doubt in doubts[:5]:
        warn(str(cells.fault(*doubt)))
    return result


def as_series(values: list[Value]) -> "pd.Series":
    """Build a series in which a null does not turn integers into floats."""
    return pd.Series(values, dtype=object if None in values else None)


def _check_gaps(cells: Cells, values: list[Value], may_be_empty: bool) -> None:
    """Report empty cells, which may be a slip or a spreadsheet's merged cells. A literal null is fine."""
    gaps = [
        code
        for code, value in enumerate(values)
        if value is None and cells.texts[code].lower() not in ("none", "null")
    ]
    if gaps and not (may_be_empty or cells.table.typed):  # the null of JSON and Parquet is read as a gap
        raise cells.fault(gaps[0], "; fill it in, or write null if the problem has no such value")
    if gaps:
        rows = np.isin(cells.codes, gaps).sum()
        warn(f"{cells.where(gaps[0])}: {cells.name} has no value in {rows:,} row(s); taking that as null")
