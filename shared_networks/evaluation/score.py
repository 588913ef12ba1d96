"""Score masks against references, and write metrics.csv, summary.json and report.html."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shared_networks.recipe import Region


@dataclass(frozen=True)
class Pair:
    case: str
    predicted: Path | None  # None counts as missed
    reference: Any | Path | Callable[[], Any]  # Source, path, or a callable that returns a Scan
    scan: Sequence[Any] | None = None  # Sources; the first is drawn
    patient: str = ""  # cases of one patient are resampled together in intervals and tests
    fold: str = ""


class Summary:
    """`str(summary)` is the terminal text. The exit status is 1 if `problems` is not empty."""

    problems: list[str]
    mean_dice: float | None


def score_pairs(
    pairs: Sequence[Pair],
    out: Path,
    *,
    names: Mapping[int, str] | None = None,
    regions: Sequence[Region] = (),
    protocol: str = "leanseg",
    scored_values: Collection[int] = (),
    tolerance_mm: float = 2.0,
    title: str = "Scores",
    problems: Sequence[str] = (),
    notes: Sequence[str] = (),
) -> Summary:
    raise NotImplementedError


def score_folders(
    predicted: Path,
    reference: Path,
    out: Path,
    *,
    scans: Path | None = None,
    against: Path | None = None,
    names: Mapping[int, str] | None = None,
    regions: Sequence[Region] = (),
    protocol: str = "leanseg",
    scored_values: Collection[int] = (),
    tolerance_mm: float = 2.0,
) -> Summary:
    raise NotImplementedError
