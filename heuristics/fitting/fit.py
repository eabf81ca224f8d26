"""Fitting a model to a table of timings: a ranker, and a shortlist of variants that covers every problem.

The ranker's networks are trained and distilled with scikit-learn. A score is the logarithm of an efficiency.
"""

import math
import multiprocessing
import os
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from joblib import Parallel, cpu_count, delayed
from numpy.typing import NDArray
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPRegressor
from threadpoolctl import threadpool_limits

from kernelpick.forks import exit_with_parent
from kernelpick.heuristics.fitting.features import derive_features
from kernelpick.heuristics.fitting.timings import Rows, Timings
from kernelpick.heuristics.model import Floats, Model, Network, Ranker, range_of
from kernelpick.heuristics.scorer.bulk import chunks
from kernelpick.variants.errors import InputError
from kernelpick.variants.expr import Expr, as_numbers, evaluate_columns
from kernelpick.variants.target import Target
from kernelpick.variants.template import TEMPLATE

LEAST_PROBLEMS = 3
MAX_SHORTLIST = 64
MAX_CONTENDERS = 700
MAX_PROBLEMS = 1500
FLOOR = 0.05  # the efficiency of a problem that no chosen variant covers
FALLBACK = 0.1  # the weight of each problem with only the most general template, beside 1 with all
UNPROVEN = 0.8  # that of a problem which chosen variants cover by estimates alone
CHUNK = 50_000  # rows whose features are evaluated at once
BATCH = 256
LEARNING_RATE = 6e-3
RANK_OFFSET = 16  # a row is drawn in proportion to 1 / (RANK_OFFSET + its rank within its problem)
MOST_POWER = 8.0
LEAST_WEIGHT = 1e-6
WORTH_A_PROCESS = 1_000_000  # rows drawn for one network, which take some seconds
DECAY_ROWS = 1500  # the ensemble's weight decay is at most this over the table's rows
MAX_PAIRS = 200_000  # of each kind: measured, shortlisted, and drawn at random
CAUTION = 0.5  # standard deviations of the ensemble, taken off its score
SHORTLIST_WEIGHT = 3
WITHOUT_FACTS = 0.2  # the share of rows that the student sees with no compile facts


class Effort(NamedTuple):
    """The size of a training run."""

    networks: int
    layers: tuple[int, ...]
    epochs: int
    rows: int  # drawn for each epoch, at most
    decay: float  # of the weights


QUICK = Effort(networks=3, layers=(32, 32), epochs=10, rows=16_000, decay=0.005)
TEACHER = Effort(networks=8, layers=(64, 64), epochs=30, rows=50_000, decay=0.07)
STUDENT = Effort(networks=1, layers=(56, 56), epochs=40, rows=100_000, decay=0.001)


def fit(
    timings: Timings, target: Target, *, seed: int = 0, on_step: Callable[[str], object] = lambda step: None
) -> Model:
    """Derive features, train the ranker and choose the shortlist. The same inputs give the same model."""
    timings = timings.merged()
    check_fittable(timings)
    on_step("deriving features (1/3)")
    features = derive_features(timings, target, seed=seed)
    if not any(name.startswith("kernel.") for feature in features for name in feature.refs):
        raise InputError("the variant columns do not tell the variants apart; name the columns that do")
    on_step("training the ensemble (2/3)")
    teacher = train(features, timings, target, _teacher_for(len(timings.time)), seed=seed)
    on_step("choosing the shortlist, and distilling the ranker (3/3)")
    chosen = choose_shortlist(timings, teacher, target)
    ranker = distil(teacher, timings, target, chosen, STUDENT, seed=seed)
    variants, facts = timings.records("kernel"), timings.records("compiled")
    return Model(
        target=target,
        ranker=ranker,
        shortlist=tuple(variants[row] for row in chosen),
        facts={name: tuple(facts[row][name] for row in chosen) for name in facts[0]},
        rejected=tuple(variants[row] for row in sorted(timings.rejected)),
        in_range=range_of(timings.measured("problem")),
    )


