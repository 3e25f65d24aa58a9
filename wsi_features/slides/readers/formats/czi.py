"""Which library reads a Zeiss CZI rightly. Neither tells how the file stores its pixels, so its directory is asked."""

import struct
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import openslide

from wsi_features.slides.readers.base import Slide, not_brightfield
from wsi_features.slides.readers.formats.scanner_slide import ScannerSlide
from wsi_features.slides.readers.storage.slide_file import SlideFile

_DIRECTORY_POINTER = 84
_ENTRY = struct.Struct("<2xi22xi")  # a block's pixel type, and how many dimensions follow
_DIMENSION = struct.Struct("<4si12x")  # a letter, and where the block starts along it
_GREY_TYPES = {0, 1, 2}
_BGR24 = 3
_BGR48 = 4


def instead_of_openslide(file: SlideFile, scene: int | None) -> Slide | None:
    """Return fastslide's reading of a scene, or None where OpenSlide's is right.

    OpenSlide lays all scenes on one canvas, on which they may overlap, and keeps only the upper 8 of 16 bits.
    Other tools' bags, which come with scene 0, count on that canvas.
    """
    pixel_types, scenes = _contents(file)
    opens = _openslide_opens(file.local)
    if opens and pixel_types == {_BGR24} and (len(scenes) < 2 or scene == 0):
        return None
    slide = ScannerSlide(file.local, scene or 1)
    if pixel_types and pixel_types <= _GREY_TYPES:  # fastslide repeats one grey channel as red, green and blue
        slide.close()
        raise not_brightfield(file.path, "it has one grey channel")
    slide.info = replace(slide.info, recoloured=opens and _BGR48 in pixel_types)
    return slide


def _contents(file: SlideFile) -> tuple[set[int], set[int]]:
    """Return the pixel types and the scenes of the file's blocks."""
    pixel_types = set()
    scenes = set()
    with suppress(ValueError, struct.error):  # fastslide says what is wrong with the file
        (start,) = struct.unpack("<q", file.read(_DIRECTORY_POINTER, 8))
        size, count = struct.unpack("<16xq8xi", file.read(start, 36))
        directory = file.read(start + 32, min(size, file.size - start - 32))
        position = 128
        for _ in range(count):
            pixel_type, dimensions = _ENTRY.unpack_from(directory, position)
            pixel_types.add(pixel_type)
            position += _ENTRY.size
            for _ in range(dimensions):
                letter, index = _DIMENSION.unpack_from(directory, position)
                position += _DIMENSION.size
                if letter == b"S\0\0\0":
                    scenes.add(index)
    return pixel_types, scenes


def _openslide_opens(path: Path) -> bool:
    # Only opening it tells: it refuses JPEG XR, and any file with a T or a Z.
    with suppress(openslide.OpenSlideError), openslide.OpenSlide(path):
        return True
    return False
