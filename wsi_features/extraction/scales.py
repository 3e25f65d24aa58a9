"""Noticing patches whose field of view is unusual."""

from collections.abc import Sequence

from wsi_features.encoders.encoder import EncoderSpec
from wsi_features.encoders.preprocessing import Preprocessing
from wsi_features.engine.events import Emit, Note

MIXED_FIELD_OF_VIEW = 1.15  # native pixels within 5% either way are not a mixture
_FAR = 1.5


class ScaleWarnings:
    """A ScaleWarnings warns of patches whose field of view is far from the encoders' own, or from the other slides'."""

    def __init__(self, specs: Sequence[EncoderSpec[Preprocessing]], emit: Emit) -> None:
        self._specs = specs
        self._emit = emit
        self._first: tuple[str, float] | None = None
        self._mixed = False

    def note(self, slide_id: str, microns: float) -> None:
        for item in self._specs:
            if (spans := item.trained_microns) and not spans[0] / _FAR <= microns <= spans[-1] * _FAR:
                text = (
                    f"{item.name} is fed far from the resolution it was trained at: patches span about "
                    f"{float(f'{microns:.2g}'):g} µm, where its own grid ({item.patch_size} px at {item.mpp:g} µm/px) "
                    f"gives {(item.patch_size or 0) * (item.mpp or 0):g} µm."
                )
                self._emit(Note(text, warning=True))
        first_id, first = self._first = self._first or (slide_id, microns)
        if not self._mixed and max(first / microns, microns / first) > MIXED_FIELD_OF_VIEW:
            self._mixed = True
            text = (
                f"Mixed resolutions: a patch spans {first:.0f} µm on {first_id} and {microns:.0f} µm on {slide_id}. "
                "Run `wsi-features check` to see them all, or leave out the bags to tile all at one --mpp."
            )
            self._emit(Note(text, warning=True))
