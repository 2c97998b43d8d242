"""The setting `fit_horizon`: how far advantages look ahead, fitted to how much happens in a step.

A simulator with long steps needs fewer of them to show an action's effect, and each further step
only adds noise. With many action dimensions, each further step adds the noise of them all. So
gamma and lambda are raised to a power of at least 1, which divides the horizon by that power.

Where a time limit keeps episodes short, no reward beyond it is ever paid. A longer horizon would
only extrapolate, so 1 / (1 - gamma) is at most that limit.
"""

import numpy as np

from surestep.data.batch import Batch, Ending
from surestep.maths.arrays import to_numpy
from surestep.nets.network import StateDict
from surestep.settings.on_policy import OnPolicyAlgorithm
from surestep.spaces import Spaces

# Up to this change in a step, the settings hold as they are.
USUAL_CHANGE, MAX_POWER = 0.25, 3.0
# Gamma defines the task, so only lambda shortens further: that merely leans more on the critic.
USUAL_SQUARED_DIMENSIONS, MAX_LAMBDA_POWER = 40, 7.0
LEAST_PAIRS = 100


class Horizon:
    """Gamma and lambda. The first batch settles them, so that the critic's task never changes."""

    def __init__(self, settings: OnPolicyAlgorithm, spaces: Spaces) -> None:
        self._settings, self._power = settings, 1.0
        self._time_limit = 0.0  # if the first batch showed one
        self._columns = np.flatnonzero(spaces.observations.continuous)
        self._action_dimensions = spaces.actions.distribution.action_size

    @property
    def gamma(self) -> float:
        gamma = self._settings.gamma ** min(self._power, MAX_POWER)
        return min(gamma, 1 - 1 / self._time_limit) if self._time_limit else gamma

    @property
    def gae_lambda(self) -> float:
        return self._settings.gae_lambda**self._power

    def fit(self, batch: Batch) -> None:
        """Choose the power from the observations and an action's size, and note a time limit."""
        longest = batch.times.max()
        if (batch.times[batch.last_rows[batch.endings == Ending.TRUNCATED]] == longest).any():
            self._time_limit = float(longest + 1)
        follows = np.ones(len(batch), bool)
        follows[batch.first_rows] = False
        change = change_in_a_step(to_numpy(batch.observations)[:, self._columns], follows)
        by_change = min(change / USUAL_CHANGE, MAX_POWER)
        self._set_power(max(by_change, self._action_dimensions**2 / USUAL_SQUARED_DIMENSIONS))

    def state_dict(self) -> StateDict:
        return {"shortening": np.array(self._power), "time_limit": np.array(self._time_limit)}

    def load_state_dict(self, state: StateDict) -> None:
        self._set_power(float(state["shortening"]))
        self._time_limit = float(state["time_limit"])

    def _set_power(self, power: float) -> None:
        self._power = min(max(power, 1.0), MAX_LAMBDA_POWER)


def change_in_a_step(observations: np.ndarray, follows: np.ndarray) -> float:
    """Return 1 - corr(x[t], x[t+1]), averaged over the features that vary.

    `observations` is [steps, features]. `follows` [steps] is False where a segment begins.
    """
    observations = observations.astype(np.float64)
    variance = observations.var(0)
    changes = np.diff(observations, axis=0)[follows[1:]][:, variance > 0]
    if len(changes) < LEAST_PAIRS or not changes.size:
        return 0.0
    return float(np.mean((changes**2).mean(0) / (2 * variance[variance > 0])))
