"""Values on their way into and out of configs: checked, and with text kept as text."""

import html
from collections.abc import Callable
from typing import Any

from pydantic import TypeAdapter, ValidationError

from shared_networks.errors import InputError

# MONAI's parser runs a leading $, follows a leading @ or %, and rewrites every #.
_ENTITIES = str.maketrans({"&": "&amp;", "#": "&num;", "@": "&commat;", "$": "&dollar;", "%": "&percnt;"})


def checked(name: str, value: Any, kind: Any) -> Any:
    """`value` as a `kind`. The command line's "false" becomes False, where Python would take it to be true."""
    try:
        return TypeAdapter(kind).validate_python(value)
    except ValidationError as error:
        first = error.errors()[0]
        where = " ".join([name, *(part for part in first["loc"] if isinstance(part, str) and part.isidentifier())])
        found = "" if isinstance(first["input"], dict) else f" is {first['input']!r}"
        raise InputError(f"{where}{found}: {first['msg'].removeprefix('Value error, ')}.") from None


def escaped(content: Any) -> Any:
    return _map_text(content, lambda text: text.translate(_ENTITIES))


def unescaped(content: Any) -> Any:
    return _map_text(content, html.unescape)


def _map_text(content: Any, change: Callable[[str], str]) -> Any:
    if isinstance(content, dict):
        return {key: _map_text(value, change) for key, value in content.items()}
    if isinstance(content, list | tuple):
        return [_map_text(value, change) for value in content]
    return change(content) if isinstance(content, str) else content
