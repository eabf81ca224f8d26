"""The commands `sweep`, `calibrate` and `bringup`. They import torch and scikit-learn only as they run."""

import signal
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from kernelpick.cli.choosing import read_pairs
from kernelpick.cli.common import JsonOption, counted, print_json, printable_lines, read_names
from kernelpick.runtime import registry
from kernelpick.variants.engine import EngineSpec
from kernelpick.variants.errors import InputError, KernelpickError
from kernelpick.variants.problem import Problem
from kernelpick.variants.target import find_target

DEFAULT_PROBLEMS = 4000
OutOption = Annotated[
    Path, typer.Option("--out", "-o", help="The run folder. Repeat a command to resume it.")
]


def sweep(
    engine: Annotated[str | None, typer.Argument(metavar="[ENGINE]", help="A name, or a folder.")] = None,
    out: OutOption = Path("sweep"),
    budget: Annotated[
        str | None, typer.Option(help="A time (5m, the default), a share of a replay's rows (10%), or 'all'.")
    ] = None,
    problems: Annotated[Path | None, typer.Option(help="A table of problems. Default: the pack's.")] = None,
    fixed: Annotated[list[str] | None, typer.Option("-p", help="Symbols that the table lacks.")] = None,
    draw: Annotated[int, typer.Option(min=1, help="Problems to draw from the pack.")] = DEFAULT_PROBLEMS,
    samples: Annotated[int, typer.Option(min=1, help="Timings of each of a problem's fastest.")] = 5,
    timeout: Annotated[float, typer.Option(min=0.1, help="Seconds after which a launch has hung.")] = 20,
    seed: Annotated[int, typer.Option(min=0)] = 0,
    dask: Annotated[str | None, typer.Option(help="A Dask scheduler's address, or 'local'.")] = None,
    fit: Annotated[bool, typer.Option(help="Fit a model to the timings.")] = True,
    install: Annotated[bool, typer.Option(help="Install it, unless the present one is better.")] = True,
    force: Annotated[bool, typer.Option("--force", help="Install it even then.")] = False,
    compare: Annotated[bool, typer.Option("--compare", help="Score guided against random search.")] = False,
    check: Annotated[bool, typer.Option("--check", help="Only validate the engine, with no GPU.")] = False,
    replay: Annotated[Path | None, typer.Option(help="Search this table in place of a GPU.")] = None,
    problem: Annotated[str | None, typer.Option(help="With --replay: the problem's columns.")] = None,
    variant: Annotated[str | None, typer.Option(help="With --replay: the variant's columns.")] = None,
    time: Annotated[str | None, typer.Option(help="With --replay: the column of times.")] = None,
    target: Annotated[str | None, typer.Option(help="With --replay or --check: the GPU.")] = None,
    as_json: JsonOption = False,
) -> None:
    from kernelpick.tuning.sweep import comparing, workflow
    from kernelpick.tuning.sweep.options import SweepOptions, read_seconds

    columns = {"--problem": problem, "--variant": variant, "--time": time}
    options = SweepOptions(seed=seed, samples=samples, timeout=timeout, fit=fit, install=install, force=force)
    if replay:
        others = {"ENGINE": engine, "--problems": problems, "-p": fixed, "--dask": dask, "--check": check}
        _refuse("with --replay", others)
        if not (problem and variant and time and target):
            missing = [name for name, value in (columns | {"--target": target}).items() if not value]
            raise InputError(f"--replay needs {', '.join(missing)}")
        from kernelpick.tables.timings import read_timings
        from kernelpick.tuning.dataset import Dataset

        timings = read_timings(replay, read_names(problem), read_names(variant), time)
        table = Dataset(timings, find_target(target), origin={"replay": replay.name})
        run = comparing.compare_on_table if compare else workflow.sweep_table
        result = run(table, budget or "10%", out, replace(options, time=time))
    elif check:
        _refuse("without --replay", columns)
        from kernelpick.tuning.sweep.preflight import preflight

        specs = [registry.engine(name)._spec for name in ([engine] if engine else registry.shipped())]
        targets = [find_target(name) for name in ([target] if target else ["gfx942", "sm_90"])]
        result = {
            each.name: preflight(each, _problems(each, problems, fixed, draw, seed), targets)
            for each in specs
        }
    else:
        _refuse("without --replay", columns | {"--target": target})
        if engine is None:
            raise InputError("name an ENGINE to sweep, or give --replay TABLE")
        options = replace(options, budget=read_seconds(budget or "5m"), dask=dask, adds_large=not problems)
        spec = registry.engine(engine)._spec
        chosen = _problems(spec, problems, fixed, draw, seed)
        result = (comparing.compare_on_gpu if compare else workflow.sweep_engine)(spec, chosen, out, options)
    (print_json if as_json else _print_tree)(result)


