"""`leanseg new`: from a labelled dataset to a bundle that is ready to train."""

import re
from pathlib import Path

from shared_networks.bundling.workflow import Configs
from shared_networks.bundling.write import write_bundle
from shared_networks.datasets.checks import check_cases
from shared_networks.datasets.layouts.detect import read_dataset
from shared_networks.datasets.planning.modality import modality_of
from shared_networks.datasets.planning.network import NETWORKS, PATCH_VOXELS
from shared_networks.datasets.planning.plan import plan
from shared_networks.engines.processes import has_usable_gpu
from shared_networks.errors import InputError
from shared_networks.files import SCRATCH_PREFIX, scratch_folder, write_bytes
from shared_networks.inference.weights_paths import MODEL, weights_home
from shared_networks.nets.arguments import check_choice
from shared_networks.recipe import Network, Recipe
from shared_networks.scans.source import own_name
from shared_networks.training.start import INITIAL


def new_bundle(
    data: Path, folder: Path, network: str, modality: str, hardware: str, start_from: Path | None
) -> list[str]:
    """Returns the reasons for the plan."""
    if folder.exists() and (
        not folder.is_dir() or any(not p.name.startswith(SCRATCH_PREFIX) for p in folder.iterdir())
    ):
        raise InputError(f"{folder} exists and is not empty. Choose another folder for the bundle.")
    name = re.sub(r"[^\w.-]+", "-", own_name(folder)).replace("_v", "-v").strip(".-") or "bundle"
    recipe, reasons = plan_for(data, name, network, modality, hardware, start_from)
    folder.mkdir(parents=True, exist_ok=True)
    with scratch_folder(folder) as scratch:
        write_bundle(recipe, scratch)
        if start_from:
            write_bytes(scratch / INITIAL, (weights_home(start_from) / MODEL).read_bytes())
            for script in start_from.glob("scripts/**/*.py"):
                write_bytes(scratch / script.relative_to(start_from), script.read_bytes())
        for part in sorted(scratch.iterdir(), key=lambda part: part.name == "configs"):  # which make it a bundle
            part.rename(folder / part.name)
    return reasons


def plan_for(
    data: Path, name: str, network: str, modality: str, hardware: str, start_from: Path | None = None
) -> tuple[Recipe, list[str]]:
    """Check every case, then plan. An empty `modality` or `hardware` is found out."""
    hardware = hardware or ("gpu" if has_usable_gpu() else "cpu")
    check_choice("network", network, NETWORKS)
    check_choice("hardware", hardware, tuple(PATCH_VOXELS))
    like = None
    if start_from:
        configs = Configs(start_from, ["inference.json"], {})
        arguments = {k: configs[f"network_def#{k}"] for k in configs.parser["network_def"]}
        shape = Network(target=arguments.pop("_target_"), arguments=arguments, patch_size=configs["patch_size"])
        like = (configs["task"], shape)
        configs["network"]  # refuses a bundle without fitting weights
    dataset = read_dataset(data)
    facts = check_cases(dataset, None)
    recipe, reasons = plan(name, dataset, facts, modality_of(dataset, facts, modality), network, hardware, like)
    return recipe, [f"{len(facts)} cases ({dataset.layout}) passed every check.", *reasons]
