"""Deep Deterministic Policy Gradient (Lillicrap et al. 2016, arXiv 1509.02971) under ReF-ER.

The actor's loss is -Q(s, mean(s)). The critic's is half its squared error, masked but not
multiplied by beta.
"""

from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np

from surestep.algorithms.off_policy.base import Assessment, Gradients, Networks
from surestep.algorithms.off_policy.deterministic import DeterministicLearner
from surestep.data.replay_buffer import Steps
from surestep.errors import InputError
from surestep.maths.arrays import Array, namespace
from surestep.nets.factory import NetworkFactory, NetworkSpec
from surestep.nets.network import Inputs
from surestep.settings.off_policy import DDPG
from surestep.spaces import Spaces
from surestep.spaces.actions import ActionCodec
from surestep.spaces.observations import ObservationCodec


class DDPGLearner(DeterministicLearner):
    """The encoder is the policy network's first layers, whose features it puts out too."""

    settings: DDPG

    def __init__(self, settings: DDPG, spaces: Spaces, factory: NetworkFactory) -> None:
        if settings.encoder and (factory.network or settings.critic_only):
            raise InputError("encoder is shared, so it goes with neither network nor critic_only.")
        if not settings.hidden:
            raise InputError("ddpg's critic needs a hidden layer, to mix action and state.")
        super().__init__(settings, spaces, factory)

    def policy_spec(self, spec: NetworkSpec, actions: ActionCodec) -> NetworkSpec:
        return replace(spec.blind(np.zeros(0), 0.0), shown_layer=len(self.settings.encoder))

    def set_up(self, spaces: Spaces, factory: NetworkFactory) -> None:
        seen, size = spaces.observations, spaces.actions.continuous_size
        if encoder := self.settings.encoder:
            seen = ObservationCodec(gym.spaces.Box(-np.inf, np.inf, encoder[-1:]))
        self.add_critic(factory, seen, np.zeros(1), extra_inputs=size, keeps_hidden=True)

    def assess(self, steps: Steps) -> Assessment:
        inputs, critic = self.policy_inputs(steps), self.networks["critic"]
        actor = self.policy.network.linearize(inputs)
        features, parameters = self.policy.split(actor.outputs)
        xp, size = namespace(parameters), self.policy.actions.continuous_size
        drift, seen = (
            self.drift(parameters, steps),
            self._seen(steps.observations, inputs, features),
        )
        best, played = map(self._squashed, (parameters[:, :size], self.array(steps.actions)))
        at_best = critic.linearize_in_inputs(seen.extended(best))
        linearize = critic.linearize_in_inputs if self.settings.encoder else critic.linearize
        at_played: Any = linearize(seen.extended(played))
        values, q = at_best.outputs[:, 0], at_played.outputs[:, 0]

        def gradients(targets: Array) -> Gradients:
            errors = self.near_only(q - targets, drift)[:, None]
            climb = self.near_only(xp.full_like(q, -1), drift)[:, None]
            in_policy = xp.zeros_like(drift.kl_gradient)
            in_policy[:, :size] = at_best.input_vjp(climb, slice(-size, None)) * self._slopes(best)
            in_outputs = self.with_penalty(in_policy, drift)
            if self.settings.encoder:
                in_outputs = xp.hstack([at_played.input_vjp(errors, slice(-size)), in_outputs])
            return {"policy": actor.vjp(in_outputs), "critic": at_played.vjp(errors)}

        return Assessment(values, q - values, drift, gradients)

    def state_values(self, networks: Networks, observations: np.ndarray, states: Any) -> Array:
        """Q(s, mean(s))."""
        inputs = self.policy.inputs_of(observations, states, None, None)
        features, parameters = self.policy.split(networks["policy"].forward(inputs))
        best = self._squashed(parameters[:, : self.policy.actions.continuous_size])
        seen = self._seen(observations, inputs, features)
        return networks["critic"].forward(seen.extended(best))[:, 0]

    def rate_and_decay(self, network: str) -> tuple[float, float]:
        rate, decay = super().rate_and_decay(network)
        if network == "critic":
            return rate * self.settings.critic_rate_factor, self.settings.critic_weight_decay
        return rate, decay

    def _seen(self, observations: np.ndarray, inputs: Inputs, features: Array) -> Inputs:
        """The critic's inputs, before the action."""
        if self.settings.encoder:
            return Inputs(features)
        return self.critic_inputs(observations) if self.settings.critic_only else inputs

    def _squashed(self, samples: Array) -> Array:
        """The critic sees the action that the environment got."""
        is_squashed = self.policy.actions.style == "squashed"
        return namespace(samples).tanh(samples) if is_squashed else samples

    def _slopes(self, squashed: Array) -> Array:
        return 1 - squashed * squashed if self.policy.actions.style == "squashed" else 1
