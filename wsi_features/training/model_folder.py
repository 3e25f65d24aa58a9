"""The files of a training or a prediction. Models are safetensors and JSON, so opening one runs no code."""

import json
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from wsi_features.base.errors import RunError, parsing
from wsi_features.base.options.study_file import STUDY_FILE
from wsi_features.store import migration
from wsi_features.store.files import publish, read_json, storing
from wsi_features.store.gone import remove
from wsi_features.store.vector_files import arrays_checksum
from wsi_features.training.bags import FeatureBags
from wsi_features.training.models.protocol import ModelOutput, State
from wsi_features.vectors.attention import save_attention

FORMAT_VERSION = 4
LABELS_FILE = "labels.json"  # the mark of a folder that has a training for each of several labels
MODEL_FILE = "model.safetensors"
TABLE_ONE_TITLES = ("characteristic", "level")  # its first columns, by which it is known to be ours
WITHDRAWN = "withdrawn"  # the key by which `forget` marks a model, a training and a stamp
_AGAIN = "Run the same train command again."
_FIGURES = (
    "comparison",
    "learning-curve",
    "flow",
    "*-forest",
    "*-roc",
    "*-calibration",
    "*-predictions",
    "*-kaplan-meier",
    "*-effects",
    "*-confusion",
)
EFFECTS_HEADER = "encoder,model,term,adjusted,ratio,low,high,p,unit,patients,events,variance_factor,note"
_CREATOR = b"wsi-features"
_STAMP = "made_from.json"
_RESULTS = ("predictions.csv", "left_out.csv", "metrics.json", "checks.json", "results.html", MODEL_FILE, _STAMP)
_FOLDS = "models/**/fold_*.safetensors"
_OF_MODELS = (_FOLDS, "models/**/training_set.safetensors", "attention/**/*.h5")


