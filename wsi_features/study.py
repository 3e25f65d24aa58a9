"""Training and prediction, for Python programs and for the command line."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from wsi_features.encoders.backends.devices import device_name
from wsi_features.errors import printable
from wsi_features.learning import prediction, training
from wsi_features.learning.evaluation import Evaluation
from wsi_features.learning.patients import Question
from wsi_features.learning.training import Design, Selection
from wsi_features.options.declaring import home_expanded
from wsi_features.options.extracting import listed
from wsi_features.pages.results import write_results
from wsi_features.quiet_progress import QuietProgress
from wsi_features.store.runs import record_run

StrPath = str | os.PathLike[str]
Names = str | Sequence[str]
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


def train(
    features: StrPath,
    label: str | None = None,
    to: StrPath = "model",
    *,
    time: str | None = None,
    event: str | None = None,
    task: str | None = None,
    classes: Sequence[object] | None = None,
    csv: StrPath | None = None,
    id_column: str | None = None,
    patient_column: str | None = None,
    encoder: Names = (),
    site: Names = (),
    model: Names = "attention",
    vectors: str | None = None,
    folds: int | None = None,
    hold_out_by: str | None = None,
    fold_column: str | None = None,
    seed: int = 0,
    epochs: int | None = None,
    device: str = "auto",
    overwrite: bool = False,
) -> Results:
    """Do what `wsi-features train` does."""
    question = Question(label, time, event, task, classes)
    selection = select(csv, id_column, patient_column, encoder, site, device)
    design = Design(
        models=listed(model),
        folds=folds,
        seed=seed,
        hold_out_by=hold_out_by,
        fold_column=fold_column,
        vectors=vectors,
        epochs=epochs,
        overwrite=overwrite,
    )
    with QuietProgress() as progress:
        return _results(
            training.train(home_expanded(features), home_expanded(to), question, selection, design, progress), seed
        )


def predict(
    model: StrPath,
    features: StrPath,
    to: StrPath = "predictions",
    *,
    csv: StrPath | None = None,
    id_column: str | None = None,
    patient_column: str | None = None,
    encoder: Names = (),
    site: Names = (),
    device: str = "auto",
) -> Results:
    """Do what `wsi-features predict` does."""
    selection = select(csv, id_column, patient_column, encoder, site, device)
    with QuietProgress() as progress:
        return _results(
            prediction.predict(home_expanded(model), home_expanded(features), home_expanded(to), selection, progress), 0
        )


def select(
    csv: StrPath | None, id_column: str | None, patient_column: str | None, encoder: Names, site: Names, device: str
) -> Selection:
    path = None if csv is None else home_expanded(csv)
    return Selection(
        csv=path,
        id_column=id_column,
        patient_column=patient_column,
        encoders=listed(encoder),
        sites=listed(site),
        device=device,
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
