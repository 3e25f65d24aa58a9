"""Prov-GigaPath's slide encoder: a LongNet, with dilated attention along the patches in their stored order."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from wsi_features.encoders.slide.networks.layers import in_blocks, split_heads

_INPUT = 1536
_WIDTH = 768
_DEPTH = 12
_HEADS = 16
_BRANCHES = ((1024, 1), (5792, 2), (32768, 4), (185363, 8), (1048576, 16))  # a segment's length, and its dilation
_CELLS_ACROSS = 1000
_SCORES_AT_ONCE = 1 << 22
_SCORES_AT_ONCE_ON_GPU = 1 << 26  # with fewer, it would wait for Python to launch each block


class GigaPath(nn.Module):
    prefix = ""
    unused = ()
    width = _INPUT

    def __init__(self) -> None:
        super().__init__()
        self.cls_token = nn.Parameter(torch.empty(1, 1, _WIDTH))
        self.patch_embed = nn.ModuleDict({"proj": nn.Linear(_INPUT, _WIDTH)})
        layers = nn.Sequential(*(_Block() for _ in range(_DEPTH)))
        self.encoder = nn.ModuleDict({"layers": layers, "layer_norm": nn.LayerNorm(_WIDTH)})
        self.norm = nn.LayerNorm(_WIDTH, eps=1e-6)

    def forward(self, features: Tensor, coords: Tensor, side: int) -> Tensor:
        patches = self.patch_embed["proj"](features) + _position_embedding(coords.cpu() // side).to(features)
        tokens = torch.cat([self.cls_token[0], patches])
        tokens = self.encoder["layers"](tokens)
        tokens = self.encoder["layer_norm"](tokens)
        return self.norm(tokens[1:].mean(dim=0))  # the class token was never trained


def _position_embedding(cells: Tensor) -> Tensor:
    # The authors look positions up in a table, in which a row past the last one runs on into the next column.
    entries = cells[:, :1] * _CELLS_ACROSS + cells[:, 1:]
    frequencies = 10_000 ** -(torch.arange(_WIDTH // 4, dtype=torch.float64) / (_WIDTH // 4))
    x = entries // _CELLS_ACROSS * frequencies
    y = entries % _CELLS_ACROSS * frequencies
    return torch.cat([y.sin(), y.cos(), x.sin(), x.cos()], dim=1).float()


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.self_attn_layer_norm = nn.LayerNorm(_WIDTH)
        self.self_attn = nn.ModuleDict({f"{name}_proj": nn.Linear(_WIDTH, _WIDTH) for name in ("q", "k", "v", "out")})
        self.self_attn["inner_attn_ln"] = nn.LayerNorm(_WIDTH)
        self.final_layer_norm = nn.LayerNorm(_WIDTH)
        self.ffn = nn.ModuleDict(
            {
                "fc1": nn.Linear(_WIDTH, 4 * _WIDTH),
                "ffn_layernorm": nn.LayerNorm(4 * _WIDTH),
                "fc2": nn.Linear(4 * _WIDTH, _WIDTH),
            }
        )

    def forward(self, tokens: Tensor) -> Tensor:
        normed = self.self_attn_layer_norm(tokens)
        queries = split_heads(self.self_attn["q_proj"](normed), _HEADS)
        keys = split_heads(self.self_attn["k_proj"](normed), _HEADS)
        values = split_heads(self.self_attn["v_proj"](normed), _HEADS)
        attended = _dilated_attention(queries, keys, values).transpose(0, 1).flatten(1)
        tokens = tokens + self.self_attn["out_proj"](self.self_attn["inner_attn_ln"](attended))
        return tokens + in_blocks(self._feed_forward, tokens)

    def _feed_forward(self, tokens: Tensor) -> Tensor:
        hidden = nn.functional.gelu(self.ffn["fc1"](self.final_layer_norm(tokens)))
        return self.ffn["fc2"](self.ffn["ffn_layernorm"](hidden))


def _dilated_attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Attend within each group of tokens, as if one softmax ran over all the groups that a token is in.

    Each argument is (heads, tokens, channels).
    """
    result = torch.zeros_like(values)
    log_sums = values.new_full((*values.shape[:2], 1), -math.inf)
    for heads, places, size in _groups(values.shape[1]):
        attended, group_log_sums = _attend_with_padding(
            queries[heads, places], keys[heads, places], values[heads, places], size
        )
        joint = torch.logaddexp(log_sums[heads, places], group_log_sums)
        group_share = (group_log_sums - joint).exp()
        result[heads, places] = result[heads, places].lerp(attended, group_share)
        log_sums[heads, places] = joint
    return result


def _groups(count: int) -> Iterator[tuple[slice, slice, int]]:
    """Yield the heads and the places that attend to each other, and how many places they are with their padding."""
    for longest, dilation in _BRANCHES:
        length = min(longest, count)
        heads_per_offset = _HEADS // dilation
        for start in range(0, count, length):
            for offset in range(min(dilation, count - start)):
                places = slice(start + offset, start + length, dilation)
                heads = slice(offset * heads_per_offset, (offset + 1) * heads_per_offset)
                yield heads, places, math.ceil(length / dilation)


def _attend_with_padding(queries: Tensor, keys: Tensor, values: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Return the attended values, and the log of each softmax's sum. The authors do not mask their zero padding."""
    keys = nn.functional.pad(keys, (0, 0, 0, size - keys.shape[1]))
    values = nn.functional.pad(values, (0, 0, 0, size - values.shape[1]))
    scores_at_once = _SCORES_AT_ONCE if queries.is_cpu else _SCORES_AT_ONCE_ON_GPU
    queries_at_once = max(1, scores_at_once // (size * len(keys)))
    scaled = queries / math.sqrt(queries.shape[2])
    attended = []
    log_sums = []
    for block in scaled.split(queries_at_once, dim=1):
        scores = block @ keys.mT
        top = scores.amax(dim=2, keepdim=True)
        odds = scores.sub_(top).exp_()
        sums = odds.sum(dim=2, keepdim=True)
        attended.append(odds @ values / sums)
        log_sums.append(top + sums.log())
    return torch.cat(attended, dim=1), torch.cat(log_sums, dim=1)
