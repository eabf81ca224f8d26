"""A sweep's folder: its settings, and every timing as soon as it is known."""

import csv
import io
import json
import math
import os
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import cache, cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, PlainSerializer, PlainValidator, ValidationError

from kernelpick.cache import file_lock
from kernelpick.cache.files import replace_file, writing
from kernelpick.heuristics.search.protocol import OK, Outcome, Space, key
from kernelpick.tables.writing import FORMULA, csv_text
from kernelpick.tuning.sweep.options import SweepOptions
from kernelpick.variants.descriptors.files import read_json
from kernelpick.variants.dispatch import Work
from kernelpick.variants.errors import InputError, check_format
from kernelpick.variants.expr import Value
from kernelpick.variants.fields import Field, FieldType
from kernelpick.variants.limits import MAX_BYTES
from kernelpick.variants.problem import is_layout_symbol
from kernelpick.variants.target import Target, stored_target
from kernelpick.variants.template import Metadata

FORMAT = 1
SETTINGS, TIMINGS, WINNERS, RESULT = "settings.json", "timings.csv", "winners.csv", "result.json"
STUDY, MODEL = "study.journal", "model"
DIGEST = "kernels' digest"

_TYPES: dict[FieldType, set[type]] = {
    "bool": {bool},
    "int": {int},
    "float": {int, float},
    "int_list": {tuple},
}
Report = dict[str, Any]  # what a command found, ready for JSON
_Work = Annotated[Work, PlainValidator(Work.from_json), PlainSerializer(Work.to_json)]
_Columns = list[tuple[str, FieldType]]


class OtherSweepError(InputError):
    """A folder holds a sweep that this one cannot resume."""


class Settings(BaseModel):
    """The contents of `settings.json`."""

    format: int = FORMAT
    origin: dict[str, str]
    budget: int | float | None  # None for no limit
    strategy: Literal["guided", "random"]
    seed: int
    samples: int
    time: str  # the name of the column of times
    target: Annotated[Target, AfterValidator(lambda target: stored_target(asdict(target)))]
    columns: dict[Literal["problem", "kernel", "compiled"], _Columns]
    workload: tuple[_Work, ...]
    families: list[int]  # each problem's specialisation class
    problems: list[dict[str, bool | int | float | str | tuple[int, ...] | None]]

    def conditions(self) -> dict[str, object]:
        """What two sweeps must share for their times to be comparable."""
        return {
            "engine": self.origin.get("engine"),
            "GPU": f"{self.target.product} with {self.target.cu_count} compute units",
            DIGEST: self.origin.get("kernels"),
            "Triton": self.origin.get("triton"),
            "columns": [
                name for own in self.columns.values() for name, _ in own if not is_layout_symbol(name)
            ],
        }

    def check_resumable(self, wanted: "Settings", folder: Path) -> None:
        """Only the budget may change."""
        options = {"strategy", "seed", "samples", "time", "problems"}
        was, now = (each.origin | asdict(each.target) | dict(each) for each in (self, wanted))
        for name in (*self.origin, *wanted.origin, *asdict(self.target), *sorted(options), "columns"):
            if was.get(name) != now.get(name):
                detail = "" if name in ("problems", "columns") else f" ({was.get(name)}, now {now.get(name)})"
                advice = "repeat that sweep's options to resume it, or " if name in options else ""
                raise OtherSweepError(
                    f"the sweep in {folder} differs in its {name}{detail}; {advice}change -o"
                )


