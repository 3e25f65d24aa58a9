"""TIFFs that OpenSlide refuses or misreads: striped ones, OME-TIFF, pyramids in SubIFDs, and mistagged colours."""

from typing import Any
from xml.etree import ElementTree

import numpy as np
import tifffile
from tifffile import COMPRESSION, PHOTOMETRIC

from wsi_features.base.remote.address import Location
from wsi_features.slides.limits import CONVERT
from wsi_features.slides.readers.base import SlideInfo, chosen_plane, not_brightfield, unsupported
from wsi_features.slides.readers.decoding.channels import colour_order, narrowed
from wsi_features.slides.readers.decoding.tiff_tiles import require_within_limits, tiff_tiles
from wsi_features.slides.readers.decoding.tile_codecs import holds_ycbcr, tag_says_ycbcr
from wsi_features.slides.readers.decoding.tiled_slide import TiledSlide, levels_of
from wsi_features.slides.readers.decoding.tiles import StoredTiles, TiledLevel
from wsi_features.slides.readers.formats.scenes import Scene
from wsi_features.slides.readers.formats.stated_mpp import Stated, from_ome, from_tiff
from wsi_features.slides.readers.profiles import tiff_profile_start
from wsi_features.slides.readers.storage.slide_file import SlideFile


class TiffSlide(TiledSlide):
    def __init__(self, file: SlideFile, tiff: tifffile.TiffFile, scene: Scene, scenes: int) -> None:
        path = file.path
        page = scene.page
        self._file = file
        self._page = page
        require_within_limits(page)
        indices, plane = _one_plane(scene)
        indices = _rgb_pages(path, tiff, scene, indices)
        for index in indices:
            frame = scene.levels[0][index]
            if frame is None or frame.parent is not tiff:
                raise unsupported(path, "it keeps some of its channels in other files", "Export it as one OME-TIFF.")
        if page.compression != COMPRESSION.JPEG and page.compression not in tifffile.TIFF.DECOMPRESSORS:
            raise unsupported(path, f"it uses a compression ({page.compression}) that we cannot decode", CONVERT)
        levels, recoloured = _stored_levels(file, scene, indices)
        mpp = from_ome(scene.pixels)
        if mpp:
            stated = Stated(mpp, "OME metadata")
        else:
            stated = from_tiff(page.resolution, getattr(page.resolutionunit, "name", "").lower(), page.description)
        info = SlideInfo(
            levels=levels_of([(level.width, level.height) for level in levels]),
            vendor="ome-tiff" if tiff.is_ome else "tiff",
            scanner=str(page.tags.valueof("Model", "")),
            striped=not page.is_tiled,
            scenes=scenes,
            plane=plane,
            recoloured=recoloured,
            **stated._asdict(),
        )
        if page.dtype == "u2":
            levels = narrowed(levels)
        super().__init__([TiledLevel(level) for level in levels], info)

    def icc_profile(self) -> bytes | None:
        return self._page.iccprofile

    def profile_start(self) -> bytes | None:
        return tiff_profile_start(self._file, [self._page])


def _rgb_pages(path: Location, tiff: tifffile.TiffFile, scene: Scene, indices: list[int]) -> list[int]:
    """Return a plane's one page of RGB, or its pages of red, green and blue. Raises NotBrightfield for any other."""
    page = scene.page
    series = scene.series
    if len(indices) == 3 and page.samplesperpixel == 1 and page.dtype in ("u1", "u2") and "C" in series.axes:
        return [indices[channel] for channel in _colour_order(path, tiff, scene, indices)]
    if len(indices) == 1:
        require_rgb(path, page)
        return indices
    names = ", ".join(name for name in _channel_names(tiff, scene, indices) if name)
    if names:
        raise not_brightfield(path, f"its channels are {names}, as in fluorescence")
    raise not_brightfield(path, f"it has the axes {series.axes}, of sizes {series.shape}, in {series.dtype}")


def _stored_levels(file: SlideFile, scene: Scene, indices: list[int]) -> tuple[list[StoredTiles], bool]:
    """Describe each level's tiles, and say whether any hold other colours than their tags state."""
    levels = []
    recoloured = False
    ycbcr_by_kind: dict[object, bool] = {}
    for level in scene.levels:
        frames = [level[index] for index in indices]
        first = frames[0].keyframe
        is_jpeg = first.compression == COMPRESSION.JPEG
        kind = id(first) if is_jpeg else (first.compression, first.photometric)  # only JPEG is quick to ask
        if kind not in ycbcr_by_kind:
            ycbcr_by_kind[kind] = holds_ycbcr(frames[0])
        is_ycbcr = ycbcr_by_kind[kind]
        if is_ycbcr != (is_jpeg and tag_says_ycbcr(first)):
            recoloured = True
        levels.append(tiff_tiles(file, frames, is_ycbcr))
    return levels, recoloured


def require_rgb(path: Location, page: Any) -> None:
    is_compressed_ycbcr = page.photometric == PHOTOMETRIC.YCBCR and page.compression != COMPRESSION.NONE
    decodes_to_rgb = page.photometric == PHOTOMETRIC.RGB or is_compressed_ycbcr
    if (str(page.dtype), page.samplesperpixel) not in (("uint8", 3), ("uint8", 4), ("uint16", 3)) or not decodes_to_rgb:
        model = getattr(page.photometric, "name", page.photometric)
        raise not_brightfield(path, f"it has {page.samplesperpixel} channel(s) of {page.dtype}, stored as {model}")


def _one_plane(scene: Scene) -> tuple[list[int], str]:
    """Return which of a level's pages hold one focal plane at one time."""
    count = len(scene.levels[0])
    series = scene.series
    outer = len(series.shape) - len(scene.page.shape)
    sizes = dict(zip(series.axes[:outer], series.shape[:outer], strict=True))
    if count == 1 or np.prod(list(sizes.values())) != count:
        return list(range(count)), ""
    depth, words = chosen_plane(sizes.get("Z", 1), sizes.get("T", 1))
    chosen: Any = tuple({"Z": depth, "T": 0}.get(axis, slice(None)) for axis in sizes)
    page_numbers = np.arange(count).reshape(list(sizes.values()))
    return page_numbers[chosen].ravel().tolist(), words


def _ome_channels(scene: Scene) -> list[ElementTree.Element]:
    return [] if scene.pixels is None else scene.pixels.findall("{*}Channel")


def _channel_names(tiff: tifffile.TiffFile, scene: Scene, indices: list[int]) -> list[str]:
    if tiff.is_qpi:
        descriptions = (scene.levels[0][index].aspage().description for index in indices)
        return [ElementTree.fromstring(text).findtext("Name", "") for text in descriptions]
    if tiff.is_imagej:
        labels = list((tiff.imagej_metadata or {}).get("Labels", []))
        return [labels[index] for index in indices if index < len(labels)]
    return [channel.get("Name", "") for channel in _ome_channels(scene)]


def _colour_order(path: Location, tiff: tifffile.TiffFile, scene: Scene, indices: list[int]) -> list[int]:
    channels = _ome_channels(scene)
    colours = [int(channel.get("Color", 0)) >> 8 & 0xFFFFFF for channel in channels]
    order = colour_order(path, _channel_names(tiff, scene, indices), colours)
    if any(channel.get("Fluor") or channel.get("ContrastMethod") == "Fluorescence" for channel in channels):
        raise not_brightfield(path, "its channels are marked as fluorescence")
    return order
