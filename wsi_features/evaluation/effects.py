"""The image's hazard ratio or odds ratio, alone and adjusted for the covariates, with theirs beside it."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from wsi_features.base.errors import Warn
from wsi_features.evaluation.covariate_columns import COVARIATE
from wsi_features.evaluation.scored import ModelResult, Scored
from wsi_features.evaluation.statistics.intervals import CROSS_VALIDATION_FACTORS
from wsi_features.evaluation.statistics.ratios import FEWEST_EVENTS, Ratio, coefficients, has_event, limiting_count
from wsi_features.store.spreadsheet import write_table
from wsi_features.training.model_folder import EFFECTS_HEADER, ModelFolder
from wsi_features.training.targets import Target

IMAGE = "image"
IMAGE_AT_NEW_SITES = "image_new_sites"
_PER_DEVIATION = "per standard deviation"
_CLINICAL = re.compile(r"(^|\+)clinical( \(.*\))?$")  # `evaluate` may add a file's name
_EPSILON = 1e-15  # a probability of 0 or 1 has no logit
_MOST_CLASSES = 30


class Term(NamedTuple):
    """One column of a regression."""

    name: str
    unit: str  # such as "per unit" or "against female"
    values: np.ndarray  # by patient, with NaN where it is not known
    variance_factor: float = 1


class Effect(NamedTuple):
    """One term's ratio, alone or adjusted for the other terms."""

    term: str
    unit: str
    adjusted: bool
    ratio: Ratio | None
    patients: int
    events: int  # or the patients of the positive class
    variance_factor: float
    note: str  # why there is no ratio


def effects_of(scored: Scored, table: pd.DataFrame, warn: Warn) -> dict[ModelResult, list[Effect]]:
    """Give the effects for each model of the image alone, in survival or with two classes. A patient counts once."""
    models = [model for model in scored.models if not _CLINICAL.search(model.model)]
    has_ratios = scored.target.is_binary or scored.target.task == "survival"
    if not models or not has_ratios:
        return {}
    patients = scored.patients
    outcomes = pd.DataFrame({"value": scored.target.values, "event": has_event(scored.target)})
    if (outcomes.groupby(patients).nunique() > 1).any(axis=None):
        warn("A patient's slides differ in their outcome, so there are no hazard ratios or odds ratios.")
        return {}
    _, first_cases = np.unique(patients, return_index=True)
    target = scored.target.of(first_cases)
    covariate_terms: list[Term] = []
    covariates_alone: list[Effect] = []
    for title, values in _covariates_by_patient(scored, table, warn).items():
        terms = _terms(title, values, target)
        covariate_terms += terms
        covariates_alone += _fitted(target, terms, adjusted=False)

    order = [IMAGE, IMAGE_AT_NEW_SITES, *(term.name for term in covariate_terms)]
    by_model = {}
    for model in models:
        image = _image_term(IMAGE, scored, model)
        effects = _fitted(target, [image], adjusted=False) + covariates_alone
        if covariate_terms:
            effects += _fitted(target, [image, *covariate_terms], adjusted=True)
        if model.new_sites:
            image = _image_term(IMAGE_AT_NEW_SITES, scored, model.new_sites)
            effects += _fitted(target, [image], adjusted=False)
            if covariate_terms:
                adjusted = _fitted(target, [image, *covariate_terms], adjusted=True)
                effects.append(adjusted[0])  # only the image's, since the covariates' are listed already
        by_model[model] = sorted(effects, key=lambda effect: order.index(effect.term))
    return by_model


def _image_term(name: str, scored: Scored, model: ModelResult) -> Term:
    """Standardise the scores within each fold, since each has its own offset and scale, and average them by patient."""
    from scipy.special import logit

    target = scored.target
    if target.is_binary:
        scores = logit(model.predictions[..., target.positive].clip(_EPSILON, 1 - _EPSILON))
    else:
        scores = model.predictions[..., 0]
    by_repeat = [
        pd.Series(values).groupby(folds).transform(_standardised)
        for values, folds in zip(scores, model.folds, strict=True)
    ]
    by_patient = pd.Series(np.mean(by_repeat, axis=0)).groupby(scored.patients).mean()
    factor = CROSS_VALIDATION_FACTORS[target.task] if model.is_cross_validated else 1
    return Term(name, _PER_DEVIATION, _standardised(by_patient.astype(float)).to_numpy(float), factor)


def _standardised(scores: "pd.Series[float]") -> "pd.Series[float]":
    if scores.min() == scores.max():
        return 0 * scores
    return (scores - scores.mean()) / scores.std()


