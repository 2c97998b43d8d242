"""The networks of an off-policy learner: the policy, any critic, and their target copies."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np

from surestep.data.replay_buffer import ReplaySample
from surestep.maths.arrays import Array, namespace
from surestep.nets.factory import NetworkFactory
from surestep.nets.network import Inputs, OffPolicyNetwork
from surestep.nets.normalizer import Normalizer
from surestep.nets.policy import AdaptSpec, Policy
from surestep.nets.spec import NetworkSpec
from surestep.settings.off_policy import OffPolicyAlgorithm
from surestep.spaces import Spaces
from surestep.spaces.actions import ActionCodec
from surestep.spaces.observations import ObservationCodec, View
from surestep.util.seeds import Purpose

# Target networks may move once for a few gradient steps: at most this many, and at most this share
# of the 1 / tau steps by which they lag anyway.
MAX_STEPS_AT_ONCE, ADDED_LAG = 10, 0.05

Networks = dict[str, OffPolicyNetwork]  # "policy", and "critic" if there is one
Gradients = dict[str, Array]  # flat, under the same names
# Maps a loss's gradient in the heads, as blocks of columns, and in the policy's parameters to its
# gradient in the weights.
Backward = Callable[[list[Array], Array], Gradients]


class LearnerNetworks(Networks):
    """A learner's networks by name, with the policy and the observation statistics they use.

    Args:
        settings: The algorithm's settings.
        spaces: The observation and action spaces.
        factory: Builds the networks.
        adapt: Changes the policy's spec. See `NetworkSpec.with_heads` for why it should start by
            ignoring the observation, as it does by default.
        noise_decay: As in `Policy`.
    """

    def __init__(
        self,
        settings: OffPolicyAlgorithm,
        spaces: Spaces,
        factory: NetworkFactory,
        adapt: AdaptSpec = lambda spec, _: spec.with_heads(np.zeros(0), 0.0),
        noise_decay: float = 0.0,
    ) -> None:
        self._settings, self._factory = settings, factory
        self.policy = Policy(settings, spaces, factory, adapt, noise_decay)
        self["policy"] = cast(OffPolicyNetwork, self.policy.network)
        self.normalizers = [self.policy.normalizer]
        if settings.critic_only:
            self.normalizers.append(Normalizer(View(spaces.observations), settings))

    def add_critic(self, sees: ObservationCodec, outputs: np.ndarray, **options: Any) -> None:
        """Build the critic, whose outputs start at `outputs`. `options` are `NetworkSpec`'s."""
        settings = self._settings
        shape = sees, settings.hidden, outputs, Purpose.CRITIC_WEIGHTS, settings.output_gain
        spec = NetworkSpec(*shape, cnn=settings.cnn, activation=settings.activation, **options)
        self["critic"] = cast(OffPolicyNetwork, self._factory.build(spec))

    def critic_inputs(self, observations: np.ndarray) -> Inputs:
        """Return the whole observations, `critic_only` keys included, as a critic takes them."""
        read = self.normalizers[-1].read(observations, self.policy.standardize)
        return Inputs(*read).converted(self.policy.network.array)

    # The next two are for a torch loss, so the networks are those of the torch back end.

    def outputs(self, name: str, inputs: Inputs, *, hold_weights: bool = False) -> Array:
        """Return a network's outputs with their graph. With `hold_weights`, only the inputs'."""
        return cast(Any, self[name]).outputs(inputs, hold_weights)

    def gradients_of(self, loss: Callable[[], Array]) -> Gradients:
        """Compute a scalar loss, and return its gradient for each network by autograd."""
        import torch

        with torch.enable_grad():
            value = loss()
        return {name: cast(Any, network).gradient_of(value) for name, network in self.items()}


