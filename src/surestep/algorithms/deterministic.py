"""What DDPG and NAF share: fixed noise around a best action, and target networks."""

import numpy as np

from surestep.algorithms.learner import Stateful
from surestep.algorithms.replaying import ReplayLearner
from surestep.errors import InputError, brief
from surestep.maths.arrays import Array
from surestep.maths.drift import Drift
from surestep.nets.workshop import Workshop
from surestep.replay.memory import ReplayMemory
from surestep.settings.replay import Deterministic
from surestep.spaces import Spaces

NOISE_DECAY = 0.85  # of Ornstein-Uhlenbeck noise, as in the DDPG paper


class DeterministicLearner(ReplayLearner):
    settings: Deterministic

    def __init__(self, settings: Deterministic, spaces: Spaces, workshop: Workshop) -> None:
        if spaces.actions.options:
            raise InputError(
                f"{settings.name} needs Box actions, and the action space is "
                f"{brief(spaces.actions.space, 200)}. vracer and racer take discrete ones."
            )
        super().__init__(settings, spaces, workshop)
        # ReF-ER needs each action's own density, which correlated noise does not give.
        self.policy.noise_decay = 0.0 if settings.ratio_clip else NOISE_DECAY
        is_needed = settings.returns == "one_step" and settings.target_delay
        self.followers = {name: each.copy() for name, each in self.networks.items() if is_needed}

    def on_warm(self) -> None:
        self._copy_to_followers()

    def targets(self, memory: ReplayMemory, rows: np.ndarray) -> Array:
        if self.settings.returns != "one_step":
            return super().targets(memory, rows)
        observations = memory.observations.take(memory.after(rows), 0)
        futures = self.state_values(self.followers or self.networks, observations, None)
        discounts = memory.goes_on(rows) * np.float32(self.settings.gamma)
        rewards = memory.rewards(rows) / self.reward_unit.unit
        return self.array(rewards) + self.array(discounts) * futures

    def gradient_step(self, memory: ReplayMemory, rows: np.ndarray) -> Drift:
        drift, delay = super().gradient_step(memory, rows), self.settings.target_delay
        if delay < 1:
            for name, follower in self.followers.items():
                follower.follow(self.networks[name], delay)
        elif self.rules.steps % round(delay) == 0:
            self._copy_to_followers()
        return drift

    def parts(self) -> dict[str, Stateful]:
        return super().parts() | {f"{name}_target": each for name, each in self.followers.items()}

    def _copy_to_followers(self) -> None:
        for name, follower in self.followers.items():
            follower.load_state(self.networks[name].state())
