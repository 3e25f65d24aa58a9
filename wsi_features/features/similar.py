"""The patches of a whole cohort that are most like one, by the cosine of their features."""

import os
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from wsi_features.base.errors import RunError
from wsi_features.base.options.declaring import build, home_expanded, takes
from wsi_features.base.options.reading import Reading
from wsi_features.engine.events import log_event
from wsi_features.features.cohort import Cohort
from wsi_features.features.feature_file import FeatureFile
from wsi_features.features.feature_sets import FeatureSet
from wsi_features.features.loading import require_in_cohort

_BLOCK_VALUES = 1 << 20  # few enough to stay in the processor's cache for both products


class Neighbour(NamedTuple):
    slide_id: str
    x: int
    y: int
    side: int
    similarity: float


@takes(Reading)
def similar_patches(
    out: str | os.PathLike[str],
    slide_id: str,
    xy: Sequence[int],
    encoder: str | None = None,
    *,
    k: int = 10,
    other_slides: bool = False,
    **options: Any,
) -> pd.DataFrame:
    """Find the `k` patches most like the one at the level-0 point `xy`, best first, without that patch itself.

    With `other_slides`, the patch's own slide is not searched.
    """
    cohort = Cohort(home_expanded(out), build(Reading, options), log_event)
    features = cohort.feature_set(encoder)
    require_in_cohort(cohort, slide_id)
    nearest = neighbours(features, slide_id, xy, k, other_slides=other_slides)
    return pd.DataFrame(nearest, columns=list(Neighbour._fields)).rename(columns={"side": "patch_size_level0"})


def patch_at(coords: np.ndarray, side: int, xy: Sequence[float]) -> int | None:
    """Find the row of the patch with that corner, or else of the one that holds the point nearest to its centre."""
    offsets = np.asarray(xy) - coords
    inside = np.flatnonzero(((offsets >= 0) & (offsets < side)).all(axis=1))
    if not len(inside):
        return None
    distances = np.hypot(*(offsets[inside] - side / 2).T)
    is_corner = ~offsets[inside].any(axis=1)
    distances[is_corner] = 0
    return int(inside[distances.argmin()])


def neighbours(
    features: FeatureSet, slide_id: str, xy: Sequence[float], k: int, *, other_slides: bool
) -> list[Neighbour]:
    """Find the `k` patches most like the one at `xy`, best first.

    It uses NumPy alone, since importing PyTorch takes longer than searching a small cohort.
    """
    features.require_pooled()
    stored = {name: file for name, file in features.files().items() if file.has_coords}

    @cache
    def placed(name: str) -> tuple[np.ndarray, int]:
        return stored[name].coords(), stored[name].attributes["patch_size_level0"]

    if slide_id not in stored and features.choice and features.whole.outcome(slide_id).state == "done":
        raise RunError(f"{slide_id} has no patch among the chosen ones.", "Check `inside` and `outside`.")
    if slide_id not in stored:
        raise RunError(f"{slide_id} has no finished {features.name} features.", "See `wsi-features status`.")
    row = patch_at(*placed(slide_id), xy)
    if row is None:
        raise RunError(f"{slide_id} has no patch at ({xy[0]:g}, {xy[1]:g}).", "Give a point on its tissue, at level 0.")
    if k < 1:
        return []
    query = stored[slide_id].take(np.array([row]))[0]
    best: list[tuple[float, str, int]] = []
    for name, file in stored.items():
        if name == slide_id and other_slides:
            continue
        cosines = _cosines(file, query)
        to_beat = best[-1][0] if len(best) == k else -np.inf
        rows = np.flatnonzero(cosines > to_beat)
        if name == slide_id:
            rows = rows[rows != row]
        # Both sorts are stable, so of equal patches the earlier comes first.
        top_rows = rows[np.argsort(-cosines[rows], kind="stable")[:k]].tolist()
        best += [(float(cosines[top_row]), name, top_row) for top_row in top_rows]
        best = sorted(best, key=lambda match: -match[0])[:k]
    nearest = []
    for cosine, name, top_row in best:
        coords, side = placed(name)
        nearest.append(Neighbour(name, int(coords[top_row, 0]), int(coords[top_row, 1]), side, cosine))
    return nearest


def _cosines(file: FeatureFile, query: np.ndarray) -> np.ndarray:
    """Compare each of a slide's rows with one. A row of zeros is like no other."""
    size = max(1, _BLOCK_VALUES // file.width)
    products = np.empty(file.count, np.float32)
    squares = np.empty(file.count, np.float32)
    with np.errstate(all="ignore"):
        for start in range(0, file.count, size):
            stop = min(start + size, file.count)
            block = np.asarray(file.mapped(start, stop), np.float32)
            products[start:stop] = np.vecdot(block, query)
            squares[start:stop] = np.vecdot(block, block)
    if not np.isfinite(squares).all():
        raise RunError(f"{file.path} has NaN, infinite or huge values.", file.remedy)
    return products / np.maximum(np.sqrt(squares) * np.linalg.norm(query), 1e-30)
