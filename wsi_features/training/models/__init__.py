"""The models that `train` fits and `predict` applies."""

from wsi_features.training.models.attention import Attention
from wsi_features.training.models.clinical import Clinical, WithClinical
from wsi_features.training.models.linear import Linear
from wsi_features.training.models.protocol import Model

_MODELS: list[Model] = [Attention(), Linear(), Clinical()]


def model_called(name: str) -> Model:
    image_model, plus, _ = name.partition("+")
    return WithClinical(image_model) if plus else next(model for model in _MODELS if model.name == name)
