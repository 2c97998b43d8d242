"""Whole episodes in a ring of preallocated rows, with each step's stored estimates."""

from typing import NamedTuple

import numpy as np

from surestep.maths.refer import FarCount, ReFER
from surestep.replay import kernels
from surestep.replay.episodes import Episode
from surestep.replay.kernels import FIRST, LAST, RATIO, REWARD, STEP, STOPS, VALUE
from surestep.replay.layout import Layout


class Steps(NamedTuple):
    observations: np.ndarray
    states: np.ndarray
    actions: np.ndarray
    behaviour: np.ndarray
    first_rows: np.ndarray | None = None  # of runs of consecutive steps, for a policy with memory


class Backup(NamedTuple):
    """How a target follows from the step after it."""

    reward_scale: float
    gamma: float
    trace_lambda: float
    uses_ratios: bool = True


class ReplayMemory:
    """A step takes a row. So does the last observation of a truncated episode: its tail."""

    def __init__(self, layout: Layout) -> None:
        self.size = layout.rows
        self.arrays = {name: np.zeros(*each) for name, each in layout.arrays().items()}
        self.observations, self.states, self.actions, self.behaviour, *rest = self.arrays.values()
        self.far = FarCount(0)
        self.numbers, self.marks, self.far.is_far = rest
        self.head = self.used = self.steps = 0  # the oldest row, the rows in use, and their steps

    @property
    def far_fraction(self) -> float:
        return self.far.count / max(self.steps, 1)

    def newest(self, count: int) -> np.ndarray:
        """The last rows in use, oldest first."""
        return (self.head + np.arange(max(self.used - count, 0), self.used)) % self.size

    def newest_steps(self, count: int) -> np.ndarray:
        """Those of them that are no tails."""
        rows = self.newest(count)
        return rows[~self.is_tail(rows)]

    def add(self, episode: Episode) -> int:
        """Evict the oldest episodes until it fits. Returns the rows that it takes."""
        length = episode.length
        count = length + (not episode.stops[-1])
        if self.used + count > self.size:
            self._evict(self.used + count - self.size)
        self.used, self.steps = self.used + count, self.steps + length
        rows = self.newest(count)
        steps = rows[:length]
        self.observations[rows], self.states[rows] = (each[:count] for each in episode[:2])
        self.actions[steps], self.behaviour[steps] = episode.actions, episode.behaviour
        self.numbers[rows] = 0
        self.numbers[rows, RATIO], self.numbers[steps, REWARD] = 1, episode.rewards
        self.marks[steps] = STEP | episode.stops * STOPS
        self.marks[rows[0]] |= FIRST
        self.marks[rows[-1]] |= LAST
        return count

    def keep(self, steps: int) -> None:
        """Evict the oldest episodes while the rest hold that many steps."""
        while self.steps > steps:
            count = kernels.episode_rows(self.marks, self.head, self.used, 1)
            is_truncated = self.is_tail(np.array((self.head + count - 1) % self.size))
            if self.steps - count + is_truncated < steps:
                return
            self._evict(count)

    def draw(self, stream: np.random.Generator, count: int, run: int = 1) -> np.ndarray:
        return kernels.draw(stream, self.marks, self.head, self.used, count, run)

    def read(self, rows: np.ndarray) -> Steps:
        first_rows = None
        if self.states.shape[1]:
            jumps = np.diff(rows, prepend=rows[0]) != 1
            first_rows = np.flatnonzero(jumps | (self.marks[rows] & FIRST > 0))
        arrays = self.observations, self.states, self.actions, self.behaviour
        observations, states, actions, behaviour = (each.take(rows, 0) for each in arrays)
        return Steps(observations, states, actions, behaviour, first_rows)

    def is_tail(self, rows: np.ndarray) -> np.ndarray:
        return self.marks[rows] & STEP == 0

    def rewards(self, rows: np.ndarray) -> np.ndarray:
        return self.numbers[rows, REWARD]

    def goes_on(self, rows: np.ndarray) -> np.ndarray:
        return self.marks[rows] & STOPS == 0

    def after(self, rows: np.ndarray) -> np.ndarray:
        """The rows of the next observations. A step that stops is its own."""
        return (rows + self.goes_on(rows)) % self.size

    def targets(self, rows: np.ndarray, rule: Backup) -> np.ndarray:
        """Each is first renewed from the step after it."""
        return kernels.targets(self.numbers, self.marks, rows, tuple(rule))

    def refresh(
        self,
        rows: np.ndarray,
        values: np.ndarray,
        advantages: np.ndarray,
        ratios: np.ndarray,
        near: np.ndarray,
    ) -> None:
        kernels.refresh(self.numbers, rows, values, advantages, ratios)
        self.far.record(rows, ~near)

    def refresh_tails(self, rows: np.ndarray, values: np.ndarray) -> None:
        self.numbers[rows, VALUE] = values

    def sweep(self, rule: Backup, count: int | None = None) -> None:
        """Renew the targets of all rows, or of the newest."""
        end, count = (self.head + self.used) % self.size, min(count or self.used, self.used)
        kernels.sweep(self.numbers, self.marks, end, count, tuple(rule))

    def recount(self, rules: ReFER) -> None:
        ratios = np.ascontiguousarray(self.numbers[:, RATIO])
        self.far.recount(~rules.near(ratios) & (self.marks & STEP > 0))

    def filled(self) -> dict[str, np.ndarray]:
        """Views of the arrays, without the rows that were never used."""
        end = self.head + self.used
        return {name: array[:end] for name, array in self.arrays.items()}

    def count_again(self) -> None:
        """After `head`, `used` and the arrays were restored. The compiled loops check nothing."""
        self.steps = len(self.newest_steps(self.used))
        self.far.recount(self.far.is_far)
        if self.used and not self.steps:
            raise ValueError("its replay memory holds no step")

    def _evict(self, wanted: int) -> None:
        count = kernels.episode_rows(self.marks, self.head, self.used, wanted)
        rows = (self.head + np.arange(count)) % self.size
        self.far.record(rows, False)
        self.steps -= count - int(np.count_nonzero(self.is_tail(rows)))
        self.marks[rows] = 0
        self.head, self.used = (self.head + count) % self.size, self.used - count
