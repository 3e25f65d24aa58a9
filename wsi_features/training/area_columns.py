"""A map's areas as columns of the table, so that they can be covariates: MAP:CLASS, and MAP:CLASS:mm2 or :patches."""

from collections.abc import Iterable

import numpy as np

from wsi_features.base.errors import RunError, UnitError
from wsi_features.features.cohort import Cohort
from wsi_features.features.maps.areas import Areas, areas_of
from wsi_features.features.maps.map_set import BoundMap
from wsi_features.features.slide import CohortSlide
from wsi_features.training.cases import Cases

_MEASURES = ("share", "mm2", "patches")


def map_of_column(cohort: Cohort, name: str) -> tuple[BoundMap, int, str] | None:
    """Find the map, the class and the measure that a name stands for."""
    text, _, measure = name.rpartition(":")
    if measure.lower() not in _MEASURES or ":" not in text:
        text, measure = name, "share"
    if ":" in text:
        for features in cohort.whole_sets:
            if found := cohort.map_set.find(features, text):
                return *found, measure.lower()
    return None


def add_area_columns(cohort: Cohort, cases: Cases, names: Iterable[str]) -> list[str]:
    """Add the columns that a map gives and the table lacks, and name them. A bag's slides are measured together."""
    measured: dict[tuple[BoundMap, int], list[Areas]] = {}
    added = []
    for name in names:
        if not (found := map_of_column(cohort, name)):
            continue
        added.append(name)
        if name in cohort.table.titles:
            continue
        bound, number, measure = found
        cells: dict[str, str] = {}
        for bag, slides in enumerate(cases.slides):
            if (bound, bag) not in measured:
                measured[bound, bag] = [_areas(cohort, bound, slide_id) for slide_id in slides]
            cells |= dict.fromkeys(slides, _cell(measured[bound, bag], number, measure))
        cohort.table.add_column(name, cells)
    return added


def _areas(cohort: Cohort, bound: BoundMap, slide_id: str) -> Areas:
    file = bound.features.file(slide_id)
    try:
        return areas_of(CohortSlide(bound.features, slide_id, file), cohort.map_set.scores(bound, slide_id, file))
    except UnitError as error:
        raise RunError(f"The areas of {slide_id} cannot be measured. {error.cause}", error.remedy) from error


def _cell(slides: list[Areas], number: int, measure: str) -> str:
    if measure == "patches":
        return str(sum(areas.patches[number] for areas in slides))
    known = [areas.mm2 for areas in slides if areas.mm2 is not None]
    is_scaled = len(known) == len(slides)
    total = np.sum(known if is_scaled else [areas.tissue for areas in slides], axis=0)
    if measure == "mm2":
        return f"{total[number]:.6f}" if is_scaled else ""
    return f"{total[number] / (total.sum() or 1):.6f}"
