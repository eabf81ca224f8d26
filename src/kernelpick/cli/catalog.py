"""The commands that look at an engine, with no GPU: `validate`, `expand`, `explain` and `compile`."""

import itertools
import json
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from kernelpick.cache.files import replace_file
from kernelpick.cli.choosing import (
    BackendOption,
    CallsOption,
    KnobOption,
    VariantOption,
    find_decorated,
    read_cases,
)
from kernelpick.cli.common import (
    EngineArgument,
    JsonOption,
    TargetOption,
    counted,
    make_folder,
    print_json,
    print_table,
    printable,
    printable_lines,
)
from kernelpick.runtime import registry
from kernelpick.runtime.engine import Engine
from kernelpick.runtime.resolver import Build
from kernelpick.validation import folders as validation
from kernelpick.validation.functions import check_spec
from kernelpick.variants.errors import InputError, suggest, warn

MOST_SHOWN = 40  # of the things that need hipDNN, of which a large pack has thousands
ProblemOption = Annotated[
    list[str] | None,
    typer.Option("--problem", "-p", help="Such as m=64,n=4096,k=4096,dtype=bf16, for contiguous tensors."),
]


def validate(
    paths: Annotated[
        list[str],
        typer.Argument(metavar="PATH...", help="Folders, files, engines' names, or file.py:kernel."),
    ],
    as_json: JsonOption = False,
) -> None:
    kernels = {each: kernel.spec for each in paths if (kernel := find_decorated(each))}
    kernels |= {each: registry.engine(each)._spec for each in paths if _is_a_function_engine(each)}
    found = [path for each in paths if each not in kernels for path in _locate(each)]
    imported = validation.Report(functions=[*itertools.starmap(check_spec, kernels.items())])
    report = sum(map(validation.validate, dict.fromkeys(found)), imported)
    faults = report.of_kind("fault")
    if as_json:
        print_json(report.to_json())
    else:
        _print(report)
    if faults:
        raise typer.Exit(2)


def _is_a_function_engine(name: str) -> bool:
    """One that is named is imported. A path's files are only read."""
    if ".py:" in name:
        return not registry.names_a_kernel(name)
    return not os.path.exists(name) and any(map(registry.function_engines, _locate(name)))  # noqa: PTH110


def _locate(name: str) -> list[Path]:
    if os.path.exists(name):  # noqa: PTH110 (Path.exists raises for a long name)
        return [Path(name)]
    shipped, registered = registry.shipped(), registry.registered()
    if folder := shipped.get(name.removeprefix("kernelpick:")):
        return [folder]
    claims = [each for each in registered if name in each.names]
    for each in (each for each in claims if each.folder is None):
        raise InputError(f"{each.origin} is broken: {each.fault}")
    if not claims:
        hint = suggest(name, [*shipped, *(each.label for each in registered)])
        raise InputError(
            f"{name!r} is neither a path nor an engine; {'check it' if os.sep in name else hint}"
        )
    return [each.folder for each in claims if each.folder]


def _print(report: validation.Report) -> None:
    for note in report.of_kind("note"):
        print(printable(f"note: {note}"))
    needs = report.of_kind("needs_hipdnn")
    for need in needs[:MOST_SHOWN]:
        print(printable(f"not runnable here: {need}"))
    if len(needs) > MOST_SHOWN:
        print(f"not runnable here: {len(needs) - MOST_SHOWN:,} more, which --json lists")
    if faults := report.of_kind("fault"):
        print(*(printable(f"error: {fault}") for fault in faults), sep="\n", file=sys.stderr)
        return
    for function in report.functions:
        print(printable(f"{function.name}: {counted(function.variants, 'variant')}"))
    if not report.files:
        print(f"No faults in {counted(len(report.functions), 'template')}.")
        return
    for engine in report.engines:
        sizes = [counted(engine.packs, "pack"), counted(engine.templates, "template")]
        sizes += [] if engine.variants is None else [counted(engine.variants, "variant")]
        print(f"{engine.name}: {', '.join(sizes)}{'' if engine.runnable else '; only hipDNN can run it'}")
    print(f"No faults in {counted(report.files, 'descriptor')}{'' if report.engines else ', and no engine'}.")


