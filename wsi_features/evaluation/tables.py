"""An evaluation as the tables that a result's folder holds."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from wsi_features.evaluation import curves
from wsi_features.evaluation.effects import write_effects
from wsi_features.evaluation.horizon import horizon_checks
from wsi_features.evaluation.judging import Evaluation, Subgroup
from wsi_features.evaluation.learning_curve import learning_curve_checks
from wsi_features.evaluation.referral import call_metrics
from wsi_features.evaluation.scored import ModelResult
from wsi_features.evaluation.statistics.intervals import Score
from wsi_features.evaluation.statistics.survival import GroupComparison
from wsi_features.store.files import write_json
from wsi_features.store.spreadsheet import write_table
from wsi_features.training.model_folder import TABLE_ONE_TITLES
from wsi_features.training.targets import Target

Row = dict[str, Any]


def metric_rows(result: Evaluation) -> list[Row]:
    rows = []
    for model in result.scored.models:
        rows += _metric_rows(result, model, result.scores[model], "")
        if model.new_sites:
            rows += _metric_rows(result, model.new_sites, result.new_site_scores[model], "_new_sites")
    return rows + call_metrics(result.calls, result.target.positive)


def _metric_rows(result: Evaluation, model: ModelResult, scores: Mapping[str, Score], suffix: str) -> list[Row]:
    target = result.target
    rows = []
    for name, score in scores.items():
        row = _model_cells(model) | {"metric": name + suffix, **score.estimate(name)._asdict()}
        if target.is_binary:
            row["positive"] = target.classes[target.positive]
        if name.endswith("_at_horizon"):
            row["horizon"] = result.scored.horizon
        if name in ("sensitivity", "specificity") and model.used_thresholds:
            row["threshold"] = float(pd.Series(model.thresholds.ravel()).mean())
            row["thresholds"] = model.used_thresholds
        rows.append(row | {"folds": score.folds})
    return rows


def write_tables(result: Evaluation, warnings: Sequence[str]) -> None:
    root = result.folder.root
    write_predictions(root / "predictions.csv", result.table)
    write_table(root / "left_out.csv", ["case_id", "slide_id", "reason"], left_out_rows(result))
    write_effects(result.folder, result.effects)
    described = [[row.characteristic, row.level, *row.cells] for row in result.table_one.rows]
    write_table(result.folder.table_one, [*TABLE_ONE_TITLES, *result.table_one.columns], described)
    write_json(root / "checks.json", checks(result) | {"warnings": warnings}, result.folder.work)
    write_json(root / "metrics.json", metric_rows(result), result.folder.work)


def left_out_rows(result: Evaluation) -> list[list[str]]:
    if not result.study:
        return [[case.case_id, case.slide_id, f"It is {case.reason}."] for case in result.scored.unscored]
    cases = result.study.cases
    return [[cases.patient_of[slide.slide_id], slide.slide_id, slide.reason] for slide in cases.all_left_out]


def write_predictions(path: Path, table: pd.DataFrame) -> None:
    """Write the numbers with all their digits, so that the file gives the same metrics as the table."""
    with_integers = table.astype({title: "Int64" for title in ("event", "repeat") if title in table})
    cells = with_integers.astype(object).where(with_integers.notna(), "")
    rows = ([str(cell) for cell in row] for row in cells.to_numpy().tolist())
    write_table(path, list(table.columns), rows)


def _model_cells(model: ModelResult) -> Row:
    return {"encoder": model.encoder, "model": model.model}


def _confusion_row(target: Target, model: ModelResult) -> Row:
    confusion = curves.confusion(target, model)
    return {
        **_model_cells(model),
        "classes": target.classes,
        "counts": confusion.counts.tolist(),
        "repeats": confusion.repeats,
        "thresholds": confusion.thresholds,
    }


def _value_of(group: Subgroup) -> Row:
    if group.estimate:
        return group.estimate._asdict()
    return {"value": None, "low": None, "high": None, "reason": group.reason}


def _subgroup_rows(result: Evaluation) -> list[Row]:
    has_events = result.target.is_binary or result.target.task == "survival"
    rows = []
    for (model, title), groups in result.subgroups.items():
        for group in groups:
            row = {
                **_model_cells(model),
                "column": title,
                "group": group.name,
                "patients": group.patients,
                "patients_in_group": group.in_group,
                "metric": result.main,
            }
            if has_events:
                row["events"] = group.events
            row |= _value_of(group)
            if group.new_sites:
                row["new_sites"] = _value_of(group.new_sites)
            rows.append(row)
    return rows


def _risk_group_row(model: ModelResult, comparison: GroupComparison) -> Row:
    return {
        **_model_cells(model),
        "log_rank_p": comparison.log_rank_p,
        "is_widened": comparison.is_widened,
        "variance_factor": comparison.variance_factor,
        "hazard_ratio": comparison.hazard_ratio._asdict() if comparison.hazard_ratio else None,
    }


def checks(result: Evaluation) -> Row:
    """Give the content of checks.json, but for the warnings."""
    scored = [model for model in result.models if result.metrics[model]]
    return {
        "flow": dict(result.flow.steps()),
        **learning_curve_checks(result.learning_curves),
        "slides_left_out_of_kept_patients": result.study.cases.slides_lost() if result.study else {},
        "differences": [
            {"first": first.name, "second": second.name, "metric": result.main, **difference._asdict()}
            for first, second, difference in result.differences
        ],
        "fall_at_new_sites": [
            {**_model_cells(model), "column": result.held_out_site, "metric": result.main, **fall._asdict()}
            for model, fall in result.falls.items()
        ],
        "site_alone": [
            {"column": title, "metric": result.main, **estimate._asdict()}
            for title, estimate in result.site_scores.items()
        ],
        "site_in_features": [
            {"encoder": encoder, "column": title, **recognition._asdict()}
            for (encoder, title), recognition in result.recognition.items()
        ],
        "robustness_index": [
            {"encoder": encoder, "column": title, "value": value}
            for (encoder, title), value in result.robustness.items()
        ],
        "subgroups": _subgroup_rows(result),
        "confusion": [_confusion_row(result.target, model) for model in scored] if result.target.classes else [],
        "misses": [
            {**_model_cells(model), "case": miss.name, "truth": miss.truth, "answer": miss.answer}
            for model in scored
            for miss in curves.misses(result.scored, model)
        ],
        "horizon": horizon_checks(result.horizon, result.models) if result.horizon else None,
        "risk_groups": [_risk_group_row(model, comparison) for model, comparison in result.risk_groups.items()],
    }
