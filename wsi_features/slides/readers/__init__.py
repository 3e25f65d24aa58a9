"""Opening a slide with the one reader that suits its content. A reader that fails is never replaced by another."""

import logging
import re
from contextlib import ExitStack, closing, suppress
from itertools import islice
from pathlib import Path
from typing import Any

import openslide
import tifffile
from tifffile import COMPRESSION

from wsi_features.base.errors import UnitError, if_readable, parsing
from wsi_features.base.remote.address import Address, Location
from wsi_features.slides.readers.base import EXPORT, NotBrightfield, Slide, chosen_scene, mistagged, unsupported
from wsi_features.slides.readers.decoding.tiff_tiles import require_within_limits, tag_ranges
from wsi_features.slides.readers.decoding.tile_codecs import holds_ycbcr, tag_says_ycbcr
from wsi_features.slides.readers.formats import czi
from wsi_features.slides.readers.formats.canvas_region import CanvasRegion
from wsi_features.slides.readers.formats.openslide_slide import OpenSlideSlide
from wsi_features.slides.readers.formats.picture_slide import PictureSlide
from wsi_features.slides.readers.formats.plugins import PluginSlide, plugins
from wsi_features.slides.readers.formats.scanner_slide import FORMATS, ScannerSlide
from wsi_features.slides.readers.formats.scenes import Scene, scenes_of
from wsi_features.slides.readers.formats.tiff_slide import TiffSlide, require_rgb
from wsi_features.slides.readers.formats.zarr_slide import ZarrSlide
from wsi_features.slides.readers.joined_slide import JoinedSlide, has_scale_of
from wsi_features.slides.readers.storage.files import companion_folder, is_read_by_ranges, slide_files
from wsi_features.slides.readers.storage.mirror import Mirror
from wsi_features.slides.readers.storage.names import SLIDE_SUFFIXES, UNREAD_SUFFIXES, is_zarr, suffix_of
from wsi_features.slides.readers.storage.slide_file import OpenFiles, SlideFile

_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PICTURE_STARTS = (b"\x89PNG", b"\xff\xd8\xff", b"BM")
_OPENSLIDE_CODECS = {
    COMPRESSION.NONE,
    COMPRESSION.JPEG,
    COMPRESSION.OJPEG,
    COMPRESSION.LZW,
    COMPRESSION.PACKBITS,
    COMPRESSION.DEFLATE,
    COMPRESSION.ADOBE_DEFLATE,
    COMPRESSION.ZSTD,
}
_APERIO_CODECS = {*_OPENSLIDE_CODECS, COMPRESSION.APERIO_JP2000_YCBC, COMPRESSION.APERIO_JP2000_RGB}
_MOST_PAGES = 200
# How scanners describe a page that is no part of the scan. Aperio's thumbnail has a new size and no tile size.
_PREVIEW = re.compile(r"^(label|macro|thumbnail|probability)|^\d+x\d+ -> \d+x\d+ - ", re.IGNORECASE | re.MULTILINE)
_SCANNER_SUFFIXES = (".svs", ".ndpi", ".scn", ".bif", ".vms", ".vmu", ".svslide", ".avs", ".qptiff", ".dcm")

logging.getLogger("tifffile").addHandler(logging.NullHandler())  # we report a damaged file ourselves


def open_slide(path: Location, fast_pixels: bool = False, scene: int | None = None) -> Slide:
    """Open a slide.

    `scene` counts from 1. Without it, the slide joins all the brightfield scenes that have the first one's scale.
    Scene 0 is what other tools see: OpenSlide's canvas if it lays all scenes on one, else the first scene.
    """
    with ExitStack() as cleanup:
        files = cleanup.enter_context(closing(Mirror(path) if isinstance(path, Address) else OpenFiles()))
        if isinstance(path, Address) and isinstance(files, Mirror) and not is_read_by_ranges(path):
            path = files.copy_whole(slide_files(path) or [path])
        if not is_zarr(path.name):
            files.get(path)  # opened here, so that a missing or forbidden file is not reported as damaged below
        try:
            with parsing(UnitError, f"{path} is damaged or incomplete", "Copy the file again."):
                first = cleanup.enter_context(_open_scene(path, files, fast_pixels, scene))
                scenes = [first]
                last_number = first.info.scenes if scene is None else 1
                for number in range(2, last_number + 1):
                    with suppress(NotBrightfield):
                        other = cleanup.enter_context(_open_scene(path, files, fast_pixels, number))
                        if has_scale_of(other, first):
                            scenes.append(other)
        finally:
            files.require_sound()
        slide = JoinedSlide(scenes) if len(scenes) > 1 else scenes[0]
        slide.resources.enter_context(cleanup.pop_all())
        return slide


