"""The commands `fit`, `rank` and `evaluate`. They import pandas and scikit-learn only as they run."""

from __future__ import annotations

import gzip
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kernelpick.cache.files import replace_file, try_writing
from kernelpick.cli.choosing import find_decorated, read_pairs
from kernelpick.cli.common import JsonOption, TargetOption, print_json, print_table, printable, read_names
from kernelpick.heuristics.general.model import save_general
from kernelpick.heuristics.storage import check_destination, load_model, save_model
from kernelpick.runtime import registry
from kernelpick.runtime.models import general_path, installed_path, shipped_path
from kernelpick.variants.engine import EngineSpec
from kernelpick.variants.errors import InputError, KernelpickError, refusing_unwritable, warn

if TYPE_CHECKING:
    from kernelpick.tuning.dataset import Dataset

Sources = Annotated[list[Path], typer.Argument(help="A table, sweeps' folders, or the folder of `tune`.")]
ProblemColumns = Annotated[str | None, typer.Option(metavar="COLS", help="The problem's, such as m,n,k.")]
VariantColumns = Annotated[str | None, typer.Option(metavar="COLS", help="Those that make up a variant.")]
TimeColumn = Annotated[str | None, typer.Option(metavar="COL", help="The times, in any one unit.")]
FactColumns = Annotated[str | None, typer.Option(metavar="COLS", help="Compile facts, such as registers.")]
REPORT = "report.html"
SeedOption = Annotated[int, typer.Option(min=0, max=2**31, help="The same seed gives the same result.")]


def fit(
    sources: Annotated[
        list[Path],
        typer.Argument(help="A table, the timings of `sweep`, `tune` or `calibrate`, or `bringup`'s zip."),
    ],
    problem: ProblemColumns = None,
    variant: VariantColumns = None,
    time: TimeColumn = None,
    facts: FactColumns = None,
    target: TargetOption = None,
    out: Annotated[
        Path | None, typer.Option("--out", "-o", help="The model's folder, or a general model's file.")
    ] = None,
    install: Annotated[bool, typer.Option("--install", help="Write it where launches look for it.")] = False,
    engine: Annotated[str | None, typer.Option(help="Their engine, or file.py:kernel.")] = None,
    fixed: Annotated[list[str] | None, typer.Option("-p", help="Symbols that a table lacks.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace even a better model.")] = False,
    seed: SeedOption = 0,
    as_json: JsonOption = False,
) -> None:
    if install == (out is not None):
        raise InputError("give either -o MODEL, for the model's folder, or --install")
    if any(map(_is_from_bringup, sources)) and not any([problem, variant, time]):
        if any([sources[1:], facts, target, engine, fixed]):
            raise InputError(
                "`bringup`'s file names its own engines and GPU; give it alone, with -o or --install"
            )
        _fit_archive(sources[0], out, force=force, seed=seed, as_json=as_json)
        return
    if any(map(_is_calibration, sources)):
        if any([problem, variant, time, facts, target, engine, fixed]):
            raise InputError(
                "`calibrate`'s timings name their own columns, kernels and GPU; drop those options"
            )
        _fit_general(sources, out, force=force, seed=seed, as_json=as_json)
        return
    from kernelpick.tuning import install as installer
    from kernelpick.tuning.dataset import Columns, read_dataset

    with _warnings_afterwards():
        columns = Columns(read_names(problem), read_names(variant), time, read_names(facts))
        dataset, spec = _with_engine(read_dataset(sources, columns, target), engine, fixed or [])
        if install and "engine" not in dataset.origin:
            raise InputError("--install needs to know whose timings these are; add --engine, or give -o")
        if install and not force:
            installer.refuse_interpreted(dataset.origin)
        destination = out or installed_path(dataset.origin["engine"], dataset.target.arch)
        rivals = [shipped_path(spec, dataset.target.arch)] if install and spec else []
        installer.check_install(dataset, destination, force=force)
        if (aside := Path(f"{destination.resolve()}.refused")).exists():
            check_destination(aside)
    verdict = installer.install(dataset, destination, *rivals, force=force, seed=seed)
    place = destination if verdict.replaced else aside
    if not verdict.replaced:
        save_model(verdict.model, place)
    counts = {
        "timings": len(dataset.timings.time),
        "problems": len(set(dataset.timings.problem.tolist())),
        "variants": len(set(dataset.timings.variant.tolist())),
        "rejected": len(verdict.model.rejected),
        "shortlist": len(verdict.model.shortlist),
    }
    if install and dataset.kind == "sweep" and spec:
        counts["exact_winners"] = installer.install_winners(dataset, spec)
    elif install and dataset.kind == "sweep":
        warn(f"cannot find {dataset.origin['engine']}, so no exact winners were stored; add --engine FOLDER")
    if as_json:
        print_json({**verdict._asdict(), "model": str(place), "target": dataset.target.to_json(), **counts})
    elif verdict.replaced:
        print(f"Fitted for {dataset.target}:", ", ".join(f"{name} {n:,}" for name, n in counts.items()))
        print(f"Wrote {place}: {verdict.summary}.")
    if not verdict.replaced:
        raise KernelpickError(
            f"{destination} is unchanged: {verdict.summary}. The new model is in {place}; or use --force"
        )


