"""Window attention as dense attention within small tiles of voxels, whose keys are gathered once for a tile."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shared_networks.engines.rewrites.target import constant
from shared_networks.nets.voxel_attention import FullVoxelAttention, VoxelAttention

HIDDEN = -1e9  # a score that softmax turns into 0


def _places(*ranges: range) -> Tensor:
    return torch.cartesian_prod(*(torch.tensor(steps) for steps in ranges))


class _Tiled(nn.Module):
    """T tiles of Q voxels, each with the K keys that any of its windows reaches. Tokens are (N, C)."""

    def __init__(self, attention: VoxelAttention | FullVoxelAttention, largest_tile: tuple[int, int, int]) -> None:
        super().__init__()
        grid, (self.heads, _, self.features) = attention.grid, attention.query_embedding.shape
        self.width, self.voxels = self.heads * self.features, math.prod(grid)
        tile = list(map(math.gcd, grid, largest_tile))
        corners = _places(*(range(0, size, step) for size, step in zip(grid, tile, strict=True))).unsqueeze(1)
        asking, asked = _places(*map(range, tile)), _places(*(range(-1, step + 1) for step in tile))
        strides = torch.tensor([grid[1] * grid[2], grid[2], 1])
        self.tiles, self.queries, self.keys = len(corners), len(asking), len(asked)
        self.on_grid = ((corners + asked >= 0) & (corners + asked < torch.tensor(grid))).all(2)
        self.query_voxels = ((corners + asking) * strides).sum(2).flatten().int()
        self.key_voxels = (((corners + asked) * strides).sum(2) * self.on_grid).flatten().int()
        self.untile = self.query_voxels.argsort().int()
        step = asked - asking.unsqueeze(1) + 1
        self.tap = torch.where(((step >= 0) & (step < 3)).all(2), (step * torch.tensor([9, 3, 1])).sum(2), 27)
        # Hides keys off the grid. Were it added, OpenVINO would merge it with the bias into one huge constant.
        self.ceiling = constant(torch.where(self.on_grid, -HIDDEN, HIDDEN).unsqueeze(1))
        self.same_head = constant(torch.block_diag(*torch.ones(self.heads, self.features, self.features)))

    def by_key(self, by_tap: Tensor, outside: float) -> Tensor:
        """(..., 27) to (..., Q, K)."""
        return F.pad(by_tap, (0, 1), value=outside)[..., self.tap]

    def gathered(self, tokens: Tensor, voxels: Tensor) -> Tensor:
        """(T, Q or K, h, d). Whole tokens are gathered, as OpenVINO is slow on shorter rows."""
        return F.embedding(voxels, tokens).reshape(self.tiles, -1, self.heads, self.features)

    def unit(self, tokens: Tensor) -> Tensor:
        """Each head's part of each token, scaled to length 1."""
        return tokens / ((tokens * tokens) @ self.same_head).clamp_min(1e-24).sqrt()


class TiledWindow(_Tiled):
    """VFA, in the order of axes for which OpenVINO has one fused attention kernel."""

    def __init__(self, attention: VoxelAttention) -> None:
        super().__init__(attention, (2, 2, 4))
        self.scale = constant(F.softplus(attention.temperature).flatten().repeat_interleave(self.features))
        self.query_embedding = constant(attention.query_embedding.flatten())
        self.bias = constant(self.by_key(attention.window.bias, HIDDEN).unsqueeze(0))
        self.scrambled = attention.scrambled

    def forward(self, tokens: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        query = self.gathered((self.unit(q) + self.query_embedding) * self.scale, self.query_voxels)
        keys, values = self.gathered(self.unit(k), self.key_voxels), self.gathered(v, self.key_voxels)
        scores = query.transpose(1, 2) @ keys.permute(0, 2, 3, 1) + self.bias
        weights = torch.minimum(scores, self.ceiling.unsqueeze(1)).softmax(3)
        out = (weights @ values.transpose(1, 2)).transpose(1, 2)  # (T, Q, h, d)
        out = F.embedding(self.untile, out.reshape(-1, self.width))
        if self.scrambled:
            return out.reshape(-1, self.heads, self.features).transpose(0, 1).reshape(-1, self.width)
        return out


class TiledFullWindow(_Tiled):
    """FVFA, with heads outermost so that the two kinds of score are never concatenated."""

    def __init__(self, attention: FullVoxelAttention) -> None:
        super().__init__(attention, (2, 2, 2))
        self.cells, self.pooled = attention.cells, attention.pooled
        self.ratio = attention.position_bias.ratio
        self.cell_grid = [size // self.ratio for size in attention.grid]
        self.query_embedding = constant(attention.query_embedding)
        self.scale = constant(attention.query_scale().expand(-1, self.voxels, 1)[:, self.query_voxels])
        self.bias = constant(self.by_key(attention.window.bias, HIDDEN).unsqueeze(1))
        self.far_bias = constant(attention.position_bias()[:, self.query_voxels])
        self.tap_tokens = constant(self.by_key(attention.tap_tokens, 0).transpose(1, 2))  # (h, Q, d, K)
        self.tap_bias = constant(self.by_key(attention.tap_bias, 0))
        self.value_voxels = torch.where(self.on_grid.flatten(), self.key_voxels, self.voxels)

    def _pool(self, tokens: Tensor) -> Tensor:
        (depth, height, width), ratio, layers = self.cell_grid, self.ratio, self.pooled
        mixed = F.gelu(F.linear(tokens, layers.mix.weight.flatten(1), layers.mix.bias))
        lines = mixed.reshape(depth, ratio, height, ratio, -1).mean((1, 3))
        return layers.kv(layers.norm(lines.reshape(depth * height * width, ratio, -1).mean(1)))

    def forward(self, tokens: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        by_tile, by_voxel = (self.heads, self.tiles, self.queries, -1), (self.heads, self.voxels, -1)
        unit = self.gathered(self.unit(q), self.query_voxels).permute(2, 0, 1, 3).reshape(by_voxel)
        query = (unit + self.query_embedding) * self.scale
        far_keys, far_values = self._pool(tokens).split(self.width, 1)
        far = query @ self.unit(far_keys).reshape(self.cells, self.heads, -1).permute(1, 2, 0) + self.far_bias
        keys = self.gathered(self.unit(k), self.key_voxels).permute(2, 0, 3, 1)
        near = torch.minimum(query.reshape(by_tile) @ keys + self.bias, self.ceiling).reshape(by_voxel)
        top = torch.maximum(near.amax(2, keepdim=True), far.amax(2, keepdim=True))
        near, far = (near - top).exp(), (far - top).exp()
        share = 1 / (near.sum(2, keepdim=True) + far.sum(2, keepdim=True))
        positional = (unit.reshape(by_tile).transpose(1, 2) @ self.tap_tokens).transpose(1, 2)
        weights = near.reshape(by_tile) * share.reshape(by_tile) + positional + self.tap_bias
        far = far @ far_values.reshape(self.cells, self.heads, -1).transpose(0, 1) * share
        # The positional term is added after the softmax, so taps off the grid must read a row of zeros.
        values = self.gathered(F.pad(v, (0, 0, 0, 1)), self.value_voxels).permute(2, 0, 1, 3)
        out = (weights @ values).reshape(by_voxel) + far
        return F.embedding(self.untile, out.transpose(0, 1).reshape(-1, self.width))
