"""Prompts, each embedded to a file of its own."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from wsi_features.base.errors import ItemError, RunError
from wsi_features.base.options.extracting import Models, Prompts
from wsi_features.encoders.text.tokens import Tokenising
from wsi_features.engine.batches.items import EncoderOutput
from wsi_features.engine.events import Emit, Note, Words
from wsi_features.other_inputs.groups import ItemGroup, Origin, groups_of, record_index
from wsi_features.store.folder import EncoderFolder, OutputFolder
from wsi_features.store.identity import digest
from wsi_features.store.prompt_files import SPECIAL_PROMPTS, prompt_name
from wsi_features.tables.records import read_records

_TEMPLATES = "PLACEHOLDER_prompts"
_SHOWN = 60


class PromptSource:
    """The prompts of a JSON Lines file. A prompt's name is its text."""

    words = Words(None, "prompt")
    shape = (1, 1)
    location = None

    def __init__(self, prompts: Prompts, models: Models, out: OutputFolder, limit: int | None, emit: Emit) -> None:
        self._emit = emit
        self._out = out
        listed = list(dict.fromkeys(read_prompts(prompts.jsonl)))
        if not listed:
            raise RunError(f"{prompts.jsonl} holds no prompt.", 'Write one {"prompt": "..."} on each line.')
        self._texts = list(dict.fromkeys([*listed[:limit], *SPECIAL_PROMPTS]))
        from wsi_features.encoders.text.models import prompt_encoder

        self._spec = prompt_encoder(models, prompts)
        self.encoders = [self._spec]

    def folder(self, encoder: str) -> EncoderFolder:
        return self._out.encoder(encoder, flat=True)

    def recipe(self) -> dict[str, Any]:
        return {"input": "prompts"}

    def record(self, outputs: Sequence[EncoderOutput]) -> None:
        record_index(outputs[0].folder, self, self._texts)

    def units(self) -> list[ItemGroup]:
        return groups_of(self, self._texts)

    def file(self, name: str) -> str:
        return prompt_name(name)

    def load(self, name: str) -> tuple[str, Origin]:
        return checked_text(name, self._spec.preprocessing, self._emit), {"text": digest(name)}

    def is_unchanged(self, name: str, origin: Origin) -> bool:
        return origin["text"] == digest(name)

    def label(self, name: str) -> str:
        return shortened(name)

    def content(self, name: str, row: Any) -> object:
        shapes = self._spec.outputs
        pieces = row.split([math.prod(shape) for shape in shapes.values()])
        content: dict[str, Any] = {"prompt": name}
        for key, piece in zip(shapes, pieces, strict=True):
            content[key] = piece.view(shapes[key]).clone()
        return content


def checked_text(text: str, preprocessor: object, emit: Emit) -> str:
    """Refuse a text that cannot be encoded, and warn of one that will be cut."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ItemError("It holds half of a surrogate pair, as when an emoji is cut in two.") from error
    if isinstance(preprocessor, Tokenising):
        for length in preprocessor.exceeded(text):
            emit(Note(f"Some texts are longer than {length} tokens, and are cut there.", warning=True))
    return text


def shortened(text: str) -> str:
    return repr(text if len(text) <= _SHOWN else f"{text[:_SHOWN]}...")


def read_prompts(path: Path) -> Iterator[str]:
    for where, record in read_records(path, ("prompt", _TEMPLATES)):
        if record.get("prompt") is not None:
            yield from _texts(record, "prompt", where)
        elif record.get(_TEMPLATES):
            for template in _texts(record, _TEMPLATES, where):
                subjects = _texts(record, "subjects", where) if "PLACEHOLDER" in template else []
                yield template.replace("PLACEHOLDER", " and ".join(subjects))
        else:
            raise RunError(
                f"{where}: the record has no prompt.", f"Give it a prompt, or {_TEMPLATES} together with subjects."
            )


def _texts(record: dict[str, Any], key: str, where: str) -> list[str]:
    value = record.get(key)
    values: list[Any] = value if isinstance(value, list) else [value]
    if not values or not all(isinstance(text, str) for text in values):
        raise RunError(f"{where}: {key} is missing, or is neither a text nor a list of texts.", "Correct that record.")
    return values
