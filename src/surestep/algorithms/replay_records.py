"""The small things that a replay learner keeps: its unit of reward, and its next metrics."""

import math

import numpy as np

from surestep.algorithms.learner import Metrics
from surestep.maths.refer import ReFER
from surestep.nets.network import State

OUTGROWN = 10


def _mean_square(rewards: np.ndarray) -> float:
    return float(np.square(rewards, dtype=np.float64).mean())


class RewardUnit:
    """The rewards' root mean square. Subtracting a mean would change when to end an episode."""

    def __init__(self, enabled: bool) -> None:
        self._enabled, self._mean_square = enabled, 0.0

    @property
    def is_set(self) -> bool:
        return self._mean_square > 0

    @property
    def unit(self) -> float:
        return math.sqrt(self._mean_square) if self._enabled and self.is_set else 1.0

    def update(self, rewards: np.ndarray, share: float) -> None:
        """Rewards that are all 0 say nothing of their scale."""
        found = _mean_square(rewards) or self._mean_square or 1.0
        self._mean_square += share * (found - self._mean_square)

    def is_outgrown_by(self, rewards: np.ndarray) -> bool:
        return _mean_square(rewards) > OUTGROWN**2 * self._mean_square

    def state(self) -> State:
        return {"mean_square": np.array(self._mean_square)}

    def load_state(self, state: State) -> None:
        self._mean_square = float(state["mean_square"])


class Gauges:
    """The state of the rules, and what the samples since the last report showed."""

    _least: float
    _most: float

    def __init__(self, rules: ReFER) -> None:
        self._rules = rules
        self._start_anew()

    def note(self, ratios: np.ndarray, kl: np.ndarray) -> None:
        self._samples += len(ratios)
        self._kl += float(kl.sum(dtype=np.float64))
        self._least = min(self._least, float(ratios.min()))
        self._most = max(self._most, float(ratios.max()))

    def report(self, far_fraction: float) -> Metrics:
        rules, samples = self._rules, self._samples
        metrics = {
            "gradient_steps": rules.steps,
            "beta": rules.beta,
            "far_fraction": far_fraction,
            "c_max": rules.c_max if rules.ratio_clip else None,
            "kl": self._kl / samples if samples else None,
            "ratio_min": self._least if samples else None,
            "ratio_max": self._most if samples else None,
        }
        self._start_anew()
        return metrics

    def state(self) -> State:
        counts = self._rules.steps, self.reported_at, self._samples
        figures = self._rules.beta, self._kl, self._least, self._most
        return {"counts": np.array(counts, np.int64), "figures": np.array(figures)}

    def load_state(self, state: State) -> None:
        self._rules.steps, self.reported_at, self._samples = state["counts"].tolist()
        self._rules.beta, self._kl, self._least, self._most = state["figures"].tolist()

    def _start_anew(self) -> None:
        self.reported_at, self._samples = self._rules.steps, 0
        self._kl, self._least, self._most = 0.0, math.inf, 0.0
