"""Means and variances: of a stream of rows, of advantages, and of a critic's errors."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class RunningMeanStd:
    """The mean and the variance of all rows so far, for each column."""

    count: float
    mean: np.ndarray
    variance: np.ndarray

    @classmethod
    def empty(cls, *shape: int) -> "RunningMeanStd":
        """Return the statistics of no rows, which leave values as they are."""
        return cls(0.0, np.zeros(shape), np.ones(shape))

    def including(self, rows: np.ndarray, share: float | None = None) -> "RunningMeanStd":
        """Return the statistics with more rows merged in (Chan, Golub and LeVeque 1979).

        With w for the new rows' share of the weight, and d for their mean less the old mean:

            mean' = mean + w d
            variance' = (1 - w) (variance + w d^2) + w var(rows)

        The rows weigh by their number, unless `share` gives w.
        """
        rows = rows.astype(np.float64)
        count, share = self.count + len(rows), self.share_of(len(rows), share)
        shift = rows.mean(axis=0) - self.mean
        variance = (1 - share) * (self.variance + share * shift**2) + share * rows.var(axis=0)
        return RunningMeanStd(count, self.mean + share * shift, variance)

    def share_of(self, rows: int, share: float | None = None) -> float:
        """Return the weight that `including` gives to that many new rows."""
        return rows / (self.count + rows) if share is None else share

    def state_dict(self) -> dict[str, np.ndarray]:
        values = {"count": self.count, "mean": self.mean, "variance": self.variance}
        return {key: np.asarray(value) for key, value in values.items()}

    @classmethod
    def from_state_dict(cls, state: dict[str, np.ndarray]) -> "RunningMeanStd":
        if state["count"] < 0 or (state["variance"] < 0).any():
            raise ValueError("a count or a variance is negative")
        return cls(float(state["count"]), state["mean"], state["variance"])


def standardized(advantages: np.ndarray) -> np.ndarray:
    """Return (A - mean(A)) / std(A), or zeros if the advantages differ by rounding alone."""
    mean, std = advantages.mean(), advantages.std()
    if std <= 1e-5 * abs(mean):  # a float32 critic gives equal rows unequal last bits
        return np.zeros_like(advantages)
    return (advantages - mean) / std


def explained_variance(values: np.ndarray, targets: np.ndarray) -> float | None:
    """Return 1 - var(targets - values) / var(targets), or None if the targets do not vary."""
    variance = targets.var()
    return float(1 - (targets - values).var() / variance) if variance > 0 else None