def _teacher_for(rows: int) -> Effort:
    """A large table gets less weight decay and fewer networks, and more epochs to learn its rare cases."""
    effort = TEACHER._replace(decay=min(TEACHER.decay, DECAY_ROWS / rows))
    if rows <= 2 * effort.rows:
        return effort
    networks = (effort.networks + 1) // 2
    return effort._replace(networks=networks, epochs=effort.epochs * 4 // 3, rows=2 * effort.rows)


def check_fittable(timings: Timings) -> None:
    """Raises InputError, saying what is missing, if no model can be fitted to these merged timings."""
    measured, compared = len(timings.time), len(timings.compared())
    if not measured and timings.rejected:
        raise InputError(
            "every timed variant gave a wrong result, so there is nothing to fit; fix the kernel"
        )
    if measured and not compared:
        raise InputError(
            "the table has one variant per problem, so it shows nothing to choose between; "
            "time at least two variants on each problem, the slower ones included"
        )
    if compared < LEAST_PROBLEMS:
        raise InputError(
            f"the table is too small: fitting needs at least {LEAST_PROBLEMS} problems with two or more "
            f"timed variants each, and it has {compared}; time more problems"
        )


def choose_shortlist(timings: Timings, ranker: Ranker, target: Target) -> Rows:
    """Chooses rows of `timings.variants`, the most useful first. The timings must be merged."""
    problems, variants = np.unique(timings.problem), np.unique(timings.variant)
    problems = problems[:: math.ceil(len(problems) / MAX_PROBLEMS)]
    variants = np.sort(variants[np.argsort(-timings.merit(), kind="stable")[:MAX_CONTENDERS]])

    measured = np.zeros((len(problems), len(variants)))
    inside = np.isin(timings.problem, problems) & np.isin(timings.variant, variants)
    row = problems.searchsorted(timings.problem[inside])
    measured[row, variants.searchsorted(timings.variant[inside])] = timings.efficiency[inside]
    pairs = np.repeat(problems, len(variants)), np.tile(variants, len(problems))
    estimated = predict(ranker, timings, target, *pairs).mean(axis=0).reshape(measured.shape)

    # The estimate tempers a lucky timing.
    known = np.sqrt(measured * estimated)
    if np.count_nonzero(measured) > measured.size / 2:
        cases = [np.maximum(known, FLOOR)]
    else:
        # In a sparse table most gaps were never tried, so estimates fill them. But some gaps cannot run, so
        # each problem counts a second time, when only a variant measured as fast can cover it.
        cases = [np.maximum(np.where(measured > 0, known, estimated), FLOOR), np.maximum(measured, UNPROVEN)]
    # Sweeps try only dense tensors. Other layouts may rule out the special templates that lead on those.
    general = _of_the_general_template(timings)[variants]
    if not general.all():
        cases.append(np.where(general, cases[0], FLOOR) ** FALLBACK)
    return variants[_cover(np.vstack(cases))]


def _of_the_general_template(timings: Timings) -> NDArray[np.bool_]:
    """For each variant, whether its template is the one that was timed on the most problems."""
    if TEMPLATE not in timings.variants or not timings.workload:
        return np.ones(len(timings.variants), dtype=bool)
    templates = timings.variants[TEMPLATE].to_numpy()
    reach = pd.Series(timings.problem).groupby(templates[timings.variant]).nunique()
    return np.asarray(templates == reach.idxmax())


def _cover(efficiency: NDArray[np.float64]) -> list[int]:
    """Greedily chooses the columns that most raise the geometric mean of each row's best."""
    worth = np.log(efficiency)
    chosen: list[int] = []
    best = worth.min(axis=1, keepdims=True)
    # This orders the variants that no longer improve any problem. They serve as fallbacks.
    overall = 1e-9 * worth.mean(axis=0)
    for _ in range(min(MAX_SHORTLIST, worth.shape[1])):
        gain = np.maximum(worth - best, 0).sum(axis=0) + overall
        gain[chosen] = -np.inf
        chosen.append(int(gain.argmax()))
        best = np.maximum(best, worth[:, chosen[-1:]])
    return chosen


def train(
    features: Sequence[Expr], timings: Timings, target: Target, effort: Effort = QUICK, *, seed: int = 0
) -> Ranker:
    """Fits an ensemble to the measurements. The default effort suits a search, which refits often."""
    timings = timings.merged()
    rng = np.random.default_rng(seed)
    values = feature_values(features, timings, target, timings.problem, timings.variant)
    ranker = _scaled(features, values)
    inputs = to_inputs(ranker, values)
    weight = _rank_weights(timings.problem, -timings.time)
    one = partial(_learn, inputs, timings.problem, timings.efficiency, weight, effort)
    generators = rng.spawn(effort.networks)
    is_long = effort.epochs * _epoch_rows(len(weight), effort) >= WORTH_A_PROCESS
    # A process that is itself in a pool leaves the other cores to the pool.
    if is_long and not multiprocessing.parent_process():
        pool = Parallel(
            min(effort.networks, cpu_count()),
            max_nbytes=None,
            idle_worker_timeout=5,
            initializer=exit_with_parent,
            initargs=(os.getpid(),),
        )
        with suppress(BrokenExecutor):  # a worker was killed, as for want of memory
            return replace(ranker, networks=tuple(pool(map(delayed(one), generators))))
    return replace(ranker, networks=tuple(map(one, generators)))


def predict(ranker: Ranker, timings: Timings, target: Target, problem: Rows, variant: Rows) -> Floats:
    """Each network's estimate of the efficiency of each pair, measured or not (networks x pairs).

    This is many times quicker than the scorer's NumPy path, but its last bits depend on the machine.
    """
    scores = np.empty((len(ranker.networks), len(problem)), dtype=np.float32)
    with threadpool_limits(1):
        for rows in chunks(len(problem), CHUNK):
            values = feature_values(ranker.features, timings, target, problem[rows], variant[rows])
            inputs = to_inputs(ranker, values)
            for score, (*hidden, (last, bias)) in zip(scores, ranker.networks, strict=True):
                signal = inputs
                for weights, biases in hidden:
                    signal = np.maximum(signal @ weights + biases, 0)
                score[rows] = (signal @ last + bias)[:, 0]
    return np.exp(np.clip(scores, -20, 20))


def feature_values(
    features: Sequence[Expr], timings: Timings, target: Target, problem: Rows, variant: Rows
) -> Floats:
    """A row of features for each pair, with NaN for null."""
    values = np.empty((len(problem), len(features)), dtype=np.float32)
    for rows in chunks(len(problem), CHUNK):
        results = evaluate_columns(features, timings.env(target, problem[rows], variant[rows]))
        values[rows] = np.column_stack([as_numbers(result, len(problem[rows])) for result in results])
    return values


def to_inputs(ranker: Ranker, values: Floats) -> Floats:
    return np.nan_to_num((np.clip(values, ranker.low, ranker.high) - ranker.mean) * ranker.scale, copy=False)


def _rank_weights(problem: Rows, merit: NDArray[Any]) -> NDArray[np.float64]:
    """The chance of drawing each row. Only errors among a problem's fastest change its pick."""
    weight = 1 / (RANK_OFFSET + pd.Series(-merit).groupby(problem).rank().to_numpy())
    weight /= np.sqrt(np.bincount(problem, weight)[problem])
    return np.asarray(weight / weight.sum())


def _learn(
    inputs: Floats,
    problem: Rows,
    efficiency: NDArray[Any],
    weight: NDArray[np.float64],
    effort: Effort,
    rng: np.random.Generator,
) -> Network:
    """Fits one network, by Poisson regression on a power of the efficiency.

    The logarithmic link suits costs that multiply, and the loss gives little weight to slow rows, disturbed
    timings among them. The power rises as the fastest variants draw closer together.
    """
    lag = -np.log(np.quantile(rng.choice(efficiency, 4096, p=weight), 0.75))
    power = float(np.clip(0.5 / max(lag, 1e-6), 1, MOST_POWER))
    mean = efficiency**power @ weight
    wanted = efficiency**power / mean

    regressor = MLPRegressor(
        loss="poisson",
        hidden_layer_sizes=effort.layers,
        alpha=effort.decay,
        batch_size=BATCH,
        max_iter=1,
        warm_start=True,
        shuffle=False,
        random_state=int(rng.integers(2**31)),
    )
    count = _epoch_rows(len(weight), effort)
    level = np.ones(problem.max() + 1)
    # One thread is quicker at this size, and its sums do not depend on the number of cores.
    with threadpool_limits(1):
        for epoch in range(effort.epochs):
            rows = rng.choice(len(weight), count, p=weight)
            batch, owner = inputs[rows], problem[rows]
            if epoch > 1:
                # A problem's best time is luck where few variants were tried, and its level changes no pick.
                # So the level is set to what the network expects, and only the differences are learned.
                expected = np.bincount(owner, regressor.predict(batch), len(level))
                level = (expected + 2) / (np.bincount(owner, wanted[rows], len(level)) + 2)
                level /= np.exp(np.log(level[owner]).mean())
            regressor.set_params(learning_rate_init=LEARNING_RATE * (1 - epoch / effort.epochs))
            _step(regressor, batch, (wanted[rows] * level[owner]).astype(np.float32))
            # The weights of dead units would decay into subnormal numbers, which Intel's cores multiply many
            # times more slowly, both here and at every pick.
            for weights in regressor.coefs_:
                weights[np.abs(weights) < LEAST_WEIGHT] = 0

    *hidden, (weights, bias) = zip(regressor.coefs_, regressor.intercepts_, strict=True)
    return (*hidden, (weights / power, (bias + float(np.log(mean))) / power))


def _epoch_rows(rows: int, effort: Effort) -> int:
    return int(np.clip(2 * rows, 8 * BATCH, effort.rows))


def _step(regressor: MLPRegressor, inputs: Floats, wanted: Floats) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        # scikit-learn turns Ctrl-C into a warning, and the next epoch would start.
        warnings.filterwarnings("error", "Training interrupted")
        try:
            regressor.fit(inputs, wanted)
        except UserWarning as warning:
            raise (warning.__context__ or warning) from None


def _scaled(features: Sequence[Expr], values: Floats) -> Ranker:
    """A ranker with no networks yet, whose inputs have mean 0 and variance 1 on these values."""
    low, high, mean, scale = np.zeros((4, len(features)), dtype=np.float32)
    for place, column in enumerate(values.T):
        known = column[np.isfinite(column)].astype(float)
        if known.size and np.ptp(known):
            low[place], high[place], mean[place] = known.min(), known.max(), known.mean()
            # A rare flag has a tiny deviation, and would swamp the other inputs where it is set.
            scale[place] = 1 / max(known.std(), np.ptp(known) / 8)
    return Ranker(tuple(features), low, high, mean, scale, ())


def distil(
    teacher: Ranker, timings: Timings, target: Target, shortlist: Rows, effort: Effort, *, seed: int
) -> Ranker:
    """Trains one network to rank as the ensemble does, on unmeasured pairs too. Merge the timings first."""
    rng = np.random.default_rng(seed)
    problem, variant = _pairs(timings, shortlist, rng)
    scores = np.log(predict(teacher, timings, target, problem, variant), dtype=float)
    # The networks disagree where a sweep measured nothing, and a lucky guess must not win there.
    score = scores.mean(axis=0) - CAUTION * scores.std(axis=0)
    wanted = np.exp(score - pd.Series(score).groupby(problem).transform("max").to_numpy())

    # A variant that the sweep never compiled has no compile facts, and must still be scored.
    values = feature_values(teacher.features, timings, target, problem, variant)
    if len(timings.facts.columns):
        rows = np.flatnonzero(rng.random(len(problem)) < WITHOUT_FACTS)
        bare = timings.without_facts()
        values[rows] = feature_values(teacher.features, bare, target, problem[rows], variant[rows])
    inputs = to_inputs(teacher, values)

    weight = _rank_weights(problem, wanted) * np.where(np.isin(variant, shortlist), SHORTLIST_WEIGHT, 1)
    weight /= weight.sum()
    return replace(teacher, networks=(_learn(inputs, problem, wanted, weight, effort, rng),))


def _pairs(timings: Timings, shortlist: Rows, rng: np.random.Generator) -> tuple[Rows, Rows]:
    """Distinct pairs of a problem and a variant to learn from."""
    problems, width = np.unique(timings.problem), len(timings.variants)
    measured = timings.problem * width + timings.variant
    listed = (problems[:, None] * width + shortlist).ravel()
    drawn = rng.choice(problems, MAX_PAIRS) * width + rng.choice(np.unique(timings.variant), MAX_PAIRS)
    pairs = np.unique(
        np.concatenate([rng.permutation(kind)[:MAX_PAIRS] for kind in (measured, listed, drawn)])
    )
    return pairs // width, pairs % width
