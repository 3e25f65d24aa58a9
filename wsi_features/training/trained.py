"""A trained model with all that leads from a slide to its answer. As a file, it names no patient and holds no code."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from wsi_features.base.errors import RunError, parsing
from wsi_features.base.options.training import Question
from wsi_features.features.maps.patch_map import PatchMap
from wsi_features.store import migration
from wsi_features.store.sealed_arrays import read_sealed, under, write_sealed
from wsi_features.training.folds import is_fitted_to
from wsi_features.training.model_folder import MODEL_FILE, WITHDRAWN, ModelFolder
from wsi_features.training.models.calibration import mean_priors, mean_threshold
from wsi_features.training.models.ensemble import MEAN_OF
from wsi_features.training.models.protocol import State
from wsi_features.training.targets import Target

Record = dict[str, Any]  # what training.json says of one model on one set of features
NO_ENCODER = "none"  # of a model that looks at no image
OF_PATIENTS = ("tested", "held_out", "sampled")  # a fold's outputs for its own patients
_ABOUT = (
    "positive",
    "is_ordered",
    "per_slide",
    "patient_column",
    "balanced_calls",
    "patient_pattern",
    "pooled",
    "kinds",
)


@dataclass(frozen=True, eq=False)
class TrainedModel:
    record: Mapping[str, Any]  # its encoder, model and settings, and what its features were made with
    folds: list[State]
    training_set: State = field(default_factory=dict)  # a few numbers about its features, if it has them


@dataclass(frozen=True, kw_only=True, eq=False)
class Trained:
    """The folds of each encoder and model that a training compared.

    `about` has the question, and `patients` the slides of each patient that it was fitted to, if they are known.
    A model's record says under `tested` how it did in testing, and under `quick` when a sample settles its call,
    unless an earlier release saved it.
    """

    about: Mapping[str, Any]
    models: list[TrainedModel]
    maps: list[PatchMap] = field(default_factory=list)  # which choose its patches, or give it covariates
    patients: Mapping[str, Sequence[str]] = field(default_factory=dict)

    @property
    def target(self) -> Target:
        """Return the kind of answer that it gives, without any case."""
        asked = self.about["question"]
        classes = list(asked["classes"] or ())
        return Target(
            asked["task"],
            np.empty(0, int),
            classes,
            positive=self.about["positive"],
            is_ordered=self.about["is_ordered"],
        )

    @property
    def question(self) -> Question:
        asked = self.about["question"]
        target = self.target
        return Question(
            label=(asked["label"],) if asked["label"] else (),
            time=(asked["time"],) if asked["time"] else (),
            event=asked["event"],
            since=asked.get("since"),
            relabel=tuple(asked.get("relabel", ())),
            task=target.task,
            classes=tuple(target.classes) or None,
            positive=target.classes[target.positive] if target.is_binary else None,
        )

    @property
    def covariates(self) -> list[dict[str, Any]]:
        """Return the column and the classes of each covariate."""
        for model in self.models:
            covariates: list[dict[str, Any]] | None = model.record["settings"].get("covariates")
            if covariates:
                return covariates
        return []

    @property
    def covariates_with_ranges(self) -> list[dict[str, Any]]:
        """Return the covariates, each with the `low` and `high` of its values in training."""
        clinical = next(model for model in self.models if model.record["encoder"] == NO_ENCODER)
        return migration.covariates_with_ranges(self.covariates, clinical.folds)

    @property
    def feature_records(self) -> list[Mapping[str, Any]]:
        """Return what it records of each set of features that it needs."""
        records = [model.record for model in self.models if model.record["encoder"] != NO_ENCODER]
        records = [record for record in records if MEAN_OF not in record]
        return [*(patch_map.about["features"] for patch_map in self.maps), *records]

    def threshold(self, model: TrainedModel) -> float:
        return mean_threshold(model.folds, self.target)

    def priors(self, model: TrainedModel, case_count: int) -> np.ndarray | None:
        """Return `ModelPredictions.priors`. An earlier release's model calls the likeliest class, as it did."""
        target = self.target
        if len(target.classes) < 3:
            return None
        states = model.folds if self.about["balanced_calls"] else [{}]
        return np.tile(mean_priors(states, target), (1, case_count, 1))

    def only(self, models: Sequence[str]) -> "Trained":
        """Keep those models and the ones that they build on, or all if none is named."""
        known = list(dict.fromkeys(model.record["model"] for model in self.models))
        unknown = [name for name in models if name not in known]
        if unknown:
            raise RunError(f"It holds no model called {unknown[0]}.", f"Choose from {', '.join(known)}.")
        wanted = set(models)
        for name in models:
            wanted.update(name.split("+"))
        return replace(self, models=[model for model in self.models if not models or model.record["model"] in wanted])

    def save(self, path: Path) -> None:
        arrays: State = {}
        for number, model in enumerate(self.models):
            arrays |= {f"arms/{number}/training_set/{name}": values for name, values in model.training_set.items()}
            for fold, state in enumerate(model.folds):
                arrays |= {f"arms/{number}/{fold}/{name}": state[name] for name in state if name not in OF_PATIENTS}
        for number, patch_map in enumerate(self.maps):
            arrays |= {f"maps/{number}/weights": patch_map.weights[:1], f"maps/{number}/biases": patch_map.biases[:1]}
        models = [{**model.record, "threshold": self.threshold(model)} for model in self.models]
        maps = [{"name": patch_map.name, "about": patch_map.about} for patch_map in self.maps]
        write_sealed(path, "model", {**self.about, "arms": models, "maps": maps}, arrays)


