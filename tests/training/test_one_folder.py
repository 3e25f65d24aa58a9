"""What a training's folder keeps over several commands, when sites are held out, and what follows a training."""

import json
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from statsmodels.duration.hazard_regression import PHReg

from tests.training.cohorts import study
from wsi_features import BagDataset, WsiFeaturesError, predict, train
from wsi_features.api.training import resolve_training, why_training_outdated
from wsi_features.evaluation.judging import Evaluation
from wsi_features.store.sealed_arrays import read_sealed, write_sealed
from wsi_features.store.sole_writer import sole_writer
from wsi_features.training.cross_validation import CrossValidation
from wsi_features.training.folds import Folds
from wsi_features.training.new_sites import plan_new_sites
from wsi_features.training.site_effects import association
from wsi_features.training.targets import Target
from wsi_features.training.trained import read_trained

pytestmark = pytest.mark.usefixtures("without_figures")
NUMBERS = np.arange(40)
QUICK = {"model": "linear", "folds": 2}
COLUMNS = {
    "ward": np.array(list("WXYZ"))[np.where(NUMBERS < 32, NUMBERS % 4, (NUMBERS + 1) % 4)],
    "tied": np.array(list("PQ"))[NUMBERS % 2],
    "grade": np.array(["a"] * 26 + ["b"] * 8 + ["c"] * 6),
    "age": 40 + NUMBERS * 7 % 31,
}


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    return study(tmp_path_factory.mktemp("folder") / "out", **COLUMNS)


def models_in(folder):
    return {(model.record["encoder"], model.record["model"]) for model in read_trained(folder).models}


def test_a_second_training_may_only_add_models(out, tmp_path):
    out = shutil.copytree(out, tmp_path / "out")
    to = tmp_path / "model"
    train(out, "label", to, covariate="age", subgroup="site", **QUICK)
    study(out, encoder="phikon", seed=1, **COLUMNS)
    train(out, "label", to, encoder="phikon", **QUICK)
    assert len(models_in(to)) == 5  # the clinical model, and each encoder's with and without it
    assert ("resnet18", "linear+clinical") in models_in(to)
    written = tomllib.loads((to / "study.toml").read_text())["train"]
    assert written["encoder"] == ["resnet18", "phikon"]
    assert written["subgroup"] == "site"
    assert written["covariate"] == "age"
    assert why_training_outdated(out, to, written) is None

    model = (to / "model.safetensors").read_bytes()
    shutil.rmtree(to / "models")
    for other in ({"repeats": 2}, {"positive": "normal"}, {"seed": 1}, {"covariate": "days"}):
        with pytest.raises(WsiFeaturesError, match="--overwrite"):
            train(out, "label", to, **QUICK | other)

    shutil.rmtree(out / "resnet18")
    study(out, seed=2, **COLUMNS)
    with pytest.raises(WsiFeaturesError, match="resnet18, linear with other features"):
        train(out, "label", to, encoder="phikon", **QUICK)
    assert (to / "model.safetensors").read_bytes() == model


