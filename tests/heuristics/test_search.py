import math
from collections import Counter
from itertools import product

import numpy as np
import optuna
import pytest

from kernelpick.heuristics.search.ledger import Results
from kernelpick.heuristics.search.protocol import OK, WRONG, Outcome
from kernelpick.heuristics.search.scouting import study_journal
from kernelpick.heuristics.search.strategies import search
from kernelpick.variants.errors import InputError
from kernelpick.variants.target import find_target

DOMAINS = {"tile": [16, 32, 64, 128, 256], "warps": [1, 2, 4, 8], "order": ["rows", "columns", None]}
STRATEGIES = ["guided", "random"]


class Killed(Exception):
    pass


def as_timings(space, outcomes):
    return Results(space.problems, space.classes, space.workload).add(outcomes).timings()


class Device:
    """A space, its measuring and its budget, on a clock that moves only while it measures."""

    target = find_target("h100")
    workload = ()
    batch_cost = 0

    def __init__(self, total, *, problems=30, domains=DOMAINS, classes=None, binary_cost=0.0, history=()):
        self.problems = [{"size": int(size)} for size in np.geomspace(1000, 100_000, problems)]
        self.classes = classes or [7] * problems
        self.domains = domains
        self.total, self.binary_cost = total, binary_cost
        self.outcomes, self.rounds = list(history), []
        self.built = {(self.classes[o.problem], *o.variant.values()) for o in history}
        self.left = total - sum(outcome.cost for outcome in history) - binary_cost * len(self.built)

    def listed(self):
        points = (dict(zip(self.domains, values, strict=True)) for values in product(*self.domains.values()))
        return list(filter(self.holds, points))

    def holds(self, point):
        return True

    def applies(self, variants):
        return np.array([[v["tile"] * 8 <= p["size"] for v in variants] for p in self.problems])

    def time(self, problem, variant):
        best_tile = math.sqrt(self.problems[problem]["size"]) / 2
        return 1 + math.log2(variant["tile"] / best_tile) ** 2 / 2 + math.log2(variant["warps"] / 4) ** 2

    def status(self, problem, variant):
        return OK

    def cost(self, problem):
        return 1.0

    def measure(self, batches):
        self.rounds.append(batches)
        start = len(self.outcomes)
        for problem, variants in batches:
            assert all(map(self.holds, variants))
            assert self.applies(variants)[problem].all()
            for variant in variants:
                if self.left > 0:
                    self.outcomes.append(self._run(problem, variant))
        return self.outcomes[start:]

    def _run(self, problem, variant):
        binary = (self.classes[problem], *variant.values())
        self.left -= self.cost(problem) + self.binary_cost * (binary not in self.built)
        self.built.add(binary)
        status = self.status(problem, variant)
        time = self.time(problem, variant) if status == OK else None
        return Outcome(problem, variant, status, time, cost=self.cost(problem))

    def search(self, **options):
        self.ledger = search(self, self.measure, self, history=list(self.outcomes), **options)
        assert len(set(self.pairs())) == len(self.outcomes)
        return self

    def pairs(self):
        return [(outcome.problem, *outcome.variant.values()) for outcome in self.outcomes]

    def efficiencies(self):
        """Of the best measured variant of each problem that has any."""
        variants, found = self.listed(), np.full(len(self.problems), np.inf)
        for outcome in self.outcomes:
            found[outcome.problem] = min(found[outcome.problem], outcome.time)
        rows = enumerate(self.applies(variants))
        best = [min(self.time(p, variants[v]) for v in np.flatnonzero(row)) for p, row in rows]
        return (best / found)[np.isfinite(found)]


class Vast(Device):
    """Two million combinations, of which one in 144 is a variant."""

    def __init__(self, total):
        extra = {name: list(range(12)) for name in "abc"} | {"d": list(range(20))}
        super().__init__(total, problems=6, domains=DOMAINS | extra)

    def listed(self):
        return None

    def holds(self, point):
        return point["a"] == point["b"] == point["c"]


