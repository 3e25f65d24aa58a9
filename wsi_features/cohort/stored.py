"""The slides of an output folder as its lists recorded them, and their finished files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from wsi_features.errors import RunError
from wsi_features.slides.entries import Entry
from wsi_features.slides.finding import SlideFinder
from wsi_features.store.folder import EncoderFolder, OutputFolder
from wsi_features.store.recipe import Recipe

_BLOCK_BYTES = 32 << 20


def stored_entries(out: Path, slides: Path | None = None) -> dict[str, Entry]:
    """By id. A file that has gone is None; `slides` says where the slides lie now."""
    folder, finder, entries = OutputFolder(out), slides and SlideFinder([slides]), {}
    for row in folder.listed():
        slide = Path(row["path"]) if row["path"] else None
        if finder and slide:
            slide = next(iter(finder.candidates(str(Path(*slide.parts[-2:]))) or finder.candidates(slide.name)), None)
        bag = Path(row["bag"]) if row["bag"] else folder.bag(row["slide_id"])
        slide, bag_if_there = (path if path and path.is_file() else None for path in (slide, bag))
        entries[row["slide_id"]] = Entry(
            row["slide_id"], 0, slide, bag_if_there, mpp=row["mpp"], columns=row["columns"]
        )
    return entries


def recipe_of(folder: EncoderFolder) -> Recipe:
    if (recipe := folder.stored_recipe()) is None:
        raise RunError(f"{folder.recipe_path} is damaged.", "Run extract again, which rewrites it.")
    return recipe


@contextmanager
def opened(folder: EncoderFolder, slide_id: str) -> Iterator[Any]:
    with h5py.File(folder.h5(slide_id), "r", locking=False) as h5:
        yield h5


def blocks(features: Any) -> Iterator[tuple[int, np.ndarray]]:
    """A dataset in pieces that fit in memory, each with its first row's number."""
    size = max(1, _BLOCK_BYTES * len(features) // max(1, features.nbytes))
    return ((start, features[start : start + size]) for start in range(0, len(features), size))
