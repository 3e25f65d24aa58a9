"""Training and prediction from start to finish, for Python programs and for the command line."""

import hashlib
import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import pandas as pd

from wsi_features import from_slides
from wsi_features.cohort.reader import Cohort
from wsi_features.encoders.backends.devices import device_name
from wsi_features.encoders.catalogue.names import folder_name
from wsi_features.engine.events import Emit, Event, Note
from wsi_features.errors import RunError
from wsi_features.evaluation import tables
from wsi_features.evaluation.judging import Evaluation
from wsi_features.job import Job
from wsi_features.logged import Logged
from wsi_features.options.declaring import build, home_expanded, options_of, takes
from wsi_features.options.extracting import Inputs, Models, Runtime, Writing
from wsi_features.options.learning import FOR_EXTRACTING, Design, Predicting, Question, Selection
from wsi_features.options.reading import Reading
from wsi_features.options.study_file import STUDY_FILE, write_study
from wsi_features.pages.results import write_results, write_summary
from wsi_features.pages.results.heatmaps import write_heatmaps
from wsi_features.remote.address import Access
from wsi_features.slides.lists.entries import find_entries
from wsi_features.store.files import write_json
from wsi_features.store.identity import digest
from wsi_features.store.runs import record_run
from wsi_features.training import prediction
from wsi_features.training.model_folder import FORMAT_VERSION, ModelFolder
from wsi_features.training.outcomes import require_relabelled_classes
from wsi_features.training.predictions import Predictions
from wsi_features.training.study import Study
from wsi_features.training.trained import Trained, read_trained
from wsi_features.training.training import Training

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


def run_training(
    features: Path, to: Path, options: Mapping[str, Any], emit: Emit, command: str, study_file: Path | None = None
) -> Findings:
    """Train for each label. For a `study_file`, a training that is out of date is replaced."""
    recorded = _Recorded(emit)
    training, questions = _set_up(features, to, options, recorded, renews=bool(study_file))

    def write_study_file() -> None:
        path = to / STUDY_FILE
        if not study_file or study_file.resolve() != path.resolve():
            write_study(path, "train", {**options, "features": features, "to": to})

    def answer(question: Question, folder: Path, events: _Recorded) -> tuple[Evaluation, Path]:
        study = training.resolve(question, folder, events)
        stamp = _training_stamp(study, options)
        concluded = _conclude(training.run(study, events, write_study_file), events, command)
        write_json(study.folder.stamp, stamp, study.folder.work)
        return concluded

    if to in questions:
        result, page = answer(questions[to], to, recorded)
        found = Findings({questions[to].name: result}, page)
    else:
        ModelFolder(to).require_free(mark := to / "labels.json")
        write_json(mark, {"format_version": FORMAT_VERSION, "labels": [item.name for item in questions.values()]})
        evaluations = {}
        failures = {}
        for folder, question in questions.items():
            try:
                evaluations[question.name], _ = answer(question, folder, _Recorded(emit, recorded.warnings))
            except RunError as error:
                failures[question.name] = str(error)
                emit(Note(f"{question.name} is not trained. {error}", warning=True))
        write_json(to / "metrics.json", _of_each(tables.metric_rows, evaluations))
        found = Findings(evaluations, write_summary(to, evaluations, failures), failures)
    return found


def resolve_training(features: Path, to: Path, options: Mapping[str, Any]) -> list[Study]:
    """Resolve each label's study, without training."""
    training, questions = _set_up(features, to, options, _ignore, renews=False)
    return [training.resolve(question, folder, _ignore) for folder, question in questions.items()]


def why_training_outdated(features: Path, to: Path, options: Mapping[str, Any]) -> str | None:
    """Say why `to` does not hold this training's results, or return None if it does. Nothing is trained."""
    if not to.is_dir():
        return "It has not been run."
    for study in resolve_training(features, to, options):
        if reason := study.folder.why_outdated(_training_stamp(study, options)):
            return reason if study.folder.root == to else f"{study.question.name}: {reason}"
    return None


def why_prediction_outdated(model: Path, inputs: Sequence[str], to: Path, options: Mapping[str, Any]) -> str | None:
    """Say why `to` does not hold this prediction's results, or return None if it does. Nothing is extracted."""
    if not ModelFolder(to).stamp.exists():
        return "It has not been run to its end."
    trained, job = _prediction(model, inputs, to, options, None, _ignore, "")
    return job.study.folder.why_outdated(_prediction_stamp(job.study, trained))


