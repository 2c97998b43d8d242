"""What DDPG and NAF share: fixed noise around a best action, and target networks."""

from collections.abc import Callable, Iterator

import numpy as np

from surestep.algorithms.learner import Stateful
from surestep.algorithms.off_policy.base import ReplayLearner
from surestep.data.replay_buffer import ReplayBuffer
from surestep.errors import InputError, brief
from surestep.maths.arrays import Array
from surestep.nets.factory import NetworkFactory
from surestep.settings.off_policy import DDPG, NAF
from surestep.spaces import Spaces
from surestep.util.machine import in_a_thread

NOISE_DECAY = 0.85  # of Ornstein-Uhlenbeck noise, as in the DDPG paper
# A group of steps is at most this share of the 1 / rate steps that the targets lag anyway.
ADDED_LAG, LARGEST_GROUP = 0.05, 10


class DeterministicLearner(ReplayLearner):
    settings: DDPG | NAF

    def __init__(self, settings: DDPG | NAF, spaces: Spaces, factory: NetworkFactory) -> None:
        if spaces.actions.options:
            raise InputError(
                f"{settings.name} needs Box actions, and the action space is "
                f"{brief(spaces.actions.space, 200)}. vracer and racer take discrete ones."
            )
        super().__init__(settings, spaces, factory)
        # ReF-ER needs each action's own density, which correlated noise does not give.
        self.policy.noise_decay = 0.0 if settings.ratio_clip else NOISE_DECAY
        self.reads_stored_targets = settings.returns != "one_step"
        is_needed = settings.target_delay and not self.reads_stored_targets
        self.followers = {name: each.copy() for name, each in self.networks.items() if is_needed}

    def on_warm(self) -> None:
        self._copy_to_followers()

    def targets(self, memory: ReplayBuffer, minibatches: np.ndarray) -> Iterator[Array]:
        delay = self.settings.target_delay
        if self.reads_stored_targets:
            yield from super().targets(memory, minibatches)
        elif 0 < delay <= ADDED_LAG / 2:
            yield from self._targets_ahead(memory, minibatches)
        else:
            for rows in minibatches:
                yield self._one_step(memory, rows)
                if delay < 1:
                    self._follow(delay)
                elif self.rules.steps % round(delay) == 0:
                    self._copy_to_followers()

    def named_modules(self) -> dict[str, Stateful]:
        return super().named_modules() | {
            f"{name}_target": each for name, each in self.followers.items()
        }

    def _targets_ahead(self, memory: ReplayBuffer, minibatches: np.ndarray) -> Iterator[Array]:
        """Slow target networks move once for a few steps, whose targets another core computes."""
        rate = self.settings.target_delay
        size = int(min(ADDED_LAG / rate, LARGEST_GROUP))
        groups = [minibatches[first : first + size] for first in range(0, len(minibatches), size)]

        def start(group: np.ndarray) -> Callable[[], Array]:
            if self.policy.network.is_portable:
                return in_a_thread(
                    lambda: self._one_step(memory, group.ravel()).reshape(group.shape)
                )
            return lambda: [self._one_step(memory, rows) for rows in group]

        awaited = start(groups[0])
        for number, group in enumerate(groups, 1):
            ready = awaited()
            self._follow(1 - (1 - rate) ** len(group))
            if number < len(groups):
                awaited = start(groups[number])
            yield from ready

    def _one_step(self, memory: ReplayBuffer, rows: np.ndarray) -> Array:
        observations = memory.observations.take(memory.after(rows), 0)
        futures = self.state_values(self.followers or self.networks, observations, None)
        discounts = memory.goes_on(rows) * np.float32(self.settings.gamma)
        rewards = memory.rewards(rows) / self.reward_unit.unit
        return self.array(rewards) + self.array(discounts) * futures

    def _follow(self, share: float) -> None:
        for name, follower in self.followers.items():
            follower.follow(self.networks[name], share)

    def _copy_to_followers(self) -> None:
        for name, follower in self.followers.items():
            follower.load_state_dict(self.networks[name].state_dict())
