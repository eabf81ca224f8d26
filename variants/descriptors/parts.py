"""Building an engine's parts from their descriptors: fields, signature, templates and dispatch."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from kernelpick.variants.descriptors.files import Place
from kernelpick.variants.descriptors.folder import Folder, Found
from kernelpick.variants.descriptors.schema import (
    FieldEntry,
    IntermediateEntry,
    KernelSource,
    LaunchEntry,
    TensorDescriptorEntry,
    TensorEntry,
    Udd,
    Ued,
    Ukd,
)
from kernelpick.variants.descriptors.schema_base import check
from kernelpick.variants.descriptors.scope import CONTEXT, Scope
from kernelpick.variants.dispatch import ExprDispatch, LaunchFormula, TensorDescriptorFormula, Work
from kernelpick.variants.dtypes import DTYPES, dtype_name
from kernelpick.variants.errors import InputError, suggest
from kernelpick.variants.expr import Expr, Lit, Ref
from kernelpick.variants.fields import Field
from kernelpick.variants.problem import Signature, TensorSpec
from kernelpick.variants.template import TEMPLATE, Source, Template, resolve_space

NAMESPACES = ("kernel", "problem", "device", "compiler", "compiled")
# Of the calls that take a problem.
KEYWORDS = ("target", "variant", "knobs", "ranker", "workspace", "max_workspace", "batch_invariant")
COMPILED_KINDS = ("triton", "gluon", "flydsl")
# LLVM's generic targets, which a descriptor's `arch` may name.
_GENERIC = {
    "gfx9-generic": "gfx900 gfx902 gfx904 gfx906 gfx909 gfx90c",
    "gfx9-4-generic": "gfx942 gfx950",
    "gfx10-1-generic": "gfx1010 gfx1011 gfx1012 gfx1013",
    "gfx10-3-generic": "gfx1030 gfx1031 gfx1032 gfx1033 gfx1034 gfx1035 gfx1036",
    "gfx11-generic": "gfx1100 gfx1101 gfx1102 gfx1103 gfx1150 gfx1151 gfx1152 gfx1153",
    "gfx12-generic": "gfx1200 gfx1201",
}


def check_names(names: Iterable[str], place: Place, taken: Iterable[str] = (), key: str = "name") -> None:
    seen = set(taken)
    for index, name in enumerate(names):
        if name in seen:
            (place / index / key).report(f"the name {name!r} is already in use; choose another")
        seen.add(name)


def build_fields(entries: Sequence[FieldEntry], place: Place) -> dict[str, Field]:
    check_names((entry.name for entry in entries), place, [TEMPLATE])
    fields = {}
    for index, entry in enumerate(entries):
        traits = entry.model_dump(include={"nullable", "minimum", "changes_sum_order", "batch", "ranked"})
        field = Field(entry.name, entry.type, **traits)
        members = []
        for position, value in enumerate(entry.enum or ()):
            try:
                members.append(field.normalise(value))
            except InputError as error:
                (place / index / "enum" / position).report(str(error))
                if isinstance(value, float) and value.is_integer():
                    members.append(int(value))  # so that the places that rightly say 4 are not blamed for 4.0
        field = replace(field, enum=tuple(dict.fromkeys(members)) or None)
        if "default_value" in entry.model_fields_set:
            field = replace(field, has_default=True)
            with (place / index / "default_value").blamed():
                field = replace(field, default=field.normalise(entry.default_value))
        fields[entry.name] = field
    return fields


def build_signature(ued: Ued, place: Place) -> Signature:
    symbols = {
        # An integer is a size, unless it is given another minimum.
        name: replace(symbol, minimum=0) if symbol.type == "int" and symbol.minimum is None else symbol
        for name, symbol in build_fields(ued.problem, place / "problem").items()
    }
    check_names(symbols, place / "problem", KEYWORDS)
    check_names((entry.name for entry in ued.tensors), place / "tensors", [*symbols, *NAMESPACES, *KEYWORDS])
    scope = Scope().with_prefix("problem", symbols)
    tensors = {}
    for index, entry in enumerate(ued.tensors):
        tensors[entry.name] = replace(
            build_tensor(entry, scope, place / "tensors" / index),
            written=entry.access != "read",
            read=entry.access != "write",
            optional=entry.optional,
        )
        if entry.optional:
            symbols[entry.name] = Field(entry.name, "bool", default=False, has_default=True)
    signature, held_for = Signature(symbols, tensors), {}
    for name, value in ued.held_for.items():
        with (place / "held_for" / name).blamed():
            held_for[f"problem.{name}"] = signature.symbol(name).normalise(value)
    return replace(signature, held_for=held_for)


def build_tensor(entry: TensorEntry | IntermediateEntry, scope: Scope, place: Place) -> TensorSpec:
    shape = scope.read_each(entry.shape, place / "shape")
    named = dtype_name(entry.dtype)
    dtype = Lit(named) if named in DTYPES else scope.read(entry.dtype, place / "dtype")
    return TensorSpec(entry.name, shape, dtype)


def build_template(
    folder: Folder, found: Found[Ukd], fields: Mapping[str, Field], pack_arch: tuple[str, ...] = ()
) -> Template:
    ukd, place = found.descriptor, found.place

    def report(path: str, message: str) -> None:
        (place / path).report(message)

    arch = devices(ukd.arch, place / "arch") or pack_arch
    if pack_arch and not set(arch) <= set(pack_arch):
        report("arch", f"must lie within its pack's: {', '.join(pack_arch)}")
    sources = build_sources(folder, ukd, place)
    blocks, expands = resolve_space(fields, ukd.metadata, ukd.enum, ukd.grid_variants, ukd.fields, report)
    constraints = _constraint_scope(*fields).read_each(ukd.constraints, place / "constraints")
    template = Template(ukd.id, ukd.name, fields, blocks, sources, expands, constraints, ukd.priority, arch)
    folder.places[template] = place
    return template


@lru_cache  # a pack may have ten thousand templates
def _constraint_scope(*fields: str) -> Scope:
    return Scope(CONTEXT).with_prefix("kernel", fields)


def build_sources(folder: Folder, ukd: Ukd, place: Place) -> dict[str | None, Source]:
    """A kernel's sources, by launch name."""
    entries: dict[str | None, tuple[Any, Place]] = {None: (ukd.kernel_source, place / "kernel_source")}
    if ukd.sources:
        ukd.require_minor(1, place / "sources")
        entries = {name: (each, place / "sources" / name) for name, each in ukd.sources.items()}
    sources = {}
    for name, (entry, here) in entries.items():
        if source := _source(folder, ukd, entry, here):
            sources[name], folder.places[source] = source, here
    return sources


