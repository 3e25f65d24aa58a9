"""A job's slides as units, with their share of the recipe."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from wsi_features.base.options.extracting import ClamStyle, Models
from wsi_features.encoders.catalogue.names import is_user_code
from wsi_features.encoders.catalogue.presets import recommended_grids
from wsi_features.encoders.encoder import EncoderSpec
from wsi_features.encoders.preprocessing import Preprocessing
from wsi_features.encoders.vision.resolve import resolve
from wsi_features.engine.batches.items import EncoderOutput, UnitOfItems
from wsi_features.engine.events import Emit, Words
from wsi_features.extraction.grid_plan import GridPlan
from wsi_features.extraction.scales import ScaleWarnings
from wsi_features.extraction.selection import SlideSelection
from wsi_features.extraction.several_grids import SlideOfGrids
from wsi_features.extraction.status import tiling_of
from wsi_features.extraction.status_index import StatusIndex
from wsi_features.extraction.unit import SlideUnit
from wsi_features.store.folder import EncoderFolder


class SlideSource:
    """The slides of one grid, and what their units share."""

    words = Words()
    location = None

    def __init__(self, selection: SlideSelection, specs: Sequence[EncoderSpec[Preprocessing]], emit: Emit) -> None:
        self.options = selection.options
        self.encoders = [_for_patches(spec, self.options.clam) for spec in specs]
        self.rules = selection.rules([spec.name for spec in specs])
        self.scales = ScaleWarnings(self.encoders, emit)
        self.downsample = self.options.clam.downsample if self.options.clam else 1  # CLAM's --custom_downsample
        self._selection = selection
        self._status_indexes: dict[EncoderOutput, StatusIndex] = {}

    def folder(self, encoder: str) -> EncoderFolder:
        return self._selection.out.encoder(encoder, flat=self.options.clam is not None)

    def recipe(self) -> dict[str, Any]:
        settings = self.options.patches
        tiling = self._selection.tiling
        patches = {
            "grid": tiling.settings() if tiling else None,
            "transparent": settings.transparent,
            "icc": "sRGB" if settings.icc else None,
            "fast_pixels": settings.fast_pixels or None,
            "half_size": settings.half_size or None,
            "stain": settings.stain,
            "custom_downsample": self.downsample if self.downsample > 1 else None,
        }
        return {"patches": patches}

    def record(self, outputs: Sequence[EncoderOutput]) -> None:
        self.rules = self._selection.record(replace(self.rules, tiling=tiling_of(outputs[0].recipe)))
        for output in outputs:
            output.folder.record_pt(wanted=not self.options.no_pt)

    def units(self) -> list[SlideUnit]:
        return [SlideUnit(entry, self) for entry in self._selection.share]

    def status_index(self, output: EncoderOutput) -> StatusIndex:
        if output not in self._status_indexes:
            self._status_indexes[output] = StatusIndex(self._selection.out, output.folder, output.recipe)
        return self._status_indexes[output]

    def save_status_indexes(self) -> None:
        """Keep what has been found out about the files, so that the next run is quicker."""
        for status_index in self._status_indexes.values():
            status_index.index.save()


def slide_sources(plan: GridPlan, models: Models, emit: Emit) -> dict[str, SlideSource]:
    """Find the encoders and choose the tilings, and return a source for each grid."""
    # A wrong grid should not wait for a download. But the grid of a user's own code is known only once it has run.
    for selection in plan.selections.values():
        if not _has_user_code(selection):
            selection.choose_tiling(recommended_grids(selection.encoders))
    specs = dict(zip(dict.fromkeys(models.encoders), resolve(models), strict=True))
    sources = {}
    for grid, selection in plan.selections.items():
        grid_specs = [specs[name] for name in dict.fromkeys(selection.encoders)]
        if _has_user_code(selection):
            selection.choose_tiling({spec.name: (spec.mpp, spec.patch_size) for spec in grid_specs})
        sources[grid] = SlideSource(selection, grid_specs, emit)
    return sources


def _has_user_code(selection: SlideSelection) -> bool:
    return any(is_user_code(name) for name in selection.encoders)


def slide_units(sources: Mapping[str, SlideSource]) -> Sequence[UnitOfItems]:
    """Return one unit for each slide, however many grids there are."""
    units = {grid: source.units() for grid, source in sources.items()}
    if len(units) == 1:
        return next(iter(units.values()))
    by_slide = zip(*units.values(), strict=True)
    return [SlideOfGrids(dict(zip(units, grid_units, strict=True))) for grid_units in by_slide]


def _for_patches(spec: EncoderSpec[Preprocessing], clam: ClamStyle | None) -> EncoderSpec[Preprocessing]:
    steps = spec.preprocessing.for_squares()
    if clam:
        keep_aspect = clam.interpolation == "bilinear"  # the old scripts resized both sides
        steps = replace(steps, resize=clam.resize, interpolation=clam.interpolation, crop=None, keep_aspect=keep_aspect)
    return replace(spec, preprocessing=steps)
