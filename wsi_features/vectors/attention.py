"""Each patch's attention, as `aggregate`, `train` and `predict` store it."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import h5py
import numpy as np

from wsi_features.base.errors import RunError, if_readable
from wsi_features.features.cohort import Cohort
from wsi_features.features.derived import stamp_of
from wsi_features.features.feature_file import FeatureFile
from wsi_features.features.feature_sets import FeatureSet, PatchSet
from wsi_features.features.slide import CohortSlide, rows_at
from wsi_features.store import migration
from wsi_features.store.files import publish, read_json
from wsi_features.store.hdf5 import attributes_of, open_h5
from wsi_features.vectors.reading import current_arrays

Attention = dict[str, np.ndarray]  # `attention` and `coords`, and `scores` where the weights may underflow


def model_folders(root: Path, given: Sequence[Path]) -> dict[str, Path]:
    """Name the folders that were given and any that lie directly in `root`, each by as much of its path as it takes."""
    for path in given:
        if not any((path / name).exists() for name in ("attention", "predictions.csv")):
            raise RunError(f"{path} holds no attention and no predictions.", "Give the folder of train or predict.")
    inside = sorted(path.parent for name in ("training", "prediction") for path in root.glob(f"*/{name}.json"))
    if (root.resolve().parent / "prediction.json").exists():  # the features that `predict` made of slides
        inside.append(root.resolve().parent)
    paths = list(dict.fromkeys(path.resolve() for path in [*given, *inside]))
    named = {}
    for path in paths:
        length = 1
        while any(other != path and other.parts[-length:] == path.parts[-length:] for other in paths):
            length += 1
        named["/".join(path.parts[-length:])] = path
    return named


def save_attention(path: Path, slide_id: str, file: FeatureFile, arrays: Attention, fold: str, staging: Path) -> None:
    def write(arrays: Attention, out: BinaryIO) -> None:
        with h5py.File(out, "w") as h5:
            h5.update(arrays)
            h5.attrs.update(fold=fold, made_from=np.bytes_(json.dumps(stamp_of({slide_id: [file.source]}))))

    publish(path, partial(write, arrays | ({"coords": file.coords()} if file.has_coords else {})), staging)


def read_attention(path: Path, model: Path, slide_id: str, file: FeatureFile) -> Attention | None:
    """Return None if it is absent or damaged, or was made from other features than `file`."""
    with if_readable(), open_h5(path) as h5:
        if stamp := attributes_of(h5, ["made_from"]).get("made_from"):
            is_current = json.loads(stamp) == stamp_of({slide_id: [file.source]})
        else:
            is_current = migration.attention_is_current(model, path, file.path, file.slide_digest)
        return {name: h5[name][:] for name in h5} if is_current else None
    return None


def attention_of(cohort: Cohort, slide: CohortSlide, models: Mapping[str, Path]) -> dict[str, Attention]:
    """Gather the slide's current attention, by the name of the method or the model."""
    features, file = slide.patch_set, slide.file
    if file is None or not isinstance(features, FeatureSet):
        return {}
    found = dict(_of_methods(cohort, features, slide.id))
    for name, model in models.items():
        for part, arrays in _of_model(model, slide, file).items():
            found[f"{name} ({part or 'model'})" if part or name in found else name] = arrays
    return {name: _spread(arrays, slide.places[0]) for name, arrays in found.items() if "coords" in arrays}


def attention_files(model: Path, features: PatchSet, slide_id: str) -> dict[str, Path]:
    """Find a slide's files in a model's folder. The key is blank for the model that gives the answer."""
    # The model may have been trained on the folder of all grids, or on that of one.
    for label in (features.label, features.name, f"{features.out.root.name}/{features.name}"):
        folder = model / "attention" / label
        if folder.is_dir():
            paths = {part: folder / part / f"{slide_id}.h5" for part in ("", *_further_models(model))}
            return {part: path for part, path in paths.items() if path.exists()}
    return {}


def predicted_cohort(model: Path) -> Cohort | None:
    """Open the features that `predict` made for itself, if it was given slides."""
    if (model / "prediction.json").exists():
        with suppress(RunError, OSError):
            return Cohort(model / "features")
    return None


def predicted_twins(model: Path, slide_id: str, file: FeatureFile) -> list[FeatureFile]:
    """Find the features that `predict` made for itself of the very slide that `file` is of."""
    cohort = predicted_cohort(model)
    files = [CohortSlide(features, slide_id).file for features in cohort.whole_sets] if cohort else []
    return [twin for twin in files if twin and twin.slide_digest and twin.slide_digest == file.slide_digest]


def _of_model(model: Path, slide: CohortSlide, file: FeatureFile) -> dict[str, Attention]:
    found = {}
    for part, path in attention_files(model, slide.patch_set, slide.id).items():
        arrays = read_attention(path, model, slide.id, file)
        if arrays is None:
            for twin in predicted_twins(model, slide.id, file):
                if twin.attributes.get("patch_size_level0") == file.attributes.get("patch_size_level0"):
                    arrays = arrays or read_attention(path, model, slide.id, twin)
            if arrays and (rows_at(arrays["coords"], file.coords()) < 0).all():  # it was tiled in another way
                continue
        if arrays:
            found[part] = arrays
    return found


def _further_models(folder: Path) -> list[str]:
    """Name the models of a prediction, which may each have a folder below their encoder's."""
    stored = read_json(folder / "prediction.json")
    models = stored.get("arms", []) if isinstance(stored, dict) else []
    return list(dict.fromkeys(model["model"] for model in models))


def _spread(arrays: Attention, coords: np.ndarray) -> Attention:
    """Give the arrays a row for each of these patches, with NaN for those that --inside or --outside left out."""
    rows = rows_at(arrays["coords"], coords)
    spread = {name: values[rows].astype(np.float32) for name, values in arrays.items() if name != "coords"}
    for values in spread.values():
        values[rows < 0] = np.nan
    return spread


def ranking(arrays: Mapping[str, Any]) -> np.ndarray:
    scores = arrays.get("scores")
    return scores.ravel() if scores is not None and scores.size == len(scores) else arrays["attention"]


def _of_methods(cohort: Cohort, features: FeatureSet, slide_id: str) -> Iterator[tuple[str, Attention]]:
    for vectors in features.folder.all_vectors():
        arrays = current_arrays(cohort, features, vectors, slide_id)
        if arrays and "attention" in arrays:
            slides = [name.decode(errors="surrogateescape") for name in arrays["slides"]]
            rows = arrays["slide"] == slides.index(slide_id)
            yield (
                vectors.root.name,
                {key: arrays[key][rows] for key in ("attention", "scores", "coords") if key in arrays},
            )
