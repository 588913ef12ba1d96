"""One LHU-Net over a volume: its convolutions once, in tiles, and its hybrid blocks in blended windows."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

from shared_networks.engines.runner import Runner
from shared_networks.inference.predicting.streams import Boxed, Stream
from shared_networks.inference.predicting.tiles import Tiles
from shared_networks.inference.predicting.work import Work
from shared_networks.inference.windows import Windows
from shared_networks.nets.stages import Deep, Stage, levels_to_share, stages_of

_KEPT_VOXELS = 2**21  # of a stage's tiles of all sizes, at full resolution: each size's engine holds memory
_RESTING_FROM = 2**23  # voxels: the rows of a volume this large need the memory of the engines that are idle


class SharedLevels:
    """With `fitted`, tiles take the size that suits the volume, and otherwise the patch's where they can."""

    def __init__(
        self, network: nn.Module, classify: bool, overlap: float, fitted: bool, make: Callable[..., Runner]
    ) -> None:
        self.stages = stages_of(network, levels_to_share(network), classify)
        self.cell = next(stage.scale for stage in self.stages if isinstance(stage, Deep))
        self._overlap, self._fitted, self._make = overlap, fitted, make
        self._runners: dict[Stage, dict[tuple[int, ...], Runner]] = {stage: {} for stage in self.stages}

    @property
    def runners(self) -> list[Runner]:
        return [runner for kept in self._runners.values() for runner in kept.values()]

    def keeps_sizes(self, shape: Sequence[int]) -> bool:
        """Whether a box of this shape is cut into tiles of the patch's size alone."""
        tiled = (stage for stage in self.stages if stage.reach)
        return all(list(Tiles(stage, stage.scaled(shape), 0, self._fitted).patch) == stage.grid for stage in tiled)

    def __call__(self, volume: Boxed, axis: int, work: Work) -> Iterator[Tensor]:
        """Slabs along `axis`, for a box that holds a patch, and whose sides are multiples of `self.cell`."""
        streams: dict[str, Boxed | Stream] = {"image": volume}
        device = volume.image.device
        rests = device.type == "cpu" and math.prod(volume.shape) > _RESTING_FROM
        for stage in self.stages:
            shape = stage.scaled(volume.shape)
            readers = [(streams[port.name], streams[port.name].add_reader()) for port in stage.inputs]
            if stage.reach is None:
                # A hybrid block above the deep levels gets its context from them, and needs half their overlap.
                overlap = self._overlap if isinstance(stage, Deep) else self._overlap / 2
                windows = Windows(shape, stage.grid, overlap, axis=axis)
                outputs = self._outputs(stage, windows, readers, work, rests)
                slabs = windows.blended(outputs, stage.output.channels, device)
            else:
                tiles = Tiles(stage, shape, axis, self._fitted)
                slabs = tiles.joined(self._outputs(stage, tiles, readers, work, rests), device)
            streams[stage.output.name] = Stream(slabs, axis)
        return slabs

    def _runner(self, stage: Stage, grid: tuple[int, ...]) -> Runner:
        kept, sized = self._runners[stage], stage.on(grid)
        kept[grid] = kept.pop(grid) if grid in kept else self._make(sized, sized.window_shape)
        while len(kept) > 1 and sum(map(math.prod, kept)) * math.prod(stage.scale) > _KEPT_VOXELS:
            del kept[next(iter(kept))]
        return kept[grid]

    def _outputs(
        self,
        stage: Stage,
        layout: Tiles | Windows,
        readers: Sequence[tuple[Boxed | Stream, int]],
        work: Work,
        rests: bool,
    ) -> Iterator[Tensor]:
        """For each of the layout's corners. With `rests`, the engine gives its working memory back after each row."""
        sized, runner, axis = stage.on(layout.patch), self._runner(stage, layout.patch), layout.axis
        waiting = deque(layout.corners)
        while waiting:
            batch = [waiting.popleft() for _ in range(min(runner.batch_size, len(waiting)))]
            packed = torch.empty(len(batch), *sized.window_shape, device=runner.device)
            for port, parts, (stream, reader) in zip(stage.inputs, sized.unpack(packed), readers, strict=True):
                for corner, part in zip(batch, parts, strict=True):
                    stream.read([first // step for first, step in zip(corner, port.shrink, strict=True)], part)
                stream.advance(reader, waiting[0][axis] // port.shrink[axis] if waiting else math.inf)
            outputs = work.run(runner, packed)
            del packed, parts, part
            if rests and not (waiting and waiting[0][axis] == batch[-1][axis]):
                outputs = outputs.clone()
                runner.rest()
            work.advance(len(batch) / len(layout.corners) / len(self.stages))
            yield from outputs
            del outputs
