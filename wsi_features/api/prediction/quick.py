"""Embedding growing samples of some slides, until each patient's call is settled or the slides are whole."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from wsi_features.engine.events import Note
from wsi_features.features.feature_file import FeatureFile
from wsi_features.jobs.job import Job
from wsi_features.pages.results.answers import stopping_in_words
from wsi_features.store import migration
from wsi_features.training import quick_rule
from wsi_features.training.answering import name_of
from wsi_features.training.predicting import Prediction
from wsi_features.training.predictions import ModelPredictions, Predictions
from wsi_features.training.sample_testing import whole_count
from wsi_features.training.targets import Target
from wsi_features.training.trained import NO_ENCODER, Trained

_ROUNDS = len(quick_rule.LADDER) + 1  # one more brings a patient's slides to the same share
_STEPS_PER_DOUBLING = 8  # the slides of a patient get sizes from a short list, since each size is a job
_EVEN_SHARES = 1.1
_WHOLE = math.inf


def why_every_patch(trained: Trained) -> str | None:
    """Say why these models cannot stop at a sample. Each of them gives a call, so each needs a rule."""
    if trained.maps or trained.about.get("inside") or trained.about.get("outside"):
        return "the model chooses or measures regions, which a sample does not show"
    models = [model for model in trained.models if model.record["encoder"] != NO_ENCODER]
    rules = {", ".join(name_of(model.record)): migration.quick_rule(model.record) for model in models}
    lacking = [name for name, rule in rules.items() if "why_not" in rule]
    if not lacking:
        return None
    reason = f"for the model {lacking[0]}, {rules[lacking[0]]['why_not']}"
    if len(lacking) < len(rules):
        return f"{reason}. --model and --encoder can leave that model out"
    return reason


def embed_enough(
    jobs: Sequence[Job], extract: Callable[[Job], object], resolve: Callable[[], Prediction], *, may_stop: bool
) -> set[str]:
    """Extract the slides, and return those that still lack patches which their answer needs.

    Each step follows from what is stored, so a run that was killed goes on where it was.
    """

    def embed(size: float, slide_ids: Sequence[str] = ()) -> None:
        for job in jobs:
            extract(_sampling(job, size, slide_ids))

    embed(quick_rule.LADDER[0] if may_stop else _WHOLE)
    for round_number in range(_ROUNDS + 1):
        wanted = _wanted_sizes(resolve(), may_stop=may_stop)
        if not wanted:
            return set()
        is_last_round = round_number == _ROUNDS
        by_size = defaultdict(list)
        for slide_id, size in wanted.items():
            by_size[_WHOLE if is_last_round else size].append(slide_id)
        for size, slide_ids in sorted(by_size.items()):
            embed(size, slide_ids)
        if not may_stop:
            break
    return set(_wanted_sizes(resolve(), may_stop=may_stop))


def _sampling(job: Job, size: float, slide_ids: Sequence[str]) -> Job:
    inputs = replace(job.inputs, only=tuple(slide_ids))
    patches = replace(job.patches, sample="all" if size == _WHOLE else int(size))
    return replace(job, inputs=inputs, patches=patches)


def _wanted_sizes(prediction: Prediction, *, may_stop: bool) -> dict[str, float]:
    """Give the next sample's size for each slide of the cases that are not settled."""
    sampled = []
    for files in prediction.study.cases.files.values():
        sampled += [slide_id for slide_id, file in files.items() if file.sample]
    if not (sampled and may_stop):
        return dict.fromkeys(sampled, _WHOLE)
    prediction.read()
    predictions = prediction.run(saves=False)
    study = predictions.study
    wanted: dict[str, float] = {}
    for model in predictions.models:
        if not model.bags:
            continue
        for case, slide_ids in enumerate(study.cases.slides):
            case_files = {slide_id: model.bags.files[slide_id] for slide_id in slide_ids}
            if _is_settled(study.target, model, case, list(case_files.values())):
                continue
            for slide_id, size in _next_sizes(case_files).items():
                wanted[slide_id] = max(size, wanted.get(slide_id, 0))
    return wanted


def _shares(files: Sequence[FeatureFile]) -> list[float]:
    """Give the share of each slide's patches that is embedded."""
    return [file.count / whole_count(file) for file in files]


def _is_settled(target: Target, model: ModelPredictions, case: int, files: Sequence[FeatureFile]) -> bool:
    """Whether more patches would not change this model's call for a case."""
    shares = _shares(files)
    prediction = model.predictions[0, case]
    if min(shares) == 1 or np.isnan(prediction).any():  # without its covariates, a model gives no call
        return True
    # Unlike shares would let a patient's small slide count for more than it does in the whole bag.
    if model.is_unlike(case) or max(shares) > _EVEN_SHARES * min(shares):
        return False
    priors = None if model.priors is None else model.priors[0, case]
    threshold = model.thresholds[0, case]
    if model.referral:  # the call must stay beyond its limit, and more patches may spare a referral
        call = model.calls(target)[0, case]
        if model.is_referred(call, 0, case):
            return False
        limit = model.referral.limits[0, case, call]
        threshold = limit if call == target.positive else 1 - limit
    margin = quick_rule.margins(target, prediction, threshold, priors)
    count = sum(whole_count(file) for file in files)
    return quick_rule.is_settled(model.record["quick"]["limits"], margin, round(count * min(shares)), count)


def _next_sizes(files: Mapping[str, FeatureFile]) -> dict[str, float]:
    """Bring a case's slides to the same share of their patches. If they have that, go up the ladder."""
    shares = _shares(list(files.values()))
    share = max(shares)
    if share <= _EVEN_SHARES * min(shares):
        count = sum(whole_count(file) for file in files.values())
        # A sample may lack a few patches that could not be read.
        larger = [step for step in quick_rule.LADDER if step > _EVEN_SHARES * share * count]
        share = min(larger, default=_WHOLE) / count
    sizes: dict[str, float] = {}
    for slide_id, file in files.items():
        size = share * whole_count(file)
        if share * _EVEN_SHARES >= 1:
            sizes[slide_id] = _WHOLE
        elif round(size) > file.count:
            steps = math.ceil(math.log2(round(size)) * _STEPS_PER_DOUBLING)
            sizes[slide_id] = round(2 ** (steps / _STEPS_PER_DOUBLING))
    return sizes


def notes_on(predictions: Predictions) -> Iterator[Note]:
    """Say how many patches the answers took, and why some needed them all."""
    image_models = [model for model in predictions.models if model.bags]
    if not image_models:
        return
    model = image_models[0]
    cases = predictions.study.cases
    used, whole = np.sum([model.patches(case) for case in range(len(cases))], axis=0)
    text = f"--quick used {used:,} of {whole:,} patches."
    if used >= whole:  # otherwise the rule is printed with the answers
        text = f"{text} {stopping_in_words(model.record)}"
    yield Note(text)
    calls = predictions.study.target.classes or ["low risk", "high risk"]
    for call, limit in zip(calls, model.record["quick"]["limits"], strict=True):
        if limit is None:
            yield Note(f"The call {call} takes every patch: testing did not show that a sample is safe for it.")
    unlike = [case for case in range(len(cases)) if any(model.is_unlike(case) for model in predictions.models)]
    if unlike:
        yield Note(f"{len(unlike):,} {cases.noun}(s) took every patch, since they are unlike the training slides.")
