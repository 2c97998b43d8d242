"""Read and check what an environment provides, and explain what went wrong when it fails.

That covers spaces, rewards, action masks, values in `info`, and the level of a curriculum.
"""

import copy
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from surestep.data.batch import PerStep, cost_count, fields_by_key
from surestep.errors import USER_ERRORS, EnvError, InputError, brief, summary
from surestep.maths.arrays import as_numbers
from surestep.spaces import Spaces
from surestep.spaces.tree import BadValue, without_text

# Rewards are stored as float32.
LARGEST_REWARD = float(np.finfo(np.float32).max)
# The attribute in which an environment with a curriculum keeps its level.
LEVEL = "curriculum_level"
# The key of `info` that marks a step on which an Atari game lost a life.
LIFE_LOST = "life_lost"


def is_vector(env: object) -> bool:
    return isinstance(env, gym.vector.VectorEnv)


def attribute(env: Any, name: str) -> Any:
    """Return an attribute of an environment or of one inside its wrappers, or None."""
    if isinstance(env, gym.Env):
        return env.get_wrapper_attr(name) if env.has_wrapper_attr(name) else None
    return getattr(env, name, None)


def spaces_of(env: Any, label: str) -> Spaces:
    """Return the spaces of a single environment, also for a VectorEnv. `label` is for errors."""
    prefix = "single_" if is_vector(env) else ""
    names = f"{prefix}observation_space", f"{prefix}action_space"
    for name in names:
        if getattr(env, name, None) is None:
            raise InputError(f"{label} has no {name}.")
    return Spaces.of(without_text(getattr(env, names[0])), getattr(env, names[1]))


def has_time_limit(env: Any) -> bool:
    """Return whether an environment has a TimeLimit wrapper, or is multi-agent with a limit."""
    if isinstance(env, gym.Wrapper):
        return isinstance(env, gym.wrappers.TimeLimit) or has_time_limit(env.env)
    return getattr(env, "is_limited_team", False)


def time_limit_of(env: Any) -> int | None:
    """Return the steps of an environment's outermost TimeLimit wrapper, if it has one."""
    return attribute(env, "_max_episode_steps") if has_time_limit(env) else None


def level_of(env: gym.Env) -> int | None:
    """Return an environment's curriculum level, or None if the environment has no curriculum."""
    return as_level(env.get_wrapper_attr(LEVEL)) if env.has_wrapper_attr(LEVEL) else None


def as_level(value: Any) -> int | None:
    """Return the value of a `curriculum_level` attribute, or None if it is not an integer.

    An attribute of that name with another type means something else to its environment.
    """
    return int(value) if isinstance(value, int | np.integer) else None


def set_level(env: gym.Env, level: int | None) -> None:
    """Set the curriculum level, if a level is given and the environment has a curriculum."""
    if level is not None and level_of(env) is not None:
        with suppress(AttributeError):  # if read-only, the result says which level was played
            env.set_wrapper_attr(LEVEL, level)


def highest_level(levels: Iterable[int | None]) -> int | None:
    """Return the highest of the curriculum levels, or None if there is no level among them."""
    return max((level for level in levels if level is not None), default=None)


def mask_method(env: gym.Env) -> Callable[[], Any] | None:
    """Return a function that reads an environment's `action_masks`, or None if it has none."""
    if not env.has_wrapper_attr("action_masks"):
        return None
    return lambda: called(env.get_wrapper_attr("action_masks"))


def goal_reward_of(env: Any) -> Callable[..., Any] | None:
    """Return the `compute_reward` of an environment or its wrappers, or a vector's first one's."""
    name = "compute_reward"
    if not is_vector(env):
        return attribute(env, name)
    core = env.unwrapped
    if isinstance(core, gym.vector.SyncVectorEnv):
        return goal_reward_of(core.envs[0])
    if isinstance(core, gym.vector.AsyncVectorEnv) and core.call("has_wrapper_attr", name)[0]:
        return lambda *arguments: core.call(name, *arguments)[0]
    return getattr(core, name, None)


def called(method: Any) -> Any:
    """Return the result of a method, or the value itself if the attribute is a property."""
    return method() if callable(method) else method


def mask_key(info: Any) -> str | None:
    """Return the key under which `info` holds an action mask, or None."""
    if info and "action_mask" in info:
        return "action_mask"
    return "action_masks" if info and "action_masks" in info else None


def mask_of(info: Any, method: Callable[[], Any] | None) -> Any:
    """Return the action mask from `info`, or else from `mask_method`'s function, or else None."""
    if key := mask_key(info):
        return info[key]
    return method() if method else None


def info_numbers(info: Any, keys: tuple[str, ...]) -> Iterator[tuple[str, float]]:
    """Yield (key, number) for each of `keys` in `info`. Raise BadValue if one is not a number."""
    for key in keys:
        if info and key in info:
            value = as_numbers(info[key])
            if value is None or value.size != 1:
                raise BadValue(f"an info[{key!r}] that is not one number")
            yield key, float(value.item())


