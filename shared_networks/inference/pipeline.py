"""Running a bundle's transforms so that their errors stay readable, and reading ahead of the network."""

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from monai.transforms import Compose

T = TypeVar("T")


def apply(transform: Callable | None, item: dict[str, Any]) -> dict[str, Any]:
    """As `transform(item)`, without the wrapping and the dump of the data that `Compose` adds to an error."""
    for step in transform.transforms if isinstance(transform, Compose) else [transform] if transform else []:
        item = step(item)
    return item


def ahead(work: Callable[[Any], T], items: Iterable[Any], depth: int = 1) -> Generator[T, None, None]:
    """`map(work, items)`, with up to `depth` results made in threads before they are asked for."""
    items = iter(items)
    with ThreadPoolExecutor(depth) as pool:
        waiting = deque(pool.submit(work, item) for item in itertools.islice(items, depth))
        while waiting:
            result = waiting.popleft().result()
            waiting.extend(pool.submit(work, item) for item in itertools.islice(items, 1))
            yield result
