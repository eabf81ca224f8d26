"""Installing what a dataset teaches: a model, if it is no worse than the present one, and exact winners."""

import math
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kernelpick.cache import file_lock
from kernelpick.heuristics.fitting.evaluation import MODEL, Picks, evaluate_model
from kernelpick.heuristics.fitting.fit import LEAST_PROBLEMS, check_fittable, fit
from kernelpick.heuristics.fitting.timings import Timings
from kernelpick.heuristics.model import Model, range_of, shortfall
from kernelpick.heuristics.pick.rules import opt_in_gluon
from kernelpick.heuristics.pick.selector import Selector
from kernelpick.heuristics.storage import check_destination, load_model, save_model
from kernelpick.jit.backend import INTERPRETER, context_of
from kernelpick.runtime import winners
from kernelpick.runtime.models import installed_path, open_model, shipped_path
from kernelpick.runtime.rejections import rejected_variants
from kernelpick.runtime.stores import scorer_dir
from kernelpick.tables.timings import columns_of
from kernelpick.tuning.dataset import Dataset, digest
from kernelpick.variants.engine import EngineSpec
from kernelpick.variants.errors import InputError, NewerFormatError, NoVariantError
from kernelpick.variants.problem import is_layout_symbol
from kernelpick.variants.target import Target

HELD_OUT_SHARE, MOST_HELD_OUT = 0.2, 500
# A shortfall within two standard errors is noise. The least allowance is for the problems that the trial
# model had to do without; the most keeps a handful of noisy problems from excusing anything.
LEAST_ALLOWANCE, MOST_ALLOWANCE = 0.01, 0.05
PROBLEM_COUNT = "problem_count"  # in a model's origin; release 0.1 wrote none
MOST_SHORTFALL = 1.0  # doublings; two draws of problems seldom end at quite the same sizes


class Verdict(NamedTuple):
    """Whether a new model replaced the present one, and why."""

    model: Model  # fitted on everything, whether or not it was written
    replaced: bool  # it is now at the destination
    summary: str
    held_out: dict[str, Any] | None = None  # the `new` and `old` models' scores, if they were compared


def install(
    dataset: Dataset,
    destination: Path,
    *rivals: Path,
    force: bool = False,
    seed: int = 0,
    earlier: Path | None = None,
) -> Verdict:
    """Fit, and write to `destination` unless the model there, or else the first of `rivals`, is better.

    `earlier` is a resumed sweep's own model. It has seen most of what could be held out, so it is no rival.
    """
    check_install(dataset, destination, force=force)
    model, notes = fit_model(dataset, seed), []
    verdict = Verdict(model, True, "forced, with no comparison" if force else "no model to compare with")
    for path in [] if force else filter(_is_taken, [destination, *rivals]):
        try:
            old = load_model(path)
        except InputError as error:
            notes.append(f"passed over an unusable model: {error}")
            continue
        if mismatch := _mismatch(old, dataset):
            notes.append(f"passed over {path}, which {mismatch}")
            continue
        if earlier and _is_copy(old, earlier):
            verdict = Verdict(model, True, "replaced this sweep's earlier model, with no comparison")
        elif path == destination and _is_narrower(model, old):
            why = f"fitted to a narrower range of problems than {path}; fit to the earlier timings too"
            verdict = Verdict(model, False, why)
        else:
            verdict = _compare(model, path, old, dataset, seed)
        break
    if verdict.replaced:
        notes += _replace(model, destination, keeps_own=not (force or dataset.kind == "tune"))
    return verdict._replace(summary="; ".join([*notes, verdict.summary]))


def _replace(model: Model, destination: Path, *, keeps_own: bool) -> list[str]:
    """Keep the old model if it is another source's or device's, or with `keeps_own`. Returns notes."""
    try:
        old = load_model(destination)
    except InputError:
        save_model(model, destination)
        return []
    kept, notes = winners.kept_path(destination, old.origin), []
    is_new = old.origin.get("timings") != model.origin["timings"]
    if kept != winners.kept_path(destination, model.origin) or (keeps_own and is_new):
        save_model(old, kept)
        notes.append(f"kept the old model in {kept}")
    if old.origin.get("kernels", "") == model.origin.get("kernels"):  # the same source has the same faults
        faulty = {winners.problem_text(row): row for row in (*model.rejected, *old.rejected)}
        model = replace(model, rejected=tuple(faulty.values()))
    save_model(model, destination)
    return notes


