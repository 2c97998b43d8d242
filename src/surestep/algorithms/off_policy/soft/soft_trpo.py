"""Soft TRPO's policy step: TRPO's trust region, on the objective of a soft actor-critic.

Every `policy_delay` gradient steps of the critic, it solves on a sample of replayed states:

    maximise    J(w) = mean(Q(s, a_w(s, noise)) + temperature * entropy(pi_w(.|s)))
    subject to  mean(KL(pi_old(.|s) || pi_w(.|s))) <= max_kl

The noise is held, so the line search measures the very function that the gradient came from. The
KL is that of the Gaussians, since tanh does not change it.
"""

import math

import numpy as np

from surestep.algorithms.learner import Metrics, Stateful, linear_schedule
from surestep.algorithms.off_policy.networks import LearnerNetworks
from surestep.algorithms.off_policy.soft.objective import LinearizedObjective
from surestep.maths.arrays import Array, on_host
from surestep.maths.fisher import LinearizedPolicy, fisher_product
from surestep.maths.trust_region import TrustRegion, trust_region_step
from surestep.nets.network import StateDict
from surestep.settings.soft import SoftTRPO

FISHER_SHARE = 0.25  # of the sample's states, which estimate the Fisher matrix


class TrustRegionUpdate:
    """Takes the policy's steps, and keeps their figures for the next metrics row."""

    _steps: float
    _accepted: float
    _backtracks: float
    _kl: float
    _max_kl: float

    def __init__(self, settings: SoftTRPO, networks: LearnerNetworks) -> None:
        self._settings, self._networks = settings, networks
        self.batch_size = settings.policy_batch_size
        networks.policy.check_derivatives(needs_second=True)
        self._clear_metrics()

    def step(self, parts: list[LinearizedObjective], progress: float) -> None:
        """Take one trust-region step. `progress` is the share of the run that is done."""
        settings, network = self._settings, self._networks.policy.network
        assert settings.max_kl is not None  # the agent has resolved it
        max_kl = linear_schedule(settings.max_kl, settings.final_kl_fraction, progress)
        region = TrustRegion(max_kl, settings.damping, settings.cg_iterations)

        surrogate = SoftSurrogate(self._networks, parts, max_kl)
        step = trust_region_step(surrogate, network.get_weights(), region)
        network.set_weights(step.parameters)

        self._steps, self._accepted = self._steps + 1, self._accepted + step.accepted
        self._backtracks += step.backtracks
        self._kl, self._max_kl = max(self._kl, step.kl), max(self._max_kl, max_kl)

    def report(self) -> Metrics:
        """Return the largest KL and limit, and the search's mean figures, since the last call."""
        count = max(self._steps, 1)
        metrics: Metrics = {"kl": self._kl, "max_kl": self._max_kl}
        metrics |= {"accepted": self._accepted / count, "backtracks": self._backtracks / count}
        metrics = metrics if self._steps else dict.fromkeys(metrics)
        self._clear_metrics()
        return metrics

    def stateful_modules(self) -> dict[str, Stateful]:
        return {"policy_steps": self}

    def state_dict(self) -> StateDict:
        figures = self._steps, self._accepted, self._backtracks, self._kl, self._max_kl
        return {"figures": np.array(figures)}

    def load_state_dict(self, state: StateDict) -> None:
        figures = state["figures"].tolist()
        self._steps, self._accepted, self._backtracks, self._kl, self._max_kl = figures

    def _clear_metrics(self) -> None:
        self._steps = self._accepted = self._backtracks = self._kl = self._max_kl = 0.0


class SoftSurrogate:
    """The objective and the constraint of one step, on a sample in parts that two cores share."""

    def __init__(
        self, networks: LearnerNetworks, parts: list[LinearizedObjective], max_kl: float
    ) -> None:
        self._networks, self._parts, self._max_kl = networks, parts, max_kl
        self._policy, self._count = networks.policy, sum(len(part.inputs) for part in parts)
        # The states were drawn independently, so the first ones are a fair sample.
        inputs = parts[0].inputs[: math.ceil(FISHER_SHARE * self._count)]
        sampled = self._policy.network.linearize(inputs)
        self.fisher_product = fisher_product(LinearizedPolicy(sampled, self._policy.distribution))

    def gradient(self) -> Array:
        def of_part(part: LinearizedObjective) -> tuple[float, Array]:
            values, slopes = part.objective.values_and_gradient()
            return on_host(values).sum(), part.policy_pass.vjp(slopes)

        values, gradients = zip(*self._networks.map(of_part, self._parts), strict=True)
        self._old_value = sum(values) / self._count
        return sum(gradients) / self._count

    def measure(self, parameters: Array) -> tuple[float, float]:
        """Return J(w) - J(w_old) and the mean KL(pi_old || pi_w), at other weights w."""

        def moved(part: LinearizedObjective) -> tuple[Array, float]:
            new = self._policy.network.forward(part.inputs, parameters)
            old = on_host(part.objective.parameters)
            return new, self._policy.distribution.kl(old, on_host(new)).sum()

        outputs, kls = zip(*self._networks.map(moved, self._parts), strict=True)
        kl = float(sum(kls)) / self._count
        if kl > self._max_kl:  # the step is rejected anyway, so the critics are spared
            return 0.0, kl
        pairs = list(zip(self._parts, outputs, strict=True))
        values = self._networks.map(lambda x: on_host(x[0].objective.values(x[1])).sum(), pairs)
        return float(sum(values) / self._count - self._old_value), kl
