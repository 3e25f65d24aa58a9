"""A model's answers in words, and how the model did in testing."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import pandas as pd

from wsi_features.evaluation.judging import Evaluation
from wsi_features.evaluation.scored import ModelResult
from wsi_features.evaluation.statistics.intervals import Estimate
from wsi_features.evaluation.statistics.metrics import TITLES
from wsi_features.training.predictions import ModelPredictions
from wsi_features.training.referral import REFER
from wsi_features.training.study import Study
from wsi_features.training.targets import Target

FOR_RESEARCH = "This is for research only. It is no medical device, and must not guide a patient's care."
UNLIKE = "It is unlike the slides that the model was trained on, so do not trust this answer."
FITTED = "The model was fitted to this patient, so this answer is no test of it, and is not scored."
_DOUBTS = {"fitted": FITTED, "unlike_training": UNLIKE}  # by the table's column


class ShownAnswer(NamedTuple):
    name: str
    model: ModelResult
    words: str
    doubts: list[str]
    slides: list[str]
    is_chosen: bool  # it is the one answer for this case, and not that of another model
    is_earlier: bool  # an earlier run gave it


def is_prediction(result: Evaluation) -> bool:
    return bool(result.study and not result.study.folds)


def shown_order(result: Evaluation) -> list[ModelResult]:
    """Put first the model that gives this run's answer, or else the best one."""
    if not result.predictions or not is_prediction(result):
        return result.models
    answering = result.predictions.models[0]
    return sorted(result.scored.models, key=lambda model: result.source(model) is not answering)


def answers_of(result: Evaluation) -> list[ShownAnswer]:
    """Read what each model said from a prediction's table, with the patients of this run first."""
    assert result.study
    cases = result.study.cases
    slides_of = dict(zip(cases.ids, cases.slides, strict=True))
    models = {(model.encoder, model.model): model for model in result.models}
    answers = []
    for row in result.table.to_dict("records"):
        name = row["slide_id" if cases.per_slide else "case_id"]
        answer = ShownAnswer(
            name=name,
            model=models[row["encoder"], row["model"]],
            words=_row_in_words(result.target, row) + _of_sample(row.get("patches"), row.get("all_patches")),
            doubts=[text for title, text in _DOUBTS.items() if _is_true(row.get(title))],
            slides=slides_of.get(name) or str(row["slides"]).split("; "),
            is_chosen=_is_true(row["answer"]),
            is_earlier=name not in slides_of,
        )
        answers.append(answer)
    return sorted(answers, key=lambda answer: answer.is_earlier)


def referred_in_words(result: Evaluation) -> str:
    """Count a prediction's answers that are referred, whether or not they have a label."""
    if "call" not in result.table:
        return ""
    calls = result.table.loc[result.table["answer"].eq(True), "call"]
    bound = f"{100 * result.table['max_error'].max():g}%"
    return (
        f"{(calls == REFER).sum():,} of {len(calls):,} are referred. The limits allow {bound} of each class a wrong "
        "call, among patients like the training's. At another hospital, only labels can confirm that."
    )


def testing_in_words(result: Evaluation, model: ModelResult) -> str:
    """Say how the model did when it was trained, as its file records it."""
    source = result.source(model)
    text = _accuracy_in_words(source)
    if not source:
        return text
    tested = source.record.get("tested") or {}
    where = tested.get("bound_failed")
    if where:
        text += f" The bound on its wrong calls did not hold {where}."
    if "limits" in source.record.get("quick", {}):
        counts = (source.patches(case) for case in range(source.predictions.shape[1]))
        if any(used < whole for used, whole in counts):
            text += f" {stopping_in_words(source.record)}"
    return text


def stopping_in_words(record: Mapping[str, Any]) -> str:
    rule = record["quick"]
    return (
        f"In testing, --quick stopped early for {rule['stopped']:,} of {rule['calls']:,} held-out cases, "
        f"and changed {rule['changed']:,} of those calls."
    )


def _of_sample(used: Any, whole: Any) -> str:
    """Say how many patches an answer rests on, unless that is all of them."""
    is_sample = pd.notna(used) and pd.notna(whole) and used < whole
    return f", from {int(used):,} of {int(whole):,} patches" if is_sample else ""


def _accuracy_in_words(source: ModelPredictions | None) -> str:
    if not source:
        return "An earlier run applied this model. The training's results.html says how it did in testing."
    tested = source.record.get("tested")
    if not tested:
        return "The model's file does not say how it did in testing. The training's results.html does."
    how = "In cross-validation on" if tested["cross_validated"] else "In its test on"
    text = f"{how} {tested['patients']:,} patients, the model had {TITLES[tested['metric']]} {_estimate(tested)}."
    if "new_sites" in tested:
        return f"{text} With the sites held out it had {_estimate(tested['new_sites'])}. Expect that at a new hospital."
    if "site" in tested:
        return f"{text} The site alone predicted the outcome there, so it may do worse at a new hospital."
    return text


def answer_in_words(study: Study, model: ModelPredictions, case: int) -> str:
    values = model.predictions[0, case].tolist()
    call = _call(study, model, case)
    if model.is_referred(call, 0, case):
        words = _referred(study.target, values)
    else:
        words = _in_words(study.target, values, call, model.thresholds[0, case])
    used, whole = model.patches(case)
    return words + _of_sample(used, whole)


def evidence_column(study: Study, model: ModelPredictions, case: int) -> int:
    """Choose the column of the patches' evidence to draw.

    Of two classes it is always the positive one, so that a colour means the same on every slide.
    """
    target = study.target
    if not target.classes:
        return 0
    return target.positive if target.is_binary else _call(study, model, case)


def _call(study: Study, model: ModelPredictions, case: int) -> int:
    """Give the number of the class that was called; in survival, 1 for high risk."""
    if study.target.classes:
        return int(model.calls(study.target)[0, case])
    return int(model.is_high_risk[0, case])


def _row_in_words(target: Target, row: Mapping[Any, Any]) -> str:
    if target.classes:
        values = [row[f"p_{name}"] for name in target.classes]
        if row.get("call") == REFER:
            return _referred(target, values)
        return _in_words(target, values, target.classes.index(row["prediction"]), row.get("threshold", 0))
    words = _in_words(target, [row["prediction"]], int(row.get("risk_group") == "high"), 0)
    if pd.notna(row.get("p_event")):
        words += f", with a probability of {row['p_event']:.2f} of the event by {row['horizon']:g}"
    return words


def _referred(target: Target, values: Sequence[float]) -> str:
    return f"refer, no call (the probability of {target.classes[target.positive]} is {values[target.positive]:.3g})"


def _in_words(target: Target, values: Sequence[float], call: int, threshold: float) -> str:
    if target.task == "regression":
        return f"{values[0]:.4g}"
    if target.task == "survival":
        group = "high" if call else "low"
        return f"{group} risk ({values[0]:+.2f})"
    if target.is_binary:
        chance = f"the probability of {target.classes[target.positive]} is {values[target.positive]:.3g}"
        return f"{target.classes[call]} ({chance}, and the threshold {threshold:.3g})"
    rule = "" if values[call] == max(values) else ", the highest for how rare the class was in training"
    return f"{target.classes[call]} (probability {values[call]:.2f}{rule})"


def _estimate(stored: Mapping[str, float]) -> Estimate:
    return Estimate(stored["value"], stored["low"], stored["high"])


def _is_true(cell: Any) -> bool:
    return bool(pd.notna(cell) and cell)
