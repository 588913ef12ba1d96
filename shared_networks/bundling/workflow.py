"""Running a bundle's configs from Python, with paths taken verbatim and options checked."""

import difflib
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from shared_networks.bundling.metadata import FORMAT
from shared_networks.errors import InputError


class Configs:
    """A bundle's config files, merged. `options` may name only values that they hold, at the top or as `a#b`."""

    def __init__(self, root: Path, files: Sequence[Path | str], options: Mapping[str, Any]) -> None:
        from monai.bundle import ConfigParser
        from monai.bundle.utils import merge_kv

        metadata = read_config(root / "configs/metadata.json")
        if metadata.get("leanseg_format", FORMAT) > FORMAT:
            raise InputError(f"{root} was made by a newer leanseg. Upgrade leanseg.")
        self.parser = ConfigParser({"_meta_": metadata})
        for file in files:
            for key, value in read_config(root / "configs" / file).items():
                merge_kv(self.parser, key, value)
        for name in options:
            if name not in self.parser:
                plain = [key for key, value in self.parser.get().items() if not isinstance(value, dict)]
                near = difflib.get_close_matches(name, plain, 1)
                raise InputError(f"There is no option --{name}." + (f" Did you mean --{near[0]}?" if near else ""))
        self.parser.update({**options, "bundle_root": root})  # MONAI interprets strings, but leaves a Path alone

    def __getitem__(self, key: str) -> Any:
        with plain_errors():
            return self.parser.get_parsed_content(key)

    def run(self) -> None:
        for key in ("initialize", "run", "finalize"):
            if key in self.parser:
                self[key]


def read_config(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. Check the bundle's path.") from None
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from None


@contextmanager
def plain_errors() -> Iterator[None]:
    """MONAI wraps whatever a component raises. Bring back the errors that users are meant to read."""
    try:
        yield
    except RuntimeError as error:
        cause: BaseException | None = error
        while cause and not isinstance(cause, InputError | OSError):
            cause = cause.__cause__
        if cause:
            raise cause from None
        raise
