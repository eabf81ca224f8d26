"""Building what an engine declares: its fields, its problem's symbols and its tensors."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from kernelpick.variants.descriptors.files import Place
from kernelpick.variants.descriptors.schema import FieldEntry, IntermediateEntry, TensorEntry, Ued
from kernelpick.variants.descriptors.scope import Scope
from kernelpick.variants.dtypes import DTYPES, dtype_name
from kernelpick.variants.errors import InputError
from kernelpick.variants.expr import Lit, Value
from kernelpick.variants.fields import Field
from kernelpick.variants.problem import Signature, TensorSpec
from kernelpick.variants.template import TEMPLATE

NAMESPACES = ("kernel", "problem", "device", "compiler", "compiled")
# Of the calls that take a problem.
KEYWORDS = ("target", "variant", "knobs", "ranker", "workspace", "max_workspace", "batch_invariant")


def check_names(names: Iterable[str], place: Place, taken: Iterable[str] = ()) -> None:
    seen = set(taken)
    for index, name in enumerate(names):
        if name in seen:
            (place / index / "name").report(f"the name {name!r} is already in use; choose another")
        seen.add(name)


def build_fields(entries: Sequence[FieldEntry], place: Place) -> dict[str, Field]:
    check_names((entry.name for entry in entries), place, [TEMPLATE])
    fields = {}
    for index, entry in enumerate(entries):
        traits = entry.model_dump(include={"nullable", "minimum", "changes_sum_order", "batch", "ranked"})
        field = Field(entry.name, entry.type, **traits)
        if entry.enum:
            field = replace(field, enum=_members(field, entry.enum, place / index / "enum"))
        if "default_value" in entry.model_fields_set:
            field = replace(field, has_default=True)
            with (place / index / "default_value").blamed():
                field = replace(field, default=field.normalise(entry.default_value))
        fields[entry.name] = field
    return fields


def _members(field: Field, values: Sequence[object], place: Place) -> tuple[Value, ...] | None:
    members = []
    for index, value in enumerate(values):
        try:
            members.append(field.normalise(value))
        except InputError as error:
            (place / index).report(str(error))
    return tuple(dict.fromkeys(members)) or None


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
    return Signature(symbols, tensors)


def build_tensor(entry: TensorEntry | IntermediateEntry, scope: Scope, place: Place) -> TensorSpec:
    shape = tuple(scope.read(dim, place / "shape" / axis) for axis, dim in enumerate(entry.shape))
    named = dtype_name(entry.dtype)
    dtype = Lit(named) if named in DTYPES else scope.read(entry.dtype, place / "dtype")
    return TensorSpec(entry.name, shape, dtype)
