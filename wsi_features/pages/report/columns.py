"""The list's columns in the report: which hold numbers, and which the features give away."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from wsi_features.cohort.table.labels import folded, is_blank, read_column
from wsi_features.cohort.table.patients import is_site
from wsi_features.errors import RunError

_NEIGHBOURS, _MOST_SLIDES, _FEWEST_SLIDES = 5, 2000, 6
_SHUFFLES, _BY_CHANCE = 200, 0.05
_WELL = 0.5


def describe_columns(
    slides: Sequence[dict[str, Any]],
    finished: Sequence[dict[str, Any]],
    points: np.ndarray,
    patient_of: Mapping[str, str],
) -> list[dict[str, Any]]:
    """The scanner, and then the list's. Each slide gets its `numbers`. `points` are the finished slides' means."""
    columns: list[dict[str, Any]] = [{"title": "Scanner", "key": None, "is_number": False, "is_site": True}]
    for title in dict.fromkeys(title for slide in slides for title in slide["columns"]):
        numbers = {}
        with suppress(RunError):  # an unclear column is shown as text
            labels = read_column(title, {slide["id"]: slide["columns"].get(title, "") for slide in slides})
            numbers = {} if labels.classes else dict(labels.values)
        for slide in (slide for slide in slides if slide["id"] in numbers):
            slide["numbers"][title] = numbers[slide["id"]]
        columns.append({"title": title, "key": title, "is_number": bool(numbers), "is_site": is_site(title)})
    stride = len(finished) // _MOST_SLIDES + 1
    finished, points = finished[::stride], points[::stride]
    patients = np.unique([patient_of[slide["id"]] for slide in finished], return_inverse=True)[1]
    distances = (squares := (points**2).sum(axis=1)) + squares[:, None] - 2 * points @ points.T
    distances[patients == patients[:, None]] = np.inf  # or a patient's other slide would give every column away
    for column in columns:
        key = column["key"]
        cells = [slide["columns"].get(key, "") if key else slide["scanner"] for slide in finished]
        known = np.flatnonzero([not is_blank(cell) for cell in cells])
        values = np.array(
            [finished[n]["numbers"][key] if column["is_number"] else folded(cells[n]) for n in known.tolist()]
        )
        is_amount = column["is_number"] and not column["is_site"] and len(set(values)) > 2
        column |= _predictability(values, distances[np.ix_(known, known)], is_amount)
    return columns


def _predictability(values: np.ndarray, distances: np.ndarray, is_amount: bool) -> dict[str, Any]:
    """From each slide's nearest slides: 0 is chance, and 1 is perfect."""
    kinds, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
    if len(values) < _FEWEST_SLIDES or len(kinds) < 2 or (not is_amount and len(kinds) > len(values) / 2):
        return {"score": None, "is_flagged": False}
    count = max(1, min(_NEIGHBOURS, len(values) // 4 if is_amount else int(np.median(counts)) // 2))
    nearest = np.argsort(distances, axis=1)[:, :count]
    if not np.isfinite(np.take_along_axis(distances, nearest, axis=1)).all():
        return {"score": None, "is_flagged": False}

    def score(order: np.ndarray) -> float:
        if is_amount:  # R²
            return 1 - np.mean((values[order][nearest].mean(axis=1) - values[order]) ** 2) / values.var()
        own, around = codes[order], codes[order][nearest]
        voted = np.take_along_axis(
            around, (around[..., None] == around[:, None]).sum(axis=2).argmax(axis=1)[:, None], 1
        )
        recalls = (np.bincount(own, voted[:, 0] == own) / counts)[counts > 1]
        return (recalls.mean() - 1 / len(kinds)) / (1 - 1 / len(kinds))

    found, random = float(score(np.arange(len(values)))), np.random.default_rng(0)
    is_flagged = (
        found >= _WELL
        and np.mean([score(random.permutation(len(values))) >= found for _ in range(_SHUFFLES)]) <= _BY_CHANCE
    )
    return {"score": round(max(found, 0), 2), "is_flagged": bool(is_flagged)}
