"""Numbers as any locale writes them. Whether a mark is for decimals or thousands is never guessed."""

import re
from typing import NamedTuple

from kernelpick.tables.table import Cells

MISSING = frozenset(("", "-", "nan", "-nan", "na", "n/a", "#n/a", "<na>", "none", "null", "\\n"))

_PLAIN = re.compile(r"[-+]?[0-9]+(?:e[-+]?[0-9]+)?")
_SPACED = re.compile(r"[-+]?[0-9]{1,3}(?:[ '\u2019_][0-9]{3})+(?:[.,][0-9]*)?")
_UNGROUP = dict.fromkeys(map(ord, " '\u2019_"))
_OTHER = {".": ",", ",": "."}
_WITH_DECIMAL = {
    mark: re.compile(
        rf"[-+]?(?:(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{other}][0-9]{{3}})+)(?:[{mark}][0-9]*)?|[{mark}][0-9]+)"
        r"(?:e[-+]?[0-9]+)?"
    )
    for mark, other in _OTHER.items()
}


class _Number(NamedTuple):
    digits: str
    marks: str  # the decimal marks under which it is a number; empty if it has no mark at all


class Numbers:
    """The numbers among a column's texts."""

    def __init__(self, cells: Cells) -> None:
        self.cells = cells
        self._found = {code: found for code, text in enumerate(cells.texts) if (found := _number(text))}
        self.words = [
            code
            for code, text in enumerate(cells.texts)
            if code not in self._found and text.lower() not in MISSING
        ]
        shown = {found.marks: code for code, found in reversed(self._found.items()) if len(found.marks) == 1}
        self._shown = sorted(shown.items(), key=lambda item: item[1])

    @property
    def codes(self) -> list[int]:
        return list(self._found)

    @property
    def decimal(self) -> str | None:
        """The decimal mark, if some value of the column leaves no doubt about it."""
        return self._shown[0][0] if self._shown else "." if self.cells.table.typed else None

    def read_whole(self) -> list[int | float | None]:
        """As `read`, for a column of integers. There 4,096 is in no doubt, though 4,000 still is."""
        marks = {n.digits[-4] for n in self._found.values() if len(n.marks) == 2 and n.digits[-3:] != "000"}
        return self.read(_OTHER[marks.pop()] if marks else None)

    def read(self, beside: str | None = None, *, relative: bool = False) -> list[int | float | None]:
        """The value of each text, or None where it is no number.

        `beside` is another column's decimal mark, which shows the opposite mark to separate thousands here.
        `relative` says that only ratios matter, so that a doubt which affects every value alike is harmless.
        """
        if len(self._shown) > 1:
            (_, first), (_, second) = self._shown
            raise self.cells.fault(
                second,
                f", but an earlier row has {self.cells.texts[first]!r}; use one decimal mark throughout",
            )
        decimal = self.decimal or self._settle(beside, relative)
        values: list[int | float | None] = [None] * len(self.cells.texts)
        for code, (digits, _) in self._found.items():
            plain = digits.replace(_OTHER[decimal], "").replace(decimal, ".")
            value = float(plain)
            if not abs(value) < 2**63:
                values[code] = value
            else:
                values[code] = int(plain) if plain.isdigit() else int(value) if value.is_integer() else value
        return values

    def _settle(self, beside: str | None, relative: bool) -> str:
        doubtful = {code: found.digits[-4] for code, found in self._found.items() if found.marks}
        marks = set(doubtful.values())
        if not marks:
            return "."
        if beside and marks == {_OTHER[beside]}:
            return beside
        if relative and len(marks) == 1:
            plain = (float(found.digits) for found in self._found.values() if not found.marks)
            if not any(value > 0 for value in plain):
                return min(marks)
        code, mark = next(iter(doubtful.items()))
        digits = self._found[code].digits
        raise self.cells.fault(
            code,
            f", which can be read two ways; write {digits.replace(mark, '')}, or {digits}0 for the fraction",
        )


def _number(text: str) -> _Number | None:
    digits = text.lower().replace("\u2212", "-")
    if len(digits) > 64:
        return None
    if _PLAIN.fullmatch(digits):
        return _Number(digits, "")
    if _SPACED.fullmatch(digits):
        return _number(digits.translate(_UNGROUP))
    marks = "".join(mark for mark, pattern in _WITH_DECIMAL.items() if pattern.fullmatch(digits))
    if len(marks) == 2 and "e" in digits:  # nobody groups the digits of 1.234e5
        marks = "." if "." in digits else ","
    return _Number(digits, marks) if marks else None
