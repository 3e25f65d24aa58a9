"""The models that a study asks for, and what training.json records of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from wsi_features.base.options.training import Design
from wsi_features.features.cohort import Cohort
from wsi_features.features.compatibility import record_of
from wsi_features.store.identity import digest
from wsi_features.training.bags import FeatureBags, slide_vectors
from wsi_features.training.ensembles import ensemble_records
from wsi_features.training.extending import without_ranges
from wsi_features.training.fitted import fitted_outlines
from wsi_features.training.folds import is_fitted_to
from wsi_features.training.model_folder import FORMAT_VERSION
from wsi_features.training.models import model_called
from wsi_features.training.models.clinical import Clinical, WithClinical
from wsi_features.training.models.protocol import ModelInputs
from wsi_features.training.study import Study
from wsi_features.training.trained import NO_ENCODER, Record


class PlannedModel(NamedTuple):
    record: Record
    inputs: ModelInputs
    bags: FeatureBags | None


@dataclass(frozen=True, eq=False)
class Plan:
    """A study whose features have been read, with its models. Nothing has been written for it yet."""

    resolved: Study  # as the tables alone gave it, which is how `status` sees it
    study: Study
    bag_sets: list[FeatureBags]  # one for each encoder
    models: list[PlannedModel]
    training: Record  # for training.json
    replaces: bool  # the folder holds results of another study


def shared_record(study: Study, design: Design) -> Record:
    """Collect all that the models of one folder must share."""
    question = study.question
    target = study.target
    folds = study.folds
    assert folds
    asked: Record = {
        "label": question.label[0] if question.label else None,
        "time": ",".join(question.time) or None,
        "event": question.event,
        "task": target.task,
        "classes": target.classes or None,
    }
    # These are absent while they are unset, so that the folds of an earlier release stay current.
    if question.since:
        asked["since"] = question.since
    if question.relabel:
        asked["relabel"] = list(question.relabel)
    shared: Record = {
        "question": asked,
        "seed": design.seed,
        "patients": dict(zip(study.cases.ids, study.cases.slides, strict=True)),
        "labels": digest([target.values.tolist(), target.events.tolist()]),
        "folds": folds.assigned[0].tolist(),
    }
    models_per_repeat = len(folds.parts) // design.repeats
    if folds.is_fixed and models_per_repeat > 1:
        shared["models_averaged"] = models_per_repeat
    return shared


def planned_models(
    cohort: Cohort, study: Study, design: Design, shared: Record, bag_sets: Sequence[FeatureBags]
) -> list[PlannedModel]:
    """List the models to fit, each after those that it builds on. A stamp sums up all that decides a model."""
    assert study.folds
    clinical = _clinical_model(study, shared) if study.covariates else None
    models = [clinical] if clinical else []
    for bags in bag_sets:
        for image_model in _image_models(cohort, design, shared, bags):
            models.append(image_model)
            if clinical:
                models.append(_combined_model(image_model, clinical))
    ensembles = ensemble_records(study.ensembles, [model.record for model in models])
    models += [PlannedModel(record, ModelInputs(), None) for record in ensembles]
    for model in models:
        model.record["fold_count"] = len(study.folds.parts)
    return models


def _clinical_model(study: Study, shared: Record) -> PlannedModel:
    values = study.covariate_values
    assert values is not None
    record = {
        "encoder": NO_ENCODER,
        "model": Clinical.name,
        "stamp": digest([shared, without_ranges(study.covariates), str(values.tolist())]),
        "settings": {"covariates": study.covariates},
    }
    return PlannedModel(record, ModelInputs(covariates=values), None)


def _image_models(cohort: Cohort, design: Design, shared: Record, bags: FeatureBags) -> list[PlannedModel]:
    vectors = None
    made_with = None
    if design.vectors:
        vectors, made_with = slide_vectors(cohort, bags, design.vectors)
    files = [bags.files[slide_id] for slide_id in bags.fingerprints]
    models = []
    for name in dict.fromkeys(design.model):
        about = record_of(bags.features, bags.width, files)
        if model_called(name).uses_patches:
            settings: Record = {"epochs": design.epochs}
            inputs = ModelInputs(bags=bags)
            decisive: object = design.epochs
        else:
            settings = {"vectors": design.vectors}
            if made_with:
                about["vectors"] = made_with
            inputs = ModelInputs(bags=bags, vectors=vectors)
            values = bags.means if vectors is None else vectors
            decisive = digest(values.tolist())
        stamp = digest([shared, bags.fingerprints, name, decisive])
        models.append(PlannedModel(about | {"model": name, "stamp": stamp, "settings": settings}, inputs, bags))
    return models


def _combined_model(image: PlannedModel, clinical: PlannedModel) -> PlannedModel:
    record = image.record | {
        "model": WithClinical(image.record["model"]).name,
        "stamp": digest([image.record["stamp"], clinical.record["stamp"]]),
        "settings": image.record["settings"] | clinical.record["settings"],
    }
    return PlannedModel(record, ModelInputs(), image.bags)


def training_record(
    cohort: Cohort,
    study: Study,
    design: Design,
    *,
    sites: Sequence[str],
    shared: Record,
    models: Sequence[PlannedModel],
    bag_sets: Sequence[FeatureBags],
) -> Record:
    """Make the content of training.json."""
    cases = study.cases
    fitted_slides = []
    for slides, is_fitted in zip(cases.slides, is_fitted_to(shared["folds"]), strict=True):
        if is_fitted:
            fitted_slides += slides
    training = {
        "format_version": FORMAT_VERSION,
        "study": shared,
        "arms": [model.record for model in models],
        "positive": study.target.positive,
        "is_ordered": study.target.is_ordered,
        "balanced_calls": True,
        "per_slide": design.per_slide,
        "patient_of": dict(zip(cases.ids, cases.patients, strict=True)) if design.per_slide else {},
        "patient_column": cohort.options.patient_column,
        "patient_pattern": cohort.options.patient_pattern,
        "pooled": study.pooled,
        "kinds": study.kinds,
        "subgroups": list(study.subgroups),
        "sites": list(sites),
        "fingerprints": _fingerprints(bag_sets, cases.slide_ids),
        "fitted_fingerprints": _fingerprints(bag_sets, fitted_slides),
    }
    if study.described:
        training["described"] = list(study.described)
    if design.max_error:
        training["max_error"] = design.max_error
    if study.horizon:
        training["horizon"] = study.horizon
    if design.learning_curve:
        training["learning_curve"] = True
    outlines = fitted_outlines(bag_sets[0], fitted_slides)
    if outlines:
        training["outlines"] = outlines
    return training


def _fingerprints(bag_sets: Sequence[FeatureBags], slide_ids: Sequence[str]) -> list[str]:
    fingerprints: set[str] = set()
    for bags in bag_sets:
        for slide_id in slide_ids:
            fingerprints.update(bags.fingerprints[slide_id])
    return sorted(fingerprints)
