"""A prediction's folder keeps its answers, and predict checks what it is given."""

import json
import shutil

import h5py
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from tests.support import forge_features
from wsi_features import WsiFeaturesError, evaluate, predict, train
from wsi_features.store.sole_writer import sole_writer

COUNT = 24


def cohort(out, seed, prefix, **columns):
    random = np.random.default_rng(seed)
    labels = np.arange(COUNT) % 2
    rows = random.standard_normal((COUNT, 6, 8)) + 0.3 * labels[:, None, None]
    usual = {
        "case_id": [f"{prefix}{number}" for number in range(COUNT)],
        "y": labels,
        "age": 40 + np.arange(COUNT) + 5 * labels,
        "sex": ["male", "male", "female"] * (COUNT // 3),
    }
    features = {f"{prefix}{seed}_{number}": slide for number, slide in enumerate(rows)}
    forge_features(out, "resnet18", features, usual | columns)
    return out


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("answers")
    train(cohort(folder / "a", 0, "a"), "y", folder / "model", model="linear", folds=2, covariate=["age", "sex"])
    train(folder / "a", "y", folder / "split", model="linear", test_on="age>56", per_slide=True)
    cohort(folder / "b", 1, "b")
    return folder


def test_answers_accumulate_and_only_unfitted_patients_are_scored(base, tmp_path):
    predict(base / "model", base / "b", tmp_path, models="linear")
    result = predict(base / "model/model.safetensors", base / "a", tmp_path, models="linear")
    table = pd.read_csv(tmp_path / "predictions.csv")
    assert len(table) == 2 * COUNT
    assert table.answer.all()
    assert table.fitted.tolist() == table.case_id.str.startswith("a").tolist()
    assert table.fitted.tolist() == table.label.isna().tolist()
    new = table[~table.fitted]
    assert result.metrics.set_index("metric").value["auroc"] == pytest.approx(roc_auc_score(new.label, new.p_1))

    before = (tmp_path / "predictions.csv").read_bytes()
    with pytest.raises(WsiFeaturesError, match="answers of another model"):
        predict(base / "split", base / "b", tmp_path)
    with pytest.raises(WsiFeaturesError, match="rests on b1_0, which this run lacks"):
        predict(base / "model", cohort(tmp_path / "further", 2, "b"), tmp_path)
    assert (tmp_path / "predictions.csv").read_bytes() == before


def test_an_earlier_release_s_answers_stay(base, tmp_path):
    first = predict(base / "model", base / "b", tmp_path, models="linear").predictions
    (tmp_path / "answers.json").unlink()
    older_columns = ["encoder", "model", "case_id", "fold", "label", "prediction", "p_0", "p_1"]
    first[older_columns].to_csv(tmp_path / "predictions.csv", index=False)

    table = predict(base / "model", base / "a", tmp_path, models="linear").predictions
    assert table.set_index("case_id").p_1[first.case_id].tolist() == first.p_1.tolist()


def test_a_fixed_split_s_test_patients_are_scored_and_ids_can_be_disowned(base, tmp_path):
    file = shutil.copy(base / "split/model.safetensors", tmp_path)
    tested = set(pd.read_csv(base / "split/predictions.csv").case_id)
    table = predict(file, base / "a", tmp_path / "file").predictions
    assert set(table[~table.fitted].case_id) == tested

    alike = cohort(tmp_path / "alike", 3, "a")
    result = predict(base / "split", alike, tmp_path / "p")
    assert set(result.predictions[~result.predictions.fitted].case_id) == tested
    assert any("--new-patients" in text for text in result.warnings)
    assert predict(base / "split", alike, tmp_path / "p", new_patients=True).predictions.label.notna().all()


@pytest.mark.parametrize(
    "columns", [{"age": 365 * (40 + np.arange(COUNT))}, {"age": np.arange(COUNT) / 10}, {"sex": ["M", "female"] * 12}]
)
def test_a_covariate_unlike_the_training_s_is_refused(base, tmp_path, columns):
    (title,) = columns
    with pytest.raises(WsiFeaturesError, match=f"covariate {title} is unlike the training's"):
        predict(base / "model", cohort(tmp_path / "c", 4, "c", **columns), tmp_path / "p")
    assert not (tmp_path / "p").exists()


def test_one_odd_or_missing_value_gets_no_clinical_answer(base, tmp_path):
    ages = ["20000", "", "about sixty", *(str(age) for age in range(43, 64))]
    table = predict(base / "model", cohort(tmp_path / "c", 4, "c", age=ages), tmp_path / "p").predictions
    models = table.groupby("case_id").model.agg(list)
    assert models[["c0", "c1", "c2"]].tolist() == [["linear"]] * 3
    assert sorted(models["c3"]) == ["clinical", "linear", "linear+clinical"]
    assert table[table.answer].model.tolist() == ["linear"] * COUNT

    predict(base / "model", tmp_path / "c", tmp_path / "alone", models="clinical")
    for name, step in (("p", "not scored"), ("alone", "left out")):
        flow = json.loads((tmp_path / name / "checks.json").read_text())["flow"]
        assert flow[f"{step}, without a usable value of a covariate"] == 3
        assert flow["scored"] == COUNT - 3
        assert "answered earlier" not in flow


def test_predict_and_evaluate_claim_their_folder(base, tmp_path):
    with sole_writer(tmp_path / "p"):
        with pytest.raises(WsiFeaturesError, match="is being written by"):
            predict(base / "model", base / "b", tmp_path / "p")
        with pytest.raises(WsiFeaturesError, match="is being written by"):
            evaluate(base / "split", tmp_path / "p")
    assert not (tmp_path / "p").exists()


def other_tool(folder, seed, shift=0, **stated):
    folder.mkdir()
    random = np.random.default_rng(seed)
    for number in range(COUNT):
        with h5py.File(folder / f"s{seed}_{number}.h5", "w") as h5:
            h5["feats"] = random.standard_normal((6, 8), np.float32) + shift
            h5["coords"] = 256.0 * np.arange(12).reshape(6, 2)
            h5.attrs.update(stated)
    return folder


def test_features_of_another_encoder_or_scale_are_refused(tmp_path):
    stated = {"extractor": "first", "unit": "um", "tile_size_um": 256.0, "tile_size_px": 224}
    labels = pd.DataFrame({"slide_id": [f"s0_{n}" for n in range(COUNT)], "y": np.arange(COUNT) % 2})
    features = other_tool(tmp_path / "a", 0, **stated)
    train(features, "y", tmp_path / "model", csv=labels, patient_column="slide_id", model="linear", folds=2)

    refusals = {
        "encoder was first and is now second": stated | {"extractor": "second"},
        "256 µm wide and is now 128 µm": stated | {"tile_size_um": 128.0},
        "--same-features": {"shift": 20},
    }
    for seed, (words, changed) in enumerate(refusals.items(), 1):
        with pytest.raises(WsiFeaturesError, match=words):
            predict(tmp_path / "model", other_tool(tmp_path / str(seed), seed, **changed), tmp_path / "p")
    assert len(predict(tmp_path / "model", tmp_path / "3", tmp_path / "p", same_features=True).predictions) == COUNT
