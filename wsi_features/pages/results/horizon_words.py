"""What the terminal and the methods say of a horizon."""

from wsi_features.evaluation.horizon import time_in_words
from wsi_features.evaluation.judging import Evaluation
from wsi_features.evaluation.scored import ModelResult


def horizon_summary(result: Evaluation, model: ModelResult) -> str | None:
    horizon = result.horizon
    if not horizon:
        return None
    text = f"The horizon is {horizon.words}. By then, the share with the event is {horizon.observed} by Kaplan-Meier"
    calibration = horizon.calibration.get(model)
    if calibration:
        text += f", and {calibration.predicted:.3f} as predicted by {model.name}"
    return f"{text}."


def horizon_methods(result: Evaluation) -> list[str]:
    sentences = []
    time = result.scored.horizon
    if result.study and time is not None:
        when = time_in_words(time, result.scored.time_unit)
        sentences.append(
            f"The probability of the event by {when} came from each fold's baseline hazard (Breslow's "
            "estimate, with Efron's ties), which was fitted to held-out training patients alone."
        )
    horizon = result.horizon
    if not horizon:
        return sentences
    within = " within each fold" if result.is_cross_validated else ""
    sentences.append(
        f"By {horizon.words}, {horizon.events:,} patients had had the event, {horizon.event_free:,} were free of "
        f"it, and {horizon.censored:,} had been censored. The cumulative/dynamic AUC was computed{within}, with "
        "weights for the inverse probability of censoring (Kaplan-Meier), which take censoring to be independent."
    )
    if horizon.calibration:
        sentences.append(
            "The Brier score had the same weights. Calibration compared the mean probability with the Kaplan-Meier "
            "estimate, in groups of like size."
        )
    return sentences
