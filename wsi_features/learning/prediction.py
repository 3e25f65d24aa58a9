"""Applying all of a training's folds to another cohort."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import log_softmax, logsumexp

from wsi_features.cohort.derived import record_use
from wsi_features.cohort.feature_sets import FeatureSet
from wsi_features.cohort.reader import Cohort
from wsi_features.cohort.table.labels import folded
from wsi_features.encoders.backends.devices import choose_devices
from wsi_features.encoders.catalogue.presets import canonical_name
from wsi_features.engine.events import Emit, Note
from wsi_features.errors import RunError
from wsi_features.learning import linear
from wsi_features.learning.bags import PatientBags
from wsi_features.learning.evaluation import Arm, Evaluation, patient_vectors
from wsi_features.learning.model_folder import ModelFolder, State
from wsi_features.learning.patients import Patients, finished_patients, read_target
from wsi_features.learning.targets import Target
from wsi_features.learning.training import scanners
from wsi_features.options.learning import Question, Selection
from wsi_features.store.cohort_table import matching_title
from wsi_features.store.files import write_json
from wsi_features.store.recipe import FORMAT_VERSION, Recipe


def predict(model: Path, cohort: Cohort, to: Path, selection: Selection, emit: Emit) -> Evaluation:
    trained, folder, warnings = ModelFolder(model), ModelFolder(to), list[str]()
    training = trained.read_training()
    folder.require_free(folder.prediction)
    sets = cohort.feature_sets(selection.encoder)
    pairs = _matched(training["arms"], sets, warnings)
    count = len(set(training["study"]["folds"]))
    states = [
        [trained.load_fold(trained.fold(arm["encoder"], arm["model"], n), arm["stamp"]) for n in range(count)]
        for arm, _ in pairs
    ]
    sets, titles = list(dict.fromkeys(item for _, item in pairs)), cohort.table.titles
    patients, found = finished_patients(cohort, sets, warnings)

    question = Question(**training["study"]["question"])
    named = " and ".join(question.columns)
    if all(matching_title(name, titles) for name in question.columns):
        rows, target = read_target(patients, question, warnings)
    else:
        rows, target = np.empty(0, int), Target(str(question.task), np.empty(0), list(map(str, question.classes or ())))
    if len(rows) < len(patients.ids):
        emit(Note(f"{len(patients.ids) - len(rows):,} patient(s) have no {named}, so they count in no metric."))

    has_network = any(arm["model"] == "attention" for arm, _ in pairs)
    device = choose_devices(selection.device, warnings.append)[0] if has_network else "cpu"
    every_bags = {item: PatientBags(item, found.files[item], patients.slides, emit) for item in sets}
    warnings += _seen_in_training(training, patients, list(every_bags.values()))
    folder.clear()
    write_json(
        folder.prediction,
        {"format_version": FORMAT_VERSION, "model": str(model.absolute()), "arms": [arm for arm, _ in pairs]},
        folder.work,
    )
    record_use(sets, to)
    arms = []
    for (arm, item), folds in zip(pairs, states, strict=True):
        bags = every_bags[item]
        if arm["model"] == "linear":
            vectors = patient_vectors(cohort, bags, training["vectors"])
            outputs = np.stack([linear.apply_to(state, vectors) for state in folds])
        else:
            outputs = _attend(bags, folds, folder, device, emit)
        arms.append(Arm(bags, arm["model"], np.mean([target.predictions(own) for own in outputs], axis=0)))
    sites = patients.sites(selection.site, scanners(found.files[sets[0]]))
    return Evaluation(
        folder, named, patients, rows, target, None, sites, arms, warnings, device, training["vectors"], cohort
    )


def _attend(bags: PatientBags, folds: list[State], folder: ModelFolder, device: str, emit: Emit) -> np.ndarray:
    """The outputs by fold and patient. The attention that is stored is the folds' mean."""
    from wsi_features.learning.attention import Network

    networks = [Network.restored({name: state[name] for name in state if name != "tested"}, device) for state in folds]
    outputs = []
    for patient in range(len(bags.slides)):
        answers, scores = zip(*(network.apply_to(bags.blocks(patient)) for network in networks), strict=True)
        folder.save_attention(bags, patient, logsumexp(log_softmax(scores, axis=1), axis=0), "all")
        outputs.append(answers)
    return np.swapaxes(outputs, 0, 1)


def _matched(
    arms: Sequence[Mapping[str, Any]], sets: Sequence[FeatureSet], warnings: list[str]
) -> list[tuple[Mapping[str, Any], FeatureSet]]:
    """Each trained model with the features that are like those it was trained on."""
    pairs, refusals = [], {}
    is_one_to_one = len(sets) == len({arm["encoder"] for arm in arms}) == 1
    for arm in arms:
        namesakes = [item for item in sets if is_one_to_one or _last_name(item.label) == _last_name(arm["encoder"])]
        changes = {
            item: _differences(arm, item) for item in sorted(namesakes, key=lambda item: item.label != arm["encoder"])
        }
        if fitting := next((item for item in changes if not changes[item]), None):
            pairs.append((arm, fitting))
            if "recipe" not in arm or "recipe" not in fitting.identity:
                warnings.append(
                    f"Another tool's files have no recipe, so nothing shows that {fitting.label} is as in training."
                )
        else:
            why = (
                f"were made with another recipe: {'; '.join(next(iter(changes.values())))}" if changes else "are absent"
            )
            refusals[arm["encoder"]] = f"The model's features, {arm['encoder']}, {why}."
    if not pairs:
        raise RunError(
            " ".join(refusals.values()), "Extract them with the options that the model's training.json records."
        )
    warnings += [f"{text} That model is left out." for text in refusals.values()]
    return pairs


def _last_name(name: str) -> str:
    return canonical_name(name.rpartition("/")[2].removeprefix("features_"))


def _differences(arm: Mapping[str, Any], features: FeatureSet) -> list[str]:
    if "recipe" in arm and "recipe" in features.identity:
        trained, given = (_comparable(item["recipe"]) for item in (arm, features.identity))
        return given.differences(trained)
    now = features.identity | {"width": max((file.width for file in features.files().values()), default=arm["width"])}
    return [
        f"{name} was {arm[name]} and is now {now[name]}"
        for name in ("width", "extractor")
        if name in arm and now.get(name, arm[name]) != arm[name]
    ]


def _comparable(stored: Mapping[str, Any]) -> Recipe:
    """Without what differs between two folders that one command made: an alias, and the edition of the tissue rules."""
    recipe = Recipe.from_json(stored, "training.json")
    grid = {name: value for name, value in (recipe.patches.get("grid") or {}).items() if name not in ("rules", "nest")}
    return replace(recipe, encoder=canonical_name(recipe.encoder), patches=recipe.patches | {"grid": grid or None})


def _seen_in_training(training: Mapping[str, Any], patients: Patients, every_bags: list[PatientBags]) -> Iterator[str]:
    known = training["study"]["patients"]
    ids, slide_ids = set(map(folded, known)), {name for own in known.values() for name in own}
    fingerprints = set(training["fingerprints"])
    copies = {
        name for bags in every_bags for name, own in bags.fingerprints.items() if not fingerprints.isdisjoint(own)
    }
    seen = {
        "patient(s) have the id of one": [name for name in patients.ids if folded(name) in ids],
        "slide(s) have the id or the content of one": sorted(
            copies | slide_ids & {name for own in patients.slides for name in own}
        ),
    }
    for what, names in seen.items():
        if names:
            yield f"{len(names):,} {what} that the model was trained on, such as {names[0]}. They are no test of it."
