"""LHU-Net as a chain of stages, so that its fine levels can run once over a volume and only the rest in windows.

With batch norm, a convolution gives the same wherever its tile lies. Only a hybrid block needs the patch's size.
"""

import copy
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from torch import Tensor, nn

from shared_networks.nets.arguments import grids_of
from shared_networks.nets.hybrid import HybridBlock
from shared_networks.nets.lhunet import LHUNet

# Both by measured Dice. Deeper levels learned on grids that are mostly border, and cost little in windows anyway.
MOST_LEVELS = 3
FEWEST_VOXELS = 512  # of a window at the first level that is not shared
_SAME = (1, 1, 1)


class Port(NamedTuple):
    """A volume that a stage reads or writes. Its grid is the stage's own, divided by `shrink`."""

    name: str
    channels: int
    shrink: Sequence[int] = _SAME


class Stage(nn.Module):
    """Maps its inputs, packed into one tensor of `window_shape` so that any engine can run it, to (B, C, z, y, x).

    An output depends on inputs up to `reach` voxels away. Without a `reach`, it depends on the whole `grid`.
    """

    reach: list[int] | None = None

    def __init__(self, network: LHUNet, level: int, inputs: Sequence[Port], output: Port) -> None:
        super().__init__()
        self.inputs, self.output = inputs, output
        self.scale = [math.prod(stride[axis] for stride in network.strides[:level]) for axis in range(3)]
        self.grid = self.scaled(network.patch_size)

    def scaled(self, shape: Sequence[int]) -> list[int]:
        """A shape at full resolution, on this stage's grid."""
        return [side // step for side, step in zip(shape, self.scale, strict=True)]

    def on(self, grid: Sequence[int]) -> Self:
        """The same layers, for tiles of another size."""
        twin = copy.copy(self)
        twin.grid = list(grid)
        return twin

    def grid_of(self, port: Port) -> list[int]:
        return [side // step for side, step in zip(self.grid, port.shrink, strict=True)]

    @property
    def cell(self) -> list[int]:
        """A tile starts and ends on a multiple of this."""
        return [max(port.shrink[axis] for port in (*self.inputs, self.output)) for axis in range(3)]

    @property
    def window_shape(self) -> tuple[int, ...]:
        return (1, 1, 1, sum(self._sizes()))

    def _sizes(self) -> list[int]:
        return [port.channels * math.prod(self.grid_of(port)) for port in self.inputs]

    def unpack(self, packed: Tensor) -> list[Tensor]:
        """Channels-last views (B, C, z, y, x), one for each input."""
        parts = packed.flatten(1).split(self._sizes(), 1) if len(self.inputs) > 1 else [packed]
        return [
            part.reshape(-1, *self.grid_of(port), port.channels).movedim(4, 1)
            for part, port in zip(parts, self.inputs, strict=True)
        ]

    def forward(self, packed: Tensor) -> Tensor:
        return self.compute(*self.unpack(packed))

    def compute(self, *inputs: Tensor) -> Tensor:
        raise NotImplementedError


class Down(Stage):
    """An encoder level's residual block and pooling."""

    def __init__(self, network: Any, level: int) -> None:
        below = Port(f"down{level + 1}", _width(network, level + 1), network.strides[level])
        super().__init__(network, level, [_skip(network, level)], below)
        self.stem = nn.Identity() if level else network.stem
        self.block, self.pool = network.encoder[level][:2]
        self.reach = _reach(self.block)

    def compute(self, *inputs: Tensor) -> Tensor:
        return self.pool(self.block(self.stem(inputs[0])))


class Deep(Stage):
    """From just after the pooling that leads to `level`, down and back up to that level."""

    def __init__(self, network: Any, level: int) -> None:
        super().__init__(network, level, [_skip(network, level)], Port(f"up{level}", _width(network, level)))
        self.entry = nn.Sequential(*network.encoder[level - 1][2:])
        self.encoder = nn.ModuleList(network.encoder[level:])
        self.decoder = nn.ModuleList(network.decoder[: len(self.encoder)])

    def compute(self, *inputs: Tensor) -> Tensor:
        x, skips = self.entry(inputs[0]), []
        for level in self.encoder:
            skips.append(x)
            x = level(x)
        for level in self.decoder:
            x = level(x, skips.pop())
        return x


class Up(Stage):
    """A decoder level, less any hybrid block."""

    def __init__(self, network: Any, level: int) -> None:
        below = Port(f"up{level + 1}", _width(network, level + 1), network.strides[level])
        decoder = network.decoder[-1 - level]
        name = f"joined{level}" if isinstance(decoder.hybrid, HybridBlock) else f"up{level}"
        super().__init__(network, level, [below, _skip(network, level)], Port(name, _width(network, level)))
        self.up, self.join = decoder.up, decoder.join
        self.reach = [near + taps // 2 for near, taps in zip(_reach(self.join.res), self.up.kernel_size, strict=True)]

    def compute(self, *inputs: Tensor) -> Tensor:
        return self.join(self.up(inputs[0]), inputs[1])


class Hybrid(Stage):
    """The decoder's finest hybrid block, where it lies above the deep levels."""

    def __init__(self, network: Any, level: int) -> None:
        width = _width(network, level)
        super().__init__(network, level, [Port(f"joined{level}", width)], Port(f"up{level}", width))
        self.block = network.decoder[-1 - level].hybrid

    def compute(self, *inputs: Tensor) -> Tensor:
        return self.block(inputs[0])


class Out(Up):
    """The finest decoder level and the Out block. Its skip costs less to compute again than to keep."""

    def __init__(self, network: Any, classify: bool) -> None:
        super().__init__(network, 0)
        self.output = Port("out", network.classifier.out_channels if classify else _width(network, 0))
        self.stem, self.image_skip, self.out = network.stem, network.image_skip, network.out
        self.classifier = network.classifier if classify else nn.Identity()
        reaches = zip(self.reach or (), _reach(self.image_skip), _reach(self.out.res), strict=True)
        self.reach = [max(decoder, skip) + out for decoder, skip, out in reaches]

    def compute(self, *inputs: Tensor) -> Tensor:
        below, image = inputs
        return self.classifier(self.out(super().compute(below, self.stem(image)), self.image_skip(image)))


def shareable_levels(network: Any) -> int:
    """The most levels that `stages_of` takes. Their encoder blocks must be convolutions alone."""
    if type(network) is not LHUNet or network.window_shape[1:] != network.patch_size:
        return 0
    plain = sum(not isinstance(level.hybrid, HybridBlock) for level in network.decoder)
    return min(plain + 1, len(network.encoder) - 1) if plain else 0


def levels_to_share(network: Any) -> int:
    levels = min(MOST_LEVELS, shareable_levels(network))
    while levels and math.prod(grids_of(network.patch_size, network.strides)[levels]) < FEWEST_VOXELS:
        levels -= 1
    return levels


def stages_of(network: Any, levels: int, classify: bool) -> list[Stage]:
    """In order, from the volume "image" to "out". The first `levels` are taken out of the deep stage's windows."""
    stages: list[Stage] = [*(Down(network, level) for level in range(levels)), Deep(network, levels)]
    for level in range(levels - 1, 0, -1):
        stages.append(Up(network, level))
        if isinstance(network.decoder[-1 - level].hybrid, HybridBlock):
            stages.append(Hybrid(network, level))
    return [*stages, Out(network, classify)]


def exported_stages(network: Any) -> list[Stage]:
    """Those that get an engine ahead of time. Like a whole network's export, the last gives logits."""
    levels = levels_to_share(network)
    return stages_of(network, levels, classify=True) if levels else []


def _width(network: Any, level: int) -> int:
    return network.encoder[level - 1][0].first[0].out_channels if level else network.classifier.in_channels


def _skip(network: Any, level: int) -> Port:
    return Port(f"down{level}", _width(network, level)) if level else Port("image", network.window_shape[0])


def _reach(block: Any) -> list[int]:
    return [2 * (taps // 2) for taps in block.first[0].kernel_size]
