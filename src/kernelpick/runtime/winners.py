"""Exact winners: look-up tables from sweeps, `tune` and imports, which sit beside a kernel's model.

A measured table's file is `winners/ARCH.SOURCE.DEVICE.json`, where SOURCE is a digest of the kernel's source,
so unlike timings never meet. An imported table is `winners/ARCH.imported.json`.
"""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from kernelpick.cache.files import replace_file
from kernelpick.heuristics.pick.full import Source
from kernelpick.heuristics.storage import read_row
from kernelpick.jit.backend import INTERPRETER
from kernelpick.runtime.models import installed_path
from kernelpick.variants.errors import NewerFormatError, check_format, warn_once
from kernelpick.variants.expr import Value
from kernelpick.variants.limits import load_json, read_bytes
from kernelpick.variants.problem import Problem
from kernelpick.variants.template import TEMPLATE, Template

Row: TypeAlias = Mapping[str, Value]  # a problem's values, or a variant's
Found: TypeAlias = Iterator[tuple[Source, Row]]

FORMAT = 1
WINNERS, KEPT = "winners", "kept"
DAMAGE = (OSError, ValueError, LookupError, TypeError, AttributeError)  # what reading a damaged file raises


class Ranges(NamedTuple):
    """One imported file's winners. They hold for these `sizes`, each over a range of the symbol `batch`."""

    sizes: Row
    batch: str
    winners: Sequence[tuple[int, int | None, Row]]  # the least and greatest batch, and the variant

    def at(self, size: Value) -> list[Row]:
        """The winners for this size of the batch."""
        if not isinstance(size, int):
            return []
        return [row for least, most, row in self.winners if least <= size and (most is None or size <= most)]


@dataclass
class Table:
    """The contents of one file."""

    source: Source = "tuned"
    problems: dict[str, Row] = field(default_factory=dict)  # by `problem_text`
    keys: dict[str, Row] = field(default_factory=dict)  # the best over the problems that share a tuning key
    ranges: list[Ranges] = field(default_factory=list)  # the most specific first
    timings: str | None = None  # a digest of the timings that the table and its model were made from
    triton: str | None = None  # the version that a sweep checked its winners with

    def without(self, templates: Sequence[Template]) -> "Table":
        """Less the problems that these templates' variants won."""
        ids = {str(each.id) for each in templates}
        kept = {text: row for text, row in self.problems.items() if row.get(TEMPLATE) not in ids}
        return replace(self, problems=kept)

    def encode(self) -> str:
        texts = sorted(set(map(problem_text, [*self.problems.values(), *self.keys.values()])))
        places = {text: place for place, text in enumerate(texts)}
        tables = {
            name: {text: places[problem_text(table[text])] for text in sorted(table)}
            for name, table in {"problems": self.problems, "keys": self.keys}.items()
        }
        head = {"format": FORMAT, "source": self.source, "timings": self.timings}
        head |= {"triton": self.triton} if self.triton else {}
        body = {"variants": [json.loads(text) for text in texts], **tables, "ranges": self.ranges}
        return json.dumps(head | body, indent=1) + "\n"


class Winners:
    """One kernel's tables on one arch, in the order in which they are asked."""

    def __init__(self, tables: Sequence[Table]) -> None:
        self.tables = list(tables)
        self.problems = {
            frozenset(read_row(json.loads(text)).items()): (table.source, row)
            for table in reversed(tables)
            for text, row in table.problems.items()
        }

    @cached_property
    def measured(self) -> dict[str, Row]:
        """The keys of a last table, to which a caller may add what first calls measured."""
        self.tables.append(Table("measured"))
        return self.tables[-1].keys

    def exact(self, forms: Sequence[Row], values: Row) -> Found:
        """The winners that were timed on one of a problem's `forms`, then those imported for its `values`."""
        yield from filter(None, (self.problems.get(frozenset(form.items())) for form in forms))
        for table in self.tables:
            for file in table.ranges:
                if file.sizes.items() <= values.items():
                    yield from ((table.source, row) for row in file.at(values.get(file.batch)))

    def for_keys(self, keys: Sequence[str]) -> Found:
        return ((table.source, table.keys[key]) for key in keys for table in self.tables if key in table.keys)


