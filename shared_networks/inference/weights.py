"""Weights files. Each is a bare state dict, as MONAI needs, with its meaning in the dict's own metadata."""

import copy
import io
import json
import logging
import zipfile
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from shared_networks.errors import InputError
from shared_networks.files import write_bytes
from shared_networks.hosts import own_root
from shared_networks.inference.weights_paths import MODEL, fold_weights, weights_home
from shared_networks.recipe import Task
from shared_networks.values import checked

log = logging.getLogger(__name__)

FORMAT = 1
_STAMP = "leanseg"


def save_tensors(path: Path, content: Any) -> None:
    buffer = io.BytesIO()  # written from memory, so that a full disk is an OSError
    torch.save(content, buffer)
    write_bytes(path, buffer.getvalue())


def read_tensors(path: Path, remedy: str) -> Any:
    try:
        with zipfile.ZipFile(path) as archive:  # torch itself checks no checksum
            if archive.testzip() is None:
                return torch.load(path, map_location="cpu", weights_only=True)
    except PermissionError:
        raise
    except Exception:  # zip, zlib and pickle raise nearly anything on damaged bytes
        pass
    raise InputError(f"{path} is damaged, or holds more than tensors. {remedy}")


def save_weights(path: Path, state: Mapping[str, Tensor], network: nn.Module, task: Task, **facts: Any) -> None:
    stamped: Any = OrderedDict((name, tensor.cpu().contiguous()) for name, tensor in state.items())
    stamp = {"format": FORMAT, "meaning": _meaning(network, task), **facts}
    stamped._metadata = {**network.state_dict()._metadata, _STAMP: {"json": json.dumps(stamp)}}  # type: ignore[attr-defined]
    save_tensors(path, stamped)


def read_weights(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The state dict and its stamp, which is empty if another tool saved the file."""
    if not path.is_file():
        raise InputError(
            f"{path} does not exist, so there are no weights to run. Check the bundle's path, train it with "
            "`leanseg train`, or take the authors' checkpoint with `leanseg import-weights`."
        )
    remedy = "Fetch the bundle again, or use `leanseg import-weights` for the authors' checkpoints."
    state = read_tensors(path, remedy)
    if not isinstance(state, dict) or not all(isinstance(tensor, Tensor) for tensor in state.values()):
        raise InputError(f"{path} is not a bare state dict. {remedy}")
    if not all(tensor.isfinite().all() for tensor in state.values()):
        raise InputError(f"{path} holds NaN or infinite weights. {remedy}")
    stamp = json.loads(getattr(state, "_metadata", {}).get(_STAMP, {}).get("json", "{}"))
    if stamp.get("format", FORMAT) > FORMAT:
        raise InputError(f"{path} was saved by a newer leanseg. Upgrade leanseg.")
    return state, stamp


def load_weights(
    network: nn.Module,
    task: Task,
    bundle_root: Path | str,
    weights: Path | str | Sequence[Path | str] | None = None,
    ensemble: bool = False,
) -> nn.Module:
    """The network with its trained weights, or a `ModuleList` of copies where there are several files."""
    root = own_root(bundle_root)
    paths = [Path(weights)] if isinstance(weights, Path | str) else [Path(path) for path in weights or ()]
    if checked("ensemble", ensemble, bool) and not paths:
        pattern = fold_weights(root, "*")
        paths = sorted(pattern.parent.glob(pattern.name))
        if len(paths) < 2:
            raise InputError(
                f"{root} has {len(paths)} trained fold(s), too few for an ensemble. Train with --fold all."
            )
    if len(paths) > 1:
        return nn.ModuleList(_load(copy.deepcopy(network), task, path) for path in paths)
    return _load(network, task, paths[0] if paths else weights_home(root) / MODEL)


def stamp_of(network: nn.Module) -> dict[str, Any]:
    """What the weights that `load_weights` put into a network say about their training."""
    return getattr(network, "leanseg_stamp", {})


def _load(network: nn.Module, task: Task, path: Path) -> nn.Module:
    state, stamp = read_weights(path)
    remedy = "Use the bundle that they were trained with, or train this one."
    expected = network.state_dict()
    for name in [*expected, *state]:
        found, wanted = (tuple(side[name].shape) if name in side else "absent" for side in (state, expected))
        if found != wanted:
            raise InputError(f"{path} is for another network: {name} is {found} there, and {wanted} here. {remedy}")
    if not stamp:
        log.warning("%s was saved by another tool. Its spacing, intensity rule and labels cannot be checked.", path)
    meaning, trained = _meaning(network, task), stamp.get("meaning", {})
    if trained:  # facts that were added since take their defaults
        trained |= Task.model_validate({fact: trained[fact] for fact in Task.model_fields if fact in trained}).meaning()
    for fact, value in trained.items():
        if _without_names(fact, value) != _without_names(fact, meaning[fact], like=value):
            raise InputError(f"{path} was trained with {fact} {value}, but the config has {meaning[fact]}. {remedy}")
    network.leanseg_stamp = {"preprocessing": ["PrepareScand"]} | stamp if stamp else {}  # type: ignore[assignment]
    network.load_state_dict(state)
    return network.eval()


def _meaning(network: nn.Module, task: Task) -> dict[str, Any]:
    """The task, and the two arguments that change what a network computes but no tensor's shape."""

    def anywhere(switch: str) -> bool:
        return any(getattr(module, switch, False) for module in network.modules())

    return task.meaning() | {
        "head_layout": "authors" if anywhere("scrambled") else "aligned",
        "lka_form": "squared" if anywhere("squared") else "paper",
    }


def _without_names(fact: str, value: Any, like: Any = None) -> Any:
    """A structure may be renamed, but may not take another structure's name."""
    if fact != "structures":
        return value
    earlier = {structure["name"]: structure["value"] for structure in like or ()}
    return [
        structure["value"] if earlier.get(structure["name"], structure["value"]) == structure["value"] else None
        for structure in value
    ]
