"""Starting from other weights."""

import logging
from pathlib import Path

from torch import nn

from shared_networks.errors import InputError
from shared_networks.inference.weights import MODEL, read_weights
from shared_networks.recipe import Task

log = logging.getLogger(__name__)

INITIAL = Path("models/initial.pt")


def load_initial_weights(network: nn.Module, task: Task, path: Path) -> None:
    """Take every tensor that fits, from a weights file or a bundle. With other labels, the classifier starts afresh."""
    state, stamp = read_weights(path / MODEL if path.is_dir() else path)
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
