"""What the policy of Soft TRPO and SAC maximises (Haarnoja et al. 2018, arXiv 1812.05905):

    J = mean over replayed states s of  E[Q(s, a)] + temperature * entropy(pi(.|s))

Q is the mean of the two critics, less any costs' times their Lagrange multipliers. The expectation
over continuous actions is estimated by one draw, a = tanh(mean + std * noise). With that noise
held, J is a smooth function of the policy. The expectation over each discrete dimension is exact,
with any other dimensions held at one draw.

Discrete and continuous actions each have their own entropy and temperature, in that order.
"""

import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from surestep.algorithms.off_policy.soft.critic import SoftCritic
from surestep.data.replay_buffer import ReplaySample
from surestep.maths.arrays import Array, namespace, to_numpy
from surestep.maths.categorical_values import means_and_slopes
from surestep.maths.distributions import HALF_LOG_TWO_PI, MASKED, log_softmax
from surestep.nets.network import Inputs, StateDict
from surestep.settings.soft import SoftSettings

# Per gradient step, the log of a temperature moves by this times the entropy's shortfall.
TEMPERATURE_RATE = 2e-3
LEAST_TEMPERATURE, HIGHEST_TEMPERATURE = 1e-6, 1.0


class Draw(NamedTuple):
    """The policy's actions at some states, for a given noise.

    Attributes:
        log_probabilities: [batch, options], of all discrete dimensions side by side.
        deviations: [batch, size], std * noise.
        continuous: [batch, size], the continuous actions after any tanh.
        entropies: [batch, 2].
    """

    log_probabilities: Array
    deviations: Array
    continuous: Array
    entropies: Array


