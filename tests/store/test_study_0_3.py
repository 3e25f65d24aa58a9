"""A study as release 0.3 wrote it, with grids, annotations, a stain, vectors and models. It is never regenerated."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from wsi_features import aggregate, extract, load_features, load_vectors, predict, train
from wsi_features.cli.main import main

GRID = "out/32px_1mpp"
EXTRACT = {
    "csv": "slides.csv",
    "out": "out",
    "encoder": "tiny.py:tiny",
    "backend": "eager",
    "stain": "reinhard",
    "no_pt": True,
}
TRAIN = {"model": ["attention", "linear"], "folds": 2, "epochs": 2}


@pytest.fixture(autouse=True)
def study(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("study_0_3"), tmp_path / "study"))


def test_it_opens():
    slide = load_features(GRID, "s0")
    np.testing.assert_allclose(slide.class_shares["Tumor"], slide.coords[:, 0] < 128)
    assert slide.tissue_share.shape == (len(slide.features),)
    assert slide.sharpness.shape == (len(slide.features),)

    vectors = load_vectors(GRID, "mean", by="case_id")
    np.testing.assert_allclose(vectors.loc["p0"], slide.features.mean(axis=0), atol=1e-5)

    assert main(["report", "out"]) == 0
    assert "tiny.py:tiny" in Path(GRID, "report.html").read_text()

    assert main(["export", "out", "--format", "qupath", "--model", "model", "--to", "e"]) == 0
    tiles = json.loads(Path("e/32px_1mpp/s0.geojson").read_text())["features"]
    assert {"attention_model", "attention_clam"} <= tiles[0]["properties"]["measurements"].keys()


def test_everything_counts_as_done(caplog):
    outcomes = [
        *extract(**EXTRACT),
        *aggregate("out", by="case_id"),
        *aggregate("out", "clam", weights="clam.safetensors"),
    ]
    assert len(outcomes) == 24
    assert all(outcome.skipped for outcome in outcomes)
    assert main(["verify", "out", "--recompute", "4"]) == 0

    before = pd.read_csv("model/predictions.csv")
    with caplog.at_level("INFO"):
        after = train(GRID, "label", "model", **TRAIN).predictions
    np.testing.assert_allclose(after.p_b, before.p_b)
    assert caplog.text.count("is done already") == 4


def test_its_models_predict_as_they_did():
    predictions = predict("model", "out", "new").predictions
    np.testing.assert_allclose(predictions.p_b, pd.read_csv("predicted.csv").p_b, atol=1e-4)
