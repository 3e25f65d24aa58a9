"""How train, predict and evaluate end: their tables, their page, and what a Python program gets back."""

import hashlib
from collections.abc import Callable, Iterable, Mapping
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

    @property
    def has_faulty_slides(self) -> bool:
        """Whether some slide was left out for a fault, and not by choice."""
        for evaluation in self.evaluations.values():
            study = evaluation.study
            if study and any(slide.is_fault for slide in study.cases.all_left_out):
                return True
        return False


def ignore(_: Event) -> None:
    """Take an event, and show nothing."""


def vectors_stamp(study: Study, methods: Iterable[str | None]) -> dict[str, str]:
    """Digest the stored vectors of these methods, for the stamp of a result that uses them."""
    checksums = []
    for method in methods:
        if not method:
            continue
        for features in study.cases.files:
            path = features.vectors(method).table
            if path.exists():
                checksums.append(hashlib.sha256(path.read_bytes()).hexdigest())
    return {"vectors": digest(checksums)}


class WarningRecorder:
    """Keep a run's warnings for its page, while every event goes on to `emit`."""

    def __init__(self, emit: Emit, warnings: Mapping[str, None] | None = None) -> None:
        self._emit = emit
        self.warnings = dict(warnings or {})  # in order, and each once

    def __call__(self, event: Event) -> None:
        if isinstance(event, Note) and event.warning:
            self.warnings[str(event)] = None
        self._emit(event)


def conclude(
    predictions: Predictions, recorder: WarningRecorder, command: str, table: pd.DataFrame | None = None
) -> tuple[Evaluation, Path]:
    """Judge the predictions, and write the tables and the page. A `table` may hold earlier answers too."""
    study = predictions.study
    result = Evaluation.of(predictions, lambda text: recorder(Note(text, warning=True)), table)
    tables.write_tables(result, list(recorder.warnings))
    record_run(study.folder.root, study.folder.work, command, device_name(predictions.device), {})
    return result, write_results(result, list(recorder.warnings))


def labelled_rows(
    rows_of: Callable[[Evaluation], Iterable[Mapping[Any, Any]]], evaluations: Mapping[str, Evaluation]
) -> list[dict[str, Any]]:
    """Join the rows of all evaluations, with each one's label in the column `target`."""
    rows: list[dict[str, Any]] = []
    for label, evaluation in evaluations.items():
        rows += [{"target": label, **row} for row in rows_of(evaluation)]
    return rows


def results_of(findings: Findings, warnings: list[str]) -> Results:
    """Turn a command's findings into the tables that a Python program gets back."""
    evaluations = findings.evaluations
    metrics = pd.DataFrame(labelled_rows(tables.metric_rows, evaluations))
    predictions = pd.DataFrame(labelled_rows(lambda evaluation: evaluation.table.to_dict("records"), evaluations))
    if len(evaluations) + len(findings.failures) == 1:
        metrics = metrics.drop(columns="target", errors="ignore")
        predictions = predictions.drop(columns="target", errors="ignore")
    if not len(metrics):
        metrics = pd.DataFrame(columns=_METRIC_COLUMNS)
    left_out = {}
    for evaluation in evaluations.values():
        for case_id, slide_id, reason in tables.left_out_rows(evaluation):
            left_out[slide_id or case_id] = reason
    return Results(metrics, predictions, warnings, findings.page, left_out, findings.heatmaps)
