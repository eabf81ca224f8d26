"""Keeping imported configs to the problems that their files cover.

A project may publish a config only for the sizes where it is right, such as a BLOCK_SIZE_K that is wider
than the kernel's scales allow unless K is small. Elsewhere it must be checked against others first.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from kernelpick.heuristics.model import Model
from kernelpick.runtime.winners import Ranges, Row, Table, imported_file, read_winners
from kernelpick.variants.catalog import PythonMatcher
from kernelpick.variants.engine import EngineSpec
from kernelpick.variants.template import Variant

RULE = (
    "an imported config serves only the GPU and sizes that its file covers, until a sweep or a first call "
    "compares its result with others' (or add a config of your own, or pin one)"
)


class ImportedConfigs:
    """The entries of an engine's `grid_variants` that were imported, and the files that hold each."""

    def __init__(self, spec: EngineSpec, arch: str, tables: Iterable[Table], models: Iterable[Model]) -> None:
        own = [file for table in tables for file in table.ranges]
        foreign: list[Ranges] = []
        checked: list[Row] = []
        for model in models:
            if "imported" in model.origin:
                own += _files_of(model)
            else:
                checked += model.shortlist
        path = imported_file(spec.name, arch)
        with suppress(OSError):
            for other in set(path.parent.glob("*.imported.json")) - {path}:
                foreign += read_winners(other).ranges
        self._files = [(file, _listed(spec, (row for *_, row in file.winners))) for file in own]
        self._held = _listed(spec, (row for file in foreign for *_, row in file.winners))
        self._held.update(*(variants for _, variants in self._files))
        if self._held:
            self._held -= _listed(spec, checked)

    def __bool__(self) -> bool:
        return bool(self._held)

    def rule(self, values: Row, every_batch: bool) -> PythonMatcher:
        """Refuses those that no file gives for this problem or, if asked, for every batch size of it."""
        held = set(self._held)
        for file, variants in self._files:
            edges = [0, *(most + 1 for _, most, _ in file.winners if most is not None)]
            batches = edges if every_batch else [values.get(file.batch)]
            if file.sizes.items() <= values.items() and all(map(file.at, batches)):
                held -= variants
        return PythonMatcher(RULE, lambda variant: variant not in held)


def _listed(spec: EngineSpec, rows: Iterable[Row]) -> set[Variant]:
    """The variants that are a whole entry of their template. Those that enums make are the author's own."""
    distinct = {frozenset(row.items()): row for row in rows}
    found = filter(None, (spec.find(row, {}) for row in distinct.values()))
    return {
        each
        for each in found
        if {name: (value,) for name, value in each.metadata.items()} in each.template.blocks
    }


def _files_of(model: Model) -> Iterator[Ranges]:
    """Release 0.1 stored an import as a model, with one feature for each file.

    A feature is `winner == (sizes match ? (span ? place : span ? place : ... -1) : -1) ? 1 : 0`.
    """
    features: Iterable[Any] = model.ranker.features
    for feature in features:
        same, cases, _ = feature.args[0].args[1].args
        sizes = {test.args[0].name.removeprefix("problem."): test.args[1].value for test in same.args[1:]}
        winners = []
        for span, place in zip(cases.args[:-1:2], cases.args[1::2], strict=True):
            least, batch, *most = span.args
            winners.append((least.value, most[0].value if most else None, model.shortlist[place.value]))
        yield Ranges(sizes, batch.name.removeprefix("problem."), winners)
