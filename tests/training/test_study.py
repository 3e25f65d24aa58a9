"""Resolving a study: who is in it, what is asked, and what is refused."""

import html
import json
import shlex
import shutil
import tomllib

import numpy as np
import pandas as pd
import pytest

from tests.support import forge_features
from wsi_features import WsiFeaturesError, exclude, predict, train
from wsi_features.api.prediction.running import why_prediction_outdated
from wsi_features.api.training import resolve_training, why_training_outdated
from wsi_features.training.meanings import events_of, finding_of

COUNT = 24
NUMBERS = np.arange(COUNT)
SLIDES = [f"s{number:02}" for number in NUMBERS]
ODD = NUMBERS % 2


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study") / "out"
    rows = np.random.default_rng(0).standard_normal((COUNT, 4, 8))
    forge_features(folder, "resnet18", dict(zip(SLIDES, rows, strict=True)))
    return folder


def listed(tmp_path, **columns):
    table = {"slide_id": SLIDES, "case_id": [f"p{number:02}" for number in NUMBERS], "y": np.array(["a", "b"])[ODD]}
    pd.DataFrame(table | columns).dropna(axis=1, how="all").to_csv(tmp_path / "list.csv", index=False)
    return tmp_path / "list.csv"


def resolved(out, csv, **options):
    (study,) = resolve_training(out, csv.parent / "model", {"csv": csv, **options})
    return study


def test_unknown_patients_are_refused_in_training_and_in_scoring(out, tmp_path):
    csv = listed(tmp_path, case_id=None)
    with pytest.raises(WsiFeaturesError, match="--patient-column slide_id"):
        train(out, "y", tmp_path / "model", csv=csv)
    assert len(resolved(out, csv, label="y", patient_column="slide_id").cases) == COUNT

    train(out, "y", tmp_path / "model", csv=listed(tmp_path, n=NUMBERS), where="n<12", model="linear", folds=2)
    with pytest.raises(WsiFeaturesError, match="--patient-column slide_id"):
        predict(tmp_path / "model", out, tmp_path / "p", csv=listed(tmp_path, case_id=None))
    assert len(predict(tmp_path / "model", out, tmp_path / "p").predictions) == COUNT


def test_the_methods_quote_conditions_and_leave_a_users_reason_as_typed(out, tmp_path):
    features = shutil.copytree(out, tmp_path / "out")
    exclude(features, ["s00"], reason="a section with an unknown stain")
    ages = ["50", "9", "", *["50"] * (COUNT - 3)]
    csv = listed(tmp_path, age=ages, stage=np.where(NUMBERS == 3, "", "II"))

    result = train(features, "y", tmp_path / "model", csv=csv, where=["age>17", "stage!="], model="linear", folds=2)

    page = html.unescape(result.page.read_text())
    assert "1 was left out, excluded (a section with an unknown stain);" in page
    assert '1 was left out, with no value in the column "age";' in page
    assert '1 was left out, not meeting the condition "age>17";' in page
    assert "1 without a value of stage" in (tmp_path / "model/figures/flow.svg").read_text()


