"""The names that Stable-Baselines3, sb3-contrib and the RL Baselines3 Zoo have for settings.

A name works where it means the same as one of surestep's. Any other gets a hint.
"""

import re
from collections.abc import Collection
from typing import Any

from surestep.errors import InputError, brief
from surestep.util.notices import notify

# Each name's setting here, and any others that it sets too, unless they are given.
SAME = {
    "total_timesteps": ("steps",),
    "n_timesteps": ("steps",),
    "n_envs": ("envs",),
    "env_kwargs": ("env_args",),
    "n_eval_episodes": ("eval_episodes",),
    "normalize": ("normalize_observations", "normalize_rewards"),
    "ent_coef": ("entropy_bonus",),
    "n_epochs": ("epochs", "critic_epochs"),
    "max_grad_norm": ("max_gradient_norm",),
    "cg_max_steps": ("cg_iterations",),
    "line_search_shrinking_factor": ("backtrack_ratio",),
    "n_critic_updates": ("critic_epochs",),
    "buffer_size": ("replay_size",),
    "learning_starts": ("warmup_steps",),
}
_EXPLORATION = "initial_std sets the exploration noise."
_UPDATES = "updates_per_step is gradient_steps / (train_freq * n_envs)."
HINTS = {
    "policy": "The network follows the observation space, and memory makes it recurrent.",
    "policy_kwargs": "Use hidden, critic_hidden, activation, initial_std, or network.",
    "net_arch": "hidden has the policy's layers, and critic_hidden the critic's.",
    "activation_fn": "activation takes tanh, relu or softsign.",
    "log_std_init": "initial_std is exp(log_std_init), as a share of half the actions' range.",
    "vf_coef": "The critic is a network of its own, so its loss needs no weight. Leave it out.",
    "clip_range_vf": "The critic's targets are not clipped. Leave it out.",
    "normalize_advantage": "Advantages are always standardised. Leave it out.",
    "normalize_kwargs": "Use normalize_observations, normalize_rewards and observation_clip.",
    "use_sde": f"There is no gSDE. {_EXPLORATION}",
    "sde_sample_freq": f"There is no gSDE. {_EXPLORATION}",
    "action_noise": _EXPLORATION,
    "noise_type": _EXPLORATION,
    "noise_std": _EXPLORATION,
    "train_freq": _UPDATES,
    "gradient_steps": _UPDATES,
    "target_update_interval": "A target_delay of 1 or more is the steps between hard updates.",
    "replay_buffer_class": "soft-trpo and sac use hindsight replay wherever there are goals.",
    "line_search_max_iter": "max_backtracks is one less.",
    "sub_sampling_factor": "fisher_fraction is its inverse.",
    "env_wrapper": "wrappers takes callables, each named as package.module:Class.",
    "eval_freq": "eval_every counts the steps of all environments: eval_freq * n_envs.",
    "save_freq": "checkpoint_steps counts the steps of all environments: save_freq * n_envs.",
    "tensorboard_log": "tensorboard writes events into the run folder, which out names.",
    "progress_bar": "Progress is shown unless quiet is set.",
    "deterministic": "Actions are the most likely ones unless stochastic is set.",
}
# A name that means the same for some algorithms only, and its hint for the others.
_OTHERWISE = {
    "ent_coef": "In soft-trpo and sac the temperature is always tuned, from initial_temperature "
    "towards target_entropy, which is for each action dimension.",
    "max_grad_norm": "Only ppo clips its gradient.",
    "n_epochs": "It is epochs in ppo: pass --algo ppo. In trpo, the critic has critic_epochs.",
    "buffer_size": "It is replay_size in the algorithms that replay, such as soft-trpo and sac.",
    "learning_starts": "It is warmup_steps in the algorithms that replay, such as sac.",
    **dict.fromkeys(("seed", "verbose", "device"), "It is a keyword of train."),
    "target_kl": "For sb3-contrib's, write max_kl, times the number of continuous actions.",
}
NAMES = frozenset({*SAME, *HINTS})
_AUTOMATIC = {"policy": ("mlppolicy", "cnnpolicy", "multiinputpolicy"), "ent_coef": ("auto",)}


def hint_for(name: str, known: Collection[str] = ()) -> str | None:
    """Return what to write in place of one of these programs' names, or None for any other name."""
    for ours in SAME.get(name, ())[:1]:
        if found := {ours, ours.removeprefix("eval_")}.intersection(known):
            return f"It is {max(found, key=len)} here."
    if hint := HINTS.get(name) or _OTHERWISE.get(name):
        return hint
    if name == "n_steps":
        return "train takes it as steps_per_env. Times envs, that is batch_size."
    return f"It is {SAME[name][0]} here, as a keyword of train." if name in SAME else None


