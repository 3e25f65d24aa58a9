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
from wsi_features.training import stopping
from wsi_features.training.answering import name_of
from wsi_features.training.prediction import Prediction
from wsi_features.training.predictions import ModelPredictions, Predictions
from wsi_features.training.sample_testing import whole_count
from wsi_features.training.targets import Target
from wsi_features.training.trained import NO_ENCODER, Trained

_ROUNDS = len(stopping.LADDER) + 1  # one more brings a patient's slides to the same share
_STEPS_PER_DOUBLING = 8  # the slides of a patient get sizes from a short list, since each size is a job
_EVEN_SHARES = 1.1
_WHOLE = math.inf


def why_every_patch(trained: Trained) -> str | None:
    """Say why these models cannot stop at a sample. Each of them gives a call, so each needs a rule."""
    if trained.maps or trained.about.get("inside") or trained.about.get("outside"):
        return "the model chooses or measures regions, which a sample does not show"
    models = [model for model in trained.models if model.record["encoder"] != NO_ENCODER]
    rules = {", ".join(name_of(model)): migration.quick_rule(model.record) for model in models}
    lacking = [name for name, rule in rules.items() if "why_not" in rule]
    if not lacking:
        return None
    reason = f"for the model {lacking[0]}, {rules[lacking[0]]['why_not']}"
    return reason if len(lacking) == len(rules) else f"{reason}. --model and --encoder can leave that model out"


def embed_enough(
    jobs: Sequence[Job], extract: Callable[[Job], None], resolve: Callable[[], Prediction], *, may_stop: bool
) -> set[str]:
    """Extract the slides, and return those that still lack patches which their answer needs.

    Each step follows from what is stored, so a run that was killed goes on where it was.
    """

    def embed(size: float, slide_ids: Sequence[str] = ()) -> None:
        for job in jobs:
            extract(_sampling(job, size, slide_ids))

    embed(stopping.LADDER[0] if may_stop else _WHOLE)
    for number in range(_ROUNDS + 1):
        wanted = _wanted(resolve(), may_stop=may_stop)
        if not wanted:
            return set()
        by_size = defaultdict(list)
        for slide_id, size in wanted.items():
            by_size[size if number < _ROUNDS else _WHOLE].append(slide_id)
        for size, slide_ids in sorted(by_size.items()):
            embed(size, slide_ids)
        if not may_stop:
            break
    return set(_wanted(resolve(), may_stop=may_stop))


def _sampling(job: Job, size: float, slide_ids: Sequence[str]) -> Job:
    inputs = replace(job.inputs, only=tuple(slide_ids))
    patches = replace(job.patches, sample="all" if size == _WHOLE else int(size))
    return replace(job, inputs=inputs, patches=patches)


def _wanted(prediction: Prediction, *, may_stop: bool) -> dict[str, float]:
    """Give the next sample's size for each slide of the bags that are not settled."""
    every_files = prediction.study.cases.files.values()
    sampled = {name: _WHOLE for files in every_files for name, file in files.items() if file.sample}
    if not (sampled and may_stop):
        return sampled
    prediction.read()
    found = prediction.run(saves=False)
    wanted: dict[str, float] = {}
    for model in (model for model in found.models if model.bags):
        for bag, slide_ids in enumerate(found.study.cases.slides):
            assert model.bags
            files = {name: model.bags.files[name] for name in slide_ids}
            if not _is_settled(found.study.target, model, bag, list(files.values())):
                for name, size in _next_sizes(files).items():
                    wanted[name] = max(size, wanted.get(name, 0))
    return wanted


def _shares(files: Sequence[FeatureFile]) -> list[float]:
    return [file.count / whole_count(file) for file in files]


def _is_settled(target: Target, model: ModelPredictions, bag: int, files: Sequence[FeatureFile]) -> bool:
    shares = _shares(files)
    if min(shares) == 1 or np.isnan(model.predictions[0, bag]).any():  # without its covariates, a model gives no call
        return True
    # Unlike shares would let a patient's small slide count for more than it does in the whole bag.
    if model.is_unlike(bag) or max(shares) > _EVEN_SHARES * min(shares):
        return False
    priors = None if model.priors is None else model.priors[0, bag]
    threshold = model.thresholds[0, bag]
    if model.referral:  # the call must stay beyond its limit, and more patches may spare a referral
        call = model.calls(target)[0, bag]
        if model.is_referred(call, 0, bag):
            return False
        limit = model.referral.limits[0, bag, call]
        threshold = limit if call == target.positive else 1 - limit
    margin = stopping.margins(target, model.predictions[0, bag], threshold, priors)
    count = sum(map(whole_count, files))
    return stopping.is_settled(model.record["quick"]["limits"], margin, round(count * min(shares)), count)


def _next_sizes(files: Mapping[str, FeatureFile]) -> dict[str, float]:
    """Bring a bag's slides to the same share of their patches. If they have that, go up the ladder."""
    shares = _shares(list(files.values()))
    share = max(shares)
    if share <= _EVEN_SHARES * min(shares):
        count = sum(map(whole_count, files.values()))
        # A sample may lack a few patches that could not be read.
        share = next((size for size in stopping.LADDER if size > _EVEN_SHARES * share * count), _WHOLE) / count
    sizes: dict[str, float] = {}
    for name, file in files.items():
        size = share * whole_count(file)
        if share * _EVEN_SHARES >= 1:
            sizes[name] = _WHOLE
        elif round(size) > file.count:
            sizes[name] = round(2 ** (math.ceil(math.log2(round(size)) * _STEPS_PER_DOUBLING) / _STEPS_PER_DOUBLING))
    return sizes


def notes_on(predictions: Predictions) -> Iterator[Note]:
    """Say how many patches the answers took, and why some needed them all."""
    model = next((model for model in predictions.models if model.bags), None)
    if not model:
        return
    cases = predictions.study.cases
    used, whole = np.sum([model.patches(bag) for bag in range(len(cases))], axis=0)
    text = f"--quick used {used:,} of {whole:,} patches."
    yield Note(text if used < whole else f"{text} {stopping_in_words(model.record)}")  # else it stands with the answers
    calls = predictions.study.target.classes or ["low risk", "high risk"]
    for call, limit in zip(calls, model.record["quick"]["limits"], strict=True):
        if limit is None:
            yield Note(f"The call {call} takes every patch: testing did not show that a sample is safe for it.")
    if unlike := [
        name for bag, name in enumerate(cases.ids) if any(model.is_unlike(bag) for model in predictions.models)
    ]:
        yield Note(f"{len(unlike):,} {cases.noun}(s) took every patch, since they are unlike the training slides.")
