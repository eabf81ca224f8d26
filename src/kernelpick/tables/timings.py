"""Tables whose rows pair a problem with a variant: reading their times, and picking rows with a model."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from kernelpick.heuristics.fitting.evaluation import table_prior
from kernelpick.heuristics.fitting.timings import Timings
from kernelpick.heuristics.model import Model
from kernelpick.heuristics.ranking import rank_rows
from kernelpick.heuristics.search.protocol import ERROR, OK, REJECTING
from kernelpick.tables.formats import read_table
from kernelpick.tables.values import Numbers, Table, as_series, distinct, folded, read_values
from kernelpick.tables.writing import csv_text
from kernelpick.variants.errors import InputError, warn
from kernelpick.variants.expr import Expr, Lit, Op, Ref, Value
from kernelpick.variants.problem import is_layout_symbol

STATUS = "status"
_SWEEP_COLUMNS = ("variant_id", "baseline_us", "cost", "spent", "reason")
_INFINITE = frozenset(("inf", "infinity", "\u221e", "#num!", "#div/0!"))


def read_timings(
    path: str | os.PathLike[str],
    problem: Sequence[str],
    variant: Sequence[str],
    time: str,
    facts: Sequence[str] = (),
    *,
    like: Mapping[str, Value] | None = None,
    words: Mapping[str, Collection[str]] | None = None,
    layouts: Collection[str] | None = None,
) -> Timings:
    """Read a table whose rows are runs. Failed runs are left out and counted in a warning.

    Columns take the names given here, whatever their letter case in the file. `like` has a sample value for
    columns whose type a model has already fixed, and `words` the strings that it knows in each. Given the
    `layouts` that a model reads, the table's layout symbols join `problem`.
    """
    table = read_table(Path(path), [*problem, *variant, time, *facts])
    if layouts is not None:
        problem = [*problem, *_layout_columns(table, layouts, [*problem, *variant, time, *facts])]
    _check_roles(table, {"problem": problem, "variant": variant, "time": [time], "facts": facts})
    status = _status(table)
    times, decimal = _times(table, time, excused=(status != OK) & (status != ""))
    # In a sweep, "error" is a launch that raised. Other tuners write it for a variant that does not fit.
    from_sweep = _is_from_sweep(table)
    rejecting = REJECTING if from_sweep else REJECTING - {ERROR}
    timed, wrong = np.isfinite(times) & (times > 0), np.isin(status, list(rejecting))
    if not timed.any():
        raise InputError(f"{table.path}: no row has a time above 0 in {time!r}; name the column of times")

    kept = timed | wrong
    rows = table.take(kept)
    read = partial(distinct, rows, gaps_are_null=from_sweep, decimal=decimal, like=like, words=words)
    problems, problem_of = read(problem, may_be_empty=False)
    variants, variant_of = read(variant, may_be_empty=True)
    timings = Timings(
        problems=problems,
        variants=variants,
        facts=_facts(rows, facts, variant_of, decimal),
        problem=problem_of,
        variant=variant_of,
        time=times[kept],
        rejected=frozenset(variant_of[wrong[kept]].tolist()),
    )
    if not timed.all():
        warn(
            f"{table.path}: left out {np.count_nonzero(~timed):,} of {len(timed):,} rows as failed runs, "
            f"with no time above 0 (the first is {table.unit} {table.lines[timed.argmin()]})"
        )
    return timings.take(timed[kept])


def _is_from_sweep(table: Table) -> bool:
    return all(table.find(name) is not None for name in _SWEEP_COLUMNS)


def _layout_columns(table: Table, known: Collection[str], named: Collection[str]) -> list[str]:
    """The table's layout symbols that are not `named`, spelt as in `known` if they are there."""
    headings = {folded(name): name for name in table.header if is_layout_symbol(folded(name))}
    spelt = {folded(name): name for name in known}
    return [spelt.get(key, name) for key, name in headings.items() if key not in map(folded, named)]


def _check_roles(table: Table, roles: Mapping[str, Sequence[str]]) -> None:
    taken: dict[int, str] = {}
    for role, names in roles.items():
        if not names and role != "facts":
            raise InputError(f"name at least one {role} column of {table.path}")
        for name in names:
            place = table.place(name)
            if place in taken:
                how = f"twice as {role}" if taken[place] == role else f"as both {taken[place]} and {role}"
                raise InputError(f"{table.path}: the column {name!r} is named {how}; name it once")
            taken[place] = role


