"""The critic of Soft TRPO and SAC: two networks that each give the distribution of Q(s, a).

It follows SimbaV2 (Lee et al. 2025, arXiv 2502.15280) and XQC (Palenicek et al. 2025, arXiv
2509.25174), at a small size: normalised layers, weights of length 1, and a categorical output.

A network has a "head" of `ATOMS` logits for each option of the first discrete action dimension, or
one head if there is none. So the expectation over that dimension is exact, and takes one pass. The
rest of an action is an input: one-hot codes of any other discrete dimensions, and then the
continuous dimensions as the environment gets them, before scaling.
"""

import copy
import math
from functools import partial

import numpy as np

from surestep.algorithms.off_policy.networks import LearnerNetworks, Networks
from surestep.maths.arrays import Array, cast, namespace
from surestep.maths.categorical_values import (
    ATOMS,
    cross_entropy_gradient,
    probabilities_and_means,
    project,
)
from surestep.maths.distributions import side_by_side
from surestep.nets.network import Inputs
from surestep.settings.limits import limits_of
from surestep.settings.soft import SoftSettings
from surestep.spaces import Spaces
from surestep.util.seeds import Purpose

CRITICS = {"critic": Purpose.CRITIC_WEIGHTS, "second_critic": Purpose.SECOND_CRITIC_WEIGHTS}
# However few an action's inputs are, together they weigh at least this share of the observation's.
ACTION_SHARE = 0.5


