"""A model's answer for one bag, in words."""

from wsi_features.training.predictions import Arm
from wsi_features.training.study import Study

FOR_RESEARCH = "This is for research only. It is no medical device, and must not guide a patient's care."
UNLIKE = "It is unlike the slides that the model was trained on, so do not trust this answer."


def answer_in_words(study: Study, arm: Arm, bag: int) -> str:
    target, values = study.target, arm.predictions[0, bag]
    if target.task == "regression":
        return f"{values[0]:.4g}"
    if target.task == "survival":
        return f"{'high' if arm.is_high_risk[0, bag] else 'low'} risk ({values[0]:+.2f})"
    call = _call(study, arm, bag)
    if target.is_binary:
        chance = f"the probability of {target.classes[target.positive]} is {values[target.positive]:.3g}"
        return f"{target.classes[call]} ({chance}, and the threshold {arm.thresholds[0, bag]:.2f})"
    return f"{target.classes[call]} (probability {values[call]:.2f})"


def evidence_column(study: Study, arm: Arm, bag: int) -> tuple[int, str]:
    """Choose the column of the patches' evidence that speaks for the answer, and name what it is evidence for."""
    if study.target.classes:
        call = _call(study, arm, bag)
        return call, study.target.classes[call]
    return 0, f"a higher {'risk' if study.target.task == 'survival' else study.question.name}"


def _call(study: Study, arm: Arm, bag: int) -> int:
    return int(study.target.calls(arm.predictions[0, bag][None], arm.thresholds[0, bag])[0])
