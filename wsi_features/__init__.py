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
_MODULE_OF = {
    "BagDataset": "training.dataset",
    "DualEncoder": "encoders.encoder",
    "Encoder": "encoders.encoder",
    "Features": "features.loading",
    "Outcome": "engine.events",
    "Preprocessing": "encoders.preprocessing",
    "Results": "api.results",
    "WsiFeaturesError": "base.errors",
    "aggregate": "api.extraction",
    "evaluate": "api.evaluation",
    "exclude": "api.extraction",
    "extract": "api.extraction",
    "load_features": "features.loading",
    "load_vectors": "vectors.reading",
    "predict": "api.prediction.running",
    "prompt_file": "store.prompt_files",
    "run": "api.studies.running",
    "similar_patches": "features.similar",
    "train": "api.training",
}


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = import_module(f"{__name__}.{_MODULE_OF[name]}")
    return getattr(module, name)
