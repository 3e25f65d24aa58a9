"""TIFFs that OpenSlide refuses or misreads: striped ones, OME-TIFF, pyramids in SubIFDs, and mistagged colours."""

import re
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import tifffile
from tifffile import COMPRESSION, PHOTOMETRIC

from wsi_features.errors import UnitError
from wsi_features.slides.grid import Level
from wsi_features.slides.limits import CONVERT
from wsi_features.slides.readers.base import SlideInfo, not_brightfield
from wsi_features.slides.readers.scenes import Scene
from wsi_features.slides.readers.slide_file import SlideFile
from wsi_features.slides.readers.stated_mpp import Stated, from_ome, from_tiff
from wsi_features.slides.readers.tiff_tiles import require_within_limits, tiff_tiles
from wsi_features.slides.readers.tile_codecs import holds_ycbcr, tag_says_ycbcr
from wsi_features.slides.readers.tiled_slide import TiledSlide
from wsi_features.slides.readers.tiles import TiledLevel

_OME_COLOURS = {0xFF0000: "r", 0x00FF00: "g", 0x0000FF: "b"}
_COLOUR_NAMES = {"r": "r", "red": "r", "g": "g", "green": "g", "b": "b", "blue": "b"}
_UNINFORMATIVE_NAME = re.compile(r"((channel|ch|c)?[\s:_\d-]*|.*(bright\s*field|rgb|bf).*)", re.IGNORECASE)


class TiffSlide(TiledSlide):
    """Takes over the open file."""

    def __init__(self, file: SlideFile, tiff: tifffile.TiffFile, scene: Scene, scenes: int) -> None:
        self._file, path = file, file.path
        self._page = page = scene.page
        series, pages = scene.series, scene.levels[0]
        require_within_limits(page)
        if len(pages) == 3 and page.samplesperpixel == 1 and page.dtype == np.uint8 and "C" in series.axes:
            order = _colour_order(path, tiff, scene)
        elif len(pages) == 1:
            require_rgb(path, page)
            order = [0]
        else:
            raise not_brightfield(path, f"it has the axes {series.axes}, of sizes {series.shape}, in {series.dtype}")
        if any(frame is None or frame.parent is not tiff for frame in pages):
            raise UnitError(f"{path.name} keeps some of its channels in other files.", "Export it as one OME-TIFF.")
        if page.compression != COMPRESSION.JPEG and page.compression not in tifffile.TIFF.DECOMPRESSORS:
            raise UnitError(f"{path.name} uses a compression ({page.compression}) that we cannot decode.", CONVERT)
        levels, recoloured = [], False
        verdicts: dict[object, bool] = {}
        for level in scene.levels:
            first = level[0].keyframe
            is_jpeg = first.compression == COMPRESSION.JPEG
            kind = id(first) if is_jpeg else (first.compression, first.photometric)  # only JPEG is quick to ask
            is_ycbcr = verdicts[kind] = verdicts[kind] if kind in verdicts else holds_ycbcr(level[0])
            recoloured |= is_ycbcr != (is_jpeg and tag_says_ycbcr(first))
            levels.append(TiledLevel(tiff_tiles(file, [level[index] for index in order], is_ycbcr)))
        sizes = [(level[0].keyframe.imagewidth, level[0].keyframe.imagelength) for level in scene.levels]
        if mpp := from_ome(scene.pixels):
            stated = Stated(mpp, "OME metadata")
        else:
            stated = from_tiff(page.resolution, getattr(page.resolutionunit, "name", "").lower(), page.description)
        info = SlideInfo(
            levels=[Level(w, h, (sizes[0][0] / w + sizes[0][1] / h) / 2) for w, h in sizes],
            vendor="ome-tiff" if tiff.is_ome else "tiff",
            scanner=str(page.tags.valueof("Model", "")),
            striped=not page.is_tiled,
            scenes=scenes,
            recoloured=recoloured,
            **stated._asdict(),
        )
        super().__init__(levels, info)

    def icc_profile(self) -> bytes | None:
        return self._page.iccprofile

    def close(self) -> None:
        self._file.close()


def require_rgb(path: Path, page: Any) -> None:
    decodes_to_rgb = page.photometric == PHOTOMETRIC.RGB or (
        page.photometric == PHOTOMETRIC.YCBCR and page.compression != COMPRESSION.NONE
    )
    if page.dtype != np.uint8 or page.samplesperpixel not in (3, 4) or not decodes_to_rgb:
        model = getattr(page.photometric, "name", page.photometric)
        raise not_brightfield(path, f"it has {page.samplesperpixel} channel(s) of {page.dtype}, stored as {model}")


def _colour_order(path: Path, tiff: tifffile.TiffFile, scene: Scene) -> list[int]:
    """Which of three channels is red, green and blue. Other names, such as DAPI, mean that they are no colours."""
    channels = [] if scene.pixels is None else scene.pixels.findall("{*}Channel")
    names = [channel.get("Name", "") for channel in channels]
    if tiff.is_qpi:
        names = [ElementTree.fromstring(page.aspage().description).findtext("Name", "") for page in scene.levels[0]]
    elif tiff.is_imagej:
        names = list((tiff.imagej_metadata or {}).get("Labels", []))
    by_name = [_COLOUR_NAMES.get(name.strip().lower(), "") for name in names]
    if not all(by_name) and not all(map(_UNINFORMATIVE_NAME.fullmatch, names)):
        raise not_brightfield(path, f"its channels are {', '.join(names)}, as in fluorescence")
    if any(channel.get("Fluor") or channel.get("ContrastMethod") == "Fluorescence" for channel in channels):
        raise not_brightfield(path, "its channels are marked as fluorescence")
    by_colour = [_OME_COLOURS.get(int(channel.get("Color", 0)) >> 8 & 0xFFFFFF, "") for channel in channels]
    for letters in (by_name, by_colour):
        if sorted(letters) == ["b", "g", "r"]:
            return [letters.index(letter) for letter in "rgb"]
    return [0, 1, 2]
