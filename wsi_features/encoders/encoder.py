"""The records that users write for their own models, and the one that the rest of the package works with."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

from wsi_features.base.pixels import Shape
from wsi_features.encoders.preprocessing import Preprocessing, Preprocessor

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor, nn

F = TypeVar("F", bound=Preprocessor)


@dataclass(frozen=True, kw_only=True)
class Encoder:
    """A module that maps a normalised float batch (N, 3, H, W) to features (N, D), with its `preprocessing`.

    `name` names the output folder; `mpp` and `patch_size` are the grid to use when a run gives none.
    A module may instead return tokens (N, T, D). Then `prefix_tokens` says how many of them, the class token first,
    are no patches, and `pooling` what is stored unless the run asks for another.
    """

    module: nn.Module
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    name: str | None = None
    mpp: float | None = None
    patch_size: int | None = None
    prefix_tokens: int | None = None
    pooling: Literal["cls", "mean", "cls+mean", "tokens"] = "mean"


@dataclass(frozen=True, kw_only=True)
class DualEncoder:
    """A retriever, for `mine`: two functions that each map a list to vectors (N, D), compared by inner product.

    `module` holds the weights of both. We move it to the device; the functions move their inputs to where it is.
    """

    module: nn.Module
    embed_images: Callable[[list[Image]], Tensor]
    embed_texts: Callable[[list[str]], Tensor]
    name: str | None = None


@dataclass(frozen=True, kw_only=True)
class EncoderSpec(Generic[F]):
    """All that is known of an encoder before its model is built, which a run with nothing to do never does."""

    name: str
    preprocessing: F
    pooling: str
    identity: dict[str, Any]
    build: Callable[[], nn.Module]
    gpu_precision: str = "tf32"
    mpp: float | None = None
    patch_size: int | None = None
    origin: dict[str, str | None] = field(default_factory=dict)  # --encoder and --weights, with absolute paths
    published: dict[str, str] = field(default_factory=dict)  # the weights' repository and revision, or their path
    trained_microns: Sequence[float] = ()  # the least and most that a patch spanned in training
    probe: list[float] | None = None  # set for a user's own code; see Recipe.probe
    outputs: dict[str, tuple[int, ...]] = field(default_factory=dict)  # several are flattened and joined in a row
    call: Callable[[Sequence[Any]], Tensor] | None = None  # used in place of the module, which cannot take an array

    @property
    def usual_shape(self) -> Shape:
        """Return the shape that a patch of the encoder's own size has once it is prepared."""
        side = self.patch_size or 256
        return self.preprocessing.prepared_shape((side, side))