def test_each_criterion_is_a_step_and_predict_remembers_the_relabelling(out, tmp_path):
    grades = ["G0", "", *(["G1", "G2", "G3", "G3"] * 6)[2:]]
    clinical = pd.DataFrame({"case_id": [f"p{number:02}" for number in NUMBERS], "grade": grades}).drop(index=2)
    clinical.to_csv(tmp_path / "clinical.csv", index=False)
    centres = np.where(NUMBERS == 5, "", np.where(NUMBERS < 16, "A", "B"))
    csv = listed(tmp_path, age=np.where(NUMBERS == 3, 9, 50), centre=centres)
    tables = {"csv": csv, "clinical": tmp_path / "clinical.csv"}
    options = {"where": "age>17", "relabel": ["G0=", "G1=low", "G2=low", "G3=high"], "test_on": "centre=B", **tables}

    result = train(out, "grade", tmp_path / "model", model="linear", **options)
    flow = json.loads((tmp_path / "model/checks.json").read_text())["flow"]
    assert list(flow.values()) == [24, 1, 1, 1, 1, 1, 11, 8]  # listed, five steps, training, scored
    for step, words in zip(list(flow)[1:], ("age", "class G0", "clinical table", "grade", "centre=B"), strict=False):
        assert words in step
    assert len(set(result.left_out.values())) == 5
    assert "no row" in result.left_out["s02"]
    assert "1 was left out, not in the clinical table" in result.page.read_text()
    assert result.predictions.case_id.tolist() == [f"p{number}" for number in range(16, 24)]
    assert set(result.metrics.positive) == {"high"}
    assert tomllib.loads((tmp_path / "model/study.toml").read_text())["train"]["test_on"] == "centre=B"

    table = predict(tmp_path / "model/model.safetensors", out, tmp_path / "p", **tables).predictions
    assert table.label.fillna("").tolist()[:6] == ["", "", "", "high", "", "low"]  # the fifth was trained on
    assert table.label.tolist()[16:] == result.predictions.label.tolist()

    options |= {"label": "grade", "model": "linear"}
    assert why_training_outdated(out, tmp_path / "model", options) is None
    assert why_prediction_outdated(tmp_path / "model", [str(out)], tmp_path / "p", tables) is None

    clinical.loc[17, "grade"] = "G3"
    clinical.to_csv(tmp_path / "clinical.csv", index=False)
    assert why_training_outdated(out, tmp_path / "model", options) == "Its labels have changed."
    assert "labels" in why_prediction_outdated(tmp_path / "model", [str(out)], tmp_path / "p", tables)


def test_unlike_slides_are_pooled_only_when_asked(out, tmp_path):
    csv = listed(tmp_path, stain=np.where(NUMBERS % 4 < 2, "H&E", "IHC"))
    with pytest.raises(WsiFeaturesError, match="--pool stain") as refusal:
        resolved(out, csv, label="y")
    assert f"--where {shlex.quote('stain=H&E')} or --where stain=IHC" in str(refusal.value)
    assert len(resolved(out, csv, label="y", pool="stain").cases) == COUNT
    assert len(resolved(out, csv, label="stain", per_slide=True).cases) == COUNT

    train(out, "y", tmp_path / "model", csv=csv, where="stain=H&E", model="linear", folds=2)
    for where in ((), "stain=IHC"):
        with pytest.raises(WsiFeaturesError, match="trained on slides whose stain is H&E"):
            predict(tmp_path / "model/model.safetensors", out, tmp_path / "p", csv=csv, where=where)
    assert len(predict(tmp_path / "model", out, tmp_path / "p", csv=csv, pool="stain").predictions) == COUNT


@pytest.mark.parametrize(
    "title", ["alive", "isAlive", "survived", "event_free", "No recurrence", "vital_status", "lebt"]
)
def test_a_flag_under_a_title_that_does_not_name_the_event_is_refused(title):
    with pytest.raises(WsiFeaturesError, match=f"--event '?{title}=0"):
        events_of(title, ["0", "1"])


@pytest.mark.parametrize(
    ("title", "event", "other"),
    [
        ("alive", "Dead", "Alive"),
        ("OS_STATUS", "1:DECEASED", "0:LIVING"),
        ("DFS_STATUS", "1:Recurred/Progressed", "0:DiseaseFree"),
        ("PFS_STATUS", "1:PROGRESSION", "0:CENSORED"),
        ("censorship", "0", "1"),
        ("progression_free_survival_event", "1", "0"),
        ("Died", "yes", "no"),
    ],
)
def test_events_whose_meaning_is_plain(title, event, other):
    assert events_of(title, [event, other]) == {event: True, other: False}


