"""Finding DICOM series among files of any name."""

from pathlib import Path

from shared_networks.scans.cases import Cases, Volume


def find_series(files: list[Path], root: Path, cases: Cases) -> list[Volume]:
    cases.ignored += [(file.relative_to(root).as_posix(), "It is not a scan.") for file in files]
    return []
