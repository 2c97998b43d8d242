"""The search for a sparse reward, before a learner has anything to learn from.

While every reward is the same, apart from a cost of effort, the data can only teach the policy to
keep still, and it would never find the goal. So the policy of Soft TRPO and SAC stays as it is, and
its noise is held for long stretches, which carries the system far. TRPO and PPO seek novelty.
"""

import numpy as np

from surestep.errors import log
from surestep.nets.exploration import HeldNoise
from surestep.nets.network import StateDict

LONGEST_HOLD = 64  # steps
TOLERANCE = 1e-4  # of the largest reward: rounding to float32 stays well below it


class Search:
    """Decides when there is something to learn. `is_over` is then True for good."""

    def __init__(self) -> None:
        self.is_over = self._has_told = False

    def noise(self, size: int) -> HeldNoise:
        """Return the exploration noise. Once the search is over it is white, which learns more."""
        return HeldNoise(size, exponent=1.0, longest=1 if self.is_over else LONGEST_HOLD)

    def examine(self, rewards: np.ndarray, actions: np.ndarray) -> bool:
        """End the search, unless rewards = c - sum(w a^2 + v |a|) for some c, w >= 0 and v >= 0.

        Args:
            rewards: [steps].
            actions: [steps, size], the continuous actions, with 0 at the middle of their range.

        Returns:
            Whether the steps were enough to tell.
        """
        terms = np.hstack([np.ones((len(rewards), 1)), -(actions**2), -abs(actions)])
        if len(rewards) < 2 * terms.shape[1]:  # so few would fit by chance
            return False
        weights, tolerance = np.linalg.lstsq(terms, rewards)[0], TOLERANCE * abs(rewards).max()
        weights[1:] = weights[1:].clip(0)
        self.is_over |= bool(abs(terms @ weights - rewards).max() > tolerance)
        return True

    def tell_if_under_way(self, steps: int) -> None:
        """Say once that the policy is waiting, since it would else seem to be broken."""
        if not (self.is_over or self._has_told):
            self._has_told = True
            log.warning(
                f"In {steps:,} steps, no episode has terminated and no reward has differed, except "
                "by the size of the actions. The policy will search, unchanged, until one does."
            )

    def state_dict(self) -> StateDict:
        return {"is_over": np.array(self.is_over)}

    def load_state_dict(self, state: StateDict) -> None:
        self.is_over = bool(state["is_over"])
