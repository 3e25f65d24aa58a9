"""Predictions judged against the labels, and written as tables."""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import combinations
from typing import Any

import numpy as np

from wsi_features.cohort.reader import Cohort
from wsi_features.cohort.vectors.reading import current_table
from wsi_features.errors import RunError
from wsi_features.learning.bags import PatientBags
from wsi_features.learning.confounding import robustness_index, site_alone
from wsi_features.learning.metrics import CHANCE, MAIN, TITLES, Estimate, Resampled
from wsi_features.learning.model_folder import ModelFolder
from wsi_features.learning.patients import Patients
from wsi_features.learning.targets import Target
from wsi_features.store.files import write_json
from wsi_features.store.spreadsheet import write_table


@dataclass(eq=False)
class Arm:
    """One model on one set of features."""

    bags: PatientBags
    model: str
    predictions: np.ndarray  # for each patient: the classes' probabilities, or one number
    metrics: dict[str, Estimate] = field(default_factory=dict)

    @property
    def encoder(self) -> str:
        return self.bags.features.label

    @property
    def name(self) -> str:
        return f"{self.encoder}, {self.model}"


@dataclass(eq=False)
class Evaluation:
    folder: ModelFolder
    question: str  # the column that is predicted
    patients: Patients
    labelled: np.ndarray  # the rows of the patients that `target` is of
    target: Target
    folds: np.ndarray | None  # None for a prediction, which all the folds' models make together
    sites: dict[str, np.ndarray]
    arms: list[Arm]
    warnings: list[str]
    device: str
    vectors: str | None  # the method whose slide vectors the linear models take
    cohort: Cohort
    design: str = ""  # how the folds were made, in words
    differences: list[tuple[Arm, Arm, Estimate]] = field(default_factory=list)
    site_scores: dict[str, Estimate] = field(default_factory=dict)
    robustness: dict[tuple[str, str], float] = field(default_factory=dict)  # by encoder and column

    @property
    def main(self) -> str:
        return MAIN[self.target.task]

    @property
    def caveat(self) -> str:
        """On the intervals."""
        if any((found := arm.metrics.get(self.main)) and found.low == found.high for arm in self.arms):
            return "Where no patient is ranked wrongly they shrink to a point, which overstates how sure the result is."
        return ""

    def judge(self, seed: int) -> None:
        if not len(self.labelled):
            return
        resampled, main = Resampled(self.target, seed), self.main
        scores = {arm: resampled.scores(arm.predictions[self.labelled]) for arm in self.arms}
        if not all(scores.values()):
            self.warnings.append("The labelled patients all have the same outcome, so there are no metrics.")
            return
        for arm in self.arms:
            arm.metrics = {name: Estimate.of(values) for name, values in scores[arm].items()}
        for first, second in combinations(sorted(self.arms, key=lambda arm: -scores[arm][main][0]), 2):
            self.differences.append((first, second, Estimate.of(scores[first][main] - scores[second][main])))
        for title, sites in self.sites.items():
            self._judge_site(title, sites[self.labelled], resampled, seed)

    def prediction_rows(self) -> tuple[list[str], list[list[Any]]]:
        """With their titles. A cell without a value is None."""
        target = self.target
        truth = {int(row): self._truth(number) for number, row in enumerate(self.labelled)}
        extra = ["event"] if target.task == "survival" else [f"p_{name}" for name in target.classes]
        rows: list[list[Any]] = []
        for arm in self.arms:
            for row, (patient, values) in enumerate(zip(self.patients.ids, arm.predictions.tolist(), strict=True)):
                label, *event = truth.get(row, (None, None) if target.task == "survival" else (None,))
                predicted = [target.classes[int(np.argmax(values))], *values] if target.classes else [*values, *event]
                rows.append(
                    [
                        arm.encoder,
                        arm.model,
                        patient,
                        None if self.folds is None else str(self.folds[row]),
                        label,
                        *predicted,
                    ]
                )
        return ["encoder", "model", "case_id", "fold", "label", "prediction", *extra], rows

    def write(self) -> None:
        (titles, rows), root, work = self.prediction_rows(), self.folder.root, self.folder.work
        write_table(
            root / "predictions.csv", titles, (["" if cell is None else str(cell) for cell in row] for row in rows)
        )
        checks = {
            "differences": [
                {"first": first.name, "second": second.name, "metric": self.main, **found._asdict()}
                for first, second, found in self.differences
            ],
            "site_alone": [
                {"column": title, "metric": self.main, **found._asdict()} for title, found in self.site_scores.items()
            ],
            "robustness_index": [
                {"encoder": key[0], "column": key[1], "value": value} for key, value in self.robustness.items()
            ],
            "warnings": self.warnings,
        }
        write_json(root / "checks.json", checks, work)
        write_json(root / "metrics.json", self.metric_rows(), work)

    def metric_rows(self) -> list[dict[str, Any]]:
        return [
            {"encoder": arm.encoder, "model": arm.model, "metric": name, **found._asdict()}
            for arm in self.arms
            for name, found in arm.metrics.items()
        ]

    def _truth(self, number: int) -> tuple[object, ...]:
        target = self.target
        if target.classes:
            return (target.classes[target.values[number]],)
        return (float(target.values[number]), *([int(target.events[number])] if target.task == "survival" else []))

    def _judge_site(self, title: str, sites: np.ndarray, resampled: Resampled, seed: int) -> None:
        if found := site_alone(self.target, sites, resampled, seed):
            self.site_scores[title] = found
            if found.low > CHANCE[self.main]:
                is_held_out = self.folds is not None and len(set(zip(sites, self.folds, strict=True))) == len(
                    set(sites)
                )
                remedy = "" if is_held_out or self.folds is None else f" Test that with --hold-out-by {title}."
                self.warnings.append(
                    f"The {title} alone predicts {self.question}, with {TITLES[self.main]} {found}, so a model may "
                    f"be learning the {title}.{remedy}"
                )
        for bags in dict.fromkeys(arm.bags for arm in self.arms) if self.target.classes else ():
            if (index := robustness_index(bags.means[self.labelled], self.target.values, sites)) is not None:
                self.robustness[bags.features.label, title] = index


def patient_vectors(cohort: Cohort, bags: PatientBags, method: str | None) -> np.ndarray:
    """The mean of each patient's patches, or of the slide vectors that `aggregate` made with that method."""
    features = bags.features
    if method is None:
        return bags.means
    if not features.folder.vectors(method).table.exists():
        raise RunError(
            f"{features.label} has no vectors of {method}.", f"Run aggregate --with {method}, or choose with --encoder."
        )
    table = current_table(cohort, features, features.folder.vectors(method))[0]
    vectors = dict(zip(table.ids, table.features, strict=True))
    if missing := [name for own in bags.slides for name in own if name not in vectors]:
        raise RunError(
            f"{len(missing):,} slide(s) have no vector of {method}, such as {missing[0]}.", "Run aggregate again."
        )
    return np.stack([np.mean([vectors[name] for name in own], axis=0) for own in bags.slides])
