"""Wiring a folder's descriptors into an engine."""

import os
from collections.abc import Mapping
from pathlib import Path
from uuid import UUID

from kernelpick.variants.descriptors.declarations import build_fields, build_signature
from kernelpick.variants.descriptors.files import Folder, Found, Place, validate
from kernelpick.variants.descriptors.launches import build_dispatch
from kernelpick.variants.descriptors.schema import Kdp, KernelSource, Kmd, Udd, Ued, Ukd, Umd
from kernelpick.variants.descriptors.scope import CONTEXT, Scope
from kernelpick.variants.engine import EngineSpec, Pack
from kernelpick.variants.errors import InputError
from kernelpick.variants.fields import Field
from kernelpick.variants.matcher import ExprMatcher
from kernelpick.variants.template import Source, Template, resolve_space


def load_engine(root: Path) -> EngineSpec:
    """The engine that the descriptors under `root` define. The first fault raises an InputError."""
    folder = Folder(root)
    engines = folder.all(Ued)
    if len(engines) != 1:
        names = ", ".join(str(found.place.file) for found in engines) or "none"
        raise InputError(f"{root} must hold exactly one engine (*.ued.json); it has {names}")
    return _Builder(folder, engines[0]).engine()


class _Builder:
    def __init__(self, folder: Folder, ued: Found[Ued]) -> None:
        self.folder = folder
        self.root = folder.root.resolve()
        self.ued = ued
        kmd = folder.get(Kmd, ued.descriptor.metadata, ued.place / "metadata")
        self.fields: Mapping[str, Field] = build_fields(kmd.descriptor.fields, kmd.place / "fields")
        self.signature = build_signature(ued)
        self.constraint_scope = Scope(CONTEXT).with_prefix("kernel", self.fields)
        self.graph_scope = (
            Scope(CONTEXT).with_prefix("problem", self.signature.symbols).with_tensors(self.signature.tensors)
        )
        self.kernel_scope = self.graph_scope.with_prefix("kernel", self.fields)
        self.template_places: dict[UUID, Place] = {}
        self.paths: dict[tuple[Path, str], Path] = {}

    def engine(self) -> EngineSpec:
        ued, place = self.ued.descriptor, self.ued.place
        packs = tuple(map(self.pack, self.folder.all(Kdp)))
        if not packs:
            raise place.fault("the engine has no pack; add a *.kdp.json whose 'engine' is this id")
        host = self.path(ued.host, place / "host") if ued.host else None
        return EngineSpec(ued.id, ued.name, self.fields, self.signature, packs, self.root, host)

    def pack(self, found: Found[Kdp]) -> Pack:
        kdp, place = found.descriptor, found.place
        self.folder.get(Ued, kdp.engine, place / "engine")
        udd = self.folder.get(Udd, kdp.dispatch, place / "dispatch")
        dispatch = build_dispatch(udd, self.signature.tensors, self.kernel_scope)
        matchers = [
            self.matcher(self.folder.get(Umd, wanted, place / "matchers" / index))
            for index, wanted in enumerate(kdp.matchers)
        ]
        templates = []
        for index, entry in enumerate(kdp.kernelDescriptors):
            here = place / "kernelDescriptors" / index
            ukd = self.folder.get(Ukd, entry, here) if isinstance(entry, str) else validate(Ukd, entry, here)
            first = self.template_places.setdefault(ukd.descriptor.id, here)
            if first != here:
                raise here.fault(f"{first.file} ({first.path}) already lists the kernel {ukd.descriptor.id}")
            templates.append(self.template(ukd, kdp, [launch.name for launch in dispatch.launches]))
        precedence = self.graph_scope.read(kdp.precedence, place / "precedence")
        return Pack(kdp.name, tuple(templates), tuple(matchers), dispatch, kdp.runs, precedence)

    def matcher(self, found: Found[Umd]) -> ExprMatcher:
        umd = found.descriptor
        scope = self.graph_scope if umd.scope == "graph" else self.kernel_scope
        return ExprMatcher(umd.name, scope.read(umd.criteria, found.place / "criteria"))

    def template(self, found: Found[Ukd], kdp: Kdp, launches: list[str]) -> Template:
        ukd, place = found.descriptor, found.place
        if kdp.arch and not set(ukd.arch) <= set(kdp.arch):
            raise (place / "arch").fault(f"must lie within its pack's: {', '.join(kdp.arch)}")
        sources: dict[str | None, Source] = {}
        if ukd.kernel_source:
            sources[None] = self.source(ukd.kernel_source, place / "kernel_source")
        elif ukd.sources:
            if set(ukd.sources) != set(launches):
                raise (place / "sources").fault(f"must name the dispatch's launches: {', '.join(launches)}")
            sources = {
                name: self.source(each, place / "sources" / name) for name, each in ukd.sources.items()
            }
        with place.blamed():
            blocks, expands = resolve_space(
                self.fields, ukd.metadata, ukd.enum, ukd.grid_variants, ukd.fields
            )
        constraints = tuple(
            self.constraint_scope.read(source, place / "constraints" / index)
            for index, source in enumerate(ukd.constraints)
        )
        arch = tuple(ukd.arch or kdp.arch)
        return Template(
            ukd.id, ukd.name, self.fields, blocks, sources, expands, constraints, ukd.priority, arch
        )

    def source(self, entry: KernelSource, place: Place) -> Source:
        return Source(entry.kind, self.root, self.path(entry.source, place / "source"), entry.entry)

    def path(self, relative: str, place: Place) -> Path:
        """A path given relative to a descriptor, which may not leave the engine's folder."""
        key = (place.file, relative)
        if key not in self.paths:
            path = Path(os.path.realpath(place.file.parent / relative.replace("\0", "")))
            if not path.is_relative_to(self.root):
                raise place.fault(f"{relative!r} lies outside {self.folder.root}; move it into that folder")
            self.paths[key] = path
        return self.paths[key]
