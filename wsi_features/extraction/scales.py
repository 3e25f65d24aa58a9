"""Noticing patches whose field of view is unusual."""

from collections.abc import Sequence

from wsi_features.encoders.encoder import EncoderSpec
from wsi_features.encoders.preprocessing import Preprocessing
from wsi_features.engine.events import Emit, Note

MIXED_FIELD_OF_VIEW = 1.15  # native pixels within 5% either way are not a mixture
_FAR = 1.5


class ScaleWarnings:
    """Warns of patches whose field of view is far from the encoders' own, or from the other slides'."""

    def __init__(self, specs: Sequence[EncoderSpec[Preprocessing]], emit: Emit) -> None:
        self._specs = specs
        self._emit = emit
        self._first: tuple[str, float] | None = None
        self._mixed = False

    def note(self, slide_id: str, microns: float) -> None:
        """Take note of the side of one slide's patches, in µm."""
        for spec in self._specs:
            self._warn_if_far(spec, microns)
        self._warn_if_mixed(slide_id, microns)

    def _warn_if_far(self, spec: EncoderSpec[Preprocessing], microns: float) -> None:
        spans = spec.trained_microns
        if not spans or spans[0] / _FAR <= microns <= spans[-1] * _FAR:
            return
        rounded = float(f"{microns:.2g}")
        trained = (spec.patch_size or 0) * (spec.mpp or 0)
        text = (
            f"{spec.name} is fed far from the resolution it was trained at: patches span about "
            f"{rounded:g} µm, where its own grid ({spec.patch_size} px at {spec.mpp:g} µm/px) "
            f"gives {trained:g} µm."
        )
        self._emit(Note(text, warning=True))

    def _warn_if_mixed(self, slide_id: str, microns: float) -> None:
        if self._first is None:
            self._first = (slide_id, microns)
        first_id, first = self._first
        if not self._mixed and max(first / microns, microns / first) > MIXED_FIELD_OF_VIEW:
            self._mixed = True
            text = (
                f"Mixed resolutions: a patch spans {first:.0f} µm on {first_id} and {microns:.0f} µm on {slide_id}. "
                "Run `wsi-features check` to see them all, or leave out the bags to tile all at one --mpp."
            )
            self._emit(Note(text, warning=True))
