"""Prediction from start to finish, for Python programs and for the command line."""

import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from wsi_features.api.prediction import from_slides, quick
from wsi_features.api.prediction.given_mpp import slides_without_mpp
from wsi_features.api.prediction.keeping import keep_answers, write_left_out
from wsi_features.api.progress import Logged
from wsi_features.api.results import (
    Findings,
    Recorded,
    Results,
    StrPath,
    conclude,
    ignore,
    results_of,
    vectors_stamp,
)
from wsi_features.base.errors import RunError
from wsi_features.base.options.declaring import build, home_expanded, options_of, takes
from wsi_features.base.options.extracting import Inputs, Models, Runtime, Writing
from wsi_features.base.options.reading import Reading
from wsi_features.base.options.training import FOR_EXTRACTING, Predicting, Selection
from wsi_features.base.remote.address import Access
from wsi_features.encoders.kept import keeping_models
from wsi_features.engine.events import Emit, Note
from wsi_features.evaluation.horizon_columns import horizon_to_predict, with_event_chances
from wsi_features.evaluation.named_columns import with_split_subgroups
from wsi_features.evaluation.referral import with_current_limits
from wsi_features.extraction.job import Job
from wsi_features.features.cohort import Cohort
from wsi_features.features.samples import SAMPLE
from wsi_features.slides.lists.entries import find_entries
from wsi_features.store.files import write_json
from wsi_features.store.identity import digest
from wsi_features.store.sole_writer import sole_writer
from wsi_features.training import prediction
from wsi_features.training.answer_log import AnswerLog, is_older
from wsi_features.training.answering import name_of, shown_models, weights_digests
from wsi_features.training.ensembles import is_ensemble_asked_for, with_named_ensemble_first
from wsi_features.training.model_folder import WITHDRAWN, ModelFolder
from wsi_features.training.study import Study
from wsi_features.training.trained import Trained, read_trained


class _Resolved(NamedTuple):
    trained: Trained
    job: prediction.Prediction
    unfinished: set[str]  # slides whose sample could not be made large enough
    may_stop: bool  # at a sample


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
            from wsi_features.jobs.worker import Worker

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
    whole = read_trained(model)
    if whole.about.get(WITHDRAWN):
        return "Its model was trained with a patient who has been withdrawn."
    try:
        log = AnswerLog.read(ModelFolder(to), whole, renews=True)
    except RunError as error:
        return error.cause
    trained, job, _, _ = _prediction(whole, inputs, log, options, None, ignore, "")
    return job.study.folder.why_outdated(_prediction_stamp(job.study, trained, options))


def _prediction_stamp(study: Study, trained: Trained, options: Mapping[str, Any]) -> dict[str, str]:
    asked = asdict(study.question) | {name: options[name] for name in ("quick", "mpp") if options.get(name)}
    if is_ensemble_asked_for(trained):
        asked["answer"] = name_of(trained.models[0])
    if horizon := horizon_to_predict(trained, build(Selection, options).horizon):
        asked["horizon"] = horizon
    stamp = study.stamp() | {"models": digest(weights_digests(trained)), "options": digest(asked)}
    if limits := [model.record["referral"] for model in trained.models if "referral" in model.record]:
        stamp["models"] = digest([stamp["models"], limits])
    return stamp | vectors_stamp(study, [model.record["settings"].get("vectors") for model in trained.models])


def run_prediction(
    model: Path,
    inputs: Sequence[str],
    to: Path,
    options: Mapping[str, Any],
    extract: Callable[[Job], None],
    emit: Emit,
    command: str,
    *,
    renews: bool = False,
) -> Findings:
    """Predict for features, or for slides, whose features `extract` is first asked to make.

    The answers join those that `to` holds. With `renews`, a study file asks, and replaces those that it gave before.
    """
    recorded = Recorded(emit)
    folder = ModelFolder(to)
    folder.require_free(folder.prediction)
    whole = read_trained(model)
    if whole.about.get(WITHDRAWN):
        raise RunError(
            f"{model} is out of date: it was trained with a patient who has been withdrawn.",
            "Run its train command again.",
        )
    horizon = horizon_to_predict(whole, build(Selection, options).horizon)
    with sole_writer(to):
        log = AnswerLog.read(folder, whole, renews=renews)
        trained, job, unfinished, may_stop = _prediction(whole, inputs, log, options, extract, recorded, command)
        stamp = _prediction_stamp(job.study, trained, options)
        fingerprints = job.read(unfinished)
        if not options.get("redo_changed"):
            log.require_same_slides(fingerprints)
        cases = job.study.cases
        given_up = {item.slide_id for items in job.cohort.left_out.values() for item in items}
        given_up |= {item.slide_id for item in cases.all_left_out if not item.is_fault}
        log.require_whole(dict(zip(cases.ids, cases.slides, strict=True)), given_up)
        predictions = job.run()
        if may_stop:
            for note in quick.notes_on(predictions):
                recorded(note)
        folder.remove([folder.stamp])
        heatmaps = keep_answers(log, job, predictions, fingerprints, recorded)
        order = sorted(map(name_of, whole.models), key=lambda name: "+" in name[1])
        table = with_split_subgroups(pd.DataFrame(log.rows(order)))
        table = with_event_chances(table, whole, horizon)
        table = with_current_limits(table, [arm.record for arm in whole.models], whole.target.classes)
        table = table.astype({title: "Int64" for title in ("patches", "all_patches") if title in table})
        result, page = conclude(predictions, recorded, command, table)
        write_left_out(log)
        write_json(folder.stamp, stamp, folder.work)
    return Findings({job.study.question.name: result}, page, heatmaps=heatmaps)


