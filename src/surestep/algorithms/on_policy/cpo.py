"""The setting `limits` in TRPO: Constrained Policy Optimization (Achiam et al. 2017).

A cost's surrogate is mean((ratio(w) - ratio(w_old)) * A_cost), which estimates how the cost of a
step changes. So its excess is that of an episode, divided by an episode's length.
`maths/constrained.py` has the step.
"""

from typing import Any, Protocol

import numpy as np

from surestep.algorithms.on_policy.cost_critics import CostCritics
from surestep.maths.arrays import Array
from surestep.maths.constrained import ConstrainedStep, constrained_step
from surestep.maths.trust_region import Surrogate, TrustRegion
from surestep.nets.network import StateDict

# Far above a limit, a step lowers the cost by this share of what it could, and also seeks reward.
# If the excess lasts, the share grows to the whole step.
EFFORT = 0.7
# The margin is this gain times the relative excess, and an integral of it at this rate an update.
MARGIN_GAIN, MARGIN_RATE = 1.5, 0.12
# In this last share of a run, a gap is closed over at least this many updates. A step that closed
# all of it would leave the final policy off its limit by the whole noise of one batch's estimate.
FINAL_SHARE, FINAL_SPAN = 0.1, 4


class WeightedSurrogate(Surrogate, Protocol):
    """A policy's surrogate that can also weigh its importance ratios by other advantages."""

    def gradient_of(self, advantages: np.ndarray) -> Array: ...

    def gain_of(self, advantages: np.ndarray, parameters: Array) -> float: ...


class CPO:
    """Takes constrained steps.

    A step is fitted to the noise of its own batch, so its costs fall by less than it predicts. It
    therefore asks for a margin, which grows with the excess and for as long as there is one.
    """

    def __init__(self, critics: CostCritics) -> None:
        self._critics, self._margins = critics, np.zeros_like(critics.episodes.limits)
        self._has_kept = self._margins > 0

    def step(
        self,
        surrogate: WeightedSurrogate,
        advantages: list[np.ndarray],
        weights: Array,
        region: TrustRegion,
        progress: float,
    ) -> ConstrainedStep:
        """Return the step, given each cost's centred advantages in its critic's unit.

        `progress` is the share of the run that is done.
        """
        episodes = self._critics.episodes
        excess = episodes.estimate - episodes.limits
        size = np.maximum(abs(episodes.limits), abs(episodes.estimate))
        relative = excess / np.where(size, size, 1)
        self._has_kept |= relative <= 0.1  # the first way to the limit counts for less
        # The integral takes the excess unbent, so that its noise averages out.
        unbent = excess / np.maximum(abs(episodes.limits), np.where(size, size, 1) / 4)
        rate = MARGIN_RATE / episodes.span**0.5  # an estimate that lags would make it swing
        rates = rate * np.where(self._has_kept, 1, 0.1) * (episodes.limits != 0)
        self._margins = (self._margins + rates * unbent).clip(0, 1)
        effort = EFFORT + (1 - EFFORT) * self._margins
        margins = (self._margins + MARGIN_GAIN * relative).clip(min=0)
        # The estimate lags, so its gap is closed over as many updates as it spans.
        span = max(episodes.span, FINAL_SPAN) if progress > 1 - FINAL_SHARE else episodes.span
        per_step = excess / span / episodes.length / self._critics.units
        # Where a limit of 0 is met exactly, there is no room to move, and nothing to go by.
        kept = np.flatnonzero(per_step)
        problem = _WithCosts(surrogate, [advantages[cost] for cost in kept])
        options: dict[str, Any] = {"margins": margins[kept], "efforts": effort[kept]}
        return constrained_step(problem, weights, region, per_step[kept].tolist(), **options)

    def state_dict(self) -> StateDict:
        return {"margins": self._margins.copy(), "has_kept": self._has_kept.copy()}

    def load_state_dict(self, state: StateDict) -> None:
        self._margins, self._has_kept = state["margins"].copy(), state["has_kept"].copy()


class _WithCosts:
    """A policy's surrogate as a `ConstrainedSurrogate`."""

    def __init__(self, surrogate: WeightedSurrogate, advantages: list[np.ndarray]) -> None:
        self._surrogate, self._advantages = surrogate, advantages
        self.gradient, self.measure = surrogate.gradient, surrogate.measure
        self.fisher_product = surrogate.fisher_product

    def cost_gradients(self) -> list[Array]:
        return list(map(self._surrogate.gradient_of, self._advantages))

    def measure_costs(self, parameters: Array) -> list[float]:
        return [self._surrogate.gain_of(each, parameters) for each in self._advantages]
