"""V-RACER and RACER (Novati and Koumoutsakos 2019, arXiv 1807.05827).

One network gives the policy pi and the state value V. Both are fitted to the Retrace targets Q_ret
of replayed steps, under the rules of ReF-ER. With rho = pi(a|s) / mu(a|s), one step's loss is:

    policy:     -min(c_max, rho) (Q_ret - V) log pi(a|s)        the off-policy policy gradient
    value:      (V - V_target)^2 / 2,   where V_target = V + min(1, rho) (Q_ret - V - A)
    advantage:  min(c_max, rho) (Q_ret - V - A)^2 / 2

Each line is differentiated only in log pi, V or A. With L as their sum, ReF-ER makes the loss

    mean(beta * [1 / c_max < rho < c_max] * L + (1 - beta) * KL)

This follows smarties, the authors' program, where that differs from the paper.

For continuous actions V-RACER has A = 0, and RACER has the closed form of `racer.py`. For discrete
actions both have one output y for each option, and A(s, a) = y[a] - sum(pi y).

The network's outputs are the "heads", [batch, 1 + outputs of A] with the value's first, and then
the parameters of pi, [batch, parameter_size].
"""

from typing import Any

import numpy as np

from surestep.algorithms.off_policy import racer
from surestep.algorithms.off_policy.learner import OffPolicyLearner
from surestep.algorithms.off_policy.networks import Gradients, Networks, ValueHeads
from surestep.algorithms.off_policy.refer import Estimates, ReFERReplay
from surestep.data.replay_buffer import ReplaySample
from surestep.maths.arrays import Array, namespace
from surestep.nets.factory import NetworkFactory
from surestep.settings.off_policy import RACER, VRACER
from surestep.spaces import Spaces
from surestep.spaces.actions import ActionCodec


class VRACERLearner(OffPolicyLearner):
    """V-RACER, or with `RACER` settings, RACER."""

    networks: ValueHeads

    def __init__(self, settings: VRACER | RACER, spaces: Spaces, factory: NetworkFactory) -> None:
        self._has_continuous_advantage = isinstance(settings, RACER) and bool(
            spaces.actions.continuous_size
        )
        self.refer = ReFERReplay(self, settings)
        self._caps_at_one = settings.smarties_rules and not settings.ratio_clip
        networks = ValueHeads(settings, spaces, factory, self._initial_heads)
        super().__init__(settings, spaces, factory, networks, self.refer)

    @property
    def _largest_weight(self) -> float:
        """The cap on rho in the loss. With ReF-ER off, the paper has none, and smarties has 1."""
        return 1.0 if self._caps_at_one else self.refer.rules.c_max

    def loss(self, sample: ReplaySample, targets: Array) -> Array:
        """Return the loss of a minibatch whose Retrace targets are `targets`, [batch]."""
        heads, parameters = self.networks.forward(sample)
        log_prob, ratios, kl = self.refer.loss_terms(parameters, sample)
        values, _ = stretched_value(heads[:, 0])
        score = self.policy.distribution.score(parameters.detach(), self.array(sample.actions))
        advantages, _ = self._advantages(heads[:, 1:], parameters.detach(), score, sample)

        weights = ratios.clip(0, self._largest_weight)
        sampled_advantages = (targets - values).detach()
        value_targets = (values + ratios.clip(0, 1) * (sampled_advantages - advantages)).detach()

        policy_loss = -weights * sampled_advantages * log_prob
        value_loss = (values - value_targets) ** 2 / 2
        advantage_loss = weights * (sampled_advantages - advantages) ** 2 / 2
        return self.refer.rules.loss(policy_loss + value_loss + advantage_loss, kl, ratios)

    def gradients(self, sample: ReplaySample, targets: Array) -> tuple[Gradients, Estimates]:
        """Return the gradient of `loss`, written out by hand, and the sample's estimates.

        The loss is differentiated in the network's outputs, and `backward` carries that to the
        weights. `score` is the gradient of log pi(a|s) in the parameters of pi.
        """
        heads, parameters, backward = self.networks.linearize(sample)
        estimates, dv_dhead, da_dheads = self._evaluate(heads, parameters, sample)
        values, advantages, (ratios, near, _, score, kl_gradient) = estimates
        rules = self.refer.rules

        weights, sampled_advantages = ratios.clip(0, self._largest_weight), targets - values
        # The errors are beta * near * (V + A - Q_ret) / batch.
        errors = rules.beta * rules.drop_far(advantages - sampled_advantages, near)
        value_gradient = (ratios.clip(0, 1) * errors * dv_dhead)[:, None]
        advantage_gradients = [(weights * errors)[:, None] * block for block in da_dheads]
        policy_gradient = rules.drop_far(-weights * sampled_advantages, near)[:, None] * score
        policy_gradient = rules.add_penalty(policy_gradient, kl_gradient)
        return backward([value_gradient, *advantage_gradients], policy_gradient), estimates

    def estimates(self, sample: ReplaySample) -> Estimates:
        heads, parameters, _ = self.networks.linearize(sample)
        return self._evaluate(heads, parameters, sample)[0]

    def state_values(self, networks: Networks, observations: np.ndarray, states: Any) -> Array:
        return stretched_value(self.networks.value_head(networks, observations, states))[0]

    def _initial_heads(self, actions: ActionCodec) -> np.ndarray:
        """Return the first outputs of the value head, of y, and of RACER's advantage head."""
        heads = np.zeros(1 + actions.options)
        return (
            np.r_[heads, racer.initial_outputs(actions)]
            if self._has_continuous_advantage
            else heads
        )

    def _evaluate(
        self, heads: Array, parameters: Array, sample: ReplaySample
    ) -> tuple[Estimates, Array, list[Array]]:
        """Return V, A and rho, and the derivatives of V and of A in their heads."""
        importance = self.refer.importance(parameters, sample)
        values, value_slopes = stretched_value(heads[:, 0])
        advantages, slopes = self._advantages(heads[:, 1:], parameters, importance.score, sample)
        return Estimates(values, advantages, importance), value_slopes, slopes

    def _advantages(
        self, heads: Array, parameters: Array, score: Array, sample: ReplaySample
    ) -> tuple[Array, list[Array]]:
        """Return A(s, a) [batch], and its gradient in the advantage heads, as blocks of columns."""
        options, size = self.policy.actions.options, self.policy.actions.continuous_size
        advantages, slopes = namespace(score).zeros_like(score[:, 0]), []
        if options:
            slopes.append(score[:, :options])  # the score of a categorical is one_hot(a) - pi
            advantages = (slopes[0] * heads[:, :options]).sum(1)
        if self._has_continuous_advantage:
            means, log_stds = parameters[:, options:-size], parameters[:, -size:]
            deviations = self.array(sample.actions)[:, -size:] - means
            variances = namespace(means).exp(2 * log_stds)
            continuous, slope = racer.gaussian_advantage(heads[:, options:], deviations, variances)
            advantages, slopes = advantages + continuous, [*slopes, slope]
        return advantages, slopes


def stretched_value(outputs: Array) -> tuple[Array, Array]:
    """Return V and dV/dx, both [batch], for the value head's outputs x, as smarties has it.

        V = sign(x) (100 (|x| + 51) - 100 sqrt(2601 + 100 |x|))

    The slope grows from 2 to 100, so that values can reach the hundreds from small first outputs.
    """
    size = abs(outputs)
    root = (2601 + 100 * size) ** 0.5
    # This is the same V. The difference as it is written above would cancel to three digits.
    return 100 * outputs * (size + 2) / (size + 51 + root), 100 - 5000 / root
