"""The data that a learner gets."""

from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

import numpy as np

from surestep.maths.returns import generalized_advantages

_PER_ROW = "observations", "states", "actions", "behaviour", "rewards", "times", "life_lost"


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
    times: np.ndarray  # the episode's steps before this one
    life_lost: np.ndarray  # the future counts for nothing here, though the episode goes on

    # One entry per segment.
    lengths: np.ndarray
    endings: np.ndarray
    last_observations: np.ndarray  # after the segment's last step, before any reset
    last_states: np.ndarray  # likewise
    streams: np.ndarray  # which environment it came from
    starts_episode: np.ndarray

    episode_returns: np.ndarray  # raw, of the whole episodes that ended in this batch

    def __len__(self) -> int:
        return len(self.rewards)

    def __getitem__(self, rows: Any) -> "Batch":
        """A minibatch, by a slice, indices or a mask. Each run of consecutive rows is a segment."""
        rows = np.atleast_1d(
            np.arange(len(self))[rows if isinstance(rows, slice) else np.asarray(rows)]
        )
        segments = np.searchsorted(self.last_rows, rows)
        goes_on = (np.diff(rows, append=-1) == 1) & (np.diff(segments, append=-1) == 0)
        ends = np.flatnonzero(~goes_on)
        lengths, last, own = np.diff(ends, prepend=-1), rows[ends], segments[ends]
        is_whole = last == self.last_rows[own]

        def after(each_row: np.ndarray, each_segment: np.ndarray) -> np.ndarray:
            following = each_row[np.minimum(last + 1, len(self) - 1)]
            return np.where(is_whole[:, None], each_segment[own], following)

        return replace(
            self,
            **{name: getattr(self, name)[rows] for name in _PER_ROW},
            lengths=lengths,
            endings=np.where(is_whole, self.endings[own], np.int8(Ending.CUT)),
            last_observations=after(self.observations, self.last_observations),
            last_states=after(self.states, self.last_states),
            streams=self.streams[own],
            starts_episode=self.starts_episode[own] & (last - lengths + 1 == self.first_rows[own]),
        )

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
        stops, futures = self.life_lost.copy(), np.zeros(len(self))
        stops[self.last_rows] = True
        futures[self.last_rows] = np.where(self.terminated, 0.0, np.ravel(last_values))
        futures[self.life_lost] = 0
        return generalized_advantages(
            self.rewards, np.ravel(values), np.flatnonzero(stops), futures[stops], gamma, gae_lambda
        )
