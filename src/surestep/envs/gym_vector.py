"""The `VecEnv` adapter for Gymnasium's vector environments, EnvPool and batched simulators.

Gymnasium has three autoreset modes. The adapter gives the same result in each: an episode's last
observation, and ABSENT for a step in which an environment was only reset. It works on whole arrays,
and goes through the environments one by one only to say which of them gave a bad value.
"""

import importlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from surestep.data.batch import Ending
from surestep.data.rollout_buffer import ABSENT, RUNNING, RolloutBuffer
from surestep.data.trajectory import mapped
from surestep.envs import contract
from surestep.envs.batched import FINAL_KEYS, BatchedEnv, finals_in, is_one_for_each_env
from surestep.envs.contract import InfoKeys
from surestep.envs.groups import Groups
from surestep.envs.sub_envs import step_sub_envs
from surestep.envs.vec_env import OnFailure, VecEnv, VecStep
from surestep.errors import USER_ERRORS, InputError, summary
from surestep.maths.arrays import as_numbers, is_tensor, to_numpy
from surestep.settings.run import EnvSettings
from surestep.spaces.actions import Actions, invalid_actions_of_batch
from surestep.spaces.tree import BadValue, part_of
from surestep.util.notices import notify


def wrong_end_flag(value: float) -> BadValue:
    """Return the error for a flag that is neither 0 nor 1, which is most likely a reward."""
    return BadValue(f"an end flag of {value:g} (the rewards come before the flags)")


