"""How a study was trained and tested, in words that can be pasted into a paper.

The paragraph on the features comes from `pages.methods`. A title is always introduced, as in: the column "age".
"""

from collections.abc import Iterable
from dataclasses import replace

from wsi_features.evaluation.judging import Evaluation
from wsi_features.evaluation.referral import call_methods
from wsi_features.evaluation.statistics.intervals import CROSS_VALIDATION_FACTORS, RESAMPLES
from wsi_features.evaluation.statistics.metrics import TITLES
from wsi_features.features.feature_sets import FeatureSet
from wsi_features.features.samples import SAMPLE
from wsi_features.pages.methods import features_paragraph
from wsi_features.pages.results.answers import shown_order
from wsi_features.pages.results.effect_methods import effect_sentences
from wsi_features.pages.results.horizon_words import horizon_methods
from wsi_features.training.folds import INNER_FOLDS
from wsi_features.training.models import model_of
from wsi_features.training.predictions import ModelPredictions
from wsi_features.training.study import Study
from wsi_features.version import __version__


def method_paragraphs(result: Evaluation) -> list[str]:
    study = result.study
    if study and result.predictions:
        models = result.predictions.models
        design = _design(result, study) if study.folds else _applying(result)
        paragraphs = [
            *_features(models),
            [_question(result, study), *_patients(result), *_bags(study), *design],
            _models(study, models),
        ]
    else:
        first = f"A table of predictions was evaluated with wsi-features {__version__}."
        paragraphs = [[first, *_patients(result), *_given_design(result)]]
    paragraphs.append(_statistics(result))
    paragraphs.append(horizon_methods(result))
    return [" ".join(sentences) for sentences in paragraphs if sentences]


def _quoted(names: Iterable[str], joint: str = "and") -> str:
    return f" {joint} ".join(f'"{name}"' for name in names)


def _were(count: int) -> str:
    verb = "was" if count == 1 else "were"
    return f"{count:,} {verb}"


def _features(models: list[ModelPredictions]) -> list[list[str]]:
    vector_methods: dict[FeatureSet, list[str]] = {}
    for model in models:
        if model.bags:
            method = model.record["settings"].get("vectors") or ""
            vector_methods.setdefault(model.bags.features, []).append(method)
    paragraphs = []
    for features, methods in vector_methods.items():
        sentences = [features_paragraph(features, methods)]
        inside = features.choice.get("inside")
        if inside:
            sentences.append(f"Only the patches inside regions of the class {_quoted(inside, 'or')} were used.")
        outside = features.choice.get("outside")
        if outside:
            sentences.append(f"The patches inside regions of the class {_quoted(outside, 'or')} were left out.")
        paragraphs.append(sentences)
    return paragraphs


def _question(result: Evaluation, study: Study) -> str:
    question = study.question
    target = study.target if study.folds else result.target
    if target.classes:
        counts = target.counts_in_words() if len(target.values) else ", ".join(target.classes)
        what = f'the class in the column "{question.name}" ({counts})'
    elif target.task == "survival":
        source = f'the event in the column "{question.event}", and its time in {_quoted(question.time, "or")}'
        if question.since:
            source += f', counted in months from the date in "{question.since}"'
        if len(target.values):
            source += f"; {target.events.sum():,} events"
        what = f"the risk of an event ({source})"
    else:
        what = f'the number in the column "{question.name}"'
    text = f"With wsi-features {__version__}, {what} was predicted for each {study.cases.noun}."
    for relabelling in question.relabel:
        old, _, new = relabelling.partition("=")
        change = f'counted as "{new.strip()}"' if new.strip() else "left out"
        text += f' The class "{old.strip()}" was {change}.'
    return text


def _in_words(step: str, study: Study | None) -> str:
    if study and step in study.criteria:
        return study.criteria[step].in_methods
    return step


def _patients(result: Evaluation) -> list[str]:
    flow = result.flow
    listed = flow.listed
    sentences = []
    if result.study and result.study.where:
        sentences.append(f"A slide was eligible if it met the condition {_quoted(result.study.where)}.")
    left_out = {_in_words(step, result.study): count for step, count in flow.left_out.items()}
    # The sentence begins with those listed and those answered earlier, so neither is among its counts.
    steps = replace(flow, listed=0, answered_earlier=0, left_out=left_out).steps()
    counts = "; ".join(f"{_were(count)} {words}" for words, count in steps if count)
    earlier = flow.answered_earlier
    if earlier:
        return [*sentences, f"Of {listed:,} patients listed now and {earlier:,} from earlier runs, {counts}."]
    plural = "" if listed == 1 else "s"
    return [*sentences, f"Of {listed:,} listed patient{plural}, {counts}."]


