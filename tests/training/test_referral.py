"""Calling or referring under --max-error."""

import shutil
from types import SimpleNamespace

import h5py
import numpy as np
import pandas as pd
import pytest
from scipy.stats import binomtest

from benchmarks import referral as simulated
from wsi_features import WsiFeaturesError, evaluate, predict, train
from wsi_features.api.prediction import quick
from wsi_features.api.training import why_training_outdated
from wsi_features.evaluation.referral import judge_calls
from wsi_features.evaluation.scored import scored_cases
from wsi_features.training.predictions import ModelPredictions
from wsi_features.training.referral import NEVER, Referral, conformal_limit, fewest_patients
from wsi_features.training.targets import Target

LIMITS = ["limit_mutant", "limit_wild"]


@pytest.mark.parametrize("patients, slides", [(19, 1), (30, 1), (200, 1), (19, 3)])
def test_a_new_patient_passes_the_limit_as_often_as_theory_says(patients, slides):
    random = np.random.default_rng(0)
    names = np.arange(patients).repeat(slides)
    limits = np.array([conformal_limit(random.random(len(names)), names, 0.05) for _ in range(2000)])
    assert (1 - limits**slides).mean() == pytest.approx((patients + 1) // 20 / (patients + 1), abs=0.003)


@pytest.mark.parametrize("max_error, fewest", [(0.05, 19), (0.01, 99), (0.07, 14), (0.1, 9)])
def test_too_few_patients_give_no_call(max_error, fewest):
    assert fewest_patients(max_error) == fewest
    assert conformal_limit(np.full(fewest, 0.3), np.arange(fewest), max_error) == 0.3
    assert conformal_limit(np.full(fewest - 1, 0.3), np.arange(fewest - 1), max_error) == NEVER


@pytest.mark.slow
@pytest.mark.parametrize("counts", [(100, 100), (270, 30)])
def test_the_bound_holds_in_cross_validation_and_for_the_mean_of_the_folds(counts):
    trials = simulated.simulate(counts, 1.8, trials=12)

    answered = trials[..., 0]
    errors = trials[..., 1:]
    standard_errors = errors.std(axis=0) / np.sqrt(len(trials))
    assert (errors.mean(axis=0) - 2 * standard_errors <= 0.05).all()
    assert (answered.mean(axis=0) > 0.3).all()


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Make 120 patients to train on and 60 new ones, of whom the first has a slide unlike all others."""
    root = tmp_path_factory.mktemp("referral")
    random = np.random.default_rng(0)
    old = simulated.write_cohort(root / "features", (70, 50), 2, random)
    new = simulated.write_cohort(root / "features", (30, 30), 2, random, "new")
    with h5py.File(root / "features/new0.h5", "r+") as file:
        file["features"][:, :4] = -9
    table = pd.concat([old.assign(part="old"), new.assign(part="new")])
    table.to_csv(root / "list.csv", index=False)
    options = {"csv": root / "list.csv", "label": "label", "model": "linear"}
    result = train(root / "features", to=root / "model", where="part=old", max_error=0.1, **options)
    return SimpleNamespace(root=root, features=root / "features", table=table, options=options, result=result)


def new_answers(study, to, model=None, table=None):
    if table is None:
        table = study.table
    table.to_csv(to.with_suffix(".csv"), index=False)
    model = model or study.root / "model/model.safetensors"
    return predict(model, study.features, to, csv=to.with_suffix(".csv"), where="part=new")


def call_metrics(result):
    return result.metrics.dropna(subset="max_error").set_index("metric")[["value", "low", "high"]]


def test_the_calls_follow_from_the_table_and_evaluate_repeats_their_numbers(study, tmp_path):
    table = study.result.predictions
    is_clear = (table["p_mutant"] > table["limit_mutant"]) | (table["p_wild"] > table["limit_wild"])
    is_called = is_clear & ~table["unlike_training"]
    assert table["call"].equals(table["prediction"].where(is_called, "refer"))
    assert 0.5 < is_called.mean() < 1
    assert call_metrics(study.result).loc["answered", "value"] == is_called.mean()

    again = evaluate(study.root / "model/predictions.csv", to=tmp_path)
    pd.testing.assert_frame_equal(call_metrics(again), call_metrics(study.result))
    assert "conformal" in study.result.page.read_text()


def test_predict_and_a_fixed_split_give_the_same_calls_and_refer_an_unlike_slide(study, tmp_path):
    predicted = new_answers(study, tmp_path / "answers")
    table = predicted.predictions.set_index("case_id")
    assert table.loc["new0", "p_wild"] > table.loc["new0", "limit_wild"]
    assert table.loc["new0", "call"] == "refer"
    mutants = table.loc[table["label"] == "mutant", "call"]
    exact = binomtest(int((mutants == "wild").sum()), len(mutants))
    error = call_metrics(predicted).loc["error_of_positives"]
    assert error.tolist() == pytest.approx([exact.statistic, *exact.proportion_ci()])

    # With the tested patients' labels swapped, no limit may move, and the bound must be seen to fail.
    opposite = study.table["label"].map({"wild": "mutant", "mutant": "wild"})
    swapped = study.table.assign(label=opposite.where(study.table["part"] == "new", study.table["label"]))
    swapped.to_csv(tmp_path / "swapped.csv", index=False)
    options = study.options | {"csv": tmp_path / "swapped.csv"}
    fixed = train(study.features, to=tmp_path / "fixed", test_on="part=new", max_error=0.1, **options)
    columns = ["call", "unlike_training", *LIMITS]
    pd.testing.assert_frame_equal(fixed.predictions.set_index("case_id")[columns], table[columns], check_like=True)
    for result in (fixed, new_answers(study, tmp_path / "swapped_answers", table=swapped)):
        assert any("the bound of 10% does not hold" in text for text in result.warnings)
    assert not any("does not hold" in text for text in predicted.warnings)

    unlabelled = new_answers(study, tmp_path / "unlabelled", tmp_path / "fixed", study.table.drop(columns="label"))
    assert "did not hold in testing" in unlabelled.page.read_text()


def test_another_bound_trains_nothing_and_reaches_earlier_answers(study, tmp_path):
    model = shutil.copytree(study.root / "model", tmp_path / "model")
    unlabelled = study.table.drop(columns="label")
    first = new_answers(study, tmp_path / "answers", model, unlabelled[:-1])
    assert set(first.predictions["call"]) == {"mutant", "wild", "refer"}
    options = study.options | {"where": "part=old"}
    assert why_training_outdated(study.features, model, options | {"max_error": 0.1}) is None
    assert why_training_outdated(study.features, model, options)

    strict = train(study.features, to=model, max_error=0.01, **options)
    assert strict.predictions["p_mutant"].equals(study.result.predictions["p_mutant"])
    assert any("at least 99 held-out training patients" in text for text in strict.warnings)
    later = new_answers(study, tmp_path / "answers", model, unlabelled[-1:])
    assert later.predictions["call"].tolist() == ["refer"] * 60


@pytest.mark.parametrize("labels, words", [("abc", "has 3 classes"), (["refer", "treat"], "--relabel refer=NEW")])
def test_an_unfit_outcome_is_refused_before_any_work(study, tmp_path, labels, words):
    study.table.assign(label=np.resize(list(labels), len(study.table))).to_csv(tmp_path / "list.csv", index=False)
    with pytest.raises(WsiFeaturesError, match=words):
        train(study.features, "label", tmp_path / "model", csv=tmp_path / "list.csv", max_error=0.05)
    assert not (tmp_path / "model/training.json").exists()


@pytest.mark.parametrize(
    "column, cell, words", [("call", "maybe", "is no call"), ("call", "", "same rows"), ("max_error", 5, "a share")]
)
def test_a_table_with_unclear_calls_is_refused(study, tmp_path, column, cell, words):
    table = study.result.predictions.copy()
    table.loc[0, column] = cell
    table.to_csv(tmp_path / "table.csv", index=False)
    with pytest.raises(WsiFeaturesError, match=words):
        evaluate(tmp_path / "table.csv", to=tmp_path / "result")


def test_a_patient_with_many_slides_counts_once():
    table = pd.DataFrame(
        {"case_id": list("1111234"), "label": list("aaaaabb"), "call": ["b", "b", "a", "a", "a", "b", "refer"]}
    )
    table = table.assign(encoder="e", model="m", fold="", slide_id=list("stuvwxy"), prediction="a", max_error=0.05)
    table = table.assign(p_a=0.5, p_b=0.5)

    (calls,) = judge_calls(table, scored_cases(table))

    assert list(calls.errors["a"]) == pytest.approx([0.5, *binomtest(1, 2).proportion_ci()])
    assert calls.counts.tolist() == [[3, 2, 0], [0, 1, 1]]


@pytest.mark.parametrize("positive", [0, 1])
@pytest.mark.parametrize("chance, is_settled", [(0.85, False), (0.91, False), (0.99, True)])
def test_a_sample_settles_a_call_only_well_beyond_its_limit(monkeypatch, positive, chance, is_settled):
    monkeypatch.setattr(quick, "whole_count", lambda _: 10_000)
    model = ModelPredictions(
        record={"quick": {"limits": [(10, 0), (10, 0)]}},
        bags=None,
        predictions=np.array([[[1 - chance, chance]]]),
        thresholds=np.array([[0.5]]),
        referral=Referral(0.05, np.array([[[0.6, 0.9]]])),
    )
    target = Target("classification", np.empty(0), ["a", "b"], positive=positive)
    assert quick._is_settled(target, model, 0, [SimpleNamespace(count=256)]) == is_settled
