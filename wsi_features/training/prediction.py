"""Applying all of a training's folds to another cohort."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from wsi_features.cohort.derived import record_use
from wsi_features.cohort.feature_sets import FeatureSet
from wsi_features.cohort.likeness import match_features
from wsi_features.cohort.maps.atlas import BoundMap
from wsi_features.cohort.reader import Cohort
from wsi_features.engine.events import Emit, Note, stepping, warner
from wsi_features.errors import RunError
from wsi_features.options.learning import Predicting, Selection
from wsi_features.store.files import write_json
from wsi_features.tables.cells import folded, title_key
from wsi_features.training.bags import FeatureBags, SlideMoments, read_through, slide_vectors
from wsi_features.training.cases import Cases
from wsi_features.training.model_folder import FORMAT_VERSION, ModelFolder
from wsi_features.training.models import model_called
from wsi_features.training.models.calibration import as_evidence
from wsi_features.training.models.protocol import Answer, Inputs, State
from wsi_features.training.novelty import relative_distances
from wsi_features.training.predictions import Arm, Predictions
from wsi_features.training.resolving import NO_FEATURES, Resolver, announce
from wsi_features.training.study import Study
from wsi_features.training.targets import Target
from wsi_features.training.trained import NO_ENCODER, Trained, TrainedArm


class Prediction:
    """A trained model, and the study that it is to be applied to."""

    def __init__(
        self, trained: Trained, cohort: Cohort, to: Path, selection: Selection, *, options: Predicting, emit: Emit
    ) -> None:
        _recall_patients(trained, cohort)
        self._trained = trained
        self._emit = emit
        self._sets = _matched_sets(trained, cohort, selection, emit)
        self._resolver = Resolver(cohort, list(dict.fromkeys(self._sets.values())), selection, to, warner(emit))
        asked = trained.question
        event = asked.event and (options.event or asked.event)
        self._question = replace(asked, relabel=(*options.relabel, *asked.relabel), event=event)
        self.study = self._resolver.prediction(trained, self._question)

    def run(self) -> Predictions:
        study = self.study
        study.folder.require_free(study.folder.prediction)
        moments: SlideMoments = {}
        if damaged := read_through(study.cases, moments, self._emit):
            resolver = replace(self._resolver, unusable={NO_FEATURES: damaged}, warn=lambda _: None)
            study = resolver.prediction(self._trained, self._question)
        announce(study, self._emit)
        return _predict(self._trained, study, self._resolver.cohort, self._sets, moments=moments, emit=self._emit)


def _predict(
    trained: Trained, study: Study, cohort: Cohort, sets: Mapping[str, FeatureSet], *, moments: SlideMoments, emit: Emit
) -> Predictions:
    folder = study.folder
    cases = study.cases
    target = study.target
    warn = warner(emit)
    every_bags = {name: FeatureBags(features, cases, moments) for name, features in sets.items()}
    for text in _seen_in_training(trained, cases, list(every_bags.values())):
        warn(text)
    planned = list(_planned(trained.arms, cohort, study, every_bags, emit))
    folder.clear()
    write_json(
        folder.prediction, {"format_version": FORMAT_VERSION, "arms": [arm.record for arm, _ in planned]}, folder.work
    )
    record_use(sets.values(), folder.root)
    arms, outputs = [], dict[str, dict[str, np.ndarray]]()  # by encoder and model, each (folds, bags, outputs)
    for arm, inputs in planned:
        encoder, bags = arm.record["encoder"], every_bags.get(arm.record["encoder"])
        parts = outputs.get(NO_ENCODER, {}) | outputs.setdefault(encoder, {})
        others = [other.record for other, _ in planned if other is not arm and other.record["encoder"] == encoder]
        shown = None if any(model_called(record["model"]).uses_patches for record in others) else bags
        bag_numbers = stepping(emit, f"Predicting with {encoder}, {arm.record['model']}", range(len(cases)), len(cases))
        own = _apply(arm, inputs, parts, bag_numbers, target=target, shown=shown, folder=folder)
        outputs[encoder][arm.record["model"]] = own
        predictions = np.mean([target.predictions(fold) for fold in own], axis=0)
        thresholds = np.full((1, len(cases)), trained.threshold(arm))
        record = {**arm.record, "encoder": bags.features.label if bags else encoder}
        arms.append(
            Arm(
                record=record,
                bags=bags,
                predictions=predictions[None],
                thresholds=thresholds,
                distances=_distances(arm, bags),
            )
        )
    for encoder, result in {result.encoder: result for result in arms}.items():
        if unlike := [name for bag, name in enumerate(cases.ids) if result.is_unlike(bag)]:
            warn(
                f"By {encoder}, {len(unlike):,} of {len(cases):,} {cases.noun}(s) are unlike the training slides, such "
                f"as {unlike[0]}. Check their organ, stain and scale; predictions.csv flags each."
            )
    return Predictions(study, arms)


def begin(to: Path) -> None:
    """Mark a folder as a prediction's, so that a run which is stopped while it extracts can go on there."""
    folder = ModelFolder(to)
    folder.require_free(folder.prediction)
    if not folder.prediction.exists():
        write_json(folder.prediction, {"format_version": FORMAT_VERSION, "arms": []}, folder.work)


def _recall_patients(trained: Trained, cohort: Cohort) -> None:
    """Look for the patients where the training found them, unless this cohort has its own way to name them."""
    if cohort.options.patient_column or cohort.options.patient_pattern:
        return
    column = trained.about["patient_column"]
    if column and title_key(column) == title_key("slide_id"):  # that each slide is a patient says nothing of these
        column = None
    is_unknown = len(cohort.table.without_patient(cohort.slide_ids)) == len(cohort.slide_ids)
    cohort.table.prefer_patient_column(column, trained.about.get("patient_pattern") if is_unknown else None)


