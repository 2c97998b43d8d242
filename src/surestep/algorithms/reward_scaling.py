"""The unit in which a critic counts rewards, so that its outputs stay near 1 in any task.

Learners divide rewards by `scale`. No mean is subtracted, since that would change when it is best
to end an episode. An on-policy learner sees whole runs of steps, and scales by their returns. An
off-policy learner sees single steps, and scales by their rewards.
"""

import math

import numpy as np

from surestep.data.batch import Batch, Ending
from surestep.maths.returns import discounted_sums
from surestep.maths.statistics import RunningMeanStd
from surestep.nets.network import StateDict

# Rewards that are this many times the scale replace it at once, and not gradually.
OUTGROWN = 10


class ReturnScale:
    """The std of R[t] = r[t] + gamma R[t-1] within episodes, over all steps so far."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._returns = RunningMeanStd.empty()
        self._unfinished: dict[int, float] = {}  # each stream's R at the last batch's edge

    @property
    def scale(self) -> float:
        if not self._enabled:
            return 1.0
        # Returns that barely vary would otherwise be blown up without bound.
        return max(math.sqrt(self._returns.variance), 0.1 * abs(float(self._returns.mean))) or 1.0

    def update(self, batch: Batch, gamma: float) -> None:
        """Take in a batch's returns, which carry on from the last batch's."""
        if not self._enabled:
            return
        terms, discounts = batch.rewards.copy(), np.full(len(batch), gamma)
        first_rows, last_rows = batch.first_rows, batch.last_rows
        discounts[first_rows] = 0
        for segment in np.flatnonzero(~batch.starts_episode):
            carried = self._unfinished.pop(int(batch.streams[segment]), 0.0)
            terms[first_rows[segment]] += gamma * carried
        returns = discounted_sums(terms[::-1], discounts[::-1])[::-1]
        for segment in np.flatnonzero(batch.endings == Ending.CUT):
            self._unfinished[int(batch.streams[segment])] = float(returns[last_rows[segment]])
        self._returns = self._returns.including(returns)

    def state_dict(self) -> StateDict:
        return {
            **self._returns.state_dict(),
            "streams": np.array(list(self._unfinished), np.int64),
            "unfinished": np.array(list(self._unfinished.values()), np.float64),
        }

    def load_state_dict(self, state: StateDict) -> None:
        self._returns = RunningMeanStd.from_state_dict(state)
        streams, returns = state["streams"].tolist(), state["unfinished"].tolist()
        self._unfinished = dict(zip(streams, returns, strict=True))


class RewardScale:
    """The root mean square of the rewards."""

    def __init__(self, enabled: bool) -> None:
        self._enabled, self._mean_square = enabled, 0.0

    @property
    def is_set(self) -> bool:
        return self._mean_square > 0

    @property
    def scale(self) -> float:
        return math.sqrt(self._mean_square) if self._enabled and self.is_set else 1.0

    def update(self, rewards: np.ndarray, share: float) -> None:
        """Move that share of the way to these rewards' mean square, unless they are all 0."""
        found = _mean_square(rewards) or self._mean_square or 1.0
        self._mean_square += share * (found - self._mean_square)

    def is_outgrown_by(self, rewards: np.ndarray) -> bool:
        return _mean_square(rewards) > OUTGROWN**2 * self._mean_square

    def state_dict(self) -> StateDict:
        return {"mean_square": np.array(self._mean_square)}

    def load_state_dict(self, state: StateDict) -> None:
        self._mean_square = float(state["mean_square"])


def _mean_square(rewards: np.ndarray) -> float:
    return float(np.square(rewards, dtype=np.float64).mean())
