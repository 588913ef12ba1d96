"""Window attention as dense attention within small tiles of voxels, whose keys are gathered once for a tile."""

import math
import os

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shared_networks.engines.rewrites.target import constant
from shared_networks.nets.voxel_attention import FullVoxelAttention, VoxelAttention

HIDDEN = -1e9  # a score that softmax turns into 0


def _places(*ranges: range) -> Tensor:
    return torch.cartesian_prod(*(torch.tensor(steps) for steps in ranges))


class _Tiled(nn.Module):
    """T tiles of Q voxels, each with the K keys that any of its windows reaches."""

    def __init__(self, attention: VoxelAttention | FullVoxelAttention) -> None:
        super().__init__()
        grid, (self.heads, _, self.features) = attention.grid, attention.query_embedding.shape
        self.width = self.heads * self.features
        tile = [math.gcd(size, int(most)) for size, most in zip(grid, os.environ.get("TL", "222"), strict=True)]
        corners = _places(*(range(0, size, step) for size, step in zip(grid, tile, strict=True))).unsqueeze(1)
        asking, asked = _places(*map(range, tile)), _places(*(range(-1, step + 1) for step in tile))
        strides = torch.tensor([grid[1] * grid[2], grid[2], 1])
        self.tiles, self.queries, self.keys = len(corners), len(asking), len(asked)
        self.on_grid = ((corners + asked >= 0) & (corners + asked < torch.tensor(grid))).all(2)
        self.query_rows = constant(((corners + asking) * strides).sum(2).flatten().int())
        self.key_rows = constant((((corners + asked) * strides).sum(2) * self.on_grid).flatten().int())
        self.untile = constant(self.query_rows.argsort().int())
        step = asked - asking.unsqueeze(1) + 1
        self.tap = torch.where(((step >= 0) & (step < 3)).all(2), (step * torch.tensor([9, 3, 1])).sum(2), 27)
        self.bias = constant(self.by_key(attention.window.bias, HIDDEN).unsqueeze(0))
        self.off_grid = constant((~self.on_grid * HIDDEN).view(self.tiles, 1, 1, -1))
        self.same_head = constant(torch.block_diag(*torch.ones(self.heads, self.features, self.features)))
        self.query_embedding = constant(attention.query_embedding.flatten())

    def by_key(self, by_tap: Tensor, outside: float) -> Tensor:
        """(..., 27) to (..., Q, K)."""
        return F.pad(by_tap, (0, 1), value=outside)[..., self.tap]

    def unit(self, tokens: Tensor) -> Tensor:
        """Each head's part of each token, scaled to length 1."""
        return tokens / ((tokens * tokens) @ self.same_head).clamp_min(1e-24).sqrt()

    def by_head(self, rows: Tensor, count: int) -> Tensor:
        return rows.reshape(-1, count, self.heads, self.features).transpose(1, 2)

    def near_scores(self, query: Tensor, k: Tensor) -> Tensor:
        keys = F.embedding(self.key_rows, self.unit(k)).reshape(self.tiles, self.keys, self.heads, -1)
        return self.by_head(query, self.queries) @ keys.permute(0, 2, 3, 1) + self.bias + self.off_grid


class TiledWindow(_Tiled):
    def __init__(self, attention: VoxelAttention) -> None:
        super().__init__(attention)
        self.scrambled = attention.scrambled
        self.scale = constant(F.softplus(attention.temperature).flatten().repeat_interleave(self.features))

    def forward(self, tokens: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        query = F.embedding(self.query_rows, (self.unit(q) + self.query_embedding) * self.scale)
        out = self.near_scores(query, k).softmax(3) @ self.by_head(F.embedding(self.key_rows, v), self.keys)
        out = F.embedding(self.untile, out.transpose(1, 2).reshape(-1, self.width))
        if self.scrambled:
            return out.reshape(-1, self.heads, self.features).transpose(0, 1).reshape(-1, self.width)
        return out


class TiledFullWindow(_Tiled):
    def __init__(self, attention: FullVoxelAttention) -> None:
        super().__init__(attention)
        voxels, self.cells, self.pooled = math.prod(attention.grid), attention.cells, attention.pooled
        scale = attention.query_scale().expand(-1, voxels, 1)[:, self.query_rows]
        self.scale = constant(scale.transpose(0, 1))  # (N, h, 1)
        self.far_bias = constant(attention.position_bias()[:, self.query_rows].unsqueeze(0))
        self.tap_tokens = constant(self.by_key(attention.tap_tokens, 0).transpose(1, 2))  # (h, Q, d, K)
        self.tap_bias = constant(self.by_key(attention.tap_bias[:, 0], 0).unsqueeze(0))
        # The positional term is added after the softmax, so taps off the grid must read zeros.
        self.value_rows = constant(torch.where(self.on_grid.flatten(), self.key_rows, voxels))

    def forward(self, tokens: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        heads, tiles, queries = self.heads, self.tiles, self.queries
        unit = F.embedding(self.query_rows, self.unit(q))
        query = (unit + self.query_embedding).reshape(-1, heads, self.features) * self.scale
        far_keys, far_values = self.pooled(tokens.unsqueeze(0)).reshape(self.cells, -1).split(self.width, 1)
        far = self.by_head(query, tiles * queries) @ self.by_head(self.unit(far_keys), self.cells).transpose(2, 3)
        far = (far + self.far_bias).reshape(heads, tiles, queries, -1).transpose(0, 1)
        near, far = torch.cat([self.near_scores(query, k), far], 3).softmax(3).split([self.keys, self.cells], 3)
        positional = unit.reshape(tiles, queries, heads, -1).permute(2, 1, 0, 3) @ self.tap_tokens
        near = near + positional.permute(2, 0, 1, 3) + self.tap_bias
        values = self.by_head(F.embedding(self.value_rows, F.pad(v, (0, 0, 0, 1))), self.keys)
        out = near @ values + far @ self.by_head(far_values, self.cells)
        return F.embedding(self.untile, out.transpose(1, 2).reshape(-1, self.width))
