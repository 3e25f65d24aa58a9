"""Making the predictions table of a training or a prediction. It holds all that the evaluation needs."""

from typing import Any

import numpy as np
import pandas as pd

from wsi_features.evaluation.covariate_columns import covariate_cells
from wsi_features.evaluation.scored import NEW_SITES
from wsi_features.tables.groups import UNKNOWN
from wsi_features.tables.time_units import unit_named_in
from wsi_features.training.baseline import event_chance
from wsi_features.training.folds import NOT_TESTED, Folds
from wsi_features.training.predictions import ModelPredictions, Predictions
from wsi_features.training.referral import REFER
from wsi_features.training.study import Study
from wsi_features.training.targets import Target

Row = dict[str, Any]


def prediction_table(predictions: Predictions) -> pd.DataFrame:
    return pd.DataFrame(prediction_rows(predictions))


def without_idle_sites(table: pd.DataFrame) -> pd.DataFrame:
    """Drop the columns of sites that do not vary, and the barcode's site if another column repeats it."""
    groupings: list[list[int]] = []
    idle = []
    for title in table.columns:
        if not title.startswith("site:"):
            continue
        grouping = pd.factorize(table[title].fillna(UNKNOWN))[0].tolist()
        is_repeat = title == "site:barcode_site" and grouping in groupings
        if is_repeat or table[title].nunique() < 2:
            idle.append(title)
        groupings.append(grouping)
    return table.drop(columns=idle)


def prediction_rows(predictions: Predictions) -> list[Row]:
    """Make a row for each tested case, model and repeat. A cell without a value is None."""
    study = predictions.study
    target = study.target
    patients = study.cases.patients.tolist()
    ids = study.cases.ids
    target_rows = {int(case): target_row for target_row, case in enumerate(study.labelled)}
    lacks_covariate = study.lacks_covariate
    rows = []
    for model in predictions.models:
        calls = model.calls(target)
        new_site_calls = model.new_sites.calls(target) if model.new_sites else calls
        for repeat, case in np.argwhere(study.fold_numbers != NOT_TESTED).tolist():
            if np.isnan(model.predictions[repeat, case]).any():  # it has no answer, as for a missing covariate
                continue
            row: Row = {"encoder": model.encoder, "model": model.model, "case_id": patients[case]}
            row["fold"] = _fold(study.folds, repeat, case)
            row["label"] = _label(target, target_rows.get(case))
            row |= _answer(target, model, calls, repeat, case)
            # The keys' order is that of the file's columns, so two of them are moved to the end.
            if target.task == "survival":
                row["event"] = int(target.events[target_rows[case]]) if case in target_rows else None
                row["risk_group"] = row.pop("risk_group")
            if model.hazards is not None:
                row["horizon"] = study.horizon
                row["p_event"] = row.pop("p_event")
            if study.cases.per_slide:
                row["slide_id"] = ids[case]
            if len(model.predictions) > 1:
                row["repeat"] = repeat
            if model.distances is not None:
                row["unlike_training"] = model.is_unlike(case)
                row["distance"] = round(float(model.distances[case]), 3)
            row |= _rule(target, model, repeat, case)
            if model.referral:
                row |= _call(target, model, calls, repeat, case)
                row["max_error"] = model.referral.max_error
            if model.fitted is not None:
                row["fitted"] = bool(model.fitted[case])
            if study.is_fixed_split and study.covariates:
                row["lacks_covariate"] = bool(lacks_covariate[case])
            if not study.folds:
                row["patches"], row["all_patches"] = model.patches(case)
            row |= _description(study, case)
            if model.new_sites:
                row |= _at_new_sites(study, model.new_sites, new_site_calls, repeat, case)
            rows.append(row)
    return rows


def case_rows(study: Study) -> list[Row]:
    """Make a row for each labelled case, tested or not, with all that the table says of it but a model's answer."""
    target = study.target
    patients = study.cases.patients.tolist()
    rows = []
    for target_row, case in enumerate(study.labelled.tolist()):
        row: Row = {"case_id": patients[case], "label": _label(target, target_row)}
        if target.task == "survival":
            row["event"] = int(target.events[target_row])
        rows.append(row | _description(study, case))
    return rows


def _fold(folds: Folds | None, repeat: int, case: int) -> str | None:
    return folds.assigned[repeat, case].item() if folds else None


def _label(target: Target, target_row: int | None) -> str | float | None:
    if target_row is None:
        return None
    value = target.values[target_row]
    return target.classes[value] if target.classes else float(value)


def _answer(target: Target, model: ModelPredictions, calls: np.ndarray, repeat: int, case: int) -> Row:
    values = model.predictions[repeat, case].tolist()
    if target.classes:
        probabilities = {f"p_{name}": value for name, value in zip(target.classes, values, strict=True)}
        return {"prediction": target.classes[calls[repeat, case]], **probabilities}
    answer: Row = {"prediction": values[0]}
    if target.task == "survival":
        risk = values[0]
        answer["risk_group"] = "high" if risk > model.thresholds[repeat, case] else "low"
        if model.hazards is not None:
            answer["p_event"] = event_chance(risk, model.hazards[repeat, case])
    return answer


def _rule(target: Target, model: ModelPredictions, repeat: int, case: int) -> Row:
    """Give the threshold or the priors that turned the row's numbers into its call."""
    if target.is_binary or target.task == "survival":
        return {"threshold": float(model.thresholds[repeat, case])}
    if not target.classes or model.priors is None:
        return {}
    priors = model.priors[repeat, case].tolist()
    return {f"prior_{name}": prior for name, prior in zip(target.classes, priors, strict=True)}


def _call(target: Target, model: ModelPredictions, calls: np.ndarray, repeat: int, case: int) -> Row:
    """Give the call under --max-error, and what decided it."""
    if not model.referral:
        return {}
    call = calls[repeat, case]
    row: Row = {"call": REFER if model.is_referred(call, repeat, case) else target.classes[call]}
    for name, limit in zip(target.classes, model.referral.limits[repeat, case].tolist(), strict=True):
        row[f"limit_{name}"] = limit
    if model.referral.is_unlike is not None:
        row["unlike_training"] = bool(model.referral.is_unlike[repeat, case])
    return row


def _at_new_sites(study: Study, model: ModelPredictions, calls: np.ndarray, repeat: int, case: int) -> Row:
    """Give the cells of the cross-validation with the sites held out."""
    target = study.target
    row: Row = {"fold": _fold(study.new_sites, repeat, case)}
    row |= _answer(target, model, calls, repeat, case)
    row |= _rule(target, model, repeat, case)
    row |= _call(target, model, calls, repeat, case)
    return {NEW_SITES + title: value for title, value in row.items()}


def _description(study: Study, case: int) -> Row:
    """Give the cells that are the same for every model and repeat."""
    target = study.target
    row: Row = {}
    if target.is_binary:
        row["positive"] = target.classes[target.positive]
    elif target.classes:
        row["ordered"] = target.is_ordered
    elif target.task == "survival":
        unit = "month" if study.question.since else unit_named_in(study.question.time)
        if unit:
            row["time_unit"] = f"{unit}s"
    for title, cells in study.described.items():
        row[f"describe:{title}"] = str(cells[case]) or None
    row |= covariate_cells(study, case)
    for title, sites in (study.sites | study.single_sites).items():
        row[f"site:{title}"] = str(sites[case])
    for title, groups in study.subgroups.items():
        row[f"subgroup:{title}"] = str(groups[case])
    return row
