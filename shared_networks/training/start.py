"""The weights that a run starts from."""

import logging
from pathlib import Path

import torch
from torch import nn

from shared_networks.errors import InputError
from shared_networks.inference.weights import read_weights
from shared_networks.inference.weights_paths import weights_file
from shared_networks.recipe import Task

log = logging.getLogger(__name__)

INITIAL = Path("models/initial.pt")


@torch.no_grad()
def prime_classifier(network: nn.Module) -> None:
    """Give each class features of its own, and leave the background to the bias.

    From near zero, a narrow network spends every feature on finding the background, and some classes are never learned.
    """
    classifier = getattr(network, "classifier", None)
    if isinstance(classifier, nn.Conv3d) and classifier.bias is not None:
        classes, features = classifier.weight.shape[:2]
        own = (torch.arange(classes)[:, None] - torch.arange(features)) % min(classes, features) == 0
        noise = torch.randn(classes, features, generator=torch.Generator().manual_seed(0))
        classifier.weight.copy_((1.2 * own + 0.2 * noise).view_as(classifier.weight))
        classifier.bias.zero_()[0] = 3


def load_initial_weights(network: nn.Module, task: Task, path: Path) -> None:
    """Take every tensor that fits, from a weights file or a bundle. With other labels, the classifier starts afresh."""
    state, stamp = read_weights(weights_file(path))
    same_labels = stamp.get("meaning", {}).get("structures") == task.meaning()["structures"]
    own = network.state_dict()
    fitting = {
        name: tensor
        for name, tensor in state.items()
        if name in own and own[name].shape == tensor.shape and (same_labels or not name.startswith("classifier."))
    }
    if len(fitting) < 0.9 * len(own):
        raise InputError(
            f"{path} is for another network: only {len(fitting)} of {len(own)} tensors fit. "
            "Make a bundle that matches it with `leanseg new DATA B --start_from BUNDLE`."
        )
    network.load_state_dict(fitting, strict=False)
    log.info("Starting from %s: %d of %d tensors fit.", path, len(fitting), len(own))


def cases_seen_by(path: Path) -> list[str]:
    """The keys of the cases that trained a bundle or a weights file. Another tool's checkpoint does not say."""
    try:
        return read_weights(weights_file(path))[1].get("trained_on", [])
    except InputError:
        return []
