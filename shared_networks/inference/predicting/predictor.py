"""A network's blended prediction for a volume, over every member and flip, by whichever way the plan says."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from shared_networks.engines.runner import Runner
from shared_networks.inference.passes import flips_of, mean_of_passes, members_of
from shared_networks.inference.predicting.plan import Plan
from shared_networks.inference.predicting.shared import SharedLevels
from shared_networks.inference.predicting.streams import Boxed, overlap_of
from shared_networks.inference.predicting.work import Work
from shared_networks.inference.restore import Readout
from shared_networks.inference.windows import Windows, rows_in_a_slab
from shared_networks.nets.stages import levels_to_share
from shared_networks.recipe import Inference


class Predictor:
    """`make` gives the runner for a module and the shape of its input.

    Engines that were `exported` ahead of time give logits, and take only the patch's size.
    """

    def __init__(
        self,
        network: nn.Module,
        window_shape: Sequence[int],
        classes: int,
        settings: Inference,
        share: bool,
        device: torch.device,
        make: Callable[..., Runner],
        exported: bool,
    ) -> None:
        self._members, self._flips = members_of(network), flips_of(network, settings.mirror_axes)
        self._window_shape, self._overlap, self._make = list(window_shape), settings.overlap, make
        self._exported, as_logits = exported, settings.blend == "logits"
        classifier: Any = getattr(network, "classifier", None)
        # Features are blended in place of logits where they are fewer: memory then does not grow with the classes.
        self._features = as_logits and not exported and getattr(classifier, "in_channels", classes) < classes
        self._shared: list[SharedLevels] = []
        if share and as_logits and all(map(self._can_share, self._members)):
            # A GPU takes far longer to prepare for another size than to compute a few more tiles.
            fitted = device.type == "cpu" and not exported
            self._shared = [SharedLevels(m, not self._features, self._overlap, fitted, make) for m in self._members]
        else:
            self._features = self._whole[0].gives_features
        self._readout = Readout.identity(classes, device, as_logits)
        if self._features:
            self._readout = Readout(
                classifier.weight.detach().flatten(1).to(device), classifier.bias.detach().to(device)
            )
        self._channels = self._readout.weight.shape[1]

    def _can_share(self, member: Any) -> bool:
        """The members of an ensemble must lay their windows alike."""
        alike = getattr(member, "strides", None) == getattr(self._members[0], "strides", None)
        return alike and levels_to_share(member) > 0 and member.window_shape == self._window_shape

    @property
    def shares(self) -> bool:
        return bool(self._shared)

    @property
    def runners(self) -> list[Runner]:
        """Those made so far."""
        return [*vars(self).get("_whole", ()), *(runner for member in self._shared for runner in member.runners)]

    @cached_property
    def _whole(self) -> list[Runner]:
        return [self._make(member, self._window_shape, prefer_features=self._features) for member in self._members]

    def plan(self, shape: Sequence[int], filled: Tensor | None) -> Plan:
        windows = Windows(shape, self._window_shape[1:], self._overlap, filled)
        whole = Plan(windows, len(self._members) * len(self._flips))
        if not self._shared:
            return whole
        plan = Plan.shared(windows, whole.passes, self._shared[0].cell, self._channels)
        if self._exported and plan.box and not self._shared[0].keeps_sizes([s.stop - s.start for s in plan.box]):
            return whole
        return plan

    def __call__(self, image: Tensor, plan: Plan, work: Work) -> tuple[Iterator[Tensor], Readout]:
        """Slabs of `image`'s grid along the plan's axis, and what turns them into scores."""
        work.begin(plan)
        slabs = self._in_box(image, plan, work) if plan.box else self._in_windows(image, plan.windows, work)
        return slabs, self._readout.with_unreached() if plan.leaves_air else self._readout

    def _in_windows(self, image: Tensor, windows: Windows, work: Work) -> Iterator[Tensor]:
        def forward(runner: Runner, batch: Tensor) -> Tensor:
            out = work.run(runner, batch)
            work.advance(len(batch) / len(windows.corners))
            return out if self._readout.gives_logits else out.float().softmax(1)

        predict = partial(mean_of_passes, [partial(forward, runner) for runner in self._whole], self._flips)
        return windows.blend(image, predict, lambda: self._whole[0].batch_size, self._channels)

    def _in_box(self, image: Tensor, plan: Plan, work: Work) -> Iterator[Tensor]:
        volume, axis = Boxed(plan.windows.pad(image), plan.box or ()), plan.axis
        if plan.passes == 1:
            return self._on_grid(self._shared[0](volume, axis, work), plan, image.device)
        total = image.new_zeros(*volume.shape, self._channels).movedim(3, 0)
        for member, flip in itertools.product(self._shared, self._flips):
            dims, done = [dim - 1 for dim in flip], 0
            for slab in member(volume.flipped(dims), axis, work):
                rows = slab.shape[axis + 1]
                first = volume.shape[axis] - done - rows if axis + 1 in dims else done
                total.narrow(axis + 1, first, rows).add_(slab.flip(dims) if dims else slab, alpha=1 / plan.passes)
                done += rows
        return self._on_grid(iter([total]), plan, image.device)

    def _on_grid(self, slabs: Iterator[Tensor], plan: Plan, device: torch.device) -> Iterator[Tensor]:
        """The box's slabs as the image's. If the plan leaves air, an extra last channel is 1 there."""
        axis, shape, channels = plan.axis, plan.windows.shape, self._channels + plan.leaves_air
        corner = [span.start - before for span, before in zip(plan.box or (), plan.windows.before, strict=True)]
        most, done = rows_in_a_slab(channels * shape[0] * shape[1] * shape[2] // shape[axis], device), 0

        def pieces(stop: int, slab: Tensor | None) -> Iterator[Tensor]:
            nonlocal done
            while done < min(stop, shape[axis]):
                size = [min(most, stop - done, side - done) if a == axis else side for a, side in enumerate(shape)]
                piece = torch.empty(channels, *size, device=device)
                if plan.leaves_air:
                    piece[:-1], piece[-1] = 0, 1
                if slab is not None:
                    place, kept = overlap_of(piece, slab, [at - done * (a == axis) for a, at in enumerate(corner)])
                    place[: self._channels], place[self._channels :] = kept, 0
                done += size[axis]
                yield piece

        yield from pieces(corner[axis], None)
        for slab in slabs:
            yield from pieces(corner[axis] + slab.shape[axis + 1], slab)
            corner[axis] += slab.shape[axis + 1]
            del slab  # before the next is made
        yield from pieces(shape[axis], None)