@pytest.mark.parametrize(
    "pair",
    [
        "WITH TUMOR|TUMOR FREE",
        "Recurred|DiseaseFree",
        "responder|nonresponder",
        "methylated|unmethylated",
        "metastasis present|metastasis absent",
        "mutation|mutation not detected",
        "MSI-high|MSI-low",
        "abnormal|normal",
        "HER2+|HER2-",
    ],
)
def test_a_denied_finding_is_not_the_positive_class(pair):
    positive, negative = pair.split("|")
    assert finding_of(positive) > finding_of(negative)


@pytest.mark.parametrize(
    ("title", "values"),
    [("test", (False, True)), ("is_train", (1, 0)), ("part", (0, 1)), ("cohort", ("discovery", "validation"))],
)
def test_a_split_is_not_taken_for_two_folds(out, tmp_path, title, values):
    csv = listed(tmp_path, **{title: np.repeat(values, [16, 8])}, fold=NUMBERS // 12)
    with pytest.raises(WsiFeaturesError, match=f"--test-on {title}={values[1]}"):
        resolved(out, csv, label="y", fold_column=title)
    assert resolved(out, csv, label="y", test_on=f"{title}={values[1]}").is_scored.tolist() == list(NUMBERS >= 16)
    assert resolved(out, csv, label="y", fold_column="fold").is_cross_validated


@pytest.mark.parametrize("covariate", ["Survival, days", "months", "fate"])
def test_a_copy_of_the_outcome_is_no_covariate(out, tmp_path, covariate):
    days = 40 * NUMBERS + 7
    columns = {"Survival, days": days, "months": (days / 30).round(), "dead": ODD, "fate": np.array(["x", "z"])[ODD]}
    csv = listed(tmp_path, age=NUMBERS * 7 % 11, **columns)
    question = {"time": "Survival, days", "event": "dead"}
    with pytest.raises(WsiFeaturesError, match="cannot be a covariate"):
        resolved(out, csv, covariate=covariate, **question)
    assert resolved(out, csv, covariate="age", **question).covariate_values.shape == (COUNT, 1)


def test_dates_count_in_months_since_another(out, tmp_path):
    starts = pd.date_range("2019-01-05", periods=COUNT)
    ends = starts + pd.to_timedelta(100 + 31 * NUMBERS, "D")
    question = {"time": "last_seen", "event": "dead", "since": "surgery"}
    for form in ("%Y-%m-%d", "%d.%m.%Y", "%m/%d/%Y", "%d %b %Y"):
        csv = listed(tmp_path, surgery=starts.strftime(form), last_seen=ends.strftime(form), dead=ODD)
        np.testing.assert_allclose(resolved(out, csv, **question).target.values, (100 + 31 * NUMBERS) / 30.4375)

    with pytest.raises(WsiFeaturesError, match="--since"):
        resolved(out, csv, time="last_seen", event="dead")
    with pytest.raises(WsiFeaturesError, match="03/04/2019"):
        resolved(out, listed(tmp_path, surgery="03/04/2019", last_seen=ends, dead=ODD), **question)


def test_a_step_that_takes_most_of_one_class_is_refused(tmp_path):
    rows = np.random.default_rng(0).standard_normal((COUNT, 4, 8))
    # Of the class a, which has the even numbers, only the last two have features.
    kept = {SLIDES[number]: rows[number] for number in range(COUNT) if number % 2 or number > 18}
    forge_features(tmp_path / "out", "resnet18", kept)
    with pytest.raises(WsiFeaturesError, match="10 of 12 patients of the class a are left out, and 0 of the 12"):
        resolved(tmp_path / "out", listed(tmp_path), label="y", folds=2)


def test_a_relabelling_that_names_no_class_is_refused(out, tmp_path):
    with pytest.raises(WsiFeaturesError, match="names no class of y"):
        resolved(out, listed(tmp_path), label="y", relabel="c=b")
