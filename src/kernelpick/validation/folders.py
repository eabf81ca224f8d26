"""Grouping descriptors by engine, checking each group's references and heuristics, and reporting faults."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple
from uuid import UUID

from kernelpick.heuristics.storage import INDEX, features_hash, load_model, role_id
from kernelpick.validation.functions import Checked, check_functions
from kernelpick.validation.templates import check_kernels, check_sources, check_spaces
from kernelpick.variants.descriptors.build import UNWIRED, EngineBuilder, as_id, bare_engine, is_own_model
from kernelpick.variants.descriptors.files import Finding, Kind, Place
from kernelpick.variants.descriptors.folder import Folder, Found, descriptor_files, is_bare, type_of
from kernelpick.variants.descriptors.hipdnn.schema import Slot, Uhd, describe, named_heuristics
from kernelpick.variants.descriptors.schema import Kdp, Kmd, Udd, Ued, Ukd, Umd
from kernelpick.variants.descriptors.schema_base import Descriptor, check
from kernelpick.variants.errors import InputError
from kernelpick.variants.expr import parse

_MOST_LEVELS = 3  # between a pack's folder and its engine's
_UNREACHED: Mapping[type[Descriptor], str] = {
    Ukd: "no pack lists this kernel; add its id to a pack's 'kernelDescriptors'",
    Umd: "no pack uses this matcher; add its id to a pack's 'matchers'",
    Udd: "no pack uses this dispatch; make its id a pack's 'dispatch'",
    Kmd: "no engine uses these fields; make this id an engine's 'metadata'",
}


class Summary(NamedTuple):
    """The size of one engine, and whether it can run without hipDNN."""

    name: str
    folder: Path
    packs: int
    templates: int
    variants: int | None  # None if there are too many to list
    runnable: bool


@dataclass
class Report:
    """The engines that were checked, and all the findings."""

    files: int = 0
    engines: list[Summary] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    functions: list[Checked] = field(default_factory=list)

    def __add__(self, other: "Report") -> "Report":
        return Report(*(getattr(self, each.name) + getattr(other, each.name) for each in fields(self)))

    def of_kind(self, kind: Kind) -> list[Finding]:
        """The distinct findings of this kind, sorted by file."""
        return sorted(
            dict.fromkeys(each for each in self.findings if each.kind == kind), key=lambda each: each.file
        )

    def to_json(self) -> dict[str, Any]:
        def listed(kind: Kind) -> list[dict[str, str]]:
            return [
                {"file": str(each.file), "path": each.path, "message": each.message}
                for each in self.of_kind(kind)
            ]

        return {
            "valid": not self.of_kind("fault"),
            "files": self.files,
            "engines": [{**each._asdict(), "folder": str(each.folder)} for each in self.engines],
            "functions": [each._asdict() for each in self.functions],
            "faults": listed("fault"),
            "not_runnable": listed("needs_hipdnn"),
            "notes": listed("note"),
        }


def validate(path: Path) -> Report:
    """Check the descriptors and the function templates of a file or a folder."""
    checked, findings = check_functions(path)
    functions = Report(findings=findings, functions=checked)
    if (checked or findings) and not (path.is_dir() and any(descriptor_files(path))):
        return functions
    return _check_descriptors(path) + functions


def _check_descriptors(path: Path) -> Report:
    """Check a folder of any number of engines. A file or a pack's subfolder is checked with its engine."""
    if not path.is_dir():
        if type_of(path) is None:
            raise InputError(f"{path} is not a descriptor; the name of one is like NAME.ukd.json")
        if engine := _engine_above(path) or _bare_folder(path):
            return _check_folder(engine)
        report = Report(files=1)  # with no engine near it, it is checked against its schema
        _check_heuristics(Folder(path.parent, report.findings, [path]))
        return report
    files = list(descriptor_files(path))
    if not files:
        raise InputError(f"{path} holds no descriptors; the name of one is like NAME.ukd.json")
    if not any(type_of(file) == "ued" for file in files):
        return _check_folder(_engine_above(path) or path)
    roots = list(_separate(path, files))
    apart = sum(map(_check_folder, roots), Report())
    if len(roots) > 1 and apart.of_kind("fault"):
        # hipDNN reads a tree as one, so its engines may share descriptors across folders.
        whole = _check_folder(path)
        if not (whole.of_kind("fault") or any(engine.runnable for engine in whole.engines)):
            return whole
    return apart


def _engine_above(path: Path) -> Path | None:
    parents = (path if len(path.parents) > _MOST_LEVELS else path.resolve()).parents[:_MOST_LEVELS]
    return next((each for each in parents if any(each.glob("*.ued.json"))), None)


def _bare_folder(file: Path) -> Path | None:
    if not any(file.parent.glob("*.kmd.json")):  # spares walking a folder that may be a whole home
        return None
    types = Counter(filter(None, map(type_of, descriptor_files(file.parent))))
    return file.parent if is_bare(types) else None


def _separate(root: Path, files: Sequence[Path]) -> Iterator[Path]:
    """Yield the folders to check separately: subfolders that each hold whole engines, or else the root."""
    below: dict[Path, list[Path]] = {}
    for file in files:
        below.setdefault(root / file.parts[len(root.parts)], []).append(file)
    types = [{type_of(file) for file in group} for group in below.values()]
    if all(each.is_dir() for each in below) and all("ued" in each or each == {"uhd"} for each in types):
        for folder, group in below.items():
            yield from _separate(folder, group)
    else:
        yield root


