"""What slides, loose images and encoders all do with pixels."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from wsi_features.base.mosaic import Mosaic

WHITE = (255, 255, 255)
NEARLY = 0.95  # a picture with this share of the pixels asked for, a side, has enough
MAX_PIXELS_AT_ONCE = 150_000_000  # a PNG, a JPEG or one compressed TIFF strip is decoded whole
Shape = tuple[int, int]  # height, width
Colour = tuple[int, int, int]


class Picture(NamedTuple):
    """RGB pixels as they were read, and the shape they stand for, so that they are resampled only once.

    They may be a strip: several patches side by side, as (height, N, width, 3). A strip may be a Mosaic, which
    `np.asarray` cuts out.
    """

    pixels: np.ndarray | Mosaic
    shape: Shape
    half: np.ndarray | None = None  # the same at half size, for those encoders that need no more


def shape_of(pixels: np.ndarray) -> Shape:
    """Return the height and width of a picture, or of each patch of a strip."""
    return pixels.shape[0], pixels.shape[-2]


def stack(items: Sequence[np.ndarray], batch: np.ndarray) -> None:
    """Fill the batch. Pictures take one call, where NumPy would hand the GIL over for each."""
    if batch.ndim == 4 and batch.dtype == np.uint8 and all(item.shape == batch.shape[1:] for item in items):
        import cv2

        cv2.vconcat(items, batch.reshape(-1, *batch.shape[2:]))
    else:
        np.stack(items, out=batch)


def resample(pixels: np.ndarray | Mosaic, shape: Shape, interpolation: str) -> np.ndarray:
    """Resize with antialiasing, within a level or two of Pillow's resize and at three times its speed."""
    pixels = np.asarray(pixels)
    if shape_of(pixels) == shape:
        return np.ascontiguousarray(pixels)
    if pixels.ndim == 4:
        # torch resizes the rows, rounds, and then the columns, so each pass can take a whole strip as one picture.
        height, count, width, _ = pixels.shape
        narrowed = resample(pixels.reshape(-1, width, 3), (height * count, shape[1]), interpolation)
        strip = resample(narrowed.reshape(height, -1, 3), (shape[0], count * shape[1]), interpolation)
        return strip.reshape(shape[0], count, shape[1], 3)
    import torch

    if not (pixels.flags.c_contiguous and pixels.flags.writeable):
        pixels = pixels.copy()
    # Axes are turned in numpy: every call into torch, however small, hands the GIL over.
    image = torch.from_numpy(pixels.reshape(1, *pixels.shape).transpose(0, 3, 1, 2))
    resized = torch.nn.functional.interpolate(image, shape, mode=interpolation, antialias=True)
    return np.ascontiguousarray(resized.numpy()[0].transpose(1, 2, 0))


def opaque(pixels: np.ndarray, background: Colour | None) -> np.ndarray:
    """Lay the pixels on the background, as RGB.

    Without a background, alpha is dropped as in CLAM, which leaves unscanned pixels black.
    """
    if pixels.shape[2] == 3:
        return pixels
    from PIL import Image

    image = Image.fromarray(pixels)
    if background is None:
        return np.asarray(image.convert("RGB"))
    canvas = Image.new("RGB", image.size, background)
    canvas.paste(image, mask=image)
    return np.asarray(canvas)
