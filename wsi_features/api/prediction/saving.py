"""Adding one run's answers and heatmaps to those that a prediction's folder holds."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from wsi_features.engine.events import Emit, Note, warner
from wsi_features.evaluation.prediction_table import prediction_rows
from wsi_features.pages.results.heatmaps import heatmap_path, write_heatmaps
from wsi_features.store.exclusions import read_exclusions
from wsi_features.store.files import storing, write_json
from wsi_features.store.spreadsheet import write_table
from wsi_features.tables.cells import some
from wsi_features.training.answer_log import AnswerLog, CaseAnswer, Row, is_older
from wsi_features.training.model_folder import FORMAT_VERSION
from wsi_features.training.predicting import Prediction
from wsi_features.training.predictions import Predictions


def keep_answers(
    log: AnswerLog,
    prediction: Prediction,
    predictions: Predictions,
    fingerprints: Mapping[str, list[str]],
    emit: Emit,
) -> dict[str, Path]:
    """Save the answers, remove the pictures that they outdate, and draw the new ones."""
    folder = log.folder
    cases = predictions.study.cases
    answers = _new_answers(predictions, fingerprints)
    if prediction.lacks_covariate is not None:
        lacks = dict(zip(cases.ids, prediction.lacks_covariate.tolist(), strict=True))
        for answer in answers:
            for row in answer.rows:
                row["lacks_covariate"] = lacks[answer.name]
    applied = {(model.encoder, model.model) for model in predictions.models}
    log.add(answers, applied, has_outcomes=prediction.has_outcomes)
    cohort = prediction.cohort
    log.withdraw(read_exclusions(cohort.root).keys() & set(cohort.listed_ids))
    answered = log.by_slide
    for slide in cases.all_left_out:
        if slide.slide_id not in answered:
            log.left_out[slide.slide_id] = [cases.patient_of[slide.slide_id], slide.reason]
    for slide_id in cases.slide_ids:
        if slide_id not in answered:
            log.left_out[slide_id] = [cases.patient_of[slide_id], "It lacks a usable value of a covariate."]
    log.save()
    models = [model.record for model in predictions.models]
    write_json(folder.prediction, {"format_version": FORMAT_VERSION, "arms": models}, folder.work)
    _say_what_stays(log, predictions, emit)
    _put_away_pictures(log, applied)
    return write_heatmaps(predictions, emit)


def write_left_out(log: AnswerLog) -> None:
    """List the slides of every run that still have no answer."""
    rows = ([patient, slide_id, reason] for slide_id, (patient, reason) in log.left_out.items())
    write_table(log.folder.root / "left_out.csv", ["case_id", "slide_id", "reason"], rows)


def _new_answers(predictions: Predictions, fingerprints: Mapping[str, list[str]]) -> list[CaseAnswer]:
    cases = predictions.study.cases
    id_column = "slide_id" if cases.per_slide else "case_id"
    rows: dict[str, list[Row]] = defaultdict(list)
    for row in prediction_rows(predictions):
        probabilities = [value for title, value in row.items() if title.startswith("p_")]
        numbers = probabilities or [row["prediction"]]
        if np.isfinite(numbers).all():  # a clinical model has none for a patient without the covariates
            rows[row[id_column]].append(row)
    answers = []
    for name, patient, slide_ids in zip(cases.ids, cases.patients, cases.slides, strict=True):
        if name in rows:
            slides = {slide_id: fingerprints[slide_id] for slide_id in slide_ids}
            answers.append(CaseAnswer(name=name, patient=patient, slides=slides, rows=rows[name]))
    return answers


def _say_what_stays(log: AnswerLog, predictions: Predictions, emit: Emit) -> None:
    """Tell of the earlier answers that this run did not replace."""
    cases = predictions.study.cases
    predicted = set(cases.ids)
    earlier = [answer for answer in log.answers if answer.name not in predicted]
    if earlier:
        emit(Note(f"{log.folder.root} keeps its earlier answers for {len(earlier):,} other {cases.noun}(s)."))
    failed = {cases.patient_of[slide.slide_id] for slide in cases.all_left_out if slide.is_fault}
    for answer in earlier:
        if answer.patient in failed and not cases.per_slide:
            warner(emit)(f"{answer.name} keeps an earlier answer, which rests only on {some(list(answer.slides))}.")
    older = [answer.name for answer in earlier if is_older(answer)]
    if older:
        warner(emit)(
            f"An earlier release answered for {some(older)}, and did not say whom the model was fitted to. "
            "Those answers stay, but are scored only once you predict for them again."
        )


def _put_away_pictures(log: AnswerLog, applied: set[tuple[str, str]]) -> None:
    """Remove the heatmaps of answers that were replaced. One that stays, but is no longer the answer, is moved."""
    root = log.folder.root
    answered = log.by_slide
    for replaced in log.replaced:
        for slide_id in replaced.slides:
            rows = answered[slide_id].rows if slide_id in answered else []
            staying = {(row["encoder"], row["model"]) for row in rows} - applied
            for number, row in enumerate(replaced.rows):
                encoder = row["encoder"]
                model = row["model"]
                path = heatmap_path(root, encoder, model, slide_id, number == 0)
                if (encoder, model) not in staying:
                    log.folder.remove([path])
                elif path.exists():
                    new_path = heatmap_path(root, encoder, model, slide_id, False)
                    with storing(root):
                        new_path.parent.mkdir(parents=True, exist_ok=True)
                        path.replace(new_path)
                if not rows:
                    log.folder.remove([log.folder.attention(encoder, slide_id, name) for name in ("", model)])
