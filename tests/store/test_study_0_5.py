"""A study as release 0.5 wrote it, less its pictures and pages, and moved from its folder. It is never regenerated."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file

from wsi_features import extract, load_features, predict
from wsi_features.cli.main import main
from wsi_features.training.baseline import BASELINE

ENCODER = {"encoder": "tiny.py:tiny", "backend": "eager"}
MODELS = [("model", "predicted", "p_tumour"), ("survival", "risks", "prediction")]


@pytest.fixture(autouse=True)
def study(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("study_0_5"), tmp_path / "study"))


def answers(folder, column):
    table = pd.read_csv(Path(folder, "predictions.csv"))
    return table.set_index(["encoder", "model", "case_id"])[column].sort_index()


def test_its_slides_count_as_done():
    outcomes = extract(csv="slides.csv", annotations="drawn", out="out", mpp=0.5, no_pt=True, **ENCODER)
    assert len(outcomes) == 4
    assert all(outcome.skipped for outcome in outcomes)
    assert main(["verify", "out"]) == 0


def test_its_map_gives_the_same_areas():
    areas = Path("out/tiny/maps/kinds/areas.csv")
    before = pd.read_csv(areas)
    areas.unlink()
    assert main(["map", "out", "--name", "kinds"]) == 0
    pd.testing.assert_frame_equal(pd.read_csv(areas), before)
    assert list(load_features("out", "s0").maps["kinds"]) == list(before["class"].astype(str).unique())


@pytest.mark.parametrize(("model", "stored", "column"), MODELS)
def test_its_models_predict_as_they_did(model, stored, column):
    predict(f"{model}/model.safetensors", "out", "new", clinical="patients.csv")
    pd.testing.assert_series_equal(answers("new", column), answers(stored, column), atol=1e-3)


@pytest.mark.parametrize(("model", "stored", "column"), MODELS)
def test_its_answers_stay_when_one_is_asked_for_again(model, stored, column):
    before = answers(stored, column)
    Path(stored, "predictions.csv").unlink()
    predict(model, "out", stored, clinical="patients.csv", where="case_id=p0")
    pd.testing.assert_series_equal(answers(stored, column), before, atol=1e-3)


@pytest.mark.parametrize(
    ("model", "column"), [("model", "p_tumour"), pytest.param("survival", "prediction", marks=pytest.mark.slow)]
)
def test_its_study_files_run_without_fitting_again(model, column):
    before = answers(model, column)
    folds = {path: load_file(path) for path in Path(model).glob("models/**/fold_*")}

    assert main(["run", f"{model}/study.toml"]) == 0
    np.testing.assert_allclose(answers(model, column), before, atol=1e-6)
    assert len(folds) == 6
    for path, arrays in folds.items():
        now = load_file(path)
        now.pop(BASELINE, None)  # which a survival model gains
        np.testing.assert_equal(now, arrays)
