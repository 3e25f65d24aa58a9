"""Finding a slide's tissue, by the rules or by a model, once for all of its grids."""

from collections.abc import Callable
from dataclasses import dataclass, field

import cv2
import numpy as np

from wsi_features.slides.readers.base import Slide
from wsi_features.slides.tissue.blocks import Blocks
from wsi_features.slides.tissue.colours import fluorescence_error, is_dark_field
from wsi_features.slides.tissue.overview import Overview, read_overview
from wsi_features.slides.tissue.regions import RasterRegion, Region
from wsi_features.slides.tissue.rules import RULES, WORKING_MPP, doubt_about, find_tissue
from wsi_features.slides.tissue.sharpness import Sharpness

_LEAST_OVERVIEW_SIDE = 1000  # so that a small slide's overlay is worth looking at
_LEAST_WORKING_SIDE = 400


@dataclass(frozen=True)
class Segmenter:
    """A model that marks tissue or artefacts.

    `mark` takes up to `batch_size` RGB pictures and their µm per pixel, and gives a mask of any size for each.

    With an `mpp`, it is shown the slide in squares at that scale; without, the whole overview at once.
    """

    mark: Callable[[list[np.ndarray], float], list[np.ndarray]]
    mpp: float | None = None
    batch_size: int = 1


@dataclass(frozen=True)
class FoundTissue:
    """Where a slide's tissue lies, and the overview in which it was looked for."""

    region: Region
    overview: Overview
    is_mask: bool = False
    doubt: str | None = None
    why_empty: str = ""
    sharpness: dict[float, Sharpness] = field(default_factory=dict)  # by downsample, once it has been measured


@dataclass(frozen=True)
class Search:
    """How to find tissue: by an edition of the rules or by a model, less what a model of artefacts marks."""

    rules: int = RULES
    tissue: Segmenter | None = None
    artefacts: Segmenter | None = None
    threads: int = 1

    def run(self, slide: Slide, slide_mpp: float, mask: Region | None = None) -> FoundTissue:
        width, height, _ = slide.info.levels[0]
        side = max(width, height)
        overview = read_overview(slide, min(WORKING_MPP / slide_mpp, side / _LEAST_OVERVIEW_SIDE))
        if mask:
            return FoundTissue(mask, overview, is_mask=True)
        require_brightfield(overview)
        working, scale = _at_working_scale(overview, slide_mpp)
        if self.tissue:
            region = self._marked(self.tissue, slide, slide_mpp, overview, None)
        else:
            region = _raster(find_tissue(working, working.scale * slide_mpp, self.rules), scale)
        tissue_area = region.coverage(np.zeros(1), 0, side)[0] * side**2  # in one square that holds the slide
        doubt = doubt_about(working, tissue_area / (width * height))
        if self.artefacts:
            region = region.without(self._marked(self.artefacts, slide, slide_mpp, overview, region))
        return FoundTissue(region, overview, doubt=doubt)

    def _marked(
        self, model: Segmenter, slide: Slide, slide_mpp: float, overview: Overview, within: Region | None
    ) -> RasterRegion:
        """Run a model over the slide: one of tissue over all of it, or one of artefacts `within` the tissue.

        What cannot be read may be tissue, and is no artefact: its patches should be listed as lost.
        """
        is_tissue = within is None
        mpp = model.mpp
        overview_scale = (overview.scale, overview.scale)
        if mpp is None:
            marked = model.mark([overview.pixels], overview.scale * slide_mpp)[0].astype(np.uint8) * 255
            marked = cv2.resize(marked, overview.scanned.shape[::-1], interpolation=cv2.INTER_LINEAR) > 127
            return _raster(np.where(overview.unreadable, is_tissue, marked & overview.scanned), overview_scale)

        def measure(squares: list[np.ndarray]) -> list[np.ndarray]:
            return [mask.astype(np.uint8) * 255 for mask in model.mark(squares, mpp)]

        (region,) = Blocks(slide, mpp / slide_mpp).rasters(
            measure,
            if_damaged=[255 if is_tissue else 0],
            cell=max(1, round(WORKING_MPP / mpp)),
            within=within or _raster(overview.scanned | overview.unreadable, overview_scale),
            threads=self.threads,
            batch_size=model.batch_size,
        )
        return region


def require_brightfield(overview: Overview) -> None:
    if is_dark_field(overview.pixels[overview.scanned][::3]):
        raise fluorescence_error()


def _raster(mask: np.ndarray, scale: tuple[float, float]) -> RasterRegion:
    return RasterRegion(mask.view(np.uint8) * 255, scale)


def _at_working_scale(overview: Overview, slide_mpp: float) -> tuple[Overview, tuple[float, float]]:
    """Shrink the overview to the working scale, and give the exact size of its pixels at level 0, in x and y."""
    height, width = overview.scanned.shape
    shrink = min(WORKING_MPP / (overview.scale * slide_mpp), max(width, height) / _LEAST_WORKING_SIDE)
    if shrink <= 1.25:
        return overview, (overview.scale, overview.scale)
    size = (max(1, round(width / shrink)), max(1, round(height / shrink)))
    pixels = cv2.resize(overview.pixels, size, interpolation=cv2.INTER_AREA)
    scanned = cv2.resize(overview.scanned.view(np.uint8), size, interpolation=cv2.INTER_AREA)
    unreadable = cv2.resize(overview.unreadable.view(np.uint8), size, interpolation=cv2.INTER_AREA)
    scale = (overview.scale * width / size[0], overview.scale * height / size[1])
    return Overview(pixels, scanned > 0, unreadable > 0, overview.scale * shrink), scale
