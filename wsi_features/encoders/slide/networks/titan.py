"""TITAN's vision encoder: a transformer whose attention falls with the distance between patches."""

import torch
from torch import Tensor, nn

from wsi_features.encoders.slide.networks.layers import in_blocks, split_heads

_WIDTH = 768
_DEPTH = 6
_POOLING_HEADS = 8
_SLOPES = [2**-exponent for exponent in (1, 2, 3, 4, 5, 6, 7, 8, 0.5, 1.5, 2.5, 3.5)]  # one for each head
_DISTANCES_AT_ONCE = 1 << 24


class Titan(nn.Module):
    prefix = "vision_encoder."
    unused = ("attn_pool", "proj")
    width = _WIDTH

    def __init__(self) -> None:
        super().__init__()
        self.cls_token = nn.Parameter(torch.empty(1, 1, _WIDTH))
        self.patch_embed = nn.Sequential(nn.Linear(_WIDTH, _WIDTH), nn.GELU())
        self.blocks = nn.ModuleDict({"modules_list": nn.Sequential(*(_Block() for _ in range(_DEPTH)))})
        self.norm = nn.LayerNorm(_WIDTH, eps=1e-6)
        self.attn_pool_contrastive = _Pooling()

    def forward(self, features: Tensor, coords: Tensor, side: int) -> Tensor:
        grid_positions = (coords - coords.amin(dim=0)) // side
        cells, cell_of_patch = grid_positions.unique(dim=0, return_inverse=True)
        sums = features.new_zeros(len(cells), _WIDTH).index_add(0, cell_of_patch, features)
        is_filled = sums.any(dim=1)
        tokens = torch.cat([self.cls_token[0], self.patch_embed(sums[is_filled])])
        for block in self.blocks["modules_list"].children():
            tokens = block(tokens, cells[is_filled].float())
        return self.attn_pool_contrastive(self.norm(tokens))


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(_WIDTH, eps=1e-6)
        self.attn = nn.ModuleDict({"qkv": nn.Linear(_WIDTH, 3 * _WIDTH), "proj": nn.Linear(_WIDTH, _WIDTH)})
        self.norm2 = nn.LayerNorm(_WIDTH, eps=1e-6)
        self.mlp = nn.ModuleDict({"fc1": nn.Linear(_WIDTH, 4 * _WIDTH), "fc2": nn.Linear(4 * _WIDTH, _WIDTH)})

    def forward(self, tokens: Tensor, cells: Tensor) -> Tensor:
        tokens = tokens + self.attn["proj"](_attend_by_distance(self.attn["qkv"](self.norm1(tokens)), cells))
        return tokens + in_blocks(self._feed_forward, tokens)

    def _feed_forward(self, tokens: Tensor) -> Tensor:
        return self.mlp["fc2"](nn.functional.gelu(self.mlp["fc1"](self.norm2(tokens))))


def _attend_by_distance(projected: Tensor, cells: Tensor) -> Tensor:
    """Attend for a block of queries and one head at a time. The class token comes first, and is near to all."""
    # Each is (heads, 1, 1, tokens, channels), so that one head is a batch of one.
    queries, keys, values = (split_heads(part, len(_SLOPES))[:, None, None] for part in projected.chunk(3, dim=1))
    places = torch.cat([cells.new_zeros(1, 2), cells])
    result = projected.new_empty(len(places), len(_SLOPES), queries.shape[-1])
    step = max(1, _DISTANCES_AT_ONCE // len(places))
    for start in range(0, len(places), step):
        rows = slice(start, start + step)
        distances = torch.hypot(places[rows, :1] - places[:, 0], places[rows, 1:] - places[:, 1])
        distances[:, 0] = 0
        if start == 0:
            distances[0] = 0
        bias = torch.empty_like(distances)
        for head, slope in enumerate(_SLOPES):
            torch.mul(distances, -slope, out=bias)
            attended = nn.functional.scaled_dot_product_attention(
                queries[head, ..., rows, :], keys[head], values[head], bias
            )
            result[rows, head] = attended[0, 0]
    return result.flatten(1)


class _Pooling(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.query = nn.Parameter(torch.empty(1, _WIDTH))
        self.ln_q = nn.LayerNorm(_WIDTH)
        self.ln_k = nn.LayerNorm(_WIDTH)
        self.attn = nn.MultiheadAttention(_WIDTH, _POOLING_HEADS)

    def forward(self, tokens: Tensor) -> Tensor:
        context = self.ln_k(tokens)
        return self.attn(self.ln_q(self.query), context, context, need_weights=False)[0][0]
