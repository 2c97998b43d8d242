"""The names that pytorch-trpo, parallel-trpo and smarties use for surestep's settings."""

from collections.abc import Collection
from typing import Any

from surestep.errors import InputError

ALIASES = {
    # pytorch-trpo
    "env_name": "env",
    "tau": "gae_lambda",
    "l2_reg": "critic_l2",
    # parallel-trpo
    "task": "env",
    "timesteps_per_batch": "batch_size",
    "n_steps": "steps",
    "cg_damping": "damping",
    "num_threads": "workers",
    "decay_method": "step_rule",
    "timestep_adapt": "batch_increment",
    "kl_adapt": "kl_increment",
    # smarties
    "clipImpWeight": "ratio_clip",
}


def without_aliases(values: dict[str, Any], own: Collection[str], preset: str) -> dict[str, Any]:
    """Return the values with each alias replaced by surestep's name for the setting.

    A name in `own`, the algorithm's own settings, is never treated as an alias. The ambiguous
    `n_steps` is accepted only with the preset parallel-trpo.
    """
    renamed: dict[str, Any] = {}
    for key, value in values.items():
        name = key if key in own else ALIASES.get(key, key)
        if key == "n_steps" and name != key and preset != "parallel-trpo":
            raise InputError(
                "n_steps is the run's total in parallel-trpo, and part of a batch in "
                "Stable-Baselines3. Write steps or steps_per_env, or use the preset parallel-trpo."
            )
        if name in renamed:
            both = [given for given in values if name in (given, ALIASES.get(given))]
            raise InputError(f"{' and '.join(both)} are the same setting. Give one of them.")
        renamed[name] = value
    return renamed
