"""Named bundles of settings."""

from typing import Any

from surestep.errors import InputError, brief, nearest

PRESETS: dict[str, dict[str, Any]] = {
    # The learning settings of Tianshou's MuJoCo benchmark.
    "tianshou": {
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


def preset_named(name: object) -> dict[str, Any]:
    key = str(name).strip().lower()
    if key not in PRESETS:
        hint = nearest(key, PRESETS) or f" Choose from: {', '.join(PRESETS)}."
        raise InputError(f"There is no preset {brief(name)}.{hint}")
    return PRESETS[key]
