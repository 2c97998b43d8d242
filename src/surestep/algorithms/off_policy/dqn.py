"""Deep Q-learning (Mnih et al. 2015), as smarties has it.

The network gives Q(s, a) for each option, in scaled rewards, and the policy is their softmax. So it
explores where it cannot yet tell the options apart. With y for a step's target, the loss is

    mean((Q(s, a) - y)^2 / 2)

y is the Retrace target, or with one_step returns r + gamma * sum(pi(a'|s') Q_target(s', a')). With
a `ratio_clip` above 0, the loss is under the rules of ReF-ER.
"""

from typing import Any

import gymnasium as gym
import numpy as np

from surestep.algorithms.off_policy.learner import OffPolicyLearner
from surestep.algorithms.off_policy.networks import Gradients, LearnerNetworks, Networks
from surestep.algorithms.off_policy.refer import Estimates, ReFERReplay
from surestep.data.replay_buffer import ReplaySample
from surestep.errors import InputError, brief
from surestep.maths.arrays import Array, namespace, on_host
from surestep.maths.distributions import log_softmax
from surestep.nets.factory import NetworkFactory
from surestep.settings.off_policy import DQN
from surestep.spaces import Spaces


class DQNLearner(OffPolicyLearner):
    """DQN, whose one network is both the critic and the policy."""

    def __init__(self, settings: DQN, spaces: Spaces, factory: NetworkFactory) -> None:
        if not isinstance(spaces.actions.space, gym.spaces.Discrete):
            raise InputError(
                f"dqn needs one Discrete action, and the action space is "
                f"{brief(spaces.actions.space, 200)}. acer and vracer take any."
            )
        if settings.critic_only:
            raise InputError("dqn's policy is its critic, so it takes no critic_only.")
        networks = LearnerNetworks(settings, spaces, factory)
        self.refer = ReFERReplay(self, settings, stores_targets=settings.returns != "one_step")
        super().__init__(settings, spaces, factory, networks, self.refer, settings.target_delay)

    def loss(self, sample: ReplaySample, targets: Array) -> Array:
        q = self.networks.outputs("policy", self.policy.inputs(sample))
        _, ratios, kl = self.refer.loss_terms(q, sample)
        return self.refer.rules.loss(
            ((q * self._taken(sample)).sum(1) - targets) ** 2 / 2, kl, ratios
        )

    def gradients(self, sample: ReplaySample, targets: Array) -> tuple[Gradients, Estimates]:
        """Return the gradient of `loss`, written out by hand, and the sample's estimates."""
        linear, rules = self.policy.network.linearize(self.policy.inputs(sample)), self.refer.rules
        values, advantages, importance = estimates = self._evaluate(linear.outputs, sample)
        errors = rules.drop_far(values + advantages - targets, importance.near)
        in_q = rules.add_penalty(errors[:, None] * self._taken(sample), importance.kl_gradient)
        return {"policy": linear.vjp(in_q)}, estimates

    def estimates(self, sample: ReplaySample) -> Estimates:
        return self._evaluate(self.policy.network.forward(self.policy.inputs(sample)), sample)

    def state_values(self, networks: Networks, observations: np.ndarray, states: Any) -> Array:
        inputs = self.policy.inputs_of(observations, states)
        q = self.policy.network.forward(inputs)
        return _mean_under(
            q, q if networks is self.networks else networks["policy"].forward(inputs)
        )

    def masked_values(
        self, observations: np.ndarray, states: np.ndarray, invalid: np.ndarray
    ) -> np.ndarray:
        states = states[:, : self.policy.spec.state_size]
        q = self.policy.network.forward(self.policy.inputs_of(observations, states, None, invalid))
        return on_host(_mean_under(q, q)) * self.reward_scale.scale

    def _evaluate(self, q: Array, sample: ReplaySample) -> Estimates:
        values, taken = _mean_under(q, q), (q * self._taken(sample)).sum(1)
        return Estimates(values, taken - values, self.refer.importance(q, sample))

    def _taken(self, sample: ReplaySample) -> Array:
        """Return [batch, options], with 1 at the action that was taken."""
        options = np.arange(self.policy.actions.options)
        return self.array((sample.actions == options).astype(np.float32))


def _mean_under(logits: Array, q: Array) -> Array:
    """Return the mean of Q [batch, options] under the softmax of the logits."""
    return (namespace(q).exp(log_softmax(logits)) * q).sum(1)