class InfoKeys(NamedTuple):
    """What is read from `info`.

    Attributes:
        logged: The keys to log at an episode's end.
        fields: The schema's fields, by their keys.
        watched: The keys to read at every step, where they hold a number.
        watches_all: Whether every key is watched.
    """

    logged: tuple[str, ...] = ()
    fields: dict[str, PerStep] = fields_by_key()
    watched: tuple[str, ...] = ()
    watches_all: bool = False

    def watched_in(self, info: Any) -> list[str]:
        """Return the watched keys that an `info` has."""
        keys = info if isinstance(info, Mapping) else ()
        wanted = keys if self.watches_all else self.watched
        return [key for key in wanted if key in keys and isinstance(key, str)]


def field_value(info: Any, key: str, field: PerStep) -> Any:
    """Return a field's value from one step's `info`. A field that a setting names must be there."""
    if not field.key_setting:
        return info.get(key, field.default)
    if key not in info:
        raise BadValue(f"no info[{key!r}], which {field.key_setting} names,")
    if type(number := info[key]) is not float:
        ((_, number),) = info_numbers(info, (key,))
    if field.column is not None:
        if not abs(number) < LARGEST_REWARD:
            raise BadValue(f"an info[{key!r}] of {number}, which is no cost,")
    elif not 0 <= number < LARGEST_REWARD:
        raise BadValue(f"an info[{key!r}] of {number}, which is no {field.name},")
    return number


def field_values(info: Any, keyed: dict[str, PerStep]) -> dict[str, Any]:
    """Return one step's entry of each field, by its name."""
    values: dict[str, Any] = {}
    for key, field in keyed.items():
        field.put(values, field_value(info, key, field), cost_count(keyed))
    return values


def reset(env: Any, seed: int | None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
    """Reset an environment, and check that the result is (observation, info)."""
    keywords: dict[str, Any] = {} if seed is None else {"seed": seed}
    if options:
        keywords["options"] = copy.deepcopy(options)  # the environment may change them
    result: Any = env.reset(**keywords)
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    if not (is_pair and (isinstance(result, tuple) or isinstance(result[1], dict))):
        raise BadValue(f"{brief(result)} from reset, and not (observation, info)")
    return result[0], result[1]


class ResetOptions(gym.Wrapper):
    """Gives `options` to every reset that has none of its own."""

    def __init__(self, env: gym.Env, options: dict[str, Any]) -> None:
        super().__init__(env)
        self._options = options

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        return reset(self.env, seed, self._options if options is None else options)


def as_reward(reward: Any) -> float:
    """Return a reward as a float. Raise BadValue unless it is one number within float32's range."""
    array = as_numbers(reward)
    if array is None or array.size != 1:
        raise BadValue(f"a reward that is not one number: {brief(reward)}")
    number = float(array.item())
    if not abs(number) < LARGEST_REWARD:
        raise BadValue(f"a reward of {number}")
    return number


@contextmanager
def reporting_errors(who: str, when: str) -> Iterator[None]:
    """Turn an error in the block into an EnvError that names the environment; see `env_error`."""
    try:
        yield
    except USER_ERRORS as error:
        reported = env_error(error, who, when)
        raise reported from reported.__cause__


def env_error(error: BaseException, who: str, when: str) -> EnvError:
    """Return the EnvError to report for an error in a step or a reset.

    `who` names the environment, and `when` is a phrase that says at which point the error happened.
    The signs of old Gym's API get a message that shows Gymnasium's.
    """
    if isinstance(error, BadValue):
        return EnvError(f"{who} returned {error} {when}.")
    # Wrappers unpack the result before surestep sees it, so only this text tells of the old API.
    if re.search(r"values to unpack \(expected 5, got 4\)", str(error)):
        return EnvError(
            f"{who} returned 4 values from step {when}, as old Gym did. Gymnasium's step returns "
            "5: (observation, reward, terminated, truncated, info)."
        )
    if re.search(r"too many values to unpack \(expected 5", str(error)):
        return EnvError(
            f"{who} returned 6 values or more from step {when}. Gymnasium's step returns 5: "
            "(observation, reward, terminated, truncated, info). A cost may come third, unless a "
            "wrapper of Gymnasium's is in the way: then put it into info."
        ).caused_by(error)
    if re.search(r"reset\(\) got an unexpected keyword argument '(seed|options)'", str(error)):
        return EnvError(
            f"{who} has old Gym's reset. Gymnasium's is reset(self, *, seed=None, options=None), "
            "and returns (observation, info)."
        )
    if isinstance(error, gym.error.DependencyNotInstalled):
        return EnvError(f"{who} needs another package: {error}")
    return EnvError(f"{who} raised {summary(error)} {when}.").caused_by(error)
