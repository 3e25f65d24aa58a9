"""Whether a slide is unlike those that a model was trained on, by the distance of its mean patch from theirs."""

import numpy as np

from wsi_features.training.models.linear import principal_axes
from wsi_features.training.models.protocol import State

_COMPONENTS = 32
_FOLDS = 5
_FLAGGED_SHARE = 0.025  # of slides that are like the training slides
_FEW_SLIDES_MARGIN = 2
_LEAST_VARIANCE = 1e-4  # or, where features repeat each other, the axes' rounding would decide the distance


def describe_training_set(means: np.ndarray, patients: np.ndarray) -> State:
    """Fit a Gaussian to the slides' mean patches. Its limit is set on slides that were held out of the fit."""
    _, patient_numbers = np.unique(patients, return_inverse=True)
    folds = patient_numbers % _FOLDS
    distances = []
    for fold in set(folds):
        gaussian = _fit(means[folds != fold])
        distances.append(_distances(gaussian, means[folds == fold]))
    held_out = np.sort(np.concatenate(distances))
    rank = int((len(held_out) + 1) * _FLAGGED_SHARE)
    limit = held_out[-rank] if rank else held_out[-1] * _FEW_SLIDES_MARGIN
    return _fit(means) | {"limit": np.array([max(limit, 1e-6)])}


def relative_distances(state: State, means: np.ndarray) -> np.ndarray:
    """Give each slide's distance as a multiple of the limit, so that over 1 it is unlike the training slides."""
    return _distances(state, means) / state["limit"]


def sample_distance(state: State, rows: np.ndarray, count: int) -> float:
    """Estimate the relative distance of a slide with `count` patches from a sample, whose own mean lies further out."""
    mean = rows.mean(axis=0, dtype=np.float64)
    spread = np.mean(relative_distances(state, rows - mean + state["mean"]) ** 2)
    squared = relative_distances(state, mean[None])[0] ** 2 - spread * (1 / len(rows) - 1 / count)
    return float(np.sqrt(max(squared, 0)))


def _fit(means: np.ndarray) -> State:
    """Keep a few principal components, and one variance for all other directions."""
    mean = means.mean(axis=0)
    std = means.std(axis=0)
    std = np.maximum(std, 0.1 * std.mean() + 1e-9)  # a value that never varied must not decide alone
    scaled = ((means - mean) / std).astype(np.float64)
    variances, axes = principal_axes(scaled)
    count = min(_COMPONENTS, len(means) // 8, len(mean) // 2, len(variances))
    others = max(variances[: len(variances) - count].sum() / (len(mean) - count), _LEAST_VARIANCE)
    kept = np.maximum(variances[::-1][:count], others)
    return {
        "mean": mean,
        "std": std,
        "axes": np.float32(axes[:, ::-1][:, :count]),
        "variances": np.append(kept, others),
    }


def _distances(state: State, means: np.ndarray) -> np.ndarray:
    scaled = ((means - state["mean"]) / state["std"]).astype(np.float64)
    along = (scaled @ state["axes"]) ** 2
    across = np.maximum((scaled**2).sum(axis=1) - along.sum(axis=1), 0)
    return np.sqrt(np.column_stack([along, across]) @ (1 / state["variances"]))
