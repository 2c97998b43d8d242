"""A policy: observation statistics, a network, and the family of its action distribution."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from surestep.data.batch import Batch
from surestep.errors import InputError, summary
from surestep.maths.arrays import Array
from surestep.maths.distributions import MASKED
from surestep.nets.actor import Actor
from surestep.nets.factory import NetworkFactory, NetworkSpec
from surestep.nets.network import Inputs
from surestep.nets.normalizer import Normalizer, Standardize
from surestep.settings.algorithms import Algorithm
from surestep.spaces import Spaces
from surestep.spaces.actions import ActionCodec
from surestep.spaces.observations import View

if TYPE_CHECKING:
    from torch import Tensor

Adapt = Callable[[NetworkSpec, ActionCodec], NetworkSpec] | None


def policy_spec(settings: Algorithm, spaces: Spaces) -> tuple[NetworkSpec, View, ActionCodec]:
    view = View(spaces.observations, settings.critic_only)
    actions = ActionCodec(spaces.actions.space, settings.distribution)
    return NetworkSpec.of_policy(settings, view.codec, actions), view, actions


class Policy:
    """Its network's outputs end with the distribution's parameters. `adapt` may put more first."""

    def __init__(
        self, settings: Algorithm, spaces: Spaces, factory: NetworkFactory, adapt: Adapt = None
    ) -> None:
        spec, self.view, actions = policy_spec(settings, spaces)
        self.spec = adapt(spec, actions) if adapt else spec
        self.normalizer = Normalizer(self.view, settings)
        self.network, self.actions = factory.policy(settings, self.spec, actions)
        self.distribution = self.actions.distribution
        self.noise_decay = 0.0
        self.standardize: Standardize = None  # a faster way, for the learner
        self._extras = 0
        if not factory.has_whole_policy:
            self._extras = len(self.spec.first_outputs) - len(spec.first_outputs)

    @property
    def state_size(self) -> int:
        return self.spec.state_size + (self.distribution.action_size if self.noise_decay else 0)

    def split(self, outputs: Array) -> tuple[Array, Array]:
        """Any further outputs, and the distribution's parameters."""
        size = self.distribution.parameter_size
        return outputs[:, :-size], outputs[:, -size:]

    def actor(self) -> Actor:
        policy_function = self.network.snapshot(self.normalizer.read)
        is_central = self.network.acts_on_device
        return Actor(
            policy_function, self.actions, self.state_size, is_central, noise_decay=self.noise_decay
        )

    def inputs(self, batch: Batch) -> Inputs:
        # The behaviour was masked, so it says what the masks were.
        invalid = batch.behaviour <= MASKED
        return self.inputs_of(batch.observations, batch.states, batch.first_rows, invalid)

    def inputs_of(
        self,
        observations: np.ndarray,
        states: np.ndarray,
        first_rows: Any,
        invalid: np.ndarray | None,
    ) -> Inputs:
        """Without `first_rows`, each row starts from its own state."""
        inputs = Inputs(*self.normalizer.read(observations, self.standardize))
        if invalid is not None and invalid.any():
            inputs.invalid = np.hstack([np.zeros((len(invalid), self._extras), bool), invalid])
        if self.spec.state_size:
            inputs.states = states
            if first_rows is not None:
                inputs.follows = np.ones(len(states), bool)
                inputs.follows[first_rows] = False
        return inputs.converted(self.network.array)

    def try_derivatives(self, second: bool) -> None:
        """Of a user's module, before a whole batch is spent on finding out."""
        rows = np.zeros((2, self.view.whole_size), np.float32)
        states = np.zeros((2, self.spec.state_size), np.float32)
        linear = self.network.linearize(self.inputs_of(rows, states, [0], None))
        needed = "gradient"
        try:
            gradient = linear.vjp(linear.outputs)
            needed = "second derivative, which TRPO and NPG need and PPO does not"
            if second:
                linear.jvp(gradient)
        except RuntimeError as error:
            raise InputError(f"The network has no {needed} ({summary(error)}).") from None

    # The rest is for a user's own learner, whose network is always a torch module.

    def parameters(self) -> list["Tensor"]:
        return list(self._autograd.tensors)

    def log_prob(self, batch: Batch) -> "Tensor":
        """Of each action, under the policy as it is now."""
        return self.distribution.log_prob(self._outputs(batch), self.tensor(batch.actions))

    def behaviour_log_prob(self, batch: Batch) -> "Tensor":
        """Of each action, under the policy that chose it."""
        return self.distribution.log_prob(self.tensor(batch.behaviour), self.tensor(batch.actions))

    def entropy(self, batch: Batch) -> "Tensor":
        return self.distribution.entropy(self._outputs(batch))

    def kl(self, batch: Batch) -> "Tensor":
        """KL(behaviour || policy) of each row."""
        return self.distribution.kl(self.tensor(batch.behaviour), self._outputs(batch))

    def standardized(self, observations: np.ndarray) -> "Tensor":
        """The numbers that the policy sees in rows of observations: [rows, input_size]."""
        return self.tensor(self.normalizer.read(observations)[0])

    def shaped(self, observations: np.ndarray) -> Any:
        """Rows of observations as a user's network gets them, images included."""
        from surestep.nets.torch.modules import shaped_like_the_space

        inputs = Inputs(*self.normalizer.read(observations)).converted(self.network.array)
        return shaped_like_the_space(self.view.codec, inputs)

    @property
    def input_size(self) -> int:
        return self.view.codec.numbers

    def tensor(self, values: Any) -> Array:
        """On the learner's device, with floats as float32."""
        return self.network.array(np.asarray(values))

    @property
    def _autograd(self) -> Any:
        return self.network

    def _outputs(self, batch: Batch) -> "Tensor":
        return self._autograd.outputs(self.inputs(batch))
