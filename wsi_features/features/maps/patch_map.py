"""A map is one linear layer on the stored features. Its scores are never stored, so they cannot be outdated."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from wsi_features.base.errors import NeedsOverwrite, RunError, UnitError
from wsi_features.features.feature_file import FeatureFile
from wsi_features.features.feature_sets import FeatureSet
from wsi_features.features.maps.names import one_called
from wsi_features.store.files import read_json, write_json
from wsi_features.store.identity import digest
from wsi_features.store.sealed_arrays import read_sealed, write_sealed
from wsi_features.tables.cells import folded

MAP_FILE = "map.safetensors"
HELD_OUT_FILE = "held_out.json"
AREAS_FILE = "areas.csv"
LEFT_OUT_FILE = "left_out.csv"
_STACK = 32  # rows in each of the small products of `logits`
_WITHDRAWN = "withdrawn"


class Scores(NamedTuple):
    classes: list[str]
    probabilities: np.ndarray  # (N, classes)
    labels: np.ndarray  # each patch's class, as an index


@dataclass(frozen=True, kw_only=True, eq=False)
class PatchMap:
    """A linear layer from features to classes, in one or several fits.

    The first fit serves all slides but those in `held_out`, whose patients it has learned from.
    """

    name: str
    about: Mapping[str, Any]  # its method, its features, and the class of each row of the layer
    weights: np.ndarray  # (fits, rows, D)
    biases: np.ndarray  # (fits, rows)
    held_out: Mapping[str, Mapping[str, int]] = field(default_factory=dict)  # the fits, by slide and by patient

    @cached_property
    def classes(self) -> list[str]:
        # Several rows may have one class, as when two clusters are given one name.
        return list(dict.fromkeys(self.about["classes"]))

    @property
    def is_learned(self) -> bool:
        return self.about["method"] not in ("clusters", "text")

    @property
    def is_withdrawn(self) -> bool:
        """Whether `forget` has taken out a patient from whom it was learned."""
        return bool(self.about.get(_WITHDRAWN))

    def require_current(self) -> None:
        if self.is_withdrawn:
            raise NeedsOverwrite(
                f"The map {self.name} is out of date: it was learned from a patient who has been withdrawn.",
                "Make it again, with `wsi-features map --learn --overwrite` and its --name.",
            )

    @property
    def first_names(self) -> list[str]:
        """Return each row's class as it was called before any --rename."""
        return self.about.get("first_names", self.about["classes"])

    @cached_property
    def identity(self) -> str:
        return digest([self.about["classes"], self.weights[0].tolist(), self.biases[0].tolist()])[:16]

    def class_called(self, name: str) -> int:
        class_name = one_called(name, self.classes)
        if class_name is None:
            raise RunError(f"The map {self.name} has no class {name!r}.", f"It has {', '.join(self.classes)}.")
        return self.classes.index(class_name)

    def fit_for(self, slide_id: str, patient: str) -> int:
        """Find the fit that has seen neither this slide nor its patient."""
        by_slide = self.held_out.get("slides", {})
        by_patient = self.held_out.get("patients", {})
        return by_slide.get(slide_id) or by_patient.get(folded(patient), 0)

    def fit_for_content(self, file: FeatureFile) -> int:
        """Find the fit that has not seen this slide, under whatever name it now has."""
        drawn = self.about.get("drawn")
        if not drawn:
            return 0
        return drawn.get(core_fingerprint_of(file), drawn.get(fingerprint_of(file), 0))

    def logits(self, rows: np.ndarray, fit: int = 0) -> np.ndarray:
        # BLAS has a kernel for small products that is twice as quick as its usual one, so the rows go in as a stack.
        stacked, rest = np.split(rows, [len(rows) // _STACK * _STACK])
        products = (stacked.reshape(-1, _STACK, rows.shape[1]) @ self.weights[fit].T).reshape(-1, len(self.biases[fit]))
        products = np.concatenate([products, rest @ self.weights[fit].T])
        if self.about["method"] == "text":  # such a model compares directions
            products /= np.maximum(np.sqrt(np.einsum("nd,nd->n", rows, rows)), 1e-12)[:, None]
        return products + self.biases[fit]

    def scores(self, file: FeatureFile, fit: int = 0) -> Scores:
        if file.width != self.weights.shape[2]:
            raise UnitError(f"The map {self.name} was made for other features than {file.path}.", "Make it again.")
        logits = np.concatenate([self.logits(rows, fit) for rows in file.blocks()])
        odds = np.exp(logits - logits.max(axis=1, keepdims=True))
        class_of_row = np.array([self.classes.index(name) for name in self.about["classes"]])
        by_class = odds @ np.eye(len(self.classes), dtype=np.float32)[class_of_row]
        probabilities = by_class / by_class.sum(axis=1, keepdims=True)
        return Scores(self.classes, probabilities, class_of_row[logits.argmax(axis=1)])

    def save(self, folder: Path) -> None:
        # Who was held out goes into a file of its own, so that the map itself can be sent elsewhere.
        write_json(folder / HELD_OUT_FILE, self.held_out)
        write_sealed(folder / MAP_FILE, "map", self.about, {"weights": self.weights, "biases": self.biases})


def fingerprint_of(file: FeatureFile) -> str:
    """Identify a slide by its content, so that a map's file can know it without naming it."""
    if file.slide_digest:
        return file.slide_digest[:16]
    return digest([file.count, file.take(np.arange(min(file.count, 2))).tolist()])[:16]


def core_fingerprint_of(file: FeatureFile) -> str:
    """Tell apart the rows of one file, such as the cores of a microarray, which are different patients'."""
    return digest([file.slide_digest, file.bag_digest])[:16]


def read_map(path: Path, name: str) -> PatchMap:
    about, arrays = read_sealed(path, "map")
    about = {key: value for key, value in about.items() if key not in ("kind", "format_version", "sha256")}
    return PatchMap(name=name, about=about, weights=arrays["weights"], biases=arrays["biases"])


def withdraw_map(path: Path) -> None:
    """Mark the file itself, so that a copy is refused too, and drop the digests of the slides that it learned from."""
    patch_map = read_map(path, "")
    about = {**patch_map.about, _WITHDRAWN: True, "drawn": {}}
    write_sealed(path, "map", about, {"weights": patch_map.weights, "biases": patch_map.biases})


def maps_folder(features: FeatureSet) -> Path:
    return features.folder.root / "maps"


def stored_map(folder: Path) -> PatchMap:
    patch_map = read_map(folder / MAP_FILE, folder.name)
    held_out = read_json(folder / HELD_OUT_FILE)
    if len(patch_map.weights) > 1 and not (isinstance(held_out, dict) and held_out):
        raise NeedsOverwrite(
            f"{folder / HELD_OUT_FILE} is missing or damaged.", "Learn that map again, with --overwrite."
        )
    return replace(patch_map, held_out=held_out or {})
