"""Which slides take the scale that `predict --mpp` gives."""

import math
from collections.abc import Callable, Sequence

from wsi_features.base.errors import RunError, UnitError
from wsi_features.slides.lists.entry import Entry
from wsi_features.slides.readers import open_slide
from wsi_features.slides.readers.resolution import resolution_of
from wsi_features.tables.cells import some

_TOLERANCE = 0.03  # the user may round what the file says


def slides_without_mpp(entries: Sequence[Entry], mpp: float, warn: Callable[[str], None]) -> list[str]:
    """List the slides that state no usable scale. One that states another keeps it, and never in silence."""
    lacking = []
    others = []
    for entry in entries:
        try:
            stated = _stated_mpp(entry, mpp, warn)
        except (UnitError, OSError):  # extracting it will say what is wrong
            continue
        if stated is None:
            lacking.append(entry.id)
        elif not math.isclose(stated, mpp, rel_tol=_TOLERANCE):
            others.append(f"{entry.id} states {stated:.4g}")
    if others and not lacking:
        raise RunError(
            f"--mpp {mpp:g} is for slides that state no scale, but {some(others)}.",
            "Leave out --mpp. If a file is wrong, give a list with the columns path and mpp.",
        )
    if others:
        warn(f"--mpp {mpp:g} holds only for {some(lacking)}. The others keep their own scale: {some(others)}.")
    return lacking


def _stated_mpp(entry: Entry, mpp: float, warn: Callable[[str], None]) -> float | None:
    """Return the scale that the list or the slide's file states. `mpp` is only for the warning."""
    if entry.problem:
        raise entry.problem
    if entry.mpp is not None or entry.tiles or not entry.slide:
        return entry.mpp
    with open_slide(entry.slide, scene=entry.scene) as slide:
        resolution = resolution_of(slide.info, None)
    if resolution.problem and resolution.source:
        warn(f"{entry.id}: {resolution.problem} --mpp {mpp:g} takes its place.")
    return resolution.mpp
