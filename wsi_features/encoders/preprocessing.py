"""From decoded pixels to the 8-bit array that a model is fed. Normalising happens later, on the device."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from wsi_features.errors import RunError

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
Shape = tuple[int, int]  # height, width


class Picture(NamedTuple):
    """RGB pixels as they were read, and the shape they stand for, so that they are resampled only once."""

    pixels: np.ndarray
    shape: Shape


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """Resize the shorter side (or both, without `keep_aspect`), crop the centre, scale to 0..1 and normalise."""

    resize: int | None = 224
    keep_aspect: bool = True
    interpolation: str = "bilinear"
    crop: int | None = None
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD

    def __post_init__(self) -> None:
        for name in ("mean", "std"):  # lists would make the record unhashable
            object.__setattr__(self, name, tuple(map(float, getattr(self, name))))
        if self.interpolation not in ("bilinear", "bicubic"):
            raise RunError(f"The interpolation {self.interpolation!r} is not supported.", "Use bilinear or bicubic.")
        if len(self.mean) != 3 or len(self.std) != 3 or min(self.std) <= 0:
            raise RunError("The mean and std of a Preprocessing are wrong.", "Give three values each, std above 0.")
        if self.crop and self.crop > (self.resize or 0):
            raise RunError(f"The crop {self.crop} is larger than the resize {self.resize}.", "Resize to at least that.")


def prepared_shape(preprocessing: Preprocessing, shape: Shape) -> Shape:
    return (preprocessing.crop, preprocessing.crop) if preprocessing.crop else _resized_shape(preprocessing, shape)


def prepare(preprocessing: Preprocessing, picture: Picture) -> np.ndarray:
    pixels = resample(picture.pixels, _resized_shape(preprocessing, picture.shape), preprocessing.interpolation)
    if crop := preprocessing.crop:
        top, left = (round((side - crop) / 2) for side in pixels.shape[:2])
        pixels = np.ascontiguousarray(pixels[top : top + crop, left : left + crop])
    return pixels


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


def _resized_shape(preprocessing: Preprocessing, shape: Shape) -> Shape:
    side = preprocessing.resize
    if side is None:
        return shape
    if not preprocessing.keep_aspect:
        return side, side
    return side * shape[0] // min(shape), side * shape[1] // min(shape)
