"""How many cases a model calls under --max-error, and whether its errors stay within that bound."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from wsi_features.base.errors import RunError
from wsi_features.evaluation.scored import NEW_SITES, ModelResult, Scored
from wsi_features.evaluation.statistics.intervals import CROSS_VALIDATION_FACTORS, Estimate
from wsi_features.training.referral import NEVER, REFER, fewest_patients


@dataclass(frozen=True, eq=False, kw_only=True)
class Calls:
    """One model's calls for the scored cases. Counts are means over the repeats."""

    model: ModelResult
    at_new_sites: bool
    max_error: float
    classes: list[str]
    counts: np.ndarray  # of cases, by true class and call; the last column is of those referred
    answered: Estimate
    errors: dict[str, Estimate]  # by true class, the share of its patients who got a wrong call
    unlike: float  # the cases that were referred as unlike the training slides
    never_called: list[str]  # the classes whose limit, in some fold, lets no case pass

    @property
    def title(self) -> str:
        return self.model.name + (", with the sites held out" if self.at_new_sites else "")

    @property
    def broken(self) -> list[str]:
        """List the classes whose error lies above the bound by more than chance explains."""
        return [name for name, error in self.errors.items() if error.low > self.max_error]

    @property
    def bound(self) -> str:
        return f"{100 * self.max_error:g}%"

    @property
    def summary(self) -> str:
        errors = " and ".join(f"{percent(error)} of {name}" for name, error in self.errors.items())
        return f"{percent(self.answered)} are answered, and the rest referred. The wrong call goes to {errors}."

    @property
    def verdict(self) -> str:
        if self.broken:
            return f"The bound of {self.bound} does not hold for {' or '.join(self.broken)}. Do not rely on the calls."
        above = [name for name, error in self.errors.items() if error.value > self.max_error]
        if above:
            return f"For {' and '.join(above)} that is above the bound of {self.bound}, but chance can explain it."
        if len(self.errors) < len(self.classes):
            return f"That is within the bound of {self.bound}. No patient has the other class, so it is not checked."
        if any(error.high > self.max_error for error in self.errors.values()):
            return f"That is within the bound of {self.bound}, but these patients are too few to confirm it."
        return f"That is within the bound of {self.bound}."


def percent(share: Estimate) -> str:
    return f"{share.value:.1%} ({share.low:.1%} to {share.high:.1%})"


def judge_calls(table: pd.DataFrame, scored: Scored) -> list[Calls]:
    """Judge each model that has calls, and then the same with the sites held out."""
    if "max_error" not in table or not scored.target.is_binary or not len(scored.ids):
        return []
    keys = [title for title in ("case_id", "slide_id") if title in table]
    cases = pd.DataFrame({"case_id": scored.case_ids, "slide_id": scored.ids})[keys]
    rows = table.merge(cases, on=keys)
    all_calls = []
    for model in scored.models:
        of_model = rows[(rows["encoder"] == model.encoder) & (rows["model"] == model.model)]
        for prefix in ("", NEW_SITES):
            has_calls = of_model.reindex(columns=[f"{prefix}call", "max_error"]).notna().all(axis=None)
            if has_calls:
                all_calls.append(_judged(of_model, model, scored.target.classes, prefix))
    return all_calls


def _judged(rows: pd.DataFrame, model: ModelResult, classes: list[str], prefix: str) -> Calls:
    calls = rows[f"{prefix}call"]
    factor = CROSS_VALIDATION_FACTORS["classification"] if model.is_cross_validated else 1
    is_answered = calls != REFER
    is_wrong = is_answered & (calls != rows["label"])
    repeats = rows["repeat"].fillna(0) if "repeat" in rows else pd.Series(0, rows.index)
    errors = {}
    for name in classes:
        of_class = rows["label"] == name
        if of_class.any():
            by_patient = is_wrong[of_class].groupby([repeats[of_class], rows["case_id"][of_class]]).any()
            errors[name] = _share(by_patient.mean(), rows["case_id"][of_class].nunique() / factor)
    counts = pd.crosstab(rows["label"], calls).reindex(index=classes, columns=[*classes, REFER], fill_value=0)
    unlike = rows.reindex(columns=[f"{prefix}unlike_training"]).eq(True).to_numpy()
    limits = rows.reindex(columns=[f"{prefix}limit_{name}" for name in classes]).to_numpy(float)
    return Calls(
        model=model,
        at_new_sites=bool(prefix),
        max_error=float(rows["max_error"].max()),
        classes=classes,
        counts=counts.to_numpy() / model.repeats,
        answered=_share(is_answered.mean(), rows["case_id"].nunique() / factor),
        errors=errors,
        unlike=float(unlike.sum() / model.repeats),
        never_called=[name for name, column in zip(classes, limits.T, strict=True) if (column >= NEVER).any()],
    )


def _share(value: float, patients: float) -> Estimate:
    """Add Clopper and Pearson's interval, which stays true for the few errors of a rare class."""
    from statsmodels.stats.proportion import proportion_confint

    low, high = proportion_confint(value * patients, patients, method="beta")
    return Estimate(float(value), float(low), float(high))


