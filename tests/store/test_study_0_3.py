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
    found = load_features(GRID, "s0")
    np.testing.assert_allclose(found.class_shares["Tumor"], found.coords[:, 0] < 128)
    assert found.tissue_share.shape == found.sharpness.shape == (len(found.features),)
    np.testing.assert_allclose(
        load_vectors(GRID, "mean", by="case_id").loc["p0"], found.features.mean(axis=0), atol=1e-5
    )
    assert (
        main(["report", "out"]) == main(["export", "out", "--format", "qupath", "--model", "model", "--to", "e"]) == 0
    )
    assert "tiny.py:tiny" in Path(GRID, "report.html").read_text()
    measured = json.loads(Path("e/32px_1mpp/s0.geojson").read_text())["features"][0]["properties"]["measurements"]
    assert {"attention_model", "attention_clam"} <= measured.keys()


def test_everything_counts_as_done(caplog):
    outcomes = [
        *extract(**EXTRACT),
        *aggregate("out", by="case_id"),
        *aggregate("out", "clam", weights="clam.safetensors"),
    ]
    assert len(outcomes) == 24 and all(outcome.skipped for outcome in outcomes)
    assert main(["verify", "out", "--recompute", "4"]) == 0
    before = pd.read_csv("model/predictions.csv")
    with caplog.at_level("INFO"):
        np.testing.assert_allclose(train(GRID, "label", "model", **TRAIN).predictions.p_b, before.p_b)
    assert caplog.text.count("is done already") == 4


def test_its_models_predict_as_they_did():
    np.testing.assert_allclose(
        predict("model", "out", "new").predictions.p_b, pd.read_csv("predicted.csv").p_b, atol=1e-4
    )
