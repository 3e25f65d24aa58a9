import numpy as np
import pandas as pd
import pytest
from croma import RI
from hypothesis import given
from hypothesis import strategies as st
from lifelines import CoxPHFitter, KaplanMeierFitter
from lifelines.utils import concordance_index
from sklearn import metrics

from wsi_features.learning.confounding import robustness_index
from wsi_features.learning.folds import stratified
from wsi_features.learning.linear import ridge_cox
from wsi_features.learning.metrics import Estimate, Resampled
from wsi_features.learning.targets import Target
from wsi_features.pages.charts import survival_curve


@given(st.integers(0, 10**6))
def test_the_c_index_and_the_curves_equal_lifelines_with_ties(seed):
    times, risks, events = np.random.default_rng(seed).integers(0, [[6], [4], [2]], (3, 30))
    found = Resampled(Target("survival", times, events=events > 0), 0, 0).scores(risks[:, None])
    assert found["c_index"][0] == pytest.approx(concordance_index(times, -risks, events))
    distinct, shares = survival_curve(times, events)
    np.testing.assert_allclose(shares, KaplanMeierFitter().fit(times, events).predict(distinct), atol=1e-9)


def test_several_classes_and_their_intervals():
    random = np.random.default_rng(0)
    target = Target("classification", truth := random.integers(0, 3, 150), list("abc"))
    shares = target.predictions(np.eye(3)[truth] + random.standard_normal((150, 3)).round())
    found = Resampled(target, 0, 200).scores(shares)
    assert found["auroc"][0] == pytest.approx(metrics.roc_auc_score(truth, shares, multi_class="ovr"))
    assert found["average_precision"][0] == pytest.approx(metrics.average_precision_score(np.eye(3)[truth], shares))
    value, low, high = Estimate.of(found["accuracy"])
    assert high - low == pytest.approx(2 * 1.96 * np.sqrt(value * (1 - value) / 150), rel=0.2)


def test_the_cox_probe_equals_lifelines():
    random = np.random.default_rng(0)
    rows, events = random.standard_normal((80, 3)), random.random(80) < 0.7
    times = random.exponential(np.exp(-rows[:, 0]))
    wanted = CoxPHFitter().fit(pd.DataFrame(rows).assign(t=times, e=events), "t", "e").params_
    np.testing.assert_allclose(ridge_cox(rows, Target("survival", times, events=events), 0), wanted, atol=1e-3)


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


@given(st.integers(2, 6), st.lists(st.integers(6, 20), min_size=2, max_size=4), st.integers(0, 99))
def test_folds_share_each_class_evenly(count, sizes, seed):
    truth = np.repeat(np.arange(len(sizes)), sizes)
    table = pd.crosstab(truth, stratified(Target("classification", truth), count, seed))
    assert table.shape == (len(sizes), count) and (table.max(axis=1) - table.min(axis=1) <= 1).all()
