"""The sentences that the page and the terminal share: what the site does to a result, and how classes were called."""

import shlex
from typing import NamedTuple

from wsi_features.evaluation.judging import Evaluation
from wsi_features.evaluation.scored import ModelResult
from wsi_features.evaluation.statistics.metrics import TITLES
from wsi_features.evaluation.statistics.recognition import not_tested
from wsi_features.tables.cells import some
from wsi_features.training.site_effects import UNKNOWN
from wsi_features.training.targets import Target

_FEWEST_AT_A_SITE = 10  # with fewer patients, a test misses even a large difference


class Remark(NamedTuple):
    text: str
    is_flagged: bool = False


def at_new_sites(result: Evaluation, model: ModelResult, metric: str) -> str:
    return str(result.new_site_metrics.get(model, {}).get(metric, "undefined"))


def expectation(result: Evaluation, model: ModelResult) -> Remark | None:
    """Say what the main metric will be at a new hospital, if the site may explain some of the usual one."""
    main = TITLES[result.main]
    if result.main not in result.metrics[model]:
        return None
    fall = result.falls.get(model)
    if fall:
        text = (
            f"At a new hospital, expect {main} {at_new_sites(result, model, result.main)}, which is the figure "
            f"with the sites held out. For new patients of the same sites it is {result.metrics[model][result.main]}."
        )
        if fall.low > 0:
            text += f" The fall of {fall} shows that some of the result does not carry over to other sites."
        elif fall.value > 0:
            text += f" The fall is {fall}, and these patients cannot tell how much of it is chance."
        return Remark(text, is_flagged=fall.value > 0)
    if result.study and result.study.why_no_new_sites:
        return Remark(result.study.why_no_new_sites, is_flagged=True)
    if model.new_sites or result.mixed_sites:
        text = f"The site alone predicts the outcome, so do not expect this {main} at a new hospital."
        if model.new_sites:
            text += f" With the sites held out, there is no {main}."
        return Remark(text, is_flagged=True)
    if any(len(_patients_by_site(result, title)) == 1 for title in result.predicting_sites):
        return Remark(f"This is the {main} at one site that was held out. It may differ at another.")
    if result.predicting_sites:
        return Remark(f"The sites were held out, so this is the {main} to expect at a new hospital.")
    return None


def site_verdicts(result: Evaluation) -> list[Remark]:
    if not result.scored.sites:
        return [Remark("This was not checked, since no site or scanner is known to differ. Add a column called site.")]
    return [_site_verdict(result, title) for title in result.scored.sites]


def untested_sites(result: Evaluation) -> list[str]:
    """Say for which columns it could not be tested whether the features give them away."""
    if not (result.predictions and any(model.bags for model in result.predictions.models)):
        return []
    tested = {title for _, title in result.recognition}
    return [not_tested(f'the column "{title}"') for title in result.scored.sites if title not in tested]


def _site_verdict(result: Evaluation, title: str) -> Remark:
    estimate = result.site_scores.get(title)
    predicts = title in result.predicting_sites
    counts = _patients_by_site(result, title)
    small = [name for name, count in counts.items() if count < _FEWEST_AT_A_SITE]
    large_count = len(counts) - len(small)
    if not predicts and (not estimate or large_count < 2):
        return Remark(f'There are too few patients to tell whether the column "{title}" predicts the outcome.')
    alone = f'The column "{title}" predicts the outcome'
    if estimate:
        alone = f'Knowing only the column "{title}" gives {TITLES[result.main]} {estimate}'
    if result.is_held_out_at_new_sites(title):
        return Remark(f"{alone}. So each model was also tested on sites that it had not learned from.", is_flagged=True)
    if not predicts:
        text = f"{alone}. A test finds no clear difference in the outcome between its"
        if not small:
            return Remark(f"{text} values.")
        return Remark(f"{text} larger groups. There are too few patients to tell for {some(small)}.")
    if result.is_held_out(title):
        return Remark(f"{alone}. No model was tested on a value of it that it had learned from.")
    remedy = ""
    if result.study and result.study.folds and not result.study.why_no_new_sites:
        remedy = f" Train again with --hold-out-by {shlex.quote(title)} to find out."
    return Remark(f"{alone}, so it may explain some of the result.{remedy}", is_flagged=True)


def _patients_by_site(result: Evaluation, title: str) -> dict[str, int]:
    sites = result.scored.sites[title]
    names = sorted(set(sites.tolist()) - {UNKNOWN})
    patients = result.scored.patients
    return {name: len(set(patients[sites == name])) for name in names}


def rule_for_calls(target: Target, model: ModelResult) -> str:
    """Say how the model's probabilities became classes, by the thresholds that were really used."""
    if not target.is_binary:
        if model.priors is None:
            return ""
        return "The class called is the one whose probability is highest against its share of the training patients."
    positive = target.classes[target.positive]
    used = list(dict.fromkeys(f"{threshold:.3g}" for threshold in model.used_thresholds))
    if not used:
        return f"{positive} is positive."
    if len(used) == 1:
        return f"{positive} is positive, and is called from a probability of {used[0]}."
    return f"{positive} is positive, and is called from each fold's own threshold, between {used[0]} and {used[-1]}."
