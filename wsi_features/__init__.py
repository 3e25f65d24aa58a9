"""Patch features from whole-slide images. The names in `__all__` are the whole public API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from wsi_features.version import __version__ as __version__

if TYPE_CHECKING:
    from wsi_features.api.evaluation import evaluate
    from wsi_features.api.extraction import aggregate, exclude, extract
    from wsi_features.api.prediction.running import predict
    from wsi_features.api.results import Results
    from wsi_features.api.studies.running import run
    from wsi_features.api.training import train
    from wsi_features.base.errors import WsiFeaturesError
    from wsi_features.encoders.encoder import DualEncoder, Encoder
    from wsi_features.encoders.preprocessing import Preprocessing
    from wsi_features.engine.events import Outcome
    from wsi_features.features.loading import Features, load_features
    from wsi_features.features.similar import similar_patches
    from wsi_features.store.prompt_files import prompt_file
    from wsi_features.training.dataset import BagDataset
    from wsi_features.vectors.reading import load_vectors

__all__ = [
    "BagDataset",
    "DualEncoder",
    "Encoder",
    "Features",
    "Outcome",
    "Preprocessing",
    "Results",
    "WsiFeaturesError",
    "aggregate",
    "evaluate",
    "exclude",
    "extract",
    "load_features",
    "load_vectors",
    "predict",
    "prompt_file",
    "run",
    "similar_patches",
    "train",
]

# Imported on first use, so that `--help` stays quick.
_HOMES = {
    "BagDataset": "training.dataset",
    "DualEncoder": "encoders.encoder",
    "Encoder": "encoders.encoder",
    "Features": "features.loading",
    "Outcome": "engine.events",
    "Preprocessing": "encoders.preprocessing",
    "WsiFeaturesError": "base.errors",
    "aggregate": "api.extraction",
    "evaluate": "api.evaluation",
    "exclude": "api.extraction",
    "extract": "api.extraction",
    "run": "api.studies.running",
    "load_vectors": "vectors.reading",
    "load_features": "features.loading",
    "prompt_file": "store.prompt_files",
    "Results": "api.results",
    "predict": "api.prediction.running",
    "train": "api.training",
    "similar_patches": "features.similar",
}


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
