"""Everything that OpenSlide opens. Where decoding the stored tiles ourselves gives its very pixels, we do that."""

import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import openslide

from wsi_features.base.errors import ItemError, UnitError, brief
from wsi_features.base.mosaic import Mosaic
from wsi_features.base.pixels import Colour, opaque
from wsi_features.base.remote.address import Address, Location
from wsi_features.slides.grid import Level
from wsi_features.slides.readers.base import EXPORT, Slide, mistagged, unsupported
from wsi_features.slides.readers.decoding.between_pixels import (
    Painting,
    Seam,
    Start,
    has_lone_pixel,
    interpolate,
    interpolate_roughly,
    is_nearly_whole,
)
from wsi_features.slides.readers.decoding.tile_locator import DecodingCandidate, TileLocator
from wsi_features.slides.readers.decoding.tiled_slide import TiledSlide, halved, whole_strip
from wsi_features.slides.readers.decoding.tiles import DECODING_ERRORS, CorruptTile, TiledLevel, require_side
from wsi_features.slides.readers.formats.canvas_region import Box
from wsi_features.slides.readers.formats.openslide_properties import scanned_regions, slide_info
from wsi_features.slides.readers.storage import dicom
from wsi_features.slides.readers.storage.files import slide_files
from wsi_features.slides.readers.storage.slide_file import OpenFiles

_CACHE_BYTES = 64 << 20
_SAMPLE_SIDE = 64
_SAME_COLOUR = 6  # grey levels
_LARGEST_PAINTING = 4096  # OpenSlide reads a larger region in pieces, each with a position of its own


@dataclass
class _DirectLevel:
    """A level whose tiles we decode directly, without OpenSlide."""

    tiles: TiledLevel
    painting: Painting
    inside_only: bool
    interpolates: bool | None = None  # whether our pixels between two of the level's are OpenSlide's, once we know