def open_for_overview(path: Location, scene: int | None = None) -> Slide:
    """Open a slide of which only a small picture is wanted. OpenSlide would open the file some 30 times for that."""
    if isinstance(path, Path) and (scene or 1) == 1:
        with ExitStack() as cleanup, if_readable():  # `open_slide` says what is wrong
            file = cleanup.enter_context(closing(SlideFile(path)))
            if _is_aperio(file):
                slide = _aperio_as_tiff(file, file.tiff)
                slide.resources.enter_context(cleanup.pop_all())
                return slide
    return open_slide(path, scene=scene)


def _open_scene(path: Location, files: OpenFiles, fast_pixels: bool, scene: int | None) -> Slide:
    number = scene or 1
    if is_zarr(path.name):
        return ZarrSlide(path, number)
    file = files.get(path)
    suffix = path.suffix.lower()
    if not file.size:
        raise UnitError(f"{path} is an empty file.", "Copy it again.")
    _require_companions(path)
    if suffix in plugins() and not suffix_of(path.name, SLIDE_SUFFIXES):
        return chosen_scene([PluginSlide(file.local, plugins()[suffix])], path, number)
    if suffix == ".mrxs":
        return _open_scan(file, files, "mirax", fast_pixels, scene)
    if suffix in FORMATS and suffix != ".czi":
        return ScannerSlide(file.local, number)
    start = file.read(0, min(file.size, 132))
    is_tiff = start.startswith(_TIFF_STARTS)
    if suffix == ".czi":
        return czi.instead_of_openslide(file, scene) or _open_scan(file, files, "zeiss", fast_pixels, scene)
    vendor = _vendor_at_address(file, start) if file.is_remote else _vendor_on_disk(file)
    if is_tiff and vendor in (None, "generic-tiff"):
        return _open_tiff(file, files, fast_pixels, number)
    if vendor == "zeiss":
        raise unsupported(path, "it is a Zeiss CZI under another extension", "Rename it to end in .czi.")
    if vendor:
        is_plain_tiff = is_tiff and vendor not in ("hamamatsu", "dicom")
        tiff_slide = _instead_of_openslide(file, vendor) if is_plain_tiff else None
        if tiff_slide:
            return chosen_scene([tiff_slide], path, number)
        return _open_scan(file, files, vendor, fast_pixels, scene)
    chosen_scene([path], path, number)  # it refuses any scene but the first
    if start.startswith(_PICTURE_STARTS):
        if suffix in _SCANNER_SUFFIXES:
            raise _no_scan(path)
        files.hold_everything()
        return PictureSlide(file.local)
    if suffix in UNREAD_SUFFIXES:
        raise unsupported(path, f"we have no reader for {suffix}", f"{EXPORT} Or install a package that adds one.")
    if start[128:] == b"DICM":
        raise unsupported(path, "it is DICOM, but no whole-slide image")
    if start.startswith((b"\x89HDF", b"PK")):
        raise unsupported(path, "it is an HDF5 or zip file, such as a bag or features", "Give the slide itself.")
    raise UnitError(f"{path} is in an unsupported format, or incomplete.", f"If it opens elsewhere: {EXPORT}")


def _open_scan(file: SlideFile, files: OpenFiles, vendor: str, fast_pixels: bool, scene: int | None) -> Slide:
    """Open a file through OpenSlide: its whole canvas, or the region that `scene` names if it has several."""
    path = file.path
    with ExitStack() as cleanup:
        slide = OpenSlideSlide(path, files, vendor, fast_pixels)
        cleanup.enter_context(slide)
        regions = slide.regions()
        chosen: Slide = slide
        if scene and len(regions) > 1:
            chosen = CanvasRegion(path, slide, chosen_scene(regions, path, scene), regions)
        elif scene:
            chosen_scene([path], path, scene)  # it refuses any scene but the first
        if vendor == "dicom":
            chosen = slide.recoloured() or slide
        cleanup.pop_all()
        return chosen


def _require_companions(path: Location) -> None:
    # The .mrxs or .vsi file itself holds only previews, which must not pass for the slide.
    folder = companion_folder(path)
    if not folder:
        return
    is_mirax = path.suffix.lower() == ".mrxs"
    needed = "slidedat.ini" if is_mirax else ".ets"
    if not any(file.name.lower().endswith(needed) for file in slide_files(path)):
        what = "Slidedat.ini and the pixel data" if is_mirax else "the .ets files"
        raise UnitError(
            f"{path.name} lacks its companion folder {folder.name}, with {what}. By itself it is only a preview.",
            "Copy that folder next to the file, under exactly that name.",
        )


def _require_plain_tiff(file: SlideFile) -> None:
    """Refuse a scanner's TIFF that OpenSlide does not know: its pages are previews, or tiles that need stitching."""
    tiff = file.tiff
    first = tiff.pages.first
    is_scanners = tiff.is_bif or tiff.is_scn or tiff.is_ndpi or not first.is_tiled
    if file.path.suffix.lower() in (".bif", ".scn", ".ndpi") and is_scanners and not tiff.is_ome:
        raise _no_scan(file.path)
    descriptions = (frame.aspage().description for frame in islice(tiff.pages, _MOST_PAGES))
    if (tiff.is_svs or tiff.is_philips or tiff.is_bif) and all(map(_PREVIEW.search, descriptions)):
        raise _no_scan(file.path)


