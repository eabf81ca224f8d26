import os
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.neural_network import MLPRegressor

from kernelpick.heuristics.fitting import fit as fitting
from kernelpick.heuristics.fitting.evaluation import (
    MODEL,
    NEAREST,
    PRIOR,
    SINGLE,
    cross_validate,
    evaluate_model,
)
from kernelpick.heuristics.fitting.fit import fit
from kernelpick.heuristics.fitting.timings import Timings
from kernelpick.heuristics.scorer.bulk import score_columns
from kernelpick.variants.errors import InputError
from kernelpick.variants.target import find_target
from support import run_python

H100 = find_target("h100")


@pytest.fixture(scope="module")
def model(decode):
    return fit(decode.take(decode.problem < 60), H100)


def small(problems=8, variants=4):
    """Variant i is the fastest on problems 2i and 2i + 1."""
    problem, variant = np.divmod(np.arange(problems * variants), variants)
    sizes, tiles = (
        pd.DataFrame({"n": 2 ** np.arange(problems)}),
        pd.DataFrame({"t": 2 ** np.arange(variants)}),
    )
    return Timings(sizes, tiles, tiles[[]], problem, variant, 1.0 + np.abs(problem // 2 - variant))


def test_picks_on_unseen_problems_beat_the_baselines(decode, model):
    result = evaluate_model(model, decode.take(decode.problem >= 60))
    means = {name: picks.summary().geometric_mean for name, picks in result.pickers.items()}
    assert means[MODEL] > 0.97
    assert means[MODEL] > max(means[NEAREST], means[PRIOR], means[SINGLE])
    assert result.problems.tolist() == list(range(60, 80))
    assert [rows.sum() for rows in result.regimes().values()] == [5, 5, 5, 5]


def test_the_model_fits_the_latency_budget(model):
    assert len({tuple(variant.values()) for variant in model.shortlist}) == len(model.shortlist) == 64
    assert 64 * sum(weights.size for network in model.ranker.networks for weights, _ in network) < 450_000


def test_a_sparse_table_of_mostly_leaders_is_enough(decode):
    lucky = np.random.default_rng(0).random(len(decode.time)) < np.where(decode.efficiency > 0.9, 0.4, 0.04)
    result = evaluate_model(
        fit(decode.take(lucky & (decode.problem < 60)), H100), decode.take(decode.problem >= 60)
    )
    assert result.pickers[MODEL].summary().geometric_mean > 0.93


def test_a_small_table_is_learned():
    result = evaluate_model(fit(small(), H100), small())
    assert result.pickers[MODEL].variant.tolist() == [0, 0, 1, 1, 2, 2, 3, 3]


def test_the_scorer_gives_the_scikit_learn_model_s_predictions(decode, monkeypatch):
    fitted, step = [], fitting._step
    monkeypatch.setattr(
        fitting, "_step", lambda regressor, *data: (fitted.append(regressor), step(regressor, *data))
    )
    features = fitting.derive_features(decode, H100)
    ranker = fitting.train(features, decode, H100, fitting.QUICK._replace(networks=1))
    pairs = decode.problem, decode.variant
    expected = np.log(
        fitted[-1].predict(fitting.to_inputs(ranker, fitting.feature_values(features, decode, H100, *pairs)))
    )
    scores = score_columns(ranker, decode.env(H100, *pairs), len(decode.time))
    slope, offset = np.polyfit(expected, scores, 1)
    assert slope > 0
    np.testing.assert_allclose(scores, slope * expected + offset, atol=1e-4)


@pytest.mark.usefixtures("brief")
def test_fitting_is_deterministic_and_ignores_the_order_of_rows():
    table = small()
    first, again, other = (
        fit(table, H100),
        fit(table.take(np.arange(32)[::-1]), H100),
        fit(table, H100, seed=1),
    )
    weights = [model.ranker.networks[0][0][0].tobytes() for model in (first, again, other)]
    assert weights[0] == weights[1] != weights[2]
    assert first.shortlist == again.shortlist


def test_other_processes_train_the_same_networks_and_may_die(decode, model, monkeypatch):
    def weights():
        effort = fitting.QUICK._replace(networks=2, epochs=3)
        ranker = fitting.train(model.ranker.features, decode, model.target, effort)
        return np.concatenate([each.ravel() for network in ranker.networks for each, _ in network])

    alone = weights()
    monkeypatch.setattr(fitting, "WORTH_A_PROCESS", 0)
    monkeypatch.setattr(fitting, "cpu_count", lambda: 2)
    with monkeypatch.context() as here:
        here.setattr(fitting, "MLPRegressor", None)
        assert np.array_equal(weights(), alone)
    monkeypatch.setattr(fitting, "delayed", lambda function: lambda rng: (os._exit, (1,), {}))
    assert np.array_equal(weights(), alone)


@pytest.mark.usefixtures("brief")
def test_a_wrong_variant_stays_off_the_shortlist_and_facts_follow_it():
    facts = pd.DataFrame({"registers": [32, 64, None, 255]})
    model = fit(replace(small(), facts=facts, rejected=frozenset({1})), H100)
    assert model.rejected == ({"t": 2},)
    listed = zip(model.shortlist, model.facts["registers"], strict=True)
    assert {variant["t"]: registers for variant, registers in listed} == {1: 32, 4: None, 8: 255}


@pytest.mark.usefixtures("brief")
def test_a_variant_without_compile_facts_is_still_ranked_well(decode):
    facts = pd.DataFrame({"shared_bytes": decode.variants.block * decode.variants.stages * 512 + 1024})
    ranker = fit(replace(decode, facts=facts), H100).ranker
    assert any("compiled.shared_bytes" in feature.refs for feature in ranker.features)
    scores = score_columns(ranker, decode.env(H100, decode.problem, decode.variant), len(decode.time))
    picked = decode.efficiency.reshape(80, -1)[np.arange(80), scores.reshape(80, -1).argmax(axis=1)]
    assert picked.mean() > 0.95


@pytest.mark.usefixtures("brief")
def test_each_fold_is_fitted_without_its_problems(monkeypatch):
    seen = []
    monkeypatch.setattr(
        "kernelpick.heuristics.fitting.evaluation.fit",
        lambda table, *args, **options: (seen.append(set(table.problem)), fit(table, *args, **options))[1],
    )
    result = cross_validate(small(), H100, folds=2)
    assert not seen[0] & seen[1]
    assert seen[0] | seen[1] == set(result.problems) == set(range(8))
    assert not result.in_range[[0, 7]].any()


def test_repeats_count_by_their_median():
    table = replace(
        small(), problem=np.zeros(4, int), variant=np.array([1, 0, 1, 1]), time=np.array([9.0, 1, 2, 4])
    )
    assert table.merged().efficiency.tolist() == [1, 0.25]


def test_an_interrupt_stops_the_fit(monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    monkeypatch.setattr(MLPRegressor, "_backprop", interrupt)
    with pytest.raises(KeyboardInterrupt):
        fit(small(), H100)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (small(variants=1), "one variant per problem"),
        (small(problems=2), "at least 3 problems .* it has 2"),
        (small(problems=0), "too small"),
        (replace(small(), rejected=frozenset(range(4))), "wrong result"),
    ],
)
def test_a_table_that_cannot_be_fitted_says_what_is_missing(table, message):
    with pytest.raises(InputError, match=message):
        fit(table, H100)


def test_evaluation_refuses_what_it_cannot_score(model):
    with pytest.raises(InputError, match="cannot make 9 folds"):
        cross_validate(small(), H100, folds=9)
    with pytest.raises(InputError, match=r"cannot make 2 folds: of 5 problems .* only 2 to fit"):
        cross_validate(small(problems=5), H100, folds=2)
    with pytest.raises(InputError, match=r"reads kernel\.block"):
        evaluate_model(model, small())


def test_a_fitting_worker_exits_without_its_parent():
    code = "import time, kernelpick.forks as forks; forks.exit_with_parent(-1); time.sleep(60)"
    ran = run_python("-c", code)
    assert (ran.code, ran.err) == (1, "")
