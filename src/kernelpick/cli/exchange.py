"""The commands that bring files in and out: `new`, `import` and `export`. None of them needs a GPU."""

import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from kernelpick.cli.choosing import (
    BackendOption,
    CallsOption,
    KnobOption,
    VariantOption,
    find_decorated,
    read_options,
    read_pairs,
)
from kernelpick.cli.common import EngineArgument, JsonOption, counted, print_json, print_table, printable
from kernelpick.exchange.folders import new_folder, write_starter
from kernelpick.jit.device import current_device
from kernelpick.runtime import registry
from kernelpick.runtime.winners import save_winners
from kernelpick.variants.engine import EngineSpec
from kernelpick.variants.errors import InputError, KernelpickError, warn
from kernelpick.variants.problem import Problem
from kernelpick.variants.target import Target, find_target

_USUAL_ARCH = "gfx942"
_FORMS = ("function", "descriptors")
_FAILURES_SHOWN = 5
_UNSAMPLED = "no sample problem admits it, or its pack runs only when named; give -p, or --knob pack=NAME"
_MANY = 50  # kernels to compile, which is worth a word


def new(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    name: Annotated[str | None, typer.Option(help="The engine's vendor:name. Default: local:DIR.")] = None,
    form: Annotated[
        str | None, typer.Option(help="Write only the `function`, or only the `descriptors`.")
    ] = None,
) -> None:
    if form not in (None, *_FORMS):
        raise InputError(f"--form is {form!r}; write {' or '.join(_FORMS)}")
    name, module = write_starter(folder, name, [form] if form else _FORMS)
    start = str(folder) if folder.is_absolute() else f"./{folder}"
    path, file = (printable(shlex.quote(each)) for each in (start, f"{start}/{module}"))
    if form != "descriptors":
        print(f"Wrote a function template, in the package {module.parent.name}. Try:\n")
        print(f"  kernelpick validate {path}")
        print(f"  kernelpick explain {file}:column_sums --target gfx942 -p x_0=8192,x_1=1024,x_dtype=fp16")
        print(f"  pip install -e {path}")
        print(f"  kernelpick tune -- python -c 'import {module.parent.name} as m; m.check(1000, 300)'")
    if form is None:
        print("\nThe files at the top are the other form, descriptors; --form writes only one.")
    if form != "function":
        print(f"Wrote the engine {name}. Try:\n")
        print(f"  kernelpick validate {path}")
        print(f"  kernelpick explain {path} --target gfx942 -p n=1000000,dtype=fp16")
        print(f"  kernelpick sweep {path} --budget 1m")


