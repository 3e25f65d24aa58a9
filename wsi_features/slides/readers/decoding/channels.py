"""From the channels that a file stores to 8-bit RGB, or to a refusal that names them."""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from wsi_features.base.remote.address import Location
from wsi_features.slides.readers.base import not_brightfield
from wsi_features.slides.readers.decoding.tiles import DECODING_ERRORS, StoredTiles

_COLOURS = {0xFF0000: "r", 0x00FF00: "g", 0x0000FF: "b"}
_COLOUR_NAMES = {"r": "r", "red": "r", "g": "g", "green": "g", "b": "b", "blue": "b"}
_UNINFORMATIVE_NAME = re.compile(r"((channel|ch|c)?[\s:_\d-]*|.*(bright\s*field|rgb|bf).*)", re.IGNORECASE)
_USUAL_BITS = (8, 10, 12, 14, 16)
_SAMPLED_TILES = 9


def colour_order(path: Location, names: Sequence[str], colours: Sequence[int]) -> list[int]:
    """Return which of three channels is red, green and blue.

    Other names, such as DAPI, mean that they are no colours.
    """
    by_name = [_COLOUR_NAMES.get(name.strip().lower(), "") for name in names]
    if not all(by_name) and not all(map(_UNINFORMATIVE_NAME.fullmatch, names)):
        raise not_brightfield(path, f"its channels are {', '.join(names)}, as in fluorescence")
    for letters in (by_name, [_COLOURS.get(colour, "") for colour in colours]):
        if sorted(letters) == ["b", "g", "r"]:
            return [letters.index(letter) for letter in "rgb"]
    return [0, 1, 2]


def narrowing(samples: Iterable[np.ndarray]) -> Callable[[np.ndarray], np.ndarray]:
    """Choose how to go from 16 bits to 8. A camera fills 10, 12 or 14 of them, whatever the tags say."""
    brightest = max((int(sample.max()) for sample in samples), default=65_535)
    white = next((1 << bits) - 1 for bits in _USUAL_BITS if brightest < 1 << bits)
    table = np.minimum(np.arange(65_536) * (255 / white) + 0.5, 255).astype(np.uint8)
    return table.take


def narrowed(levels: Sequence[StoredTiles]) -> list[StoredTiles]:
    """Bring levels of 16 bits to 8, all scaled alike."""
    finest = levels[0]
    stored = np.flatnonzero(finest.sizes)
    spread = np.linspace(0, len(stored) - 1, min(len(stored), _SAMPLED_TILES), dtype=int)
    samples = []
    for index in np.unique(stored[spread]).tolist():
        with suppress(*DECODING_ERRORS):  # a damaged tile is reported when it is read
            data = [file.read(offset, count) for file, offset, count in finest.pieces(index)]
            samples.append(finest.decode(data, index))
    narrow = narrowing(samples)

    def narrowed_level(level: StoredTiles) -> StoredTiles:
        def decode(data: list[bytes], index: int) -> np.ndarray:
            return narrow(level.decode(data, index))

        return replace(level, decode=decode, decode_half=None, decode_into=None)

    return [narrowed_level(level) for level in levels]
