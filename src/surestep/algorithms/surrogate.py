"""The surrogate objective and the KL constraint of one batch."""

import numpy as np

from surestep.maths.arrays import Array, on_host
from surestep.nets.inputs import Inputs
from surestep.nets.policy import Policy
from surestep.rollout.batch import Batch


class PolicySurrogate:
    """L = mean(pi(a|s) / behaviour(a|s) * advantage), around the policy as it is now."""

    def __init__(
        self,
        policy: Policy,
        inputs: Inputs,
        batch: Batch,
        advantages: np.ndarray,
        fisher_rows: np.ndarray | None = None,
    ) -> None:
        self._network, self._family, self._inputs = policy.network, policy.family, inputs
        self._linear = self._network.linearize(inputs)
        self._sampled = self._linear
        if fisher_rows is not None:
            self._sampled = self._network.linearize(inputs[fisher_rows])
        self._metric = self._family.fisher(self._sampled.outputs)

        # The search compares small differences of large sums, so it measures in float64.
        self._old, self._actions, behaviour, self._advantages = map(
            on_host, (self._linear.outputs, batch.actions, batch.behaviour, advantages)
        )
        self._behaviour_log_prob = self._family.log_prob(behaviour, self._actions)
        self.ratios = self._ratios(self._old)

    def gradient(self) -> Array:
        weights = self.ratios * self._advantages / len(self.ratios)
        at_outputs = weights[:, None] * self._family.score(self._old, self._actions)
        return self._linear.vjp(self._network.array(at_outputs))

    def fisher_product(self, vector: Array) -> Array:
        """F v = J' M J v / rows, with M the distribution's own Fisher matrix."""
        tangent = self._sampled.jvp(vector)
        return self._sampled.vjp(self._metric(tangent)) / len(tangent)

    def measure(self, parameters: Array) -> tuple[float, float]:
        new = on_host(self._network.forward(self._inputs, parameters))
        improvement = ((self._ratios(new) - self.ratios) * self._advantages).mean()
        return float(improvement), float(self._family.kl(self._old, new).mean())

    def entropy(self) -> float:
        return float(self._family.entropy(self._old).mean())

    def _ratios(self, outputs: np.ndarray) -> np.ndarray:
        log_prob = self._family.log_prob(outputs, self._actions)
        return np.exp(log_prob - self._behaviour_log_prob)
