"""The loop that steps the environments of one process."""

import time
from functools import partial
from math import isfinite
from typing import Any

import gymnasium as gym
import numpy as np

from surestep.data.batch import Ending
from surestep.data.rollout_buffer import FAILED, RUNNING, RolloutBuffer
from surestep.envs import contract
from surestep.envs.checkpoint import (
    MAX_REPLAY_SECONDS,
    Bookmark,
    NotRestored,
    Position,
    Snapshot,
    StateAccess,
)
from surestep.envs.contract import LARGEST_REWARD, LIFE_LOST
from surestep.envs.heartbeat import Monitor
from surestep.errors import USER_ERRORS, summary
from surestep.nets.actor import Present
from surestep.rollout.copies import Copies, Report
from surestep.rollout.sampler import EnvConfig, RolloutRequest
from surestep.rollout.team_group import TeamGroup
from surestep.spaces.actions import ActionCodec
from surestep.spaces.tree import BadValue


class _Copy:
    def __init__(self, env: gym.Env, index: int, line: int, row: np.ndarray) -> None:
        self.index, self.line, self.row = index, line, row
        self.adopt(env)

    def adopt(self, env: gym.Env) -> None:
        self.env, self.state = env, StateAccess(env)
        self.mask_method = contract.mask_method(env)
        self.is_masked = False  # whether it has ever given a mask
        self.seed: int | None = None  # until its first reset
        self.before_reset: Snapshot | None = None


