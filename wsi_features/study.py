"""Training and prediction from start to finish, for Python programs and for the command line."""

import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pandas as pd

from wsi_features import from_slides
from wsi_features.cohort.reader import Cohort
from wsi_features.encoders.backends.devices import device_name
from wsi_features.encoders.catalogue.names import folder_name
from wsi_features.engine.events import Emit, Event, Note
from wsi_features.errors import RunError
from wsi_features.job import Job
from wsi_features.logged import Logged
from wsi_features.options.declaring import build, home_expanded, options_of, takes
from wsi_features.options.extracting import Inputs, Models, Runtime, Writing
from wsi_features.options.learning import FOR_EXTRACTING, Design, Predicting, Question, Selection
from wsi_features.options.reading import Reading
from wsi_features.pages.results import write_results, write_summary
from wsi_features.pages.results.heatmaps import write_heatmaps
from wsi_features.remote.address import Access
from wsi_features.slides.lists.entries import find_entries
from wsi_features.store.files import write_json
from wsi_features.store.runs import record_run
from wsi_features.training import prediction, tables
from wsi_features.training.evaluation import Evaluation, Study
from wsi_features.training.model_folder import FORMAT_VERSION, ModelFolder
from wsi_features.training.trained import read_trained

StrPath = str | os.PathLike[str]
_METRIC_COLUMNS = ["encoder", "model", "metric", "value", "low", "high"]


@dataclass(frozen=True, eq=False, repr=False)
class Results:
    """What `train` or `predict` has found.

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
        return (self.metrics.drop(columns="folds") if len(self.metrics) else self.predictions).round(3)


@dataclass(frozen=True)
class Findings:
    """One command's evaluations by label, and why each label that has none failed."""

    evaluations: dict[str, Evaluation]
    page: Path
    failures: dict[str, str] = field(default_factory=dict)
    heatmaps: dict[str, Path] = field(default_factory=dict)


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


@takes(
    *(Reading, Selection, Predicting, Inputs, Models, Runtime, Writing),
    without=options_of(Inputs, Models, Runtime, Writing).keys() - {*FOR_EXTRACTING, *options_of(Reading, Selection)},
)
def predict(
    model: StrPath,
    features: StrPath | Iterable[StrPath],
    to: StrPath = "predictions",
    *,
    models: str | Sequence[str] = (),
    **options: Any,
) -> Results:
    """Apply a trained model, as `wsi-features predict` does, and write the results into `to`.

    `model` is its folder or its model.safetensors. `features` is a folder of features, or else slides: one, several, a
    folder, a list's file or an address. `models` chooses among the models that the file holds.
    """
    given = [features] if isinstance(features, str | os.PathLike) else features
    with Logged() as log:

        def extract(job: Job) -> None:
            from wsi_features.launch.worker import Worker

            Worker(job, log).run(threading.Event())

        found = run_prediction(
            home_expanded(model),
            [os.fspath(item) for item in given],
            home_expanded(to),
            options | {"model": models},
            extract,
            log,
            "wsi_features.predict",
        )
    return _results(found, log.warnings)


def run_training(features: Path, to: Path, options: Mapping[str, Any], emit: Emit, command: str) -> Findings:
    from wsi_features.training.training import Training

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
    model: Path,
    inputs: Sequence[str],
    to: Path,
    options: Mapping[str, Any],
    extract: Callable[[Job], None],
    emit: Emit,
    command: str,
) -> Findings:
    """Predict for features, or for slides, whose features `extract` is first asked to make."""
    trained, recorded = read_trained(model).only(build(Predicting, options).model), _Recorded(emit)
    reading, selection = build(Reading, options), build(Selection, options)
    if slides := from_slides.slide_inputs(inputs):
        if "csv" in slides and reading.csv:
            raise RunError("Two lists are given.", "Leave out --csv; a table of patients goes to --clinical.")
        trained = from_slides.with_encoders(trained, selection.encoder)
        given = {**options, "encoder": selection.encoder, "weights": build(Models, options).weights}
        jobs = from_slides.extraction_jobs(trained, to, slides, given, command)
        listed = find_entries(jobs[0].inputs, None, {}, lambda _: None, Access(reading.anonymous))
        prediction.begin(to)
        for job in jobs:
            extract(job)
        reading, selection = replace(reading, csv=None, id_column=None, slides=None), replace(selection, encoder=())
        cohort = Cohort(to / from_slides.FEATURES, reading, recorded, only=[entry.id for entry in listed])
    else:
        cohort = Cohort(home_expanded(inputs[0]), reading, recorded)
    study = prediction.predict(trained, cohort, to, selection, recorded)
    heatmaps = write_heatmaps(study, recorded)
    result, page = _conclude(study, recorded, command)
    return Findings({study.question.name: result}, page, heatmaps=heatmaps)


class _Recorded:
    """A Recorded passes events on, and keeps the warnings for the page."""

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
        metrics if len(metrics) else pd.DataFrame(columns=_METRIC_COLUMNS),
        predictions,
        warnings,
        found.page,
        left_out,
        found.heatmaps,
    )
