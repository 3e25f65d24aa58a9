"""Slides that stand out from their cohort."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from wsi_features.extraction.scales import MIXED_FIELD_OF_VIEW

_LITTLE_TISSUE = 0.1  # of the median slide's patches
_FEW_PATCHES = 5
_SAME_MEAN = 0.03  # of the usual distance between slides' means
_SIMILAR_COUNT = 1.15
_BLOCK = 500
_FEWEST_FOR_OUTLIERS = 8
_NEIGHBOUR = 3  # so that a few odd slides do not vouch for each other
_FAR = 2.5  # times the median slide's distance from that neighbour

Flag = tuple[int, str, str]  # the slide's index, the kind, the words


def find_flags(slides: list[dict[str, Any]], sharing: Mapping[str, str], points: np.ndarray) -> Iterator[Flag]:
    """Find the slides that stand out.

    `slides` are the finished ones. `points` has their mean features in a few dimensions, and is empty without
    features. `sharing` maps a slide's id to that of another slide with the same tissue.
    """
    usual_count = np.median([slide["in_bag"] for slide in slides])
    usual_field = np.median([slide["field"] for slide in slides if slide["field"]] or [0])
    fewest = max(_FEW_PATCHES, _LITTLE_TISSUE * usual_count)
    for index, slide in enumerate(slides):
        if slide["in_bag"] < fewest:
            yield index, "little tissue", f"It has {slide['in_bag']:,} patches; the median is {usual_count:,.0f}."
        if not slide["field"]:
            if usual_field:
                yield index, "odd resolution", "Its µm per pixel is unknown."
        elif max(slide["field"] / usual_field, usual_field / slide["field"]) > MIXED_FIELD_OF_VIEW:
            yield index, "odd resolution", f"A patch spans {slide['field']:.0f} µm; the median is {usual_field:.0f} µm."
        elif slide["mpp"] > 1.25 * slide["patch_mpp"]:
            yield index, "odd resolution", f"It was scanned at {slide['mpp']:.3g} µm per pixel, and enlarged."
        if slide["lost"]:
            yield index, "lost patches", f"{slide['lost']:,} patches could not be read."
    for index, (other, how) in _duplicates(slides, sharing, points).items():
        yield index, "likely duplicate", f"It {how} {slides[other]['id']}."
    for index, times in _outliers(points).items():
        if slides[index]["patches"] >= fewest:  # the mean of a few patches strays by chance
            yield index, "outlier", f"Its mean feature is {times:.1f} times as far from other slides as is usual."


def _outliers(points: np.ndarray) -> dict[int, float]:
    """Find the slides far from their neighbours, both as a multiple of the median and by Tukey's outer fence."""
    if len(points) < _FEWEST_FOR_OUTLIERS:
        return {}
    from sklearn.neighbors import NearestNeighbors

    distances = NearestNeighbors(n_neighbors=_NEIGHBOUR).fit(points).kneighbors()[0][:, -1]
    low, median, high = np.percentile(distances, [25, 50, 75])
    if median <= 1e-6 * distances.max():  # most slides are copies, so no distance is usual
        return {}
    limit = max(_FAR * median, high + 3 * (high - low))
    return {int(index): float(distances[index] / median) for index in np.flatnonzero(distances > limit)}


def _duplicates(
    slides: list[dict[str, Any]], sharing: Mapping[str, str], points: np.ndarray
) -> dict[int, tuple[int, str]]:
    """Map each likely duplicate's index to the index of the slide that it repeats, and to the words for how."""
    duplicates: dict[int, tuple[int, str]] = {}
    squares = (points**2).sum(axis=1)
    counts = [slide["stored"] for slide in slides]
    limit = _SAME_MEAN**2 * 2 * np.median(squares) if len(points) else 0
    for start in range(0, len(points), _BLOCK):
        block = slice(start, start + _BLOCK)
        distances = squares[block, None] + squares - 2 * points[block] @ points.T
        for index, row in enumerate(distances, start):
            row[index] = np.inf
            other = int(row.argmin())
            fewer, more = sorted([counts[index], counts[other]])
            if row[other] <= limit and more <= _SIMILAR_COUNT * fewer:
                duplicates[index] = (other, "has nearly the same features as")
    index_of = {slide["id"]: index for index, slide in enumerate(slides)}
    for slide_id, other_id in sharing.items():
        duplicates[index_of[slide_id]] = (index_of[other_id], "is the same file as")
    return duplicates