def _bags(study: Study) -> list[str]:
    cases = study.cases
    sentences = [
        f"Of the remaining patients' slides, {_were(count)} left out, {_in_words(step, study)}."
        for step, count in cases.slides_lost().items()
    ]
    bags = "Each slide was a bag of its own" if cases.per_slide else "All of a patient's slides formed one bag"
    sentences.append(f"{bags} ({len(cases.slide_ids):,} slides).")
    columns = [title for title in study.pooled if title != SAMPLE]  # the paragraph on the features tells of samples
    pooled = [title for title in columns if title != study.question.name]
    if pooled:
        sentences.append(f"Slides that differed in the column {_quoted(pooled, 'or')} were used together.")
    return sentences


def _applying(result: Evaluation) -> list[str]:
    sentences = ["The models had been trained beforehand, and the predictions of their folds were averaged."]
    table = result.table
    count = table.loc[table["fitted"].eq(True), "case_id"].nunique() if "fitted" in table else 0
    if count:
        sentences.append(f"Of the predicted patients, {_were(count)} among the training patients, and so not scored.")
    else:
        sentences.append("No predicted patient was recognised as one of the training patients.")
    if len(result.models) > 1:
        sentences.append(f'The answers were those of the model "{shown_order(result)[0].name}".')
    return sentences


def _design(result: Evaluation, study: Study) -> list[str]:
    folds = study.folds
    design = study.design
    assert folds
    assert design
    sentences = [f"{_how_tested(study)} (seed {design.seed})."]
    if folds.is_fixed and len(folds.parts) > 1:
        fitted = "with its own seed"
        if len(folds.parts) > design.repeats:
            fitted = f"to all but one of {len(folds.parts) // design.repeats} folds of the training patients"
        sentences.append(f"Each answer was the mean of {len(folds.parts)} models, each fitted {fitted}.")
    elif design.repeats > 1:
        sentences.append(f"This was repeated with other seeds, for {design.repeats} repeats in all.")
    if study.smaller_folds:
        percents = ", ".join(f"{smaller.percent}%" for smaller in study.smaller_folds)
        sentences.append(
            f"For the learning curve, each model was trained again on nested random parts of its training patients "
            f"({percents}), drawn within each outcome, and tested on the same patients."
        )
    sentences.append("Feature scaling was fitted to training patients alone.")
    sentences.append(_tuning(result, study))
    if study.held_out_site:
        sentences.append(_site_test(study))
    return sentences + _at_same_and_new_sites(result)


def _how_tested(study: Study) -> str:
    folds = study.folds
    design = study.design
    assert folds
    assert design
    count = len(folds.names)
    if design.test_on:
        return (
            f'The models were tested on the patients who met the condition "{design.test_on}", and trained on the rest'
        )
    if folds.is_fixed:
        return f'The split into training and test patients was fixed beforehand, by the column "{design.fold_column}"'
    if design.fold_column:
        return f'The models were tested by cross-validation over the {count} folds in the column "{design.fold_column}"'
    how = f"The models were tested by {count}-fold cross-validation, with each patient in one fold"
    if design.hold_out_by:
        return f'{how}, and all patients with the same value in the column "{design.hold_out_by}" in the same fold'
    strata = "the event" if study.target.task == "survival" else "the outcome"
    return f"{how}, stratified by {strata}"


def _tuning(result: Evaluation, study: Study) -> str:
    """Say on which patients the models were stopped, tuned and calibrated."""
    folds = study.folds
    assert folds
    held_out = f"by {INNER_FOLDS} inner folds of the training patients, or by fewer where those were too few"
    if folds.is_fixed and len(folds.with_role("val")):
        held_out = "on the validation patients"
    steps = ["tuning"]
    if any(model.model.startswith("attention") for model in result.models):
        steps.insert(0, "stopping")
    if study.target.classes:
        steps.append("calibration")
    listed = f"{', '.join(steps[:-1])} and {steps[-1]} were" if len(steps) > 1 else "tuning was"
    return f"{listed.capitalize()} done {held_out}."


def _site_test(study: Study) -> str:
    cause = f'The site (the column "{study.held_out_site}") predicted the outcome by itself'
    if not study.new_sites:
        return f"{cause}, but the sites could not be held out, so the result may not hold at new sites."
    if study.is_fixed_split:
        return (
            f"{cause}, so each test patient was also answered by one of {len(study.new_sites.names)} further models, "
            "which was fitted to training patients of other sites alone."
        )
    return (
        f"{cause}, so the models were also tested by {len(study.new_sites.names)}-fold cross-validation with "
        "all patients of a site in the same fold."
    )


