"""The patches of a whole cohort that are most like one, by the cosine of their features."""

import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from wsi_features.cohort.feature_sets import FeatureSet
from wsi_features.cohort.features import require_in_cohort
from wsi_features.cohort.reader import Cohort
from wsi_features.engine.events import log_event
from wsi_features.errors import RunError
from wsi_features.options.declaring import build, home_expanded, takes
from wsi_features.options.reading import Reading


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
    found = neighbours(features, slide_id, xy, k, other_slides=other_slides)
    return pd.DataFrame(found, columns=list(Neighbour._fields)).rename(columns={"side": "patch_size_level0"})


def patch_at(coords: np.ndarray, side: int, xy: Sequence[float]) -> int | None:
    """Find the row of the patch with that corner, or else of the one that holds the point nearest to its centre."""
    offsets = np.asarray(xy) - coords
    inside = np.flatnonzero(((offsets >= 0) & (offsets < side)).all(axis=1))
    distances = np.hypot(*(offsets[inside] - side / 2).T) * offsets[inside].any(axis=1)
    return int(inside[distances.argmin()]) if len(inside) else None


def neighbours(
    features: FeatureSet, slide_id: str, xy: Sequence[float], k: int, *, other_slides: bool
) -> list[Neighbour]:
    import torch

    from wsi_features.mining.matrices import Matrix
    from wsi_features.mining.search import nearest

    stored = {name: file for name, file in features.files().items() if file.has_coords}

    @cache
    def placed(name: str) -> tuple[np.ndarray, int]:
        return stored[name].coords(), stored[name].attributes["patch_size_level0"]

    if slide_id not in stored and features.choice and features.whole.outcome(slide_id).state == "done":
        raise RunError(f"{slide_id} has no patch among the chosen ones.", "Check `inside` and `outside`.")
    if slide_id not in stored:
        raise RunError(f"{slide_id} has no finished {features.name} features.", "See `wsi-features status`.")
    if (row := patch_at(*placed(slide_id), xy)) is None:
        raise RunError(f"{slide_id} has no patch at ({xy[0]:g}, {xy[1]:g}).", "Give a point on its tissue, at level 0.")
    names = [name for name in stored if name != slide_id or not other_slides]
    files, query = [stored[name] for name in names], stored[slide_id].take(np.array([row]))
    starts = np.cumsum([0, *(file.count for file in files)])

    def read(start: int, stop: int) -> torch.Tensor:
        numbers = range(int(starts.searchsorted(start, "right")) - 1, int(starts.searchsorted(stop)))
        parts = [files[n].mapped(max(start - starts[n], 0), min(stop - starts[n], files[n].count)) for n in numbers]
        return torch.from_numpy(parts[0] if len(parts) == 1 else np.concatenate(parts))

    if k < 1 or not files:
        return []
    origin, width, found = Path(features.name), query.shape[1], []
    queries, documents = Matrix(origin, 1, width, lambda *_: query), Matrix(origin, int(starts[-1]), width, read)
    for index in next(nearest(queries, documents, k + 1, "cpu", lambda _: None, cosine=True)).tolist():
        number = int(starts.searchsorted(index, "right")) - 1
        name, own = names[number], index - starts[number]
        if (name, own) != (slide_id, row):
            cosine = torch.cosine_similarity(torch.from_numpy(query), read(index, index + 1).float()).item()
            coords, side = placed(name)
            found.append(Neighbour(name, int(coords[own, 0]), int(coords[own, 1]), side, cosine))
    return found[:k]
