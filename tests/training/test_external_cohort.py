"""A fixed split and `predict` are one test, and a learning curve keeps the test folds."""

import h5py
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from tests.support import forge_features
from tests.training.cohorts import patients, read_checks
from wsi_features import WsiFeaturesError, predict, train
from wsi_features.store.sealed_arrays import read_sealed
from wsi_features.training.folds import Folds, stratified
from wsi_features.training.learning_curve import smaller_folds
from wsi_features.training.targets import Target

NUMBERS = np.arange(72)
COHORT = np.where(NUMBERS % 7 < 2, "new", "old")  # mixed, so that the cases have other numbers in the two routes


def cohort(out):
    random = np.random.default_rng(0)
    signal = random.standard_normal(72)
    age = random.integers(40, 80, 72).astype(str)
    age[[0, 3]] = ""
    stage = np.where(NUMBERS % 2, "early", "late").astype(object)
    stage[7] = "unheard"
    columns = {
        "y": (signal + random.standard_normal(72) > 0.6).astype(int),
        "grade": np.array(["a", "b", "c"])[np.digitize(signal, [-0.5, 0.5])],
        "size": signal + random.standard_normal(72),
        "months": np.round(30 * random.exponential(np.exp(-signal)) + 1, 1),
        "dead": (NUMBERS % 3 > 0).astype(int),
    }
    return patients(out, 72, signal, batch=COHORT, age=age, stage=stage, **columns)


def both_routes(out, **options):
    fixed = train(out, to=out / "fixed", test_on="batch=new", **options)
    train(out, to=out / "model", where="batch=old", **options)
    return fixed, predict(out / "model", out, to=out / "predicted", where="batch=new")


def assert_agree(fixed, predicted):
    keys = ["model", "case_id"]
    titles = [title for title in fixed.predictions if title != "fold"]
    tables = [result.predictions[titles].sort_values(keys, ignore_index=True) for result in (fixed, predicted)]
    pd.testing.assert_frame_equal(*tables, rtol=1e-9, check_dtype=False)
    metrics = [result.metrics[["model", "metric", "value", "low", "high"]] for result in (fixed, predicted)]
    pd.testing.assert_frame_equal(*metrics, rtol=1e-9)


@pytest.mark.parametrize(
    "options",
    [
        {"time": "months", "event": "dead", "covariate": ["age", "stage"], "horizon": 20},
        {"label": "y", "repeats": 2, "max_error": 0.2},
        pytest.param({"label": "grade"}, marks=pytest.mark.slow),
        pytest.param({"label": "size", "per_slide": True}, marks=pytest.mark.slow),
    ],
)
def test_a_fixed_split_gives_what_predict_gives(tmp_path, without_figures, without_heatmaps, options):
    out = cohort(tmp_path)
    assert_agree(*both_routes(out, model="linear", **options))
    if "covariate" in options:
        checks = read_checks(out / "fixed")
        assert checks["flow"]["not scored, without a usable value of a covariate"] == 2
        assert checks["risk_groups"] == read_checks(out / "predicted")["risk_groups"]


@pytest.mark.slow
def test_the_networks_and_their_attention_agree_too_even_after_a_kill(tmp_path, without_figures, without_heatmaps):
    out = cohort(tmp_path)
    fixed, predicted = both_routes(out, label="y", epochs=2)
    assert_agree(fixed, predicted)

    next(out.glob("fixed/models/*/attention/fold_3.safetensors")).unlink()
    assert_agree(train(out, "y", out / "fixed", test_on="batch=new", epochs=2), predicted)

    paths = [next(out.glob(f"{folder}/attention/**/s007.h5")) for folder in ("fixed", "predicted")]
    with h5py.File(paths[0]) as one, h5py.File(paths[1]) as other:
        for name in ("attention", "evidence"):
            np.testing.assert_allclose(one[name][:], other[name][:], rtol=1e-5)


def test_a_fixed_split_flags_a_test_patient_who_is_unlike_the_training(tmp_path, without_figures):
    signal = NUMBERS % 2 + 50 * (NUMBERS == 7)
    out = patients(tmp_path, 72, signal, y=NUMBERS % 2, batch=COHORT)

    result = train(out, "y", out / "model", model="linear", test_on="batch=new")

    table = result.predictions.set_index("case_id")
    assert table.distance.idxmax() == "7"
    assert table.unlike_training["7"]
    assert table.unlike_training.sum() <= 3
    assert any("of 22 patient(s) are unlike the training slides" in text for text in result.warnings)


