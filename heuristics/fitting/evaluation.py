"""How good a model's picks are on problems that it never saw, beside simpler pickers."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from kernelpick.heuristics import prior
from kernelpick.heuristics.fitting.fit import LEAST_PROBLEMS, check_fittable, fit
from kernelpick.heuristics.fitting.timings import Rows, Timings
from kernelpick.heuristics.model import Model
from kernelpick.heuristics.ranking import Mask, locate, rank_candidates, rank_rows
from kernelpick.heuristics.workload_guess import guess_workload
from kernelpick.variants.errors import InputError
from kernelpick.variants.expr import Expr
from kernelpick.variants.expr.columns import Doubles
from kernelpick.variants.problem import is_layout_symbol
from kernelpick.variants.target import Target

# One problem's entries of an Evaluation, and of each picker's Picks.
_Scored: TypeAlias = tuple[tuple[Any, ...], dict[str, tuple[Any, ...]]]

MODEL, PRIOR, NEAREST, SINGLE = "model", "prior", "nearest tuned shape", "best single variant"
REGIMES = ("smallest quarter", "second quarter", "third quarter", "largest quarter")
MISMATCH = 1e3  # the distance between different strings or flags


@dataclass(frozen=True)
class Summary:
    """Statistics of one picker's efficiency."""

    problems: int
    geometric_mean: float
    tenth_percentile: float
    worst: float
    top1: float  # the share of problems whose fastest variant was ranked first
    top3: float
    top5: float


@dataclass(frozen=True, eq=False)
class Picks:
    """One picker's results, problem by problem."""

    variant: Rows  # of `Timings.variants`
    efficiency: Doubles  # the best measured time over the pick's
    place_of_best: Rows  # in the picker's order, from 0

    def summary(self, problems: Mask | slice = slice(None)) -> Summary:
        efficiency, place = self.efficiency[problems], self.place_of_best[problems]
        return Summary(
            len(efficiency),
            float(np.exp(np.log(efficiency).mean())),
            float(np.quantile(efficiency, 0.1)),
            float(efficiency.min()),
            *(float((place < top).mean()) for top in (1, 3, 5)),
        )


@dataclass(frozen=True, eq=False)
class Evaluation:
    """Every picker's results. Arrays have an entry for each problem with two or more timed variants."""

    problems: Rows  # of `Timings.problems`
    best_time: Doubles
    in_range: Mask
    shortlist_has_best: Mask
    pickers: Mapping[str, Picks]  # MODEL first

    def regimes(self) -> dict[str, Mask]:
        """The problems in quarters by their best time, which measures size for any kernel."""
        quarter = np.argsort(np.argsort(self.best_time, kind="stable")) * len(REGIMES) // len(self.problems)
        return {name: quarter == place for place, name in enumerate(REGIMES) if (quarter == place).any()}