def find_winners(
    name: str, arch: str, sources: Callable[[], Sequence[str]], device: str | None
) -> list[Path]:
    """The files for these source digests: this device's, or else another GPU's. The interpreter has its own.

    `sources` is called only if there are files, since a digest takes longer than a pick.
    """
    found: list[Path] = []
    imported = imported_file(name, arch)
    with suppress(OSError):
        files = sorted(imported.parent.glob(f"{stem_of(arch)}.*.*.json"))
        for source in sources() if files else ():
            own = winners_file(name, arch, source, device or "")
            usable = [
                file
                for file in files
                if file.name.split(".")[1] == source
                and (device_in(file) == INTERPRETER) == (device == INTERPRETER)
            ]
            found += [own] if own in usable else usable[:1]
        found += [imported] if imported.exists() else []
    return found


def winners_file(name: str, arch: str, source: str, device: str) -> Path:
    return installed_path(name, arch).with_name(WINNERS) / f"{stem_of(arch, source, device)}.json"


def kept_path(place: Path, origin: Mapping[str, str]) -> Path:
    """Where a model with this origin is kept while another is in `place`."""
    series = [origin[name] for name in ("kernels", "device") if name in origin]
    return Path(f"{os.path.abspath(place)}.{stem_of(*series, KEPT)}")  # noqa: PTH100 (`place` may end in "..")


def imported_file(name: str, arch: str) -> Path:
    return installed_path(name, arch).with_name(WINNERS) / f"{stem_of(arch)}.imported.json"


def read_winners(file: Path) -> Table:
    """A file that is missing gives an empty table. So does a damaged one, with a warning."""
    try:
        document = read_document(read_bytes(file))
        variants = [read_row(row) for row in document["variants"]]
        problems, keys = (
            {text: variants[place] for text, place in document[name].items()} for name in ("problems", "keys")
        )
        for text in problems:
            hash(tuple(read_row(load_json(text)).values()))
        ranges = [
            Ranges(
                read_row(sizes),
                str(batch),
                [(int(low), high and int(high), read_row(row)) for low, high, row in own],
            )
            for sizes, batch, own in document.get("ranges", ())
        ]
        triton = str(document["triton"]) if "triton" in document else None
        return Table(document.get("source", "tuned"), problems, keys, ranges, document["timings"], triton)
    except FileNotFoundError:
        return Table()
    except DAMAGE as error:
        warn_of_damage(file, error)
        return Table()


def save_winners(file: Path, table: Table) -> None:
    """A later release's file is not damage to write over."""
    try:
        read_document(read_bytes(file))
    except NewerFormatError as error:
        raise NewerFormatError(f"cannot replace {file}: {error}") from None
    except DAMAGE:
        pass
    replace_file(file, table.encode())


def ranked_values(problem: Problem) -> Row:
    """What an engine's exact winner is stored under: the symbols that can change which variant is fastest."""
    return {name: value for name, value in problem.values.items() if problem.signature.symbol(name).ranked}


def problem_text(problem: Row) -> str:
    return json.dumps(dict(problem), sort_keys=True, separators=(",", ":"))


def stem_of(*parts: str) -> str:
    return ".".join(re.sub(r"\W+", "-", part, flags=re.ASCII) for part in parts)


def device_in(file: Path) -> str:
    return file.name.split(".")[2]


def read_document(data: bytes) -> Any:
    document = load_json(data)
    check_format("it", document["format"], FORMAT)
    return document


def warn_of_damage(file: Path, error: Exception) -> None:
    if isinstance(error, NewerFormatError):
        warn_once(file, f"ignoring {file}: {error}")
    else:
        warn_once(file, f"ignoring what is damaged in {file} ({error}); delete it and tune again")
