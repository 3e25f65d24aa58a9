"""One slide of a cohort, with all that is known of its patches. Each of its files is read at most once."""

import json
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from wsi_features.base.errors import UnitError, WsiFeaturesError, if_readable
from wsi_features.engine.units import Empty
from wsi_features.extraction.bag_files import WHOLE_FILE_BYTES
from wsi_features.extraction.precut_tiles import read_tile
from wsi_features.features.feature_file import FeatureFile
from wsi_features.features.feature_sets import FeatureSet, PatchSet
from wsi_features.features.pictures.drawing import Placed, placed_by, thumbnail_of
from wsi_features.slides.bags.measures import read_measures
from wsi_features.slides.grid import PatchMeasures
from wsi_features.slides.readers import open_for_overview, open_slide
from wsi_features.slides.readers.base import Slide
from wsi_features.store.feature_files import tile_names
from wsi_features.store.hdf5 import attributes_of, open_h5
from wsi_features.store.identity import fingerprint

_TILE_AGAIN = "Run extract again, which restores the bag and embeds only what has changed."
_BAG_ATTRIBUTES = (
    "wsi_features",
    "patch_size_level0",
    "target_patch_size",
    "mpp",
    "level_dim",
    "downsample",
    "doubt",
    "scene_corners",
)


@dataclass(frozen=True)
class TiledBag:
    """A bag that our tiling made."""

    coords: np.ndarray
    attributes: dict[str, Any]  # as a feature file has them
    measures: PatchMeasures | None
    made_with: dict[str, Any]
    doubt: str
    scene_corners: list[tuple[int, int]]  # where each scene begins, if it joins several


