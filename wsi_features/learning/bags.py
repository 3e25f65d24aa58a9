"""Patients' bags, read from their files whenever they are needed, so that memory does not grow with the cohort."""

from collections.abc import Iterator, Mapping

import numpy as np

from wsi_features.cohort.feature_file import FeatureFile
from wsi_features.cohort.feature_sets import FeatureSet
from wsi_features.engine.events import Emit, Step
from wsi_features.errors import RunError
from wsi_features.store.identity import digest

_KEPT_BYTES = 64 << 20  # small bags stay in memory, since opening them costs more than using them


class PatientBags:
    """Making one reads every value once. `slides` has each patient's."""

    def __init__(
        self, features: FeatureSet, files: Mapping[str, FeatureFile], slides: list[list[str]], emit: Emit
    ) -> None:
        self.features, self.files = features, files
        self.slides = slides
        self.width = files[self.slides[0][0]].width
        self.means, self._variances = np.empty((2, len(slides), self.width), np.float32)
        self.fingerprints: dict[str, list[str]] = {}  # by slide: of its features, and of its file if that is known
        self._kept: dict[int, np.ndarray] = {}
        self._room = _KEPT_BYTES
        for patient, names in enumerate(self.slides):
            moments = []
            for name in names:
                moments.append(_moments(file := files[name]))
                source = file.slide_digest
                self.fingerprints[name] = [
                    digest([file.count, moments[-1][0].tolist()])[:16],
                    *([source[:16]] if source else []),
                ]
            emit(Step(f"Reading {features.label}", patient + 1, len(slides)))
            weights = [files[name].count for name in names]
            means, variances = np.swapaxes(moments, 0, 1)
            self.means[patient], self._variances[patient] = _pooled(means, variances, weights)

    def scaling(self, patients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the deviation of those patients' patches, in which each patient counts alike."""
        mean, variance = _pooled(self.means[patients], self._variances[patients], None)
        return mean, np.where(variance > 1e-12 * (1 + mean**2), np.sqrt(variance), 1)

    def blocks(self, patient: int) -> Iterator[np.ndarray]:
        return (block for file in self._files(patient) for block in file.blocks())

    def sample(self, patient: int, limit: int, random: np.random.Generator) -> np.ndarray:
        if patient in self._kept:
            return self._kept[patient]
        files = self._files(patient)
        starts = np.cumsum([0, *(file.count for file in files)])
        rows = np.sort(random.choice(starts[-1], limit, replace=False)) if starts[-1] > limit else np.arange(starts[-1])
        parts = [
            file.take(own - start)
            for file, start, own in zip(files, starts, np.split(rows, rows.searchsorted(starts[1:-1])), strict=False)
        ]
        bag = parts[0] if len(parts) == 1 else np.concatenate(parts)
        if starts[-1] <= limit and bag.nbytes <= self._room:
            self._kept[patient], self._room = bag, self._room - bag.nbytes
        return bag

    def forget(self) -> None:
        self._kept, self._room = {}, _KEPT_BYTES

    def _files(self, patient: int) -> list[FeatureFile]:
        return [self.files[name] for name in self.slides[patient]]


def _moments(file: FeatureFile) -> tuple[np.ndarray, np.ndarray]:
    origin, total, squares = np.empty(0), np.zeros(file.width), np.zeros(file.width)
    with np.errstate(all="ignore"):
        for block in file.blocks():
            origin = origin if len(origin) else block[0].copy()  # so that float32 keeps a small variance
            shifted = block - origin
            total += shifted.sum(axis=0)
            squares += np.einsum("nd,nd->d", shifted, shifted)
    if not np.isfinite(squares).all():
        raise RunError(f"{file.path} holds NaN or infinite values.", "Make it again, or leave it out of the list.")
    return origin + total / file.count, np.maximum(squares / file.count - (total / file.count) ** 2, 0)


def _pooled(means: np.ndarray, variances: np.ndarray, weights: list[int] | None) -> tuple[np.ndarray, np.ndarray]:
    mean = np.average(means.astype(np.float64), 0, weights)
    return mean, np.average(variances + (means - mean) ** 2, 0, weights)
