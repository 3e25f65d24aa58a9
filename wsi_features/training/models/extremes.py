"""A linear model on the largest and smallest values that a bag's patches have on whitened principal components.

Features are strongly correlated, so a rare kind of patch hides in each of them, and stands out only after whitening.
A larger bag has larger extremes by chance alone. Among the training bags' sizes the model learns that, which works
better than a correction. Beyond them, the extremes are brought to what the nearest of those sizes would have.
"""

from collections.abc import Iterable
from statistics import NormalDist

import numpy as np

from wsi_features.training.models import linear
from wsi_features.training.models.protocol import Bags, Extremes, Fit, FittingTask, State

COMPONENTS = 32
LEAST_PATCHES = 100  # of the median training bag. In smaller bags, one patch shows well enough in the mean.
_FITTED_ROWS = 8192
_SPARE_AXES = 8
_TAIL_BAGS = 32
_TAIL_ROWS = 256  # of each
_TAIL = (0.9, 0.99)  # quantiles that a small focus does not reach
_ORDINARY = 0.25  # the share of bags whose extremes are less extreme than an ordinary bag's


def whitening_axes(rows: np.ndarray, rounds: int) -> np.ndarray:
    """Find the leading principal axes (D, count) of centred rows, each divided by the rows' deviation along it."""
    basis = np.random.default_rng(0).standard_normal((rows.shape[1], COMPONENTS + _SPARE_AXES), np.float32)
    for _ in range(rounds):
        basis = np.linalg.qr(rows.T @ (rows @ basis)).Q
    variances, axes = linear.principal_axes((rows @ basis).astype(np.float64))
    return (basis @ axes / np.sqrt(variances))[:, -COMPONENTS:].astype(np.float32)


def are_large(bags: Bags, task: FittingTask) -> bool:
    return bool(np.median(bags.counts[task.fitted]) >= LEAST_PATCHES)


def fit_whitening(bags: Bags, task: FittingTask) -> State | None:
    """Fit to an equal number of patches from each of the task's training bags, if these are large enough."""
    fitted = task.fitted
    if not are_large(bags, task):
        return None
    random = np.random.default_rng(task.seed)
    chosen = random.permutation(fitted)[:_FITTED_ROWS].tolist()
    rows_per_bag = _FITTED_ROWS // len(chosen)
    rows = np.concatenate([_drawn_rows(bags, case, rows_per_bag, random) for case in chosen])
    mean, std = bags.scaling(fitted)
    mean = mean.astype(np.float32)
    std = std.astype(np.float32)
    rows -= mean
    rows /= std
    axes = whitening_axes(rows, rounds=6) / std[:, None]
    if not axes.size:
        return None
    counts = bags.counts[fitted]
    state = {"centre": mean, "axes": axes, "count_range": np.array([counts.min(), counts.max()])}
    large = [case for case in chosen if bags.counts[case] >= LEAST_PATCHES]
    tail_widths = []
    for case in large[:_TAIL_BAGS]:
        sample = _drawn_rows(bags, case, _TAIL_ROWS, random)
        tail_widths.append(_tail_widths(whitened(state, sample)))
    return state | {"growth": np.median(tail_widths, axis=0)}


def _drawn_rows(bags: Bags, case: int, count: int, random: np.random.Generator) -> np.ndarray:
    return bags.take(case, bags.pool(case).draw(count, random))


def _tail_widths(components: np.ndarray) -> np.ndarray:
    """Measure each upper and then each lower tail, as the deviation of a normal distribution with such a tail."""
    near, far = np.quantile(np.hstack([components, -components]), _TAIL, axis=0)
    return (far - near) / np.ptp([NormalDist().inv_cdf(share) for share in _TAIL])


def _expected_maximum(count: float) -> float:
    """Estimate the largest of so many standard normal values, by Blom's formula."""
    return NormalDist().inv_cdf((count - 0.375) / (count + 0.25))


def _due_to_size(state: State, count: int) -> np.ndarray:
    """Compute how far the extremes of so many patches exceed those of the nearest training size, by chance."""
    nearest = np.clip(count, *state["count_range"]).item()
    return state["growth"] * (_expected_maximum(count) - _expected_maximum(nearest))


def whitened(state: State, rows: np.ndarray) -> np.ndarray:
    return rows @ state["axes"] - state["centre"] @ state["axes"]


def extremes_of(state: State, components: np.ndarray) -> np.ndarray:
    """Return the maxima of the components, and then those of their negatives, corrected for the size."""
    return np.concatenate([components.max(axis=0), -components.min(axis=0)]) - _due_to_size(state, len(components))


def measure(state: State, blocks: Iterable[np.ndarray]) -> np.ndarray:
    return extremes_of(state, np.concatenate([whitened(state, rows) for rows in blocks]))


def fit(extremes: Extremes, task: FittingTask) -> Fit:
    state, held_out = linear.fit_tuned(extremes.values, task)
    ordinary = np.quantile(extremes.values[task.fitted], _ORDINARY, axis=0)
    return Fit(state | extremes.whitening | {"ordinary": ordinary}, held_out)


def added_by_patch(state: State, components: np.ndarray) -> np.ndarray:
    """Compute what each patch would add to the outputs (N, K) of an ordinary bag. For most patches it is nothing."""
    ordinary = state["ordinary"] + _due_to_size(state, len(components))
    beyond = np.maximum(np.hstack([components, -components]) - ordinary, 0)
    return beyond @ (state["weight"] / state["deviation"]).T