class SoftObjective:
    """J at some replayed states, as a function of the policy's parameters [batch, parameter_size].

    Args:
        critic: Gives Q.
        states: The states as the critic takes them.
        parameters: The present policy's parameters there.
        noise: As the policy's distribution draws it, [batch, options + size].
        temperatures: [2].
    """

    def __init__(
        self,
        critic: SoftCritic,
        states: Inputs,
        parameters: Array,
        noise: Array,
        temperatures: Array,
    ) -> None:
        self._critic, self._states, self._temperatures = critic, states, temperatures
        self._xp = xp = namespace(parameters)
        self._options, self._size = critic.actions.options, critic.actions.continuous_size
        self.parameters, self._noise = parameters, noise[:, self._options :]
        picks = [(parameters[:, x] + noise[:, x]).argmax(1)[:, None] for x in critic.dimensions]
        self._discrete: Array = xp.hstack(picks) if picks else None
        self.present = self._draw(parameters)

    def critic_inputs(self, draw: Draw) -> Inputs:
        return self._critic.inputs(self._states, self._discrete, draw.continuous)

    def head_weights(self, draw: Draw) -> Array:
        """Return the policy's probability of each of the critic's heads, [batch, heads]."""
        if not self._options:
            return self._xp.ones_like(draw.entropies[:, :1])
        return self._xp.exp(draw.log_probabilities[:, : self._critic.heads])

    def values(
        self, parameters: Array, outputs: Callable[[str, Inputs], Array] | None = None
    ) -> Array:
        """Return J for each state, [batch]. `outputs` may run the critics with their graph."""
        critic, draw = self._critic, self._draw(parameters)
        run = outputs or (lambda name, inputs: critic.networks[name].forward(inputs))
        if self._size:
            inputs = self.critic_inputs(draw)
            q = sum(x * critic.read(run(name, inputs))[1] for name, x in critic.shares.items())
        else:
            q = self._present_q
        return self._total(draw, q)

    def values_and_gradient(self) -> tuple[Array, Array]:
        """Return `values` at the present parameters, and their gradients in those parameters."""
        if isinstance(self.parameters, np.ndarray):
            return self._by_hand()
        networks = self._critic.networks
        with self._xp.enable_grad():
            parameters = self.parameters.clone().requires_grad_()
            values = self.values(parameters, lambda *x: networks.outputs(*x, hold_weights=True))
            return values.detach(), self._xp.autograd.grad(values.sum(), parameters)[0]

    def _draw(self, parameters: Array) -> Draw:
        xp, options, size = self._xp, self._options, self._size
        log_p = parameters[:, :0]
        if options:
            log_p = xp.hstack([log_softmax(parameters[:, x]) for x in self._critic.dimensions])
        log_std = parameters[:, options + size :]
        deviations = xp.exp(log_std) * self._noise
        actions = parameters[:, options : options + size] + deviations
        entropy = log_std + (0.5 + HALF_LOG_TWO_PI)
        if self._critic.is_squashed:
            # This is log(1 - tanh^2), in a form that is exact where tanh rounds to 1.
            entropy = entropy + 2 * (
                math.log(2) - abs(actions) - xp.log1p(xp.exp(-2 * abs(actions)))
            )
            actions = xp.tanh(actions)
        entropies = xp.stack([-(xp.exp(log_p) * log_p).sum(1), entropy.sum(1)], 1)
        return Draw(log_p, deviations, actions, entropies)

    def _total(self, draw: Draw, q: Array) -> Array:
        total = (self.head_weights(draw) * q).sum(1) + draw.entropies @ self._temperatures
        if len(self._critic.dimensions) > 1:
            others = self._xp.exp(draw.log_probabilities[:, self._critic.heads :])
            total = total + (others * self._other_advantages).sum(1)
        return total

    @cached_property
    def _present_q(self) -> Array:
        return self._critic.q(self.critic_inputs(self.present))

    @cached_property
    def _other_advantages(self) -> Array:
        """The advantage of each option of the discrete dimensions after the first, [batch, n]."""
        critic, xp, present, advantages = self._critic, self._xp, self.present, []
        for index, columns in enumerate(critic.dimensions[1:], 1):
            discrete, values = self._discrete + 0, []
            for option in range(columns.stop - columns.start):
                discrete[:, index] = option
                inputs = critic.inputs(self._states, discrete, present.continuous)
                values.append((self.head_weights(present) * critic.q(inputs)).sum(1))
            table, probabilities = (
                xp.stack(values, 1),
                xp.exp(present.log_probabilities[:, columns]),
            )
            advantages.append(table - (probabilities * table).sum(1)[:, None])
        return xp.hstack(advantages)

    def _by_hand(self) -> tuple[np.ndarray, np.ndarray]:
        """Return what autograd would. With u = mean + std * noise and a = tanh(u):

        dJ / d mean = dQ/da (1 - a^2) - 2 temperature a
        dJ / d log std = dJ / d mean * std * noise + temperature
        dJ / d logit = p (y - sum(p y)), where y is each option's Q - temperature log p
        """
        critic, draw, (discrete_temperature, temperature) = (
            self._critic,
            self.present,
            self._temperatures,
        )
        q, in_actions = self._q_and_slopes() if self._size else (self._present_q, draw.continuous)
        if critic.is_squashed:
            in_actions = in_actions * (1 - draw.continuous**2) - 2 * temperature * draw.continuous
        columns = []
        if self._options:
            y = np.hstack([q, self._other_advantages]) if len(critic.dimensions) > 1 else q
            p = np.exp(draw.log_probabilities)
            py = p * (y - discrete_temperature * draw.log_probabilities)
            columns = [py[:, x] - p[:, x] * py[:, x].sum(1)[:, None] for x in critic.dimensions]
        gradient = np.hstack([*columns, in_actions, in_actions * draw.deviations + temperature])
        return self._total(draw, q), gradient

    def _q_and_slopes(self) -> tuple[Array, Array]:
        """Return Q [batch, heads], and the gradient of E[Q] in the continuous actions."""
        critic, inputs = self._critic, self.critic_inputs(self.present)
        weights, columns = self.head_weights(self.present), slice(-self._size, None)

        def of_critic(name: str) -> tuple[np.ndarray, np.ndarray]:
            linear = critic.networks[name].linearize_in_inputs(inputs)
            means, in_logits = means_and_slopes(linear.outputs, weights)
            share = critic.shares[name]
            return share * means, share * linear.input_vjp(in_logits, columns)

        q, slopes = zip(*map(of_critic, critic.shares), strict=True)
        return sum(q), sum(slopes) * critic.action_gain


