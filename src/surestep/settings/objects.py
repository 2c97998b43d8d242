"""Python objects among the settings. No file can hold them, so the user has to pass them again."""

from typing import Any

from surestep.errors import InputError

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
