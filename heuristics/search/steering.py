"""Planning a round from the ranker's forecast: which problems, how many rows of each, and which variants."""

import numpy as np

from kernelpick.heuristics.search.forecast import Forecast
from kernelpick.heuristics.search.ledger import Doubles, Ledger, Round
from kernelpick.heuristics.search.problems import Problems
from kernelpick.heuristics.timings import Rows

THRIFT = 0.6  # a problem's rows go as its cost to the minus this
LEAST_VISIT = 6  # rows
VISITS = 2  # to each problem, as each has a cost of its own
JITTER = 0.03  # of efficiency, so that similar problems try different near-leaders
WILD_SHARE = 0.15  # of rows, taken at random so that the ranker learns what is slow
BINARY_SHARE = 0.22  # of the budget, for compiling


def steer(
    ledger: Ledger,
    problems: Problems,
    forecast: Forecast,
    allowance: float,
    left: float,
    binaries: float,
    rng: np.random.Generator,
) -> Round:
    """Visits that cost about `allowance` of what is `left`, and bring the binaries up to `binaries`."""
    chosen, sizes = _visits(ledger, problems, allowance, left)
    promise = forecast.promise(chosen)
    promise += JITTER * rng.standard_normal(promise.shape)
    weights = np.sqrt(np.bincount(ledger.family))
    for family in np.unique(ledger.family[chosen]):
        own = ledger.family[chosen] == family
        limit = binaries * weights[family] / weights.sum()
        promise[own] = _affordable(promise[own], sizes[own], ledger.built[family], limit)
    return {
        problem: _variants(scores, size, rng)
        for problem, scores, size in zip(chosen.tolist(), promise, sizes, strict=True)
    }


def _visits(ledger: Ledger, problems: Problems, allowance: float, left: float) -> tuple[Rows, Rows]:
    """The problems that are furthest from their quota of the whole budget, and the rows to give each."""
    costs, room = problems.costs(), ledger.open.sum(axis=1)
    quota = _quotas(costs, ledger.rows, room, left)
    sizes = np.minimum(np.maximum(np.ceil(quota / VISITS), LEAST_VISIT), room).astype(np.intp)
    order = problems.order[room[problems.order] > 0]
    order = order[np.argsort(np.round(VISITS * ledger.rows[order] / quota[order]), kind="stable")]
    chosen = order[: 1 + np.searchsorted(np.cumsum((sizes * costs)[order]), allowance)]
    return chosen, sizes[chosen]


def _quotas(costs: Doubles, rows: Doubles, room: Rows, left: float) -> Doubles:
    """The rows that each problem should end with, for what is left to be just enough."""
    shape = (costs / costs.max()) ** -THRIFT
    levels = np.geomspace(1 / shape.max(), (rows + room).max() + 1, 200)
    spending = np.clip(levels[:, None] * shape - rows, 0, room) @ costs
    return np.asarray(levels[min(int(np.searchsorted(spending, left)), len(levels) - 1)] * shape)


def _affordable(promise: Doubles, sizes: Rows, built: np.ndarray, limit: float) -> Doubles:
    """One family's promise, without the unbuilt variants that its visits want least."""
    if limit >= len(built):
        return promise
    place = np.argsort(np.argsort(-promise, axis=1), axis=1)
    demand = (np.isfinite(promise) / (1 + place) ** 1.5).sum(axis=0)
    unbuilt = np.flatnonzero(~built)
    unbuilt = unbuilt[np.argsort(-demand[unbuilt], kind="stable")]
    # A family with nothing left to measure gets enough for a visit, whatever the limit.
    spare = np.isfinite(promise[:, built]).sum(axis=1).max()
    allowed = max(int(limit - built.sum()), LEAST_VISIT - int(spare), 0)
    promise[:, unbuilt[allowed:]] = -np.inf
    return promise


def _variants(promise: Doubles, size: int, rng: np.random.Generator) -> Rows:
    ranked = np.argsort(-promise)[: np.isfinite(promise).sum()]
    leaders = size - int(size * WILD_SHARE + rng.random())
    return np.concatenate([ranked[:leaders], rng.permutation(ranked[leaders:])[: size - leaders]])