def _is_narrower(model: Model, old: Model) -> bool:
    """Only the new problems can be compared, so nothing would show what is lost on the others."""
    sources = {each.origin["kernels"] for each in (model, old) if "kernels" in each.origin}
    return len(sources) < 2 and shortfall(model.in_range, old.in_range) > MOST_SHORTFALL


def refuse_interpreted(origin: Mapping[str, object]) -> None:
    """For `fit --install`, unless it is forced."""
    if origin.get("device") == INTERPRETER:
        raise InputError("the interpreter's times say nothing of a GPU; give -o, or add --force")


def check_install(dataset: Dataset, destination: Path, *, force: bool) -> None:
    """Raise now whatever would stop `install` later."""
    check_fittable(dataset.timings.merged())
    check_destination(destination)
    if force or not _is_taken(destination):
        return
    try:
        old = load_model(destination)
    except InputError as error:
        # Neither a later release's model nor another program's lone `model.json` is damage to clear away.
        if isinstance(error, NewerFormatError) or len(list(destination.iterdir())) == 1:
            raise InputError(f"{error}; to write over it, add --force") from None
        return
    # An engine's columns change as it is developed, and its old model is then of no use to anyone.
    engine = dataset.kind != "table" and dataset.origin.get("engine")
    outgrown = engine and (old.origin.get("engine"), old.target.arch) == (engine, dataset.target.arch)
    if (mismatch := _mismatch(old, dataset)) and not outgrown:
        raise InputError(f"the model in {destination} {mismatch}; to replace it, add --force")


def install_winners(dataset: Dataset, engine: EngineSpec) -> int:
    """Store each problem's fastest variant, if the present pick was timed too. Returns how many."""
    timings, target, origin = dataset.timings.merged(), dataset.target, dataset.origin
    file = winners.winners_file(engine.name, target.arch, origin["kernels"], origin["device"])
    file.parent.mkdir(parents=True, exist_ok=True)
    selector, context, stored = selector_of(engine, target), context_of(target), 0
    problems = timings.records("problem")
    variants = [engine.find(row, context) for row in timings.records("kernel")]
    unusable = {None, *rejected_variants(engine, target.arch), *(variants[row] for row in timings.rejected)}
    with file_lock(file.parent):
        earlier, triton = winners.read_winners(file), origin.get("triton")
        if earlier.triton != triton:  # the file is about to vouch for its winners under this version
            earlier = earlier.without(opt_in_gluon(engine))
        known = {text: engine.find(row, context) for text, row in earlier.problems.items()}
        for rows in timings.by_problem():
            timed = [variants[row] for row in timings.variant[rows[np.argsort(timings.time[rows])]]]
            best = next((each for each in timed if each not in unusable), None)
            with suppress(InputError, NoVariantError):  # the engine no longer takes this problem
                problem = engine.signature.problem(problems[timings.problem[rows[0]]])
                text = winners.problem_text(winners.ranked_values(problem))
                rivals = {selector.pick(problem), known.get(text)} - unusable
                if best and (dataset.exhaustive or rivals <= set(timed)):
                    known[text], stored = best, stored + 1
        kept = {text: variant.row for text, variant in known.items() if variant and variant not in unusable}
        winners.save_winners(file, winners.Table("swept", kept, triton=triton))
    return stored


def fit_model(dataset: Dataset, seed: int, label: str = "a model") -> Model:
    """Fit, with progress on stderr. The model records where its timings came from."""
    timings, engine = dataset.timings.merged(), dataset.origin.get("engine", dataset.target)
    show = partial(print, f"Fitting {label} for {engine} to {len(timings.time):,} timings:", file=sys.stderr)
    model = fit(dataset.training(), dataset.target, seed=seed, on_step=show)
    # The range has every column, since sizes that have always been equal may yet differ.
    in_range = range_of(timings.measured("problem"))
    origin = {**dataset.origin, **digests(timings), PROBLEM_COUNT: str(len(timings.compared()))}
    return replace(model, in_range=in_range, origin=origin)


