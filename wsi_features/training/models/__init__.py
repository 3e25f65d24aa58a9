"""The models that `train` fits and `predict` applies."""

from collections.abc import Mapping
from typing import Any

from wsi_features.training.models.attention import Attention
from wsi_features.training.models.clinical import Clinical, WithClinical
from wsi_features.training.models.ensemble import MEAN_OF, Ensemble
from wsi_features.training.models.linear import Linear
from wsi_features.training.models.protocol import Model

_MODELS: list[Model] = [Attention(), Linear(), Clinical()]


def model_called(name: str) -> Model:
    """Return the model of that name. IMAGE+clinical adds the clinical model to one of the image."""
    image_model, plus, _ = name.partition("+")
    if plus:
        return WithClinical(image_model)
    return next(model for model in _MODELS if model.name == name)


def model_of(record: Mapping[str, Any]) -> Model:
    """Return the model that a training's record describes, which may be an ensemble."""
    if MEAN_OF in record:
        return Ensemble(record["model"], record[MEAN_OF])
    return model_called(record["model"])
