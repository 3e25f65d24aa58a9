"""What each model has predicted for a study."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from wsi_features.base.errors import Warn
from wsi_features.training.bags import FeatureBags
from wsi_features.training.cases import Cases
from wsi_features.training.referral import Referral
from wsi_features.training.sample_testing import whole_count
from wsi_features.training.study import Study
from wsi_features.training.targets import Target
from wsi_features.training.trained import NO_ENCODER


@dataclass(eq=False, kw_only=True)
class ModelPredictions:
    """One model on one set of features. Its arrays are by repeat and case, with NaN where a case is not tested."""

    record: Mapping[str, Any]
    bags: FeatureBags | None
    predictions: np.ndarray  # the classes' probabilities, or one number
    thresholds: np.ndarray
    is_older: bool = False  # an earlier release trained some of its folds
    distances: np.ndarray | None = None  # by case, from the training slides; over 1 is unlike them
    priors: np.ndarray | None = None  # of three or more classes, like `predictions`; the call is the largest p / prior
    fitted: np.ndarray | None = None  # by case, whether the model was fitted to that patient
    referral: Referral | None = None  # with --max-error
    hazards: np.ndarray | None = None  # in a training with a horizon, the baseline's cumulative hazard by then
    new_sites: ModelPredictions | None = None  # the same model, cross-validated with the sites held out
    smaller: Sequence[ModelPredictions] = ()  # and trained on each of the study's `smaller_folds`
    members: Sequence[ModelPredictions] = ()  # of an ensemble, which has no bags: this model on each encoder's features

    @property
    def encoder(self) -> str:
        return self.record["encoder"]

    @property
    def model(self) -> str:
        return self.record["model"]

    @property
    def name(self) -> str:
        return self.model if self.encoder == NO_ENCODER else f"{self.encoder}, {self.model}"

    @property
    def is_high_risk(self) -> np.ndarray:
        return self.predictions[..., 0] > self.thresholds

    def is_unlike(self, case: int) -> bool:
        return self.distances is not None and bool(self.distances[case] > 1)

    def is_referred(self, call: int, repeat: int, case: int) -> bool:
        """Whether --max-error withholds that call, which is the case's predicted class."""
        referral = self.referral
        if not referral:
            return False
        is_unlike = self.is_unlike(case) if referral.is_unlike is None else referral.is_unlike[repeat, case]
        return bool(is_unlike or self.predictions[repeat, case, call] <= referral.limits[repeat, case, call])

    def patches(self, case: int) -> tuple[int, int]:
        """Count the patches that the answer rests on, and those that the case's slides have."""
        if self.members:
            return self.members[0].patches(case)
        if not self.bags:
            return 0, 0
        files = [self.bags.files[slide_id] for slide_id in self.bags.slides[case]]
        return sum(file.count for file in files), sum(whole_count(file) for file in files)

    def calls(self, target: Target) -> np.ndarray:
        """Return the predicted class by repeat and case."""
        weighed = self.predictions if self.priors is None else self.predictions / self.priors
        repeats = zip(weighed, self.thresholds, strict=True)
        return np.array([target.calls(predictions, thresholds) for predictions, thresholds in repeats])


@dataclass(frozen=True, eq=False)
class Predictions:
    """What `train` or `predict` has found for a study."""

    study: Study
    models: list[ModelPredictions]
    device: str = "cpu"


def warn_of_unlike(models: Sequence[ModelPredictions], cases: Cases, answered: int, warn: Warn) -> None:
    """Say how many of the `answered` cases are unlike the training slides."""
    one_per_encoder = {model.encoder: model for model in models}
    for encoder, model in one_per_encoder.items():
        unlike = [name for case, name in enumerate(cases.ids) if model.is_unlike(case)]
        if unlike:
            warn(
                f"By {encoder}, {len(unlike):,} of {answered:,} {cases.noun}(s) are unlike the training slides, such "
                f"as {unlike[0]}. Check their organ, stain and scale; predictions.csv flags each."
            )
