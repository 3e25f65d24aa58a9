"""One evaluation: every number follows from the table, whoever wrote it."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import auc

import wsi_features
from benchmarks.real_cohorts import write_bags
from tests.training.cohorts import judged
from tests.training.recomputing import assert_recomputed
from wsi_features.base.errors import RunError
from wsi_features.cli.main import main
from wsi_features.evaluation import curves
from wsi_features.evaluation.tables import metric_rows, write_tables

pytestmark = pytest.mark.filterwarnings("ignore:Starting with pandas version")  # inside lifelines
CLASSES = {"two": ["normal", "tumour"], "three": ["CIN", "GS", "MSI"], "grades": ["G1", "G2", "G3"]}
KINDS = [*CLASSES, "number", "survival"]


def made_up(kind, random, count=70):
    """Draw a table with random options: repeats, unequal folds, slides, sites held out, and several models."""
    hidden = random.standard_normal(count)
    cases = pd.DataFrame({"case_id": [f"{number:03}" for number in range(count)]})
    if kind in CLASSES:
        cuts = [0.3, 0.9][: len(CLASSES[kind]) - 1]
        cases["label"] = np.array(CLASSES[kind])[np.digitize(hidden, cuts)]
    elif kind == "number":
        cases["label"] = hidden
    else:
        cases["label"] = np.ceil(4 * random.exponential(np.exp(-hidden)))
        cases["event"] = (random.random(count) < 0.7).astype(int)
    cases["site:centre"] = random.choice(list("ABC"), count, p=[0.6, 0.33, 0.07])
    cases["subgroup:sex"] = random.choice(["f", "m"], count, p=[0.8, 0.2])

    shares = [[1], [0.25] * 4, [0.6, 0.02, 0.3, 0.08]][random.integers(3)]
    has_new_sites, has_slides = random.random(2) < [0.5, 0.25]
    second_slides = 10 if has_slides else 0
    slides = np.append(np.arange(count), np.arange(second_slides))
    parts = []
    for model in ["a", "b"][: random.integers(1, 3)]:
        for repeat in range(random.integers(1, 3)):
            folds = random.choice(len(shares), count, p=shares)[slides]
            part = cases.iloc[slides].assign(encoder="e", model=model, repeat=repeat, fold=folds)
            part = part.assign(**_answers(kind, hidden[slides], folds, random))
            if has_slides:
                part["slide_id"] = [f"s{number}" for number in range(len(slides))]
            if has_new_sites:
                answers = _answers(kind, hidden[slides] / 3, folds, random) | {"fold": part["site:centre"]}
                part = part.assign(**{f"new_sites_{title}": values for title, values in answers.items()})
            parts.append(part)
    return pd.concat(parts, ignore_index=True)


def _answers(kind, hidden, folds, random):
    scores = (hidden + random.standard_normal(len(hidden))).round(1)  # with ties
    if kind == "number":
        return {"prediction": scores}
    if kind == "survival":
        return {"prediction": scores, "threshold": folds / 10 + 0.013}
    odds = np.exp(scores[:, None] * np.arange(len(CLASSES[kind])))
    answers = {f"p_{name}": column for name, column in zip(CLASSES[kind], odds.T / odds.sum(axis=1), strict=True)}
    if kind == "two":
        answers["threshold"] = 0.4 + folds / 20
    return answers


@pytest.mark.parametrize("seed", range(5))
def test_every_number_is_recomputed_from_a_made_up_table(seed, tmp_path):
    result = judged(made_up(KINDS[seed % len(KINDS)], np.random.default_rng(seed)), root=tmp_path)
    write_tables(result, [])
    assert assert_recomputed(tmp_path)["subgroups"]

    shuffled = result.table.sample(frac=1, random_state=0).sort_values("model", kind="stable")
    assert metric_rows(judged(shuffled)) == metric_rows(result)

    if result.target.classes:
        for model in result.models:
            areas = [auc(*roc.mean) for roc in curves.roc_curves(result.target, model).values()]
            assert np.mean(areas) == pytest.approx(result.metrics[model]["auroc"].value, abs=1e-6)


@pytest.mark.parametrize(
    "options",
    [
        {"label": "receptor", "positive": "-", "repeats": 2, "seed": 3, "subgroup": "sex"},
        {"time": "years", "event": "dead", "hold_out_by": "site"},
    ],
)
def test_evaluating_our_own_table_gives_the_trainings_numbers(options, tmp_path):
    random = np.random.default_rng(0)
    hidden = random.standard_normal(60)
    names = [f"p{number}" for number in range(60)]
    bags = {name: random.standard_normal((3, 4), np.float32) + value for name, value in zip(names, hidden, strict=True)}
    listed = pd.DataFrame({"slide_id": names, "case_id": names, "receptor": np.where(hidden > 0, "+", "-")})
    listed["years"] = np.ceil(3 * random.exponential(np.exp(-hidden)))
    listed["dead"] = (random.random(60) < 0.7).astype(int)
    listed["sex"] = random.choice(["f", "m"], 60)
    listed["site"] = np.where(hidden + random.standard_normal(60) / 2 > 0, "A", "B") + random.choice(["1", "2"], 60)

    ours = tmp_path / "model"
    wsi_features.train(write_bags(tmp_path / "bags", bags), to=ours, csv=listed, model="linear", folds=3, **options)
    checks = assert_recomputed(ours)
    assert checks["fall_at_new_sites" if "label" in options else "risk_groups"]

    result = judged(ours / "predictions.csv", root=tmp_path / "again")
    write_tables(result, [])
    assert (tmp_path / "again/metrics.json").read_text() == (ours / "metrics.json").read_text()
    again = json.loads((tmp_path / "again/checks.json").read_text())
    for part in ("site_alone", "subgroups", "fall_at_new_sites", "risk_groups", "misses", "confusion"):
        assert again[part] == checks[part]


@pytest.fixture
def minimal():
    """A user's table with the fewest columns that can be evaluated."""
    random = np.random.default_rng(0)
    is_tumour = np.arange(40) % 2 == 0
    chances = (0.3 * is_tumour + 0.7 * random.random(40)).round(3)
    ids = [f"{number:03}" for number in range(40)]
    return pd.DataFrame({"case_id": ids, "label": np.where(is_tumour, "tumour", "normal"), "p_tumour": chances})


