"""The reader of TOML and JSON settings files, in any usual encoding and with any line ends."""

import codecs
import json
import os
import tomllib
from typing import Any

from surestep.errors import InputError, as_path, brief
from surestep.settings.values import AMBIGUOUS_THOUSANDS

MAX_FILE_BYTES = 256 * 1024
MAX_NESTING = 16
_JSON_SUFFIXES = ".json", ".json5", ".jsonc"


def read_settings_file(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Return the file's top-level table, with its keys and values as they are written."""
    path = as_path(path, "config")
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read the settings file {path}: {error.strerror}.") from None
    if len(raw) > MAX_FILE_BYTES:
        raise InputError(f"{path} is over {MAX_FILE_BYTES // 1024} KiB: too large for settings.")
    text = _decode(raw).replace("\r\n", "\n").replace("\r", "\n")
    is_json = path.suffix.lower() in _JSON_SUFFIXES or text.lstrip().startswith(("{", "/"))
    try:
        table = _parse_json(text) if is_json else tomllib.loads(text, parse_float=_parse_float)
        if _nests_deeper(table, MAX_NESTING):
            raise RecursionError
    except RecursionError:
        raise InputError(f"{path} nests more than {MAX_NESTING} levels deep.") from None
    except ValueError as error:
        problem = str(error).replace("<string>:", "line ")
        raise InputError(
            f"{path} is not valid {'JSON' if is_json else 'TOML'}: {problem}"
        ) from None
    if not isinstance(table, dict):
        raise InputError(f"{path} must hold names and their values; it holds {brief(table)}.")
    return {
        key: getattr(value, "text", None) or _with_plain_floats(value)
        for key, value in table.items()
    }


class _AmbiguousFloat(float):
    """A number such as 12.000, which may mean 12 or 12000.

    At the top level of a file it is passed on as text, so that a setting that takes a count can
    refuse it.
    """

    text: str


def _parse_float(text: str) -> float:
    if not AMBIGUOUS_THOUSANDS.fullmatch(text):
        return float(text)
    number = _AmbiguousFloat(text)
    number.text = text
    return number


def _with_plain_floats(value: Any) -> Any:
    """Return the value with every `_AmbiguousFloat` in it turned into a float."""
    if isinstance(value, dict):
        return {key: _with_plain_floats(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_with_plain_floats, value))
    return float(value) if isinstance(value, _AmbiguousFloat) else value


def _decode(raw: bytes) -> str:
    """Decode UTF-8, UTF-16 or UTF-32, or failing those, Windows-1252."""
    # JSON's rule finds UTF-16 and UTF-32, with or without a BOM, in any text that starts in ASCII.
    try:
        return raw.decode(json.detect_encoding(raw)).lstrip("\ufeff")
    except UnicodeDecodeError:
        return raw.removeprefix(codecs.BOM_UTF8).decode("cp1252", errors="replace")


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text, parse_float=_parse_float, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError:
        import json5  # reads comments and trailing commas, but slowly

        return json5.loads(text, parse_float=_parse_float, object_pairs_hook=_without_repeats)


def _without_repeats(pairs: Any) -> dict[str, Any]:
    """Return a JSON object's pairs as a dict, and refuse a key that is given twice."""
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key in table:
            raise ValueError(f"{brief(key)} is given twice")
        table[key] = value
    return table


def _nests_deeper(value: Any, levels: int) -> bool:
    """Return whether lists and dicts are nested more than `levels` deep in the value."""
    if not isinstance(value, dict | list):
        return False
    children = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_nests_deeper(child, levels - 1) for child in children)
