"""All the settings of a run, merged from flags, a file, a preset and the defaults.

Settings that another setting leaves without effect.
"""

import os
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, TypeVar

from surestep.compat import smarties
from surestep.compat.aliases import ALIASES, without_aliases
from surestep.errors import InputError, brief, log
from surestep.settings.algorithms import (
    IF_NOT_STORED,
    Algorithm,
    algorithm_class,
    is_built_in,
    listed_algorithms,
)
from surestep.settings.base import Settings, unknown_setting
from surestep.settings.files import read_settings_file
from surestep.settings.presets import preset_key, preset_named
from surestep.settings.run import EnvSettings, Experiment, Operation
from surestep.settings.serving import SERVED_DEFAULTS, Serving, for_serving, without_the_unused
from surestep.settings.values import letters
from surestep.util.user_code import anchored

Group = TypeVar("Group", bound=Settings)
RUN_GROUPS = (EnvSettings, Experiment, Operation)
_SINGULARS = {"envarg": "env_args", "wrapper": "wrappers", "algorithm": "algo"}


@dataclass(frozen=True)
class RunConfig:
    env: EnvSettings
    experiment: Experiment
    operation: Operation
    algorithm: Algorithm
    algo: Any  # what names it: a built-in name, file.py:Class, or the user's class itself
    serving: Serving | None = None  # if simulators call us

    @classmethod
    def from_values(cls, values: dict[str, Any]) -> "RunConfig":
        algo = values.get("algo", "trpo")
        algorithm = algorithm_class(algo)
        serving = pick(Serving, values) if values.get("serve") else None
        run_names = ["algo", *setting_names(*RUN_GROUPS)]
        if serving:
            run_names += ["serve", *Serving.model_fields]
            values = SERVED_DEFAULTS | values
        for name in algorithm.model_fields.keys() & run_names:
            raise InputError(f"{algorithm.__name__}'s setting {name} has the name of a run's.")
        known = [*run_names, *algorithm.model_fields]
        for name in values.keys() - known:
            if name in Serving.model_fields:
                raise InputError(f"{name} is a setting of `surestep serve`.")
            if owners := [
                key for key, other in listed_algorithms().items() if name in other.model_fields
            ]:
                listed = " and ".join(filter(None, (", ".join(owners[:-1]), owners[-1])))
                owned = f"{name} is a setting of {listed}"
                raise InputError(f"{owned}, and not of {algorithm.name}.")
            raise unknown_setting(name, known)
        return cls(
            pick(EnvSettings, values),
            pick(Experiment, values),
            pick(Operation, values),
            pick(algorithm, values),
            algorithm.name if is_built_in(algorithm) else anchored(algo),
            serving,
        )

    def values(self) -> dict[str, Any]:
        """Every setting under its own name, as `from_values` takes them."""
        run = {**dict(self.env), **dict(self.experiment), **dict(self.operation)}
        if self.serving:
            run = {"serve": True, **dict(self.serving), **for_serving(run)}
        return {**run, "algo": self.algo, **dict(self.algorithm)}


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
    is_served = given.get("serve")
    algorithm = given.get("algo")
    if isinstance(algorithm, Algorithm):
        chosen = {name: getattr(algorithm, name) for name in algorithm.model_fields_set}
        given = merge(chosen, given, {"algo": type(algorithm)})
    config = read_config(given.pop("config"), given.get("algo")) if "config" in given else {}
    if (both := merge(config, given)).keys() & ALIASES.keys():
        context = (
            algorithm_class(both.get("algo", "trpo")).model_fields,
            preset_key(both.get("preset")),
        )
        config, given = (without_aliases(each, *context) for each in (config, given))
    typed = set(given)  # a file may be a run's record, which spells out every setting
    given = merge(config, given)
    if "preset" in given:
        given = merge(_preset_for(given.pop("preset"), given.get("algo", "trpo")), given)
    warn_of_idle_settings(typed, given)
    if is_served:
        return without_the_unused(typed, given)
    if given.get("serve"):
        raise InputError("These are the settings of a served run. Pass them to `surestep serve`.")
    return given


