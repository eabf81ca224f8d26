"""Stage one: the few variants that, between them, are nearly the best on every training problem."""

import numpy as np
from numpy.typing import NDArray

from kernelpick.heuristics.model import Ranker
from kernelpick.heuristics.timings import Rows, Timings
from kernelpick.heuristics.training import predict
from kernelpick.variants.target import Target

MAX_SHORTLIST = 64
MAX_CONTENDERS = 800
MAX_PROBLEMS = 1500
DOUBT = 0.95  # an estimated efficiency counts for this much of a measured one
FLOOR = 0.05  # the efficiency of a problem that no chosen variant covers


def choose_shortlist(timings: Timings, ranker: Ranker, target: Target) -> Rows:
    """Rows of `timings.variants`, the most useful first. The timings must be merged."""
    problems = np.unique(timings.problem)
    problems = problems[:: -(-len(problems) // MAX_PROBLEMS)]
    merit = np.bincount(timings.variant, timings.efficiency**8)
    measured = np.unique(timings.variant)
    variants = np.sort(measured[np.argsort(-merit[measured], kind="stable")[:MAX_CONTENDERS]])

    table = np.zeros((len(problems), len(variants)))
    inside = np.isin(timings.problem, problems) & np.isin(timings.variant, variants)
    cells = (
        np.searchsorted(problems, timings.problem[inside]),
        np.searchsorted(variants, timings.variant[inside]),
    )
    table[cells] = timings.efficiency[inside]

    # In a mostly full table a gap means that the variant cannot run there. In a sparse one it was not tried.
    row, column = np.nonzero(table == 0)
    if len(row) > table.size / 2:
        estimates = predict(ranker, timings, target, problems[row], variants[column]).mean(axis=0)
        table[row, column] = DOUBT * np.minimum(estimates, 1)
    return variants[_cover(np.log(np.maximum(table, FLOOR)))]


def _cover(worth: NDArray[np.float64]) -> list[int]:
    """Greedily, the columns that most raise the sum of each row's best."""
    chosen: list[int] = []
    best = np.full((len(worth), 1), np.log(FLOOR))
    for _ in range(min(MAX_SHORTLIST, worth.shape[1])):
        # The second term only orders the variants that no longer improve any problem.
        gain = np.maximum(worth - best, 0).sum(axis=0) + 1e-9 * worth.mean(axis=0)
        gain[chosen] = -np.inf
        chosen.append(int(gain.argmax()))
        best = np.maximum(best, worth[:, chosen[-1:]])
    return chosen
