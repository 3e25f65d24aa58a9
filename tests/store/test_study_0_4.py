"""A study as release 0.4 wrote it, with maps, an index and models in single files. It is never regenerated."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from wsi_features import aggregate, extract, load_features, predict, train
from wsi_features.cli.main import main

ENCODER = {"encoder": "tiny.py:tiny", "backend": "eager"}
TRAIN = {"clinical": "patients.csv", "folds": 2, "epochs": 2, "inside": "drawn:Background", "covariate": "age"}


@pytest.fixture(autouse=True)
def study(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("study_0_4"), tmp_path / "study"))


@pytest.mark.parametrize("name", ["drawn", "kinds"])
def test_its_maps_give_the_same_areas(name):
    areas = Path("out/tiny/maps", name, "areas.csv")
    before = pd.read_csv(areas)
    areas.unlink()
    assert main(["map", "out", "--name", name]) == 0
    pd.testing.assert_frame_equal(pd.read_csv(areas), before)
    assert list(load_features("out", "s0").maps[name]) == list(before["class"].astype(str).unique())


def test_everything_counts_as_done(caplog):
    outcomes = [
        *extract(csv="slides.csv", annotations="drawn", out="out", mpp=0.5, no_pt=True, **ENCODER),
        *aggregate("out", inside="drawn:Background"),
    ]
    assert len(outcomes) == 8
    assert all(outcome.skipped for outcome in outcomes)

    before = pd.read_csv("model/predictions.csv")
    with caplog.at_level("INFO"):
        after = train("out", "label", "model", **TRAIN).predictions
    np.testing.assert_allclose(after.p_tumour, before.p_tumour)
    assert caplog.text.count("is done already") == 6


def test_its_models_predict_as_they_did():
    expected = pd.read_csv("predicted.csv")
    predictions = predict("model/model.safetensors", "out", "new", clinical="patients.csv").predictions
    predictions = predictions.sort_values(["encoder", "model", "case_id"])
    assert list(predictions.prediction) == list(expected.prediction)
    columns = ["p_tumour", "distance"]
    np.testing.assert_allclose(predictions[columns].astype(float), expected[columns], atol=1e-3)


def test_a_models_file_still_leads_from_a_slide_to_its_answer():
    predictions = predict("survival.safetensors", "s3.svs", "new", **ENCODER).predictions
    assert predictions.prediction.item() == pytest.approx(pd.read_csv("risks.csv").prediction[3], rel=1e-3)
