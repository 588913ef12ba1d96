"""The commands that users type, and small bundles to type them at."""

import copy
import csv
import json
import logging
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import nibabel as nib
import numpy as np
import pytest
import torch

from shared_networks import InputError, cli
from shared_networks.bundling.write import write_bundle
from shared_networks.datasets.planning.training import fast_training
from shared_networks.inference.weights import save_weights
from shared_networks.inference.weights_paths import MODEL
from shared_networks.recipe import Credits, Intensity, Network, Recipe, Split, Structure, Task
from tests.tiny import TINY

ROOT = Path(__file__).parents[1]
LEANSEG = [sys.executable, "-m", "shared_networks.cli"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2", "--rdzv_backend=c10d"]
TORCHRUN += ["--rdzv_endpoint=127.0.0.1:0", "--local_addr=127.0.0.1"]


def leanseg(*words):
    """In this process, which saves importing MONAI each time."""
    logger = logging.getLogger("shared_networks")
    with (
        mock.patch.object(sys, "argv", ["leanseg", *map(str, words)]),
        mock.patch.multiple(logger, handlers=[], propagate=True),
    ):
        cli.main()


def refusal(*words):
    with pytest.raises(SystemExit) as stop:
        leanseg(*words)
    assert stop.value.code not in (0, None)
    return str(stop.value.code)


def monai_run(bundle, *configs, **options):
    """What `python -m monai.bundle run` calls."""
    from monai.bundle import run

    files = [str(bundle / "configs" / name) for name in configs]
    options = {name: str(value) if isinstance(value, Path) else value for name, value in options.items()}
    with mock.patch.object(sys, "path", list(sys.path)):
        run(config_file=files, bundle_root=str(bundle), logging_file=False, **options)


def monai_refusal(bundle, *configs, **options):
    """The message at the end of MONAI's traceback."""
    with pytest.raises((RuntimeError, SystemExit)) as stop:
        monai_run(bundle, *configs, **options)
    error = stop.value
    while error.__cause__:
        error = error.__cause__
    assert isinstance(error, InputError | SystemExit), error
    return str(error)


def edit(bundle, name, edits):
    """Change a config's file, by ids. `+id` extends a list, and a function maps the old value to the new."""
    from monai.bundle import ConfigParser

    path = bundle / "configs" / name
    parser = ConfigParser(json.loads(path.read_text()))
    for key, value in copy.deepcopy(edits).items():
        if key.startswith("+"):
            parser[key[1:]] += value
        else:
            parser[key] = value(parser[key]) if callable(value) else value
    path.write_text(json.dumps(parser.get()))
    return bundle


def shell(*words, check=True, **how):
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | how.pop("env", {})
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, env=environment, timeout=400, **how)
    assert not (check and done.returncode), done.stderr[-3000:]
    return done


def voxels(path):
    return np.asanyarray(nib.load(path).dataobj)


def rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def tiny_recipe(kind="lhunet", **changes):
    """Learns the blobs of `tests.folders`."""
    structures = (Structure(value=1, name="dim"), Structure(value=2, name="bright"))
    return Recipe(
        name="tiny",
        description="A test.",
        task=Task(modality="MR", channels=("MRI",), structures=structures, spacing_mm=(1, 1, 1)),
        network=TINY[kind],
        split=Split(count=3),
        training=fast_training(batch_size=2, thick_slices=False, mirror_axes=(2,)).but(steps_per_epoch=2),
        credits=Credits(dataset="Blobs"),
    ).but(**changes)


def with_weights(recipe, folder, network=None):
    write_bundle(recipe, folder)
    network = network or recipe.network.build()
    save_weights(folder / MODEL, network.state_dict(), network, recipe.task)
    return folder


def threshold_bundle(folder, profile=None, patch=(8, 16, 16), **task):
    """A CT bundle with a known answer: value 1 above 100 HU, and value 4 above 300 HU."""
    network = Network(
        target="torch.nn.Conv3d", arguments={"in_channels": 1, "out_channels": 3, "kernel_size": 1}, patch_size=patch
    )
    facts = {
        "modality": "CT",
        "channels": ("CT",),
        "structures": (Structure(value=1, name="soft"), Structure(value=4, name="bone")),
        "intensity": Intensity(rule="fixed", deviation=100),
    }
    recipe = tiny_recipe(network=network, profile=profile)
    layer = network.build()
    layer.load_state_dict(
        {"weight": torch.tensor([0.0, 1, 2]).view(3, 1, 1, 1, 1), "bias": torch.tensor([0, -1.005, -4.01])}
    )
    return with_weights(recipe.but(task=recipe.task.but(**facts | task)), folder, layer)


def ct_phantom(shape=(24, 20, 12)):
    """A CT (i, j, k) with no symmetry, and the mask that `threshold_bundle` gives it."""
    ct = np.zeros(shape, np.int16)
    ct[:2], ct[4:10, 3:8, 1:5], ct[14:20, 10:17, 6:10] = -1000, 200, 600
    return ct, thresholded(ct)


def thresholded(ct):
    return np.select([ct > 300, ct > 100], [4, 1]).astype(np.uint8)
