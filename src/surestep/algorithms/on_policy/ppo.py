"""Proximal Policy Optimization (Schulman et al. 2017, arXiv 1707.06347).

With r = pi(a|s) / pi_old(a|s), Adam minimises this loss on minibatches (equations 7 and 9):

    -mean(min(r A, clip(r, 1 - clip_range, 1 + clip_range) A) + entropy_bonus * entropy)

The loss also has the `bound_penalty`. The critic is a network of its own, fitted as for TRPO.
With `limits`, A is the reward's advantage less each cost's, times its Lagrange multiplier.
"""

import math
from functools import partial

import numpy as np

from surestep.algorithms.costs import Multipliers
from surestep.algorithms.learner import BaseLearner, Metrics, Stateful
from surestep.algorithms.on_policy.bound_penalty import BoundPenalty
from surestep.algorithms.on_policy.cost_critics import CostCritics
from surestep.algorithms.on_policy.critic import make_critic
from surestep.data.batch import Batch
from surestep.maths.arrays import Array, namespace, precise_beside
from surestep.maths.statistics import standardized
from surestep.maths.trust_region import Rejection
from surestep.nets.factory import NetworkFactory
from surestep.nets.network import Inputs, minibatches
from surestep.settings.limits import limits_of
from surestep.settings.on_policy import PPO
from surestep.spaces import Spaces
from surestep.util.seeds import Purpose, rng_for


class PPOLearner(BaseLearner):
    """PPO with the clipped objective and generalised advantage estimation."""

    settings: PPO
    takes_batches_on_device = True

    def __init__(self, settings: PPO, spaces: Spaces, factory: NetworkFactory) -> None:
        super().__init__(settings, spaces, factory)
        self.critic = make_critic(settings, spaces, self.policy, factory)
        self.normalizers += self.critic.own_normalizers
        limits = limits_of(settings)
        self.costs = CostCritics(self.critic, spaces, self.policy, factory) if limits else None
        self._multipliers = Multipliers(len(limits))
        self.policy.check_derivatives(needs_second=False)
        self.optimizer = self.policy.network.adam()
        self._bound_penalty = BoundPenalty.of(settings.bound_penalty, self.policy.actions)

    def update(self, batch: Batch) -> Metrics:
        """Run one iteration of PPO (algorithm 1)."""
        critic = self.critic
        critic.take_in(batch, is_first=not self.updates)
        is_solved = not self.costs and critic.finds_solved(batch)
        batch = critic.in_own_unit(batch)
        prediction = critic.predict(batch)
        paid = critic.centered(batch, prediction)
        advantages = paid.advantages(
            prediction.values, prediction.last_values, critic.gamma, critic.gae_lambda
        )
        targets = critic.value_targets(paid, prediction, advantages)
        finish_fit = critic.start_fit(prediction.inputs, targets, self.updates, self.loop_context)
        advantages = critic.for_the_policy(batch, advantages, self.updates, self.progress)
        metrics = Metrics()
        if self.costs:
            of_costs = self.costs.update(batch, batch, None, self.updates, self.progress)
            self._multipliers.update(self.costs.episodes)
            advantages = advantages - self._multipliers.values @ np.array(of_costs)
            metrics = self.costs.episodes.report()
        metrics = self.improve_policy(batch, standardized(advantages), is_solved) | metrics
        if is_solved:
            metrics["rejection"] = Rejection.NOTHING_TO_GAIN.value
        finish_fit()
        return metrics | critic.metrics(prediction.values, targets)

    def improve_policy(
        self, batch: Batch, advantages: np.ndarray, is_solved: bool = False
    ) -> Metrics:
        """Take Adam steps on the clipped loss for some passes over the batch, or none if solved."""
        settings, network, distribution = (
            self.settings,
            self.policy.network,
            self.policy.distribution,
        )
        inputs, precise = self.policy.inputs(batch), partial(precise_beside, batch.actions)
        behaviour, actions = precise(batch.behaviour), precise(batch.actions)
        old_log_prob = distribution.log_prob(behaviour, actions)
        columns = [network.array(each) for each in (actions, old_log_prob, advantages)]
        rng = rng_for(self.seed, Purpose.POLICY_MINIBATCHES, self.updates)
        final_fraction = settings.final_learning_rate_fraction
        learning_rate = self.scheduled(settings.learning_rate, final_fraction)
        epochs = 0 if is_solved else settings.epochs
        for minibatch in minibatches(inputs, columns, epochs, settings.minibatch, rng):
            if settings.target_kl and self._estimated_kl(*minibatch[:3]) > 1.5 * settings.target_kl:
                break
            gradient = self.loss_gradient(*minibatch)
            norm = math.sqrt(gradient @ gradient)
            if math.isfinite(norm):
                shrink = settings.max_gradient_norm / max(norm, settings.max_gradient_norm)
                self.optimizer.step(gradient * shrink, learning_rate)

        new = precise(network.forward(inputs))
        ratios = namespace(new).exp(distribution.log_prob(new, actions) - old_log_prob)
        return {
            "kl": float(distribution.kl(behaviour, new).mean()),
            "clip_fraction": float(precise(abs(ratios - 1) > settings.clip_range).mean()),
            "entropy": float(distribution.entropy(behaviour).mean()),
        }

    def loss_gradient(
        self, inputs: Inputs, actions: Array, old_log_prob: Array, advantages: Array
    ) -> Array:
        """Return the loss's gradient on one minibatch, [weights]. A clipped step gives none."""
        settings, distribution = self.settings, self.policy.distribution
        linear = self.policy.network.linearize(inputs)
        xp, outputs = namespace(actions), linear.outputs
        ratios = xp.exp(distribution.log_prob(outputs, actions) - old_log_prob)
        is_clipped = xp.sign(advantages) * (ratios - 1) > settings.clip_range
        weights = xp.where(is_clipped, 0, ratios * advantages)
        ascent = weights[:, None] * distribution.score(outputs, actions)
        if bonus := settings.entropy_bonus_at(self.progress):
            ascent += bonus * distribution.entropy_gradient(outputs)
        if self._bound_penalty:
            ascent -= self._bound_penalty.gradient(outputs)
        return linear.vjp(ascent * (-1 / len(ascent)))

    def take_in_demonstrations(self, batch: Batch) -> None:
        self.critic.take_in_demonstrations(batch)
        if self.costs:
            self.costs.take_in_demonstrations(batch)

    def values(self, observations: np.ndarray, states: np.ndarray) -> np.ndarray:
        return self.critic.unscaled_values(observations, states)

    def stateful_modules(self) -> dict[str, Stateful]:
        modules = super().stateful_modules() | self.critic.stateful_modules()
        if self.costs:
            modules |= self.costs.stateful_modules() | {"multipliers": self._multipliers}
        return modules | {"policy_optimizer": self.optimizer}

    def _estimated_kl(self, inputs: Inputs, actions: Array, old_log_prob: Array) -> float:
        """Estimate KL(pi_old || pi) from the minibatch's actions, as mean(r - 1 - log r)."""
        outputs = self.policy.network.forward(inputs)
        log_ratios = self.policy.distribution.log_prob(outputs, actions) - old_log_prob
        log_ratios = precise_beside(log_ratios, log_ratios)
        return float((namespace(log_ratios).expm1(log_ratios) - log_ratios).mean())
