"""Proximal Policy Optimization (Schulman et al. 2017, arXiv 1707.06347)."""

import math

import numpy as np

from surestep.algorithms.learner import Metrics, Stateful
from surestep.algorithms.on_policy.actor_critic import ActorCriticLearner
from surestep.data.batch import Batch
from surestep.maths.arrays import Array, namespace, on_host
from surestep.nets.factory import NetworkFactory
from surestep.nets.network import Inputs, minibatches
from surestep.settings.on_policy import PPO
from surestep.spaces import Spaces
from surestep.util.seeds import Purpose, rng_for


class PPOLearner(ActorCriticLearner):
    settings: PPO

    def __init__(self, settings: PPO, spaces: Spaces, factory: NetworkFactory) -> None:
        super().__init__(settings, spaces, factory)
        self.optimizer = self.policy.network.adam()

    def improve_policy(self, batch: Batch, advantages: np.ndarray) -> Metrics:
        settings, network, distribution = (
            self.settings,
            self.policy.network,
            self.policy.distribution,
        )
        inputs, behaviour, actions = (
            self.policy.inputs(batch),
            *map(on_host, (batch.behaviour, batch.actions)),
        )
        old_log_prob = distribution.log_prob(behaviour, actions)
        columns = [network.array(each) for each in (actions, old_log_prob, advantages)]
        rng = rng_for(self.seed, Purpose.POLICY_MINIBATCHES, self.updates)
        for minibatch in minibatches(inputs, columns, settings.epochs, settings.minibatch, rng):
            if settings.target_kl and self._kl(*minibatch[:3]) > 1.5 * settings.target_kl:
                break
            gradient = self.loss_gradient(*minibatch)
            norm = math.sqrt(gradient @ gradient)
            if math.isfinite(norm):
                shrink = settings.max_gradient_norm / max(norm, settings.max_gradient_norm)
                self.optimizer.step(gradient * shrink, self.learning_rate)

        new = on_host(network.forward(inputs))
        ratios = np.exp(distribution.log_prob(new, actions) - old_log_prob)
        return {
            "kl": float(distribution.kl(behaviour, new).mean()),
            "clip_fraction": float((abs(ratios - 1) > settings.clip_range).mean()),
            "entropy": float(distribution.entropy(behaviour).mean()),
        }

    def loss_gradient(
        self, inputs: Inputs, actions: Array, old_log_prob: Array, advantages: Array
    ) -> Array:
        """Of -mean(min(r A, clip(r) A) + entropy_bonus * entropy): equations 7 and 9."""
        settings, distribution = self.settings, self.policy.distribution
        linear = self.policy.network.linearize(inputs)
        xp, outputs = namespace(actions), linear.outputs
        ratios = xp.exp(distribution.log_prob(outputs, actions) - old_log_prob)
        is_clipped = xp.sign(advantages) * (ratios - 1) > settings.clip_range
        weights = xp.where(is_clipped, 0, ratios * advantages)
        gain = weights[:, None] * distribution.score(outputs, actions)
        if settings.entropy_bonus:
            gain += self.entropy_bonus * distribution.entropy_gradient(outputs)
        return linear.vjp(gain * (-1 / len(gain)))

    def _kl(self, inputs: Inputs, actions: Array, old_log_prob: Array) -> float:
        """Estimated from the minibatch's actions, as mean(r - 1 - log r)."""
        outputs = self.policy.network.forward(inputs)
        log_ratios = on_host(self.policy.distribution.log_prob(outputs, actions) - old_log_prob)
        return float((np.expm1(log_ratios) - log_ratios).mean())

    def named_modules(self) -> dict[str, Stateful]:
        return {**super().named_modules(), "policy_optimizer": self.optimizer}
