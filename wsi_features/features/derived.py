"""What is made from features, such as vectors, models and exports: whether it is still current, and where it lies."""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from wsi_features.base.errors import RunError
from wsi_features.encoders.catalogue.cache import cache_folder
from wsi_features.features.feature_file import FeatureFile
from wsi_features.features.feature_sets import FeatureSet, PatchSet, files_of
from wsi_features.store.files import publish_private, read_json, update_json
from wsi_features.store.identity import digest

Stamp = dict[str, str]  # by slide, a digest of its features


def stamp_of(files: Mapping[str, Sequence[FeatureFile]]) -> Stamp:
    """Stamp what is made from these files, of which each slide has one for each encoder."""
    return {slide_id: digest([file.identity for file in slide_files]) for slide_id, slide_files in files.items()}


def why_outdated(stamp: Stamp, sets: Sequence[FeatureSet], slides: Iterable[str] | None = None) -> str | None:
    """Say why something with this stamp is out of date for these slides, which by default are those in the stamp."""
    files, left_out = files_of(sets, stamp if slides is None else slides)
    for slide in left_out:
        if slide.is_fault:
            return f"{slide.slide_id}: {slide.reason}"
    if stamp_of(files) != stamp:
        return "Its slides or their features have changed since it was made."
    return None


def record_use(sets: Iterable[PatchSet], folder: Path) -> None:
    """Note that a model or an export in `folder` holds these features, so that `forget` can name it.

    We write nothing into another tool's folder for this, so that note is kept in the cache.
    """
    place = str(folder.resolve())
    for features in sets:
        out = features.out
        with suppress(RunError, OSError):  # features may well be read-only
            if features.is_ours:
                update_json(out.uses / f"{digest(place)[:16]}.json", place, out.work)
            else:
                note = [str(out.root.resolve()), place]
                publish_private(cache_folder() / "uses" / f"{digest(note)[:16]}.json", json.dumps(note).encode())


def recorded_uses(sets: Iterable[PatchSet]) -> list[Path]:
    """List the folders that were made from these features. Another tool's may have been named at any of its levels."""
    places = []
    for out in {features.out for features in sets}:
        places += [read_json(path) for path in out.uses.glob("*.json")]
        root = out.root.resolve()
        for path in cache_folder().glob("uses/*.json"):
            note = read_json(path)
            if not note:
                continue
            source, place = note
            if root.is_relative_to(source) or Path(source).is_relative_to(root):
                places.append(place)
    return sorted({Path(place) for place in places if isinstance(place, str)})
