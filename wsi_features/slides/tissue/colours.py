"""Whether a slide's colours can be a brightfield stain's. If not, it is fluorescence, or its file is misread."""

from contextlib import suppress

import numpy as np

from wsi_features.base.errors import ItemError, UnitError
from wsi_features.slides.grid import PatchGrid
from wsi_features.slides.readers.base import NotBrightfield, Slide

_GLANCE = 3  # patches
_CLOSER_LOOK = 48
_SIDE = 96
_YCBCR_AS_RGB = "it looks like YCbCr taken for RGB"
_RGB_AS_YCBCR = "it is a pure magenta, like RGB taken for YCbCr"
MISREAD = (_YCBCR_AS_RGB, _RGB_AS_YCBCR)  # no stain looks so, whereas one may be green, grey or dark


def fluorescence_error() -> UnitError:
    return NotBrightfield(
        "The slide has a dark background: it looks like fluorescence, not brightfield.",
        "Leave it out, or give it a mask to have it used all the same.",
    )


def is_dark_field(pixels: np.ndarray, least_dark: float = 0.3) -> bool:
    """Say whether (N, 3) pixels are mostly dark, and lack the glass or stain of a slide on a black canvas."""
    if not len(pixels):
        return False
    darkest = pixels.min(axis=1)
    brightest = pixels.max(axis=1)
    glass = darkest > 170
    stain = (darkest > 50) & (brightest > 120) & (brightest - darkest > 20)
    is_lit_through = (glass | stain).sum() > 0.5 * max((brightest >= 25).sum(), 20)
    return bool(np.mean(brightest < 60) > least_dark and glass.mean() < 0.02 and not is_lit_through)


def oddity(pixels: np.ndarray) -> str | None:
    """Return what is wrong with the colours of these (N, 3) pixels, in words."""
    if is_dark_field(pixels, 0.6):
        return "it is nearly black"
    pixels = pixels[pixels.max(axis=1) >= 25].astype(np.int16)
    if len(pixels) < 100:
        return None
    red, green, blue = pixels.T
    chroma = np.ptp(pixels, axis=1)
    # Cb and Cr stay near 128, so in misread YCbCr the green and blue do, and only the red shows the picture.
    off_neutral = np.maximum(abs(green - 128), abs(blue - 128))
    half_red_spread = 0.5 * red.std()
    only_red_varies = half_red_spread > 4 and max(green.std(), blue.std()) < half_red_spread
    if only_red_varies and np.median(off_neutral) < 45:
        return _YCBCR_AS_RGB
    if np.mean((red > 200) & (off_neutral < 8)) > 0.2:
        return _YCBCR_AS_RGB
    if np.mean((red > 250) & (blue > 245) & (green < 190)) > 0.1:
        return _RGB_AS_YCBCR
    green_count = np.sum(green - np.maximum(red, blue) > 20)
    coloured_count = np.sum(chroma > 20)
    if green_count > 0.6 * max(coloured_count, 0.1 * len(pixels)):
        return "it is mostly green"
    if np.percentile(chroma, 99.5) <= 2 and red.std() > 10:
        return "it is grey throughout"
    return None


def examine_colours(slide: Slide, grid: PatchGrid | None, *, allow_dark: bool) -> str | None:
    """Return the oddity in the colours of a few of the grid's patches, or else of places across the slide.

    Fluorescence raises UnitError.
    """
    if grid is None or not len(grid.coords):
        corners = np.linspace((0, 0), slide.info.levels[0][:2], _CLOSER_LOOK, endpoint=False).astype(np.int64)
        grid = PatchGrid(corners, 0, _SIDE, _SIDE, _SIDE)
        allow_dark = True
    if not oddity(_sample(slide, grid, _GLANCE)):
        return None
    pixels = _sample(slide, grid, _CLOSER_LOOK)
    if not allow_dark and is_dark_field(pixels, 0.6) and pixels.std(axis=0).max() > 2:  # flat black is only blank
        raise fluorescence_error()
    return oddity(pixels)


def _sample(slide: Slide, grid: PatchGrid, count: int) -> np.ndarray:
    """Return (N, 3) scanned pixels from the centres of `count` of the grid's patches."""
    side = min(_SIDE, grid.read_size)
    downsample = slide.info.levels[grid.level].downsample
    shares = (0.5 + np.arange(count) * 0.618) % 1  # spread, but not in step with the rows of the grid
    rows = np.unique((shares * len(grid.coords)).astype(int))
    samples = [np.empty((0, 3), np.uint8)]
    corners = grid.coords[rows] / downsample + (grid.read_size - side) // 2
    for left, top in corners.astype(int).tolist():
        with suppress(ItemError):  # the run reports it
            block = slide.read_block(grid.level, left, top, side, side)[::3, ::3]
            if block.shape[2] == 4:
                is_opaque = block[..., 3] == 255
                samples.append(block[is_opaque, :3])
            else:
                samples.append(block.reshape(-1, 3))
    return np.concatenate(samples)
