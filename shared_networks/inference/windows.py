"""Sliding windows, blended slab by slab, so that only one row of windows is ever held."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

Box = tuple[slice, ...]


class Windows:
    """Evenly spread windows over a volume, which is padded on both sides where it is smaller than the patch."""

    def __init__(
        self, shape: Sequence[int], patch: Sequence[int], overlap: float, filled: Tensor | None = None
    ) -> None:
        """Windows are skipped where `filled` (z, y, x) shows only the air around the patient."""
        self.shape, self.patch = tuple(shape), tuple(patch)
        self.padded = tuple(map(max, shape, patch))
        self.before = [(padded - size) // 2 for padded, size in zip(self.padded, shape, strict=True)]
        self.starts = [_starts(size, side, overlap) for size, side in zip(self.padded, patch, strict=True)]
        self.axis = int(np.argmax(np.divide(self.padded, patch)))  # along which the slabs are smallest
        corners = list(itertools.product(*self.starts))
        air = None if filled is None or len(corners) == 1 else ~filled.cpu().numpy()
        self.corners = [corner for corner in corners if air is None or not self._is_outside(air, corner)]
        self.skipped = len(corners) - len(self.corners)

    def _is_outside(self, air: np.ndarray, corner: Sequence[int]) -> bool:
        """Nothing but air, from the window to a side of the scan: air within the body does not count."""
        box = [slice(max(0, c - b), c - b + p) for c, b, p in zip(corner, self.before, self.patch, strict=True)]
        return bool(air[tuple(box)].all()) and any(
            air[(*box[:axis], way, *box[axis + 1 :])].all()
            for axis in (1, 2)
            for way in (slice(0, box[axis].start), slice(box[axis].stop, None))
        )

    def blend(
        self, image: Tensor, predict: Callable[[Tensor], Tensor], batch_size: Callable[[], int], channels: int
    ) -> Iterator[Tensor]:
        """Yield the Gaussian-weighted mean of the predictions for `image` (C, z, y, x), in slabs along `self.axis`.

        If windows were skipped, an extra last channel is 1 where no window reached. A slab is valid until the next.
        """
        sides = zip(self.before, self.padded, self.shape, strict=True)
        pads = [pad for before, padded, size in reversed(list(sides)) for pad in (before, padded - size - before)]
        image = F.pad(image, pads) if any(pads) else image
        axis, depth, starts = self.axis, self.patch[self.axis], self.starts[self.axis]
        size = [depth if other == axis else side for other, side in enumerate(self.padded)]
        sums = image.new_zeros(channels + 1, *size)  # the last channel sums the weights
        weight = _gaussian(self.patch).to(image.device)
        predictions = self._predictions(image, predict, batch_size)
        for start, following in zip(starts, [*starts[1:], self.padded[axis]], strict=True):
            for corner in (corner for corner in self.corners if corner[axis] == start):
                box = self._box([0 if other == axis else first for other, first in enumerate(corner)])
                sums[:-1][box].addcmul_(next(predictions), weight)
                sums[-1][box].add_(weight)
            done = following - start
            yield self._finish(sums.narrow(axis + 1, 0, done), start)
            if following < self.padded[axis]:
                _shift(sums, axis + 1, done)

    def _predictions(
        self, image: Tensor, predict: Callable[[Tensor], Tensor], batch_size: Callable[[], int]
    ) -> Iterator[Tensor]:
        waiting = iter(sorted(self.corners, key=lambda corner: corner[self.axis]))
        while batch := list(itertools.islice(waiting, batch_size())):
            yield from predict(torch.stack([image[self._box(corner)] for corner in batch]))

    def _box(self, corner: Sequence[int]) -> tuple:
        return (..., *(slice(first, first + side) for first, side in zip(corner, self.patch, strict=True)))

    def _finish(self, sums: Tensor, start: int) -> Tensor:
        firsts = [before - start * (axis == self.axis) for axis, before in enumerate(self.before)]
        z, y, x = (slice(max(0, first), first + n) for first, n in zip(firsts, self.shape, strict=True))
        sums = sums[:, z, y, x]
        if not self.skipped:
            return sums[:-1].div_(sums[-1])
        unreached = sums[-1] == 0
        sums[:-1].div_(sums[-1].masked_fill_(unreached, 1))
        sums[-1] = unreached
        return sums


def _starts(size: int, side: int, overlap: float) -> list[int]:
    count = math.ceil((size - side) / max(1, side * (1 - overlap)) - 1e-9) + 1
    return np.linspace(0, size - side, count).round().astype(int).tolist()


def _gaussian(patch: Sequence[int]) -> Tensor:
    z, y, x = (torch.exp(-0.5 * ((torch.arange(side) - (side - 1) / 2) / (side / 8)) ** 2) for side in patch)
    return z[:, None, None] * y[:, None] * x


def _shift(sums: Tensor, dim: int, rows: int) -> None:
    """Drop the first rows and append zeros, in place, in steps that do not overlap."""
    kept = sums.shape[dim] - rows
    for first in range(0, kept, rows):
        count = min(rows, kept - first)
        sums.narrow(dim, first, count).copy_(sums.narrow(dim, first + rows, count))
    sums.narrow(dim, kept, rows).zero_()