def check_folds(timings: Timings, folds: int) -> None:
    """Raises InputError if these merged timings cannot be split into so many folds."""
    check_fittable(timings)
    problems = timings.compared()
    if not 2 <= folds <= len(problems):
        raise InputError(
            f"cannot make {folds} folds: choose from 2 to {len(problems)}, the number of problems with two "
            "or more timed variants"
        )
    if (fewest := len(problems) * (folds - 1) // folds) < LEAST_PROBLEMS:
        raise InputError(
            f"cannot make {folds} folds: of {len(problems)} problems with two or more timed variants, a fold "
            f"leaves only {fewest} to fit, and fitting needs {LEAST_PROBLEMS}; time more problems"
        )


def split(timings: Timings, folds: int, seed: int) -> list[Rows]:
    """The problems that each fold holds out. The timings must be merged."""
    shuffled = np.random.default_rng(seed).permutation(timings.compared())
    return [shuffled[fold::folds] for fold in range(folds)]


def cross_validate(
    timings: Timings,
    target: Target,
    *,
    folds: int = 5,
    seed: int = 0,
    on_fold: Callable[[], object] = lambda: None,
) -> Evaluation:
    """Score each problem with a model, features and shortlist included, fitted to the other folds."""
    timings = timings.merged()
    check_folds(timings, folds)
    scored: list[_Scored] = []
    for problems in split(timings, folds, seed):
        held_out = np.isin(timings.problem, problems)
        seen = timings.take(~held_out)
        scored += _score(fit(seen, target, seed=seed), timings.take(held_out), seen)
        on_fold()
    return _joined(scored)


def evaluate_model(model: Model, timings: Timings) -> Evaluation:
    """Score a given model on a table, which should hold none of its training problems.

    The baselines that need tuning take it from the table's other problems, five folds in turn.
    """
    timings = timings.merged()
    problems = timings.compared()
    if not len(problems):
        raise InputError("no problem has two or more timed variants, so no pick can be judged; time more")
    lacking = {name for feature in model.ranker.features for name in feature.refs} - timings.columns.keys()
    lacking = {name for name in lacking if not is_layout_symbol(name)}  # the tensors were contiguous
    if needed := sorted(name for name in lacking if name.startswith(("problem.", "kernel."))):
        raise InputError(f"the model reads {', '.join(needed)}, which the table lacks; add those columns")
    folds = [np.isin(timings.problem, problems[fold::5]) for fold in range(min(5, len(problems)))]
    return _joined(row for fold in folds for row in _score(model, timings.take(fold), timings.take(~fold)))


def table_prior(timings: Timings, target: Target) -> Expr:
    """The prior for a table: from its engine's launches, or else from a guess that reads no timing."""
    if timings.workload:
        return prior.estimate(timings.workload, target)
    return prior.estimate(guess_workload(timings.values("problem"), timings.values("kernel")), target)


def _score(model: Model, held_out: Timings, seen: Timings) -> Iterator[_Scored]:
    estimate, single, nearest = table_prior(held_out, model.target), best_single(seen), nearest_shape(seen)
    for rows, env in held_out.candidates(model.target):
        own, efficiency = held_out.take(rows), held_out.efficiency[rows]
        ranking = rank_rows(model, estimate, env, len(rows))
        orders = {
            # Variants that the model refuses come last, so that every problem has a pick to score.
            MODEL: np.concatenate([ranking.order, np.setdiff1d(np.arange(len(rows)), ranking.order)]),
            NEAREST: np.lexsort([-single[own.variant], -nearest(own.problem[0])[own.variant]]),
            PRIOR: rank_candidates(None, estimate, env, np.zeros(len(rows), dtype=bool)).order,
            SINGLE: np.argsort(-single[own.variant], kind="stable"),
        }
        has_best = (locate(model.shortlist, env, len(rows))[efficiency == 1] >= 0).any()
        picks = {
            name: (own.variant[o[0]], efficiency[o[0]], efficiency[o].argmax()) for name, o in orders.items()
        }
        yield (own.problem[0], own.time.min(), ranking.in_range, has_best), picks


def _joined(scored: Iterable[_Scored]) -> Evaluation:
    facts, picks = zip(*sorted(scored, key=lambda each: each[0]), strict=True)
    problems, best_time, in_range, has_best = map(np.array, zip(*facts, strict=True))
    pickers = {
        name: Picks(*map(np.array, zip(*(each[name] for each in picks), strict=True))) for name in picks[0]
    }
    return Evaluation(problems, best_time, in_range, has_best, pickers)


def best_single(seen: Timings) -> Doubles:
    """A baseline: each variant's mean log efficiency, counted as typical where it was not timed."""
    logs = np.log(seen.efficiency)
    typical = logs.mean() if len(logs) else 0.0
    return np.asarray(np.bincount(seen.variant, logs - typical, len(seen.variants)), dtype=float)


def nearest_shape(seen: Timings) -> Callable[[int], Doubles]:
    """A baseline: gives a problem the efficiencies of the timed one that is closest in log size."""
    groups = seen.by_problem()
    timed = np.array([seen.problem[rows[0]] for rows in groups], dtype=np.intp)
    axes = [
        np.log2(1 + np.abs(np.nan_to_num(column.data)))
        if column.kind == "number"
        else MISMATCH * column.factorize()[0]
        for column in seen.scoped("problem").values()
    ]

    def merit(problem: int) -> Doubles:
        efficiency = np.zeros(len(seen.variants))
        if groups:
            distance = sum(np.minimum(np.abs(axis[timed] - axis[problem]), MISMATCH) ** 2 for axis in axes)
            rows = groups[int(np.argmin(distance))]
            efficiency[seen.variant[rows]] = seen.efficiency[rows]
        return efficiency

    return merit
