"""The one check that every setting which the user gave has an effect.

A rule reads other settings, and facts about the spaces and the network. It is skipped while any of
those is unknown, so the check can run once on the settings alone and again when the agent is made.
"""

from collections.abc import Callable, Collection
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from surestep.settings.base import Settings
from surestep.settings.stable_baselines import notify_of_batch_size
from surestep.util.notices import notify

_BESIDE_TORSO = "since your network takes the place of the hidden layers"
# The settings, when they have no effect, and how the notice goes on.
_RULES: list[tuple[str, Callable[[Any], Any], str]] = [
    # The run.
    ("eval_episodes", lambda x: not (x.eval_every or x.baseline), "without eval_every"),
    ("demonstration_steps", lambda x: not x.has_teacher, "unless demonstrations is a policy"),
    (
        "observation_columns action_columns",
        lambda x: not x.has_log,
        "unless demonstrations is a log",
    ),
    ("ray_cpus", lambda x: not x.uses_ray, "without ray"),
    (
        "max_env_restarts",
        lambda x: x.on_env_error == "stop" and not x.uses_ray,
        "unless on_env_error is restart",
    ),
    ("checkpoint_every checkpoint_steps", lambda x: not x.has_folder, "without out"),
    # The critic and the objective.
    (
        "critic_hidden critic_activation critic_layer_norm",
        lambda x: x.critic == "linear",
        "unless critic is adam or lbfgs",
    ),
    ("critic_epochs critic_minibatch", lambda x: x.critic != "adam", "unless critic is adam"),
    ("critic_iterations critic_l2", lambda x: x.critic != "lbfgs", "unless critic is lbfgs"),
    (
        "learning_rate final_learning_rate_fraction",
        lambda x: x.critic != "adam" and x.cg_iterations,
        "unless critic is adam",
    ),
    ("hold_when_solved", lambda x: x.hold_when_solved and x.limits, "with limits"),
    ("entropy_until", lambda x: not x.entropy_bonus, "without entropy_bonus"),
    (
        "batch_increment kl_increment",
        lambda x: x.step_rule in ("none", "noise"),
        "unless step_rule is adaptive or adaptive_margin",
    ),
    (
        "final_kl_fraction",
        lambda x: x.step_rule in ("adaptive", "adaptive_margin"),
        "unless step_rule is none or noise",
    ),
    # Replay.
    (
        "target_delay",
        lambda x: x.returns != "one_step" and x.name != "acer",
        "unless returns is one_step",
    ),
    ("trace_lambda", lambda x: x.returns == "one_step", "unless returns is retrace or gae"),
    ("far_tolerance kl_direction", lambda x: x.ratio_clip == 0, "while ratio_clip is 0"),
    ("hold_noise", lambda x: x.ratio_clip, "unless ratio_clip is 0"),
    # The observations.
    (
        "mute_sparse observation_clip normalize_integers",
        lambda x: not x.normalize_observations,
        "unless normalize_observations is true",
    ),
    (
        "mute_sparse observation_clip",
        lambda x: x.normalize_observations and not x.has_numbers,
        "since the observation has no Box of numbers",
    ),
    ("normalize_integers", lambda x: not x.has_integers, "since no Box holds whole numbers"),
    ("normalize_pixels", lambda x: not x.has_pixels, "since there is no uint8 image"),
    ("cnn", lambda x: not x.has_images, "since the observation has no image"),
    # The actions.
    (
        "distribution std initial_std target_entropy bound_penalty",
        lambda x: not x.has_continuous_actions,
        "since there are no continuous actions",
    ),
    (
        "bound_penalty",
        lambda x: x.bound_penalty and x.distribution != "gaussian",
        "unless distribution is gaussian",
    ),
    ("target_entropy", lambda x: x.std == "fixed", "since std is fixed"),
    ("entropy_share", lambda x: not x.has_discrete_actions, "since there are no discrete actions"),
    ("std", lambda x: x.distribution == "beta", "since a Beta has no std of its own"),
    (
        "gamma learning_rate duration_key std initial_std",
        lambda x: x.is_evolution,
        "in cma, which ranks policies without noise by their returns",
    ),
    # The networks.
    ("memory_size unroll", lambda x: x.memory == "none", "unless memory is gru or lstm"),
    ("cnn", lambda x: x.has_torso, "since your network reads the images"),
    ("hidden", lambda x: x.has_torso and x.name != "ddpg", _BESIDE_TORSO),
    (
        "critic_hidden critic_activation critic_layer_norm",
        lambda x: x.has_torso and x.critic,
        _BESIDE_TORSO,
    ),
    ("activation", lambda x: x.has_torso and not x.has_q_critic, _BESIDE_TORSO),
    (
        "hidden",
        lambda x: x.has_own_policy and (x.critic_hidden is not None or x.critic == "linear"),
        "since your network is the whole policy",
    ),
    ("initial_std", lambda x: x.has_own_distribution, "since your network gives the std"),
]


def notify_of_unused(groups: Collection[Settings], chosen: Collection[str], **facts: Any) -> None:
    """Give a notice for each setting in `chosen` that is not at its default, and has no effect."""
    values = {name: value for group in groups for name, value in group}
    defaults = {name: x.default for group in groups for name, x in type(group).model_fields.items()}
    changed = [name for name in values if name in chosen and values[name] != defaults[name]]
    known = SimpleNamespace(**values | facts)
    for name in changed:
        for names, is_unused, why in _RULES:
            with suppress(AttributeError):
                if name in names.split() and is_unused(known):
                    notify("setting", f"{name} has no effect {why}.")
                    break
    is_ppo_at_default = "clip_range" in values and "minibatch" not in chosen
    if is_ppo_at_default and "batch_size" in changed and known.batch_size <= defaults["minibatch"]:
        notify_of_batch_size(known.batch_size)
