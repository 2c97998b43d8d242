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
TOLERATED_STEPS, TOLERATED_SHARE = 2, 0.1


class Hindsight:
    """Draws new goals for replayed steps. `compute_reward` must be set before it is used.

    Attributes:
        is_off: Whether `compute_reward` has turned out to be of no use.
        goal_reward: The reward of a step that reaches its goal.
        ends_at_goal: Whether such a step has been seen to terminate its episode.
    """

    def __init__(self, codec: ObservationCodec) -> None:
        leaves = goal_leaves(codec)
        assert leaves is not None  # the settings have checked it
        self.achieved, self.desired = leaves
        self.compute_reward: GoalReward | None = None
        self.is_off, self.goal_reward, self.ends_at_goal = False, 0.0, False
        # Steps by [whether they reached the goal, whether `compute_reward` was wrong about them].
        self._counts = np.zeros((2, 2), np.int64)

    def draw(
        self, replay: ReplayBuffer, rows: np.ndarray, rng: np.random.Generator
    ) -> "Goals | None":
        """Give four rows of five a goal that their episode achieved after them.

        A step that terminates keeps its goal, since it would not have ended for another one.
        """
        if self.is_off:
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

    def examine(self, batch: Batch) -> None:
        """Compare a batch's rewards with `compute_reward`'s, and give up if they differ."""
        if self.is_off:
            return
        try:
            agrees = self._agrees_with(batch)
            problem = None if agrees else "its rewards are not those that `step` returned"
        except InputError:
            raise
        except USER_ERRORS as error:
            problem = summary(error)
        if problem:
            self.is_off, self.goal_reward = True, 0.0
            log.warning(
                f"Hindsight replay is off, because compute_reward cannot be used ({problem}). It "
                "must take batches of goals, need no info, and give the rewards that the agent "
                "gets from any wrappers. Pass hindsight=False to learn without it."
            )

    def _agrees_with(self, batch: Batch) -> bool:
        """Count the steps that reach their goal apart, since they are rare and matter most."""
        following = np.roll(batch.observations, -1, 0)
        following[batch.last_rows] = batch.last_observations
        achieved = following[:, self.achieved.columns]
        rewards = self.rewards(achieved, batch.observations[:, self.desired[0].columns])
        self.goal_reward = float(self.rewards(achieved, achieved)[0])
        reached = rewards == self.goal_reward
        self.ends_at_goal |= bool((reached & batch.ends_return).any())
        is_wrong = ~np.isclose(rewards, batch.rewards, 1e-3, 1e-4)
        np.add.at(self._counts, (reached.astype(int), is_wrong.astype(int)), 1)
        tolerated = np.maximum(TOLERATED_SHARE * self._counts.sum(1), TOLERATED_STEPS)
        return bool((self._counts[:, 1] <= tolerated).all())

    def state_dict(self) -> StateDict:
        return {
            "flags": np.array([self.is_off, self.ends_at_goal]),
            "goal_reward": np.array(self.goal_reward),
            "counts": self._counts.copy(),
        }

    def load_state_dict(self, state: StateDict) -> None:
        self.is_off, self.ends_at_goal = state["flags"].tolist()
        self.goal_reward, self._counts = float(state["goal_reward"]), state["counts"].copy()


class Goals(NamedTuple):
    """New `goals` [count, width], for the `samples` [count] of a minibatch."""

    hindsight: Hindsight
    samples: np.ndarray
    goals: np.ndarray

    def rewards(self, next_observations: np.ndarray) -> np.ndarray:
        """Return those samples' new rewards, given the whole minibatch's next observations."""
        achieved = next_observations[self.samples, self.hindsight.achieved.columns]
        return self.hindsight.rewards(achieved, self.goals)

    def terminating(self, rewards: np.ndarray) -> np.ndarray:
        """Return the samples whose episode would have ended, given their new `rewards` [count]."""
        hindsight = self.hindsight
        return self.samples[(rewards == hindsight.goal_reward) & hindsight.ends_at_goal]

    def relabel(self, *observations: np.ndarray) -> None:
        """Write the goals into the minibatch's flat observations, in place."""
        for rows in observations:
            for leaf in self.hindsight.desired:
                rows[self.samples, leaf.columns] = self.goals
