"""How the hazard ratios or odds ratios were found, for the methods."""

from wsi_features.evaluation.judging import Evaluation


def effect_sentences(result: Evaluation) -> list[str]:
    effects = next((of_model for of_model in result.effects.values() if any(effect.ratio for effect in of_model)), None)
    if not effects:
        return []
    if result.target.task == "survival":
        how = "Hazard ratios came from Cox's model with Efron's ties"
        score = "the predicted risk"
    else:
        how = "Odds ratios came from logistic regression"
        score = "the logit of the predicted probability"
    steps = ", standardised within each fold" if result.is_cross_validated else ""
    if result.models[0].repeats > 1 or result.scored.slide_ids is not None:
        steps += f"{' and' if steps else ','} averaged for each patient"
    sentences = [f"{how}, with Wald's intervals. The image's is for one standard deviation of {score}{steps}."]
    if adjusted := next((effect for effect in effects if effect.adjusted), None):
        sentences.append(
            f"The adjusted ratios are those of one model of the image and all covariates, on the {adjusted.patients:,} "
            "patients who had a value of each."
        )
    if (factor := effects[0].variance_factor) > 1:
        sentences.append(f"The variance of the image's coefficient was multiplied by {factor:g}.")
    return sentences
