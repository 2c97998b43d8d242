"""The surrogate objective and the KL constraint of one batch."""

import numpy as np

from surestep.data.batch import Batch
from surestep.maths.arrays import Array, on_host
from surestep.nets.network import Inputs
from surestep.nets.policy import Policy


class PolicySurrogate:
    """L = mean(pi(a|s) / behaviour(a|s) * advantage), around the policy as it is now.

    With an `entropy_bonus`, that times the mean entropy is added.
    """

    def __init__(
        self,
        policy: Policy,
        inputs: Inputs,
        batch: Batch,
        advantages: np.ndarray,
        fisher_rows: np.ndarray | None = None,
        entropy_bonus: float = 0.0,
    ) -> None:
        self._entropy_bonus = entropy_bonus
        self._network, self._distribution, self._inputs = (
            policy.network,
            policy.distribution,
            inputs,
        )
        self._linear = self._network.linearize(inputs)
        self._sampled = self._linear
        if fisher_rows is not None:
            self._sampled = self._network.linearize(inputs[fisher_rows])
        self._metric = self._distribution.fisher(self._sampled.outputs)

        # The search compares small differences of large sums, so it measures in float64.
        self._old, self._actions, behaviour, self._advantages = map(
            on_host, (self._linear.outputs, batch.actions, batch.behaviour, advantages)
        )
        self._behaviour_log_prob = self._distribution.log_prob(behaviour, self._actions)
        self.ratios = self._ratios(self._old)

    def gradient(self) -> Array:
        return self._linear.vjp(self._network.array(self._gradient_at_outputs()))

    def half_gradients(self) -> list[Array]:
        """The parts of the gradient that come from the batch's first and second half."""
        whole = self._gradient_at_outputs()
        first = whole * (np.arange(len(whole)) < len(whole) // 2)[:, None]
        return [self._linear.vjp(self._network.array(each)) for each in (first, whole - first)]

    def fisher_product(self, vector: Array) -> Array:
        """F v = J' M J v / rows, with M the distribution's own Fisher matrix."""
        tangent = self._sampled.jvp(vector)
        return self._sampled.vjp(self._metric(tangent)) / len(tangent)

    def measure(self, parameters: Array) -> tuple[float, float]:
        new = on_host(self._network.forward(self._inputs, parameters))
        improvement = ((self._ratios(new) - self.ratios) * self._advantages).mean()
        if self._entropy_bonus:
            improvement += self._entropy_bonus * (
                self._distribution.entropy(new).mean() - self.entropy()
            )
        return float(improvement), float(self._distribution.kl(self._old, new).mean())

    def entropy(self) -> float:
        return float(self._distribution.entropy(self._old).mean())

    def _gradient_at_outputs(self) -> np.ndarray:
        weights = self.ratios * self._advantages / len(self.ratios)
        gradient = weights[:, None] * self._distribution.score(self._old, self._actions)
        if self._entropy_bonus:
            gradient += (
                self._entropy_bonus / len(weights) * self._distribution.entropy_gradient(self._old)
            )
        return gradient

    def _ratios(self, outputs: np.ndarray) -> np.ndarray:
        log_prob = self._distribution.log_prob(outputs, self._actions)
        return np.exp(log_prob - self._behaviour_log_prob)
