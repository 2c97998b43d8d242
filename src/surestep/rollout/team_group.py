"""Stepping multi-agent environments. Each possible agent of each copy has a line of the grid."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from surestep.data.batch import Ending
from surestep.data.rollout_buffer import ABSENT, FAILED, RUNNING, RolloutBuffer
from surestep.envs import contract
from surestep.errors import USER_ERRORS
from surestep.nets.actor import Present
from surestep.rollout.copies import Copies, Report
from surestep.rollout.evaluation import see
from surestep.rollout.sampler import RolloutRequest


@dataclass
class _Copy:
    env: gym.Env
    index: int
    lines: slice
    has_started: bool = False


class TeamGroup:
    def __init__(self, copies: Copies) -> None:
        self.copies, self._spaces, width = copies, copies.spaces, copies.width
        self._each = [
            _Copy(env, copies.indices[slot], slice(slot * width, (slot + 1) * width))
            for slot, env in enumerate(copies.first_made)
        ]
        rows = np.zeros((len(self._each) * width, self._spaces.observations.size), np.float32)
        self._present = Present(rows, first=copies.indices.start * width)
        self._is_active = np.zeros(len(rows), bool)

    def fill(self, grid: RolloutBuffer, order: RolloutRequest) -> Report:
        present, columns = self._present, grid.rewards.shape[1]
        report = Report([None] * len(self._is_active))
        present.make_room_for_states(order.actor.state_size)
        noise = self.copies.noise(order, columns)
        for copy in self._each:
            self._start(copy, order, order.first_column, report)
        for column in range(order.first_column, columns):
            grid.observations[:, column], grid.states[:, column] = (
                present.observations,
                present.states,
            )
            actions, *chosen = order.actor.act(present, noise[column])
            grid.actions[:, column], grid.behaviour[:, column] = chosen
            grid.endings[~self._is_active, column] = ABSENT
            for copy in self._each:
                self._advance(copy, actions, grid, order, column, report)
                grid.filled[copy.lines, 0] = column + 1
        grid.cut(present)
        for copy in self._each:
            if FAILED not in grid.endings[copy.lines]:
                self.copies.failures_in_a_row[copy.index] = 0
        return report

    def _advance(
        self,
        copy: _Copy,
        actions: Any,
        grid: RolloutBuffer,
        order: RolloutRequest,
        column: int,
        report: Report,
    ) -> None:
        when = "at"
        try:
            if self._step(copy, actions, grid, column, report):
                self.copies.failures_in_a_row[copy.index], when = 0, "in its reset after"
                self._reset(copy, None)
        except USER_ERRORS as error:
            endings = grid.endings[copy.lines, column]
            endings[endings == RUNNING] = FAILED
            when += f" step {self.copies.step_number(copy.index, order, column):,}"
            self._replace(copy, order, report, error, when)
            self._start(copy, order, column + 1, report)

    def _step(
        self, copy: _Copy, actions: Any, grid: RolloutBuffer, column: int, report: Report
    ) -> bool:
        """Returns whether the episode is over for all."""
        first, present = copy.lines.start, self._present
        active = np.flatnonzero(self._is_active[copy.lines]).tolist()
        outcomes, _, is_over, _, _ = copy.env.step({each: actions[first + each] for each in active})
        for member, outcome in outcomes.items():
            line = first + member
            has_acted = self._is_active[line]
            self._is_active[line] = see(present, line, outcome, has_acted, self._spaces)
            if not has_acted:
                continue
            grid.rewards[line, column] = outcome.reward
            grid.life_lost[line, column] = outcome.info.get(contract.LIFE_LOST, False)
            if not self._is_active[line]:
                for key, value in contract.info_numbers(
                    outcome.info, self.copies.env_config.info_keys
                ):
                    report.infos.append((copy.index, key, value))
                ending = Ending.TERMINATED if outcome.terminated else Ending.TRUNCATED
                grid.end(line, column, ending, present)
        return bool(is_over)

    def _reset(self, copy: _Copy, seed: int | None) -> None:
        self._is_active[copy.lines] = False
        for member, outcome in contract.reset(copy.env, seed)[0].items():
            line = copy.lines.start + member
            self._is_active[line] = see(self._present, line, outcome, False, self._spaces)

    def _start(self, copy: _Copy, order: RolloutRequest, column: int, report: Report) -> None:
        if not copy.has_started:
            reset, replace = partial(self._reset, copy), partial(self._replace, copy, order, report)
            self.copies.start(copy.index, order, column, reset, replace)
            copy.has_started = True

    def _replace(
        self, copy: _Copy, order: RolloutRequest, report: Report, error: BaseException, when: str
    ) -> None:
        failure = self.copies.blame(error, copy.index, when)
        copy.env = self.copies.successor(copy.env, copy.index, failure, order, report)
        copy.has_started = False
        self._present.observations[copy.lines] = 0  # a row that is not finite must not linger