def test_guided_search_finds_the_leaders_and_keeps_slow_rows():
    guided, blind = Device(450).search(), Device(450).search(strategy="random")
    assert len(guided.outcomes) == len(blind.outcomes) == 450
    assert guided.efficiencies().mean() > 0.97 > blind.efficiencies().mean()
    assert (as_timings(guided, guided.outcomes).efficiency < 0.5).mean() > 0.1


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_seed_fixes_the_rows(strategy):
    first, again, other = (Device(70).search(strategy=strategy, seed=seed).pairs() for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("total", [1e6, math.inf])
def test_a_large_budget_measures_everything(strategy, total):
    device = Device(total, problems=8, classes=[0] * 6 + [1, 2], binary_cost=5).search(strategy=strategy)
    assert len(device.outcomes) == device.applies(device.listed()).sum()


def test_no_budget_means_one_batch_a_problem():
    device = Device(math.inf, problems=150).search()
    assert sorted(batch.problem for batches in device.rounds for batch in batches) == list(range(150))


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(
    ("problems", "warps", "total"), [(1, [4], 9), (2, [4], 3), (9, [4], 1), (1, [1, 4], 3)]
)
def test_tiny_spaces_and_budgets(strategy, problems, warps, total):
    device = Device(total, problems=problems, domains={"tile": [16, 32], "warps": warps})
    assert len(device.search(strategy=strategy).outcomes) == min(total, problems * 2 * len(warps))


def test_one_problem_is_enough_to_steer_by():
    device = Device(70, problems=1, domains=DOMAINS | {"spare": [1, 2, 3]}).search()
    assert len(device.outcomes) == 70
    assert device.efficiencies() == [1]


@pytest.mark.parametrize(("strategy", "total"), [("guided", 1e6), ("random", 1e6), ("guided", math.inf)])
def test_failed_variants_are_dropped(strategy, total):
    planted = {1: WRONG, 2: "hang", 3: "abort", 4: "crash"}

    class Faulty(Device):
        def status(self, problem, variant):
            if variant["warps"] == 5 and self.classes[problem] == 1:
                return "compile_error"
            return "unchecked" if (problem, variant["warps"]) == (0, 6) else planted.get(variant["warps"], OK)

        def measure(self, batches):
            seen = {(o.variant["warps"], o.status) for o in self.outcomes}
            for problem, variants in batches:
                asked = {(v["warps"], self.status(problem, v)) for v in variants}
                assert {status for _, status in asked & seen} <= {OK}
            return super().measure(batches)

    device = Faulty(total, problems=40, domains={"tile": [16], "warps": range(1, 8)}, classes=[0, 1] * 20)
    timings = as_timings(device, device.search(strategy=strategy).outcomes)
    warps = timings.variants["warps"].to_numpy()
    assert sorted(warps[list(timings.rejected)]) == [1, 2, 3, 4]
    assert Counter(warps[timings.variant]) == {5: 20, 6: 39, 7: 40}


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_search_ends_when_every_variant_fails(strategy):
    class Broken(Device):
        def status(self, problem, variant):
            return "compile_error"

    device = Broken(1e6, problems=3).search(strategy=strategy)
    assert len({pair[1:] for pair in device.pairs()}) == 60


def test_unanswered_pairs_are_not_asked_for_again():
    device, asked = Device(100, problems=2), []

    def measure(batches):
        asked.extend((problem, *variant.values()) for problem, variants in batches for variant in variants)
        return []

    search(device, measure, device)
    assert len(asked) == len(set(asked)) == device.applies(device.listed()).sum()


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_killed_search_resumes_and_repeats_nothing(strategy):
    class Mortal(Device):
        def measure(self, batches):
            if self.left < 300:
                raise Killed
            return super().measure(batches)

    killed = Mortal(450)
    with pytest.raises(Killed):
        killed.search(strategy=strategy)
    resumed = Device(450, history=killed.outcomes).search(strategy=strategy)
    assert len(killed.outcomes) < len(resumed.outcomes) == 450
    if strategy == "guided":  # it goes straight on to steering; a scout's batches are short and often slow
        assert min(len(batch.variants) for batch in resumed.rounds[0]) >= 14
        assert resumed.efficiencies().mean() > 0.97


def test_a_variant_that_left_the_space_is_not_asked_for():
    class Shrunk(Device):
        def holds(self, point):
            return point["warps"] != 8

    history = [Outcome(0, {"tile": 16, "warps": 8, "order": None}, OK, 0.1)]
    device = Shrunk(math.inf, problems=3, history=history).search()
    assert sum(outcome.variant["warps"] == 8 for outcome in device.outcomes) == 1


def test_an_unlisted_space_that_lost_every_tried_variant_finds_new_ones():
    device = Vast(200)
    lost = [{"tile": 16, "warps": 1, "order": None, "a": 0, "b": 1, "c": c, "d": 0} for c in range(12)]
    device.outcomes = [Outcome(0, each | {"d": d}, OK, 1.0) for each in lost for d in range(3)]
    device.left -= len(device.outcomes)
    assert len(device.search().outcomes) == 200


def test_costly_problems_get_fewer_rows():
    class Uneven(Device):
        def cost(self, problem):
            return 10.0 if problem >= 20 else 1.0

    rows = np.bincount([outcome.problem for outcome in Uneven(1600).search().outcomes], minlength=30)
    assert rows[:20].mean() > 2 * rows[20:].mean() > 0


def test_a_small_budget_goes_deep_on_some_problems():
    rows = np.bincount([outcome.problem for outcome in Device(400, problems=200).search().outcomes])
    assert np.count_nonzero(rows) < 50
    assert np.median(rows[rows > 0]) >= 14


def test_a_batch_has_more_rows_than_it_costs_by_itself():
    device = Device(4000, problems=500, domains={"tile": list(range(8, 48)), "warps": [1, 2, 4]})
    device.batch_cost = 36
    steered = [batch for batches in device.search().rounds[-3:] for batch in batches]
    assert np.median([len(batch.variants) for batch in steered]) == 50


def test_a_rare_class_compiles_few_variants_but_good_ones():
    classes = [5 if problem % 10 == 4 else 9 for problem in range(40)]
    device = Device(900, problems=40, classes=classes, binary_cost=4).search()
    binaries = Counter(each for each, *_ in device.built)
    assert 6 <= binaries[5] < binaries[9] / 2
    assert device.efficiencies()[4::10].min() > 0.9


def test_some_batches_wait_for_no_compiler():
    domains = {"tile": list(range(8, 108)), "warps": [1, 2, 4, 8]}
    device = Device(40_000, problems=600, domains=domains, binary_cost=80).search()
    built, shares = set(), []
    for batches in device.rounds:
        wanted = [{tuple(variant.values()) for variant in variants} for _, variants in batches]
        if len(built) > 100 and not built.issuperset(set().union(*wanted)):
            shares.append(np.mean([each <= built for each in wanted]))
        built.update(*wanted)
    assert len(shares) >= 2
    assert min(shares) > 0.45


def test_optuna_finds_fast_variants_in_a_space_too_large_to_list():
    guided, blind = Vast(600).search(), Vast(600).search(strategy="random")
    assert len(guided.outcomes) == len(blind.outcomes) == 600

    def share_of_good(device):
        return np.mean([variant[1] == 4 for variant in {pair[1:] for pair in device.pairs()}])

    assert share_of_good(guided) > 0.4 > share_of_good(blind)


def test_an_unlisted_space_can_run_out():
    class Sparse(Device):
        def listed(self):
            return None

    device = Sparse(1e6, problems=2, domains={"tile": [16, 32], "warps": [1, 2, 4]})
    assert len(device.search().outcomes) == 12


def test_the_study_has_a_trial_for_each_variant(tmp_path, capfd):
    path = tmp_path / "study.log"
    device = Device(40, problems=4).search()
    path.write_bytes(study_journal(device.ledger))
    assert capfd.readouterr() == ("", "")

    storage = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend(str(path)))
    study = optuna.load_study(study_name="kernelpick", storage=storage)
    rows = Counter(pair[1:] for pair in device.pairs())
    assert {tuple(t.params.values()): t.user_attrs["rows"] for t in study.trials if t.value} == rows
    assert study.best_params["warps"] == 4


