"""What the learners that keep limits share: the episodes' costs, and the Lagrange multipliers."""

import numpy as np

from surestep.algorithms.learner import Metrics
from surestep.algorithms.reward_scaling import RunningReturns
from surestep.data.batch import Batch, Ending
from surestep.nets.network import StateDict
from surestep.settings.limits import COST, LIMIT

MOST_BATCHES = 64  # over which the costs are estimated
# The gains of the PID rule, on a cost's excess as a share of its limit.
PROPORTIONAL, INTEGRAL, DERIVATIVE = 0.5, 0.1, 0.25


class EpisodeCosts:
    """Follows each cost's sum over episodes: for the metrics, and as the present policy has it.

    A batch often holds no finished episode, and shows only one phase of those under way. So the
    estimate is the episodes' length times the mean cost of a step, over the newest batches that
    together span an episode of every environment.

    Attributes:
        limits: [limits].
        length: The mean number of steps in an episode.
    """

    def __init__(self, limits: dict[str, float]) -> None:
        self._keys, self.limits = list(limits), np.array(list(limits.values()))
        self._sums = [RunningReturns() for _ in limits]
        self.length, self._ended_length, self._parallel = 1.0, 0.0, 1.0
        self._batches = np.zeros((0, 1 + len(limits)))  # each one's steps and costs, newest first
        self._since_row = np.zeros(1 + len(limits))  # the episodes that ended, and their costs

    def take_in(self, batch: Batch) -> None:
        is_cut = batch.endings == Ending.CUT
        ends, ages = batch.last_rows[~is_cut], batch.times[batch.last_rows] + 1
        sums = [x.along(batch.paid_in(i), 1.0)[ends].sum() for i, x in enumerate(self._sums)]
        self._since_row += [len(ends), *sums]
        self._parallel = max(self._parallel, float(is_cut.sum()))
        if len(ends):
            share = min(len(ends) / self._parallel, 1.0) if self._ended_length else 1.0
            self._ended_length += share * (ages[~is_cut].mean() - self._ended_length)
        # Episodes that have got longer are slow to end, so those under way count too.
        self.length = max(self._ended_length, ages[is_cut].mean() if is_cut.any() else 1.0)
        newest = [len(batch), *batch.costs.sum(0, dtype=np.float64)]
        self._batches = np.vstack([newest, self._batches[: MOST_BATCHES - 1]])

    @property
    def span(self) -> float:
        """The number of batches that the estimate rests on, by half of which it lags."""
        return float(self._weights.sum())

    @property
    def estimate(self) -> np.ndarray:
        """The mean sum of each cost over an episode, [limits]."""
        totals = self._weights @ self._batches
        return totals[1:] / totals[0] * self.length

    @property
    def _weights(self) -> np.ndarray:
        steps = self._batches[:, 0]
        wanted = max(self.length * self._parallel, steps[0])
        return ((wanted - (steps.cumsum() - steps)) / steps).clip(0, 1)

    def report(self) -> Metrics:
        """Return the mean costs of the episodes that ended since the last call, and the limits."""
        (count, *sums), metrics = self._since_row.tolist(), Metrics()
        self._since_row[:] = 0
        for key, total, limit in zip(self._keys, sums, self.limits.tolist(), strict=True):
            metrics |= {COST + key: total / count if count else None, LIMIT + key: limit}
        return metrics

    def state_dict(self) -> StateDict:
        state = {
            "figures": np.array([self.length, self._ended_length, self._parallel]),
            "batches": np.pad(self._batches, ((0, MOST_BATCHES - len(self._batches)), (0, 0))),
            "since_row": self._since_row.copy(),
            "streams": self._sums[0].state_dict()["streams"],
        }
        return state | {"unfinished": np.ravel([x.state_dict()["unfinished"] for x in self._sums])}

    def load_state_dict(self, state: StateDict) -> None:
        self.length, self._ended_length, self._parallel = state["figures"].tolist()
        self._batches = state["batches"][state["batches"][:, 0] > 0]
        self._since_row = state["since_row"].copy()
        for sums, own in zip(
            self._sums, np.split(state["unfinished"], len(self._sums)), strict=True
        ):
            sums.load_state_dict({"streams": state["streams"], "unfinished": own})


class Multipliers:
    """A Lagrange multiplier for each limit, by a PID rule (Stooke et al. 2020, arXiv 2007.03964).

    With e for the smoothed excess as a share of the limit, so that no gain depends on a unit:

        integral = max(0, integral + INTEGRAL e)
        multiplier = max(0, PROPORTIONAL e + integral + DERIVATIVE times the recent rise of e)
    """

    def __init__(self, count: int) -> None:
        self._state = np.zeros((5, count))
        self.values, self._integral, self._error, self._earlier, self._first_cost = self._state

    def update(self, costs: EpisodeCosts) -> None:
        """Follow one more batch. The rule's unit of time is the span of the costs' estimate."""
        estimate, share = costs.estimate, 1 / costs.span
        np.copyto(self._first_cost, abs(estimate), where=self._first_cost == 0)
        # A limit of 0 has no size, so a share of the first cost that was seen stands in.
        size = np.maximum.reduce([abs(costs.limits), abs(estimate), 0.01 * self._first_cost])
        self._error += 0.5 * ((estimate - costs.limits) / np.where(size, size, 1) - self._error)
        self._earlier += 0.5 * share * (self._error - self._earlier)
        self._integral[:] = np.maximum(self._integral + INTEGRAL * share * self._error, 0)
        rise = np.maximum(self._error - self._earlier, 0)
        total = PROPORTIONAL * self._error + self._integral + DERIVATIVE * rise
        self.values[:] = np.maximum(total, 0)

    def state_dict(self) -> StateDict:
        return {"figures": self._state.copy()}

    def load_state_dict(self, state: StateDict) -> None:
        self._state[:] = state["figures"]
