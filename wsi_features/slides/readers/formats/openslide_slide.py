"""Everything that OpenSlide opens. Where decoding the stored tiles ourselves gives its very pixels, we do that."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count, product, takewhile
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import openslide

from wsi_features.base.errors import ItemError, UnitError, brief
from wsi_features.base.mosaic import Mosaic
from wsi_features.base.pixels import WHITE, Colour, opaque
from wsi_features.base.remote.address import Address, Location
from wsi_features.slides.grid import Level
from wsi_features.slides.readers.base import EXPORT, Slide, SlideInfo, mistagged, unsupported
from wsi_features.slides.readers.decoding.between_pixels import (
    Painting,
    Seam,
    Start,
    has_lone_pixel,
    interpolate,
    interpolate_roughly,
    is_nearly_whole,
)
from wsi_features.slides.readers.decoding.own_tiles import Candidate, OwnTiles
from wsi_features.slides.readers.decoding.tiled_slide import TiledSlide, halved, whole_strip
from wsi_features.slides.readers.decoding.tiles import DECODING_ERRORS, CorruptTile, TiledLevel, require_side
from wsi_features.slides.readers.formats.region_slide import Box
from wsi_features.slides.readers.formats.stated_mpp import Stated, from_tiff
from wsi_features.slides.readers.storage import dicom
from wsi_features.slides.readers.storage.files import slide_files
from wsi_features.slides.readers.storage.slide_file import OpenFiles

_CACHE_BYTES = 64 << 20
_SAMPLE_SIDE = 64
_SAME_COLOUR = 6  # grey levels
_LARGEST_PAINTING = 4096  # OpenSlide reads a larger region in pieces, each with a position of its own
_SCANNER_KEYS = ("aperio.ScanScope ID", "hamamatsu.Product", "tiff.Model", "dicom.ManufacturerModelName")


@dataclass
class _OwnLevel:
    tiles: TiledLevel
    painting: Painting
    inside_only: bool
    interpolates: bool | None = None  # whether our pixels between two of the level's are OpenSlide's, once we know


class OpenSlideSlide(Slide):
    """OpenSlide opens this slide, and we decode its tiles wherever we get the same pixels.

    With `fast_pixels`, we also decode where that only comes within rounding of OpenSlide's pixels.
    """

    def __init__(self, path: Location, files: OpenFiles, vendor: str, fast_pixels: bool, scenes: int = 1) -> None:
        self._path, self._files, self._local = path, files, files.get(path).local
        if isinstance(path, Path) and vendor == "dicom" and (links := _series_alone(path)):
            self._local = Path(self.resources.enter_context(links), path.name)
        if vendor == "mirax" and not _is_named_for_openslide(self._local):
            self._local = _renamed_mirax(self._local, Path(self.resources.enter_context(_folder_for_links())))
        # Results recorded with that option have OpenSlide's own pixels for the other formats.
        self._fast_pixels = fast_pixels and vendor in ("aperio", "generic-tiff")
        self._own_tiles = OwnTiles(path, files, vendor, self._fast_pixels)
        if isinstance(path, Address):
            self._own_tiles.hold_headers()
        self._handle = self._open()
        self.resources.callback(lambda: self._handle.close())
        self._lock = threading.Lock()
        self._levels: dict[int, _OwnLevel | None] = {}
        sizes, downsamples = self._handle.level_dimensions, self._handle.level_downsamples
        require_side(*sizes[0])
        levels = [Level(*size, downsample) for size, downsample in zip(sizes, downsamples, strict=True)]
        self.info = replace(_info(self._handle.properties, levels), scenes=scenes)

    def regions(self) -> list[Box]:
        """Return the separate scans that the slide's canvas holds, if its format has such."""
        properties = dict(self._handle.properties)
        names = takewhile(lambda name: f"{name}.x" in properties, map("openslide.region[{}]".format, count()))
        sides = ([int(properties[f"{name}.{side}"]) for side in ("x", "y", "width", "height")] for name in names)
        return [(x, y, width, height) for x, y, width, height in sides]

    def recoloured(self) -> Slide | None:
        """Return a reader of our own for a DICOM slide if OpenSlide gives the wrong colours for any of its levels."""
        sizes = [level[:2] for level in self.info.levels]
        doubtful = [level for level, size in enumerate(sizes) if self._own_tiles.has_doubtful_colours(*size)]
        if not any(map(self._has_other_colours, doubtful)):
            return None
        candidates = [self._own_tiles.candidates(level, *size) for level, size in enumerate(sizes)]
        if not all(candidates):
            raise mistagged(self._path)
        levels = [TiledLevel(own[0].tiles) for own in candidates]
        slide = TiledSlide(levels, replace(self.info, recoloured=True), self)
        slide.resources.enter_context(self)
        return slide

    def _has_other_colours(self, level: int) -> bool:
        width, height, downsample = self.info.levels[level]
        for candidate in self._own_tiles.candidates(level, width, height):
            tiles = TiledLevel(candidate.tiles)
            left, top = tiles.fullest_corner()
            size = min(_SAMPLE_SIDE, width - left), min(_SAMPLE_SIDE, height - top)
            try:
                own = tiles.read(left, top, *size)[..., :3].mean(axis=(0, 1))
            except ItemError:  # it is reported when a patch needs it
                return False
            with suppress(ItemError):
                theirs = self._read_region(level, round(left * downsample), round(top * downsample), *size)
                return bool(np.abs(theirs[..., :3].mean(axis=(0, 1)) - own).max() > _SAME_COLOUR)
        return True

    def read_patch(self, level: int, x: int, y: int, size: int) -> np.ndarray:
        downsample = self.info.levels[level].downsample
        left, top = x / downsample, y / downsample
        # Left of or above the slide, OpenSlide has rules of its own.
        if left.is_integer() and top.is_integer() and min(x, y) >= 0:
            return self.read_block(level, int(left), int(top), size, size)
        try:
            if (pixels := self._between_pixels(level, left, top, size)) is not None:
                return pixels
        except CorruptTile:
            raise
        except ItemError:
            pass
        return self._read_region(level, x, y, size, size)

    def read_strip(
        self, level: int, xs: Sequence[int], y: int, size: int, background: Colour | None
    ) -> np.ndarray | Mosaic | None:
        if not (own := self._own(level)):
            return None
        downsample = self.info.levels[level].downsample
        lefts, top = [x / downsample for x in xs], y / downsample
        if top.is_integer() and all(map(float.is_integer, lefts)):
            return whole_strip(own.tiles, list(map(int, lefts)), int(top), size)
        if self._fast_pixels or (is_nearly_whole(top) and any(map(is_nearly_whole, lefts))):
            return None
        if not self._interpolates(level, own) or not (painted := _interpolated(own, lefts, top, size)):
            return None
        strip, seams = painted
        for where, pixels in seams:
            strip[where] = opaque(pixels, background)
        return strip

    def read_block(self, level: int, left: int, top: int, width: int, height: int) -> np.ndarray:
        if (own := self._own(level)) and (not own.inside_only or own.tiles.is_whole(left, top, width, height)):
            try:
                return own.tiles.read(left, top, width, height)
            except CorruptTile:  # OpenSlide stops at a tile's last row, and so overlooks some damage
                raise
            except ItemError:
                pass
        downsample = self.info.levels[level].downsample
        return self._read_region(level, round(left * downsample), round(top * downsample), width, height)

    def expect(self, level: int, corners: np.ndarray, sizes: np.ndarray) -> None:
        if own := self._own(level):
            between = (corners % 1 != 0).any(axis=1)
            own.tiles.expect(corners.astype(np.int64), sizes + between[:, None])

    def at_half_size(self, level: int) -> TiledSlide | None:
        own = self._own(level)
        return halved(own.tiles, self.info, level) if own else None

    def icc_profile(self) -> bytes | None:
        if isinstance(self._path, Address):
            self._own_tiles.hold_headers(with_profile=True)
            self._handle = self._open()
        profile = self._handle.color_profile
        return profile.tobytes() if profile else None

    def profile_start(self) -> bytes | None:
        return self._own_tiles.profile_start() if "openslide.icc-size" in self._handle.properties else None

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
            self._own_tiles.hold(level, (across, down), int(x / scale) - 2, int(y / scale) - 2, width + 5, height + 5)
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

    def _between_pixels(self, level: int, left: float, top: float, size: int) -> np.ndarray | None:
        """Read a patch between pixels, or return None to leave it to OpenSlide, as at the edges and beside unscanned
        tiles.
        """
        if min(left, top) < 0 or not (own := self._own(level)):
            return None
        if self._fast_pixels:
            width, height, _ = self.info.levels[level]
            if left < width - size and top < height - size:
                block = own.tiles.read(int(left), int(top), size + 1, size + 1)
                return interpolate_roughly(block, left % 1, top % 1) if block.shape[2] == 3 else None
            return None
        if not self._interpolates(level, own):
            return None
        if is_nearly_whole(left) and is_nearly_whole(top):
            area = round(left), round(top), size, size
            return own.tiles.read(*area) if size <= _LARGEST_PAINTING and own.tiles.is_whole(*area) else None
        return _one_interpolated(own, left, top, size)

    def _own(self, level: int) -> _OwnLevel | None:
        with self._lock:
            if level not in self._levels:
                own = None
                with suppress(*DECODING_ERRORS):
                    candidates = self._own_tiles.candidates(level, *self.info.levels[level][:2])
                    own = next(filter(None, (self._believed(level, item) for item in candidates)), None)
                self._files.require_sound()
                self._levels[level] = own
            return self._levels[level]

    def _believed(self, level: int, candidate: Candidate) -> _OwnLevel | None:
        """Hold one sample to OpenSlide's pixels: from the fullest tile, where a whole-pixel position can reach it."""
        width, height, downsample = self.info.levels[level]
        own = _OwnLevel(TiledLevel(candidate.tiles, (width, height)), candidate.painting, candidate.inside_only)
        left, top = own.tiles.fullest_corner() if downsample.is_integer() else (0, 0)
        for x, y in ((left, top), (0, 0)):
            with suppress(ItemError):
                reference = self._read_region(level, int(x * downsample), int(y * downsample), *[_SAMPLE_SIDE] * 2)
                sample = own.tiles.read(x, y, _SAMPLE_SIDE, _SAMPLE_SIDE).astype(int)
                is_alike = sample.shape == reference.shape and np.abs(sample - reference).max() <= candidate.tolerance
                return own if is_alike else None
        return own if candidate.is_raw else None  # libtiff trips over some raw tile sizes

    def _interpolates(self, level: int, own: _OwnLevel) -> bool:
        # Other builds of cairo may round differently, so a sample across the seams of the fullest tile decides.
        with self._lock:
            if own.interpolates is None:
                own.interpolates = next(self._trials(level, own), False)
            return own.interpolates

    def _trials(self, level: int, own: _OwnLevel) -> Iterator[bool]:
        own = replace(own, tiles=TiledLevel(own.tiles.stored, own.tiles.extent))  # outside the expected reads
        downsample, side = self.info.levels[level].downsample, _SAMPLE_SIDE
        for corner, shift in product((own.tiles.fullest_corner(), (0, 0)), (-side // 2, 0, -side)):
            x, y = (max(int((start + shift) * downsample), 0) | 1 for start in corner)
            left, top = x / downsample, y / downsample
            with suppress(ItemError):
                is_between = not (is_nearly_whole(left) and is_nearly_whole(top))
                if is_between and (sample := _one_interpolated(own, left, top, side)) is not None:
                    yield np.array_equal(sample, self._read_region(level, x, y, side, side))


def _interpolated(
    own: _OwnLevel, lefts: Sequence[float], top: float, size: int
) -> tuple[np.ndarray, list[Seam]] | None:
    starts, upper = list(map(Start.at, lefts)), Start.at(top)
    pixels, tiles = [start.pixel for start in starts], own.tiles
    # Inside one opaque tile, cairo takes shortcuts that we do not follow.
    fits = size <= _LARGEST_PAINTING and (own.painting.has_alpha or size > own.painting.tile_height)
    if not fits or min(lefts[0], top) < 0 or any(has_lone_pixel(left, upper, size, own.painting) for left in starts):
        return None
    if not tiles.is_whole(pixels[0], upper.pixel, pixels[-1] - pixels[0] + size + 1, size + 1):
        return None
    band = tiles.read_mosaic(pixels, upper.pixel, size + 1, size + 1).band()
    return interpolate(band, starts, upper, size, own.painting)


def _one_interpolated(own: _OwnLevel, left: float, top: float, size: int) -> np.ndarray | None:
    if not (painted := _interpolated(own, [left], top, size)):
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
    """Return a folder of links to the series, since OpenSlide reads every header in the folder each time that it opens
    one.
    """
    if len(dicom.series_in(path.parent)) > 1:
        with suppress(OSError):
            folder = _folder_for_links()
            for file in dicom.series_of(path):
                Path(folder.name, file.name).symlink_to(str(file.absolute()))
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
    across, down = (float(properties.get(f"tiff.{axis}Resolution", 0)) for axis in "XY")
    unit, description = (properties.get(f"tiff.{name}", "") for name in ("ResolutionUnit", "ImageDescription"))
    in_tiff = from_tiff((across, down), unit, description)
    # A converter that shrinks an SVS may copy its description, which is all that OpenSlide goes by.
    is_contradicted = vendor == "aperio" and in_tiff.other_mpp
    if "openslide.mpp-x" in properties and vendor != "generic-tiff" and not is_contradicted:
        x = properties["openslide.mpp-x"]
        return Stated((float(x), float(properties.get("openslide.mpp-y", x))), "scanner")
    return in_tiff
