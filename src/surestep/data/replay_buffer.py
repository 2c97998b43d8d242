"""Whole episodes in a ring of preallocated rows, with each step's stored estimates.

The arrays of a replay memory, and whether this machine can hold them.

Joining the segments of batches into episodes.

What a replay learner has been through. A checkpoint holds it, and an agent file need not.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from surestep.data import kernels
from surestep.data.batch import Batch, Ending
from surestep.data.kernels import FIRST, LAST, RATIO, REWARD, STEP, STOPS, VALUE
from surestep.errors import InputError
from surestep.maths.refer import FarCount, ReFER
from surestep.util.machine import usable_memory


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


class ReplayBuffer:
    """A step takes a row. So does the last observation of a truncated episode: its tail."""

    def __init__(self, layout: "Layout") -> None:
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

    def add(self, episode: "Episode") -> int:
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


# The rest is for Python, the networks, the workers and the system.
USABLE_SHARE = 0.9


class Layout(NamedTuple):
    rows: int
    observation_size: int
    state_size: int
    action_size: int
    parameter_size: int

    def arrays(self) -> dict[str, tuple[tuple[int, ...], str]]:
        names = "observations", "states", "actions", "behaviour", "numbers"
        widths = zip(names, (*self[1:], 5), strict=True)
        wide = {name: ((self.rows, width), "float32") for name, width in widths}
        return {**wide, "marks": ((self.rows,), "uint8"), "is_far": ((self.rows,), "bool")}

    @property
    def bytes(self) -> int:
        arrays = self.arrays().values()
        return sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in arrays)

    def refuse_if_too_large(self, taken: int = 0) -> None:
        """`taken` is the bytes of other policies' memories."""
        room, row_bytes = USABLE_SHARE * usable_memory() - taken, self.bytes // self.rows
        if self.bytes > room:
            others = f", of which other policies take {taken / 1e9:,.1f} GB" if taken else ""
            raise InputError(
                f"A replay memory of {self.rows:,} steps needs {self.bytes / 1e9:,.1f} GB, at "
                f"{row_bytes:,} bytes a step, and this machine has {usable_memory() / 1e9:,.1f} GB "
                f"of memory{others}. Lower replay_size to at most {int(room // row_bytes):,}."
            )


# So that an endless episode is learned from, and many copies do not keep their steps waiting.
LONGEST_EPISODE, MOST_WAITING = 1000, 4096
_KEYS = "observations", "states", "actions", "behaviour", "rewards", "stops"  # in a checkpoint


class Episode(NamedTuple):
    """Unless its last step stops it, it counts as truncated."""

    observations: np.ndarray  # with the last one
    states: np.ndarray  # likewise
    actions: np.ndarray
    behaviour: np.ndarray
    rewards: np.ndarray
    stops: np.ndarray  # whether the future counts for nothing after each step

    @property
    def length(self) -> int:
        return len(self.rewards)

    def then(self, later: "Episode") -> "Episode":
        pairs = zip(self, later, strict=True)
        return Episode(*(np.concatenate([own[: self.length], more]) for own, more in pairs))

    def part(self, start: int, stop: int) -> "Episode":
        return Episode(*(each[start : stop + len(each) - self.length] for each in self))


