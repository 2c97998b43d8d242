"""Reading settings files in TOML, YAML or JSON, and writing a run's settings as one.

TOML and JSON cannot hold two kinds of value. An environment argument such as a tuple, a path or a
date is stored as tagged text, like "<path> maps/a.txt", and is restored on reading. Any other
Python object is stored as a placeholder with its name, and the user has to pass the object again.
"""

import ast
import codecs
import datetime
import json
import os
import platform
import re
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tomli_w

from surestep import __version__
from surestep.errors import InputError, as_path, brief
from surestep.settings.base import AMBIGUOUS_THOUSANDS
from surestep.settings.help import Auto
from surestep.settings.stable_baselines import names_a_section

MAX_FILE_BYTES = 256 * 1024
MAX_NESTING = 16
# The settings that hold keywords for the user's own code.
KEYWORD_TABLES = "env_args", "eval_env_args", "reset_options"
_SUFFIXES = {".json": "JSON", ".json5": "JSON", ".jsonc": "JSON", ".yaml": "YAML", ".yml": "YAML"}
_BARE_VALUE = re.compile(r"""(\s*[\w-]+\s*=\s*)([^\s"'\[{#=][^"'#=]*?)(\s+#.*|\s*)""")
# The tables in which a run's settings.toml describes the run. They hold no settings.
RECORD_TABLES = "versions", "record"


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
    text = decoded(raw).replace("\r\n", "\n").replace("\r", "\n")
    kind = _SUFFIXES.get(path.suffix.lower(), "TOML")
    if kind == "TOML" and text.lstrip().startswith(("{", "/")):
        kind = "JSON"
    try:
        table = {"TOML": _parse_toml, "YAML": _parse_yaml, "JSON": _parse_json}[kind](text)
        _check_entries(table)
    except RecursionError:
        raise InputError(f"{path} nests more than {MAX_NESTING} levels deep.") from None
    except ValueError as error:
        problem = str(error).replace("<string>:", "line ")
        if kind == "TOML" and re.search(r"(?m)^[\w-]+:\s", text):
            problem += ". If it is YAML, end its name in .yaml."
        elif "\N{NO-BREAK SPACE}" in text:
            problem += ". It has a no-break space, as text from a web page may. Use a plain one."
        raise InputError(f"{path} is not valid {kind}: {problem}") from None
    if not isinstance(table, dict):
        raise InputError(f"{path} must hold names and their values; it holds {brief(table)}.")
    try:
        return _settled(table)
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None


def recorded(settings: dict[str, Any], name: str) -> dict[str, Any]:
    """Return a table of the record in a run's settings.toml, or {} if it has none."""
    record = settings.get("record")
    table = record.get(name) if isinstance(record, dict) else None
    return table if isinstance(table, dict) else {}


def is_yaml(path: str | os.PathLike[str]) -> bool:
    return _SUFFIXES.get(Path(path).suffix.lower()) == "YAML"


def _settled(table: dict[Any, Any]) -> dict[str, Any]:
    """Return a table of settings with each ambiguous value as text, for its setting to judge."""
    settled = {}
    for key, value in table.items():
        if isinstance(value, dict) and names_a_section(key):
            value = _settled(value)
        elif isinstance(value, dict | list):
            value = _plain(value, key if isinstance(value, dict) else None)
        settled[str(key)] = getattr(value, "text", None) or _plain(value, None)
    return settled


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


def _plain(value: Any, keyword: str | None) -> Any:
    """Return a value in Python's own types. `keyword` names it, if it is for the user's code."""
    if isinstance(value, dict):
        return {_plain(key, None): _plain(x, keyword and str(key)) for key, x in value.items()}
    if isinstance(value, list):
        return [_plain(item, keyword) for item in value]
    if isinstance(value, str) and type(value) is not str and keyword:  # YAML's AmbiguousWord
        raise ValueError(
            f"{keyword} is {value}, which may be text or not. Write true, false, null or a list "
            "in square brackets, or put it in quotes."
        )
    if isinstance(value, str):
        return "".join(value)
    return float(value) if isinstance(value, _AmbiguousFloat) else value


def decoded(raw: bytes) -> str:
    """Decode UTF-8, UTF-16 or UTF-32, or failing those, Windows-1252."""
    # JSON's rule finds UTF-16 and UTF-32, with or without a BOM, in any text that starts in ASCII.
    try:
        return raw.decode(json.detect_encoding(raw)).lstrip("\ufeff")
    except UnicodeDecodeError:
        return raw.removeprefix(codecs.BOM_UTF8).decode("cp1252", errors="replace")


