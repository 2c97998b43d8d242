"""The configuration of a run, merged from flags or keywords, a settings file and a preset.

`gather` merges these sources into one dict, in which flags win over the file and the file over the
preset. `RunConfig.from_values` validates that dict and fills in the defaults.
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
from surestep.settings.base import Settings, normalized_name, unknown_setting
from surestep.settings.files import KEYWORD_TABLES, read_settings_file
from surestep.settings.presets import preset_key, preset_named
from surestep.settings.run import EnvSettings, Experiment, Operation
from surestep.settings.serving import SERVED_DEFAULTS, Serving, drop_unused_by_serve, for_serving
from surestep.util.user_code import anchored

Group = TypeVar("Group", bound=Settings)
RUN_GROUPS = (EnvSettings, Experiment, Operation)
_SINGULARS = {
    "envarg": "env_args",
    "evalenvarg": "eval_env_args",
    "resetoption": "reset_options",
    "wrapper": "wrappers",
    "algorithm": "algo",
}

_ADAPTIVE = "adaptive", "adaptive_margin"
_TRUE = "1", "1.0", "on", "t", "y", "yes"  # pydantic's other spellings of true
# A setting -> another setting, and the values of that one with which the first has an effect.
# None stands for the default.
_REQUIRES: dict[str, tuple[str, tuple[str | None, ...]]] = {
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


@dataclass(frozen=True)
class RunConfig:
    """All the settings of one run, validated and split into their groups."""

    env: EnvSettings
    experiment: Experiment
    operation: Operation
    algorithm: Algorithm
    algo: Any  # how the algorithm was named: a built-in name, file.py:Class, or a user's class
    serving: Serving | None = None  # only for `surestep serve`

    @classmethod
    def from_values(cls, values: dict[str, Any]) -> "RunConfig":
        """Validate a flat dict of settings. A name that no group has raises an InputError."""
        algo = values.get("algo", "trpo")
        algorithm = algorithm_class(algo)
        serving = pick(Serving, values) if values.get("serve") else None
        run_names = ["algo", *setting_names(*RUN_GROUPS)]
        if serving:
            run_names += ["serve", *Serving.model_fields]
            values = SERVED_DEFAULTS | values
        if name := min(algorithm.model_fields.keys() & run_names, default=None):
            raise InputError(f"{algorithm.__name__}'s setting {name} has the name of a run's.")
        known = [*run_names, *algorithm.model_fields]
        if unknown := values.keys() - known:
            name = min(unknown)
            if name in Serving.model_fields:
                raise InputError(f"{name} is a setting of `surestep serve`.")
            owners = [key for key, kind in listed_algorithms().items() if name in kind.model_fields]
            if owners:
                listed = " and ".join(filter(None, (", ".join(owners[:-1]), owners[-1])))
                raise InputError(f"{name} is a setting of {listed}, and not of {algorithm.name}.")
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
        """Return every setting in one flat dict, as `from_values` takes them."""
        run = {**dict(self.env), **dict(self.experiment), **dict(self.operation)}
        if self.serving:
            run = {"serve": True, **dict(self.serving), **for_serving(run)}
        return {**run, "algo": self.algo, **dict(self.algorithm)}


def gather(given: dict[str, Any]) -> dict[str, Any]:
    """Return the given settings, merged over the `config` file and the `preset` that they name.

    Aliases become surestep's names. An algorithm object becomes its class and the settings that
    were passed to it. Defaults are not filled in.
    """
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
        config, given = (without_aliases(layer, *context) for layer in (config, given))
    explicit = set(given)  # not the file's names: a run's settings.toml spells out every setting
    given = merge(config, given)
    if "preset" in given:
        given = merge(_preset_for(given.pop("preset"), given.get("algo")), given)
    _warn_of_ineffective_settings(explicit, given)
    if is_served:
        return drop_unused_by_serve(explicit, given)
    if given.get("serve"):
        raise InputError("These are the settings of a served run. Pass them to `surestep serve`.")
    return given


def merge(*layers: dict[str, Any]) -> dict[str, Any]:
    """Merge dicts of settings, so that later layers win.

    None means "not given". Values that are dicts, such as `env_args`, are merged key by key.
    """
    merged: dict[str, Any] = {}
    for layer in layers:
        for name, value in layer.items():
            if isinstance(value, dict) and isinstance(merged.get(name), dict):
                merged[name] = {**merged[name], **value}
            elif value is not None:
                merged[name] = value
    return merged


def pick(group: type[Group], values: dict[str, Any]) -> Group:
    """Build one settings class from those of the values that belong to it."""
    return group(**{name: values[name] for name in group.model_fields if name in values})


def setting_names(*groups: type[Settings]) -> list[str]:
    """Return the names of all the settings in the given settings classes."""
    return [name for group in groups for name in group.model_fields]


def read_config(path: str | os.PathLike[str], algo: Any = None) -> dict[str, Any]:
    """Return a settings file's values under their proper names: maxKL and max-kl become max_kl.

    A user's algorithm adds its own settings to the known names. That algorithm is `algo` if given,
    or else the one that the file names. A smarties file is translated, and may also hold surestep's
    names.
    """
    table = read_settings_file(path)
    named = [value for key, value in table.items() if normalized_name(key) in ("algo", "algorithm")]
    algo = algo or next(filter(None, named), None)
    algorithm = algorithm_class(algo or "trpo")
    base_values: dict[str, Any] = {}
    is_native = named or str(path).lower().endswith(".toml") or not is_built_in(algorithm)
    if not is_native and smarties.is_smarties_file(table):
        try:
            smarties_values, table = smarties.split_off(table)
            base_values = smarties.translated(smarties_values, algorithm if algo else None)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
    names = setting_names(*RUN_GROUPS, Serving, *listed_algorithms().values(), algorithm)
    known = ["algo", "preset", "out", "serve", *names]
    tables = {*KEYWORD_TABLES, *algorithm.model_fields}
    proper_names = {**_SINGULARS, **{normalized_name(name): name for name in [*ALIASES, *known]}}
    values: dict[str, Any] = {}
    for key, value in table.items():
        if normalized_name(key) == "versions":  # a run's record of its packages' versions
            continue
        name = proper_names.get(normalized_name(key))
        if isinstance(value, dict) and name not in tables:
            raise InputError(f"{path} has a table {brief(key)}. Put its settings at the top level.")
        if normalized_name(key) == "token" and name is None:
            raise InputError(f"{path} holds a token. Put it in SURESTEP_TOKEN, or use token_file.")
        if name is None:
            candidates = [*smarties.DEFAULTS, *known] if base_values else known
            raise InputError(f"{path}: {unknown_setting(key, candidates)}")
        if name in values:
            raise InputError(f"{path} gives {name} twice.")
        values[name] = value.strip() if isinstance(value, str) else value
    if "versions" in table and not values.get("serve"):  # served runs get no such defaults
        base_values |= IF_NOT_STORED
    return base_values | values


def _preset_for(name: Any, algo: Any) -> dict[str, Any]:
    """Return a preset's settings, without those that only other algorithms have."""
    preset = preset_named(name)
    algorithm = algorithm_class(algo or preset.get("algo", "trpo"))
    known = ["algo", *setting_names(*RUN_GROUPS), *algorithm.model_fields]
    if foreign := [key for key in preset if key not in known]:
        log.warning(f"{algorithm.name} has no use for the preset's {', '.join(foreign)}.")
    return {key: value for key, value in preset.items() if key in known}


def _warn_of_ineffective_settings(explicit: Collection[str], values: dict[str, Any]) -> None:
    """Warn of each explicitly given setting that another setting leaves without effect."""
    for name, (other, allowed) in _REQUIRES.items():
        value = str(values[other]).strip().lower().replace("-", "_") if other in values else None
        if name in explicit and ("true" if value in _TRUE else value) not in allowed:
            log.warning(
                f"{name} has no effect unless {other} is {' or '.join(filter(None, allowed))}."
            )
