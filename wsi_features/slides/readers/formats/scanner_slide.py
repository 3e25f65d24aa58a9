"""Olympus VSI, Zeiss CZI and Philips iSyntax, through fastslide."""

from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from wsi_features.base.errors import ItemError, UnitError, brief
from wsi_features.slides.grid import Level
from wsi_features.slides.readers.base import (
    EXPORT,
    RegionSlide,
    SlideInfo,
    chosen_plane,
    chosen_scene,
    needs_extra,
    not_brightfield,
)
from wsi_features.slides.readers.decoding.channels import narrowing
from wsi_features.slides.readers.decoding.tiles import require_side
from wsi_features.slides.readers.formats.scenes import NO_SCAN

FORMATS = {".vsi": "Olympus VSI", ".czi": "Zeiss CZI", ".isyntax": "Philips iSyntax", ".i2syntax": "Philips iSyntax"}
_CACHE_BYTES = 256 << 20
_SAMPLE_SIDE = 256
_UNSCANNED = 65_535  # fastslide fills gaps with it, however few bits the camera has


class ScannerSlide(RegionSlide):
    def __init__(self, path: Path, number: int) -> None:
        kind = FORMATS[path.suffix.lower()]
        try:
            from fastslide import FastSlide
        except ImportError as error:
            raise needs_extra(path, f"reading {kind}", "scanners") from error
        try:
            file = self.resources.enter_context(FastSlide.from_file_path(str(path), cache=_CACHE_BYTES))
        except (RuntimeError, ValueError) as error:
            raise UnitError(
                f"{path.name} is incomplete, or an unsupported kind of {kind}: {brief(error)}.",
                f"If the scanner's viewer does not open it, copy it again. Otherwise: {EXPORT}",
            ) from error
        self._file = file
        main = file.images.primary
        scenes = [image for image in file.images if image.index != main.index and not NO_SCAN.search(image.name)]
        is_preview = path.suffix.lower() == ".vsi" and NO_SCAN.search(main.name)
        if not is_preview:
            scenes.insert(0, main)
        if not scenes:
            self.close()
            raise UnitError(
                f"{path.name} has no scan, only the picture {main.name!r}.",
                f"Copy its folder _{path.stem}_ again, with every stack in it.",
            )
        image = chosen_scene(scenes, path, number)
        self._image = image
        require_side(*image.dimensions)
        self._focal_plane, plane = chosen_plane(image.z_count, image.t_count)
        sizes = zip(image.level_dimensions, image.level_downsamples, strict=True)
        self.info = SlideInfo(
            levels=[Level(width, height, downsample) for (width, height), downsample in sizes],
            vendor=kind.lower().replace(" ", "-"),
            scanner=str(file.properties.get("scanner_model", "")),
            mpp=tuple(image.mpp) if min(image.mpp) > 0 else None,
            mpp_source="scanner",
            scenes=len(scenes),
            plane=plane,
        )
        corner = self._region(0, 0, 0, 1, 1)
        if corner.format.name not in ("RGB", "RGBA") or corner.dtype not in ("uint8", "uint16"):
            names = ", ".join(channel["name"] for channel in image.channel_metadata)
            raise not_brightfield(path, f"its channels are {names}, as in fluorescence")
        self._narrow = narrowing(self._samples()) if corner.dtype == "uint16" else None

    def read_inside(self, level: int, left: int, top: int, width: int, height: int) -> np.ndarray:
        pixels = self._stored(level, left, top, width, height)
        return self._narrow(pixels) if self._narrow else pixels

    def icc_profile(self) -> bytes | None:
        return self._file.icc_profile

    def _region(self, level: int, left: int, top: int, width: int, height: int) -> Any:
        try:
            return self._image.read_region((left, top), level, (width, height), z=self._focal_plane)
        except (RuntimeError, ValueError) as error:
            raise ItemError(f"At ({left}, {top}) of level {level}: {brief(error)}.") from error

    def _stored(self, level: int, left: int, top: int, width: int, height: int) -> np.ndarray:
        pixels = np.array(self._region(level, left, top, width, height).to_interleaved().numpy()[..., :3])
        if pixels.shape != (height, width, 3):
            raise ItemError(f"At ({left}, {top}) of level {level}, the pixels have the wrong size.")
        return pixels

    def _samples(self) -> list[np.ndarray]:
        """Return scanned pixels from nine places, or from more if those have none."""
        width, height, _ = self.info.levels[0]
        across = min(width, _SAMPLE_SIDE)
        down = min(height, _SAMPLE_SIDE)
        samples = []
        for steps in (2, 8, 32):
            for x, y in product(range(steps + 1), repeat=2):
                pixels = self._stored(0, (width - across) * x // steps, (height - down) * y // steps, across, down)
                scanned = pixels[(pixels != _UNSCANNED).any(axis=-1)]
                if scanned.any():
                    samples.append(scanned)
            if samples:
                break
        return samples
