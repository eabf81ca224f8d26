"""Spending a budget: guided by Optuna and the ranker, at random, or on everything.

A guided search first scouts. Then a ranker, refitted as rows come in, steers: it chooses the pairs.
"""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from kernelpick.heuristics.fitting.features import derive_features
from kernelpick.heuristics.fitting.fit import predict, train
from kernelpick.heuristics.fitting.timings import Rows
from kernelpick.heuristics.model import Metadata, Ranker
from kernelpick.heuristics.search.ledger import Ledger, Round
from kernelpick.heuristics.search.protocol import Budget, Measure, Outcome, Space
from kernelpick.heuristics.search.scouting import Problems, Scout, merits
from kernelpick.variants.errors import InputError
from kernelpick.variants.expr import Expr
from kernelpick.variants.expr.columns import Doubles

# Shares of the budget
SCOUTING = 0.08
SCOUTING_ROUND = 0.03
STEERING_ROUND = 0.15
REFITTING = 0.12  # of what is spent so far; beyond it a round keeps the ranker that it has

MAX_RANKED = 2048  # variants; in a larger space the ranker sees only those that Optuna chose
FIRST_PAIRS = 64  # of a random search, before the cost of a row is known
CHUNK = 64  # batches of an exhaustive search, between which failed variants are dropped
LEAST_ROWS = 48  # to train on
MOST_ROWS = 60_000
FEATURE_GROWTH = 4  # features are derived again once there are this many times the rows
OPTIMISM = 1.0  # standard deviations of the ensemble
COST_POWER = 0.6  # a problem's quota of rows is proportional to cost ** -COST_POWER
LEAST_BATCH = 14  # rows, beyond its own cost; a small budget teaches more on few problems than on all
MOST_BATCH = 64  # rows; batches have a cost of their own, but a later one is planned by a better ranker
JITTER = 0.02  # of a score, so that similar problems try different near-best variants
RANDOM_SHARE = 0.2  # of rows and binaries, taken at random to show what is slow and what the ranker misses
BINARY_SHARE = 0.55  # of the budget, for compiling, which goes on while other batches are measured
CLASS_POWER = 0.75  # a specialisation class's share of binaries is proportional to size ** CLASS_POWER


def search(
    space: Space,
    measure: Measure,
    budget: Budget,
    *,
    history: Sequence[Outcome] = (),
    strategy: Literal["guided", "random"] = "guided",
    seed: int = 0,
    favourites: Sequence[Metadata] = (),
) -> Ledger:
    """Call `measure` in rounds, until the budget or the space is spent. No pair is asked for twice.

    `history` holds the outcomes of an earlier run, in order, already charged to the budget. A budget
    with an infinite total measures everything. A guided search compiles its `favourites` first.
    """
    if not space.problems:
        raise InputError("there are no problems to measure; give the sweep at least one")
    ledger = Ledger(space, measure, history)
    if math.isinf(budget.total):
        _exhaustive(ledger, budget)
    elif strategy == "random":
        _random(ledger, budget, np.random.default_rng(seed))
    else:
        with threadpool_limits(1):  # the other cores are compiling
            _guided(ledger, history, budget, seed, favourites)
    return ledger


def _guided(
    ledger: Ledger, history: Sequence[Outcome], budget: Budget, seed: int, favourites: Sequence[Metadata]
) -> None:
    """The phase follows from the share of the budget that is spent, so a resumed run carries on in it."""
    rng = np.random.default_rng([seed, int(ledger.rows.sum())])
    problems = Problems(ledger, seed)
    favoured = np.array(ledger.enrol(favourites), dtype=np.intp)
    scout = Scout(ledger, problems, budget.binary_cost, favoured)
    total, start = budget.total, budget.left
    steering = Steering(ledger, problems, budget, history, favoured)
    while budget.left > 0 and not scout.finished:
        if budget.left <= (1 - SCOUTING) * total and ledger.rows.any():
            break
        ledger.ask(scout.plan(SCOUTING_ROUND * total, total, rng))

    listed = ledger.space.listed()
    if listed is not None and len(listed) <= MAX_RANKED:
        ledger.enrol(listed)
        scout.finished = True
    refitting = 0.0
    while budget.left > 0 and (ledger.open.any() or not scout.finished):
        if ledger.open.any():
            left = budget.left
            if refitting <= REFITTING * (start - left) and left > SCOUTING_ROUND * total:
                steering.refit(rng)
            refitting += left - budget.left  # a budget in rows does not move, which keeps replays repeatable
            ledger.ask(steering.plan(min(STEERING_ROUND * total, left), rng))
        if not scout.finished and budget.left > 0:
            ledger.ask(scout.plan(min(SCOUTING_ROUND * total, budget.left), total, rng))