class RunFolder:
    """Reads and writes the folder of one sweep."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.outcomes: list[Outcome] = []  # filled by `read`, and kept up to date by `append`
        self.spent = 0.0  # of the budget, when it was read

    @cached_property
    def settings(self) -> Settings:
        file = self.path / SETTINGS
        if not file.is_file():
            raise InputError(f"{self.path} is not a sweep's folder, with a {SETTINGS}, nor one of `tune`")
        stored = read_json(file)
        try:
            check_format(file, stored.get("format", FORMAT), FORMAT)
            return Settings.model_validate(stored)
        except (ValidationError, AttributeError, TypeError):
            raise InputError(f"{file} is not a sweep's settings, or is damaged") from None

    @contextmanager
    def held(self) -> Iterator["RunFolder"]:
        """Create the folder if need be, and keep other sweeps out of it."""
        try:
            is_new = not self.path.exists()
            self.path.mkdir(parents=True, exist_ok=True)
            present = {file.name for file in self.path.iterdir()}
        except OSError as error:
            raise InputError(f"cannot use {self.path} as the sweep's folder: {error.strerror}") from None
        if SETTINGS not in present and (clashes := present & {TIMINGS, WINNERS, RESULT, STUDY, MODEL}):
            raise InputError(f"{self.path} has {min(clashes)} but is not a sweep's folder; choose another")
        with file_lock(self.path / ".lock", timeout=0) as locked:
            if not locked:
                raise InputError(f"{self.path} is in use by another sweep, or cannot be written")
            try:
                yield self
            finally:
                if is_new and list(self.path.glob("*")) == [self.path / ".lock"]:
                    shutil.rmtree(self.path, ignore_errors=True)

    def begin(self, space: Space, options: SweepOptions, origin: dict[str, str], facts: list[str]) -> None:
        """Record a new run's settings, or check that they are those of the run to resume."""
        problems = {name: [each[name] for each in space.problems] for name in space.problems[0]}
        scopes = {"problem": problems, "kernel": space.domains, "compiled": dict.fromkeys(facts, (0.0,))}
        values = asdict(options) | {
            "origin": origin,
            "budget": None if math.isinf(options.budget) else options.budget,
            "target": space.target,
            "columns": {scope: [(name, _type(own[name])) for name in own] for scope, own in scopes.items()},
            "workload": [work.to_json() for work in space.workload],
            "families": [],
            "problems": space.problems,
        }
        wanted = Settings.model_validate(values)
        if (self.path / SETTINGS).exists():
            self.settings.check_resumable(wanted, self.path)
            wanted.families = self.settings.families  # finding them takes seconds
        else:
            wanted.families = list(space.classes)
        replace_file(self.path / SETTINGS, json.dumps(wanted.model_dump(), indent=1) + "\n")
        self.settings = wanted
        timings = self.path / TIMINGS
        text = timings.read_bytes() if timings.exists() else b""
        if b"\n" not in text:
            replace_file(timings, _csv([self._header]))
        elif not text.endswith(b"\n"):  # the last run was killed in the middle of a row
            os.truncate(timings, text.rindex(b"\n") + 1)
        self.read()

    def append(self, outcomes: Sequence[Outcome], spent: float) -> None:
        """One write for a whole batch, so that a kill loses nothing else."""
        rows = []
        for each in outcomes:
            costs, reason = [f"{each.cost:.3g}", f"{spent:.2f}"], " ".join(each.reason.split()) or None
            result = each.variant_id, each.status, each.time, each.baseline
            rows.append([*self._cells(each), *result, *costs, reason])
        with (
            writing(self.path / TIMINGS),
            (self.path / TIMINGS).open("a", encoding="utf-8", newline="") as file,
        ):
            file.write(_csv(rows))
        self.outcomes += outcomes

    def read(self) -> "RunFolder":
        file = self.path / TIMINGS
        try:
            text = file.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise InputError(f"{file} cannot be read: {error}") from None
        csv.field_size_limit(MAX_BYTES)  # a reason may be a compiler's whole log
        rows = csv.reader(io.StringIO(text[: text.rfind("\n") + 1]))
        if next(rows, None) != self._header:
            raise InputError(f"{file}: its header is not the sweep's own: {','.join(self._header)}")
        fields = {str(scope): [Field(*each) for each in own] for scope, own in self.settings.columns.items()}

        @cache
        def typed(scope: str, *cells: str) -> dict[str, Value]:
            pairs = zip(fields[scope], cells, strict=True)
            return {field.name: _read(field, cell) for field, cell in pairs}

        problems = [typed("problem", *map(_cell, each.values())) for each in self.settings.problems]
        places = {key(problem): place for place, problem in enumerate(problems)}
        first, second = len(fields["problem"]), len(fields["problem"]) + len(fields["kernel"])
        third = second + len(fields["compiled"])
        self.outcomes, self.spent = [], 0.0
        for row in filter(None, rows):
            try:
                _, status, time, _, cost, so_far, reason = row[third:]
                problem = places[key(typed("problem", *row[:first]))]
                variant = typed("kernel", *row[first:second])
                facts = typed("compiled", *row[second:third]) if any(row[second:third]) else {}
                micros = float(time) if status == OK else None
                self.outcomes.append(Outcome(problem, variant, status, micros, reason, facts, float(cost)))
                self.spent = max(self.spent, float(so_far))
            except (ValueError, KeyError):
                raise InputError(f"{file}: line {rows.line_num} is damaged; delete that line") from None
        return self

    def result(self) -> Report | None:
        """What the sweep found, if it ran to its end."""
        result = read_json(self.path / RESULT) if (self.path / RESULT).exists() else None
        return result if isinstance(result, dict) and "budget" in result else None

    def finish(self, spent: float, **figures: Any) -> Report:
        result = {
            "budget": self.settings.budget,
            "spent": round(spent, 1),
            "rows": len(self.outcomes),
            "problems": len({each.problem for each in self.outcomes}),
            "statuses": dict(Counter(each.status for each in self.outcomes)),
        }
        return self.write_result(result | figures)

    def write_result(self, result: Report) -> Report:
        replace_file(self.path / RESULT, json.dumps(result, indent=2) + "\n")
        return result

    def write_winners(self, again: Sequence[Outcome], first: Sequence[float | None]) -> None:
        """Each problem's winner, as it was timed `again`, beside its time in the search."""
        count = len(self.settings.columns["problem"]) + len(self.settings.columns["kernel"])
        header, lines = [*self._header[:count], "status", "search_us", "again_us", "baseline_us"], []
        for each, time in zip(again, first, strict=True):
            lines.append([*self._cells(each)[:count], each.status, time, each.time, each.baseline])
        replace_file(self.path / WINNERS, _csv([header, *lines]))

    @cached_property
    def _header(self) -> list[str]:
        """A column goes by its own name, unless an earlier one has taken that."""
        measures = ("variant_id", "status", self.settings.time, "baseline_us", "cost", "spent", "reason")
        header: list[str] = []
        for scope, columns in self.settings.columns.items():
            header += [f"{scope}.{name}" if name in (*header, *measures) else name for name, _ in columns]
        return [*header, *measures]

    def _cells(self, outcome: Outcome) -> list[Value]:
        values: list[Metadata] = [self.settings.problems[outcome.problem], outcome.variant, outcome.facts]
        scopes = zip(self.settings.columns.values(), values, strict=True)
        return [given.get(name) for columns, given in scopes for name, _ in columns]


def _type(values: Sequence[Value]) -> FieldType:
    """A column's type, so that the table reads back exactly."""
    present = {type(value) for value in values if value is not None}
    return next((name for name, types in _TYPES.items() if present <= types), "string")


def _cell(value: object) -> str:
    if isinstance(value, list | tuple):
        return f"[{' '.join(map(str, value))}]"
    if isinstance(value, str) and (value[:1] in ("", '"') or "\r" in value or FORMULA.match(value)):
        return json.dumps(value)  # an empty cell is null, and a spreadsheet would run a formula
    return "" if value is None else str(value)


def _read(field: Field, cell: str) -> Value:
    return field.read(json.loads(cell) if cell.startswith('"') else cell) if cell else None


def _csv(rows: Sequence[Sequence[object]]) -> str:
    return csv_text(map(_cell, row) for row in rows)
