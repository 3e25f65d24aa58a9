"""What the three networks share."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

ROWS_AT_ONCE = 2048


def split_heads(values: Tensor, heads: int) -> Tensor:
    """Turn (tokens, channels) into (heads, tokens, channels of a head)."""
    return values.unflatten(1, (heads, -1)).transpose(0, 1)


def attend(queries: Tensor, keys: Tensor, values: Tensor, heads: int) -> Tensor:
    """Attend with that many heads. Each argument is (tokens, channels), and so is the result."""
    # PyTorch uses its kernel that never holds all the scores only for inputs with a batch axis.
    queries = split_heads(queries, heads)[None]
    keys = split_heads(keys, heads)[None]
    values = split_heads(values, heads)[None]
    attended = nn.functional.scaled_dot_product_attention(queries, keys, values)[0]
    return attended.transpose(0, 1).flatten(1)


def in_blocks(function: Callable[[Tensor], Tensor], tokens: Tensor) -> Tensor:
    """Apply a function of single tokens to a few at a time, so that its wide hidden layer stays small."""
    return torch.cat([function(block) for block in tokens.split(ROWS_AT_ONCE)])
