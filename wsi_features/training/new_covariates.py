"""A new cohort's covariates, checked against those that the model was trained on."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from wsi_features.base.errors import RunError
from wsi_features.tables.cells import is_blank, is_missing, readings, some, value_key
from wsi_features.tables.labels import BOUND
from wsi_features.training.cases import Candidates
from wsi_features.training.covariates import read_covariates
from wsi_features.training.outcomes import read_labels

Covariate = Mapping[str, Any]
Warn = Callable[[str], None]
_MOST_ODD = 0.2  # of the patients; more are no slips, but another unit or spelling
_FEWEST_FOR_A_MEDIAN = 5


def read_new_covariates(
    cases: Candidates, described: Sequence[Covariate], measured: Collection[str], warn: Warn
) -> np.ndarray:
    """Make a column for each number and for each class, with NaN where a bag's value is missing or odd.

    A column that is unlike the training's as a whole is refused. The `measured` ones come from the image.
    """
    columns = []
    for covariate in described:
        title = cases.table.title(covariate["column"])
        classes = covariate["classes"]
        cells = {name: cell for name, cell in cases.cells(title).items() if not is_missing(cell)}
        values = cases.by_bag(title, _class_numbers(cells, classes) if classes else _numbers(title, cells, warn))
        has_range = not classes and title not in measured
        usual = {bag: value for bag, value in values.items() if not has_range or _is_usual(value, covariate)}
        odd = {
            cases.ids[bag]: cells[name]
            for bag, slides in enumerate(cases.slides)
            for name in slides
            if bag not in usual and name in cells and not is_blank(cells[name])
        }
        if odd and (not usual or len(odd) > max(1, _MOST_ODD * (len(odd) + len(usual)))):
            found = some(list(map(repr, dict.fromkeys(odd.values()))))
            raise _unlike(title, covariate, f"{len(odd):,} {cases.noun}(s) have {found}")
        if has_range and len(values) >= _FEWEST_FOR_A_MEDIAN:
            median = np.median(list(values.values()))
            if not covariate["low"] <= median <= covariate["high"]:
                raise _unlike(title, covariate, f"its median is {median:g}")
        if odd:
            whose = some([f"{name} has {cell!r}" for name, cell in odd.items()])
            warn(f"In training, {title} was {_in_words(covariate)}, but {whose}. They get no clinical answer.")
        if missing := [name for bag, name in enumerate(cases.ids) if bag not in usual and name not in odd]:
            warn(f"{len(missing):,} {cases.noun}(s) have no {title}, and get no clinical answer: {some(missing)}.")
        column = np.array([usual.get(bag, np.nan) for bag in range(len(cases))], float)[:, None]
        columns.append(np.where(np.isnan(column), np.nan, column == np.arange(len(classes))) if classes else column)
    return np.hstack(columns)


def read_split_covariates(
    cases: Candidates, is_tested: np.ndarray, described: Sequence[Covariate], measured: Collection[str], warn: Warn
) -> np.ndarray:
    """Read a fixed split's covariates: the training bags' as in any training, and the others' as `predict` does."""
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


def _class_numbers(cells: Mapping[str, str], classes: Sequence[str]) -> dict[str, float]:
    numbers = {value_key(name): number for number, name in enumerate(classes)}
    return {name: numbers[value_key(cell)] for name, cell in cells.items() if value_key(cell) in numbers}


def _numbers(title: str, cells: Mapping[str, str], warn: Warn) -> Mapping[str, float]:
    """Read the cells that are numbers. As in training, >89 is taken as 89."""
    plain = {name: match[1] if (match := BOUND.fullmatch(cell)) else cell for name, cell in cells.items()}
    numbers = {name: cell for name, cell in plain.items() if readings(cell)}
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


def _unlike(title: str, covariate: Covariate, found: str) -> RunError:
    return RunError(
        f"The covariate {title} is unlike the training's. There it was {_in_words(covariate)}, and here {found}.",
        "Write it in the training's unit and words, or choose a model of the image alone with --model.",
    )