def _no_scan(path: Location) -> UnitError:
    return UnitError(
        f"{path.name} is incomplete or unsupported: we find no scan in it, only pictures that may be previews or "
        "unstitched tiles.",
        f"If the scanner's viewer does not open it, copy it again. Otherwise: {EXPORT}",
    )


def _vendor_on_disk(file: SlideFile) -> str | None:
    return "aperio" if _is_aperio(file) else openslide.OpenSlide.detect_format(file.local)


def _is_aperio(file: SlideFile) -> bool:
    """Tell the commonest format as OpenSlide does, which would open the file once for each format that it knows."""
    with if_readable():  # OpenSlide has the last word on what tifffile cannot read
        if file.path.suffix.lower() == ".svs":
            page = file.tiff.pages.first
            return page.is_tiled and page.description.startswith("Aperio")
    return False


def _vendor_at_address(file: SlideFile, start: bytes) -> str | None:
    # OpenSlide can tell once the mirror holds the headers.
    if start[128:] == b"DICM":
        file.hold([(0, 1 << 16)])
    elif start.startswith(_TIFF_STARTS):
        for frame in islice(file.tiff.pages, _MOST_PAGES):
            file.hold(tag_ranges(frame.aspage()))
    else:
        file.hold([(0, file.size)])
    return openslide.OpenSlide.detect_format(file.local)


def _open_tiff(file: SlideFile, files: OpenFiles, fast_pixels: bool, number: int) -> Slide:
    tiff = file.tiff
    path = file.path
    if not tiff.pages:
        raise ValueError("it holds no image")
    _require_plain_tiff(file)
    page = tiff.pages.first
    # OpenSlide does not see the levels in SubIFDs, and shows one channel of an OME-TIFF as grey.
    has_sub_levels = page.is_tiled and not tiff.is_ome and page.subifds and page.subifds[0] and len(tiff.pages) == 1
    is_one_channel = page.samplesperpixel <= 1 and (tiff.is_qpi or tiff.is_imagej)
    is_plain = page.is_tiled and not (tiff.is_ome or has_sub_levels or is_one_channel)
    if is_plain:
        require_rgb(path, page)
    if is_plain and number == 1 and page.dtype == "u1" and _suits_openslide(tiff, _OPENSLIDE_CODECS):
        count = 1
        is_stack = False
        with if_readable():  # tifffile is stricter than OpenSlide
            scenes = scenes_of(tiff, largest_first=False)
            is_stack = len(scenes[0].levels[0]) > 1
            count = len(scenes)
        if not is_stack:
            return OpenSlideSlide(path, files, "generic-tiff", fast_pixels, count)
    scenes = scenes_of(tiff, largest_first=not is_plain)
    return TiffSlide(file, tiff, chosen_scene(scenes, path, number), len(scenes))


def _instead_of_openslide(file: SlideFile, vendor: str) -> Slide | None:
    """Return our own reader, for a scanner's TIFF that OpenSlide would misread. It also applies our limits."""
    try:
        tiff = file.tiff
        if _suits_openslide(tiff, _APERIO_CODECS):
            return None
        if vendor != "aperio":
            if any(map(_is_mistagged, _levels(tiff))):
                raise mistagged(file.path)
            if any(map(_is_deep_colour, _levels(tiff))):
                raise unsupported(file.path, "it has 16 bits a colour, of which OpenSlide would keep the upper 8")
            return None
    except UnitError:
        raise
    except Exception:  # noqa: BLE001  tifffile is stricter than OpenSlide
        return None
    return _aperio_as_tiff(file, tiff)


def _aperio_as_tiff(file: SlideFile, tiff: tifffile.TiffFile) -> Slide:
    scene = Scene(tiff.series[0], [[page] for page in _levels(tiff)], None)
    return TiffSlide(file, tiff, scene, 1)


def _suits_openslide(tiff: tifffile.TiffFile, codecs: set[COMPRESSION]) -> bool:
    """Say whether OpenSlide reads it rightly.

    It follows the tag for a JPEG's colours, keeps only the upper 8 of 16 bits, and aborts on a tile that it has no
    memory for.
    """
    levels = _levels(tiff)
    for page in levels:
        require_within_limits(page)
    if any(map(_is_deep_colour, levels)):
        return False
    return all(page.compression in codecs and not _is_mistagged(page) for page in levels if page.samplesperpixel >= 3)


def _is_deep_colour(page: Any) -> bool:
    return page.samplesperpixel >= 3 and page.dtype == "u2"


def _is_mistagged(page: Any) -> bool:
    return page.compression == COMPRESSION.JPEG and holds_ycbcr(page) != tag_says_ycbcr(page)


def _levels(tiff: tifffile.TiffFile) -> list[Any]:
    pages = [frame.aspage() for frame in islice(tiff.pages, _MOST_PAGES)]
    return [page for page in pages if page.is_tiled]
