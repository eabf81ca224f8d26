"""The `calibrate` command's steps: sweep the corpus on this GPU, and fit and install its general model."""

import platform
import re
import sys
import time
import uuid
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from kernelpick import __version__, settings
from kernelpick.cache.files import try_writing
from kernelpick.heuristics.general.model import save_general
from kernelpick.heuristics.search.protocol import COMPILE_ERROR, OK, UNCHECKED
from kernelpick.runtime.models import find_general
from kernelpick.tuning.corpus import CASES, timings
from kernelpick.tuning.corpus.fitting import fit_files, install
from kernelpick.tuning.corpus.scheduler import CorpusScheduler
from kernelpick.tuning.harness.cluster import common_device, open_cluster
from kernelpick.tuning.progress import showing_progress
from kernelpick.tuning.sweep.folder import Report
from kernelpick.tuning.sweep.options import SweepOptions
from kernelpick.tuning.sweep.scheduler import Clock
from kernelpick.variants.errors import InputError, KernelpickError, refusing_unwritable, suggest

FIT_SECONDS, FIT_SHARE = 30, 0.25  # the lesser is kept from the budget for the fit
MODEL = "general.json"
COMPILE_SECONDS = 30  # a slower config is not worth the others that it would keep waiting


def calibrate(out: Path | None, options: SweepOptions, kernels: Sequence[str] = ()) -> Report:
    """Adds a file of timings to `out`, or else to this GPU's place in the data folder."""
    for name in set(kernels) - CASES.keys():
        raise InputError(f"the corpus has no kernel {name!r}; {suggest(name, CASES)}")
    names = [name for name in CASES if name in kernels or not kernels]
    with open_cluster(None, COMPILE_SECONDS) as cluster:
        device = common_device(cluster.devices)
        folder = out or usual_folder(device["target"]["arch"], device["name"])
        scheduler = CorpusScheduler(names, _rounds_in(folder, device["name"]), cluster, options.seed)
        seconds = options.budget - options.fit * min(FIT_SECONDS, FIT_SHARE * options.budget)
        file = folder / f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:8]}{timings.SUFFIX}"
        report = _sweep(scheduler, Clock(seconds, 0, cluster.compilers), file, device, names)
    if not report["statuses"].get(OK):
        name, reason = next(iter((report["faults"] or {}).items()), ("", ""))
        cause = f"{name} failed with {reason}" if name else "raise the budget"
        raise KernelpickError(f"nothing was timed; {cause}")
    return {
        "timings": str(folder),
        **report,
        **(_fit(folder, device["target"]["arch"], options) if options.fit else {}),
    }


def _fit(folder: Path, arch: str, options: SweepOptions) -> Report:
    """To all the folder's timings. The model is left there too, whether or not it is installed."""
    try:
        fitted = fit_files(
            timings.files_in([folder]), find_general(arch)[1], force=options.force, seed=options.seed
        )
    except InputError as error:
        return {"model": None, "installed": None, "summary": f"{error}; run it again to add more"}
    save_general(fitted.model, folder / MODEL)
    place = str(install(fitted.model)) if options.install and fitted.replaces else None
    return {"model": str(folder / MODEL), "installed": place, **fitted.report()}


def usual_folder(arch: str, device: str) -> Path:
    return settings.data_dir() / "calibration" / f"{arch}.{'-'.join(re.findall('[a-z0-9]+', device.lower()))}"


def _rounds_in(folder: Path, device: str) -> Counter[str]:
    """How many rounds each kernel has had. Raises now if this run's file could not join the others."""
    with refusing_unwritable(folder, "name another folder with -o"):
        try_writing(folder)
    rounds: Counter[str] = Counter()
    for file in timings.files_in([folder]) if folder.exists() else ():
        machine, records = timings.read_records(file)
        if machine["device"] != device:
            raise InputError(f"{file} was measured on {machine['device']}, not {device}; name another folder")
        for record in records:
            rounds[record["kernel"]] = max(rounds[record["kernel"]], record["round"] + 1)
    if rounds:
        print(f"Adding to the timings in {folder}.", file=sys.stderr)
    return rounds


def _sweep(
    scheduler: CorpusScheduler, clock: Clock, file: Path, device: Mapping[str, Any], names: Sequence[str]
) -> Report:
    statuses: Counter[str] = Counter()
    timed: set[str] = set()
    failures: dict[str, list[str]] = {}
    log, unwritten = None, []
    with showing_progress(clock.total) as show:
        for line in scheduler.measure(clock):
            unwritten.append(line)
            if scheduler.empty_kernel_us is not None:  # the first line needs it, and it comes with a job
                log = log or timings.Log(file, _machine(device, scheduler.empty_kernel_us, names))
                while unwritten:
                    log.add(unwritten.pop(0))
            for row in line["rows"]:
                statuses[timings.status(row)] += 1
                if "failure" in row:
                    failures.setdefault(line["kernel"], []).append(row["failure"])
                else:
                    timed.add(line["kernel"])
            show(clock.spent, f"{statuses[OK]:,} timings of {len(timed)} kernels")
    faults = {name: _worst(each, timed=name in timed) for name, each in failures.items()}
    return {
        "kernels": len(timed),
        "statuses": dict(statuses),
        "faults": {name: fault for name, fault in faults.items() if fault} or None,
        "not_reached": [name for name in names if name not in timed and name not in failures] or None,
        "spent": round(clock.spent, 1),
    }


def _worst(failures: Iterable[str], *, timed: bool) -> str | None:
    """A config that does not compile or fit is ordinary, unless the kernel has no other."""
    ordinary = (COMPILE_ERROR, UNCHECKED)
    worst = min(failures, key=lambda each: each.startswith(ordinary))
    return None if timed and worst.startswith(ordinary) else worst


def _machine(device: Mapping[str, Any], empty_kernel_us: float, names: Sequence[str]) -> timings.Row:
    target, build = device["target"], {"cuda": torch.version.cuda, "hip": torch.version.hip}
    versions = {"python": platform.python_version(), **device["versions"], **build, "kernelpick": __version__}
    return {
        "device": device["name"],
        "arch": target["arch"],
        "product": target["product"],
        "target": target,
        "empty_kernel_us": empty_kernel_us,
        "versions": versions,
        "kernels": {name: {"kind": CASES[name].kind, "digest": CASES[name].digest} for name in names},
    }
