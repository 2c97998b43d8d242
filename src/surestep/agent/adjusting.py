"""Giving new settings to an agent that exists already."""

from collections.abc import Iterable
from typing import Any

from surestep.errors import brief, log
from surestep.settings.algorithms import Algorithm

# These say only how the next updates are made, so nothing that an agent stores depends on them.
ADJUSTABLE = {
    *("learning_rate", "policy_learning_rate", "final_learning_rate_fraction", "weight_decay"),
    *("max_kl", "final_kl_fraction", "damping", "cg_iterations", "fisher_fraction"),
    *("backtrack_ratio", "max_backtracks", "accept_ratio", "policy_batch_size"),
    *("clip_range", "epochs", "minibatch", "max_gradient_norm", "target_kl"),
    *("entropy_bonus", "entropy_until", "target_entropy", "entropy_share", "bound_penalty"),
    *("batch_size", "gamma", "gae_lambda", "critic_epochs", "critic_minibatch"),
}


def adjusted(present: Algorithm, wanted: Algorithm, names: Iterable[str]) -> Algorithm:
    """Return the present settings with those named ones of `wanted` that an agent can take on.

    The others get a warning.
    """
    changes: dict[str, Any] = {}
    adjustable = _adjustable(present)
    for name in sorted(names):
        was, now = getattr(present, name), getattr(wanted, name)
        if now == was or (now is None and name != "target_kl"):  # there None is off, elsewhere auto
            continue
        if name in adjustable:
            changes[name] = now
        else:
            log.warning(
                f"The agent keeps its {name} = {brief(was)}, and not {brief(now)}. "
                "train(init=agent) starts a run with other settings from its weights."
            )
    if changes.keys() & {"gamma", "gae_lambda"} and getattr(present, "fit_horizon", False):
        changes["fit_horizon"] = False
    return present.replace(**changes)


def _adjustable(algorithm: Algorithm) -> set[str]:
    names = set(ADJUSTABLE)
    if getattr(algorithm, "step_rule", "none") != "none":  # the rule stores its own values
        names -= {"max_kl", "batch_size"}
    if getattr(algorithm, "fisher_history", 0):  # these size the stored states
        names -= {"fisher_fraction", "batch_size"}
    if hasattr(algorithm, "replay_size"):  # the stored returns are discounted
        names -= {"gamma"}
    return names