def calibrate(
    out: Annotated[
        Path | None, typer.Option("--out", "-o", help="The timings' folder. Default: in the data folder.")
    ] = None,
    budget: Annotated[str, typer.Option(help="The time for measuring and fitting, or 'all'.")] = "5m",
    kernels: Annotated[str | None, typer.Option(help="Only these of the corpus: matmul,softmax.")] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**31)] = 0,
    fit: Annotated[bool, typer.Option(help="Fit a general model to all the folder's timings.")] = True,
    install: Annotated[bool, typer.Option(help="Install it, unless the present one is better.")] = True,
    force: Annotated[bool, typer.Option("--force", help="Install it even then.")] = False,
    as_json: JsonOption = False,
) -> None:
    from kernelpick.tuning.sweep import calibration
    from kernelpick.tuning.sweep.options import SweepOptions, read_seconds

    options = SweepOptions(read_seconds(budget), seed=seed, fit=fit, install=install, force=force)
    (print_json if as_json else _print_tree)(calibration.calibrate(out, options, read_names(kernels)))


def bringup(
    engines: Annotated[list[str] | None, typer.Argument(help="Default: every shipped engine.")] = None,
    out: OutOption = Path("bringup"),
    budget: Annotated[str, typer.Option(help="The time for each engine's sweep, and to calibrate.")] = "5m",
    sweep: Annotated[bool, typer.Option(help="Sweep each engine after checking it.")] = True,
    calibrate: Annotated[
        bool | None, typer.Option(help="Also run `calibrate`. Default: when every engine is swept.")
    ] = None,
    fit: Annotated[bool, typer.Option(help="Fit and install a model after each sweep.")] = True,
    as_json: JsonOption = False,
) -> None:
    from kernelpick.tuning.sweep.archive import REPORT
    from kernelpick.tuning.sweep.bringup import bring_up, faults_in
    from kernelpick.tuning.sweep.options import SweepOptions, read_seconds

    options = SweepOptions(read_seconds(budget), fit=fit)
    specs = [registry.engine(name)._spec for name in engines or registry.shipped()]
    calibration = options if (sweep and not engines if calibrate is None else calibrate) else None
    with ExitStack() as restore:
        # A lost connection or a job's time limit then acts as Ctrl-C does, except under `nohup`.
        for number in (signal.SIGHUP, signal.SIGTERM):
            if signal.getsignal(number) != signal.SIG_IGN:
                restore.callback(signal.signal, number, signal.signal(number, signal.default_int_handler))
        report = bring_up(specs, out, DEFAULT_PROBLEMS, options if sweep else None, calibration)
    if as_json:
        print_json(report)
    else:
        print(printable_lines("\n".join(_bringup_summary(report))))
        print(f"\n{out / REPORT} has the details. The file to send us is {report['file']}.")
    if faults := faults_in(report):
        raise KernelpickError(f"{', '.join(faults)} did not pass; {out / REPORT} says why")


def _bringup_summary(report: Mapping[str, Any]) -> Iterator[str]:
    versions = ", ".join(f"{name} {each}" for name, each in report["versions"].items() if each)
    yield f"{report['device']} ({report['target']['arch']}), with {versions}"
    for name, entry in report["engines"].items():
        yield f"\n{name}"
        for pack, found in entry.get("packs", {}).items():
            verdict = "passed" if found.get("passed") else "FAILED" if "passed" in found else "skipped"
            reason = found.get("skipped") or next(iter((found.get("faults") or {}).values()), "")
            yield f"  {verdict:7} {pack}" + (
                f": {reason.splitlines()[0]}" if verdict != "passed" and reason else ""
            )
        yield from _timing_summary(entry | entry.get("sweep", {}), "problem")
    if calibration := report.get("calibration"):
        yield "\ncalibration"
        yield from _timing_summary(calibration, "kernel")


def _timing_summary(found: Mapping[str, Any], noun: str) -> Iterator[str]:
    if statuses := found.get("statuses"):
        counts = ", ".join(f"{count:,} {status}" for status, count in statuses.items())
        yield f"  timed   {counted(found[f'{noun}s'], noun)}: {counts}"
    if verdict := found.get("verdict") or found.get("summary"):
        yield f"  model   {'installed' if found.get('installed') else 'not installed'}: {verdict}"
    if "failed" in found:
        yield f"  FAILED  {found['failed'].splitlines()[-1]}"


def _refuse(when: str, given: Mapping[str, object]) -> None:
    for name in filter(given.get, given):
        raise InputError(f"{name} cannot be used {when}")


def _problems(
    spec: EngineSpec, table: Path | None, fixed: list[str] | None, count: int, seed: int
) -> list[Problem]:
    if table is not None:
        from kernelpick.tables.problems import read_problems

        return read_problems(table, spec.signature, read_pairs("-p", fixed or []))
    _refuse("without --problems", {"-p": fixed})
    from kernelpick.tuning.harness.host import Host

    return Host(spec).problems(count, seed)


def _print_tree(result: dict[str, Any], indent: str = "") -> None:
    for key, value in result.items():
        label = f"{indent}{key}:"
        if isinstance(value, dict):
            print(label)
            _print_tree(value, indent + "  ")
        elif isinstance(value, list):
            print(label, ", ".join(map(str, value)))
        elif value is not None:
            print(label, f"{value:,}" if type(value) is int else value)