def test_labels_accumulate_and_a_stopped_overwrite_leaves_none_of_them(out, tmp_path, monkeypatch):
    train(out, ["label", "grade"], tmp_path, **QUICK)
    assert set(train(out, "grade", tmp_path, **QUICK).metrics.target) == {"label", "grade"}
    with pytest.raises(WsiFeaturesError, match="--overwrite"):
        train(out, ["label", "grade"], tmp_path, seed=1, **QUICK)
    assert json.loads((tmp_path / "metrics.json").read_text())

    def stop(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(CrossValidation, "run", stop)
    with pytest.raises(KeyboardInterrupt):
        train(out, ["tied", "grade"], tmp_path, seed=1, overwrite=True, **QUICK)
    for pattern in ("*.csv", "*.html", "model.safetensors", "fold_*"):
        assert not list(tmp_path.rglob(pattern))
    with pytest.raises(WsiFeaturesError, match="has not finished"):
        read_trained(tmp_path / "grade")


def test_a_folder_has_one_writer(out, tmp_path):
    with sole_writer(tmp_path / "model"), pytest.raises(WsiFeaturesError, match="is being written by process"):
        train(out, "label", tmp_path / "model", **QUICK)
    assert not (tmp_path / "model").exists()


def test_sites_are_held_out_only_where_they_predict_the_outcome(out, tmp_path):
    def resolved(**options):
        return resolve_training(out, tmp_path, {"label": "label", **options})[0]

    for options in ({}, {"hold_out_by": "ward"}, {"site": "ward", "test_on": "ward=W"}):
        assert resolved(**options).held_out_site is None

    tied = resolved(site="tied")
    assert tied.new_sites is None
    assert "No figure for a new hospital" in tied.why_no_new_sites

    table = train(out, "label", tmp_path, site="ward", **QUICK).predictions
    assert (table.groupby(COLUMNS["ward"]).new_sites_fold.nunique() == 1).all()
    tested = read_trained(tmp_path).models[0].record["tested"]
    assert tested["patients"] == 40
    assert tested["new_sites"]["low"] <= tested["new_sites"]["value"]


def test_a_site_is_flagged_exactly_where_it_is_held_out():
    patients = np.array([f"p{number:02}" for number in NUMBERS])
    labels = NUMBERS % 2
    target = Target("classification", labels, ["a", "b"])
    folds = Folds((NUMBERS // 2 % 2).astype(str)[None], False, patients)
    answers = {"label": np.array(target.classes)[labels], "prediction": "a", "p_a": 0.5, "p_b": 0.5}
    table = pd.DataFrame({"encoder": "e", "model": "m", "case_id": patients, "fold": folds.assigned[0], **answers})

    random = np.random.default_rng(0)
    decisions = []
    for share in np.linspace(0.2, 0.7, 10):
        ward = random.integers(0, 2, 40)
        hospital = np.where(random.random(40) < share, labels, NUMBERS // 20)  # for that share, it tells the label
        sites = (ward + 2 * hospital).astype(str)
        warnings = []
        result = Evaluation(table.assign(**{"site:ward": sites}), Path(), warnings.append)
        is_held_out = plan_new_sites({"ward": sites}, target, patients, folds, 0).title == "ward"
        assert is_held_out == bool(result.mixed_sites)
        assert is_held_out == any('column "ward" alone' in text for text in warnings)
        decisions.append(is_held_out)
    assert set(decisions) == {True, False}


def test_the_test_of_sites_agrees_with_scipy():
    random = np.random.default_rng(0)
    sites, classes, numbers = random.integers(0, [[4], [3], [20]], (3, 90))
    patients = np.arange(90)

    pearson = stats.chi2_contingency(pd.crosstab(sites, classes))
    p_value, _ = association(sites, Target("classification", classes, list("abc")), patients)
    assert p_value == pytest.approx(stats.chi2.sf(pearson.statistic * 89 / 90, pearson.dof))  # its N - 1 form

    kruskal = stats.kruskal(*(numbers[sites == site] for site in range(4)))
    assert association(sites, Target("regression", numbers), patients)[0] == pytest.approx(kruskal.pvalue)


def test_the_cox_loss_has_efrons_ties():
    random = np.random.default_rng(0)
    times = random.integers(1, 8, 50).astype(float)
    events = random.random(50) < 0.7
    values = random.standard_normal((50, 3))
    weights = random.standard_normal(3)
    reference = PHReg(times, values, events, ties="efron")

    loss, gradient = Target("survival", times, events=events).loss(values @ weights[:, None])

    assert loss == pytest.approx(-reference.loglike(weights))
    np.testing.assert_allclose(gradient[:, 0] @ values, -reference.score(weights))


def test_rare_classes_are_called_but_an_older_model_calls_as_it_did(out, tmp_path):
    trained = train(out, "grade", tmp_path / "model", **QUICK).predictions
    other = study(tmp_path / "other", count=12, seed=3, prefix="t")
    for table in (trained, predict(tmp_path / "model", other, tmp_path / "new").predictions):
        ratios = table.filter(regex="^p_").to_numpy() / table.filter(regex="^prior_").to_numpy()
        assert list(table.prediction) == list(np.array(list("abc"))[ratios.argmax(axis=1)])
        assert table.prior_a.astype(float).between(0.55, 0.7).all()

    about, arrays = read_sealed(tmp_path / "model/model.safetensors", "model")
    del about["balanced_calls"], about["sha256"]
    write_sealed(tmp_path / "older.safetensors", "model", about, arrays)
    older = predict(tmp_path / "older.safetensors", other, tmp_path / "older").predictions
    assert list(older.prediction) == list(older.filter(regex="^p_").idxmax(axis=1).str[2:])


def test_a_dataset_has_the_trainings_folds_times_and_events(out, tmp_path):
    options = {"time": "days", "event": "status", "folds": 3, "seed": 4, "where": "age>42"}
    ours = train(out, to=tmp_path, model="linear", **options).predictions

    for bags in (BagDataset(out, training=tmp_path), BagDataset(out, **options)):
        table = bags.table()
        assert list(table.case_id) == list(ours.case_id)
        assert list(table.fold) == list(ours.fold.astype(str))
        batch = BagDataset.collate(list(bags))
        assert batch["time"].tolist() == list(ours.label.astype(float))
        assert batch["event"].tolist() == list(ours.event.astype(int) == 1)
        for fold, (fitted, tested) in enumerate(bags.splits()):
            assert set(table.fold[tested]) == {str(fold)}
            assert str(fold) not in set(table.fold[fitted])
