"""Attention across channels, and across voxels with projected keys: the two kinds that both networks use.

Every attention takes queries, keys and values as (B, N, C) tokens, in row-major order, and returns the same shape.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shared_networks.ops.shapes import item_shape, reshape_items

HEAD_LAYOUTS = ("authors", "aligned")


def to_tokens(x: Tensor) -> Tensor:
    channels, depth, height, width = item_shape(x)
    return reshape_items(x, [channels, depth * height * width]).transpose(1, 2)  # (B, C, D, H, W) -> (B, N, C)


def to_grid(tokens: Tensor, like: Tensor) -> Tensor:
    return reshape_items(tokens.transpose(1, 2), item_shape(like))


def split_heads(tokens: Tensor, heads: int) -> Tensor:
    count, width = item_shape(tokens)
    return reshape_items(tokens, [count, heads, width // heads]).transpose(1, 2)  # (B, N, C) -> (B, h, N, d)


def merge_heads(x: Tensor) -> Tensor:
    heads, count, features = item_shape(x)
    return reshape_items(x.transpose(1, 2), [count, heads * features])  # (B, h, N, d) -> (B, N, C)


class ChannelAttention(nn.Module):
    """Within each head, every channel attends to the others."""

    def __init__(self, heads: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.heads = heads
        self.temperature = nn.Parameter(torch.ones(heads, 1, 1))
        self.drop = nn.Dropout(float(dropout))

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q = split_heads(F.normalize(q, dim=1), self.heads)
        k = split_heads(F.normalize(k, dim=1), self.heads)
        weights = self.drop((q.transpose(2, 3) @ k * self.temperature).softmax(-1))  # (B, h, d, d)
        return merge_heads(split_heads(v, self.heads) @ weights.transpose(2, 3))


class ProjectedAttention(nn.Module):
    """Every voxel attends to a few learned mixtures of all voxels.

    `scrambled` merges the heads as the authors' code does, which sends results to other voxels than those that asked.
    """

    def __init__(
        self, heads: int, key_map: nn.Linear, value_map: nn.Linear | None, scrambled: bool, dropout: float = 0.0
    ) -> None:
        super().__init__()
        self.heads = heads
        self.scrambled = scrambled
        self.temperature = nn.Parameter(torch.ones(heads, 1, 1))
        self.key_map = key_map
        self.value_map = value_map  # None where the keys' map serves both
        self.drop = nn.Dropout(float(dropout))

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        k, v = self.key_map(k.transpose(1, 2)), v.transpose(1, 2)
        v = self.key_map(v) if self.value_map is None else self.value_map(v)  # (B, C, p)
        keys = split_heads(k.transpose(1, 2), self.heads).transpose(2, 3) * self.temperature
        out = self.mix(split_heads(F.normalize(q, dim=1), self.heads), keys, split_heads(v.transpose(1, 2), self.heads))
        return reshape_items(out.permute(0, 3, 1, 2), item_shape(q)) if self.scrambled else merge_heads(out)

    def mix(self, q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """(B, h, N, d), (B, h, d, p) and (B, h, p, d) to (B, h, N, d)."""
        return self.drop((q @ keys).softmax(-1)) @ values
