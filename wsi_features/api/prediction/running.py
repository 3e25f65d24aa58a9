"""Prediction from start to finish, for Python programs and for the command line."""

import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pandas as pd

from wsi_features.api.paths import StrPath
from wsi_features.api.prediction import quick
from wsi_features.api.prediction.planning import PredictionPlan
from wsi_features.api.prediction.saving import keep_answers, write_left_out
from wsi_features.api.progress import ProgressLog
from wsi_features.api.results import (
    Findings,
    Results,
    WarningRecorder,
    conclude,
    results_of,
    vectors_stamp,
)
from wsi_features.base.errors import RunError
from wsi_features.base.options.declaring import build, home_expanded, options_of, takes
from wsi_features.base.options.extracting import Inputs, Models, Runtime, Writing
from wsi_features.base.options.reading import Reading
from wsi_features.base.options.training import FOR_EXTRACTING, Predicting, Selection
from wsi_features.engine.events import Emit
from wsi_features.evaluation.horizon_columns import horizon_to_predict, with_event_chances
from wsi_features.evaluation.named_columns import with_split_subgroups
from wsi_features.evaluation.prediction_table import without_idle_sites
from wsi_features.evaluation.referral import with_current_limits
from wsi_features.jobs.job import Job
from wsi_features.store.files import write_json
from wsi_features.store.identity import digest
from wsi_features.store.sole_writer import sole_writer
from wsi_features.training.answer_log import AnswerLog
from wsi_features.training.answering import name_of, weights_digests
from wsi_features.training.ensembles import is_ensemble_asked_for
from wsi_features.training.model_folder import WITHDRAWN, ModelFolder
from wsi_features.training.predicting import Prediction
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
    inputs = [features] if isinstance(features, str | os.PathLike) else features
    with ProgressLog() as log:

        def run_job(job: Job) -> None:
            from wsi_features.jobs.worker import Worker

            Worker(job, log).run(threading.Event())

        findings = run_prediction(
            home_expanded(model),
            [os.fspath(path) for path in inputs],
            home_expanded(to),
            options | {"model": models},
            run_job,
            log,
            "wsi_features.predict",
        )
    return results_of(findings, log.warnings)


def why_prediction_outdated(model: Path, inputs: Sequence[str], to: Path, options: Mapping[str, Any]) -> str | None:
    """Say why `to` does not hold this prediction's results, or return None if it does. Nothing is extracted."""
    if not ModelFolder(to).stamp.exists():
        return "It has not been run to its end."
    all_trained = read_trained(model)
    if all_trained.about.get(WITHDRAWN):
        return "Its model was trained with a patient who has been withdrawn."
    try:
        log = AnswerLog.read(ModelFolder(to), all_trained, renews=True)
    except RunError as error:
        return error.cause
    plan = PredictionPlan(all_trained, inputs, log, options)
    study = plan.resolve().study
    return study.folder.why_outdated(_prediction_stamp(study, plan.trained, options))


def _prediction_stamp(study: Study, trained: Trained, options: Mapping[str, Any]) -> dict[str, str]:
    asked = asdict(study.question) | {name: options[name] for name in ("quick", "mpp") if options.get(name)}
    if is_ensemble_asked_for(trained):
        asked["answer"] = name_of(trained.models[0].record)
    horizon = horizon_to_predict(trained, build(Selection, options).horizon)
    if horizon:
        asked["horizon"] = horizon
    stamp = study.stamp() | {"models": digest(weights_digests(trained)), "options": digest(asked)}
    limits = [model.record["referral"] for model in trained.models if "referral" in model.record]
    if limits:
        stamp["models"] = digest([stamp["models"], limits])
    return stamp | vectors_stamp(study, [model.record["settings"].get("vectors") for model in trained.models])


def run_prediction(
    model: Path,
    inputs: Sequence[str],
    to: Path,
    options: Mapping[str, Any],
    run_job: Callable[[Job], object],
    emit: Emit,
    command: str,
    *,
    renews: bool = False,
) -> Findings:
    """Predict for features, or for slides, whose features are made first.

    `run_job` runs an extraction: Python does that in this process, and the command line in worker processes.
    The answers join those that `to` holds. With `renews`, a study file asks, and replaces those that it gave before.
    """
    recorder = WarningRecorder(emit)
    folder = ModelFolder(to)
    folder.require_free(folder.prediction)
    all_trained = read_trained(model)
    if all_trained.about.get(WITHDRAWN):
        raise RunError(
            f"{model} is out of date: it was trained with a patient who has been withdrawn.",
            "Run its train command again.",
        )
    horizon = horizon_to_predict(all_trained, build(Selection, options).horizon)
    with sole_writer(to):
        log = AnswerLog.read(folder, all_trained, renews=renews)
        plan = PredictionPlan(all_trained, inputs, log, options, command)
        unfinished = plan.extract(run_job, recorder)
        prediction = plan.resolve(recorder)
        stamp = _prediction_stamp(prediction.study, plan.trained, options)
        fingerprints = prediction.read(unfinished)
        if not options.get("redo_changed"):
            log.require_same_slides(fingerprints)
        _require_whole_patients(log, prediction)
        predictions = prediction.run()
        if plan.may_stop:
            for note in quick.notes_on(predictions):
                recorder(note)
        folder.remove([folder.stamp])
        heatmaps = keep_answers(log, prediction, predictions, fingerprints, recorder)
        evaluation, page = conclude(predictions, recorder, command, _answers_table(log, all_trained, horizon))
        write_left_out(log)
        write_json(folder.stamp, stamp, folder.work)
    return Findings({prediction.study.question.name: evaluation}, page, heatmaps=heatmaps)


def _require_whole_patients(log: AnswerLog, prediction: Prediction) -> None:
    """Refuse to replace an answer by one from only some of its slides, unless the others were left out by choice."""
    cases = prediction.study.cases
    given_up = {slide.slide_id for slide in cases.all_left_out if not slide.is_fault}
    for left_out in prediction.cohort.left_out.values():
        given_up.update(slide.slide_id for slide in left_out)
    log.require_whole(dict(zip(cases.ids, cases.slides, strict=True)), given_up)


def _answers_table(log: AnswerLog, all_trained: Trained, horizon: float | None) -> pd.DataFrame:
    """Make predictions.csv's table from the answers of this run and of the earlier ones."""
    names = [name_of(model.record) for model in all_trained.models]
    names.sort(key=lambda name: "+" in name[1])  # models with covariates go last
    table = with_split_subgroups(pd.DataFrame(log.rows(names)))
    table = without_idle_sites(table)
    table = with_event_chances(table, all_trained, horizon)
    table = with_current_limits(table, [model.record for model in all_trained.models], all_trained.target.classes)
    return table.astype({title: "Int64" for title in ("patches", "all_patches") if title in table})
