"""The patches of a whole cohort that are most like one, by the cosine of their features."""

import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from wsi_features.cohort.stored import Cohort, sole_grid
from wsi_features.errors import RunError
from wsi_features.learning.feature_sets import FeatureSet, our_set
from wsi_features.options.declaring import home_expanded


class Neighbour(NamedTuple):
    slide_id: str
    x: int
    y: int
    side: int
    similarity: float


def similar_patches(
    out: str | os.PathLike[str],
    slide_id: str,
    xy: Sequence[int],
    encoder: str | None = None,
    *,
    k: int = 10,
    other_slides: bool = False,
    csv: str | os.PathLike[str] | None = None,
) -> pd.DataFrame:
    """The `k` patches most like the one at the level-0 point `xy`, best first, without that patch itself."""
    cohort = Cohort(sole_grid(home_expanded(out), encoder), None if csv is None else Path(csv))
    folder = cohort.folder(encoder)
    found = neighbours(our_set(folder.name, cohort, folder), slide_id, xy, k, other_slides=other_slides)
    return pd.DataFrame(found, columns=list(Neighbour._fields)).rename(columns={"side": "patch_size_level0"})


def patch_at(coords: np.ndarray, side: int, xy: Sequence[float]) -> int | None:
    """Its row: the patch with that corner, or else the one that holds the point nearest to its centre."""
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

    @cache
    def placed(name: str) -> tuple[np.ndarray, int]:
        coords, header = features.files[name].coords(), features.files[name].header
        assert coords is not None and header
        return coords, header.attributes["patch_size_level0"]

    if slide_id not in features.files:
        raise RunError(f"{slide_id} has no finished {features.name} features.", "See `wsi-features status`.")
    if (row := patch_at(*placed(slide_id), xy)) is None:
        raise RunError(f"{slide_id} has no patch at ({xy[0]:g}, {xy[1]:g}).", "Give a point on its tissue, at level 0.")
    names = [name for name in features.files if name != slide_id or not other_slides]
    files, query = [features.files[name] for name in names], features.files[slide_id].take(np.array([row]))
    starts = np.cumsum([0, *(file.count for file in files)])

    def read(start: int, stop: int) -> torch.Tensor:
        numbers = range(int(starts.searchsorted(start, "right")) - 1, int(starts.searchsorted(stop)))
        parts = [files[n].mapped(max(start - starts[n], 0), min(stop - starts[n], files[n].count)) for n in numbers]
        return torch.from_numpy(parts[0] if len(parts) == 1 else np.concatenate(parts))

    if k < 1 or not files:
        return []
    origin, width, found = Path(features.name), query.shape[1], []
    queries, documents = Matrix(origin, 1, width, lambda *_: query), Matrix(origin, int(starts[-1]), width, read)
    for index in next(nearest(queries, documents, k + 1, "cpu", lambda *_: None, cosine=True)).tolist():
        number = int(starts.searchsorted(index, "right")) - 1
        if (name := names[number], own := index - starts[number]) != (slide_id, row):
            cosine = torch.cosine_similarity(torch.from_numpy(query), read(index, index + 1).float()).item()
            coords, side = placed(name)
            found.append(Neighbour(name, int(coords[own, 0]), int(coords[own, 1]), side, cosine))
    return found[:k]