def import_configs(
    files: Annotated[
        list[Path], typer.Argument(metavar="FILE|DIR...", help="vLLM's or AITER's Triton config JSONs.")
    ],
    out: Annotated[
        Path | None, typer.Option("--out", "-o", help="A new folder, for variants.json and winners.csv.")
    ] = None,
    target: Annotated[
        str | None, typer.Option(help="The GPU that they were tuned on, where their names do not say.")
    ] = None,
    rename: Annotated[
        list[str] | None, typer.Option(help="Such as BLOCK_SIZE_M=block_m; an empty name drops the key.")
    ] = None,
    install: Annotated[
        str | None,
        typer.Option(metavar="ENGINE", help="Have this engine or file.py:kernel pick the winners."),
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Replace the winners that were imported before.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    from kernelpick.exchange.configs import reading, winners

    renames = read_pairs("--rename", rename or [])
    families = reading.read_families(files, find_target(target) if target else None, renames)
    described = [winners.describe(family) for family in families]
    if install:
        if len(families) > 1:
            names = f"{families[0].name} and {families[1].name}"
            raise InputError(f"--install takes one kernel's files for one GPU; these include {names}")
        kernel = find_decorated(install)
        spec = kernel.spec if kernel else registry.engine(install)._spec
        table = winners.lookup_table(families[0], spec)
        destination = winners.destination(families[0], spec, force=force)
    if out:
        for entry, folder in zip(described, winners.write_families(families, out), strict=True):
            entry["folder"] = str(folder)
    if install:
        save_winners(destination, table)
    if as_json:
        print_json({"families": described, "model": str(destination) if install else None})
        return
    counts = ["files", "grid_variants", "winners"]
    print_table(
        ["family", *counts], ([each["name"], *(len(each[key]) for key in counts)] for each in described)
    )
    if install:
        print(f"Installed the winners of {spec.name} in {destination}.")
    if out:
        print(f"Wrote {winners.VARIANTS} and {winners.WINNERS} under {out}.")
    elif not install:
        print("Nothing was written; add -o DIR or --install ENGINE.")


def export(
    engine: EngineArgument,
    out: Annotated[Path, typer.Option("--out", "-o", help="A new or empty folder.")],
    problem: Annotated[
        list[str] | None,
        typer.Option(
            "--problem",
            "-p",
            help="What to compile for, such as m=64,n=4096,k=4096,dtype=bf16. Default: the engine's samples.",
        ),
    ] = None,
    problems: Annotated[Path | None, typer.Option(help="A table of problems; -p fills in its gaps.")] = None,
    calls: CallsOption = None,
    target: Annotated[
        str | None,
        typer.Option(help=f"An AMD arch or product. Default: the AMD GPU present, or else {_USUAL_ARCH}."),
    ] = None,
    top: Annotated[int | None, typer.Option(min=1, help="Only this many of each problem's best.")] = None,
    shortlist: Annotated[bool, typer.Option("--shortlist", help="Only the model's shortlist.")] = False,
    variant: VariantOption = None,
    knob: KnobOption = None,
    backend: BackendOption = None,
    as_json: JsonOption = False,
) -> None:
    from kernelpick.bundling.gather import Call, with_large_pools
    from kernelpick.exchange.hipdnn.heuristic import PROBLEMS, distil, neighbours
    from kernelpick.exchange.hipdnn.kernels import Choice, Export, build_kernels

    compiles, given = any((target, top, shortlist, variant, knob, backend)), read_pairs("-p", problem or [])
    if not registry.names_a_kernel(engine):
        if calls:
            raise InputError(
                "--calls is for file.py:kernel; give an engine's record as --problems FILE.jsonl"
            )
    elif given or problems or (compiles and not calls):
        raise InputError(f"{engine} is compiled only for its recorded calls; give --calls, or only -o")
    elif not compiles:
        _export_decorated(engine, calls, out, as_json)
        return
    with new_folder(out) as staged, TemporaryDirectory() as scratch:
        chosen = _amd_target(target, engine, out)
        recorded = {}
        if calls and (kernel := find_decorated(engine, calls)):
            from kernelpick.exchange.decorated import write_engine

            recorded = write_engine(kernel, calls, chosen, Path(scratch))
        opened = registry.engine(scratch if calls else engine)
        spec = opened._spec
        spec.signature.check_runnable()
        if spec.function:
            same = shlex.join([engine, "-o", str(out), "--target", chosen.arch])
            raise InputError(
                f"{spec.name} is a Python function, and hipDNN needs its launches as formulas; "
                f"for a problem's code objects, run `kernelpick compile {same} -p ...`"
            )
        if out.resolve().is_relative_to(spec.folder):
            raise InputError(f"{out} would be a second engine in {spec.folder}; name a folder outside it")
        options, sampled = read_options(spec, variant, knob, backend), not (given or problems or calls)
        choice = Choice(options, top, shortlist, sampled, recorded)
        read = [*recorded] or _problems(spec, given, problems)
        if not recorded:
            read += [call.problem for call in with_large_pools([*map(Call, read)], spec.signature)]
        with _progress(chosen.arch) as on_progress:
            kernels, failures = build_kernels(opened, chosen, read, choice, on_progress)
        reasons = [f"{each} ({each.id}): {reason}" for each, reason in failures.items()]
        if not kernels:
            cause = f"the first is {reasons[0]}" if reasons else "none on the shortlist fits the problems"
            raise KernelpickError(f"no variant of {spec.name} could be exported; {cause}")
        conditions = [(each.variant, [*each.conditions.values()]) for each in kernels]
        model = next(iter(opened._resolver(chosen).models.values()), None)
        others = [] if recorded else [*neighbours(read)]
        with suppress(InputError, ImportError):  # with problems given, an export needs no host module
            others += [] if recorded else _samples(spec, PROBLEMS)
        heuristic = distil(spec, chosen, conditions, [*read, *others], recorded or model)
        ukds = Export(spec, chosen, kernels, staged).write(heuristic)
    for reason in reasons[:_FAILURES_SHOWN]:
        warn(f"left out {reason}", stacklevel=1)
    if choice.sampled and not (top or shortlist or choice.options):  # every variant was asked for
        tried = {*failures, *(each.variant for each in kernels)}
        failures |= {
            each: _UNSAMPLED for each in opened._resolver(chosen).selector().native() if each not in tried
        }
    native = sum("dispatch_symbol" in each.dispatch for each in kernels)
    if as_json:
        listed = [{"id": ukd["id"], "variant": ukd["provenance"]["variant"]} for ukd in ukds]
        left_out = [{**each.to_json(), "reason": reason} for each, reason in failures.items()]
        written = {"folder": str(out), "target": chosen.to_json(), "kernels": listed, "left_out": left_out}
        ranker = {"distilled_from": heuristic.source, "fidelity": heuristic.fidelity} if heuristic else None
        print_json(written | {"heuristic": ranker})
        return
    variants = len({each.variant for each in kernels})
    print(printable(f"Wrote {counted(len(ukds), 'kernel')} of {counted(variants, 'variant')} to {out}."))
    print(f"The arch is {chosen.arch}{'' if target else '; --target chooses another'}.")
    if choice.sampled:
        print("Each serves problems of the kind in its provenance; -p or --problems chooses the kinds.")
    if heuristic:
        advice = "; `kernelpick bringup` on that GPU fits a model" if heuristic.source == "prior" else ""
        print(f"Its heuristic is distilled from the {heuristic.source}{advice}.")
    if failures:
        print(f"Left out {counted(len(failures), 'variant')}; --json gives every reason.")
    print("hipDNN needs the engine's native graph match", end="")
    print(f", and a native dispatch for {native:,} of the kernels." if native else ".")


def _amd_target(name: str | None, engine: str, out: Path) -> Target:
    if name is None and (device := current_device()) and device.target.vendor == "amd":
        return device.target
    target = find_target(name or _USUAL_ARCH)
    if target.vendor != "amd":
        same = shlex.join([engine, "-o", str(out)])
        raise InputError(
            f"hipDNN takes only AMD's code objects; run `kernelpick export {same} --target {_USUAL_ARCH}`, "
            f"or for a problem's .cubin files, `kernelpick compile {same} --target {target.arch} -p ...`"
        )
    return target


def _problems(spec: EngineSpec, given: dict[str, str], table: Path | None) -> list[Problem]:
    from kernelpick.exchange.hipdnn.kernels import SAMPLES, round_problems, usual_first

    if table:
        from kernelpick.tables.problems import read_problems

        return read_problems(table, spec.signature, given)
    if given:
        return [spec.signature.read(given)]
    return usual_first(_samples(spec, SAMPLES)) or round_problems(spec.signature)


def _samples(spec: EngineSpec, count: int) -> list[Problem]:
    if spec.host:
        from kernelpick.tuning.harness.host import Host

        if (host := Host(spec)).has("problems"):
            return host.problems(count, seed=0)
    return []


@contextmanager
def _progress(arch: str) -> Iterator[Callable[[int, int], None]]:
    from kernelpick.tuning.progress import progress_bar

    def show(done: int, total: int) -> None:
        if not done and total > _MANY:
            bar.print(f"Compiling {total:,} kernels for {arch}; -p, --top or --knob would choose fewer.")
        bar.update(task, completed=done, total=total)

    with progress_bar() as bar:
        task = bar.add_task("Compiling", total=None)
        yield show


def _export_decorated(reference: str, calls: list[Path] | None, out: Path, as_json: bool) -> None:
    from kernelpick.exchange.decorated import write_draft, write_engine

    kernel = find_decorated(reference, calls)
    assert kernel
    with new_folder(out) as staged:
        if calls:
            recorded = write_engine(kernel, calls, None, staged)
        else:
            write_draft(kernel, staged)
    if as_json:
        print_json({"folder": str(out), "template": str(kernel.spec.id)})
    elif calls:
        print(
            f"Wrote an engine to {out}. It runs the {counted(len(recorded), 'recorded call')}, and no other."
        )
    else:
        print(f"Wrote the template to {out}. Only a call has the grid and the tensors, so before it can run:")
        print("declare the tensors in engine.ued.json, finish launch.udd.json, and remove draft.umd.json.")