def expand(
    engine: EngineArgument,
    target: Annotated[
        str | None, typer.Option(help="List only the variants for this arch or product.")
    ] = None,
    count: Annotated[bool, typer.Option("--count", help="Print only how many there are.")] = False,
    as_json: JsonOption = False,
) -> None:
    kernel = find_decorated(engine)
    opened = Engine(kernel.spec) if kernel else registry.engine(engine)
    variants = opened.variants(target)
    if not len(variants):
        warn(f"{opened.name} has no variant{f' for {target}' if target else ''}; `validate` may say why")
    if count:
        print(len(variants))
    elif as_json:
        print("[", end="")
        for place, variant in enumerate(variants):
            print("," if place else "", json.dumps(variant.to_json()), sep="\n  ", end="")
        print("\n]")
    else:
        rows = ([variant.id, variant.template.name, *variant.metadata.values()] for variant in variants)
        print_table(["id", "template", *opened._spec.fields], rows)


def explain(
    engine: EngineArgument,
    problem: ProblemOption = None,
    calls: CallsOption = None,
    target: TargetOption = None,
    variant: VariantOption = None,
    knob: KnobOption = None,
    backend: BackendOption = None,
    as_json: JsonOption = False,
) -> None:
    cases = read_cases(engine, problem, calls, target, (variant, knob, backend))
    explanations = {repr(each): each for each in (case.explain() for case in cases)}
    if as_json:
        _print_each([each.to_json() for each in explanations.values()])
    else:
        print(printable_lines("\n\n\n".join(explanations)))


def compile(
    engine: EngineArgument,
    out: Annotated[Path, typer.Option("--out", "-o", help="The folder for the code objects.")],
    problem: ProblemOption = None,
    calls: CallsOption = None,
    target: TargetOption = None,
    variant: VariantOption = None,
    knob: KnobOption = None,
    backend: BackendOption = None,
    as_json: JsonOption = False,
) -> None:
    builds = [case.build() for case in read_cases(engine, problem, calls, target, (variant, knob, backend))]
    make_folder(out)
    files: dict[str, list[bytes]] = {}
    results = [_write_binaries(build, out, files) for build in builds]
    if as_json:
        _print_each(results)
        return
    for (program, _, passed_over), result in zip(builds, results, strict=True):
        for each, reason in passed_over:
            print(printable_lines(f"Passed over {each}: {reason}"))
        origin, launches = "From the cache" if result["cached"] else "Compiled", result["launches"]
        print(printable_lines(f"{origin} for {program.target}: {program.variant} ({program.variant.id})"))
        if launches:
            print_table(list(launches[0]), [list(launch.values()) for launch in launches])
        else:
            print("The problem is empty, so there is nothing to launch.")


def _write_binaries(build: Build, out: Path, files: dict[str, list[bytes]]) -> dict[str, Any]:
    """`files` holds the binaries written under each name: calls may need several of one variant."""
    program, binaries, passed_over = build
    launches = []
    for step, compiled in zip(program.steps, binaries, strict=True):
        binary, name = compiled.binary, f"{step.name}-{program.variant.id[:8]}"
        namesakes = files[name] = [*dict.fromkeys([*files.get(name, ()), binary.code])]
        number = namesakes.index(binary.code)
        file = out / f"{name}{f'-{number + 1}' if number else ''}.{binary.suffix}"
        replace_file(file, binary.code)
        shape = {"grid": step.grid, "threads": binary.threads}
        launches.append({"file": str(file), "symbol": binary.name, **shape, **binary.facts})
    return {
        "cached": all(compiled.cached for compiled in binaries),
        "target": program.target.to_json(),
        "problem": program.problem.values,
        "winner": program.variant.to_json(),
        "files": [launch["file"] for launch in launches],
        "launches": launches,
        "workspace_bytes": program.workspace_bytes,
        "passed_over": [{**each.to_json(), "reason": str(reason)} for each, reason in passed_over],
    }


def _print_each(results: list[dict[str, Any]]) -> None:
    """One problem's JSON, or a list for several recorded calls."""
    print_json(results[0] if len(results) == 1 else results)
