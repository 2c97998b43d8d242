"""The environments of one process, and the loop that steps them."""

import time
from dataclasses import dataclass, field
from math import isfinite
from typing import Any

import gymnasium as gym
import numpy as np

from surestep.envs import contract
from surestep.envs.contract import LARGEST_REWARD
from surestep.envs.recipe import EnvRecipe
from surestep.errors import USER_ERRORS, EnvError, InputError, summary
from surestep.rollout.actor import Actor
from surestep.rollout.batch import Ending
from surestep.rollout.grid import FAILED, RUNNING, Grid
from surestep.rollout.player import Episode, Match, play
from surestep.rollout.position import (
    MAX_REPLAY_SECONDS,
    Bookmark,
    NotRestored,
    Position,
    Snapshot,
    StateAccess,
)
from surestep.rollout.pulse import Heartbeat, Pulse
from surestep.seeds import Purpose, draw_reset_seed, random_stream
from surestep.spaces.observations import BadValue, check_finite

MAX_FAILURES_IN_A_ROW = 5


@dataclass(frozen=True)
class World:
    """A run's environments."""

    recipe: EnvRecipe
    envs: int
    seed: int
    info_keys: tuple[str, ...] = ()


@dataclass(frozen=True)
class Order:
    """One batch to collect."""

    actor: Actor
    steps_before: int  # of the whole run
    restarts_left: int = 0
    first_column: int = 0  # later, for a worker that takes over from a lost one


@dataclass
class Report:
    """What a group has to tell besides its grid."""

    bookmarks: list[Bookmark] = field(default_factory=list)
    infos: list[tuple[int, str, float]] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)


class _Copy:
    def __init__(self, env: gym.Env, index: int, row: np.ndarray) -> None:
        self.index, self.row = index, row
        self.failures_in_a_row = 0
        self.adopt(env)

    def adopt(self, env: gym.Env) -> None:
        self.env, self.state = env, StateAccess(env)
        self.seed: int | None = None  # until its first reset
        self.before_reset: Snapshot | None = None