@dataclass(frozen=True)
class ModelFolder:
    root: Path

    @property
    def training(self) -> Path:
        return self.root / "training.json"

    @property
    def prediction(self) -> Path:
        return self.root / "prediction.json"

    @property
    def stamp(self) -> Path:
        """Return the file that says what the results were made from. It is written last."""
        return self.root / _STAMP

    @property
    def table_one(self) -> Path:
        return self.root / "table1.csv"

    @property
    def has_our_table_one(self) -> bool:
        header = ",".join(TABLE_ONE_TITLES).encode()
        return self.table_one.is_file() and self.table_one.read_bytes().startswith(header)

    @property
    def work(self) -> Path:
        return self.root / ".work"

    @property
    def effects(self) -> Path:
        return self.root / "effects.csv"

    @property
    def has_other_effects(self) -> bool:
        """Whether effects.csv is a user's own, as it may be in the folder of an earlier release."""
        return self.effects.exists() and not self.effects.read_bytes().startswith(EFFECTS_HEADER.encode())

    def fold(self, encoder: str, model: str, number: int, *, new_sites: bool = False, percent: int = 100) -> Path:
        suffix = "_new_sites" if new_sites else ""
        if percent < 100:
            suffix = f"_{percent}_percent"
        return self.root / "models" / encoder / model / f"fold_{number}{suffix}.safetensors"

    @property
    def holds_models(self) -> bool:
        """Whether a training has left its model here, or any fold of it."""
        return self.training.exists() and ((self.root / MODEL_FILE).exists() or any(self.root.glob(_FOLDS)))

    @property
    def is_withdrawn(self) -> bool:
        """Whether `forget` has taken out a patient with whom the model was trained."""
        stored = read_json(self.training)
        return isinstance(stored, dict) and bool(stored.get(WITHDRAWN))

    def training_set(self, encoder: str) -> Path:
        return self.root / "models" / encoder / "training_set.safetensors"

    @property
    def heatmaps(self) -> Path:
        return self.root / "heatmaps"

    def attention(self, encoder: str, slide_id: str, model: str = "") -> Path:
        """Return a slide's file of attention. A prediction's further models of an encoder each have a subfolder."""
        return self.root / "attention" / encoder / model / f"{slide_id}.h5"

    def require_free(self, mark: Path) -> None:
        """Refuse a folder that is not new, unless it has that file of ours."""
        spared = {self.work, self.root / STUDY_FILE}  # one that was edited is never replaced
        with storing(self.root):
            is_taken = self.root.exists() and not spared.issuperset(self.root.iterdir())
        if is_taken and not _is_our_record(read_json(mark)):
            raise RunError(f"{self.root} holds other files, which this could replace.", "Give --to a new folder.")
        with storing(self.root):  # an earlier release wrote none of these, so they may be the user's
            foreign = set(self.root.glob("figures/flow.???")) - set(self.drawn_figures())
            foreign = {path for path in foreign if path.suffix in (".svg", ".pdf")}
            if self.table_one.exists() and not self.has_our_table_one:
                foreign.add(self.table_one)
            if self.has_other_effects:
                foreign.add(self.effects)
        if foreign:
            raise RunError(f"{min(foreign)} is not as wsi-features wrote it, and would be replaced.", "Rename it.")

    def why_outdated(self, stamp: Mapping[str, str]) -> str | None:
        """Say why the folder does not hold the results of a study with this stamp."""
        stored = read_json(self.stamp)
        if not isinstance(stored, dict):
            return "It has not been run to its end."
        if stored.get(WITHDRAWN):
            return "A patient has been withdrawn from it."
        changed = [name for name in stamp if stored.get(name) != stamp[name]]
        if changed:
            *others, last = changed
            named = f"{', '.join(others)} and {last}" if others else last
            return f"Its {named} have changed."
        expected = [name for name in _RESULTS if name != MODEL_FILE or self.training.exists()]
        for name in expected:
            if not (self.root / name).exists():
                return f"Its {name} is missing."
        return None

    def drawn_figures(self) -> list[Path]:
        named = (path for pattern in _FIGURES for path in self.root.glob(f"figures/{pattern}.???"))
        return [path for path in named if path.suffix in (".svg", ".pdf") and _CREATOR in path.read_bytes()]

    def saved_folds(self) -> list[Path]:
        return list(self.root.glob(_FOLDS))

    def clear(self, spared: Collection[Path] = ()) -> None:
        """Remove our own results. The stamp goes first, so that what a kill leaves is not taken for a whole."""
        self.remove([self.stamp, *(self.root / name for name in _RESULTS)])
        self.remove(self.drawn_figures())
        if self.has_our_table_one:
            self.remove([self.table_one])
        if not self.has_other_effects:
            self.remove([self.effects])
        drawn = {path.stem for path in self.root.glob("attention/**/*.h5")}
        self.remove([path for path in self.heatmaps.glob("**/*.png") if path.stem in drawn])
        self.remove([path for pattern in _OF_MODELS for path in self.root.glob(pattern) if path not in spared])

    def remove(self, paths: Sequence[Path]) -> None:
        with storing(self.root):
            for path in paths:
                remove(path)

    def read_training(self) -> dict[str, Any]:
        stored: Any = read_json(self.training)
        if not _is_our_record(stored):
            raise RunError(f"{self.root} holds no trained model.", "Give the folder that was train's --to.")
        if stored["format_version"] > FORMAT_VERSION:
            raise RunError(f"{self.root} was written by a newer wsi-features.", "Upgrade wsi-features.")
        with parsing(RunError, f"{self.training} is damaged", _AGAIN):
            return migration.upgraded_training(stored, self.root)

    def save_fold(self, path: Path, state: State, stamp: str) -> None:
        state = {name: np.ascontiguousarray(values) for name, values in state.items()}
        content = safetensors.numpy.save(state, {"made_from": json.dumps([stamp, arrays_checksum(state)])})
        publish(path, lambda file: file.write(content), self.work)

    def load_fold(self, path: Path, stamp: str) -> State:
        with (
            parsing(RunError, f"The model {path} is missing, damaged or outdated", _AGAIN),
            safetensors.safe_open(path, "np") as file,
        ):
            state = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            if json.loads(file.metadata()["made_from"]) != [stamp, arrays_checksum(state)]:
                raise ValueError("it does not match its record")
            return migration.upgraded_fold(state)

    def finished_fold(self, path: Path, stamp: str) -> State | None:
        with suppress(RunError):
            return self.load_fold(path, stamp)
        return None

    def save_attention(self, bags: FeatureBags, case: int, answer: ModelOutput, fold: str, model: str = "") -> None:
        """Write a file for each of the case's slides. The attention sums to 1 over all of them."""
        assert answer.evidence is not None
        arrays = {"evidence": answer.evidence.astype(np.float32)}
        if answer.scores is not None:
            arrays |= {"scores": answer.scores, "attention": np.exp(answer.scores)}
            arrays["relative"] = arrays["attention"] * np.float32(len(answer.scores))
        start = 0
        for slide_id in bags.slides[case]:
            file = bags.files[slide_id]
            rows = {name: values[start : start + file.count] for name, values in arrays.items()}
            save_attention(self.attention(bags.features.label, slide_id, model), slide_id, file, rows, fold, self.work)
            start += file.count


def _is_our_record(stored: object) -> bool:
    return isinstance(stored, dict) and "format_version" in stored
