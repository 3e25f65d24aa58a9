"""Training and prediction from start to finish, for Python programs and for the command line."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pandas as pd

from wsi_features.cohort.reader import Cohort
from wsi_features.encoders.backends.devices import device_name
from wsi_features.encoders.catalogue.names import folder_name
from wsi_features.engine.events import Emit, Event, Note
from wsi_features.errors import RunError
from wsi_features.learning import prediction, tables
from wsi_features.learning.evaluation import Evaluation, Study
from wsi_features.learning.model_folder import FORMAT_VERSION, ModelFolder
from wsi_features.learning.trained import read_trained_folder
from wsi_features.logged import Logged
from wsi_features.options.declaring import build, home_expanded, takes
from wsi_features.options.learning import Design, Question, Selection
from wsi_features.options.reading import Reading
from wsi_features.pages.results import write_results, write_summary
from wsi_features.store.files import write_json
from wsi_features.store.runs import record_run

StrPath = str | os.PathLike[str]
_METRIC_COLUMNS = ["encoder", "model", "metric", "value", "low", "high"]


@dataclass(frozen=True, eq=False, repr=False)
class Results:
    """What `train` or `predict` has found.

    `metrics` and `predictions` are the files of those names, as pandas tables; with several labels, their column
    `target` says which label a row is of. `left_out` has each slide that was not used, with the reason. `page` opens
    in a browser.
    """

    metrics: pd.DataFrame
    predictions: pd.DataFrame
    warnings: list[str]
    page: Path
    left_out: dict[str, str] = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"{self._shown.to_string(index=False, max_rows=40)}\nPage: {self.page}"

    def _repr_html_(self) -> str:
        return self._shown.to_html(index=False, max_rows=40)

    @property
    def _shown(self) -> pd.DataFrame:
        return (self.metrics.drop(columns="folds") if len(self.metrics) else self.predictions).round(3)


@dataclass(frozen=True)
class Findings:
    """One command's evaluations by label, and why each label that has none failed."""

    evaluations: dict[str, Evaluation]
    page: Path
    failures: dict[str, str] = field(default_factory=dict)


@takes(Question, Reading, Design, Selection)
def train(features: StrPath, label: str | list[str] | None = None, to: StrPath = "model", **options: Any) -> Results:
    """Cross-validate a model by patient, as `wsi-features train` does, and write its results into `to`.

    `features` is our output folder or another tool's. `label` names the column to predict, or several.
    """
    with Logged() as log:
        found = run_training(
            home_expanded(features), home_expanded(to), options | {"label": label}, log, "wsi_features.train"
        )
    return _results(found, log.warnings)


@takes(Reading, Selection)
def predict(model: StrPath, features: StrPath, to: StrPath = "predictions", **options: Any) -> Results:
    """Apply a trained model to another cohort, as `wsi-features predict` does, and write the results into `to`."""
    with Logged() as log:
        found = run_prediction(
            home_expanded(model), home_expanded(features), home_expanded(to), options, log, "wsi_features.predict"
        )
    return _results(found, log.warnings)


def run_training(features: Path, to: Path, options: Mapping[str, Any], emit: Emit, command: str) -> Findings:
    from wsi_features.learning.training import Training

    question, recorded = build(Question, options), _Recorded(emit)
    question.require_sound()
    cohort = Cohort(features, build(Reading, options), recorded)
    training = Training(cohort, build(Selection, options), build(Design, options))
    labels = list(dict.fromkeys(question.label))
    if len(labels) < 2:
        result, page = _conclude(training.run(question, to, recorded), recorded, command)
        return Findings({question.name: result}, page)
    folders = {label: to / folder_name(cohort.table.title(label)) for label in labels}
    if len({*folders.values(), to}) <= len(folders):
        raise RunError(f"Two of the labels {', '.join(labels)} would share a folder.", "Rename one of those columns.")
    ModelFolder(to).require_free(mark := to / "labels.json")
    write_json(mark, {"format_version": FORMAT_VERSION, "labels": labels})
    evaluations, failures = {}, {}
    for label, folder in folders.items():
        own = _Recorded(emit, recorded.warnings)
        try:
            evaluations[label], _ = _conclude(
                training.run(replace(question, label=(label,)), folder, own), own, command
            )
        except RunError as error:
            failures[label] = str(error)
            emit(Note(f"{label} is not trained. {error}", warning=True))
    write_json(to / "metrics.json", _of_each(tables.metric_rows, evaluations))
    return Findings(evaluations, write_summary(to, evaluations, failures), failures)


def run_prediction(
    model: Path, features: Path, to: Path, options: Mapping[str, Any], emit: Emit, command: str
) -> Findings:
    trained, recorded = read_trained_folder(model), _Recorded(emit)
    cohort = Cohort(features, build(Reading, options), recorded)
    study = prediction.predict(trained, cohort, to, build(Selection, options), recorded)
    result, page = _conclude(study, recorded, command)
    return Findings({study.question.name: result}, page)


class _Recorded:
    """Passes events on, and keeps the warnings for the page."""

    def __init__(self, emit: Emit, warnings: Mapping[str, None] | None = None) -> None:
        self._emit = emit
        self.warnings = dict(warnings or {})

    def __call__(self, event: Event) -> None:
        if isinstance(event, Note) and event.warning:
            self.warnings[str(event)] = None
        self._emit(event)


def _conclude(study: Study, recorded: _Recorded, command: str) -> tuple[Evaluation, Path]:
    """Judge the predictions, and write the tables and the page."""
    result = Evaluation(study, lambda text: recorded(Note(text, warning=True)))
    tables.write_tables(result, list(recorded.warnings))
    record_run(study.folder.root, study.folder.work, command, device_name(study.device), {})
    return result, write_results(result, list(recorded.warnings))


def _of_each(rows_of: Any, evaluations: Mapping[str, Evaluation]) -> list[dict[str, Any]]:
    return [{"target": label, **row} for label, result in evaluations.items() for row in rows_of(result)]


def _results(found: Findings, warnings: list[str]) -> Results:
    metrics = pd.DataFrame(_of_each(tables.metric_rows, found.evaluations))
    predictions = pd.DataFrame(_of_each(lambda result: tables.prediction_rows(result.study), found.evaluations))
    if len(found.evaluations) + len(found.failures) == 1:
        metrics, predictions = (table.drop(columns="target", errors="ignore") for table in (metrics, predictions))
    cases = [result.study.cases for result in found.evaluations.values()]
    left_out = {item.slide_id: item.reason for own in cases for item in own.all_left_out}
    return Results(
        metrics if len(metrics) else pd.DataFrame(columns=_METRIC_COLUMNS), predictions, warnings, found.page, left_out
    )
