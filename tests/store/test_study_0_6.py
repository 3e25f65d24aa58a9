"""The kinds of output that release 0.6 added, less their pictures and pages, and moved from their folder.

They are never regenerated. The two lone model files were trained on 50 large slides, which are not kept.
"""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from wsi_features import extract, load_features, predict
from wsi_features.cli.main import main
from wsi_features.store.feature_files import read_header, tile_names
from wsi_features.training.trained import read_trained

ENCODER = {"encoder": "tiny.py:tiny", "backend": "eager"}


@pytest.fixture(autouse=True)
def study(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("study_0_6"), tmp_path / "study"))


def read_table(path):
    return pd.read_csv(path).set_index(["encoder", "model", "case_id"]).sort_index()


def assert_same_table(path, expected):
    pd.testing.assert_frame_equal(read_table(path)[expected.columns], expected, atol=1e-3)


def test_a_sample_counts_as_done_and_can_be_filled():
    options = {"csv": "slides.csv", "out": "sampled", "limit": 1, **ENCODER}
    (outcome,) = extract(**options)
    sample = load_features("sampled", "s0")
    assert outcome.skipped
    assert len(sample.features) == 4
    assert sample.sample_of == 16

    extract(**options, sample="all")
    filled = load_features("sampled", "s0")
    whole = load_features("out", "s0", encoder="tiny")
    np.testing.assert_array_equal(filled.coords, whole.coords)
    np.testing.assert_allclose(filled.features, whole.features, atol=1e-5)


def test_each_row_of_a_bag_of_tiles_is_its_tile():
    (outcome,) = extract(tiles="tiles", out="of_tiles", mpp=0.5, **ENCODER)
    assert outcome.skipped
    names = tile_names(Path("of_tiles/tiny/h5_files/a.h5"))
    assert len(names) == 4
    for name, row in zip(names, load_features("of_tiles", "a").features, strict=True):
        colour = np.asarray(Image.open(Path("tiles/a", name))).mean(axis=(0, 1)) / 255
        normalised = (colour - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
        np.testing.assert_allclose(row, normalised.repeat(4), atol=1e-4)


def test_a_doubt_stays_with_its_slide_and_must_stay_vouched_for():
    options = {"csv": "doubtful.csv", "out": "doubted", **ENCODER}
    (outcome,) = extract(**options)
    assert outcome.skipped
    assert "its description says 0.25" in read_header(Path("doubted/tiny/h5_files/doubtful.h5")).doubts[-1]

    listed = Path("doubtful.csv")
    listed.write_text(listed.read_text().replace("yes", "no"))
    (outcome,) = extract(**options)
    assert "no longer vouches" in outcome.reason


def test_a_model_with_extremes_a_quick_rule_and_a_bound_answers_as_it_did():
    (model,) = read_trained(Path("quick.safetensors")).models
    assert "extremes.weight" in model.folds[0]
    expected = read_table("predicted/predictions.csv")
    assert expected[["call", "max_error", "patches"]].values.tolist() == [["tumour", 0.2, 256]]
    predict("quick.safetensors", "large.svs", "new", quick=True, **ENCODER)
    assert_same_table("new/predictions.csv", expected)


def test_a_quick_prediction_can_be_finished_with_every_patch():
    table = predict("quick.safetensors", "large.svs", "predicted", **ENCODER).predictions
    assert table[["case_id", "call", "patches"]].values.tolist() == [["large", "tumour", 576]]


def test_a_model_with_a_horizon_answers_as_it_did():
    expected = read_table("risks/predictions.csv")
    assert set(expected.horizon) == {20}
    predict("survival.safetensors", "out", "new", clinical="patients.csv")
    assert_same_table("new/predictions.csv", expected)


def test_a_predictions_answers_stay_when_one_is_asked_for_again():
    expected = read_table("risks/predictions.csv")[["label", "event", "prediction", "horizon", "p_event"]]
    Path("risks/predictions.csv").unlink()
    predict("survival.safetensors", "out", "risks", clinical="patients.csv", where="case_id=p0")
    assert_same_table("risks/predictions.csv", expected)


def test_the_mean_of_two_encoders_answers_as_it_did():
    expected = read_table("both.csv")
    assert set(expected.index.get_level_values("encoder")) == {"tiny", "peaks", "tiny+peaks"}
    predict("split", "out", "new", clinical="patients.csv")
    assert_same_table("new/predictions.csv", expected)


def test_a_fixed_splits_study_file_runs_without_fitting_again(capsys):
    expected = read_table("split/predictions.csv")
    assert set(expected.fold) == {"test"}
    assert main(["run", "split/study.toml"]) == 0
    assert capsys.readouterr().err.count("is done already") == 6  # the mean of the two is always made again
    assert_same_table("split/predictions.csv", expected)
