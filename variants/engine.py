"""Engines: one operation each, with the packs that can run it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal, TypeAlias
from uuid import UUID

from kernelpick.variants.catalog import Catalog, ExprMatcher
from kernelpick.variants.dispatch import ExprDispatch, OpaqueDispatch, Schedule
from kernelpick.variants.expr import Env, Expr, Lit, Ref, op
from kernelpick.variants.fields import Field
from kernelpick.variants.problem import Problem, Signature
from kernelpick.variants.template import TEMPLATE, Template, Variant

# "once_checked": when named, and unasked once a sweep has put the variant on a model's shortlist.
Runs: TypeAlias = Literal["always", "once_checked", "when_named"]


@dataclass(frozen=True, eq=False)
class Pack:
    """Templates that share matchers and a dispatch."""

    name: str
    templates: tuple[Template, ...]
    matchers: tuple[ExprMatcher, ...]
    dispatch: ExprDispatch | OpaqueDispatch
    runs: Runs = "always"
    precedence: Expr = Lit(0)  # with no model, a pack with more comes before any with less

    @cached_property
    def holds(self) -> Expr:
        """An expression that is true for this pack's variants."""
        return op("in", Ref(f"kernel.{TEMPLATE}"), tuple(str(template.id) for template in self.templates))


@dataclass(frozen=True, eq=False)
class EngineSpec:
    """An engine's fields, signature and packs. `context` arguments hold a target's facts."""

    id: UUID
    name: str
    fields: Mapping[str, Field]
    signature: Signature
    packs: tuple[Pack, ...]
    folder: Path
    host: Path | None = None  # the module with its inputs, reference and problems to tune on
    hipdnn_heuristics: tuple[str, ...] = ()  # those that it names and that only hipDNN can run
    function: str | None = None  # `file.py:name`, if it is a function template and has no descriptors

    @property
    def address(self) -> str:
        """What another process loads it from."""
        return self.function or str(self.folder)

    @cached_property
    def templates(self) -> tuple[Template, ...]:
        return tuple(template for pack in self.packs for template in pack.templates)

    @cached_property
    def _by_template(self) -> dict[str, tuple[Template, Pack]]:
        return {str(each.id): (each, pack) for pack in self.packs for each in pack.templates}

    @cached_property
    def workspace(self) -> Expr:
        """An expression for the workspace bytes that a variant needs for a problem."""
        owners: dict[Expr, list[Expr]] = {}
        for pack in self.packs:
            owners.setdefault(pack.dispatch.workspace, []).append(pack.holds)
        if len(owners) == 1:
            return next(iter(owners))
        return op("+", *(op("if", op("or", False, *holds), size, 0) for size, holds in owners.items()))

    def expand(self, context: Env) -> Catalog:
        return Catalog.expand(self.templates, context)

    def find(self, row: Mapping[str, object], context: Env) -> Variant | None:
        """The variant that a stored `Variant.row` stands for, if this engine still has it."""
        metadata = dict(row)
        if TEMPLATE in metadata:
            found = self._by_template.get(str(metadata.pop(TEMPLATE)))
            return found[0].find(metadata, context) if found else None
        packs = sorted(self.packs, key=lambda pack: pack.runs != "always")
        points = (template.find(metadata, context) for pack in packs for template in pack.templates)
        return next(filter(None, points), None)

    def schedule(self, variant: Variant, problem: Problem, context: Env) -> Schedule:
        _, pack = self._by_template[str(variant.template.id)]
        return pack.dispatch.schedule(variant, problem, context)
