"""Table 1, the flow of patients and subgroups, against counts made with pandas and lifelines."""

import json
import re
import tomllib

import numpy as np
import pandas as pd
import pytest
from lifelines import KaplanMeierFitter

from benchmarks.real_cohorts import write_bags
from wsi_features import WsiFeaturesError, evaluate, predict, train
from wsi_features.api.training import why_training_outdated
from wsi_features.base.errors import RunError
from wsi_features.base.options.reading import Reading
from wsi_features.evaluation.judging import Evaluation
from wsi_features.pages.results.flow_figure import flow_figure
from wsi_features.pages.results.forest import forest
from wsi_features.tables.groups import in_order, require_describable
from wsi_features.tools.forget.running import forget

COUNT = 60
QUICK = {"model": "linear", "folds": 2}


@pytest.fixture(scope="module")
def listed():
    random = np.random.default_rng(0)
    names = [f"p{number:02}" for number in range(COUNT)]
    table = pd.DataFrame({"slide_id": names, "case_id": names, "y": ["no", "yes"] * (COUNT // 2)})
    table["age"] = random.integers(40, 85, COUNT).astype(float)
    table.loc[[3, 4, 50], "age"] = np.nan
    table["er"] = random.choice(["+", "-"], COUNT)
    table["therapy"] = random.choice(["None", "chemo", "not reported"], COUNT)
    table["cohort"] = ["old"] * 40 + ["new"] * 20
    table["months"] = random.exponential(40, COUNT).round(1) + 1
    table["dead"] = (random.random(COUNT) < 0.5).astype(int)
    table["surname"] = [f"Name{number}" for number in range(COUNT)]
    return table


@pytest.fixture(scope="module")
def bags(tmp_path_factory, listed):
    random = np.random.default_rng(1)
    shifts = dict(zip(listed.slide_id, listed.y == "yes", strict=True))
    features = {name: random.standard_normal((3, 4), np.float32) + shift for name, shift in shifts.items()}
    return write_bags(tmp_path_factory.mktemp("table_one") / "bags", features)


def table_in(folder):
    table = pd.read_csv(folder / "table1.csv", dtype=str, keep_default_na=False)
    return table.set_index(["characteristic", "level"]).sort_index()


def numbers(cell):
    return [float(number) for number in re.findall(r"[\d.]+", cell)]


def texts(figure):
    return [text.get_text() for text in [*figure.texts, *figure.axes[0].texts]]


@pytest.mark.slow
def test_a_fixed_split_is_described_by_training_and_test(bags, listed, tmp_path):
    options = {"time": "months", "event": "dead", "test_on": "cohort=new", "where": "age>42", "model": "linear"}
    train(bags, to=tmp_path / "m", csv=listed, covariate="age", describe="therapy", subgroup="age >= 65", **options)

    table = table_in(tmp_path / "m")
    kept = listed[listed.age > 42]
    parts = {"all": kept, "training": kept[kept.cohort == "old"], "test": kept[kept.cohort == "new"]}
    assert list(table) == list(parts)
    for title, part in parts.items():
        cells = table[title]
        known = part.therapy[part.therapy != "not reported"]
        follow_up = KaplanMeierFitter().fit(part.months, 1 - part.dead).median_survival_time_
        assert cells["Patients", "n"] == str(len(part))
        assert numbers(cells["Outcome", "event"])[0] == part.dead.sum()
        assert numbers(cells["Follow-up, months"].item()) == pytest.approx([follow_up], rel=0.005)
        quartiles = part.age.quantile([0.5, 0.25, 0.75]).tolist()
        assert numbers(cells["age", "median (quartiles)"]) == pytest.approx(quartiles, rel=0.005)
        assert cells["therapy", "None"] == f"{(known == 'None').sum()} ({(known == 'None').mean():.1%})"
        assert cells["therapy", "missing"] == str(len(part) - len(known))
        assert numbers(cells["age>=65", "age<65"])[0] == (part.age < 65).sum()

    flow = (tmp_path / "m/figures/flow.svg").read_text()
    counts = {"out": COUNT - len(kept), "Training": len(parts["training"]), "Test": len(parts["test"])}
    assert all(f"{words} (n = {count})" in flow for words, count in counts.items())
    assert list(tmp_path.glob("m/figures/*forest.svg"))
    assert "Name7" not in (tmp_path / "m/results.html").read_text()


def test_subgroups_are_counted_and_kept_by_later_commands(bags, listed, tmp_path, without_figures):
    to = tmp_path / "m"
    train(bags, "y", to, csv=listed, subgroup=["age>=65", "er"], **QUICK)
    folds = {path: path.stat().st_mtime_ns for path in to.glob("models/**/fold_*")}

    train(bags, "y", to, csv=listed, subgroup="Age >= 65", describe="age", **QUICK)
    assert folds == {path: path.stat().st_mtime_ns for path in folds}
    options = {"label": "y", "csv": listed, "subgroup": ["age>=65", "er"], **QUICK}
    assert why_training_outdated(bags, to, options | {"describe": "age"}) is None
    assert why_training_outdated(bags, to, options)

    groups = json.loads((to / "checks.json").read_text())["subgroups"]
    members = {"age<65": listed.age < 65, "age>=65": listed.age >= 65, "unknown": listed.age.isna()}
    members |= {sign: listed.er == sign for sign in "+-"}
    expected = [(name, held.sum(), (listed.y[held] == "yes").sum()) for name, held in members.items()]
    assert [(group["group"], group["patients_in_group"], group["events"]) for group in groups] == expected
    assert table_in(to).loc["age", "missing"].to_dict() == {"all": "3", "y: no": "2", "y: yes": "1"}

    evaluate(to, tmp_path / "again")
    assert (tmp_path / "again/table1.csv").read_text() == re.sub(r"\by\b", "label", (to / "table1.csv").read_text())
    cut = evaluate(to, tmp_path / "cut", subgroup="age>50").predictions
    assert (cut["subgroup:age>50"] == "age>50").sum() == (listed.age > 50).sum()


def test_a_prediction_describes_its_earlier_answers_too(bags, listed, tmp_path, without_figures):
    train(bags, "y", tmp_path / "m", csv=listed[:40], **QUICK)
    for part in (listed[35:50], listed[50:]):
        predict(tmp_path / "m", bags, tmp_path / "p", csv=part, describe="age")

    cells = table_in(tmp_path / "p")["all"]
    assert cells["Patients", "n"] == "20"  # the first five were trained on
    assert cells["age", "missing"] == "1"
    assert numbers(cells["age", "median (quartiles)"])[0] == listed.age[40:].median()

    predict(tmp_path / "m", bags, tmp_path / "q", csv=listed[40:].drop(columns="y"), describe="age")
    assert table_in(tmp_path / "q").to_dict()["all"].items() <= cells.to_dict().items()


def test_her_own_table_is_never_replaced_and_ours_is_forgotten(bags, listed, tmp_path, without_figures):
    listed.to_csv(tmp_path / "list.csv", index=False)
    to = tmp_path / "m"
    options = {"csv": tmp_path / "list.csv", **QUICK}
    train(bags, "y", to, describe="age", **options)
    assert tomllib.loads((to / "study.toml").read_text())["train"]["describe"] == "age"

    ours = (to / "table1.csv").read_text()
    (to / "table1.csv").write_text("mine\n")
    with pytest.raises(WsiFeaturesError, match=r"table1\.csv is not as"):
        train(bags, "y", to, overwrite=True, **options)
    assert (to / "table1.csv").read_text() == "mine\n"

    (to / "table1.csv").write_text(ours)
    forget(to, ["p07"], Reading(), lambda _: None)
    assert not (to / "table1.csv").exists()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"describe": "surname"}, "60 different words"),
        ({"describe": "weight"}, "column '?weight"),
        ({"subgroup": "weight>80"}, "column '?weight"),
        ({"subgroup": "cohort>2"}, "needs numbers"),
        ({"subgroup": "cohort=nwe"}, "'nwe'"),
    ],
)
def test_a_wrong_column_is_refused_before_any_work(bags, listed, tmp_path, options, cause):
    with pytest.raises(WsiFeaturesError, match=cause):
        train(bags, "y", tmp_path / "m", csv=listed, **options)
    with pytest.raises(WsiFeaturesError, match=cause):
        evaluate(listed.assign(label=listed.y, p_yes=0.5), tmp_path / "m", **options)
    assert not list(tmp_path.glob("m/*.*v"))


