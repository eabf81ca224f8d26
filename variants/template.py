"""Templates, and the variants that they expand into."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import TypeAlias
from uuid import UUID, uuid5

from kernelpick.variants.errors import InputError, suggest
from kernelpick.variants.expr import Env, Expr, Value, evaluate
from kernelpick.variants.fields import Field

Metadata: TypeAlias = Mapping[str, Value]
Block: TypeAlias = Mapping[str, tuple[Value, ...]]  # each field's values, to be crossed

TEMPLATE = "template"  # the column that holds a variant's template id, beside its fields
_compact_json = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode
COMPILER_OPTIONS = (
    "num_warps",
    "num_stages",
    "num_ctas",
    "maxnreg",
    "waves_per_eu",
    "matrix_instr_nonkdim",
    "kpack",
)


@dataclass(frozen=True, eq=False)
class Source:
    """A kernel's file and function. Its code is read on first use, once for each of these objects."""

    kind: str
    folder: Path  # of the engine; the file may import its neighbours relatively
    path: Path
    entry: str
    needs: str = ""  # of hipDNN's runtime, if only that can build it
    gluon: bool = False  # a dialect of the kind "triton"

    @property
    def language(self) -> str:
        """The `kind` that a descriptor gives it."""
        return "gluon" if self.gluon else self.kind


@dataclass(frozen=True, eq=False)
class Template:
    """A kernel's source, and the space of field values that it is expanded over."""

    id: UUID
    name: str
    fields: Mapping[str, Field]
    blocks: tuple[Block, ...]  # one for each entry of `grid_variants`
    sources: Mapping[str | None, Source]  # by launch name; under None, the source of every launch
    expands: bool = True  # a template with nothing to expand gives its own id to its one variant
    constraints: tuple[Expr, ...] = ()
    priority: int = 0
    arch: tuple[str, ...] = ()  # empty: any
    constraint_names: Mapping[Expr, str] = field(default_factory=dict)

    @property
    def points(self) -> int:
        """The size of the space before constraints and repeats are dropped."""
        return sum(math.prod(map(len, block.values())) for block in self.blocks)

    @cached_property
    def _idle(self) -> frozenset[str]:
        """The fields that stay at their default throughout the space."""
        return frozenset(
            name
            for name, field in self.fields.items()
            if field.has_default and all(block[name] == (field.default,) for block in self.blocks)
        )

    def shown(self, metadata: Metadata) -> Metadata:
        """The values worth printing: no null, and no field that this template leaves at its default."""
        return {name: value for name, value in metadata.items() if not (value is None or name in self._idle)}

    def runs_on(self, arch: str) -> bool:
        return not self.arch or arch in self.arch

    def constraints_in(self, context: Env) -> list[Expr]:
        """The constraints that can be decided. With no target in `context`, those that read one cannot."""
        if context:
            return list(self.constraints)
        return [each for each in self.constraints if all(ref.startswith("kernel.") for ref in each.refs)]

    def unmet_by(self, context: Env) -> list[str]:
        """The names of the constraints that this target fails, whatever the variant."""
        return [
            self.constraint_names.get(each, str(each))
            for each in self.constraints
            if each.refs <= context.keys() and evaluate(each, context) is not True
        ]

    def find(self, metadata: Mapping[str, object], context: Env) -> Variant | None:
        """The variant with these values, if the space holds it. This never lists the space."""
        given = {name: each.default for name, each in self.fields.items() if each.has_default} | {**metadata}
        if given.keys() != self.fields.keys():
            return None
        try:
            values = {name: field.normalise(given[name]) for name, field in self.fields.items()}
        except InputError:
            return None
        if not any(all(value in block[name] for name, value in values.items()) for block in self.blocks):
            return None
        variant = Variant(self, values)
        env = {**context, **variant.env}
        return variant if all(evaluate(each, env) is True for each in self.constraints_in(context)) else None


