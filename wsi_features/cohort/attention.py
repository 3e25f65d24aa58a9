"""Each patch's attention, as `aggregate`, `train` and `predict` have stored it."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from wsi_features.cohort.stored import Cohort
from wsi_features.cohort.vectors.groups import finished_headers, sources_of
from wsi_features.cohort.vectors.unit import stamp_of
from wsi_features.errors import RunError, UnitError, parsing
from wsi_features.store.files import read_json
from wsi_features.store.folder import EncoderFolder, VectorFolder
from wsi_features.store.hdf5 import open_h5
from wsi_features.store.vector_files import read_vector

Attention = dict[str, np.ndarray]  # `attention` and `coords`, and `scores` where the weights may underflow


def model_folders(out: Path, given: Sequence[Path]) -> list[Path]:
    """Those that were given, and any that lie directly in the output folder."""
    for path in given:
        if not (path / "attention").is_dir():
            raise RunError(
                f"{path} holds no attention.", "Give the folder of train or predict, with --model attention."
            )
    inside = sorted(path.parent for name in ("training", "prediction") for path in out.glob(f"*/{name}.json"))
    return list({path.resolve(): path for path in [*given, *inside]}.values())


def attention_of(
    cohort: Cohort, folder: EncoderFolder, slide_id: str, coords: np.ndarray, models: Sequence[Path]
) -> dict[str, Attention]:
    """By the name of the method or the model. What does not line up with these rows is left out."""
    readers: dict[str, Callable[[], Attention | None]] = {}
    for vectors in folder.all_vectors():
        readers[vectors.root.name] = partial(_of_method, cohort, vectors, slide_id)
    for model in models:
        for name in (folder.name, f"{cohort.out.root.name}/{folder.name}"):
            if (path := model / "attention" / name / f"{slide_id}.h5").exists():
                readers[model.resolve().name] = partial(_of_model, path)
    found = {}
    for name, read in readers.items():
        with suppress(UnitError, RunError):
            if (arrays := read()) and np.array_equal(arrays.get("coords", ()), coords):
                found[name] = arrays
    return found


def ranking(arrays: Attention) -> np.ndarray:
    scores = arrays.get("scores")
    return scores.ravel() if scores is not None and scores.size == len(scores) else arrays["attention"]


def _of_model(path: Path) -> Attention:
    with parsing(UnitError, f"{path} is damaged", "Train again."), open_h5(path) as h5:
        return {name: h5[name][:] for name in h5}


def _of_method(cohort: Cohort, vectors: VectorFolder, slide_id: str) -> Attention | None:
    if not isinstance(recipe := read_json(vectors.recipe_path), dict):
        return None
    unit_id = cohort.entry(slide_id).columns.get(recipe["by"], "") if "by" in recipe else slide_id
    if not (arrays := read_vector(vectors.vector(unit_id))) or "attention" not in arrays:
        return None
    slides = [name.decode(errors="surrogateescape") for name in arrays["slides"]]
    sources = sources_of(finished_headers(cohort, [cohort.folder(name) for name in recipe["features"]], slides))
    if slide_id not in slides or not read_vector(vectors.vector(unit_id), stamp_of(recipe, sources)):
        return None
    rows = arrays["slide"] == slides.index(slide_id)
    return {name: arrays[name][rows] for name in ("attention", "scores", "coords") if name in arrays}
