"""Text encoders: T5, CLIP and BERT-like models, alone or in pairs."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from wsi_features.base.errors import RunError
from wsi_features.base.options.extracting import Models, Prompts
from wsi_features.encoders.catalogue import weights
from wsi_features.encoders.catalogue.names import checkpoints_of, folder_name
from wsi_features.encoders.catalogue.transformers_loading import load_state
from wsi_features.encoders.encoder import EncoderSpec
from wsi_features.encoders.text.files import TextFiles, find
from wsi_features.encoders.text.tokens import Tokenising

_USUAL_LENGTH = 512


class _TextModels(nn.Module):
    """The first model's token sequence and the last one's pooled vector, flattened and joined."""

    def __init__(self, models: Sequence[nn.Module], preprocessor: Tokenising, pooling: str) -> None:
        super().__init__()
        self.models = nn.ModuleList(models)
        self.lengths = preprocessor.lengths
        self.masked = preprocessor.masked
        self.pooling = pooling

    def forward(self, tokens: Tensor) -> Tensor:
        outputs = []
        for number, (model, length) in enumerate(zip(self.models, self.lengths, strict=True)):
            ids = tokens[:, 2 * number, :length]
            mask = tokens[:, 2 * number + 1, :length]
            outputs.append(model(input_ids=ids, attention_mask=mask if self.masked else None))
        hidden = outputs[-1].last_hidden_state.float()
        if self.pooling == "mean":
            pooled = (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)
        elif self.pooling == "cls":
            pooled = hidden[:, 0]
        else:
            pooled = outputs[-1].pooler_output.float()
        sequence = outputs[0].last_hidden_state.float().flatten(1)
        return torch.cat([sequence, pooled], dim=1)


class _Projection(nn.Module):
    """The text side of a CLIP-like model."""

    def __init__(self, model: Any, masked: bool) -> None:
        super().__init__()
        self.model = model
        self.masked = masked

    def forward(self, tokens: Tensor) -> Tensor:
        mask = tokens[:, 1] if self.masked else None
        return self.model.get_text_features(input_ids=tokens[:, 0], attention_mask=mask).pooler_output


def prompt_encoder(models: Models, prompts: Prompts) -> EncoderSpec[Tokenising]:
    """Describe the encoder of `prompts`: one model gives the token sequence, and it or another the pooled vector."""
    if len(models.encoders) > 1:
        raise RunError("A folder of prompts holds one encoder.", "For the pooled vector's, use --pooled-encoder.")
    specs = [spec for spec in (models.encoders[0], prompts.pooled_encoder) if spec]
    checkpoints = checkpoints_of(specs, models.weights)
    models_by_spec = [find(spec, checkpoints.get(spec)) for spec in specs]
    first = models_by_spec[0][0]
    last = models_by_spec[-1][-1]
    parts = [first] if first is last else [first, last]
    classes = [_encoder_class(part) for part in parts]
    lengths = [min(_USUAL_LENGTH, part.limit or _USUAL_LENGTH) for part in parts]
    lengths[0] = prompts.max_length or lengths[0]
    if first.limit and lengths[0] > first.limit:
        raise RunError(f"{specs[0]} takes at most {first.limit} tokens.", "Lower --max-length, or leave it out.")
    if prompts.padding:
        masked = prompts.padding == "masked"
    else:
        is_flux = len(models_by_spec[0]) > 1
        masked = not is_flux  # FLUX was trained on embeddings that were made without a mask
    preprocessor = Tokenising([part.tokenizer for part in parts], lengths, masked)
    usual_pooling = "model" if _is_clip(last) else "mean"
    pooling = models.pooling or usual_pooling
    if pooling == "cls" and last.tokenizer.cls_token is None:
        raise RunError(f"{specs[-1]} has no class token for --pooling cls.", "Leave --pooling out.")

    @cache
    def build() -> nn.Module:
        built = [_build(kind, part.config.get_text_config(), part) for kind, part in zip(classes, parts, strict=True)]
        return _TextModels(built, preprocessor, pooling)

    widths = [part.config.get_text_config().hidden_size for part in parts]
    return EncoderSpec(
        name=folder_name(first.name),
        preprocessing=preprocessor,
        pooling=pooling,
        identity={"sequence": first.identity, "pooled": last.identity},
        build=build,
        outputs={"prompt_embeds": (lengths[0], widths[0]), "pooled_prompt_embeds": (widths[-1],)},
    )


def text_tower(spec: str, checkpoint: Path | None) -> EncoderSpec[Tokenising] | None:
    """Describe the text side of a CLIP-like model, in the space that it shares with images. Others give None."""
    files = find(spec, checkpoint)[0]
    model_class = transformers.MODEL_MAPPING[type(files.config)]
    if not (hasattr(model_class, "get_text_features") and hasattr(model_class, "get_image_features")):
        return None
    masked = "attention_mask" in files.tokenizer.model_input_names  # SigLIP takes none
    return EncoderSpec(
        name=folder_name(files.name),
        preprocessing=Tokenising([files.tokenizer], [files.limit or _USUAL_LENGTH], masked),
        pooling="projection",
        identity=files.identity,
        build=cache(lambda: _Projection(_build(model_class, files.config, files), masked)),
    )


def _is_clip(files: TextFiles) -> bool:
    return files.config.get_text_config().model_type == "clip_text_model"


def _encoder_class(files: TextFiles) -> Any:
    if _is_clip(files):
        return transformers.CLIPTextModel
    kind = type(files.config)
    if kind in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING:
        return transformers.MODEL_FOR_TEXT_ENCODING_MAPPING[kind]
    if kind in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(files.config, "is_encoder_decoder", False):
        return transformers.MODEL_MAPPING[kind]
    raise RunError(f"A {files.config.model_type} model is not a text encoder.", "Use a T5, CLIP or BERT-like model.")


def _build(model_class: Any, config: Any, files: TextFiles) -> nn.Module:
    """Load one model from a checkpoint that may also hold a decoder, a head or an image tower."""

    def fill(state: dict[str, Tensor]) -> nn.Module:
        model, report = load_state(model_class, config, state)
        # A checkpoint may lack BERT's pooler, which we do not use.
        missing = [key for key in report["missing_keys"] if not key.startswith("pooler.")]
        misshapen = [key for key, *_ in report["mismatched_keys"]]
        weights.require_fit(files.name, missing=missing, misshapen=misshapen)
        return model.eval()

    return weights.load(files.weights, fill)