class OpenEpisodes:
    """Those still under way, by stream. One that waits too long goes on as a new episode."""

    def __init__(self, replay_size: int, state_size: int) -> None:
        self._longest = min(LONGEST_EPISODE, replay_size // 4)
        self._most_waiting = min(MOST_WAITING, replay_size // 4)
        self._state_size = state_size
        self._open: dict[int, Episode] = {}  # oldest first

    def take(self, batch: Batch) -> list[Episode]:
        """Returns the episodes that are now ready for the memory."""
        ready = []
        metadata = batch.streams.tolist(), batch.starts_episode, batch.endings != Ending.CUT
        for episode, stream, starts, ends in zip(self._segments(batch), *metadata, strict=True):
            if stream in self._open:
                if starts:  # its environment failed, or could not be restored
                    ready.append(self._open.pop(stream))
                else:
                    episode = self._open[stream].then(episode)
            while episode.length > self._longest:
                ready.append(episode.part(0, self._longest))
                episode = episode.part(self._longest, episode.length)
            self._open[stream] = episode
            if ends or episode.length == self._longest:
                ready.append(self._open.pop(stream))
        return ready + self.cut(self._most_waiting)

    def cut(self, keep: int = 0) -> list[Episode]:
        """The oldest ones, until at most `keep` steps wait."""
        ready, waiting = [], sum(episode.length for episode in self._open.values())
        while waiting > keep:
            ready.append(self._open.pop(next(iter(self._open))))
            waiting -= ready[-1].length
        return ready

    def state_dict(self) -> dict[str, np.ndarray]:
        state = {"streams": np.array(list(self._open), np.int64)}
        for index, episode in enumerate(self._open.values()):
            state |= {f"{index}/{name}": each for name, each in zip(_KEYS, episode, strict=True)}
        return state

    def load_state_dict(self, state: dict[str, np.ndarray]) -> None:
        self._open = {
            stream: Episode(*(state[f"{index}/{name}"] for name in _KEYS))
            for index, stream in enumerate(state["streams"].tolist())
        }

    def _segments(self, batch: Batch) -> Iterator[Episode]:
        ends, stops = batch.last_rows + 1, batch.life_lost.copy()
        stops[ends - 1] |= batch.terminated
        observations = np.insert(batch.observations, ends, batch.last_observations, axis=0)
        states = np.insert(batch.states, ends, batch.last_states, axis=0)[:, : self._state_size]
        per_step = batch.actions, batch.behaviour, batch.rewards, stops
        for index, (start, end) in enumerate(zip(batch.first_rows, ends, strict=True)):
            seen = slice(start + index, end + index + 1)
            yield Episode(observations[seen], states[seen], *(each[start:end] for each in per_step))


StateDict = dict[str, np.ndarray]


class Experience:
    def __init__(self, layout: Layout) -> None:
        layout.refuse_if_too_large()
        self.memory = ReplayBuffer(layout)
        self.open = OpenEpisodes(layout.rows, layout.state_size)
        self.received, self.is_warm, self.skips_a_batch = 0, False, False
        self.owed = 0.0  # gradient steps
        # The policy and normaliser that collect the next chunk, once learning has gone past them.
        self.acting: dict[str, StateDict] = {}

    def store(self, episodes: list[Episode]) -> int:
        """Returns the rows that they take."""
        return sum(map(self.memory.add, episodes))

    def state_dict(self) -> StateDict:
        """Without the memory's own arrays, which are too large to copy."""
        counts = self.memory.head, self.memory.used, self.received, self.is_warm, self.skips_a_batch
        state = {"counts": np.array(counts, np.int64), "owed": np.array(self.owed)}
        for prefix, part in {"open": self.open.state_dict(), **self.acting}.items():
            state |= {f"{prefix}/{name}": array for name, array in part.items()}
        return state

    def load_state_dict(self, state: StateDict, fill: Callable[[StateDict], None]) -> None:
        """`fill` reads the memory's arrays into the views that it is given."""
        memory, parts = self.memory, dict[str, StateDict]()
        memory.head, memory.used, self.received, is_warm, skips = map(int, state["counts"])
        if not (0 <= memory.head < memory.size and is_warm <= memory.used <= memory.size):
            raise ValueError("its replay memory does not fit its settings")
        self.is_warm, self.skips_a_batch = bool(is_warm), bool(skips)
        self.owed = float(state["owed"])
        for key, array in state.items():
            prefix, slash, name = key.partition("/")
            if slash:
                parts.setdefault(prefix, {})[name] = array
        self.open.load_state_dict(parts.pop("open"))
        self.acting = parts
        fill(memory.filled())
        memory.count_again()
