"""Standardising observations."""

import numpy as np

from surestep.maths.arrays import Tiles
from surestep.maths.moments import Moments
from surestep.nets.network import State
from surestep.rollout.actor import RowFunction


class Standardizer:
    """The statistics of one moment."""

    def __init__(self, moments: Moments, clip: float) -> None:
        limit = np.full_like(moments.mean, min(clip, 1e38))
        # The floor follows the feature's own size, since its unit may be a micrometre.
        std = np.sqrt(moments.variance + (1e-6 * moments.mean) ** 2 + 1e-24)
        constants = moments.mean, 1 / std, -limit, limit
        self._tiles = Tiles(*(constant.astype(np.float32) for constant in constants))

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        mean, inverse_std, low, high = self._tiles[len(rows)]
        return np.minimum(np.maximum((rows - mean) * inverse_std, low), high)


class Normalizer:
    """Running statistics. They move only in `update`, which a learner calls between steps."""

    def __init__(self, size: int, clip: float, enabled: bool) -> None:
        self._clip, self._enabled = clip, enabled
        self._adopt(Moments.empty(size))

    def update(self, rows: np.ndarray) -> None:
        if self._enabled:
            self._adopt(self._moments.including(rows))

    def state(self) -> State:
        return self._moments.state()

    def load_state(self, state: State) -> None:
        self._adopt(Moments.from_state(state))

    def _adopt(self, moments: Moments) -> None:
        self._moments = moments
        self.standardize: RowFunction = (
            Standardizer(moments, self._clip) if self._enabled else np.asarray
        )