def test_a_minimal_table_is_a_command_and_a_step_of_a_study(minimal, tmp_path, capsys):
    minimal.to_csv(tmp_path / "net.csv", sep=";", decimal=",", index=False)
    assert main(["evaluate", str(tmp_path / "net.csv"), "--to", str(tmp_path / "scores")]) == 0
    assert "40 scored" in capsys.readouterr().out
    assert_recomputed(tmp_path / "scores")
    assert (tmp_path / "scores/results.html").exists()

    study = tmp_path / "study.toml"
    study.write_text('[evaluate]\ntables = ["net.csv"]\nto = "scores"\n')
    assert wsi_features.run(study)[0].state == "current"

    minimal[2:].to_csv(tmp_path / "net.csv", index=False)
    assert wsi_features.run(study)[0].state == "done"
    assert assert_recomputed(tmp_path / "scores")["flow"]["scored"] == 38

    for table, to in ((minimal, tmp_path), (tmp_path / "scores", tmp_path / "scores")):
        with pytest.raises(RunError, match="holds"):
            wsi_features.evaluate(table, to)


def test_tables_are_paired_by_patient_and_what_differs_is_said(minimal):
    other = minimal[3:].assign(case_id=range(3, 40), label=minimal.label.str.upper(), fold=np.arange(37) // 10)[::-1]
    warnings = []
    result = judged(minimal, other, warnings=warnings)
    assert [case.case_id for case in result.scored.unscored] == ["000", "001", "002"]
    assert "3 case(s) are left out" in warnings[0]
    assert "folds of table 1 are not" in warnings[1]

    assert judged(minimal, minimal[::-1]).differences[0][2] == (0, 0, 0)
    with pytest.raises(RunError, match="disagree on the label of 1 patient"):
        judged(minimal, minimal.assign(label=["normal", *minimal.label[1:]]))
    with pytest.raises(RunError, match="no patient in common"):
        judged(minimal, minimal.assign(case_id="x" + minimal.case_id))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda table: pd.concat([table, table[:1]]), "line 42 is a second row for 000"),
        (lambda table: pd.concat([table.assign(fold=0), table[:1].assign(fold=1)]), "000 lies in the folds 0, 1"),
        (lambda table: table.assign(p_tumour=table.p_tumour * 100), "is no probability"),
        (lambda table: table.assign(p_tumour=[None, *table.p_tumour[1:]]), "line 2, p_tumour is no probability"),
        (lambda table: table.assign(p_normal=table.p_tumour), "sum to"),
        (lambda table: table.assign(label=np.arange(40) % 2), "only tumour has a probability"),
        (lambda table: table.rename(columns={"p_tumour": "prediction"}), "label .tumour. is no number"),
        (lambda table: table[["case_id"]].assign(label=np.arange(40) % 2, prediction=0.3), "two values"),
        (lambda table: table.drop(columns="case_id"), "no column case_id"),
    ],
)
def test_a_table_that_could_be_misread_is_refused(minimal, change, message):
    with pytest.raises(RunError, match=message):
        judged(change(minimal))


