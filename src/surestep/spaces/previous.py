"""Observations widened by the previous observation and action.

Those two are kept at the end of the actor's state. Networks and learners see only the wider space.
"""

from collections.abc import Sequence

import gymnasium as gym
import numpy as np

from surestep.spaces import Spaces
from surestep.spaces.observations import ObservationCodec

NOW, BEFORE, ACTION = "observation", "previous_observation", "previous_action"


class PreviousStep:
    """A record is: 1 if there was a step, its observation, its choices one-hot, and its boxes."""

    def __init__(self, spaces: Spaces) -> None:
        seen, actions = spaces.observations, spaces.actions
        counts = [n for leaf in actions.discrete_leaves.values() for n in leaf.choices.counts]
        self._offsets = (np.cumsum(counts) - counts).astype(np.int64)
        self._size, self._options = seen.size, actions.options
        self.record_size = 1 + seen.size + actions.options + actions.continuous_size

        parts: dict[str, gym.Space] = {}
        if actions.options:
            parts["choices"] = gym.spaces.MultiBinary(actions.options)
        if actions.continuous_size:
            parts["boxes"] = gym.spaces.Box(-np.inf, np.inf, (actions.continuous_size,))
        space = {NOW: seen.space, BEFORE: seen.space, ACTION: gym.spaces.Dict(parts)}
        self.spaces = Spaces(ObservationCodec(gym.spaces.Dict(space)), actions)

        # Where each part lies in [observation, previous observation, choices, boxes].
        boxes = 2 * seen.size + actions.options
        places = {
            (ACTION, "choices"): np.arange(2 * seen.size, boxes),
            (ACTION, "boxes"): boxes + np.arange(actions.continuous_size),
        }
        for key, shift in ((NOW, 0), (BEFORE, seen.size)):
            places |= {(key, *leaf.path): np.r_[leaf.columns] + shift for leaf in seen.leaves}  # type: ignore[misc]
        leaves = self.spaces.observations.leaves
        self._columns = np.concatenate([places[leaf.path] for leaf in leaves])  # type: ignore[index]

    def widened(self, rows: np.ndarray, states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The wider rows, and what is left of the states.

        At an episode's start the observation stands in for the one before: zeros would be
        outliers among the statistics.
        """
        rest, records = states[:, : -self.record_size], states[:, -self.record_size :]
        before = np.where(records[:, :1] > 0, records[:, 1 : 1 + self._size], rows)
        joined = np.concatenate([rows, before, records[:, 1 + self._size :]], 1)
        return joined.take(self._columns, axis=1), np.ascontiguousarray(rest)

    def states_after(self, rest: np.ndarray, rows: np.ndarray, samples: np.ndarray) -> np.ndarray:
        choices = len(self._offsets)
        chosen = np.zeros((len(rows), self._options), np.float32)
        lines = np.arange(len(rows))[:, None]
        chosen[lines, self._offsets + samples[:, :choices].astype(np.int64)] = 1
        ones = np.ones((len(rows), 1), np.float32)
        return np.concatenate([rest, ones, rows, chosen, samples[:, choices:]], 1, dtype=np.float32)


def in_both_observations(keys: Sequence[str]) -> tuple[str, ...]:
    return tuple(f"{whole}.{key}" for whole in (NOW, BEFORE) for key in keys)
