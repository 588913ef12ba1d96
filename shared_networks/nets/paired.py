"""UNETR++'s block: spatial and channel attention that share their queries and keys."""

import math

import torch
from torch import Tensor, nn

from shared_networks.nets.attention import ChannelAttention, ProjectedAttention, to_grid, to_tokens
from shared_networks.nets.blocks import Refine
from shared_networks.nets.voxel_attention import FullVoxelAttention, VoxelAttention

EPA_FORMS = ("shared", "separate", "summed")


def projected_attention(
    form: str, heads: int, voxels: int, projection: int, scrambled: bool, dropout: float
) -> ProjectedAttention:
    key_map = nn.Linear(voxels, projection, bias=form != "summed")
    if form == "summed":
        nn.init.uniform_(key_map.weight, -1 / math.sqrt(projection), 1 / math.sqrt(projection))
    value_map = nn.Linear(voxels, projection) if form == "separate" else None
    return ProjectedAttention(heads, key_map, value_map, scrambled, dropout)


class HalveAndJoin(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.spatial = nn.Linear(width, width // 2)
        self.channel = nn.Linear(width, width // 2)

    def forward(self, spatial: Tensor, channel: Tensor) -> Tensor:
        return torch.cat([self.spatial(spatial), self.channel(channel)], dim=2)


class PairedBlock(nn.Module):
    """The branches are `summed`, or else each is mapped to half the width and they are concatenated."""

    __constants__ = ("pools",)

    def __init__(
        self,
        width: int,
        voxels: int,
        spatial: ProjectedAttention | VoxelAttention | FullVoxelAttention,
        channel: ChannelAttention,
        summed: bool,
        refine: Refine,
    ) -> None:
        super().__init__()
        self.pools = isinstance(spatial, FullVoxelAttention)
        self.position = None if self.pools else nn.Parameter(torch.zeros(1, voxels, width))
        self.norm = nn.LayerNorm(width)
        self.qkvv = nn.Linear(width, 4 * width, bias=False)
        self.spatial = spatial
        self.channel = channel
        self.fuse = None if summed else HalveAndJoin(width)
        self.scale = nn.Parameter(torch.full((width,), 1e-6))
        self.refine = refine

    def forward(self, x: Tensor) -> Tensor:
        tokens = to_tokens(x)
        if self.position is not None:
            tokens = tokens + self.position
        normed = self.norm(tokens)
        q, k, channel_values, spatial_values = self.qkvv(normed).split(self.qkvv.in_features, dim=2)
        spatial = self.spatial(q, k, spatial_values, normed) if self.pools else self.spatial(q, k, spatial_values)
        channel = self.channel(q, k, channel_values)
        attended = spatial + channel if self.fuse is None else self.fuse(spatial, channel)
        return self.refine(to_grid(tokens + self.scale * attended, x))
