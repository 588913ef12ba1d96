"""From named files to cases, with a problem for each file that lacks its partner."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from shared_networks.datasets.case import Case, Dataset
from shared_networks.datasets.patients import number_of, patient_of
from shared_networks.scans.source import Source

Files = list[tuple[str, Source]]  # each with the name of its case


def named(paths: Iterable[Path], less: str = "") -> Files:
    """Files by their own names, less an ending that they all have."""
    return [(source.name[: len(source.name) - len(less)], source) for source in map(Source.of, paths)]


def by_number(files: Files, like: Files) -> Files:
    """Give each file the name of the one in `like` that has its number."""
    names = {number_of(name): name for name, _ in like}
    return [(names.get(number_of(name), name), source) for name, source in files]


def pair_up(declared: Dataset, channels: Sequence[Files], labels: Files) -> Dataset:
    """`declared`, with a case for each name that has exactly one file in every channel, and one label."""
    columns = [*channels, labels]
    titles = [f"{title} image" for title in declared.channels or (f"channel {n}" for n in range(len(channels)))]
    titles = [*(titles if len(channels) > 1 else ["image"]), "label"]
    rows: dict[str, list[list[Source]]] = defaultdict(lambda: [[] for _ in columns])
    for column, files in enumerate(columns):
        for name, source in files:
            rows[name][column].append(source)

    cases, problems = [], list(declared.problems)
    for name, row in sorted(rows.items()):
        if missing := [title for title, sources in zip(titles, row, strict=True) if not sources]:
            present = next(sources[0] for sources in row if sources)
            problems.append(f"{name}: {present} has no {' and no '.join(missing)}. Add it, or take the case out.")
        elif rivals := next((sources for sources in row if len(sources) > 1), None):
            problems.append(f"{name}: {' and '.join(map(str, rivals))} claim the same place. Keep one.")
        else:
            *images, label = (sources[0] for sources in row)
            cases.append(Case(name, patient_of(name), tuple(images), label))
    return replace(declared, cases=cases, problems=problems)
