"""A predictions table as arrays: the cases that are scored, and what each model said of them."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pandas as pd

from wsi_features.base.errors import RunError
from wsi_features.tables.time_units import unit_named_in
from wsi_features.training.site_effects import UNKNOWN
from wsi_features.training.targets import Target
from wsi_features.training.trained import NO_ENCODER

NEW_SITES = "new_sites_"  # before the titles of the columns that were predicted with the sites held out
NO_LABEL = "without a label"
NOT_IN_ALL = "not predicted by every model"
NO_COVARIATE = "without a usable value of a covariate"


@dataclass(eq=False, kw_only=True)
class ModelResult:
    """What one model said. The arrays are by repeat and scored case."""

    encoder: str
    model: str
    folds: np.ndarray  # counted from 0
    predictions: np.ndarray  # with a last axis: the classes' probabilities, or one number
    calls: np.ndarray  # the class's number; in survival, 1 for high risk
    thresholds: np.ndarray  # NaN where there is none
    priors: np.ndarray | None = None  # like `predictions`; the call is the largest probability over its prior
    event_chances: np.ndarray | None = None  # the probability of the event by the horizon
    new_sites: ModelResult | None = None

    @property
    def name(self) -> str:
        return model_name(self.encoder, self.model)

    @property
    def repeats(self) -> int:
        return len(self.folds)

    @property
    def is_cross_validated(self) -> bool:
        return bool(self.folds.max(initial=0) > 0)

    @property
    def used_thresholds(self) -> list[float]:
        """List the thresholds that were used, from the lowest."""
        return np.unique(self.thresholds[np.isfinite(self.thresholds)]).tolist()

    @property
    def is_high_risk(self) -> np.ndarray:
        """Whether each case's risk lies above its threshold, on average over the repeats."""
        if self.repeats > 1 and np.isfinite(self.thresholds).all():
            return (self.predictions[..., 0] - self.thresholds).mean(axis=0) > 0
        return self.calls.mean(axis=0) > 0.5


class Unscored(NamedTuple):
    case_id: str
    slide_id: str
    reason: str


@dataclass(frozen=True, eq=False, kw_only=True)
class Scored:
    """The cases, which are patients or slides, in the order of their ids. So the rows' order changes no number."""

    case_ids: np.ndarray
    slide_ids: np.ndarray | None  # if each slide is a case
    target: Target
    models: list[ModelResult]
    sites: dict[str, np.ndarray]
    subgroups: dict[str, np.ndarray]
    unscored: list[Unscored] = field(default_factory=list)
    horizon: float | None = None  # in survival, the time by which the event is judged
    time_unit: str | None = None  # in the singular

    @property
    def ids(self) -> np.ndarray:
        return self.case_ids if self.slide_ids is None else self.slide_ids

    @property
    def patients(self) -> np.ndarray:
        return np.unique(self.case_ids, return_inverse=True)[1]


def model_name(encoder: str, model: str) -> str:
    return model if encoder in (NO_ENCODER, "") else f"{encoder}, {model}"


def classes_in(table: pd.DataFrame) -> list[str]:
    """List the classes that have a probability. Beside a column event, a lone p_event is that of a horizon."""
    classes = [title.removeprefix("p_") for title in table.columns if title.startswith("p_")]
    if classes == ["event"] and "event" in table:
        return []
    return classes


def scored_cases(table: pd.DataFrame) -> Scored:
    """Take the cases that have a label, were not fitted to, and have an answer of every model in every repeat."""
    keys = ["case_id", "slide_id"] if "slide_id" in table else ["case_id"]
    table = table.assign(repeat=table["repeat"].fillna(0) if "repeat" in table else 0)
    names = list(dict.fromkeys(zip(table["encoder"], table["model"], strict=True)))
    reasons = _why_unscored(table, keys)
    left_out = table.assign(reason=reasons)[reasons != ""].drop_duplicates(keys)
    left_out_slides = left_out["slide_id"] if "slide_id" in table else [""] * len(left_out)
    unscored = [
        Unscored(case_id, slide_id, reason)
        for case_id, slide_id, reason in zip(left_out["case_id"], left_out_slides, left_out["reason"], strict=True)
    ]
    rows = table[reasons == ""].sort_values(["repeat", *keys], kind="stable")
    cases = rows.drop_duplicates(keys)
    target = _target(cases, table)
    models = []
    for encoder, model in names:
        of_model = rows[(rows["encoder"] == encoder) & (rows["model"] == model)]
        result = _model_result(encoder, model, of_model, target, "")
        if f"{NEW_SITES}fold" in rows and len(of_model) and of_model[f"{NEW_SITES}fold"].notna().all():
            result.new_sites = _model_result(encoder, model, of_model, target, NEW_SITES)
        models.append(result)
    has_horizon = target.task == "survival" and "horizon" in table
    return Scored(
        case_ids=cases["case_id"].to_numpy(str),
        slide_ids=cases["slide_id"].to_numpy(str) if "slide_id" in table else None,
        target=target,
        models=models,
        sites=_groups(rows, keys, "site:"),
        subgroups=_groups(rows, keys, "subgroup:"),
        unscored=unscored,
        horizon=float(table["horizon"].iloc[0]) if has_horizon else None,
        time_unit=unit_named_in(table["time_unit"].dropna().unique()) if "time_unit" in table else None,
    )