def _matched_sets(trained: Trained, cohort: Cohort, selection: Selection, emit: Emit) -> dict[str, FeatureSet]:
    """Find each encoder's features, and choose among their patches as in training, by the model's own maps."""
    warn, own = warner(emit), []
    for patch_map in trained.maps:
        (features,) = match_features([patch_map.about["features"]], cohort.whole_sets, warn, "map").values()
        own.append(BoundMap(patch_map, features))
    cohort.atlas.maps = [*cohort.atlas.maps, *own] if cohort.options.inside or cohort.options.outside else own
    records = [arm.record for arm in trained.arms if arm.record["encoder"] != NO_ENCODER]
    sets = match_features(records, cohort.feature_sets(selection.encoder), warn) if records else {}
    inside, outside = trained.about.get("inside", []), trained.about.get("outside", [])
    if cohort.options.inside or cohort.options.outside:
        _require_like_choice(inside, outside, cohort, emit)
        return sets
    sets = sets or {NO_ENCODER: cohort.feature_sets()[0]}
    return {name: cohort.narrowed(features, inside, outside) for name, features in sets.items()}


def _require_like_choice(inside: list[str], outside: list[str], cohort: Cohort, emit: Emit) -> None:
    """Let --inside and --outside give this cohort's names for the training's classes, but not choose another way."""
    given = (sorted(cohort.options.inside), sorted(cohort.options.outside))
    sides = {"inside": inside, "outside": outside}
    trained = " and ".join(f"{side} {' or '.join(names)}" for side, names in sides.items() if names)
    if [bool(names) for names in given] != [bool(inside), bool(outside)]:
        raise RunError(
            f"--inside and --outside choose other patches than the model was trained on: {trained or 'all of them'}.",
            "Leave them out, and the patches are chosen as in training; or train with them.",
        )
    if given != (inside, outside):
        emit(Note(f"Patches: the classes that you name stand for those of the training, {trained}."))


def _distances(arm: TrainedArm, bags: FeatureBags | None) -> np.ndarray | None:
    if not (arm.training_set and bags):
        return None
    bag_numbers = range(len(bags.slides))
    return np.array([relative_distances(arm.training_set, bags.slide_means(bag)).max() for bag in bag_numbers])


def _vectors(arm: TrainedArm, cohort: Cohort, bags: FeatureBags, emit: Emit) -> np.ndarray:
    method = arm.record["settings"]["vectors"]
    vectors, made_with = slide_vectors(cohort, bags, method)
    if (trained := arm.record.get("vectors")) is None:
        warner(emit)(f"This older model does not record which weights made its vectors of {method}.")
    elif changed := [name for name in trained | made_with if trained.get(name) != made_with.get(name)]:
        raise RunError(
            f"The vectors of {method} are not made as the model's were: their {' and '.join(changed)} differ.",
            "Run aggregate again with --overwrite, and with the weights and options of the training.",
        )
    return vectors


def _planned(
    arms: Sequence[TrainedArm], cohort: Cohort, study: Study, every_bags: Mapping[str, FeatureBags], emit: Emit
) -> Iterator[tuple[TrainedArm, Inputs]]:
    """Yield the arms that can be applied here, with their inputs. Those with covariates come after their parts."""
    for arm in sorted(arms, key=lambda arm: "+" in arm.record["model"]):
        settings, bags = arm.record["settings"], every_bags.get(arm.record["encoder"])
        described = settings.get("covariates", ())
        if described and described != study.covariates:
            continue
        if arm.record["encoder"] == NO_ENCODER:
            yield arm, Inputs(covariates=study.covariate_values)
        elif bags:
            takes_vectors = settings.get("vectors") and not described
            yield arm, Inputs(bags=bags, vectors=_vectors(arm, cohort, bags, emit) if takes_vectors else None)


def _apply(
    arm: TrainedArm,
    inputs: Inputs,
    parts: Mapping[str, np.ndarray],
    bag_numbers: Iterable[int],
    *,
    target: Target,
    shown: FeatureBags | None,
    folder: ModelFolder,
) -> np.ndarray:
    """Compute the outputs by fold and bag. `parts` has those of the models that this one builds on.

    With `shown`, the patches' values are saved.
    """
    model, outputs = model_called(arm.record["model"]), []
    by_fold = [
        replace(inputs, outputs={name: values[number % len(values)] for name, values in parts.items()})
        for number in range(len(arm.folds))
    ]
    for bag in bag_numbers:
        answers = [
            model.apply(state, own, bag, explains=bool(shown)) for state, own in zip(arm.folds, by_fold, strict=True)
        ]
        outputs.append([answer.outputs for answer in answers])
        if shown and answers[0].evidence is not None:
            folder.save_attention(shown, bag, _mean_answer(answers, arm.folds, target), "all")
    return np.swapaxes(outputs, 0, 1)


def _mean_answer(answers: Sequence[Answer], states: Sequence[State], target: Target) -> Answer:
    scores = [answer.scores for answer in answers if answer.scores is not None]
    mean_scores = np.logaddexp.reduce(scores, axis=0) - np.float32(np.log(len(scores))) if scores else None
    evidence = [
        as_evidence(np.asarray(own.evidence), state, target) for own, state in zip(answers, states, strict=True)
    ]
    return Answer(answers[0].outputs, mean_scores, np.mean(evidence, axis=0))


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
