"""The data that a learner gets."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np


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
    actions: np.ndarray  # as sampled, before scaling and clipping
    behaviour: np.ndarray  # the parameters of the distribution that each action came from
    rewards: np.ndarray  # raw

    # One entry per segment.
    lengths: np.ndarray
    endings: np.ndarray
    last_observations: np.ndarray  # after the segment's last step, before any reset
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
