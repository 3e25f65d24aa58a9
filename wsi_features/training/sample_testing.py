"""Testing a training's models on samples of their held-out bags, which gives each its rule for `predict --quick`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from wsi_features.features.feature_file import FeatureFile
from wsi_features.training import quick_rule
from wsi_features.training.bags import FeatureBags
from wsi_features.training.folds import NOT_TESTED
from wsi_features.training.models.calibration import priors_of, threshold_of
from wsi_features.training.models.protocol import State
from wsi_features.training.study import Study

SAMPLED = "sampled"  # in a fold's state: the outputs for the samples of its tested bags, (T, S, K)


def whole_count(file: FeatureFile) -> int:
    """Count the rows that the file would have if it were no sample. For a choice of regions that is not known."""
    return file.sampled_from if file.sampled_from and file.source is file else file.count


def samples_to_test(bags: FeatureBags | None, case: int) -> list[np.ndarray]:
    """Choose the samples of a held-out bag. There are none if too few bags are large enough to give a rule."""
    if bags is None or (bags.counts >= quick_rule.LEAST_PATCHES).sum() < quick_rule.LEAST_PATIENTS:
        return []
    files = [bags.files[slide_id] for slide_id in bags.slides[case]]
    return quick_rule.samples_of([file.coords() for file in files])


def rule_from_folds(study: Study, bags: FeatureBags, states: Sequence[State], *, takes_vectors: bool) -> dict[str, Any]:
    """Make a model's stopping rule from the folds of the first repeat, in which each patient is tested once."""
    target = study.target
    assert study.folds
    if target.task == "regression":
        return {"why_not": "it predicts a number, so there is no call to settle"}
    if takes_vectors:
        return {"why_not": "it takes a slide encoder's vectors, which need every patch"}
    if any(file.sample for file in bags.files.values()):
        return {"why_not": "it was trained on samples, and takes a sample of the same size"}
    is_large = (study.folds.numbers[0] != NOT_TESTED) & (bags.counts >= quick_rule.LEAST_PATCHES)
    patients = len(set(study.cases.patients[is_large]))
    if patients < quick_rule.LEAST_PATIENTS:
        return {"why_not": quick_rule.too_few(patients)}
    parts = []
    for fold, state in enumerate(states[: len(study.folds.names)]):
        if SAMPLED not in state:
            return {"why_not": "its folds were not tested on samples; train it again, with --overwrite"}
        cases = np.flatnonzero(study.folds.numbers[0] == fold)
        whole = _margins(study, state, state["tested"])
        sampled = np.stack([_margins(study, state, outputs) for outputs in state[SAMPLED]])
        parts.append((whole, sampled, bags.counts[cases], study.cases.patients[cases]))
    columns = [np.concatenate(by_fold) for by_fold in zip(*parts, strict=True)]
    return quick_rule.stopping_rule(quick_rule.Tested(*columns))


def _margins(study: Study, state: State, outputs: np.ndarray) -> np.ndarray:
    target = study.target
    return quick_rule.margins(
        target, target.predictions(outputs), threshold_of(state, target), priors_of(state, target)
    )