def test_patients_who_were_fitted_to_are_never_scored(minimal):
    for columns in ({"fitted": np.arange(40) < 10}, {"split": ["train"] * 6 + ["val"] * 4 + ["test"] * 30}):
        result = judged(minimal.assign(**columns))
        assert result.scored.case_ids.tolist() == list(minimal.case_id[10:])
        assert not result.is_cross_validated


def test_the_other_positive_class_swaps_sensitivity_and_specificity(minimal):
    def metrics_with(positive):
        result = judged(minimal.assign(threshold=0.4), positive=positive)
        return {row["metric"]: row["value"] for row in metric_rows(result)}

    usual = metrics_with(None)
    swapped = metrics_with("normal")

    assert usual["sensitivity"] == pytest.approx(swapped["specificity"])
    assert usual["auroc"] == pytest.approx(swapped["auroc"])


def test_a_subgroup_says_why_it_has_no_value(minimal):
    minimal["fold"] = np.arange(40) // 8
    minimal["kind"] = "rest"
    minimal.loc[[0, 9, 16, 25, 32, 33], "kind"] = "scattered"
    minimal.loc[[2, 4, 10], "kind"] = "tumours"

    (groups,) = judged(minimal, subgroup=("kind",)).subgroups.values()

    assert [(group.patients, group.reason) for group in groups] == [
        (31, ""),
        (6, "too few patients"),
        (3, "one outcome"),
    ]


def test_a_tiny_fold_does_not_blow_r2_up():
    labels = np.append(np.arange(30.0), [5, 5 + 1e-9])
    table = pd.DataFrame({"case_id": range(32), "label": labels, "prediction": labels + 2, "fold": [0] * 30 + [1] * 2})
    row = metric_rows(judged(table))[0]
    assert 0.8 < row["low"] < row["value"] < 1
    assert min(row["folds"]) > 0.8


def test_balanced_accuracy_needs_two_classes_in_the_cohort_but_not_in_each_fold(tmp_path):
    table = pd.DataFrame({"case_id": list("abcdef"), "fold": [0, 0, 1, 1, 1, 1]})
    table["p_tumour"] = [0.9, 0.2, 0.8, 0.7, 0.1, 0.3]
    table["p_normal"] = 1 - table.p_tumour
    table["label"] = ["tumour"] * 4 + ["normal"] * 2

    metrics = wsi_features.evaluate(table, to=tmp_path / "both").metrics.set_index("metric").value
    assert metrics["balanced_accuracy"] == pytest.approx((3 / 4 + 1) / 2)
    assert "balanced_accuracy" not in set(wsi_features.evaluate(table[:4], to=tmp_path / "one").metrics.metric)
