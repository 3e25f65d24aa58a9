"""Which of a file's models gives the answer, and how a model is known again."""

from collections.abc import Mapping, Sequence
from typing import Any

from wsi_features.store.identity import digest
from wsi_features.store.vector_files import arrays_checksum
from wsi_features.training.baseline import BASELINE
from wsi_features.training.models import model_called
from wsi_features.training.trained import NO_ENCODER, OF_PATIENTS, Trained, TrainedModel

Name = tuple[str, str]  # an encoder and a model


def name_of(record: Mapping[str, Any]) -> Name:
    """Return the name of the model that a record describes, or that gave a row of predictions."""
    return record["encoder"], record["model"]


def in_answering_order(models: Sequence[TrainedModel], asked: Sequence[str] = ()) -> list[TrainedModel]:
    """Put first the model that `--model` names first, or else the first model of the image alone.

    It is not the one that did best in testing, since choosing that one would make its figure too good.
    """

    def rank(model: TrainedModel) -> tuple[int, bool, bool]:
        encoder, name = name_of(model.record)
        place = asked.index(name) if name in asked else len(asked)
        return place, encoder == NO_ENCODER, "+" in name

    return sorted(models, key=rank)


def shown_models(trained: Trained) -> set[Name]:
    """Choose for each encoder the model whose patches' values lie where the exports look: attention if there is one."""
    chosen: dict[str, str] = {}
    for trained_model in trained.models:
        encoder, model = name_of(trained_model.record)
        if encoder == NO_ENCODER or "+" in model:
            continue
        earlier = chosen.setdefault(encoder, model)
        if model != earlier and model_called(model).uses_patches and not model_called(earlier).uses_patches:
            chosen[encoder] = model
    return set(chosen.items())


def weights_digests(trained: Trained) -> dict[str, str]:
    """Compute a digest of each model's weights."""
    digests = {}
    left_out = (*OF_PATIENTS, BASELINE)  # an earlier release's model stays the same when it gains a baseline
    for model in trained.models:
        checksums = []
        for fold in model.folds:
            weights = {name: fold[name] for name in sorted(fold) if name not in left_out}
            checksums.append(arrays_checksum(weights))
        digests[", ".join(name_of(model.record))] = digest(checksums)
    return digests
