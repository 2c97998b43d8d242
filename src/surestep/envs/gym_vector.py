"""Vector environments in every autoreset mode, and EnvPool, behind one way of stepping."""

import copy
import multiprocessing.connection
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate

from surestep.envs import contract
from surestep.errors import InputError, log
from surestep.spaces.tree import BadValue


@dataclass(frozen=True)
class Tick:
    """One step of every copy. What it holds for a filler means nothing."""

    fillers: np.ndarray  # the copies that were only reset
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    observations: list[Any]  # before any reset
    info: Mapping[str, Any]  # likewise, for the copies whose episode ended
    own_info: Mapping[str, Any]  # as it came, so for the copies that go on


class VectorDriver:
    """`observations` and `masks` are what each copy's next action is chosen from."""

    def __init__(self, env: Any, label: str) -> None:
        self.env, self.size = env, env.num_envs
        self.spaces = contract.spaces_of(env, label)
        self._core = core = env.unwrapped
        self.mode = _autoreset_mode(env, label)
        # EnvPool reports the spaces of one copy.
        self._batched_observations = batch_space(self.spaces.observations.space, self.size)
        is_pool = any(base.__module__.startswith("envpool.") for base in type(core).__mro__)
        self._pool_config = core.config if is_pool else {}
        if self._pool_config.get("batch_size", 0) not in (0, self.size):
            raise InputError(f"{label} is an asynchronous EnvPool. Make it without batch_size.")
        self._has_copies = isinstance(core, SyncVectorEnv | AsyncVectorEnv)
        self._ask_for_masks: Any = None
        self.observations: list[Any] = []
        self.masks: list[Any] = [None] * self.size
        self._resets_next = np.zeros(self.size, bool)

    @property
    def has_time_limit(self) -> bool:
        if isinstance(self._core, SyncVectorEnv):
            return all(map(contract.has_time_limit, self._core.envs))
        specs = self._core.get_attr("spec") if self._has_copies else [self._core.spec]
        limited = all(getattr(spec, "max_episode_steps", None) for spec in specs)
        return limited or self._pool_config.get("max_episode_steps", 2**31) < 2**31 - 1

    @cached_property
    def _has_levels(self) -> bool:
        return self._has_copies and all(self._core.call("has_wrapper_attr", contract.LEVEL))

    @property
    def level(self) -> int | None:
        levels = self._core.get_attr(contract.LEVEL) if self._has_levels else ()
        return contract.highest(map(contract.as_level, levels))

    def set_level(self, level: int | None) -> None:
        if level is not None and self.level is not None:
            self._core.set_attr(contract.LEVEL, level)

    def reset(self, seed: int) -> None:
        # A copy's seed is this plus its index, and has to fit a C int. EnvPool's are fixed.
        observations, info = contract.reset(self.env, None if self._pool_config else seed // 2)
        self._resets_next[:] = False
        if self.spaces.actions.options:
            self._ask_for_masks = self._mask_source()
        self._see(observations, info, np.ones(self.size, bool))

    def step(self, actions: Any) -> Tick:
        if not isinstance(actions, np.ndarray):
            space = self.spaces.actions.space
            empty: Any = create_empty_array(space, self.size)
            actions = concatenate(space, actions, empty)
        observations, rewards, terminated, truncated, info = self._step(actions)
        rewards, terminated, truncated = map(self._per_copy, (rewards, terminated, truncated))
        fillers = self._resets_next
        ended = np.logical_or(terminated, truncated) & ~fillers
        self._see(observations, info, np.ones(self.size, bool))
        last, own_info = self.observations, info
        if self.mode is AutoresetMode.NEXT_STEP:
            self._resets_next = ended
            self._lift_masks(ended)  # a finished game may allow no move
        elif ended.any() and self.mode is AutoresetMode.SAME_STEP:
            last, info = self._final_observations(info, ended), info.get("final_info", info)
        elif ended.any():
            last = copy.deepcopy(last)  # they may be views of a buffer that the reset overwrites
            observations, reset_info = self.env.reset(options={"reset_mask": ended})
            self._see(observations, reset_info, ended)
        return Tick(fillers, rewards, terminated, truncated, last, info, own_info)

    def _mask_source(self) -> Any:
        """The outermost `action_masks`: a vector wrapper's, the core's, or the copies'."""
        layer = self.env
        while isinstance(layer, gym.vector.VectorWrapper) and not hasattr(layer, "action_masks"):
            layer = layer.env
        if hasattr(layer, "action_masks"):
            return lambda: contract.called(layer.action_masks)
        have_it = self._core.call("has_wrapper_attr", "action_masks") if self._has_copies else ()
        if any(have_it) and not all(have_it):
            raise BadValue("action_masks() from some of its copies only; all or none must have it,")
        return (lambda: self._core.call("action_masks")) if any(have_it) else None

    def _step(self, actions: Any) -> Any:
        core = self._core
        if isinstance(core, SyncVectorEnv) and self.mode is AutoresetMode.SAME_STEP:
            # Its final_obs is the copy's own array, which the reset may overwrite.
            originals, core.envs = core.envs, list(map(_KeepsLastObservation, core.envs))
            try:
                return self.env.step(actions)
            finally:
                core.envs = originals
        if isinstance(core, AsyncVectorEnv):
            return _watched_step(self.env, core, actions)
        return self.env.step(actions)

    def _per_copy(self, values: Any) -> np.ndarray:
        array = np.asarray(values)
        if array.size != self.size:
            raise BadValue(f"{array.size} rewards or end flags for {self.size} copies")
        return array.ravel()

    def _see(self, observations: Any, info: Any, renewed: np.ndarray) -> None:
        each = list(iterate(self._batched_observations, observations))
        if len(each) != self.size:
            raise BadValue(f"{len(each)} observations for {self.size} copies")
        self.observations = each
        if self.spaces.actions.options and (key := contract.mask_key(info)):
            for index in np.flatnonzero(renewed):
                self.masks[index] = info_of(info, index, (key,)).get(key)
        elif self._ask_for_masks:
            self.masks = list(self._ask_for_masks())
        else:
            self._lift_masks(renewed)

    def _lift_masks(self, copies: np.ndarray) -> None:
        for index in copies.nonzero()[0].tolist():
            self.masks[index] = None

    def _final_observations(self, info: Any, ended: np.ndarray) -> list[Any]:
        if "final_obs" not in info:
            raise BadValue("no info['final_obs'] at an episode's end, in same-step autoreset mode")
        finals = info["final_obs"]
        if getattr(finals, "dtype", None) != np.dtype(object) and not isinstance(finals, list):
            finals = list(iterate(self._batched_observations, finals))
        return [finals[i] if ended[i] else self.observations[i] for i in range(self.size)]


def info_of(info: Mapping[str, Any], index: Any, keys: Any) -> dict[str, Any]:
    """One copy's entries of a vector environment's info."""
    own = {}
    for key in keys:
        if key in info and (f"_{key}" not in info or info[f"_{key}"][index]):
            values = info[key]
            if isinstance(values, Mapping):
                own[key] = info_of(values, index, [k for k in values if not _is_flag(k, values)])
            else:
                own[key] = values[index]
    return own


def _is_flag(key: Any, info: Mapping[str, Any]) -> bool:
    return any(key == f"_{other}" for other in info)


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
    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            observation, info = copy.deepcopy(observation), dict(info)
        return observation, reward, terminated, truncated, info


def _watched_step(env: Any, core: AsyncVectorEnv, actions: Any) -> Any:
    """AsyncVectorEnv waits for ever for a dead process whose pipe another process holds open."""

    def step_wait(timeout: float | None = None) -> Any:
        for index, (pipe, process) in enumerate(
            zip(core.parent_pipes, core.processes, strict=True)
        ):
            while not multiprocessing.connection.wait([pipe], 0.1) and process.is_alive():
                pass
            if not process.is_alive() and process.exitcode:
                raise _died(index)
        try:
            return type(core).step_wait(core, timeout)
        except (EOFError, ConnectionError):  # a pipe closes a moment before its process has ended
            for index, process in enumerate(core.processes):
                process.join(0.1)
                if process.exitcode:
                    raise _died(index) from None
            raise

    vars(core)["step_wait"] = step_wait
    try:
        return env.step(actions)
    except BaseException:
        _abandon(core)
        raise
    finally:
        del vars(core)["step_wait"]


def _died(index: int) -> BadValue:
    return BadValue(f"nothing, as the process of copy {index} died,")


def _abandon(core: AsyncVectorEnv) -> None:
    """After half a step its pipes are out of turn, and its own close() would wait for ever."""
    for process in core.processes:
        process.kill()
        process.join()
    core.closed = True
