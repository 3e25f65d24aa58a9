"""The designs and the questions that a study can have."""

import json

import numpy as np
import pandas as pd
import pytest

from tests.support import forge_features, run
from tests.training.test_training import study, value
from wsi_features import WsiFeaturesError, predict, train
from wsi_features.api.prediction import keeping
from wsi_features.cli.main import main
from wsi_features.pages.results import figures


@pytest.fixture(autouse=True)
def without_pictures(monkeypatch):
    """They take most of the time. A command that `run` starts still draws them."""
    monkeypatch.setattr(figures, "_figures", lambda *_: iter(()))
    monkeypatch.setattr(keeping, "write_heatmaps", lambda *_: {})


def patients(out, count, signal=None, **columns):
    """One slide each, whose first value is shifted by `signal`."""
    rows = np.random.default_rng(count).standard_normal((count, 6, 8))
    rows[..., 0] += 0 if signal is None else np.asarray(signal)[:, None]
    forge_features(
        out, "resnet18", {f"s{n:03}": bag for n, bag in enumerate(rows)}, {"case_id": range(count)} | columns
    )
    return out


def checks(folder):
    return json.loads((folder / "checks.json").read_text())


def test_a_fixed_split_scores_only_its_test_patients_and_never_trains_on_them(tmp_path):
    roles, labels, tables = np.repeat(["Train", "val", "test", ""], [24, 8, 8, 2]), np.arange(42) % 2, []
    for name, own in (("a", labels), ("b", np.where(roles == "test", 1 - labels, labels))):
        out = patients(tmp_path / name, 42, 2 * labels, y=own, split=roles)
        result = train(out, "y", out / "model", fold_column="split", model=["attention", "linear"], epochs=3)
        tables.append(result.predictions)
    assert set(tables[0].case_id) == set(map(str, range(32, 40))) and set(tables[0].fold) == {"test"}
    np.testing.assert_array_equal(tables[0].p_1, tables[1].p_1)
    assert list(checks(out / "model")["flow"].values()) == [42, 2, 24, 8, 8]
    assert pd.read_csv(out / "model/left_out.csv").values.tolist()[0] == [40, "s040", "It has no split."]
    assert "stratified" not in result.page.read_text() and "on the validation patients" in result.page.read_text()


def test_gdcs_two_time_columns(tmp_path):
    is_dead, days = np.arange(24) % 2 == 1, np.arange(24) + 100
    columns = {
        "days_to_death": np.where(is_dead, days, "'--"),
        "days_to_last_follow_up": np.where(days % 4 == 1, 5, days),
    }
    columns["days_to_last_follow_up"] = np.where(days % 4 == 3, "'--", columns["days_to_last_follow_up"])
    out = patients(tmp_path / "out", 24, vital_status=np.where(is_dead, "Dead", "Alive"), **columns)
    options = {"event": "vital_status", "to": tmp_path / "model", "model": "linear"}
    with pytest.raises(WsiFeaturesError, match=r"12 of 12 patients without an event .* --time days_to_last_follow_up"):
        train(out, time="days_to_death", **options)
    table = train(out, time=["days_to_last_follow_up", "days_to_death"], **options).predictions
    assert sorted(table.label) == days.tolist()


def test_a_censorship_column_is_read_forwards_and_an_unclear_one_is_refused(tmp_path):
    flags = (np.arange(24) % 3 == 0).astype(int)
    out = patients(tmp_path / "out", 24, t=range(1, 25), censorship=flags, cens=flags)
    for event, events in (("censorship", 16), ("cens=1", 8)):
        assert train(out, time="t", event=event, to=tmp_path / event, model="linear").predictions.event.sum() == events
    with pytest.raises(WsiFeaturesError, match="--event cens=0 or"):
        train(out, time="t", event="cens", to=tmp_path / "m")


def test_slides_as_bags_with_patients_as_folds_repeated(tmp_path):
    labels = np.arange(40) % 2
    out = patients(
        tmp_path / "out", 40, 3 * labels, y=np.array(["benign", "malignant"])[labels], case_id=np.arange(40) // 2
    )
    with pytest.raises(WsiFeaturesError, match="--per-slide"):
        train(out, "y", tmp_path / "model")
    result = train(out, "y", tmp_path / "model", per_slide=True, repeats=2, model="linear")
    table = result.predictions
    assert len(table) == 80 and (table.groupby(["repeat", "case_id"]).fold.nunique() == 1).all()
    assert table.groupby("slide_id").fold.nunique().max() == 2 and len(result.metrics.folds[0]) == 10
    assert predict(tmp_path / "model", out, tmp_path / "again").predictions.slide_id.nunique() == 40


def test_several_labels_and_classes_with_commas(tmp_path):
    kinds = ["Carcinoma, NOS", "Adenoma"]
    out = patients(tmp_path / "out", 20, kind=kinds * 10, size=np.arange(20) / 3, rare=["x"] + ["y"] * 19)
    options = ["--model", "linear", "--folds", "2", "--to"]
    result = run("train", out, "--label", "kind", "--label", "size", "--label", "rare", *options, tmp_path / "all")
    assert result.returncode == 1 and "rare is not trained" in result.stderr
    assert set(pd.read_json(tmp_path / "all/metrics.json").target) == {"kind", "size"}
    assert (tmp_path / "all/size/figures/resnet18-linear-predictions.pdf").exists()
    main(["train", str(out), "--label", "kind", "--classes", ",".join(kinds), *options, str(tmp_path / "one")])
    assert list(pd.read_csv(tmp_path / "one/predictions.csv").filter(regex="^p_")) == [f"p_{name}" for name in kinds]


