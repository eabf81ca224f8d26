"""Fitting the general model to timings of many kernels, and scoring it on others."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import comb
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPRegressor
from threadpoolctl import threadpool_limits

from kernelpick.heuristics.general.features import (
    IN_LIMIT,
    LAG,
    LAUNCH_CYCLES,
    TERMS,
    Described,
    estimate,
    inputs,
)
from kernelpick.heuristics.general.model import GeneralModel
from kernelpick.heuristics.model import Floats, Network
from kernelpick.heuristics.prior import CYCLE_SECONDS
from kernelpick.variants.counts import Array
from kernelpick.variants.errors import InputError

TRIES = (1, 4, 8)
LEAST_KERNELS = 8
LAYERS, DECAY, BATCH, LEARNING_RATE = (64,), 0.45, 512, 4e-3
EPOCHS, EPOCH_ROWS = 16, 50_000
POWER = 3  # of the efficiency, which the network learns
MOST_CALLS = 1500  # that the factors are fitted to
SHARPNESS = 8  # the power of efficiency by which a config counts as the winner
SHRINKAGE = 0.002  # towards the round figures, for terms that few kernels show


class Example(NamedTuple):
    """The timed configs of one call."""

    kernel: str
    described: Described
    micros: Array

    @property
    def efficiency(self) -> Array:
        return np.asarray(self.micros.min() / self.micros)


def fit_general(examples: Sequence[Example], origin: Mapping[str, str], *, seed: int = 0) -> GeneralModel:
    """The same inputs give the same model."""
    if (kernels := len({each.kernel for each in examples})) < LEAST_KERNELS:
        raise InputError(
            f"a general model needs timings of {LEAST_KERNELS} kernels or more, and there are {kernels}"
        )
    with threadpool_limits(1):
        factors = fit_factors(examples)
        given = np.concatenate([inputs(each.described, factors).T for each in examples])
        efficiency = np.concatenate([each.efficiency for each in examples])
        # Only the configs that are fast, or that look so, can change a pick.
        weight = np.repeat(_weights(examples) / _lengths(examples), _lengths(examples))
        weight *= 0.1 + np.maximum(efficiency, np.exp2(-given[:, LAG])) ** 2
        low, high = np.quantile(given, [0.001, 0.999], axis=0).astype(np.float32)
        given = np.clip(given, low, high)
        mean, spread = given.mean(axis=0, dtype=float), np.maximum(given.std(axis=0, dtype=float), 0.01)
        wanted = (efficiency**POWER - 1).astype(np.float32)
        (weights, bias), *middle, last = _learn(
            ((given - mean) / spread).astype(np.float32), wanted, weight, seed
        )
    first = weights, (bias - mean / spread @ weights).astype(np.float32)
    network = (first, *middle, (last[0] / np.float32(POWER), last[1] / np.float32(POWER)))
    return GeneralModel(factors, low, high, spread.astype(np.float32), network, origin)


def efficiencies(model: GeneralModel | None, examples: Sequence[Example]) -> dict[str, Array]:
    """For each kernel, the geometric mean efficiency of the best of the first 1, 4 and 8 (`TRIES`).

    With no model, it is what a random order is expected to reach.
    """
    logs = defaultdict(list)
    for each in examples:
        count, lags = len(each.micros), np.log(each.efficiency)
        if model:
            order = model.rank(each.described, np.zeros(count, dtype=np.float32))[0]
            logs[each.kernel].append([lags[order[:tries]].max() for tries in TRIES])
        else:
            within = (comb(np.arange(count + 1), min(tries, count)) for tries in TRIES)
            logs[each.kernel].append([np.diff(ways / ways[-1]) @ np.sort(lags) for ways in within])
    return {kernel: np.exp(np.mean(each, axis=0)) for kernel, each in logs.items()}


def held_out(examples: Sequence[Example], group: Callable[[str], Hashable]) -> dict[str, Array]:
    """`efficiencies` of each group of kernels, under a model that is fitted to the other groups."""
    found: dict[str, Array] = {}
    for left_out in dict.fromkeys(group(each.kernel) for each in examples):
        model = fit_general([each for each in examples if group(each.kernel) != left_out], {})
        found |= efficiencies(model, [each for each in examples if group(each.kernel) == left_out])
    return found


def overall(by_kernel: Mapping[str, Array]) -> Array:
    mean: Array = np.exp(np.log([*by_kernel.values()]).mean(axis=0))
    return mean


def fit_factors(examples: Sequence[Example]) -> Floats:
    """The factors with which the estimate best finds each call's winners, and is near their times."""
    examples = examples[:: len(examples) // MOST_CALLS + 1]
    cycles = np.concatenate([each.described.cycles for each in examples], axis=1)
    lengths = _lengths(examples)
    starts, call = np.cumsum([0, *lengths[:-1]]), np.repeat(np.arange(len(examples)), lengths)
    weight = _weights(examples)[call]
    efficiency = np.concatenate([each.efficiency for each in examples])
    measured = np.log(np.concatenate([each.micros for each in examples]) * 1e-6 / CYCLE_SECONDS)

    def shares(values: Array) -> Any:
        return values / np.add.reduceat(values, starts)[call]

    wanted, near = shares(efficiency**SHARPNESS), shares(efficiency)

    def loss(logs: Array) -> tuple[float, Array]:
        scaled = cycles * np.exp(logs, dtype=np.float32)[:, None]
        limits, total = estimate(scaled)
        time = np.log(total, dtype=float)
        chance = shares(np.exp(-SHARPNESS * (time - np.minimum.reduceat(time, starts)[call])))
        error = np.hypot(time - measured, 0.1)
        value = weight @ (near * error - wanted * np.log(chance + 1e-30)) + SHRINKAGE * logs @ logs
        slope = weight * (near * (time - measured) / error + SHARPNESS * (wanted - chance))
        slope = (slope / total / (total - LAUNCH_CYCLES)).astype(np.float32)
        return value, (scaled * (IN_LIMIT.T @ limits)) @ slope + 2 * SHRINKAGE * logs

    found = minimize(
        loss, np.zeros(len(TERMS)), jac=True, method="L-BFGS-B", bounds=[(-4, 4)] * len(TERMS), tol=1e-4
    )
    return np.array(np.exp(found.x), dtype=np.float32)


def _learn(given: Floats, wanted: Floats, weight: Array, seed: int) -> Network:
    rng = np.random.default_rng(seed)
    regressor = MLPRegressor(hidden_layer_sizes=LAYERS, alpha=DECAY, batch_size=BATCH, random_state=seed)
    regressor.set_params(max_iter=1, warm_start=True, shuffle=False)
    for epoch in range(EPOCHS):
        rows = rng.choice(len(wanted), EPOCH_ROWS, p=weight / weight.sum())
        regressor.set_params(learning_rate_init=LEARNING_RATE * (1 - epoch / EPOCHS))
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            regressor.fit(given[rows], wanted[rows])
        for weights in regressor.coefs_:  # subnormal numbers are slow
            weights[np.abs(weights) < 1e-6] = 0
    return tuple(zip(regressor.coefs_, regressor.intercepts_, strict=True))


def _lengths(examples: Sequence[Example]) -> list[int]:
    return [len(each.micros) for each in examples]


def _weights(examples: Sequence[Example]) -> Array:
    """Each kernel counts alike, however often it was timed."""
    calls = Counter(each.kernel for each in examples)
    return np.array([1 / calls[each.kernel] / len(calls) for each in examples])
