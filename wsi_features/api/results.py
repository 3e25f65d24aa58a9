"""How a training or a prediction ends: its tables, its page, and what a Python program gets back."""

import hashlib
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from wsi_features.encoders.backends.devices import device_name
from wsi_features.engine.events import Emit, Event, Note
from wsi_features.evaluation import tables
from wsi_features.evaluation.judging import Evaluation
from wsi_features.pages.results import write_results
from wsi_features.store.identity import digest
from wsi_features.store.runs import record_run
from wsi_features.training.predictions import Predictions
from wsi_features.training.study import Study

StrPath = str | os.PathLike[str]
_METRIC_COLUMNS = ["encoder", "model", "metric", "value", "low", "high"]


@dataclass(frozen=True, eq=False, repr=False)
class Results:
    """What `train`, `predict` or `evaluate` has found.

    `metrics` and `predictions` are the files of those names, as pandas tables; with several labels, their column
    `target` says which label a row is of. `left_out` has each slide that was not used, with the reason. `page` opens
    in a browser. After `predict`, `heatmaps` has each slide's picture.
    """

    metrics: pd.DataFrame
    predictions: pd.DataFrame
    warnings: list[str]
    page: Path
    left_out: dict[str, str] = field(default_factory=dict)
    heatmaps: dict[str, Path] = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"{self._shown.to_string(index=False, max_rows=40)}\nPage: {self.page}"

    def _repr_html_(self) -> str:
        return self._shown.to_html(index=False, max_rows=40)

    @property
    def _shown(self) -> pd.DataFrame:
        if not len(self.metrics):
            return self.predictions.round(3)
        return self.metrics.drop(columns=["folds", "thresholds"], errors="ignore").round(3)


@dataclass(frozen=True)
class Findings:
    """One command's evaluations by label, and why each label that has none failed."""

    evaluations: dict[str, Evaluation]
    page: Path
    failures: dict[str, str] = field(default_factory=dict)
    heatmaps: dict[str, Path] = field(default_factory=dict)


def ignore(_: Event) -> None:
    pass


def vectors_stamp(study: Study, methods: Iterable[str | None]) -> dict[str, str]:
    paths = [features.vectors(method).table for method in methods if method for features in study.cases.files]
    return {"vectors": digest([hashlib.sha256(path.read_bytes()).hexdigest() for path in paths if path.exists()])}


class Recorded:
    """A Recorded passes events on, and keeps the warnings for the page."""

    def __init__(self, emit: Emit, warnings: Mapping[str, None] | None = None) -> None:
        self._emit = emit
        self.warnings = dict(warnings or {})

    def __call__(self, event: Event) -> None:
        if isinstance(event, Note) and event.warning:
            self.warnings[str(event)] = None
        self._emit(event)


def conclude(
    predictions: Predictions, recorded: Recorded, command: str, table: pd.DataFrame | None = None
) -> tuple[Evaluation, Path]:
    """Judge the predictions, and write the tables and the page. A `table` may hold earlier answers too."""
    study = predictions.study
    result = Evaluation.of(predictions, lambda text: recorded(Note(text, warning=True)), table)
    tables.write_tables(result, list(recorded.warnings))
    record_run(study.folder.root, study.folder.work, command, device_name(predictions.device), {})
    return result, write_results(result, list(recorded.warnings))


def of_each(rows_of: Any, evaluations: Mapping[str, Evaluation]) -> list[dict[str, Any]]:
    return [{"target": label, **row} for label, result in evaluations.items() for row in rows_of(result)]


def results_of(found: Findings, warnings: list[str]) -> Results:
    metrics = pd.DataFrame(of_each(tables.metric_rows, found.evaluations))
    predictions = pd.DataFrame(of_each(lambda result: result.table.to_dict("records"), found.evaluations))
    if len(found.evaluations) + len(found.failures) == 1:
        metrics, predictions = (table.drop(columns="target", errors="ignore") for table in (metrics, predictions))
    rows = (row for result in found.evaluations.values() for row in tables.left_out_rows(result))
    left_out = {slide_id or case_id: reason for case_id, slide_id, reason in rows}
    return Results(
        metrics if len(metrics) else pd.DataFrame(columns=_METRIC_COLUMNS),
        predictions,
        warnings,
        found.page,
        left_out,
        found.heatmaps,
    )
