"""Prediction from start to finish, for Python programs and for the command line."""

import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from wsi_features import from_slides
from wsi_features.cohort.reader import Cohort
from wsi_features.engine.events import Emit
from wsi_features.errors import RunError
from wsi_features.findings import (
    Findings,
    Recorded,
    Results,
    StrPath,
    conclude,
    ignore,
    results_of,
    vectors_stamp,
)
from wsi_features.job import Job
from wsi_features.logged import Logged
from wsi_features.options.declaring import build, home_expanded, options_of, takes
from wsi_features.options.extracting import Inputs, Models, Runtime, Writing
from wsi_features.options.learning import FOR_EXTRACTING, Predicting, Selection
from wsi_features.options.reading import Reading
from wsi_features.pages.results.heatmaps import write_heatmaps
from wsi_features.remote.address import Access
from wsi_features.slides.lists.entries import find_entries
from wsi_features.store.files import write_json
from wsi_features.store.identity import digest
from wsi_features.training import prediction
from wsi_features.training.model_folder import ModelFolder
from wsi_features.training.study import Study
from wsi_features.training.trained import Trained, read_trained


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
    return results_of(found, log.warnings)


def why_prediction_outdated(model: Path, inputs: Sequence[str], to: Path, options: Mapping[str, Any]) -> str | None:
    """Say why `to` does not hold this prediction's results, or return None if it does. Nothing is extracted."""
    if not ModelFolder(to).stamp.exists():
        return "It has not been run to its end."
    trained, job = _prediction(model, inputs, to, options, None, ignore, "")
    return job.study.folder.why_outdated(_prediction_stamp(job.study, trained))


def _prediction_stamp(study: Study, trained: Trained) -> dict[str, str]:
    models = [[arm.record["stamp"], arm.record["fold_count"]] for arm in trained.arms]
    stamp = study.stamp() | {"models": digest(models), "options": digest(asdict(study.question))}
    return stamp | vectors_stamp(study, [arm.record["settings"].get("vectors") for arm in trained.arms])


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
    recorded = Recorded(emit)
    ModelFolder(to).require_free(ModelFolder(to).prediction)
    trained, job = _prediction(model, inputs, to, options, extract, recorded, command)
    stamp = _prediction_stamp(job.study, trained)
    predictions = job.run()
    heatmaps = write_heatmaps(predictions, recorded)
    result, page = conclude(predictions, recorded, command)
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