def _covariates_by_patient(scored: Scored, table: pd.DataFrame, warn: Warn) -> dict[str, pd.Series]:
    """Give each covariate by patient. Where a patient's slides differ in a number, their mean stands for it."""
    keys = ["case_id"] if scored.slide_ids is None else ["case_id", "slide_id"]
    is_scored = table[keys[-1]].isin(scored.ids) & table["case_id"].isin(scored.case_ids)
    rows = table[is_scored]
    covariates = {}
    for column in table.columns:
        if not column.startswith(COVARIATE):
            continue
        title = column.removeprefix(COVARIATE)
        values = rows.groupby(keys)[column].first().infer_objects()
        of_patient = values.groupby("case_id")
        if pd.api.types.is_numeric_dtype(values):
            values = of_patient.mean()
        else:
            values = of_patient.first().mask(of_patient.nunique() > 1)
        if values.isna().all():
            warn(f"No scored patient has one value of {title}, so the ratios are not adjusted for it.")
        elif not pd.api.types.is_numeric_dtype(values) and values.nunique() > _MOST_CLASSES:
            warn(f"The covariate {title} has {values.nunique():,} different words, so no ratio is adjusted for it.")
        else:
            covariates[title] = values.reindex(np.unique(scored.case_ids))
    return covariates


def _terms(title: str, values: pd.Series, target: Target) -> list[Term]:
    """Make one term of a number, or a term of each class but the reference: the first class with enough events."""
    if title in (IMAGE, IMAGE_AT_NEW_SITES):
        title = COVARIATE + title
    if pd.api.types.is_numeric_dtype(values):
        return [Term(title, "per unit", values.to_numpy(float))]
    names = sorted(values.dropna().unique(), key=str.casefold)
    members = {name: values.eq(name).to_numpy(bool) for name in names}
    events = {name: limiting_count(target.of(is_member)) for name, is_member in members.items()}
    reference = max(names, key=lambda name: min(events[name], FEWEST_EVENTS))
    compared = [name for name in names if name != reference]
    if not compared:  # a lone class keeps its row, which says that it does not vary
        compared = [reference]
    return [
        Term(f"{title}={name}", f"against {reference}", np.where(values.isna(), np.nan, members[name]))
        for name in compared
    ]


def _fitted(target: Target, terms: Sequence[Term], *, adjusted: bool) -> list[Effect]:
    """Fit one model to the patients who have a value of every term."""
    columns = np.column_stack([term.values for term in terms])
    is_known = np.isfinite(columns).all(axis=1)
    known = target.of(is_known)
    fitted = coefficients(known, columns[is_known])
    return [
        Effect(
            term=term.name,
            unit=term.unit,
            adjusted=adjusted,
            ratio=None if isinstance(coefficient, str) else coefficient.ratio(term.variance_factor),
            patients=len(known.values),
            events=int(has_event(known).sum()),
            variance_factor=term.variance_factor,
            note=coefficient if isinstance(coefficient, str) else "",
        )
        for term, coefficient in zip(terms, fitted, strict=True)
    ]


def ratio_title(target: Target) -> str:
    return "Hazard ratio" if target.task == "survival" else "Odds ratio"


def effect_lines(target: Target, effects: dict[ModelResult, list[Effect]]) -> list[str]:
    """Put each model's ratios for the image into words."""
    lines = []
    for model, of_model in effects.items():
        for term, where in ((IMAGE, ""), (IMAGE_AT_NEW_SITES, ", with the sites held out")):
            parts = []
            for effect in of_model:
                if effect.term == term and effect.ratio:
                    kind = "adjusted" if effect.adjusted else "alone"
                    parts.append(f"{effect.ratio} {kind}")
            if parts:
                lines.append(f"{ratio_title(target)} {_PER_DEVIATION} of {model.name}{where}: {', '.join(parts)}")
    return lines


def write_effects(folder: ModelFolder, effects: dict[ModelResult, list[Effect]]) -> None:
    """Write effects.csv, or remove an earlier result's. A user's own file of that name stays."""
    if folder.has_other_effects:
        return
    if not effects:
        folder.remove([folder.effects])
        return
    rows = []
    for model, of_model in effects.items():
        for effect in of_model:
            names = [model.encoder, model.model, effect.term, str(effect.adjusted).lower()]
            numbers = [str(number) for number in effect.ratio] if effect.ratio else [""] * 4
            counts = [str(effect.patients), str(effect.events), f"{effect.variance_factor:g}"]
            rows.append([*names, *numbers, effect.unit, *counts, effect.note])
    write_table(folder.effects, EFFECTS_HEADER.split(","), rows)
