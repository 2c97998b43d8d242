"""Means and variances: of a stream of rows, of advantages, and of a critic's errors."""

from dataclasses import dataclass

import numpy as np

from surestep.maths.arrays import Array, namespace, on_host, precise_beside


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

    def including(self, rows: Array, share: float | None = None) -> "RunningMeanStd":
        """Return the statistics with more rows merged in (Chan, Golub and LeVeque 1979).

        With w for the new rows' share of the weight, and d for their mean less the old mean:

            mean' = mean + w d
            variance' = (1 - w) (variance + w d^2) + w var(rows)

        The rows weigh by their number, unless `share` gives w.
        """
        rows, xp = precise_beside(rows, rows), namespace(rows)
        mean, variance = on_host(rows.mean(0)), on_host(xp.var(rows, 0, correction=0))
        count, share = self.count + len(rows), self.share_of(len(rows), share)
        shift = mean - self.mean
        variance = (1 - share) * (self.variance + share * shift**2) + share * variance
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


def standardized(advantages: Array) -> Array:
    """Return (A - mean(A)) / std(A), or zeros if the advantages differ by rounding alone."""
    xp = namespace(advantages)
    mean, std = advantages.mean(), xp.std(advantages, correction=0)
    if std <= 1e-5 * abs(mean):  # a float32 critic gives equal rows unequal last bits
        return xp.zeros_like(advantages)
    return (advantages - mean) / std


def explained_variance(values: Array, targets: Array) -> float | None:
    """Return 1 - var(targets - values) / var(targets), or None if the targets do not vary."""
    variance = targets.var()
    return float(1 - (targets - values).var() / variance) if variance > 0 else None
