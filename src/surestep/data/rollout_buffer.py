"""The arrays that a rollout fills: a line per environment, a column per step."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from surestep.data.batch import Ending
from surestep.nets.actor import Actor, Present
from surestep.spaces import Spaces

# Beside the values of Ending: an episode that goes on, one that its environment broke, and a step
# that an agent of a team was not there for.
RUNNING, FAILED, ABSENT = 0, -1, -2
_CACHE_LINE = 64
_AT_ENDS = "last_observations", "last_states"


@dataclass(frozen=True)
class RolloutBuffer:
    observations: np.ndarray
    states: np.ndarray
    actions: np.ndarray
    behaviour: np.ndarray
    rewards: np.ndarray
    endings: np.ndarray
    life_lost: np.ndarray
    # These two are written only where a segment ends.
    last_observations: np.ndarray
    last_states: np.ndarray
    # Per environment, how many columns are done. Each count has a cache line to itself.
    filled: np.ndarray

    def lines(self, indices: range, width: int = 1) -> "RolloutBuffer":
        """Of those copies, each with `width` lines."""
        own = slice(indices.start * width, indices.stop * width)
        return RolloutBuffer(*(array[own] for array in vars(self).values()))

    def end(self, lines: Any, column: int, ending: Ending, present: Present) -> None:
        self.last_observations[lines, column] = present.observations[lines]
        self.last_states[lines, column] = present.states[lines]
        self.endings[lines, column] = ending

    def cut(self, present: Present) -> None:
        """End the segments that reach the last column."""
        self.end(self.endings[:, -1] == RUNNING, -1, Ending.CUT, present)

    def packed(self) -> list[np.ndarray]:
        """For another machine: of the arrays for segments' ends, only what was written."""
        ends = self.endings > RUNNING
        return [each[ends] if name in _AT_ENDS else each for name, each in vars(self).items()]

    def unpack(self, packed: list[np.ndarray]) -> None:
        for (name, array), values in zip(vars(self).items(), packed, strict=True):
            array[self.endings > RUNNING if name in _AT_ENDS else ...] = values

    def clear(self) -> None:
        self.endings[:] = RUNNING
        self.life_lost[:] = False
        self.filled[:] = 0


@dataclass(frozen=True)
class GridLayout:
    """Where a grid's arrays lie in one block of memory."""

    arrays: tuple[tuple[tuple[int, ...], str], ...]

    @classmethod
    def of(cls, spaces: Spaces, actor: Actor, envs: int, steps: int) -> "GridLayout":
        observations = (envs, steps, spaces.observations.size), "float32"
        states = (envs, steps, actor.state_size), "float32"
        actions = (envs, steps, actor.codec.distribution.action_size), "float32"
        behaviour = (envs, steps, actor.codec.distribution.parameter_size), "float32"
        rewards = (envs, steps), "float64"
        endings = (envs, steps), "int8"
        filled = (envs, _CACHE_LINE // 8), "int64"
        seen = observations, states
        return cls(
            (*seen, actions, behaviour, rewards, endings, ((envs, steps), "bool"), *seen, filled)
        )

    @property
    def size(self) -> int:
        return sum(_padded_bytes(*array) for array in self.arrays)

    def zeros(self) -> RolloutBuffer:
        return self.over(np.zeros(self.size, np.uint8))

    def over(self, memory: Any) -> RolloutBuffer:
        views, offset = [], 0
        for shape, dtype in self.arrays:
            views.append(np.ndarray(shape, dtype, memory, offset))
            offset += _padded_bytes(shape, dtype)
        return RolloutBuffer(*views)


def _padded_bytes(shape: tuple[int, ...], dtype: str) -> int:
    return -(-math.prod(shape) * np.dtype(dtype).itemsize // _CACHE_LINE) * _CACHE_LINE
