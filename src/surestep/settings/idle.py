"""Settings that another setting leaves without effect."""

from collections.abc import Collection
from typing import Any

from surestep.errors import log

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
