"""Actor-Critic with Experience Replay (Wang et al. 2017, arXiv 1611.01224).

The critic is a stochastic duelling network, Q(s, a) = V(s) + A(s, a) - mean(A(s, u)), where the u
are drawn from the policy pi. It is fitted to the Retrace targets Q_ret. With rho = pi / mu, and
one more draw a' whose ratio is rho', the policy's gradient in its distribution's parameters is

    g = min(c, rho) (Q_ret - V) score(a) + max(0, 1 - c / rho') (Q(s, a') - V) score(a')

With k for the gradient of KL(averaged policy || pi), the trust region then takes

    z = g - max(0, (k' g - delta) / |k|^2) k

Discrete actions get the same sampled estimates, so any action space works. The policy's gradient
uses Q_ret, where the paper's has untruncated traces for continuous actions.
"""

from typing import Any

import numpy as np

from surestep.algorithms.learner import Stateful
from surestep.algorithms.off_policy.learner import OffPolicyLearner
from surestep.algorithms.off_policy.networks import Gradients, Networks, TargetNetworks, ValueHeads
from surestep.algorithms.off_policy.refer import Estimates, ReFERReplay
from surestep.algorithms.off_policy.vracer import stretched_value
from surestep.data.replay_buffer import ReplaySample
from surestep.maths.arrays import Array, namespace, to_numpy
from surestep.nets.factory import NetworkFactory
from surestep.nets.network import Inputs
from surestep.settings.off_policy import ACER
from surestep.spaces import Spaces
from surestep.util.seeds import Purpose, rng_for

DRAWS = 5  # of u, the first of which is also a'


