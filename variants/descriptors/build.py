"""Wiring a folder's descriptors into an engine."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from uuid import UUID

from kernelpick.variants.catalog import ExprMatcher
from kernelpick.variants.descriptors.files import Place
from kernelpick.variants.descriptors.folder import Folder, Found, is_bare
from kernelpick.variants.descriptors.parts import (
    build_dispatch,
    build_fields,
    build_signature,
    build_template,
    check_names,
    devices,
)
from kernelpick.variants.descriptors.schema import Kdp, Kmd, Udd, Ued, Ukd, Umd
from kernelpick.variants.descriptors.schema_base import check
from kernelpick.variants.descriptors.scope import CONTEXT, Scope
from kernelpick.variants.dispatch import ExprDispatch, OpaqueDispatch
from kernelpick.variants.engine import EngineSpec, Pack
from kernelpick.variants.errors import InputError, listing, suggest
from kernelpick.variants.expr import Lit, Ref, op
from kernelpick.variants.fields import Field
from kernelpick.variants.problem import Signature
from kernelpick.variants.template import TEMPLATE, Template

_OWN_FILES = ("model.json", "shortlist.json", "ranker.npz")
UNWIRED = (
    "only fields and templates, which can be expanded but not compiled or run; add a *.ued.json, a "
    "*.kdp.json and a *.udd.json, like those that `kernelpick new DIR` writes"
)


def load_engine(root: Path) -> EngineSpec:
    """The engine that the descriptors under a folder define. The first fault raises an InputError.

    Where a folder has several engines, `root` is the *.ued.json file of one.
    """
    chosen = root.name.endswith(".ued.json") and root.is_file()
    folder = Folder(root.parent if chosen else root)
    engines = [each for each in folder.all(Ued) if not chosen or each.place.file == root]
    if not engines:
        if bare := bare_engine(folder):
            return bare
        raise InputError(f"{root} holds no engine; it needs a *.ued.json file")
    if len(engines) > 1:
        paths = [each.place.file for each in engines]
        own_folders = len({path.parent for path in paths}) == len(paths)
        names = listing(path.parent if own_folders and path.parent != root else path for path in paths)
        raise InputError(f"{root} holds {len(engines)} engines; name one of {names}")
    for found in folder.all(Kdp):
        folder.get(Ued, found.descriptor.engine, found.place / "engine")
    engine = EngineBuilder(folder, engines[0]).engine()
    assert engine is not None
    return engine


class EngineBuilder:
    """Builds one engine. If the folder collects faults, it may be partial, and is only for checking."""

    def __init__(self, folder: Folder, found: Found[Ued]) -> None:
        self.folder, self.ued, self.place = folder, found.descriptor, found.place
        self._needs: list[str] = []  # of hipDNN's runtime, by the whole engine
        self._part_needs: list[str] = []  # and by some of its packs or kernels
        self._listed: dict[UUID, tuple[Place, Template, bool]] = {}  # where, and whether it runs here
        self._other_archs: dict[UUID, tuple[str, ...]] = {}
        self.signature, scope = build_signature(self.ued, self.place), Scope()
        if self.ued.graph_match is not None:
            from kernelpick.variants.descriptors.hipdnn.parts import bind

            here = self.place / "graph_match"
            self.signature, scope = bind(self.ued.graph_match, here, self.signature, self._need)
        scope = replace(scope, names=scope.names | CONTEXT)
        symbols = *self.signature.symbols, *self.signature.layout_symbols
        self._scope = scope.with_prefix("problem", symbols).with_tensors(self.signature.tensors)

    def engine(self) -> EngineSpec | None:
        ued, place, folder = self.ued, self.place, self.folder
        host = folder.path(ued.host, place / "host") if ued.host else None
        slots = dict(self._slots())
        if None in slots.values():
            return None
        fields = {name: field for each in slots.values() if each for name, field in each.items()}
        own = [found for found in folder.all(Kdp) if found.descriptor.engine == ued.id]
        if not own and "kdp" not in folder.faulty_types:
            place.report("the engine has no pack; add a *.kdp.json whose 'engine' is this id")
        packs = []
        for found in own:
            slot = found.descriptor.slot
            if (slot_fields := slots.get(slot)) is not None:
                packs.append(self._pack(found, slot_fields))
            else:
                hint = suggest(slot or "", filter(None, slots))
                (found.place / "slot").report(f"must name one of the engine's slots; {hint}")
        if ued.slots or self._other_archs:
            packs = [
                replace(pack, templates=tuple(self._widened(each, fields) for each in pack.templates))
                for pack in packs
            ]
        signature = self.signature
        if self._needs or not any(runs for *_, runs in self._listed.values()):
            needs = listing(dict.fromkeys([*self._needs, *self._part_needs]))
            refusal = f"{ued.name} is not runnable here, since it needs hipDNN's own runtime for {needs}"
            signature = replace(signature, refusal=refusal)
        heuristics: tuple[str, ...] = ()
        if theirs := [each for each in folder.heuristics if not is_own_model(each.file.parent)]:
            from kernelpick.variants.descriptors.hipdnn.schema import unused_heuristics

            heuristics = unused_heuristics(ued, place, theirs)
        kept = tuple(pack for pack in packs if pack.templates)
        return EngineSpec(ued.id, ued.name, fields, signature, kept, folder.real_root, host, heuristics)

    def _need(self, place: Place, what: str, needs: list[str] | None = None) -> None:
        place.report(what, "needs_hipdnn")
        (self._needs if needs is None else needs).append(what)

    def _slots(self) -> Iterator[tuple[str | None, dict[str, Field] | None]]:
        """Yield each slot's name and fields. An engine without slots has one, named None."""
        ued, place = self.ued, self.place
        if ued.metadata:
            yield None, self._fields(ued.metadata, ued.knobs, place)
            return
        from kernelpick.variants.descriptors.hipdnn.schema import Slot

        ued.require_minor(1, place / "slots")
        slots = [check(Slot, each, place / "slots" / index) for index, each in enumerate(ued.slots or ())]
        names = [slot.name if slot else str(index) for index, slot in enumerate(slots)]
        check_names(names, place / "slots", ["global"])
        self._need(place / "slots", f"the program of the slots {', '.join(names)}")
        for index, (name, slot) in enumerate(zip(names, slots, strict=True)):
            yield name, self._fields(slot.metadata, slot.knobs, place / "slots" / index) if slot else None

    def _fields(self, kmd_id: UUID, knobs: Sequence[str], place: Place) -> dict[str, Field] | None:
        kmd = self.folder.get(Kmd, kmd_id, place / "metadata")
        if kmd is None:
            return None
        fields = build_fields(kmd.descriptor.fields, kmd.place / "fields")
        for index, knob in enumerate(knobs):
            if knob not in fields:
                (place / "knobs" / index).report(f"{knob!r} is not a field; {suggest(knob, fields)}")
        return fields

    def _pack(self, found: Found[Kdp], fields: dict[str, Field]) -> Pack:
        kdp, place = found.descriptor, found.place
        if kdp.slot:
            kdp.require_minor(1, place / "slot")
        scope, needs = self._scope.with_prefix("kernel", fields), list[str]()
        matchers = self._matchers(kdp.matchers, place, scope, needs)
        dispatch, launches = self._dispatch(
            self.folder.get(Udd, kdp.dispatch, place / "dispatch"), scope, needs
        )
        arch, pack_runs = devices(kdp.arch, place / "arch"), not needs
        templates, runnable = [], []
        for ukd, here in self._kernels(kdp, place):
            named = ukd.descriptor.sources
            if named and launches and named.keys() != set(launches):
                (ukd.place / "sources").report(f"must name the dispatch's launches: {', '.join(launches)}")
            template = build_template(self.folder, ukd, fields, arch)
            own_needs = [source.needs for source in template.sources.values() if source.needs]
            needs += own_needs
            if self._is_new(template, here, runs := pack_runs and not own_needs):
                templates.append(template)
                runnable += [str(template.id)] if runs else []
        if needs:
            self._part_needs += needs
            rule = op("in", Ref(f"kernel.{TEMPLATE}"), tuple(runnable)) if runnable else Lit(False)
            matchers.insert(0, ExprMatcher(f"only hipDNN can run {listing(dict.fromkeys(needs))}", rule))
        precedence = self._scope.read(kdp.precedence, place / "precedence")
        return Pack(kdp.name, tuple(templates), tuple(matchers), dispatch, kdp.runs, precedence)

    def _matchers(
        self, ids: Sequence[UUID], place: Place, scope: Scope, needs: list[str]
    ) -> list[ExprMatcher]:
        matchers = []
        for index, wanted in enumerate(ids):
            umd = self.folder.get(Umd, wanted, place / "matchers" / index)
            if umd and umd.descriptor.match_symbol:
                self._need(
                    umd.place / "match_symbol", f"the C++ matcher {umd.descriptor.match_symbol}", needs
                )
            elif umd:
                matchers.append(_matcher(umd, self._scope if umd.descriptor.scope == "graph" else scope))
        return matchers

    def _dispatch(
        self, found: Found[Udd] | None, scope: Scope, needs: list[str]
    ) -> tuple[ExprDispatch | OpaqueDispatch, list[str]]:
        """The dispatch, and its launches' names if they are known."""
        if found is None:
            return OpaqueDispatch(), []
        udd, own = found.descriptor, [each.name for each in found.descriptor.intermediates]
        scope = scope.with_definitions(udd.definitions, found.place / "definitions", own)
        if udd.dispatch_symbol:
            self._need(found.place / "dispatch_symbol", f"the C++ dispatch {udd.dispatch_symbol}", needs)
            return OpaqueDispatch(), []
        if udd.launches:
            dispatch = build_dispatch(udd, found.place, self.signature.tensors, scope)
        else:
            from kernelpick.variants.descriptors.hipdnn.parts import build_declarative

            dispatch = build_declarative(udd, found.place, self.signature.tensors, scope)
        self.folder.places[dispatch] = found.place
        return dispatch, [launch.name for launch in dispatch.launches]

    def _kernels(self, kdp: Kdp, place: Place) -> Iterator[tuple[Found[Ukd], Place]]:
        """Each of a pack's kernels, and where the pack lists it."""
        for index, entry in enumerate(kdp.kernelDescriptors):
            here = place / "kernelDescriptors" / index
            if isinstance(entry, dict):
                if inline := check(Ukd, entry, here):
                    yield Found(inline, here), here
            elif (wanted := as_id(entry)) is None:
                here.report(f"must be a kernel descriptor, or the UUID of one; found {entry!r:.80}")
            elif found := self.folder.get(Ukd, wanted, here, kdp.arch):
                yield found, here

    def _is_new(self, template: Template, place: Place, runs: bool) -> bool:
        """hipDNN's packager repeats a prebuilt kernel for each arch, under one id. It is one variant here."""
        first_place, first, first_runs = self._listed.setdefault(template.id, (place, template, runs))
        if first is template:
            return True
        covered = (*first.arch, *self._other_archs.get(template.id, ()))
        apart = first.arch and template.arch and set(covered).isdisjoint(template.arch)
        if apart and not (runs or first_runs):
            self._other_archs[template.id] = (*covered[len(first.arch) :], *template.arch)
        else:
            place.report(f"{first_place} already lists the kernel {template.id}; give one a new UUID")
        return False

    def _widened(self, template: Template, fields: dict[str, Field]) -> Template:
        """Add the archs of a template's copies, and nulls for the fields of other slots."""
        own = {
            name: template.fields.get(name) or Field(name, field.type, has_default=True, nullable=True)
            for name, field in fields.items()
        }
        blocks = tuple({name: block.get(name, (None,)) for name in own} for block in template.blocks)
        arch = (*template.arch, *self._other_archs.get(template.id, ()))
        widened = replace(template, fields=own, blocks=blocks, arch=arch)
        self.folder.places[widened] = self.folder.places[template]
        return widened