def test_facts_come_from_the_commonest_class():
    device = Device(0, problems=3, classes=[3, 8, 8])
    small, large = {"tile": 16, "warps": 1}, {"tile": 32, "warps": 1}
    outcomes = [
        Outcome(0, small, OK, 2.0, facts={"registers": 40}),
        Outcome(1, small, OK, 3.0, facts={"registers": 32}),
        Outcome(0, large, OK, 1.0, facts={"registers": 64}),
        Outcome(2, large, "compile_error"),
    ]
    timings = as_timings(device, outcomes)
    assert timings.records("kernel") == [small, large]
    assert timings.records("compiled") == [{"registers": 32}, {"registers": 64}]
    assert timings.efficiency.tolist() == [0.5, 1, 1]
    assert not timings.rejected


def test_bad_requests_are_named():
    class Empty(Vast):
        def holds(self, point):
            return False

    with pytest.raises(InputError, match="no problems"):
        Device(10, problems=0).search()
    with pytest.raises(InputError, match="give the sweep a budget"):
        Vast(math.inf).search()
    with pytest.raises(InputError, match="loosen the template's constraints"):
        Empty(10).search()


def test_favourites_are_compiled_first_in_every_class():
    device = Device(400, classes=[0, 0, 1] * 10, binary_cost=8.0)
    favourites = [{"tile": 16, "warps": 1, "order": order} for order in DOMAINS["order"]]  # all slow
    search(device, device.measure, device, favourites=favourites)
    assert all(outcome.variant in favourites for outcome in device.outcomes[: len(favourites)])
    assert {(number, *each.values()) for number in (0, 1) for each in favourites} <= device.built
    assert len(device.built) < len(device.listed())
