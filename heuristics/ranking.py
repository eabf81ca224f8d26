"""The policy that orders one problem's candidates. Launches, `rank` and `evaluate` all use it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kernelpick.heuristics.model import Edge, Metadata, Model, edge
from kernelpick.variants.expr import Column, ColumnEnv, Env, Expr, Ref, as_numbers, evaluate_columns
from kernelpick.variants.expr.columns import Doubles

Mask: TypeAlias = NDArray[np.bool_]
Score: TypeAlias = Callable[[Env], Doubles]  # every candidate's, given changes to the problem's values

FEW_ROWS = 64  # all are ranked
FEW_SAMPLED_ROWS = 256  # all are ranked if they hold under a quarter of the shortlist

# Outside the training range the prior vetoes what it finds slower than its own best by a margin, given as
# a logarithm: LEAST_MARGIN + MARGIN / distance**2. That is 2.3x one doubling out, and 1.09x four out.
MARGIN, LEAST_MARGIN = 0.8, 0.04
PRIOR_IS_WRONG = 0.5  # the lag from which the prior is taken to misjudge a kernel, not to be imprecise


class Ranking(NamedTuple):
    """The order of one problem's candidates, and the scores behind it."""

    order: NDArray[np.intp]  # the candidates, best first, less any that the model knows to be wrong
    scores: Doubles  # by candidate: the logarithm of an estimated efficiency, or NaN if there is none
    tiers: NDArray[np.intp]  # by candidate: a lower one comes first, whatever the scores
    in_range: bool  # false with no model


def rank_candidates(model: Model | None, prior: Expr, env: ColumnEnv, shortlisted: Mask) -> Ranking:
    """Order the candidates of one problem. Ties keep their given order.

    `env` has single values for `problem.*` and `device.*`, and columns for `kernel.*` and `compiled.*`.
    `prior` estimates seconds. Outside the model's range, pass every candidate, not just the shortlist.
    """
    rows = len(shortlisted)

    def seconds(changes: Env) -> Doubles:
        return as_numbers(evaluate_columns([prior], {**env, **changes})[0], rows)

    if model is None:
        lag = lags(seconds({}), np.ones(rows, dtype=bool))
        return Ranking(np.argsort(lag, kind="stable"), -lag, np.zeros(rows, dtype=np.intp), False)

    from kernelpick.heuristics.scorer.bulk import score_columns  # the general model needs no scorer

    def scores(changes: Env) -> Doubles:
        return score_columns(model.ranker, {**env, **changes}, rows).astype(float)

    problem = {name: value for name, value in env.items() if not isinstance(value, Column | np.ndarray)}
    outside = None if model.covers(problem) else edge(model.in_range, problem)
    return rank_by(scores, seconds, outside, shortlisted, locate(model.rejected, env, rows) < 0)


def rank_by(
    by_model: Score, seconds: Score, outside: Edge | None, shortlisted: Mask, allowed: Mask
) -> Ranking:
    """Order the allowed candidates. `outside` says where the problem lies, if not in the model's range."""
    scores, tiers = by_model({}), (~shortlisted).astype(np.intp)
    order = _by_score(scores, shortlisted, allowed)
    if outside and len(order):
        lag = lags(seconds({}), allowed)
        passes = lag <= margin(outside) + _misjudged(by_model, seconds, outside, shortlisted, allowed)
        if passes[order].any():
            vetoed = np.flatnonzero(allowed & ~passes)
            order = np.concatenate([order[passes[order]], vetoed[np.argsort(lag[vetoed], kind="stable")]])
            tiers[vetoed] = 2
    return Ranking(order, scores, tiers, not outside)


def rank_rows(model: Model, prior: Expr, env: ColumnEnv, rows: int) -> Ranking:
    """`rank_candidates` for a problem's rows in a table, where the shortlist is found by its values.

    As at a launch, only the shortlist has compile facts. Where the table offers few rows they are a sample
    of the catalog, which holds members of the shortlist only by chance, so all are ranked alike.
    """
    place = locate(model.shortlist, env, rows)
    shortlisted = place >= 0
    is_sample = 4 * np.count_nonzero(shortlisted) < len(model.shortlist)
    if rows <= (FEW_SAMPLED_ROWS if is_sample else FEW_ROWS):
        shortlisted = np.zeros(rows, dtype=bool)
    return rank_candidates(model, prior, {**env, **model.facts_at(place)}, shortlisted)


def locate(variants: Sequence[Metadata], env: ColumnEnv, rows: int) -> NDArray[np.intp]:
    """For each row, its place among the variants, or -1."""
    if not variants:
        return np.full(rows, -1, dtype=np.intp)
    names = list(dict.fromkeys(name for variant in variants for name in variant))
    places = {tuple(map(variant.get, names)): place for place, variant in enumerate(variants)}
    results = evaluate_columns([Ref(f"kernel.{name}") for name in names], env)
    columns = [result.tolist() if isinstance(result, Column) else [result] * rows for result in results]
    keys = zip(*columns, strict=True) if columns else [()] * rows
    return np.array([places.get(key, -1) for key in keys], dtype=np.intp)


def lags(seconds: Doubles, allowed: Mask) -> Doubles:
    """The logarithm of each estimated time over the best allowed one. NaN where there is no estimate."""
    logs = np.log(np.where(seconds > 0, seconds, np.nan))
    return np.asarray(logs - np.fmin.reduce(logs[allowed], initial=np.inf))


def margin(outside: Edge) -> float:
    """The largest lag that the prior never vetoes."""
    return LEAST_MARGIN + MARGIN / max(outside.distance, 0.1) ** 2


def _by_score(scores: Doubles, shortlisted: Mask, allowed: Mask) -> NDArray[np.intp]:
    order = np.lexsort([-scores, ~shortlisted])
    return np.asarray(order[allowed[order]])


def _misjudged(by_model: Score, seconds: Score, outside: Edge, shortlisted: Mask, allowed: Mask) -> float:
    """The part of a lag that is the prior's own error.

    The model can be trusted at the edge of its range. If the prior finds the model's pick slow even there,
    then the prior has this kernel wrong.
    """
    if not outside.nearest:
        return 0.0
    scores = by_model(outside.nearest)
    first = _by_score(scores, shortlisted, allowed)[0]
    tied = allowed & (shortlisted == shortlisted[first]) & (scores == scores[first])
    lag = float(np.fmin.reduce(lags(seconds(outside.nearest), allowed)[tied], initial=np.nan))
    return lag if lag > PRIOR_IS_WRONG else 0.0
