"""Fitting a general model to files of timings, and deciding whether it takes another's place."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from kernelpick.cache.files import replace_file
from kernelpick.heuristics.fitting.general import (
    LEAST_KERNELS,
    TRIES,
    Example,
    efficiencies,
    fit_general,
    held_out,
    overall,
)
from kernelpick.heuristics.general.model import GeneralModel, load_general, save_general
from kernelpick.jit.backend import INTERPRETER
from kernelpick.runtime.models import find_general, general_path
from kernelpick.tuning.corpus import timings
from kernelpick.tuning.corpus.examples import examples_of
from kernelpick.variants.counts import Array
from kernelpick.variants.errors import InputError

FOLDS = 4
LEAST_SCORED = -(-LEAST_KERNELS * FOLDS // (FOLDS - 1))  # kernels, so that each fold leaves enough to fit to
HEAD_START = 0.02  # of the efficiency: what a model may owe to having seen the kernels that it is scored on


class Fitted(NamedTuple):
    model: GeneralModel
    held_out: dict[str, dict[str, float]]  # the efficiencies of the new model, the present one, and chance
    replaces: bool
    summary: str

    def report(self) -> dict[str, Any]:
        counts = {name: int(self.model.origin[name]) for name in ("kernels", "timings")}
        return {"fitted_to": counts, "held_out": self.held_out or None, "summary": self.summary}


def origin_of(files: Sequence[Path]) -> dict[str, str]:
    """Where these files were measured. Raises unless one model can be fitted to them all."""
    machines = {file: timings.read_records(file)[0] for file in files}
    kinds = {
        INTERPRETER if each["device"] == INTERPRETER else each["arch"]: file
        for file, each in machines.items()
    }
    if len(kinds) > 1:
        mixed = " and ".join(f"{file} is from {kind}" for kind, file in kinds.items())
        raise InputError(f"a general model is for one arch, but {mixed}")
    facts = [each | {"triton": each.get("versions", {}).get("triton")} for each in machines.values()]
    names = ("arch", "product", "device", "triton")
    return {name: ", ".join(sorted({str(each[name]) for each in facts if each[name]})) for name in names}


def fit_files(files: Sequence[Path], present: GeneralModel | None, *, force: bool, seed: int) -> Fitted:
    """`present` is the model that the new one would replace."""
    origin = origin_of(files)
    examples = [each for file in files for each in examples_of(*timings.read_records(file))]
    kernels = sorted({each.kernel for each in examples})
    origin |= {"kernels": str(len(kernels)), "timings": str(sum(len(each.micros) for each in examples))}
    model, scores = fit_general(examples, origin, seed=seed), _scores(examples, kernels, present)
    replaces, summary = _verdict(origin, present.origin, scores) if present else (True, "there was no model")
    labels = [f"best_of_{tries}" if tries > 1 else "first_pick" for tries in TRIES]
    figures = {name: dict(zip(labels, each.round(3).tolist(), strict=True)) for name, each in scores.items()}
    if force and not replaces:
        replaces, summary = True, f"{summary}, but it was forced"
    return Fitted(model, figures, replaces, summary)


def fit_into(files: Sequence[Path], out: Path | None, *, force: bool, seed: int) -> Fitted:
    """Write a model to `out`, or else install it, unless the one that it would replace is better."""
    present = None
    if not out:
        present = find_general(origin_of(files)["arch"])[1]
    elif out.exists():
        try:
            present = load_general(out)
        except InputError:
            if not force:
                raise InputError(
                    f"{out} is no general model of this release; change -o, or add --force"
                ) from None
    fitted = fit_files(files, present, force=force, seed=seed)
    if fitted.replaces and out:
        save_general(fitted.model, out)
    elif fitted.replaces:
        install(fitted.model)
    return fitted


def _scores(
    examples: Sequence[Example], kernels: Sequence[str], present: GeneralModel | None
) -> dict[str, Array]:
    """The new model's are those of folds, each on the kernels that it never saw."""
    if len(kernels) < LEAST_SCORED:
        return {}
    scores = {"new": held_out(examples, lambda kernel: kernels.index(kernel) % FOLDS)}
    scores |= {"present": efficiencies(present, examples)} if present else {}
    return {name: overall(each) for name, each in (scores | {"random": efficiencies(None, examples)}).items()}


def _verdict(new: Mapping[str, str], old: Mapping[str, str], scores: Mapping[str, Array]) -> tuple[bool, str]:
    """A small lead shows nothing: the present model has seen these kernels, and few calls mean luck.

    What decides then is whose timings are nearer to this GPU, and after that whose are more.
    """
    if INTERPRETER in (new["device"], old.get("device")):
        return new["device"] != INTERPRETER, "the interpreter's times say nothing of a GPU"
    if not scores:
        return False, f"it takes {LEAST_SCORED} kernels to score a model, and there are {new['kernels']}"
    lead = (scores["present"] - scores["new"]).mean()
    if lead < -HEAD_START:
        return True, "on kernels that it never saw, the new model picks better than the present one"
    if lead > HEAD_START:
        return False, "the present model picks better"
    if any(new[name] not in (old.get(name), *old.get(name, "").split(", ")) for name in ("device", "triton")):
        theirs = f"{old.get('device')} with Triton {old.get('triton')}"
        return True, f"the two pick about as well, and the present model is from {theirs}"
    more = all(int(new[name]) >= float(old.get(name, "inf")) for name in ("kernels", "timings"))
    return more, f"the two pick about as well, and the {'new' if more else 'present'} model has seen more"


def install(model: GeneralModel) -> Path:
    """The one that it replaces is kept beside it."""
    place = general_path(model.origin["arch"])
    if os.path.isfile(place):  # noqa: PTH113 (Path's may raise)
        replace_file(place.with_suffix(".kept"), place.read_bytes())
    save_general(model, place)
    return place
