"""The NumPy path. It rounds as the C code does, step for step, so it uses no matrix product."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from kernelpick.heuristics.model import Floats, Network, Ranker
from kernelpick.heuristics.scorer.folding import finish, fold, reading
from kernelpick.variants.expr import ColumnEnv, Env, Expr, Ref, as_mask, as_numbers

CHUNK = 16_384  # rows whose features are in memory at once
NETWORK_CHUNK = 4096  # rows whose activations stay in the processor's cache


def score_columns(ranker: Ranker, env: ColumnEnv, rows: int) -> Floats:
    """The ranker's score for each row. A name that `env` lacks reads as null."""
    refs = list(map(Ref, {name for feature in ranker.features for name in feature.refs}))
    leaves = fold(refs, reading(env), exact=True)
    scores = np.empty(rows, dtype=np.float32)
    for chunk in chunks(rows, CHUNK):
        values = finish(leaves, {}, chunk, exact=True)
        part = {ref.name: value for ref, value in zip(refs, values, strict=True)}
        scores[chunk] = _run_ranker(ranker, _numbers(ranker.features, part, chunk))
    return scores


def best_row(
    ranker: Ranker | None, features: Sequence[Expr], admit: Expr, problem: Env, scores: NDArray[np.float64]
) -> int:
    """`best_row` of scorer.c, for folded expressions. With no ranker, the one feature is the score."""
    admitted = np.zeros(len(scores), dtype=bool)
    for chunk in chunks(len(scores), CHUNK):
        (verdict,) = finish([admit], problem, chunk, exact=True)
        mask = admitted[chunk] = as_mask(verdict, chunk.stop - chunk.start)
        if mask.any():
            numbers = _numbers(features, problem, chunk)[:, mask]
            scores[chunk][mask] = _run_ranker(ranker, numbers) if ranker else numbers[0]
    rows = np.flatnonzero(admitted)
    return int(rows[np.argsort(-scores[rows], kind="stable")[0]]) if len(rows) else -1


def chunks(rows: int, size: int) -> Iterator[slice]:
    return (slice(start, min(start + size, rows)) for start in range(0, rows, size))


def _numbers(features: Sequence[Expr], env: ColumnEnv, chunk: slice) -> NDArray[np.float64]:
    """Evaluates features for a chunk, as a features x rows array."""
    numbers = np.empty((len(features), chunk.stop - chunk.start))
    for row, result in zip(numbers, finish(features, env, chunk, exact=False), strict=True):
        row[:] = as_numbers(result, len(row))
    return numbers


def _run_ranker(ranker: Ranker, numbers: NDArray[np.float64]) -> Floats:
    low, high, mean, scale = (
        np.asarray(array, dtype=np.float32)[:, None]
        for array in (ranker.low, ranker.high, ranker.mean, ranker.scale)
    )
    total = np.zeros(numbers.shape[1], dtype=np.float32)
    with np.errstate(all="ignore"):
        for chunk in chunks(len(total), NETWORK_CHUNK):
            part = np.ascontiguousarray(numbers[:, chunk])
            inputs = (np.minimum(np.maximum(part, low), high).astype(np.float32) - mean) * scale
            inputs[np.isnan(part)] = 0
            for network in ranker.networks:
                total[chunk] += _run_network(network, inputs, ranker.order)
        return total / np.float32(len(ranker.networks))


def _run_network(network: Network, values: Floats, order: Sequence[int]) -> Floats:
    for depth, (weights, bias) in enumerate(network):
        if depth:
            np.maximum(values, 0, out=values)
        sums = np.repeat(np.asarray(bias, dtype=np.float32)[:, None], values.shape[1], axis=1)
        product = np.empty_like(sums)
        rows = np.asarray(weights, dtype=np.float32)[:, :, None]
        for place in range(len(rows)) if depth else order:
            sums += np.multiply(rows[place], values[place], out=product)
        values = sums
    return np.asarray(values[0])
