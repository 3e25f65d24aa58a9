"""Everything that OpenSlide opens. Where decoding the stored tiles ourselves gives its very pixels, we do that."""

import threading
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import numpy as np
import openslide
import tifffile
from tifffile import COMPRESSION

from wsi_features.errors import ItemError, UnitError, brief
from wsi_features.pixels import WHITE
from wsi_features.slides.grid import Level
from wsi_features.slides.readers import dicom
from wsi_features.slides.readers.base import Slide, SlideInfo
from wsi_features.slides.readers.stated_mpp import Stated, from_tiff
from wsi_features.slides.readers.tile_codecs import tag_says_ycbcr
from wsi_features.slides.readers.tiles import CorruptTile, TiledLevel, require_side

_CACHE_BYTES = 64 << 20
# Not APERIO_JP2000_YCBC, where imagecodecs rounds the colour conversion differently.
_EXACT_CODECS = {
    COMPRESSION.NONE,
    COMPRESSION.JPEG,
    COMPRESSION.LZW,
    COMPRESSION.DEFLATE,
    COMPRESSION.ADOBE_DEFLATE,
    COMPRESSION.ZSTD,
    COMPRESSION.APERIO_JP2000_RGB,
}
_SCANNER_KEYS = ("aperio.ScanScope ID", "hamamatsu.Product", "tiff.Model", "dicom.ManufacturerModelName")


