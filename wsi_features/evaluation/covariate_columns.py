"""The columns `covariate:<title>` of a predictions table, which hold each case's number or class."""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from wsi_features.base.errors import RunError
from wsi_features.tables.cells import matching_title, some
from wsi_features.tables.labels import read_column
from wsi_features.training.study import Study

COVARIATE = "covariate:"
_NO_COVARIATES = ("case_id", "slide_id", "label", "time", "event", "prediction", "risk", "risk_group")


def covariate_cells(study: Study, case: int) -> dict[str, str | float | None]:
    """Give the case's value of each covariate, or None where it is not known."""
    cells: dict[str, str | float | None] = {}
    start = 0
    for covariate in study.covariates:
        assert study.covariate_values is not None
        title = COVARIATE + covariate["column"]
        classes = covariate["classes"]
        width = len(classes) if classes else 1  # classes are one-hot encoded
        values = study.covariate_values[case, start : start + width]
        start += len(values)
        if np.isnan(values).any():
            cells[title] = None
        elif classes:
            cells[title] = classes[values.argmax()]
        else:
            cells[title] = float(values[0])
    return cells


def with_covariates(table: pd.DataFrame, names: Sequence[str], warn: Callable[[str], None]) -> pd.DataFrame:
    """Make covariates of the named columns, and read each covariate's text as `train` would."""
    for name in names:
        if matching_title(name, _NO_COVARIATES):
            raise RunError(f"{name} is an id, the outcome or the answer, so it cannot be a covariate.", "Leave it out.")
        if matching_title(COVARIATE + name, list(table.columns)):
            continue
        title = matching_title(name, list(table.columns))
        if not title:
            raise RunError(f"No table has a column {name}.", f"Choose from {some(list(table.columns), 20)}.")
        table = table.assign(**{COVARIATE + title: table[title]})
    rows = [f"{case_id} (row {number})" for number, case_id in enumerate(table["case_id"], 1)]
    covariate_titles = [title for title in table.columns if title.startswith(COVARIATE)]
    for title in covariate_titles:
        cells = {row: str(cell) for row, cell in zip(rows, table[title], strict=True) if pd.notna(cell)}
        try:
            labels = read_column(title.removeprefix(COVARIATE), cells)
        except RunError as error:
            raise RunError(error.cause, "Give a covariate as plain numbers, or as words for its classes.") from error
        if labels.warning:
            warn(labels.warning)
        values = pd.Series(labels.values, dtype=float).reindex(rows).set_axis(table.index)
        table[title] = values.map(dict(enumerate(labels.classes))) if labels.classes else values
    return table
