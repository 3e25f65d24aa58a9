"""The designs and the questions that a study can have."""

import numpy as np
import pandas as pd
import pytest

from tests.support import forge_features, run
from tests.training.cohorts import judged, metric_value, patients, read_checks, study
from wsi_features import WsiFeaturesError, predict, train
from wsi_features.cli.main import main

pytestmark = pytest.mark.usefixtures("without_figures", "without_heatmaps")


def test_a_fixed_split_scores_only_its_test_patients_and_never_trains_on_them(tmp_path):
    roles = np.repeat(["Train", "val", "test", ""], [24, 8, 8, 2])
    labels = np.arange(42) % 2
    swapped_in_test = np.where(roles == "test", 1 - labels, labels)
    tables = []
    for name, listed_labels in (("a", labels), ("b", swapped_in_test)):
        out = patients(tmp_path / name, 42, 2 * labels, y=listed_labels, split=roles)
        result = train(out, "y", out / "model", fold_column="split", model=["attention", "linear"], epochs=3)
        tables.append(result.predictions)

    assert set(tables[0].case_id) == {str(number) for number in range(32, 40)}
    assert set(tables[0].fold) == {"test"}
    np.testing.assert_array_equal(tables[0].p_1, tables[1].p_1)
    # listed, left out, training, validation, scored
    assert list(read_checks(out / "model")["flow"].values()) == [42, 2, 24, 8, 8]
    assert pd.read_csv(out / "model/left_out.csv").values.tolist()[0] == [40, "s040", "It has no split."]
    page = result.page.read_text()
    assert "stratified" not in page
    assert "on the validation patients" in page


