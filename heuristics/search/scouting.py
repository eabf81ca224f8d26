"""The search's first phase: trying new variants, which Optuna's TPE proposes, each on a few problems.

The study has a trial for each variant tried, and is rebuilt from the ledger whenever it is needed.
"""

import tempfile
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalChoiceType, CategoricalDistribution
from optuna.samplers import TPESampler
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock, JournalStorage
from sklearn.ensemble import ExtraTreesRegressor

from kernelpick.heuristics.fitting.timings import Rows, Timings
from kernelpick.heuristics.model import Metadata
from kernelpick.heuristics.search.ledger import Ledger, Round
from kernelpick.variants.expr import Value
from kernelpick.variants.expr.columns import Doubles

FIRST_VARIANTS = 8  # tried before the cost of a row is known
RANDOM_VARIANTS = 24  # tried before TPE has anything to learn from
RANDOM_SHARE = 0.25  # of later ones, since TPE follows only the best variants that it knows
MAX_SUGGESTIONS = 24  # in a round, at milliseconds each; a larger round adds their neighbours
MAX_VARIANTS = 512  # in a round
TRIAL_ROWS = (4, 24)  # the least and most problems of a trial
PANEL_RATIO = 4  # of the panel's size to a trial's
LEAST_COST = 1e-9
SHARPNESS = 4  # the power of efficiency in a variant's merit


class Problems:
    """An order of the problems that spreads over their sizes, and the likely cost of a row of each."""

    def __init__(self, ledger: Ledger, seed: int) -> None:
        self._ledger = ledger
        self._points = _points(ledger.timings())
        self.order = _spread(self._points, np.random.default_rng(seed))

    def costs(self) -> Doubles:
        """The mean cost of each problem's rows so far; for one with none, that of similar problems."""
        rows, paid = self._ledger.rows, self._ledger.paid
        seen = rows > 0
        if not seen.any():
            return np.ones(len(rows))
        costs: Doubles = np.maximum(paid / np.maximum(rows, 1), LEAST_COST)
        if not seen.all():
            trees = ExtraTreesRegressor(n_estimators=12, random_state=0)
            trees.fit(self._points[seen], costs[seen])
            costs[~seen] = trees.predict(self._points[~seen])
        return costs


class Scout:
    """Plans trials of untried variants on a fixed panel of problems."""

    def __init__(self, ledger: Ledger, problems: Problems, binary_cost: float, favoured: Rows) -> None:
        self._ledger, self._problems, self._binary_cost = ledger, problems, binary_cost
        self._favoured = favoured  # the numbers of the variants to try first
        self.finished = False  # no untried variant is left

    def plan(self, allowance: float, total: float, rng: np.random.Generator) -> Round:
        """Trials that cost about `allowance`, out of a whole budget of `total`."""
        costs, order = self._problems.costs(), self._problems.order
        # Within a specialisation class a trial needs one binary, so the commonest class comes first.
        order = order[np.argsort(self._ledger.class_of[order], kind="stable")]
        if self._ledger.rows.any():
            rows = int(np.clip(np.sqrt(total / np.median(costs)) / 20, *TRIAL_ROWS))
            panel = costs[order[: rows * PANEL_RATIO]]
            trial_cost = min(rows, len(panel)) / (1 / panel).mean() + self._binary_cost
            count = int(np.clip(allowance / trial_cost, 1, MAX_VARIANTS))
        else:
            rows, count = TRIAL_ROWS[0], FIRST_VARIANTS

        wanted = defaultdict(list)
        for number in self._ledger.enrol(self._choose(count, rng)):
            for problem in self._trial(order[self._ledger.open[order, number]], rows, costs, rng):
                wanted[problem].append(number)
        return wanted

    def _choose(self, count: int, rng: np.random.Generator) -> list[Metadata]:
        ledger, favoured = self._ledger, self._favoured
        waiting = favoured[~ledger.tried[favoured] & ledger.open[:, favoured].any(axis=0)]
        if len(waiting):
            return [ledger.variants[number] for number in waiting[:count]]
        at_random = max(RANDOM_VARIANTS - int(ledger.tried.sum()), int(count * RANDOM_SHARE))
        chosen = []
        if (guided := count - at_random) > 0:
            points = _suggest(ledger, min(guided, MAX_SUGGESTIONS), int(rng.integers(2**31)))
            for point, share in zip(points, np.array_split(range(guided), len(points)), strict=True):
                chosen += ledger.untried.near(point, len(share), rng)
        chosen += ledger.untried.draw(count - len(chosen), rng)
        self.finished = len(chosen) < count
        return chosen

    def _trial(self, possible: Rows, rows: int, costs: Doubles, rng: np.random.Generator) -> Rows:
        """Draw a trial's problems, cheap ones mostly, from a panel, so that trials can be compared."""
        classes = self._ledger.class_of[possible]
        panel: Rows = possible[classes == classes[:1]][: rows * PANEL_RATIO]
        return panel[np.argsort(rng.exponential(size=len(panel)) * costs[panel])[:rows]]


