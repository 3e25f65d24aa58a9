"""The predictions table of a training or a prediction. It holds all that the evaluation needs."""

from typing import Any

import numpy as np
import pandas as pd

from wsi_features.evaluation.covariate_columns import covariate_cells
from wsi_features.evaluation.scored import NEW_SITES
from wsi_features.tables.groups import UNKNOWN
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
    """Make a row for each tested bag, model and repeat. A cell without a value is None."""
    study = predictions.study
    target = study.target
    patients = study.cases.patients.tolist()
    ids = study.cases.ids
    places = {int(bag): place for place, bag in enumerate(study.labelled)}
    lacks_covariate = study.lacks_covariate
    rows = []
    for model in predictions.models:
        calls = model.calls(target)
        new_calls = model.new_sites.calls(target) if model.new_sites else calls
        for repeat, bag in np.argwhere(study.fold_numbers != NOT_TESTED).tolist():
            if np.isnan(model.predictions[repeat, bag]).any():  # it has no answer, as for a missing covariate
                continue
            row: Row = {"encoder": model.encoder, "model": model.model, "case_id": patients[bag]}
            row["fold"] = _fold(study.folds, repeat, bag)
            row["label"] = _label(target, places.get(bag))
            row |= _answer(target, model, calls, repeat, bag)
            if target.task == "survival":
                row["event"] = int(target.events[places[bag]]) if bag in places else None
                row["risk_group"] = row.pop("risk_group")
            if model.hazards is not None:
                row["horizon"] = study.horizon
                row["p_event"] = row.pop("p_event")
            if study.cases.per_slide:
                row["slide_id"] = ids[bag]
            if len(model.predictions) > 1:
                row["repeat"] = repeat
            if model.distances is not None:
                row |= {"unlike_training": model.is_unlike(bag), "distance": round(float(model.distances[bag]), 3)}
            row |= _rule(target, model, repeat, bag)
            if model.referral:
                row |= _call(target, model, calls, repeat, bag) | {"max_error": model.referral.max_error}
            if model.fitted is not None:
                row["fitted"] = bool(model.fitted[bag])
            if study.is_fixed_split and study.covariates:
                row["lacks_covariate"] = bool(lacks_covariate[bag])
            if not study.folds:
                row["patches"], row["all_patches"] = model.patches(bag)
            row |= _description(study, bag)
            if model.new_sites:
                held_out = {"fold": _fold(study.new_sites, repeat, bag)}
                held_out |= _answer(target, model.new_sites, new_calls, repeat, bag)
                held_out |= _rule(target, model.new_sites, repeat, bag)
                held_out |= _call(target, model.new_sites, new_calls, repeat, bag)
                row |= {NEW_SITES + title: value for title, value in held_out.items()}
            rows.append(row)
    return rows


def case_rows(study: Study) -> list[Row]:
    """Make a row for each labelled bag, tested or not, with all that the table says of it but a model's answer."""
    target = study.target
    patients = study.cases.patients.tolist()
    rows = []
    for place, bag in enumerate(study.labelled.tolist()):
        row: Row = {"case_id": patients[bag], "label": _label(target, place)}
        if target.task == "survival":
            row["event"] = int(target.events[place])
        rows.append(row | _description(study, bag))
    return rows


def _fold(folds: Folds | None, repeat: int, bag: int) -> str | None:
    return folds.assigned[repeat, bag].item() if folds else None


def _label(target: Target, place: int | None) -> str | float | None:
    if place is None:
        return None
    return target.classes[target.values[place]] if target.classes else float(target.values[place])


def _answer(target: Target, model: ModelPredictions, calls: np.ndarray, repeat: int, bag: int) -> Row:
    values = model.predictions[repeat, bag].tolist()
    if target.classes:
        chances = {f"p_{name}": value for name, value in zip(target.classes, values, strict=True)}
        return {"prediction": target.classes[calls[repeat, bag]], **chances}
    if target.task == "survival":
        answer = {"prediction": values[0], "risk_group": "high" if values[0] > model.thresholds[repeat, bag] else "low"}
        if model.hazards is not None:
            answer["p_event"] = event_chance(values[0], model.hazards[repeat, bag])
        return answer
    return {"prediction": values[0]}


def _rule(target: Target, model: ModelPredictions, repeat: int, bag: int) -> Row:
    """Give what turned the row's numbers into its call."""
    if target.is_binary or target.task == "survival":
        return {"threshold": float(model.thresholds[repeat, bag])}
    if not target.classes or model.priors is None:
        return {}
    return {
        f"prior_{name}": prior for name, prior in zip(target.classes, model.priors[repeat, bag].tolist(), strict=True)
    }


def _call(target: Target, model: ModelPredictions, calls: np.ndarray, repeat: int, bag: int) -> Row:
    """Give the call under --max-error, and what decided it."""
    if not model.referral:
        return {}
    call = calls[repeat, bag]
    row: Row = {"call": REFER if model.is_referred(call, repeat, bag) else target.classes[call]}
    for name, limit in zip(target.classes, model.referral.limits[repeat, bag].tolist(), strict=True):
        row[f"limit_{name}"] = limit
    if model.referral.is_unlike is not None:
        row["unlike_training"] = bool(model.referral.is_unlike[repeat, bag])
    return row


def _description(study: Study, bag: int) -> Row:
    target = study.target
    row: Row = {}
    if target.is_binary:
        row["positive"] = target.classes[target.positive]
    elif target.classes:
        row["ordered"] = target.is_ordered
    row |= {f"describe:{title}": str(cells[bag]) or None for title, cells in study.described.items()}
    row |= covariate_cells(study, bag)
    for title, sites in (study.sites | study.single_sites).items():
        row[f"site:{title}"] = str(sites[bag])
    return row | {f"subgroup:{title}": str(groups[bag]) for title, groups in study.subgroups.items()}
