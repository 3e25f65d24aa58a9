"""Which file holds which prompt. The name follows from the text alone, so that workers need not agree on anything."""

import os
import re
import unicodedata
from pathlib import Path

from wsi_features.base.errors import WsiFeaturesError
from wsi_features.store.identity import digest

SPECIAL_PROMPTS = {"": "negative_embeds.pth", " ": "space_prompt.pth"}
_WORD_BYTES = 80


def prompt_name(text: str) -> str:
    """Name a prompt's file, after its first words and a digest of the whole text."""
    if text in SPECIAL_PROMPTS:
        return SPECIAL_PROMPTS[text]
    words = re.sub(r"[\W_]+", "_", unicodedata.normalize("NFKC", text).lower()).strip("_")
    readable = words.encode()[:_WORD_BYTES].decode(errors="ignore").rstrip("_")
    return f"{readable or 'prompt'}-{digest(text)[:20]}.pth"


def prompt_file(out: str | os.PathLike[str], prompt: str) -> Path:
    """Return the file in which `wsi-features prompts --out OUT` has stored this very text."""
    path = Path(out, prompt_name(prompt))
    if not path.is_file():
        raise WsiFeaturesError(
            f"{out} does not hold the prompt {prompt!r}.", "Add it to the list, and run `wsi-features prompts` again."
        )
    return path
