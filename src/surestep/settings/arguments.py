"""Environment arguments that TOML or JSON has no type for, written as tagged text."""

import ast
import datetime
import re
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

_READERS: dict[str, Callable[[str], Any]] = {
    "<literal> ": ast.literal_eval,
    "<path> ": Path,
    "<date> ": lambda text: tomllib.loads(f"value = {text}")["value"],
}


def tagged(value: Any) -> Any:
    """Text that `untagged` turns back into the value, or the value itself."""
    if isinstance(value, Path):
        return f"<path> {value}"
    if isinstance(value, datetime.date | datetime.time):
        return f"<date> {value.isoformat()}"
    if not _is_plain(value):
        text = f"<literal> {value!r}"
        if untagged(text) is not text:
            return text
    return value


def untagged(value: Any) -> Any:
    for tag, read in _READERS.items():
        if isinstance(value, str) and value.startswith(tag):
            try:
                return read(value.removeprefix(tag))
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                break
    return value


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_plain(item) for key, item in value.items())
    if isinstance(value, list):
        return all(map(_is_plain, value))
    return type(value) in (str, int, float, bool)


def typed_argument(text: str) -> Any:
    """A TOML value, else the text itself."""
    # As a string, Python's False would count as true.
    spelled = text.lower() if text in ("True", "False") else re.sub(r"^(-?)\.", r"\g<1>0.", text)
    try:
        (parsed,) = tomllib.loads(f"value = {spelled}").values()
    except (ValueError, RecursionError):
        return text
    return parsed
