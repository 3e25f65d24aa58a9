"""The layers that some published models add to a timm trunk. Attribute names follow their checkpoints."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


class _ConchPooler(nn.Module):
    def __init__(self, width: int, size: int = 512) -> None:
        super().__init__()
        self.query = nn.Parameter(torch.zeros(1, size))
        self.ln_q = nn.LayerNorm(size)
        self.ln_k = nn.LayerNorm(width)
        self.attn = nn.MultiheadAttention(size, 8, kdim=width, vdim=width, batch_first=True)

    def forward(self, tokens: Tensor) -> Tensor:
        query = self.ln_q(self.query).expand(len(tokens), 1, -1)
        context = self.ln_k(tokens)
        return self.attn(query, context, context, need_weights=False)[0][:, 0]


class _ConchV15Pooler(nn.Module):
    def __init__(self, width: int, size: int = 768) -> None:
        super().__init__()
        self.query = nn.Parameter(torch.zeros(1, size))
        self.ln_q = nn.LayerNorm(size)
        self.ln_k = nn.LayerNorm(width)
        self.to_q = nn.Linear(size, size, bias=False)
        self.to_out = nn.Linear(size, size, bias=False)
        self.to_kv = nn.Linear(width, 2 * size, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        query = self.to_q(self.ln_q(self.query)).expand(len(tokens), 1, -1)
        keys, values = self.to_kv(self.ln_k(tokens)).chunk(2, dim=-1)
        attended = functional.scaled_dot_product_attention(_by_head(query), _by_head(keys), _by_head(values))
        return self.to_out(attended.flatten(1))


def _by_head(tokens: Tensor) -> Tensor:
    """Turn (N, tokens, channels) into (N, 8 heads, tokens, channels of a head)."""
    return tokens.unflatten(-1, (8, -1)).transpose(1, 2)


class _Attention(nn.Module):
    """One learned query over all tokens, the class token included."""

    def __init__(self, pooler: _ConchPooler | _ConchV15Pooler) -> None:
        super().__init__()
        self.pooler = pooler
        self.norm = nn.LayerNorm(pooler.query.shape[1])

    def forward(self, tokens: Tensor) -> Tensor:
        return self.norm(self.pooler(tokens))


class _Linear(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.projection = nn.Linear(width, 512, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.projection(tokens[:, 0])


class _Keep(nn.Sequential):
    """KEEP's head: two layers on the class token, whose output is scaled to length 1."""

    def __init__(self, width: int) -> None:
        super().__init__(nn.Linear(width, 768), nn.GELU(), nn.Linear(768, 768))

    def forward(self, tokens: Tensor) -> Tensor:
        return functional.normalize(super().forward(tokens[:, 0]), dim=-1)


HEADS: dict[str, Callable[[int], nn.Module]] = {
    "conch": lambda width: _Attention(_ConchPooler(width)),
    "conch_v15": lambda width: _Attention(_ConchV15Pooler(width)),
    "linear": _Linear,
    "keep": _Keep,
}


class ConvolutionalStem(nn.Module):
    """CTransPath's replacement for Swin's patch embedding."""

    grid_size = (56, 56)

    def __init__(self, embed_dim: int, **_: Any) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for inputs, outputs in ((3, embed_dim // 8), (embed_dim // 8, embed_dim // 4)):
            layers += [nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]
        self.proj = nn.Sequential(*layers, nn.Conv2d(embed_dim // 4, embed_dim, 1))
        self.norm = nn.LayerNorm(embed_dim)

    def forward(self, images: Tensor) -> Tensor:
        return self.norm(self.proj(images).permute(0, 2, 3, 1))
