"""How well a survival model tells who has the event by a given time. Every number allows for censoring.

A patient whose outcome at the horizon is known also stands for those who were lost before, by the inverse of the
chance to have been followed for so long. That takes censoring to be unrelated to the risk.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from wsi_features.evaluation.scored import ModelResult, Scored
from wsi_features.evaluation.statistics.intervals import (
    CROSS_VALIDATION_FACTORS,
    Estimate,
    Score,
    parts_of,
    resampled_weights,
)
from wsi_features.evaluation.statistics.metrics import auroc
from wsi_features.training.baseline import FEWEST_FOLLOWED
from wsi_features.training.targets import Target

AUC = "auc_at_horizon"
BRIER = "brier_at_horizon"
_MOST_GROUPS = 5
_KNOWN_IN_A_GROUP = 20


class CalibrationGroup(NamedTuple):
    """Patients with a similar probability of the event."""

    patients: int
    predicted: float
    observed: Estimate | None  # by Kaplan and Meier; None if their follow-up ends before the horizon


class Calibration(NamedTuple):
    predicted: float  # the mean over all patients
    groups: list[CalibrationGroup]


class Horizon:
    """The scored cases' outcomes at a time, and the calibration of each model that gives probabilities."""

    def __init__(self, target: Target, patients: np.ndarray, time: float, unit: str | None = None) -> None:
        self.time = time
        self.words = time_in_words(time, unit)
        self.calibration: dict[ModelResult, Calibration] = {}
        self._target = target
        self._patients = patients
        self._has_event, self._is_free = _outcomes(target, time)
        self.events = self._count(self._has_event)
        self.event_free = self._count(self._is_free)
        self.censored = self._count(~self._has_event & ~self._is_free)
        # Not within strata, since the number of events is a large part of what is uncertain here.
        self._draws = resampled_weights(patients, np.zeros(len(patients), int))
        self._weights = _censoring_weights(target, time, self._draws)
        self.observed = self._observed(np.arange(len(patients)))

    @property
    def shortfall(self) -> str | None:
        """Say why nothing can be measured at this time, if that is so."""
        if self.event_free < FEWEST_FOLLOWED:
            return f"Only {self.event_free} of the scored patients were followed to {self.words} without the event"
        if self.events < FEWEST_FOLLOWED:
            return f"Only {self.events} of the scored patients had the event by {self.words}"
        return None

    @property
    def brier_without_model(self) -> float:
        """Return the Brier score of giving everyone the observed share."""
        assert self.observed
        return self.observed.value * (1 - self.observed.value)

    def scores(self, model: ModelResult) -> dict[str, Score]:
        """Score a model, and keep its calibration. Risks alone give only the AUC."""
        chances = model.event_chances
        risks = model.predictions[..., 0] if chances is None else chances
        scores = {}
        auc = self._auc(model, risks)
        if auc:
            scores[AUC] = auc
        if chances is not None:
            scores[BRIER] = self._brier(model, chances)
            self.calibration[model] = Calibration(float(chances.mean()), self._groups(chances))
        return scores

    def _auc(self, model: ModelResult, risks: np.ndarray) -> Score | None:
        """Compute Uno's cumulative/dynamic AUC within each fold, since the folds' risks have their own scales."""
        concordant = np.zeros(len(self._weights))
        pairs = np.zeros(len(self._weights))
        folds: list[float | None] = []
        is_used = np.zeros(len(self._patients), bool)
        for repeat, rows in parts_of(model.folds):
            ratio = auroc(self._has_event[rows], risks[repeat, rows], self._weights[:, rows])
            concordant += ratio.numerator
            pairs += ratio.denominator
            if ratio.denominator[0]:
                folds.append(float(ratio.numerator[0] / ratio.denominator[0]))
                is_used[rows] = True
            else:
                folds.append(None)
        if not pairs[0]:
            return None
        values = concordant / np.where(pairs > 0, pairs, np.nan)
        return self._score(model, values, folds, is_used)

    def _brier(self, model: ModelResult, chances: np.ndarray) -> Score:
        errors = (chances - self._has_event) ** 2
        values = self._weights @ errors.mean(axis=0) / self._weights.sum(axis=1)
        weights = self._weights[0]
        folds: list[float | None] = []
        for repeat, rows in parts_of(model.folds):
            if weights[rows].any():
                folds.append(float(np.average(errors[repeat, rows], weights=weights[rows])))
            else:
                folds.append(None)
        return self._score(model, values, folds, np.ones(len(self._patients), bool))

    def _score(self, model: ModelResult, values: np.ndarray, folds: list[float | None], is_used: np.ndarray) -> Score:
        rarest = min(self._count(is_used & self._has_event), self._count(is_used & self._is_free))
        return Score(
            value=float(values[0]),
            resampled=values[1:],
            folds=folds,
            patients=self._count(is_used),
            rarest=rarest,
            size=rarest,
            factor=CROSS_VALIDATION_FACTORS["survival"] if model.is_cross_validated else 1,
        )

    def _groups(self, chances: np.ndarray) -> list[CalibrationGroup]:
        """Split the cases of all repeats into groups of similar size. Equal probabilities stay together."""
        count = int(np.clip((self.events + self.event_free) // _KNOWN_IN_A_GROUP, 1, _MOST_GROUPS))
        edges = np.quantile(chances, np.arange(1, count) / count)
        group_numbers = edges.searchsorted(chances)
        groups = []
        for number in np.unique(group_numbers):
            in_group = group_numbers == number
            _, cases = np.nonzero(in_group)
            predicted = float(chances[in_group].mean())
            groups.append(CalibrationGroup(self._count(cases), predicted, self._observed(cases)))
        return groups

    def _observed(self, cases: np.ndarray) -> Estimate | None:
        """Give Kaplan and Meier's share with the event among these cases, which may be named several times."""
        target = self._target.of(cases)
        is_last = target.values == target.values.max()
        if not self._is_free[cases].any() and not target.events[is_last].all():
            return None
        draws = self._draws[:, cases]
        with_event = _censoring_weights(target, self.time, draws) @ self._has_event[cases].astype(float)
        sizes = draws.sum(axis=1)
        shares = with_event / np.where(sizes > 0, sizes, np.nan)
        is_known = self._has_event | self._is_free
        known = self._count(cases[is_known[cases]])
        score = Score(
            value=float(shares[0]), resampled=shares[1:], folds=[], patients=known, rarest=known, size=known, factor=1
        )
        return score.estimate("share")

    def _count(self, cases: np.ndarray) -> int:
        """Count the patients of these cases."""
        return len(np.unique(self._patients[cases]))


def horizon_of(scored: Scored, warn: Callable[[str], None]) -> Horizon | None:
    """Find the outcomes at the table's horizon, if it has one at which they can be judged."""
    if scored.horizon is None or not len(scored.case_ids):
        return None
    horizon = Horizon(scored.target, scored.patients, scored.horizon, scored.time_unit)
    if horizon.shortfall:
        warn(f"{horizon.shortfall}, so there is no AUC or calibration at that horizon.")
        return None
    return horizon


def time_in_words(time: float, unit: str | None) -> str:
    if not unit:
        return f"time {time:g}"
    plural = "" if time == 1 else "s"
    return f"{time:g} {unit}{plural}"


def horizon_checks(horizon: Horizon, models: list[ModelResult]) -> dict[str, Any]:
    """Give what checks.json says of the horizon."""
    rows = []
    for model in models:
        if model in horizon.calibration:
            rows.append(_calibration_row(model, horizon.calibration[model], at_new_sites=False))
    for model in models:
        if model.new_sites and model.new_sites in horizon.calibration:
            rows.append(_calibration_row(model, horizon.calibration[model.new_sites], at_new_sites=True))
    return {
        "time": horizon.time,
        "events": horizon.events,
        "event_free": horizon.event_free,
        "censored": horizon.censored,
        "observed": horizon.observed._asdict() if horizon.observed else None,
        "brier_without_model": horizon.brier_without_model,
        "calibration": rows,
    }


def _calibration_row(model: ModelResult, calibration: Calibration, *, at_new_sites: bool) -> dict[str, Any]:
    return {
        "encoder": model.encoder,
        "model": model.model,
        "new_sites": at_new_sites,
        "predicted": calibration.predicted,
        "groups": [_group_row(group) for group in calibration.groups],
    }


def _group_row(group: CalibrationGroup) -> dict[str, Any]:
    observed = group.observed._asdict() if group.observed else None
    return group._asdict() | {"observed": observed}


def _outcomes(target: Target, time: float) -> tuple[np.ndarray, np.ndarray]:
    """Tell who had the event by that time, and who is known not to. A last visit at that very time shows the latter."""
    has_event = target.events & (target.values <= time)
    return has_event, ~has_event & (target.values >= time)


def _censoring_weights(target: Target, time: float, draws: np.ndarray) -> np.ndarray:
    """Weigh the cases of each resample, by its own Kaplan-Meier estimate of the censoring. Unknown outcomes get 0."""
    order = np.lexsort((~target.events, target.values))  # at one time, the events come before the last visits
    has_event, is_free = _outcomes(target.of(order), time)
    is_lost = ~has_event & ~is_free
    drawn = draws[:, order]
    at_risk = drawn[:, ::-1].cumsum(axis=1)[:, ::-1]
    followed = np.cumprod(1 - drawn * is_lost / np.maximum(at_risk, 1), axis=1, dtype=float)
    weights = np.empty(draws.shape)
    weights[:, order] = drawn * ~is_lost / np.where(followed > 0, followed, 1)
    return weights
