"""The clinical columns that a model takes beside the image."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from wsi_features.base.errors import RunError, Warn
from wsi_features.base.options.training import Question
from wsi_features.tables.cells import value_key
from wsi_features.training.cases import Candidates
from wsi_features.training.outcomes import outcome_columns, read_labels
from wsi_features.training.targets import Target

_MOST_CLASSES = 30
_FEWEST_FOR_A_COPY = 10  # patients; among fewer, two columns may well agree by chance
_CORRELATION_OF_A_COPY = 0.995  # months that were rounded from days reach it


def describe_covariates(
    cases: Candidates,
    names: Sequence[str],
    question: Question,
    target: Target,
    *,
    measured: Collection[str],
    warn: Warn,
) -> list[dict[str, Any]]:
    """Find each covariate's column, and its classes or its range. None may be the outcome, or a copy of it.

    The `measured` columns come from the image, so they are no copy however well they tell the outcome.
    """
    outcome_titles = {cases.table.title(name) for name in outcome_columns(cases.table, question)}
    described: list[dict[str, Any]] = []
    for title in dict.fromkeys(cases.table.title(name) for name in names):
        if title in outcome_titles:
            raise RunError(f"{title} is what is predicted, so it cannot be a covariate.", "Leave it out.")
        labels = read_labels(title, cases.cells(title), None, warn)
        if not labels.values or len(labels.classes or ()) > _MOST_CLASSES:
            content = f"{len(labels.classes):,} different words" if labels.classes else "no values"
            raise RunError(f"The covariate {title} has {content}.", "Give a column of numbers, or of a few classes.")
        if title not in measured and _is_copy(cases.by_case(title, labels.values), bool(labels.classes), target):
            raise RunError(f"{title} is a copy of what is predicted, so it cannot be a covariate.", "Leave it out.")
        covariate: dict[str, Any] = {"column": title, "classes": labels.classes}
        if not labels.classes and title not in measured:
            numbers = {float(value) for value in labels.values.values()}
            covariate |= {"low": min(numbers), "high": max(numbers), "is_two_valued": len(numbers) == 2}
        described.append(covariate)
    return described


def _is_copy(by_case: Mapping[int, float], is_text: bool, target: Target) -> bool:
    """Whether the values are the classes or the events in other words, or the numbers or times in another unit."""
    values = np.array(list(by_case.values()), float)
    distinct = len(set(values))
    if len(values) < _FEWEST_FOR_A_COPY or distinct < 2:
        return False
    known = target.of(np.array(list(by_case)))
    classes = known.events if target.task == "survival" else known.values
    is_recoded = distinct == len(set(classes)) == len(set(zip(values, classes, strict=True)))
    if is_recoded and distinct <= len(values) / 2:
        return True
    if is_text or target.classes or len(set(known.values)) < 2:
        return False
    from scipy.stats import pearsonr, spearmanr

    correlations = (measure(values, known.values).statistic for measure in (pearsonr, spearmanr))
    return any(abs(correlation) > _CORRELATION_OF_A_COPY for correlation in correlations)


def read_covariates(cases: Candidates, described: Sequence[Mapping[str, Any]], warn: Warn) -> np.ndarray | None:
    """Make a column for each number and for each class, with NaN where a training case has no value."""
    columns = []
    for covariate in described:
        title = cases.table.title(covariate["column"])
        classes = covariate["classes"]
        cells = cases.cells(title)
        values = class_numbers(cells, classes) if classes else read_labels(title, cells, None, warn).values
        by_case = cases.by_case(title, values)
        columns.append(as_columns(by_case, len(cases), classes))
        unknown = len(cases) - len(by_case)
        if unknown:
            warn(f"{unknown:,} {cases.noun}(s) have no usable {title}, so the training patients' mean stands for it.")
    return np.hstack(columns) if columns else None


def class_numbers(cells: Mapping[str, str], classes: Sequence[str]) -> Mapping[str, float]:
    """Give each slide whose cell names one of the classes that class's number."""
    numbers = {value_key(name): number for number, name in enumerate(classes)}
    return {slide_id: numbers[value_key(cell)] for slide_id, cell in cells.items() if value_key(cell) in numbers}


def as_columns(by_case: Mapping[int, float], case_count: int, classes: Sequence[str] | None) -> np.ndarray:
    """Encode a covariate as one column of numbers, or as a column of 0 and 1 for each class. NaN is unknown."""
    column = np.array([by_case.get(case, np.nan) for case in range(case_count)], float)[:, None]
    if not classes:
        return column
    return np.where(np.isnan(column), np.nan, column == np.arange(len(classes)))