def _status(table: Table) -> NDArray[np.object_]:
    place = table.find(STATUS)
    if place is None:
        return np.full(len(table.lines), OK, dtype=object)
    cells = table.column(place)
    return np.array([text.lower() for text in cells.texts], dtype=object)[cells.codes]


def _times(table: Table, name: str, excused: NDArray[np.bool_]) -> tuple[NDArray[np.float64], str | None]:
    """Each row's time or NaN, and the column's decimal mark. Only `excused` rows may hold words."""
    cells = table.column(table.place(name))
    numbers = Numbers(cells)
    words = [code for code in numbers.words if cells.texts[code].lower().lstrip("+-") not in _INFINITE]
    faulty = np.isin(cells.codes, words) & ~excused
    if faulty.any():
        fix = "write a number with no unit, or leave the cell empty if the run failed"
        raise table.take(faulty).column(table.place(name)).fault(0, f"; {fix}")
    return np.array(numbers.read(relative=True), dtype=float)[cells.codes], numbers.decimal


def _facts(
    table: Table, names: Sequence[str], variant_of: NDArray[np.intp], decimal: str | None
) -> pd.DataFrame:
    """Each variant's first known value of each fact."""
    facts = {}
    for name in names:
        cells = table.column(table.place(name))
        values = read_values(cells, decimal)
        by_row = pd.Series(values, dtype=object).take(cells.codes)
        facts[name] = as_series(by_row.groupby(variant_of).first().tolist())
    return pd.DataFrame(facts, index=range(variant_of.max() + 1))


class ModelColumns(NamedTuple):
    """A sample value that shows each column's type (None if only nulls are known), and its known strings."""

    problem: dict[str, Value]
    variant: dict[str, Value]
    words: dict[str, set[str]]
    layouts: set[str]  # the layout symbols that it reads, which a table need not have


def columns_of(model: Model) -> ModelColumns:
    read = {name.removeprefix("problem.") for feature in model.ranker.features for name in feature.refs}
    columns = ModelColumns({}, {}, {}, set(filter(is_layout_symbol, read)))
    problem = ((name.removeprefix("problem."), value) for name, value in _compared(model.in_range))
    variant = (item for each in (*model.shortlist, *model.rejected) for item in each.items())
    for samples, values in (columns.problem, problem), (columns.variant, variant):
        for name, value in values:
            if samples.get(name) is None:
                samples[name] = value
            if isinstance(value, str):
                columns.words.setdefault(name, set()).add(value)
    return columns


def _compared(expr: Expr) -> Iterator[tuple[str, Value]]:
    """Each name in the training range, with a constant that it is compared to."""
    if isinstance(expr, Op):
        constant = next((arg.value for arg in expr.args if isinstance(arg, Lit)), None)
        for arg in expr.args:
            yield from [(arg.name, constant)] if isinstance(arg, Ref) else _compared(arg)


class Picked(NamedTuple):
    """The row that a model picks for each problem of a table."""

    table: Table
    problems: int  # more than the rows, if some offer only variants that the model knows to be wrong
    out_of_range: int

    def to_csv(self) -> str:
        return csv_text([self.table.header, *self.table.cells])


def pick_rows(model: Model, path: Path) -> Picked:
    """The chosen row of each problem, in order of first appearance, by the model's columns and layouts."""
    problem, variant, words, layouts = columns_of(model)
    table = read_table(path, [*problem, *variant])
    symbols = [*problem, *_layout_columns(table, layouts, [*problem, *variant])]
    read = partial(distinct, table, gaps_are_null=_is_from_sweep(table), words=words)
    problems, problem_of = read(symbols, may_be_empty=False, like=problem)
    variants, variant_of = read(list(variant), may_be_empty=True, like=variant)
    # A repeated row is one candidate.
    rows = np.sort(np.unique(problem_of * len(variants) + variant_of, return_index=True)[1])
    offered = Timings(
        problems, variants, variants[[]], problem_of[rows], variant_of[rows], np.ones(len(rows))
    )

    prior = table_prior(offered, model.target)
    chosen, out_of_range = [], 0
    for own, env in offered.candidates(model.target):
        ranking = rank_rows(model, prior, env, len(own))
        chosen += rows[own[ranking.order[:1]]].tolist()
        out_of_range += not ranking.in_range
    return Picked(table.take(chosen), len(problems), out_of_range)