def _fit_archive(file: Path, out: Path | None, *, force: bool, seed: int, as_json: bool) -> None:
    from kernelpick.tuning.sweep.archive import fit_archive

    if out and out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file; name a folder for the models")
    results = fit_archive(file, out, force=force, seed=seed)
    if as_json:
        print_json({"models": results})
    else:
        for name, each in results.items():
            done = f"Wrote {each['model']}" if each["replaced"] else f"No model for {name}"
            print(printable(f"{done}: {each['summary']}."))
    if unchanged := [name for name, each in results.items() if not each["replaced"]]:
        raise KernelpickError(f"no model was written for {', '.join(unchanged)}")


def _is_from_bringup(source: Path) -> bool:
    """Its zip under any name, or a folder with its report."""
    if source.is_dir():
        return (source / "report.json").exists() and not (source / "settings.json").exists()
    return source.suffix.lower() == ".zip" or (source.is_file() and zipfile.is_zipfile(source))


def _is_calibration(source: Path) -> bool:
    """By a file's first line, and without the corpus, which needs torch."""
    with suppress(OSError, EOFError, zlib.error, StopIteration):
        file = next(source.glob("*.jsonl.gz")) if source.is_dir() else source
        if file.is_file() and ".jsonl" in file.suffixes:
            with (gzip.open if file.suffix == ".gz" else open)(file, "rb") as lines:
                return b'"empty_kernel_us"' in lines.readline(2**16)
    return False


def _fit_general(sources: list[Path], out: Path | None, *, force: bool, seed: int, as_json: bool) -> None:
    from kernelpick.tuning.corpus import fitting, timings
    from kernelpick.tuning.install import refuse_interpreted

    for other in (each for each in sources if each.is_dir() and not _is_calibration(each)):
        raise InputError(f"{other} has none of `calibrate`'s timings, which cannot be fitted with others")
    files = timings.files_in(sources)
    origin = fitting.origin_of(files)
    if not (out or force):
        refuse_interpreted(origin)
    place = destination = out or general_path(origin["arch"])
    _check_output(destination, files)
    fitted = fitting.fit_into(files, out, force=force, seed=seed)
    if not fitted.replaces:
        place = Path(f"{destination}.refused")
        save_general(fitted.model, place)
    if as_json:
        print_json({"model": str(place), "replaced": fitted.replaces, **fitted.report()})
    else:
        fitted_to = "{timings:,} timings of {kernels} kernels".format(**fitted.report()["fitted_to"])
        print(f"Fitted a general model for {origin['arch']} to {fitted_to}.")
        if scores := fitted.held_out:
            rows = [[name, *(f"{figure:.3f}" for figure in each.values())] for name, each in scores.items()]
            print_table(["efficiency", *scores["new"]], rows)
        if fitted.replaces:
            print(f"Wrote {place}: {fitted.summary}.")
    if not fitted.replaces:
        raise KernelpickError(
            f"{destination} is unchanged: {fitted.summary}. The new model is {place}; or use --force"
        )


def rank(
    model: Annotated[Path, typer.Argument(help="A model's folder.")],
    candidates: Annotated[Path, typer.Argument(help="A table with a row for each problem and variant.")],
    out: Annotated[Path | None, typer.Option("--out", "-o", help="A CSV file. Default: stdout.")] = None,
) -> None:
    from kernelpick.tables.timings import pick_rows

    loaded = load_model(model)
    if out:
        _check_output(out, [candidates])
    with _warnings_afterwards():
        picked = pick_rows(loaded, candidates)
    of_all = f"of {picked.problems:,} problems"
    if picked.out_of_range:
        warn(f"{picked.out_of_range:,} {of_all} lie outside the model's training range; refit to cover them")
    if unpicked := picked.problems - len(picked.table.lines):
        warn(f"{unpicked:,} {of_all} have no pick, as they offer only variants that the model rejects")
    if out:
        replace_file(out, picked.to_csv())
        print(f"Wrote {len(picked.table.lines):,} picks to {out}.")
    else:
        print(picked.to_csv(), end="")


