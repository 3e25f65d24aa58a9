"""The stored tiles behind a level of OpenSlide's, for the formats where we can decode them ourselves."""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tifffile
from tifffile import COMPRESSION

from wsi_features.slides.readers import dicom, jpeg_2000
from wsi_features.slides.readers.between_pixels import Painting
from wsi_features.slides.readers.dicom_tiles import Instance, dicom_tiles
from wsi_features.slides.readers.ndpi_tiles import ndpi_tiles
from wsi_features.slides.readers.slide_file import SlideFile
from wsi_features.slides.readers.tiff_tiles import of_one_piece, tiff_tiles
from wsi_features.slides.readers.tile_codecs import tag_says_ycbcr
from wsi_features.slides.readers.tiles import StoredTiles

_CODECS = {
    *(COMPRESSION.NONE, COMPRESSION.JPEG, COMPRESSION.LZW, COMPRESSION.DEFLATE, COMPRESSION.ADOBE_DEFLATE),
    *(COMPRESSION.ZSTD, COMPRESSION.APERIO_JP2000_RGB, COMPRESSION.APERIO_JP2000_YCBC),
}
_NDPI_FOCAL_OFFSET = 65424


class Candidate(NamedTuple):
    """It is believed once a sample is within `tolerance` of OpenSlide's pixels."""

    tiles: StoredTiles
    painting: Painting
    tolerance: int = 0
    is_raw: bool = False


class OwnTiles:
    def __init__(self, path: Path, vendor: str, fast_pixels: bool) -> None:
        self._path = path
        self._vendor = vendor
        self._fast_pixels = fast_pixels
        self._open_files = ExitStack()

    def candidates(self, level: int, width: int, height: int) -> Iterator[Candidate]:
        """Raises all kinds of errors, since tifffile and pydicom are stricter than OpenSlide."""
        if self._vendor in ("aperio", "generic-tiff"):
            yield from self._of_tiff(level, width, height)
        elif self._vendor == "hamamatsu":
            yield from self._of_ndpi(width, height)
        elif self._vendor == "dicom":
            tiles = dicom_tiles([item for item in self._instances if item.level_size == (width, height)])
            yield Candidate(tiles, Painting(tiles.tile_width, tiles.tile_height))

    def close(self) -> None:
        self._open_files.close()

    def _open(self, path: Path) -> SlideFile:
        return self._open_files.enter_context(closing(SlideFile(path)))

    @cached_property
    def _file(self) -> SlideFile:
        return self._open(self._path)

    @cached_property
    def _pages(self) -> list[Any]:
        flags = {"is_ndpi": True} if self._vendor == "hamamatsu" else {}
        tiff = self._open_files.enter_context(tifffile.TiffFile(self._file.stream, **flags))  # type: ignore[arg-type]
        return [page for page in tiff.pages if isinstance(page, tifffile.TiffPage) and page.is_tiled]

    @cached_property
    def _instances(self) -> list[Instance]:
        return [Instance.of(self._open(path)) for path in dicom.series_of(self._path)]

    def _of_tiff(self, level: int, width: int, height: int) -> Iterator[Candidate]:
        matches = [page for page in self._pages if page.shape == (height, width, 3) and page.dtype == np.uint8]
        if len(matches) != 1 or (page := matches[0]).compression not in _CODECS:
            return
        if level and self._vendor == "aperio" and not all(all(other.databytecounts) for other in self._pages):
            return  # OpenSlide redraws the tiles above a missing one from the level below
        tiles = tiff_tiles(self._file, [page], page.compression == COMPRESSION.JPEG and tag_says_ycbcr(page))
        painting = Painting(page.tilewidth, page.tilelength)
        if page.compression != COMPRESSION.APERIO_JP2000_YCBC:
            yield Candidate(tiles, painting, is_raw=page.compression == COMPRESSION.NONE)
        elif self._fast_pixels:
            yield Candidate(tiles, painting, tolerance=1)
        else:

            def decode(data: bytes, _: int) -> np.ndarray:
                return jpeg_2000.decode_as_openslide(data, page.tilewidth * page.tilelength)

            halving = of_one_piece(jpeg_2000.halving(decode))
            yield Candidate(replace(tiles, decode=of_one_piece(decode), decode_half=halving), painting)

    def _of_ndpi(self, width: int, height: int) -> Iterator[Candidate]:
        for shrink, page in product((1, 2, 4, 8), self._pages):
            is_level = (page.imagewidth // shrink, page.imagelength // shrink) == (width, height)
            if is_level and page.jpegheader and not page.tags.valueof(_NDPI_FOCAL_OFFSET, 0):
                painting = Painting(page.tilewidth // shrink, page.tilelength // shrink, has_alpha=False)
                yield Candidate(ndpi_tiles(self._file, page, shrink), painting)
