"""The features of the slides that make up one vector, as one bag."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain

import numpy as np

from wsi_features.encoders.slide.rows import chosen_blocks
from wsi_features.features.feature_file import FeatureFile


class JoinedRows:
    """The rows of several slides, which lie side by side, a patch apart, at the first one's scale.

    If they have more than `limit` patches, `coords` and `blocks` give a fixed sample of that many.
    """

    def __init__(self, files: Sequence[FeatureFile], limit: int | None) -> None:
        self._files = files
        self.count = sum(file.count for file in files)
        self.side: int = files[0].attributes["patch_size_level0"]
        self.is_chosen: np.ndarray | None = None
        if limit and self.count > limit:
            self.is_chosen = np.random.RandomState(0).permutation(self.count) < limit

    @cached_property
    def slide_coords(self) -> list[np.ndarray]:
        """Return each slide's coordinates, at its own level 0."""
        return [file.coords() for file in self._files]

    @cached_property
    def coords(self) -> np.ndarray:
        placed = []
        left = 0
        for coords, file in zip(self.slide_coords, self._files, strict=True):
            scaled = coords * self.side // file.attributes["patch_size_level0"]
            shifted = scaled + np.array([left, 0])
            placed.append(shifted)
            last_column = shifted[:, 0].max() // self.side
            left = (last_column + 2) * self.side
        return np.concatenate(placed)[self._chosen_rows]

    @property
    def _chosen_rows(self) -> np.ndarray | slice:
        return slice(None) if self.is_chosen is None else self.is_chosen

    def blocks(self) -> Iterator[np.ndarray]:
        blocks = chain.from_iterable(file.blocks() for file in self._files)
        return blocks if self.is_chosen is None else chosen_blocks(blocks, self.is_chosen)

    def for_every_patch(self, values: np.ndarray) -> np.ndarray:
        """Spread the sample's values over all patches, with NaN for the others."""
        result = np.full((self.count, *values.shape[1:]), np.nan, np.float32)
        result[self._chosen_rows] = values
        return result
