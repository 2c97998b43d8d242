"""The tape tasks: move a read head over an input, and write a target string."""

import copy
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np

from surestep.errors import InputError, brief

TOP_LEVEL = 30
MAX_FIXED_LEVEL = 10_000
# By name, the change of row and of column.
MOVES = {"left": (0, -1), "right": (0, 1), "up": (-1, 0), "down": (1, 0)}
_MOVE_NAMES = list(MOVES)


@dataclass
class _Episode:
    grid: list[list[int]]
    target: list[int]
    limit: int
    row: int = 0
    column: int = 0
    steps: int = 0
    reward: float = 0.0
    written: list[int] = field(default_factory=list)
    last_action: tuple[int, int, int] | None = None


class TapeTask(gym.Env, ABC):
    """An action is (move, write, symbol). Inputs grow as the agent masters them."""

    metadata = {"render_modes": ["ansi"], "render_fps": 8}  # noqa: RUF012
    base, moves, first_level = 5, 2, 2
    # The level rises when this many episodes in a row fall short by no more than the tolerance.
    window, tolerance = 10, -1.0

    def __init__(self, level: int | None = None, render_mode: str | None = None) -> None:
        is_whole = isinstance(level, int | np.integer) and not isinstance(level, bool)
        if not (level is None or (is_whole and 1 <= level <= MAX_FIXED_LEVEL)):
            raise InputError(
                f"level must be a whole number from 1 to {MAX_FIXED_LEVEL:,}; got {brief(level)}."
            )
        if render_mode not in (None, "ansi"):
            raise InputError(f"A tape task's render_mode is ansi; got {brief(render_mode)}.")
        self.render_mode = render_mode
        self.observation_space = gym.spaces.Discrete(self.base + 1)
        self.action_space = gym.spaces.Tuple(map(gym.spaces.Discrete, (self.moves, 2, self.base)))
        self._is_fixed, self._level = level is not None, int(level or self.first_level)
        self._streak = 0
        self._episode: _Episode | None = None

    @abstractmethod
    def _problem(self, size: int) -> tuple[list[list[int]], list[int]]:
        """The input's rows, and the target."""

    def _step_limit(self, length: int, target_length: int) -> int:
        return length + target_length + 4

    @property
    def curriculum_level(self) -> int:
        return self._level

    @curriculum_level.setter
    def curriculum_level(self, level: int) -> None:
        if not self._is_fixed:
            self._level, self._streak = min(max(level, 1), MAX_FIXED_LEVEL), 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        if self._streak >= self.window and self._level < TOP_LEVEL:
            self.curriculum_level += 1
        grid, target = self._problem(self._level + int(self.np_random.integers(3)))
        self._episode = _Episode(grid, target, self._step_limit(len(grid[0]), len(target)))
        return grid[0][0], {"level": self._level}

    def step(self, action: Any) -> tuple[int, float, bool, bool, dict[str, Any]]:
        episode = self._under_way()
        move, writes, symbol = episode.last_action = self._checked(action)
        reward, ended = 0.0, False
        if writes:
            place = len(episode.written)
            is_right = episode.target[place : place + 1] == [symbol]
            episode.written.append(symbol)
            reward, ended = (1.0, place + 1 == len(episode.target)) if is_right else (-0.5, True)
        down, right = MOVES[_MOVE_NAMES[move]]
        episode.row, episode.column = episode.row + down, episode.column + right
        episode.steps += 1
        if episode.steps > episode.limit:
            reward, ended = -1.0, True
        episode.reward += reward
        if ended:
            is_good = episode.reward - len(episode.target) >= self.tolerance
            self._streak = self._streak + 1 if is_good else 0
        return self._symbol_at(episode.row, episode.column), reward, ended, False, self._info()

    def render(self) -> Any:
        if self.render_mode != "ansi":
            return None
        episode = self._under_way()
        rows = range(min(0, episode.row), max(len(episode.grid), episode.row + 1))
        columns = range(min(-1, episode.column), max(len(episode.grid[0]), episode.column) + 1)
        lines = [
            f"{type(self).__name__}, level {self._level}, step {episode.steps}, "
            f"return {episode.reward:g}"
        ]
        for row in rows:
            cells = [self._letter(self._symbol_at(row, column)) for column in columns]
            marked = [f" {cell} " for cell in cells]
            if row == episode.row:
                place = episode.column - columns.start
                marked[place] = f"[{cells[place]}]"
            lines.append(("Input  " if row == rows.start else "       ") + "".join(marked))
        for title, symbols in (("Output", episode.written), ("Target", episode.target)):
            lines.append(f"{title}     " + "  ".join(map(self._letter, symbols)))
        if episode.last_action:
            move, writes, symbol = episode.last_action
            wrote = f"wrote {self._letter(symbol)}, " if writes else ""
            lines.append(f"Action  {wrote}moved {_MOVE_NAMES[move]}")
        return "".join(f"{line.rstrip()}\n" for line in lines)

    def get_state(self) -> Any:
        return self._level, self._streak, copy.deepcopy(self._episode and vars(self._episode))

    def set_state(self, state: Any) -> None:
        self.curriculum_level, self._streak, episode = copy.deepcopy(state)
        self._episode = episode and _Episode(**episode)

    def _under_way(self) -> _Episode:
        if self._episode is None:
            raise gym.error.ResetNeeded("Call reset first.")
        return self._episode

    def _checked(self, action: Any) -> tuple[int, int, int]:
        try:
            move, writes, symbol = map(int, action)
            if 0 <= move < self.moves and 0 <= writes < 2 and 0 <= symbol < self.base:
                return move, writes, symbol
        except (TypeError, ValueError):
            pass
        raise InputError(f"The action {brief(action)} is not in {self.action_space}.")

    def _symbol_at(self, row: int, column: int) -> int:
        grid = self._under_way().grid
        is_on_tape = 0 <= row < len(grid) and 0 <= column < len(grid[0])
        return grid[row][column] if is_on_tape else self.base

    def _info(self) -> dict[str, Any]:
        return {"level": self._level}

    def _symbols(self, count: int) -> list[int]:
        return self.np_random.integers(self.base, size=count).tolist()

    def _letter(self, symbol: int) -> str:
        return "." if symbol == self.base else chr(ord("A") + symbol)


