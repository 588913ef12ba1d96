"""Segmenting from Python."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from shared_networks.bundling.locate import locate_bundle
from shared_networks.bundling.workflow import Configs
from shared_networks.errors import InputError
from shared_networks.inference.journal import Outcome
from shared_networks.inference.origin import origin_of
from shared_networks.inference.pipeline import apply
from shared_networks.inference.transforms import SaveMaskd
from shared_networks.scans.scan import Header
from shared_networks.scans.write import write_mask


@dataclass(frozen=True, eq=False)
class Segmentation:
    mask: np.ndarray  # label values on the scan's grid: (i, j, k), or (i, j, k, frames) for a cine
    volumes_ml: list[dict[str, float]]  # for each frame, by structure
    flags: list[str]
    header: Header
    names: dict[int, str]

    def save(self, path: Path | str, overwrite: bool = False) -> None:
        """As `.nii.gz` with the scan's header, or as `.seg.nrrd` for 3D Slicer."""
        if Path(path).exists() and not overwrite:
            raise InputError(f"{path} exists. Choose another name, or pass overwrite=True.")
        frames = np.moveaxis(self.mask, 3, 0) if self.mask.ndim == 4 else self.mask[None]
        write_mask(Path(path), frames, self.header, self.names)


class Segmenter:
    """Loads a bundle once and segments many scans, through its `inference.json`.

    `bundle` is a shipped bundle's name, a folder, or an archive. `options` are those of `leanseg segment`.
    """

    def __init__(self, bundle: Path | str, **options: Any) -> None:
        paths = {"weights": _as_paths(options["weights"])} if options.get("weights") else {}
        self._root, self._options = locate_bundle(bundle).absolute(), options | paths
        self._configs = self._configs_with({})
        self.task, self._inferer = self._configs["task"], self._configs["inferer"]
        self.network = self._configs["network"].to(self._configs["preprocessing"].transforms[-1].device)

    def __call__(self, scan: Path | str | Sequence[Path | str]) -> Segmentation:
        """One scan, in memory: a file, a DICOM series, or a list with one file a channel."""
        self._inferer.outputs, self._inferer.scans_ahead = None, 0
        item = apply(self._configs["preprocessing"], {"image": scan})
        item["pred"] = self._inferer(item["image"][None], self.network)[0]
        for step in self._configs["postprocessing"].transforms:
            item = item if isinstance(step, SaveMaskd) else step(item)
        mask, names = item["pred"].as_tensor().numpy(), self.task.label_names
        volumes = [{names[value]: ml for value, ml in frame.items()} for frame in item["volumes_ml"]]
        origin: Any = origin_of(item["image"])
        shaped = mask[0] if len(mask) == 1 else np.moveaxis(mask, 0, 3)
        return Segmentation(shaped, volumes, item["flags"], origin.header, names)

    def segment(self, scans: Path | str, output_dir: Path | str) -> list[Outcome]:
        """As `leanseg segment`. A scan that fails raises nothing here: its outcome has an `error`."""
        loaded = {"network": self.network, "inferer": self._inferer}
        configs = self._configs_with(loaded | {"dataset_dir": Path(scans), "output_dir": Path(output_dir)})
        self._inferer.outputs = configs["outputs"]
        return configs["evaluator"].segment()

    def _configs_with(self, values: dict[str, Any]) -> Configs:
        return Configs(self._root, ["inference.json"], self._options | values)


def _as_paths(weights: Any) -> list[Path]:
    return [Path(path) for path in ([weights] if isinstance(weights, Path | str) else weights)]
