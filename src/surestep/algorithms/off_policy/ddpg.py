"""Deep Deterministic Policy Gradient (Lillicrap et al. 2016, arXiv 1509.02971) under ReF-ER.

The actor gives a best action m(s), and explores with fixed noise around it. One step's losses are:

    critic:  (Q(s, a) - y)^2 / 2,   where y = r + gamma Q'(s', m'(s')) by the target networks
    actor:   -Q(s, m(s)),           with the critic's weights held

ReF-ER drops both for a far step, and mixes only the actor's with the KL.
"""

from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np

from surestep.algorithms.off_policy.learner import OffPolicyLearner
from surestep.algorithms.off_policy.networks import (
    Gradients,
    LearnerNetworks,
    Networks,
    ornstein_uhlenbeck,
)
from surestep.algorithms.off_policy.refer import Estimates, ReFERReplay
from surestep.data.replay_buffer import ReplaySample
from surestep.errors import InputError
from surestep.maths.arrays import Array, namespace
from surestep.nets.factory import NetworkFactory
from surestep.nets.network import Inputs
from surestep.nets.spec import NetworkSpec
from surestep.settings.off_policy import DDPG
from surestep.spaces import Spaces
from surestep.spaces.actions import ActionCodec
from surestep.spaces.observations import ObservationCodec


class DDPGLearner(OffPolicyLearner):
    """DDPG. An `encoder` is the actor's first layers, whose features the critic takes too."""

    settings: DDPG

    def __init__(self, settings: DDPG, spaces: Spaces, factory: NetworkFactory) -> None:
        if settings.encoder and (factory.has_user_network or settings.critic_only):
            raise InputError("encoder is shared, so it goes with neither network nor critic_only.")
        if not settings.hidden:
            raise InputError("ddpg's critic needs a hidden layer, to mix action and state.")
        spaces.require_continuous_actions(settings.name)

        def actor_spec(spec: NetworkSpec, _: ActionCodec) -> NetworkSpec:
            return replace(spec.with_heads(np.zeros(0), 0.0), shown_layer=len(settings.encoder))

        exploration = ornstein_uhlenbeck(settings.noise_decay)
        networks = LearnerNetworks(settings, spaces, factory, actor_spec, exploration)
        sees, self._size = spaces.observations, spaces.actions.continuous_size
        if settings.encoder:
            sees = ObservationCodec(gym.spaces.Box(-np.inf, np.inf, settings.encoder[-1:]))
        networks.add_critic(sees, np.zeros(1), extra_inputs=self._size, keeps_hidden=True)
        if settings.smarties_rules and not settings.ratio_clip:
            settings = settings.replace(anneal_rate=0.0)
        self.refer = ReFERReplay(self, settings, stores_targets=settings.returns != "one_step")
        super().__init__(settings, spaces, factory, networks, self.refer, settings.target_delay)

    def loss(self, sample: ReplaySample, targets: Array) -> Array:
        """Return the loss of a minibatch whose targets y are `targets`, [batch]."""
        inputs, outputs, rules = self.policy.inputs(sample), self.networks.outputs, self.refer.rules
        features, parameters = self.policy.split(outputs("policy", inputs))
        _, ratios, kl = self.refer.loss_terms(parameters, sample)
        state = self._critic_state(sample.observations, inputs, features)
        held_state = self._critic_state(sample.observations, inputs, features.detach())
        best, played = map(
            self._squashed, (parameters[:, : self._size], self.array(sample.actions))
        )

        actor_loss = -outputs("critic", held_state.extended(best), hold_weights=True)[:, 0]
        critic_loss = (outputs("critic", state.extended(played))[:, 0] - targets) ** 2 / 2
        return rules.loss(actor_loss, kl, ratios) + (rules.near(ratios) * critic_loss).mean()

    def gradients(self, sample: ReplaySample, targets: Array) -> tuple[Gradients, Estimates]:
        """Return the gradient of `loss`, written out by hand, and the sample's estimates."""
        estimates, actor, best, at_best, at_played = self._evaluate(sample)
        rules, size, q = self.refer.rules, self._size, at_played.outputs[:, 0]
        xp, importance = namespace(q), estimates.importance

        in_q = rules.drop_far(q - targets, importance.near)[:, None]
        in_best_q = rules.drop_far(xp.full_like(q, -1), importance.near)[:, None]
        squash_slopes = 1 - best * best if self.policy.actions.style == "squashed" else 1
        in_policy = xp.zeros_like(importance.kl_gradient)
        in_policy[:, :size] = at_best.input_vjp(in_best_q, slice(-size, None)) * squash_slopes
        in_actor = rules.add_penalty(in_policy, importance.kl_gradient)
        if self.settings.encoder:
            in_actor = xp.hstack([at_played.input_vjp(in_q, slice(-size)), in_actor])
        return {"policy": actor.vjp(in_actor), "critic": at_played.vjp(in_q)}, estimates

    def estimates(self, sample: ReplaySample) -> Estimates:
        return self._evaluate(sample)[0]

    def state_values(self, networks: Networks, observations: np.ndarray, states: Any) -> Array:
        """Return V(s) = Q(s, m(s))."""
        inputs = self.policy.inputs_of(observations, states)
        features, parameters = self.policy.split(networks["policy"].forward(inputs))
        best = self._squashed(parameters[:, : self._size])
        state = self._critic_state(observations, inputs, features)
        return networks["critic"].forward(state.extended(best))[:, 0]

    def optimizer_settings(self, network: str) -> tuple[float, float]:
        rate, decay = super().optimizer_settings(network)
        if network == "critic":
            return rate * self.settings.critic_rate_factor, self.settings.critic_weight_decay
        return rate, decay

    def _evaluate(self, sample: ReplaySample) -> tuple[Estimates, Any, Array, Any, Any]:
        """Return the estimates, the actor's pass, m(s), and the critic's passes at m(s) and a."""
        inputs, critic = self.policy.inputs(sample), self.networks["critic"]
        actor = self.networks["policy"].linearize(inputs)
        features, parameters = self.policy.split(actor.outputs)
        importance = self.refer.importance(parameters, sample)
        state = self._critic_state(sample.observations, inputs, features)
        best, played = map(
            self._squashed, (parameters[:, : self._size], self.array(sample.actions))
        )
        at_best = critic.linearize_in_inputs(state.extended(best))
        linearize = critic.linearize_in_inputs if self.settings.encoder else critic.linearize
        at_played = linearize(state.extended(played))
        values = at_best.outputs[:, 0]
        estimates = Estimates(values, at_played.outputs[:, 0] - values, importance)
        return estimates, actor, best, at_best, at_played

    def _critic_state(self, observations: np.ndarray, inputs: Inputs, features: Array) -> Inputs:
        """Return what the critic sees beside the action."""
        if self.settings.encoder:
            return Inputs(features)
        return self.networks.critic_inputs(observations) if self.settings.critic_only else inputs

    def _squashed(self, samples: Array) -> Array:
        """Return the action as the environment got it, before scaling, which the critic takes."""
        is_squashed = self.policy.actions.style == "squashed"
        return namespace(samples).tanh(samples) if is_squashed else samples
