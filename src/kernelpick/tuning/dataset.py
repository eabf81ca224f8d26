"""The timings that models are fitted to and evaluated on: from sweeps, from `tune`, or from a table."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import mode
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from kernelpick.decorated.records import FILED, TIMINGS, Record, is_first_calls, read_records
from kernelpick.heuristics.fitting.timings import Timings
from kernelpick.heuristics.model import Metadata, Model
from kernelpick.heuristics.pick.rules import workload_of
from kernelpick.heuristics.search.ledger import Results
from kernelpick.heuristics.search.protocol import OK, Outcome
from kernelpick.jit.backend import INTERPRETER, context_of
from kernelpick.jit.device import current_device
from kernelpick.runtime import rejections
from kernelpick.runtime.models import sources_differ
from kernelpick.runtime.winners import problem_text
from kernelpick.tables.timings import ModelColumns, columns_of, read_timings
from kernelpick.tuning.sweep import folder as sweep
from kernelpick.tuning.sweep.space import field_values, swept_packs
from kernelpick.variants.engine import EngineSpec
from kernelpick.variants.errors import InputError, warn
from kernelpick.variants.expr import Value
from kernelpick.variants.fields import Field
from kernelpick.variants.target import Target, find_target


@dataclass(frozen=True)
class Dataset:
    """Timings, with the GPU that they were taken on and where they came from."""

    timings: Timings
    target: Target
    kind: Literal["sweep", "tune", "table"] = "table"
    origin: Mapping[str, str] = field(default_factory=dict)  # engine, source digest, device and so on
    exhaustive: bool = False  # every variant was tried on every problem

    def training(self) -> Timings:
        """The timings to fit to. `tune` records a size in many shapes, and each copy slows the fit."""
        if self.kind != "tune":
            return self.timings
        problems = self.timings.problems
        longest_first = sorted(problems.columns, key=lambda name: (len(name), name), reverse=True)
        shortest = {repr(problems[name].tolist()): name for name in longest_first}
        return replace(self.timings, problems=problems[sorted(shortest.values())])


class Columns(NamedTuple):
    """The roles of a table's columns, as the command line gives them."""

    problem: Sequence[str] = ()
    variant: Sequence[str] = ()
    time: str | None = None
    facts: Sequence[str] = ()


def read_dataset(
    sources: Sequence[Path], columns: Columns, gpu: str | None, model: Model | None = None
) -> Dataset:
    """Sweeps and `tune` know their columns and GPU. A table takes them from the options, or from `model`."""
    for source in sources:
        if not source.exists():
            hint = " (an engine is named with --engine)" if source != sources[0] else ""
            raise InputError(f"cannot find {source}; name a table, or a folder of `sweep` or `tune`{hint}")
    target = find_target(gpu) if gpu else None
    given = [f"--{name}" for name, value in columns._asdict().items() if value]
    if given and sources[0].is_dir():
        raise InputError(f"{sources[0]} is a folder; drop {', '.join(given)}, or name a table in it")
    tuned = [[] if given else _tune_files(source) for source in sources]
    swept = [each.parent if each.name == sweep.TIMINGS and not given else each for each in sources]
    if all(tuned):
        dataset = _read_tuned([file for files in tuned for file in files], target, model)
    elif all(each.is_dir() for each in sources) or all((each / sweep.SETTINGS).exists() for each in swept):
        dataset = read_sweeps(swept)
    elif len(sources) == 1:
        return _read_table(sources[0], columns, target, model)
    else:
        raise InputError("give one table, or folders of one kind; join tables into one file first")
    if target and target.arch != dataset.target.arch:
        raise InputError(f"{sources[0]} was measured on {dataset.target}, not {gpu}; drop --target")
    return dataset


