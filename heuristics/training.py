"""Training a ranker's networks on given features, with scikit-learn."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPRegressor
from threadpoolctl import threadpool_limits

from kernelpick.heuristics.model import Floats, Network, Ranker
from kernelpick.heuristics.timings import Rows, Timings
from kernelpick.variants.expr import Expr, as_numbers, evaluate_columns
from kernelpick.variants.target import Target

CHUNK = 50_000  # rows whose features are evaluated at once
STRETCH = 3.0  # of efficiencies, to the spread that the networks' initial weights suit


@dataclass(frozen=True)
class Effort:
    networks: int
    layers: tuple[int, ...]
    rounds: int
    rows: int  # drawn for each round
    alpha: float = 0.03
    lr: float = 4e-3
    wp: float = 4
    c: float = 0.2
    bs: int = 256
    pw: float = 1
    floor: float = 0.05


QUICK = Effort(networks=3, layers=(32, 32), rounds=8, rows=12_000)


def feature_values(
    features: Sequence[Expr], timings: Timings, target: Target, problem: Rows, variant: Rows
) -> Floats:
    """A row of features for each pair, with NaN for null."""
    values = np.empty((len(problem), len(features)), dtype=np.float32)
    for start in range(0, len(problem), CHUNK):
        rows = slice(start, start + CHUNK)
        results = evaluate_columns(features, timings.env(target, problem[rows], variant[rows]))
        values[rows] = np.column_stack([as_numbers(result, len(problem[rows])) for result in results])
    return values


def _inputs(ranker: Ranker, values: Floats) -> Floats:
    return np.nan_to_num((np.clip(values, ranker.low, ranker.high) - ranker.mean) * ranker.scale)


def predict(ranker: Ranker, timings: Timings, target: Target, problem: Rows, variant: Rows) -> Floats:
    """Each network's estimate of each pair's efficiency (networks x pairs). Pairs need not be measured."""
    scores = np.empty((len(ranker.networks), len(problem)), dtype=np.float32)
    for start in range(0, len(problem), CHUNK):
        rows = slice(start, start + CHUNK)
        inputs = _inputs(
            ranker, feature_values(ranker.features, timings, target, problem[rows], variant[rows])
        )
        for score, network in zip(scores, ranker.networks, strict=True):
            signal = inputs
            for weights, bias in network[:-1]:
                signal = np.maximum(signal @ weights + bias, 0)
            score[rows] = (signal @ network[-1][0] + network[-1][1])[:, 0]
    return scores


def train(
    features: Sequence[Expr], timings: Timings, target: Target, effort: Effort = QUICK, *, seed: int = 0
) -> Ranker:
    """A ranker that estimates efficiency. The default effort suits refitting between rounds of a search."""
    timings = timings.merged()
    rng = np.random.default_rng(seed)
    values = feature_values(features, timings, target, timings.problem, timings.variant)
    known = np.ma.masked_invalid(values)
    spread = known.std(axis=0, dtype=float).filled(0)
    low, high, mean = (
        s.filled(0).astype(np.float32) for s in (known.min(0), known.max(0), known.mean(0, dtype=float))
    )
    scale = np.divide(1, spread, out=np.zeros_like(spread), where=spread > 1e-6).astype(np.float32)
    blank = Ranker(tuple(features), low, high, mean, scale, ())
    inputs = _inputs(blank, values)
    with threadpool_limits(1):
        networks = tuple(_network(inputs, timings, effort, rng) for _ in range(effort.networks))
    return Ranker(tuple(features), low, high, mean, scale, networks)


def _network(inputs: Floats, timings: Timings, effort: Effort, rng: np.random.Generator) -> Network:
    efficiency, problem = timings.efficiency, timings.problem
    weight = efficiency**effort.wp + effort.floor
    weight /= np.sqrt(np.bincount(problem, weight)[problem])
    weight /= weight.sum()
    wanted = efficiency**effort.pw / effort.pw
    centre = wanted @ weight
    wanted = (wanted - centre) * STRETCH
    regressor = MLPRegressor(
        hidden_layer_sizes=effort.layers,
        alpha=effort.alpha,
        batch_size=effort.bs,
        max_iter=1,
        warm_start=True,
        shuffle=False,
        random_state=int(rng.integers(2**31)),
    )
    offset = np.zeros(len(timings.problems))
    for turn in range(effort.rounds):
        rows = rng.choice(len(weight), effort.rows, p=weight)
        x, owner, trust = inputs[rows], problem[rows], np.ones(len(rows))
        if turn > 1:
            error = regressor.predict(x) - wanted[rows]
            trust = 1 / (1 + ((error - offset[owner]) / (effort.c * STRETCH)) ** 2)
            offset = np.bincount(owner, error * trust, len(offset)) / (
                np.bincount(owner, trust, len(offset)) + 2
            )
        regressor.set_params(learning_rate_init=effort.lr * (1 - turn / effort.rounds))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)
            regressor.fit(
                x, (wanted[rows] + offset[owner]).astype(np.float32), sample_weight=trust.astype(np.float32)
            )
    *hidden, (weights, bias) = zip(regressor.coefs_, regressor.intercepts_, strict=True)
    return (*hidden, (weights / STRETCH, (bias / STRETCH + centre).astype(np.float32)))
