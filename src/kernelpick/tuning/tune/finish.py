"""The end of `kernelpick tune`: joining the processes' timings, then storing winners and models."""

import multiprocessing
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kernelpick.cache.files import file_lock, replace_file
from kernelpick.decorated import records as stored
from kernelpick.decorated.records import Record
from kernelpick.forks import exit_with_parent
from kernelpick.heuristics.fitting.timings import Rows, Timings
from kernelpick.heuristics.storage import load_model
from kernelpick.jit.backend import INTERPRETER
from kernelpick.jit.parallel import usable_cores
from kernelpick.runtime.winners import (
    KEPT,
    WINNERS,
    Row,
    Table,
    kept_path,
    problem_text,
    read_winners,
    save_winners,
)
from kernelpick.tuning.dataset import Dataset, digest, from_records
from kernelpick.variants.errors import InputError, KernelpickError

LEAST_PROBLEMS = 8


class TuneResult(NamedTuple):
    """What `tune` did for one kernel on one kind of GPU."""

    kernel: str
    device: str
    problems: int
    new: int
    model: str  # installed, kept (the old one), none or failed
    summary: str


class _Series:
    """All the timings of one kernel's source on one kind of GPU."""

    def __init__(self, folder: Path, stem: str) -> None:
        self.timings, self.stem = folder / stored.TIMINGS, stem
        self.winners = folder / WINNERS / f"{stem}.json"
        self.place = folder / stem.partition(".")[0]  # of the model of the source that was tuned last
        self.kept = folder / f"{stem}.{KEPT}"  # of this series' model, while another's is there
        self.fresh = self._join_parts()
        self.files: list[Path] = []
        self.reread()

    def reread(self) -> bool:
        """Whether timings were filed since the last look, as by another `tune`."""
        before, self.files = self.files, sorted(self.timings.glob(f"{self.stem}.*{stored.FILED}"))
        self.digest = digest(file.name for file in self.files)
        for name in ("records", "dataset"):
            vars(self).pop(name, None)
        return self.files != before

    @cached_property
    def records(self) -> list[Record]:
        return [record for file in self.files for record in stored.read_records(file)]

    @cached_property
    def dataset(self) -> Dataset:
        return from_records(self.records, self.files)

    def result(self, model: str, summary: str) -> TuneResult:
        origin, timed = self.dataset.origin, len(np.unique(self.dataset.timings.problem))
        new = len({problem_text(record.problem) for record in self.fresh})
        return TuneResult(origin["engine"], origin["device"], timed, new, model, summary)

    def has_place(self) -> bool:
        """Whether no other series' model is installed."""
        origin = _origin(self.place)
        return not origin or kept_path(self.place, origin).name == self.kept.name

    def is_due(self, *, force: bool) -> bool:
        own = self.place if self.has_place() else self.kept
        refused = force and _origin(own).get("records") != self.digest
        return refused or read_winners(self.winners).timings != self.digest

    def write_winners(self, *, settled: bool) -> None:
        """The file names its timings only once `settled`, so that an interrupted fit is tried again."""
        timings, texts = self.dataset.timings, sorted({problem_text(each.problem) for each in self.records})
        runs = {texts[timings.problem[rows[0]]]: rows for rows in timings.by_problem()}
        by_key: dict[str, dict[str, Rows]] = defaultdict(dict)
        for record in self.records:
            if (text := problem_text(record.problem)) in runs:
                by_key[record.key][text] = runs[text]
        variants: Sequence[Row] = timings.records("kernel")
        problems = {text: variants[_best(timings, [rows])] for text, rows in runs.items()}
        keys = {key: variants[_best(timings, [*own.values()])] for key, own in by_key.items()}
        save_winners(self.winners, Table("tuned", problems, keys, timings=self.digest if settled else None))

    def _join_parts(self) -> list[Record]:
        """Join the processes' files into one. It is named by its content and never changes, so it merges."""
        with file_lock(self.timings):
            files = sorted(self.timings.glob(f"{self.stem}.*{stored.UNFILED}"))
            parts = {file: found for file in files if (found := stored.read_records(file))}
            batches: dict[str, list[Record]] = defaultdict(list)
            for record in (record for found in parts.values() for record in found):
                batches[problem_text(record.origin)].append(record)
            if text := "".join(map(stored.encode, batches.values())):
                replace_file(self.timings / f"{self.stem}.{digest([text])}{stored.FILED}", text)
            for file in parts:
                file.unlink()
        return [record for batch in batches.values() for record in batch]