@dataclass(frozen=True, eq=False)
class Variant:
    """One point of a template's space: a value for each field."""

    template: Template
    metadata: Metadata  # every field's value

    @cached_property
    def id(self) -> str:
        """A UUID that is stable under reordering, a growing space and new fields with defaults."""
        if not self.template.expands:
            return str(self.template.id)
        fields = self.template.fields
        chosen = {
            name: value
            for name, value in self.metadata.items()
            if not (fields[name].has_default and value == fields[name].default)
        }
        return str(uuid5(self.template.id, _compact_json(chosen)))

    @property
    def constants(self) -> tuple[tuple[str, Value], ...]:
        """What the kernel's code sees of it."""
        return tuple(item for item in self.row.items() if item[0] not in COMPILER_OPTIONS)

    def siblings(self) -> list[Variant]:
        """The variants, this one included, that differ from it only in the compiler's options."""
        names = sorted(self.metadata.keys() & COMPILER_OPTIONS)
        points = {each for block in self.template.blocks for each in product(*map(block.__getitem__, names))}
        found = (
            self.template.find({**self.metadata, **dict(zip(names, each, strict=True))}, {})
            for each in points
        )
        return sorted(filter(None, found), key=lambda each: each.id)

    @cached_property
    def row(self) -> Metadata:
        """The variant as timings and models store it."""
        return {TEMPLATE: str(self.template.id), **self.metadata}

    @cached_property
    def env(self) -> Env:
        return {f"kernel.{name}": value for name, value in self.row.items()}

    def to_json(self) -> dict[str, object]:
        return {"id": self.id, "metadata": dict(self.metadata)}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Variant) and self.id == other.id

    def __hash__(self) -> int:
        return hash(self.id)

    def __str__(self) -> str:
        shown = self.template.shown(self.metadata)
        return " ".join(f"{name}={value}" for name, value in shown.items()) or self.template.name

    def __repr__(self) -> str:
        return f"<Variant {self.id} of {self.template.name}: {self}>"


def _refuse(path: str, message: str) -> None:
    raise InputError(f"{path}: {message}")


def resolve_space(
    fields: Mapping[str, Field],
    metadata: Mapping[str, object],
    enum: Mapping[str, Sequence[object]],
    grid_variants: Sequence[Mapping[str, object]] | None,
    taken: Collection[str] | None = None,
    report: Callable[[str, str], None] = _refuse,
) -> tuple[tuple[Block, ...], bool]:
    """A template's blocks, and whether it has anything to expand.

    A field takes the first of: the grid entry's value, `metadata`, `enum`, its own enum (if `taken` is None
    or names it), its default. `report` is given each fault's path and cause; after one there are no blocks.
    """
    faulty = False

    def checked(path: str, given: Iterable[tuple[str, Sequence[object]]]) -> dict[str, tuple[Value, ...]]:
        nonlocal faulty
        result = {}
        for name, values in given:
            try:
                if name not in fields:
                    raise InputError(f"{name!r} is not a field; {suggest(name, fields)}")
                result[name] = tuple(dict.fromkeys(map(fields[name].normalise, values)))
            except InputError as error:
                faulty = True
                report(path if path == "fields" else f"{path}.{name}", str(error))
        return result

    checked("fields", ((name, ()) for name in taken or ()))
    defaults = {name: (each.default,) for name, each in fields.items() if each.has_default}
    enums = {
        name: each.enum for name, each in fields.items() if each.enum and (taken is None or name in taken)
    } | checked("enum", enum.items())
    fixed = checked("metadata", ((name, [value]) for name, value in metadata.items()))
    blocks = []
    for index, entry in enumerate([{}] if grid_variants is None else grid_variants):
        path = "metadata" if grid_variants is None else f"grid_variants[{index}]"
        block = defaults | enums | fixed | checked(path, ((name, [value]) for name, value in entry.items()))
        if not faulty and len(block) < len(fields):
            faulty = True
            for name in (name for name in fields if name not in block):
                report(path, f"the field {name!r} has no value; give it one, an enum or a default")
        if not faulty:
            blocks.append({name: block[name] for name in fields})
    return () if faulty else tuple(blocks), grid_variants is not None or not enums.keys() <= fixed.keys()
