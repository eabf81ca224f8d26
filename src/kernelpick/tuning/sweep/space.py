"""An engine and its problems, as a space to search."""

import random
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from itertools import chain, zip_longest

import numpy as np
from numpy.typing import NDArray

from kernelpick.heuristics.fitting.fit import MAX_SHORTLIST
from kernelpick.heuristics.pick.rules import Rules, held_back, interpreter_rules, packs_for, workload_of
from kernelpick.jit.backend import context_of, lower
from kernelpick.runtime.models import load_models, model_paths
from kernelpick.variants.engine import EngineSpec, Pack
from kernelpick.variants.expr import Column, Ref, Value, as_mask, evaluate, evaluate_columns, op
from kernelpick.variants.problem import Problem
from kernelpick.variants.target import Target
from kernelpick.variants.template import TEMPLATE, Metadata, Template, Variant

MOST_LISTED = 50_000  # points before constraints; a larger space is sampled
MOST_PROBED = 1000  # variants, among which one is sought for each problem


def swept_packs(engine: EngineSpec, arch: str) -> list[Pack]:
    return [pack for pack in packs_for(engine, arch) if pack.runs != "when_named"]


def field_values(engine: EngineSpec, templates: Sequence[Template]) -> dict[str, list[Value]]:
    blocks = [block for template in templates for block in template.blocks]
    return {name: [*dict.fromkeys(v for block in blocks for v in block[name])] for name in engine.fields}


class EngineSpace:
    """The variants that a sweep may try on a target, and the problems that each applies to."""

    def __init__(
        self, engine: EngineSpec, problems: Sequence[Problem], target: Target, *, interpreted: bool = False
    ) -> None:
        self.engine, self.target = engine, target
        self.bound = problems
        # A table has the same columns in every row, but only some problems have layout symbols.
        named = {name for problem in problems for name in problem.values}
        blank = dict.fromkeys(name for name in engine.signature.layout_symbols if name in named)
        self.problems: Sequence[Metadata] = [each.declared_values | blank | each.values for each in problems]
        self._context = context_of(target)
        self._packs = swept_packs(engine, target.arch)
        self.workload = workload_of(self._packs)
        self._templates = [
            each for pack in self._packs for each in pack.templates if each.runs_on(target.arch)
        ]
        self._variants: dict[Hashable, Variant | None] = {}
        self._applies: dict[Variant, NDArray[np.bool_]] = {}
        criteria = Rules(engine, target).criteria(self._packs)
        assert criteria, "an engine with a host module has only expressions for matchers"
        rules = [*held_back(engine, {}, None), *(interpreter_rules(engine) if interpreted else ())]
        self._criteria = op("and", criteria, *(rule.criteria for rule in rules))
        self._columns = {
            name: Column.of(evaluate(Ref(name), problem.env) for problem in problems)
            for name in criteria.refs - self._context.keys()
            if not name.startswith(("kernel.", "compiler."))
        }

    @cached_property
    def domains(self) -> Mapping[str, Sequence[Value]]:
        ids = [str(each.id) for each in self._templates]
        return {TEMPLATE: ids, **field_values(self.engine, self._templates)}

    @cached_property
    def classes(self) -> Sequence[int]:
        """Two problems share a specialisation class when a variant needs the same binaries for both."""
        probes = self._probes()
        known: list[dict[Variant, Hashable]] = []  # for each class, the binaries that each probe needs
        classes = []
        for place, problem in enumerate(self.bound):
            needs = {
                variant: tuple(
                    step.request for step in lower(self.engine, variant, problem, self.target).steps
                )
                for variant in probes
                if self._applies_to(variant)[place]
            }
            number = next((at for at, other in enumerate(known) if _agree(needs, other)), len(known))
            if number == len(known):
                known.append({})
            known[number].update(needs)
            classes.append(number)
        return classes

    def classify(self) -> None:
        """Finds the classes now. For thousands of problems, that takes seconds."""
        _ = self.classes

    def _probes(self) -> list[Variant]:
        """Variants that tell classes apart: each pack's first, and more for the other problems."""
        probes = list(filter(None, map(self._first_of, self._packs)))
        reached = np.zeros(len(self.problems), dtype=bool)
        for variant in probes:
            reached |= self._applies_to(variant)
        others = [] if reached.all() else self.listed() or []
        for variant in filter(None, map(self.find, others[:: len(others) // MOST_PROBED + 1])):
            if (self._applies_to(variant) & ~reached).any():
                probes.append(variant)
                reached |= self._applies_to(variant)
        return probes

    def _first_of(self, pack: Pack) -> Variant | None:
        """Its first point or, if the constraints refuse that on this target, a random one that they allow."""
        rng = random.Random(0)
        for template in (each for each in pack.templates if each.runs_on(self.target.arch)):
            first = {name: values[0] for name, values in template.blocks[0].items()}
            blocks = rng.choices(template.blocks, k=MOST_PROBED)
            drawn = ({name: rng.choice(values) for name, values in block.items()} for block in blocks)
            for point in chain([first], drawn):
                if variant := template.find(point, self._context):
                    return variant
        return None

    def listed(self) -> Sequence[Metadata] | None:
        if sum(template.points for template in self.engine.templates) > MOST_LISTED:
            return None
        swept = {template.id for template in self._templates}
        return [variant.row for variant in self.engine.expand(self._context) if variant.template.id in swept]

    def favourites(self) -> list[Metadata]:
        """The model's shortlist, however stale, in turn with the small templates that it lacks."""
        models = load_models(self.engine, self.target, model_paths(self.engine, self.target.arch))
        if not (model := next(iter(models.values()), None)):
            return []
        known = [each.row for each in filter(None, map(self.find, model.model.shortlist))]
        lacking: dict[Value, list[Metadata]] = defaultdict(list)
        templates = {row[TEMPLATE] for row in known}
        for row in self.listed() or []:
            if row[TEMPLATE] not in templates:
                lacking[row[TEMPLATE]].append(row)
        small = (rows for rows in lacking.values() if len(rows) <= MAX_SHORTLIST)
        return list(filter(None, chain.from_iterable(zip_longest(known, *small))))

    def holds(self, point: Metadata) -> bool:
        return self.find(point) is not None

    def find(self, point: Metadata) -> Variant | None:
        key = frozenset(point.items())
        if key not in self._variants:
            self._variants[key] = self.engine.find(point, self._context)
        return self._variants[key]

    def sample(self, problem: int, count: int) -> list[Variant]:
        """Of `count` random variants that the search has asked about, those that apply to the problem."""
        known = list(filter(None, self._variants.values()))
        drawn = random.Random(problem).sample(known, min(len(known), count))
        return [each for each in drawn if self._applies_to(each)[problem]]

    def applies(self, variants: Sequence[Metadata]) -> NDArray[np.bool_]:
        table = np.zeros((len(self.problems), len(variants)), dtype=bool)
        for place, point in enumerate(variants):
            if variant := self.find(point):
                table[:, place] = self._applies_to(variant)
        return table

    def _applies_to(self, variant: Variant) -> NDArray[np.bool_]:
        if variant not in self._applies:
            (result,) = evaluate_columns([self._criteria], {**self._context, **self._columns, **variant.env})
            self._applies[variant] = as_mask(result, len(self.problems))
        return self._applies[variant]


def _agree(needs: Mapping[Variant, Hashable], others: Mapping[Variant, Hashable]) -> bool:
    """A variant that applies to only one of two problems does not set them apart."""
    shared = needs.keys() & others.keys()
    return all(needs[variant] == others[variant] for variant in shared) if shared else needs == others
