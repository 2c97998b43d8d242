"""The configuration of a run, merged from flags or keywords, a settings file and a preset.

`gather` merges these sources into one dict, in which flags win over the file and the file over the
preset. `RunConfig.from_values` validates that dict and fills in the defaults.
"""

import os
from dataclasses import dataclass
from typing import Any, TypeVar

from surestep.compat import smarties
from surestep.compat.aliases import ALIASES, without_aliases
from surestep.errors import InputError, brief, log
from surestep.settings import stable_baselines
from surestep.settings.algorithms import (
    Algorithm,
    algorithm_class,
    if_not_stored,
    is_built_in,
    listed_algorithms,
)
from surestep.settings.base import Settings, normalized_name, unknown_setting
from surestep.settings.files import KEYWORD_TABLES, RECORD_TABLES, is_yaml, read_settings_file
from surestep.settings.presets import PRESETS, preset_key, preset_named
from surestep.settings.run import EnvSettings, Experiment, Operation
from surestep.settings.serving import SERVED_DEFAULTS, Serving, drop_unused_by_serve, for_serving
from surestep.util.notices import notify
from surestep.util.user_code import anchored

Group = TypeVar("Group", bound=Settings)
RUN_GROUPS = (EnvSettings, Experiment, Operation)
_SINGULARS = {
    "envarg": "env_args",
    "evalenvarg": "eval_env_args",
    "resetoption": "reset_options",
    "wrapper": "wrappers",
    "limit": "limits",
    "algorithm": "algo",
}
# Stable-Baselines3 has values of its own for these.
_SHARED_NAMES = "learning_rate", "clip_range", "target_kl", "target_entropy"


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
        env, experiment = pick(EnvSettings, values), pick(Experiment, values)
        if not experiment.steps and experiment.demonstrations is None:
            raise InputError("steps must be at least 1; got 0.")
        return cls(
            env,
            experiment,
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

    Other programs' names become surestep's. An algorithm object becomes its class and the settings
    that were passed to it. Defaults are not filled in.
    """
    return gather_with_chosen(given)[0]


def gather_with_chosen(given: dict[str, Any]) -> tuple[dict[str, Any], frozenset[str]]:
    """Return what `gather` does, and the names that the user chose, as opposed to a preset."""
    given = merge(given)
    is_served = given.get("serve")
    algorithm = given.get("algo")
    if isinstance(algorithm, Algorithm):
        own = {name: getattr(algorithm, name) for name in algorithm.model_fields_set}
        given = merge(own, given, {"algo": type(algorithm)})
    config: dict[str, Any] = {}
    is_record = False
    if "config" in given:
        config, is_record = _read_config(given.pop("config"), given.get("algo"), given.get("env"))
    both = merge(config, given)
    if both.keys() & {*ALIASES, *stable_baselines.NAMES, *_SHARED_NAMES}:
        config, given = (_in_our_names(layer, both) for layer in (config, given))
    explicit = set(given)
    # A run's settings.toml spells out every setting, whoever chose it.
    chosen = frozenset(explicit if is_record else explicit | config.keys())
    given = merge(config, given)
    if "preset" in given:
        given = merge(_preset_for(given.pop("preset"), given.get("algo")), given)
    if is_served:
        return drop_unused_by_serve(explicit, given), chosen
    if given.get("serve"):
        raise InputError("These are the settings of a served run. Pass them to `surestep serve`.")
    return given, chosen


def _in_our_names(layer: dict[str, Any], everything: dict[str, Any]) -> dict[str, Any]:
    """Return the settings of one source, with surestep's names in place of other programs'."""
    preset = preset_key(everything.get("preset"))
    algo = everything.get("algo") or PRESETS.get(preset, {}).get("algo", "trpo")
    own = algorithm_class(algo).model_fields
    if preset == "parallel-trpo":  # its n_steps is another
        layer = without_aliases(layer, own, preset)
    layer = stable_baselines.translated(layer, [*setting_names(*RUN_GROUPS), *own])
    return without_aliases(layer, own, preset)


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
    return _read_config(path, algo, None)[0]


def _read_config(path: str | os.PathLike[str], algo: Any, env: Any) -> tuple[dict[str, Any], bool]:
    """Return what `read_config` does, and whether a run wrote the file."""
    if not (table := read_settings_file(path)):
        notify("setting", f"{path} holds no settings.")
    if is_yaml(path) and stable_baselines.has_sections(table):
        try:
            table = stable_baselines.zoo_section(table, env)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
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
    tables = {
        "limits",
        "policy_config",
        *KEYWORD_TABLES,
        *algorithm.model_fields,
        *stable_baselines.NAMES,
    }
    spellings = [*ALIASES, *stable_baselines.NAMES, *known]
    proper_names = _SINGULARS | {normalized_name(name): name for name in spellings}
    values: dict[str, Any] = {}
    for key, value in table.items():
        if normalized_name(key) in RECORD_TABLES and key not in algorithm.model_fields:
            if not isinstance(value, dict):
                raise InputError(f"{path}: {unknown_setting(key, known)}")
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
    if "versions" in table and not values.get("serve"):  # whose policies resolve their own
        base_values |= if_not_stored(values)
    return base_values | values, "versions" in table


def _preset_for(name: Any, algo: Any) -> dict[str, Any]:
    """Return a preset's settings, without those that only other algorithms have."""
    preset = preset_named(name)
    algorithm = algorithm_class(algo or preset.get("algo", "trpo"))
    known = ["algo", *setting_names(*RUN_GROUPS), *algorithm.model_fields]
    if foreign := [key for key in preset if key not in known and preset[key]]:
        log.warning(f"{algorithm.name} has no use for the preset's {', '.join(foreign)}.")
    return {key: value for key, value in preset.items() if key in known}
