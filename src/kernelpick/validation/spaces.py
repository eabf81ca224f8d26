"""Checking that templates have variants."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from kernelpick.variants.catalog import Catalog
from kernelpick.variants.descriptors.files import Place
from kernelpick.variants.descriptors.kernels import COMPILED_KINDS
from kernelpick.variants.engine import EngineSpec
from kernelpick.variants.errors import InputError
from kernelpick.variants.target import TARGETS
from kernelpick.variants.template import Template


def check_spaces(engine: EngineSpec, places: Mapping[object, Place], *, distinct: bool) -> int | None:
    """How many variants there are, if they can be listed. With `distinct`, hipDNN's kernels must differ."""
    templates = [each for each in engine.templates if each.blocks]  # the others' faults are known
    if not templates:
        return 0
    try:
        catalog = Catalog.expand(templates, {})
    except InputError as error:
        largest = max(templates, key=lambda each: each.points)
        places[largest].report(str(error), "note" if (engine.folder / "models").is_dir() else "fault")
        return None
    counts = np.bincount(catalog.template_rows, minlength=len(templates))
    for template, count in zip(templates, counts, strict=True):
        if not count or not _has_a_target(template):
            (places[template] / "constraints").report(
                f"no variant is left of {template.points:,}{', on any known target' if count else ''}; "
                "loosen the constraints, and see that each gives true or false"
            )
    if distinct:
        _check_distinct(templates, places)
    return len(catalog)


def _has_a_target(template: Template) -> bool:
    """The compilers' versions are left open, so that the answer is the same on every machine."""
    kept = [
        each for each in template.constraints if not any(ref.startswith("compiler.") for ref in each.refs)
    ]
    if not any(ref.startswith("device.") for each in kept for ref in each.refs):
        return True
    judged = [replace(template, constraints=tuple(kept))]
    targets = {target for target in TARGETS.values() if template.runs_on(target.arch)}
    return not targets or any(len(Catalog.expand(judged, target.env)) for target in targets)


def _check_distinct(templates: Sequence[Template], places: Mapping[object, Place]) -> None:
    """hipDNN drops an engine in which two kernels have the same metadata."""
    seen: dict[object, Template] = {}
    for template in templates:
        if not (template.expands or any(each.kind in COMPILED_KINDS for each in template.sources.values())):
            first = seen.setdefault((frozenset(template.arch), *template.blocks[0].values()), template)
            if first is not template:
                message = f"{places[first]} has the same values; add a field that tells the two apart"
                (places[template] / "metadata").report(message)
