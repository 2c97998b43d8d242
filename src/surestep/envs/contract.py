"""Checking what an environment returns, and naming what went wrong."""

import re
from typing import Any

import gymnasium as gym
import numpy as np

from surestep.errors import EnvError, InputError, brief, summary
from surestep.spaces import Spaces
from surestep.spaces.observations import BadValue

LARGEST_REWARD = float(np.finfo(np.float32).max)


def spaces_of(env: gym.Env, label: str) -> Spaces:
    for name in ("observation_space", "action_space"):
        if getattr(env, name, None) is None:
            raise InputError(f"{label} has no {name}.")
    return Spaces.of(env.observation_space, env.action_space)


def reset(env: gym.Env, seed: int | None) -> Any:
    result: Any = env.reset() if seed is None else env.reset(seed=seed)
    if not (isinstance(result, tuple) and len(result) == 2):
        raise BadValue(f"{brief(result)} from reset, and not (observation, info)")
    return result[0]


def as_reward(reward: Any) -> float:
    array = np.asarray(reward)
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise BadValue(f"a reward that is not one number: {brief(reward)}")
    number = float(array.item())
    if not abs(number) < LARGEST_REWARD:
        raise BadValue(f"a reward of {number}")
    return number


def failure(error: BaseException, who: str, when: str) -> EnvError:
    """The error to report for what went wrong in a step or a reset."""
    if isinstance(error, BadValue):
        return EnvError(f"{who} returned {error} {when}.")
    # Wrappers unpack the result before surestep sees it, so only this text tells of the old API.
    if re.search(r"values to unpack \(expected 5, got 4\)", str(error)):
        return EnvError(
            f"{who} returned 4 values from step {when}, as old Gym did. Gymnasium's step returns "
            "5: (observation, reward, terminated, truncated, info)."
        )
    if re.search(r"reset\(\) got an unexpected keyword argument '(seed|options)'", str(error)):
        return EnvError(
            f"{who} has old Gym's reset. Gymnasium's is reset(self, *, seed=None, options=None), "
            "and returns (observation, info)."
        )
    if isinstance(error, gym.error.DependencyNotInstalled):
        return EnvError(f"{who} needs another package: {error}")
    return EnvError(f"{who} raised {summary(error)} {when}.").caused_by(error)
