"""All the settings of a run, merged from flags, a file, a preset and the defaults."""

import os
import re
from dataclasses import dataclass
from typing import Any, TypeVar

from surestep.errors import InputError, brief
from surestep.settings.algorithms import ALGORITHMS, Algorithm, algorithm_named
from surestep.settings.base import Settings, unknown_setting
from surestep.settings.files import read_settings_file
from surestep.settings.presets import preset_named
from surestep.settings.run import EnvSettings, Experiment, Operation

Group = TypeVar("Group", bound=Settings)
RUN_GROUPS = (EnvSettings, Experiment, Operation)
_SINGULARS = {"envarg": "env_args", "wrapper": "wrappers", "algorithm": "algo"}


@dataclass(frozen=True)
class Plan:
    env: EnvSettings
    experiment: Experiment
    operation: Operation
    algorithm: Algorithm

    @classmethod
    def from_values(cls, values: dict[str, Any]) -> "Plan":
        algorithm = algorithm_named(values.get("algo", "trpo"))
        known = ["algo", *setting_names(*RUN_GROUPS, algorithm)]
        for name in values.keys() - known:
            raise unknown_setting(name, known)
        return cls(
            pick(EnvSettings, values),
            pick(Experiment, values),
            pick(Operation, values),
            pick(algorithm, values),
        )

    def values(self) -> dict[str, Any]:
        """Every setting under its own name, as `from_values` takes them."""
        run = {**dict(self.env), **dict(self.experiment), **dict(self.operation)}
        return {**run, "algo": self.algorithm.name, **dict(self.algorithm)}


def setting_names(*groups: type[Settings]) -> list[str]:
    return [name for group in groups for name in group.model_fields]


def pick(group: type[Group], values: dict[str, Any]) -> Group:
    return group(**{name: values[name] for name in group.model_fields if name in values})


def merge(*layers: dict[str, Any]) -> dict[str, Any]:
    """Later layers win. None means "not given", and environment arguments merge one by one."""
    merged: dict[str, Any] = {}
    for layer in layers:
        for name, value in layer.items():
            if isinstance(value, dict) and isinstance(merged.get(name), dict):
                merged[name] = {**merged[name], **value}
            elif value is not None:
                merged[name] = value
    return merged


def gather(given: dict[str, Any]) -> dict[str, Any]:
    """Put the named `config` file, then the named `preset`, beneath the given values."""
    given = merge(given)
    algorithm = given.get("algo")
    if isinstance(algorithm, type) and issubclass(algorithm, Algorithm):
        algorithm = algorithm()
    if isinstance(algorithm, Algorithm):
        chosen = {name: getattr(algorithm, name) for name in algorithm.model_fields_set}
        given = merge(chosen, given, {"algo": algorithm.name})
    if "config" in given:
        given = merge(read_config(given.pop("config")), given)
    if "preset" in given:
        given = merge(preset_named(given.pop("preset")), given)
    return given


def read_config(path: str | os.PathLike[str]) -> dict[str, Any]:
    """A settings file's values under their proper names: maxKL and max-kl are max_kl."""
    known = ["algo", "preset", "out", *setting_names(*RUN_GROUPS, *ALGORITHMS.values())]
    proper_names = {**_SINGULARS, **{_letters(name): name for name in known}}
    values: dict[str, Any] = {}
    for key, value in read_settings_file(path).items():
        if _letters(key) == "versions":  # a run's record of what it ran on
            continue
        name = proper_names.get(_letters(key))
        if isinstance(value, dict) and name != "env_args":
            raise InputError(f"{path} has a table {brief(key)}. Put its settings at the top level.")
        if name is None:
            raise InputError(f"{path}: {unknown_setting(key, known)}")
        if name in values:
            raise InputError(f"{path} gives {name} twice.")
        values[name] = value.strip() if isinstance(value, str) else value
    return values


def _letters(key: str) -> str:
    return re.sub(r"[\s_-]", "", key).lower()
