"""The policy that orders one problem's candidates. Launches, `rank` and `evaluate` all use it."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kernelpick.heuristics.coverage import edge
from kernelpick.heuristics.model import Metadata, Model
from kernelpick.heuristics.scorer import score_columns
from kernelpick.variants.expr import (
    Column,
    ColumnEnv,
    Env,
    Expr,
    Ref,
    as_numbers,
    evaluate,
    evaluate_columns,
)

Mask: TypeAlias = NDArray[np.bool_]
Doubles: TypeAlias = NDArray[np.float64]

# "shortlist": the model's best of the shortlist. "ranker": its best of the other candidates.
# "guarded": its best of those that the prior allows, having vetoed its first choice. "prior": no model.
Decider: TypeAlias = Literal["shortlist", "ranker", "guarded", "prior"]

FEW_ROWS = 64  # all are ranked
FEW_SAMPLED_ROWS = 256  # all are ranked if they hold under a quarter of the shortlist

# Outside the training range the prior vetoes what it finds slower than its own best by a margin, given as
# a logarithm: LEAST_MARGIN + MARGIN / distance**2. That is 2.3x one doubling out, and 1.09x four out.
MARGIN, LEAST_MARGIN = 0.8, 0.04
PRIOR_IS_WRONG = 0.5  # the lag from which the prior is taken to misjudge a kernel, not to be imprecise


class Ranking(NamedTuple):
    order: NDArray[np.intp]  # the candidates, best first, less any that the model knows to be wrong
    scores: Doubles  # by candidate: the logarithm of an estimated efficiency, or NaN if there is none
    decided_by: Decider
    in_range: bool  # false with no model


def rank_candidates(model: Model | None, prior: Expr, env: ColumnEnv, shortlisted: Mask) -> Ranking:
    """Order the candidates of one problem. Ties keep their given order.

    `env` has single values for `problem.*` and `device.*`, and columns for `kernel.*` and `compiled.*`.
    `prior` estimates seconds. Outside the model's range, pass every candidate, not just the shortlist.
    """
    rows = len(shortlisted)
    if model is None:
        lag = _lag(prior, env, np.ones(rows, dtype=bool))
        return Ranking(np.argsort(lag, kind="stable"), -lag, "prior", False)

    allowed = locate(model.rejected, env, rows) < 0
    scores = score_columns(model.ranker, env, rows).astype(float)
    order = _by_model(scores, shortlisted, allowed)
    problem = {name: value for name, value in env.items() if not isinstance(value, Column | np.ndarray)}
    in_range = evaluate(model.in_range, problem) is True
    decided_by: Decider = "shortlist" if (shortlisted & allowed).any() else "ranker"
    if not in_range and len(order):
        lag = _lag(prior, env, allowed)
        passes = lag <= _margin(model, prior, env, problem, shortlisted, allowed)
        if passes[order].any():
            decided_by = decided_by if passes[order[0]] else "guarded"
            vetoed = np.flatnonzero(allowed & ~passes)
            order = np.concatenate([order[passes[order]], vetoed[np.argsort(lag[vetoed], kind="stable")]])
    return Ranking(order, scores, decided_by, in_range)


def rank_rows(model: Model, prior: Expr, env: ColumnEnv, rows: int) -> Ranking:
    """`rank_candidates` for a problem's rows in a table, where the shortlist is found by its values.

    As at a launch, only the shortlist has compile facts. Where the table offers few rows they are a sample
    of the catalog, which holds members of the shortlist only by chance, so all are ranked alike.
    """
    place = locate(model.shortlist, env, rows)
    facts = {
        f"compiled.{name}": Column.of([*values, None]).take(place) for name, values in model.facts.items()
    }
    shortlisted = place >= 0
    is_sample = 4 * np.count_nonzero(shortlisted) < len(model.shortlist)
    if rows <= (FEW_SAMPLED_ROWS if is_sample else FEW_ROWS):
        shortlisted = np.zeros(rows, dtype=bool)
    return rank_candidates(model, prior, {**env, **facts}, shortlisted)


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


def _by_model(scores: Doubles, shortlisted: Mask, allowed: Mask) -> NDArray[np.intp]:
    order = np.lexsort([-scores, ~shortlisted])
    return np.asarray(order[allowed[order]])


def _lag(prior: Expr, env: ColumnEnv, allowed: Mask) -> Doubles:
    """The logarithm of each estimated time over the best allowed one. NaN where there is no estimate."""
    seconds = as_numbers(evaluate_columns([prior], env)[0], len(allowed))
    logs = np.log(np.where(seconds > 0, seconds, np.nan))
    return np.asarray(logs - np.fmin.reduce(logs[allowed], initial=np.inf))


def _margin(
    model: Model, prior: Expr, env: ColumnEnv, problem: Env, shortlisted: Mask, allowed: Mask
) -> float:
    nearest, distance = edge(model.in_range, problem)
    margin = LEAST_MARGIN + MARGIN / max(distance, 0.1) ** 2
    # The model can be trusted at the edge of its range. If the prior scorns its pick even there, then the
    # prior has this kernel wrong, and that much of its objection does not count.
    at_edge = {**env, **nearest}
    scores = score_columns(model.ranker, at_edge, len(allowed)).astype(float)
    lag = float(_lag(prior, at_edge, allowed)[_by_model(scores, shortlisted, allowed)[0]])
    return margin + lag if nearest and lag > PRIOR_IS_WRONG else margin
