"""`bringup`: checking every engine on a new GPU, calibrating it, and sweeping the engines."""

import itertools
import json
import os
import sys
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch

from kernelpick import __version__
from kernelpick.cache.files import replace_file
from kernelpick.heuristics.pick.rules import PickOptions, backends_of, for_interpreter, packs_for
from kernelpick.heuristics.pick.selector import Selector
from kernelpick.heuristics.search.protocol import COMPILE_ERROR, OK, REJECTING, Batch, Outcome
from kernelpick.jit.backend import compiler_versions, context_of
from kernelpick.jit.device import current_device
from kernelpick.runtime.models import source_digests
from kernelpick.tuning.harness.cluster import Cluster, LocalCluster, open_cluster
from kernelpick.tuning.harness.host import Host
from kernelpick.tuning.install import selector_of
from kernelpick.tuning.sweep.archive import CALIBRATION, REPORT, scrubber, write_archive
from kernelpick.tuning.sweep.background import BackgroundFits
from kernelpick.tuning.sweep.calibration import calibrate, usual_folder
from kernelpick.tuning.sweep.folder import SETTINGS, OtherSweepError, Report, RunFolder
from kernelpick.tuning.sweep.options import SweepOptions
from kernelpick.tuning.sweep.space import EngineSpace
from kernelpick.tuning.sweep.workflow import SweepSession, fit_sweep, needs_fit
from kernelpick.variants.descriptors.files import read_json
from kernelpick.variants.engine import EngineSpec, Pack
from kernelpick.variants.errors import InputError, KernelpickError, NoVariantError
from kernelpick.variants.problem import Problem
from kernelpick.variants.template import TEMPLATE, Metadata

PROBLEMS, TOP_K = 8, 3  # problems that each pack is checked on, and variants on each
LEAST_CALIBRATION = 30  # seconds, of one that is resumed; in less, it may time nothing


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
    for name, times in Counter(each.name for each in engines).items():
        if times > 1:
            raise InputError(f"{times} of the engines are called {name}; give it once")
    versions = {"kernelpick": __version__, "torch": str(torch.__version__), "hip": torch.version.hip}
    setting = {
        "device": device.name,
        "target": device.target.to_json(),
        "versions": {**versions, **compiler_versions()},
    }
    file = out / f"kernelpick-{device.target.product}.zip"
    report: Report = setting | {"engines": {}} | _passed_earlier(out / REPORT, setting) | {"file": str(file)}

    run = _Run(out, report)
    run.save()
    try:
        passed = run.check(engines, count, sweep and replace(sweep, adds_large=True))
        if calibration:
            run.calibrate(calibration)
        run.sweep(passed)
    finally:  # so that a run which is stopped leaves what it has measured
        sweeps = sorted(each.parent for each in out.glob(f"*/{SETTINGS}"))
        write_archive(file, report, sweeps, scrubber(out, device.uuid))
    return report


class _Sweep(NamedTuple):
    """One that is yet to run."""

    engine: EngineSpec
    options: SweepOptions
    problems: Sequence[Problem]
    space: EngineSpace | None = None  # if it was made while the check's variants compiled


class _Run:
    """The steps of one bring-up. Each writes what it found, or why it failed, to the report."""

    def __init__(self, out: Path, report: Report) -> None:
        self._out, self._report, self._started = out, report, time.monotonic()

    def save(self) -> None:
        replace_file(self._out / REPORT, json.dumps(self._report, indent=2) + "\n")

    def check(self, engines: Sequence[EngineSpec], count: int, sweep: SweepOptions | None) -> list[_Sweep]:
        """Gives the sweeps of the engines that can run. All the engines' variants compile side by side."""
        entries, checks, sweeps = self._report["engines"], {}, []
        with _cluster_on_demand() as cluster:
            for engine in engines:
                with self._step(entries, engine.name, f"Preparing {engine.name}") as entry:
                    problems, kernels = Host(engine).problems(count, 0), source_digests(engine)[0]
                    packs, space = {each.name for each in _checked(engine)}, None
                    if entry.get("kernels") != kernels or entry["packs"].keys() != packs:
                        entry.clear()
                        checks[engine.name] = kernels, _start_check(engine, problems, cluster)
                        if sweep:
                            space = SweepSession(engine, cluster(), sweep).space(problems)
                            space.classify()
                    sweeps += [_Sweep(engine, sweep, problems, space)] if sweep else []
            for name, (kernels, check) in checks.items():
                with self._step(entries, name, f"Checking {name}") as entry:
                    entry |= {"kernels": kernels, "packs": check()}
        return [each for each in sweeps if _ran(entries[each.engine.name])]

    def calibrate(self, options: SweepOptions) -> None:
        with self._step(self._report, CALIBRATION, "Calibrating") as entry:
            wanted = {"budget": f"{options.budget:g} s", "fit": options.fit}
            if wanted.items() <= entry.items():
                return
            spent, started = entry.pop("stopped_after", 0), time.monotonic()
            left = max(options.budget - spent, min(options.budget, LEAST_CALIBRATION))
            try:
                entry |= calibrate(None, replace(options, budget=left)) | wanted
            except KeyboardInterrupt:
                entry["stopped_after"] = round(spent + time.monotonic() - started)
                raise
            finally:
                if (folder := usual_folder(self._report["target"]["arch"], self._report["device"])).is_dir():
                    entry.setdefault("timings", str(folder))

    def sweep(self, sweeps: Sequence[_Sweep]) -> None:
        """Each model is fitted during the sweeps that follow it, and the last one here, on every core."""
        entries, fits = self._report["engines"], dict[str, Callable[[], Report]]()
        with closing(BackgroundFits()) as background:
            with _cluster_on_demand() as cluster:
                for engine, options, problems, space in sweeps:
                    with self._step(entries, engine.name, f"Sweeping {engine.name}") as entry:
                        out = self._out / engine.name.replace(":", "-")
                        cluster().drop_compiles()
                        session = SweepSession(engine, cluster(), options)
                        entry["sweep"] = _sweep(session, space or session.space(problems), out)
                        if not needs_fit(entry["sweep"], options, session.installs_for):
                            continue
                        if engine is sweeps[-1].engine:
                            fits[engine.name] = partial(fit_sweep, out, options, session.installs_for)
                        else:
                            fits[engine.name] = background.start(out, options, session.installs_for).result
            for name, fit in reversed(fits.items()):
                with self._step(entries, name, f"Fitting {name}") as entry:
                    entry["sweep"] = fit()

    @contextmanager
    def _step(self, within: Report, name: str, step: str) -> Iterator[Report]:
        minutes, seconds = divmod(round(time.monotonic() - self._started), 60)
        print(f"[{minutes}:{seconds:02}] {step}.", file=sys.stderr)
        entry = within.setdefault(name, {})
        try:
            yield entry
        except Exception as error:  # on a new GPU, any library may raise anything
            known = isinstance(error, KernelpickError)
            entry["failed"] = str(error) if known else traceback.format_exc(limit=-3).strip()
        finally:
            self.save()


