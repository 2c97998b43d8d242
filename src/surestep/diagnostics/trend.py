"""Whether a noisy return has risen, stayed or fallen."""

import math
from dataclasses import dataclass

import numpy as np

from surestep.diagnostics.history import History, training_measure_for

LEAST_ROWS, FIRST_ROWS, USUAL_WINDOW = 10, 3, 10
SIGMAS = 3.0
LOST_SHARE = 0.7


@dataclass(frozen=True)
class Trend:
    """Means of the return: in the first rows, the best window and the last window."""

    name: str
    first: float
    best: float
    last: float
    best_at: int
    noise: float  # the standard deviation of a row about its neighbours
    window: int

    @classmethod
    def of(cls, history: History, key: str) -> "Trend | None":
        """None before there are rows enough."""
        has_it = ~np.isnan(history[key])
        if key == "episode_return":  # the first to end are the short ones, and no fair sample
            has_it &= ~(history["episodes"] < history.copies)
        if len(values := history[key][has_it]) < LEAST_ROWS:
            return None
        window = max(min(USUAL_WINDOW, len(values) // 2), len(values) // 10)
        sums = np.concatenate([[0], np.cumsum(values)])
        means = (sums[window:] - sums[:-window]) / window
        best = int(means.argmax())
        # The reward per step follows the phase of the episodes, so it needs a longer start.
        first_rows = FIRST_ROWS if key == training_measure_for([history]) else window
        return cls(
            "return" if key == "episode_return" else "reward per step",
            float(values[:first_rows].mean()),
            float(means[best]),
            float(means[-1]),
            int(history["steps"][has_it][best + window - 1]),
            math.sqrt(np.mean(np.diff(values) ** 2) / 2),
            window,
        )

    @property
    def has_risen(self) -> bool:
        return self.best - self.first > self._margin(FIRST_ROWS)

    @property
    def has_collapsed(self) -> bool:
        """It has lost most of what it had gained; or, if it gained little, much of what it had."""
        at_stake = max(LOST_SHARE * (self.best - self.first), abs(self.best) / 4)
        return self.best - self.last > max(at_stake, 2 * self._margin(self.window))

    def _margin(self, other_rows: int) -> float:
        rounding = 1e-6 * abs(self.best)
        return SIGMAS * self.noise * math.sqrt(1 / self.window + 1 / other_rows) + rounding
