"""Writing settings down, so that a run can be resumed, repeated or evaluated."""

import platform
from typing import Any

import tomli_w

from surestep import __version__
from surestep.settings.arguments import tagged
from surestep.settings.objects import written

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
