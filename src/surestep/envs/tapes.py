"""The tape tasks: Gym's algorithmic environments, such as Copy and Reverse.

The agent moves a read head over an input tape, and has to write a target string.
"""

import copy
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np

from surestep.errors import InputError, brief

# The curriculum stops at TOP_LEVEL. A user may fix a higher level, up to MAX_FIXED_LEVEL.
TOP_LEVEL = 30
MAX_FIXED_LEVEL = 10_000
# How each move changes the head's row and column, in the order of the action's values.
MOVES = {"left": (0, -1), "right": (0, 1), "up": (-1, 0), "down": (1, 0)}
_MOVE_NAMES = list(MOVES)
# The keys under which checkpoints store an episode, with the field of `_Episode` that each holds.
_STORED_FIELDS = {
    "grid": "tape",
    "target": "target",
    "limit": "limit",
    "row": "row",
    "column": "column",
    "steps": "steps",
    "reward": "reward",
    "written": "written",
    "last_action": "last_action",
}


@dataclass
class _Episode:
    """The state of one episode. `row` and `column` are the position of the read head."""

    tape: list[list[int]]
    target: list[int]
    limit: int
    row: int = 0
    column: int = 0
    steps: int = 0
    reward: float = 0.0
    written: list[int] = field(default_factory=list)
    last_action: tuple[int, int, int] | None = None


class TapeTask(gym.Env, ABC):
    """The rules that all tape tasks share. A subclass generates the input and the target.

    The observation is the symbol under the read head, or the blank `base` off the tape. An action
    is (move, write, symbol). A correct write earns 1, and a wrong write earns -0.5 and ends the
    episode. Writing the whole target ends the episode too. A step past the step limit earns -1 and
    terminates.

    An input's size is the level plus 0, 1 or 2. The level rises as the agent masters the task.

    Args:
        level: A fixed level, which turns the curriculum off.
        render_mode: "ansi" for text, or None.
    """

    metadata = {"render_modes": ["ansi"], "render_fps": 8}  # noqa: RUF012
    # The number of symbols, the number of moves, and the level at which the curriculum starts.
    base, moves, first_level = 5, 2, 2
    # The level rises after `window` episodes in a row with return - len(target) >= `tolerance`.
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
    def _generate(self, size: int) -> tuple[list[list[int]], list[int]]:
        """Return the rows of a random input tape of this size, and the target string."""

    def _step_limit(self, length: int, target_length: int) -> int:
        """Return how many steps an episode may take, given the lengths of its input and target."""
        return length + target_length + 4

    @property
    def curriculum_level(self) -> int:
        """The current level. Setting it restarts the streak, and has no effect on a fixed level."""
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
        tape, target = self._generate(self._level + int(self.np_random.integers(3)))
        self._episode = _Episode(tape, target, self._step_limit(len(tape[0]), len(target)))
        return tape[0][0], {"level": self._level}

    def step(self, action: Any) -> tuple[int, float, bool, bool, dict[str, Any]]:
        episode = self._current_episode()
        move, writes, symbol = episode.last_action = self._parse_action(action)
        reward, ended = 0.0, False
        if writes:
            position = len(episode.written)
            is_right = episode.target[position : position + 1] == [symbol]
            episode.written.append(symbol)
            reward, ended = (1.0, position + 1 == len(episode.target)) if is_right else (-0.5, True)
        down, right = MOVES[_MOVE_NAMES[move]]
        episode.row, episode.column = episode.row + down, episode.column + right
        episode.steps += 1
        if episode.steps > episode.limit:
            reward, ended = -1.0, True
        episode.reward += reward
        if ended:
            is_good = episode.reward - len(episode.target) >= self.tolerance
            self._streak = self._streak + 1 if is_good else 0
        observation = self._symbol_at(episode.row, episode.column)
        return observation, reward, ended, False, {"level": self._level}

    def render(self) -> Any:
        """Return the input and its read head, the output, the target and the last action."""
        if self.render_mode != "ansi":
            return None
        episode = self._current_episode()
        rows = range(min(0, episode.row), max(len(episode.tape), episode.row + 1))
        columns = range(min(-1, episode.column), max(len(episode.tape[0]), episode.column) + 1)
        lines = [
            f"{type(self).__name__}, level {self._level}, step {episode.steps}, "
            f"return {episode.reward:g}"
        ]
        for row in rows:
            cells = [self._letter(self._symbol_at(row, column)) for column in columns]
            marked = [f" {cell} " for cell in cells]
            if row == episode.row:
                head = episode.column - columns.start
                marked[head] = f"[{cells[head]}]"
            lines.append(("Input  " if row == rows.start else "       ") + "".join(marked))
        for title, symbols in (("Output", episode.written), ("Target", episode.target)):
            lines.append(f"{title}     " + "  ".join(map(self._letter, symbols)))
        if episode.last_action:
            move, writes, symbol = episode.last_action
            wrote = f"wrote {self._letter(symbol)}, " if writes else ""
            lines.append(f"Action  {wrote}moved {_MOVE_NAMES[move]}")
        return "".join(f"{line.rstrip()}\n" for line in lines)

    def get_state(self) -> Any:
        """Return the level, the streak of good episodes and the episode, for a checkpoint."""
        stored = None
        if self._episode:
            stored = {key: getattr(self._episode, name) for key, name in _STORED_FIELDS.items()}
        return self._level, self._streak, copy.deepcopy(stored)

    def set_state(self, state: Any) -> None:
        """Restore a state that `get_state` returned."""
        self.curriculum_level, self._streak, stored = copy.deepcopy(state)
        self._episode = stored and _Episode(**{_STORED_FIELDS[key]: stored[key] for key in stored})

    def _current_episode(self) -> _Episode:
        if self._episode is None:
            raise gym.error.ResetNeeded("Call reset first.")
        return self._episode

    def _parse_action(self, action: Any) -> tuple[int, int, int]:
        """Return an action as three ints. Raise InputError if it is not in the action space."""
        try:
            move, writes, symbol = map(int, action)
            if 0 <= move < self.moves and 0 <= writes < 2 and 0 <= symbol < self.base:
                return move, writes, symbol
        except (TypeError, ValueError):
            pass
        raise InputError(f"The action {brief(action)} is not in {self.action_space}.")

    def _symbol_at(self, row: int, column: int) -> int:
        """Return the symbol in a cell, or the blank if the cell is off the tape."""
        tape = self._current_episode().tape
        is_on_tape = 0 <= row < len(tape) and 0 <= column < len(tape[0])
        return tape[row][column] if is_on_tape else self.base

    def _random_symbols(self, count: int) -> list[int]:
        return self.np_random.integers(self.base, size=count).tolist()

    def _letter(self, symbol: int) -> str:
        """Return the character that `render` shows for a symbol."""
        return "." if symbol == self.base else chr(ord("A") + symbol)


