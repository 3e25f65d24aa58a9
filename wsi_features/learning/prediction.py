"""Applying all of a training's folds to another cohort."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from wsi_features.cohort.derived import record_use
from wsi_features.cohort.feature_sets import describe_left_out
from wsi_features.cohort.reader import Cohort
from wsi_features.cohort.table.labels import folded
from wsi_features.engine.events import Emit, Note, stepping, warner
from wsi_features.learning.bags import FeatureBags, SlideMoments, read_through, slide_vectors
from wsi_features.learning.cases import Cases, finished_cases
from wsi_features.learning.evaluation import NO_ENCODER, Arm, Study
from wsi_features.learning.matching import match_features
from wsi_features.learning.model_folder import FORMAT_VERSION, ModelFolder
from wsi_features.learning.models import model_called
from wsi_features.learning.models.calibration import threshold_of
from wsi_features.learning.models.protocol import Answer, Inputs
from wsi_features.learning.outcomes import read_covariates, read_outcomes
from wsi_features.learning.targets import Target
from wsi_features.learning.trained import Trained, TrainedArm
from wsi_features.options.learning import Selection
from wsi_features.store.files import write_json


def predict(trained: Trained, cohort: Cohort, to: Path, selection: Selection, emit: Emit) -> Study:
    folder, warn = ModelFolder(to), warner(emit)
    folder.require_free(folder.prediction)
    if not cohort.options.patient_column:
        cohort.table.prefer_patient_column(trained.about["patient_column"])
    sets = match_features(trained.arms, cohort.feature_sets(selection.encoder), warn)
    cases = finished_cases(cohort, list(dict.fromkeys(sets.values())), trained.about["per_slide"], emit)
    moments: SlideMoments = {}
    cases = read_through(cases, moments, emit)
    if cases.left_out:
        warn(describe_left_out(cases.all_left_out, most=20))
    labelled, target = _labels(trained, cases, emit)
    every_bags = {name: FeatureBags(features, cases, moments) for name, features in sets.items()}
    for text in _seen_in_training(trained, cases, list(every_bags.values())):
        warn(text)
    planned = list(_planned(trained.arms, cohort, cases, every_bags, emit))
    folder.clear()
    write_json(
        folder.prediction, {"format_version": FORMAT_VERSION, "arms": [arm.record for arm, _ in planned]}, folder.work
    )
    record_use(sets.values(), to)
    arms, outputs = [], dict[str, dict[str, np.ndarray]]()  # by encoder and model, each (folds, bags, outputs)
    for arm, inputs in planned:
        encoder, bags = arm.record["encoder"], every_bags.get(arm.record["encoder"])
        parts = outputs.get(NO_ENCODER, {}) | outputs.setdefault(encoder, {})
        own = outputs[encoder][arm.record["model"]] = _apply(arm, inputs, parts, bags, len(cases), folder, emit)
        predictions = np.mean([target.predictions(fold) for fold in own], axis=0)
        threshold = np.mean([threshold_of(state, target) for state in arm.folds])
        record = {**arm.record, "encoder": bags.features.label if bags else encoder}
        arms.append(
            Arm(record=record, bags=bags, predictions=predictions[None], thresholds=np.full((1, len(cases)), threshold))
        )
    return Study(
        folder=folder,
        question=trained.question,
        cases=cases,
        labelled=labelled,
        target=target,
        sites=cases.sites(selection.site),
        subgroups=selection.subgroup,
        arms=arms,
    )


def _labels(trained: Trained, cases: Cases, emit: Emit) -> tuple[np.ndarray, Target]:
    """Return the bags that have a label, and their target. A cohort need have none."""
    question, target, labelled = trained.question, trained.target, np.empty(0, int)
    if all(cases.table.find_title(name) for name in question.columns):
        found, lacking = read_outcomes(cases, question, warner(emit))
        target = replace(target, values=found.values, events=found.events)
        labelled = np.array([bag for bag in range(len(cases)) if bag not in lacking], int)
    if 0 < len(labelled) < len(cases):
        emit(
            Note(f"{len(labelled):,} of {len(cases):,} {cases.noun}s have a {question.name}, and only they are scored.")
        )
    return labelled, target


def _planned(
    arms: Sequence[TrainedArm], cohort: Cohort, cases: Cases, every_bags: Mapping[str, FeatureBags], emit: Emit
) -> Iterator[tuple[TrainedArm, Inputs]]:
    """Yield the arms that can be applied here, with their inputs. Those with covariates come after their parts."""
    for arm in sorted(arms, key=lambda arm: "+" in arm.record["model"]):
        settings, bags = arm.record["settings"], every_bags.get(arm.record["encoder"])
        described = settings.get("covariates", ())
        if missing := [item["column"] for item in described if not cases.table.find_title(item["column"])]:
            emit(Note(f"The cohort has no {' or '.join(missing)}, so the clinical models are left out.", warning=True))
        elif arm.record["encoder"] == NO_ENCODER:
            yield arm, Inputs(covariates=read_covariates(cases, described, warner(emit)))
        elif bags:
            yield (
                arm,
                Inputs(
                    bags=bags,
                    vectors=slide_vectors(cohort, bags, settings["vectors"]) if settings.get("vectors") else None,
                ),
            )


def _apply(
    arm: TrainedArm,
    inputs: Inputs,
    parts: Mapping[str, np.ndarray],
    bags: FeatureBags | None,
    count: int,
    folder: ModelFolder,
    emit: Emit,
) -> np.ndarray:
    """Compute the outputs by fold and bag. `parts` has those of the models that this one builds on."""
    model, outputs = model_called(arm.record["model"]), []
    by_fold = [
        replace(inputs, outputs={name: values[number % len(values)] for name, values in parts.items()})
        for number in range(len(arm.folds))
    ]
    for bag in stepping(emit, f"Predicting with {arm.record['encoder']}, {model.name}", range(count), count):
        answers = [model.apply(state, own, bag) for state, own in zip(arm.folds, by_fold, strict=True)]
        outputs.append([answer.outputs for answer in answers])
        if bags and model.uses_patches:
            folder.save_attention(bags, bag, _mean_answer(answers), "all")
    return np.swapaxes(outputs, 0, 1)


def _mean_answer(answers: Sequence[Answer]) -> Answer:
    scores = np.logaddexp.reduce([answer.scores for answer in answers], axis=0) - np.float32(np.log(len(answers)))  # type: ignore[arg-type]
    return Answer(answers[0].outputs, scores, np.mean([answer.evidence for answer in answers], axis=0))  # type: ignore[arg-type]


def _seen_in_training(trained: Trained, cases: Cases, every_bags: Sequence[FeatureBags]) -> Iterator[str]:
    ids, fingerprints = set(map(folded, trained.patients)), set(trained.about["fingerprints"])
    slide_ids = {name for own in trained.patients.values() for name in own}
    slides = {
        name
        for bags in every_bags
        for name, own in bags.fingerprints.items()
        if name in slide_ids or not fingerprints.isdisjoint(own)
    }
    seen = {
        "patient(s) have the id of one": sorted({name for name in cases.patients if folded(name) in ids}),
        "slide(s) have the id or the content of one": sorted(slides),
    }
    for what, names in seen.items():
        if names:
            yield f"{len(names):,} {what} that the model was trained on, such as {names[0]}. They are no test of it."
