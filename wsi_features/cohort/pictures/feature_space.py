"""A cohort's patch features at a glance: three components to colour by, and clusters that all slides share."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from wsi_features.cohort.components import Components
from wsi_features.cohort.stored import Cohort, opened
from wsi_features.errors import UnitError
from wsi_features.store.feature_files import blocks
from wsi_features.store.folder import EncoderFolder

CLUSTERS = 8
_SAMPLED_SLIDES, _SAMPLED_ROWS, _FEWEST_ROWS = 200, 64, 2048
_COMPONENTS = 32


class FeatureSpace:
    """Fitted to a fixed sample of the folder's slides, so every command finds the same clusters."""

    def __init__(self, cohort: Cohort, folder: EncoderFolder) -> None:
        self._cohort, self._folder = cohort, folder

    def project(self, slide_id: str) -> tuple[np.ndarray, np.ndarray]:
        """Each patch's components, and the slide's mean feature."""
        parts, sums = [], []
        for rows in self._rows(slide_id):
            parts.append(self._components.project(rows))
            sums.append(rows.sum(axis=0))
        points = np.concatenate(parts)
        return points, np.sum(sums, axis=0) / len(points)

    def colours(self, points: np.ndarray) -> np.ndarray:
        low, high = self._range
        shares = (points[:, :3] - low) / np.maximum(high - low, 1e-12)
        return (25 + 205 * np.clip(np.nan_to_num(shares), 0, 1)).astype(np.uint8)

    def clusters(self, points: np.ndarray) -> np.ndarray:
        """Numbered from 1, the largest first."""
        return (points @ self._centres.T - (self._centres**2).sum(axis=1) / 2).argmax(axis=1) + 1

    def _rows(self, slide_id: str) -> Iterator[np.ndarray]:
        with opened(self._folder, slide_id) as h5:
            yield from (_vectors(block) for _, block in blocks(h5["features"]))

    @cached_property
    def _fitted(self) -> tuple[Components, np.ndarray]:
        ids, samples = sorted(path.stem for path in self._folder.root.glob("h5_files/*.h5")), []
        for slide_id in ids[:: len(ids) // _SAMPLED_SLIDES + 1]:
            with suppress(UnitError), opened(self._folder, slide_id) as h5:  # it is named when its turn comes
                if self._cohort.standing(self._folder, slide_id).outcome.state == "done":
                    stride = len(h5["features"]) // max(_SAMPLED_ROWS, _FEWEST_ROWS // len(ids)) + 1
                    samples.append(_vectors(h5["features"][::stride]))
        if not samples:
            raise UnitError("Too few slides have features to map them.", "Finish more of them with extract.")
        components = Components.fit(rows := np.concatenate(samples), _COMPONENTS)
        return components, components.project(rows)

    @property
    def _components(self) -> Components:
        return self._fitted[0]

    @cached_property
    def _range(self) -> np.ndarray:
        return np.percentile(self._fitted[1][:, :3], [2, 98], axis=0)

    @cached_property
    def _centres(self) -> np.ndarray:
        from sklearn.cluster import KMeans

        points = self._fitted[1].astype(np.float64)
        found = KMeans(min(CLUSTERS, len(np.unique(points, axis=0))), n_init=3, random_state=0).fit(points)
        return found.cluster_centers_[np.argsort(-np.bincount(found.labels_), kind="stable")]


def _vectors(block: Any) -> np.ndarray:
    rows = block.astype(np.float32, copy=False)
    rows = rows if np.isfinite(rows.sum()) else np.nan_to_num(rows, posinf=0, neginf=0)
    return rows.mean(axis=1) if rows.ndim == 3 else rows
