"""A bag's patches as the encoders get them, whether they are cut from the slide or stored in the bag."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np

from wsi_features.base.errors import ItemError
from wsi_features.base.options.extracting import Patches
from wsi_features.base.pixels import NEARLY, Picture, resample
from wsi_features.encoders.preprocessing import Preprocessing
from wsi_features.extraction.precut_tiles import TilePatches
from wsi_features.slides.bags.dialects import Bag
from wsi_features.slides.bags.patches import PatchSource, SlidePatches, StoredPatches
from wsi_features.slides.doubts import InDoubt, doubts_about
from wsi_features.slides.lists.entry import Entry
from wsi_features.slides.readers import open_slide
from wsi_features.slides.readers.base import Slide
from wsi_features.slides.readers.profiles import profile_name
from wsi_features.slides.readers.resolution import resolution_of
from wsi_features.slides.stain import Stain, fit_stain

# The sample to which a slide's stain is fitted.
_STAIN_PATCHES = 32
_STAIN_SIDE = 128

Opener = Callable[[Entry, Bag, Patches], Slide]


def open_for_bag(entry: Entry, bag: Bag, options: Patches) -> Slide:
    return open_slide(entry.required_slide(), options.fast_pixels, bag.scene(entry.scene))


class BagPixels:
    """Loads a bag's patches by their positions in the reading order. `downsample` is CLAM's --custom_downsample.

    `preprocessings` are those of the encoders, which decide whether pixels at half size are enough.
    """

    def __init__(
        self,
        entry: Entry,
        bag: Bag,
        options: Patches,
        downsample: int,
        preprocessings: Sequence[Preprocessing],
        opener: Opener = open_for_bag,
    ) -> None:
        self.count = len(bag.coords)
        self.warnings: list[str] = []
        self.grave_doubt: InDoubt | None = None  # it stops new features, but not a look at the patches
        self.recoloured = False
        self.microns: float | None = None  # a patch's side
        self.attributes: dict[str, Any] = {"patch_size_level0": bag.footprint}
        self._patches: PatchSource
        if entry.tiles:
            self._patches = self._from_tiles(entry.tiles.path, bag, entry.mpp)
        elif entry.bag and bag.pixels:
            self._patches = StoredPatches(entry.bag)
        else:
            self._patches = self._from_slide(entry, bag, options, opener)
        self.stain = self._fit_stain(options.stain) if options.stain else None
        height, width = self._patches.shape
        self.shape = (max(1, height // downsample), max(1, width // downsample))
        self.read_shape = self._patches.read_shape
        if options.half_size and isinstance(self._patches, SlidePatches):
            self._use_half_size(self._patches, bag, downsample, preprocessings)
        self.attributes["patch_size"] = self.shape[1]
        if self.microns:
            self.attributes["mpp"] = self.microns / self.shape[1]

    @property
    def positions(self) -> np.ndarray:
        """Return the position of each row of the bag."""
        return np.argsort(self._patches.order)

    def start_at(self, position: int) -> None:
        self._patches.expect(self._patches.order[position:])

    def load(self, position: int) -> Picture:
        return self._finished(self._patches.read(int(self._patches.order[position])))

    def load_strips(self, positions: list[int]) -> Iterator[tuple[list[int], Picture]]:
        for run, strip in self._patches.strips(self._patches.order[positions]):
            yield positions[run], self._finished(strip)

    def _use_half_size(
        self, patches: SlidePatches, bag: Bag, downsample: int, preprocessings: Sequence[Preprocessing]
    ) -> None:
        """Have the patches decoded at half size for the encoders that need no more."""
        if bag.resample or downsample > 1:  # they are brought to a size of their own first
            side = patches.shape[0] if bag.resample else self.shape[0]
            is_enough = [patches.half_side >= NEARLY * side]
        else:
            is_enough = [steps.needs_only(patches.half_side, self.shape) for steps in preprocessings]
        if any(is_enough):
            patches.decode_at_half_size(alone=all(is_enough))

    def _fit_stain(self, method: str) -> Stain:
        rows = np.unique(np.linspace(0, self.count - 1, _STAIN_PATCHES).round().astype(int))
        samples = [np.empty((0, 3), np.uint8)]
        with ExitStack() as cleanup:
            cleanup.callback(self.close)
            for row in rows.tolist():
                with suppress(ItemError):  # the run reports it
                    pixels = np.asarray(self._patches.read(row).pixels)
                    stride = max(1, len(pixels) // _STAIN_SIDE)
                    samples.append(pixels[::stride, ::stride].reshape(-1, 3))
            stain = fit_stain(method, np.concatenate(samples))
            cleanup.pop_all()
        self.attributes["stain_fit"] = stain.fit
        return stain

    def _finished(self, picture: Picture) -> Picture:
        """Normalise the stain, if that is asked for, and resize to `shape`."""
        if self.stain:
            half = None if picture.half is None else self.stain.apply(picture.half)
            picture = Picture(self.stain.apply(np.asarray(picture.pixels)), picture.shape, half)
        if picture.shape == self.shape:
            return picture
        return Picture(resample(picture.pixels, self.shape, "bicubic"), self.shape)

    def close(self) -> None:
        self._patches.close()

    def _from_tiles(self, folder: Path, bag: Bag, mpp: float | None) -> TilePatches:
        self.attributes["positions"] = bag.positions
        if mpp:
            self.microns = mpp * bag.size
            self.attributes["level0_mpp"] = self.microns / bag.footprint
        return TilePatches(folder, bag, has_scale=bool(mpp))

    def _from_slide(self, entry: Entry, bag: Bag, options: Patches, opener: Opener) -> SlidePatches:
        with ExitStack() as cleanup:
            slide = cleanup.enter_context(opener(entry, bag, options))
            levels = slide.info.levels
            grid = bag.grid(levels)
            try:
                self.warnings = list(doubts_about(entry, slide, grid))
            except InDoubt as doubt:
                self.grave_doubt = doubt
            self.recoloured = slide.info.recoloured
            patches = SlidePatches(slide, grid, options.transparent, options.icc)
            self.attributes = {
                "patch_size_level0": grid.footprint,
                "icc_applied": bool(patches.to_srgb),
                "level0_width": levels[0].width,
                "level0_height": levels[0].height,
                "scanner": slide.info.device,
            }
            with suppress(ValueError):  # a profile that is cut short stays unknown, and only --icc needs it
                self.attributes["colour_profile"] = profile_name(slide.profile_start())
            slide_mpp = resolution_of(slide.info, entry.mpp).mpp
            if slide_mpp:
                self.microns = grid.microns(levels, slide_mpp)
                self.attributes["level0_mpp"] = slide_mpp
            cleanup.pop_all()
        return patches