def read_sweeps(paths: Sequence[Path]) -> Dataset:
    """Merge the sweeps' folders, which may come from several machines with the same kind of GPU.

    The engine may have gained folders of kernels between them.
    """
    folders = [sweep.RunFolder(path) for path in paths]
    fullest = max(folders, key=lambda folder: len(folder.settings.origin))
    first, classes, outcomes = fullest.settings, [], []
    problems: list[Metadata] = []
    places: dict[str, int] = {}
    for folder in folders:
        origin = folder.settings.origin
        grew = (
            len(origin) < len(first.origin)
            and "kernels" in origin
            and not sources_differ(origin, [first.origin])
        )
        for what, value in folder.settings.conditions().items():
            if value != (wanted := first.conditions()[what]) and not (grew and what == sweep.DIGEST):
                raise InputError(
                    f"{folder.path} cannot be merged with {fullest.path}: its {what} is {value}, not {wanted}"
                )
        # Each sweep numbers its own specialisation classes, so only its commonest can match another's.
        own, commonest = [], mode(folder.settings.families)
        for problem, number in zip(folder.settings.problems, folder.settings.families, strict=True):
            known = {name: each for name, each in problem.items() if each is not None}
            own.append(places.setdefault(repr(known), len(places)))
            if own[-1] == len(problems):
                problems.append(problem)
                classes.append(int(number != commonest))
        outcomes += [replace(each, problem=own[each.problem]) for each in folder.read().outcomes]
    timings = Results(problems, classes, first.workload).add(outcomes).timings()
    exhaustive = all((result := folder.result()) and result["budget"] is None for folder in folders)
    return Dataset(timings, first.target, "sweep", first.origin, exhaustive)


def from_records(records: Sequence[Record], files: Sequence[Path]) -> Dataset:
    """The dataset of one kernel's source on one kind of GPU. Problems are sorted by their `problem_text`."""
    problems = {problem_text(record.problem): record.problem for record in records}
    places = {text: place for place, text in enumerate(sorted(problems))}
    outcomes, rejected = [], set()
    with suppress(InputError):  # a config that was wrong on one problem may have times from others
        entries = rejections.read_file(files[0].parent.parent / (records[0].target.arch + rejections.SUFFIX))
        rejected = {problem_text(e.variant) for e in entries if e.kernels == records[0].origin["kernels"]}
    for record in records:
        place = places[problem_text(record.problem)]
        runs = [(row, time) for row, time in record.timings if time and problem_text(row) not in rejected]
        outcomes += [Outcome(place, row, OK, time) for row, time in runs]
    outcomes.sort(key=lambda each: problem_text(each.variant))  # so that the files' order makes no difference
    timings = Results([problems[text] for text in places], [0] * len(places)).add(outcomes).timings()
    origin = {**records[-1].origin, "records": digest(file.name for file in files)}
    return Dataset(timings.merged(), records[-1].target, "tune", origin)


def for_engine(dataset: Dataset, engine: EngineSpec, fixed: Mapping[str, str], *, decorated: bool) -> Dataset:
    """Give a table the engine's own columns. `fixed` has, as text, the symbols that the table lacks."""
    if (name := dataset.origin.get("engine")) == engine.name:
        return dataset
    if name:
        raise InputError(f"these timings are of {name}, not {engine.name}; correct --engine")
    timings, signature = dataset.timings, engine.signature
    given = {name: signature.symbol(name).read(text) for name, text in fixed.items()}
    problems = [_with_flags(given | row, signature.symbols) for row in timings.records("problem")]
    try:
        for name in problems[0]:
            signature.symbol(name)
        if not decorated:  # a decorated kernel's symbols depend on its calls, so a table may have any of them
            problems = [dict(signature.problem(row).values) for row in problems]
    except InputError as error:
        raise InputError(f"the table does not fit {engine.name}: {error}; correct --problem or -p") from None
    rows, context = timings.records("kernel"), context_of(dataset.target)
    # The table need not have a column for a field that takes only one value.
    constant = {name: own[0] for name, own in field_values(engine, engine.templates).items() if len(own) == 1}
    found = [engine.find(_with_flags(constant | row, engine.fields), context) for row in rows]
    if unknown := [place for place, variant in enumerate(found) if variant is None]:
        message = f"{engine.name} lacks {len(unknown)} of {len(rows)} variants, such as {rows[unknown[0]]}"
        if len(unknown) == len(rows):
            raise InputError(f"{message}; its fields are {', '.join(engine.fields)}")
        warn(f"{message}; their rows are left out")
    timings = replace(
        timings.take(~np.isin(timings.variant, unknown)),
        problems=pd.DataFrame(problems),
        variants=pd.DataFrame([variant.row if variant else {} for variant in found]),
        rejected=timings.rejected - set(unknown),
        workload=() if decorated else workload_of(swept_packs(engine, dataset.target.arch)),
    )
    return Dataset(timings, dataset.target, "table", {"engine": engine.name, "engine_id": str(engine.id)})