def test_a_second_training_keeps_the_first_ones_model(tmp_path):
    out, to = study(tmp_path / "out", 20), tmp_path / "model"
    train(out, "label", to, folds=2, epochs=1)
    assert set(train(out, "label", to, folds=2, model="linear").predictions.model) == {"attention", "linear"}
    assert set(predict(to, out, tmp_path / "p").predictions.model) == {"attention", "linear"}
    with pytest.raises(WsiFeaturesError, match="attention with other epochs"):
        train(out, "label", to, folds=2, epochs=2)


@pytest.mark.parametrize(
    ("rare", "common", "positive"),
    [("MSI", "MSS", "MSI"), ("normal", "tumour", "tumour"), ("a", "b", "a"), ("0", "1", "1"), ("WT", "BRAF", "BRAF")],
)
def test_the_positive_class_is_the_one_that_a_user_means(tmp_path, rare, common, positive):
    out = patients(tmp_path / "out", 20, y=[rare] * 5 + [common] * 15)
    assert set(train(out, "y", tmp_path / "model", model="linear").metrics.positive) == {positive}


@pytest.mark.parametrize("model", ["attention", "linear"])
def test_a_rare_class_gets_true_probabilities_and_a_threshold_that_finds_it(tmp_path, model):
    labels = (np.arange(270) % 9 == 0).astype(int)
    result = train(
        patients(tmp_path / "out", 270, 0.6 * labels, y=labels), "y", tmp_path / "m", model=model, folds=3, epochs=8
    )
    assert result.predictions.p_1.mean() == pytest.approx(1 / 9, abs=0.02)
    assert value(result, "sensitivity") > 0.6 and value(result, "specificity") > 0.6 and value(result, "brier") < 0.098
    table = predict(tmp_path / "m", patients(tmp_path / "new", 90, 0.6 * labels[:90]), tmp_path / "p").predictions
    assert ((table.p_1 > 0.12) <= (table.prediction == "1")).all() and table.p_1.between(0.12, 0.5).any()


def test_covariates_show_whether_the_image_adds_anything(tmp_path):
    random = np.random.default_rng(0)
    age, hidden = random.standard_normal((2, 200))
    columns = {
        "y": (age + hidden > 0).astype(int),
        "age": [">89", "", *(60 + 9 * age[2:]).round()],
        "sex": ["f", "m"] * 100,
    }
    for name, signal, adds in (("new", hidden, True), ("same", age, False)):
        out = patients(tmp_path / name, 200, signal, **columns)
        result = train(out, "y", out / "m", model="linear", covariate=["age", "sex"], subgroup=["sex", "age"])
        assert set(result.metrics.model) == {"clinical", "linear", "linear+clinical"}
        pairs = {(item["first"], item["second"]): item for item in checks(out / "m")["differences"]}
        gain = pairs.get(("resnet18, linear+clinical", "clinical"), {"low": 0})
        assert (gain["low"] > 0) == adds
    groups = [item for item in checks(out / "m")["subgroups"] if item["model"] == "linear" and item["column"] == "sex"]
    assert [(item["group"], item["patients"]) for item in groups] == [("f", 100), ("m", 100)]
    assert all(item["low"] < item["value"] < item["high"] for item in groups)
    answers = predict(out / "m", out, tmp_path / "p").predictions.query("model == 'linear+clinical'")
    is_right = answers.prediction.astype(int) == columns["y"][answers.case_id.astype(int)]
    assert answers.fitted.all() and is_right.mean() > 0.7


def test_a_few_patches_in_ten_thousand_carry_the_label(tmp_path):
    random, labels = np.random.default_rng(0), np.arange(48) % 2
    bags = {f"s{n}": random.standard_normal((10_000, 16), np.float32) for n in range(48)}
    for bag in list(bags.values())[1::2]:
        bag[random.choice(10_000, 5), :4] += 6
    forge_features(
        tmp_path / "out",
        "resnet18",
        bags,
        {"case_id": list(bags), "y": labels, "split": np.repeat(["train", "test"], [32, 16])},
    )
    result = train(tmp_path / "out", "y", tmp_path / "model", fold_column="split", model=["attention", "linear"])
    assert value(result, "auroc", model="attention") > 0.95 and value(result, "auroc", model="linear") < 0.8


def test_predict_counts_the_labelled_and_fails_for_a_damaged_patient(tmp_path):
    train(study(tmp_path / "out", 20), "label", tmp_path / "model", model="linear")
    new = study(tmp_path / "new", 12, seed=3, prefix="n", label=["normal", "tumour"] * 2 + [""] * 8)
    content = bytearray((path := new / "resnet18/h5_files/n023.h5").read_bytes())
    content[-600] ^= 1
    path.write_bytes(content)
    result = run("predict", tmp_path / "model", new, "--to", tmp_path / "p")
    assert (
        result.returncode == 1
        and "12 listed; 1 left out, without usable features; 11 predicted; 4 scored" in result.stdout
    )
    assert pd.read_csv(tmp_path / "p/left_out.csv").case_id.tolist() == ["n-11"] * 2
