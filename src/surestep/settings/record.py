"""Writing settings down, so that a run can be resumed, repeated or evaluated.

Python objects among the settings. No file can hold them, so the user has to pass them again.

Environment arguments that TOML or JSON has no type for, written as tagged text.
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


def written_settings(values: dict[str, Any]) -> dict[str, Any]:
    if "env_args" in values:
        values = {**values, "env_args": {k: tagged(v) for k, v in values["env_args"].items()}}
    return {name: written(value) for name, value in values.items() if value is not None}


def to_toml(values: dict[str, Any]) -> str:
    from importlib import metadata

    versions = {"surestep": __version__, "python": platform.python_version()}
    for package in _RECORDED_PACKAGES:
        for installed in metadata.distributions(name=package):
            versions.setdefault(package, installed.version)
    # A time limit belongs to one job: a run that it stopped must be able to finish.
    values = written_settings({**values, "max_time": None})
    return tomli_w.dumps({**values, "versions": versions})


PYTHON_OBJECT = "<from Python> "


def written(value: Any) -> Any:
    """A value as both TOML and JSON can hold it."""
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
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return next(filter(None, map(lost_object, items)), None)
    is_lost = isinstance(value, str) and value.startswith(PYTHON_OBJECT)
    return value.removeprefix(PYTHON_OBJECT) if is_lost else None


def refuse_if_lost(name: str, value: Any) -> None:
    if lost := lost_object(value):
        raise InputError(
            f"The run's {name} came from Python ({lost}), so it was not stored. Pass {name} again."
        )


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