def test_the_test_patients_of_a_fixed_split_train_no_model_with_the_sites_held_out(tmp_path):
    numbers = np.arange(120)
    sites = np.array(["A", "B", "C"])[numbers % 3]
    labels = (numbers // 3 % 10 < np.array([2, 5, 8])[numbers % 3]).astype(int)
    is_tested = numbers >= 90
    sites[-1] = "D"
    columns = {"site": sites, "split": np.where(is_tested, "test", "train")}
    relabelled = np.where(is_tested & (sites == "B"), 1 - labels, labels)
    tables = []
    for name, listed_labels in (("a", labels), ("b", relabelled)):
        out = patients(tmp_path / name, 120, 2 * labels, y=listed_labels, **columns)
        result = train(out, "y", out / "model", fold_column="split", model="linear", max_error=0.2)
        tables.append(result.predictions.filter(like="new_sites_"))

    assert len(tables[0].new_sites_p_1.dropna()) == 30
    pd.testing.assert_frame_equal(*tables)
    assert "fitted to training patients of other sites alone" in result.page.read_text()


def test_times_in_two_units_are_refused(tmp_path):
    times = np.arange(24) + 1
    events = times % 2
    out = patients(tmp_path / "out", 24, days_to_death=times, fu_months=times, dead=events)
    table = pd.DataFrame({"case_id": times, "time": times, "event": events, "risk": -times})

    with pytest.raises(WsiFeaturesError, match="count in days and months"):
        train(out, time=["days_to_death", "fu_months"], event="dead", to=tmp_path / "model")
    with pytest.raises(WsiFeaturesError, match="time_unit has days and months"):
        judged(table.assign(time_unit=["Months", "day"] * 12))
    assert judged(table.assign(time_unit=["Months", "month"] * 12)).scored.time_unit == "month"


def test_gdcs_two_time_columns(tmp_path):
    is_dead = np.arange(24) % 2 == 1
    days = np.arange(24) + 100
    follow_up = np.where(days % 4 == 1, 5, days)  # half of the dead have an early follow-up, and the others none
    columns = {
        "days_to_death": np.where(is_dead, days, "'--"),
        "days_to_last_follow_up": np.where(days % 4 == 3, "'--", follow_up),
    }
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
    names = np.array(["benign", "malignant"])[labels]
    out = patients(tmp_path / "out", 40, 3 * labels, y=names, case_id=np.arange(40) // 2)

    with pytest.raises(WsiFeaturesError, match="--per-slide"):
        train(out, "y", tmp_path / "model")

    result = train(out, "y", tmp_path / "model", per_slide=True, repeats=2, model="linear")
    table = result.predictions
    assert len(table) == 80
    assert (table.groupby(["repeat", "case_id"]).fold.nunique() == 1).all()
    assert table.groupby("slide_id").fold.nunique().max() == 2
    assert len(result.metrics.folds[0]) == 10  # five folds in each repeat
    assert predict(tmp_path / "model", out, tmp_path / "again").predictions.slide_id.nunique() == 40


def test_several_labels_and_classes_with_commas(tmp_path):
    kinds = ["Carcinoma, NOS", "Adenoma"]
    out = patients(tmp_path / "out", 20, kind=kinds * 10, size=np.arange(20) / 3, rare=["x"] + ["y"] * 19)
    options = ["--model", "linear", "--folds", "2", "--to"]

    result = run("train", out, "--label", "kind", "--label", "size", "--label", "rare", *options, tmp_path / "all")
    assert result.returncode == 1
    assert "rare is not trained" in result.stderr
    assert set(pd.read_json(tmp_path / "all/metrics.json").target) == {"kind", "size"}
    assert (tmp_path / "all/size/figures/resnet18-linear-predictions.pdf").exists()

    main(["train", str(out), "--label", "kind", "--classes", ",".join(kinds), *options, str(tmp_path / "one")])
    assert list(pd.read_csv(tmp_path / "one/predictions.csv").filter(regex="^p_")) == [f"p_{name}" for name in kinds]


def test_a_second_training_keeps_the_first_ones_model(tmp_path):
    out = study(tmp_path / "out", 20)
    to = tmp_path / "model"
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
    out = patients(tmp_path / "out", 270, 0.6 * labels, y=labels)

    result = train(out, "y", tmp_path / "m", model=model, folds=3, epochs=8)
    assert result.predictions.p_1.mean() == pytest.approx(1 / 9, abs=0.02)
    assert metric_value(result, "sensitivity") > 0.6
    assert metric_value(result, "specificity") > 0.6
    assert metric_value(result, "brier") < 0.098  # always answering 1/9 would give 0.0988

    table = predict(tmp_path / "m", patients(tmp_path / "new", 90, 0.6 * labels[:90]), tmp_path / "p").predictions
    assert (table.prediction[table.p_1 > 0.12] == "1").all()
    assert table.p_1.between(0.12, 0.5).any()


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
        pairs = {(row["first"], row["second"]): row for row in read_checks(out / "m")["differences"]}
        gain = pairs.get(("resnet18, linear+clinical", "clinical"), {"low": 0})
        assert (gain["low"] > 0) == adds

    subgroups = read_checks(out / "m")["subgroups"]
    by_sex = [group for group in subgroups if group["model"] == "linear" and group["column"] == "sex"]
    assert [(group["group"], group["patients"]) for group in by_sex] == [("f", 100), ("m", 100)]
    assert all(group["low"] < group["value"] < group["high"] for group in by_sex)

    answers = predict(out / "m", out, tmp_path / "p").predictions.query("model == 'linear+clinical'")
    is_right = answers.prediction.astype(int) == columns["y"][answers.case_id.astype(int)]
    assert answers.fitted.all()
    assert is_right.mean() > 0.7


def test_a_few_patches_in_ten_thousand_carry_the_label(tmp_path):
    random = np.random.default_rng(0)
    labels = np.arange(48) % 2
    features = {f"s{number}": random.standard_normal((10_000, 16), np.float32) for number in range(48)}
    for rows in list(features.values())[1::2]:
        rows[random.choice(10_000, 5), :4] += 6
    columns = {"case_id": list(features), "y": labels, "split": np.repeat(["train", "test"], [32, 16])}
    forge_features(tmp_path / "out", "resnet18", features, columns)

    result = train(tmp_path / "out", "y", tmp_path / "model", fold_column="split", model=["attention", "linear"])

    assert metric_value(result, "auroc", model="attention") > 0.95
    assert metric_value(result, "auroc", model="linear") < 0.8


def test_predict_counts_the_labelled_and_fails_for_a_damaged_patient(tmp_path):
    train(study(tmp_path / "out", 20), "label", tmp_path / "model", model="linear")
    new = study(tmp_path / "new", 12, seed=3, prefix="n", label=["normal", "tumour"] * 2 + [""] * 8)
    path = new / "resnet18/h5_files/n023.h5"
    content = bytearray(path.read_bytes())
    content[-600] ^= 1
    path.write_bytes(content)

    result = run("predict", tmp_path / "model", new, "--to", tmp_path / "p")

    assert result.returncode == 1
    assert "12 listed; 1 left out, without usable features; 11 predicted; 4 scored" in result.stdout
    assert pd.read_csv(tmp_path / "p/left_out.csv").case_id.tolist() == ["n-11"] * 2
