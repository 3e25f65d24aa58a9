"""A trained model with all its folds, as `predict` needs it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from wsi_features.errors import RunError, parsing
from wsi_features.learning.model_folder import ModelFolder
from wsi_features.learning.models.protocol import State
from wsi_features.learning.targets import Target
from wsi_features.options.learning import Question


@dataclass(frozen=True, eq=False)
class TrainedArm:
    record: Mapping[str, Any]  # its encoder, model and settings, and what its features were made with
    folds: list[State]


@dataclass(frozen=True, kw_only=True, eq=False)
class Trained:
    """`about` has the question, and `patients` the slides that each training patient had, where they are known."""

    about: Mapping[str, Any]
    arms: list[TrainedArm]
    patients: Mapping[str, Sequence[str]] = field(default_factory=dict)

    @property
    def target(self) -> Target:
        """The kind of answer that it gives, without any bag."""
        asked = self.about["question"]
        kind = {"positive": self.about["positive"], "is_ordered": self.about["is_ordered"]}
        return Target(asked["task"], np.empty(0, int), list(asked["classes"] or ()), **kind)

    @property
    def question(self) -> Question:
        asked, target = self.about["question"], self.target
        return Question(
            label=(asked["label"],) if asked["label"] else (),
            time=(asked["time"],) if asked["time"] else (),
            event=asked["event"],
            task=target.task,
            classes=tuple(target.classes) or None,
            positive=target.classes[target.positive] if target.is_binary else None,
        )


def read_trained_folder(root: Path) -> Trained:
    folder = ModelFolder(root)
    training, arms = folder.read_training(), []
    with parsing(RunError, f"{folder.training} is damaged", "Run the same train command again."):
        for record in training["arms"]:
            paths = (folder.fold(record["encoder"], record["model"], number) for number in range(record["fold_count"]))
            arms.append(TrainedArm(record, [folder.load_fold(path, record["stamp"]) for path in paths]))
        about = {
            name: training[name] for name in ("positive", "is_ordered", "per_slide", "patient_column", "fingerprints")
        }
        return Trained(
            about=about | {"question": training["study"]["question"]}, arms=arms, patients=training["study"]["patients"]
        )
