"""Each patch's attention, as `aggregate`, `train` and `predict` store it."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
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


def model_folders(root: Path, asked: Sequence[Path]) -> dict[str, Path]:
    """Find the folders of models and predictions, by name: those asked for, and any that lie directly in `root`."""
    given = [folder for path in asked for folder in _models_in(path)]
    records = [*root.glob("*/training.json"), *root.glob("*/prediction.json")]
    nearby = sorted(record.parent for record in records)
    parent = root.resolve().parent
    if (parent / "prediction.json").exists():  # `root` holds the features that `predict` made of slides
        nearby.append(parent)
    paths = list(dict.fromkeys(path.resolve() for path in [*given, *nearby]))
    return {_shortest_name(path, paths): path for path in paths}


def _models_in(path: Path) -> list[Path]:
    """List the folder itself, or the folder of each label if `train` was given several."""
    if any((path / name).exists() for name in ("attention", "predictions.csv")):
        return [path]
    of_labels = sorted(record.parent for record in path.glob("*/training.json"))
    if not of_labels:
        raise RunError(f"{path} holds no attention and no predictions.", "Give the folder of train or predict.")
    return of_labels


def _shortest_name(path: Path, paths: Sequence[Path]) -> str:
    """Name a folder by as much of the end of its path as tells it from the others."""
    length = 1
    while any(other != path and other.parts[-length:] == path.parts[-length:] for other in paths):
        length += 1
    return "/".join(path.parts[-length:])


def save_attention(path: Path, slide_id: str, file: FeatureFile, arrays: Attention, fold: str, staging: Path) -> None:
    """Write a slide's attention, stamped with the features that it was made from."""
    if file.has_coords:
        arrays = arrays | {"coords": file.coords()}

    def write(out: BinaryIO) -> None:
        with h5py.File(out, "w") as h5:
            h5.update(arrays)
            stamp = stamp_of({slide_id: [file.source]})
            h5.attrs.update(fold=fold, made_from=np.bytes_(json.dumps(stamp)))

    publish(path, write, staging)


def read_attention(path: Path, model: Path, slide_id: str, file: FeatureFile) -> Attention | None:
    """Read a slide's attention, or return None if it is absent, damaged or made from other features than `file`."""
    with if_readable(), open_h5(path) as h5:
        stamp = attributes_of(h5, ["made_from"]).get("made_from")
        if stamp:
            is_current = json.loads(stamp) == stamp_of({slide_id: [file.source]})
        else:
            is_current = migration.attention_is_current(model, path, file.path, file.slide_digest)
        if is_current:
            return {name: h5[name][:] for name in h5}
    return None


def attention_of(cohort: Cohort, slide: CohortSlide, models: Mapping[str, Path]) -> dict[str, Attention]:
    """Gather the slide's current attention, by the name of the method or the model."""
    features = slide.patch_set
    file = slide.file
    if file is None or not isinstance(features, FeatureSet):
        return {}
    attention = dict(_of_methods(cohort, features, slide.id))
    for name, model in models.items():
        for part, arrays in _of_model(model, slide, file).items():
            if part or name in attention:
                attention[f"{name} ({part or 'model'})"] = arrays
            else:
                attention[name] = arrays
    return {name: _spread(arrays, slide.places[0]) for name, arrays in attention.items() if "coords" in arrays}


def labels_in_models(features: PatchSet) -> tuple[str, ...]:
    """List what a model may call these features. It may be trained on the folder of all grids, or on that of one."""
    return features.label, features.name, f"{features.out.root.name}/{features.name}"


def attention_files(model: Path, features: PatchSet, slide_id: str) -> dict[str, Path]:
    """Find a slide's files in a model's folder. The key is blank for the model that gives the answer."""
    for label in labels_in_models(features):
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
    if not cohort:
        return []
    files = [CohortSlide(features, slide_id).file for features in cohort.whole_sets]
    return [twin for twin in files if twin and twin.slide_digest and twin.slide_digest == file.slide_digest]


def _of_model(model: Path, slide: CohortSlide, file: FeatureFile) -> dict[str, Attention]:
    """Read a slide's current attention from a model's folder, under the keys of `attention_files`."""
    attention = {}
    for part, path in attention_files(model, slide.patch_set, slide.id).items():
        arrays = read_attention(path, model, slide.id, file)
        if arrays is None:
            arrays = _of_twin(path, model, slide.id, file)
        if arrays:
            attention[part] = arrays
    return attention


def _of_twin(path: Path, model: Path, slide_id: str, file: FeatureFile) -> Attention | None:
    """Read attention that `predict` made from its own features of the slide, if their patches are those of `file`."""
    arrays = None
    for twin in predicted_twins(model, slide_id, file):
        has_same_size = twin.attributes.get("patch_size_level0") == file.attributes.get("patch_size_level0")
        if has_same_size and not arrays:
            arrays = read_attention(path, model, slide_id, twin)
    if arrays and (rows_at(arrays["coords"], file.coords()) < 0).all():  # it was tiled in another way
        return None
    return arrays


def _further_models(folder: Path) -> list[str]:
    """Name a prediction's models. Any but the one that gives the answer has a folder below its encoder's."""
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
    """Return the values to rank patches by: the scores if there is one for each patch, and else the weights."""
    scores = arrays.get("scores")
    if scores is not None and scores.size == len(scores):
        return scores.ravel()
    return arrays["attention"]


def _of_methods(cohort: Cohort, features: FeatureSet, slide_id: str) -> Iterator[tuple[str, Attention]]:
    """Yield the name of each method of `aggregate` that has current attention for the slide, with that attention."""
    for vectors in features.folder.all_vectors():
        arrays = current_arrays(cohort, features, vectors, slide_id)
        if arrays and "attention" in arrays:
            slides = [name.decode(errors="surrogateescape") for name in arrays["slides"]]
            rows = arrays["slide"] == slides.index(slide_id)
            keys: tuple[str, ...] = ("attention", "scores", "coords")
            of_slide: Attention = {key: arrays[key][rows] for key in keys if key in arrays}
            yield vectors.root.name, of_slide
