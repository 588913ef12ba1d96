"""Convolutions reshaped to fill a CPU's vector lanes, and to multiply less."""

import math
import os

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shared_networks.engines.rewrites import winograd
from shared_networks.engines.rewrites.target import Target, channels_first, constant, flat


def fold_weight(weight: Tensor, fold: int, in_fold: int = 1) -> Tensor:
    """A size-keeping kernel that gives `fold` neighbours along x as channels, from `in_fold` neighbours as channels."""
    extra = -(weight.shape[-1] // 2) % in_fold
    wide = torch.cat([F.pad(weight, (extra + step, extra + fold - 1 - step)) for step in range(fold)])
    return wide.unflatten(-1, (-1, in_fold)).movedim(-1, 1).flatten(1, 2)


def _best_fold(out_channels: int, taps: int, width: int, lanes: int) -> tuple[int, float]:
    """The fold with the fewest multiplies, idle lanes included; and that count, for a voxel, row and input channel."""

    def cost(fold: int) -> float:
        vectors = math.ceil(fold * out_channels / lanes)
        return (vectors + float(os.environ.get("VP", 0.2))) * lanes * (taps + fold - 1) / fold

    fold = min((fold for fold in (1, 2, 4, 8) if width % fold == 0), key=cost)
    return fold, cost(fold)


class Conv(nn.Module):
    """A dense, size-keeping convolution of a (1, C, *grid) tensor, then an optional addend and leaky ReLU."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None, grid: list[int], target: Target, leak: float | None = None
    ) -> None:
        super().__init__()
        self.grid, self.leak, self.graph = grid, leak, target.graph
        self.out_channels, self.in_channels, *kernel = weight.shape
        self.fold, row_cost = _best_fold(self.out_channels, kernel[2], grid[2], target.lanes)
        # Folding the input too lengthens the inner loop. It adds zero taps unless the kernel's reach divides evenly.
        self.in_fold = self.fold if self.in_channels < 4 or kernel[2] == 1 else math.gcd(self.fold, kernel[2] // 2)
        self.padding = (kernel[0] // 2, kernel[1] // 2, -(-(kernel[2] // 2) // self.in_fold))
        weight = fold_weight(weight, self.fold, self.in_fold)
        self.bias = None if bias is None else constant(bias.repeat(self.fold))

        plane_cost = row_cost * kernel[1] * self.in_channels
        growth = (winograd.TILE + kernel[0] - 1) * math.ceil(grid[0] / winograd.TILE) / grid[0]
        transform_cost = growth * (grid[0] + float(os.environ.get("TC", 24))) * (self.in_channels + self.out_channels)
        self.points = nn.ParameterList()
        if (
            target.graph
            and not target.bf16  # which would round the products before they cancel
            and kernel[0] <= 7
            and math.prod(grid) >= 512
            and growth * plane_cost + transform_cost < 0.9 * kernel[0] * plane_cost
        ):
            spread, filters, collect = winograd.transforms(grid[0], kernel[0])
            self.spread, self.collect = constant(spread), constant(collect)
            self.points.extend(map(constant, torch.einsum("pz,oizyx->poiyx", filters, weight.double()).float()))
        else:
            self.weight = nn.Parameter(weight.contiguous(memory_format=torch.channels_last_3d), False)

    def forward(self, x: Tensor, addend: Tensor | None = None) -> Tensor:
        if self.points:
            y = self._by_winograd(x)
            y = self._finish(y if addend is None else y + flat(addend, self.grid[0], -1))
            return channels_first(y, 1, *self.grid, self.out_channels)
        if self.in_fold > 1 or not self.graph:
            x = self._folded(x, self.in_fold)
        stride = (1, 1, self.fold // self.in_fold)
        if self.graph or not torch.backends.mkldnn.is_available():
            y = F.conv3d(x, self.weight, self.bias, stride, self.padding)
        else:  # for one narrow window, PyTorch would choose its slow fallback
            y = torch.mkldnn_convolution(x, self.weight, self.bias, self.padding, stride, (1, 1, 1), 1)
        y = self._finish(y if addend is None else y.add_(self._folded(addend, self.fold)))
        return y if self.fold == 1 else channels_first(flat(y, -1), 1, *self.grid, self.out_channels)

    def _folded(self, x: Tensor, fold: int) -> Tensor:
        depth, height, width = self.grid
        return x if fold == 1 and self.graph else channels_first(flat(x, -1), 1, depth, height, width // fold, -1)

    def _finish(self, y: Tensor) -> Tensor:
        return y if self.leak is None else F.leaky_relu_(y, self.leak)

    def _by_winograd(self, x: Tensor) -> Tensor:
        """Along z, where both transforms are matrix products over whole slices, with a 2D convolution for each point."""
        depth, height, width = self.grid
        tiles = math.ceil(depth / winograd.TILE)
        products = []
        for part, weight in zip((self.spread @ flat(x, depth, -1)).split(tiles), self.points, strict=True):
            planes = channels_first(part, tiles, height, width // self.in_fold, -1)
            bias = None if products else self.bias
            products.append(
                flat(F.conv2d(planes, weight, bias, (1, self.fold // self.in_fold), self.padding[1:]), tiles, -1)
            )
        return self.collect @ torch.cat(products)


class Upsample(nn.Module):
    """A transposed convolution as a plain one on the coarse grid, with an output for each position within a stride."""

    def __init__(self, up: nn.ConvTranspose3d, grid: list[int], target: Target) -> None:
        super().__init__()
        self.grid, self.stride = grid, up.stride
        weight = up.weight.transpose(0, 1)
        for taps, stride, padding in zip(up.kernel_size, up.stride, map(int, up.padding), strict=True):
            reach = max((taps - 1 - padding) // stride, (padding + stride - 1) // stride)
            tap = torch.arange(stride).unsqueeze(1) + padding - stride * torch.arange(-reach, reach + 1)
            tap = torch.where((tap >= 0) & (tap < taps), tap, taps)
            weight = F.pad(weight.movedim(2, -1), (0, 1))[..., tap]  # each axis in turn becomes (phase, tap)
        self.conv = Conv(weight.permute(2, 4, 6, 0, 1, 3, 5, 7).flatten(0, 3), None, grid, target)

    def forward(self, x: Tensor) -> Tensor:
        (depth, height, width), (z, y, step) = self.grid, self.stride
        phases = flat(self.conv(x), depth, height, width, z, y, -1)
        return channels_first(phases.permute(0, 3, 1, 4, 2, 5), 1, depth * z, height * y, width * step, -1)
