"""An evaluation as the tables that a study's folder holds."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from wsi_features.evaluation.judging import Evaluation
from wsi_features.evaluation.statistics.intervals import NOT_TESTED
from wsi_features.store.files import write_json
from wsi_features.store.spreadsheet import write_table
from wsi_features.training.predictions import Predictions
from wsi_features.training.study import Study

Row = dict[str, Any]


def prediction_rows(predictions: Predictions) -> list[Row]:
    """Make a row for each tested bag, arm and repeat. A cell without a value is None."""
    study = predictions.study
    target, cases, rows = study.target, study.cases, []
    patients, places = cases.patients, {int(bag): place for place, bag in enumerate(study.labelled)}
    for arm in predictions.arms:
        calls, is_high_risk = arm.calls(target), arm.is_high_risk
        for repeat, bag in np.argwhere(study.fold_numbers != NOT_TESTED).tolist():
            values, place = arm.predictions[repeat, bag].tolist(), places.get(bag)
            row: Row = {"encoder": arm.encoder, "model": arm.model, "case_id": patients[bag]}
            row["fold"] = study.folds.assigned[repeat, bag].item() if study.folds else None
            if target.classes:
                row["label"] = None if place is None else target.classes[target.values[place]]
                row["prediction"] = target.classes[calls[repeat, bag]]
                row |= {f"p_{name}": value for name, value in zip(target.classes, values, strict=True)}
            else:
                row |= {"label": None if place is None else float(target.values[place]), "prediction": values[0]}
            if target.task == "survival":
                row["event"] = None if place is None else int(target.events[place])
                row["risk_group"] = "high" if is_high_risk[repeat, bag] else "low"
            if cases.per_slide:
                row["slide_id"] = cases.ids[bag]
            if len(arm.predictions) > 1:
                row["repeat"] = repeat
            if arm.distances is not None:
                row |= {"unlike_training": arm.is_unlike(bag), "distance": round(float(arm.distances[bag]), 3)}
            rows.append(row)
    return rows


def metric_rows(result: Evaluation) -> list[Row]:
    target, rows = result.study.target, []
    for arm in result.predictions.arms:
        for name, estimate in result.metrics[arm].items():
            row = {"encoder": arm.encoder, "model": arm.model, "metric": name, **estimate._asdict()}
            if target.is_binary:
                row["positive"] = target.classes[target.positive]
            if name in ("sensitivity", "specificity"):
                row["threshold"] = mean_threshold(result.study, arm.thresholds)
            rows.append(row | {"folds": result.scores[arm][name].folds})
    return rows


def mean_threshold(study: Study, thresholds: np.ndarray) -> float:
    return float(thresholds[study.fold_numbers != NOT_TESTED].mean())


def flow_of(study: Study) -> list[tuple[str, int]]:
    """Count the patients from those listed to those scored."""
    cases, patients = study.cases, study.cases.patients
    flow = [("listed", cases.listed), *((f"left out, {step}", count) for step, count in cases.flow().items())]
    if study.folds and study.folds.is_fixed:
        for role, words in (("train", "used for training"), ("val", "used for stopping and calibration")):
            if count := len(set(patients[study.folds.with_role(role)])):
                flow.append((words, count))
    if not study.folds:
        flow.append(("predicted", len(set(patients))))
    return [*flow, ("scored", len(set(patients[study.labelled[study.is_scored]])))]


def write_tables(result: Evaluation, warnings: Sequence[str]) -> None:
    study = result.study
    root, work, patient_of = study.folder.root, study.folder.work, study.cases.patient_of
    write_rows(root / "predictions.csv", prediction_rows(result.predictions))
    left_out = ([patient_of[item.slide_id], item.slide_id, item.reason] for item in study.cases.all_left_out)
    write_table(root / "left_out.csv", ["case_id", "slide_id", "reason"], left_out)
    write_json(root / "checks.json", _checks(result) | {"warnings": warnings}, work)
    write_json(root / "metrics.json", metric_rows(result), work)


def write_rows(path: Path, rows: Iterable[Row]) -> None:
    rows = list(rows)
    titles = list(dict.fromkeys(title for row in rows for title in row))
    write_table(path, titles, (["" if row.get(title) is None else str(row[title]) for title in titles] for row in rows))


def _checks(result: Evaluation) -> Row:
    metric, undefined = {"metric": result.main}, dict.fromkeys(("value", "low", "high"))
    return {
        "flow": dict(flow_of(result.study)),
        "slides_left_out_of_kept_patients": result.study.cases.slides_lost(),
        "differences": [
            {"first": first.name, "second": second.name, **metric, **found._asdict()}
            for first, second, found in result.differences
        ],
        "site_alone": [{"column": title, **metric, **found._asdict()} for title, found in result.site_scores.items()],
        "site_in_features": [
            {"encoder": encoder, "column": title, **found._asdict()}
            for (encoder, title), found in result.recognition.items()
        ],
        "robustness_index": [
            {"encoder": encoder, "column": title, "value": value}
            for (encoder, title), value in result.robustness.items()
        ],
        "subgroups": [
            {
                "encoder": arm.encoder,
                "model": arm.model,
                "column": title,
                "group": group.name,
                "patients": group.patients,
            }
            | metric
            | (group.estimate._asdict() if group.estimate else undefined)
            for (arm, title), groups in result.subgroups.items()
            for group in groups
        ],
        "risk_groups": [
            {"encoder": arm.encoder, "model": arm.model, "log_rank_p": found.log_rank_p}
            | {"hazard_ratio": found.hazard_ratio and found.hazard_ratio._asdict()}
            for arm, found in result.risk_groups.items()
        ],
    }
