"""Batched simulators in the manner of Isaac Lab and rsl_rl, as a Gymnasium `VectorEnv`.

Such a simulator has `num_envs`, takes and gives arrays with a row for each environment, and resets
finished environments within the step. `BatchedEnv` only brings its calls into Gymnasium's form. The
arrays stay the simulator's own, on its device.
"""

import inspect
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

from surestep.envs import contract
from surestep.errors import InputError, brief, log
from surestep.maths.arrays import beside, is_tensor, to_numpy
from surestep.spaces.tree import BadValue

# The keys of a Dict observation by which these simulators tell the policy's part from the critic's.
POLICY_KEY, CRITIC_KEY = "policy", "critic"
FINAL_KEYS = "final_obs", "final_observation"


def has_envs(env: object) -> bool:
    """Return whether an object has `num_envs` and `step`, as a batched simulator does."""
    count = None if isinstance(env, type) else contract.attribute(env, "num_envs")
    return isinstance(count, int | np.integer) and hasattr(env, "step")


def batch_size_of(env: Any, label: str) -> int | None:
    """Return the number of environments in a VectorEnv or a batched simulator, or else None."""
    if not has_envs(env):
        return None
    count = int(contract.attribute(env, "num_envs"))
    if not isinstance(env, gym.Env) or contract.attribute(env, "is_vector_env"):
        return count
    if count < 2 or contract.attribute(env, "single_action_space") is not None:
        return count if count > 1 else None
    # An ordinary environment may have the attribute too, with another meaning.
    with contract.reporting_errors(label, "in its first reset"):
        part: Any = env.reset()
    while isinstance(part, Mapping | tuple):
        part = next(iter(part.values() if isinstance(part, Mapping) else part))
    shape = getattr(part, "shape", ())
    return count if len(shape) > 1 and count in shape else None


