"""Checking the descriptors of one folder against each other."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from uuid import UUID

from kernelpick.validation.heuristics import check_heuristics
from kernelpick.validation.launches import check_kernels, check_sources
from kernelpick.validation.report import Report, Summary
from kernelpick.validation.spaces import check_spaces
from kernelpick.variants.descriptors.bare import UNWIRED, bare_engine
from kernelpick.variants.descriptors.build import Builder, as_id
from kernelpick.variants.descriptors.files import Finding, Place
from kernelpick.variants.descriptors.folder import Folder, is_bare
from kernelpick.variants.descriptors.parts import Descriptor
from kernelpick.variants.descriptors.schema import Kdp, Kmd, Udd, Ued, Ukd, Umd

_UNREACHED: Mapping[type[Descriptor], str] = {
    Ukd: "no pack lists this kernel; add its id to a pack's 'kernelDescriptors'",
    Umd: "no pack uses this matcher; add its id to a pack's 'matchers'",
    Udd: "no pack uses this dispatch; make its id a pack's 'dispatch'",
    Kmd: "no engine uses these fields; make this id an engine's 'metadata'",
}


def check_file(file: Path) -> Report:
    """A descriptor with no engine near it can be checked only for its shape."""
    findings: list[Finding] = []
    check_heuristics(Folder(file.parent, findings, [file]))
    return Report(1, [], findings)


def check_folder(root: Path) -> Report:
    findings: list[Finding] = []
    folder = Folder(root, findings)
    place, summaries = Place(root, "", findings), []
    if is_bare(folder.types):
        _check_bare(folder, place)
    else:
        summaries = _check_engines(folder)
    if folder.faulty_types:
        check_sources(folder)
        place.report("a file that cannot be read may hide other faults; mend it, and validate again", "note")
    return Report(folder.types.total(), summaries, findings)


def _check_engines(folder: Folder) -> list[Summary]:
    _check_references(folder)
    check_heuristics(folder)
    summaries, names = [], dict[str, Place]()
    for found in folder.all(Ued):
        if (first := names.setdefault(found.descriptor.name, found.place)) is not found.place:
            (found.place / "name").report(f"{first} has the same name; give one another")
        builder = Builder(folder, found)
        if engine := builder.engine():
            check_kernels(engine, builder.places, found.place)
            variants = check_spaces(engine, builder.places, distinct=not found.descriptor.slots)
            sizes = len(engine.packs), len(engine.templates), variants
            summaries.append(Summary(engine.name, folder.root, *sizes, runnable=not engine.signature.refusal))
    return summaries


def _check_bare(folder: Folder, place: Place) -> None:
    place.report(f"this holds {UNWIRED}", "note")
    places: dict[object, Place] = {}
    if engine := bare_engine(folder, places):
        check_kernels(engine, places, place)
        check_spaces(engine, places, distinct=True)


def _check_references(folder: Folder) -> None:
    """Apart from building, so that a pack is checked though its engine be faulty."""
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
        if engine.descriptor.metadata:
            yield Kmd, engine.descriptor.metadata, engine.place / "metadata"
        for index, slot in enumerate(engine.descriptor.slots or ()):
            if isinstance(slot, dict) and (wanted := as_id(slot.get("metadata"))):
                yield Kmd, wanted, engine.place / "slots" / index / "metadata"
    for pack in folder.all(Kdp):
        kdp, place = pack.descriptor, pack.place
        yield Ued, kdp.engine, place / "engine"
        yield Udd, kdp.dispatch, place / "dispatch"
        for index, matcher in enumerate(kdp.matchers):
            yield Umd, matcher, place / "matchers" / index
        for index, entry in enumerate(kdp.kernelDescriptors):
            if wanted := as_id(entry):
                yield Ukd, wanted, place / "kernelDescriptors" / index
