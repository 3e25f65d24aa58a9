"""The stored tiles behind a level of OpenSlide's, for the formats where we can decode them ourselves."""

import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import tifffile
from tifffile import COMPRESSION

from wsi_features.base.errors import if_readable
from wsi_features.base.remote.address import Location
from wsi_features.slides.readers.decoding import jpeg_2000
from wsi_features.slides.readers.decoding.between_pixels import Painting
from wsi_features.slides.readers.decoding.dicom_tiles import Instance, dicom_tiles
from wsi_features.slides.readers.decoding.ndpi_tiles import ndpi_tiles
from wsi_features.slides.readers.decoding.tiff_tiles import of_one_piece, tag_ranges, tiff_tiles
from wsi_features.slides.readers.decoding.tile_codecs import tag_says_ycbcr
from wsi_features.slides.readers.decoding.tiles import StoredTiles, TiledLevel
from wsi_features.slides.readers.profiles import tiff_profile_start
from wsi_features.slides.readers.storage import dicom
from wsi_features.slides.readers.storage.slide_file import OpenFiles, Range, SlideFile

_CODECS = {
    COMPRESSION.NONE,
    COMPRESSION.JPEG,
    COMPRESSION.LZW,
    COMPRESSION.DEFLATE,
    COMPRESSION.ADOBE_DEFLATE,
    COMPRESSION.ZSTD,
    COMPRESSION.APERIO_JP2000_RGB,
    COMPRESSION.APERIO_JP2000_YCBC,
}
# TIFF tags.
_STRIP_OFFSETS = 273
_NDPI_LENS = 65421
_NDPI_FOCAL_OFFSET = 65424
_SHRINKS = (1, 2, 4, 8)
_SPARE_BYTES = 16 << 10


class DecodingCandidate(NamedTuple):
    """A way to decode a level. It is used once a sample of its tiles is within `tolerance` of OpenSlide's pixels."""

    tiles: StoredTiles
    painting: Painting
    tolerance: int = 0
    is_raw: bool = False
    inside_only: bool = False  # its edges and unscanned tiles are left to OpenSlide


