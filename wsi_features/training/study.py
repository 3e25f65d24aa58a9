"""The Study: all that a training or a prediction takes from the user's tables and options."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from wsi_features.base.options.training import Design, Question
from wsi_features.features.criteria import Criterion
from wsi_features.features.derived import stamp_of
from wsi_features.features.feature_sets import FeatureSet
from wsi_features.store.identity import digest
from wsi_features.training.cases import Cases
from wsi_features.training.folds import NOT_TESTED, Folds
from wsi_features.training.model_folder import ModelFolder
from wsi_features.training.targets import Target


@dataclass(frozen=True, eq=False, kw_only=True)
class Study:
    """Who is in, who is out and why, each case's slides and outcome, the folds, and the models to fit.

    It is resolved before any model is fitted or applied, and holds no table. Only a training has `folds` and `design`,
    which names the models. The arrays are by case, but for `target`.
    """

    folder: ModelFolder
    question: Question
    cases: Cases
    labelled: np.ndarray  # the cases that `target` is of
    target: Target
    folds: Folds | None = None
    design: Design | None = None
    ensembles: Mapping[str, list[str]] = field(default_factory=dict)  # the encoders of each, by its name
    held_out_site: str | None = None  # the column of sites that predicts the outcome, if `folds` mix those sites
    new_sites: Folds | None = None  # the folds that hold those sites out
    smaller_folds: Sequence[Folds] = ()  # those of a learning curve, the fewest patients first
    why_no_new_sites: str | None = None  # in whole sentences, if they cannot be held out
    covariates: list[dict[str, Any]] = field(default_factory=list)  # each one's column and classes
    covariate_values: np.ndarray | None = None
    horizon: float | None = None  # of a training: the time by which the probability of the event is given
    sites: dict[str, np.ndarray]
    # Those with one value here, which may differ from that of a prediction's earlier or later answers.
    single_sites: dict[str, np.ndarray] = field(default_factory=dict)
    subgroups: dict[str, np.ndarray]
    described: dict[str, np.ndarray] = field(default_factory=dict)  # the cells of further columns, for Table 1
    criteria: Mapping[str, Criterion]  # the steps of the flow that are exclusions or conditions
    where: tuple[str, ...] = ()  # the conditions, as given
    inside: tuple[str, ...] = ()  # the classes whose patches are used
    outside: tuple[str, ...] = ()
    pooled: list[str]  # the columns in which the slides are of unlike kinds
    kinds: Mapping[str, list[str]] = field(default_factory=dict)  # of the training slides, by column
    all_features: list[FeatureSet]  # the folder's, used or not, since any encoder may have a map
    summary: list[str]  # the lines that say how the tables were read

    @cached_property
    def fold_numbers(self) -> np.ndarray:
        """Return each case's fold in each repeat, or NOT_TESTED."""
        return self.folds.numbers if self.folds else np.zeros((1, len(self.cases)), int)

    @property
    def is_cross_validated(self) -> bool:
        return bool(self.fold_numbers.max() > 0)

    @property
    def is_fixed_split(self) -> bool:
        return bool(self.folds and self.folds.is_fixed)

    @property
    def lacks_covariate(self) -> np.ndarray:
        """Whether each case lacks what the clinical models need."""
        if self.covariate_values is None:
            return np.ones(len(self.cases), bool)
        return np.isnan(self.covariate_values).any(axis=1)

    @property
    def is_scored(self) -> np.ndarray:
        """Whether each labelled case is tested."""
        return self.fold_numbers[0, self.labelled] != NOT_TESTED

    def stamp(self) -> dict[str, str]:
        """Sum up each part that decides the results, under the name by which a user knows it."""
        cases = self.cases
        target = self.target
        files = {name: [by_slide[name] for by_slide in cases.files.values()] for name in cases.slide_ids}
        values = [] if self.covariate_values is None else self.covariate_values.tolist()
        groups = [_as_lists(self.sites), _as_lists(self.subgroups)]
        if self.described:
            groups.append(_as_lists(self.described))
        left_out = {step: sorted(slide.slide_id for slide in slides) for step, slides in cases.left_out.items()}
        parts = {
            "patients": [cases.patients.tolist(), cases.slides],
            "left-out slides": left_out,
            "labels": [self.labelled.tolist(), target.values.tolist(), target.events.tolist(), target.classes],
            "features": [[features.label for features in cases.files], stamp_of(files), *self.ensembles],
            "folds": self.folds.assigned.tolist() if self.folds else None,
            "covariates": [self.covariates, str(values)],
            "sites or subgroups": groups,
        }
        return {name: digest(part) for name, part in parts.items()}


def _as_lists(columns: Mapping[str, np.ndarray]) -> dict[str, list[Any]]:
    return {title: column.tolist() for title, column in columns.items()}