def _random(ledger: Ledger, budget: Budget, rng: np.random.Generator) -> None:
    """Uniform over the open pairs. A larger space than `MAX_RANKED` is sampled that many at a time."""
    fresh = ledger.untried.draw(MAX_RANKED, rng)
    while budget.left > 0 and (fresh or ledger.open.any()):
        ledger.enrol(fresh)
        pairs, count = np.flatnonzero(ledger.open), FIRST_PAIRS
        if ledger.paid.any():
            count = math.ceil(min(budget.left, budget.total / 2) * ledger.rows.sum() / ledger.paid.sum())
        wanted: dict[int, list[int]] = {}
        for pair in rng.choice(pairs, min(count, len(pairs)), replace=False).tolist():
            problem, variant = divmod(pair, len(ledger.variants))
            wanted.setdefault(problem, []).append(variant)
        ledger.ask(wanted)
        fresh = [] if ledger.open.any() else ledger.untried.draw(MAX_RANKED, rng)


def _exhaustive(ledger: Ledger, budget: Budget) -> None:
    listed = ledger.space.listed()
    if listed is None:
        raise InputError("the space has too many variants to measure them all; give the sweep a budget")
    ledger.enrol(listed)
    # One problem of each specialisation class goes alone, as that is where most failures show.
    firsts = np.unique(ledger.class_of, return_index=True)[1].tolist()
    problems = range(len(ledger.class_of))
    for chunk in (*([first] for first in firsts), *(problems[at : at + CHUNK] for at in problems[::CHUNK])):
        if budget.left > 0:
            ledger.ask({problem: np.flatnonzero(ledger.open[problem]) for problem in chunk})