class Copy(TapeTask):
    def _problem(self, size: int) -> tuple[list[list[int]], list[int]]:
        symbols = self._symbols(size)
        return [symbols], symbols


class RepeatCopy(TapeTask):
    window, tolerance = 50, -0.1

    def _problem(self, size: int) -> tuple[list[list[int]], list[int]]:
        symbols = self._symbols(size)
        return [symbols], symbols + symbols[::-1] + symbols


class DuplicatedInput(TapeTask):
    def _problem(self, size: int) -> tuple[list[list[int]], list[int]]:
        symbols = self._symbols(max(size, 2) // 2)
        return [[symbol for symbol in symbols for _ in range(2)]], symbols


class Reverse(TapeTask):
    base, first_level = 2, 1
    window, tolerance = 50, -0.1

    def _problem(self, size: int) -> tuple[list[list[int]], list[int]]:
        symbols = self._symbols(size)
        return [symbols], symbols[::-1]


class ReversedAddition(TapeTask):
    """Each row is a number, least significant digit first."""

    base, moves = 3, 4

    def __init__(
        self, rows: int = 2, level: int | None = None, render_mode: str | None = None
    ) -> None:
        if rows not in (2, 3):
            raise InputError(f"rows must be 2 or 3; got {brief(rows)}.")
        super().__init__(level, render_mode)
        self._rows = int(rows)

    def _problem(self, size: int) -> tuple[list[list[int]], list[int]]:
        grid = [self._symbols(size) for _ in range(self._rows)]
        target, carry = [], 0
        for digits in zip(*grid, strict=True):
            carry, digit = divmod(sum(digits) + carry, self.base)
            target.append(digit)
        return grid, [*target, carry] if carry else target

    def _step_limit(self, length: int, target_length: int) -> int:
        return 2 * length + 4

    def _letter(self, symbol: int) -> str:
        return "." if symbol == self.base else str(symbol)
