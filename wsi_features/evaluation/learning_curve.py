"""How each model does on the same test patients when it is trained on fewer."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from wsi_features.evaluation.scored import ModelResult, Scored
from wsi_features.evaluation.statistics.intervals import Estimate, Score, Scorer
from wsi_features.evaluation.statistics.metrics import MAIN, TITLES
from wsi_features.training.folds import Folds
from wsi_features.training.predictions import Predictions

_HALF = 50
# Cross-validation adds variance where each of two patients trains the model that scores the other. Most of that is
# common to a model and its smaller self, and cancels in their difference. The factor is checked by simulation.
_GAIN_FACTOR = 1.25


class Point(NamedTuple):
    percent: int
    patients: int  # that a model was trained on, on average
    estimate: Estimate
    gain: Estimate | None  # the paired difference from this point to the last


class LearningCurve(NamedTuple):
    metric: str
    points: list[Point]  # the last is the model itself

    @property
    def in_words(self) -> str:
        """Say what the last doubling has brought, or the last step if half of the patients were too few."""
        start = next(point for point in self.points if point.percent >= _HALF)
        assert start.gain
        verdict = "so more patients would probably help"
        if start.gain.low <= 0:
            verdict = "which is no clear gain"
        return (
            f"From {start.patients:,} to {self.points[-1].patients:,} training patients, the {TITLES[self.metric]} "
            f"changed by {start.gain}, {verdict}."
        )


def learning_curves(
    predictions: Predictions | None, scored: Scored, scorer: Scorer, scores: Mapping[ModelResult, Mapping[str, Score]]
) -> dict[ModelResult, LearningCurve]:
    """Score a training's smaller models, by the `scorer` that gave the whole ones their `scores`."""
    if not predictions or not predictions.study.smaller_folds:
        return {}
    study = predictions.study
    assert study.folds
    metric = MAIN[scored.target.task]
    case_of = {name: case for case, name in enumerate(study.cases.ids)}
    cases = [case_of[name] for name in scored.ids.tolist()]
    sources = {(model.encoder, model.model): model for model in predictions.models}
    curves = {}
    for model in scored.models:
        whole = scores[model].get(metric)
        if not whole:
            continue
        points = []
        source = sources[model.encoder, model.model]
        for folds, smaller in zip(study.smaller_folds, source.smaller, strict=True):
            score = scorer.main(smaller.predictions[:, cases], model.folds)
            assert score  # it has the outcomes and the folds of the whole model
            size = _trained_patients(folds, study.cases.patients)
            points.append(Point(folds.percent, size, score.estimate(metric), gain_of(whole, score, metric)))
        whole_size = _trained_patients(study.folds, study.cases.patients)
        points.append(Point(100, whole_size, whole.estimate(metric), None))
        curves[model] = LearningCurve(metric, points)
    return curves


def gain_of(whole: Score, smaller: Score, metric: str) -> Estimate:
    """Give the paired difference between a model and the same model of fewer patients."""
    factor = whole.factor if metric == "r2" else min(whole.factor, _GAIN_FACTOR)
    return replace(whole, factor=factor).minus(replace(smaller, factor=factor), metric)


def _trained_patients(folds: Folds, patients: np.ndarray) -> int:
    """Count the patients that a model was trained on, on average over the folds."""
    validation = set(patients[folds.with_role("val")]) if folds.is_fixed else set()
    counts = [len(set(patients[part.known]) - validation) for part in folds.parts]
    return round(float(np.mean(counts)))


def learning_curve_checks(curves: Mapping[ModelResult, LearningCurve]) -> dict[str, Any]:
    """Give what checks.json says of the curves, which is nothing if there are none."""
    rows = [
        {
            "encoder": model.encoder,
            "model": model.model,
            "percent": point.percent,
            "training_patients": point.patients,
            "metric": curve.metric,
            **point.estimate._asdict(),
            "gain_with_all": point.gain._asdict() if point.gain else None,
        }
        for model, curve in curves.items()
        for point in curve.points
    ]
    return {"learning_curve": rows} if rows else {}
