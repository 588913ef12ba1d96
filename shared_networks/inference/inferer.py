"""The inferer of every bundle: windows on the fastest engine, streamed into a mask on the scan's grid."""

import itertools
import logging
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from monai.inferers import Inferer
from torch import Tensor, nn
from tqdm import tqdm

from shared_networks.engines.runner import Runner
from shared_networks.errors import InputError
from shared_networks.inference.origin import Origin, origin_of
from shared_networks.inference.outputs import Outputs
from shared_networks.inference.restore import Readout, restore
from shared_networks.inference.windows import Windows
from shared_networks.recipe import Inference, Task
from shared_networks.values import checked

log = logging.getLogger(__name__)


class StreamingInferer(Inferer):
    """Given one image from the bundle's preprocessing, returns its mask: (1, frames, i, j, k) label values.

    Any other tensor (B, C, z, y, x) gets class scores on its own grid, as from a sliding-window inferer.
    The network may be a `ModuleList`, whose members are averaged.
    """

    def __init__(
        self,
        task: Task,
        roi_size: Sequence[int],
        overlap: float = 0.5,
        blend: str = "logits",
        mirror: bool = False,
        mirror_axes: Sequence[int] = (),
        skip_air: bool = True,
        engine: str = "auto",
        precision: str = "auto",
        bundle_root: Path | str | None = None,
        outputs: Outputs | None = None,
    ) -> None:
        super().__init__()
        mirror = checked("mirror", mirror, bool)
        if mirror and not mirror_axes:
            raise InputError("This bundle trains without mirroring, so it cannot segment with it. Leave out --mirror.")
        self.settings = Inference().but(overlap=overlap, blend=blend, mirror_axes=mirror_axes if mirror else ())
        self.task, self.roi_size, self.skip_air = task, tuple(roi_size), checked("skip_air", skip_air, bool)
        self.engine, self.precision, self.bundle_root, self.outputs = engine, precision, bundle_root, outputs
        self.scans_ahead = 0  # set by whoever knows, so that an engine is built where it will repay
        self.engine_seconds = 0.0  # over all calls. A GPU is not waited for.
        self._flips: list[tuple[int, ...]] = []
        self._runners: list[Runner] = []
        self._built_for: object = None
        self._readout: Readout

    @property
    def engine_name(self) -> str:
        return self._runners[0].name if self._runners else ""

    def describe(self) -> dict[str, Any]:
        """The settings on which a mask depends."""
        chosen = {"skip_air": self.skip_air, "engine": self.engine, "precision": self.precision}
        return self.settings.model_dump(mode="json") | chosen

    def __call__(self, inputs: Tensor, network: Any, *args: Any, **kwargs: Any) -> Tensor:
        origin = origin_of(inputs)
        images = inputs.as_subclass(Tensor).float()
        with torch.no_grad(), torch.autocast(images.device.type, enabled=False):
            self.load(network, images.device)
            if origin is None or images.shape[2:] != origin.filled.shape:
                return torch.stack([self._scores(image) for image in images])
            return self._mask(images[0], origin)

    def load(self, network: nn.Module, device: torch.device) -> None:
        """Make the engines, unless they already hold these weights."""
        tensors = [*network.parameters(), *network.buffers()]
        state = (device, [(tensor.data_ptr(), tensor._version) for tensor in tensors])
        if self._built_for == (network, state):
            return
        members = list(network) if isinstance(network, nn.ModuleList) else [network]
        wanted = self.settings.mirror_axes
        axes = [axis for axis in wanted if all(axis in getattr(m, "trained_mirror_axes", wanted) for m in members)]
        if len(axes) < len(wanted):
            log.warning(
                "Mirroring along %d of %d axes: the weights were not trained with the rest.", len(axes), len(wanted)
            )
        dims = [axis + 2 for axis in axes]
        self._flips = [flip for count in range(len(dims) + 1) for flip in itertools.combinations(dims, count)]
        classes, as_logits = len(self.task.label_values), self.settings.blend == "logits"
        classifier: Any = getattr(network, "classifier", None)
        # Features are blended in place of logits where they are fewer: memory then does not grow with the classes.
        features = as_logits and getattr(classifier, "in_channels", classes) < classes
        shape = (len(self.task.channels), *self.roi_size)
        self._runners = [
            Runner(member, shape, device, self.engine, self.precision, features, self.bundle_root) for member in members
        ]
        self._readout = Readout.identity(classes, device, as_logits)
        if self._runners[0].gives_features:
            self._readout = Readout(
                classifier.weight.detach().flatten(1).to(device), classifier.bias.detach().to(device)
            )
        self._built_for = (network, state)

    def _mask(self, image: Tensor, origin: Origin) -> Tensor:
        filled = origin.filled if self.skip_air else None
        windows = Windows(image.shape[1:], self.roi_size, self.settings.overlap, filled)
        readout = self._readout.with_unreached() if windows.skipped else self._readout
        mask = origin.empty_mask(self.task)
        origin.windows_run, origin.windows_skipped = len(windows.corners) * len(mask), windows.skipped * len(mask)
        with self._progress(origin.windows_run, origin.name) as bar:
            for index, frame in enumerate(image.split(len(self.task.channels))):
                path = self.outputs.probabilities_path(origin.name, index, len(mask)) if self.outputs else None
                slabs = self._blend(frame, windows, bar)
                restore(slabs, windows.axis, readout, origin.placement, origin.header, self.task, mask[index], path)
        return origin.attach(torch.from_numpy(mask)[None], origin.header.grid.affine, restored=True)

    def _scores(self, image: Tensor) -> Tensor:
        windows = Windows(image.shape[1:], self.roi_size, self.settings.overlap)
        with self._progress(len(windows.corners), "Windows") as bar:
            return torch.cat([self._readout(slab) for slab in self._blend(image, windows, bar)], windows.axis + 1)

    def _progress(self, windows: int, name: str) -> tqdm:
        for runner in self._runners:
            runner.expect(windows * len(self._flips) * (1 + self.scans_ahead))
        return tqdm(total=windows, desc=name, unit="window", leave=False, delay=3, disable=None)

    def _blend(self, image: Tensor, windows: Windows, bar: tqdm) -> Iterator[Tensor]:
        def predict(batch: Tensor) -> Tensor:
            passes = [(runner, flip) for runner in self._runners for flip in self._flips]
            total = self._predict(batch, *passes[0])
            if len(passes) > 1:
                total = total.to(torch.float32, copy=True)  # an engine reuses its output
                for runner, flip in passes[1:]:
                    total += self._predict(batch, runner, flip)
                total /= len(passes)
            bar.update(len(batch))
            return total

        return windows.blend(image, predict, lambda: self._runners[0].batch_size, self._readout.weight.shape[1])

    def _predict(self, batch: Tensor, runner: Runner, flip: tuple[int, ...]) -> Tensor:
        start = time.perf_counter()
        out = runner(batch.flip(flip)).flip(flip) if flip else runner(batch)
        self.engine_seconds += time.perf_counter() - start
        return out if self._readout.gives_logits else out.float().softmax(1)
