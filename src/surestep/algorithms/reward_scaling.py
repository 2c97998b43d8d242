"""The unit in which a critic counts rewards."""

import math

import numpy as np

from surestep.data.batch import Batch, Ending
from surestep.maths.returns import discounted_sums
from surestep.maths.statistics import RunningMeanStd
from surestep.nets.network import StateDict


class RewardScale:
    """The spread of R[t] = r[t] + gamma R[t-1] within episodes, over all steps so far."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._moments = RunningMeanStd.empty()
        self._unfinished: dict[int, float] = {}  # each stream's R at the last batch's edge

    @property
    def unit(self) -> float:
        if not self._enabled:
            return 1.0
        # Returns that barely vary would otherwise be blown up without bound.
        return max(math.sqrt(self._moments.variance), 0.1 * abs(float(self._moments.mean))) or 1.0

    def update(self, batch: Batch, gamma: float) -> None:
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
        self._moments = self._moments.including(returns)

    def state_dict(self) -> StateDict:
        return {
            **self._moments.state_dict(),
            "streams": np.array(list(self._unfinished), np.int64),
            "unfinished": np.array(list(self._unfinished.values()), np.float64),
        }

    def load_state_dict(self, state: StateDict) -> None:
        self._moments = RunningMeanStd.from_state_dict(state)
        streams, returns = state["streams"].tolist(), state["unfinished"].tolist()
        self._unfinished = dict(zip(streams, returns, strict=True))
