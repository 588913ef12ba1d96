"""Residual blocks with their batch norms folded away."""

import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from shared_networks.engines.rewrites.convolutions import Conv
from shared_networks.engines.rewrites.target import Target, constant, flat, channels_first
from shared_networks.nets.blocks import LEAK, Refine, ResBlock


def _folded(layers: nn.Sequential, grid: list[int], target: Target, leak: float | None) -> Conv:
    conv, norm = layers
    weight, bias = fuse_conv_bn_weights(
        conv.weight, None, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
    )
    return Conv(weight, bias, grid, target, leak)


class FoldedRes(nn.Module):
    def __init__(self, block: ResBlock, grid: list[int], target: Target) -> None:
        super().__init__()
        self.first = _folded(block.first, grid, target, LEAK)
        self.second = _folded(block.second, grid, target, LEAK)
        self.shortcut = _folded(block.shortcut, grid, target, None) if block.shortcut else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.second(self.first(x), self.shortcut(x))


class FoldedRefine(nn.Module):
    def __init__(self, block: Refine, grid: list[int], target: Target) -> None:
        super().__init__()
        self.res = nn.Sequential(*(FoldedRes(res, grid, target) for res in block.res))
        self.mix = Conv(block.mix.weight, block.mix.bias, grid, target)

    def forward(self, x: Tensor) -> Tensor:
        return self.mix(self.res(x), x)
