"""Training and prediction, for Python programs and for the command line."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from wsi_features.cohort.reader import Cohort
from wsi_features.encoders.backends.devices import device_name
from wsi_features.errors import printable
from wsi_features.learning import prediction, training
from wsi_features.learning.evaluation import Evaluation
from wsi_features.logged import Logged
from wsi_features.options.declaring import build, home_expanded, takes
from wsi_features.options.learning import Design, Question, Selection
from wsi_features.options.reading import Reading
from wsi_features.pages.results import write_results
from wsi_features.store.runs import record_run

StrPath = str | os.PathLike[str]
_log = logging.getLogger("wsi_features")


@dataclass(frozen=True, eq=False, repr=False)
class Results:
    """`metrics` and `predictions` are the files of those names, as pandas tables. `page` opens in a browser."""

    metrics: pd.DataFrame
    predictions: pd.DataFrame
    warnings: list[str]
    page: Path

    def __repr__(self) -> str:
        return f"{self._shown.to_string(index=False, max_rows=40)}\nPage: {self.page}"

    def _repr_html_(self) -> str:
        return self._shown.to_html(index=False, max_rows=40)

    @property
    def _shown(self) -> pd.DataFrame:
        return (self.metrics if len(self.metrics) else self.predictions).round(3)


@takes(Question, Reading, Selection, Design)
def train(features: StrPath, label: str | None = None, to: StrPath = "model", **options: Any) -> Results:
    """Do what `wsi-features train` does."""
    question, design = build(Question, options | {"label": label}), build(Design, options)
    with Logged() as log:
        cohort = Cohort(home_expanded(features), build(Reading, options), log)
        return _results(
            training.train(cohort, home_expanded(to), question, build(Selection, options), design, log), design.seed
        )


@takes(Reading, Selection)
def predict(model: StrPath, features: StrPath, to: StrPath = "predictions", **options: Any) -> Results:
    """Do what `wsi-features predict` does."""
    with Logged() as log:
        cohort = Cohort(home_expanded(features), build(Reading, options), log)
        return _results(
            prediction.predict(home_expanded(model), cohort, home_expanded(to), build(Selection, options), log), 0
        )


def conclude(result: Evaluation, seed: int, command: str) -> Path:
    """Judge the predictions, and write the tables and the page."""
    result.judge(seed)
    result.warnings = list(dict.fromkeys(result.warnings))
    result.write()
    record_run(result.folder.root, result.folder.work, command, device_name(result.device), {})
    return write_results(result)


def _results(result: Evaluation, seed: int) -> Results:
    page = conclude(result, seed, f"wsi_features.{'predict' if result.folds is None else 'train'}")
    for text in result.warnings:
        _log.warning("%s", printable(text))
    metrics = pd.DataFrame(result.metric_rows(), columns=["encoder", "model", "metric", "value", "low", "high"])
    titles, rows = result.prediction_rows()
    return Results(metrics, pd.DataFrame(rows, columns=titles), result.warnings, page)
