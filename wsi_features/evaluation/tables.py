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
        row = _named(model) | {"metric": name + suffix, **score.estimate(name)._asdict()}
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
        return [[item.case_id, item.slide_id, f"It is {item.reason}."] for item in result.scored.unscored]
    cases = result.study.cases
    return [[cases.patient_of[item.slide_id], item.slide_id, item.reason] for item in cases.all_left_out]


def write_predictions(path: Path, table: pd.DataFrame) -> None:
    """Write the numbers with all their digits, so that the file gives the same metrics as the table."""
    whole = table.astype({title: "Int64" for title in ("event", "repeat") if title in table})
    cells = whole.astype(object).where(whole.notna(), "")
    write_table(path, list(table.columns), ([str(cell) for cell in row] for row in cells.to_numpy().tolist()))


def _named(model: ModelResult) -> Row:
    return {"encoder": model.encoder, "model": model.model}


def _confusion(target: Target, model: ModelResult) -> Row:
    found = curves.confusion(target, model)
    return {"counts": found.counts.tolist(), "repeats": found.repeats, "thresholds": found.thresholds}


def _value_of(group: Subgroup) -> Row:
    if group.estimate:
        return group.estimate._asdict()
    return {"value": None, "low": None, "high": None, "reason": group.reason}


def checks(result: Evaluation) -> Row:
    metric = {"metric": result.main}
    scored = [model for model in result.models if result.metrics[model]]
    return {
        "flow": dict(result.flow.steps()),
        **learning_curve_checks(result.learning_curves),
        "slides_left_out_of_kept_patients": result.study.cases.slides_lost() if result.study else {},
        "differences": [
            {"first": first.name, "second": second.name, **metric, **found._asdict()}
            for first, second, found in result.differences
        ],
        "fall_at_new_sites": [
            _named(model) | {"column": result.held_out_site, **metric, **found._asdict()}
            for model, found in result.falls.items()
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
            _named(model)
            | {"column": title, "group": group.name, "patients": group.patients, "patients_in_group": group.in_group}
            | metric
            | ({"events": group.events} if result.target.is_binary or result.target.task == "survival" else {})
            | _value_of(group)
            | ({"new_sites": _value_of(group.new_sites)} if group.new_sites else {})
            for (model, title), groups in result.subgroups.items()
            for group in groups
        ],
        "confusion": [
            _named(model) | {"classes": result.target.classes} | _confusion(result.target, model)
            for model in scored
            if result.target.classes
        ],
        "misses": [
            _named(model) | {"case": miss.name, "truth": miss.truth, "answer": miss.answer}
            for model in scored
            for miss in curves.misses(result.scored, model)
        ],
        "horizon": result.horizon and horizon_checks(result.horizon, result.models),
        "risk_groups": [
            _named(model)
            | {"log_rank_p": found.log_rank_p, "is_widened": found.is_widened, "variance_factor": found.variance_factor}
            | {"hazard_ratio": found.hazard_ratio and found.hazard_ratio._asdict()}
            for model, found in result.risk_groups.items()
        ],
    }
