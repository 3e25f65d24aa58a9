"""A result must not depend on how its test patients were handed in."""

import json

import numpy as np
import pandas as pd
import pytest

from benchmarks.real_cohorts import write_bags
from wsi_features import predict, train
from wsi_features.evaluation.statistics.ratios import Coefficient, Ratio, coefficients
from wsi_features.tables.groups import without_halves
from wsi_features.training.targets import Target

pytestmark = pytest.mark.usefixtures("without_figures", "without_heatmaps")


def test_predict_in_batches_gives_a_fixed_splits_positive_class_and_subgroups(tmp_path):
    random = np.random.default_rng(0)
    names = [f"p{number:02}" for number in range(60)]
    listed = pd.DataFrame({"slide_id": names, "case_id": names, "age": np.arange(60) + 20.0})
    listed["kind"] = ["basal"] * 18 + ["luminal"] * 12 + ["basal"] * 4 + ["luminal"] * 26  # rarer only in training
    listed["batch"] = ["old"] * 30 + ["first"] * 5 + ["second"] * 25
    listed.loc[40, "age"] = np.nan
    shifts = dict(zip(names, listed.kind == "luminal", strict=True))
    features = {name: random.standard_normal((3, 4), np.float32) + shift for name, shift in shifts.items()}
    bags = write_bags(tmp_path / "bags", features)

    train(bags, "kind", tmp_path / "fixed", csv=listed, model="linear", test_on="batch!=old", subgroup="age")
    train(bags, "kind", tmp_path / "model", csv=listed, model="linear", where="batch=old")
    for batch in ("first", "second"):
        predict(tmp_path / "model", bags, tmp_path / "later", csv=listed, where=f"batch={batch}", subgroup="age")

    ages = listed.set_index("case_id").age[30:]
    halves = np.where(ages > ages.median(), f"over {ages.median():g}", f"up to {ages.median():g}")
    expected = pd.Series(halves, ages.index).mask(ages.isna(), "unknown")
    for name in ("fixed", "later"):
        table = pd.read_csv(tmp_path / name / "predictions.csv").set_index("case_id")
        assert table["subgroup:age"][ages.index].to_dict() == expected.to_dict()
        assert {row["positive"] for row in json.loads((tmp_path / name / "metrics.json").read_text())} == {"luminal"}


def test_an_earlier_runs_halves_are_not_mixed_with_numbers():
    assert without_halves({"a": "up to 56", "b": "over 56", "c": "71"}) == {"c": "71"}
    for cells in ({"a": "up to 56", "b": "over 56"}, {"a": "over 5", "b": "none seen"}):
        assert without_halves(cells) == cells


def test_almost_separated_outcomes_get_no_ratio_that_calls_them_unrelated():
    scores = np.linspace(-1, 1, 60)[:, None]
    labels = (scores[:, 0] > 0).astype(int)
    labels[[29, 30]] = [1, 0]
    assert "almost separated" in coefficients(Target("classification", labels, ["no", "yes"]), scores)[0]

    labels[[20, 39]] = [1, 0]
    assert isinstance(coefficients(Target("classification", labels, ["no", "yes"]), scores)[0], Coefficient)
    assert str(Ratio(1203.4, 9.3, 155_012, 0.01)) == "1,200 (9.3 to 155,000)"


def test_a_batch_from_one_hospital_keeps_its_site(tmp_path):
    random = np.random.default_rng(0)
    names = [f"p{number:02}" for number in range(40)]
    listed = pd.DataFrame({"slide_id": names, "case_id": names, "kind": ["basal", "luminal"] * 20})
    listed["centre"] = ["A"] * 20 + ["B"] * 10 + ["C"] * 10
    bags = write_bags(tmp_path / "bags", {name: random.standard_normal((3, 4), np.float32) for name in names})
    train(bags, "kind", tmp_path / "model", csv=listed, model="linear", where="centre=A")

    first = predict(tmp_path / "model", bags, tmp_path / "answers", csv=listed, where="centre=B")
    both = predict(tmp_path / "model", bags, tmp_path / "answers", csv=listed, where="centre=C")

    assert "site:centre" not in first.predictions
    assert both.predictions["site:centre"].tolist() == ["B"] * 10 + ["C"] * 10