class AnchoredObjective(SoftObjective):
    """J - weight * KL(pi || behaviour), where the behaviour chose the replayed step's action.

    The policy then leaves what it did before only where the critic promises a clear gain. The other
    arguments are those of `SoftObjective`.
    """

    def __init__(self, weight: float, behaviour: Array, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._weight, self._behaviour = weight, behaviour
        self._distribution = self._critic.actions.distribution

    def values(
        self, parameters: Array, outputs: Callable[[str, Inputs], Array] | None = None
    ) -> Array:
        return super().values(parameters, outputs) - self._penalty(parameters)

    def _by_hand(self) -> tuple[Array, Array]:
        values, slopes = super()._by_hand()
        pull = self._distribution.kl_gradient(self.parameters, self._behaviour, of_new=False)
        return values - self._penalty(self.parameters), slopes - self._weight * pull

    def _penalty(self, parameters: Array) -> Array:
        return self._weight * self._distribution.kl(parameters, self._behaviour)


class Temperature:
    """Steers the two temperatures, so that the entropies stay at their targets."""

    def __init__(self, settings: SoftSettings, critic: SoftCritic) -> None:
        self._settings, self._critic = settings, critic
        self._sizes = np.array([len(critic.dimensions), critic.actions.continuous_size])
        # With a fixed std, a bonus could only pull the actions to the middle of their range.
        self._sizes[1] *= settings.std != "fixed"
        self._logs = np.full(2, math.log(settings.initial_temperature))

    @property
    def values(self) -> np.ndarray:
        """The temperatures of the discrete and of the continuous actions, in scaled rewards."""
        return np.exp(self._logs) * (self._sizes > 0)

    def surplus(self, objective: SoftObjective) -> np.ndarray:
        """Return by how much each state's entropies exceed their targets, [batch, 2]."""
        surplus = to_numpy(objective.present.entropies).copy()
        surplus[:, 1] -= self._settings.target_entropy * self._sizes[1]
        for columns in self._critic.dimensions:
            legal = (to_numpy(objective.parameters[:, columns]) > MASKED).sum(1)
            surplus[:, 0] -= self._settings.entropy_share * np.log(legal)
        return surplus

    def update(self, surplus: np.ndarray, gradient_steps: int) -> None:
        """Move by the mean surplus [2], as far as that many gradient steps allow."""
        shortfall = (-surplus / np.maximum(self._sizes, 1)).clip(-1, 1)
        logs = self._logs + min(TEMPERATURE_RATE * gradient_steps, 1) * np.nan_to_num(shortfall)
        self._logs = logs.clip(math.log(LEAST_TEMPERATURE), math.log(HIGHEST_TEMPERATURE))

    def state_dict(self) -> StateDict:
        return {"logs": self._logs.copy()}

    def load_state_dict(self, state: StateDict) -> None:
        self._logs = state["logs"].copy()


class States(NamedTuple):
    """Replayed steps, with the noise that the policy is to draw its own actions from there."""

    sample: ReplaySample
    noise: np.ndarray

    def part(self, rows: slice) -> "States":
        observations, states, actions, behaviour = (array[rows] for array in self.sample[:4])
        return States(ReplaySample(observations, states, actions, behaviour), self.noise[rows])


class LinearizedObjective:
    """J around the policy's present weights, at one part of a sample.

    `penalty` is the setting `behaviour_penalty`.
    """

    def __init__(
        self, critic: SoftCritic, temperature: Temperature, states: States, penalty: float = 0.0
    ) -> None:
        networks, policy = critic.networks, critic.networks.policy
        self.sample, self.inputs = states.sample, policy.inputs(states.sample)
        self.policy_pass = policy.network.linearize(self.inputs)
        make: Callable[..., SoftObjective] = SoftObjective
        if penalty:
            make = partial(AnchoredObjective, penalty, policy.network.array(self.sample.behaviour))
        self.objective = make(
            critic,
            networks.critic_inputs(states.sample.observations, self.inputs),
            self.policy_pass.outputs,
            policy.network.array(states.noise),
            policy.network.array(temperature.values),
        )
