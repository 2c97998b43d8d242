"""A policy: observation statistics, a network, and the distribution that its outputs describe."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from surestep.data.batch import Batch, StepSizes
from surestep.errors import InputError, summary
from surestep.maths.arrays import Array
from surestep.maths.distributions import MASKED, ActionDistribution
from surestep.nets.actor import Actor
from surestep.nets.exploration import NoiseProcess
from surestep.nets.factory import NetworkFactory
from surestep.nets.network import Inputs
from surestep.nets.normalizer import Normalizer
from surestep.nets.numpy.compiled import standardized
from surestep.nets.spec import NetworkSpec
from surestep.settings.algorithms import Algorithm
from surestep.settings.limits import limits_of
from surestep.spaces import Spaces
from surestep.spaces.actions import ActionCodec
from surestep.spaces.observations import View

if TYPE_CHECKING:
    from torch import Tensor

# Changes the spec of a policy's network, for example to add a value head.
AdaptSpec = Callable[[NetworkSpec, ActionCodec], NetworkSpec]
Exploration = Callable[[ActionDistribution], NoiseProcess | None]


def policy_spec(settings: Algorithm, spaces: Spaces) -> tuple[NetworkSpec, View, ActionCodec]:
    """Return the spec of the built-in policy, what it sees, and the codec of its actions."""
    view = View(spaces.observations, settings.critic_only)
    actions = ActionCodec(spaces.actions.space, settings.distribution)
    return NetworkSpec.of_policy(settings, view.codec, actions), view, actions


class Policy:
    """The policy that a learner improves. Its network's last outputs are the distribution's.

    Args:
        settings: The algorithm's settings.
        spaces: The observation and action spaces.
        factory: Builds the network.
        adapt: May put further outputs before the distribution's parameters.
        exploration: Returns how the next actor's noise is correlated in time, if it is.
    """

    def __init__(
        self,
        settings: Algorithm,
        spaces: Spaces,
        factory: NetworkFactory,
        adapt: AdaptSpec | None = None,
        exploration: Exploration | None = None,
    ) -> None:
        spec, self.view, actions = policy_spec(settings, spaces)
        self._costs = len(limits_of(settings))
        self.spec = adapt(spec, actions) if adapt else spec
        self.normalizer = Normalizer(self.view, settings)
        built = factory.build_policy(settings, self.spec, actions)
        self.network, self.actions, self.is_user_policy = built
        self.distribution = self.actions.distribution
        self.standardize = standardized if factory.backend.mlp == "numba" else None
        self._exploration, self._has_user_module = exploration, factory.has_user_network
        heads = len(self.spec.initial_outputs) - len(spec.initial_outputs)
        self._heads = 0 if self.is_user_policy else heads

    @property
    def state_size(self) -> int:
        """The width of an actor's state: the recurrent state, or that of the exploration noise."""
        process = self._noise_process()
        return self.spec.state_size + (process.state_size if process else 0)

    @property
    def step_sizes(self) -> StepSizes:
        """The widths of what a replay buffer keeps of this policy's steps."""
        action, parameters = self.distribution.action_size, self.distribution.parameter_size
        return StepSizes(
            self.view.whole_size, self.spec.state_size, action, parameters, self._costs
        )

    def split(self, outputs: Array) -> tuple[Array, Array]:
        """Split the network's outputs into any further heads, and the distribution's parameters."""
        size = self.distribution.parameter_size
        return outputs[:, :-size], outputs[:, -size:]

    def actor(self, on_cpu: bool = False) -> Actor:
        """Return a frozen copy that acts. With `on_cpu`, it can be sent to another machine."""
        function = self.network.snapshot(self.normalizer.read, on_cpu)
        is_central = self.network.acts_on_device and not on_cpu
        process = self._noise_process()
        return Actor(function, self.actions, self.state_size, is_central, None, process)

    def actor_on_device(self) -> Actor:
        """Return a frozen copy that acts on tensors of the network's device."""
        from surestep.nets.torch.actor import DeviceActor

        network = self._torch_network
        function = network.snapshot_on_device(self.normalizer.read)
        return DeviceActor(function, self.actions, self.state_size, device=network.device)

    def _noise_process(self) -> NoiseProcess | None:
        return self._exploration(self.distribution) if self._exploration else None

    def inputs(self, batch: Any) -> Inputs:
        """Return the network's inputs for a `Batch` or a `ReplaySample`."""
        # The behaviour's logits were masked, so they say what the action masks were.
        invalid = batch.behaviour <= MASKED if self.actions.options else None
        return self.inputs_of(batch.observations, batch.states, batch.first_rows, invalid)

    def inputs_of(
        self,
        observations: np.ndarray,
        states: Any,
        first_rows: Any = None,
        invalid: np.ndarray | None = None,
    ) -> Inputs:
        """Return the network's inputs for flat observations [batch, observation_size].

        `first_rows` says where runs of consecutive steps begin. Without it, each step starts from
        its own entry of `states`. `invalid` is [batch, parameter_size].
        """
        inputs = Inputs(*self.normalizer.read(observations, self.standardize))
        if invalid is not None and invalid.any():
            inputs.invalid = np.pad(invalid, ((0, 0), (self._heads, 0))) if self._heads else invalid
        if self.spec.state_size:
            inputs.states = states
            if first_rows is not None:
                inputs.follows = np.ones(len(states), bool)
                inputs.follows[first_rows] = False
        return inputs.converted(self.network.array)

    def check_derivatives(self, needs_second: bool) -> None:
        """Try a user's module, before a whole batch is spent on finding that it cannot learn."""
        if not self._has_user_module:
            return
        observations = np.zeros((2, self.view.whole_size), np.float32)
        states = np.zeros((2, self.spec.state_size), np.float32)
        linear = self.network.linearize(self.inputs_of(observations, states, [0]))
        needed = "gradient"
        try:
            gradient = linear.vjp(linear.outputs)
            needed = "second derivative, which TRPO and NPG need and PPO does not"
            if needs_second:
                linear.jvp(gradient)
        except RuntimeError as error:
            raise InputError(f"The network has no {needed} ({summary(error)}).") from None

    # The rest is public, for a user's own learner, whose network is always a torch module.

    def parameters(self) -> list["Tensor"]:
        """Return the trainable tensors, for an optimiser."""
        return list(self._torch_network.tensors)

    def log_prob(self, batch: Batch) -> "Tensor":
        """Return log pi(a|s) of each action under the policy as it is now, [steps].

        Args:
            batch: A batch or a minibatch, whose masks and recurrent states are applied.
        """
        return self.distribution.log_prob(self._outputs(batch), self.tensor(batch.actions))

    def behaviour_log_prob(self, batch: Batch) -> "Tensor":
        """Return log mu(a|s) of each action under the policy that chose it, [steps].

        Args:
            batch: A batch or a minibatch.
        """
        return self.distribution.log_prob(self.tensor(batch.behaviour), self.tensor(batch.actions))

    def entropy(self, batch: Batch) -> "Tensor":
        """Return the entropy of the policy as it is now, [steps].

        Args:
            batch: A batch or a minibatch, whose masks and recurrent states are applied.
        """
        return self.distribution.entropy(self._outputs(batch))

    def kl(self, batch: Batch) -> "Tensor":
        """Return KL(behaviour || policy), [steps].

        Args:
            batch: A batch or a minibatch, whose masks and recurrent states are applied.
        """
        return self.distribution.kl(self.tensor(batch.behaviour), self._outputs(batch))

    def standardized(self, observations: np.ndarray) -> "Tensor":
        """Return the numbers that the policy sees in flat observations, [steps, input_size].

        Args:
            observations: A batch's `observations` or `last_observations`. Images are left out.
        """
        return self.tensor(self.normalizer.read(observations)[0])

    def shaped(self, observations: np.ndarray) -> Any:
        """Return flat observations as a user's network gets them, images included.

        Args:
            observations: A batch's `observations` or `last_observations`.
        """
        from surestep.nets.torch.modules import shaped_like_the_space

        inputs = Inputs(*self.normalizer.read(observations)).converted(self.network.array)
        return shaped_like_the_space(self.view.codec, inputs)

    @property
    def input_size(self) -> int:
        """The width of what `standardized` returns."""
        return self.view.codec.numbers

    def tensor(self, values: Any) -> Array:
        """Return the values on the learner's device, with floats as float32.

        Args:
            values: An array, or anything that NumPy can turn into one.
        """
        return self.network.array(np.asarray(values))

    @property
    def _torch_network(self) -> Any:
        return self.network

    def _outputs(self, batch: Batch) -> "Tensor":
        return self._torch_network.outputs(self.inputs(batch))
