"""`VecEnv`: the one interface through which surestep steps environments.

Arrays go in and arrays come out, with a row for each environment. This file has the interface and
the adapter for ordinary Gymnasium environments. `gym_vector.py` adapts vector environments and
batched simulators, and `multi_agent.py` adapts PettingZoo.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from math import isfinite
from typing import Any

import gymnasium as gym
import numpy as np

from surestep.data.batch import Ending, PerStep, cost_count
from surestep.data.rollout_buffer import FAILED, RUNNING, RolloutBuffer
from surestep.envs import contract
from surestep.envs.checkpoint import EnvCheckpoint, EnvCheckpointer
from surestep.envs.contract import InfoKeys
from surestep.envs.groups import Groups
from surestep.errors import USER_ERRORS
from surestep.maths.arrays import as_numbers
from surestep.spaces.actions import ActionCodec, Actions, invalid_actions
from surestep.spaces.tree import BadValue

# Told (the environment's index or None if that is unknown, the error, whether it came in a reset).
# The function either raises, or replaces and resets that environment.
OnFailure = Callable[[int | None, BaseException, bool], None]


class VecStep:
    """What one step of a `VecEnv` led to. The next step overwrites it.

    Attributes:
        rewards: [rows].
        endings: [rows], each TERMINATED, TRUNCATED, RUNNING, FAILED or ABSENT.
        has_endings: Whether any of `endings` is not RUNNING.
        last_observations: [rows, observation_size]. Where an episode ended, its true last
            observation, from before the reset.
        fields: [rows] for each field of the schema that some row's `info` held in this step.
        logged: A (row, key, value) for each logged key that an episode's last `info` held.
        watched: [rows] for each watched key that some row's `info` held, with NaN in the others.
    """

    def __init__(self, rows: int, observation_size: int, info_keys: InfoKeys) -> None:
        self.rewards, self.endings = np.zeros(rows), np.zeros(rows, np.int8)
        self.last_observations = np.zeros((rows, observation_size), np.float32)
        self.has_endings, self.info_keys = False, info_keys
        self.needs_fields = any(field.key_setting for field in info_keys.fields.values())
        self.fields: dict[str, np.ndarray] = {}
        self.logged: list[tuple[int, str, float]] = []
        self.watched: dict[str, np.ndarray] = {}
        self.watches = bool(info_keys.watched or info_keys.watches_all)

    def clear(self) -> None:
        if self.has_endings:
            self.endings[:], self.has_endings, self.logged = RUNNING, False, []
        self.fields.clear()
        self.watched.clear()

    def mark(self, rows: Any, ending: int) -> None:
        self.endings[rows], self.has_endings = ending, True

    def read_fields(self, row: int, info: Any) -> None:
        """Take the schema's fields from one row's `info`."""
        for key, field in self.info_keys.fields.items():
            if field.key_setting or key in info:
                if field.name not in self.fields:
                    self.put_field(field, np.full(len(self.rewards), field.default, field.dtype))
                place = row if field.column is None else (row, field.column)
                self.fields[field.name][place] = contract.field_value(info, key, field)

    def put_field(self, field: PerStep, values: np.ndarray) -> None:
        """Set the values [rows] of one key."""
        field.put(self.fields, values, cost_count(self.info_keys.fields))

    def watch(self, row: int, info: Any) -> None:
        """Take the watched keys from one row's `info`."""
        for key in self.info_keys.watched_in(info):
            if (value := as_numbers(info[key])) is not None and value.size == 1:
                self.watched.setdefault(key, np.full(len(self.rewards), np.nan))[row] = value.item()

    def end_episode(self, row: int, terminated: Any, observation: np.ndarray, info: Any) -> None:
        """Record the end of one row's episode, with its last observation and `info`."""
        self.logged += [(row, *each) for each in contract.info_numbers(info, self.info_keys.logged)]
        self.last_observations[row] = observation
        self.mark(row, Ending.TERMINATED if terminated else Ending.TRUNCATED)


