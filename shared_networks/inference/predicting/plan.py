"""How one volume is to be computed: its windows, and the box in which they share the fine levels, if that pays."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from shared_networks.inference.windows import Windows

_LEAST_OVERLAP = 2  # how often windows must cover a voxel, on average, to outweigh the tiles' halos
FEWEST_WINDOWS = 8  # in all passes. With fewer, as for most frames in the papers' patch, tiles save little.
LEAST_WORK = 2**20  # voxels in all those windows. With fewer, an engine for each stage costs more than it saves.
_MOST_HELD_VALUES = 2**28  # several passes are summed over the whole box, where whole windows would stream


@dataclass(frozen=True)
class Plan:
    windows: Windows
    passes: int
    box: tuple[slice, ...] | None = None  # of the padded volume, which it may overhang

    @classmethod
    def shared(cls, windows: Windows, passes: int, cell: Sequence[int], channels: int) -> "Plan":
        """With the body's box, grown to a multiple of `cell`. Where whole windows are the better way, with none."""
        box = []
        for body, size, step in zip(windows.body, windows.padded, cell, strict=True):
            missing = (body.start - body.stop) % step
            side = body.stop - body.start + missing
            first = max(min(body.start - missing // 2, size - side), min(0, (size - side) // 2))
            box.append(slice(first, first + side))
        voxels = math.prod(span.stop - span.start for span in box)
        covered = len(windows.corners) * math.prod(windows.patch)
        pays = covered >= _LEAST_OVERLAP * voxels
        pays &= passes * covered >= LEAST_WORK and passes * len(windows.corners) >= FEWEST_WINDOWS
        fits = passes == 1 or channels * voxels <= _MOST_HELD_VALUES
        return cls(windows, passes, tuple(box) if pays and fits else None)

    @property
    def axis(self) -> int:
        return self.windows.axis

    @property
    def leaves_air(self) -> bool:
        """Whether some voxels get no prediction."""
        if self.box is None:
            return bool(self.windows.skipped)
        spans = zip(self.box, self.windows.before, self.windows.shape, strict=True)
        return any(span.start > before or span.stop < before + size for span, before, size in spans)