def _points(timings: Timings) -> Doubles:
    """Each column on a logarithmic scale, and their sum, which stands for the problem's size."""
    logs = [np.log2(1 + np.abs(np.nan_to_num(column.data))) for column in timings.scoped("problem").values()]
    return np.column_stack([*logs, sum(logs, np.zeros(len(timings.problems)))])


def _spread(points: Doubles, rng: np.random.Generator) -> Rows:
    """A random order that favours points far from the earlier ones, so that every prefix is spread out."""
    distance, order = np.full(len(points), 1e9), []
    luck = rng.exponential(size=len(points))
    for _ in points:
        order.append(int((distance / luck).argmax()))
        distance = np.minimum(distance, np.linalg.norm(points - points[order[-1]], axis=1))
        distance[order[-1]] = -1
    return np.array(order, dtype=np.intp)


def merits(timings: Timings) -> Doubles:
    """How near each variant comes to the best known times, from 0 to 1.

    The power makes leading on some problems worth more than being fair on all, as it is to a shortlist.
    """
    variants = len(timings.variants)
    totals = np.bincount(timings.variant, timings.efficiency**SHARPNESS, variants)
    return np.asarray(totals / np.maximum(np.bincount(timings.variant, minlength=variants), 1))


def study_journal(ledger: Ledger) -> bytes:
    """The study as a journal file, for optuna-dashboard. It is never read back."""
    with tempfile.TemporaryDirectory() as folder:
        journal = str(Path(folder, "study.log"))
        storage = JournalStorage(JournalFileBackend(journal, JournalFileOpenLock(journal)))
        with _study(ledger, study_name="kernelpick", storage=storage):
            return Path(journal).read_bytes()


def _suggest(ledger: Ledger, count: int, seed: int) -> list[Metadata]:
    """TPE's next points. They may repeat, and need not be variants."""
    distributions = _distributions(ledger)
    values = {name: {_label(v): v for v in domain} for name, domain in ledger.space.domains.items()}
    with _study(ledger) as study:
        study.sampler = TPESampler(seed=seed, n_startup_trials=1, multivariate=True, constant_liar=False)
        trials = [study.ask(distributions) for _ in range(count)]
    return [{name: values[name][label] for name, label in trial.params.items()} for trial in trials]


@contextmanager
def _study(ledger: Ledger, **options: Any) -> Iterator[optuna.Study]:
    """A study of the trials so far. Optuna is silent while it is open."""
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            study = optuna.create_study(direction="maximize", **options)
            study.add_trials(_trials(ledger))
            yield study
    finally:
        optuna.logging.set_verbosity(verbosity)


def _trials(ledger: Ledger) -> Iterator[optuna.trial.FrozenTrial]:
    """A variant that failed is worth 0, so that TPE steers away from its like."""
    distributions, timings = _distributions(ledger), ledger.timings()
    merit, rows = merits(timings), np.bincount(timings.variant, minlength=len(ledger.variants))
    for number in np.flatnonzero(ledger.tried).tolist():
        variant = ledger.variants[number]
        if all(variant.get(name) in domain for name, domain in ledger.space.domains.items()):
            yield optuna.trial.create_trial(
                params={name: _label(variant.get(name)) for name in distributions},
                distributions=distributions,
                value=float(merit[number]),
                user_attrs={"rows": int(rows[number]), "rejected": number in timings.rejected},
            )


def _distributions(ledger: Ledger) -> dict[str, BaseDistribution]:
    domains = ledger.space.domains
    return {name: CategoricalDistribution(list(map(_label, domain))) for name, domain in domains.items()}


def _label(value: Value) -> CategoricalChoiceType:
    return value if value is None or isinstance(value, int | float | str) else str(value)
