"""What TRPO, NPG and PPO share: generalised advantages, and a critic fitted beside the step."""

from abc import abstractmethod
from dataclasses import replace
from functools import partial

import numpy as np

from surestep.algorithms.learner import BaseLearner, Metrics, Stateful
from surestep.algorithms.on_policy.critic import Critic, Lesson, LinearCritic, NetworkCritic
from surestep.algorithms.on_policy.horizon import Horizon
from surestep.algorithms.reward_scaling import RewardScale
from surestep.data.batch import Batch
from surestep.maths.returns import explained_variance, standardized
from surestep.nets.factory import NetworkFactory
from surestep.settings.on_policy import OnPolicyAlgorithm
from surestep.spaces import Spaces
from surestep.util.seeds import Purpose, rng_for


class ActorCriticLearner(BaseLearner):
    settings: OnPolicyAlgorithm
    needs_second_derivative = False

    def __init__(
        self, settings: OnPolicyAlgorithm, spaces: Spaces, factory: NetworkFactory
    ) -> None:
        super().__init__(settings, spaces, factory)
        self.critic: Critic
        if settings.critic == "linear":
            self.critic = LinearCritic(settings, spaces, self.policy)
        else:
            self.critic = NetworkCritic(settings, spaces, self.policy, factory)
        self.reward_scale = RewardScale(settings.normalize_rewards)
        action_dimensions = spaces.actions.distribution.action_size
        self.horizon = Horizon(settings, spaces.observations.continuous, action_dimensions)
        if settings.critic_only:
            self.normalizers.append(self.critic.normalizer)
        if factory.made:
            self.policy.try_derivatives(self.needs_second_derivative)

    @abstractmethod
    def improve_policy(self, batch: Batch, advantages: np.ndarray) -> Metrics: ...

    def update(self, batch: Batch) -> Metrics:
        if clip := self.settings.reward_clip:
            batch = replace(batch, rewards=batch.rewards.clip(-clip, clip))
        if self.settings.fit_horizon and not self.updates:
            self.horizon.fit(batch)
        self.reward_scale.update(batch, self.horizon.gamma)
        inputs = self.critic.inputs(batch.observations, batch.states, batch.times)
        values = self.critic.values(inputs)
        advantages, targets = self._advantages_and_targets(batch, values)
        rng = rng_for(self.seed, Purpose.MINIBATCHES, self.updates)
        lesson = Lesson(inputs, targets, self.learning_rate, rng)
        finish_the_fit = self.critic.start_fit(lesson, self.submit)
        metrics = self.improve_policy(batch, standardized(advantages))
        finish_the_fit()
        explained = explained_variance(values, targets)
        metrics |= {"gamma": self.horizon.gamma} if self.settings.fit_horizon else {}
        return {**metrics, "explained_variance": explained, "batch_size": len(batch)}

    def values(self, observations: np.ndarray, states: np.ndarray) -> np.ndarray:
        inputs = self.critic.inputs(observations, states, np.zeros(len(states)))
        return self.critic.values(inputs) * self.reward_scale.unit

    def named_modules(self) -> dict[str, Stateful]:
        parts = {
            **super().named_modules(),
            **self.critic.named_modules(),
            "reward_scale": self.reward_scale,
        }
        if self.settings.critic_only:
            parts["critic_normalizer"] = self.critic.normalizer
        if self.settings.fit_horizon:
            parts["horizon"] = self.horizon
        return parts

    @property
    def learning_rate(self) -> float:
        settings = self.settings
        return self.scheduled(settings.learning_rate, settings.final_learning_rate_fraction)

    @property
    def entropy_bonus(self) -> float:
        has_ended = self.progress >= (self.settings.entropy_until or 1)
        return 0.0 if has_ended else self.settings.entropy_bonus

    def _advantages_and_targets(
        self, batch: Batch, values: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        settings = self.settings
        last = batch.last_observations, batch.last_states, batch.times[batch.last_rows] + 1
        last_values = self.critic.values(self.critic.inputs(*last))
        scaled = replace(batch, rewards=batch.rewards / self.reward_scale.unit)
        estimate = partial(scaled.advantages, values, last_values, self.horizon.gamma)
        advantages = estimate(self.horizon.gae_lambda)
        if settings.value_target == "lambda":
            return advantages, values + advantages
        return advantages, values + estimate(1.0 if settings.value_target == "monte_carlo" else 0.0)
