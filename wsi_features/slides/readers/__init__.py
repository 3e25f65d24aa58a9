"""Opening a slide with the one reader that suits its content. A reader that fails is never replaced by another."""

import logging
import struct
from contextlib import ExitStack
from pathlib import Path
from xml.etree.ElementTree import ParseError

import openslide
import tifffile
from PIL import UnidentifiedImageError

from wsi_features.errors import UnitError, brief
from wsi_features.slides.readers.base import Slide
from wsi_features.slides.readers.openslide_slide import OpenSlideSlide
from wsi_features.slides.readers.picture_slide import PictureSlide
from wsi_features.slides.readers.tiff_slide import TiffSlide, require_rgb

_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PICTURE_STARTS = (b"\x89PNG", b"\xff\xd8\xff", b"BM")
_EXPORT = "Export it as a tiled RGB OME-TIFF, with the scanner's software or Bio-Formats."

logging.getLogger("tifffile").addHandler(logging.NullHandler())  # we report a damaged file ourselves


def open_slide(path: Path, fast_pixels: bool = False) -> Slide:
    with path.open("rb") as file:
        start = file.read(4)
    if path.suffix.lower() == ".mrxs" and not (path.with_suffix("") / "Slidedat.ini").is_file():
        # The .mrxs file itself is a JPEG preview, which must not pass for the slide.
        raise UnitError(
            f"{path.name} lacks its companion folder {path.with_suffix('')}, with Slidedat.ini and the pixel data.",
            "Copy that folder next to the file.",
        )
    vendor = openslide.OpenSlide.detect_format(path)
    try:
        if start.startswith(_TIFF_STARTS) and vendor in (None, "generic-tiff"):
            return _open_tiff(path, fast_pixels)
        if vendor:
            return OpenSlideSlide(path, fast_pixels)
        if start.startswith(_PICTURE_STARTS):
            return PictureSlide(path)
    except (ValueError, IndexError, KeyError, struct.error, ParseError, UnidentifiedImageError) as error:
        raise UnitError(f"{path} is damaged or incomplete: {brief(error)}.", "Copy the file again.") from error
    if not start:
        raise UnitError(f"{path} is an empty file.", "Copy it again.")
    raise UnitError(f"{path} is damaged, or in a format that we cannot read.", f"If it opens elsewhere: {_EXPORT}")


def _open_tiff(path: Path, fast_pixels: bool) -> Slide:
    with ExitStack() as cleanup:
        tiff = cleanup.enter_context(tifffile.TiffFile(path))
        if not tiff.pages:
            raise ValueError("it holds no image")
        if path.suffix.lower() == ".vsi":  # a TIFF of previews; the slide lies in a folder beside it
            raise UnitError(f"{path.name} is an Olympus VSI slide, which we cannot read.", _EXPORT)
        page = tiff.pages.first
        # OpenSlide does not see the levels in SubIFDs, and shows one channel of an OME-TIFF as grey.
        if page.is_tiled and not (tiff.is_ome or (page.subifds and page.subifds[0] and len(tiff.pages) == 1)):
            require_rgb(path, page)
            return OpenSlideSlide(path, fast_pixels)
        slide = TiffSlide(path, tiff)
        cleanup.pop_all()
        return slide
