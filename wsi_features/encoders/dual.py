"""Dual encoders, one side at a time: CLIP-like models, and a user's own pair of functions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from wsi_features.base import liveness
from wsi_features.base.errors import RunError
from wsi_features.base.options.extracting import Models
from wsi_features.base.pixels import Picture, Shape
from wsi_features.encoders.backends.network import testing
from wsi_features.encoders.catalogue.names import checkpoints_of, folder_name, is_user_code
from wsi_features.encoders.catalogue.presets import preset_of
from wsi_features.encoders.catalogue.user_function import UserFunction
from wsi_features.encoders.encoder import DualEncoder, EncoderSpec
from wsi_features.encoders.preprocessing import probe_patches
from wsi_features.encoders.text.tokens import PROBE_TEXTS
from wsi_features.encoders.vision import custom
from wsi_features.encoders.vision.resolve import resolve


@dataclass(frozen=True)
class Untouched:
    """A preprocessing that leaves the pixels as they are, for functions that do their own."""

    texts: bool

    def prepare(self, item: Picture | str) -> np.ndarray:
        if isinstance(item, str):
            return np.array(item, object)
        return np.asarray(item.pixels)

    def prepared_shape(self, shape: Shape) -> Shape:
        return shape

    def probe(self, shape: Shape) -> np.ndarray:
        return np.array(PROBE_TEXTS, object) if self.texts else probe_patches(shape)

    def settings(self) -> dict[str, Any]:
        return {}


def side_of(models: Models, texts: bool) -> EncoderSpec[Any]:
    """Return the side of a dual encoder that embeds texts, or else the one that embeds images."""
    if len(models.encoders) > 1:
        raise RunError("Mining takes one encoder.", "Give --encoder once.")
    (spec,) = models.encoders
    checkpoint = checkpoints_of([spec], models.weights).get(spec)
    if is_user_code(spec):
        if models.precision == "int8":
            raise RunError("We cannot quantise a pair of functions.", "Use --precision fp32, bf16 or fp16.")
        return _user_side(spec, checkpoint, texts)
    preset = preset_of(spec)
    if spec.startswith("timm:") or (preset and preset.architecture != "clip_vision_model"):
        raise _not_dual(spec)
    from wsi_features.encoders.text.models import text_tower

    repository = f"hf:{preset.repo}" if preset else spec
    text_side = text_tower(repository, checkpoint)
    if text_side is None:
        raise _not_dual(spec)
    name = preset.name if preset else text_side.name
    if texts:
        return replace(text_side, name=name)
    return replace(resolve(models)[0], name=name)


def _not_dual(spec: str) -> RunError:
    return RunError(
        f"{spec} does not embed both images and text.",
        "Use plip, a CLIP-like hf:REPO, or a FILE.py:FUNCTION that returns a wsi_features.DualEncoder.",
    )


def _user_side(spec: str, checkpoint: Path | None, texts: bool) -> EncoderSpec[Untouched]:
    """Describe one side of the DualEncoder that a user's function returns, and try it on a test batch."""
    function = UserFunction.parse(spec)
    encoder = function.call()
    if not isinstance(encoder, DualEncoder):
        raise _not_dual(spec)
    name = folder_name(encoder.name or function.name)
    preprocessor = Untouched(texts)
    module = encoder.module.eval()
    identity = custom.load_and_identify(module, checkpoint, name)
    side = "embed_texts" if texts else "embed_images"
    what = f"{side} of {name}"
    remedy = "It must map a list of N to a tensor (N, D)."

    def call(items: Sequence[np.ndarray]) -> Tensor:
        liveness.working.set()
        if texts:
            vectors = encoder.embed_texts([str(item) for item in items])
        else:
            vectors = encoder.embed_images([Image.fromarray(item) for item in items])
        if not isinstance(vectors, Tensor) or vectors.ndim != 2 or len(vectors) != len(items):
            got = f"the shape {tuple(vectors.shape)}" if isinstance(vectors, Tensor) else type(vectors).__name__
            raise RunError(f"{what} returns {got} for a list of {len(items)}.", remedy)
        return vectors

    with testing(what, remedy), torch.inference_mode():
        probe = list(preprocessor.probe((224, 224)))
        answer = call(probe).float().cpu().numpy()
    return EncoderSpec(
        name=name,
        preprocessing=preprocessor,
        pooling="model",
        identity=identity,
        build=lambda: module,
        call=call,
        probe=custom.signature(answer),
    )
