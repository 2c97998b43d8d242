"""The setting `limits` in TRPO and PPO: a critic and advantages for each cost."""

import numpy as np

from surestep.algorithms.costs import EpisodeCosts
from surestep.algorithms.learner import Stateful, UpdateContext
from surestep.algorithms.on_policy.critic import Critic, make_critic
from surestep.data.batch import Batch
from surestep.maths.arrays import Array
from surestep.nets.factory import NetworkFactory
from surestep.nets.policy import Policy
from surestep.settings.limits import limits_of
from surestep.spaces import Spaces


class CostCritics:
    """A critic like the reward's for each cost. `episodes` follows the costs themselves."""

    def __init__(
        self, like: Critic, spaces: Spaces, policy: Policy, factory: NetworkFactory
    ) -> None:
        limits = limits_of(like.settings)
        off = {
            "fit_horizon": False,
            "seek_novelty": False,
            "hold_when_solved": False,
            "reward_clip": None,
        }
        settings = like.settings.replace(**off, normalize_rewards=True)
        self._critics = [make_critic(settings, spaces, policy, factory, like) for _ in limits]
        self.episodes = EpisodeCosts(limits)

    @property
    def units(self) -> np.ndarray:
        """What each critic counts as 1, in the environment's units of cost, [limits]."""
        return np.array([critic.reward_scale.scale for critic in self._critics])

    def update(
        self, batch: Batch, steps: Batch, traces: Array, updates: int, progress: float
    ) -> list[np.ndarray]:
        """Return each cost's advantages [steps] in its critic's unit, and then fit the critics.

        `steps` are the new batch's and any that are reused. `traces` are as in `Batch.advantages`.
        """
        self.episodes.take_in(batch)
        found = []
        for cost, critic in enumerate(self._critics):
            critic.take_in(batch.paid_in(cost), is_first=not updates)
            paid = critic.in_own_unit(steps.paid_in(cost))
            prediction = critic.predict(paid)
            paid = critic.centered(paid, prediction, traces)
            found.append(paid.advantages(*prediction[:2], critic.gamma, critic.gae_lambda, traces))
            targets = critic.value_targets(paid, prediction, found[-1], traces)
            critic.start_fit(prediction.inputs, targets, updates, UpdateContext(progress))()
        return found

    def take_in_demonstrations(self, batch: Batch) -> None:
        for cost, critic in enumerate(self._critics):
            critic.take_in_demonstrations(batch.paid_in(cost))

    def stateful_modules(self) -> dict[str, Stateful]:
        return {"episode_costs": self.episodes} | {
            f"cost_{cost}_{name}": module
            for cost, critic in enumerate(self._critics)
            for name, module in critic.stateful_modules().items()
        }