def _preset_for(name: Any, algo: Any) -> dict[str, Any]:
    """Without what only other algorithms have."""
    preset, algorithm = preset_named(name), algorithm_class(algo)
    known = [*setting_names(*RUN_GROUPS), *algorithm.model_fields]
    if foreign := [key for key in preset if key not in known]:
        log.warning(f"{algorithm.name} has no use for the preset's {', '.join(foreign)}.")
    return {key: value for key, value in preset.items() if key in known}


def read_config(path: str | os.PathLike[str], algo: Any = None) -> dict[str, Any]:
    """A settings file's values under their proper names: maxKL and max-kl are max_kl.

    A user's algorithm adds names: `algo` if it is given, or else the one that the file names.
    A smarties file is translated, and may hold our names too.
    """
    table = read_settings_file(path)
    named = [value for key, value in table.items() if letters(key) in ("algo", "algorithm")]
    algo = algo or next(filter(None, named), None)
    algorithm = algorithm_class(algo or "trpo")
    beneath: dict[str, Any] = {}
    is_ours = named or str(path).lower().endswith(".toml") or not is_built_in(algorithm)
    if not is_ours and smarties.is_smarties_file(table):
        try:
            theirs, table = smarties.split_off(table)
            beneath = smarties.translated(theirs, algorithm if algo else None)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
    names = setting_names(*RUN_GROUPS, Serving, *listed_algorithms().values(), algorithm)
    known = ["algo", "preset", "out", "serve", *names]
    tables = {"env_args", *algorithm.model_fields}
    proper_names = {**_SINGULARS, **{letters(name): name for name in [*ALIASES, *known]}}
    values: dict[str, Any] = {}
    for key, value in table.items():
        if letters(key) == "versions":  # a run's record of what it ran on
            continue
        name = proper_names.get(letters(key))
        if isinstance(value, dict) and name not in tables:
            raise InputError(f"{path} has a table {brief(key)}. Put its settings at the top level.")
        if letters(key) == "token" and name is None:
            raise InputError(f"{path} holds a token. Put it in SURESTEP_TOKEN, or use token_file.")
        if name is None:
            raise InputError(
                f"{path}: {unknown_setting(key, [*(smarties.DEFAULTS if beneath else ()), *known])}"
            )
        if name in values:
            raise InputError(f"{path} gives {name} twice.")
        values[name] = value.strip() if isinstance(value, str) else value
    if "versions" in table and not values.get("serve"):  # a served run's are not filled in
        beneath |= IF_NOT_STORED
    return beneath | values


_ADAPTIVE = "adaptive", "adaptive_margin"
_TRUE = "1", "1.0", "on", "t", "y", "yes"  # pydantic's other spellings
# Each needs the other setting to have one of these values. None stands for its default.
_NEEDS: dict[str, tuple[str, tuple[str | None, ...]]] = {
    "critic_hidden": ("critic", ("adam", "lbfgs", None)),
    "critic_activation": ("critic", ("adam", "lbfgs", None)),
    "critic_epochs": ("critic", ("adam", None)),
    "critic_minibatch": ("critic", ("adam", None)),
    "critic_iterations": ("critic", ("lbfgs",)),
    "critic_l2": ("critic", ("lbfgs",)),
    "mute_sparse": ("normalize_observations", ("true", None)),
    "batch_increment": ("step_rule", (*_ADAPTIVE, None)),
    "kl_increment": ("step_rule", (*_ADAPTIVE, None)),
    "final_kl_fraction": ("step_rule", ("none", "noise", None)),
    "unroll": ("memory", ("gru", "lstm")),
    "target_delay": ("returns", ("one_step", None)),
}


def warn_of_idle_settings(typed: Collection[str], values: dict[str, Any]) -> None:
    for name, (other, allowed) in _NEEDS.items():
        value = str(values[other]).strip().lower().replace("-", "_") if other in values else None
        if name in typed and ("true" if value in _TRUE else value) not in allowed:
            log.warning(
                f"{name} has no effect unless {other} is {' or '.join(filter(None, allowed))}."
            )