class ValueHeads(LearnerNetworks):
    """Networks whose value and advantage are further outputs ("heads") of the policy's network.

    The heads get a critic network of their own only if they see more than the policy does, or if
    the policy is a user's module. `initial_heads` gives their first outputs, the value's first.
    """

    def __init__(
        self,
        settings: OffPolicyAlgorithm,
        spaces: Spaces,
        factory: NetworkFactory,
        initial_heads: Callable[[ActionCodec], np.ndarray],
        noise_decay: float = 0.0,
    ) -> None:
        def adapt(spec: NetworkSpec, actions: ActionCodec) -> NetworkSpec:
            heads = np.zeros(0) if settings.critic_only else initial_heads(actions)
            return spec.with_heads(heads, settings.output_gain)

        super().__init__(settings, spaces, factory, adapt, noise_decay)
        if settings.critic_only or self.policy.is_user_policy:
            heads, memory_size = initial_heads(self.policy.actions), self.policy.spec.memory_size
            self.add_critic(spaces.observations, heads, extra_inputs=memory_size)

    def forward(self, sample: ReplaySample) -> tuple[Array, Array]:
        """Return the heads and the policy's parameters, with their torch graph."""
        heads, parameters = self.policy.split(self.outputs("policy", self.policy.inputs(sample)))
        if "critic" in self:
            heads = self.outputs("critic", self._head_inputs(sample.observations, sample.states))
        return heads, parameters

    def linearize(self, sample: ReplaySample) -> tuple[Array, Array, Backward]:
        """Return the heads, the policy's parameters, and the backward pass from both."""
        policy = self["policy"].linearize(self.policy.inputs(sample))
        heads, parameters = self.policy.split(policy.outputs)
        hstack = namespace(heads).hstack
        if "critic" not in self:
            return heads, parameters, lambda own, rest: {"policy": policy.vjp(hstack([*own, rest]))}
        critic = self["critic"].linearize(self._head_inputs(sample.observations, sample.states))

        def backward(in_heads: list[Array], in_parameters: Array) -> Gradients:
            return {"policy": policy.vjp(in_parameters), "critic": critic.vjp(hstack(in_heads))}

        return critic.outputs, parameters, backward

    def value_head(self, networks: Networks, observations: np.ndarray, states: Any) -> Array:
        """Return the first head [batch], by these networks or by their target copies."""
        if "critic" in networks:
            return networks["critic"].forward(self._head_inputs(observations, states))[:, 0]
        return networks["policy"].forward(self.policy.inputs_of(observations, states))[:, 0]

    def _head_inputs(self, observations: np.ndarray, states: np.ndarray) -> Inputs:
        inputs, size = self.critic_inputs(observations), self.policy.spec.memory_size
        return inputs.extended(self.policy.network.array(states[:, :size])) if size else inputs


class TargetNetworks(Networks):
    """Slow copies of a learner's networks, from which targets are computed.

    Below 1, `delay` is the Polyak rate tau. From 1 on, it is the number of gradient steps between
    whole copies. With 0 there are no target networks, and this dict is empty.
    """

    def __init__(self, sources: Networks, delay: float) -> None:
        super().__init__({name: network.copy() for name, network in sources.items() if delay})
        self._sources, self._delay = sources, delay
        # How many gradient steps `catch_up` may stand for.
        self.steps_at_once = int(min(ADDED_LAG / delay, MAX_STEPS_AT_ONCE)) if delay else 0

    def after_step(self, gradient_steps: int) -> None:
        """Follow the learner's networks after one gradient step."""
        if self._delay < 1:
            self._polyak_update(self._delay)
        elif gradient_steps % round(self._delay) == 0:
            self.copy_weights()

    def catch_up(self, steps: int) -> None:
        """Move as far as that many Polyak updates would."""
        self._polyak_update(1 - (1 - self._delay) ** steps)

    def copy_weights(self) -> None:
        for name, target in self.items():
            target.load_state_dict(self._sources[name].state_dict())

    def _polyak_update(self, tau: float) -> None:
        for name, target in self.items():
            target.polyak_update(self._sources[name], tau)
