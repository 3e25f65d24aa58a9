"""What the report and the viewer show: one encoder's features on one grid, or a grid that is only tiled."""

from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image

from wsi_features.cohort import pictures
from wsi_features.cohort.feature_space import FeatureSpace
from wsi_features.cohort.other_results import other_results
from wsi_features.cohort.pictures import Placed
from wsi_features.cohort.stored import Cohort, opened
from wsi_features.engine.events import Outcome
from wsi_features.errors import UnitError, parsing
from wsi_features.pages.rendering import data_address
from wsi_features.store.feature_files import Header, read_header
from wsi_features.store.folder import EncoderFolder
from wsi_features.store.hdf5 import attributes_of, open_h5

TILED = np.array([[0, 220, 90], [0, 175, 60]], np.uint8)  # two greens, so that single patches show


@dataclass(frozen=True)
class Patches:
    placed: Placed
    lost: np.ndarray
    attributes: dict[str, Any] = field(default_factory=dict)
    header: Header | None = None

    @property
    def chequered(self) -> np.ndarray:
        return TILED[(self.placed.coords // self.placed.side).sum(axis=1) % 2]


class Subject:
    def __init__(self, cohort: Cohort, folder: EncoderFolder | None) -> None:
        self.cohort, self.folder = cohort, folder
        self.name = folder.name if folder else cohort.out.tiles.name
        self._tiles = None if folder else other_results(cohort)[0]

    @cached_property
    def ids(self) -> list[str]:
        return self.cohort.slide_ids(self.folder) if self.folder else self.cohort.chosen or self.cohort.listed

    @cached_property
    def space(self) -> FeatureSpace:
        assert self.folder
        return FeatureSpace(self.cohort, self.folder)

    def outcome(self, slide_id: str) -> Outcome:
        if self.folder:
            return self.cohort.standing(self.folder, slide_id).outcome
        assert self._tiles
        return self._tiles.outcome(slide_id)

    def patches(self, outcome: Outcome) -> Patches | None:
        """Those with features, or else those of its bag. Raises UnitError if finished features are damaged."""
        if self.folder and outcome.state == "done":
            with opened(self.folder, outcome.id) as h5:
                if (header := read_header(self.folder.h5(outcome.id))) is None:
                    raise ValueError("it has changed meanwhile")
                placed = pictures.placed_by(h5["coords"][:], header.attributes)
                return Patches(placed, h5["failed_coords"][:], header.attributes, header)
        with suppress(UnitError), parsing(UnitError, "", ""), open_h5(self.cohort.out.bag(outcome.id)) as h5:
            stated = attributes_of(
                h5["coords"], ("patch_size_level0", "target_patch_size", "mpp", "level_dim", "downsample")
            )
            side, coords = int(stated["patch_size_level0"]), h5["coords"][:]
            width, height = np.round(stated["level_dim"] * stated["downsample"]).astype(int).tolist()
            scales = {
                "mpp": float(stated["mpp"]),
                "level0_mpp": float(stated["mpp"] * stated["target_patch_size"] / side),
            }
            return Patches(Placed(coords, side, (width, height)), coords[:0], scales)
        return None

    def overlay(self, slide_id: str) -> Image.Image | None:
        """The picture that tiling left, for when the slide is not at hand."""
        with suppress(OSError), Image.open(self.cohort.out.overlay(slide_id)) as image:
            return image.convert("RGB")
        return None


def subjects_of(cohort: Cohort, encoder: str | None = None) -> list[Subject]:
    if not any(cohort.out.encoders()) and not encoder and other_results(cohort):
        return [Subject(cohort, None)]
    return [Subject(cohort, folder) for folder in ([cohort.folder(encoder)] if encoder else cohort.encoder_folders())]


def map_layer(placed: Placed, colours: np.ndarray) -> dict[str, Any]:
    """A pixel for each patch, and where that picture lies on the slide, in level-0 pixels."""
    image, (x, y, width) = pictures.patch_map(placed, colours)
    return {"image": data_address(image, "png"), "box": [x, y, width, width * image.height / image.width]}
