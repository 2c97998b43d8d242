"""Standardising observations."""

from dataclasses import dataclass

import numpy as np

from surestep.maths.moments import Moments
from surestep.nets.network import State


@dataclass(frozen=True)
class Standardizer:
    """The statistics of one moment. Without them, rows pass unchanged."""

    mean: np.ndarray | None = None
    inverse_std: np.ndarray | None = None
    clip: float = np.inf

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        if self.mean is None:
            return rows
        standard = rows - self.mean
        standard *= self.inverse_std
        # Two plain calls are faster than one `clip` on a few rows.
        return np.minimum(np.maximum(standard, -self.clip, out=standard), self.clip, out=standard)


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
        self.standardize = Standardizer()
        if self._enabled:
            inverse_std = (1 / np.sqrt(moments.variance + 1e-8)).astype(np.float32)
            self.standardize = Standardizer(
                moments.mean.astype(np.float32), inverse_std, self._clip
            )
