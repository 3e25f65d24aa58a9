"""What `--encoder A+B` asks of a training and of a prediction."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from wsi_features.base.errors import RunError
from wsi_features.features.cohort import Cohort
from wsi_features.features.feature_sets import FeatureSet
from wsi_features.store.identity import digest
from wsi_features.training.models.ensemble import MEAN_OF
from wsi_features.training.predictions import ModelPredictions
from wsi_features.training.trained import Record, Trained

_NO_QUICK_RULE = {"why_not": "it is the mean of several encoders, and was not tested on samples"}


def named_features(cohort: Cohort, names: Sequence[str]) -> list[FeatureSet]:
    """Return the sets of features that --encoder names, alone or in an ensemble."""
    return cohort.feature_sets([part for name in names for part in _parts_in(cohort, name)])


def named_ensembles(cohort: Cohort, names: Sequence[str]) -> dict[str, list[str]]:
    """List the encoders of each ensemble that --encoder names, by the ensemble's name. B+A is the same as A+B."""
    ensembles: dict[str, list[str]] = {}
    for name in names:
        parts = _parts_in(cohort, name)
        if len(parts) == 1:
            continue
        encoders = [_one_encoder(cohort, part, name) for part in parts]
        if len(set(encoders)) < len(encoders):
            raise RunError(f"--encoder {name} names an encoder twice.", "Name each one once.")
        label = "+".join(encoders)
        if any(features.label == label for features in cohort.feature_sets()):
            raise RunError(f"{cohort.root} already has features called {label}.", "Name the encoders in another order.")
        if not any(set(encoders) == set(members) for members in ensembles.values()):
            ensembles[label] = encoders
    return ensembles


def ensemble_records(ensembles: Mapping[str, list[str]], records: Sequence[Record]) -> Iterator[Record]:
    """Plan for each ensemble the mean of each model that its encoders have."""
    for label, encoders in ensembles.items():
        for first in records:
            if first["encoder"] != encoders[0]:
                continue
            stamps = {record["encoder"]: record["stamp"] for record in records if record["model"] == first["model"]}
            yield {
                "encoder": label,
                "model": first["model"],
                MEAN_OF: encoders,
                "stamp": digest([stamps[encoder] for encoder in encoders]),
                "settings": first["settings"],
                "quick": _NO_QUICK_RULE,
            }


def link_members(models: Sequence[ModelPredictions]) -> None:
    """Give each ensemble its members. A case lies as far from its training slides as from the furthest member's."""
    by_name = {(model.encoder, model.model): model for model in models}
    for model in models:
        model.members = [by_name[encoder, model.model] for encoder in model.record.get(MEAN_OF, ())]
        distances = [member.distances for member in model.members if member.distances is not None]
        if distances:
            model.distances = np.max(distances, axis=0)


def is_ensemble_asked_for(trained: Trained) -> bool:
    """Whether `with_named_ensemble_first` has put one first. In a model's file they come last."""
    return MEAN_OF in trained.models[0].record


def require_members(trained: Trained, matched: Collection[str], warn: Callable[[str], None]) -> None:
    """Say which ensembles lack an encoder's features, and refuse if that one was to give the answer."""
    for label, encoders in _ensembles_of(trained).items():
        lacking = " and ".join(encoder for encoder in encoders if encoder not in matched)
        if not lacking:
            continue
        if label == trained.models[0].record["encoder"]:
            raise RunError(f"{label} needs the features of {lacking}.", "Make them as in training.")
        warn(f"{label} needs the features of {lacking}, so it is left out.")


def with_named_ensemble_first(
    trained: Trained, names: Sequence[str], is_called: Callable[[str, str], bool]
) -> tuple[Trained, tuple[str, ...]]:
    """Let an ensemble that `predict --encoder` names give the answer, and return the names of the encoders to use.

    `is_called` says whether a name, as it was typed, means one of the model's encoders.
    """
    known = {record["encoder"] for record in trained.feature_records}
    ensembles = _ensembles_of(trained)

    def meant_by(part: str) -> set[str]:
        return {encoder for encoder in known if is_called(part, encoder)}

    encoders: list[str] = []
    asked: list[str] = []
    for name in names:
        parts = _parts(name, lambda part: bool(meant_by(part)))
        if len(parts) == 1 or not all(meant_by(part) for part in parts):
            encoders.append(name)
            continue
        meant = {encoder for part in parts for encoder in meant_by(part)}
        labels = [label for label, members in ensembles.items() if set(members) == meant]
        if not labels:
            raise RunError(f"The model holds no mean of {name}.", f"Add it with train --encoder {name}.")
        encoders += parts
        asked += labels
    first = []
    for label in dict.fromkeys(asked):
        first += [model for model in trained.models if model.record["encoder"] == label]
    others = [model for model in trained.models if model not in first]
    return replace(trained, models=[*first, *others]), tuple(encoders)


def _ensembles_of(trained: Trained) -> dict[str, list[str]]:
    return {model.record["encoder"]: model.record[MEAN_OF] for model in trained.models if MEAN_OF in model.record}


def _one_encoder(cohort: Cohort, part: str, name: str) -> str:
    sets = cohort.feature_sets([part])
    if len(sets) > 1:
        labels = [features.label for features in sets]
        raise RunError(
            f"In --encoder {name}, {part} could be {' or '.join(labels)}.", f"Write its full name, such as {labels[0]}."
        )
    sets[0].require_pooled()
    return sets[0].label


def _parts_in(cohort: Cohort, name: str) -> list[str]:
    sets = cohort.feature_sets()
    return _parts(name, lambda part: any(features.is_called(part) for features in sets))


def _parts(name: str, is_known: Callable[[str], bool]) -> list[str]:
    """Split a name into those of encoders, which may hold a + themselves. An encoder's whole name is never split."""
    if "+" not in name or is_known(name):
        return [name]
    pieces = [piece.strip() for piece in name.split("+")]
    if not all(pieces):
        raise RunError(f"--encoder {name} lacks a name beside a +.", "Write it as A+B, without spaces.")
    readings = list(_readings(pieces, is_known))
    if len(readings) > 1:
        first = " and ".join(readings[0])
        second = " and ".join(readings[1])
        raise RunError(
            f"--encoder {name} could mean {first}, or {second}.", "Name them in another order, or rename a folder."
        )
    if readings:
        return readings[0]
    # Keep the known names at its start whole, so that the refusal names the part that is wrong.
    for count in range(len(pieces) - 1, 0, -1):
        start = next(_readings(pieces[:count], is_known), None)
        if start:
            return [*start, *pieces[count:]]
    return pieces


def _readings(pieces: Sequence[str], is_known: Callable[[str], bool]) -> Iterator[list[str]]:
    """Yield each way to join neighbouring pieces into known names."""
    if not pieces:
        yield []
    for count in range(1, len(pieces) + 1):
        name = "+".join(pieces[:count])
        if is_known(name):
            for rest in _readings(pieces[count:], is_known):
                yield [name, *rest]
