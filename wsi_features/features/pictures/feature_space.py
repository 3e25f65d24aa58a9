"""A cohort's patch features at a glance: three components to colour by, and clusters that all slides share."""

import threading
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from wsi_features.base.errors import UnitError
from wsi_features.engine.units import Empty
from wsi_features.features.feature_file import FeatureFile
from wsi_features.features.feature_sets import FeatureSet

CLUSTERS = 8
_SAMPLED_SLIDES = 200
_SAMPLED_ROWS = 64
_FEWEST_ROWS = 2048
_COMPONENTS = 32


@dataclass(frozen=True)
class Components:
    """Principal components, with axes of zeros where the data have no more directions."""

    mean: np.ndarray
    axes: np.ndarray  # (D, count)

    @classmethod
    def fit(cls, rows: np.ndarray, count: int) -> "Components":
        from sklearn.decomposition import PCA

        axes = np.zeros((rows.shape[1], count), rows.dtype)
        if np.ptp(rows, axis=0).any():
            pca = PCA(min(count, *rows.shape), svd_solver="randomized", random_state=0).fit(rows)
            axes[:, : len(pca.components_)] = pca.components_.T
        return cls(rows.mean(axis=0), axes)

    def project(self, rows: np.ndarray) -> np.ndarray:
        return (rows - self.mean) @ self.axes


@dataclass(frozen=True)
class Clusters:
    components: Components
    low: np.ndarray  # of the first three components
    high: np.ndarray
    centres: np.ndarray
    variance: float  # within a cluster, along one component


class FeatureSpace:
    """A cohort's features in a few dimensions, for colours and clusters.

    It is fitted to a fixed sample of the folder's slides, so every command finds the same clusters.
    """

    def __init__(self, features: FeatureSet) -> None:
        self._features = features
        self._fitted: Clusters | None = None
        self._fitting = threading.Lock()

    def project(self, file: FeatureFile) -> tuple[np.ndarray, np.ndarray]:
        """Return each patch's components, and the slide's mean feature."""
        parts = []
        sums = []
        for block in file.blocks():
            rows = _vectors(block)
            parts.append(self._fit.components.project(rows))
            sums.append(rows.sum(axis=0))
        return np.concatenate(parts), np.sum(sums, axis=0) / file.count

    def colours(self, points: np.ndarray) -> np.ndarray:
        shares = (points[:, :3] - self._fit.low) / np.maximum(self._fit.high - self._fit.low, 1e-12)
        return (25 + 205 * np.clip(np.nan_to_num(shares), 0, 1)).astype(np.uint8)

    def clusters(self, points: np.ndarray) -> np.ndarray:
        """Number each patch's cluster from 1, the largest first."""
        centres = self._fit.centres
        return (points @ centres.T - (centres**2).sum(axis=1) / 2).argmax(axis=1) + 1

    @property
    def _fit(self) -> Clusters:
        with self._fitting:
            if self._fitted is None:
                self._fitted = fit_clusters(spaced_rows(self._features.whole), CLUSTERS)
            return self._fitted


def spaced_rows(features: FeatureSet, slide_ids: list[str] | None = None) -> np.ndarray:
    """Read evenly spaced rows of evenly spaced slides: of those given, or else of all that the folder has."""
    ids = slide_ids or features.stored_ids()
    samples = []
    for slide_id in ids[:: len(ids) // _SAMPLED_SLIDES + 1]:
        with suppress(UnitError, Empty):  # it is reported when that slide itself is used
            file = features.file(slide_id)
            stride = file.count // max(_SAMPLED_ROWS, _FEWEST_ROWS // len(ids)) + 1
            samples.append(_vectors(file.take(np.arange(0, file.count, stride))))
    if not samples:
        raise UnitError("Too few slides have features to map them.", "Finish more of them with extract.")
    return np.concatenate(samples)


def fit_clusters(rows: np.ndarray, count: int) -> Clusters:
    from sklearn.cluster import KMeans

    components = Components.fit(rows, _COMPONENTS)
    points = components.project(rows).astype(np.float64)
    kmeans = KMeans(min(count, len(np.unique(points, axis=0))), n_init=3, random_state=0).fit(points)
    largest_first = np.argsort(-np.bincount(kmeans.labels_), kind="stable")
    low, high = np.percentile(points[:, :3], [2, 98], axis=0)
    variance = max(kmeans.inertia_ / points.size, 1e-6)
    return Clusters(components, low, high, kmeans.cluster_centers_[largest_first], variance)


def _vectors(rows: np.ndarray) -> np.ndarray:
    """Give each patch one finite vector. A grid of tokens is averaged."""
    if not np.isfinite(rows.sum()):
        rows = np.nan_to_num(rows, posinf=0, neginf=0)
    return rows.mean(axis=1) if rows.ndim == 3 else rows
