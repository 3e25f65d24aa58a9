"""How a study was done, in words that can be pasted into a paper."""

from wsi_features.evaluation.judging import Evaluation
from wsi_features.evaluation.statistics.intervals import CROSS_VALIDATION_FACTORS, RESAMPLES
from wsi_features.evaluation.tables import flow_of
from wsi_features.training.folds import INNER_FOLDS
from wsi_features.training.models import model_called
from wsi_features.training.predictions import Arm
from wsi_features.training.study import Study
from wsi_features.version import __version__


def study_paragraphs(result: Evaluation) -> list[str]:
    study = result.study
    first = [_question(study), _patients(study), _design(study)]
    return [" ".join(first), " ".join(_models(study, result.predictions.arms)), " ".join(_statistics(result))]


def _question(study: Study) -> str:
    target, question = study.target, study.question
    if target.classes:
        counts = target.counts_in_words() if len(target.values) else ", ".join(target.classes)
        what = f"{question.name} ({counts})"
    elif target.task == "survival":
        times = " or ".join(question.time)
        if question.since:
            times += f", in months since {question.since}"
        what = f"the risk of an event ({target.events.sum():,} events in {question.event}, timed by {times})"
    else:
        what = f"the number {question.name}"
    renamed = [text.replace("=", " as ", 1) for text in question.relabel if not text.strip().endswith("=")]
    merged = f" Classes were counted as follows: {'; '.join(renamed)}." if renamed else ""
    return f"With wsi-features {__version__}, {what} was predicted for each {study.cases.noun}.{merged}"


def _patients(study: Study) -> str:
    (_, listed), *steps = flow_of(study)
    counts = "; ".join(f"{count:,} {'was' if count == 1 else 'were'} {words}" for words, count in steps)
    bags = "Each slide was a bag of its own" if study.cases.per_slide else "All of a patient's slides formed one bag"
    sentences = [f"Of {listed:,} listed patients, {counts}."]
    for step, count in study.cases.slides_lost().items():
        sentences.append(
            f"Of the remaining patients' slides, {count:,} {'was' if count == 1 else 'were'} left out, {step}."
        )
    sentences.append(f"{bags} ({len(study.cases.slide_ids):,} slides).")
    if pooled := [title for title in study.pooled if title != study.question.name]:
        sentences.append(f"Slides that differed in {' and '.join(pooled)} were used together.")
    return " ".join(sentences)


def _design(study: Study) -> str:
    folds, design = study.folds, study.design
    if not folds or not design:
        return (
            "The predictions of all of the training's models were averaged, and nothing was fitted to these patients."
        )
    if design.test_on:
        how = f"The patients with {design.test_on} were tested, and the models were trained on the others"
    elif folds.is_fixed:
        how = f"The split into training and test patients was fixed beforehand, by the column {design.fold_column}"
    elif design.fold_column:
        how = f"The models were tested by cross-validation over the {len(folds.names)} folds in {design.fold_column}"
    else:
        how = f"The models were tested by {len(folds.names)}-fold cross-validation, with each patient in one fold"
        if design.hold_out_by:
            how += f", and all patients of one {design.hold_out_by} in the same fold"
        else:
            how += f", stratified by {'the event' if study.target.task == 'survival' else 'the label'}"
    repeats = f"This was repeated {design.repeats} times with other seeds. " if design.repeats > 1 else ""
    held_out = f"by {INNER_FOLDS} inner folds of the training patients, or by fewer where a class had too few"
    if folds.is_fixed and len(folds.with_role("val")):
        held_out = "on the validation patients"
    return (
        f"{how} (seed {design.seed}). {repeats}Feature scaling was fitted to training patients alone. "
        f"Stopping, tuning and calibration were done {held_out}."
    )


def _models(study: Study, arms: list[Arm]) -> list[str]:
    sentences = []
    for arm in arms:
        if arm.is_older:
            sentences.append(
                f"Some folds of {arm.name} were trained by an earlier release, with that release's settings."
            )
        else:
            sentences.append(f"The model {arm.model} was {model_called(arm.model).describe(arm.record['settings'])}.")
    if any(arm.is_older for arm in arms):
        return list(dict.fromkeys(sentences))
    if study.target.classes:
        sentences.append(
            "The probabilities were calibrated on held-out training patients, by a slope and an offset for each class."
        )
    if study.target.is_binary:
        sentences.append("The threshold was the positive class's share of those patients.")
    if study.target.task == "survival":
        sentences.append(
            "The loss was Cox's partial likelihood. Risks above the training patients' median counted as high."
        )
    return list(dict.fromkeys(sentences))


def _statistics(result: Evaluation) -> list[str]:
    study = result.study
    if not any(result.metrics.values()):
        return []
    sentences = [
        f"The 95% intervals rest on the variance over {RESAMPLES:,} resamples of the patients (Wilson's, for shares)."
    ]
    if study.is_cross_validated:
        factor = CROSS_VALIDATION_FACTORS[study.target.task]
        sentences = [
            "Each metric was computed within each fold in which it is defined, and averaged.",
            *sentences,
            f"That variance was multiplied by {factor:g}, because the folds share training patients.",
        ]
    if len(study.target.classes) > 2:
        sentences.append("AUROC and average precision are means over the classes, each against the rest.")
    if result.differences:
        sentences.append("Differences between models are paired, and are not corrected for multiple comparisons.")
    if result.risk_groups:
        widened = ", with the same factor on the variance" if study.is_cross_validated else ""
        sentences.append(f"The risk groups were compared by the log-rank test and by Cox's model{widened}.")
    return sentences