class OpenSlideSlide(Slide):
    """A slide that OpenSlide opens, and whose tiles we decode directly wherever we get the same pixels.

    With `fast_pixels`, we also decode where that only comes within rounding of OpenSlide's pixels.
    """

    def __init__(self, path: Location, files: OpenFiles, vendor: str, fast_pixels: bool, scenes: int = 1) -> None:
        self._path = path
        self._files = files
        self._local = files.get(path).local
        if isinstance(path, Path) and vendor == "dicom":
            links = _series_alone(path)
            if links:
                self._local = Path(self.resources.enter_context(links), path.name)
        if vendor == "mirax" and not _is_named_for_openslide(self._local):
            folder = Path(self.resources.enter_context(_folder_for_links()))
            self._local = _renamed_mirax(self._local, folder)
        # Results recorded with that option have OpenSlide's own pixels for the other formats.
        self._fast_pixels = fast_pixels and vendor in ("aperio", "generic-tiff")
        self._locator = TileLocator(path, files, vendor, self._fast_pixels)
        if isinstance(path, Address):
            self._locator.hold_headers()
        self._handle = self._open()
        self.resources.callback(lambda: self._handle.close())  # the handle may be replaced by then
        self._lock = threading.Lock()
        self._levels: dict[int, _DirectLevel | None] = {}
        sizes = self._handle.level_dimensions
        downsamples = self._handle.level_downsamples
        require_side(*sizes[0])
        levels = [Level(*size, downsample) for size, downsample in zip(sizes, downsamples, strict=True)]
        self.info = replace(slide_info(self._handle.properties, levels), scenes=scenes)

    def regions(self) -> list[Box]:
        """Return the separate scans that the slide's canvas holds, if its format has such."""
        return scanned_regions(dict(self._handle.properties))

    def recoloured(self) -> Slide | None:
        """Return a reader of our own for a DICOM slide if OpenSlide gives the wrong colours for any of its levels."""
        sizes = [level[:2] for level in self.info.levels]
        doubtful = [level for level, size in enumerate(sizes) if self._locator.has_doubtful_colours(*size)]
        if not any(self._has_other_colours(level) for level in doubtful):
            return None
        candidates_by_level = [self._locator.candidates(level, *size) for level, size in enumerate(sizes)]
        if not all(candidates_by_level):
            raise mistagged(self._path)
        levels = [TiledLevel(candidates[0].tiles) for candidates in candidates_by_level]
        slide = TiledSlide(levels, replace(self.info, recoloured=True), self)
        slide.resources.enter_context(self)
        return slide

    def _has_other_colours(self, level: int) -> bool:
        width, height, downsample = self.info.levels[level]
        for candidate in self._locator.candidates(level, width, height):
            tiles = TiledLevel(candidate.tiles)
            left, top = tiles.fullest_corner()
            size = min(_SAMPLE_SIDE, width - left), min(_SAMPLE_SIDE, height - top)
            try:
                our_mean = tiles.read(left, top, *size)[..., :3].mean(axis=(0, 1))
            except ItemError:  # it is reported when a patch needs it
                return False
            with suppress(ItemError):
                reference = self._read_region(level, round(left * downsample), round(top * downsample), *size)
                reference_mean = reference[..., :3].mean(axis=(0, 1))
                return bool(np.abs(reference_mean - our_mean).max() > _SAME_COLOUR)
        return True

    def read_patch(self, level: int, x: int, y: int, size: int) -> np.ndarray:
        downsample = self.info.levels[level].downsample
        left = x / downsample
        top = y / downsample
        # Left of or above the slide, OpenSlide has rules of its own.
        if left.is_integer() and top.is_integer() and min(x, y) >= 0:
            return self.read_block(level, int(left), int(top), size, size)
        try:
            pixels = self._between_pixels(level, left, top, size)
        except CorruptTile:
            raise
        except ItemError:
            pixels = None
        if pixels is None:
            return self._read_region(level, x, y, size, size)
        return pixels

    def read_strip(
        self, level: int, xs: Sequence[int], y: int, size: int, background: Colour | None
    ) -> np.ndarray | Mosaic | None:
        direct = self._direct_level(level)
        if not direct:
            return None
        downsample = self.info.levels[level].downsample
        lefts = [x / downsample for x in xs]
        top = y / downsample
        if top.is_integer() and all(left.is_integer() for left in lefts):
            return whole_strip(direct.tiles, [int(left) for left in lefts], int(top), size)
        if self._fast_pixels or (is_nearly_whole(top) and any(is_nearly_whole(left) for left in lefts)):
            return None
        if not self._interpolates(level, direct):
            return None
        painted = _interpolated(direct, lefts, top, size)
        if not painted:
            return None
        strip, seams = painted
        for where, pixels in seams:
            strip[where] = opaque(pixels, background)
        return strip

    def read_block(self, level: int, left: int, top: int, width: int, height: int) -> np.ndarray:
        direct = self._direct_level(level)
        if direct and (not direct.inside_only or direct.tiles.is_whole(left, top, width, height)):
            try:
                return direct.tiles.read(left, top, width, height)
            except CorruptTile:  # OpenSlide stops at a tile's last row, and so overlooks some damage
                raise
            except ItemError:
                pass
        downsample = self.info.levels[level].downsample
        return self._read_region(level, round(left * downsample), round(top * downsample), width, height)

    def expect(self, level: int, corners: np.ndarray, sizes: np.ndarray) -> None:
        direct = self._direct_level(level)
        if direct:
            is_between = (corners % 1 != 0).any(axis=1, keepdims=True)  # interpolating needs one more pixel
            direct.tiles.expect(corners.astype(np.int64), np.where(is_between, sizes + 1, sizes))

    def at_half_size(self, level: int) -> TiledSlide | None:
        direct = self._direct_level(level)
        return halved(direct.tiles, self.info, level) if direct else None

    def icc_profile(self) -> bytes | None:
        if isinstance(self._path, Address):
            self._locator.hold_headers(with_profile=True)
            self._handle = self._open()
        profile = self._handle.color_profile
        return profile.tobytes() if profile else None

    def profile_start(self) -> bytes | None:
        return self._locator.profile_start() if "openslide.icc-size" in self._handle.properties else None

    def _open(self) -> openslide.OpenSlide:
        try:
            handle = openslide.OpenSlide(self._local)
        except openslide.OpenSlideError as error:
            if "Bad direction attribute" in str(error):
                what = f"OpenSlide cannot stitch this kind of BIF, which a Ventana DP 200 writes ({brief(error)})"
                raise unsupported(self._path, what) from error
            raise UnitError(
                f"{self._path} is incomplete, or unsupported by OpenSlide: {brief(error)}.",
                f"If the scanner's viewer does not open it, copy it again. Otherwise: {EXPORT}",
            ) from error
        handle.set_cache(openslide.OpenSlideCache(_CACHE_BYTES))
        return handle

    def _read_region(self, level: int, x: int, y: int, width: int, height: int) -> np.ndarray:
        if isinstance(self._path, Address):
            across, down, scale = self.info.levels[level]
            self._locator.hold(level, (across, down), int(x / scale) - 2, int(y / scale) - 2, width + 5, height + 5)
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
        is_opaque = image.getchannel("A").getextrema() == (255, 255)
        return np.asarray(image.convert("RGB") if is_opaque else image)

    def _between_pixels(self, level: int, left: float, top: float, size: int) -> np.ndarray | None:
        """Read a patch that starts between pixels.

        None leaves it to OpenSlide, as at the edges and beside unscanned tiles.
        """
        if min(left, top) < 0:
            return None
        direct = self._direct_level(level)
        if not direct:
            return None
        if self._fast_pixels:
            width, height, _ = self.info.levels[level]
            if left >= width - size or top >= height - size:
                return None
            block = direct.tiles.read(int(left), int(top), size + 1, size + 1)
            return interpolate_roughly(block, left % 1, top % 1) if block.shape[2] == 3 else None
        if not self._interpolates(level, direct):
            return None
        if is_nearly_whole(left) and is_nearly_whole(top):
            area = round(left), round(top), size, size
            return direct.tiles.read(*area) if size <= _LARGEST_PAINTING and direct.tiles.is_whole(*area) else None
        return _one_interpolated(direct, left, top, size)

    def _direct_level(self, level: int) -> _DirectLevel | None:
        """Return the level if we can decode it directly. That is tried once, on first use."""
        with self._lock:
            if level not in self._levels:
                direct = None
                with suppress(*DECODING_ERRORS):
                    width, height, _ = self.info.levels[level]
                    for candidate in self._locator.candidates(level, width, height):
                        direct = self._verified(level, candidate)
                        if direct:
                            break
                self._files.require_sound()
                self._levels[level] = direct
            return self._levels[level]

    def _verified(self, level: int, candidate: DecodingCandidate) -> _DirectLevel | None:
        """Compare one sample with OpenSlide's pixels: from the fullest tile, if a whole-pixel position can reach it."""
        width, height, downsample = self.info.levels[level]
        direct = _DirectLevel(TiledLevel(candidate.tiles, (width, height)), candidate.painting, candidate.inside_only)
        fullest = direct.tiles.fullest_corner() if downsample.is_integer() else (0, 0)
        side = _SAMPLE_SIDE
        for x, y in (fullest, (0, 0)):
            with suppress(ItemError):
                reference = self._read_region(level, int(x * downsample), int(y * downsample), side, side)
                sample = direct.tiles.read(x, y, side, side).astype(int)
                is_alike = sample.shape == reference.shape and np.abs(sample - reference).max() <= candidate.tolerance
                return direct if is_alike else None
        return direct if candidate.is_raw else None  # libtiff trips over some raw tile sizes

    def _interpolates(self, level: int, direct: _DirectLevel) -> bool:
        with self._lock:
            if direct.interpolates is None:
                direct.interpolates = self._interpolation_matches(level, direct)
            return direct.interpolates

    def _interpolation_matches(self, level: int, direct: _DirectLevel) -> bool:
        # Other builds of cairo may round differently, so a sample across the seams of the fullest tile decides.
        tiles = TiledLevel(direct.tiles.stored, direct.tiles.extent)  # outside the expected reads
        direct = replace(direct, tiles=tiles)
        downsample = self.info.levels[level].downsample
        side = _SAMPLE_SIDE
        for corner, shift in product((tiles.fullest_corner(), (0, 0)), (-side // 2, 0, -side)):
            x, y = (max(int((start + shift) * downsample), 0) | 1 for start in corner)  # odd, to fall between pixels
            left = x / downsample
            top = y / downsample
            if is_nearly_whole(left) and is_nearly_whole(top):
                continue
            with suppress(ItemError):
                sample = _one_interpolated(direct, left, top, side)
                if sample is not None:
                    return np.array_equal(sample, self._read_region(level, x, y, side, side))
        return False


def _interpolated(
    direct: _DirectLevel, lefts: Sequence[float], top: float, size: int
) -> tuple[np.ndarray, list[Seam]] | None:
    tiles = direct.tiles
    painting = direct.painting
    starts = [Start.at(left) for left in lefts]
    upper = Start.at(top)
    pixels = [start.pixel for start in starts]
    # Inside one opaque tile, cairo takes shortcuts that we do not follow.
    fits = size <= _LARGEST_PAINTING and (painting.has_alpha or size > painting.tile_height)
    if not fits or min(lefts[0], top) < 0 or any(has_lone_pixel(left, upper, size, painting) for left in starts):
        return None
    if not tiles.is_whole(pixels[0], upper.pixel, pixels[-1] - pixels[0] + size + 1, size + 1):
        return None
    band = tiles.read_mosaic(pixels, upper.pixel, size + 1, size + 1).band()
    return interpolate(band, starts, upper, size, painting)


def _one_interpolated(direct: _DirectLevel, left: float, top: float, size: int) -> np.ndarray | None:
    painted = _interpolated(direct, [left], top, size)
    if not painted:
        return None
    strip, seams = painted
    if seams:
        strip = np.concatenate([strip, np.full_like(strip[..., :1], 255)], axis=-1)
    for where, pixels in seams:
        strip[where] = pixels
    return strip[:, 0]


def _folder_for_links() -> TemporaryDirectory[str]:
    return TemporaryDirectory(prefix="wsi-features-")


def _is_named_for_openslide(path: Path) -> bool:
    names = [file.name for file in slide_files(path)[1:]]
    return openslide.OpenSlide.detect_format(path) == "mirax" and all(name == name.capitalize() for name in names)


def _renamed_mirax(path: Path, folder: Path) -> Path:
    """Link to the files under the spelling of the scanner, since OpenSlide minds letter case and Windows does not."""
    (folder / "slide").mkdir()
    files = slide_files(path)[1:]
    links = {file.name.capitalize(): file for file in files} | {file.name: file for file in files}
    for name, file in links.items():
        with suppress(FileExistsError):  # this disk ignores case
            (folder / "slide" / name).symlink_to(Path(str(file)).absolute())
    head = folder / "slide.mrxs"
    head.touch()  # only its name is used
    return head


def _series_alone(path: Path) -> TemporaryDirectory[str] | None:
    """Make a folder of links to one series, since OpenSlide reads every header in the folder at each opening."""
    if len(dicom.series_in(path.parent)) > 1:
        with suppress(OSError):
            folder = _folder_for_links()
            for file in dicom.series_of(path):
                Path(folder.name, file.name).symlink_to(str(file.absolute()))
            return folder
    return None
