"""From what a user calls a bundle to its folder."""

import difflib
from pathlib import Path

from shared_networks.errors import InputError
from shared_networks.files import cache_dir

_PACKAGE = Path(__file__).parents[1]
SHIPPED = _PACKAGE / "bundles" if (_PACKAGE / "bundles").is_dir() else _PACKAGE.parent / "bundles"  # wheel or checkout


def own_bundle(bundle: Path | str) -> Path:
    """As `locate_bundle`, for a command that writes weights or scans into the bundle."""
    root = locate_bundle(bundle)
    if root.is_relative_to(_PACKAGE) or root.is_relative_to(cache_dir("bundles")):
        raise InputError(
            f"{bundle} is an installed or fetched bundle. Copy {root} to a folder of yours, and name that."
        )
    return root


def locate_bundle(bundle: Path | str) -> Path:
    """A folder, a shipped bundle's name, or an archive's path or URL."""
    path, text = Path(bundle), str(bundle)
    if text.startswith(("http://", "https://", "file://")) or (path.suffix == ".zip" and path.is_file()):
        from shared_networks.bundling.archive import fetch

        return fetch(text if "://" in text else path.resolve().as_uri())
    shipped = sorted(folder.parent.name for folder in SHIPPED.glob("*/configs"))
    if (path / "configs").is_dir():
        return path
    if text in shipped:
        return SHIPPED / text
    near = difflib.get_close_matches(text, shipped, 1)
    hint = f"Did you mean {near[0]}?" if near else f"The shipped ones are {', '.join(shipped)}."
    raise InputError(f"{text} is neither a bundle's folder nor a shipped bundle's name. {hint}")