class TileLocator:
    """Finds where a file that OpenSlide opens keeps its tiles, so that we can decode them or fetch them for it."""

    def __init__(self, path: Location, files: OpenFiles, vendor: str, fast_pixels: bool) -> None:
        self._path = path
        self._files = files
        self._vendor = vendor
        self._fast_pixels = fast_pixels
        self._layouts: dict[int, list[TiledLevel]] = {}
        self._lock = threading.RLock()  # the parsers share a file's position

    def candidates(self, level: int, width: int, height: int) -> list[DecodingCandidate]:
        with self._lock, if_readable():  # tifffile and pydicom are stricter than OpenSlide
            if self._vendor == "hamamatsu":
                return list(self._of_ndpi(width, height))
            if self._vendor == "dicom":
                tiles = dicom_tiles(self._instances_of_level(width, height))
                return [DecodingCandidate(tiles, Painting(tiles.tile_width, tiles.tile_height))]
            return list(self._of_tiff(level, width, height))
        return []

    def has_doubtful_colours(self, width: int, height: int) -> bool:
        """Whether the frames of that DICOM level may contradict their tag, which is all that OpenSlide goes by."""
        with self._lock, if_readable():  # pydicom is stricter than OpenSlide
            instances = self._instances_of_level(width, height)
            return any(instance.may_hold_ycbcr is not None for instance in instances)
        return False

    def profile_start(self) -> bytes | None:
        """Read the colour profile's first bytes, where OpenSlide would read it all. Raises ValueError."""
        with self._lock, if_readable():  # tifffile and pydicom are stricter than OpenSlide
            if self._vendor != "dicom":
                return tiff_profile_start(self._file, self._all_pages)
            largest = max(self._instances, key=lambda instance: instance.header.get("TotalPixelMatrixColumns", 0))
            return bytes(largest.header.OpticalPathSequence[0].ICCProfile)
        self._files.require_sound()
        raise ValueError("its colour profile cannot be found")

    def hold_headers(self, *, with_profile: bool = False) -> None:
        """Fetch all that OpenSlide reads to open a slide at an address."""
        if self._vendor == "dicom":
            for instance in self._instances:
                with suppress(ValueError):  # a series may hold more than pictures
                    instance.file.hold([(0, instance.before_pixels[1] + _SPARE_BYTES)])
            return
        pages = self._all_pages
        ranges: list[Range] = []
        for page in pages:
            ranges += tag_ranges(page, with_profile=with_profile)
        self._file.hold(ranges)
        if self._vendor == "hamamatsu":  # each JPEG's header, and the whole of the levels without restart markers
            whole = [page for page in pages if not page.is_tiled and page.tags.valueof(_NDPI_LENS, 0) > 0]
            self._file.hold([(page.tags.valueof(_STRIP_OFFSETS)[0], _SPARE_BYTES) for page in pages])
            self._file.hold([(page.dataoffsets[0], page.databytecounts[0]) for page in whole])

    def hold(self, level: int, size: tuple[int, int], left: int, top: int, width: int, height: int) -> None:
        """Fetch what OpenSlide reads for that rectangle of a slide at an address, or everything if we cannot tell."""
        with self._lock:
            if level not in self._layouts:
                self._layouts[level] = [TiledLevel(candidate.tiles) for candidate in self.candidates(level, *size)]
                page = None if self._layouts[level] else self._page_of(level, *size)
                if page:
                    self._layouts[level] = [TiledLevel(tiff_tiles(self._file, [page], is_ycbcr=False))]
        self._files.require_sound()
        for layout in self._layouts[level]:
            layout.hold(left, top, width, height)
        if not self._layouts[level] and not self._is_small_ndpi_level(*size):
            self._files.hold_everything()

    @property
    def _file(self) -> SlideFile:
        return self._files.get(self._path)

    @cached_property
    def _all_pages(self) -> list[Any]:
        is_ndpi = self._vendor == "hamamatsu"
        tiff = tifffile.TiffFile(self._file.stream(), is_ndpi=True) if is_ndpi else self._file.tiff
        return [page.aspage() for page in tiff.pages]

    @property
    def _pages(self) -> list[Any]:
        return [page for page in self._all_pages if page.is_tiled]

    @cached_property
    def _instances(self) -> list[Instance]:
        return [Instance.of(self._files.get(path)) for path in dicom.series_of(self._path)]

    def _instances_of_level(self, width: int, height: int) -> list[Instance]:
        return [instance for instance in self._instances if instance.level_size == (width, height)]

    def _is_small_ndpi_level(self, width: int, height: int) -> bool:
        """Whether it is an NDPI level without restart markers, which `hold_headers` has fetched whole."""
        if self._vendor != "hamamatsu":
            return False
        pages = [
            page
            for page, shrink in product(self._all_pages, _SHRINKS)
            if (page.imagewidth // shrink, page.imagelength // shrink) == (width, height)
        ]
        return bool(pages) and not any(page.is_tiled for page in pages)

    def _page_of(self, level: int, width: int, height: int) -> Any:
        """Return the one page whose tiles are those of the level, if there is one."""
        if self._vendor == "philips":  # its pages are padded to whole tiles, so their sizes do not tell
            return [page for page in self._pages if not page.index or page.is_reduced][level]
        if self._vendor not in ("aperio", "generic-tiff"):
            return None
        if level and self._vendor == "aperio" and not all(all(other.databytecounts) for other in self._pages):
            return None  # OpenSlide redraws the tiles above a missing one from the level below
        matches = [page for page in self._pages if (page.imagewidth, page.imagelength) == (width, height)]
        return matches[0] if len(matches) == 1 else None

    def _of_tiff(self, level: int, width: int, height: int) -> Iterator[DecodingCandidate]:
        page = self._page_of(level, width, height)
        if not page or page.shape[2:] != (3,) or page.dtype != np.uint8 or page.compression not in _CODECS:
            return
        tiles = tiff_tiles(self._file, [page], page.compression == COMPRESSION.JPEG and tag_says_ycbcr(page))
        painting = Painting(page.tilewidth, page.tilelength)
        if page.compression != COMPRESSION.APERIO_JP2000_YCBC:
            is_raw = page.compression == COMPRESSION.NONE
            yield DecodingCandidate(tiles, painting, is_raw=is_raw, inside_only=self._vendor == "philips")
        elif self._fast_pixels:
            yield DecodingCandidate(tiles, painting, tolerance=1)
        else:

            def decode(data: bytes, _: int) -> np.ndarray:
                return jpeg_2000.decode_as_openslide(data, page.tilewidth * page.tilelength)

            halving = of_one_piece(jpeg_2000.halving(decode))
            yield DecodingCandidate(replace(tiles, decode=of_one_piece(decode), decode_half=halving), painting)

    def _of_ndpi(self, width: int, height: int) -> Iterator[DecodingCandidate]:
        for shrink, page in product(_SHRINKS, self._pages):
            is_level = (page.imagewidth // shrink, page.imagelength // shrink) == (width, height)
            if is_level and page.jpegheader and not page.tags.valueof(_NDPI_FOCAL_OFFSET, 0):
                painting = Painting(page.tilewidth // shrink, page.tilelength // shrink, has_alpha=False)
                yield DecodingCandidate(ndpi_tiles(self._file, page, shrink), painting)
