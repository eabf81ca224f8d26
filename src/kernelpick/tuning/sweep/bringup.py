"""Checking engines before a sweep: `sweep --check` with no GPU, and `bringup` on a new one."""

import itertools
import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from kernelpick.cache.files import replace_file
from kernelpick.heuristics.pick.rules import backends_of, has_value, packs_for
from kernelpick.heuristics.pick.selector import PickOptions, Selector
from kernelpick.heuristics.search.protocol import COMPILE_ERROR, OK, REJECTING, Batch, Outcome
from kernelpick.jit.device import current_device
from kernelpick.runtime.engine import Engine
from kernelpick.tuning.harness.host import Expected, Host
from kernelpick.tuning.install import selector_of
from kernelpick.tuning.sweep.calibration import calibrate
from kernelpick.tuning.sweep.folder import SweepOptions
from kernelpick.tuning.sweep.space import EngineSpace
from kernelpick.tuning.sweep.workflow import Report, open_session, sweep_engine
from kernelpick.variants.catalog import ExprMatcher
from kernelpick.variants.engine import EngineSpec, Pack
from kernelpick.variants.errors import InputError, KernelpickError, NoVariantError
from kernelpick.variants.problem import Problem
from kernelpick.variants.target import Target
from kernelpick.variants.template import TEMPLATE

REPORT, CALIBRATION = "report.json", "calibration"
PROBLEMS, TOP_K = 8, 3  # problems that each pack is checked on, and variants on each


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


def bring_up(
    engines: Sequence[EngineSpec],
    out: Path,
    count: int,
    sweep: SweepOptions | None,
    calibration: SweepOptions | None,
) -> Report:
    """Check every pack against its reference, calibrate, and sweep. One failure does not stop the rest."""
    device = current_device()
    if device is None:
        raise InputError("there is no GPU here; `kernelpick doctor` says why")
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file; name a folder")
    out.mkdir(parents=True, exist_ok=True)
    report: Report = {"device": device.name, "target": device.target.to_json(), "engines": {}}

    @contextmanager
    def reporting(within: Report, name: str) -> Iterator[Report]:
        entry = within.setdefault(name, {})
        try:
            yield entry
        except KernelpickError as error:
            entry["failed"] = str(error)
        replace_file(out / REPORT, json.dumps(report, indent=2) + "\n")

    passed = []
    for engine in engines:
        with reporting(report["engines"], engine.name) as entry:
            problems = Host(engine).problems(count, 0)
            entry["packs"] = _check(engine, problems)
            if sweep and any(OK in pack.get("statuses", ()) for pack in entry["packs"].values()):
                passed.append((engine, problems, sweep))
    if calibration:
        with reporting(report, CALIBRATION) as entry:
            entry |= calibrate(None, calibration)
    for engine, problems, options in passed:
        with reporting(report["engines"], engine.name) as entry:
            entry["sweep"] = sweep_engine(engine, problems, out / engine.name.replace(":", "-"), options)
    return report


def faults_in(report: Mapping[str, Any]) -> list[str]:
    """What failed, and the packs that gave a wrong result or no right one."""
    faults = [CALIBRATION] if "failed" in report.get(CALIBRATION, ()) else []
    for name, entry in report["engines"].items():
        if "failed" in entry or REJECTING & set(entry.get("sweep", {}).get("statuses", ())):
            faults.append(name)
        faults += [pack for pack, found in entry.get("packs", {}).items() if found.get("passed") is False]
    return faults


def _check(spec: EngineSpec, problems: Sequence[Problem]) -> Report:
    packs: Report = {}
    with open_session(spec, SweepOptions(samples=1)) as session:
        selector = selector_of(spec, session.target)
        large = Host(spec).large_problems() if session.target.vendor == "amd" else []
        problems = [*large, *problems]
        batches: list[Batch] = []
        for pack in (pack for pack in spec.packs if pack.runs != "when_named"):
            packs[pack.name] = {"backend": ", ".join(sorted(backends_of(pack)))}
            if pack not in packs_for(spec, session.target.arch):
                packs[pack.name]["skipped"] = f"it is not for {session.target.arch}"
                continue
            try:
                batches += _batches(selector, pack, problems, len(large))
            except NoVariantError as error:
                packs[pack.name]["skipped"] = str(error)
        outcomes = session.time(problems, batches)
        session.rejecter.finish(problems, outcomes)
    for pack in spec.packs:
        templates = {str(template.id) for template in pack.templates}
        if own := [each for each in outcomes if each.variant[TEMPLATE] in templates]:
            packs[pack.name] |= _verdict(own, problems)
    return packs


def _batches(selector: Selector, pack: Pack, problems: Sequence[Problem], large: int) -> list[Batch]:
    """The pack's top-ranked variants, on the first problems that it takes. Raises if it takes none.

    The `large` ones come first, and are checked besides the usual number.
    """
    batches, refusals, options = [], [], PickOptions(knobs={"pack": pack.name})
    for place, problem in enumerate(problems[: 25 * PROBLEMS]):
        try:
            top = itertools.islice(selector.candidates(problem, options), TOP_K)
            batches.append(Batch(place, [variant.row for variant in top]))
        except NoVariantError as error:
            refusals.append(error)
        if sum(batch.problem >= large for batch in batches) == PROBLEMS:
            break
    if not batches:
        raise refusals[-1]
    return batches


def _verdict(outcomes: Sequence[Outcome], problems: Sequence[Problem]) -> Report:
    statuses = Counter(each.status for each in outcomes)
    faults = {
        f"{problems[each.problem]} with {json.dumps(each.variant)}": f"{each.status}: {each.reason}"
        for each in outcomes
        if each.status in (*REJECTING, COMPILE_ERROR)
    }
    passed = OK in statuses and REJECTING.isdisjoint(statuses)
    return {"passed": passed, "statuses": dict(statuses), "faults": faults or None}
