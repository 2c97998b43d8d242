"""Normalised Advantage Functions (Gu et al. 2016, arXiv 1603.00748) under ReF-ER.

Q = V - (a - m)' L L' (a - m) / 2. The loss is half its squared error, masked. Only the gradient
that reaches m is mixed with the KL's by beta.
"""

import math
from functools import cached_property

import numpy as np

from surestep.algorithms.off_policy.base import Assessment, Gradients
from surestep.algorithms.off_policy.deterministic import DeterministicLearner
from surestep.algorithms.off_policy.heads import HeadsLearner
from surestep.data.replay_buffer import Steps
from surestep.maths.advantages import quadratic_advantage
from surestep.maths.arrays import Array, namespace
from surestep.spaces.actions import ActionCodec


class NAFLearner(DeterministicLearner, HeadsLearner):
    def first_heads(self, actions: ActionCodec) -> np.ndarray:
        """V is 0, and L the identity."""
        size = actions.continuous_size
        return np.r_[0, np.full(size, math.log(math.e - 1)), np.zeros(size * (size - 1) // 2)]

    def assess(self, steps: Steps) -> Assessment:
        heads, parameters, pull_back = self.linearize(steps)
        drift, size = self.drift(parameters, steps), self.policy.actions.continuous_size
        values, deviations = heads[:, 0], self.array(steps.actions) - parameters[:, :size]
        advantages, in_factor, in_means = quadratic_advantage(
            heads[:, 1:], deviations, self._places
        )

        def gradients(targets: Array) -> Gradients:
            errors = self.near_only(values + advantages - targets, drift)[:, None]
            in_policy = namespace(errors).zeros_like(drift.kl_gradient)
            in_policy[:, :size] = errors * in_means
            return pull_back([errors, errors * in_factor], self.with_penalty(in_policy, drift))

        return Assessment(values, advantages, drift, gradients)

    @cached_property
    def _places(self) -> Array:
        size = self.policy.actions.continuous_size
        rows, columns = np.tril_indices(size, -1)
        return self.array(np.r_[np.arange(size) * (size + 1), rows * size + columns])
