"""From an item to what a model is fed. For pixels that is an 8-bit array; normalising happens on the device."""

from dataclasses import asdict, dataclass, replace
from typing import Any, Protocol

import numpy as np

from wsi_features.base.errors import RunError
from wsi_features.base.mosaic import Mosaic
from wsi_features.base.pixels import NEARLY, Picture, Shape, resample

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
_LARGEST_UNRESIZED = 600  # a batch of larger patches would take gigabytes on its way to the GPU
_MOST_SURPLUS = 3  # tiles with more pixels than that for each patch's take too long to send, and too much memory


class Preprocessor(Protocol):
    """What turns an item into a model's input. Encoders whose preprocessors are equal share that work."""

    def prepare(self, item: Any) -> Any:
        """Return an array, or for a strip perhaps a Mosaic."""

    def prepared_shape(self, shape: Shape) -> Shape:
        """Return the first two axes of what an item of this shape becomes."""

    def probe(self, shape: Shape) -> np.ndarray:
        """Return two fixed, prepared inputs of this shape."""

    def settings(self) -> dict[str, Any]:
        """Return its part of the recipe."""


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """How a patch becomes a model's input: it is resized, cropped, scaled to 0..1 and normalised.

    `resize` is the shorter side in pixels, or both sides without `keep_aspect`; None leaves the patch as it is.
    `interpolation` is bilinear or bicubic. `crop` is the side of a central square. `mean` and `std` are by channel.
    """

    resize: int | None = 224
    keep_aspect: bool = True
    interpolation: str = "bilinear"
    crop: int | None = None
    crop_rounds_down: bool = False  # an odd margin, as transformers does; torchvision rounds to the even pixel
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD

    def __post_init__(self) -> None:
        # Lists would make the record unhashable.
        object.__setattr__(self, "mean", tuple(float(value) for value in self.mean))
        object.__setattr__(self, "std", tuple(float(value) for value in self.std))
        if self.interpolation not in ("bilinear", "bicubic"):
            raise RunError(f"The interpolation {self.interpolation!r} is not supported.", "Use bilinear or bicubic.")
        if len(self.mean) != 3 or len(self.std) != 3 or min(self.std) <= 0:
            raise RunError("The mean and std of a Preprocessing are wrong.", "Give three values each, std above 0.")
        if self.crop and self.crop > (self.resize or 0):
            raise RunError(f"The crop {self.crop} is larger than the resize {self.resize}.", "Resize to at least that.")

    def prepare(self, item: Picture) -> np.ndarray:
        height, width = self.resized_shape(item.shape)
        pixels = resample(self.source_of(item), (height, width), self.interpolation)
        return np.ascontiguousarray(pixels[self.kept(height), ..., self.kept(width), :])

    def source_of(self, item: Picture) -> np.ndarray | Mosaic:
        """Return the item's pixels at half size if those are enough, and else at full size."""
        if item.half is not None and self.needs_only(len(item.half), item.shape):
            return item.half
        return item.pixels

    def kept(self, side: int) -> slice:
        """Return the part of a resized side that the crop keeps."""
        if not self.crop:
            return slice(0, side)
        margin = (side - self.crop) / 2
        start = int(margin) if self.crop_rounds_down else round(margin)
        return slice(start, start + self.crop)

    def needs_only(self, side: int, shape: Shape) -> bool:
        """Whether a square of that side has pixels enough for an item of this shape."""
        return side >= NEARLY * max(self.resized_shape(shape))

    def prepared_shape(self, shape: Shape) -> Shape:
        return (self.crop, self.crop) if self.crop else self.resized_shape(shape)

    def probe(self, shape: Shape) -> np.ndarray:
        return probe_patches(shape)

    def settings(self) -> dict[str, Any]:
        settings = asdict(self)
        if not self.crop_rounds_down:  # it stays out of the recipe while it is unset
            del settings["crop_rounds_down"]
        return settings

    def for_squares(self) -> "Preprocessing":
        """Drop any setting that could not change a square, so that it stays out of the recipe."""
        margin = 0
        if self.crop:
            margin = (self.resize or 0) - self.crop
        rounding_matters = round(margin / 2) != margin // 2
        return replace(self, crop_rounds_down=self.crop_rounds_down and rounding_matters)

    def resized_shape(self, shape: Shape) -> Shape:
        if self.resize is None:
            return shape
        if not self.keep_aspect:
            return self.resize, self.resize
        shorter = min(shape)
        return self.resize * shape[0] // shorter, self.resize * shape[1] // shorter


@dataclass(frozen=True)
class Unresized:
    """A preprocessing that leaves the cutting from tiles, the resize and the crop to the GPU, to spare the cores."""

    steps: Preprocessing

    def prepare(self, item: Picture) -> np.ndarray | Mosaic:
        pixels = self.steps.source_of(item)
        if len(pixels) > _LARGEST_UNRESIZED:
            return resample(pixels, self.steps.resized_shape(item.shape), self.steps.interpolation)
        if isinstance(pixels, Mosaic) and pixels.surplus > _MOST_SURPLUS:
            return np.asarray(pixels)
        return pixels

    def prepared_shape(self, shape: Shape) -> Shape:
        return shape if shape[0] <= _LARGEST_UNRESIZED else self.steps.resized_shape(shape)

    def probe(self, shape: Shape) -> np.ndarray:
        return self.steps.probe(shape)

    def settings(self) -> dict[str, Any]:
        return self.steps.settings()


def probe_patches(shape: Shape) -> np.ndarray:
    """Return two fixed pictures with the colours and grain of stained tissue. RandomState's stream never changes."""
    random = np.random.RandomState(0)
    height, width = shape
    coarse = random.rand(2, height // 8 + 1, width // 8 + 1, 1)
    cells = coarse.repeat(8, axis=1).repeat(8, axis=2)[:, :height, :width]
    background = np.array([240, 200, 220])
    stains = np.array([[130, 150, 80], [40, 90, 60]])  # how much a cell darkens each picture
    pixels = background - cells * stains[:, None, None]
    return (pixels + random.uniform(-12, 12, pixels.shape)).astype(np.uint8)