def read_trained(path: Path) -> Trained:
    """Read a model's file, or its folder. Only the first release's folder has no such file."""
    if path.is_file():
        return _with_patients(_read_file(path), ModelFolder(path.parent))
    if (path / "labels.json").exists():
        raise RunError(f"{path} holds a model for each of several labels.", "Give the folder of one of them.")
    if not (path / MODEL_FILE).exists():
        if not migration.folds_are_the_model(ModelFolder(path).read_training()):
            raise RunError(
                f"{path} has no {MODEL_FILE}, so its training has not finished.", "Run the same train command again."
            )
        return read_folds(ModelFolder(path))
    return _with_patients(_read_file(path / MODEL_FILE), ModelFolder(path))


def _with_patients(trained: Trained, folder: ModelFolder) -> Trained:
    """Name the model's patients, if it still lies in the folder of its training."""
    with suppress(RunError, OSError, ValueError, KeyError, TypeError):  # the user may have taken the ids out
        training = folder.read_training()
        if {model.record["stamp"] for model in trained.models} <= {record["stamp"] for record in training["arms"]}:
            return replace(trained, patients=_fitted_patients(training))
    return trained


def _fitted_patients(training: Mapping[str, Any]) -> dict[str, list[str]]:
    study = training["study"]
    patient_of = training["patient_of"]
    patients: dict[str, list[str]] = {}
    for (name, slides), is_fitted in zip(study["patients"].items(), is_fitted_to(study["folds"]), strict=False):
        if is_fitted:
            patients.setdefault(patient_of.get(name, name), []).extend(slides)
    return patients


def read_folds(folder: ModelFolder, wanted: Sequence[Mapping[str, Any]] | None = None) -> Trained:
    """Gather a training from its folder: all of its models, or those with the `wanted` records."""
    training = folder.read_training()
    with parsing(RunError, f"{folder.training} is damaged", "Run the same train command again."):
        records = training["arms"] if wanted is None else wanted
        models = [_read_model(folder, record) for record in records]
        study = training["study"]
        about = {name: training[name] for name in _ABOUT}
        about |= {name: training[name] for name in ("outlines", "horizon", WITHDRAWN) if name in training}
        about |= {name: study[name] for name in ("question", "inside", "outside") if name in study}
        about["fingerprints"] = training["fitted_fingerprints"]
        return Trained(about=about, models=models, patients=_fitted_patients(training))


def _read_model(folder: ModelFolder, record: Mapping[str, Any]) -> TrainedModel:
    encoder = record["encoder"]
    paths = [folder.fold(encoder, record["model"], number) for number in range(record["fold_count"])]
    training_set = folder.finished_fold(folder.training_set(encoder), encoder) or {}
    folds = [folder.load_fold(path, record["stamp"]) for path in paths]
    return TrainedModel(record, folds, training_set)


def _read_file(path: Path) -> Trained:
    about, arrays = read_sealed(path, "model")
    about = migration.upgraded_model(about)
    models = []
    for number, record in enumerate(about.pop("arms")):
        of_model = under(f"arms/{number}/", arrays)
        folds = [under(f"{fold}/", of_model) for fold in range(record["fold_count"])]
        models.append(TrainedModel(record, folds, under("training_set/", of_model)))
    maps = []
    for number, record in enumerate(about.pop("maps")):
        of_map = under(f"maps/{number}/", arrays)
        if of_map:
            maps.append(
                PatchMap(name=record["name"], about=record["about"], weights=of_map["weights"], biases=of_map["biases"])
            )
    return Trained(about=about, models=models, maps=maps)