def _parse_toml(text: str) -> Any:
    """Parse TOML, in which a setting such as `steps = 1M` may lack its quotes."""
    lines = text.split("\n")
    while True:
        try:
            return tomllib.loads("\n".join(lines), parse_float=_parse_float)
        except tomllib.TOMLDecodeError as error:
            place = re.search(r"at line (\d+)", str(error))
            number = int(place[1]) - 1 if place else len(lines) - 1
            bare = _BARE_VALUE.fullmatch(lines[number])
            if not bare or "overwrite" in str(error):
                raise
            # Only a setting's own type can tell what a bare word means.
            if any(line.lstrip().startswith("[") for line in lines[:number]):
                raise ValueError(f"{error}. Put text in quotes, and write true or false") from None
            if bare[2].lower() in ("none", "null"):
                raise ValueError(f"{error}. To keep a default, leave its line out") from None
            lines[number] = f"{bare[1]}{json.dumps(bare[2], ensure_ascii=False)}"


def _parse_yaml(text: str) -> Any:
    from surestep.settings.yaml_files import parse_yaml  # slow to import

    return parse_yaml(text, _parse_float)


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


def _check_entries(table: Any) -> None:
    """Refuse a table that is too deep, or that YAML's references make too large."""
    level, count = [table], 0
    for _ in range(MAX_NESTING + 1):
        branches = [x.values() if isinstance(x, dict) else x for x in level if _is_branch(x)]
        if not branches:
            return
        if (count := count + sum(map(len, branches))) > MAX_FILE_BYTES:
            raise ValueError(f"its references expand to over {MAX_FILE_BYTES:,} values")
        level = [item for branch in branches for item in branch]
    raise RecursionError


def _is_branch(value: Any) -> bool:
    return isinstance(value, dict | list)


_RECORDED_PACKAGES = ("numpy", "gymnasium", "torch", "mujoco", "ale-py")
PYTHON_OBJECT = "<from Python> "
_TAG_READERS: dict[str, Callable[[str], Any]] = {
    "<literal> ": ast.literal_eval,
    "<path> ": Path,
    "<date> ": lambda text: tomllib.loads(f"value = {text}")["value"],
}


def to_toml(values: dict[str, Any], record: dict[str, Any] | None = None) -> str:
    """Return the text of a run's settings.toml: the settings, a record, and packages' versions."""
    from importlib import metadata

    versions = {"surestep": __version__, "python": platform.python_version()}
    for package in _RECORDED_PACKAGES:
        for installed in metadata.distributions(name=package):
            versions.setdefault(package, installed.version)
    # A time limit belongs to one job: a run that it stopped must be able to finish.
    values = written_settings({**values, "max_time": None})
    return tomli_w.dumps({**values, **({"record": record} if record else {}), "versions": versions})


def written_settings(values: dict[str, Any]) -> dict[str, Any]:
    """Return the settings in a form that TOML and JSON can hold, without those that are None."""
    for name in filter(values.__contains__, KEYWORD_TABLES):
        values = {**values, name: {key: tagged(each) for key, each in values[name].items()}}
    return {name: written(value) for name, value in values.items() if value is not None}


def written(value: Any) -> Any:
    """Return a value in a form that TOML and JSON can hold. Objects become placeholders."""
    if type(value).__module__ == "numpy" and getattr(value, "ndim", None) == 0:
        return written(value.item())
    if isinstance(value, list | tuple):
        return [written(item) for item in value]
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {key: written(item) for key, item in value.items()}
    if isinstance(value, Auto):
        return value + 0  # type: ignore[operator]
    if type(value) in (str, int, float, bool):
        return value
    return PYTHON_OBJECT + getattr(value, "__qualname__", type(value).__name__)


def lost_object(value: Any) -> str | None:
    """Return the name in the first placeholder within a stored value, or None if it has none."""
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return next(filter(None, map(lost_object, items)), None)
    is_placeholder = isinstance(value, str) and value.startswith(PYTHON_OBJECT)
    return value.removeprefix(PYTHON_OBJECT) if is_placeholder else None


def refuse_if_lost(name: str, value: Any) -> None:
    """Raise an `InputError` if a stored setting holds a placeholder for a Python object."""
    if lost := lost_object(value):
        raise InputError(
            f"The run's {name} came from Python ({lost}), so it was not stored. Pass {name} again."
        )


def tagged(value: Any) -> Any:
    """Return text that `untagged` turns back into the value.

    A value that needs no tag, or that no tag can restore, is returned as it is.
    """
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
    """Return the value that tagged text stands for. Anything else is returned as it is."""
    for tag, read in _TAG_READERS.items():
        if isinstance(value, str) and value.startswith(tag):
            try:
                return read(value.removeprefix(tag))
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                break
    return value


def _is_plain(value: Any) -> bool:
    """Return whether TOML and JSON both give this value back unchanged."""
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_plain(item) for key, item in value.items())
    if isinstance(value, list):
        return all(map(_is_plain, value))
    return type(value) in (str, int, float, bool)


def typed_argument(text: str) -> Any:
    """Parse the text of a command-line argument as a TOML value, or else return the text."""
    # As a string, Python's False would count as true.
    spelled = text.lower() if text in ("True", "False") else re.sub(r"^(-?)\.", r"\g<1>0.", text)
    try:
        (parsed,) = tomllib.loads(f"value = {spelled}").values()
    except (ValueError, RecursionError):
        return text
    return parsed
