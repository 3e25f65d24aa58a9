"""Principal components, for colouring patches and for placing slides."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Components:
    mean: np.ndarray
    axes: np.ndarray  # (D, count); zero where the data has no more directions

    @classmethod
    def fit(cls, rows: np.ndarray, count: int) -> "Components":
        """By subspace iteration: a full decomposition of 10,000 slides' means would take minutes."""
        mean = rows.mean(axis=0)
        centred = rows - mean
        basis = np.random.default_rng(0).standard_normal((rows.shape[1], count + 8)).astype(rows.dtype)
        for _ in range(6):
            basis = np.linalg.qr(centred.T @ (centred @ basis)).Q
        found = (basis @ np.linalg.svd(centred @ basis, full_matrices=False).Vh.T)[:, :count]
        return cls(mean, np.pad(found, ((0, 0), (0, count - found.shape[1]))))

    def project(self, rows: np.ndarray) -> np.ndarray:
        return (rows - self.mean) @ self.axes
