"""Telling whether predict is given slides or a folder of features."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from wsi_features.base.errors import RunError
from wsi_features.base.options.extracting import SHARD_RECORDS, location
from wsi_features.base.remote.address import Access, Address
from wsi_features.features.foreign.arrays import SUFFIXES as FEATURE_SUFFIXES
from wsi_features.features.foreign.feature_set import foreign_sets
from wsi_features.slides.lists.finding import SlideFinder, is_one_slide
from wsi_features.slides.readers.storage.names import PICTURE_SUFFIXES, suffix_of
from wsi_features.store.folder import OutputFolder
from wsi_features.training.trained import Trained

Options = dict[str, Any]


def slide_inputs(inputs: Sequence[str], trained: Trained) -> Options | None:
    """Return extract's options for these inputs, or None if they are one folder of features."""
    can_extract = all("recipe" in record for record in trained.feature_records)
    if not inputs:
        raise RunError("Nothing is named to predict for.", "Give slides, a folder, a list or a folder of features.")
    places = [location(text) for text in inputs]
    missing = [place for place in places if isinstance(place, Path) and not place.exists()]
    if missing:
        raise RunError(f"{missing[0]} does not exist.", "Give slides, a folder, a list or a folder of features.")
    for place in places:
        if isinstance(place, Path) and place.is_file() and place.suffix.lower() in FEATURE_SUFFIXES:
            choice = shlex.quote(f"slide_id={place.stem}")
            raise RunError(
                f"{place} is one file of features, and predict takes their whole folder.",
                f"Give that folder, and choose the slide with --where {choice}.",
            )
    first = places[0]
    if len(places) == 1 and not is_one_slide(first):
        if isinstance(first, Path) and first.is_file():
            return {"csv": first}
        if isinstance(first, Path) and _means_features(first, can_extract):
            return None
        return {"slides": inputs[0]}
    files = []
    for text, place in zip(inputs, places, strict=True):
        if isinstance(place, Address) or is_one_slide(place):
            files.append(text)
        elif place.is_dir() and not _means_features(place, can_extract):
            files += [str(path) for _, path in SlideFinder([place], Access()).everything()]
        else:
            raise RunError(f"{place} is no slide, and no folder of slides.", "Give a list or features alone.")
    return {"files": tuple(files)}


def _means_features(root: Path, can_extract: bool) -> bool:
    """Whether a folder is given for its features.

    A folder of slides stays one, whatever features lie below it, since those may lack some of the slides.
    """
    out = OutputFolder(root)
    if out.grids() or any(out.encoders()) or (root / "recipe.json").exists() or (root / SHARD_RECORDS).exists():
        return True
    if can_extract and _holds_slides(root):
        return False
    try:
        return bool(foreign_sets(root, lambda _: None))
    except RunError:
        return False


def _holds_slides(root: Path) -> bool:
    """Whether a folder holds slides. Masks and thumbnails, which other tools keep in subfolders, do not count."""
    slides = (path for _, path in SlideFinder([root], Access()).everything())
    return any(path.parent == root or not suffix_of(path.name, PICTURE_SUFFIXES) for path in slides)