class BatchedEnv(gym.vector.VectorEnv):
    """A batched simulator as a `VectorEnv` in same-step autoreset mode.

    A critic's own observations make the observation a dict of POLICY_KEY and CRITIC_KEY.
    """

    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}  # noqa: RUF012

    def __init__(self, simulator: Any, label: str) -> None:
        if hasattr(simulator, "env_is_wrapped"):
            raise InputError(
                f"{label} is a VecEnv of Stable-Baselines3. Pass the function that makes one of "
                "its environments, or the list of such functions."
            )
        self.simulator, self._label = simulator, label
        self.num_envs = int(contract.attribute(simulator, "num_envs"))
        self.device = contract.attribute(simulator, "device")
        self._has_reset = callable(getattr(simulator, "reset", None))
        if not (self._has_reset or hasattr(simulator, "get_observations")):
            raise InputError(f"{label} has num_envs, but neither reset nor get_observations.")
        self._told: set[str] = set()
        self._has_timed_out = False
        with contract.reporting_errors(label, "in its first reset"):
            first, critics, _ = self._reset(None, None)
        space = self._observation_space(first)
        self._has_critics = critics is not None
        if self._has_critics:
            space = gym.spaces.Dict(dict(_with_critics(space, self._space_like(critics))))
        self.single_observation_space = space
        self.single_action_space = self._declared_space("action") or self._unbounded_actions()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        """Reset all environments. A simulator without `reset` stays where it is."""
        observations, critics, extras = self._reset(seed, options)
        return _with_critics(observations, critics), extras

    def step(self, actions: Any) -> Any:
        result = self.simulator.step(actions)
        if not (isinstance(result, tuple | list) and len(result) in (4, 5)):
            raise BadValue(
                f"{brief(result)} from step, and not (observations, rewards, terminated, "
                "truncated, extras) or (observations, rewards, dones, extras),"
            )
        observations, *results, extras = result
        if not isinstance(extras, Mapping):
            raise BadValue(f"extras of {brief(extras)}, and not one dict of arrays,")
        has_privileged = len(results) == 3 and self._gives_privileged
        critics = results.pop(0) if has_privileged else _critics_in(extras)
        if critics is not None and not self._has_critics and not _has_key(observations, CRITIC_KEY):
            raise BadValue("the critic's observations, which its reset must give too,")
        if len(results) == 2:
            results[1:] = self._split_dones(results[1], extras)
        observations = _with_critics(observations, critics)
        return observations, *results, self._without_partial_finals(extras, observations)

    def episodes_under_way(self) -> np.ndarray:
        """Return [num_envs], True where `reset` has not begun a new episode, or may not have."""
        lengths = contract.attribute(self.simulator, "episode_length_buf")
        if self._has_reset or lengths is None:
            return np.full(self.num_envs, not self._has_reset)
        return to_numpy(lengths) > 0

    def close_extras(self, **_: Any) -> None:
        if hasattr(self.simulator, "close"):
            self.simulator.close()

    def __del__(self) -> None:
        """Leave the simulator open: it may be the user's own instance."""

    @property
    def _gives_privileged(self) -> bool:
        """Whether the critic's observations come second, as in legged_gym."""
        return hasattr(self.simulator, "get_privileged_observations")

    def _reset(self, seed: int | None, options: dict[str, Any] | None) -> tuple[Any, Any, Any]:
        """Return the first observations, the critic's own or None, and the extras."""
        simulator = self.simulator
        if options and not (self._has_reset and _takes(simulator.reset, "options")):
            raise InputError(f"reset_options need a reset(options=...), which {self._label} lacks.")
        takes_seed = self._has_reset and _takes(simulator.reset, "seed")
        if seed is not None and not takes_seed and callable(getattr(simulator, "seed", None)):
            simulator.seed(seed)
        result = None
        if self._has_reset:
            keywords = {"seed": seed if takes_seed else None, "options": options}
            result = simulator.reset(**{k: v for k, v in keywords.items() if v is not None})
        if result is None:
            result = simulator.get_observations()
        has_extras = isinstance(result, tuple) and len(result) == 2
        observations, extras = result if has_extras else (result, {})
        if self._gives_privileged:
            return observations, simulator.get_privileged_observations(), {}
        return observations, _critics_in(extras), extras

    def _split_dones(self, dones: Any, extras: Mapping[str, Any]) -> tuple[Any, Any]:
        """Return terminated and truncated. Values are kept, so that a wrong one can be named."""
        dones, time_outs = self._flags("dones", dones), extras.get("time_outs")
        can_read = not is_tensor(dones) or dones.device.type == "cpu"  # without waiting for a GPU
        if time_outs is None:
            if not self._has_timed_out and (not can_read or dones.any()):
                self._tell_once(
                    "gives no extras['time_outs'] with its dones, so each counts as a termination, "
                    "after which nothing more can be earned."
                )
            return dones, dones * False
        time_outs = beside(dones, self._flags("time_outs", time_outs)) != 0
        # Only the first is judged: legged_gym's flags stay on until the next episode ends.
        if can_read and not self._has_timed_out and time_outs.any():
            self._has_timed_out = True
            if not dones[time_outs].any():
                self._tell_once(
                    "gives a time-out that is not a done, so its episode counts as going on. dones "
                    "must include the time-outs."
                )
        return dones * ~time_outs, dones * time_outs

    def _flags(self, name: str, values: Any) -> Any:
        array = values if is_tensor(values) else np.asarray(values)
        if array.shape not in ((self.num_envs,), (self.num_envs, 1)):
            raise BadValue(f"{name} that are not an array of {self.num_envs:,} flags")
        return array.ravel()

    def _without_partial_finals(self, extras: Mapping[str, Any], observations: Any) -> Any:
        """Leave out last observations that lack the critic's part, since values need that."""
        finals = finals_in(extras)
        if finals is None or not _has_key(observations, CRITIC_KEY):
            return extras
        if _has_key(finals, CRITIC_KEY) or is_one_for_each_env(finals):
            return extras
        self._tell_once(f"gives a final_obs without the key {CRITIC_KEY!r}, so it is not used.")
        return {key: value for key, value in extras.items() if key not in FINAL_KEYS}

    def _tell_once(self, text: str) -> None:
        if text not in self._told:
            self._told.add(text)
            log.warning(f"{self._label} {text}")

    def _observation_space(self, first: Any) -> gym.Space:
        """Return the declared space, unless the observations have parts that it leaves out."""
        declared = self._declared_space("observation")
        if declared is None or (isinstance(first, Mapping) and not isinstance(declared, Mapping)):
            return self._space_like(first)
        return declared

    def _declared_space(self, role: str) -> gym.Space | None:
        """Return one environment's space, whether the simulator declares that or the batch's."""
        single = contract.attribute(self.simulator, f"single_{role}_space")
        if single is not None:
            return single
        space = contract.attribute(self.simulator, f"{role}_space")
        return self._unbatched(space) if isinstance(space, gym.Space) else None

    def _unbatched(self, space: gym.Space) -> gym.Space:
        if isinstance(space, gym.spaces.Dict):
            return gym.spaces.Dict({key: self._unbatched(each) for key, each in space.items()})
        if (space.shape or ())[:1] == (self.num_envs,):
            if isinstance(space, gym.spaces.Box) and len(space.shape) > 1:
                return gym.spaces.Box(space.low[0], space.high[0], dtype=space.dtype.type)
            if isinstance(space, gym.spaces.MultiDiscrete) and len(space.shape) == 1:
                return gym.spaces.Discrete(space.nvec[0], start=space.start[0])
        return space

    def _space_like(self, observations: Any) -> gym.Space:
        if isinstance(observations, Mapping):
            parts = observations.items()
            return gym.spaces.Dict({key: self._space_like(each) for key, each in parts})
        shape = tuple(getattr(observations, "shape", ()))
        if shape[:1] != (self.num_envs,):
            got = f"the shape {shape}" if shape else f"the type {type(observations).__name__}"
            raise InputError(
                f"The observations of {self._label} have {got}. They must be an array, or a dict "
                f"of arrays, whose first axis is num_envs ({self.num_envs:,})."
            )
        if str(observations.dtype).endswith("uint8"):
            return gym.spaces.Box(0, 255, shape[1:], np.uint8)
        return gym.spaces.Box(-np.inf, np.inf, shape[1:])

    def _unbounded_actions(self) -> gym.Space:
        size = contract.attribute(self.simulator, "num_actions")
        if size is None:
            raise InputError(
                f"{self._label} has no single_action_space, action_space or num_actions."
            )
        return gym.spaces.Box(-np.inf, np.inf, (int(size),))


