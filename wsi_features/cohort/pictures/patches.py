"""A slide's patches as they were cut for the encoders, before any encoder's own resizing."""

from contextlib import closing
from dataclasses import replace

import numpy as np
from PIL import Image

from wsi_features.cohort.stored import Cohort
from wsi_features.errors import UnitError
from wsi_features.options import Patches
from wsi_features.pixels import resample
from wsi_features.slides.bags.dialects import read_bag
from wsi_features.slides.readers.files import slide_fingerprint
from wsi_features.sources.slides.bag_pixels import BagPixels
from wsi_features.store.feature_files import Header
from wsi_features.store.recipe import Recipe


def pixel_options(recipe: Recipe) -> tuple[Patches, int]:
    """Those that the features were made with, and CLAM's --custom_downsample."""
    settings = recipe.patches
    switches = {name: bool(settings.get(name)) for name in ("icc", "fast_pixels", "half_size")}
    options = Patches(transparent=settings["transparent"], stain=settings.get("stain"), **switches)  # type: ignore[arg-type]
    return options, settings["custom_downsample"] or 1


class PatchPictures(closing[BagPixels]):
    """`header` is that of the slide's features, if it has any."""

    def __init__(self, cohort: Cohort, slide_id: str, header: Header | None) -> None:
        entry = cohort.entry(slide_id)
        bag = read_bag(entry.bag or cohort.out.bag(slide_id))
        source = header.source if header else {"bag": bag.digest, "slide": (bag.made_with or {}).get("slide")}
        slide = source.get("slide") and slide_fingerprint(entry.required_slide(), entry.scene)
        if (bag.digest, slide) != (source["bag"], source.get("slide")):
            raise UnitError(
                f"The slide or the bag of {slide_id} has changed since.", "Run it again with --redo-changed."
            )
        options, downsample = pixel_options(header.recipe) if header and header.recipe else (Patches(), 1)
        self.pixels = BagPixels(entry, bag, replace(options, half_size=False), downsample, [])
        self.coords: np.ndarray = bag.coords[np.argsort(self.pixels.positions)]  # by position
        super().__init__(self.pixels)

    def picture(self, position: int) -> Image.Image:
        loaded = self.pixels.load(position)
        return Image.fromarray(resample(loaded.pixels, loaded.shape, "bicubic"))
