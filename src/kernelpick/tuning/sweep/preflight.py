"""`sweep --check`: what can be known of an engine's sweep with no GPU."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from kernelpick.heuristics.pick.rules import PickOptions, has_value
from kernelpick.runtime.engine import Engine
from kernelpick.tuning.harness.host import Expected, Host
from kernelpick.tuning.sweep.folder import Report
from kernelpick.tuning.sweep.space import EngineSpace
from kernelpick.variants.catalog import ExprMatcher
from kernelpick.variants.engine import EngineSpec
from kernelpick.variants.problem import Problem
from kernelpick.variants.target import Target
from kernelpick.variants.template import TEMPLATE


def preflight(spec: EngineSpec, problems: Sequence[Problem], targets: Sequence[Target]) -> Report:
    """Run the host module on the smallest problem, and compile a variant of each template for each target."""
    host = Host(spec)
    smallest = min(problems, key=lambda problem: sum(layout.span for layout in problem.layouts.values()))
    tensors = host.tensors(smallest, 0, torch.device("cpu"))
    if host.has("reference"):
        Expected.from_reference(host, smallest, tensors)
    against = "the reference" if host.has("reference") else "the variants' consensus"
    compiled = {target.arch: _compile_some(spec, problems, target) for target in targets}
    return {"problems": len(problems), "checked_against": against, **compiled}


def _compile_some(spec: EngineSpec, problems: Sequence[Problem], target: Target) -> str:
    if not any(template.runs_on(target.arch) for template in spec.templates):
        return "no template is for this arch"
    space = EngineSpace(spec, problems, target)
    listed = space.listed()
    applies = space.applies(listed or [])
    if listed is None or not applies.any():  # with none that applies, this says which rule removed what
        Engine(spec)._case(problems[0], target, PickOptions()).build()
    if listed is None:
        return "one variant compiled; there are too many to list"
    compiled = 0
    engine = Engine(replace(spec, packs=tuple(replace(pack, runs="always") for pack in spec.packs)))
    for template in spec.templates:
        own = [place for place, row in enumerate(listed) if row[TEMPLATE] == str(template.id)]
        if own and applies[:, own].any():
            problem = problems[int(applies[:, own].sum(axis=1).argmax())]
            only = ExprMatcher(f"the template is {template.name}", has_value(TEMPLATE, str(template.id)))
            engine._case(problem, target, PickOptions(rules=[only])).build()
            compiled += 1
    idle = f"; {count} problems have none" if (count := (~applies.any(axis=1)).sum()) else ""
    return f"{len(listed)} variants, {compiled} compiled as a sample{idle}"
