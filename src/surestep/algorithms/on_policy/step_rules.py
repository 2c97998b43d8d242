"""The setting `step_rule`: how TRPO's batch size and KL limit move from one update to the next."""

import math
import statistics
from collections.abc import Callable

import numpy as np

from surestep.data.batch import Batch
from surestep.maths.arrays import Array
from surestep.nets.network import StateDict
from surestep.settings.on_policy import NPG, TRPO

# Returns the parts of the policy gradient that come from the two halves of the batch.
HalfGradients = Callable[[], list[Array]]


class StepRule:
    """Keeps the batch size and the KL limit fixed, so that the limit follows its schedule."""

    follows_schedule = True

    def __init__(self, settings: TRPO | NPG) -> None:
        assert settings.max_kl is not None  # the agent has resolved it
        self.settings = settings
        self.batch_size, self.max_kl = settings.batch_size, settings.max_kl

    def observe(self, batch: Batch, half_gradients: HalfGradients) -> dict[str, float]:
        """Set the next update's batch size and KL limit, and return any metrics of the rule's."""
        return {}

    def state_dict(self) -> StateDict:
        return {"batch_size": np.array(self.batch_size), "max_kl": np.array(self.max_kl)}

    def load_state_dict(self, state: StateDict) -> None:
        self.batch_size, self.max_kl = int(state["batch_size"]), float(state["max_kl"])


class ReturnRule(StepRule):
    """The rule of Frans and Hafner's parallel-trpo, which compares windows of ten updates.

    While returns rise, the batch shrinks and the KL limit grows. Otherwise they go the other way.
    """

    follows_schedule = False
    WINDOW = 10
    SMALL_BATCH, SMALL_KL, LARGE_KL = 1200, 0.001, 0.01
    margin, large_batch = 0.0, 20_000

    def __init__(self, settings: TRPO | NPG) -> None:
        super().__init__(settings)
        self.updates, self.last_sum = 0, -math.inf
        self.returns: list[float] = []

    def observe(self, batch: Batch, half_gradients: HalfGradients) -> dict[str, float]:
        self.updates += 1
        if len(batch.episode_returns):
            self.returns.append(float(batch.episode_returns.mean()))
        if self.updates % self.WINDOW == 0 and self.returns:
            # Scaled to a whole window, since a batch here need not end any episode.
            total = sum(self.returns) * (self.WINDOW / len(self.returns))
            is_first = self.last_sum == -math.inf
            self._adapt(is_first or total >= self.last_sum + self.margin * abs(self.last_sum))
            self.last_sum, self.returns = total, []
        return {}

    def state_dict(self) -> StateDict:
        own = {"updates": self.updates, "last_sum": self.last_sum, "returns": self.returns}
        return super().state_dict() | {key: np.array(value) for key, value in own.items()}

    def load_state_dict(self, state: StateDict) -> None:
        super().load_state_dict(state)
        self.updates, self.last_sum = int(state["updates"]), float(state["last_sum"])
        self.returns = state["returns"].tolist()

    def _adapt(self, is_better: bool) -> None:
        """Move the batch size and the KL limit by one increment each, within their bounds."""
        steps, kl = self.settings.batch_increment or 0, self.settings.kl_increment or 0.0
        if is_better:
            steps = -steps if self.batch_size > self.SMALL_BATCH else 0
            kl = kl if self.max_kl < self.LARGE_KL else 0.0
        else:
            steps = steps if self.batch_size < self.large_batch else 0
            kl = -kl if self.max_kl > self.SMALL_KL else 0.0
        if self.batch_size + steps > 0:
            self.batch_size += steps
        # Rounded, or sums of increments would land a hair past a bound and take a further one.
        if (max_kl := round(self.max_kl + kl, 15)) > 0:
            self.max_kl = max_kl


class MarginRule(ReturnRule):
    """The same rule, for which returns rise only if they gain 5%."""

    margin, large_batch = 0.05, 10_000


class NoiseRule(StepRule):
    """Adapts the batch size so that a fixed share of the squared gradient is signal.

    The gradients a and b of two half-batches have independent noise, so a.b estimates the squared
    length of the true gradient without bias (as in McCandlish et al. 2018, arXiv 1812.06162).
    """

    TARGET_SHARE, SMOOTHING, GROWTH = 0.3, 0.1, 1.05
    SMALLEST, LARGEST = 0.25, 8.0  # as multiples of batch_size

    def __init__(self, settings: TRPO | NPG) -> None:
        super().__init__(settings)
        self.share, self.multiple = self.TARGET_SHARE, 1.0

    def observe(self, batch: Batch, half_gradients: HalfGradients) -> dict[str, float]:
        first, second = half_gradients()
        squared_length = float((first + second) @ (first + second))
        if 0 < squared_length < math.inf:
            share = max(4 * float(first @ second) / squared_length, -1.0)
            self.share += self.SMOOTHING * (share - self.share)
            change = self.GROWTH if self.share < self.TARGET_SHARE else 1 / self.GROWTH
            self.multiple = statistics.median([self.SMALLEST, self.multiple * change, self.LARGEST])
            assert self.settings.max_kl is not None
            self.batch_size = max(1, round(self.settings.batch_size * self.multiple))
            self.max_kl = self.settings.max_kl * self.multiple
        return {"signal_share": self.share}

    def state_dict(self) -> StateDict:
        return super().state_dict() | {
            "share": np.array(self.share),
            "multiple": np.array(self.multiple),
        }

    def load_state_dict(self, state: StateDict) -> None:
        super().load_state_dict(state)
        self.share, self.multiple = float(state["share"]), float(state["multiple"])


STEP_RULES: dict[str | None, type[StepRule]] = {
    "none": StepRule,
    "adaptive": ReturnRule,
    "adaptive_margin": MarginRule,
    "noise": NoiseRule,
}
