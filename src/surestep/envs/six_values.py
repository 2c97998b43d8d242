"""Environments whose `step` gives a cost as its third of six values, as Safety-Gymnasium's do."""

from contextlib import suppress
from typing import Any


class _StepWithFiveValues:
    """Stands in for one environment's `step`, and moves a cost into `info["cost"]`.

    A wrapper would hide the attributes of every user's environment, and slow each step. This leaves
    at the first step that has five values or fewer.
    """

    def __init__(self, env: Any) -> None:
        self._env = env

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        result = type(self._env).step(self._env, *arguments, **keywords)
        if not (isinstance(result, tuple | list) and len(result) == 6):
            restore_step(self._env)
            return result
        observation, reward, cost, terminated, truncated, info = result
        return observation, reward, terminated, truncated, {**info, "cost": cost}


def accept_six_values(env: Any) -> None:
    """Make an environment's `step` give five values if it has six."""
    with suppress(AttributeError, TypeError):  # an object of compiled code takes no attribute
        if callable(type(env).step):
            vars(env).setdefault("step", _StepWithFiveValues(env))


def restore_step(env: Any) -> None:
    """Undo `accept_six_values`."""
    if isinstance(getattr(env, "__dict__", {}).get("step"), _StepWithFiveValues):
        del vars(env)["step"]
