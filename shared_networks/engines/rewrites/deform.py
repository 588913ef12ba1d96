"""The deformable convolution, with tables for all that depends only on the grid."""

import math
import os

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shared_networks.engines.rewrites.convolutions import Conv
from shared_networks.engines.rewrites.target import Target, channels_first, constant, flat
from shared_networks.ops import deform_bags
from shared_networks.ops.deform import DeformConv3d, corner_rows, tap_positions

CHUNK_VALUES = int(os.environ.get("CH", 1 << 21))  # sampled at a time, so that they stay in the processor's cache


class Deform(nn.Module):
    """For PyTorch."""

    def __init__(self, layer: DeformConv3d, grid: list[int], target: Target) -> None:
        super().__init__()
        self.grid = grid
        self.offsets = Conv(layer.offsets.weight, layer.offsets.bias, grid, target)
        self.weight, self.bias = constant(flat(layer.weight, len(layer.weight), -1)), layer.bias

    def forward(self, x: Tensor) -> Tensor:
        taps = deform_bags.sample_taps(x, self.offsets(x))
        return channels_first(F.linear(taps.flatten(2), self.weight, self.bias), 1, *self.grid, -1)


class GatheredDeform(nn.Module):
    """For export. A row of the table holds two neighbours along x, so a tap takes four gathers.

    Only displacements are floats, so bf16 never rounds a coordinate.
    """

    def __init__(self, layer: DeformConv3d, grid: list[int], target: Target) -> None:
        super().__init__()
        self.grid, self.width = grid, len(layer.weight)
        by_axis = F.pad(torch.arange(81).view(27, 3).T.flatten(), (0, 15))  # spare outputs fill the last vector
        self.offsets = Conv(layer.offsets.weight[by_axis], layer.offsets.bias[by_axis], grid, target)
        self.pack = int(os.environ.get("PK", 2))
        self.weight = constant(flat(layer.weight, self.width, 27, 1, -1).expand(-1, -1, self.pack, -1).flatten(1))
        self.bias = layer.bias
        like = torch.empty(1, 1, *grid)
        self.positions = nn.ParameterList(constant(p.int() + 2) for p in tap_positions(like))
        steps = torch.tensor(corner_rows(like), dtype=torch.int32)
        cells = math.prod(size + 4 for size in grid)
        voxel = F.pad(torch.arange(math.prod(grid)).view(grid), [2] * 6, value=math.prod(grid)).flatten()
        self.sources = constant(torch.stack([voxel.roll(-int(step)) for step in steps[: self.pack]], 1).int())
        self.steps = [int(step) for step in steps[:: self.pack]]
        self.chunk = max(1, CHUNK_VALUES // (27 * 8 * self.width))
        self.chunk = math.ceil(
            math.prod(grid) / min(int(os.environ.get("MC", 16)), math.ceil(math.prod(grid) / self.chunk))
        )

    def forward(self, x: Tensor) -> Tensor:
        rows = F.pad(flat(x, -1, self.width), (0, 0, 0, 1))
        table = F.embedding(self.sources, rows).reshape(-1, self.pack * self.width)
        first, shares = None, []
        for moves, positions, size in zip(flat(self.offsets(x), -1, 96).split(27, 1), self.positions, self.grid):
            whole = moves.floor()
            shares.append((moves - whole).reshape(-1, 1, 1))
            cell = (whole.int() + positions).clamp(0, size + 2)
            first = cell if first is None else first * (size + 4) + cell
        first = first.reshape(-1)
        sign, base = torch.tensor([[-1.0], [1.0]]), torch.tensor([[1.0], [0.0]])
        inner = shares.pop() * sign + base if self.pack > 1 else None
        while inner is not None and 2 ** (3 - len(shares)) < self.pack:
            inner = ((shares.pop() * sign + base) * inner.reshape(-1, 1, 2 ** (2 - len(shares)))).reshape(
                -1, 2 ** (3 - len(shares)), 1
            )
        parts = []
        n = self.chunk * 27
        for row, w, *ss in zip(
            first.split(n), (inner if inner is not None else first).split(n), *(s.split(n) for s in shares)
        ):
            corners = [
                F.embedding(row + step if step else row, table).reshape(-1, self.pack, self.width)
                for step in self.steps
            ]
            for share in reversed(ss):
                corners = [a + (b - a) * share for a, b in zip(corners[::2], corners[1::2])]
            y = corners[0] * w if inner is not None else corners[0]
            parts.append(F.linear(y.reshape(-1, 27 * self.pack * self.width), self.weight, self.bias))
        return channels_first(torch.cat(parts), 1, *self.grid, self.width)
