"""How the hazard ratios or odds ratios were found, for the methods."""

from wsi_features.evaluation.effects import Effect
from wsi_features.evaluation.judging import Evaluation


def effect_sentences(result: Evaluation) -> list[str]:
    effects = _first_with_a_ratio(result)
    if not effects:
        return []
    if result.target.task == "survival":
        how = "Hazard ratios came from Cox's model with Efron's ties"
        score = "the predicted risk"
    else:
        how = "Odds ratios came from logistic regression"
        score = "the logit of the predicted probability"
    steps = []
    if result.is_cross_validated:
        steps.append("standardised within each fold")
    if result.models[0].repeats > 1 or result.scored.slide_ids is not None:
        steps.append("averaged for each patient")
    if steps:
        score += ", " + " and ".join(steps)
    sentences = [f"{how}, with Wald's intervals. The image's is for one standard deviation of {score}."]
    adjusted = [effect for effect in effects if effect.adjusted]
    if adjusted:
        patients = adjusted[0].patients
        sentences.append(
            f"The adjusted ratios are those of one model of the image and all covariates, on the {patients:,} "
            "patients who had a value of each."
        )
    factor = effects[0].variance_factor
    if factor > 1:
        sentences.append(f"The variance of the image's coefficient was multiplied by {factor:g}.")
    return sentences


def _first_with_a_ratio(result: Evaluation) -> list[Effect]:
    """Give the effects of the first model for which any ratio could be estimated."""
    for effects in result.effects.values():
        if any(effect.ratio for effect in effects):
            return effects
    return []