def _set_up(
    features: Path, to: Path, options: Mapping[str, Any], emit: Emit, *, renews: bool
) -> tuple[Training, dict[Path, Question]]:
    """Read the cohort, and give each label its folder."""
    question = build(Question, options)
    question.require_sound()
    cohort = Cohort(features, build(Reading, options), emit)
    training = Training(cohort, build(Selection, options), build(Design, options), renews=renews)
    require_relabelled_classes(cohort.table, cohort.listed_ids, question)
    labels = list(dict.fromkeys(question.label))
    if len(labels) < 2:
        return training, {to: question}
    questions = {to / folder_name(cohort.table.title(label)): replace(question, label=(label,)) for label in labels}
    if len({*questions, to}) <= len(labels):
        raise RunError(f"Two of the labels {', '.join(labels)} would share a folder.", "Rename one of those columns.")
    return training, questions


def _ignore(_: Event) -> None:
    pass


def _training_stamp(study: Study, options: Mapping[str, Any]) -> dict[str, str]:
    design = replace(build(Design, options), overwrite=False)
    stamp = study.stamp() | {"options": digest([asdict(study.question), asdict(design)])}
    return stamp | _vectors_stamp(study, [design.vectors])


def _prediction_stamp(study: Study, trained: Trained) -> dict[str, str]:
    models = [[arm.record["stamp"], arm.record["fold_count"]] for arm in trained.arms]
    stamp = study.stamp() | {"models": digest(models), "options": digest(asdict(study.question))}
    return stamp | _vectors_stamp(study, [arm.record["settings"].get("vectors") for arm in trained.arms])


def _vectors_stamp(study: Study, methods: Iterable[str | None]) -> dict[str, str]:
    paths = [features.vectors(method).table for method in methods if method for features in study.cases.files]
    return {"vectors": digest([hashlib.sha256(path.read_bytes()).hexdigest() for path in paths if path.exists()])}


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
    recorded = _Recorded(emit)
    ModelFolder(to).require_free(ModelFolder(to).prediction)
    trained, job = _prediction(model, inputs, to, options, extract, recorded, command)
    stamp = _prediction_stamp(job.study, trained)
    predictions = job.run()
    heatmaps = write_heatmaps(predictions, recorded)
    result, page = _conclude(predictions, recorded, command)
    write_json(job.study.folder.stamp, stamp, job.study.folder.work)
    return Findings({job.study.question.name: result}, page, heatmaps=heatmaps)


def _prediction(
    model: Path,
    inputs: Sequence[str],
    to: Path,
    options: Mapping[str, Any],
    extract: Callable[[Job], None] | None,
    emit: Emit,
    command: str,
) -> tuple[Trained, prediction.Prediction]:
    """Resolve a prediction. Without `extract`, slides have only the features that an earlier run made."""
    predicting = build(Predicting, options)
    trained = read_trained(model).only(predicting.model)
    reading, selection = build(Reading, options), build(Selection, options)
    if slides := from_slides.slide_inputs(inputs):
        if "csv" in slides and reading.csv:
            raise RunError("Two lists are given.", "Leave out --csv; a table of patients goes to --clinical.")
        trained = from_slides.with_encoders(trained, selection.encoder)
        given = {**options, "encoder": selection.encoder, "weights": build(Models, options).weights}
        jobs = from_slides.extraction_jobs(trained, to, slides, given, command)
        listed = find_entries(jobs[0].inputs, None, {}, lambda _: None, Access(reading.anonymous))
        if extract:
            prediction.begin(to)
            for job in jobs:
                extract(job)
        reading, selection = replace(reading, csv=None, id_column=None, slides=None), replace(selection, encoder=())
        cohort = Cohort(to / from_slides.FEATURES, reading, emit, only=[entry.id for entry in listed])
    else:
        cohort = Cohort(home_expanded(inputs[0]), reading, emit)
    return trained, prediction.Prediction(trained, cohort, to, selection, options=predicting, emit=emit)


class _Recorded:
    """A Recorded passes events on, and keeps the warnings for the page."""

    def __init__(self, emit: Emit, warnings: Mapping[str, None] | None = None) -> None:
        self._emit = emit
        self.warnings = dict(warnings or {})

    def __call__(self, event: Event) -> None:
        if isinstance(event, Note) and event.warning:
            self.warnings[str(event)] = None
        self._emit(event)


def _conclude(predictions: Predictions, recorded: _Recorded, command: str) -> tuple[Evaluation, Path]:
    """Judge the predictions, and write the tables and the page."""
    study = predictions.study
    result = Evaluation(predictions, lambda text: recorded(Note(text, warning=True)))
    tables.write_tables(result, list(recorded.warnings))
    record_run(study.folder.root, study.folder.work, command, device_name(predictions.device), {})
    return result, write_results(result, list(recorded.warnings))


def _of_each(rows_of: Any, evaluations: Mapping[str, Evaluation]) -> list[dict[str, Any]]:
    return [{"target": label, **row} for label, result in evaluations.items() for row in rows_of(result)]


def _results(found: Findings, warnings: list[str]) -> Results:
    metrics = pd.DataFrame(_of_each(tables.metric_rows, found.evaluations))
    predictions = pd.DataFrame(_of_each(lambda result: tables.prediction_rows(result.predictions), found.evaluations))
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