class GymVecEnv(VecEnv):
    """A vector environment that the user brings. It places and seeds its own environments."""

    def __init__(self, env: Any, settings: EnvSettings, label: str, info_keys: InfoKeys) -> None:
        groups = Groups.of_one_agent(contract.spaces_of(env, label))
        super().__init__(groups, env.num_envs, info_keys)
        self._env, self._core, self._settings, self._label = env, env.unwrapped, settings, label
        self._mode, self._is_mode_known = _autoreset_mode(env, label)
        is_pool = any(base.__module__.startswith("envpool.") for base in type(self._core).__mro__)
        self._pool_config = self._core.config if is_pool else {}
        if self._pool_config.get("batch_size", 0) not in (0, self.num_envs):
            raise InputError(f"{label} is an asynchronous EnvPool. Make it without batch_size.")
        self._has_sub_envs = isinstance(self._core, SyncVectorEnv | AsyncVectorEnv)
        self._ask_for_masks: Any = None
        self._resets_next = np.zeros(self.num_envs, bool)
        self._suspect: int | None = None  # the environment whose values are being checked
        self._example: Any = None  # an array of the first observations, for its type and device
        self._has_lost_last: Any = False  # whether a truncation came without its last observation
        self._has_overwritten_last: Any = False  # whether one equalled the reset's observation
        self._told: set[str] = set()

    @property
    def has_filler_steps(self) -> bool:  # type: ignore[override]
        return self._mode is AutoresetMode.NEXT_STEP

    @property
    def gives_plain_arrays(self) -> bool:
        """Whether it resets within the step, and has no Python objects for each environment."""
        return self._mode is AutoresetMode.SAME_STEP and not self._has_sub_envs

    def reset(self, seed: int, on_failure: OnFailure) -> None:
        try:
            # Each environment's seed is this plus its index, and must fit a C int. EnvPool's
            # seeds are fixed when the pool is made.
            own_seed = None if self._pool_config else seed // 2
            observations, info = contract.reset(self._env, own_seed, self._settings.reset_options)
            self.reset_info, first_leaf = info, self.spaces.observations.leaves[0]
            self._example = part_of(observations, first_leaf.path, "an observation")
            self._resets_next[:] = False
            if self.spaces.actions.options:
                self._ask_for_masks = self._mask_source()
            self._observe(observations, self.observations)
            self._read_masks(info)
        except USER_ERRORS as error:
            on_failure(self._suspect, error, True)

    def step(self, actions: Actions, on_failure: OnFailure, progress: Any) -> VecStep:
        only_reset = self._resets_next
        try:
            self._advance(actions)
        except USER_ERRORS as error:
            on_failure(self._suspect, error, False)
        np.asarray(progress)[...] += ~only_reset
        return self._step

    def examine(self, buffer: RolloutBuffer, on_failure: OnFailure) -> list[tuple[int, str, float]]:
        self.examine_endings(to_numpy(buffer.endings), on_failure)
        return []

    def examine_endings(self, endings: np.ndarray, on_failure: OnFailure) -> None:
        if self._has_lost_last:
            self._tell_once(
                f"{self._label} gives no final_obs where a time limit ends an episode. The value "
                "of that step's own observation stands in for that of the last one."
            )
        if self._has_overwritten_last:
            self._tell_once(
                "A truncated episode's final_obs equals the next episode's first observation. If "
                "the environment reuses its array, the reset has overwritten it: return a copy, "
                "or use another autoreset mode."
            )
        if self._settings.reset_options and self._mode is not AutoresetMode.DISABLED:
            self._tell_once(
                f"reset_options reach only the first reset of {self._label}, which makes the later "
                "ones itself."
            )
        if self.gives_plain_arrays and _stays_truncated(endings):
            problem = BadValue(
                "each time-out again in the next step, so it does not reset itself (for ManiSkill, "
                "pass a ManiSkillVectorEnv),"
            )
            on_failure(None, problem, False)

    def episodes_under_way(self) -> np.ndarray:
        if isinstance(self._core, BatchedEnv):
            return self._core.episodes_under_way()
        return super().episodes_under_way()

    def has_time_limit(self) -> bool:
        if isinstance(self._core, SyncVectorEnv):
            return all(map(contract.has_time_limit, self._core.envs))
        specs = (
            self._core.get_attr("spec")
            if self._has_sub_envs
            else [getattr(self._core, "spec", None)]
        )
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

    # One step.

    def _advance(self, actions: Any) -> None:
        """Step the vector environment, and fill in `observations` and the `VecStep`."""
        step, only_reset = self._step, self._resets_next
        step.clear()
        step.last_observations[...] = self.observations
        observations, *results, info = self._call_step(actions)
        rewards, terminated, truncated = (to_numpy(self._one_for_each_env(x)) for x in results)
        for flags in (terminated, truncated):
            if flags.dtype.kind == "f" and (wrong := flags[(flags != 0) & (flags != 1)]).size:
                raise wrong_end_flag(wrong[0])
        if not self._is_mode_known:
            self._find_mode(info, rewards)
        ended = np.logical_or(terminated, truncated) & ~only_reset
        self._observe(observations, self.observations)
        self._read_rewards(rewards, ~only_reset)
        if only_reset.any():
            step.mark(only_reset, ABSENT)
        self._read_fields(info, ended, ~only_reset)
        if step.watches:
            self._watch(info, ~ended & ~only_reset)
            self._watch(self._last_info(info), ended)
        if ended.any():
            self._end_episodes(ended, terminated != 0, info)
        if self._mode is AutoresetMode.NEXT_STEP:
            self._resets_next = ended
        self._read_masks(info, ~ended if self._mode is not AutoresetMode.SAME_STEP else None)
        if self._mode is AutoresetMode.DISABLED and ended.any():
            options = self._settings.reset_options | {"reset_mask": ended}
            observations, info = contract.reset(self._env, None, options)
            self._observe(observations, self.observations)
            self._read_masks(info, ended, keeps_others=True)

    def _find_mode(self, info: Any, rewards: np.ndarray) -> None:
        """Switch to same-step mode, if an environment that declares none shows its signs."""
        if any(key in info for key in FINAL_KEYS) or rewards[self._resets_next].any():
            self._mode, self._is_mode_known = AutoresetMode.SAME_STEP, True
            self._resets_next[:] = False
            notify("autoreset", f"{self._label} resets within the step, so it counts as SameStep.")

    def _call_step(self, actions: Any) -> Any:
        actions = mapped(self._converter, actions)
        if self._has_sub_envs:
            return step_sub_envs(self._env, actions)
        try:
            return self._env.step(actions)
        except (TypeError, AttributeError, RuntimeError) as error:
            if cure := self._cure_for(error):
                raise BadValue(f"nothing, but raised {summary(error)}. {cure}. That was") from error
            raise

    def _cure_for(self, error: Exception) -> str | None:
        """Return what to do about an error that comes from the actions' type or device."""
        text, kind, device = str(error), self._action_type, self._actions_device
        if kind == "torch" and "device" in text:
            return (
                f"Its actions were on {device}. They go to its attribute `device`, or else to the "
                "observations' device"
            )
        if "ndarray" in text or "Tensor" in text or "ArrayImpl" in text:
            return f"Its actions were {kind} arrays, and action_type chooses numpy, torch or jax"
        return None

    @cached_property
    def _action_type(self) -> str:
        chosen, example = self._settings.action_type or "auto", self._example
        if chosen != "auto":
            return chosen
        if is_tensor(example):
            own, is_on_cpu = "torch", example.device.type == "cpu"
        elif type(example).__module__.startswith("jax"):
            own, is_on_cpu = "jax", example.device.platform == "cpu"
        else:
            return "numpy"
        return "numpy" if is_on_cpu and not isinstance(self._core, BatchedEnv) else own

    @cached_property
    def _actions_device(self) -> Any:
        own = self._example.device if is_tensor(self._example) else "cpu"
        return getattr(self._core, "device", None) or own

    @cached_property
    def _converter(self) -> Callable[[Any], Any]:
        """The function that turns an array of actions into the simulator's kind."""
        if self._action_type == "numpy":
            return to_numpy
        try:
            library = importlib.import_module(self._action_type)
        except ImportError:
            raise InputError(
                f"action_type is {self._action_type}, which is not installed."
            ) from None
        if self._action_type == "jax":
            return lambda actions: library.numpy.asarray(to_numpy(actions))
        return lambda actions: library.as_tensor(actions).to(self._actions_device)

    def _one_for_each_env(self, values: Any) -> Any:
        array = values if is_tensor(values) else np.asarray(values)
        if math.prod(array.shape) != self.num_envs:
            raise BadValue(
                f"rewards or end flags of shape {tuple(array.shape)}, where {self.num_envs:,} "
                f"environments must give ({self.num_envs},),"
            )
        return array.ravel()

    def _read_rewards(self, rewards: np.ndarray, has_stepped: np.ndarray) -> None:
        if rewards.dtype.kind in "biuf":
            self._step.rewards[:] = rewards
            if (abs(self._step.rewards) < contract.LARGEST_REWARD).all():
                return
        self._step.rewards[:] = 0
        for index in self._checking(np.flatnonzero(has_stepped).tolist()):
            self._step.rewards[index] = contract.as_reward(rewards[index])

    def _observe(self, observations: Any, rows: np.ndarray, wanted: Any = True) -> None:
        """Encode a batch of observations into `rows`, and check the `wanted` ones."""
        codec = self.spaces.observations
        codec.write_batch(observations, rows)
        if not np.isfinite(rows[:, : codec.numbers]).all():
            for index in self._checking(np.flatnonzero(wanted & np.ones(len(rows), bool)).tolist()):
                codec.check_finite(rows[index])

    def _read_fields(self, info: Any, ended: np.ndarray, has_stepped: np.ndarray) -> None:
        last_info = self._last_info(info)
        for key, field in self._step.info_keys.fields.items():
            if not (field.key_setting or key in info or key in last_info):
                continue
            pairs = zip(self._column(last_info, key), self._column(info, key), strict=True)
            values, is_given = (np.where(ended, *pair) for pair in pairs)
            is_plain = values.dtype.kind in "biuf"
            if is_plain and field.key_setting:
                is_usable = is_given & (abs(values + 0.0) < contract.LARGEST_REWARD)
                is_usable &= (values >= 0) | (field.column is not None)
                is_plain = (is_usable | ~has_stepped).all()
            if is_plain:
                self._step.put_field(field, np.where(is_given, values, field.default))
                continue
            for index in self._checking(np.flatnonzero(has_stepped).tolist()):
                own = _info_of(
                    last_info if ended[index] else info, index, self._step.info_keys.fields
                )
                self._step.read_fields(index, own)

    def _watch(self, info: Any, wanted: np.ndarray) -> None:
        """Take the watched keys from the `wanted` environments' part of an `info`."""
        step = self._step
        for key in step.info_keys.watched_in(info) if wanted.any() else ():
            values = None if key.startswith("_") else as_numbers(info[key])
            if values is not None and values.size in (1, self.num_envs):
                column = step.watched.setdefault(key, np.full(self.num_envs, np.nan))
                np.copyto(column, values.ravel(), where=wanted & self._is_given(info, key))

    def _column(self, info: Any, key: str) -> tuple[np.ndarray, np.ndarray]:
        """Return a key's value for each environment, or its one for all, and which have it."""
        values = to_numpy(info[key]) if key in info else np.zeros(())
        if values.size not in (1, self.num_envs):
            raise BadValue(f"an info[{key!r}] that is not one number for each environment")
        return np.broadcast_to(values.ravel(), self.num_envs), self._is_given(info, key)

    def _last_info(self, info: Any) -> Any:
        # In same-step mode, the `info` of an episode that has ended is already the reset's.
        return info.get("final_info", info) if self._mode is AutoresetMode.SAME_STEP else info

    def _end_episodes(self, ended: np.ndarray, terminated: np.ndarray, info: Any) -> None:
        """Record the last observation and `info` of the episodes that ended in this step."""
        step = self._step
        step.mark(ended, Ending.TRUNCATED)
        step.mark(ended & terminated, Ending.TERMINATED)
        if self._mode is not AutoresetMode.SAME_STEP:
            step.last_observations[...] = self.observations
        elif (finals := finals_in(info)) is None:  # the step's own observations stay
            self._has_lost_last |= (ended & ~terminated).any()
        else:
            cut = np.flatnonzero(ended & ~terminated)
            previous = step.last_observations[cut]
            self._read_finals(finals, ended)
            last = step.last_observations[cut]
            is_suspect = not isinstance(self._core, SyncVectorEnv) and (last != previous).any()
            if is_suspect and np.array_equal(last, self.observations[cut]):
                self._has_overwritten_last = True
        step.logged = self._logged(self._last_info(info), ended)

    def _read_finals(self, finals: Any, ended: Any) -> None:
        rows = self._step.last_observations
        try:
            if not is_one_for_each_env(finals):
                return self._observe(finals, rows, ended)
            for index in self._checking(np.flatnonzero(ended).tolist()):
                rows[index] = self.spaces.observations.encode(finals[index])
        except BadValue as error:
            raise BadValue(f"{str(error).rstrip(',')}, as its final_obs,") from None

    def _logged(self, info: Any, ended: np.ndarray) -> list[tuple[int, str, float]]:
        logged: list[tuple[int, str, float]] = []
        for key in self._step.info_keys.logged:
            values, is_given = self._column(info, key)
            rows = np.flatnonzero(ended & is_given)
            if values.dtype.kind in "biuf":
                numbers = values[rows].astype(np.float64).tolist()
                logged += zip(rows.tolist(), [key] * len(rows), numbers, strict=True)
                continue
            for index in self._checking(rows.tolist()):
                logged += [(index, *x) for x in contract.info_numbers({key: values[index]}, (key,))]
        return logged

    def _read_masks(self, info: Any, wanted: Any = None, keeps_others: bool = False) -> None:
        """Take in the `wanted` environments' masks. A finished game's may allow no move."""
        key = contract.mask_key(info) if self.spaces.actions.options else None
        if not (key or self._ask_for_masks or self.invalid is not None):
            return
        if self.invalid is None:
            self.invalid = np.zeros((self.num_envs, self.spaces.actions.options), bool)
        rows = np.arange(self.num_envs) if wanted is None else np.flatnonzero(wanted)
        self.invalid[rows if keeps_others else ...] = False
        if not (key or self._ask_for_masks):
            return
        if not key:
            info = {(key := "masks"): self._ask_for_masks()}
        rows, masks = rows[self._is_given(info, key)[rows]], info[key]
        masks = to_numpy(masks)[rows] if hasattr(masks, "shape") else None
        if (invalid := invalid_actions_of_batch(self.spaces.actions, masks)) is not None:
            self.invalid[rows] = invalid
            return
        for index in self._checking(rows.tolist()):
            self._set_mask(index, _info_of(info, index, [key])[key])

    def _is_given(self, info: Any, key: str) -> np.ndarray:
        return np.broadcast_to(to_numpy(info.get(f"_{key}", key in info)), self.num_envs)

    def _mask_source(self) -> Any:
        """Find the outermost `action_masks`: a vector wrapper's, the core's or the sub-envs'."""
        layer, core = self._env, self._core
        while isinstance(layer, gym.vector.VectorWrapper) and not hasattr(layer, "action_masks"):
            layer = layer.env
        layer = layer.simulator if isinstance(layer, BatchedEnv) else layer
        if hasattr(layer, "action_masks"):
            return lambda: contract.called(layer.action_masks)
        have_it = core.call("has_wrapper_attr", "action_masks") if self._has_sub_envs else ()
        if any(have_it) and not all(have_it):
            raise BadValue("action_masks() from some environments only; all or none must have it,")
        return (lambda: core.call("action_masks")) if any(have_it) else None

    def _checking(self, indices: Iterable[int]) -> Iterator[int]:
        """Yield the indices. An error in the loop's body is blamed on the one last yielded."""
        for index in indices:
            self._suspect = index
            yield index
        self._suspect = None

    def _tell_once(self, text: str) -> None:
        if text not in self._told:
            self._told.add(text)
            notify("autoreset", text)


