"""Where a bundle's weights lie. Nothing here loads torch."""

import json
from pathlib import Path

from shared_networks.files import SHIPPED

MODEL = Path("models/model.pt")


def weights_home(bundle_root: Path) -> Path:
    """The bundle itself, unless it has no weights of its own and its metadata names a shipped bundle's."""
    metadata = bundle_root / "configs/metadata.json"
    if (bundle_root / MODEL).exists() or not metadata.is_file():
        return bundle_root
    name = json.loads(metadata.read_bytes()).get("weights_from")
    return next((folder for folder in SHIPPED.glob("*") if folder.name == name), bundle_root)


def weights_file(path: Path) -> Path:
    """Of a bundle's folder, or the file itself."""
    return weights_home(path) / MODEL if path.is_dir() else path


def fold_weights(bundle_root: Path, fold: int | str) -> Path:
    """Where a fold keeps the weights that an ensemble takes."""
    return bundle_root / "runs" / f"fold_{fold}.pt"