def _why_unscored(table: pd.DataFrame, keys: list[str]) -> pd.Series:
    """Give each row the reason why its case is not scored, or no text. A later reason overrides an earlier one."""
    cases = [table[key] for key in keys]
    expected_rows = len(table.drop_duplicates(["encoder", "model", "repeat"]))
    has_label = table["label"].notna()
    if "event" in table:
        has_label &= table["event"].notna()
    reasons = pd.Series("", index=table.index)
    is_partial = table["model"].groupby(cases).transform("size") < expected_rows
    reasons[is_partial] = NOT_IN_ALL
    if "lacks_covariate" in table:
        lacks_covariate = table["lacks_covariate"].eq(True).groupby(cases).transform("any")
        reasons[is_partial & lacks_covariate] = NO_COVARIATE
    is_labelled = has_label.groupby(cases).transform("all")
    reasons[~is_labelled] = NO_LABEL
    if "fitted" in table:
        is_fitted = table["fitted"].eq(True).groupby(table["case_id"]).transform("any")
        reasons[is_fitted] = "used for fitting a model"
    return reasons


def _target(cases: pd.DataFrame, table: pd.DataFrame) -> Target:
    classes = classes_in(table)
    if "event" in table and not classes:
        return Target("survival", cases["label"].to_numpy(float), events=cases["event"].to_numpy(float) > 0)
    if not classes:
        return Target("regression", cases["label"].to_numpy(float))
    return Target(
        "classification",
        _class_numbers(cases["label"], classes),
        classes,
        positive=classes.index(table["positive"].iloc[0]) if "positive" in table else 1,
        is_ordered="ordered" in table and bool(table["ordered"].eq(True).all()),
    )


def _class_numbers(names: pd.Series, classes: list[str]) -> np.ndarray:
    numbers = pd.Index(classes).get_indexer(pd.Index(names))
    if (numbers < 0).any():
        raise RunError(f"The class {names[numbers < 0].iloc[0]!r} has no probability.", "Add its column p_<class>.")
    return numbers


def _model_result(encoder: str, model: str, rows: pd.DataFrame, target: Target, prefix: str) -> ModelResult:
    repeats = max(rows["repeat"].nunique(), 1)
    shape = (repeats, len(target.values))

    def numbers(titles: list[str]) -> np.ndarray:
        values = rows.reindex(columns=[prefix + title for title in titles]).to_numpy(float)
        return values.reshape(*shape, len(titles))

    calls = np.zeros(shape, int)
    if target.classes:
        calls = _class_numbers(rows[f"{prefix}prediction"], target.classes).reshape(shape)
    elif target.task == "survival":
        calls = (rows[f"{prefix}risk_group"] == "high").to_numpy(int).reshape(shape)
    outputs = [f"p_{name}" for name in target.classes] if target.classes else ["prediction"]
    priors = numbers([f"prior_{name}" for name in target.classes])
    chances = numbers(["p_event"])[..., 0]
    folds = rows[f"{prefix}fold"].fillna("").to_numpy(str).reshape(shape)
    return ModelResult(
        encoder=encoder,
        model=model,
        folds=np.stack([_fold_numbers(names) for names in folds]),
        predictions=numbers(outputs),
        calls=calls,
        thresholds=numbers(["threshold"])[..., 0],
        priors=priors if priors.size and np.isfinite(priors).all() else None,
        event_chances=chances if target.task == "survival" and np.isfinite(chances).all() else None,
    )


def _fold_numbers(names: np.ndarray) -> np.ndarray:
    """Number the folds in the order of their names, with 10 after 9."""
    ordered = sorted(set(names.tolist()), key=_natural_order)
    return pd.Index(ordered).get_indexer(pd.Index(names))


def _natural_order(name: str) -> tuple[str, str]:
    padded = re.sub(r"\d+", lambda digits: digits[0].zfill(9), name)
    return padded, name


def _groups(rows: pd.DataFrame, keys: list[str], prefix: str) -> dict[str, np.ndarray]:
    titles = [title for title in rows.columns if title.startswith(prefix)]
    values = rows.groupby(keys)[titles].first().fillna(UNKNOWN)
    return {title.removeprefix(prefix): values[title].to_numpy(str) for title in titles}