class Steering:
    """Plans rounds with a small ensemble. It reads no compile facts, which untried variants lack."""

    def __init__(
        self, ledger: Ledger, problems: Problems, budget: Budget, history: Sequence[Outcome], favoured: Rows
    ) -> None:
        self._ledger, self._problems, self._budget, self._favoured = ledger, problems, budget, favoured
        # Each problem's rows from after scouting, by cumulative cost. Scouted ones seldom hold its best.
        self._steered = np.zeros(len(ledger.class_of))
        if history:
            paid = np.cumsum([outcome.cost for outcome in history])
            late = paid * (budget.total - budget.left) > SCOUTING * budget.total * paid[-1]
            np.add.at(self._steered, [outcome.problem for outcome in history], late)
        self._features: tuple[Expr, ...] = ()
        self._feature_rows = 0
        self._ranker: Ranker | None = None

    def refit(self, rng: np.random.Generator) -> None:
        timings, target = self._ledger.timings().without_facts(), self._ledger.space.target
        timings = timings.take(np.isin(timings.problem, timings.compared()))
        if len(timings.time) < LEAST_ROWS:
            return
        if len(timings.time) > MOST_ROWS:
            # The best rows stay, since efficiencies are relative to them.
            kept = rng.random(len(timings.time)) < MOST_ROWS / len(timings.time)
            timings = timings.take(kept | (timings.efficiency == 1))
        seed = int(rng.integers(2**31))
        if len(timings.time) > FEATURE_GROWTH * self._feature_rows:
            self._features = derive_features(timings, target, seed=seed)
            self._feature_rows = len(timings.time)
        if self._features:
            self._ranker = train(self._features, timings, target, seed=seed)

    def plan(self, allowance: float, rng: np.random.Generator) -> Round:
        """Batches whose rows cost about `allowance`."""
        ledger, costs = self._ledger, self._problems.costs()
        chosen, sizes = self._batches(costs, allowance)
        scores = self._scores(chosen)
        scores += JITTER * rng.standard_normal(scores.shape)
        if self._budget.binary_cost > 0:
            binaries = self._binaries(costs, allowance)
            for each in np.unique(ledger.class_of[chosen]):
                own = ledger.class_of[chosen] == each
                scores[own] = _affordable(
                    scores[own], ledger.built[each], binaries[each], self._favoured, rng
                )
        variants = [_mostly_top(own, size, rng) for own, size in zip(scores, sizes, strict=True)]
        self._steered[chosen] += list(map(len, variants))
        return dict(zip(chosen.tolist(), variants, strict=True))

    def _scores(self, problems: Rows) -> Doubles:
        """Problems x variants: an optimistic score for each open pair, and -inf for the rest."""
        timings, is_open = self._ledger.timings().without_facts(), self._ledger.open[problems]
        if self._ranker is None:
            return np.where(is_open, merits(timings), -np.inf)
        row, variant = np.nonzero(is_open)
        members = predict(self._ranker, timings, self._ledger.space.target, problems[row], variant)
        mean = members.mean(axis=0)
        # Networks that differ only in a problem's level agree about its order.
        spread = members - mean
        for own in spread:
            own -= np.bincount(row, own)[row] / np.bincount(row)[row]
        scores = np.full(is_open.shape, -np.inf)
        scores[row, variant] = mean + OPTIMISM * spread.std(axis=0)
        return scores

    def _batches(self, costs: Doubles, allowance: float) -> tuple[Rows, Rows]:
        """The problems that are furthest from their quota of the whole budget, and the rows to give each."""
        order, room = self._problems.order, self._ledger.open.sum(axis=1)
        quota = _quotas(costs, self._steered, room, self._budget.left)
        each = np.ceil(quota / np.ceil(quota / MOST_BATCH))
        sizes = np.minimum(np.maximum(each, LEAST_BATCH + self._budget.batch_cost), room).astype(np.intp)
        order = order[room[order] > 0]
        # Where a batch is more than the quota, only the earlier problems of the spread come up for one.
        turn = (self._steered[order] + sizes[order] * np.linspace(0, 1, len(order))) / quota[order]
        order = order[np.argsort(turn, kind="stable")]
        chosen = order[: 1 + np.searchsorted(np.cumsum((sizes * costs)[order]), allowance)]
        return chosen, sizes[chosen]

    def _binaries(self, costs: Doubles, allowance: float) -> Rows:
        """How many new variants each specialisation class may compile in this round."""
        ledger, budget = self._ledger, self._budget
        weights = np.bincount(ledger.class_of) ** CLASS_POWER
        weights /= weights.sum()
        due = BINARY_SHARE * (budget.total - budget.left + allowance) * weights
        due -= budget.binary_cost * ledger.built.sum(axis=1)
        # What the rows of existing binaries cannot use up goes to more binaries.
        usable = (ledger.open & ledger.built[ledger.class_of]).sum(axis=1) @ costs
        surplus = np.clip(budget.left - usable, 0, allowance) * weights
        return np.asarray(np.maximum(due, surplus) // budget.binary_cost, dtype=np.intp)


def _quotas(costs: Doubles, rows: Doubles, room: Rows, left: float) -> Doubles:
    """The number of rows that each problem should end with, so that they use up what is `left`."""
    shape = (costs / costs.max()) ** -COST_POWER
    levels = np.geomspace(1 / shape.max(), (rows + room).max() + 1, 200)
    spending = np.clip(levels[:, None] * shape - rows, 0, room) @ costs
    return np.asarray(levels[min(int(np.searchsorted(spending, left)), len(levels) - 1)] * shape)


def _affordable(
    scores: Doubles, built: NDArray[np.bool_], new: int, favoured: Rows, rng: np.random.Generator
) -> Doubles:
    """Mask one class's scores so that only `new` uncompiled variants remain: favoured or high-ranked."""
    is_open = np.isfinite(scores)
    if not is_open[:, built].any():
        new = max(new, LEAST_BATCH)
    place = np.argsort(np.argsort(-scores, axis=1), axis=1)
    demand = (is_open / (1 + place) ** 1.5).sum(axis=0)
    demand[favoured] += demand.max()
    usable = built.copy()
    usable[_mostly_top(np.where(is_open.any(axis=0) & ~built, demand, -np.inf), new, rng)] = True
    # Every second batch takes none of them if it can, so the device has work while they compile.
    at_once = (np.arange(len(scores)) % 2 == 1) & (is_open[:, built].sum(axis=1) >= MOST_BATCH)
    return np.where(np.where(at_once[:, None], built, usable), scores, -np.inf)


def _mostly_top(scores: Doubles, count: int, rng: np.random.Generator) -> Rows:
    """The indices of the highest scores, and of a few other finite ones."""
    ranked = np.argsort(-scores, kind="stable")[: np.isfinite(scores).sum()]
    top = count - int(count * RANDOM_SHARE + rng.random())
    return np.concatenate([ranked[:top], rng.permutation(ranked[top:])[: count - top]])
