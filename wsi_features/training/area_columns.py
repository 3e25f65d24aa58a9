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
    """Find the map, the class's number and the measure that a column's name stands for."""
    map_and_class, _, measure = name.rpartition(":")
    if measure.lower() not in _MEASURES or ":" not in map_and_class:
        map_and_class = name
        measure = "share"
    if ":" not in map_and_class:
        return None
    for features in cohort.whole_sets:
        match = cohort.map_set.find(features, map_and_class)
        if match:
            bound, class_number = match
            return bound, class_number, measure.lower()
    return None


def add_area_columns(cohort: Cohort, cases: Cases, names: Iterable[str]) -> list[str]:
    """Add the columns that a map gives and the table lacks, and name them. A case's slides are measured together."""
    measured: dict[tuple[BoundMap, int], list[Areas]] = {}
    added = []
    for name in names:
        column = map_of_column(cohort, name)
        if not column:
            continue
        added.append(name)
        if name in cohort.table.titles:
            continue
        bound, class_number, measure = column
        cells: dict[str, str] = {}
        for case, slides in enumerate(cases.slides):
            if (bound, case) not in measured:
                measured[bound, case] = [_areas(cohort, bound, slide_id) for slide_id in slides]
            cells |= dict.fromkeys(slides, _cell(measured[bound, case], class_number, measure))
        cohort.table.add_column(name, cells)
    return added


def _areas(cohort: Cohort, bound: BoundMap, slide_id: str) -> Areas:
    file = bound.features.file(slide_id)
    try:
        return areas_of(CohortSlide(bound.features, slide_id, file), cohort.map_set.scores(bound, slide_id, file))
    except UnitError as error:
        raise RunError(f"The areas of {slide_id} cannot be measured. {error.cause}", error.remedy) from error


def _cell(slides: list[Areas], class_number: int, measure: str) -> str:
    if measure == "patches":
        return str(sum(areas.patches[class_number] for areas in slides))
    in_mm2 = [areas.mm2 for areas in slides if areas.mm2 is not None]
    is_scaled = len(in_mm2) == len(slides)
    total = np.sum(in_mm2 if is_scaled else [areas.tissue for areas in slides], axis=0)
    if measure == "mm2":
        return f"{total[class_number]:.6f}" if is_scaled else ""
    return f"{total[class_number] / (total.sum() or 1):.6f}"