def evaluate(
    sources: Sources,
    problem: ProblemColumns = None,
    variant: VariantColumns = None,
    time: TimeColumn = None,
    facts: FactColumns = None,
    target: TargetOption = None,
    model: Annotated[Path | None, typer.Option(help="Score this model, and fit none.")] = None,
    folds: Annotated[int, typer.Option(help="Each problem is held out in one of them.")] = 5,
    seed: SeedOption = 0,
    out: Annotated[
        Path | None, typer.Option("--out", "-o", help=f"The HTML report. Default: {REPORT}.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    from kernelpick.heuristics.fitting.evaluation import check_folds, cross_validate, evaluate_model
    from kernelpick.report import coverage_of, draw, figures_of, is_report, page_of, tables_of
    from kernelpick.tuning.dataset import Columns, read_dataset
    from kernelpick.tuning.install import digests
    from kernelpick.tuning.progress import progress_bar

    named, out = out is not None, out or Path(REPORT)
    if not named and out.is_file() and not is_report(out):
        raise InputError(f"{out} is not a report of kernelpick's; name a file with -o")
    _check_output(out, sources)
    loaded, caveats = load_model(model) if model else None, []
    with _warnings_afterwards():
        columns = Columns(read_names(problem), read_names(variant), time, read_names(facts))
        dataset = read_dataset(sources, columns, target, loaded)
        timings, gpu = dataset.timings.merged(), dataset.target
        if loaded:
            evaluation, method = evaluate_model(loaded, timings), f"picked by the model {model}"
        else:
            check_folds(timings, folds)
    if not loaded:
        with progress_bar() as bar:
            advance = partial(bar.advance, bar.add_task(f"Fitting {folds} models", total=folds))
            evaluation = cross_validate(dataset.training(), gpu, folds=folds, seed=seed, on_fold=advance)
        method = f"each picked by a model that never saw it ({folds} folds, seed {seed})"
    if loaded and loaded.origin.get("problems") == digests(timings)["problems"]:
        caveats.append("the model was fitted on these same problems, which flatters it; drop --model")
    if loaded and loaded.target.arch != gpu.arch:
        caveats.append(f"the model is for {loaded.target}, and these times are from {gpu}")
    for caveat in caveats:
        warn(caveat)
    title = f"Picks on {', '.join(source.resolve().name for source in sources)}, for {gpu}"
    method = f"{len(evaluation.problems):,} problems with two or more timed variants, {method}."
    figures, notes = figures_of(evaluation, timings), [method, *(f"Note: {each}." for each in caveats)]
    page = page_of(figures, draw(evaluation, timings), title, notes)
    replace_file(out, page.encode(errors="replace"))

    if as_json:
        print_json({"report": str(out), "folds": None if loaded else folds, **figures})
        return
    print(title, method, coverage_of(figures), sep="\n")
    for section in tables_of(figures):
        print(f"\n{section.title}")
        print_table(section.header, section.rows)
    print(f"\nWrote {out}.")


def _with_engine(dataset: Dataset, name: str | None, fixed: list[str]) -> tuple[Dataset, EngineSpec | None]:
    """The engine that is named, or else the sweep's own, if its name is enough to find it."""
    from kernelpick.tuning.dataset import for_engine

    if fixed and (not name or "engine" in dataset.origin):
        raise InputError("-p gives the symbols that a table lacks, so it needs a table and --engine")
    if name:
        kernel = find_decorated(name)
        spec = kernel.space.spec if kernel else registry.engine(name)._spec
        return for_engine(dataset, spec, read_pairs("-p", fixed), decorated=bool(kernel)), spec
    with suppress(InputError, KeyError):
        return dataset, registry.engine(dataset.origin["engine"])._spec if dataset.kind == "sweep" else None
    return dataset, None


def _check_output(out: Path, inputs: list[Path]) -> None:
    """Fail now, not after the work, and leave no file behind."""
    with refusing_unwritable(out, "choose another file for -o"):
        existed = out.exists()
        if existed and any(each.exists() and out.samefile(each) for each in inputs):
            raise InputError(f"{out} is also the input; choose another file for -o")
        if existed and not out.is_fifo():
            out.open("a").close()
        if not existed or out.is_file():
            try_writing(out.resolve().parent)


@contextmanager
def _warnings_afterwards() -> Iterator[None]:
    """Hold warnings until the input has passed its checks, so that a refusal is the only message."""
    with warnings.catch_warnings(record=True) as held:
        yield
    for each in held:
        warnings.warn(each.message, stacklevel=3)
