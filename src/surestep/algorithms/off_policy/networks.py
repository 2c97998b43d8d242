"""The networks of an off-policy learner: the policy, any critic, and their target copies."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np

from surestep.data.replay_buffer import ReplaySample
from surestep.maths.arrays import Array, namespace
from surestep.maths.distributions import ActionDistribution
from surestep.nets.exploration import OrnsteinUhlenbeck
from surestep.nets.factory import NetworkFactory
from surestep.nets.network import Inputs, OffPolicyNetwork
from surestep.nets.normalizer import Normalizer
from surestep.nets.policy import AdaptSpec, Exploration, Policy
from surestep.nets.spec import NetworkSpec
from surestep.settings.off_policy import OffPolicyAlgorithm
from surestep.spaces import Spaces
from surestep.spaces.actions import ActionCodec
from surestep.spaces.observations import ObservationCodec, View
from surestep.util.machine import on_two_cores
from surestep.util.seeds import Purpose

# Target networks may move once for a few gradient steps: at most this many, and at most this share
# of the 1 / tau steps by which they lag anyway.
MAX_STEPS_AT_ONCE, ADDED_LAG = 10, 0.05
IMAGES_AT_ONCE = 128  # bounds the memory of a graph
LEAST_SPLIT = 512  # rows; with fewer, the Python work of a second part outweighs its gain

Networks = dict[str, OffPolicyNetwork]  # "policy", and any critics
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
        exploration: As in `Policy`.
    """

    def __init__(
        self,
        settings: OffPolicyAlgorithm,
        spaces: Spaces,
        factory: NetworkFactory,
        adapt: AdaptSpec = lambda spec, _: spec.with_heads(np.zeros(0), 0.0),
        exploration: Exploration | None = None,
    ) -> None:
        self._settings, self._factory = settings, factory
        self.policy = Policy(settings, spaces, factory, adapt, exploration)
        self["policy"] = cast(OffPolicyNetwork, self.policy.network)
        self.normalizers = [self.policy.normalizer]
        if settings.critic_only:
            self.normalizers.append(Normalizer(View(spaces.observations), settings))

    def add_critic(
        self, sees: ObservationCodec, outputs: np.ndarray, name: str = "critic", **options: Any
    ) -> None:
        """Build a critic, whose outputs start at `outputs`. `options` are `NetworkSpec`'s."""
        settings = self._settings
        shape = sees, settings.hidden, outputs, Purpose.CRITIC_WEIGHTS, settings.output_gain
        spec = NetworkSpec(*shape, cnn=settings.cnn, activation=settings.activation)
        spec = replace(spec, skips=bool(settings.skip_connections))
        self[name] = cast(OffPolicyNetwork, self._factory.build(replace(spec, **options)))

    def map(self, job: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        """Return `job(item)` for each item, from two cores if the networks bear that."""
        return on_two_cores(job, items) if self._has_two_threads else list(map(job, items))

    def is_too_small_to_split(self, rows: int) -> bool:
        """Return whether a pass over that many rows leaves a second core free for other work."""
        return self._has_two_threads and rows < LEAST_SPLIT

    @property
    def _has_two_threads(self) -> bool:
        return self.policy.network.concurrency == "process"

    def parts(self, rows: int) -> list[slice]:
        """Split a pass over that many rows into parts for `map`. The cores do not change them."""
        count = 2 if self._has_two_threads and not self.is_too_small_to_split(rows) else 1
        size = IMAGES_AT_ONCE if self.normalizers[-1].view.codec.has_images else -(-rows // count)
        return [slice(first, min(first + size, rows)) for first in range(0, rows, size)]

    def critic_inputs(self, observations: np.ndarray, of_policy: Inputs | None = None) -> Inputs:
        """Return the whole observations, `critic_only` keys included, as a critic takes them.

        The policy's inputs at the same observations may be given, to save standardising them twice.
        """
        if of_policy is not None and len(self.normalizers) == 1:
            return Inputs(of_policy.vectors, of_policy.pixels)
        read = self.normalizers[-1].read(observations, self.policy.standardize)
        return Inputs(*read).converted(self.policy.network.array)

    # The next two are for a torch loss, so the networks are those of the torch back end.

    def outputs(self, name: str, inputs: Inputs, *, hold_weights: bool = False) -> Array:
        """Return a network's outputs with their graph. With `hold_weights`, only the inputs'."""
        return cast(Any, self[name]).outputs(inputs, hold_weights)

    def gradients_of(self, loss: Callable[[], Array], names: Iterable[str] = ()) -> Gradients:
        """Compute a scalar loss, and return its gradient for these networks or all, by autograd."""
        import torch

        with torch.enable_grad():
            value = loss()
        return {name: cast(Any, self[name]).gradient_of(value) for name in names or self}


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
        exploration: Exploration | None = None,
    ) -> None:
        def adapt(spec: NetworkSpec, actions: ActionCodec) -> NetworkSpec:
            heads = np.zeros(0) if settings.critic_only else initial_heads(actions)
            return spec.with_heads(heads, settings.output_gain)

        super().__init__(settings, spaces, factory, adapt, exploration)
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


def ornstein_uhlenbeck(decay: float) -> Exploration | None:
    """Return the exploration of DDPG and NAF, whose noise is white if `decay` is 0."""
    return partial(_ornstein_uhlenbeck, decay) if decay else None


def _ornstein_uhlenbeck(decay: float, actions: ActionDistribution) -> OrnsteinUhlenbeck:
    return OrnsteinUhlenbeck(actions.action_size, decay)


class TargetNetworks(Networks):
    """Slow copies of a learner's networks, from which targets are computed.

    Below 1, `delay` is the Polyak rate tau. From 1 on, it is the number of gradient steps between
    whole copies. With 0 there are no target networks, and this dict is empty.
    """

    def __init__(self, sources: Networks, delay: float) -> None:
        super().__init__({name: network.copy() for name, network in sources.items() if delay})
        self._sources, self._delay = sources, delay
        # How many gradient steps one move may stand for.
        self.steps_at_once = int(min(ADDED_LAG / delay, MAX_STEPS_AT_ONCE)) if delay else 0

    def after_steps(self, steps: int, total: int) -> None:
        """Follow the learner's networks after some gradient steps, which make `total` in all."""
        if self._delay < 1:
            self._polyak_update(self._delay if steps == 1 else 1 - (1 - self._delay) ** steps)
        elif total % round(self._delay) < steps:
            self.copy_weights()

    def copy_weights(self) -> None:
        for name, target in self.items():
            target.load_state_dict(self._sources[name].state_dict())

    def _polyak_update(self, tau: float) -> None:
        for name, target in self.items():
            target.polyak_update(self._sources[name], tau)