class VecEnv(ABC):
    """Environments that step in lockstep.

    Attributes:
        groups: The agents of one environment, each of which has a row, by their policy.
        spaces: Those of one environment, or of its first agent.
        num_envs: The number of environments.
        observations: [rows, observation_size], what the next actions are chosen from. Each step
            overwrites it.
        invalid: [rows, options], True where an action mask rules an option out. None until the
            first mask is seen.
        has_filler_steps: Whether a step may only reset an environment, and so be ABSENT.
        reset_info: The `info` of the last reset that this adapter made, if it has one.
    """

    has_filler_steps = False
    reset_info: Any = None

    def __init__(self, groups: Groups, num_envs: int, info_keys: InfoKeys) -> None:
        self.groups, self.spaces, self.num_envs = groups, groups.first_spaces, num_envs
        self.rows_per_env = groups.rows_per_env
        shape = num_envs * self.rows_per_env, groups.observation_size
        self.observations = np.zeros(shape, np.float32)
        self.invalid: np.ndarray | None = None
        self._step = VecStep(*shape, info_keys)

    @abstractmethod
    def reset(self, seed: int, on_failure: OnFailure) -> None:
        """Start a new episode in every environment."""

    @abstractmethod
    def step(self, actions: Actions, on_failure: OnFailure, progress: Any) -> VecStep:
        """Take one action in each row, and reset the environments whose episode ends.

        `progress` [rows] gets 1 added as each row's step is done, for another thread or process.
        """

    @abstractmethod
    def has_time_limit(self) -> bool: ...

    @abstractmethod
    def get_level(self) -> int | None:
        """Return the highest curriculum level, or None if there is no curriculum."""

    @abstractmethod
    def set_level(self, level: int | None) -> None: ...

    def finished(self, step: VecStep) -> np.ndarray:
        """Return [num_envs], whether the step ended each environment's episode."""
        return step.endings > RUNNING

    def episodes_under_way(self) -> np.ndarray:
        """Return [num_envs], True where `reset` could not begin a new episode."""
        return np.zeros(self.num_envs, bool)

    def examine(self, buffer: RolloutBuffer, on_failure: OnFailure) -> list[tuple[int, str, float]]:
        """Make the checks that wait for a full buffer, and return any further `VecStep.logged`."""
        return []

    def examine_endings(self, endings: np.ndarray, on_failure: OnFailure) -> None:  # noqa: B027
        """Say what is amiss with the way that episodes ended, in `endings` [rows, steps]."""

    def rows_of(self, index: int) -> slice:
        return slice(index * self.rows_per_env, (index + 1) * self.rows_per_env)

    def _set_mask(self, row: int, mask: Any) -> None:
        self._set_invalid(row, None if mask is None else invalid_actions(self.spaces.actions, mask))

    def _set_invalid(self, row: int, options: np.ndarray | None) -> None:
        if self.invalid is None and options is not None:
            self.invalid = np.zeros((len(self.observations), self.groups.options), bool)
        if self.invalid is not None:
            self.invalid[row] = False
            if options is not None:
                self.invalid[row, : len(options)] = options


class SeparateEnvs(VecEnv):
    """A `VecEnv` over a list of environments, each of which can be seeded and replaced alone.

    Without `autoreset`, an environment stays at its episode's end, as an evaluation needs.
    """

    def __init__(
        self, envs: Sequence[gym.Env], groups: Groups, info_keys: InfoKeys, autoreset: bool
    ) -> None:
        super().__init__(groups, len(envs), info_keys)
        self.envs, self._autoreset = list(envs), autoreset
        self.has_ended_an_episode = [False] * len(envs)

    @abstractmethod
    def reset_env(self, index: int, seed: int | None) -> None:
        """Start a new episode in one environment. Raises what the environment raises."""

    def replace_env(self, index: int, env: gym.Env) -> None:
        """Put a new environment, which has not been reset yet, in the place of one that failed."""
        self.envs[index], self.has_ended_an_episode[index] = env, False

    def reset(self, seed: int, on_failure: OnFailure) -> None:
        for index in range(self.num_envs):
            try:
                self.reset_env(index, seed + index)
            except USER_ERRORS as error:
                on_failure(index, error, True)

    def has_time_limit(self) -> bool:
        return all(map(contract.has_time_limit, self.envs))

    def get_level(self) -> int | None:
        return contract.highest_level(map(contract.level_of, self.envs))

    def set_level(self, level: int | None) -> None:
        for env in self.envs:
            contract.set_level(env, level)


class _Slot:
    """One environment of a `SyncVecEnv`, and what is known of it."""

    def __init__(self, env: gym.Env, observation: np.ndarray) -> None:
        self.env, self.observation = env, observation
        self.checkpointer = EnvCheckpointer(env)
        self.mask_method = contract.mask_method(env)
        self.is_masked = False  # whether it has ever given an action mask