def is_own_model(folder: Path) -> bool:
    """Whether the heuristics here are those of a model that kernelpick fitted, even a damaged one."""
    return any((folder / name).exists() for name in _OWN_FILES)


def as_id(entry: object) -> UUID | None:
    try:
        return UUID(entry) if isinstance(entry, str) else None
    except ValueError:
        return None


def _matcher(found: Found[Umd], scope: Scope) -> ExprMatcher:
    place = found.place / "criteria"
    criteria = scope.read(found.descriptor.criteria, place)
    if isinstance(criteria, Lit) and not isinstance(criteria.value, bool):
        place.report(f"this is always {criteria}, and only true passes; write a comparison")
    return ExprMatcher(found.descriptor.name, criteria)


def bare_engine(folder: Folder) -> EngineSpec | None:
    """Build an engine that can only be expanded, from a folder of just a KMD and templates; or else None."""
    if not (is_bare(folder.types) and (kmds := folder.all(Kmd))):
        return None
    kmd, place = kmds[0].descriptor, kmds[0].place
    fields = build_fields(kmd.fields, place / "fields")
    templates = []
    for found in folder.all(Ukd):
        first = folder.get(Ukd, found.descriptor.id, found.place)
        if first and first is not found:
            (found.place / "id").report(f"{first.place.file} has the same id; give one a new UUID")
        else:
            templates.append(build_template(folder, found, fields))
    signature = Signature({}, {}, refusal=f"{folder.root} holds {UNWIRED}")
    pack = Pack(kmd.name, tuple(templates), (), OpaqueDispatch())
    return EngineSpec(kmd.id, "local:unwired", fields, signature, (pack,), folder.real_root)