def _sweep(session: SweepSession, space: EngineSpace, out: Path) -> Report:
    """An earlier sweep on another GPU, or with other kernels or compilers, is moved to `earlier`."""
    with suppress(OtherSweepError), RunFolder(out).held() as folder:
        return session.sweep(space, folder)
    aside = out.parent / "earlier" / time.strftime("%Y%m%d-%H%M%S") / out.name
    print(f"The sweep in {out} cannot be resumed, so it is now in {aside}.", file=sys.stderr)
    os.renames(out, aside)
    with RunFolder(out).held() as folder:
        return session.sweep(space, folder)


@contextmanager
def _cluster_on_demand() -> Iterator[Callable[[], LocalCluster]]:
    """Its processes take seconds to start, so the engines share them."""
    with ExitStack() as stack:
        yield cache(lambda: cast(LocalCluster, stack.enter_context(open_cluster(None))))


def _ran(entry: Report) -> bool:
    return any(OK in pack.get("statuses", ()) for pack in entry.get("packs", {}).values())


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


def _start_check(
    spec: EngineSpec, offered: Sequence[Problem], cluster: Callable[[], Cluster]
) -> Callable[[], Report]:
    """Starts compiling. Gives a function that runs the variants, and says what each pack did."""
    session = SweepSession(spec, cluster(), SweepOptions(samples=1))
    selector, large = selector_of(spec, session.target), session.large_problems()
    packs: Report = {}
    chosen: list[tuple[Problem, list[Metadata]]] = []
    for pack in _checked(spec):
        packs[pack.name] = {"backend": ", ".join(sorted(backends_of(pack)))}
        if pack not in packs_for(spec, session.target.arch):
            packs[pack.name]["skipped"] = f"it is not for {session.target.arch}"
            continue
        if backends_of(pack) == {"flydsl"} and not context_of(session.target)["compiler.flydsl"]:
            packs[pack.name]["skipped"] = "it needs a supported FlyDSL (see `kernelpick doctor`)"
            continue
        options = PickOptions(knobs={"pack": pack.name})
        options = for_interpreter(spec, options) if session.interpreted else options
        try:
            chosen += _leaders(selector, options, large, offered)
        except NoVariantError as error:
            packs[pack.name]["skipped"] = str(error)
    problems = list(dict.fromkeys(problem for problem, _ in chosen))
    run = session.start(problems, [Batch(problems.index(problem), rows) for problem, rows in chosen])

    def finish() -> Report:
        session.rejecter.finish(problems, outcomes := run())
        for pack in spec.packs:
            templates = {str(template.id) for template in pack.templates}
            if own := [each for each in outcomes if each.variant[TEMPLATE] in templates]:
                packs[pack.name] |= _verdict(own, problems)
        return packs

    return finish


def _leaders(
    selector: Selector, options: PickOptions, large: Sequence[Problem], usual: Sequence[Problem]
) -> list[tuple[Problem, list[Metadata]]]:
    """The top-ranked variants, on the large problems and the first usual ones. Raises if none has any."""
    refusals = []

    def taken(problems: Sequence[Problem]) -> Iterator[tuple[Problem, list[Metadata]]]:
        for problem in problems[: 25 * PROBLEMS]:
            try:
                top = itertools.islice(selector.candidates(problem, options), TOP_K)
                yield problem, [variant.row for variant in top]
            except NoVariantError as error:
                refusals.append(error)

    if not (found := [*taken(large), *itertools.islice(taken(usual), PROBLEMS)]):
        raise refusals[-1]
    return found


def _verdict(outcomes: Sequence[Outcome], problems: Sequence[Problem]) -> Report:
    statuses = Counter(each.status for each in outcomes)
    faults = {
        f"{problems[each.problem]} with {json.dumps(each.variant)}": f"{each.status}: {each.reason}"
        for each in outcomes
        if each.status in (*REJECTING, COMPILE_ERROR)
    }
    passed = OK in statuses and REJECTING.isdisjoint(statuses)
    return {"passed": passed, "statuses": dict(statuses), "faults": faults or None}