class SoftCritic:
    """Adds the two critics to a learner's networks, and computes their targets and losses.

    Attributes:
        dimensions: The columns of each discrete action dimension's logits, in the policy's
            parameters.
        heads: The number of distributions that a network gives.
        is_squashed: Whether continuous actions pass through tanh.
        action_gain: The factor on the action's inputs.
        cost_critics: The name of one further network for each of the `limits`.
        shares: The weight of each network's Q in what the policy maximises.
        takes_lower: Whether targets take the lower of the two networks, or else their mean. The
            lower one offsets the policy's preference for overestimated actions (Fujimoto, van Hoof
            and Meger 2018, arXiv 1802.09477). That pays only where a mistake can end an episode.
    """

    def __init__(self, settings: SoftSettings, spaces: Spaces, networks: LearnerNetworks) -> None:
        self.networks, self.actions = networks, networks.policy.actions
        leaves = self.actions.discrete_leaves.values()
        counts = [int(count) for leaf in leaves for count in leaf.dimensions.counts]
        self.dimensions, self.heads = side_by_side(counts), counts[0] if counts else 1
        self.is_squashed = self.actions.style == "squashed"
        action_inputs = sum(counts[1:]) + self.actions.continuous_size
        wanted = ACTION_SHARE * spaces.observations.numbers / max(action_inputs, 1)
        self.action_gain, self.takes_lower = math.sqrt(max(wanted, 1)), False
        self.cost_critics = [f"cost_{cost}_critic" for cost in range(len(limits_of(settings)))]
        self.shares = dict.fromkeys(CRITICS, 0.5)
        of_costs = dict.fromkeys(self.cost_critics, Purpose.CRITIC_WEIGHTS)
        for name, purpose in (CRITICS | of_costs).items():
            networks.add_critic(
                spaces.observations,
                np.zeros(self.heads * ATOMS),
                name,
                hidden=settings.critic_hidden,
                purpose=purpose,
                extra_inputs=action_inputs,
                keeps_hidden=True,
                layer_norm=True,
            )

    def charge_for_costs(self, multipliers: np.ndarray) -> None:
        """Let the policy maximise (Q - sum(multiplier * the cost's Q)) / (1 + sum(multiplier))."""
        total, pairs = (
            1 + float(multipliers.sum()),
            zip(self.cost_critics, multipliers, strict=True),
        )
        self.shares = dict.fromkeys(CRITICS, 0.5 / total)
        self.shares |= {name: -float(each) / total for name, each in pairs if each}

    def frozen(self) -> "SoftCritic":
        """Return a copy whose networks keep their present weights."""
        twin = copy.copy(self)
        twin.networks = copy.copy(self.networks)
        twin.networks.update({name: self.networks[name].copy() for name in self.shares})
        return twin

    def inputs(self, states: Inputs, discrete: Array, continuous: Array) -> Inputs:
        """Return the inputs for options [batch, dimensions] and squashed actions [batch, size]."""
        xp, columns = namespace(continuous), []
        for index, logits in enumerate(self.dimensions[1:], 1):
            options = xp.arange(logits.stop - logits.start, device=continuous.device)
            columns.append(cast(discrete[:, index, None] == options, "float32"))
        action = xp.hstack([*columns, continuous]) if columns else continuous
        return states.extended(action * self.action_gain)

    def at_samples(self, states: Inputs, samples: Array) -> tuple[Inputs, Array]:
        """Return the inputs and the heads [batch] of actions [batch, action_size] as sampled."""
        xp, count = namespace(samples), len(self.dimensions)
        heads = cast(samples[:, 0] if count else xp.zeros_like(samples[:, 0]), "int64")
        return self.inputs(states, samples[:, :count], self.continuous(samples)), heads

    def continuous(self, samples: Array) -> Array:
        """Return the continuous part of actions as sampled, after any tanh."""
        part = samples[:, len(self.dimensions) :]
        return namespace(part).tanh(part) if self.is_squashed else part

    def read(self, outputs: Array) -> tuple[Array, Array]:
        """Return a network's distributions [batch, heads, ATOMS], and their means Q."""
        return probabilities_and_means(outputs.reshape(len(outputs), self.heads, ATOMS))

    def q(self, inputs: Inputs, shares: dict[str, float] | None = None) -> Array:
        """Return the networks' Q [batch, heads], summed by their `shares` or by others."""
        pairs = (shares or self.shares).items()
        return sum(x * self.read(self.networks[name].forward(inputs))[1] for name, x in pairs)

    def targets(
        self,
        networks: Networks,
        inputs: Inputs,
        weights: Array,
        rewards: Array,
        discounts: Array,
        cost: str = "",
    ) -> Array:
        """Return the distribution of reward + discount * Z(s', a'), [batch, ATOMS].

        Args:
            networks: The target networks.
            inputs: The next states, with the actions that the policy drew there.
            weights: [batch, heads], the policy's probability of each head.
            rewards: [batch], scaled, with the discounted entropy bonus.
            discounts: [batch].
            cost: The name of a cost's network, if `rewards` are that cost.
        """
        found = [self.read(networks[x].forward(inputs)) for x in ([cost] if cost else CRITICS)]
        (first, q), (second, second_q) = found[0], found[-1]
        if self.takes_lower:
            next_values = namespace(q).where((q <= second_q)[:, :, None], first, second)
        else:
            next_values = (first + second) / 2
        mixture = (
            (weights[:, :, None] * next_values).sum(1) if self.heads > 1 else next_values[:, 0]
        )
        return project(mixture, rewards, discounts)

    def loss(self, name: str, inputs: Inputs, heads: Array, targets: Array) -> Array:
        """Return one network's cross-entropy, as a torch scalar. A target of zeros adds nothing."""
        logits = self.networks.outputs(name, inputs).reshape(len(targets), self.heads, ATOMS)
        taken = logits[namespace(heads).arange(len(heads), device=heads.device), heads]
        return -(targets * taken.log_softmax(1)).sum(1).mean()

    def gradient(self, name: str, inputs: Inputs, heads: Array, targets: Array) -> Array:
        """Return the gradient of `loss`: by autograd in torch, and by hand in NumPy."""
        if not isinstance(targets, np.ndarray):
            loss = partial(self.loss, name, inputs, heads, targets)
            return self.networks.gradients_of(loss, [name])[name]
        linear = self.networks[name].linearize(inputs)
        if self.heads == 1:
            return linear.vjp(cross_entropy_gradient(linear.outputs, targets))
        logits, rows = linear.outputs.reshape(-1, self.heads, ATOMS), np.arange(len(targets))
        in_logits = np.zeros_like(logits)
        in_logits[rows, heads] = cross_entropy_gradient(logits[rows, heads], targets)
        return linear.vjp(in_logits.reshape(len(targets), -1))
