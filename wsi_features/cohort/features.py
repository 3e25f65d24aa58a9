"""Reading a slide's features back."""

import json
import logging
import os
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from wsi_features.cohort import pictures
from wsi_features.cohort.patch_pictures import PatchPictures
from wsi_features.cohort.stored import Cohort, opened, sole_grid
from wsi_features.errors import RunError, UnitError, parsing, printable
from wsi_features.slides.bags.dialects import read_bag
from wsi_features.slides.bags.measures import read_measures
from wsi_features.slides.grid import PatchMeasures
from wsi_features.sources.slides.standing import Condition, Standing
from wsi_features.store.feature_files import Header, blocks, coords_checksum, read_header
from wsi_features.store.feature_rows import REPAIR
from wsi_features.store.folder import EncoderFolder, OutputFolder
from wsi_features.store.hdf5 import open_h5
from wsi_features.store.identity import last_seen

_log = logging.getLogger("wsi_features")


@dataclass(frozen=True, eq=False, repr=False)
class Features:
    """One slide's features (N, D), and the level-0 x and y of each row's patch (N, 2).

    `tissue_share`, `sharpness` and each class in `class_shares` have a value for each row, if the bag records them.
    """

    features: np.ndarray
    coords: np.ndarray
    failed_coords: np.ndarray
    patch_size_level0: int
    mpp: float | None
    recipe: dict[str, Any]
    tissue_share: np.ndarray | None = None
    sharpness: np.ndarray | None = None
    class_shares: dict[str, np.ndarray] = field(default_factory=dict)
    _origin: tuple[Path, str, str, int | None] | None = None  # its output folder, id, encoder and checksum

    def picture(self, row: int) -> Image.Image:
        """That row's patch, read from the slide."""
        cohort, slide_id, header = self._source()
        with (patches := PatchPictures(cohort, slide_id, header)):
            rows = np.flatnonzero((patches.coords == self.coords[row]).all(axis=1))
            return patches.picture(int(rows[0]) if len(rows) == 1 else int(patches.pixels.positions[row]))

    def heatmap(
        self, values: ArrayLike, *, ranked: bool = False, opacity: float = 0.6, size: int = 1024
    ) -> Image.Image:
        """A value for each row, drawn over the slide, from violet for the lowest to yellow for the highest."""
        if (numbers := np.asarray(values, float).ravel()).shape != (len(self.coords),):
            raise RunError(f"There are {numbers.size:,} values for {len(self.coords):,} patches.", "Give one for each.")
        known = numbers[np.isfinite(numbers)]
        colours = pictures.heat_colours(numbers, None if ranked or not len(known) else (known.min(), known.max()))
        cohort, slide_id, header = self._source()
        background = pictures.thumbnail(cohort.out, cohort.entry(slide_id), size)
        return pictures.painted(background, pictures.placed_by(self.coords, header.attributes), colours, opacity, size)

    def __repr__(self) -> str:
        scale = f" at {self.mpp:.3g} µm/px" if self.mpp else ""
        return f"<Features: {self.features.shape} from {self.recipe.get('encoder')}{scale}>"

    def _source(self) -> tuple[Cohort, str, Header]:
        if self._origin is None:
            raise RunError("These features are not from an output folder.", "Get them with load_features.")
        root, slide_id, encoder, checksum = self._origin
        header = read_header((cohort := _current_cohort(root)).folder(encoder).h5(slide_id))
        if header is None or header.crc32 != checksum:
            raise RunError(f"The features of {slide_id} have changed since they were loaded.", "Load them again.")
        return cohort, slide_id, header


def load_features(out: str | os.PathLike[str], slide_id: str, encoder: str | None = None) -> Features:
    """Load a slide from an output folder. `encoder` is a folder's name, and is needed only if there are several."""
    root = sole_grid(Path(out).absolute(), encoder)
    cohort = _current_cohort(root)
    folder = cohort.folder(encoder)
    found = cohort.standing(folder, slide_id)
    header = _loadable(folder, found)
    with opened(folder, slide_id) as h5:
        coords, failed_coords = checked_coords(h5, header)
        features = np.empty(h5["features"].shape, h5["features"].dtype)
        for start, block in checked_blocks(h5, header):
            features[start : start + len(block)] = block
        recipe = json.loads(h5.attrs["recipe"])
    attributes = header.attributes
    measures = measures_of(cohort.out, slide_id, header, failed_coords)
    footprint, mpp = attributes["patch_size_level0"], attributes.get("mpp")
    others = measures._asdict() if measures else {}
    return Features(
        features,
        coords,
        failed_coords,
        footprint,
        mpp,
        recipe,
        **others,
        _origin=(root, slide_id, folder.name, header.crc32),
    )


def measures_of(out: OutputFolder, slide_id: str, header: Header, failed_coords: np.ndarray) -> PatchMeasures | None:
    """Of the patches that have features, if the folder still has the bag that those were made from."""
    with suppress(UnitError):
        if (path := out.bag(slide_id)).exists() and (bag := read_bag(path)).digest == header.source["bag"]:
            with parsing(UnitError, f"{path} is damaged", REPAIR), open_h5(path) as h5:
                measures = read_measures(h5)
            places, lost = (coords[:, 0] << 32 | coords[:, 1] for coords in (bag.coords, failed_coords))
            return measures and measures.of_rows(~np.isin(places, lost))
    return None


def _current_cohort(root: Path) -> Cohort:
    settings = [*OutputFolder(root).lists.glob("*.json"), *root.glob("recipe.json"), *root.glob("*/recipe.json")]
    return _cohort(root, frozenset((path, last_seen(path.stat())) for path in settings))


@lru_cache(maxsize=2)
def _cohort(root: Path, as_of: object) -> Cohort:
    """Kept between calls, or a loop over a cohort would read its table once for each slide."""
    return Cohort(root)


def _loadable(folder: EncoderFolder, found: Standing) -> Header:
    """One slide is asked for by name, so a whole .h5 is given until a run or `verify` has ruled against it."""
    outcome, is_outdated = found.outcome, found.condition in (Condition.CHANGED, Condition.MAYBE_CHANGED)
    is_whole = is_outdated or found.condition in (Condition.DONE, Condition.NO_PT)
    if found.header is None or found.note or found.mark or not is_whole:
        raise UnitError(
            f"{found.slide_id} is {outcome.state} in {folder.root}, and cannot be loaded. {outcome.reason}".strip(),
            outcome.remedy or "See `wsi-features status`.",
        )
    if is_outdated:
        _log.warning("%s", printable(f"{found.reason} {found.remedy}"))
    return found.header


def checked_coords(h5: Any, header: Header) -> tuple[np.ndarray, np.ndarray]:
    coords, failed_coords = h5["coords"][:], h5["failed_coords"][:]
    if header.coords_crc32 not in (None, coords_checksum(coords, failed_coords)):
        raise UnitError(f"{h5.filename} is damaged: its coordinates do not match their checksum.", REPAIR)
    return coords, failed_coords


def checked_blocks(h5: Any, header: Header) -> Iterator[tuple[int, np.ndarray]]:
    """The features in pieces, as `blocks` gives them. After the last, a wrong checksum raises UnitError."""
    checksum = 0
    for start, block in blocks(h5["features"]):
        checksum = zlib.crc32(block.data, checksum)
        yield start, block
    if checksum != header.crc32:
        raise UnitError(f"{h5.filename} is damaged: its values do not match their checksum.", REPAIR)