class Copy(TapeTask):
    """The target is the input."""

    def _generate(self, size: int) -> tuple[list[list[int]], list[int]]:
        symbols = self._random_symbols(size)
        return [symbols], symbols


class RepeatCopy(TapeTask):
    """The target is the input, then the input reversed, and then the input again."""

    window, tolerance = 50, -0.1

    def _generate(self, size: int) -> tuple[list[list[int]], list[int]]:
        symbols = self._random_symbols(size)
        return [symbols], symbols + symbols[::-1] + symbols


class DuplicatedInput(TapeTask):
    """The input has each symbol twice in a row, and the target has each symbol once."""

    def _generate(self, size: int) -> tuple[list[list[int]], list[int]]:
        symbols = self._random_symbols(max(size, 2) // 2)
        return [[symbol for symbol in symbols for _ in range(2)]], symbols


class Reverse(TapeTask):
    """The target is the input reversed."""

    base, first_level = 2, 1
    window, tolerance = 50, -0.1

    def _generate(self, size: int) -> tuple[list[list[int]], list[int]]:
        symbols = self._random_symbols(size)
        return [symbols], symbols[::-1]


class ReversedAddition(TapeTask):
    """Each of the input's 2 or 3 `rows` is a number in base 3, and the target is their sum.

    All numbers are written with their least significant digit first.
    """

    base, moves = 3, 4

    def __init__(
        self, rows: int = 2, level: int | None = None, render_mode: str | None = None
    ) -> None:
        if rows not in (2, 3):
            raise InputError(f"rows must be 2 or 3; got {brief(rows)}.")
        super().__init__(level, render_mode)
        self._rows = int(rows)

    def _generate(self, size: int) -> tuple[list[list[int]], list[int]]:
        tape = [self._random_symbols(size) for _ in range(self._rows)]
        target, carry = [], 0
        for digits in zip(*tape, strict=True):
            carry, digit = divmod(sum(digits) + carry, self.base)
            target.append(digit)
        return tape, [*target, carry] if carry else target

    def _step_limit(self, length: int, target_length: int) -> int:
        return 2 * length + 4

    def _letter(self, symbol: int) -> str:
        return "." if symbol == self.base else str(symbol)