def finish(models: Path, *, force: bool = False) -> list[TuneResult]:
    """Bring the folder's winners and models up to date. Kernels with nothing new are left out."""
    due = [series for series in _all_series(models) if series.is_due(force=force)]
    results: dict[_Series, TuneResult] = {}
    while due:
        results |= _update(due, force)
        # What was just written may have replaced the work of another `tune`, which had more timings.
        due = [series for series in due if series.reread()]
    return sorted(results.values())


def _update(due: Sequence[_Series], force: bool) -> dict[_Series, TuneResult]:
    results, to_fit = {}, {}
    for series in due:
        if not (series.records and len(series.dataset.timings.time)):
            continue
        obstacle = _obstacle(series)
        series.write_winners(settled=obstacle is not None)
        if obstacle:
            results[series] = series.result("none", f"kept the exact winners only, as {obstacle}")
        elif series.place not in to_fit and (series.fresh or series.has_place()):
            to_fit[series.place] = series
        else:
            to_fit[series.kept] = series
    for (model, summary), series in zip(_fit_all(to_fit, force), to_fit.values(), strict=True):
        series.write_winners(settled=model != "failed")
        results[series] = series.result(model, summary)
    return results


def _origin(model: Path) -> Mapping[str, str]:
    with suppress(InputError):
        return load_model(model).origin
    return {}


def _all_series(models: Path) -> list[_Series]:
    """Series with new timings come first, since only one of a kernel's series takes its model's place."""
    files = models.glob(f"*/{stored.TIMINGS}/[!.]*.*.*.*.*")
    stems = {(file.parent.parent, ".".join(file.name.split(".")[:3])) for file in files}
    return sorted((_Series(*each) for each in sorted(stems)), key=lambda series: not series.fresh)


def _obstacle(series: _Series) -> str | None:
    """Why these timings should not become the kernel's model."""
    compared = len(series.dataset.timings.compared())
    if not compared:
        return "only one config ran on each problem"
    if compared < LEAST_PROBLEMS:
        return f"a model needs {LEAST_PROBLEMS} problems with a choice of configs; tune on more shapes"
    ours, theirs = series.dataset.origin, _origin(series.place)
    if theirs and theirs.get("device") != INTERPRETER == ours["device"]:
        return "the interpreter's timings never replace a GPU's model"
    return None


def _fit_all(wanted: Mapping[Path, _Series], force: bool) -> Iterator[tuple[str, str]]:
    jobs = [each.dataset for each in wanted.values()], [*wanted]
    if (workers := min(len(wanted), len(usable_cores()))) < 2:
        yield from map(partial(_install, force=force), *jobs)
        return
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(workers, context, exit_with_parent, (os.getpid(),)) as pool:
        yield from pool.map(partial(_install, force=force), *jobs)


def _install(dataset: Dataset, destination: Path, force: bool) -> tuple[str, str]:
    """Returns the `model` and `summary` of a TuneResult."""
    from kernelpick.tuning.install import install

    try:
        verdict = install(dataset, destination, kept_path(destination, dataset.origin), force=force)
    except (KernelpickError, OSError) as error:
        return "failed", f"kept the exact winners, and could not install a model: {error}"
    if verdict.replaced:
        return "installed", "installed a model"
    return "kept", f"kept the old model, as the new one is {verdict.summary}; --force replaces it"


def _best(timings: Timings, problems: Sequence[Rows]) -> int:
    """Of the variants that ran on the most of these problems, the one with the least mean slowdown."""
    rows = np.concatenate(problems)
    variant, slowdown = timings.variant[rows], -np.log(timings.efficiency[rows])
    return int(np.lexsort([np.bincount(variant, slowdown), -np.bincount(variant)])[0])
