"""`FILE.py:FUNCTION`: a user's own model."""

import hashlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import nn

from wsi_features.base.errors import RunError
from wsi_features.encoders.backends.network import Network, answer_probe
from wsi_features.encoders.catalogue import weights
from wsi_features.encoders.catalogue.user_function import UserFunction
from wsi_features.encoders.encoder import Encoder, EncoderSpec
from wsi_features.encoders.preprocessing import Preprocessing
from wsi_features.encoders.vision.pooling import GivenTokens, pooled

_PROBE_VALUES = 16


def describe(function: UserFunction, checkpoint: Path | None, pooling: str | None) -> EncoderSpec[Preprocessing]:
    """Call a user's function, load its weights, and try its model on the probe."""
    encoder = function.call()
    if isinstance(encoder, nn.Module):
        encoder = Encoder(module=encoder, preprocessing=Preprocessing(keep_aspect=False))
    if not isinstance(encoder, Encoder):
        raise RunError(
            f"{function} returned {type(encoder).__name__}.",
            "Return a torch.nn.Module or a wsi_features.Encoder.",
        )
    name = encoder.name or function.name
    module = encoder.module.eval().cpu()
    identity = load_and_identify(module, checkpoint, name)
    if encoder.prefix_tokens is not None:
        pooling = pooling or encoder.pooling
        module = pooled(GivenTokens(module, encoder.prefix_tokens), pooling, name)
    elif pooling:
        raise RunError(f"{name} offers no tokens for --pooling {pooling}.", "Return an Encoder with prefix_tokens.")
    spec = EncoderSpec(
        name=name,
        preprocessing=encoder.preprocessing,
        pooling=pooling or "model",
        identity=identity,
        build=lambda: module,
        mpp=encoder.mpp,
        patch_size=encoder.patch_size,
    )
    probe = encoder.preprocessing.probe(spec.usual_shape)
    answer = answer_probe(Network(module, encoder.preprocessing), probe, name, pooling == "tokens")
    return replace(spec, probe=signature(answer))


def signature(answer: np.ndarray) -> list[float]:
    """Return a few numbers that stand for a model's answer to the probe."""
    projection = np.random.RandomState(0).standard_normal((_PROBE_VALUES, answer.size))
    finite = np.nan_to_num(answer, posinf=0, neginf=0).ravel()
    return [float(f"{value:.6g}") for value in projection @ finite]


def load_and_identify(module: nn.Module, checkpoint: Path | None, name: str) -> dict[str, str]:
    """Load the checkpoint, if there is one, and return the digest of the module's weights for the recipe."""
    if checkpoint:
        weights.load(weights.local_files(checkpoint), lambda state: weights.load_strictly(module, state, name))
    sha256 = hashlib.sha256()
    for key, tensor in sorted(module.state_dict().items()):
        if isinstance(tensor, torch.Tensor):
            raw_bytes = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8)
            sha256.update(f"{key}{tuple(tensor.shape)}".encode())
            sha256.update(raw_bytes.numpy().data)
    return {"weights_sha256": sha256.hexdigest()}
