"""`--encoder A+B`. Every check recomputes the mean from the rows of predictions.csv."""

import json
import shutil
import tomllib

import h5py
import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file

from tests.maps.drawn_slides import write_study
from tests.support import extract, model
from tests.training.cohorts import study
from wsi_features import WsiFeaturesError, predict, train
from wsi_features.api.training import resolve_training, why_training_outdated

pytestmark = pytest.mark.usefixtures("without_figures")

BOTH = "resnet18+phikon"
QUICK = {"model": "linear", "folds": 2}
NUMBERS = np.arange(40)
COLUMNS = {"age": 40 + NUMBERS * 7 % 31, "grade": np.array(list("abc"))[NUMBERS % 3]}


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder = study(tmp_path_factory.mktemp("ensembles") / "out", **COLUMNS)
    study(folder, encoder="phikon", signal=2, seed=1, **COLUMNS)
    return study(folder, encoder="resnet50", signal=1, seed=2, **COLUMNS)


def assert_is_mean(folder, name, columns):
    table = pd.read_csv(folder / "predictions.csv")
    keys = [title for title in ("model", "case_id", "slide_id", "repeat") if title in table]
    expected = table[table.encoder.isin(name.split("+"))].groupby(keys)[columns].mean()
    of_ensemble = table[table.encoder == name].set_index(keys)[columns].sort_index()
    assert len(of_ensemble)
    pd.testing.assert_frame_equal(of_ensemble, expected, rtol=0, atol=1e-12)
    return table


@pytest.mark.parametrize(
    ("options", "columns"),
    [
        ({"label": "label", "covariate": "age", "repeats": 2, "folds": 2}, ["p_tumour", "p_normal", "threshold"]),
        pytest.param({"label": "grade", "per_slide": True, "folds": 2}, ["p_a", "p_b", "p_c"], marks=pytest.mark.slow),
        pytest.param({"label": "size", "test_on": "site=D"}, ["prediction"], marks=pytest.mark.slow),
        pytest.param({"time": "days", "event": "status", "folds": 2}, ["prediction"], marks=pytest.mark.slow),
    ],
)
def test_its_rows_are_the_mean_of_its_encoders_rows(out, tmp_path, without_heatmaps, options, columns):
    name = "phikon+resnet50+resnet18"
    train(out, to=tmp_path / "model", encoder=name, model="linear", **options)
    assert_is_mean(tmp_path / "model", name, columns)

    predict(tmp_path / "model/model.safetensors", out, tmp_path / "p")
    table = assert_is_mean(tmp_path / "p", name, columns)
    furthest = table[table.encoder != name].groupby("case_id").distance.max()
    assert table[table.encoder == name].groupby("case_id").distance.max().equals(furthest)
    assert name not in set(table.query("answer").encoder)


def test_high_risk_begins_at_its_own_median_of_the_training_patients(out, tmp_path):
    table = train(out, to=tmp_path, time="days", event="status", encoder=BOTH, **QUICK).predictions

    medians = []
    for fold in range(2):
        states = [load_file(tmp_path / f"models/{name}/linear/fold_{fold}.safetensors") for name in BOTH.split("+")]
        medians.append(np.median((states[0]["held_out"] + states[1]["held_out"]) / 2))
    np.testing.assert_allclose(sorted(set(table[table.encoder == BOTH].threshold)), sorted(medians))


def test_it_is_added_to_a_finished_training_and_stays_there(out, tmp_path):
    alone = {"label": "label", "encoder": ["resnet18", "phikon"], **QUICK}
    train(out, to=tmp_path, **alone)
    fold = tmp_path / "models/phikon/linear/fold_0.safetensors"
    made = fold.stat().st_mtime_ns
    assert why_training_outdated(out, tmp_path, alone | {"encoder": BOTH})

    for encoder in (BOTH, "phikon+resnet18", "phikon", ()):
        result = train(out, "label", tmp_path, encoder=encoder, **QUICK)
        assert {name for name in result.predictions.encoder if "+" in name} == {BOTH}
        written = tomllib.loads((tmp_path / "study.toml").read_text())["train"]
        assert why_training_outdated(out, tmp_path, written) is None

    assert fold.stat().st_mtime_ns == made
    assert why_training_outdated(out, tmp_path, alone | {"encoder": ()})
    differences = json.loads((tmp_path / "checks.json").read_text())["differences"]
    assert sum(BOTH in json.dumps(difference) for difference in differences) == 3
    assert "unweighted mean of the predictions" in result.page.read_text()


def test_a_patient_whom_one_encoder_lacks_is_left_out_of_all(out, tmp_path, without_heatmaps):
    out = shutil.copytree(out, tmp_path / "out")
    (out / "phikon/h5_files/s000.h5").unlink()
    result = train(out, "label", tmp_path / "model", encoder=BOTH, **QUICK)
    assert "s000" in result.left_out
    assert set(result.predictions.groupby("encoder").size()) == {39}

    shutil.rmtree(out / "phikon")
    result = predict(tmp_path / "model", out, tmp_path / "p")
    assert set(result.predictions.encoder) == {"resnet18"}
    assert any(f"{BOTH} needs the features of phikon" in text for text in result.warnings)
    with pytest.raises(WsiFeaturesError, match="phikon"):
        predict(tmp_path / "model", out, tmp_path / "q", encoder=BOTH)


def test_names_that_hold_a_plus(tmp_path):
    for name in ("cls+mean", "uni", "a", "b", "c", "a+b", "b+c"):
        (tmp_path / "features" / name).mkdir(parents=True)
        for number in range(12):
            with h5py.File(tmp_path / f"features/{name}/s{number}.h5", "w") as h5:
                h5["features"] = np.random.default_rng(number).standard_normal((4, 8), np.float32)
    rows = "".join(f"s{number},p{number},{'xy'[number % 2]}\n" for number in range(12))
    (tmp_path / "list.csv").write_text(f"slide_id,case_id,label\n{rows}")

    def ensembles(name):
        options = {"csv": tmp_path / "list.csv", "label": "label", "encoder": name, **QUICK}
        return resolve_training(tmp_path / "features", tmp_path / "model", options)[0].ensembles

    assert ensembles("cls+mean") == {}
    assert ensembles("a+b") == {}
    assert ensembles("cls+mean+uni") == {"cls+mean+uni": ["cls+mean", "uni"]}
    refusals = {"a+b+c": "could mean", "uni+uni": "twice", "uni+": "lacks a name", "cls+mean+unj": "called unj"}
    for name, words in refusals.items():
        with pytest.raises(WsiFeaturesError, match=words):
            ensembles(name)


@pytest.mark.slow
def test_it_gives_the_answer_from_slides_when_it_is_named(tmp_path):
    encoders = [model("means"), model("quarters")]
    slides = write_study(tmp_path, range(8))
    for name in ("means", "quarters"):
        extract(encoder=name, out=tmp_path / "out", **slides)
    train(tmp_path / "out", "label", tmp_path / "model", encoder="means+quarters", folds=2, epochs=2)
    write_study(tmp_path / "new", [20])

    result = predict(tmp_path / "model", tmp_path / "new", tmp_path / "p", encoder="+".join(encoders), backend="eager")
    table = assert_is_mean(tmp_path / "p", "means+quarters", ["p_b"])
    assert list(table.query("answer").encoder) == ["means+quarters"]
    assert result.heatmaps["s20"].exists()

    result = predict(tmp_path / "model", tmp_path / "new", tmp_path / "q", encoder=encoders[1], backend="eager")
    assert set(result.predictions.encoder) == {"quarters"}
