"""Learners whose value and advantage are further outputs of the policy's network."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from surestep.algorithms.off_policy.base import Gradients, Networks, ReplayLearner
from surestep.data.replay_buffer import Steps
from surestep.maths.arrays import Array, namespace
from surestep.nets.factory import NetworkFactory, NetworkSpec
from surestep.nets.network import Inputs
from surestep.spaces import Spaces
from surestep.spaces.actions import ActionCodec

# From a loss's gradient in the heads and in the policy's parameters, to that in the weights.
PullBack = Callable[[list[Array], Array], Gradients]


class HeadsLearner(ReplayLearner):
    """The heads get a critic of their own if they see more than the policy, or that is a user's."""

    @abstractmethod
    def first_heads(self, actions: ActionCodec) -> np.ndarray:
        """The value's comes first."""

    def policy_spec(self, spec: NetworkSpec, actions: ActionCodec) -> NetworkSpec:
        heads = np.zeros(0) if self.settings.critic_only else self.first_heads(actions)
        return spec.blind(heads, self.settings.output_gain)

    def set_up(self, spaces: Spaces, factory: NetworkFactory) -> None:
        if self.settings.critic_only or factory.has_whole_policy:
            heads, remembered = (
                self.first_heads(self.policy.actions),
                self.policy.spec.memory_size,
            )
            self.add_critic(factory, spaces.observations, heads, extra_inputs=remembered)

    def linearize(self, steps: Steps) -> tuple[Array, Array, PullBack]:
        """The heads, and the policy's parameters."""
        policy = self.policy.network.linearize(self.policy_inputs(steps))
        heads, parameters = self.policy.split(policy.outputs)
        hstack = namespace(heads).hstack
        if "critic" not in self.networks:
            return heads, parameters, lambda own, rest: {"policy": policy.vjp(hstack([*own, rest]))}
        critic = self.networks["critic"].linearize(self._critic_inputs(*steps[:2]))

        def pull_back(in_heads: list[Array], in_parameters: Array) -> Gradients:
            return {"policy": policy.vjp(in_parameters), "critic": critic.vjp(hstack(in_heads))}

        return critic.outputs, parameters, pull_back

    def state_values(self, networks: Networks, observations: np.ndarray, states: Any) -> Array:
        if "critic" in networks:
            return networks["critic"].forward(self._critic_inputs(observations, states))[:, 0]
        inputs = self.policy.inputs_of(observations, states, None, None)
        return networks["policy"].forward(inputs)[:, 0]

    def _critic_inputs(self, observations: np.ndarray, states: np.ndarray) -> Inputs:
        inputs = self.critic_inputs(observations)
        size = self.policy.spec.memory_size
        return inputs.extended(self.array(states[:, :size])) if size else inputs
