"""Finding a text model's configuration, tokenizer and weights, in a folder or on the hub."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers

from wsi_features.base.errors import RunError, parsing
from wsi_features.base.options.declaring import home_expanded
from wsi_features.encoders.catalogue import hub, weights
from wsi_features.encoders.catalogue.transformers_loading import quietly
from wsi_features.encoders.text.tokens import PROBE_TEXTS
from wsi_features.store.files import read_json
from wsi_features.store.identity import digest

_VOCABULARIES = ("tokenizer.json", "vocab.txt", "vocab.json", "spiece.model", "sentencepiece.bpe.model")
# SigLIP's tokenizer needs its spiece.model even where there is a tokenizer.json.
_TOKENIZER_SETTINGS = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "spiece.model",
)
_FLUX_MODELS = {"text_encoder": "CLIPTextModel", "text_encoder_2": "T5EncoderModel"}
_COPY_ALL = "Copy the model's whole repository there."


class NotATextModel(RunError):
    """The repository holds a model that takes no text."""


@dataclass(frozen=True)
class TextFiles:
    """One text model before it is built. `identity` has the digests that go into a recipe."""

    name: str
    config: Any
    tokenizer: Any
    weights: list[Path]
    identity: dict[str, str]

    @property
    def limit(self) -> int | None:
        """Return the most tokens that it can take. T5's positions are relative, so it has none."""
        positions = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        if not positions:
            return None
        return min(positions, self.tokenizer.model_max_length)


def find(spec: str, checkpoint: Path | None) -> list[TextFiles]:
    """Find the files of a text model. For a FLUX-style pipeline there are two: its T5, and then its CLIP."""
    place = spec.removeprefix("hf:")
    is_local = home_expanded(place).is_dir()
    if not is_local and place == spec:
        raise RunError(
            f"{spec!r} is not a text encoder.", "Give hf:REPO, such as hf:google-t5/t5-small, or the model's folder."
        )
    if is_local:
        folder = home_expanded(place).resolve()
        name = f"hf_{folder.name}"
        repo = _Repository(place, folder)
    else:
        name = f"hf_{place}"
        repo = _Repository(place, None)
    if checkpoint and any((checkpoint / file).is_file() for file in ("config.json", "model_index.json")):
        repo = _Repository(place, checkpoint)  # --weights is a whole repository
        checkpoint = None
    settings = repo.file(["model_index.json", "config.json"])
    if settings.name == "config.json":
        return [_text_files(name, repo, "", "", checkpoint)]
    if _text_models_of_pipeline(settings) != _FLUX_MODELS:
        raise RunError(
            f"{place} is a pipeline, but not one with CLIP as text_encoder and T5 as text_encoder_2, like FLUX.",
            "Put a text model and its tokenizer in one folder, and give that as --encoder.",
        )
    if checkpoint:
        raise RunError(f"{place} has two text models.", "Give --weights the pipeline's whole folder.")
    t5 = _text_files(name, repo, "text_encoder_2/", "tokenizer_2/", None)
    clip = _text_files(name, repo, "text_encoder/", "tokenizer/", None)
    return [t5, clip]


def _text_models_of_pipeline(index_path: Path) -> dict[str, str]:
    """Read the class of each text model from a pipeline's model_index.json, whose entries are [library, class]."""
    index = read_json(index_path) or {}
    return {part: entry[-1] for part, entry in index.items() if part.startswith("text_encoder") and entry[-1]}


@dataclass(frozen=True)
class _Repository:
    """A model's files, in a local folder or, without one, on the hub."""

    name: str
    folder: Path | None

    def file(self, names: list[str], companions: list[str] | None = None) -> Path:
        """Return the first of the named files that exists. From the hub, the companions are fetched with it."""
        if self.folder is None:
            return hub.fetch_with(self.name, names, companions or [])
        for name in names:
            if (self.folder / name).is_file():
                return self.folder / name
        raise RunError(f"{self.folder} has no {' or '.join(names[:2])}.", _COPY_ALL)

    def weights(self, prefix: str) -> list[Path]:
        if self.folder:
            return weights.local_files(self.folder / prefix)
        return weights.hub_files(self.name, prefix=prefix)


def _text_files(
    name: str, repo: _Repository, model_prefix: str, tokenizer_prefix: str, checkpoint: Path | None
) -> TextFiles:
    settings = repo.file([f"{model_prefix}config.json"])
    stored = read_json(settings) or {}
    if stored.get("model_type") not in transformers.CONFIG_MAPPING:
        raise RunError(
            f"transformers does not know the model type of {repo.name}.", "Use a T5, CLIP or BERT-like model."
        )
    with quietly():
        config = transformers.AutoConfig.for_model(**stored)
    if not hasattr(config.get_text_config(), "vocab_size"):
        raise NotATextModel(f"{repo.name} is not a text model.", "Use a T5, CLIP or BERT-like model.")
    tokenizer = _load_tokenizer(repo, tokenizer_prefix)
    files = weights.local_files(checkpoint) if checkpoint else repo.weights(model_prefix)
    # The tokenizer is identified by what it does, since the files and their layout change with transformers' versions.
    behaviour = [tokenizer.get_vocab(), tokenizer.pad_token_id, tokenizer(list(PROBE_TEXTS))["input_ids"]]
    identity = {"config": digest(stored), "tokenizer": digest(behaviour), "weights_sha256": weights.sha256(files)}
    return TextFiles(name, config, tokenizer, files, identity)


def _load_tokenizer(repo: _Repository, prefix: str) -> Any:
    vocabularies = [prefix + name for name in _VOCABULARIES]
    companions = [prefix + name for name in _TOKENIZER_SETTINGS]
    folder = repo.file(vocabularies, companions).parent
    with parsing(RunError, f"Cannot load the tokenizer in {folder}", _COPY_ALL), quietly():
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            folder, local_files_only=True, trust_remote_code=False, padding_side="right"
        )
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:  # transformers makes an empty one of files it cannot use
        raise RunError(f"The tokenizer in {folder} has no vocabulary.", _COPY_ALL)
    return tokenizer
