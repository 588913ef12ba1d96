"""Stand-ins for the authors' checkpoint files, drawn from the reference records of what their networks compute."""

import argparse
import json
from collections import OrderedDict
from pathlib import Path

import numpy as np
import torch

LIGHTNING = ("lhunet_brats2018", "lhunet_la")
NNUNET = ("lhunet_synapse", "lhunet_acdc", "unetrpp_synapse", "unetrpp_acdc", "unetrpp_msd_brain")
RECORDS = (*LIGHTNING, *NNUNET, "vfa_synapse", "vfa_msd_brain", "fvfa_msd_brain")


def read_record(shared: Path, name: str) -> dict:
    return json.loads((shared / "reference" / f"{name}.json").read_text())


def draw(shape, seed, mean, std) -> torch.Tensor:
    return torch.from_numpy(np.asarray(mean + std * np.random.RandomState(seed).standard_normal(shape), np.float32))


def write_standin(shared: Path, name: str, path: Path) -> Path:
    """The record's weights in the container that the authors use for that bundle, beside what else they store."""
    tensors = read_record(shared, name)["tensors"]
    by_seed = {entry[1]: entry for entry in tensors.values()}
    drawn = {seed: draw(*entry) for seed, entry in by_seed.items()}
    prefix = "model." if name in LIGHTNING else "module." if name.endswith("acdc") else ""
    state = OrderedDict((prefix + key, drawn[entry[1]]) for key, entry in tensors.items())
    if name in LIGHTNING:
        rest = {"pytorch-lightning_version": "2.0.0", "hyper_parameters": argparse.Namespace(folder=Path("data"))}
    else:
        rest = {"plot_stuff": ([np.float32(0.5)], [np.float64(0.7)]), "optimizer_state_dict": {"state": {}}}
    torch.save({"epoch": 1000, "state_dict": state, **rest}, path)
    return path


def error_against_record(shared: Path, name: str, network: torch.nn.Module) -> float:
    """The relative L2 error of the network's logits, on the record's input and at its sampled positions."""
    record = read_record(shared, name)
    with torch.no_grad():
        logits = network.eval()(draw(record["input_shape"], 1, 0, 1))
    assert list(logits.shape) == record["logits"]["shape"]
    found = logits.flatten()[np.random.RandomState(0).randint(logits.numel(), size=2048)]
    expected = torch.tensor(record["logits"]["values"])
    return float((found - expected).norm() / expected.norm())