def _given_design(result: Evaluation) -> list[str]:
    """Describe the design as far as a user's table of predictions shows it."""
    sentences = []
    if result.is_cross_validated:
        sentences.append("The predictions came from cross-validation, and the table gave the folds.")
    if result.new_site_metrics:
        sentences.append("The table also held predictions that were made with the sites held out.")
    return sentences + _at_same_and_new_sites(result)


def _at_same_and_new_sites(result: Evaluation) -> list[str]:
    """Give each model's main metric at the same sites and with the sites held out."""
    main = result.main
    sentences = [
        f'The {TITLES[main]} of "{model.name}" was {result.metrics[model][main]} at the same sites, and '
        f"{result.new_site_metrics[model][main]} with the sites held out."
        for model in result.models
        if model in result.falls
    ]
    if sentences:
        sentences.append("The latter is the estimate for a new hospital.")
    return sentences


def _models(study: Study, models: list[ModelPredictions]) -> list[str]:
    sentences = []
    for model in models:
        if model.is_older:
            sentences.append(f'Some folds of "{model.name}" were trained by an earlier release, with its settings.')
        else:
            name = model.name if model.members else model.model
            description = model_of(model.record).describe(model.record["settings"])
            sentences.append(f'The model "{name}" was {description}.')
    target = study.target
    if not any(model.is_older for model in models):
        if target.classes:
            sentences.append(
                "The probabilities were calibrated on held-out training patients, by a slope and an offset for each "
                "class."
            )
        if target.is_binary:
            sentences.append("The positive class was called from a probability equal to its share of those patients.")
        if target.task == "survival":
            sentences.append("The loss was Cox's partial likelihood.")
            sentences.append("Risks above the training patients' median counted as high.")
    if len(target.classes) > 2:
        sentences += [_rule_for_many(model) for model in models]
    return list(dict.fromkeys(sentences))


def _rule_for_many(model: ModelPredictions) -> str:
    """Say how one of more than two classes was called."""
    if model.priors is None or (model.is_older and (model.priors == model.priors[..., :1]).all()):
        return "The class with the highest probability was called."
    return "The class called was that with the highest ratio of its probability to its share of the training patients."


def _statistics(result: Evaluation) -> list[str]:
    if not any(result.metrics.values()):
        return []
    target = result.target
    sentences = _over_folds(result) if result.is_cross_validated else []
    repeats = result.models[0].repeats
    if repeats > 1:
        sentences.append(f"Metrics and curves are over all {repeats} repeats.")
    form = "" if target.task == "regression" else " (Wilson's, for shares)"
    sentences.append(f"The 95% intervals rest on the variance over {RESAMPLES:,} resamples of the patients{form}.")
    if result.is_cross_validated:
        factor = CROSS_VALIDATION_FACTORS[target.task]
        sentences.append(f"That variance was multiplied by {factor:g}, because the folds share training patients.")
    if len(target.classes) > 2:
        sentences.append("AUROC and average precision are means over the classes, each against the rest.")
    sentences += call_methods(result.calls, is_ours=bool(result.study))
    if result.differences:
        sentences.append("Differences between models are paired, and are not corrected for multiple comparisons.")
    sentences += effect_sentences(result)
    subgroups = result.scored.subgroups
    if subgroups:
        sentences.append(
            f"The {TITLES[result.main]} of the same predictions was also computed in subgroups, by "
            f"{_quoted(subgroups)}, without correction for multiple comparisons."
        )
    if result.risk_groups:
        sentences.append("The risk groups were compared by the log-rank test, and by Cox's model with Efron's ties.")
        if result.new_site_metrics:
            sentences.append("The risk groups and their Kaplan-Meier curves are those at the same sites.")
        if repeats > 1:
            sentences.append("A patient's group followed from the mean risk over the repeats.")
        if any(comparison.is_widened for comparison in result.risk_groups.values()):
            sentences.append("The p-value and the hazard ratio's interval were widened by the same factor.")
    return sentences


def _over_folds(result: Evaluation) -> list[str]:
    if result.target.task == "regression":
        return [
            "R² and the mean absolute error were computed over all tested patients, and the correlation within folds."
        ]
    sentences = [
        f"The {TITLES[result.main]} was computed within each fold, and averaged with each fold weighted by its number "
        "of comparable pairs."
    ]
    if result.target.classes:
        sentences.append(
            "Average precision was computed likewise, with each fold weighted by its patients of the class."
        )
        sentences.append("The other metrics were computed over all tested patients.")
    return sentences