def _stays_truncated(endings: np.ndarray) -> bool:
    """Return whether every long episode's time-out in `endings` [rows, steps] is repeated."""
    timed_out = (endings[:, :-2] == RUNNING) & (endings[:, 1:-1] == Ending.TRUNCATED)
    return bool(timed_out.any() and (endings[:, 2:][timed_out] == Ending.TRUNCATED).all())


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


def _autoreset_mode(env: Any, label: str) -> tuple[AutoresetMode, bool]:
    """Return the mode, and whether that is certain. Simulators on a GPU reset within the step."""
    # Gymnasium writes the mode into metadata that all instances of a class share.
    mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    is_known = mode is not None
    if not is_known:
        is_on_gpu = str(getattr(env.unwrapped, "device", "cpu")).startswith(("cuda", "mps"))
        mode = AutoresetMode.SAME_STEP if is_on_gpu else AutoresetMode.NEXT_STEP
        notify(
            "autoreset",
            f"{label} declares no metadata['autoreset_mode']; assuming {mode.value}. Set it to one "
            "of gymnasium.vector.AutoresetMode: SAME_STEP if it resets within the step.",
        )
    try:
        return AutoresetMode(mode), is_known or mode is AutoresetMode.SAME_STEP
    except ValueError:
        raise InputError(f"{label} has the unknown autoreset mode {mode!r}.") from None
