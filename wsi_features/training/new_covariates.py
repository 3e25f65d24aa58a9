"""A new cohort's covariates, checked against those that the model was trained on."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from wsi_features.base.errors import RunError, Warn
from wsi_features.tables.cells import is_blank, is_missing, readings, some
from wsi_features.tables.labels import BOUND
from wsi_features.training.cases import Candidates
from wsi_features.training.covariates import as_columns, class_numbers, read_covariates
from wsi_features.training.outcomes import read_labels

Covariate = Mapping[str, Any]
_MOST_ODD = 0.2  # of the patients; more are no slips, but another unit or spelling
_FEWEST_FOR_A_MEDIAN = 5


def read_new_covariates(
    cases: Candidates, described: Sequence[Covariate], measured: Collection[str], warn: Warn
) -> np.ndarray:
    """Make a column for each number and for each class, with NaN where a case's value is missing or odd.

    A column that is unlike the training's as a whole is refused. The `measured` ones come from the image.
    """
    columns = []
    for covariate in described:
        title = cases.table.title(covariate["column"])
        values = _usual_values(cases, title, covariate, is_measured=title in measured, warn=warn)
        columns.append(as_columns(values, len(cases), covariate["classes"]))
    return np.hstack(columns)


def _usual_values(
    cases: Candidates, title: str, covariate: Covariate, *, is_measured: bool, warn: Warn
) -> dict[int, float]:
    """Read by case the values of one covariate that are like the training's, and warn of the other cases."""
    classes = covariate["classes"]
    cells = {slide_id: cell for slide_id, cell in cases.cells(title).items() if not is_missing(cell)}
    by_slide = class_numbers(cells, classes) if classes else _numbers(title, cells, warn)
    values = cases.by_case(title, by_slide)
    has_range = not classes and not is_measured
    usual = {case: value for case, value in values.items() if not has_range or _is_usual(value, covariate)}

    odd = _odd_cells(cases, cells, usual)
    most_odd = max(1, _MOST_ODD * (len(odd) + len(usual)))
    if odd and (not usual or len(odd) > most_odd):
        examples = some([repr(cell) for cell in dict.fromkeys(odd.values())])
        raise _unlike(title, covariate, f"{len(odd):,} {cases.noun}(s) have {examples}")
    if has_range and len(values) >= _FEWEST_FOR_A_MEDIAN:
        median = np.median(list(values.values()))
        if not covariate["low"] <= median <= covariate["high"]:
            raise _unlike(title, covariate, f"its median is {median:g}")

    if odd:
        whose = some([f"{name} has {cell!r}" for name, cell in odd.items()])
        warn(f"In training, {title} was {_in_words(covariate)}, but {whose}. They get no clinical answer.")
    missing = [name for case, name in enumerate(cases.ids) if case not in usual and name not in odd]
    if missing:
        warn(f"{len(missing):,} {cases.noun}(s) have no {title}, and get no clinical answer: {some(missing)}.")
    return usual


def _odd_cells(cases: Candidates, cells: Mapping[str, str], usual: Collection[int]) -> dict[str, str]:
    """Collect, by the case's id, the cells that are filled but gave no usual value."""
    odd = {}
    for case, slides in enumerate(cases.slides):
        if case in usual:
            continue
        for slide_id in slides:
            if slide_id in cells and not is_blank(cells[slide_id]):
                odd[cases.ids[case]] = cells[slide_id]
    return odd


def read_split_covariates(
    cases: Candidates, is_tested: np.ndarray, described: Sequence[Covariate], measured: Collection[str], warn: Warn
) -> np.ndarray:
    """Read a fixed split's covariates: the training cases' as in any training, and the others' as `predict` does."""
    remedy = "Give the test patients values in the training's unit and words, or leave that --covariate out."
    of_training = read_covariates(cases.only(~is_tested), described, warn)
    assert of_training is not None
    values = np.empty((len(cases), of_training.shape[1]))
    values[~is_tested] = of_training
    try:
        values[is_tested] = read_new_covariates(cases.only(is_tested), described, measured, warn)
    except RunError as error:
        raise RunError(error.cause, remedy) from error
    if np.isnan(values[is_tested]).any(axis=1).all():
        columns = " and ".join(covariate["column"] for covariate in described)
        raise RunError(f"The clinical models need {columns}, which no test {cases.noun} has.", remedy)
    return values


def _numbers(title: str, cells: Mapping[str, str], warn: Warn) -> Mapping[str, float]:
    """Read the cells that are numbers. As in training, >89 is taken as 89."""
    numbers = {}
    for slide_id, cell in cells.items():
        bound = BOUND.fullmatch(cell)
        text = bound[1] if bound else cell
        if readings(text):
            numbers[slide_id] = text
    return read_labels(title, numbers, None, warn).values if numbers else {}


def _is_usual(value: float, covariate: Covariate) -> bool:
    low = covariate["low"]
    high = covariate["high"]
    if covariate.get("is_two_valued"):
        return value in (low, high)
    span = high - low
    lowest = low - span
    if low > span / 10:  # so that an age in years, where the model knows days, is not merely a little low
        lowest = max(lowest, low / 4)
    return lowest <= value <= high + span


def _in_words(covariate: Covariate) -> str:
    if covariate["classes"]:
        return " or ".join(map(repr, covariate["classes"]))
    if covariate.get("is_two_valued"):
        return f"{covariate['low']:g} or {covariate['high']:g}"
    return f"from {covariate['low']:g} to {covariate['high']:g}"


def _unlike(title: str, covariate: Covariate, here: str) -> RunError:
    return RunError(
        f"The covariate {title} is unlike the training's. There it was {_in_words(covariate)}, and here {here}.",
        "Write it in the training's unit and words, or choose a model of the image alone with --model.",
    )