def test_evaluate_splits_many_numbers_at_the_median(listed, tmp_path, without_figures):
    table = evaluate(listed.assign(label=listed.y, p_yes=0.5), tmp_path, subgroup="age").predictions

    middle = listed.age.median()
    expected = {f"up to {middle:g}": (listed.age <= middle).sum(), f"over {middle:g}": (listed.age > middle).sum()}
    assert table["subgroup:age"].value_counts().to_dict() == expected


def test_a_patient_with_several_slides_counts_once(tmp_path, without_figures):
    table = pd.DataFrame({"case_id": list("aaabcd"), "slide_id": list("123456"), "label": list("xxxxyy")})
    table = table.assign(p_y=[0.1, 0.2, 0.3, 0.6, 0.5, 0.9], age=[90, 90, 90, 50, 60, 71])
    evaluate(table, tmp_path / "same", describe="age")
    assert numbers(table_in(tmp_path / "same")["all"]["age", "median (quartiles)"])[0] == 65.5

    evaluate(table.assign(label=list("xyxxyy")), tmp_path / "differing")
    cells = table_in(tmp_path / "differing")["label: y"]
    assert cells["Patients", "n"] == "3"
    assert cells["Slides, which are counted below", "n"] == "3"


def test_the_figures_show_the_counts(listed, tmp_path, without_figures):
    answers = listed.assign(label=listed.y.mask(listed.index < 4), p_yes=np.linspace(0, 1, COUNT))
    table = evaluate(answers, tmp_path, subgroup=["cohort", "surname"]).predictions
    result = Evaluation(table.assign(fold=""), tmp_path, print)

    shown = texts(flow_figure(result))
    assert {"Left out (n = 4)", "4 without a label", "Scored (n = 56)", "yes: 28"} <= set(shown)

    shown = texts(forest(result, result.models[0]))
    for name, counts in {"All patients": ["56", "28"], "old": ["36", "18"], "56 other groups": ["56", "28"]}.items():
        start = shown.index(name) + 1
        assert shown[start : start + 2] == counts


def test_groups_are_in_a_readers_order():
    assert in_order(["unknown", "x10", "x9", "0.5", "0.25"]) == ["0.25", "0.5", "x9", "x10", "unknown"]
    assert in_order(["over 60", "up to 60"]) == ["up to 60", "over 60"]


@pytest.mark.parametrize(("title", "cells"), [("surname", ["Abel", "Berg", "Cruz"]), ("MRN", ["4711", "4712", "4790"])])
def test_a_few_patients_names_and_numbers_are_not_described(title, cells):
    with pytest.raises(RunError, match="seems to identify each patient"):
        require_describable(title, dict(zip("abc", cells, strict=True)))
