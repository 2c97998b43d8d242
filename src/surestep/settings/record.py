"""Writing settings down, so that a run can be resumed, repeated or evaluated."""

import platform
from typing import Any

import tomli_w

from surestep import __version__
from surestep.errors import InputError
from surestep.settings.arguments import tagged
from surestep.settings.plan import Plan
from surestep.settings.run import EnvSettings

# Stands for a Python object that no file can hold. The user has to pass it again.
PYTHON_OBJECT = "<from Python> "
_RECORDED_PACKAGES = ("numpy", "gymnasium", "torch", "mujoco")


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


def written_settings(values: dict[str, Any]) -> dict[str, Any]:
    if "env_args" in values:
        values = {**values, "env_args": {k: tagged(v) for k, v in values["env_args"].items()}}
    return {name: written(value) for name, value in values.items() if value is not None}


def to_toml(plan: Plan) -> str:
    from importlib import metadata

    versions = {"surestep": __version__, "python": platform.python_version()}
    for package in _RECORDED_PACKAGES:
        for installed in metadata.distributions(name=package):
            versions.setdefault(package, installed.version)
    # A time limit belongs to one job: a run that it stopped must be able to finish.
    values = written_settings({**plan.values(), "max_time": None})
    return tomli_w.dumps({**values, "versions": versions})


def refuse_lost_objects(settings: EnvSettings) -> None:
    for name, value in settings:
        if lost := lost_object(value):
            raise InputError(
                f"The run's {name} came from Python ({lost}), so it was not stored. "
                f"Pass {name} again."
            )


def lost_object(value: Any) -> str | None:
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return next(filter(None, map(lost_object, items)), None)
    is_lost = isinstance(value, str) and value.startswith(PYTHON_OBJECT)
    return value.removeprefix(PYTHON_OBJECT) if is_lost else None
