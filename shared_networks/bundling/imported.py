"""`leanseg import-weights`: the authors' checkpoint as a bundle's weights."""

from pathlib import Path

from shared_networks.bundling.contents.card import refresh_card
from shared_networks.bundling.workflow import Configs
from shared_networks.errors import InputError
from shared_networks.files import file_sha256, write_json
from shared_networks.inference.weights import save_weights
from shared_networks.inference.weights_paths import MODEL
from shared_networks.nets.authors import read_authors_checkpoint
from shared_networks.training.run_folder import FACTS, FORMAT, latest_pointer
from shared_networks.values import unescaped


def import_weights(checkpoint: Path, root: Path, overwrite: bool) -> Path:
    configs, model = Configs(root, ["inference.json"], {}), root / MODEL
    if problem := configs.parser.get("_meta_#import_problem"):
        raise InputError(f"{checkpoint} cannot be imported into {root}. {unescaped(problem)} Train the bundle instead.")
    if model.exists() and not overwrite:
        raise InputError(f"{model} exists. Import into a copy of the bundle, or replace it with --overwrite True.")
    network = configs["network_def"]
    if configs.parser.get("network_def#head_layout", "authors") != "authors":
        raise InputError(f"{root} has the aligned head layout, which the authors' weights lack. Use a paper's bundle.")
    save_weights(model, read_authors_checkpoint(checkpoint, network), network, configs["task"])
    facts = {"format": FORMAT, "weights_sha256": file_sha256(model), "imported_sha256": file_sha256(checkpoint)}
    write_json(root / FACTS, facts)
    for pointer in root.glob(str(latest_pointer(Path(), "*"))):  # evaluate.json scores the newest weights
        pointer.unlink()
    refresh_card(root)
    return model
