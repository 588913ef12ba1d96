"""Keeping the rest of a bundle true to its weights. The task and the network are edited in train.json alone."""

import json
from pathlib import Path
from typing import Any, get_args

from monai.bundle import ConfigParser

from shared_networks.bundling.contents.card import refresh_card
from shared_networks.bundling.contents.configs import facts_of, readable
from shared_networks.bundling.contents.metadata import data_format
from shared_networks.bundling.workflow import Configs, read_config, search_of
from shared_networks.engines.export.monai_arguments import monai_export_arguments
from shared_networks.engines.processes import rank
from shared_networks.files import file_sha256, write_text
from shared_networks.inference.passes import flips_of
from shared_networks.inference.steps import steps_of
from shared_networks.inference.weights_paths import MODEL
from shared_networks.recipe import Inference, Network, Table
from shared_networks.values import escaped, unescaped

_DESCRIBED = ("ReadScand", "PrepareScand", "StreamingInferer", "RestoreMaskd", "SaveMaskd", *get_args(Table))


class CardWriter:
    """When a run's weights become the bundle's, copies what they mean to inference.json, the metadata and the card."""

    def __init__(self, bundle_root: Path | str) -> None:
        self.root = Path(bundle_root)

    def attach(self, engine: Any) -> None:
        from ignite.engine import Events

        engine.add_event_handler(Events.COMPLETED, self._describe)

    def _describe(self, trainer: Any) -> None:
        if rank() > 0 or file_sha256(trainer.folder.weights) != file_sha256(self.root / MODEL):
            return
        task, config, network_def = trainer.task, trainer.config.content, _network_def_of(trainer)
        if network_def is None:
            return refresh_card(self.root)
        network = Network(target=network_def["_target_"], arguments={}, patch_size=trainer.patch_size)
        facts = facts_of(task, None, network) | {"profile": config.get("profile"), "network_def": network_def}
        if '"$' in json.dumps(network_def):  # which may use what train.json imports
            facts["imports"] = config.get("imports", [])
        self._update("inference.json", facts)
        described = data_format(task, network, search_of(self.root))
        self._update("metadata.json", {"network_data_format": escaped(described)})
        shape = monai_export_arguments((len(task.channels), *network.patch_size))["input_shape"]
        self._update("export_trt.json", {"input_shape": shape})
        refresh_card(self.root, (task, network))

    def _update(self, name: str, values: dict[str, Any]) -> None:
        path = self.root / "configs" / name
        if path.exists() and (config := read_config(path)) != config | values:
            write_text(path, readable(config | values))


def export_facts(configs: Configs) -> dict[str, Any]:
    """What a program needs to know to segment with the exported network alone."""
    task, size, inferer = configs["task"], list(configs["patch_size"]), configs["inferer"]
    settings = getattr(inferer, "settings", Inference())
    flips = flips_of(configs["network"], settings.mirror_axes)
    steps = [*steps_of(configs["preprocessing"]), inferer, *steps_of(configs["postprocessing"])]
    names = {0: "background"} | task.label_names
    return {key: value for key, value in task.meaning().items() if key != "structures"} | {
        "name": unescaped(configs.parser["_meta_#name"]),
        "version": configs.parser["_meta_#version"],
        "labels": [{"value": value, "name": name} for value, name in names.items()],
        "window": {"size": size, "overlap": settings.overlap, "sigma": [n / 8 for n in size], "blend": settings.blend},
        "mirror_axes": [dim - 2 for dim in flips[-1]],
        "largest_component": any(getattr(step, "largest_component", False) for step in steps),
        "other_steps": [name for step in steps if (name := type(step).__name__) not in _DESCRIBED],
    }


def _network_def_of(trainer: Any) -> dict[str, Any] | None:
    """The network's config, standing alone: an argument is its value, or else its text with references filled in."""
    config, resolved = trainer.config.content, trainer.config.arguments_of(trainer.network)
    written = config.get("network") if isinstance(config.get("network"), dict) else config.get("network_def")
    if not resolved or not isinstance(written, dict):
        return None

    def filled(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: filled(part) for key, part in value.items()}
        if isinstance(value, list):
            return list(map(filled, value))
        is_reference = isinstance(value, str) and value.startswith("@") and value != "@patch_size"
        return filled(ConfigParser(config)[value[1:]]) if is_reference else value

    def argument(key: str) -> Any:
        try:
            return written[key] if written[key] == "@patch_size" else json.loads(json.dumps(resolved[key]))
        except (TypeError, KeyError):
            return filled(written[key])

    return {key: argument(key) for key in written if key != "_requires_"}
