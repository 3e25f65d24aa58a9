"""A slide's patches as they were cut for the encoders, before any encoder's own resizing."""

from contextlib import closing
from dataclasses import replace

import numpy as np
from PIL import Image

from wsi_features.base.errors import UnitError
from wsi_features.base.options.extracting import Patches
from wsi_features.base.pixels import resample
from wsi_features.extraction.bag_pixels import BagPixels
from wsi_features.extraction.precut_tiles import given_bag
from wsi_features.features.feature_sets import FeatureSet
from wsi_features.features.slide import CohortSlide
from wsi_features.slides.bags.dialects import Bag, read_bag
from wsi_features.slides.readers.storage.files import slide_fingerprint
from wsi_features.store.recipe import Recipe


def pixel_options(recipe: Recipe) -> tuple[Patches, int]:
    """Return the options that the features were made with, and CLAM's --custom_downsample."""
    settings = recipe.patches
    switches = {name: bool(settings.get(name)) for name in ("icc", "fast_pixels", "half_size")}
    options = Patches(transparent=settings["transparent"], stain=settings.get("stain"), **switches)  # type: ignore[arg-type]
    return options, settings["custom_downsample"] or 1


class PatchPictures(closing[BagPixels]):
    """The pictures of one slide's patches, by their position in the reading order."""

    def __init__(self, slide: CohortSlide) -> None:
        options = Patches()
        downsample = 1
        if slide.file and not slide.file.bag_digest:
            bag = _bag_of_another_tool(slide)
        else:
            bag = _unchanged_bag(slide)
            if isinstance(slide.patch_set, FeatureSet):
                options, downsample = pixel_options(slide.patch_set.recipe)
        self.pixels = BagPixels(slide.entry, bag, replace(options, half_size=False), downsample, [])
        self.coords: np.ndarray = bag.coords[np.argsort(self.pixels.positions)]  # by position
        super().__init__(self.pixels)

    def picture(self, position: int) -> Image.Image:
        loaded = self.pixels.load(position)
        return Image.fromarray(resample(loaded.pixels, loaded.shape, "bicubic"))


def _unchanged_bag(slide: CohortSlide) -> Bag:
    entry = slide.entry
    bag = given_bag(entry) if entry.bag else read_bag(slide.patch_set.out.bag(slide.id))
    if slide.file:
        bag_digest = slide.file.bag_digest
        slide_digest = slide.file.slide_digest
    else:
        bag_digest = bag.digest
        slide_digest = (bag.made_with or {}).get("slide")
    slide_has_changed = bool(slide_digest) and slide_digest != slide_fingerprint(entry.required_slide(), entry.scene)
    if slide_has_changed or bag_digest != bag.digest:
        raise UnitError(f"The slide or the bag of {slide.id} has changed since.", "Run it again with --redo-changed.")
    return bag


def _bag_of_another_tool(slide: CohortSlide) -> Bag:
    if slide.placed is None:
        raise UnitError("Its file does not say where its patches lie.", "Keep its coordinates beside it.")
    slide.require_fitting()
    size = slide.attributes["patch_size"]
    return Bag(
        dialect="trident", coords=slide.placed.coords, size=size, footprint=slide.placed.side, resample="bicubic"
    )
