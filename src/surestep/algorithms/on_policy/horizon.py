"""How far ahead advantages look, fitted to how much happens in a step.

A simulator with long steps needs fewer of them to see an action's effect, and each further one
only adds noise. With many joints, each further step adds the noise of them all.
"""

import numpy as np

from surestep.data.batch import Batch
from surestep.nets.network import StateDict
from surestep.settings.on_policy import OnPolicyAlgorithm

# Up to this change in a step, the settings hold as they are.
USUAL_CHANGE, MOST_SHORTENING = 0.25, 3.0
# Gamma defines the task, so lambda alone shortens further: it only leans more on the critic.
USUAL_SQUARED_JOINTS, MOST_FOR_LAMBDA = 40, 7.0
LEAST_PAIRS = 100


class Horizon:
    """It is settled by the first batch, so the critic's task never changes."""

    def __init__(
        self, settings: OnPolicyAlgorithm, continuous: np.ndarray, action_dimensions: int
    ) -> None:
        self._settings, self._columns, self._action_dimensions = (
            settings,
            np.flatnonzero(continuous),
            action_dimensions,
        )
        self._shortening = 1.0

    @property
    def gamma(self) -> float:
        return self._settings.gamma ** min(self._shortening, MOST_SHORTENING)

    @property
    def gae_lambda(self) -> float:
        return self._settings.gae_lambda**self._shortening

    def fit(self, batch: Batch) -> None:
        follows = np.ones(len(batch), bool)
        follows[batch.first_rows] = False
        change = change_in_a_step(batch.observations[:, self._columns], follows)
        by_change = min(change / USUAL_CHANGE, MOST_SHORTENING)
        self._adopt(max(by_change, self._action_dimensions**2 / USUAL_SQUARED_JOINTS))

    def state_dict(self) -> StateDict:
        return {"shortening": np.array(self._shortening)}

    def load_state_dict(self, state: StateDict) -> None:
        self._adopt(float(state["shortening"]))

    def _adopt(self, shortening: float) -> None:
        self._shortening = min(max(shortening, 1.0), MOST_FOR_LAMBDA)


def change_in_a_step(rows: np.ndarray, follows: np.ndarray) -> float:
    """1 less the correlation of a number with its predecessor, averaged over those that vary."""
    rows = rows.astype(np.float64)
    variance = rows.var(0)
    changes = np.diff(rows, axis=0)[follows[1:]][:, variance > 0]
    if len(changes) < LEAST_PAIRS or not changes.size:
        return 0.0
    return float(np.mean((changes**2).mean(0) / (2 * variance[variance > 0])))
