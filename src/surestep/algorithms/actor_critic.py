"""What TRPO, NPG and PPO share: generalised advantages, and a critic fitted beside the step."""

from abc import abstractmethod
from dataclasses import replace
from functools import partial

import numpy as np

from surestep.algorithms.critic import Critic, Lesson, NetworkCritic
from surestep.algorithms.horizon import Horizon
from surestep.algorithms.learner import BaseLearner, Metrics, Stateful
from surestep.algorithms.linear_critic import LinearCritic
from surestep.algorithms.reward_scale import RewardScale
from surestep.maths.returns import explained_variance, standardized
from surestep.nets.workshop import Workshop
from surestep.rollout.batch import Batch
from surestep.seeds import Purpose, random_stream
from surestep.settings.algorithms import ActorCritic
from surestep.spaces import Spaces


class ActorCriticLearner(BaseLearner):
    settings: ActorCritic
    needs_second_derivative = False

    def __init__(self, settings: ActorCritic, spaces: Spaces, workshop: Workshop) -> None:
        super().__init__(settings, spaces, workshop)
        self.critic: Critic
        if settings.critic == "linear":
            self.critic = LinearCritic(settings, spaces, self.policy)
        else:
            self.critic = NetworkCritic(settings, spaces, self.policy, workshop)
        self.reward_scale = RewardScale(settings.normalize_rewards)
        joints = spaces.actions.family.action_size
        self.horizon = Horizon(settings, spaces.observations.continuous, joints)
        if settings.critic_only:
            self.normalizers.append(self.critic.normalizer)
        if workshop.made:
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
        stream = random_stream(self.seed, Purpose.MINIBATCHES, self.updates)
        lesson = Lesson(inputs, targets, self.learning_rate, stream)
        finish_the_fit = self.critic.start_fit(lesson, self.submit)
        metrics = self.improve_policy(batch, standardized(advantages))
        finish_the_fit()
        explained = explained_variance(values, targets)
        metrics |= {"gamma": self.horizon.gamma} if self.settings.fit_horizon else {}
        return {**metrics, "explained_variance": explained, "batch_size": len(batch)}

    def values(self, observations: np.ndarray, states: np.ndarray) -> np.ndarray:
        inputs = self.critic.inputs(observations, states, np.zeros(len(states)))
        return self.critic.values(inputs) * self.reward_scale.unit

    def parts(self) -> dict[str, Stateful]:
        parts = {
            **super().parts(),
            **self.critic.parts(),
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
