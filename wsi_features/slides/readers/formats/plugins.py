"""Readers that other packages add: an entry point, named after the extension, that opens a path as OpenSlide does."""

from functools import cache
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path

import numpy as np

from wsi_features.base.errors import ItemError, UnitError, brief, parsing
from wsi_features.slides.grid import Level
from wsi_features.slides.readers.base import RegionSlide, SlideInfo
from wsi_features.slides.readers.decoding.tiles import require_side


@cache
def plugins() -> dict[str, EntryPoint]:
    """Find the installed readers, by extension. None is imported until a file needs it."""
    return {"." + plugin.name.lower().lstrip("."): plugin for plugin in entry_points(group="wsi_features.readers")}


class PluginSlide(RegionSlide):
    def __init__(self, path: Path, plugin: EntryPoint) -> None:
        with parsing(UnitError, f"The reader {plugin.value} cannot open {path.name}", "See that package's manual."):
            handle = plugin.load()(str(path))
            self._handle = handle
            self.resources.callback(handle.close)
            sizes = zip(handle.level_dimensions, handle.level_downsamples, strict=True)
            levels = [Level(int(width), int(height), float(scale)) for (width, height), scale in sizes]
            across = float(handle.properties.get("openslide.mpp-x") or 0)
            down = float(handle.properties.get("openslide.mpp-y") or across)
        require_side(*levels[0][:2])
        self.info = SlideInfo(levels, plugin.name, mpp=(across, down) if across else None, mpp_source="scanner")

    def read_inside(self, level: int, left: int, top: int, width: int, height: int) -> np.ndarray:
        scale = self.info.levels[level].downsample
        corner = round(left * scale), round(top * scale)
        try:
            pixels = np.asarray(self._handle.read_region(corner, level, (width, height)))
        except Exception as error:
            if isinstance(error, OSError) and error.errno:
                raise
            raise ItemError(f"At {corner}: {brief(error)}.") from error
        if pixels.dtype != np.uint8 or pixels.shape not in ((height, width, 3), (height, width, 4)):
            raise UnitError(f"Its reader gives {pixels.dtype} {pixels.shape}, not RGB or RGBA.", "Tell its authors.")
        return pixels