def test_test_patients_with_a_covariate_in_another_unit_are_refused(tmp_path):
    ages = np.where(COHORT == "new", 365, 1) * (40 + NUMBERS)  # the test patients' are in days
    out = patients(tmp_path, 72, y=NUMBERS % 2, batch=COHORT, age=ages)

    with pytest.raises(WsiFeaturesError, match=r"(?s)age is unlike the training's.*leave that --covariate out"):
        train(out, "y", out / "model", model="linear", test_on="batch=new", covariate="age")
    assert not (out / "model/training.json").exists()


def test_the_parts_of_a_learning_curve_are_nested_whole_patients_of_each_outcome():
    people = np.repeat(np.arange(100), 2)
    target = Target("classification", (people < 20).astype(int), ["a", "b"])
    folds = Folds(stratified(target, 5, 0, people)[None].astype(str), False, people)

    curve = [*smaller_folds(folds, target, people, 0, pytest.fail), folds]

    for number, whole in enumerate(folds.parts):
        earlier = set()
        for point in curve:
            part = point.parts[number]
            np.testing.assert_array_equal(part.tested, whole.tested)
            assert earlier < set(part.known) <= set(whole.known)
            assert set(np.bincount(people[part.known])) <= {0, 2}
            expected = np.bincount(target.values[whole.known]) * point.percent / 100
            np.testing.assert_allclose(np.bincount(target.values[part.known]), expected, atol=1)
            earlier = set(part.known)


def test_a_learning_curve_is_added_to_a_finished_training_and_changes_nothing_of_it(tmp_path):
    labels = np.arange(160) % 2
    rows = np.random.default_rng(1).standard_normal((160, 1, 150)) + 0.2 * labels[:, None, None]
    bags = {f"s{number:03}": bag for number, bag in enumerate(rows)}
    forge_features(tmp_path, "resnet18", bags, {"case_id": range(160), "y": labels})
    model = tmp_path / "model"
    plain = train(tmp_path, "y", model, model="linear", folds=2)
    saved, _ = read_sealed(model / "model.safetensors", "model")  # its seal covers the weights

    result = train(tmp_path, "y", model, model="linear", folds=2, learning_curve=True)
    pd.testing.assert_frame_equal(result.predictions, plain.predictions)
    assert read_sealed(model / "model.safetensors", "model")[0] == saved

    curve = pd.DataFrame(read_checks(model)["learning_curve"])
    assert curve.training_patients.tolist() == [20, 40, 60, 80]
    assert curve.value[0] < curve.value[3] - 0.03
    assert curve.value[3] == result.metrics.value[0]
    folds = result.predictions.groupby("fold")
    assert curve.value[3] == pytest.approx(np.mean([roc_auc_score(rows.label, rows.p_1) for _, rows in folds]))
    assert curve.gain_with_all[1]["value"] == pytest.approx(curve.value[3] - curve.value[1])
    assert "From 40 to 80 training patients" in result.page.read_text()
    assert (model / "figures/learning-curve.svg").exists()


def test_a_learning_curve_stays_until_the_training_is_replaced(tmp_path, without_figures, without_heatmaps):
    out = patients(tmp_path, 72, NUMBERS % 2, y=NUMBERS % 2, part=np.repeat(["train", "val", "test"], [40, 12, 20]))
    model = out / "model"
    options = {"model": "linear", "fold_column": "part"}
    train(out, "y", model, learning_curve=True, **options)
    saved = {path: path.stat().st_mtime_ns for path in model.glob("models/**/*_percent.safetensors")}

    train(out, "y", model, **options)
    assert len(saved) == 3
    assert all(path.stat().st_mtime_ns == time for path, time in saved.items())
    assert [point["training_patients"] for point in read_checks(model)["learning_curve"]] == [10, 20, 30, 40]

    train(out, "y", model, overwrite=True, **options)
    assert "learning_curve" not in read_checks(model)
    assert not any(path.exists() for path in saved)


def test_a_learning_curve_of_too_few_patients_is_refused_before_any_work(tmp_path):
    out = patients(tmp_path, 30, y=(np.arange(30) < 4).astype(int))
    with pytest.raises(WsiFeaturesError, match="too few patients for a learning curve"):
        train(out, "y", out / "model", model="linear", folds=2, learning_curve=True)
    assert not (out / "model/training.json").exists()
