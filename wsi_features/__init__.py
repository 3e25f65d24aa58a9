"""Patch features from whole-slide images. The names in `__all__` are the whole public API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from wsi_features.api import aggregate, extract
    from wsi_features.cohort.dataset import BagDataset
    from wsi_features.cohort.features import Features, load_features
    from wsi_features.cohort.vectors.reading import load_vectors
    from wsi_features.encoders.encoder import DualEncoder, Encoder
    from wsi_features.encoders.preprocessing import Preprocessing
    from wsi_features.engine.events import Outcome
    from wsi_features.errors import WsiFeaturesError
    from wsi_features.store.prompt_files import prompt_file

__version__ = "0.3.0"
__all__ = [
    "BagDataset",
    "DualEncoder",
    "Encoder",
    "Features",
    "Outcome",
    "Preprocessing",
    "WsiFeaturesError",
    "aggregate",
    "extract",
    "load_features",
    "load_vectors",
    "prompt_file",
]

# Imported on first use, so that `--help` stays quick.
_HOMES = {
    "BagDataset": "cohort.dataset",
    "DualEncoder": "encoders.encoder",
    "Encoder": "encoders.encoder",
    "Features": "cohort.features",
    "Outcome": "engine.events",
    "Preprocessing": "encoders.preprocessing",
    "WsiFeaturesError": "errors",
    "aggregate": "api",
    "extract": "api",
    "load_vectors": "cohort.vectors.reading",
    "load_features": "cohort.features",
    "prompt_file": "store.prompt_files",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
