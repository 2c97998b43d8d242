"""The `VecEnv` adapter that keeps a batched simulator's tensors on their device.

No step reads anything from the device, so none waits for it. Values are checked once a batch.
"""

from typing import Any

import numpy as np

from surestep.data.batch import Ending
from surestep.data.rollout_buffer import RolloutBuffer
from surestep.envs import contract
from surestep.envs.batched import finals_in
from surestep.envs.gym_vector import GymVecEnv, wrong_end_flag
from surestep.envs.vec_env import OnFailure
from surestep.maths.arrays import Array, as_array, beside, namespace, to_numpy
from surestep.spaces.tree import BadValue, part_of


class DeviceVecEnv(GymVecEnv):
    """A same-step vector environment whose observations are Boxes of numbers.

    `model` is any tensor on the learner's device. The other arguments are `GymVecEnv`'s.
    """

    observations: Any

    def __init__(self, model: Array, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._model, self._torch, step = model, namespace(model), self._step
        self.observations = beside(model, self.observations)
        step.last_observations = beside(model, step.last_observations)
        step.has_endings = True  # only the device knows
        self._to_log: list[tuple[dict[str, Array], Array]] = []  # each step's values and endings
        self._has_bad_mask: Any = False
        self._wrong_flag: Any = 0.0  # an end flag that was neither 0 nor 1, if there was one

    def examine(self, buffer: RolloutBuffer, on_failure: OnFailure) -> list[tuple[int, str, float]]:
        try:
            self._check_values(buffer)
            steps, self._to_log = self._to_log, []
            logged = [x for info, ended in steps for x in self._logged(info, to_numpy(ended))]
        except BadValue as error:
            on_failure(self._suspect, error, False)
        return super().examine(buffer, on_failure) + logged

    def _advance(self, actions: Any) -> None:
        step: Any = self._step
        step.last_observations[...] = self.observations
        observations, *results, info = self._call_step(actions)
        step.rewards, terminated, truncated = (
            self._here(self._one_for_each_env(x)) for x in results
        )
        for flags in (terminated, truncated):
            if flags.is_floating_point():
                wrong = self._torch.where(flags == 1, 0, flags)
                found = wrong.take(wrong.abs().argmax())
                self._wrong_flag = self._torch.where(found == 0, self._wrong_flag, found)
        terminated, truncated = terminated != 0, (truncated != 0) & (terminated == 0)
        step.endings = terminated * int(Ending.TERMINATED) + truncated * int(Ending.TRUNCATED)
        self._observe(observations, self.observations)
        if (finals := finals_in(info)) is None:  # the step's own observations stay
            self._has_lost_last = truncated.any() | self._has_lost_last
        else:
            previous = step.last_observations.clone()
            self._read_finals(finals, True)
            has_moved, differs_from_reset = (
                ((step.last_observations != other).any(1) & truncated).any()
                for other in (previous, self.observations)
            )
            self._has_overwritten_last |= has_moved & ~differs_from_reset
        self._read_info(info, terminated | truncated)
        self._read_masks(info)

    def _observe(self, observations: Any, rows: Any, wanted: Any = True) -> None:
        for leaf in self.spaces.observations.leaves:
            part = self._here(part_of(observations, leaf.path, "an observation"))
            leaf.check_shape(part.shape, (self.num_envs,))
            rows[:, leaf.columns] = part.reshape(self.num_envs, -1)

    def _read_info(self, info: Any, ended: Array) -> None:
        step, last_info = self._step, self._last_info(info)
        step.fields.clear()
        for key, field in step.info_keys.fields.items():
            if key in info:
                values, at_ends = (
                    self._here(x.get(key, info[key])).ravel() for x in (info, last_info)
                )
                step.fields[field.name] = self._torch.where(ended, at_ends, values)
            elif field.key_setting:
                contract.field_value(info, key, field)  # raises
        if keys := [key for key in step.info_keys.logged if key in last_info]:
            self._to_log.append(({key: self._here(last_info[key]).clone() for key in keys}, ended))

    def _read_masks(self, info: Any, wanted: Any = None, keeps_others: bool = False) -> None:
        key, options = contract.mask_key(info), self.spaces.actions.options
        self.invalid = None
        if options and (key or self._ask_for_masks):
            invalid = self._here(info[key] if key else self._ask_for_masks()) == 0
            if invalid.shape != (self.num_envs, options):
                raise BadValue(
                    f"action masks of shape {tuple(invalid.shape)}, for {options} options"
                )
            self.invalid, self._has_bad_mask = invalid, invalid.all(1).any() | self._has_bad_mask

    def _check_values(self, buffer: RolloutBuffer) -> None:
        """Raise BadValue for the batch's first value that cannot be learned from."""
        if self._wrong_flag:
            raise wrong_end_flag(float(self._wrong_flag))
        if self._has_bad_mask:
            raise BadValue("an action mask that allows no action")
        fields = {key: x for key, x in self._step.info_keys.fields.items() if x.key_setting}
        names = "observations", "last_observations", "rewards", *(x.name for x in fields.values())
        tests = [self._torch.isfinite(buffer[name]).all() for name in names]
        tests += [(buffer[field.name] >= 0).all() for field in fields.values()]
        if self._torch.stack(tests).all():
            return
        arrays = {name: to_numpy(buffer[name]) for name in names}
        for t, index in np.ndindex(buffer.steps, self.num_envs):
            self._suspect = index
            self.spaces.observations.check_finite(arrays["observations"][index, t])
            self.spaces.observations.check_finite(arrays["last_observations"][index, t])
            contract.as_reward(arrays["rewards"][index, t])
            for key, field in fields.items():
                contract.field_value({key: arrays[field.name][index, t]}, key, field)

    def _here(self, values: Any) -> Array:
        return beside(self._model, as_array(values))