class ACERLearner(OffPolicyLearner):
    """ACER. V is a head of the policy's network, and A is a network of its own."""

    settings: ACER
    networks: ValueHeads

    def __init__(self, settings: ACER, spaces: Spaces, factory: NetworkFactory) -> None:
        self.refer = ReFERReplay(self, settings)
        networks = ValueHeads(settings, spaces, factory, lambda _: np.zeros(1))
        inputs = spaces.actions.options + spaces.actions.continuous_size
        options = {"extra_inputs": inputs, "keeps_hidden": True}
        purpose = Purpose.SECOND_CRITIC_WEIGHTS
        networks.add_critic(
            spaces.observations, np.zeros(1), "advantage", purpose=purpose, **options
        )
        super().__init__(settings, spaces, factory, networks, self.refer)
        self._averaged = TargetNetworks({"policy": networks["policy"]}, settings.target_delay)

    def loss(self, sample: ReplaySample, targets: Array) -> Array:
        """Return the loss of a minibatch whose Retrace targets are `targets`, [batch]."""
        heads, parameters = self.networks.forward(sample)
        _, ratios, kl = self.refer.loss_terms(parameters, sample)
        values, held = stretched_value(heads[:, 0])[0], parameters.detach()
        drawn, inputs = self._draw(sample, held)
        advantages = _duelling(self.networks.outputs("advantage", inputs))

        errors = targets - values - advantages[0]
        value_targets = (values + ratios.clip(0, 1) * errors).detach()
        critic_loss = (errors**2 + (values - value_targets) ** 2) / 2
        of_action, of_draw = (targets - values).detach(), advantages[1].detach()
        ascent = self._policy_gradient(sample, held, ratios, of_action, drawn, of_draw)
        return self.refer.rules.loss(critic_loss - (ascent * parameters).sum(1), kl, ratios)

    def gradients(self, sample: ReplaySample, targets: Array) -> tuple[Gradients, Estimates]:
        """Return the gradient of `loss`, written out by hand, and the sample's estimates."""
        heads, parameters, backward = self.networks.linearize(sample)
        importance, rules = self.refer.importance(parameters, sample), self.refer.rules
        (values, slopes), (ratios, near, *_) = stretched_value(heads[:, 0]), importance
        drawn, inputs = self._draw(sample, parameters)
        linear, xp = self.networks["advantage"].linearize(inputs), namespace(values)
        advantages = _duelling(linear.outputs)

        errors = rules.beta * rules.drop_far(values + advantages[0] - targets, near)[:, None]
        in_value = errors * ((1 + ratios.clip(0, 1)) * slopes)[:, None]
        in_advantages = xp.vstack([errors, *[errors * (-1 / DRAWS)] * DRAWS])
        z = self._policy_gradient(
            sample, parameters, ratios, targets - values, drawn, advantages[1]
        )
        descent = rules.drop_far(-xp.ones_like(values), near)[:, None] * z
        gradients = backward([in_value], rules.add_penalty(descent, importance.kl_gradient))
        gradients["advantage"] = linear.vjp(in_advantages)
        return gradients, Estimates(values, advantages[0], importance)

    def _policy_gradient(
        self,
        sample: ReplaySample,
        parameters: Array,
        ratios: Array,
        advantages: Array,
        drawn: Array,
        drawn_advantages: Array,
    ) -> Array:
        """Return z, [batch, parameter_size]."""
        distribution, c = self.policy.distribution, self.settings.truncation
        log_probs = (
            distribution.log_prob(x, drawn) for x in (parameters, self.array(sample.behaviour))
        )
        correction = (1 - c / self.refer.rules.ratios(*log_probs)).clip(0) * drawn_advantages
        score = distribution.score(parameters, self.array(sample.actions))
        g = (ratios.clip(0, c) * advantages)[:, None] * score
        g += correction[:, None] * distribution.score(parameters, drawn)

        averaged = self.policy.split(self._averaged["policy"].forward(self.policy.inputs(sample)))[
            1
        ]
        k = distribution.kl_gradient(averaged, parameters, of_new=True)
        excess = ((k * g).sum(1) - self.settings.max_kl).clip(0)
        return g - (excess / ((k * k).sum(1) + 1e-12))[:, None] * k

    def _draw(self, sample: ReplaySample, parameters: Array) -> tuple[Array, Inputs]:
        """Return a' [batch, action_size], and A's inputs at the stored action and at each u."""
        distribution, codec, count = self.policy.distribution, self.policy.actions, len(parameters)
        rng = rng_for(self.seed, Purpose.ACTIONS, self.strategy.gradient_steps)
        repeated = np.tile(to_numpy(parameters), (DRAWS, 1))
        draws = distribution.sample(repeated, distribution.noise(rng, len(repeated)))
        actions = np.vstack([sample.actions, draws], dtype=np.float32)
        columns = [
            actions[:, [dimension]] == np.arange(x.stop - x.start)
            for dimension, x in enumerate(codec.option_columns)
        ]
        continuous = actions[:, len(columns) :]
        columns.append(np.tanh(continuous) if codec.style == "squashed" else continuous)
        states: Inputs = self.networks.critic_inputs(np.tile(sample.observations, (1 + DRAWS, 1)))
        inputs = states.extended(self.array(np.hstack(columns, dtype=np.float32)))
        return self.array(actions[count : 2 * count]), inputs

    def estimates(self, sample: ReplaySample) -> Estimates:
        heads, parameters, _ = self.networks.linearize(sample)
        importance = self.refer.importance(parameters, sample)
        advantages = _duelling(
            self.networks["advantage"].forward(self._draw(sample, parameters)[1])
        )
        return Estimates(stretched_value(heads[:, 0])[0], advantages[0], importance)

    def state_values(self, networks: Networks, observations: np.ndarray, states: Any) -> Array:
        return stretched_value(self.networks.value_head(networks, observations, states))[0]

    def gradient_step(self, rows: np.ndarray, targets: Array) -> None:
        super().gradient_step(rows, targets)
        self._averaged.after_steps(1, self.strategy.gradient_steps)

    def end_warmup(self) -> None:
        self._averaged.copy_weights()
        super().end_warmup()

    def stateful_modules(self) -> dict[str, Stateful]:
        return super().stateful_modules() | {"averaged_policy": self._averaged["policy"]}


def _duelling(outputs: Array) -> Array:
    """Return Q - V of the stored action and of a', [2, batch], from A's outputs."""
    outputs = outputs.reshape(1 + DRAWS, -1)
    return outputs[:2] - outputs[1:].mean(0)
