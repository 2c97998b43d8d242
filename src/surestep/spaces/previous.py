"""Add the previous observation and action to each observation, for the setting `see_previous`.

An actor keeps a record of the previous step at the end of its state vector. Networks and learners
see only the wider observation space.
"""

from collections.abc import Sequence

import gymnasium as gym
import numpy as np

from surestep.spaces import Spaces
from surestep.spaces.observations import ObservationCodec

# The keys of the wider observation space.
NOW, BEFORE, ACTION = "observation", "previous_observation", "previous_action"


class PreviousStep:
    """Builds the wider observations, and the records from which they are built.

    A record has `record_size` columns: a flag that is 1 if the episode has had a step, that step's
    flat observation, its discrete actions one-hot, and its continuous actions as sampled. `spaces`
    holds the wider observation space and the unchanged action space.
    """

    def __init__(self, spaces: Spaces) -> None:
        codec, actions = spaces.observations, spaces.actions
        counts = [n for leaf in actions.discrete_leaves.values() for n in leaf.dimensions.counts]
        self._offsets = (np.cumsum(counts) - counts).astype(np.int64)
        self._size, self._options = codec.size, actions.options
        self.record_size = 1 + codec.size + actions.options + actions.continuous_size

        # Users' networks and agent files know these two keys.
        parts: dict[str, gym.Space] = {}
        if actions.options:
            parts["choices"] = gym.spaces.MultiBinary(actions.options)
        if actions.continuous_size:
            parts["boxes"] = gym.spaces.Box(-np.inf, np.inf, (actions.continuous_size,))
        space = {NOW: codec.space, BEFORE: codec.space, ACTION: gym.spaces.Dict(parts)}
        self.spaces = Spaces(ObservationCodec(gym.spaces.Dict(space)), actions)

        # Each leaf's columns in [observation, previous observation, discrete, continuous].
        continuous_start = 2 * codec.size + actions.options
        sources = {
            (ACTION, "choices"): np.arange(2 * codec.size, continuous_start),
            (ACTION, "boxes"): continuous_start + np.arange(actions.continuous_size),
        }
        for key, shift in ((NOW, 0), (BEFORE, codec.size)):
            sources |= {(key, *leaf.path): np.r_[leaf.columns] + shift for leaf in codec.leaves}  # type: ignore[misc]
        leaves = self.spaces.observations.leaves
        self._columns = np.concatenate([sources[leaf.path] for leaf in leaves])  # type: ignore[index]

    def widened(self, flat: np.ndarray, states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the wider observations, and the states without their records.

        At the start of an episode, the current observation stands in for the previous one, because
        zeros would be outliers in the normaliser's statistics.

        Args:
            flat: The current flat observations, [batch, size].
            states: The actor's states, [batch, state_size], each of which ends with a record.
        """
        rest, records = states[:, : -self.record_size], states[:, -self.record_size :]
        previous = np.where(records[:, :1] > 0, records[:, 1 : 1 + self._size], flat)
        joined = np.concatenate([flat, previous, records[:, 1 + self._size :]], 1)
        return joined.take(self._columns, axis=1), np.ascontiguousarray(rest)

    def states_after(self, rest: np.ndarray, flat: np.ndarray, samples: np.ndarray) -> np.ndarray:
        """Return the actor's next states, which end with a record of the step just taken.

        Args:
            rest: The network's own next states, [batch, state_size - record_size].
            flat: The flat observations that the policy acted on, not widened, [batch, size].
            samples: The sampled actions, [batch, action_size].
        """
        discrete = len(self._offsets)
        one_hot = np.zeros((len(flat), self._options), np.float32)
        rows = np.arange(len(flat))[:, None]
        one_hot[rows, self._offsets + samples[:, :discrete].astype(np.int64)] = 1
        ones = np.ones((len(flat), 1), np.float32)
        parts = [rest, ones, flat, one_hot, samples[:, discrete:]]
        return np.concatenate(parts, 1, dtype=np.float32)


def in_both_observations(keys: Sequence[str]) -> tuple[str, ...]:
    """Return the names that observation keys have in the wider space, where each occurs twice."""
    return tuple(f"{prefix}.{key}" for prefix in (NOW, BEFORE) for key in keys)
