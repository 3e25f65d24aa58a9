"""The numbers of a result, recomputed from its predictions.csv by the manual's rules, without our code."""

import json

import numpy as np
import pandas as pd
import pytest
from lifelines import CoxPHFitter
from lifelines.statistics import logrank_test
from lifelines.utils.concordance import _concordance_summary_statistics
from scipy.stats import chi2
from sklearn import metrics


def read(folder):
    table = pd.read_csv(folder / "predictions.csv", dtype={"case_id": str}, float_precision="round_trip")
    table = table.replace(r"^'(?=[-+])", "", regex=True)  # the apostrophe keeps a spreadsheet from running a cell
    return table.assign(fold=table.fold.fillna(0), repeat=table.get("repeat", 0))


def classes_of(rows):
    return [title[2:] for title in rows if title.startswith("p_")]


def weighted(rows, value_and_weight):
    """Average a value over the folds that have one."""
    by_fold = [value_and_weight(fold) for _, fold in rows.groupby(["repeat", "fold"])]
    scored = [pair for pair in by_fold if pair]
    if not scored:
        return None
    values, weights = zip(*scored, strict=True)
    return np.average(values, weights=weights)


def ranking(rows, score, weight):
    def of_class(name):
        def of_fold(fold):
            is_member = fold.label == name
            if is_member.nunique() == 2:
                return score(is_member, fold[f"p_{name}"]), weight(is_member.sum(), (~is_member).sum())
            return None

        return weighted(rows, of_fold)

    classes = [rows.positive.iloc[0]] if "positive" in rows else classes_of(rows)
    values = [of_class(name) for name in classes]
    values = [value for value in values if value is not None]
    return np.mean(values) if values else None


def concordance(fold):
    right, tied, pairs = _concordance_summary_statistics(fold.label.values, -fold.prediction.values, fold.event.values)
    return ((right + tied / 2) / pairs, pairs) if pairs else None


def correlation(fold):
    if min(fold.label.nunique(), fold.prediction.nunique()) < 2:
        return None
    return np.corrcoef(fold.label, fold.prediction)[0, 1], len(fold)


def main_metric(rows):
    if classes_of(rows):
        return ranking(rows, metrics.roc_auc_score, lambda members, others: members * others)
    return weighted(rows, concordance) if "event" in rows else metrics.r2_score(rows.label, rows.prediction)


def all_metrics(rows):
    classes = classes_of(rows)
    if "event" in rows:
        return {"c_index": main_metric(rows)}
    if not classes:
        error = metrics.mean_absolute_error(rows.label, rows.prediction)
        return {"r2": main_metric(rows), "correlation": weighted(rows, correlation), "mae": error}
    judged = [rows.positive.iloc[0]] if len(classes) == 2 else classes
    values = {
        "auroc": main_metric(rows),
        "average_precision": ranking(rows, metrics.average_precision_score, lambda members, _: members),
        "balanced_accuracy": metrics.balanced_accuracy_score(rows.label, rows.prediction),
        "accuracy": metrics.accuracy_score(rows.label, rows.prediction),
        "brier": sum(metrics.brier_score_loss(rows.label == name, rows[f"p_{name}"]) for name in judged),
    }
    if len(classes) == 2:
        is_called = rows.prediction == judged[0]
        assert is_called.equals(rows[f"p_{judged[0]}"] >= rows.threshold)
        values["sensitivity"] = metrics.recall_score(rows.label == judged[0], is_called)
        values["specificity"] = metrics.recall_score(rows.label != judged[0], ~is_called)
    elif rows.ordered.all():
        values["weighted_kappa"] = metrics.cohen_kappa_score(
            rows.label, rows.prediction, labels=classes, weights="quadratic"
        )
    return values


def at_new_sites(rows):
    titles = {title: title.removeprefix("new_sites_") for title in rows if title.startswith("new_sites_")}
    return rows.drop(columns=list(titles.values())).rename(columns=titles)