class EnvGroup:
    def __init__(self, world: World, indices: range, pulse: Pulse | None = None) -> None:
        self.world, self.indices, self._pulse = world, indices, pulse
        self._open: list[gym.Env] = []
        self._evaluation_env: gym.Env | None = None
        try:
            envs = [self._make() for _ in indices]
            first = envs[0] if envs else self._env_for_evaluation()
            self.spaces = contract.spaces_of(first, world.recipe.label)
            for env in envs[1:]:
                if mismatch := self.spaces.mismatch(contract.spaces_of(env, world.recipe.label)):
                    raise unequal_copies(world, mismatch)
        except BaseException:
            self.close()
            raise
        self._current = np.zeros((len(envs), self.spaces.observations.size), np.float32)
        self._copies = [_Copy(*each) for each in zip(envs, indices, self._current, strict=True)]

    def fill(self, grid: Grid, order: Order) -> Report:
        """Step every copy once per column of its line."""
        report, current, act = Report(), self._current, order.actor.act
        copies, write = list(enumerate(self._copies)), self.spaces.observations.write
        noise = self._noise(order, columns := grid.rewards.shape[1])
        # Setting one item is several times faster through a memoryview than through NumPy.
        rewards: Any = grid.rewards.data
        filled: Any = grid.filled.data
        for copy in self._copies:
            if copy.seed is None:
                self._start(copy, order, order.first_column, report)

        for column in range(order.first_column, columns):
            grid.observations[:, column] = current
            actions, grid.actions[:, column], grid.behaviour[:, column] = act(
                current, noise[column]
            )
            for line, copy in copies:
                try:
                    observation, reward, terminated, truncated, info = copy.env.step(actions[line])
                    if not (isinstance(reward, float) and abs(reward) < LARGEST_REWARD):
                        reward = contract.as_reward(reward)
                    rewards[line, column] = reward
                    write(observation, copy.row)
                    if terminated or truncated:
                        check_finite(copy.row)
                        self._note(info, copy, report)
                        grid.last_observations[line, column] = copy.row
                        ending = Ending.TERMINATED if terminated else Ending.TRUNCATED
                        grid.endings[line, column] = ending
                        copy.failures_in_a_row = 0
                        copy.before_reset = copy.state.before_reset()
                        self._reset(copy, None)
                except USER_ERRORS as error:
                    self._recover(error, copy, grid, order, column, report)
                filled[line, 0] = column + 1
            if not isfinite(np.vdot(current, current)):  # one cheap look at all the rows
                self._recover_from_bad_rows(grid, order, column, report)

        running = grid.endings[:, -1] == RUNNING
        grid.last_observations[running, -1] = current[running]
        grid.endings[running, -1] = Ending.CUT
        for line, copy in copies:
            if FAILED not in grid.endings[line]:
                copy.failures_in_a_row = 0
            report.bookmarks.append(self._bookmark(copy))
        return report

    def restore(self, positions: list[Position | None]) -> list[str | None]:
        """Bring each copy to its position. Returns, for each, why that failed, or None."""
        deadline = time.monotonic() + MAX_REPLAY_SECONDS
        reasons: list[str | None] = [None] * len(positions)
        for line, (copy, position) in enumerate(zip(self._copies, positions, strict=True)):
            if position is None:
                continue
            try:
                copy.state.restore(position, self.spaces, deadline)
            except NotRestored as error:
                reasons[line] = str(error)
            except USER_ERRORS as error:
                reasons[line] = f"it raised {summary(error)}"
            else:
                copy.seed, copy.before_reset = (
                    position.bookmark.seed,
                    position.bookmark.before_reset,
                )
                copy.row[:] = position.bookmark.observation
        return reasons

    def play(self, match: Match) -> list[Episode]:
        """Play on a copy apart from those that train."""
        env = self._env_for_evaluation()
        try:
            return play(env, match, self.world.recipe.label)
        except EnvError:
            self._release(env)
            self._evaluation_env = None
            raise

    def close(self) -> None:
        for env in list(self._open):
            self._release(env)

    def _make(self) -> gym.Env:
        env = self.world.recipe.make()
        if any(env.unwrapped is other.unwrapped for other in self._open):
            raise InputError(
                f"{self.world.recipe.label} returns the same environment every time. "
                "It must make a new one, so that the copies are independent."
            )
        self._open.append(env if self._pulse is None else Heartbeat(env, self._pulse))
        return self._open[-1]

    def _release(self, env: gym.Env) -> None:
        if env in self._open:
            self._open.remove(env)
            self.world.recipe.release(env)

    def _env_for_evaluation(self) -> gym.Env:
        if self._evaluation_env is None:
            self._evaluation_env = self._make()
        return self._evaluation_env

    def _noise(self, order: Order, columns: int) -> np.ndarray:
        streams = (
            random_stream(self.world.seed, Purpose.ACTIONS, index, order.steps_before)
            for index in self.indices
        )
        return np.stack([self.spaces.actions.family.noise(each, columns) for each in streams], 1)

    def _reset(self, copy: _Copy, seed: int | None) -> None:
        self.spaces.observations.write(contract.reset(copy.env, seed), copy.row)
        check_finite(copy.row)

    def _start(self, copy: _Copy, order: Order, column: int, report: Report) -> None:
        """Give a new copy its first episode, on further new copies if that fails."""
        stream = random_stream(
            self.world.seed, Purpose.ENVIRONMENT, copy.index, order.steps_before, column
        )
        while copy.seed is None:
            copy.seed = draw_reset_seed(stream)
            try:
                self._reset(copy, copy.seed)
            except USER_ERRORS as error:
                when = f"in its reset before step {self._step_number(copy, order, column):,}"
                self._replace(error, when, copy, order, report)

    def _recover(
        self,
        error: BaseException,
        copy: _Copy,
        grid: Grid,
        order: Order,
        column: int,
        report: Report,
    ) -> None:
        line, when = copy.index - self.indices.start, "in its reset after"
        if grid.endings[line, column] == RUNNING:
            grid.endings[line, column], when = FAILED, "at"
        when += f" step {self._step_number(copy, order, column):,}"
        self._replace(error, when, copy, order, report)
        self._start(copy, order, column + 1, report)

    def _recover_from_bad_rows(self, grid: Grid, order: Order, column: int, report: Report) -> None:
        for copy in self._copies:
            try:
                check_finite(copy.row)
            except BadValue as error:
                self._recover(error, copy, grid, order, column, report)

    def _replace(
        self, error: BaseException, when: str, copy: _Copy, order: Order, report: Report
    ) -> None:
        """Swap a failed copy for a new one, or raise if that is not allowed any more."""
        who = f"Environment {copy.index} of {self.world.recipe.label}"
        failure = contract.failure(error, who, when)
        while True:
            copy.failures_in_a_row += 1
            spent = len(report.failures) >= order.restarts_left
            if spent or copy.failures_in_a_row > MAX_FAILURES_IN_A_ROW:
                raise failure from failure.__cause__
            report.failures.append(str(failure))
            self._release(copy.env)
            try:
                return copy.adopt(self._make())
            except EnvError as next_failure:
                failure = next_failure

    def _step_number(self, copy: _Copy, order: Order, column: int) -> int:
        return order.steps_before + column * self.world.envs + copy.index + 1

    def _note(self, info: dict[str, Any], copy: _Copy, report: Report) -> None:
        for key in self.world.info_keys:
            if key in info:
                value = np.asarray(info[key])
                if value.size != 1 or value.dtype.kind not in "biuf":
                    raise BadValue(f"an info[{key!r}] that is not one number")
                report.infos.append((copy.index, key, float(value.item())))

    def _bookmark(self, copy: _Copy) -> Bookmark:
        assert copy.seed is not None
        try:
            return Bookmark(copy.seed, copy.before_reset, copy.state.now(), copy.row.copy())
        except USER_ERRORS as error:
            who = f"Environment {copy.index} of {self.world.recipe.label}"
            raise contract.failure(error, who, "while its get_state() was saved") from error


def unequal_copies(world: World, mismatch: str) -> InputError:
    return InputError(f"The copies of {world.recipe.label} differ: one's {mismatch}.")
