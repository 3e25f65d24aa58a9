"""From a text to the token ids that text models are fed."""

import threading
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from wsi_features.base.pixels import Shape

PROBE_TEXTS = ("Invasive ductal carcinoma, grade 2.", "A photo of a CAFÉ at 40x")


@dataclass(frozen=True, eq=False)
class Tokenising:
    """The preprocessing for texts.

    A text becomes a row of ids and a row of mask for each model, padded on the right to the longest of `lengths`.
    """

    tokenizers: list[Any]
    lengths: list[int]
    masked: bool  # else the models attend to the padding too
    _lock: threading.Lock = field(default_factory=threading.Lock)  # a call rewrites the tokenizer's settings

    def prepare(self, item: str) -> np.ndarray:
        rows = np.zeros(self.prepared_shape((0, 0)), np.int64)
        for number, (tokenizer, length) in enumerate(zip(self.tokenizers, self.lengths, strict=True)):
            with self._lock:
                tokens = tokenizer(
                    item, padding="max_length", truncation=True, max_length=length, return_attention_mask=True
                )
            rows[2 * number, :length] = tokens["input_ids"]
            rows[2 * number + 1, :length] = tokens["attention_mask"]
        return rows

    def prepared_shape(self, shape: Shape) -> Shape:
        return 2 * len(self.lengths), max(self.lengths)

    def probe(self, shape: Shape) -> np.ndarray:
        return np.stack([self.prepare(text) for text in PROBE_TEXTS])

    def settings(self) -> dict[str, Any]:
        return {"max_length": self.lengths, "padding": "masked" if self.masked else "attended"}

    def exceeded(self, text: str) -> list[int]:
        """Return the lengths to which this text is cut."""
        with self._lock:
            counts = [len(tokenizer(text, verbose=False)["input_ids"]) for tokenizer in self.tokenizers]
        return [length for length, count in zip(self.lengths, counts, strict=True) if count > length]