class OpenSlideSlide(Slide):
    """With `fast_pixels`, we also decode where that only comes within rounding of OpenSlide's pixels."""

    def __init__(self, path: Path, vendor: str, fast_pixels: bool = False, scenes: int = 1) -> None:
        self._path = path
        self._links = _series_alone(path) if vendor == "dicom" else None
        self._fast_pixels = fast_pixels
        self._handle = self._open()
        self._lock = threading.Lock()
        self._tiff: tifffile.TiffFile | None = None
        self._tiled: dict[int, TiledLevel | None] = {}
        sizes, downsamples = self._handle.level_dimensions, self._handle.level_downsamples
        require_side(*sizes[0])
        levels = [Level(*size, downsample) for size, downsample in zip(sizes, downsamples, strict=True)]
        self.info = replace(_info(self._handle.properties, levels), scenes=scenes)

    def read_patch(self, level: int, x: int, y: int, size: int) -> np.ndarray:
        downsample = self.info.levels[level].downsample
        left, top = x / downsample, y / downsample
        # Between pixels OpenSlide interpolates, and left of or above the slide it has rules of its own.
        if left.is_integer() and top.is_integer() and min(x, y) >= 0:
            return self.read_block(level, int(left), int(top), size, size)
        width, height, _ = self.info.levels[level]
        if self._fast_pixels and 0 <= left < width - size and 0 <= top < height - size and self._tiles(level):
            block = self.read_block(level, int(left), int(top), size + 1, size + 1)
            if block.shape[2] == 3:
                return _shifted(block, left % 1, top % 1)
        return self._read_region(level, x, y, size, size)

    def read_block(self, level: int, left: int, top: int, width: int, height: int) -> np.ndarray:
        if tiled := self._tiles(level):
            try:
                return tiled.read(left, top, width, height)
            except CorruptTile:  # OpenSlide stops at a tile's last row, and so overlooks some damage
                raise
            except ItemError:
                pass
        downsample = self.info.levels[level].downsample
        return self._read_region(level, round(left * downsample), round(top * downsample), width, height)

    def expect(self, level: int, corners: np.ndarray, width: int, height: int) -> None:
        if tiled := self._tiles(level):
            between = (corners % 1 != 0).any(axis=1)
            ours = ~between | self._fast_pixels
            tiled.expect(corners[ours].astype(np.int64), np.array([width, height]) + between[ours, None])

    def icc_profile(self) -> bytes | None:
        profile = self._handle.color_profile
        return profile.tobytes() if profile else None

    def close(self) -> None:
        self._handle.close()
        if self._tiff:
            self._tiff.close()
        if self._links:
            self._links.cleanup()

    def _open(self) -> openslide.OpenSlide:
        try:
            handle = openslide.OpenSlide(Path(self._links.name, self._path.name) if self._links else self._path)
        except openslide.OpenSlideError as error:
            raise UnitError(
                f"OpenSlide cannot open {self._path}: {brief(error)}.",
                "If the file is damaged or incomplete, copy it again; otherwise export it as RGB OME-TIFF.",
            ) from error
        handle.set_cache(openslide.OpenSlideCache(_CACHE_BYTES))
        return handle

    def _read_region(self, level: int, x: int, y: int, width: int, height: int) -> np.ndarray:
        try:
            image = self._handle.read_region((x, y), level, (width, height))
        except openslide.OpenSlideError:
            # One bad tile spoils a handle for all threads, so only a private one tells whose tile it was.
            private = self._open()
            try:
                image = private.read_region((x, y), level, (width, height))
            except openslide.OpenSlideError as error:
                self._handle = self._open()
                raise ItemError(f"At ({x}, {y}): {brief(error)}.") from error
            self._handle = private
        return np.asarray(image.convert("RGB") if image.getchannel("A").getextrema() == (255, 255) else image)

    def _tiles(self, level: int) -> TiledLevel | None:
        with self._lock:
            if level not in self._tiled:
                self._tiled[level] = None
                if self.info.vendor in ("aperio", "generic-tiff"):
                    with suppress(Exception):  # tifffile is stricter than OpenSlide
                        self._tiled[level] = self._own_tiles(level)
            return self._tiled[level]

    def _own_tiles(self, level: int) -> TiledLevel | None:
        self._tiff = self._tiff or tifffile.TiffFile(self._path)
        pages = [page for page in self._tiff.pages if isinstance(page, tifffile.TiffPage) and page.is_tiled]
        width, height, downsample = self.info.levels[level]
        matches = [page for page in pages if page.shape == (height, width, 3) and page.dtype == np.uint8]
        if len(matches) != 1:
            return None
        page = matches[0]
        tolerance = int(self._fast_pixels and page.compression == COMPRESSION.APERIO_JP2000_YCBC)
        if not tolerance and page.compression not in _EXACT_CODECS:
            return None
        if level and self.info.vendor == "aperio" and not all(all(other.databytecounts) for other in pages):
            return None  # OpenSlide redraws the tiles above a missing one from the level below
        tiled = TiledLevel([page], page.compression == COMPRESSION.JPEG and tag_says_ycbcr(page))
        # Hold one sample to OpenSlide's pixels: from the fullest tile, where a whole-pixel position can reach it.
        row, column = divmod(int(np.argmax(page.databytecounts)), -(-width // page.tilewidth))
        left, top = (column * page.tilewidth, row * page.tilelength) if downsample.is_integer() else (0, 0)
        for x, y in ((left, top), (0, 0)):
            with suppress(ItemError):
                reference = self._read_region(level, int(x * downsample), int(y * downsample), 64, 64)
                sample = tiled.read(x, y, 64, 64).astype(int)
                return (
                    tiled if sample.shape == reference.shape and np.abs(sample - reference).max() <= tolerance else None
                )
        return tiled if page.compression == COMPRESSION.NONE else None  # libtiff trips over some raw tile sizes


def _shifted(block: np.ndarray, right: float, down: float) -> np.ndarray:
    """Bilinear, and rounded as cairo rounds for OpenSlide. It differs along the seams of tiles."""
    weights = np.outer([1 - down, down], [1 - right, right]).astype(np.float32) * 256 / 255
    return cv2.filter2D(block, -1, weights, anchor=(0, 0), delta=-0.4999)[:-1, :-1]


def _series_alone(path: Path) -> TemporaryDirectory[str] | None:
    """A folder of links to the series, since OpenSlide reads every header in the folder each time that it opens one."""
    if len(dicom.series_in(path.parent)) > 1:
        with suppress(OSError):
            folder = TemporaryDirectory(prefix="wsi-features-")
            for file in dicom.series_of(path):
                Path(folder.name, file.name).symlink_to(file.absolute())
            return folder
    return None


def _info(properties: Mapping[str, str], levels: list[Level]) -> SlideInfo:
    vendor = properties[openslide.PROPERTY_NAME_VENDOR]
    colour = bytes.fromhex(properties.get(openslide.PROPERTY_NAME_BACKGROUND_COLOR, "")) or WHITE
    whole = (0, 0, levels[0].width, levels[0].height)
    x, y, width, height = (
        int(properties.get(f"openslide.bounds-{name}", value))
        for name, value in zip(("x", "y", "width", "height"), whole, strict=True)
    )
    return SlideInfo(
        levels=levels,
        vendor=vendor,
        scanner=next((properties[key] for key in _SCANNER_KEYS if key in properties), ""),
        background=(colour[0], colour[1], colour[2]),
        bounds=None if (x, y, width, height) == whole else (x, y, width, height),
        **_stated_mpp(properties, vendor)._asdict(),
    )


def _stated_mpp(properties: Mapping[str, str], vendor: str) -> Stated:
    if "openslide.mpp-x" in properties and vendor != "generic-tiff":
        x = properties["openslide.mpp-x"]
        return Stated((float(x), float(properties.get("openslide.mpp-y", x))), "scanner")
    across, down = (float(properties.get(f"tiff.{axis}Resolution", 0)) for axis in "XY")
    unit, description = (properties.get(f"tiff.{name}", "") for name in ("ResolutionUnit", "ImageDescription"))
    return from_tiff((across, down), unit, description)
