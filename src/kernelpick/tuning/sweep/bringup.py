"""`bringup`: checking every engine on a new GPU, calibrating it, and sweeping the engines."""

import itertools
import json
import sys
import traceback
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from kernelpick import __version__
from kernelpick.cache.files import replace_file
from kernelpick.heuristics.pick.rules import PickOptions, backends_of, packs_for
from kernelpick.heuristics.pick.selector import Selector
from kernelpick.heuristics.search.protocol import COMPILE_ERROR, OK, REJECTING, Batch, Outcome
from kernelpick.jit.backend import compiler_versions
from kernelpick.jit.device import current_device
from kernelpick.runtime.models import source_digests
from kernelpick.tuning.harness.host import Host
from kernelpick.tuning.install import selector_of
from kernelpick.tuning.sweep.archive import CALIBRATION, REPORT, scrubber, write_archive
from kernelpick.tuning.sweep.calibration import calibrate
from kernelpick.tuning.sweep.folder import SETTINGS, Report
from kernelpick.tuning.sweep.options import SweepOptions
from kernelpick.tuning.sweep.workflow import open_session, sweep_engine
from kernelpick.variants.descriptors.files import read_json
from kernelpick.variants.engine import EngineSpec, Pack
from kernelpick.variants.errors import InputError, KernelpickError, NoVariantError
from kernelpick.variants.problem import Problem
from kernelpick.variants.template import TEMPLATE

PROBLEMS, TOP_K = 8, 3  # problems that each pack is checked on, and variants on each


def bring_up(
    engines: Sequence[EngineSpec],
    out: Path,
    count: int,
    sweep: SweepOptions | None,
    calibration: SweepOptions | None,
) -> Report:
    """Check every pack against its reference, calibrate, and sweep. One failure does not stop the rest.

    What passed in an earlier run in `out` is not done again.
    """
    device = current_device()
    if device is None:
        raise InputError("there is no GPU here; `kernelpick doctor` says why")
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file; name a folder")
    versions = {"kernelpick": __version__, "torch": str(torch.__version__), "hip": torch.version.hip}
    setting = {
        "device": device.name,
        "target": device.target.to_json(),
        "versions": {**versions, **compiler_versions()},
    }
    file = out / f"kernelpick-{device.target.product}.zip"
    report: Report = setting | {"engines": {}} | _passed_earlier(out / REPORT, setting) | {"file": str(file)}

    def save() -> None:
        replace_file(out / REPORT, json.dumps(report, indent=2) + "\n")

    @contextmanager
    def reporting(within: Report, name: str, step: str) -> Iterator[Report]:
        print(f"{step}.", file=sys.stderr)
        entry = within.setdefault(name, {})
        try:
            yield entry
        except Exception as error:  # on a new GPU, any library may raise anything
            known = isinstance(error, KernelpickError)
            entry["failed"] = str(error) if known else traceback.format_exc(limit=-3).strip()
        save()

    save()
    try:
        passed = []
        for engine in engines:
            with reporting(report["engines"], engine.name, f"Checking {engine.name}") as entry:
                problems, kernels = Host(engine).problems(count, 0), source_digests(engine)[0]
                packs = {each.name for each in _checked(engine)}
                if entry.get("kernels") != kernels or entry["packs"].keys() != packs:
                    entry.clear()
                    entry |= {"kernels": kernels, "packs": _check(engine, problems)}
                if sweep and any(OK in pack.get("statuses", ()) for pack in entry["packs"].values()):
                    passed.append((engine, problems, replace(sweep, adds_large=True)))
        if calibration:
            with reporting(report, CALIBRATION, "Calibrating") as entry:
                wanted = {"budget": f"{calibration.budget:g} s", "fit": calibration.fit}
                if not wanted.items() <= entry.items():
                    entry |= calibrate(None, calibration) | wanted
        for engine, problems, options in passed:
            with reporting(report["engines"], engine.name, f"Sweeping {engine.name}") as entry:
                entry["sweep"] = sweep_engine(engine, problems, out / engine.name.replace(":", "-"), options)
    finally:  # so that a run which is stopped leaves what it has measured
        sweeps = sorted(each.parent for each in out.glob(f"*/{SETTINGS}"))
        write_archive(file, report, sweeps, scrubber(out, device.uuid))
    return report


def _passed_earlier(file: Path, setting: Report) -> Report:
    """The parts of a report that had no fault, if it was made on this device and with these versions."""
    with suppress(InputError, OSError, ValueError, LookupError, TypeError, AttributeError):
        earlier = read_json(file)
        if all(earlier[name] == value for name, value in setting.items()):
            faults = set(faults_in(earlier))
            engines = {
                name: entry
                for name, entry in earlier["engines"].items()
                if "packs" in entry and faults.isdisjoint([name, *entry["packs"]])
            }
            calibrated = (
                CALIBRATION not in faults and Path(earlier.get(CALIBRATION, {}).get("timings", file)).is_dir()
            )
            return {"engines": engines} | ({CALIBRATION: earlier[CALIBRATION]} if calibrated else {})
    return {}


def _checked(engine: EngineSpec) -> list[Pack]:
    return [pack for pack in engine.packs if pack.runs != "when_named"]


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
        large = session.large_problems()
        problems = [*large, *problems]
        batches: list[Batch] = []
        for pack in _checked(spec):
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
