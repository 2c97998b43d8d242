"""The mean and variance of everything seen so far."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class RunningMeanStd:
    count: float
    mean: np.ndarray
    variance: np.ndarray

    @classmethod
    def empty(cls, *shape: int) -> "RunningMeanStd":
        return cls(0.0, np.zeros(shape), np.ones(shape))

    def including(self, rows: np.ndarray, share: float | None = None) -> "RunningMeanStd":
        """Merge in more rows, by the pairwise formula of Chan, Golub and LeVeque.

        They weigh by their number, or by `share`.
        """
        rows = rows.astype(np.float64)
        count, share = self.count + len(rows), self.share_of(len(rows), share)
        shift = rows.mean(axis=0) - self.mean
        variance = (1 - share) * (self.variance + share * shift**2) + share * rows.var(axis=0)
        return RunningMeanStd(count, self.mean + share * shift, variance)

    def share_of(self, rows: int, share: float | None = None) -> float:
        return rows / (self.count + rows) if share is None else share

    def state_dict(self) -> dict[str, np.ndarray]:
        values = {"count": self.count, "mean": self.mean, "variance": self.variance}
        return {key: np.asarray(value) for key, value in values.items()}

    @classmethod
    def from_state_dict(cls, state: dict[str, np.ndarray]) -> "RunningMeanStd":
        if state["count"] < 0 or (state["variance"] < 0).any():
            raise ValueError("a count or a variance is negative")
        return cls(float(state["count"]), state["mean"], state["variance"])
