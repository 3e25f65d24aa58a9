"""From a model's tokens to the features that are stored."""

import torch
from torch import Tensor, nn

from wsi_features.base.errors import RunError


class Backbone(nn.Module):
    """A network without its pooling.

    `forward` gives the model's own output, and `tokens` all its tokens (N, T, D), after the final norm.

    The first `prefix` of them are the class token and the registers. None means that it has no tokens to offer.
    """

    prefix: int | None

    def tokens(self, images: Tensor) -> Tensor:
        raise NotImplementedError


class GivenTokens(Backbone):
    """A user's module that returns tokens."""

    def __init__(self, module: nn.Module, prefix: int) -> None:
        super().__init__()
        self.module = module
        self.prefix = prefix

    def tokens(self, images: Tensor) -> Tensor:
        return self.module(images)


class _Pooled(nn.Module):
    def __init__(self, backbone: Backbone, pooling: str) -> None:
        super().__init__()
        self.backbone = backbone
        self.pooling = pooling

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.backbone.tokens(images)
        if self.pooling == "cls":
            return tokens[:, 0]
        patches = tokens[:, self.backbone.prefix :]
        if self.pooling == "tokens":
            return patches
        mean = patches.float().mean(1)
        if self.pooling == "mean":
            return mean
        return torch.cat([tokens[:, 0].float(), mean], dim=1)


def pooled(backbone: Backbone, pooling: str, name: str) -> nn.Module:
    """Return the module that gives the features to store. `name` is the encoder's, for messages."""
    if pooling in ("model", "attention", "projection"):
        return backbone
    if backbone.prefix is None:
        raise RunError(f"{name} offers no tokens for --pooling {pooling}.", "Leave --pooling out.")
    if "cls" in pooling and not backbone.prefix:
        raise RunError(f"{name} has no class token for --pooling {pooling}.", "Use mean or tokens.")
    return _Pooled(backbone, pooling)
