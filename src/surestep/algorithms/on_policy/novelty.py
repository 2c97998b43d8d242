"""The setting `seek_novelty`: where the policy goes before any reward has told it.

While every reward is the same, apart from a cost of effort, an update could only teach the policy
to keep still, and it would never find the goal. So it is led to unusual observations instead.
"""

from dataclasses import replace

import numpy as np

from surestep.algorithms.search import Search
from surestep.data.batch import Batch
from surestep.maths.arrays import Array, on_host
from surestep.spaces import Spaces

# There may be nothing to find, so the search ends after this many updates or this share of the run.
MOST_UPDATES, LARGEST_SHARE = 40, 0.25
LAMBDA = 0.95


class NoveltySearch(Search):
    """Replaces the advantages until a reward differs or an episode terminates."""

    def __init__(self, spaces: Spaces) -> None:
        super().__init__()
        self._columns = np.flatnonzero(spaces.observations.continuous)
        self._codec = spaces.actions

    def goes_on(self, batch: Batch, updates: int, progress: float) -> bool:
        """Return whether to search on. It ends for good once a batch has something to teach."""
        self.is_over |= updates >= MOST_UPDATES or progress >= LARGEST_SHARE
        self.is_over |= bool(batch.ends_return.any())
        if not self.is_over:
            actions = self._codec.within_bounds(on_host(batch.actions))
            first = actions.shape[1] - self._codec.continuous_size
            can_tell = self.examine(batch.rewards, actions[:, first:])
            can_move = np.ptp(on_host(batch.observations)[:, self._columns], axis=0).any()
            self.is_over |= not (can_tell and can_move)
        return not self.is_over

    def advantages(self, steps: Batch) -> Array:
        """Return how much further from the steps' mean observation each step leads, [steps]."""
        seen = on_host(steps.observations)[:, self._columns]
        mean, std = seen.mean(0), np.where(seen.std(0) > 0, seen.std(0), 1)
        following = on_host(steps.last_observations)[:, self._columns]
        distances, last = (np.linalg.norm((x - mean) / std, axis=1) for x in (seen, following))
        unpaid = replace(steps, rewards=np.zeros(len(steps)))
        return unpaid.advantages(distances, last, 1.0, LAMBDA)