def _check_folder(root: Path) -> Report:
    findings: list[Finding] = []
    folder = Folder(root, findings)
    place, summaries = Place(root, "", findings), []
    if is_bare(folder.types):
        place.report(f"this holds {UNWIRED}", "note")
        if engine := bare_engine(folder):
            check_kernels(engine, folder.places, place)
            check_spaces(engine, folder.places, distinct=True)
    else:
        summaries = _check_engines(folder)
    if folder.faulty_types:
        check_sources(folder)
        place.report("a file that cannot be read may hide other faults; fix it, and validate again", "note")
    return Report(folder.types.total(), summaries, findings)


def _check_engines(folder: Folder) -> list[Summary]:
    _check_heuristics(folder)
    _check_references(folder)
    summaries, names = [], dict[str, Place]()
    for found in folder.all(Ued):
        if (first := names.setdefault(found.descriptor.name, found.place)) is not found.place:
            (found.place / "name").report(f"{first} has the same name; give one another")
        if engine := EngineBuilder(folder, found).engine():
            check_kernels(engine, folder.places, found.place)
            variants = check_spaces(engine, folder.places, distinct=not found.descriptor.slots)
            sizes = len(engine.packs), len(engine.templates), variants
            summaries.append(Summary(engine.name, folder.root, *sizes, runnable=not engine.signature.refusal))
    return summaries


def _check_references(folder: Folder) -> None:
    """Check ids without building, so that a pack is checked even if its engine is faulty."""
    reached = set()
    for schema, wanted, asker in _references(folder):
        folder.get(schema, wanted, asker)
        reached.add((schema, wanted))
    for schema, message in _UNREACHED.items():
        for found in folder.all(schema):
            own = found.descriptor.id
            if (schema, own) not in reached and own not in folder.asked_by_faulty_files:
                (found.place / "id").report(f"{message}, or remove the file")


def _references(folder: Folder) -> Iterator[tuple[type[Descriptor], UUID, Place]]:
    for engine in folder.all(Ued):
        ued, place = engine.descriptor, engine.place
        if ued.metadata:
            yield Kmd, ued.metadata, place / "metadata"
        heuristics = list(named_heuristics(ued, place))
        for index, slot in enumerate(ued.slots or ()):
            here = place / "slots" / index
            if isinstance(slot, dict) and (wanted := as_id(slot.get("metadata"))):
                yield Kmd, wanted, here / "metadata"
            if checked := check(Slot, slot, here):
                heuristics += named_heuristics(checked, here)
        for heuristic, asker in heuristics:
            # An engine may name kernelpick's own heuristics before a sweep has made them.
            role, _, arch = asker.path.partition(".")
            if str(heuristic) != role_id(str(ued.id), role, arch):
                yield Uhd, heuristic, asker
    for pack in folder.all(Kdp):
        kdp, place = pack.descriptor, pack.place
        yield Ued, kdp.engine, place / "engine"
        yield Udd, kdp.dispatch, place / "dispatch"
        for index, matcher in enumerate(kdp.matchers):
            yield Umd, matcher, place / "matchers" / index
        for index, entry in enumerate(kdp.kernelDescriptors):
            if wanted := as_id(entry):
                yield Ukd, wanted, place / "kernelDescriptors" / index


def _check_heuristics(folder: Folder) -> None:
    for place in folder.heuristics:
        if uhd := folder.read(Uhd, place):
            _check_features(uhd, place)
            _check_training(uhd, place, folder)
            if is_own_model(place.file.parent):
                with place._replace(file=place.file.with_name(INDEX)).blamed():
                    load_model(place.file.parent)
            else:
                _check_artifact(uhd, place)
                (place / "adapter").report(describe(uhd), "needs_hipdnn")


def _check_features(uhd: Uhd, place: Place) -> None:
    if uhd.features_signature is None:
        return
    for index, feature in enumerate(uhd.features_signature):
        with (place / "features_signature" / index).blamed():
            parse(feature, infix=False)
    if uhd.features_hash != (actual := features_hash(uhd.features_signature, uhd.categorical_encoding)):
        (place / "features_hash").report(
            f"the features hash to {actual}, so they are not those that the model was trained on; "
            "restore them, or train it again"
        )


def _check_artifact(uhd: Uhd, place: Place) -> None:
    if body := uhd.tree_data or uhd.table:
        home = place.file.parent.resolve()
        if not Path(os.path.realpath(home / body.artifact.replace("\0", ""))).is_relative_to(home):
            message = f"{body.artifact!r} lies outside this file's folder; move it there"
            (place / uhd.adapter / "artifact").report(message)


def _check_training(uhd: Uhd, place: Place, folder: Folder) -> None:
    against = uhd.trained_against
    if against is None:
        return
    revised: list[Found[Any]] = [*folder.all(Ued), *folder.all(Kmd), *folder.all(Umd)]
    current = {each.descriptor.id: each.descriptor for each in revised}
    for then in filter(None, [against.ued, against.kmd, *against.kmds, *against.umd]):
        if now := current.get(then.id):
            (major, minor), (new_major, new_minor) = (
                map(int, each.revision.split(".")) for each in (then, now)
            )
            if major != new_major or minor > new_minor:
                message = (
                    f"stale: it was trained on revision {then.revision} of {now.name!r}, not {now.revision}"
                )
                (place / "trained_against").report(message, "note")
