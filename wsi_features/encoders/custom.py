"""`FILE.py:FUNCTION`: a user's own model."""

import hashlib
import importlib.util
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

from wsi_features.encoders import weights
from wsi_features.encoders.encoder import Blueprint, Encoder
from wsi_features.encoders.network import Network, answer_probe
from wsi_features.encoders.pooling import GivenTokens, pooled
from wsi_features.encoders.preprocessing import Preprocessing, prepared_shape
from wsi_features.errors import RunError, WsiFeaturesError, brief

_PROBE_VALUES = 16


def describe(file: Path, function: str, checkpoint: Path | None, pooling: str | None) -> Blueprint:
    encoder = _call(file, function)
    name, module = encoder.name or function, encoder.module.eval().cpu()
    if checkpoint:
        weights.load_strictly(module, weights.read(weights.local_files(checkpoint)), name)
    identity = {"weights_sha256": _state_sha256(module)}
    if encoder.prefix_tokens is not None:
        pooling = pooling or encoder.pooling
        module = pooled(GivenTokens(module, encoder.prefix_tokens), pooling, name)
    elif pooling:
        raise RunError(f"{name} offers no tokens for --pooling {pooling}.", "Return an Encoder with prefix_tokens.")
    shape = prepared_shape(encoder.preprocessing, (encoder.patch_size or 256,) * 2)
    answer = np.nan_to_num(
        answer_probe(Network(module, encoder.preprocessing), shape, name, pooling == "tokens"), posinf=0, neginf=0
    ).ravel()
    projection = np.random.RandomState(0).standard_normal((_PROBE_VALUES, len(answer)))
    return Blueprint(
        name=name,
        preprocessing=encoder.preprocessing,
        pooling=pooling or "model",
        identity=identity,
        build=lambda: module,
        mpp=encoder.mpp,
        patch_size=encoder.patch_size,
        probe=[float(f"{value:.6g}") for value in projection @ answer],
    )


def _call(file: Path, function: str) -> Encoder:
    specification = importlib.util.spec_from_file_location(f"wsi_features_user_{file.stem}", file)
    if not file.is_file() or specification is None or specification.loader is None:
        raise RunError(f"The encoder file {file} does not exist.", "Give --encoder FILE.py:FUNCTION a Python file.")
    source = sys.modules[specification.name] = importlib.util.module_from_spec(specification)
    sys.path.append(str(file.resolve().parent))  # so that it can import its neighbours, as a script can
    try:
        specification.loader.exec_module(source)
        if not callable(getattr(source, function, None)):
            raise RunError(f"{file} has no function {function!r}.", "Check the name after the colon.")
        made = getattr(source, function)()
    except WsiFeaturesError:
        raise
    except Exception as error:
        raise RunError(
            f"{file}:{function} raised {type(error).__name__}: {brief(error)}.", "Add --debug to see where."
        ) from error
    if isinstance(made, nn.Module):
        return Encoder(module=made, preprocessing=Preprocessing(keep_aspect=False))
    if not isinstance(made, Encoder):
        raise RunError(
            f"{file}:{function} returned {type(made).__name__}.", "Return a torch.nn.Module or a wsi_features.Encoder."
        )
    return made


def _state_sha256(module: nn.Module) -> str:
    result = hashlib.sha256()
    for name, tensor in sorted(module.state_dict().items()):
        if isinstance(tensor, torch.Tensor):
            result.update(f"{name}{tuple(tensor.shape)}".encode())
            result.update(tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().data)
    return result.hexdigest()