def translated(values: dict[str, Any], known: Collection[str]) -> dict[str, Any]:
    """Return the values under surestep's names, of which `known` lists those that can be set.

    Raise an InputError with a hint for every name that has no equal.
    """
    is_theirs = any(name in NAMES and name not in known for name in values)
    same = SAME | _by_algorithm(values, known, is_theirs)
    result: dict[str, Any] = {}
    implied: dict[str, Any] = {}
    hints = []
    for key, value in values.items():
        name, *others = same[key] if key in same and not _is_ours(key, known, same) else (key,)
        if key == "target_entropy" and value == "auto":
            continue
        if name not in known:
            if str(value).lower() in _AUTOMATIC.get(key, ()):
                continue
            if key in NAMES or (key == "target_kl" and "max_kl" in known):
                hints.append(f"{key}: {hint_for(key)}")
                continue
            name = key
        if name in result:
            first = next(each for each in values if name in (each, *same.get(each, ())[:1]))
            raise InputError(f"{first} and {key} are the same setting. Give one of them.")
        if str(value).startswith("lin_") and name in ("learning_rate", "clip_range"):
            if name == "clip_range" or "final_learning_rate_fraction" not in known:
                hints.append(f"{key}: It has no schedule here. Write {brief(value[4:])}.")
            value, implied["final_learning_rate_fraction"] = value[4:], 0.0
        elif key == "normalize" and str(value).startswith(("{", "dict")):
            hints.append(f"normalize: {HINTS['normalize_kwargs']}")
        elif key == "env_kwargs" and isinstance(value, str):
            hints.append("env_kwargs: Write it as a table, such as {g: 3.0}, and not as Python.")
        elif key == "learning_starts" and str(value) == "0":
            value = 1
        result[name] = value
        implied |= {other: value for other in others if other in known}
    if hints:
        raise InputError("\n  ".join(["Stable-Baselines3 has settings that differ here.", *hints]))
    if is_theirs and "n_steps" not in result:  # which is about to be refused
        _notify_of_other_meanings(result, known)
    return implied | result


def _notify_of_other_meanings(values: dict[str, Any], known: Collection[str]) -> None:
    """Name the settings that Stable-Baselines3 has too, with another meaning."""
    if "batch_size" in values and "critic_minibatch" in known:
        notify_of_batch_size(values["batch_size"])
    if "policy_learning_rate" in set(known) - values.keys() and "learning_rate" in values:
        notify(
            "setting", "learning_rate is the critics' alone. The policy has policy_learning_rate."
        )
    if "target_entropy" in values:
        notify(
            "setting",
            "target_entropy is for each action dimension. Divide Stable-Baselines3's by their "
            "number.",
        )


def notify_of_batch_size(size: Any) -> None:
    """Say what `batch_size` means, to someone who may think of a minibatch."""
    notify(
        "setting",
        f"batch_size = {size} is all the steps of one update. Stable-Baselines3's batch_size is "
        "minibatch (for ppo) and critic_minibatch here.",
    )


def _is_ours(key: str, known: Collection[str], same: dict[str, tuple[str, ...]]) -> bool:
    """Return whether a name keeps its meaning, such as one that a user's algorithm has."""
    return key in known and not (key == "batch_size" and key in same)


def _by_algorithm(
    values: dict[str, Any], known: Collection[str], is_theirs: bool
) -> dict[str, tuple[str, ...]]:
    """Return the names that other programs use too, where they are clearly Stable-Baselines3's."""
    if "replay_size" in known:
        return {"tau": ("target_delay",), "n_steps": ("n_step",)}
    is_clear = "n_steps" in values and (is_theirs or "clip_range" in known)
    if not is_clear or "steps_per_env" not in known or "n_steps" in known:
        return {}
    minibatches = [name for name in ("minibatch", "critic_minibatch") if name in known]
    return {"n_steps": ("steps_per_env",), "batch_size": tuple(minibatches or ["batch_size"])}


def has_sections(table: dict[str, Any]) -> bool:
    """Return whether a file is like the Zoo's, with a section for each environment."""
    are_tables = all(isinstance(value, dict) for value in table.values())
    return are_tables and any(map(names_a_section, table))


def names_a_section(key: Any) -> bool:
    return bool(re.search(r"-v\d+$|^(atari|default)$", str(key)))


def zoo_section(table: dict[str, Any], env: Any) -> dict[str, Any]:
    """Return an environment's settings from a file of the Zoo, which has a section for each."""
    if env is None and len(table) == 1:
        ((env, section),) = table.items()
        return {"env": env, **section}
    is_atari = re.search("^ALE/|NoFrameskip", str(env))
    for name in (env, "atari" if is_atari else "default"):
        if isinstance(name, str) and name in table:
            return table[name]
    wanted = "Name one as the environment" if env is None else f"None is {brief(env)}"
    raise InputError(f"It has sections for {brief(list(table), 300)}. {wanted}.")
