"""A job's slides as units, with their share of the recipe."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from wsi_features.base.options.extracting import ClamStyle, Models, Slides
from wsi_features.encoders.catalogue.names import is_own_code
from wsi_features.encoders.catalogue.presets import recommended_grids
from wsi_features.encoders.encoder import EncoderSpec
from wsi_features.encoders.preprocessing import Preprocessing
from wsi_features.encoders.vision.resolve import resolve
from wsi_features.engine.batches.items import EncoderOutput, UnitOfItems
from wsi_features.engine.events import Emit, Words
from wsi_features.extraction.slides.grid_plan import GridPlan
from wsi_features.extraction.slides.scales import ScaleWarnings
from wsi_features.extraction.slides.selection import SlideSelection
from wsi_features.extraction.slides.several_grids import SlideOfGrids
from wsi_features.extraction.slides.status import tiling_of
from wsi_features.extraction.slides.status_index import StatusIndex
from wsi_features.extraction.slides.unit import SlideRun, SlideUnit
from wsi_features.store.folder import EncoderFolder


class SlideSources:
    """A source for each grid."""

    def __init__(self, options: Slides, models: Models, emit: Emit) -> None:
        self._plan = GridPlan(options, models.encoders, emit)
        # A wrong grid should not wait for a download. But the grid of a user's own code is known only once it has run.
        for grid in self._plan.grids:
            if not any(map(is_own_code, grid.encoders)):
                grid.selection.choose_tiling(recommended_grids(grid.encoders))
        specs = dict(zip(dict.fromkeys(models.encoders), resolve(models), strict=True))
        self.by_grid: dict[str, SlideSource] = {}
        for name, selection, encoders in self._plan.grids:
            grid_specs = [specs[given] for given in dict.fromkeys(encoders)]
            if any(map(is_own_code, encoders)):
                selection.choose_tiling({spec.name: (spec.mpp, spec.patch_size) for spec in grid_specs})
            self.by_grid[name] = SlideSource(selection, grid_specs, emit)

    def settle(self, in_use: bool) -> None:
        for grid in self._plan.grids:
            grid.selection.settle_tiling(in_use)

    def record(self) -> None:
        self._plan.record()

    def close(self) -> None:
        for source in self.by_grid.values():
            for status_index in source.status_index.values():
                status_index.index.save()

    def units(self) -> Sequence[UnitOfItems]:
        units = {name: source.units() for name, source in self.by_grid.items()}
        if len(units) == 1:
            return next(iter(units.values()))
        return [SlideOfGrids(dict(zip(units, parts, strict=True))) for parts in zip(*units.values(), strict=True)]


class SlideSource:
    words = Words()
    location = None

    def __init__(self, selection: SlideSelection, specs: Sequence[EncoderSpec[Preprocessing]], emit: Emit) -> None:
        self._options = selection.options
        self._selection = selection
        self.encoders = [_for_patches(item, self._options.clam) for item in specs]
        self._rules = selection.rules([spec.name for spec in specs])
        self._scales = ScaleWarnings(self.encoders, emit)
        self.status_index: dict[EncoderOutput, StatusIndex] = {}

    def folder(self, encoder: str) -> EncoderFolder:
        return self._selection.out.encoder(encoder, flat=self._options.clam is not None)

    def recipe(self) -> dict[str, Any]:
        settings = self._options.patches
        tiling = self._selection.tiling
        patches = {
            "grid": tiling and tiling.settings(),
            "transparent": settings.transparent,
            "icc": "sRGB" if settings.icc else None,
            "fast_pixels": settings.fast_pixels or None,
            "half_size": settings.half_size or None,
            "stain": settings.stain,
            "custom_downsample": self._downsample if self._downsample > 1 else None,
        }
        return {"patches": patches}

    def record(self, outputs: Sequence[EncoderOutput]) -> None:
        self._rules = self._selection.record(replace(self._rules, tiling=tiling_of(outputs[0].recipe)))
        for output in outputs:
            output.folder.record_pt(wanted=not self._options.no_pt)

    def units(self) -> list[SlideUnit]:
        options = self._options
        users = [item.preprocessing for item in self.encoders]
        run = SlideRun(
            bags=self._rules,
            patches=options.patches,
            downsample=self._downsample,
            preprocessings=users,
            max_bad_patches=options.max_bad_patches,
            note_scale=self._scales.note,
            status_index=self._status_index_of,
        )
        return [SlideUnit(entry, run) for entry in self._selection.share]

    def _status_index_of(self, output: EncoderOutput) -> StatusIndex:
        if output not in self.status_index:
            self.status_index[output] = StatusIndex(self._selection.out, output.folder, output.recipe)
        return self.status_index[output]

    @property
    def _downsample(self) -> int:
        return self._options.clam.downsample if self._options.clam else 1


def _for_patches(spec: EncoderSpec[Preprocessing], clam: ClamStyle | None) -> EncoderSpec[Preprocessing]:
    steps = spec.preprocessing.for_squares()
    if clam:
        keep_aspect = clam.interpolation == "bilinear"  # the old scripts resized both sides
        steps = replace(steps, resize=clam.resize, interpolation=clam.interpolation, crop=None, keep_aspect=keep_aspect)
    return replace(spec, preprocessing=steps)
