"""The unit in which a critic counts rewards, so that its outputs stay near 1 in any task.

Learners divide rewards by `scale`. An on-policy learner sees whole runs of steps, and scales by
their returns. An off-policy learner sees single steps, and scales by their rewards. A categorical
critic can hold only values within its atoms, and scales by the largest return.

Simply subtracting a mean would change when it is best to end an episode. `RewardCentering` charges
a termination the difference, so that only the critic's zero moves.
"""

import itertools
import math
from dataclasses import replace
from typing import Any

import numpy as np

from surestep.data.batch import Batch, Ending
from surestep.maths.categorical_values import LAST_ATOM
from surestep.maths.returns import discounted_sums
from surestep.maths.statistics import RunningMeanStd
from surestep.nets.network import StateDict

# Rewards that are this many times the scale replace it at once, and not gradually.
OUTGROWN = 10


class RunningReturns:
    """G[t] = r[t] + gamma G[t-1] within episodes, carried on from each batch to the next."""

    def __init__(self) -> None:
        self._unfinished: dict[int, float] = {}  # each stream's G at the last batch's edge

    def along(self, batch: Batch, gamma: float) -> np.ndarray:
        """Take in the next batch, and return its G, [steps]."""
        terms, discounts = batch.rewards.copy(), gamma ** batch.duration.astype(np.float64)
        goes_on, is_cut = ~batch.starts_episode, batch.endings == Ending.CUT
        earlier = map(self._unfinished.pop, batch.streams[goes_on].tolist(), itertools.repeat(0.0))
        resumed = batch.first_rows[goes_on]
        terms[resumed] += discounts[resumed] * np.fromiter(earlier, np.float64)
        discounts[batch.first_rows] = 0
        returns = discounted_sums(terms[::-1], discounts[::-1])[::-1]
        at_edge = returns[batch.last_rows[is_cut]].tolist()
        self._unfinished.update(zip(batch.streams[is_cut].tolist(), at_edge, strict=True))
        return returns

    def state_dict(self) -> StateDict:
        return {
            "streams": np.array(list(self._unfinished), np.int64),
            "unfinished": np.array(list(self._unfinished.values()), np.float64),
        }

    def load_state_dict(self, state: StateDict) -> None:
        pairs = zip(state["streams"].tolist(), state["unfinished"].tolist(), strict=True)
        self._unfinished = dict(pairs)


class ReturnScale:
    """The std of R[t] = r[t] + gamma R[t-1] within episodes, over all steps so far."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._returns = RunningMeanStd.empty()
        self._running = RunningReturns()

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
        self._returns = self._returns.including(self._running.along(batch, gamma))

    def state_dict(self) -> StateDict:
        return self._returns.state_dict() | self._running.state_dict()

    def load_state_dict(self, state: StateDict) -> None:
        self._returns = RunningMeanStd.from_state_dict(state)
        self._running.load_state_dict(state)


class RewardCentering:
    """The setting `center_rewards` (Naik et al. 2024, arXiv 2405.09999): V = offset + network.

    In a task that never terminates, all values share a large constant, mean reward / (1 - gamma).
    A critic that bootstraps takes many updates to reach it, and until then a step's advantage
    depends on how near the step is to the batch's edge. So each batch solves for that offset.

    Terminations tie the values down, and noise in the offset would change what one seems to cost.
    So once an episode has terminated, the offset can only shrink. It must still be able to do that,
    since it was fitted as if the task were endless.
    """

    def __init__(self) -> None:
        self.offset, self._has_terminated = 0.0, False

    def follows(self, steps: Batch) -> bool:
        """Return whether the offset is still to be fitted, now that these steps have been seen."""
        self._has_terminated |= bool(steps.ends_return.any())
        return bool(self.offset) or not self._has_terminated

    def fit(self, steps: Batch, td_errors: np.ndarray, gamma: float, weights: np.ndarray) -> None:
        """Choose the offset at which the weighted mean TD error is 0, as far as it may move.

        `td_errors` [steps] are those of the network alone, with rewards that are not centred.
        """
        if lost := float(weights @ _share_lost(steps, gamma)):
            bounds = sorted((0.0, self.offset)) if self._has_terminated else (-math.inf, math.inf)
            self.offset = float(np.clip(float(weights @ td_errors) / lost, *bounds))

    def centered(self, steps: Batch, gamma: float) -> Batch:
        """Return steps whose rewards lower every value by `offset`, and change no advantage."""
        return replace(steps, rewards=steps.rewards - self.offset * _share_lost(steps, gamma))

    def state_dict(self) -> StateDict:
        return {"offset": np.array(self.offset), "has_terminated": np.array(self._has_terminated)}

    def load_state_dict(self, state: StateDict) -> None:
        self.offset, self._has_terminated = float(state["offset"]), bool(state["has_terminated"])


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


class ReturnBound:
    """The scale at which the largest discounted return so far is `BOUND`, for a categorical critic.

    It follows G[t] = r[t] + gamma G[t-1] along each episode. A truncated episode of n steps would
    have gone on, and counts as G / (1 - gamma^n): the return at the same rate for ever.
    """

    BOUND = 0.8 * LAST_ATOM  # which leaves room for a policy that is better than any so far
    LONGEST_HORIZON = 1000  # for gamma = 1

    def __init__(self, gamma: float) -> None:
        self._gamma, self._largest, self._expected = gamma, 0.0, 0.0
        self._running = RunningReturns()

    @property
    def scale(self) -> float:
        return max(self._largest, self._expected) / self.BOUND or 1.0

    def update(self, batch: Batch) -> None:
        """Take in a batch's returns, which carry on from the last batch's."""
        returns = self._running.along(batch, self._gamma)
        truncated = batch.last_rows[batch.endings == Ending.TRUNCATED]
        lasted = (batch.times[truncated] + 1) * (float(batch.duration.mean()) or 1.0)
        endless = returns[truncated] / self._share_of_horizon(lasted)
        self._largest = float(abs(np.r_[returns, endless, self._largest]).max())

    def expect(self, reward: float, repeats: bool) -> None:
        """Keep room for a reward that has not yet been earned, once or at every step."""
        self._expected = abs(reward) / (float(self._share_of_horizon(1)) if repeats else 1)

    def state_dict(self) -> StateDict:
        bounds = np.array([self._largest, self._expected])
        return {"bounds": bounds, **self._running.state_dict()}

    def load_state_dict(self, state: StateDict) -> None:
        self._largest, self._expected = state["bounds"].tolist()
        self._running.load_state_dict(state)

    def _share_of_horizon(self, steps: Any) -> np.ndarray:
        """Return the share of an endless return at a constant rate that so many steps earn."""
        if self._gamma == 1:
            return np.minimum(steps / self.LONGEST_HORIZON, 1)
        return 1 - self._gamma**steps


def _mean_square(rewards: np.ndarray) -> float:
    return float(np.square(rewards, dtype=np.float64).mean())


def _share_lost(steps: Batch, gamma: float) -> np.ndarray:
    """Return the share of a constant value that each step discounts away or ends, [steps]."""
    return 1 - gamma ** steps.duration.astype(np.float64) * ~steps.ends_return
