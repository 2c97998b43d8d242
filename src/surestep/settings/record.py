"""Conversion of settings to and from text, so that a run can be resumed, repeated or evaluated.

TOML and JSON cannot hold two kinds of value. An environment argument such as a tuple, a path or a
date is stored as tagged text, like "<path> maps/a.txt", and is restored on reading. Any other
Python object is stored as a placeholder with its name, and the user has to pass the object again.
"""

import ast
import datetime
import platform
import re
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tomli_w

from surestep import __version__
from surestep.errors import InputError

_RECORDED_PACKAGES = ("numpy", "gymnasium", "torch", "mujoco", "ale-py")
PYTHON_OBJECT = "<from Python> "
_TAG_READERS: dict[str, Callable[[str], Any]] = {
    "<literal> ": ast.literal_eval,
    "<path> ": Path,
    "<date> ": lambda text: tomllib.loads(f"value = {text}")["value"],
}


def to_toml(values: dict[str, Any]) -> str:
    """Return the text of a run's settings.toml: the settings, and the packages' versions."""
    from importlib import metadata

    versions = {"surestep": __version__, "python": platform.python_version()}
    for package in _RECORDED_PACKAGES:
        for installed in metadata.distributions(name=package):
            versions.setdefault(package, installed.version)
    # A time limit belongs to one job: a run that it stopped must be able to finish.
    values = written_settings({**values, "max_time": None})
    return tomli_w.dumps({**values, "versions": versions})


def written_settings(values: dict[str, Any]) -> dict[str, Any]:
    """Return the settings in a form that TOML and JSON can hold, without those that are None."""
    if "env_args" in values:
        values = {**values, "env_args": {k: tagged(v) for k, v in values["env_args"].items()}}
    return {name: written(value) for name, value in values.items() if value is not None}


def written(value: Any) -> Any:
    """Return a value in a form that TOML and JSON can hold. Objects become placeholders."""
    if type(value).__module__ == "numpy" and getattr(value, "ndim", None) == 0:
        return written(value.item())
    if isinstance(value, list | tuple):
        return [written(item) for item in value]
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {key: written(item) for key, item in value.items()}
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
