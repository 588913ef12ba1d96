"""The inferer of every bundle: windows on the fastest engine, streamed into a mask on the scan's grid."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from monai.data import list_data_collate
from monai.inferers import Inferer
from torch import Tensor, nn

from shared_networks.engines.runner import ENGINES, Runner
from shared_networks.hosts import hosted_bundle
from shared_networks.inference.hosted import PlainNetwork
from shared_networks.inference.outputs import Outputs
from shared_networks.inference.passes import axes_to_mirror
from shared_networks.inference.predicting import cine
from shared_networks.inference.predicting.plan import Plan
from shared_networks.inference.predicting.predictor import Predictor
from shared_networks.inference.predicting.work import Work
from shared_networks.inference.prepared import prepared_scan
from shared_networks.inference.restore import restore
from shared_networks.nets.arguments import check_choice
from shared_networks.ops.slabs import bounded_convolutions
from shared_networks.recipe import Inference, Task
from shared_networks.values import checked

log = logging.getLogger(__name__)


class StreamingInferer(Inferer):
    """Given one image from the bundle's preprocessing, returns its mask: (1, frames, i, j, k) label values.

    Any other tensor (B, C, z, y, x) gets class scores on its own grid, as from a sliding-window inferer.
    The network may be a `ModuleList`, whose members are averaged. Unless `whole_windows` is asked for, the windows
    of an LHU-Net share its fine levels.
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
        whole_windows: bool | None = None,
    ) -> None:
        super().__init__()
        check_choice("engine", engine, ENGINES)
        check_choice("precision", precision, ("auto", "fp32"))
        axes = axes_to_mirror(mirror, mirror_axes)
        self.settings = Inference().but(overlap=overlap, blend=blend, mirror_axes=axes)
        self.task, self.roi_size, self.skip_air = task, tuple(roi_size), checked("skip_air", skip_air, bool)
        self.engine, self.precision, self.outputs = engine, precision, outputs
        hosted = hosted_bundle()
        self.bundle_root, self._plain_network = hosted or bundle_root, hosted and PlainNetwork(hosted)
        # Configs from before this option lack it. Those that reproduce a paper's table skip no air either.
        self.whole_windows = (
            not self.skip_air if whole_windows is None else checked("whole_windows", whole_windows, bool)
        )
        self.engine_name = ""  # of the last scan
        self._built_for: object = None
        self._predictor: Predictor

    def describe(self) -> dict[str, Any]:
        """The settings on which a mask depends."""
        chosen = ("skip_air", "whole_windows", "engine", "precision")
        return self.settings.model_dump(mode="json") | {name: getattr(self, name) for name in chosen}

    def __call__(self, inputs: Tensor, network: Any, *args: Any, **kwargs: Any) -> Tensor:
        scan, network = prepared_scan(inputs), self._plain_network(network) if self._plain_network else network
        if scan and scan.is_unmoved(inputs):
            return cast(Tensor, list_data_collate([self.segment(inputs[0], network, self.outputs)]))
        with self._running(network, inputs.device):
            return torch.stack([self._scores(image) for image in inputs.as_subclass(Tensor).float()])

    def segment(self, image: Any, network: nn.Module, outputs: Outputs | None = None, scans_ahead: int = 0) -> Tensor:
        """The mask (frames, i, j, k) of an image from `PrepareScand`, with an account of the work in its metadata.

        Probabilities go to `outputs` as they are computed. The scans that lie ahead count toward the choice of engine.
        """
        scan: Any = prepared_scan(image)
        mask, work = scan.empty_mask(self.task), Work(scan.name)
        frames = image.as_subclass(Tensor).float().split(len(self.task.channels))

        def fill(index: int, plan: Plan, path: Path | None) -> None:
            slabs, readout = self._predictor(frames[index], plan, work)
            restore(slabs, plan.axis, readout, scan.placement, scan.header, self.task, mask[index], path)

        with self._running(network, image.device), closing(work):
            plan = whole = self._predictor.plan(scan.shape, scan.filled if self.skip_air else None)
            work.expect(plan, len(mask), scans_ahead)
            if (
                self._predictor.shares
                and self.skip_air
                and len(mask) >= cine.FEWEST_FRAMES
                and len(whole.windows.corners) > 1
            ):
                fill(0, replace(whole, box=None), None)  # on the engine that the other frames are likely to need
                if (place := cine.place_of(mask[0], scan.placement, self.roi_size)) is not None:
                    plan = min(
                        whole, self._predictor.plan(scan.shape, place), key=lambda each: len(each.windows.corners)
                    )
                work.expect_more(plan, len(mask))
            for index in range(len(mask)):
                path = outputs.probabilities_path(scan.name, index, len(mask)) if outputs else None
                fill(index, plan, path)
                if plan is not whole and not cine.lies_within(mask[index], scan.placement, plan.windows):
                    fill(index, whole, path)
        self._note_engine(work)
        return scan.on_scan_grid(mask, **work.account())

    @contextmanager
    def _running(self, network: nn.Module, device: torch.device) -> Iterator[None]:
        with torch.no_grad(), torch.autocast(device.type, enabled=False), bounded_convolutions():
            self.load(network, device)
            yield

    def load(self, network: nn.Module, device: torch.device) -> None:
        """Take up these weights, unless the engines already hold them."""
        tensors = [*network.parameters(), *network.buffers()]
        state = (device, [(tensor.data_ptr(), tensor._version) for tensor in tensors])
        if self._built_for != (network, state):
            make = partial(Runner, device=device, engine=self.engine, precision=self.precision)
            make = partial(make, bundle_root=self.bundle_root)
            shape, classes = (len(self.task.channels), *self.roi_size), len(self.task.label_values)
            share, exported = not self.whole_windows, self.engine == "tensorrt"
            if share and exported:
                from shared_networks.engines.export.tensorrt_engine import has_stage_engines

                share = has_stage_engines(network, device, self.bundle_root)
            self._predictor = Predictor(network, shape, classes, self.settings, share, device, make, exported)
            self._built_for = (network, state)

    def shrink(self) -> bool:
        """Whether an engine could give some of a GPU's memory back."""
        return self._built_for is not None and sum(runner.shrink() for runner in self._predictor.runners) > 0

    def _scores(self, image: Tensor) -> Tensor:
        plan = self._predictor.plan(image.shape[1:], None)
        with closing(Work("Windows")) as work:
            work.expect(plan, 1, 0)
            slabs, readout = self._predictor(image, plan, work)
            scores = torch.cat([readout(slab) for slab in slabs], plan.axis + 1)
        self._note_engine(work)
        return scores

    def _note_engine(self, work: Work) -> None:
        if work.engine and work.engine != self.engine_name:
            log.info("Engine: %s", work.engine)
            self.engine_name = work.engine
