"""Recognise a labelled dataset from the folder that the user points at."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from shared_networks.datasets import published
from shared_networks.datasets.case import Dataset
from shared_networks.datasets.described import read_described
from shared_networks.datasets.listing import folders
from shared_networks.errors import InputError

READERS: tuple[Callable[[Path], Dataset | None], ...] = (
    read_described,
    published.read_btcv,
    published.read_acdc,
    published.read_la,
    published.read_pancreas,
    published.read_brats,
)
LEVELS_DOWN = 3
LEVELS_UP = 2


def read_dataset(path: Path | str, channels: Sequence[str] | None = None) -> Dataset:
    """`path` is the dataset's folder, one a little above it, or its folder of images or labels. No voxel is read."""
    path = Path(os.path.abspath(Path(path).expanduser()))  # noqa: PTH100 - resolving links would lose their parents
    if not path.exists():
        raise InputError(f"{path} does not exist. Give the folder that holds the labelled dataset.")
    dataset = _find(path.parent if path.name == "dataset.json" else path)
    if all(re.fullmatch(r"hippocampus_\d+", case.name) for case in dataset.cases):
        dataset = replace(dataset, numbers_per_patient=2)  # the Decathlon's 2k - 1 and 2k are one person's two sides
    return dataset


def _read(folder: Path) -> Dataset | None:
    return next((dataset for reader in READERS if (dataset := reader(folder))), None)


def _find(folder: Path) -> Dataset:
    level = [folder]
    for _ in range(LEVELS_DOWN + 1):
        found = {candidate: dataset for candidate in level if (dataset := _read(candidate))}
        if len(found) > 1:
            raise InputError(f"{folder} holds several datasets. Give one of: {', '.join(map(str, found))}.")
        if found:
            return next(iter(found.values()))
        level = [inner for outer in level for inner in folders(outer, r"(?!test(ing|s)?([-_ ]?(set|data))?$).*")]
    raise InputError(f"{folder} holds no labelled dataset.")