def _prediction(
    whole: Trained,
    inputs: Sequence[str],
    log: AnswerLog,
    options: Mapping[str, Any],
    extract: Callable[[Job], None] | None,
    emit: Emit,
    command: str,
) -> _Resolved:
    """Resolve a prediction. Without `extract`, slides have only the features that an earlier run made."""
    to = log.folder.root
    predicting = build(Predicting, options)
    reading = build(Reading, options)
    selection = build(Selection, options)
    trained, encoders = with_named_ensemble_first(whole, selection.encoder, from_slides.names_encoder)
    trained = trained.only(predicting.model)
    selection = replace(selection, encoder=encoders)
    shown = shown_models(whole)
    slides = from_slides.slide_inputs(inputs, whole)
    if not slides:
        if predicting.mpp:
            raise RunError("--mpp is for slides or tiles, and these are features.", "Leave it out.")
        if predicting.quick:
            emit(Note("--quick uses every patch, since these features are embedded already.", warning=True))
        cohort = Cohort(home_expanded(inputs[0]), reading, emit)
        job = prediction.Prediction(trained, cohort, to, selection, options=predicting, shown=shown, emit=emit)
        return _Resolved(trained, job, set(), may_stop=False)

    if "csv" in slides and reading.csv:
        raise RunError("Two lists are given.", "Leave out --csv; a table of patients goes to --clinical.")
    extracted = from_slides.with_image_model(trained, from_slides.with_encoders(whole, selection.encoder))
    extracted = from_slides.with_encoders(extracted, selection.encoder)
    trained = replace(trained, models=[model for model in trained.models if model in extracted.models])
    given = {**options, "encoder": selection.encoder, "weights": build(Models, options).weights}
    given["redo_changed"] = True  # the slides that have an answer are compared with it before that
    jobs = from_slides.extraction_jobs(extracted, to, slides, given, command)
    listed = find_entries(jobs[0].inputs, None, {}, lambda _: None, Access(reading.anonymous))
    slide_ids = [entry.id for entry in listed]
    root = to / from_slides.FEATURES
    reading = replace(reading, csv=None, id_column=None, slides=None)
    selection = replace(selection, encoder=())
    takes_whole_bags = not any("sample" in record for record in extracted.feature_records)
    if takes_whole_bags:  # `quick` sees to it that a sample is answered only where it has settled the call
        selection = replace(selection, pool=(*selection.pool, SAMPLE))

    def resolve(emit: Emit = ignore) -> prediction.Prediction:
        cohort = Cohort(root, reading, emit, only=_with_earlier_slides(slide_ids, root, reading, trained, log))
        return prediction.Prediction(trained, cohort, to, selection, options=predicting, shown=shown, emit=emit)

    if not extract:
        return _Resolved(trained, resolve(emit), set(), may_stop=False)
    warnings: list[str] = []  # they wait, since an extraction has a display of its own
    if predicting.mpp:
        scales = tuple((name, predicting.mpp) for name in slides_without_mpp(listed, predicting.mpp, warnings.append))
        jobs = [replace(job, inputs=replace(job.inputs, scales=scales)) for job in jobs]
    from_slides.require_same_files(root, listed, log, replaces=bool(options.get("redo_changed")))
    prediction.begin(to)
    from_slides.mark_damaged(root, slide_ids)
    why_not = quick.why_every_patch(extracted)
    may_stop = predicting.quick and not why_not
    if predicting.quick and why_not:
        used = "uses every patch" if takes_whole_bags else "changes nothing"
        warnings.append(f"--quick {used}: {why_not}.")
    unfinished: set[str] = set()
    if takes_whole_bags:
        with keeping_models() if may_stop else nullcontext():
            unfinished = quick.embed_enough(jobs, extract, resolve, may_stop=may_stop)
    else:
        for extraction in jobs:
            extract(extraction)
    for text in warnings:
        emit(Note(text, warning=True))
    return _Resolved(trained, resolve(emit), unfinished, may_stop)


def _with_earlier_slides(
    slide_ids: list[str], root: Path, reading: Reading, trained: Trained, log: AnswerLog
) -> list[str]:
    """Add the other slides that these patients have been given with, so that each has one answer from all of them."""
    if trained.about["per_slide"] or not log.answers:
        return slide_ids
    cohort = Cohort(root, replace(reading, where=()), keep_excluded=True)
    prediction.recall_patients(trained, cohort)
    patient_of = cohort.table.patient_of
    given = set(slide_ids)
    patients = {patient_of.get(slide_id) for slide_id in given}
    earlier = []
    for answer in log.answers:
        slides = answer.slides
        if is_older(answer):
            slides = {name: [] for name in cohort.all_ids if patient_of[name] == answer.patient}
        if not given.isdisjoint(slides) or any(patient_of.get(name, "") in patients for name in slides):
            earlier += [name for name in slides if name in patient_of]
    return list(dict.fromkeys([*slide_ids, *earlier]))
