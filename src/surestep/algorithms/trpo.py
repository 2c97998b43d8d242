"""Trust Region Policy Optimization (Schulman et al. 2015) with generalised advantages."""

from collections.abc import Callable
from functools import partial

import numpy as np

from surestep.algorithms.critic import Critic, CriticFit
from surestep.algorithms.learner import Learner, Metrics, Stateful
from surestep.algorithms.reward_scale import RewardScale
from surestep.algorithms.surrogate import PolicySurrogate
from surestep.maths.arrays import Array
from surestep.maths.returns import explained_variance, generalized_advantages, standardized
from surestep.maths.trust_region import TrustRegion, trust_region_step
from surestep.nets.network import State
from surestep.nets.policy import Policy
from surestep.rollout.batch import Batch, Ending
from surestep.seeds import Purpose, random_stream
from surestep.settings.algorithms import TRPO
from surestep.spaces import Spaces

MIN_FISHER_ROWS = 512


class TRPOLearner(Learner):
    def __init__(self, settings: TRPO, spaces: Spaces, seed: int, fast: bool) -> None:
        self.settings, self.seed = settings, seed
        self.policy = Policy(settings, spaces, seed, fast)
        self.critic = Critic(spaces.observations.size, settings.hidden, seed, fast)
        self.reward_scale = RewardScale(settings.gamma, settings.normalize_rewards)

    def update(self, batch: Batch) -> Metrics:
        inputs = self.policy.inputs(batch.observations)
        self.reward_scale.update(batch)
        values = self.critic.values(inputs)
        advantages, targets = self._advantages_and_targets(batch, values)
        fitted_critic = self._start_critic_fit(inputs, targets)

        surrogate = PolicySurrogate(
            self.policy, inputs, batch, standardized(advantages), self._fisher_rows(len(batch))
        )
        region = self._region()
        step = trust_region_step(surrogate, self.policy.network.parameters(), region)
        self.policy.network.set_parameters(step.parameters)

        self.critic.adopt(fitted_critic())
        # Last, so that the whole update saw the statistics that the rollout saw.
        self.policy.normalizer.update(batch.observations)
        return {
            "kl": step.kl,
            "max_kl": region.max_kl,
            "accepted": step.accepted,
            "rejection": step.rejection.value if step.rejection else None,
            "backtracks": step.backtracks,
            "improvement": step.improvement,
            "entropy": surrogate.entropy(),
            "explained_variance": explained_variance(values, targets),
            "batch_size": len(batch),
        }

    def steps_wanted(self) -> int:
        return self.settings.batch_size

    def values(self, observations: np.ndarray) -> np.ndarray:
        return self.critic.values(self.policy.inputs(observations)) * self.reward_scale.unit

    def parts(self) -> dict[str, Stateful]:
        return {
            "policy": self.policy.network,
            "normalizer": self.policy.normalizer,
            "critic": self.critic.network,
            "critic_optimizer": self.critic.optimizer,
            "reward_scale": self.reward_scale,
        }

    def _advantages_and_targets(
        self, batch: Batch, values: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        settings = self.settings
        bootstraps = self.critic.values(self.policy.inputs(batch.last_observations))
        bootstraps[batch.endings == Ending.TERMINATED] = 0
        rewards = batch.rewards / self.reward_scale.unit
        estimate = partial(
            generalized_advantages, rewards, values, batch.last_rows, bootstraps, settings.gamma
        )
        advantages = estimate(settings.gae_lambda)
        if settings.value_target == "lambda":
            return advantages, values + advantages
        return advantages, values + estimate(1.0 if settings.value_target == "monte_carlo" else 0.0)

    def _start_critic_fit(
        self, inputs: Array, targets: np.ndarray
    ) -> Callable[[], tuple[State, State]]:
        settings = self.settings
        fit = CriticFit(
            self.critic.network,
            self.critic.optimizer,
            inputs,
            targets,
            settings.critic_epochs,
            settings.critic_minibatch,
            self.scheduled(settings.learning_rate, settings.final_learning_rate_fraction),
            random_stream(self.seed, Purpose.MINIBATCHES, self.updates),
        )
        return self.submit(fit) if self.critic.network.is_portable else fit

    def _fisher_rows(self, rows: int) -> np.ndarray | None:
        count = max(MIN_FISHER_ROWS, round(self.settings.fisher_fraction * rows))
        if count >= rows:
            return None
        return random_stream(self.seed, Purpose.FISHER_ROWS, self.updates).permutation(rows)[:count]

    def _region(self) -> TrustRegion:
        settings = self.settings
        assert settings.max_kl is not None  # the agent has resolved it
        return TrustRegion(
            max_kl=self.scheduled(settings.max_kl, settings.final_kl_fraction),
            damping=settings.damping,
            cg_iterations=settings.cg_iterations,
            backtrack_ratio=settings.backtrack_ratio,
            max_backtracks=settings.max_backtracks,
            accept_ratio=settings.accept_ratio,
        )
