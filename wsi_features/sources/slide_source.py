"""A job's slides as units, with their share of the recipe."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from wsi_features.encoders.encoder import Blueprint
from wsi_features.encoders.preprocessing import Preprocessing
from wsi_features.encoders.presets import recommended_grids
from wsi_features.encoders.resolve import resolve
from wsi_features.engine.events import Emit, Note, Words
from wsi_features.engine.units import Target
from wsi_features.errors import RunError
from wsi_features.job import Job, flag
from wsi_features.slides.entries import Entry, find_entries
from wsi_features.slides.tiling import Tiling
from wsi_features.sources.slide_bags import Tiler, choose_tiling
from wsi_features.sources.slides import SlideRun, SlideUnit
from wsi_features.store.folder import EncoderFolder, OutputFolder

MIXED_FIELD_OF_VIEW = 1.15  # native pixels within 5% either way are not a mixture
_FAR = 1.5
_MAGNIFICATIONS = (10, 20, 40)


class SlideSource:
    words = Words()

    def __init__(self, job: Job, emit: Emit) -> None:
        self.job = job
        self.entries = find_entries(job.inputs, job.clam)
        self.tiles = job.inputs.bags is None and not all(entry.bag for entry in self.entries)
        self._emit = emit
        self._out = OutputFolder(job.out)
        self._tiler = Tiler(self._out, Tiling())
        self._first_field: tuple[str, float] | None = None
        self._mixed = self._new_list = False
        self._blueprints: Sequence[Blueprint[Preprocessing]] = ()
        given = [flag(name) for name in asdict(Tiling()) if getattr(job.patches, name) is not None]
        if given and not self.tiles:
            raise RunError(
                f"{', '.join(given)} cannot apply: the bags decide where the patches lie, and their size.",
                "Leave that out, or leave out the bags to have the slides tiled.",
            )
        if job.patches.mpp in _MAGNIFICATIONS:
            text = f"--mpp {job.patches.mpp:g} is very coarse. For {job.patches.mpp:g}x, write --mag."
            emit(Note(text, warning=True))
        self._choose_grid(recommended_grids(job.models.encoders))  # a conflict should not wait for a download

    @property
    def tiling(self) -> Tiling:
        return self._tiler.tiling

    def blueprints(self) -> list[Blueprint[Preprocessing]]:
        """Also settles the grid, which depends on them."""
        blueprints = self._blueprints = [
            replace(item, preprocessing=item.preprocessing.for_squares()) for item in resolve(self.job.models)
        ]
        self._choose_grid({item.name: (item.mpp, item.patch_size) for item in blueprints})
        self._tiler = replace(self._tiler, redone=[item.name for item in blueprints if self.job.overwrite])
        if (clam := self.job.clam) is None:
            return blueprints
        resize: dict[str, Any] = {"resize": clam.resize, "interpolation": clam.interpolation, "crop": None}
        resize["keep_aspect"] = clam.interpolation == "bilinear"  # the old scripts resized both sides
        return [replace(item, preprocessing=replace(item.preprocessing, **resize)) for item in blueprints]

    def _choose_grid(self, wishes: dict[str, tuple[float | None, int | None]]) -> None:
        if self.tiles:
            self._tiler = Tiler(self._out, choose_tiling(self.job, wishes), self.job.overwrite)

    def folder(self, encoder: str) -> EncoderFolder:
        return self._out.encoder(encoder, flat=self.job.clam is not None)

    def recipe(self) -> dict[str, Any]:
        job = self.job
        patches = {
            "grid": asdict(self._tiler.tiling) if self.tiles else None,
            "transparent": job.patches.transparent,
            "icc": "sRGB" if job.patches.icc else None,
            "fast_pixels": job.patches.fast_pixels or None,
            "custom_downsample": job.clam.downsample if job.clam and job.clam.downsample > 1 else None,
        }
        return {"patches": patches}

    def record(self, targets: Sequence[Target] = ()) -> None:
        inputs = self.job.inputs
        self._out.create()
        if self.tiles:
            self._tiler.record()
        origin = inputs.csv or inputs.slides or inputs.bags or self.job.out
        rows = list(map(_listed, self.entries))
        self._new_list = self._out.record_list(origin, rows, partial=inputs.limit is not None)

    def units(self) -> list[SlideUnit]:
        run = SlideRun(self.job, self._tiler, self._emit, self._note_scale, self._new_list)
        index, count = self.job.inputs.shard or (0, 1)
        return [SlideUnit(entry, run) for entry in self.entries[index::count]]

    def _note_scale(self, slide_id: str, microns: float) -> None:
        for item in self._blueprints:
            if (spans := item.trained_microns) and not spans[0] / _FAR <= microns <= spans[-1] * _FAR:
                text = (
                    f"{item.name} is fed far from the resolution it was trained at: patches span about "
                    f"{float(f'{microns:.2g}'):g} µm, where its own grid ({item.patch_size} px at {item.mpp:g} µm/px) "
                    f"gives {(item.patch_size or 0) * (item.mpp or 0):g} µm."
                )
                self._emit(Note(text, warning=True))
        first_id, first = self._first_field = self._first_field or (slide_id, microns)
        if not self._mixed and max(first / microns, microns / first) > MIXED_FIELD_OF_VIEW:
            self._mixed = True
            text = (
                f"Mixed resolutions: a patch spans {first:.0f} µm on {first_id} and {microns:.0f} µm on {slide_id}. "
                "Run `wsi-features check` to see them all, or leave out the bags to tile all at one --mpp."
            )
            self._emit(Note(text, warning=True))


def _listed(entry: Entry) -> dict[str, Any]:
    files = {"path": entry.slide, "bag": entry.bag, "mask": entry.mask}
    paths = {name: path and str(path.absolute()) for name, path in files.items()}
    return {"slide_id": entry.id, **paths, "mpp": entry.mpp, "columns": entry.columns}
