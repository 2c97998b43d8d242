"""Normalised Advantage Functions (Gu et al. 2016, arXiv 1603.00748) under ReF-ER.

One network gives V(s), a best action m(s), and a lower triangular matrix L(s):

    Q(s, a) = V(s) - (a - m)' L L' (a - m) / 2
    loss = (Q(s, a) - y)^2 / 2,   where y = r + gamma V'(s') by the target network

ReF-ER drops the loss of a far step. It mixes with the KL only the gradient that reaches m.
"""

import math
from typing import Any

import numpy as np

from surestep.algorithms.off_policy.learner import OffPolicyLearner
from surestep.algorithms.off_policy.networks import (
    Gradients,
    Networks,
    ValueHeads,
    ornstein_uhlenbeck,
)
from surestep.algorithms.off_policy.refer import Estimates, ReFERReplay
from surestep.data.replay_buffer import ReplaySample
from surestep.maths.arrays import Array, namespace, softplus
from surestep.nets.factory import NetworkFactory
from surestep.settings.off_policy import NAF
from surestep.spaces import Spaces
from surestep.spaces.actions import ActionCodec


class NAFLearner(OffPolicyLearner):
    """NAF. The heads are V, the diagonal of L before softplus, and the entries below it."""

    networks: ValueHeads

    def __init__(self, settings: NAF, spaces: Spaces, factory: NetworkFactory) -> None:
        spaces.require_continuous_actions(settings.name)
        exploration = ornstein_uhlenbeck(settings.noise_decay)
        networks = ValueHeads(settings, spaces, factory, _initial_heads, exploration)
        self.refer = ReFERReplay(self, settings, stores_targets=settings.returns != "one_step")
        super().__init__(settings, spaces, factory, networks, self.refer, settings.target_delay)
        self._size = size = spaces.actions.continuous_size
        rows, columns = np.tril_indices(size, -1)
        self._places = self.array(np.r_[np.arange(size) * (size + 1), rows * size + columns])

    def loss(self, sample: ReplaySample, targets: Array) -> Array:
        """Return the loss of a minibatch whose targets y are `targets`, [batch]."""
        heads, parameters = self.networks.forward(sample)
        _, ratios, kl = self.refer.loss_terms(parameters, sample)
        rules, actions, best = (
            self.refer.rules,
            self.array(sample.actions),
            parameters[:, : self._size],
        )

        def td_loss(heads: Array, best: Array) -> Array:
            q = heads[:, 0] + quadratic_advantage(heads[:, 1:], actions - best, self._places)[0]
            return (q - targets) ** 2 / 2

        actor_loss, critic_loss = td_loss(heads.detach(), best), td_loss(heads, best.detach())
        return rules.loss(actor_loss, kl, ratios) + (rules.near(ratios) * critic_loss).mean()

    def gradients(self, sample: ReplaySample, targets: Array) -> tuple[Gradients, Estimates]:
        """Return the gradient of `loss`, written out by hand, and the sample's estimates."""
        heads, parameters, backward = self.networks.linearize(sample)
        estimates, in_factor, in_best = self._evaluate(heads, parameters, sample)
        rules, (values, advantages, importance) = self.refer.rules, estimates

        errors = rules.drop_far(values + advantages - targets, importance.near)[:, None]
        in_policy = namespace(errors).zeros_like(importance.kl_gradient)
        in_policy[:, : self._size] = errors * in_best
        in_policy = rules.add_penalty(in_policy, importance.kl_gradient)
        return backward([errors, errors * in_factor], in_policy), estimates

    def estimates(self, sample: ReplaySample) -> Estimates:
        heads, parameters, _ = self.networks.linearize(sample)
        return self._evaluate(heads, parameters, sample)[0]

    def state_values(self, networks: Networks, observations: np.ndarray, states: Any) -> Array:
        return self.networks.value_head(networks, observations, states)

    def _evaluate(
        self, heads: Array, parameters: Array, sample: ReplaySample
    ) -> tuple[Estimates, Array, Array]:
        """Return V, A and rho, and the gradients of A in the heads of L and in m."""
        deviations = self.array(sample.actions) - parameters[:, : self._size]
        advantages, in_factor, in_best = quadratic_advantage(heads[:, 1:], deviations, self._places)
        importance = self.refer.importance(parameters, sample)
        return Estimates(heads[:, 0], advantages, importance), in_factor, in_best


def quadratic_advantage(
    outputs: Array, deviations: Array, places: Array
) -> tuple[Array, Array, Array]:
    """Return A = -(a - m)' L L' (a - m) / 2 [batch], and its gradients in `outputs` and in m.

    Args:
        outputs: [batch, size (size + 1) / 2]: the diagonal of L before softplus, then the rest.
        deviations: [batch, size], a - m.
        places: The index of each of the outputs in the flattened L.
    """
    xp, (batch, size) = namespace(outputs), deviations.shape
    diagonal, slopes = softplus(outputs[:, :size])
    factor = xp.zeros((batch, size * size), dtype=outputs.dtype, device=outputs.device)
    factor[:, places] = xp.hstack([diagonal, outputs[:, size:]])
    factor = factor.reshape(batch, size, size)
    projected = xp.einsum("bi,bij->bj", deviations, factor)
    in_outputs = -deviations[:, places // size] * projected[:, places % size]
    in_outputs[:, :size] *= slopes
    return -0.5 * (projected**2).sum(1), in_outputs, xp.einsum("bij,bj->bi", factor, projected)


def _initial_heads(actions: ActionCodec) -> np.ndarray:
    """Return the outputs for which V is 0 and L is the identity."""
    size = actions.continuous_size
    return np.r_[0, np.full(size, math.log(math.e - 1)), np.zeros(size * (size - 1) // 2)]