def digest(lines: Iterable[str], separator: str = " ") -> str:
    """A short hash that ignores order and repeats."""
    return hashlib.sha256(separator.join(sorted(set(lines))).encode()).hexdigest()[:16]


def _with_flags(row: Mapping[str, Value], fields: Mapping[str, Field]) -> dict[str, Value]:
    """A table may write a flag as 0 or 1."""
    flags = {name for name, each in fields.items() if each.type == "bool" and row.get(name) in (0, 1)}
    return {name: bool(value) if name in flags else value for name, value in row.items()}


def _tune_files(source: Path) -> list[Path]:
    """`tune`'s timings in a models folder, a kernel's folder or its `timings`; or the file itself."""
    if source.is_dir():
        folders = ("", f"{TIMINGS}/", f"*/{TIMINGS}/")
        return sorted(file for each in folders for file in source.glob(f"{each}[!.]*.*.*.*{FILED}"))
    return [source] if source.suffix.lower() == FILED and b'"problems"' in source.read_bytes() else []


def _read_tuned(files: Sequence[Path], target: Target | None, model: Model | None) -> Dataset:
    """Timings of different sources or GPUs do not mix. This takes the model's, or else a GPU's latest."""
    series: dict[tuple[str, ...], dict[Path, list[Record]]] = defaultdict(dict)
    for file in sorted(files, key=lambda file: file.stat().st_mtime, reverse=True):
        if records := read_records(file):
            origin, arch = records[0].origin, records[0].target.arch
            series[origin["engine"], origin["kernels"], origin["device"], arch][file] = records
    if not series:
        raise InputError(f"{files[0]} holds no timings that can be read; run `kernelpick tune` again")
    keys = [key for key in series if target and key[3] == target.arch] or list(series)
    for place, name in enumerate(("engine", "kernels", "device") if model else ()):
        keys = [key for key in keys if model and key[place] == model.origin.get(name)] or keys
    if len({key[0] for key in keys}) > 1:
        folders = sorted({str(file.parent.parent) for key in keys for file in series[key]})
        raise InputError(f"a model is for one kernel, so name one of these folders: {', '.join(folders)}")
    chosen = min(keys, key=lambda key: key[2] == INTERPRETER)
    if len(keys) > 1:
        patterns = {key: min(series[key]).with_suffix("").with_suffix(f".*{FILED}") for key in keys}
        used, others = patterns.pop(chosen), " or ".join(map(str, patterns.values()))
        warn(f"using the latest timings, {used}; for another source or GPU, name {others}")
    own = series[chosen]
    # A first call times only the leaders, so `tune`'s times of the same problem take its place.
    tuned = [record for file in sorted(own) if not is_first_calls(file) for record in own[file]]
    first = [record for file in sorted(filter(is_first_calls, own)) for record in own[file]]
    known = {problem_text(record.problem) for record in tuned}
    records = [*(record for record in first if problem_text(record.problem) not in known), *tuned]
    return from_records(records, sorted(own, key=is_first_calls))


def _read_table(path: Path, columns: Columns, target: Target | None, model: Model | None) -> Dataset:
    known = columns_of(model) if model else ModelColumns({}, {}, {}, set())
    problem, variant = columns.problem or [*known.problem], columns.variant or [*known.variant]
    needed = {"--problem": problem, "--variant": variant, "--time": columns.time}
    if not (problem and variant and columns.time):
        missing = ", ".join(option for option, value in needed.items() if not value)
        raise InputError(f"{path} is a table, so name its columns with {missing}")
    if target is None:
        if not (known_gpu := model or current_device()):
            raise InputError("there is no GPU here, so give --target, such as gfx942 or h100")
        target = known_gpu.target
    like, words = known.problem | known.variant, known.words
    layouts = None if columns.problem else known.layouts
    timings = read_timings(
        path, problem, variant, columns.time, columns.facts, like=like, words=words, layouts=layouts
    )
    return Dataset(timings, target)
