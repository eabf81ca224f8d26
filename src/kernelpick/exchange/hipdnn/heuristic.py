"""Distilling what ranks an engine's variants here into boosted trees, which hipDNN can run."""

import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingRegressor
from threadpoolctl import threadpool_limits

from kernelpick.exchange.hipdnn.launches import LEFT_TO_THE_DEVICE, lowered
from kernelpick.exchange.hipdnn.tree_data import LEAF, Tree
from kernelpick.heuristics.fitting.features import derive_features
from kernelpick.heuristics.fitting.timings import Timings
from kernelpick.heuristics.pick.full import BoundModel
from kernelpick.heuristics.pick.rules import prior_of, with_precedence, workload_of
from kernelpick.heuristics.ranking import locate
from kernelpick.heuristics.scorer.bulk import score_columns
from kernelpick.jit.backend import context_of
from kernelpick.variants.engine import EngineSpec, Pack
from kernelpick.variants.errors import InputError
from kernelpick.variants.expr import (
    Column,
    ColumnEnv,
    Expr,
    Lit,
    Op,
    Ref,
    as_mask,
    as_numbers,
    evaluate,
    evaluate_columns,
    op,
)
from kernelpick.variants.expr.columns import Doubles
from kernelpick.variants.problem import Problem
from kernelpick.variants.target import Target
from kernelpick.variants.template import Variant

PROBLEMS = 8000  # to draw from an engine's samples
NEIGHBOURS = 400  # of the problems that were compiled for
MOST_PAIRS = 2_000_000  # of a problem and a variant, to score
MOST_ROWS = 120_000  # of those, to fit to
TREES, LEAVES = 400, 63
HELD_OUT = 10  # one problem in so many
SHARPNESS = 0.1  # the lag beyond which differences count less and less
UNLISTED = 0.5  # added to the lag of a variant that is not on the model's shortlist
MOST_LAG = 3.0
MISSING = -1e9  # stands for null, since one null feature makes hipDNN give up the whole ranking
MOST_NODES, MOST_DEPTH = 15_000, 56  # of all features, and of one; hipDNN takes 65,536 JSON nodes and 64


class Heuristic(NamedTuple):
    """Trees that score a variant on a problem; higher is faster."""

    features: Sequence[Expr]
    base: float
    trees: Sequence[Tree]
    source: str  # what was distilled: the model, the prior, or the recorded order
    fidelity: float | None  # the efficiency of its picks on held-out problems, as the source estimates it


