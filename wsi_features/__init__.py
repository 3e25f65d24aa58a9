"""Patch features from whole-slide images. The names in `__all__` are the whole public API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from wsi_features.version import __version__ as __version__

if TYPE_CHECKING:
    from wsi_features.api import aggregate, exclude, extract
    from wsi_features.base.errors import WsiFeaturesError
    from wsi_features.encoders.encoder import DualEncoder, Encoder
    from wsi_features.encoders.preprocessing import Preprocessing
    from wsi_features.engine.events import Outcome
    from wsi_features.evaluating import evaluate
    from wsi_features.features.loading import Features, load_features
    from wsi_features.features.similar import similar_patches
    from wsi_features.findings import Results
    from wsi_features.predicting import predict
    from wsi_features.running.whole import run
    from wsi_features.store.prompt_files import prompt_file
    from wsi_features.study import train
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
    "aggregate": "api",
    "evaluate": "evaluating",
    "exclude": "api",
    "extract": "api",
    "run": "running.whole",
    "load_vectors": "vectors.reading",
    "load_features": "features.loading",
    "prompt_file": "store.prompt_files",
    "Results": "findings",
    "predict": "predicting",
    "train": "study",
    "similar_patches": "features.similar",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
