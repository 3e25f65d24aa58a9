"""The statistics, against other libraries and on made-up cohorts where the truth is known."""

import numpy as np
import pandas as pd
import pytest
from croma import RI
from hypothesis import given
from hypothesis import strategies as st
from lifelines import CoxPHFitter, KaplanMeierFitter
from lifelines.statistics import logrank_test
from lifelines.utils import concordance_index
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits

from benchmarks.simulations import ridge_trial
from wsi_features.evaluation.statistics.confounding import robustness_index, site_alone
from wsi_features.evaluation.statistics.intervals import Scorer
from wsi_features.evaluation.statistics.survival import compare_groups, kaplan_meier
from wsi_features.training.folds import stratified
from wsi_features.training.models.linear import ridge_path
from wsi_features.training.targets import Target


def main_score(target, predictions, folds=None):
    count = len(target.values)
    if folds is None:
        folds = np.zeros(count, int)
    return Scorer(target, np.arange(count)).main(predictions[None], folds[None])


@given(st.integers(0, 10**6))
def test_the_c_index_and_the_curves_equal_lifelines_with_ties(seed):
    times, risks, events = np.random.default_rng(seed).integers(0, [[6], [4], [2]], (3, 30))

    score = main_score(Target("survival", times, events=events > 0), risks[:, None])
    assert score.value == pytest.approx(concordance_index(times, -risks, events))

    curve = kaplan_meier(times, events)
    np.testing.assert_allclose(curve.shares, KaplanMeierFitter().fit(times, events).predict(curve.times), atol=1e-9)


def test_an_offset_in_each_fold_changes_nothing_and_a_fold_of_one_class_is_skipped():
    truth = np.array([0, 1, 0, 1, 1, 1])
    folds = np.repeat([0, 1, 2], 2)
    scores = np.array([0.1, 0.2, 0.8, 0.9, 0.0, 0.0])

    score = main_score(Target("classification", truth, ["a", "b"]), np.column_stack([1 - scores, scores]), folds)

    assert score.value == 1
    assert score.folds == [1, 1, None]
    assert score.estimate("auroc").low < 0.5


@pytest.mark.parametrize(("kind", "trials"), [("two classes", 60), ("regression", 120)])
def test_intervals_miss_the_truth_about_once_in_twenty_times(kind, trials):
    with threadpool_limits(1):  # as in training, where BLAS's threads would only spin
        misses = np.array([ridge_trial(seed, kind, 0) for seed in range(trials)])
    assert np.nanmean(misses) < 0.1
    assert misses.any()


def test_the_linear_models_equal_lifelines_and_scikit_learn():
    random = np.random.default_rng(0)
    rows = random.standard_normal((80, 3))
    events = random.random(80) < 0.7
    times = random.exponential(np.exp(-rows[:, 0]))
    with_intercept = np.column_stack([rows, np.ones(80)])

    wanted = CoxPHFitter().fit(pd.DataFrame(rows).assign(t=times, e=events), "t", "e").params_
    path = ridge_path(with_intercept, Target("survival", times, events=events), [0])
    np.testing.assert_allclose(path[0, :3, 0], wanted, atol=2e-3)

    classes = np.digitize(times, [0.3, 1])
    wanted = LogisticRegression(C=1 / 8, tol=1e-8).fit(rows, classes).coef_  # a penalty of 0.1 for each of 80 rows
    path = ridge_path(with_intercept, Target("classification", classes, list("abc")), [0.1])
    np.testing.assert_allclose(path[0, :3].T, wanted, atol=2e-3)


def test_risk_groups_are_compared_as_lifelines_does():
    random = np.random.default_rng(0)
    is_high, events = random.random((2, 90)) < 0.6
    times = np.ceil(3 * random.exponential(np.exp(-1.0 * is_high)))  # whole years, so that many are tied

    comparison = compare_groups(Target("survival", times, events=events), is_high)

    log_rank = logrank_test(times[is_high], times[~is_high], events[is_high], events[~is_high])
    assert comparison.log_rank_p == pytest.approx(log_rank.p_value)
    cox = CoxPHFitter().fit(pd.DataFrame({"t": times, "e": events, "high": is_high}), "t", "e")
    wanted = np.exp([*cox.params_, *cox.confidence_intervals_.iloc[0]])
    np.testing.assert_allclose(comparison.hazard_ratio, wanted, rtol=1e-3)


@pytest.mark.parametrize("sites", [2, 10, 50])
def test_the_site_alone_is_chance_where_sites_are_balanced_and_perfect_where_each_has_one_class(sites):
    patients = np.arange(200)
    target = Target("classification", patients % 2, ["a", "b"])
    assert site_alone(target, patients, patients // 2 % sites, 0).value == pytest.approx(0.5, abs=0.03)
    assert site_alone(target, patients, patients % sites, 0).low > 0.9


@pytest.mark.parametrize("by_site", [0.3, 2])
def test_the_robustness_index_equals_cromas(by_site):
    random = np.random.default_rng(0)
    classes, sites = random.integers(0, 2, (2, 120))
    vectors = random.standard_normal((120, 8)) + np.eye(8)[classes] * 2 + np.eye(8)[sites + 2] * 2 * by_site
    names = np.arange(120).astype(str)
    table = pd.DataFrame({"sample_id": names, "image_path": names, "group_id": names, "label": classes, "site": sites})
    wanted = RI.compute(
        vectors, table.astype(str), confounder_column="site", k_candidates=[1, 3, 5, 7, 9, 11, 15, 21, 31, 51]
    )

    assert robustness_index(vectors, classes, sites) == pytest.approx(wanted.value)
    assert robustness_index(vectors, classes, 2 * classes + sites) is None


@given(st.integers(2, 6), st.lists(st.integers(6, 20), min_size=2, max_size=4), st.integers(0, 99))
def test_folds_share_each_class_evenly(count, sizes, seed):
    truth = np.repeat(np.arange(len(sizes)), sizes)
    table = pd.crosstab(truth, stratified(Target("classification", truth), count, seed))
    assert table.shape == (len(sizes), count)
    assert (table.max(axis=1) - table.min(axis=1) <= 1).all()


def test_a_differences_interval_is_possible_and_claims_no_certainty():
    truth = np.array([0, 1, 0, 1])
    target = Target("classification", truth, ["a", "b"])
    chances = np.array([0.6, 0.5, 0.1, 0.9])
    perfect = main_score(target, np.column_stack([1 - truth, truth]))
    fair = main_score(target, np.column_stack([1 - chances, chances]))

    assert perfect.minus(fair, "auroc").high == 1
    assert perfect.minus(perfect, "auroc").low < -0.5
