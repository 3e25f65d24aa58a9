"""The study of `train`, resolved for a model of the user's own: the same patients, outcomes and folds."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from wsi_features.base.errors import RunError
from wsi_features.base.options.declaring import build
from wsi_features.base.options.reading import Reading
from wsi_features.base.options.study_file import STUDY_FILE, read_study
from wsi_features.base.options.training import Design, Question, Selection
from wsi_features.engine.events import LeftOut, log_event, warner
from wsi_features.features.cohort import Cohort
from wsi_features.store.identity import digest
from wsi_features.training.folds import Folds, is_fitted_to
from wsi_features.training.model_folder import ModelFolder
from wsi_features.training.resolving import Resolver
from wsi_features.training.study import Study
from wsi_features.training.trained import read_trained


def study_of_options(features: Path, encoder: str | None, options: Mapping[str, Any]) -> Study:
    """Resolve the study as `train` would with these options."""
    question = build(Question, options)
    question.require_sound()
    return _resolver(features, encoder, options).training(question, build(Design, options))


def study_of_training(features: Path, encoder: str | None, folder: Path, options: Mapping[str, Any]) -> Study:
    """Resolve the study that a training's folder holds, with the folds of its first repeat."""
    trained = read_trained(folder)
    stored = ModelFolder(folder).read_training()["study"]
    resolver = _resolver(features, encoder, {**_reading_of(folder), **options, "pool": trained.about["pooled"]})
    used = {slide_id for slides in stored["patients"].values() for slide_id in slides}
    others = [LeftOut(name, "The training left it out.") for name in resolver.sets[0].slide_ids if name not in used]
    resolver = replace(resolver, unusable={"not in the training": others})
    study = resolver.training(trained.question, Design(folds=2, per_slide=trained.about["per_slide"]))
    patients = dict(zip(study.cases.ids, study.cases.slides, strict=True))
    labels = digest([study.target.values.tolist(), study.target.events.tolist()])
    if patients != stored["patients"] or labels != stored["labels"]:
        raise RunError(
            f"{features} does not give the patients and outcomes that {folder} was trained on.",
            "Give the features and tables of that training, or train again.",
        )
    is_fixed = not all(is_fitted_to(stored["folds"]))
    return replace(study, folds=Folds(np.array([stored["folds"]]), is_fixed, study.cases.patients))


def _resolver(features: Path, encoder: str | None, options: Mapping[str, Any]) -> Resolver:
    cohort = Cohort(features, build(Reading, options), log_event)
    return Resolver(cohort, [cohort.feature_set(encoder)], build(Selection, options), Path(), warner(log_event))


def _reading_of(folder: Path) -> dict[str, Any]:
    """Recall how a training read its cohort. With several labels, the study file lies one folder up."""
    root = folder.parent if (folder.parent / "labels.json").exists() else folder
    names = {option.name for option in fields(Reading)}
    with suppress(RunError):  # an earlier release wrote none, and none is kept of a pandas table
        steps = [step for step in read_study(root / STUDY_FILE) if step.command == "train"]
        if len(steps) == 1:
            return {name: value for name, value in steps[0].options.items() if name in names}
    return {}
