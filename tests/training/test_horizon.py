"""--horizon: the probability of the event by a given time, and how it is judged when most patients are censored."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from lifelines import CoxPHFitter, KaplanMeierFitter
from sklearn.metrics import roc_auc_score

import wsi_features
from benchmarks.horizon import baseline_errors, made_up, model_of, trials, true_chances
from benchmarks.real_cohorts import write_bags
from tests.training.cohorts import judged
from wsi_features.api.training import why_training_outdated
from wsi_features.base.errors import RunError
from wsi_features.evaluation.horizon import AUC, BRIER, Horizon
from wsi_features.evaluation.tables import metric_rows
from wsi_features.training.answering import weights_digests
from wsi_features.training.baseline import BASELINE, event_chance, fit_baseline, hazard_by
from wsi_features.training.targets import Target
from wsi_features.training.trained import read_trained

pytestmark = pytest.mark.filterwarnings("ignore:Starting with pandas version")  # inside lifelines
SURVIVAL = {"time": "months", "event": "dead", "model": "linear", "folds": 3}


def test_the_estimates_find_the_truth_under_heavy_censoring():
    for name, (truth, estimates) in trials(80, seed=1).items():
        values, low, high = estimates.T
        assert values.mean() == pytest.approx(truth, abs=4 * values.std() / len(values) ** 0.5), name
        assert np.mean((low <= truth) & (truth <= high)) >= 0.88, name
        assert np.mean(high - low) < 5.5 * values.std(), name
    assert abs(baseline_errors(300).mean()) < 0.01


def test_the_baseline_is_that_of_lifelines_and_holds_no_patients_time():
    risks, _, target = made_up(200, np.random.default_rng(0))
    table = pd.DataFrame({"risk": risks, "time": target.values, "event": target.events})
    cox = CoxPHFitter().fit(table, "time", "event")
    fitted = risks * cox.params_["risk"]
    state = {BASELINE: fit_baseline(target, fitted, np.arange(200))}

    curves = cox.predict_survival_function(table)
    for time in (12, 60):
        ours = [event_chance(risk, hazard_by([state], time)) for risk in fitted]
        assert ours == pytest.approx(1 - curves.loc[:time].iloc[-1].to_numpy())
    assert not np.isin(target.values, state[BASELINE]).any()


def test_times_in_whole_years_give_the_true_probability():
    risks, times, _ = made_up(20_000, np.random.default_rng(0))
    years = np.ceil(times / 12)
    target = Target("survival", np.minimum(years, 15), events=years <= 15)
    state = {BASELINE: fit_baseline(target, risks, np.arange(20_000))}

    assert event_chance(0, hazard_by([state], 5)) == pytest.approx(true_chances(0), abs=0.01)
    assert hazard_by([state], 5.5) == hazard_by([state], 5)


def test_with_tied_times_the_observed_shares_are_those_of_lifelines():
    risks, _, target = made_up(400, np.random.default_rng(0))
    target = replace(target, values=np.ceil(target.values / 12))
    horizon = Horizon(target, np.arange(400), 5)
    model = model_of(risks, true_chances(risks))
    horizon.scores(model)

    groups = [np.arange(400), *np.argsort(risks).reshape(5, -1)]  # everyone, and then each fifth by risk
    shares = [horizon.observed, *(group.observed for group in horizon.calibration[model].groups)]
    for rows, observed in zip(groups, shares, strict=True):
        curve = KaplanMeierFitter().fit(target.values[rows], target.events[rows])
        assert observed.value == pytest.approx(1 - curve.predict(5), abs=1e-5)


def test_the_scores_are_scikit_learns_with_lifelines_weights():
    risks, _, target = made_up(300, np.random.default_rng(0))
    followed = KaplanMeierFitter().fit(target.values, ~target.events).survival_function_at_times
    has_event = target.events & (target.values <= 60)
    is_known = has_event | (target.values > 60)
    weights = is_known / followed(np.minimum(target.values, 60)).to_numpy()
    chances = true_chances(risks)

    scores = Horizon(target, np.arange(300), 60).scores(model_of(risks, chances))

    assert scores[AUC].value == pytest.approx(roc_auc_score(has_event, risks, sample_weight=weights), abs=1e-5)
    assert scores[BRIER].value == pytest.approx(np.mean(weights * (chances - has_event) ** 2), abs=1e-5)


@pytest.fixture
def table():
    risks, _, target = made_up(150, np.random.default_rng(0))
    columns = {"time": target.values, "event": target.events.astype(int), "risk": risks, "p_event": true_chances(risks)}
    return pd.DataFrame({"case_id": [f"p{number:03}" for number in range(150)], **columns})


def metrics_of(table, **options):
    result = judged(table, **options)
    return result.metrics[result.models[0]]


def test_a_users_table_is_judged_at_a_horizon(table):
    metrics = metrics_of(table, horizon=60)
    assert list(metrics) == ["c_index", AUC, BRIER]
    assert metrics_of(table.assign(horizon=60)) == metrics
    assert metrics_of(table.drop(columns="risk"), horizon=60) == metrics
    assert metrics_of(table.drop(columns="p_event"), horizon=60) == {name: metrics[name] for name in ("c_index", AUC)}


def test_more_slides_of_the_same_patients_do_not_narrow_an_interval(table):
    slides = pd.concat([table] * 3, ignore_index=True).assign(slide_id=[f"s{number}" for number in range(450)])
    for name in (AUC, BRIER):
        assert metrics_of(slides, horizon=60)[name] == pytest.approx(metrics_of(table, horizon=60)[name], abs=1e-4)


def test_a_folds_offset_does_not_change_the_auc(table):
    table = table.drop(columns="p_event").assign(fold=np.arange(150) % 3)
    shifted = table.assign(risk=table["risk"] + 5 * table["fold"])
    assert metrics_of(shifted, horizon=60)[AUC] == metrics_of(table, horizon=60)[AUC]


def test_a_class_may_still_be_called_event():
    table = pd.DataFrame({"case_id": list("abcd"), "label": ["event", "none"] * 2, "p_event": [0.9, 0.2, 0.7, 0.1]})
    assert metrics_of(table.assign(horizon="five years"))["auroc"].value == 1


@pytest.mark.parametrize(
    ("columns", "horizon", "cause"),
    [
        ({}, None, "nothing says by which time"),
        ({"horizon": 60}, 36, "for the horizon 60, and not for 36"),
        ({"horizon": [36, 60] * 75}, None, "horizons 36 and 60"),
        ({"p_event": 35}, 60, "is no probability"),
        ({"p_event": [0.1, None] * 75}, 60, "p_event is blank"),
        ({}, 1825, "cannot be judged"),
    ],
)
def test_an_unclear_horizon_is_refused(table, columns, horizon, cause, tmp_path):
    with pytest.raises(RunError, match=cause):
        wsi_features.evaluate(table.assign(**columns), tmp_path / "out", horizon=horizon)
    assert not (tmp_path / "out").exists()


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("horizon")
    random = np.random.default_rng(0)
    risks, _, target = made_up(260, random)
    names = [f"p{number:03}" for number in range(260)]
    rows = random.standard_normal((260, 2, 3), np.float32)
    rows[:, :, 0] = risks[:, None]
    write_bags(root / "features", dict(zip(names, rows, strict=True)))
    columns = {"months": target.values, "dead": target.events.astype(int), "truth": true_chances(risks)}
    listed = pd.DataFrame({"slide_id": names, "case_id": names, **columns, "arm": ["a"] * 200 + ["b"] * 60})
    listed.to_csv(root / "list.csv", index=False)
    wsi_features.train(root / "features", to=root / "model", csv=root / "list.csv", where="arm=a", **SURVIVAL)
    return root


def predicted(root, to, model="model", **options):
    options = {"csv": root / "list.csv", "where": "arm=b"} | options
    return wsi_features.predict(root / model, root / "features", to, **options)


def test_a_finished_training_gains_a_horizon_without_training_again(root):
    options = {"csv": root / "list.csv", "where": "arm=a", **SURVIVAL}
    model = root / "model"
    saved = {path: path.stat().st_mtime_ns for path in model.glob("**/fold*") if path.is_file()}

    result = wsi_features.train(root / "features", to=model, horizon=60, **options)

    assert saved
    assert saved == {path: path.stat().st_mtime_ns for path in saved}
    truth = pd.read_csv(root / "list.csv").set_index("case_id")["truth"][result.predictions["case_id"]]
    assert np.abs(result.predictions["p_event"].to_numpy() - truth).mean() < 0.08
    assert metric_rows(judged(model / "predictions.csv")) == json.loads((model / "metrics.json").read_text())
    assert list(result.metrics["metric"]) == ["c_index", AUC, BRIER]
    assert list(model.glob("figures/*-calibration.svg"))
    assert "The event by 60 months" in result.page.read_text()
    assert "inverse probability of censoring" in result.page.read_text()
    assert read_trained(model).about["horizon"] == 60

    assert why_training_outdated(root / "features", model, options | {"horizon": 60}) is None
    for other in (None, 36):
        assert why_training_outdated(root / "features", model, options | {"horizon": other})


def test_evaluate_keeps_the_unit_of_the_times(root, tmp_path):
    result = wsi_features.evaluate(root / "model", tmp_path, horizon=60)

    assert "60 months" in result.page.read_text()
    assert any("Time in months" in path.read_text() for path in tmp_path.glob("figures/*.svg"))


def test_predict_gives_earlier_answers_the_new_horizon_too(root, tmp_path):
    first = predicted(root, tmp_path, horizon=60, where="case_id=p200").predictions
    both = predicted(root, tmp_path, horizon=24, where="case_id=p201")

    assert list(both.predictions["horizon"]) == [24, 24]
    assert 0 < both.predictions["p_event"][0] < first["p_event"][0]
    assert any("no AUC or calibration" in text for text in both.warnings)


@pytest.mark.slow
def test_a_fixed_split_agrees_with_predict_whatever_the_test_patients_outcomes(root, tmp_path):
    listed = pd.read_csv(root / "list.csv")
    listed.loc[listed["arm"] == "b", "months"] /= 2
    options = {"time": "months", "event": "dead", "model": "linear", "horizon": 24, "csv": listed}

    split = wsi_features.train(root / "features", to=tmp_path / "split", test_on="arm=b", **options)
    wsi_features.train(root / "features", to=tmp_path / "model", where="arm=a", **options)
    later = predicted(root, tmp_path / "later", tmp_path / "model" / "model.safetensors")

    assert list(later.predictions["p_event"]) == pytest.approx(list(split.predictions["p_event"]))


def test_a_horizon_that_the_training_cannot_tell_is_refused_before_any_work(root, tmp_path):
    options = {"to": tmp_path / "out", "csv": root / "list.csv"}
    for horizon, cause in ((1825, "past the follow-up"), (0, "before the first event")):
        with pytest.raises(RunError, match=cause):
            wsi_features.train(root / "features", horizon=horizon, **options, **SURVIVAL)
        with pytest.raises(RunError, match=cause):
            predicted(root, tmp_path / "out", horizon=horizon)
    with pytest.raises(RunError, match="is for survival"):
        wsi_features.train(root / "features", "arm", horizon=60, **options)
    assert not list(tmp_path.glob("out/[!.]*"))


def test_a_model_without_a_baseline_is_the_same_model_but_has_no_horizon(root, tmp_path):
    trained = read_trained(root / "model")
    digests = weights_digests(trained)
    for state in trained.models[0].folds:
        del state[BASELINE]
    trained.save(tmp_path / "older.safetensors")

    assert weights_digests(trained) == digests
    with pytest.raises(RunError, match="Run its train command again, with --horizon 60"):
        predicted(root, tmp_path / "out", tmp_path / "older.safetensors", horizon=60)
