"""The features of the slides that make up one vector, as one bag."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from wsi_features.encoders.slide.rows import chosen_blocks
from wsi_features.features.feature_file import FeatureFile


class JoinedRows:
    """The slides lie side by side, a patch apart, at the first one's scale. With `limit`, it is a fixed sample."""

    def __init__(self, files: Sequence[FeatureFile], limit: int | None) -> None:
        self._files = files
        self.count = sum(file.count for file in files)
        self.side: int = files[0].attributes["patch_size_level0"]
        self.is_chosen: np.ndarray | None = None
        if limit and self.count > limit:
            self.is_chosen = np.random.RandomState(0).permutation(self.count) < limit

    @cached_property
    def own_coords(self) -> list[np.ndarray]:
        """Return each slide's coordinates, at its own level 0."""
        return [file.coords() for file in self._files]

    @cached_property
    def coords(self) -> np.ndarray:
        placed, left = [], 0
        for coords, file in zip(self.own_coords, self._files, strict=True):
            placed.append(coords * self.side // file.attributes["patch_size_level0"] + (left, 0))
            left = (placed[-1][:, 0].max() // self.side + 2) * self.side
        return np.concatenate(placed)[slice(None) if self.is_chosen is None else self.is_chosen]

    def blocks(self) -> Iterator[np.ndarray]:
        blocks = (block for file in self._files for block in file.blocks())
        return blocks if self.is_chosen is None else chosen_blocks(blocks, self.is_chosen)

    def for_every_patch(self, values: np.ndarray) -> np.ndarray:
        """Spread the sample's values over all patches, with NaN for the others."""
        result = np.full((self.count, *values.shape[1:]), np.nan, np.float32)
        result[slice(None) if self.is_chosen is None else self.is_chosen] = values
        return result
