"""The data that a learner gets."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from surestep.maths.returns import generalized_advantages


class Ending(IntEnum):
    """Why a segment ends."""

    TERMINATED = 1
    TRUNCATED = 2
    CUT = 3  # by the batch's edge: the episode goes on in the stream's next segment


@dataclass(frozen=True)
class Batch:
    """Flat rows, one per step, in segments. A segment is consecutive steps of one episode."""

    # One entry per row.
    observations: np.ndarray  # flattened, not standardised
    states: np.ndarray  # the policy's memory before the step; no columns if it has none
    actions: np.ndarray  # as sampled, before scaling and clipping
    behaviour: np.ndarray  # the parameters of each action's distribution, after any mask
    rewards: np.ndarray  # raw

    # One entry per segment.
    lengths: np.ndarray
    endings: np.ndarray
    last_observations: np.ndarray  # after the segment's last step, before any reset
    last_states: np.ndarray  # likewise
    streams: np.ndarray  # which environment it came from
    starts_episode: np.ndarray

    def __len__(self) -> int:
        return len(self.rewards)

    @property
    def last_rows(self) -> np.ndarray:
        return np.cumsum(self.lengths) - 1

    @property
    def first_rows(self) -> np.ndarray:
        return np.cumsum(self.lengths) - self.lengths

    @property
    def terminated(self) -> np.ndarray:
        """For each segment, whether nothing follows it."""
        return self.endings == Ending.TERMINATED

    def returns(self, gamma: float) -> np.ndarray:
        """Each row's discounted rewards to the end of its segment."""
        nothing = np.zeros(len(self)), np.zeros(len(self.lengths))
        return self.advantages(*nothing, gamma, gae_lambda=1)

    def advantages(
        self, values: np.ndarray, last_values: np.ndarray, gamma: float, gae_lambda: float
    ) -> np.ndarray:
        """By GAE, from the values of `observations` and of `last_observations`."""
        bootstraps = np.where(self.terminated, 0.0, np.ravel(last_values))
        return generalized_advantages(
            self.rewards, np.ravel(values), self.last_rows, bootstraps, gamma, gae_lambda
        )
