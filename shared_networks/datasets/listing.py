"""Looking into folders, without the litter that file managers and archives leave."""

import re
from pathlib import Path

SCAN_SUFFIX = r"\.(?:nii|nii\.gz|nrrd|nhdr|mha|mhd)"


def entries(folder: Path, pattern: str = ".*") -> list[Path]:
    """What `folder` holds under a name that matches, in any letter case. Nothing, if it cannot be listed."""
    try:
        found = sorted(folder.iterdir())
    except OSError:
        return []
    wanted = re.compile(rf"(?!\.|__MACOSX$)(?:{pattern})", re.IGNORECASE)
    return [path for path in found if wanted.fullmatch(path.name)]


def folders(folder: Path, pattern: str = ".*") -> list[Path]:
    return [path for path in entries(folder, pattern) if path.is_dir()]


def scan_files(folder: Path, stem_pattern: str = ".*") -> list[Path]:
    return entries(folder, f"(?:{stem_pattern}){SCAN_SUFFIX}")