def call_warnings(all_calls: list[Calls], site: str | None = None) -> list[str]:
    """Say where the bound fails or cannot be set. `site` is the column that a training has also held out."""
    texts = _site_warnings(all_calls, site)
    for calls in all_calls:
        for name in calls.broken:
            texts.append(
                f"By {calls.title}, {percent(calls.errors[name])} of {name} got the wrong call, so the bound of "
                f"{calls.bound} does not hold. Do not rely on the calls for such patients."
            )
        for name in calls.never_called:
            other = calls.classes[1 - calls.classes.index(name)]
            where = ", in some folds or all" if calls.model.is_cross_validated else ""
            texts.append(
                f"No case can be called {name}{where}. A bound of {calls.bound} takes at least "
                f"{fewest_patients(calls.max_error):,} held-out training patients of {other} in each fold. Train with "
                "more patients, or with a larger --max-error."
            )
    return list(dict.fromkeys(texts))


def _site_warnings(all_calls: list[Calls], site: str | None) -> list[str]:
    """Warn that the limits in the model's file are not set across sites, as those with the sites held out are."""
    if not site or not any(calls.at_new_sites for calls in all_calls):
        return []
    return [
        "The limits in the model's file are for patients of these sites; the calls with the sites held out have their "
        f"own. --hold-out-by {shlex.quote(site)} sets them across sites, but only a new hospital's labels confirm them."
    ]


def call_metrics(all_calls: list[Calls], positive: int) -> list[dict[str, Any]]:
    """Make the rows of metrics.json."""
    rows = []
    for calls in all_calls:
        positive_class = calls.classes[positive]
        suffix = "_new_sites" if calls.at_new_sites else ""
        shares = {"answered": calls.answered}
        for name, error in calls.errors.items():
            metric = "error_of_positives" if name == positive_class else "error_of_negatives"
            shares[metric] = error
        for metric, share in shares.items():
            row = {
                "encoder": calls.model.encoder,
                "model": calls.model.model,
                "metric": metric + suffix,
                **share._asdict(),
                "positive": positive_class,
                "max_error": calls.max_error,
            }
            rows.append(row)
    return rows


def call_methods(all_calls: list[Calls], *, is_ours: bool) -> list[str]:
    """Describe the calls for a paper's methods. Another program may have made those of a given table."""
    if not all_calls:
        return []
    first = all_calls[0]
    sentences = []
    if is_ours:
        sentences.append(
            "A class was called only if its probability exceeded a limit, which was set on held-out training patients "
            f"so that at most {first.bound} of each class are expected to get the wrong call (class-conditional "
            "conformal prediction). The other cases, and those with a slide unlike the training slides, were referred."
        )
    widened = ", widened by the same factor" if first.model.is_cross_validated else ""
    return [*sentences, f"The shares of answered cases and of wrong calls have Clopper-Pearson intervals{widened}."]


def with_current_limits(table: pd.DataFrame, records: list[Mapping[str, Any]], classes: list[str]) -> pd.DataFrame:
    """Call a prediction's earlier answers by the limits that the models have now, which a training may have changed."""
    titles = [f"limit_{name}" for name in classes]
    if not any("referral" in record for record in records):
        return table.drop(columns=["call", "max_error", *titles], errors="ignore")
    earlier_limits = table.reindex(columns=titles)
    rules = {(record["encoder"], record["model"]): record.get("referral", {}) for record in records}
    row_rules = [rules.get(name, {}) for name in zip(table["encoder"], table["model"], strict=True)]
    limits = np.array([rule.get("limits", [NEVER, NEVER]) for rule in row_rules])
    is_predicted = table["prediction"].to_numpy()[:, None] == np.array(classes)
    probabilities = table[[f"p_{name}" for name in classes]].to_numpy(float)
    is_clear = (is_predicted & (probabilities > limits)).any(axis=1)
    flags = table.reindex(columns=["unlike_training", "patches", "all_patches"])
    # A sample has settled a call only for the limits that it was taken for.
    is_sample = flags["patches"] < flags["all_patches"]
    is_unsettled = is_sample & (earlier_limits != limits).any(axis=1)
    is_called = is_clear & ~flags["unlike_training"].eq(True) & ~is_unsettled
    max_error = max(rule.get("max_error", 0) for rule in rules.values())
    columns = dict(zip(titles, limits.T, strict=True))
    return table.assign(call=table["prediction"].where(is_called, REFER), max_error=max_error, **columns)


def require_sound_calls(table: pd.DataFrame) -> None:
    """Refuse a user's table whose calls cannot be judged against one bound."""
    remedy = "Give each row with a call the same max_error, such as 0.05. Or remove that column."
    if "call" not in table or table["call"].isna().ne(table["max_error"].isna()).any():
        raise RunError("The columns call and max_error must be filled in for the same rows.", remedy)
    bounds = table["max_error"].dropna()
    if not bounds.between(0, 1, inclusive="neither").all():
        raise RunError("The column max_error must hold a share between 0 and 1.", remedy)
    for _, rows in table.groupby(["encoder", "model"]):
        if rows["max_error"].nunique(dropna=False) > 1:
            raise RunError("The rows of one model differ in max_error.", remedy)