def distil(
    engine: EngineSpec,
    target: Target,
    conditions: Sequence[tuple[Variant, Sequence[Expr]]],
    problems: Sequence[Problem],
    teacher: BoundModel | Mapping[Problem, Sequence[Variant]] | None,
) -> Heuristic | None:
    """Learn the order of a model, of given lists, or else of the prior. Gives None if there is no choice.

    A variant is a candidate for a problem where all of one of its `conditions` hold.
    """
    variants = list(dict.fromkeys(variant for variant, _ in conditions))
    problems = problems[: max(MOST_PAIRS // len(variants), 100)]
    pairs = _pairs(engine, target, conditions, variants, problems)
    if not len(pairs.time):
        return None
    env = {**context_of(target), **pairs.env(target, pairs.problem, pairs.variant)}
    if isinstance(teacher, Mapping):
        places = zip(pairs.problem.tolist(), pairs.variant.tolist(), strict=True)
        cost = SHARPNESS * np.array([teacher[problems[i]].index(variants[j]) for i, j in places])
    else:
        cost = _cost(engine, target, teacher, variants, pairs, env)
    lag = np.fmin(cost - pd.Series(cost).groupby(pairs.problem).transform("min").to_numpy(), MOST_LAG)
    pairs = replace(pairs, time=np.exp(lag))
    if isinstance(teacher, BoundModel):
        source, offered = "model", teacher.model.ranker.features
    else:
        source, offered = "recorded order" if teacher else "prior", derive_features(pairs, target)
    # Recorded calls are all that the engine runs, so none is held out.
    held_out = (pairs.problem % HELD_OUT == HELD_OUT - 1) & (not isinstance(teacher, Mapping))
    features = list(_exportable([*offered, *_plain(pairs)], target, variants))
    if not (features and lag[~held_out].any()):
        return None

    def numbers(rows: Any) -> Doubles:
        results = evaluate_columns(features, pairs.env(target, pairs.problem[rows], pairs.variant[rows]))
        return np.stack([as_numbers(each, len(rows)) for each in results], axis=1)

    # Only the order of the leaders matters, so they get most of the rows and of the targets' range.
    rng, rows = np.random.default_rng(0), np.flatnonzero(~held_out)
    rows = rows[np.argsort(rng.exponential(size=len(rows)) * (lag[rows] + SHARPNESS) ** 2)[:MOST_ROWS]]
    booster = HistGradientBoostingRegressor(
        learning_rate=0.15,
        max_iter=min(TREES, 40 + len(rows) // 100),
        max_leaf_nodes=LEAVES,
        min_samples_leaf=1 + len(rows) // 20_000,
        early_stopping=False,
        random_state=0,
    )
    fidelity = None
    with threadpool_limits(1):  # on a busy machine, OpenMP's threads wait for each other at every split
        booster.fit(numbers(rows), -np.log1p(lag[rows] / SHARPNESS))
        if len(rows := np.flatnonzero(held_out)):
            picks = pd.Series(booster.predict(numbers(rows)), rows).groupby(pairs.problem[rows]).idxmax()
            fidelity = round(float(np.exp(-lag[picks.to_numpy(np.intp)].mean())), 4)
    nodes = [each.nodes for (each,) in booster._predictors]  # scikit-learn has no public way to read them
    splits = np.concatenate([each["feature_idx"][each["is_leaf"] == 0] for each in nodes])
    if not len(used := np.unique(splits)):
        return None
    base, trees = booster._baseline_prediction.item(), [_tree(each, used) for each in nodes]
    return Heuristic([features[place] for place in used], base, trees, source, fidelity)


def neighbours(problems: Sequence[Problem]) -> Iterator[Problem]:
    """Problems of the same kinds as these, with other sizes."""
    rng = random.Random(0)
    for place in range(NEIGHBOURS):
        problem = problems[place % len(problems)]
        values = dict(problem.values)
        for name, size in problem.declared_values.items():
            if (
                type(size) is int
                and size > 1
                and not problem.signature.symbols[name].enum
                and rng.random() < 0.6
            ):
                # Binaries are specialised on whether a size is a multiple of 16.
                scaled = round(size * 2 ** rng.uniform(-4, 4))
                values[name] = scaled - scaled % 16 + (size % 16 or 16)
        with suppress(InputError):
            yield problem.signature.problem(values)


def _pairs(
    engine: EngineSpec,
    target: Target,
    conditions: Sequence[tuple[Variant, Sequence[Expr]]],
    variants: Sequence[Variant],
    problems: Sequence[Problem],
) -> Timings:
    """Each problem that offers a choice, with each of its candidates. They have no times yet."""
    context, places = context_of(target), {variant: place for place, variant in enumerate(variants)}
    names = {name for _, tests in conditions for test in tests for name in test.refs}
    columns = {
        name: Column.of(evaluate(Ref(name), each.env) for each in problems)
        for name in names - context.keys()
        if not name.startswith("kernel.")
    }
    admitted = np.zeros((len(problems), len(variants)), dtype=bool)
    for variant, tests in conditions:
        (verdict,) = evaluate_columns([op("and", True, *tests)], {**context, **columns, **variant.env})
        admitted[:, places[variant]] |= as_mask(verdict, len(problems))
    problem, variant_rows = np.nonzero(admitted & (admitted.sum(axis=1, keepdims=True) > 1))
    return Timings(
        problems=pd.DataFrame([each.values for each in problems]),
        variants=pd.DataFrame([each.row for each in variants]),
        facts=pd.DataFrame(),
        problem=problem,
        variant=variant_rows,
        time=np.ones(len(problem)),
        workload=workload_of(_packs_of(engine, variants)),
    )


def _packs_of(engine: EngineSpec, variants: Sequence[Variant]) -> list[Pack]:
    return [pack for pack in engine.packs if any(each.template in pack.templates for each in variants)]


def _cost(
    engine: EngineSpec,
    target: Target,
    bound: BoundModel | None,
    variants: Sequence[Variant],
    pairs: Timings,
    env: ColumnEnv,
) -> Doubles:
    """The logarithm of each pair's estimated time, give or take a constant for each problem."""
    if bound:
        listed = locate(bound.model.shortlist, pairs.scoped("kernel"), len(variants))[pairs.variant]
        scores = score_columns(bound.model.ranker, {**env, **bound.model.facts_at(listed)}, len(listed))
        return np.asarray(UNLISTED * (listed < 0) - scores, dtype=float)
    prior = with_precedence(prior_of(_packs_of(engine, variants), target), engine)
    (seconds,) = evaluate_columns([prior], env)
    return np.log(np.fmax(as_numbers(seconds, len(pairs.time)), 1e-12))


def _plain(pairs: Timings) -> Iterator[Expr]:
    """Each number by itself, which tells apart the variants that the model knows by their compile facts."""
    return (Ref(name) for name, column in pairs.scoped("kernel").items() if column.kind != "coded")


def _exportable(features: Sequence[Expr], target: Target, variants: Sequence[Variant]) -> Iterator[Expr]:
    """The features in hipDNN's operators and names, as many as it takes. It has no compile facts."""
    known = {name: each for name, each in context_of(target).items() if name not in LEFT_TO_THE_DEVICE}
    known |= {k: v for k, v in variants[0].env.items() if all(each.env[k] == v for each in variants)}

    def resolve(ref: Ref) -> Expr:
        name = ref.name.partition("[")[0]
        return Lit(evaluate(ref, known)) if name in known or name.startswith("compiled.") else ref

    room = MOST_NODES
    for feature in dict.fromkeys(lowered(each.substitute(resolve)) for each in features):
        nodes, depth = _extent(feature)
        if feature.refs and nodes <= room and depth <= MOST_DEPTH:
            room -= nodes
            yield op("value_or_default", feature, MISSING)


def _extent(expr: Expr) -> tuple[int, int]:
    """An expression's nodes and depth."""
    parts = [_extent(arg) for arg in expr.args] if isinstance(expr, Op) else []
    return 1 + sum(nodes for nodes, _ in parts), 1 + max((depth for _, depth in parts), default=0)


def _tree(nodes: Any, used: Any) -> Tree:
    """A tree of scikit-learn's, with its features numbered by their place in `used`."""
    leaf = nodes["is_leaf"] == 1
    feature, left, right = (
        np.where(leaf, LEAF, each.astype(np.int32)).astype(np.int32)
        for each in (np.searchsorted(used, nodes["feature_idx"]), nodes["left"], nodes["right"])
    )
    return Tree(
        feature, np.where(leaf, 0, nodes["num_threshold"]), left, right, np.where(leaf, nodes["value"], 0)
    )
