"""Reading a list of an engine's problems."""

import difflib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from kernelpick.tables.formats import read_table
from kernelpick.tables.values import FLAGS, Cells, Numbers, Table, folded
from kernelpick.variants.dtypes import DTYPES, dtype_name
from kernelpick.variants.errors import InputError, warn
from kernelpick.variants.expr import Value
from kernelpick.variants.fields import Field
from kernelpick.variants.problem import Problem, Signature


def read_problems(
    path: str | os.PathLike[str], signature: Signature, fixed: Mapping[str, str] | None = None
) -> list[Problem]:
    """A problem for each distinct row. `fixed` gives, as text, symbols that the table leaves out."""
    symbols = signature.symbols
    given = {name: signature.symbol(name).read(text) for name, text in (fixed or {}).items()}
    known = {**symbols, **signature.layout_symbols}
    table = read_table(Path(path), list(known))
    places = {name: place for name in known if (place := table.find(name)) is not None}
    for name, symbol in symbols.items():
        if name not in places and name not in given and not symbol.has_default:
            raise InputError(
                f"{table.path} has no column {name!r} ({table.suggest(name)}); add it or give -p {name}=VALUE"
            )
    if not places:
        raise InputError(f"{table.path} has none of the problem's columns; name them {', '.join(symbols)}")

    columns = {name: _read_symbol(table.column(place), known[name], given) for name, place in places.items()}
    problems: dict[tuple[Value, ...], Problem] = {}
    by_row = []
    for row, values in enumerate(zip(*columns.values(), strict=True)):
        if values not in problems:
            try:
                problems[values] = signature.problem(given | dict(zip(columns, values, strict=True)))
                _ = problems[values].layouts  # a size that no tensor can have shows here
            except InputError as error:
                raise InputError(f"{table.where(row)}: {error}") from None
        by_row.append(problems[values])

    for doubt in _ignored(table, places, by_row):
        warn(f"{table.path}: {doubt}")
    for name, value in given.items():
        if any(own != value for own in columns.get(name, ())):
            warn(f"{table.path}: its column {name!r} overrides {name}={value}")
    return list(problems.values())


def _read_symbol(cells: Cells, symbol: Field, given: Mapping[str, Value]) -> list[Value]:
    """Parse a symbol's column into each row's value."""
    numbers: list[int | float | None] = [None] * len(cells.texts)
    if symbol.type in ("int", "float"):
        numbers = Numbers(cells).read(integers=symbol.type == "int")
    values = []
    for code, (text, number) in enumerate(zip(cells.texts, numbers, strict=True)):
        try:
            if not text and (symbol.name in given or (symbol.has_default and not symbol.nullable)):
                values.append(given.get(symbol.name, symbol.default))
            elif number is not None:
                values.append(symbol.normalise(number))
            elif symbol.type == "bool" and text.lower() in FLAGS:
                values.append(FLAGS[text.lower()])
            else:
                values.append(symbol.read(text))
        except InputError as error:
            raise InputError(f"{cells.where(code)}: {error}") from None
    return [values[code] for code in cells.codes]


def _ignored(table: Table, places: Mapping[str, int], by_row: list[Problem]) -> Iterator[str]:
    """Warnings about columns that match no symbol, but seem to describe the problem."""
    absent = {folded(name): name for name in by_row[0].signature.symbols if name not in places}
    for place, heading in enumerate(table.header):
        if heading and place not in places.values():
            close = difflib.get_close_matches(folded(heading), absent, n=1)
            misspelt = f"did you mean {absent[close[0]]!r}?" if close else None
            if reason := _why_it_matters(table.column(place), by_row) or misspelt:
                yield f"ignoring the column {heading!r}; {reason}"


def _why_it_matters(cells: Cells, by_row: list[Problem]) -> str | None:
    firsts: dict[Problem, str] = {}
    for row, (code, problem) in enumerate(zip(cells.codes, by_row, strict=True)):
        text, where = cells.texts[code], f"{cells.table.unit} {cells.table.lines[row]}"
        if FLAGS.get(text.lower()):
            return f"it is {text} at {where}, and the engine has no such option"
        dtype = dtype_name(text)
        if dtype in DTYPES and all(dtype != layout.dtype for layout in problem.layouts.values()):
            return f"it is {text} at {where}, and no tensor of that problem is"
        first = firsts.setdefault(problem, text)
        if first != text and first.isdigit() and text.isdigit():
            return f"rows that differ in it, such as {where}, count as one problem"
    return None
