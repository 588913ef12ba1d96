"""The shipped bundles, as `leanseg list` shows them. Only their metadata is read."""

import shutil
import textwrap
from collections.abc import Sequence
from typing import Any

from shared_networks.bundling.workflow import read_config
from shared_networks.files import SHIPPED
from shared_networks.inference.weights_paths import weights_file
from shared_networks.values import unescaped


def catalogue() -> str:
    trained, untrained = [], []
    for path in sorted(SHIPPED.glob("*/configs/metadata.json")):
        name, metadata = path.parents[1].name, unescaped(read_config(path))
        takes, gives = _takes_and_gives(metadata["network_data_format"])
        if weights_file(path.parents[1]).exists():
            values = ", ".join(f"{value} {structure}" for value, structure in gives.items())
            trained.append((name, f"{metadata['description']}\nTakes {takes}. Gives {values}."))
        else:
            untrained.append((name, f"{takes}: {', '.join(gives.values())}"))
    return (
        f"With weights, ready for `leanseg segment NAME SCANS OUT`:\n\n{columns(trained)}\n\n"
        f"Without weights, for `leanseg train` or `leanseg import-weights`:\n\n{columns(untrained)}\n\n"
        f"Each has a card, with its scores and its licence, in {SHIPPED / 'NAME/docs/README.md'}"
    )


def _takes_and_gives(formats: dict[str, Any]) -> tuple[str, dict[str, str]]:
    image, pred = formats["inputs"]["image"], formats["outputs"]["pred"]
    modality, channels = image["modality"], ", ".join(image["channel_def"].values())
    structures = {value: name for value, name in pred["channel_def"].items() if value != "0"}
    return modality if channels == "image" or channels.startswith(modality) else f"{modality} ({channels})", structures


def columns(rows: Sequence[tuple[str, str]]) -> str:
    """Terms, each with its text beside it, wrapped to the terminal."""
    margin = max((len(term) for term, _ in rows), default=0) + 4
    width = max(30, min(shutil.get_terminal_size((100, 0)).columns, 120) - margin - 1)
    lines = []
    for term, text in rows:
        first, *rest = (line for part in text.splitlines() for line in textwrap.wrap(part, width))
        lines += [f"  {term}".ljust(margin) + first, *(" " * margin + line for line in rest)]
    return "\n".join(lines)