def selector_of(engine: EngineSpec, target: Target, paths: Sequence[Path] = ()) -> Selector:
    """Picks by these models, or else by the engine's own. It knows no exact winners."""
    models, arch = [], target.arch
    for path in paths or (installed_path(engine, arch), shipped_path(engine, arch)):
        with suppress(InputError, OSError):
            models.append(open_model(engine, path, arch, target))
    return Selector(engine, target, context_of(target), models, scorer_dir(), rejected_variants(engine, arch))


def digests(timings: Timings) -> dict[str, str]:
    """Digests of merged timings' problems and times, by which a model recognises its training data."""
    problems, variants = (
        [digest([repr(sorted(record.items()))]) for record in timings.records(scope)]
        for scope in ("problem", "kernel")
    )
    runs = zip(timings.problem.tolist(), timings.variant.tolist(), timings.time.tolist(), strict=True)
    return {
        "problems": digest((problems[row] for row in np.unique(timings.problem)), "\n"),
        "timings": digest((f"{problems[p]} {variants[v]} {time}" for p, v, time in runs), "\n"),
    }


def _is_copy(model: Model, path: Path) -> bool:
    with suppress(InputError, KeyError):
        return load_model(path).origin["timings"] == model.origin["timings"]
    return False


def _is_taken(path: Path) -> bool:
    return path.is_dir() and any(path.iterdir())


def _mismatch(old: Model, dataset: Dataset) -> str | None:
    """Why a model cannot be compared on this dataset, if it cannot."""
    timings, target, origin = dataset.timings, dataset.target, dataset.origin
    if dataset.kind == "tune" and any(old.origin.get(name) != origin[name] for name in ("kernels", "device")):
        return "is for another source or device"
    if old.target.arch != target.arch:
        return f"is for {old.target.arch}, not {target.arch}"
    for had, frame in zip(columns_of(old)[:2], (timings.problems, timings.variants), strict=True):
        if not all(map(is_layout_symbol, had.keys() ^ set(frame.columns))):
            return f"is for the columns {','.join(had)}, not {','.join(frame.columns)}"
    return None


def _compare(model: Model, path: Path, old: Model, dataset: Dataset, seed: int) -> Verdict:
    if old.origin.get("timings") == model.origin["timings"]:
        # It has seen every time that could be held out, so it would win unfairly.
        return Verdict(model, True, f"{path} came from the same timings, so there was nothing to compare")
    timings = dataset.timings.merged()
    problems = timings.compared()
    count = min(math.ceil(HELD_OUT_SHARE * len(problems)), MOST_HELD_OUT, len(problems) - LEAST_PROBLEMS)
    if count < 1:
        return Verdict(model, False, f"{len(problems)} problems are too few for a comparison with {path}")
    held_out = np.isin(timings.problem, np.random.default_rng(seed).permutation(problems)[:count])
    trial = fit_model(replace(dataset, timings=timings.take(~held_out)), seed, "a trial model")
    ours, theirs = (evaluate_model(each, timings.take(held_out)).pickers[MODEL] for each in (trial, old))
    seen = int(old.origin.get(PROBLEM_COUNT, 0))
    saw_less = 2 * len(problems) < seen
    replaces = _no_worse(ours, theirs, saw_less)
    new, was = ours.summary(), theirs.summary()
    if new.geometric_mean < was.geometric_mean:
        how = "about as good as" if replaces else "worse than"
    else:
        how = "no worse than" if replaces else "not clearly as good as"
    summary = (
        f"{how} {path} on {count} held-out problems "
        f"(efficiency {new.geometric_mean:.3f} against {was.geometric_mean:.3f})"
    )
    if saw_less and not replaces:
        summary += f"; that model saw {seen:,} problems, and this one {len(problems):,}"
    return Verdict(model, replaces, summary, {"new": asdict(new), "old": asdict(was)})


def _no_worse(new: Picks, old: Picks, saw_less: bool) -> bool:
    """Noise counts for the new model, unless it saw far fewer problems than the old."""
    gains = np.log(new.efficiency / old.efficiency)
    spread, root = 2 * gains.std(), math.sqrt(len(gains))
    if saw_less:  # a few equal picks have no spread, and yet show little
        return bool(gains.mean() - max(spread, MOST_ALLOWANCE) / root >= -LEAST_ALLOWANCE)
    return bool(gains.mean() >= -np.clip(spread / root, LEAST_ALLOWANCE, MOST_ALLOWANCE))