class CohortSlide:
    """One slide's features, bag and pixels, each read when first needed. Give `file` if the features are at hand."""

    def __init__(self, patch_set: PatchSet, slide_id: str, file: FeatureFile | None = None) -> None:
        self.patch_set = patch_set
        self.id = slide_id
        self.entry = patch_set.entry(slide_id)
        if file:
            self.file = file

    @cached_property
    def file(self) -> FeatureFile | None:
        """Return its features, if it has any that may be used."""
        if isinstance(self.patch_set, FeatureSet):
            with suppress(Empty, UnitError):
                return self.patch_set.file(self.id)
        return None

    @cached_property
    def bag(self) -> TiledBag | None:
        with if_readable():  # absent, damaged or another tool's
            path = self.patch_set.out.bag(self.id)
            if path.exists():
                return _read_bag(path)
        return None

    @property
    def attributes(self) -> dict[str, Any]:
        source = self.file or self.bag
        return source.attributes if source else {}

    @cached_property
    def places(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the coordinates of the patches with features, or else of its bag's; and those of the lost patches."""
        if self.file:
            return self.file.places()
        nothing = np.empty((0, 2), np.int64)
        coords = self.bag.coords if self.bag else nothing
        return coords, nothing

    @cached_property
    def placed(self) -> Placed | None:
        """Return where its patches lie, if that is known."""
        is_known = self.file.has_coords if self.file else self.bag is not None
        return placed_by(self.places[0], self.attributes) if is_known else None

    @cached_property
    def measures(self) -> PatchMeasures | None:
        """Return what tiling measured of the patches that have features, if the folder still has their bag."""
        bag = self.bag
        if not (self.file and bag and bag.measures and bag.made_with.get("digest") == self.file.bag_digest):
            return None
        rows = rows_at(bag.coords, self.places[0])
        return bag.measures.of_rows(rows) if (rows >= 0).all() else None

    def checked_measures(self) -> PatchMeasures | None:
        """Return the measures for a result that rests on them. Raises UnitError if they have been lost."""
        if self.measures or self.entry.bag or not self.patch_set.is_ours:
            return self.measures
        path = self.patch_set.out.bag(self.id)
        if self.bag is None and not path.parent.is_dir():  # the features were passed on without any bags
            return None
        if self.bag is None:
            raise UnitError(f"Its bag, {path}, is {'damaged' if path.exists() else 'missing'}.", _TILE_AGAIN)
        if self.bag.measures:
            raise UnitError(f"Its bag, {path}, is not the one that its features were made from.", _TILE_AGAIN)
        return None

    def drawn_shares(self) -> dict[str, np.ndarray]:
        """Return each patch's share of each drawn class. Raises UnitError unless we know what is drawn on the slide."""
        measures = self.checked_measures()
        path = self.entry.annotations
        if path is None:
            return measures.class_shares if measures else {}
        if self.entry.bag:
            raise UnitError("Its annotations were not laid on its bag, which is another tool's.", "Have it tiled.")
        recorded = self.bag and self.bag.made_with.get("annotations")
        if not measures or not recorded:
            raise UnitError(f"Nothing records which of its patches lie in the regions of {path}.", _TILE_AGAIN)
        with suppress(OSError):  # if the drawing is not at hand, the record stands
            if path.is_file() and fingerprint(path, whole_below=WHOLE_FILE_BYTES) != recorded:
                raise UnitError(f"Its annotations, {path}, have changed since it was tiled.", _TILE_AGAIN)
        return measures.class_shares

    @cached_property
    def tile_names(self) -> list[str]:
        """Return each row's file name, if the slide was given as pre-cut tiles."""
        if not (self.file and self.entry.tiles):
            return []
        names = tile_names(self.file.source.path)
        rows = self.file.rows_of_source
        return names if rows is None else [names[row] for row in rows]

    def tile(self, row: int) -> Image.Image:
        """Read that row's pre-cut tile."""
        assert self.entry.tiles
        return Image.fromarray(read_tile(self.entry.tiles.path, self.tile_names[row]))

    def require_fitting(self) -> None:
        """Raise UnitError if the slide is not at hand, or if its patches would be drawn at the wrong places on it."""
        self.entry.required_slide()
        if self.file:
            self.file.require_level0()

    def open(self) -> Slide:
        """Open the slide as it was tiled."""
        self.require_fitting()
        return open_slide(self.entry.required_slide(), scene=self._scene)

    @property
    def _scene(self) -> int | None:
        # Only our own later bags lie on all of a file's scenes together.
        joins_scenes = not self.entry.bag and (bool(self.bag.scene_corners) if self.bag else self.file is None)
        if self.entry.scene:
            return self.entry.scene
        return None if joins_scenes else 0

    def thumbnail(self, side: int) -> Image.Image | None:
        """Make a picture of the whole slide. Return None if it cannot be read, or only slowly."""
        with suppress(OSError, WsiFeaturesError), open_for_overview(self.entry.required_slide(), self._scene) as slide:
            self.require_fitting()
            self.fit_to(slide)
            return thumbnail_of(slide, side)
        return None

    def fit_to(self, slide: Slide) -> None:
        """Take the extent from the slide itself, since another tool's files may not state it."""
        if self.placed:
            self.placed = self.placed._replace(extent=slide.info.levels[0][:2])

    def overlay(self) -> Image.Image | None:
        """Read the picture that tiling left, for when the slide is not at hand."""
        with suppress(OSError), Image.open(self.patch_set.out.overlay(self.id)) as image:
            return image.convert("RGB")
        return None


def rows_at(coords: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Find the row of `coords` that has each wanted place, or -1."""
    if np.array_equal(coords, wanted):
        return np.arange(len(coords))
    keys = (coords[:, 0] << 32) + coords[:, 1]
    wanted_keys = (wanted[:, 0] << 32) + wanted[:, 1]
    order = np.argsort(keys)
    rows = order[keys.searchsorted(wanted_keys, sorter=order).clip(max=len(keys) - 1)]
    return np.where(keys[rows] == wanted_keys, rows, -1)


def _read_bag(path: Path) -> TiledBag:
    with open_h5(path) as h5:
        stated = attributes_of(h5["coords"], _BAG_ATTRIBUTES)
        coords = h5["coords"][:]
        measures = read_measures(h5)
    side = int(stated["patch_size_level0"])
    size = int(stated["target_patch_size"])
    mpp = float(stated["mpp"])
    width, height = np.round(stated["level_dim"] * stated["downsample"]).astype(int).tolist()
    attributes = {"patch_size": size, "patch_size_level0": side, "mpp": mpp, "level0_mpp": mpp * size / side}
    return TiledBag(
        coords=coords,
        attributes=attributes | {"level0_width": width, "level0_height": height},
        measures=measures,
        made_with=json.loads(stated["wsi_features"]),
        doubt=str(stated.get("doubt", "")),
        scene_corners=[(int(x), int(y)) for x, y in stated.get("scene_corners", ())],
    )