def _source(folder: Folder, ukd: Ukd, data: dict[str, Any], place: Place) -> Source | None:
    kind = data.get("kind")
    if kind in COMPILED_KINDS or not isinstance(kind, str):
        entry = check(KernelSource, data, place)
        path = entry and folder.path(entry.source, place / "source")
        if not (entry and path):
            return None
        gluon = entry.kind == "gluon"
        return Source("triton" if gluon else entry.kind, folder.real_root, path, entry.entry, gluon=gluon)
    from kernelpick.variants.descriptors.hipdnn.schema import SOURCES, source_schema

    if kind not in SOURCES:
        (place / "kind").report(f"unknown kind {kind!r}; {suggest(kind, [*COMPILED_KINDS, *SOURCES])}")
        return None
    if check(source_schema(kind), data, place) is None:
        return None
    theirs = SOURCES[kind]
    if data.get("identity"):
        ukd.require_minor(2, place / "identity")
    file, symbol = data[theirs.file_key], data[theirs.entry_key]
    needs = f"{theirs.what} {file} ({symbol})"
    place.report(needs, "needs_hipdnn")
    # Where the other kinds' files are is for hipDNN's build to say.
    path = folder.path(file, place / theirs.file_key) if theirs.beside else place.file
    return Source(kind, folder.real_root, path, symbol, needs) if path else None


def devices(arch: Sequence[str], place: Place) -> tuple[str, ...]:
    """Expand a descriptor's `arch` list, which may name generic targets, into archs."""
    covered: dict[str, str] = {}
    for index, entry in enumerate(arch):
        if entry.endswith("-generic") and entry not in _GENERIC:
            (place / index).report(f"unknown generic target {entry!r}; {suggest(entry, _GENERIC)}")
        for device in _GENERIC.get(entry, entry).split():
            if covered.setdefault(device, entry) != entry:
                (place / index).report(f"{covered[device]} and {entry} both cover {device}; remove one")
    return tuple(covered)


