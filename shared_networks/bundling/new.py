"""`leanseg new`: from a labelled dataset to a bundle that is ready to train."""

import re
from pathlib import Path
from typing import Any

import torch

from shared_networks.bundling.workflow import Configs
from shared_networks.bundling.write import write_bundle
from shared_networks.datasets.case import Dataset
from shared_networks.datasets.checks import CaseFacts, check_cases
from shared_networks.datasets.layouts import read_dataset
from shared_networks.datasets.plan import plan
from shared_networks.datasets.plan_network import NETWORKS, PATCH_VOXELS
from shared_networks.errors import InputError
from shared_networks.files import write_bytes
from shared_networks.inference.weights import MODEL
from shared_networks.nets.arguments import check_choice
from shared_networks.recipe import Network, Recipe
from shared_networks.scans.source import own_name
from shared_networks.training.start import INITIAL


def new_bundle(
    data: Path, folder: Path, network: str, modality: str, hardware: str, start_from: Path | None
) -> list[str]:
    """Returns the reasons for the plan."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} exists and is not empty. Choose another folder for the bundle.")
    name = re.sub(r"[^\w.-]+", "-", own_name(folder)).replace("_v", "-v").strip(".-") or "bundle"
    recipe, reasons = plan_for(data, name, network, modality, hardware, start_from)
    write_bundle(recipe, folder)
    if start_from:
        write_bytes(folder / INITIAL, (start_from / MODEL).read_bytes())
    return reasons


def plan_for(
    data: Path, name: str, network: str, modality: str, hardware: str, start_from: Path | None = None
) -> tuple[Recipe, list[str]]:
    """Check every case, then plan. An empty `modality` or `hardware` is found out."""
    hardware = hardware or ("gpu" if torch.cuda.is_available() else "cpu")
    check_choice("network", network, NETWORKS)
    check_choice("hardware", hardware, tuple(PATCH_VOXELS))
    like = None
    if start_from:
        configs = Configs(start_from, ["inference.json"], {})
        arguments = dict(configs.parser["network_def"])
        shape = Network(target=arguments.pop("_target_"), arguments=arguments, patch_size=configs["patch_size"])
        like = (configs["task"], shape)
        configs["network"]  # refuses a bundle without fitting weights
    dataset = read_dataset(data)
    facts = check_cases(dataset, None)
    recipe, reasons = plan(name, dataset, facts, _modality(dataset, facts, modality), network, hardware, like)
    return recipe, [f"{len(facts)} cases ({dataset.layout}) passed every check.", *reasons]


def _modality(dataset: Dataset, facts: list[CaseFacts], given: str) -> Any:
    """As stated, or else as most cases look. Cases that training would refuse are listed now."""
    if given:
        check_choice("modality", given, ("CT", "MR"))
    looks = [fact.modality or ("CT" if fact.shows_ct_air else "MR") for fact in facts]
    modality = given or dataset.modality or ("CT" if looks.count("CT") > len(looks) / 2 else "MR")
    problems = [
        f"{fact.case.name}: "
        + (
            "its values are not in Hounsfield units"
            if not fact.modality and modality == "CT"
            else f"it looks like {look}"
        )
        for fact, look in zip(facts, looks, strict=True)
        if fact.modality not in (None, modality)
        or (not fact.in_hounsfield[0] if modality == "CT" else fact.shows_ct_air)
    ]
    if problems:
        raise InputError("\n  ".join([f"These cases are not {modality}. Remove them, or give --modality:", *problems]))
    return modality