class SyncVecEnv(SeparateEnvs):
    """Ordinary Gymnasium environments, stepped one after another."""

    def __init__(
        self, envs: Sequence[gym.Env], groups: Groups, info_keys: InfoKeys, autoreset: bool
    ) -> None:
        super().__init__(envs, groups, info_keys, autoreset)
        self._slots = list(map(_Slot, envs, self.observations))
        self._numbers = self.observations[:, : self.spaces.observations.numbers]
        # Setting one item is several times faster through a memoryview than through NumPy.
        self._rewards: Any = self._step.rewards.data

    def step(self, actions: Actions, on_failure: OnFailure, progress: Any) -> VecStep:
        step, rewards, write = self._step, self._rewards, self.spaces.observations.write
        may_be_masked, largest = self.spaces.actions.options, contract.LARGEST_REWARD
        has_no_field = step.info_keys.fields.keys().isdisjoint
        step.clear()
        for index, slot in enumerate(self._slots):
            try:
                observation, reward, terminated, truncated, info = slot.env.step(actions[index])
                if not (isinstance(reward, float) and abs(reward) < largest):
                    reward = contract.as_reward(reward)
                rewards[index] = reward
                write(observation, slot.observation)
                # An evaluation records no fields.
                if (step.needs_fields or (info and not has_no_field(info))) and self._autoreset:
                    step.read_fields(index, info)
                if step.watches:
                    step.watch(index, info)
                if terminated or truncated:
                    self._end_episode(index, terminated, info)
                elif may_be_masked and (slot.is_masked or (info and contract.mask_key(info))):
                    self._read_mask(index, info)
            except USER_ERRORS as error:
                self._fail(index, error, on_failure)
            progress[index] += 1
        if not isfinite(np.vdot(self._numbers, self._numbers)):  # one cheap look at all the rows
            for index, observation in enumerate(self.observations):
                try:
                    self.spaces.observations.check_finite(observation)
                except BadValue as error:
                    self._fail(index, error, on_failure)
        return step

    def reset_env(self, index: int, seed: int | None) -> None:
        slot, codec = self._slots[index], self.spaces.observations
        if self._autoreset:  # an evaluation takes no checkpoint
            slot.checkpointer.before_reset(seed)
        observation, self.reset_info = contract.reset(slot.env, seed)
        codec.write(observation, slot.observation)
        codec.check_finite(slot.observation)
        if self.spaces.actions.options:
            self._read_mask(index, self.reset_info)

    def replace_env(self, index: int, env: gym.Env) -> None:
        super().replace_env(index, env)
        self._slots[index] = _Slot(env, self.observations[index])

    def checkpoint(self, index: int, policy_state: np.ndarray) -> EnvCheckpoint:
        """Return what is needed to bring a new environment to where this one stands."""
        invalid = None if self.invalid is None else self.invalid[index].copy()
        observation = self.observations[index].copy()
        return self._slots[index].checkpointer.save(observation, policy_state.copy(), invalid)

    def restore(
        self, index: int, checkpoint: EnvCheckpoint, actions: ActionCodec, deadline: float
    ) -> None:
        """Bring one environment to a checkpoint. See `EnvCheckpointer.restore`."""
        slot = self._slots[index]
        slot.checkpointer.restore(checkpoint, self.spaces.observations, actions, deadline)
        slot.observation[:] = checkpoint.observation
        slot.is_masked = checkpoint.invalid is not None or slot.mask_method is not None
        self._set_invalid(index, checkpoint.invalid)

    def _end_episode(self, index: int, terminated: Any, info: Any) -> None:
        observation = self._slots[index].observation
        self.spaces.observations.check_finite(observation)
        self._step.end_episode(index, terminated, observation, info)
        self.has_ended_an_episode[index] = True
        if self._autoreset:
            self.reset_env(index, None)

    def _read_mask(self, index: int, info: Any) -> None:
        slot = self._slots[index]
        mask = contract.mask_of(info, slot.mask_method)
        slot.is_masked = slot.is_masked or mask is not None or slot.mask_method is not None
        self._set_mask(index, mask)

    def _fail(self, index: int, error: BaseException, on_failure: OnFailure) -> None:
        """Report a failure. An episode that had ended before a failed reset is still whole."""
        in_reset = bool(self._step.endings[index] != RUNNING)
        if not in_reset:
            self._step.mark(index, FAILED)
        on_failure(index, error, in_reset)