class EnvGroup:
    def __init__(self, copies: Copies) -> None:
        self.copies, self.env_config, self.spaces = copies, copies.env_config, copies.spaces
        envs, indices = copies.first_made, copies.indices
        rows = np.zeros((len(envs), self.spaces.observations.size), np.float32)
        self._present = Present(rows, first=indices.start)
        self._copies = list(map(_Copy, envs, indices, range(len(envs)), rows))

    def fill(self, grid: RolloutBuffer, order: RolloutRequest) -> Report:
        """Step every copy once per column of its line."""
        report, present, act = Report(), self._present, order.actor.act
        current, remembers = present.observations, order.actor.state_size
        numbers = current[:, : self.spaces.observations.numbers]
        has_choices = self.spaces.actions.options
        self._present.make_room_for_states(remembers)
        copies, write = list(enumerate(self._copies)), self.spaces.observations.write
        noise = self.copies.noise(order, columns := grid.rewards.shape[1])
        # Setting one item is several times faster through a memoryview than through NumPy.
        rewards: Any = grid.rewards.data
        filled: Any = grid.filled.data
        for copy in self._copies:
            if copy.seed is None:
                self._start(copy, order, order.first_column, report)

        for column in range(order.first_column, columns):
            grid.observations[:, column] = current
            if remembers:
                grid.states[:, column] = present.states
            actions, grid.actions[:, column], grid.behaviour[:, column] = act(
                present, noise[column]
            )
            for line, copy in copies:
                try:
                    observation, reward, terminated, truncated, info = copy.env.step(actions[line])
                    if not (isinstance(reward, float) and abs(reward) < LARGEST_REWARD):
                        reward = contract.as_reward(reward)
                    rewards[line, column] = reward
                    write(observation, copy.row)
                    if info and LIFE_LOST in info:
                        grid.life_lost[line, column] = info[LIFE_LOST]
                    if terminated or truncated:
                        self._end_episode(copy, grid, column, terminated, info, report)
                    elif has_choices and (copy.is_masked or (info and contract.mask_key(info))):
                        self._read_mask(copy, info)
                except USER_ERRORS as error:
                    self._recover(error, copy, grid, order, column, report)
                filled[line, 0] = column + 1
            if not isfinite(np.vdot(numbers, numbers)):  # one cheap look at all the rows
                self._recover_from_bad_rows(grid, order, column, report)

        grid.cut(present)
        for line, copy in copies:
            if FAILED not in grid.endings[line]:
                self.copies.failures_in_a_row[copy.index] = 0
            report.bookmarks.append(self._bookmark(copy))
        with contract.blamed(
            self.env_config.env_factory.label, f"when asked for its {contract.LEVEL}"
        ):
            report.level = contract.highest(contract.level_of(copy.env) for copy in self._copies)
        return report

    def restore(self, positions: list[Position | None], codec: ActionCodec) -> list[str | None]:
        """Bring each copy to its position. Returns, for each, why that failed, or None."""
        deadline = time.monotonic() + MAX_REPLAY_SECONDS
        reasons: list[str | None] = [None] * len(positions)
        for line, (copy, position) in enumerate(zip(self._copies, positions, strict=True)):
            if position is None or position.bookmark is None:
                continue
            try:
                copy.state.restore(position, self.spaces.observations, codec, deadline)
            except NotRestored as error:
                reasons[line] = str(error)
            except USER_ERRORS as error:
                reasons[line] = f"it raised {summary(error)}"
            else:
                self._go_to(position.bookmark, copy)
        return reasons

    def _reset(self, copy: _Copy, seed: int | None) -> None:
        observation, info = contract.reset(copy.env, seed)
        self.spaces.observations.write(observation, copy.row)
        self.spaces.observations.check_finite(copy.row)
        self._present.states[copy.line] = 0
        if self.spaces.actions.options:
            self._read_mask(copy, info)

    def _read_mask(self, copy: _Copy, info: Any) -> None:
        mask = contract.mask_of(info, copy.mask_method)
        copy.is_masked = copy.is_masked or mask is not None or copy.mask_method is not None
        self._present.set_mask(copy.line, mask, self.spaces.actions)

    def _end_episode(
        self,
        copy: _Copy,
        grid: RolloutBuffer,
        column: int,
        terminated: Any,
        info: Any,
        report: Report,
    ) -> None:
        self.spaces.observations.check_finite(copy.row)
        for key, value in contract.info_numbers(info, self.env_config.info_keys):
            report.infos.append((copy.index, key, value))
        ending = Ending.TERMINATED if terminated else Ending.TRUNCATED
        grid.end(copy.line, column, ending, self._present)
        self.copies.failures_in_a_row[copy.index] = 0
        copy.before_reset = copy.state.before_reset()
        self._reset(copy, None)

    def _start(self, copy: _Copy, order: RolloutRequest, column: int, report: Report) -> None:
        reset, replace = partial(self._reset, copy), partial(self._replace, copy, order, report)
        copy.seed = self.copies.start(copy.index, order, column, reset, replace)

    def _recover(
        self,
        error: BaseException,
        copy: _Copy,
        grid: RolloutBuffer,
        order: RolloutRequest,
        column: int,
        report: Report,
    ) -> None:
        line, when = copy.line, "in its reset after"
        if grid.endings[line, column] == RUNNING:
            grid.endings[line, column], when = FAILED, "at"
        when += f" step {self.copies.step_number(copy.index, order, column):,}"
        self._replace(copy, order, report, error, when)
        self._start(copy, order, column + 1, report)

    def _recover_from_bad_rows(
        self, grid: RolloutBuffer, order: RolloutRequest, column: int, report: Report
    ) -> None:
        for copy in self._copies:
            try:
                self.spaces.observations.check_finite(copy.row)
            except BadValue as error:
                self._recover(error, copy, grid, order, column, report)

    def _replace(
        self, copy: _Copy, order: RolloutRequest, report: Report, error: BaseException, when: str
    ) -> None:
        failure = self.copies.blame(error, copy.index, when)
        copy.adopt(self.copies.successor(copy.env, copy.index, failure, order, report))

    def _bookmark(self, copy: _Copy) -> Bookmark:
        assert copy.seed is not None
        present = self._present
        invalid = None if present.invalid is None else present.invalid[copy.line].copy()
        seen = copy.row.copy(), present.states[copy.line].copy(), invalid
        try:
            return Bookmark(copy.seed, copy.before_reset, copy.state.now(), *seen)
        except USER_ERRORS as error:
            raise self.copies.blame(error, copy.index, "while its get_state() was saved") from error

    def _go_to(self, bookmark: Bookmark, copy: _Copy) -> None:
        copy.seed, copy.before_reset = bookmark.seed, bookmark.before_reset
        copy.row[:] = bookmark.observation
        copy.is_masked = bookmark.invalid is not None or copy.mask_method is not None
        self._present.make_room_for_states(len(bookmark.state))
        self._present.states[copy.line] = bookmark.state
        self._present.block(copy.line, bookmark.invalid)


def open_group(env_config: EnvConfig, indices: range, heartbeat: Monitor | None = None) -> "Group":
    copies = Copies(env_config, indices, heartbeat)
    return TeamGroup(copies) if copies.agent_count else EnvGroup(copies)


Group = EnvGroup | TeamGroup
