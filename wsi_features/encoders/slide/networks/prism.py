"""PRISM's slide encoder: a Perceiver, whose few latent tokens attend to the patches."""

from functools import partial

import torch
from torch import Tensor, nn

from wsi_features.encoders.slide.networks.layers import attend

_INPUT = 2560
_WIDTH = 1280
_LATENTS = 513
_ROUNDS = 8
_DEPTH = 6
_HEADS = 8
_linear = partial(nn.Linear, bias=False)


class Prism(nn.Module):
    prefix = "image_resampler."
    unused = ("img_norm",)
    width = _INPUT

    def __init__(self) -> None:
        super().__init__()
        self.perceiver = _Perceiver()
        self.cls_norm = nn.LayerNorm(_WIDTH)

    def forward(self, features: Tensor, coords: Tensor, side: int) -> Tensor:
        return self.cls_norm(self.perceiver(features)[0])


class _Perceiver(nn.Module):
    """Rounds of cross-attention to the patches, each followed by the same transformer.

    The first round has its own cross-attention, and the others share one.
    """

    def __init__(self) -> None:
        super().__init__()
        self.latents = nn.Parameter(torch.empty(_LATENTS, _WIDTH))
        transformer = nn.Sequential(*(_SelfAttention() for _ in range(_DEPTH)))
        first = nn.ModuleDict({"xattn": _CrossAttention(), "tf": transformer})
        self.layers = nn.ModuleList([first, nn.ModuleDict({"xattn": _CrossAttention()})])

    def forward(self, features: Tensor) -> Tensor:
        latents: Tensor = self.latents
        transformer = self.get_submodule("layers.0.tf")
        for layer, rounds in enumerate((1, _ROUNDS - 1)):
            cross_attention = self.get_submodule(f"layers.{layer}.xattn")
            context = cross_attention.get_submodule("xattn.to_kv")(features)
            for _ in range(rounds):
                latents = transformer(cross_attention(latents, context))
        return latents


class _CrossAttention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.xattn = nn.ModuleDict(
            {
                "x_norm": nn.LayerNorm(_WIDTH),
                "to_q": _linear(_WIDTH, _WIDTH),
                "to_kv": _linear(_INPUT, 2 * _WIDTH),
                "to_out": _linear(_WIDTH, _WIDTH),
            }
        )
        self.ff = _FeedForward()

    def forward(self, latents: Tensor, context: Tensor) -> Tensor:
        queries = self.xattn["to_q"](self.xattn["x_norm"](latents))
        keys, values = context.chunk(2, dim=1)
        latents = latents + self.xattn["to_out"](attend(queries, keys, values, heads=1))
        return latents + self.ff(latents)


class _SelfAttention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.mhsa = nn.ModuleDict(
            {"norm": nn.LayerNorm(_WIDTH), "mha": nn.MultiheadAttention(_WIDTH, _HEADS, bias=False)}
        )
        self.ff = _FeedForward()

    def forward(self, latents: Tensor) -> Tensor:
        normed = self.mhsa["norm"](latents)
        latents = latents + self.mhsa["mha"](normed, normed, normed, need_weights=False)[0]
        return latents + self.ff(latents)


class _FeedForward(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(_WIDTH)
        self.net = nn.ModuleDict({"0": nn.Linear(_WIDTH, 2 * _WIDTH), "2": nn.Linear(_WIDTH, _WIDTH)})

    def forward(self, latents: Tensor) -> Tensor:
        values, gates = self.net["0"](self.norm(latents)).chunk(2, dim=1)
        return self.net["2"](values * nn.functional.gelu(gates))
