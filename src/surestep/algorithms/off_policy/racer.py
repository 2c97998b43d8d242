"""V-RACER and RACER (Novati and Koumoutsakos 2019, arXiv 1807.05827).

With d = Q - V(s), e = d - Adv(a), w = min(c_max, ratio), and sg for stop-gradient, the loss is
-sg(w d) log pi(a) - sg(min(1, ratio) e) V(s) - sg(w e) Adv(a).
"""

from typing import Any

import numpy as np

from surestep.algorithms.off_policy.base import Assessment, Gradients, Networks
from surestep.algorithms.off_policy.heads import HeadsLearner
from surestep.data.replay_buffer import Steps
from surestep.errors import InputError
from surestep.maths.advantages import bump_advantage, stretched_value
from surestep.maths.arrays import Array, namespace
from surestep.maths.distributions import Gaussian
from surestep.spaces.actions import ActionCodec


class VRacerLearner(HeadsLearner):
    """Continuous actions have no advantage. Choices have y[a] - sum(pi y), as in RACER."""

    def first_heads(self, actions: ActionCodec) -> np.ndarray:
        return np.zeros(1 + actions.options)

    def assess(self, steps: Steps) -> Assessment:
        heads, parameters, pull_back = self.linearize(steps)
        drift = self.drift(parameters, steps)
        values, value_slopes = stretched_value(heads[:, 0])
        advantages, advantage_slopes = self.advantages(heads[:, 1:], parameters, drift.score, steps)

        def gradients(targets: Array) -> Gradients:
            weights, gains = drift.ratios.clip(0, self.rules.c_max), targets - values
            errors = self.rules.beta * self.near_only(advantages - gains, drift)
            in_heads = [(drift.ratios.clip(0, 1) * errors * value_slopes)[:, None]]
            in_heads += [(weights * errors)[:, None] * slopes for slopes in advantage_slopes]
            in_policy = self.near_only(-weights * gains, drift)[:, None] * drift.score
            return pull_back(in_heads, self.with_penalty(in_policy, drift))

        return Assessment(values, advantages, drift, gradients)

    def advantages(
        self, heads: Array, parameters: Array, score: Array, steps: Steps
    ) -> tuple[Array, list[Array]]:
        """And their gradient in the heads, in blocks of columns."""
        options = self.policy.actions.options
        if not options:
            return namespace(score).zeros_like(score[:, 0]), []
        chosen = score[:, :options]  # one-hot minus pi
        return (chosen * heads[:, :options]).sum(1), [chosen]

    def state_values(self, networks: Networks, observations: np.ndarray, states: Any) -> Array:
        return stretched_value(super().state_values(networks, observations, states))[0]


class RacerLearner(VRacerLearner):
    def first_heads(self, actions: ActionCodec) -> np.ndarray:
        if not actions.continuous_size:
            return super().first_heads(actions)
        if type(actions.continuous) is not Gaussian:
            raise InputError(
                "racer's advantage needs a Gaussian over Box actions, clipped or squashed. "
                "vracer takes any distribution."
            )
        return np.r_[super().first_heads(actions), -1, np.ones(2 * actions.continuous_size)]

    def advantages(
        self, heads: Array, parameters: Array, score: Array, steps: Steps
    ) -> tuple[Array, list[Array]]:
        of_choices, slopes = super().advantages(heads, parameters, score, steps)
        options, size = self.policy.actions.options, self.policy.actions.continuous_size
        if not size:
            return of_choices, slopes
        means, log_stds = Gaussian(size).split(parameters[:, options:])
        deviations = self.array(steps.actions)[:, -size:] - means
        variances = namespace(means).exp(2 * log_stds)
        of_boxes, box_slopes = bump_advantage(heads[:, options:], deviations, variances)
        return of_choices + of_boxes, [*slopes, box_slopes]
