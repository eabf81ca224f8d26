"""Engines: one operation each, with the packs that can run it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias
from uuid import UUID

from kernelpick.variants.catalog import Catalog, ExprMatcher
from kernelpick.variants.dispatch import ExprDispatch, OpaqueDispatch, Schedule
from kernelpick.variants.expr import Env, Expr, Lit, Ref, evaluate, op
from kernelpick.variants.fields import Field
from kernelpick.variants.problem import Problem, Signature
from kernelpick.variants.target import Target
from kernelpick.variants.template import TEMPLATE, Template, Variant

# "once_checked": when named, and unasked once a sweep has put the variant on a model's shortlist.
Runs: TypeAlias = Literal["always", "once_checked", "when_named"]


class Instead(NamedTuple):
    """The matchers and dispatch that run a pack's variants on some problems, in place of its own."""

    when: Expr  # of the problem
    matchers: tuple[ExprMatcher, ...]
    dispatch: ExprDispatch | OpaqueDispatch


@dataclass(frozen=True, eq=False)
class Pack:
    """Templates that share matchers and a dispatch."""

    name: str
    templates: tuple[Template, ...]
    matchers: tuple[ExprMatcher, ...]
    dispatch: ExprDispatch | OpaqueDispatch
    runs: Runs = "always"
    precedence: Expr = Lit(0)  # with no model, a pack with more comes before any with less
    instead: Instead | None = None  # it is ranked by the work hints of the pack's own dispatch

    @cached_property
    def holds(self) -> Expr:
        """An expression that is true for this pack's variants."""
        return op("in", Ref(f"kernel.{TEMPLATE}"), tuple(str(template.id) for template in self.templates))

    @cached_property
    def ways(self) -> tuple["Pack", ...]:
        """The pack with its own matchers and dispatch, and then with those of `instead`."""
        if not (other := self.instead):
            return (self,)
        own = replace(self, instead=None)
        return own, replace(own, matchers=other.matchers, dispatch=other.dispatch)

    def way_for(self, problem: Problem, context: Env) -> "Pack":
        return self.ways[bool(self.instead and evaluate(self.instead.when, {**context, **problem.env}))]

    def rules(self, target: Target) -> list[ExprMatcher]:
        """The matchers and the hardware's limits, each for the problems that it judges."""
        ways = [[*way.matchers, *way.dispatch.limits(target)] for way in self.ways]
        rules = {(each.name, each.criteria): each for own in ways for each in own}
        tests = [{(each.name, each.criteria): each.criteria for each in own} for own in ways]
        return [
            ExprMatcher(each.name, self._either([own.get(key, Lit(True)) for own in tests]))
            for key, each in rules.items()
        ]

    @cached_property
    def workspace(self) -> Expr:
        return self._either([way.dispatch.workspace for way in self.ways])

    def _either(self, by_way: list[Expr]) -> Expr:
        own, other = by_way[0], by_way[-1]
        return op("if", self.instead.when, other, own) if self.instead and own != other else own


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
            owners.setdefault(pack.workspace, []).append(pack.holds)
        if len(owners) == 1:
            return next(iter(owners))
        return op("+", *(op("if", op("or", False, *holds), size, 0) for size, holds in owners.items()))

    def with_instead(self, names: Collection[str]) -> "EngineSpec":
        """The engine in which only these packs keep their `instead`."""
        packs = tuple(each if each.name in names or not each.instead else each.ways[0] for each in self.packs)
        return self if packs == self.packs else replace(self, packs=packs)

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
        return pack.way_for(problem, context).dispatch.schedule(variant, problem, context)