def critic_keys(space: gym.Space) -> tuple[str, ...]:
    """Return the keys beside POLICY_KEY, which a batched simulator means for the critic alone."""
    keys = list(space) if isinstance(space, gym.spaces.Dict) else []
    return tuple(str(key) for key in keys if key != POLICY_KEY) if POLICY_KEY in keys else ()


def finals_in(info: Any) -> Any:
    """Return the last observations of a step in same-step mode, or None if it gives none."""
    return next((info[key] for key in FINAL_KEYS if info.get(key) is not None), None)


def is_one_for_each_env(finals: Any) -> bool:
    """Return whether last observations come as an object for each environment, not as a batch."""
    return getattr(finals, "dtype", None) is np.dtype(object) or isinstance(finals, list)


def _critics_in(extras: Any) -> Any:
    groups = extras.get("observations") if isinstance(extras, Mapping) else None
    return groups.get(CRITIC_KEY) if isinstance(groups, Mapping) else None


def _with_critics(observations: Any, critics: Any) -> Any:
    """Join the policy's and the critic's observations, or their spaces."""
    if critics is None or _has_key(observations, CRITIC_KEY):
        return observations
    if _has_key(observations, POLICY_KEY):
        return {**observations, CRITIC_KEY: critics}
    return {POLICY_KEY: observations, CRITIC_KEY: critics}


def _has_key(value: Any, key: str) -> bool:
    return isinstance(value, Mapping) and key in value.keys()  # noqa: SIM118 (a space's differs)


def _takes(function: Any, keyword: str) -> bool:
    try:
        inspect.signature(function).bind_partial(**{keyword: None})
    except (TypeError, ValueError):
        return False
    return True
