"""The presets: named groups of settings, which `--preset` chooses."""

from typing import Any

from surestep.errors import InputError, brief, nearest

# Turns off what surestep adds to TRPO, for the presets that reproduce other programs.
_TEXTBOOK = {
    "reuse": 0,
    "bound_penalty": 0.0,
    "center_rewards": False,
    "critic_layer_norm": False,
    "hold_when_solved": False,
    "mute_sparse": 0.0,
    "seek_novelty": False,
}
# The settings that pytorch-trpo, parallel-trpo and wojzaremba/trpo have in common.
_CLASSIC = {
    **_TEXTBOOK,
    "final_kl_fraction": 1.0,
    "final_learning_rate_fraction": 1.0,
    "fisher_fraction": 1.0,
    "cg_iterations": 10,
    "normalize_rewards": False,
    "value_target": "monte_carlo",
    "initial_std": 1.0,
    "verbose": True,
}

PRESETS: dict[str, dict[str, Any]] = {
    # github.com/ikostrikov/pytorch-trpo
    "pytorch-trpo": {
        **_CLASSIC,
        "env": "Reacher-v5",
        "steps": 2_000_000,
        "seed": 543,
        "envs": 10,
        "batch_size": 15_000,
        "gamma": 0.995,
        "gae_lambda": 0.97,
        "max_kl": 0.01,
        "damping": 0.1,
        "backtrack_ratio": 0.5,
        "max_backtracks": 9,
        "accept_ratio": 0.1,
        "critic": "lbfgs",
        "critic_iterations": 25,
        "critic_l2": 1e-3,
        "observation_clip": 5.0,
    },
    # github.com/kvfrans/parallel-trpo
    "parallel-trpo": {
        **_CLASSIC,
        "env": "Reacher-v5",
        "steps": 6_000_000,
        "envs": 10,
        "batch_size": 10_000,
        "gamma": 0.99,
        "gae_lambda": 1.0,
        "max_kl": 0.001,
        "damping": 0.001,
        "backtrack_ratio": 0.8,
        "critic": "linear",
    },
    # github.com/wojzaremba/trpo
    "tape": {
        **_CLASSIC,
        "envs": 4,
        "hidden": (64,),
        "batch_size": 1000,
        "gamma": 0.95,
        "max_kl": 0.01,
        "damping": 0.1,
        "see_previous": True,
    },
    # Explores enough to pass the tape tasks' local optima.
    "tape-tuned": {
        **_CLASSIC,
        "envs": 4,
        "batch_size": 2000,
        "gamma": 1.0,
        "max_kl": 0.03,
        "damping": 0.001,
        "entropy_bonus": 0.15,
        "entropy_until": 0.5,
        "final_kl_fraction": 0.01,
        "steps": 2_000_000,
        "value_target": "lambda",
        "see_previous": True,
        "verbose": False,
    },
    # The TRPO paper's network on quarter-size frames, for a CPU.
    "atari": {
        "frame_size": 42,
        "cnn": "small",
        "hidden": (20,),
        "normalize_pixels": True,
        "reward_clip": 1.0,
        "gamma": 0.99,
        "critic_epochs": 2,
    },
    # The horizon is long, because a good stroke pays off only hundreds of steps later.
    "swimmer": {
        **_TEXTBOOK,
        "env": "Swimmer-v5",
        "envs": 4,
        "gamma": 0.9999,
        "gae_lambda": 0.995,
        "batch_size": 8000,
        "max_kl": 0.1,
        "final_kl_fraction": 0.02,
    },
    # Soft TRPO with more computing for each step, for simulators whose steps take seconds.
    # Wider networks and larger minibatches gained nothing more, nor did 8 gradient steps.
    "large": {"algo": "soft-trpo", "updates_per_step": 4},
    # The learning settings of Tianshou's MuJoCo benchmark.
    "tianshou": {
        **_TEXTBOOK,
        "envs": 16,
        "batch_size": 1024,
        "gamma": 0.99,
        "gae_lambda": 0.95,
        "initial_std": 0.607,
        "max_kl": 0.01,
        "final_kl_fraction": 1.0,
        "damping": 0.1,
        "cg_iterations": 10,
        "fisher_fraction": 1.0,
        "max_backtracks": 9,
        "learning_rate": 1e-3,
        "final_learning_rate_fraction": 0.0,
        "critic_epochs": 20,
        "critic_minibatch": 1024,
    },
}


def preset_key(name: object) -> str:
    """Return a preset's name as `PRESETS` spells it: in lower case, with hyphens."""
    return str(name).strip().lower().replace("_", "-")


def preset_named(name: object) -> dict[str, Any]:
    """Return the settings of the preset with this name."""
    key = preset_key(name)
    if key not in PRESETS:
        hint = nearest(key, PRESETS) or f" Choose from: {', '.join(PRESETS)}."
        raise InputError(f"There is no preset {brief(name)}.{hint}")
    return PRESETS[key]
