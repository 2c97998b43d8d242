"""What the policy does while the rewards are constant, and so say nothing about its actions.

`seek_novelty` is for a run's start. While every reward is the same, apart from a cost of effort, an
update could only teach the policy to keep still. So it is led to unusual observations instead.

`hold_when_solved` is for its end. Once a pole stays up, the advantages are only the critic's
errors. Standardised, they would move the policy by the whole KL limit each time, until it falls.
"""

import math
from dataclasses import replace

import numpy as np

from surestep.algorithms.search import Search
from surestep.data.batch import Batch, Ending
from surestep.maths.arrays import Array, on_host
from surestep.nets.network import StateDict
from surestep.spaces import Spaces

# There may be nothing to find, so the search ends after this many updates or this share of the run.
MOST_UPDATES, LARGEST_SHARE = 40, 0.25
LAMBDA = 0.95
# For this many updates the critic still recalls what went wrong, and leads the policy further away.
PATIENCE = 10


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


class PerfectBatches:
    """Counts the batches in a row where nothing terminated, and each step paid the most so far."""

    def __init__(self) -> None:
        self._best_reward, self._count = -math.inf, 0
        self._has_gone_worse = False  # until then, a constant reward has yet to be improved on
        self._saw_an_end = False  # in those batches: an episode's last step may pay differently

    def show_solved(self, batch: Batch) -> bool:
        """Take in a batch, and return whether the policy should stay as it is."""
        lowest, highest = float(batch.rewards.min()), float(batch.rewards.max())
        self._has_gone_worse |= highest > self._best_reward > -math.inf
        self._best_reward = max(self._best_reward, highest)
        is_worse = lowest < self._best_reward or bool(batch.ends_return.any())
        self._has_gone_worse |= is_worse
        # A reward of 0 or less is usually the wait for a goal. Shorter steps would pay sooner.
        if is_worse or lowest <= 0 or np.ptp(batch.duration) or not self._has_gone_worse:
            self._count, self._saw_an_end = 0, False
        else:
            self._count += 1
            self._saw_an_end |= bool((batch.endings == Ending.TRUNCATED).any())
        return self._count > PATIENCE and self._saw_an_end

    def state_dict(self) -> StateDict:
        flags = np.array([self._has_gone_worse, self._saw_an_end])
        return {"best": np.array(self._best_reward), "count": np.array(self._count), "flags": flags}

    def load_state_dict(self, state: StateDict) -> None:
        self._best_reward, self._count = float(state["best"]), int(state["count"])
        self._has_gone_worse, self._saw_an_end = state["flags"].tolist()