def build_dispatch(udd: Udd, place: Place, tensors: Collection[str], scope: Scope) -> ExprDispatch:
    entries = udd.launches or []
    own = [entry.name for entry in udd.intermediates]
    check_names(own, place / "intermediates", [*tensors, *NAMESPACES])
    check_names((entry.name for entry in entries), place / "launches")
    intermediates = []
    for index, entry in enumerate(udd.intermediates):
        here = place / "intermediates" / index
        when = scope.read(entry.when, here / "when")
        intermediates.append(replace(build_tensor(entry, scope, here), when=when))
    names = _bindable_names(tensors, own, scope)
    launches = [
        replace(_launch(entry, {*tensors, *own}, scope, place / "launches" / index), names=names)
        for index, entry in enumerate(entries)
    ]
    return ExprDispatch(tuple(launches), tuple(intermediates))


def _bindable_names(
    tensors: Collection[str], intermediates: Collection[str], scope: Scope
) -> dict[str, dict[str, Expr | str]]:
    names = defaultdict[str, dict[str, Expr | str]](dict)
    for name in tensors:
        names[name]["the tensor"] = name
    for name in intermediates:
        names[name]["the intermediate"] = name
    for name, definition in scope.aliases.items():
        names[name]["the definition"] = definition
    for full in sorted(scope.names):
        owner, _, name = full.partition(".")
        # An optional tensor has a symbol of its own name, which says whether it is given.
        if owner == "kernel" or (owner == "problem" and name not in tensors):
            names[name][full] = Ref(full)
    return dict(names)


def _launch(entry: LaunchEntry, buffers: Collection[str], scope: Scope, place: Place) -> LaunchFormula:
    # Intermediates exist only once a variant is chosen, so only arguments may read their layouts.
    late = scope.with_tensors(buffers)
    for name in entry.args.keys() & entry.constants.keys():
        (place / "constants" / name).report("is also in 'args'; remove one")
    for name in entry.tensor_descriptors.keys() & {*entry.args, *entry.constants}:
        (place / "tensor_descriptors" / name).report("is also in 'args' or 'constants'; remove one")
    tiles = {
        name: _tiles(each, buffers, late, place / "tensor_descriptors" / name)
        for name, each in entry.tensor_descriptors.items()
    }
    pointers = {
        name: source.removeprefix("$")
        for name, source in entry.args.items()
        if isinstance(source, str) and source.removeprefix("$") in buffers
    }
    others = {name: arg for name, arg in entry.args.items() if name not in pointers}
    scalars = replace(late, pointers=frozenset(buffers)).read_named(others, place / "args")
    x, y, z = scope.read_named(dict(entry.grid), place / "grid").values()
    return LaunchFormula(
        name=entry.name,
        when=scope.read(entry.when, place / "when"),
        grid=(x, y, z),
        args={**pointers, **tiles, **scalars},
        constants=late.read_named(entry.constants, place / "constants"),
        options=scope.read_named(entry.options, place / "options"),
        int_alignment=entry.int_alignment,
        hints=Work(**scope.read_named(dict(entry.work), place / "work")),
    )


def _tiles(
    entry: TensorDescriptorEntry, buffers: Collection[str], scope: Scope, place: Place
) -> TensorDescriptorFormula:
    if entry.tensor not in buffers:
        (place / "tensor").report(f"there is no tensor {entry.tensor!r}; {suggest(entry.tensor, buffers)}")
    if (entry.shape is None) != (entry.strides is None):
        place.report("give both of 'shape' and 'strides', or neither")
    axes = {}
    for key in ("block", "shape", "strides"):
        if (sources := getattr(entry, key)) is not None:
            if len(sources) != len(entry.block):
                (place / key).report(f"must have {len(entry.block)} entries, as 'block' has")
            axes[key] = scope.read_each(sources, place / key)
    return TensorDescriptorFormula(entry.tensor, **axes)
