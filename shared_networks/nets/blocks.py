"""The residual block that both networks use."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

LEAK = 0.01
Kernel = tuple[int, int, int]
CUBE: Kernel = (3, 3, 3)


def half_of(kernel: Kernel) -> Kernel:
    """The padding that keeps a grid's size."""
    z, y, x = kernel
    return z // 2, y // 2, x // 2


class ResBlock(nn.Module):
    """Two dense convolutions with norms, and a shortcut that is a 1³ convolution only if the width changes."""

    def __init__(
        self, in_width: int, out_width: int, kernel: Kernel = CUBE, norm: type[nn.Module] = nn.BatchNorm3d
    ) -> None:
        super().__init__()

        def normed(width: int, size: Kernel) -> nn.Sequential:
            return nn.Sequential(nn.Conv3d(width, out_width, size, padding=half_of(size), bias=False), norm(out_width))

        self.first = normed(in_width, kernel)
        self.second = normed(out_width, kernel)
        self.shortcut = nn.Sequential() if in_width == out_width else normed(in_width, (1, 1, 1))
        self.leak = LEAK

    def forward(self, x: Tensor) -> Tensor:
        return F.leaky_relu(self.second(F.leaky_relu(self.first(x), self.leak)) + self.shortcut(x), self.leak)


class Join(nn.Module):
    """A residual block on two concatenated inputs of one width."""

    def __init__(self, width: int, kernel: Kernel = CUBE) -> None:
        super().__init__()
        self.res = ResBlock(2 * width, width, kernel)

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        return self.res(torch.cat([x, skip], dim=1))


class Refine(nn.Module):
    """How an attention block ends: residual blocks, channel dropout and a 1³ convolution, added to their input."""

    def __init__(self, width: int, res_blocks: int, dropout: float) -> None:
        super().__init__()
        self.res = nn.Sequential(*(ResBlock(width, width) for _ in range(res_blocks)))
        self.drop = nn.Dropout3d(float(dropout))
        self.mix = nn.Conv3d(width, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.mix(self.drop(self.res(x)))
