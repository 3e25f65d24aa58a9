"""Opening a slide with the one reader that suits its content. A reader that fails is never replaced by another."""

import logging
from contextlib import ExitStack, closing, suppress
from itertools import islice
from pathlib import Path
from typing import Any

import openslide
import tifffile
from tifffile import COMPRESSION

from wsi_features.errors import UnitError, parsing
from wsi_features.slides.readers.base import Slide
from wsi_features.slides.readers.openslide_slide import OpenSlideSlide
from wsi_features.slides.readers.picture_slide import PictureSlide
from wsi_features.slides.readers.scenes import Scene, scenes_of
from wsi_features.slides.readers.slide_file import SlideFile
from wsi_features.slides.readers.tiff_slide import TiffSlide, require_rgb
from wsi_features.slides.readers.tiff_tiles import require_within_limits
from wsi_features.slides.readers.tile_codecs import holds_ycbcr, tag_says_ycbcr

_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PICTURE_STARTS = (b"\x89PNG", b"\xff\xd8\xff", b"BM")
_EXPORT = "Export it as a tiled RGB OME-TIFF, with the scanner's software or Bio-Formats."
_OPENSLIDE_CODECS = {
    *(COMPRESSION.NONE, COMPRESSION.JPEG, COMPRESSION.OJPEG, COMPRESSION.LZW, COMPRESSION.PACKBITS),
    *(COMPRESSION.DEFLATE, COMPRESSION.ADOBE_DEFLATE, COMPRESSION.ZSTD),
}
_APERIO_CODECS = {*_OPENSLIDE_CODECS, COMPRESSION.APERIO_JP2000_YCBC, COMPRESSION.APERIO_JP2000_RGB}
_MOST_PAGES = 200

logging.getLogger("tifffile").addHandler(logging.NullHandler())  # we report a damaged file ourselves


def open_slide(path: Path, fast_pixels: bool = False, scene: int | None = None) -> Slide:
    """`scene` counts from 1."""
    with path.open("rb") as file:
        start = file.read(4)
    if path.suffix.lower() == ".mrxs" and not (path.with_suffix("") / "Slidedat.ini").is_file():
        # The .mrxs file itself is a JPEG preview, which must not pass for the slide.
        raise UnitError(
            f"{path.name} lacks its companion folder {path.with_suffix('')}, with Slidedat.ini and the pixel data.",
            "Copy that folder next to the file.",
        )
    with parsing(UnitError, f"{path} is damaged or incomplete", "Copy the file again."):
        vendor = openslide.OpenSlide.detect_format(path)
        if start.startswith(_TIFF_STARTS) and vendor in (None, "generic-tiff"):
            return _open_tiff(path, fast_pixels, scene or 1)
        _chosen([path], path, scene or 1)
        if vendor:
            is_plain_tiff = start.startswith(_TIFF_STARTS) and vendor != "hamamatsu"
            return (is_plain_tiff and _instead_of_openslide(path, vendor)) or OpenSlideSlide(path, vendor, fast_pixels)
        if start.startswith(_PICTURE_STARTS):
            return PictureSlide(path)
    if not start:
        raise UnitError(f"{path} is an empty file.", "Copy it again.")
    raise UnitError(f"{path} is damaged, or in a format that we cannot read.", f"If it opens elsewhere: {_EXPORT}")


def _open_tiff(path: Path, fast_pixels: bool, number: int) -> Slide:
    with ExitStack() as cleanup:
        file = cleanup.enter_context(closing(SlideFile(path)))
        tiff = tifffile.TiffFile(file.stream)
        if not tiff.pages:
            raise ValueError("it holds no image")
        if path.suffix.lower() == ".vsi":  # a TIFF of previews; the slide lies in a folder beside it
            raise UnitError(f"{path.name} is an Olympus VSI slide, which we cannot read.", _EXPORT)
        page = tiff.pages.first
        # OpenSlide does not see the levels in SubIFDs, and shows one channel of an OME-TIFF as grey.
        is_plain = page.is_tiled and not (tiff.is_ome or (page.subifds and page.subifds[0] and len(tiff.pages) == 1))
        is_plain &= page.samplesperpixel > 1 or not (tiff.is_qpi or tiff.is_imagej)
        if is_plain:
            require_rgb(path, page)
        if is_plain and number == 1 and _suits_openslide(tiff, _OPENSLIDE_CODECS):
            count = 1
            with suppress(Exception):  # tifffile is stricter than OpenSlide
                count = len(scenes_of(tiff, largest_first=False))
            return OpenSlideSlide(path, "generic-tiff", fast_pixels, count)
        scenes = scenes_of(tiff, largest_first=not is_plain)
        slide = TiffSlide(file, tiff, _chosen(scenes, path, number), len(scenes))
        cleanup.pop_all()
        return slide


def _instead_of_openslide(path: Path, vendor: str) -> Slide | None:
    """Our own reader, for a scanner's TIFF that OpenSlide would misread. It also applies our limits."""
    with ExitStack() as cleanup:
        try:
            file = cleanup.enter_context(closing(SlideFile(path)))
            tiff = tifffile.TiffFile(file.stream)
            if _suits_openslide(tiff, _APERIO_CODECS) or vendor != "aperio":
                return None
        except UnitError:
            raise
        except Exception:  # noqa: BLE001  tifffile is stricter than OpenSlide
            return None
        slide = TiffSlide(file, tiff, Scene(tiff.series[0], [[page] for page in _levels(tiff)], None), 1)
        cleanup.pop_all()
        return slide


def _suits_openslide(tiff: tifffile.TiffFile, codecs: set[COMPRESSION]) -> bool:
    """It follows the tag for a JPEG's colours, and aborts on a tile that it has no memory for."""
    levels = _levels(tiff)
    for page in levels:
        require_within_limits(page)
    return all(
        page.compression in codecs
        and (page.compression != COMPRESSION.JPEG or holds_ycbcr(page) == tag_says_ycbcr(page))
        for page in levels
        if page.samplesperpixel >= 3
    )


def _levels(tiff: tifffile.TiffFile) -> list[Any]:
    return [page for page in (frame.aspage() for frame in islice(tiff.pages, _MOST_PAGES)) if page.is_tiled]


def _chosen(scenes: list[Any], path: Path, number: int) -> Any:
    if number > len(scenes):
        raise UnitError(f"{path.name} has {len(scenes)} scene(s), and no scene {number}.", "Correct its tiff_scene.")
    return scenes[number - 1]
