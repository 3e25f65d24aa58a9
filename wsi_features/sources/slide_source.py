"""A job's slides as units, with their share of the recipe."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from wsi_features.encoders.encoder import Blueprint
from wsi_features.encoders.preprocessing import Preprocessing
from wsi_features.encoders.presets import recommended_grids
from wsi_features.encoders.resolve import is_own_code, resolve
from wsi_features.engine.events import Emit, Note, Words
from wsi_features.engine.items import Target
from wsi_features.job import ClamStyle, Job
from wsi_features.sources.slide_cohort import SlideCohort
from wsi_features.sources.slide_standing import tiling_of
from wsi_features.sources.slides import SlideRun, SlideUnit
from wsi_features.store.folder import EncoderFolder

MIXED_FIELD_OF_VIEW = 1.15  # native pixels within 5% either way are not a mixture
_FAR = 1.5


class SlideSource:
    words = Words()

    def __init__(self, job: Job, emit: Emit) -> None:
        self._job = job
        self._cohort = SlideCohort(job, emit)
        if not any(map(is_own_code, job.models.encoders)):  # a wrong grid should not wait for a download
            self._cohort.tiling(recommended_grids(job.models.encoders))
        self.encoders = [_for_patches(item, job.clam) for item in resolve(job.models)]
        self._grids = {item.name: (item.mpp, item.patch_size) for item in self.encoders}
        self._rules = self._cohort.rules(self._cohort.tiling(self._grids), list(self._grids))
        self._scales = _Scales(self.encoders, emit)

    def folder(self, encoder: str) -> EncoderFolder:
        return self._cohort.out.encoder(encoder, flat=self._job.clam is not None)

    def recipe(self, in_use: bool) -> dict[str, Any]:
        options, tiling = self._job.patches, self._cohort.tiling(self._grids, in_use)
        patches = {
            "grid": tiling and asdict(tiling),
            "transparent": options.transparent,
            "icc": "sRGB" if options.icc else None,
            "fast_pixels": options.fast_pixels or None,
            "custom_downsample": self._downsample if self._downsample > 1 else None,
        }
        return {"patches": patches}

    def record(self, targets: Sequence[Target]) -> None:
        self._rules = self._cohort.record(replace(self._rules, tiling=tiling_of(targets[0].recipe)))

    def units(self) -> list[SlideUnit]:
        job = self._job
        run = SlideRun(self._rules, job.patches, self._downsample, job.max_bad_patches, self._scales.note)
        return [SlideUnit(entry, run) for entry in self._cohort.share]

    @property
    def _downsample(self) -> int:
        return self._job.clam.downsample if self._job.clam else 1


def _for_patches(blueprint: Blueprint[Preprocessing], clam: ClamStyle | None) -> Blueprint[Preprocessing]:
    steps = blueprint.preprocessing.for_squares()
    if clam:
        keep_aspect = clam.interpolation == "bilinear"  # the old scripts resized both sides
        steps = replace(steps, resize=clam.resize, interpolation=clam.interpolation, crop=None, keep_aspect=keep_aspect)
    return replace(blueprint, preprocessing=steps)


class _Scales:
    """Warns of patches whose field of view is far from the encoders' own, or from the other slides'."""

    def __init__(self, blueprints: Sequence[Blueprint[Preprocessing]], emit: Emit) -> None:
        self._blueprints = blueprints
        self._emit = emit
        self._first: tuple[str, float] | None = None
        self._mixed = False

    def note(self, slide_id: str, microns: float) -> None:
        for item in self._blueprints:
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
