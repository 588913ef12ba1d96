"""The self-contained HTML pages."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Entry:
    """One scan on the review page."""

    name: str
    volumes_ml: Sequence[Mapping[int, float]] = ()  # for each frame, by label value
    flags: Sequence[str] = ()
    error: str = ""
    picture: bytes | Path | None = None  # from `overlay.thumbnail`, or a file that holds those bytes


def write_review(path: Path, title: str, entries: Sequence[Entry], names: Mapping[int, str]) -> None:
    raise NotImplementedError
