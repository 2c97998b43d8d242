"""Hindsight experience replay (Andrychowicz et al. 2017, arXiv 1707.01495).

A goal environment observes an `achieved_goal` and a `desired_goal`, and its `compute_reward` gives
the reward of any pair of them. A replayed step can then pretend that a goal which was achieved
later in its episode was the desired one. So even a failed episode shows how to reach something.
"""

from typing import NamedTuple

import numpy as np

from surestep.data.batch import Batch
from surestep.data.replay_buffer import ReplayBuffer
from surestep.errors import USER_ERRORS, InputError, brief, log, summary
from surestep.nets.network import StateDict
from surestep.spaces.goals import GoalReward, goal_leaves
from surestep.spaces.observations import ObservationCodec

RELABELLED_SHARE = 0.8
# Rounding to float32 may carry a few steps over a threshold of distance.
LEAST_AGREEMENT = 0.9


class Hindsight:
    """Draws new goals for replayed steps. `compute_reward` must be set before it is used."""

    def __init__(self, codec: ObservationCodec) -> None:
        leaves = goal_leaves(codec)
        assert leaves is not None  # the settings have checked it
        self.achieved, self.desired = leaves
        self.compute_reward: GoalReward | None = None
        self._is_checked = self._is_off = False

    def draw(
        self, replay: ReplayBuffer, rows: np.ndarray, rng: np.random.Generator
    ) -> "Goals | None":
        """Give four rows of five a goal that their episode achieved after them.

        A step that terminates keeps its goal, since it would not have ended for another one.
        """
        if self._is_off:
            return None
        later = replay.rows_after(rows) * replay.goes_on(rows)
        samples = np.flatnonzero((rng.random(len(rows)) < RELABELLED_SHARE) & (later > 0))
        sources = (rows[samples] + 1 + rng.integers(later[samples])) % replay.size
        goals = replay.observations[sources, self.achieved.columns]
        return Goals(self, samples, goals) if len(samples) else None

    def rewards(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        """Return the rewards [batch] of flat goals [batch, width]."""
        if self.compute_reward is None:
            raise InputError(
                "This agent learns with hindsight, so it needs the environment's compute_reward. "
                "Pass that to Agent.load, as compute_reward=."
            )
        goals = self.achieved.decode(achieved), self.achieved.decode(desired)
        infos = np.array([{} for _ in achieved])
        rewards = np.asarray(self.compute_reward(*goals, infos), np.float64)
        if rewards.size != len(achieved):
            raise ValueError(f"it returned {brief(rewards)} for {len(achieved)} pairs of goals")
        return rewards.ravel()

    def check(self, batch: Batch) -> float | None:
        """Compare the first batch's rewards with `compute_reward`'s, and give up if they differ.

        Returns the reward of reaching a goal after that comparison has passed, and otherwise None.
        """
        if self._is_checked:
            return None
        following = np.roll(batch.observations, -1, 0)
        following[batch.last_rows] = batch.last_observations
        achieved = following[:, self.achieved.columns]
        try:
            rewards = self.rewards(achieved, batch.observations[:, self.desired[0].columns])
            reached = float(abs(self.rewards(achieved, achieved)).max())
            agrees = np.isclose(rewards, batch.rewards, 1e-3, 1e-4).mean() >= LEAST_AGREEMENT
            problem = None if agrees else "its rewards are not those that `step` returned"
        except InputError:
            raise
        except USER_ERRORS as error:
            problem = summary(error)
        self._is_checked, self._is_off = True, problem is not None
        if problem:
            log.warning(
                f"Hindsight replay is off, because compute_reward cannot be used ({problem}). It "
                "must take batches of goals, need no info, and give the rewards that the agent "
                "gets from any wrappers. Pass hindsight=False to learn without it."
            )
            return None
        return reached

    def state_dict(self) -> StateDict:
        return {"flags": np.array([self._is_checked, self._is_off])}

    def load_state_dict(self, state: StateDict) -> None:
        self._is_checked, self._is_off = state["flags"].tolist()


class Goals(NamedTuple):
    """New `goals` [count, width], for the `samples` [count] of a minibatch."""

    hindsight: Hindsight
    samples: np.ndarray
    goals: np.ndarray

    def rewards(self, next_observations: np.ndarray) -> np.ndarray:
        """Return those samples' new rewards, given the whole minibatch's next observations."""
        achieved = next_observations[self.samples, self.hindsight.achieved.columns]
        return self.hindsight.rewards(achieved, self.goals)

    def relabel(self, *observations: np.ndarray) -> None:
        """Write the goals into the minibatch's flat observations, in place."""
        for rows in observations:
            for leaf in self.hindsight.desired:
                rows[self.samples, leaf.columns] = self.goals