def assert_recomputed(folder):
    table = read(folder)
    checks = json.loads((folder / "checks.json").read_text())
    stored = json.loads((folder / "metrics.json").read_text())
    models = dict(list(table.groupby(["encoder", "model"])))
    main_values = {}
    wanted = {}
    for (encoder, model), rows in models.items():
        values = all_metrics(rows)
        if "new_sites_fold" in rows:
            values |= {f"{name}_new_sites": value for name, value in all_metrics(at_new_sites(rows)).items()}
        wanted |= {(encoder, model, name): value for name, value in values.items() if value is not None}
        main_values[model] = main_metric(rows)
        main_values[f"{encoder}, {model}"] = main_values[model]

    assert {(row["encoder"], row["model"], row["metric"]): row["value"] for row in stored} == close(wanted)
    assert all(row["low"] <= row["value"] <= row["high"] for row in stored)
    assert checks["flow"]["scored"] == table.case_id.nunique()
    assert len(checks["differences"]) == len(models) * (len(models) - 1) // 2
    for row in checks["differences"]:
        assert row["value"] == close(main_values[row["first"]] - main_values[row["second"]])
    assert len(checks["fall_at_new_sites"]) == (len(models) if "new_sites_fold" in table else 0)

    assertions = {"fall_at_new_sites": _fall, "subgroups": _subgroup, "confusion": _confusion, "risk_groups": _risks}
    for part, assertion in assertions.items():
        for row in checks[part]:
            assertion(row, models[row["encoder"], row["model"]])
    return checks


def close(value, tolerance=1e-5):
    return pytest.approx(value, abs=tolerance, rel=tolerance)


def _fall(row, rows):
    assert row["value"] == close(main_metric(rows) - main_metric(at_new_sites(rows)))


def _subgroup(row, rows):
    title = f"subgroup:{row['column']}"
    if title not in rows:
        title = f"site:{row['column']}"
    rows = rows[rows[title] == row["group"]]
    assert row["patients_in_group"] == rows.case_id.nunique()
    if row["value"] is None:
        is_alike = not rows.event.any() if "event" in rows else rows.label.nunique() == 1
        assert is_alike or row["reason"] == "too few patients"
        return
    assert row["value"] == close(main_metric(rows))
    if classes_of(rows):
        rows = rows[rows.groupby(["repeat", "fold"]).label.transform("nunique") > 1]
    elif "event" in rows:
        rows = rows.groupby(["repeat", "fold"]).filter(lambda fold: bool(concordance(fold)))
    assert row["patients"] == rows.case_id.nunique()


def _confusion(row, rows):
    assert row["counts"] == metrics.confusion_matrix(rows.label, rows.prediction, labels=row["classes"]).tolist()
    assert row["thresholds"] == sorted(set(rows.get("threshold", [])))


def _risks(row, rows):
    patients = rows.assign(excess=rows.prediction - rows.threshold).groupby("case_id")[["label", "event", "excess"]]
    patients = patients.agg({"label": "first", "event": "first", "excess": "mean"})
    patients["excess"] = patients.excess > 0
    high = patients[patients.excess]
    low = patients[~patients.excess]
    factor = 1.8 if rows.fold.nunique() > 1 else 1  # by which a cross-validation's variance is widened
    assert row["is_widened"] == (factor > 1)

    statistic = logrank_test(high.label, low.label, high.event, low.event).test_statistic
    assert row["log_rank_p"] == pytest.approx(chi2.sf(statistic / factor, 1))

    cox = CoxPHFitter().fit(patients, "label", "event", fit_options={"precision": 1e-10, "r_precision": 1e-13})
    half_width = 1.96 * factor**0.5 * cox.standard_errors_.iloc[0]
    ratios = np.exp(cox.params_.iloc[0] + half_width * np.array([0, -1, 1]))
    assert list(row["hazard_ratio"].values()) == close(ratios.tolist(), 1e-3)
