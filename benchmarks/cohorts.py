"""Made-up slides that cost as much to decode as real ones, with bags as CLAM lays them."""

import math
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import cv2
import h5py
import imagecodecs
import numpy as np
import tifffile

from benchmarks.writers import aperio_ycbcr_tile, restart_stretches, write_dicom, write_ndpi

_TEXTURE_TILES = 6


@dataclass(frozen=True)
class Kind:
    codec: str
    tile: int
    mpp: float
    patch: int
    level: int = 0
    container: str = "SVS"

    def __str__(self):
        level = ", fractional level" if self.level else ""
        return f"{self.container}, {self.codec}, {self.tile} px tiles, {self.patch} px patches{level}"


JPEG_20X = Kind("RGB JPEG", 240, 0.5, 256)
JPEG_40X = Kind("YCbCr JPEG", 256, 0.25, 512)
FRACTIONAL = Kind("RGB JPEG", 240, 0.25, 256, level=1)
JPEG_2000 = Kind("JPEG 2000", 256, 0.5, 256)
JPEG_2000_40X = Kind("JPEG 2000", 256, 0.25, 512)
YCBCR_2000 = Kind("YCbCr JPEG 2000", 256, 0.5, 256)
DICOM = Kind("YCbCr JPEG", 256, 0.5, 256, container="DICOM")
SPARSE_DICOM = Kind("YCbCr JPEG", 256, 0.5, 256, container="sparse DICOM")
NDPI = Kind("4:4:4 JPEG", 2048, 0.5, 256, container="NDPI")
TINY = Kind("YCbCr JPEG", 64, 0.5, 32)
_COMPRESSION = {"RGB JPEG": 7, "YCbCr JPEG": 7, "JPEG 2000": 33005, "YCbCr JPEG 2000": 33003}


def texture(side):
    random = np.random.default_rng(0)

    def noise(cell):
        return cv2.resize(
            random.random((side // cell + 1,) * 2, np.float32), (side, side), interpolation=cv2.INTER_CUBIC
        )

    eosin = np.clip(noise(60) * 0.7 + noise(7) * 0.5 + noise(2) * 0.2 - 0.25, 0, None)
    haematoxylin = np.clip((noise(12) * (0.6 + noise(150) * 0.5) - 0.62) * 8, 0, 1) * (0.6 + noise(2) * 0.6)
    density = eosin[..., None] * (0.15, 1.0, 0.45) + haematoxylin[..., None] * (1.1, 1.2, 0.5)
    return np.clip(243 * np.exp(-density) + random.normal(0, 2, (side, side, 3)), 0, 255).astype(np.uint8)


def encode(pixels, codec):
    if codec == "YCbCr JPEG 2000":
        return aperio_ycbcr_tile(np.ascontiguousarray(pixels))
    if codec == "JPEG 2000":
        return imagecodecs.jpeg2k_encode(
            np.ascontiguousarray(pixels), 36, codecformat="j2k", reversible=False, mct=True
        )
    options = {"subsampling": "420" if codec == "YCbCr JPEG" else "444"}
    if codec == "RGB JPEG":
        options["outcolorspace"] = "rgb"
    return imagecodecs.jpeg8_encode(np.ascontiguousarray(pixels), 70, colorspace="rgb", **options)


@cache
def encoded_tiles(codec, tile):
    pixels = texture(tile * _TEXTURE_TILES)
    starts = range(0, tile * _TEXTURE_TILES, tile)
    return [[encode(pixels[y : y + tile, x : x + tile], codec) for x in starts] for y in starts]


def write_slide(folder, kind, side, number):
    if kind.container == "SVS":
        _write_svs(folder / f"s{number}.svs", kind, side, number)
    elif kind.container == "NDPI":
        width = math.ceil(side / kind.tile) * kind.tile
        height = math.ceil(side / 8) * 8
        level = (width, height, *restart_stretches(texture(kind.tile), kind.tile, 70))
        write_ndpi(folder / f"s{number}.ndpi", [level], kind.mpp)
    else:
        tiles = encoded_tiles(kind.codec, kind.tile)
        count = range(math.ceil(side / kind.tile))
        frames = {(x, y): tiles[(y + number) % _TEXTURE_TILES][x % _TEXTURE_TILES] for y in count for x in count}
        sparse = kind.container != "DICOM"
        write_dicom(folder / f"s{number}.dcm", frames, (side, side), kind.tile, kind.mpp, f"1.2.{number + 1}", sparse)


def _write_svs(path, kind, side, number):
    """Level 1 has a downsample a little over 2, as a scanner's rounding gives."""
    tiles = encoded_tiles(kind.codec, kind.tile)
    options = {"compressionargs": {"outcolorspace": "rgb"}, "subsampling": (1, 1)} if kind.codec == "RGB JPEG" else {}
    with tifffile.TiffWriter(path) as tiff:
        for width in (side, side // 2, side // 16):
            count = range(math.ceil(width / kind.tile))
            tiff.write(
                (tiles[(row + number) % _TEXTURE_TILES][column % _TEXTURE_TILES] for row in count for column in count),
                shape=(width, width, 3),
                dtype="u1",
                tile=(kind.tile, kind.tile),
                compression=_COMPRESSION[kind.codec],
                photometric="rgb",
                description=f"Aperio benchmark {number}|AppMag = {10 / kind.mpp:g}|MPP = {kind.mpp}",
                metadata=None,
                **options,
            )


def make_cohort(root: Path, kind: Kind, slides: int, patches: int) -> Path:
    """A folder with slides/, patches/ and list.csv. The bags are off the tile grid, column by column."""
    name = f"{kind.container}-{kind.codec}-{kind.tile}-{kind.patch}-{kind.level}-{slides}x{patches}"
    folder = root / re.sub("[ :]", "", name)
    if (folder / "list.csv").exists():
        return folder
    for name in ("slides", "patches"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    across = math.ceil(math.sqrt(patches))
    step = kind.patch << kind.level
    coords = [(37 + column * step, 91 + row * step) for column in range(across) for row in range(across)][:patches]
    for number in range(slides):
        write_slide(folder / "slides", kind, across * step + 129, number)
        with h5py.File(folder / "patches" / f"s{number}.h5", "w") as bag:
            bag.create_dataset("coords", data=np.array(coords), chunks=(1, 2), maxshape=(None, 2))
            bag["coords"].attrs.update(patch_size=kind.patch, patch_level=kind.level)
    (folder / "list.csv").write_text("slide_id\n" + "".join(f"s{number}\n" for number in range(slides)))
    return folder
