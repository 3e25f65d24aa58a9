"""What slides, loose images and encoders all do with pixels."""

from typing import NamedTuple

import numpy as np

WHITE = (255, 255, 255)
MAX_PIXELS_AT_ONCE = 150_000_000  # a PNG, a JPEG or one compressed TIFF strip is decoded whole
Shape = tuple[int, int]  # height, width


class Picture(NamedTuple):
    """RGB pixels as they were read, and the shape they stand for, so that they are resampled only once."""

    pixels: np.ndarray
    shape: Shape


def resample(pixels: np.ndarray, shape: Shape, interpolation: str) -> np.ndarray:
    """Antialiased like Pillow's resize, and within a level or two of it, at three times its speed."""
    if pixels.shape[:2] == shape:
        return np.ascontiguousarray(pixels)
    import torch

    # Axes are turned in numpy: every call into torch, however small, hands the GIL over.
    image = torch.from_numpy(
        np.require(pixels, requirements=["C", "W"]).reshape(1, *pixels.shape).transpose(0, 3, 1, 2)
    )
    resized = torch.nn.functional.interpolate(image, shape, mode=interpolation, antialias=True)
    return np.ascontiguousarray(resized.numpy()[0].transpose(1, 2, 0))


def opaque(pixels: np.ndarray, background: tuple[int, int, int] | None) -> np.ndarray:
    """RGB, laid on the background. Without one, alpha is dropped as in CLAM, which leaves unscanned pixels black."""
    if pixels.shape[2] == 3:
        return pixels
    from PIL import Image

    image = Image.fromarray(pixels)
    if background is None:
        return np.asarray(image.convert("RGB"))
    canvas = Image.new("RGB", image.size, background)
    canvas.paste(image, mask=image)
    return np.asarray(canvas)
