"""The `VecEnv` adapter for Gymnasium's vector environments and for EnvPool.

Gymnasium has three autoreset modes. The adapter gives the same result in each: an episode's true
last observation, and ABSENT for a step in which an environment was only reset.
"""

import copy
import multiprocessing.connection
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate

from surestep.data.batch import INFO_FIELDS
from surestep.data.rollout_buffer import ABSENT
from surestep.envs import contract
from surestep.envs.vec_env import OnFailure, VecEnv, VecStep
from surestep.errors import USER_ERRORS, InputError, log
from surestep.spaces.actions import Actions
from surestep.spaces.tree import BadValue


class GymVecEnv(VecEnv):
    """A vector environment that the user brings. It places and seeds its own environments."""

    def __init__(self, env: Any, label: str, info_keys: tuple[str, ...]) -> None:
        super().__init__(contract.spaces_of(env, label), env.num_envs, None, info_keys)
        self._env, self._core = env, env.unwrapped
        self._mode = _autoreset_mode(env, label)
        # EnvPool reports the spaces of one environment, so the batched space is made here.
        self._batched_space = batch_space(self.spaces.observations.space, self.num_envs)
        is_pool = any(base.__module__.startswith("envpool.") for base in type(self._core).__mro__)
        self._pool_config = self._core.config if is_pool else {}
        if self._pool_config.get("batch_size", 0) not in (0, self.num_envs):
            raise InputError(f"{label} is an asynchronous EnvPool. Make it without batch_size.")
        self._has_sub_envs = isinstance(self._core, SyncVectorEnv | AsyncVectorEnv)
        self._ask_for_masks: Any = None
        self._masks: list[Any] = [None] * self.num_envs  # as the environments gave them
        self._resets_next = np.zeros(self.num_envs, bool)
        self._suspect: int | None = None  # the environment whose values are being checked
        # In same-step mode, a reset may overwrite the array that holds the last observation.
        is_same_step = self._mode is AutoresetMode.SAME_STEP
        self._may_lose_last = is_same_step and not isinstance(self._core, SyncVectorEnv)

    def reset(self, seed: int, on_failure: OnFailure) -> None:
        try:
            # Each environment's seed is this plus its index, and must fit a C int. EnvPool's
            # seeds are fixed when the pool is made.
            observations, info = contract.reset(self._env, None if self._pool_config else seed // 2)
            self._resets_next[:] = False
            if self.spaces.actions.options:
                self._ask_for_masks = self._mask_source()
            self._observe(observations, info, range(self.num_envs))
            self._apply_masks()
        except USER_ERRORS as error:
            on_failure(self._suspect, error, True)

    def step(self, actions: Actions, on_failure: OnFailure, progress: Any) -> VecStep:
        self._step.clear()
        try:
            self._advance(actions)
        except USER_ERRORS as error:
            on_failure(self._suspect, error, False)
        np.asarray(progress)[...] += self._step.endings != ABSENT
        return self._step

    def has_time_limit(self) -> bool:
        if isinstance(self._core, SyncVectorEnv):
            return all(map(contract.has_time_limit, self._core.envs))
        specs = self._core.get_attr("spec") if self._has_sub_envs else [self._core.spec]
        limited = all(getattr(spec, "max_episode_steps", None) for spec in specs)
        return limited or self._pool_config.get("max_episode_steps", 2**31) < 2**31 - 1

    def get_level(self) -> int | None:
        levels = self._core.get_attr(contract.LEVEL) if self._has_levels else ()
        return contract.highest_level(map(contract.as_level, levels))

    def set_level(self, level: int | None) -> None:
        if level is not None and self.get_level() is not None:
            self._core.set_attr(contract.LEVEL, level)

    @cached_property
    def _has_levels(self) -> bool:
        return self._has_sub_envs and all(self._core.call("has_wrapper_attr", contract.LEVEL))

    def _advance(self, actions: Any) -> None:
        """Step the vector environment, and fill in `observations` and the `VecStep`."""
        step, only_reset = self._step, self._resets_next
        previous = self.observations.copy() if self._may_lose_last else None
        observations, *results, info = self._call_step(actions)
        rewards, terminated, truncated = map(self._one_for_each_env, results)
        ended = np.logical_or(terminated, truncated) & ~only_reset
        self._observe(observations, info, range(self.num_envs))
        self._read_rewards(rewards, ~only_reset)
        if only_reset.any():
            step.mark(only_reset, ABSENT)
        self._read_fields(info, ended)
        finished = np.flatnonzero(ended).tolist()
        if finished:
            self._end_episodes(finished, terminated, info, previous)
        if self._mode is AutoresetMode.NEXT_STEP:
            self._resets_next = ended
            for index in finished:
                self._masks[index] = None  # a finished game may allow no move
        elif finished and self._mode is AutoresetMode.DISABLED:
            observations, info = self._env.reset(options={"reset_mask": ended})
            self._observe(observations, info, finished)
        self._apply_masks()

    def _read_fields(self, info: Any, ended: np.ndarray) -> None:
        # In same-step mode, the `info` of an episode that has ended is already the reset's.
        last_info = info.get("final_info", info) if self._mode is AutoresetMode.SAME_STEP else info
        if names := [x.name for x in INFO_FIELDS if x.name in info or x.name in last_info]:
            for index in self._checking(range(self.num_envs)):
                own_info = _info_of(last_info if ended[index] else info, index, names)
                self._step.read_fields(index, own_info)

    def _end_episodes(
        self, finished: list[int], terminated: np.ndarray, info: Any, previous: np.ndarray | None
    ) -> None:
        """Record the last observation and `info` of the episodes that ended in this step."""
        finals = None
        if self._mode is AutoresetMode.SAME_STEP:
            finals, info = self._final_observations(info), info.get("final_info", info)
        for index in self._checking(finished):
            last = first = self.observations[index]
            if finals is not None:
                last = self.spaces.observations.encode(finals[index])
            own_info = _info_of(info, index, self._step.info_keys)
            self._step.end_episode(index, terminated[index], last, own_info)
            if previous is not None and not terminated[index]:
                self._warn_if_overwritten(previous[index], last, first)

    def _warn_if_overwritten(
        self, previous: np.ndarray, last: np.ndarray, first: np.ndarray
    ) -> None:
        if self._may_lose_last and last.tobytes() == first.tobytes() != previous.tobytes():
            self._may_lose_last = False  # so that it is said once
            log.warning(
                "A truncated episode's final_obs equals the next episode's first observation. If "
                "the environment reuses its array, same-step autoreset has overwritten it: return "
                "a copy, or use another autoreset mode."
            )

    def _checking(self, indices: Iterable[int]) -> Iterator[int]:
        """Yield the indices. An error in the loop's body is blamed on the one last yielded."""
        for index in indices:
            self._suspect = index
            yield index
        self._suspect = None

    def _call_step(self, actions: Any) -> Any:
        core, space = self._core, self.spaces.actions.space
        if not isinstance(actions, np.ndarray):
            empty: Any = create_empty_array(space, self.num_envs)
            actions = concatenate(space, actions, empty)
        if isinstance(core, SyncVectorEnv) and self._mode is AutoresetMode.SAME_STEP:
            # Its final_obs is the environment's own array, which the reset may overwrite.
            originals, core.envs = core.envs, list(map(_KeepsLastObservation, core.envs))
            try:
                return self._env.step(actions)
            finally:
                core.envs = originals
        if isinstance(core, AsyncVectorEnv):
            return _step_watching_processes(self._env, core, actions)
        return self._env.step(actions)

    def _one_for_each_env(self, values: Any) -> np.ndarray:
        array = np.asarray(values)
        if array.size != self.num_envs:
            raise BadValue(f"{array.size} rewards or end flags for {self.num_envs} environments")
        return array.ravel()

    def _read_rewards(self, rewards: np.ndarray, has_stepped: np.ndarray) -> None:
        if rewards.dtype.kind in "biuf":
            self._step.rewards[:] = rewards
            if (abs(self._step.rewards) < contract.LARGEST_REWARD).all():
                return
        self._step.rewards[:] = 0
        for index in self._checking(np.flatnonzero(has_stepped).tolist()):
            self._step.rewards[index] = contract.as_reward(rewards[index])

    def _observe(self, observations: Any, info: Any, renewed: Iterable[int]) -> None:
        """Take in all observations, and the action masks of the `renewed` environments."""
        codec = self.spaces.observations
        is_flat = isinstance(codec.space, gym.spaces.Box) and len(codec.space.shape) == 1
        if is_flat and _is_numbers(observations, self.observations.shape):
            self.observations[...] = observations
        else:
            separate = list(iterate(self._batched_space, observations))
            if len(separate) != self.num_envs:
                raise BadValue(f"{len(separate)} observations for {self.num_envs} environments")
            for index in self._checking(range(self.num_envs)):
                codec.write(separate[index], self.observations[index])
        if not np.isfinite(self.observations[:, : codec.numbers]).all():
            for index in self._checking(range(self.num_envs)):
                codec.check_finite(self.observations[index])

        key = contract.mask_key(info) if self.spaces.actions.options else None
        if self._ask_for_masks and not key:
            self._masks = list(self._ask_for_masks())
        elif key or self.invalid is not None:
            for index in renewed:
                self._masks[index] = _info_of(info, index, [key]).get(key) if key else None

    def _apply_masks(self) -> None:
        if self.invalid is not None or any(mask is not None for mask in self._masks):
            for index in self._checking(range(self.num_envs)):
                self._set_mask(index, self._masks[index])

    def _mask_source(self) -> Any:
        """Find the outermost `action_masks`: a vector wrapper's, the core's or the sub-envs'."""
        layer, core = self._env, self._core
        while isinstance(layer, gym.vector.VectorWrapper) and not hasattr(layer, "action_masks"):
            layer = layer.env
        if hasattr(layer, "action_masks"):
            return lambda: contract.called(layer.action_masks)
        have_it = core.call("has_wrapper_attr", "action_masks") if self._has_sub_envs else ()
        if any(have_it) and not all(have_it):
            raise BadValue("action_masks() from some environments only; all or none must have it,")
        return (lambda: core.call("action_masks")) if any(have_it) else None

    def _final_observations(self, info: Any) -> Any:
        if "final_obs" not in info:
            raise BadValue("no info['final_obs'] at an episode's end, in same-step autoreset mode")
        finals = info["final_obs"]
        if getattr(finals, "dtype", None) == np.dtype(object) or isinstance(finals, list):
            return finals
        return list(iterate(self._batched_space, finals))


def _is_numbers(values: Any, shape: tuple[int, ...]) -> bool:
    return type(values) is np.ndarray and values.shape == shape and values.dtype.kind in "biuf"


def _info_of(info: Mapping[str, Any], index: int, keys: Iterable[Any]) -> dict[Any, Any]:
    """Return one environment's entries of a batched `info`, where "_key" says who has "key"."""
    own = {}
    for key in keys:
        if key in info and (f"_{key}" not in info or info[f"_{key}"][index]):
            values = info[key]
            if isinstance(values, Mapping):
                flags = {f"_{name}" for name in values}
                own[key] = _info_of(values, index, [name for name in values if name not in flags])
            else:
                own[key] = values[index]
    return own


def _autoreset_mode(env: Any, label: str) -> AutoresetMode:
    # Gymnasium writes the mode into metadata that all instances of a class share.
    mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    if mode is None:
        log.warning(f"{label} declares no metadata['autoreset_mode']; assuming NextStep.")
    try:
        return AutoresetMode(mode or AutoresetMode.NEXT_STEP)
    except ValueError:
        raise InputError(f"{label} has the unknown autoreset mode {mode!r}.") from None


class _KeepsLastObservation(gym.Wrapper):
    """Copies an episode's last observation, so that the reset cannot overwrite it."""

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            observation, info = copy.deepcopy(observation), dict(info)
        return observation, reward, terminated, truncated, info


def _step_watching_processes(env: Any, core: AsyncVectorEnv, actions: Any) -> Any:
    """Step an AsyncVectorEnv, and raise if one of its processes has died.

    By itself it waits for ever for a dead process whose pipe another process holds open.
    """

    def died(index: int) -> BadValue:
        return BadValue(f"nothing, as the process of environment {index} died,")

    def step_wait(timeout: float | None = None) -> Any:
        for index, process in enumerate(core.processes):
            pipe = core.parent_pipes[index]
            while not multiprocessing.connection.wait([pipe], 0.1) and process.is_alive():
                pass
            if not process.is_alive() and process.exitcode:
                raise died(index)
        try:
            return type(core).step_wait(core, timeout)
        except (EOFError, ConnectionError):  # a pipe closes a moment before its process has ended
            for index, process in enumerate(core.processes):
                process.join(0.1)
                if process.exitcode:
                    raise died(index) from None
            raise

    vars(core)["step_wait"] = step_wait
    try:
        return env.step(actions)
    except BaseException:
        # After half a step its pipes are out of turn, and its own close() would wait for ever.
        for process in core.processes:
            process.kill()
            process.join()
        core.closed = True
        raise
    finally:
        del vars(core)["step_wait"]
