"""The replay buffer: whole episodes in a ring of preallocated rows.

A step takes one row. So does the last observation of a truncated episode, which is its "tail".
The next observation of a step is then always in the next row. Segments of batches wait in
`OpenEpisodes` until their episode is whole.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from surestep.data.batch import INFO_FIELDS, Batch, Ending, StepSizes
from surestep.errors import InputError, brief
from surestep.maths.returns import ENDS_RETURN, IS_STEP, REWARD
from surestep.storage.archive import Archive
from surestep.storage.replay_files import Ring
from surestep.util.compiler import compiled
from surestep.util.machine import keep_freed_memory, usable_memory

# Two more bits of a row's flags: it is the first or the last row of its episode.
IS_FIRST, IS_LAST = 1, 2
# The share of the machine's memory that replay buffers may take.
USABLE_SHARE = 0.9
LEAST_SIZE = 16
# With these limits an endless episode is still learned from, and many environments do not keep
# their steps waiting.
LONGEST_EPISODE, MOST_WAITING = 1000, 4096
REPLAYED_INFO_FIELDS = tuple(each for each in INFO_FIELDS if each.replayed)
# An episode has one more entry in these arrays than it has steps.
WITH_LAST = "observations", "states"


class Episode(dict[str, np.ndarray]):
    """An episode's arrays, by the names that `Batch` and a checkpoint have for them.

    "observations" and "states" include those after the last step. "stops" is `Batch.ends_return`.
    Unless its last step stops it, the episode counts as truncated.
    """

    @property
    def length(self) -> int:
        return len(self["rewards"])

    def followed_by(self, later: "Episode") -> "Episode":
        length = self.length
        return Episode({name: np.concatenate([self[name][:length], later[name]]) for name in self})

    def part(self, start: int, stop: int) -> "Episode":
        return Episode({name: self[name][start : stop + (name in WITH_LAST)] for name in self})


class OpenEpisodes:
    """Holds the episodes under way, by stream. One that waits too long goes on as a new episode."""

    def __init__(self, replay_size: int, state_size: int) -> None:
        self._longest = replay_size // 4
        self._most_waiting = min(MOST_WAITING, replay_size // 4)
        self._state_size = state_size
        self._open: dict[int, Episode] = {}  # oldest first

    def take(self, batch: Batch, longest: int = LONGEST_EPISODE) -> list[Episode]:
        """Add a batch's segments, and return the episodes that are now ready to be stored."""
        ready, longest = [], min(longest, self._longest)
        segments = (
            self._segments(batch),
            batch.streams.tolist(),
            batch.starts_episode,
            batch.endings,
        )
        for episode, stream, starts_episode, ending in zip(*segments, strict=True):
            if stream in self._open:
                if starts_episode:  # the last one's environment failed, or could not be restored
                    ready.append(self._open.pop(stream))
                else:
                    episode = self._open[stream].followed_by(episode)
            while episode.length > longest:
                ready.append(episode.part(0, longest))
                episode = episode.part(longest, episode.length)
            self._open[stream] = episode
            if ending != Ending.CUT or episode.length == longest:
                ready.append(self._open.pop(stream))
        return ready + self.cut(self._most_waiting)

    def cut(self, keep: int = 0) -> list[Episode]:
        """Give up the oldest episodes as truncated, until at most `keep` steps wait."""
        ready, waiting = [], sum(episode.length for episode in self._open.values())
        while waiting > keep:
            ready.append(self._open.pop(next(iter(self._open))))
            waiting -= ready[-1].length
        return ready

    def state_dict(self) -> dict[str, np.ndarray]:
        state = {"streams": np.array(list(self._open), np.int64)}
        for index, episode in enumerate(self._open.values()):
            state |= {f"{index}/{name}": array for name, array in episode.items()}
        return state

    def load_state_dict(self, state: dict[str, np.ndarray]) -> None:
        self._open = {}
        for index, stream in enumerate(state["streams"].tolist()):
            names = *WITH_LAST, "actions", "behaviour", "rewards", "stops"
            episode = self._open[stream] = Episode(
                {name: state[f"{index}/{name}"] for name in names}
            )
            for each in REPLAYED_INFO_FIELDS:  # a file may be older than the field
                shape = episode.length, *each.shape(StepSizes(0, 0, 0, 0))
                missing = np.full(shape, each.default, each.dtype)
                episode[each.name] = state.get(f"{index}/{each.name}", missing)

    def _segments(self, batch: Batch) -> Iterator[Episode]:
        ends = batch.last_rows + 1
        observations = np.insert(batch.observations, ends, batch.last_observations, axis=0)
        states = np.insert(batch.states, ends, batch.last_states, axis=0)[:, : self._state_size]
        names = "actions", "behaviour", "rewards", *(each.name for each in REPLAYED_INFO_FIELDS)
        per_step = {name: getattr(batch, name) for name in names} | {"stops": batch.ends_return}
        for index, (start, end) in enumerate(zip(batch.first_rows, ends, strict=True)):
            seen = slice(start + index, end + index + 1)
            steps = {name: array[start:end] for name, array in per_step.items()}
            yield Episode(observations=observations[seen], states=states[seen], **steps)


class HasStepSizes(Protocol):
    """A policy, as far as the replay buffer needs to know it."""

    @property
    def step_sizes(self) -> StepSizes: ...


class ReplayLayout(NamedTuple):
    """The arrays of a replay buffer.

    `estimates` is as in `ReplayBuffer`. `other_bytes` is what a learner keeps for each row outside
    the buffer.
    """

    rows: int
    sizes: StepSizes
    estimates: int = 0
    other_bytes: int = 0

    def arrays(self) -> dict[str, tuple[tuple[int, ...], str]]:
        """Return the shape and type of each array, by its name in a checkpoint."""
        names = "observations", "states", "actions", "behaviour", "numbers"
        widths = zip(names, (*self.sizes[:4], 1 + self.estimates), strict=True)
        arrays = {name: ((self.rows, width), "float32") for name, width in widths}
        infos = {x.name: ((self.rows, *x.shape(self.sizes)), x.dtype) for x in REPLAYED_INFO_FIELDS}
        return arrays | infos | {"marks": ((self.rows,), "uint8")}

    @property
    def nbytes(self) -> int:
        arrays = self.arrays().values()
        own = sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in arrays)
        return own + self.rows * self.other_bytes

    def refuse_if_too_large(self, taken: int = 0) -> None:
        """Raise unless the buffer fits, beside the `taken` bytes of other policies' buffers."""
        room, row_bytes = USABLE_SHARE * usable_memory() - taken, self.nbytes // self.rows
        if self.nbytes > room:
            others = f", of which other policies take {taken / 1e9:,.1f} GB" if taken else ""
            raise InputError(
                f"A replay buffer of {self.rows:,} steps needs {self.nbytes / 1e9:,.1f} GB, at "
                f"{row_bytes:,} bytes a step, and this machine has {usable_memory() / 1e9:,.1f} GB "
                f"of memory{others}. Lower replay_size to at most {int(room // row_bytes):,}."
            )


class ReplaySample(NamedTuple):
    """What a gradient step reads of some rows. The arrays are as in `Batch`.

    `first_rows` says where each run of consecutive steps begins, and is None unless the policy is
    recurrent. `info` holds any fields of the schema that come from the steps' `info`, by name.
    """

    observations: np.ndarray
    states: np.ndarray
    actions: np.ndarray
    behaviour: np.ndarray
    first_rows: np.ndarray | None = None
    info: Mapping[str, np.ndarray] = {}


class LookAhead(NamedTuple):
    """The parts of n-step targets, each [batch]: a target is rewards + discounts * V(next_rows)."""

    rewards: np.ndarray
    discounts: np.ndarray
    next_rows: np.ndarray


class ReplayBuffer:
    """Stores the steps of batches, and draws them uniformly. The oldest whole episodes leave first.

    An episode can be drawn from once it has ended, or has gone on for 1,000 steps or a quarter of
    `size`. `len(buffer)` is the number of steps that can be drawn.

    Args:
        policy: The learner's `self.policy`, which gives the sizes of the arrays.
        size: The number of steps that the buffer holds, at least 16. A truncated episode's last
            observation takes the room of a step.
        estimates: Further columns of `numbers`, where a learner keeps estimates for each row.
        on_evict: Is told the rows that are about to be overwritten.
    """

    def __init__(
        self,
        policy: HasStepSizes,
        size: int,
        *,
        estimates: int = 0,
        on_evict: Callable[[np.ndarray], None] = lambda rows: None,
    ) -> None:
        if not hasattr(policy, "step_sizes"):
            raise InputError(f"policy must be a learner's self.policy; got {brief(policy)}.")
        layout = ReplayLayout(_whole_number("size", size, LEAST_SIZE), policy.step_sizes, estimates)
        layout.refuse_if_too_large()
        keep_freed_memory()
        self.size, self._on_evict = layout.rows, on_evict
        self.arrays = {name: np.zeros(*each) for name, each in layout.arrays().items()}
        self.observations, self.states = self.arrays["observations"], self.arrays["states"]
        self.actions, self.behaviour = self.arrays["actions"], self.arrays["behaviour"]
        self.numbers, self.flags = self.arrays["numbers"], self.arrays["marks"]
        self.durations = self.arrays["duration"]
        self.open_episodes = OpenEpisodes(self.size, layout.sizes.state)
        self.head = self.used = self.steps = 0  # the oldest row, the rows in use, and their steps
        self._rows_taken = 0  # ever, which tells a checkpoint which rows are new

    def __len__(self) -> int:
        """Return the number of steps that can be drawn."""
        return self.steps

    def add(self, batch: Batch, *, longest: int = LONGEST_EPISODE) -> int:
        """Take in a batch, and return the number of rows that its finished episodes have filled.

        Args:
            batch: The steps that `update` was given.
            longest: An episode that goes on is stored in parts of this many steps.
        """
        if not isinstance(batch, Batch):
            raise InputError(f"add takes the Batch that `update` gets; got {brief(batch)}.")
        return sum(map(self.add_episode, self.open_episodes.take(batch, longest)))

    def sample(self, batch_size: int, rng: np.random.Generator) -> Batch:
        """Draw steps uniformly and with replacement, as a `Batch` whose segments have one step.

        So `last_observations` are the next observations. `terminated` is also True at a lost life.
        Where it is True, `last_observations` repeats the step's own observation. `times` is 0.

        Args:
            batch_size: The number of steps to draw.
            rng: The NumPy generator that draws them.
        """
        if not isinstance(rng, np.random.Generator):
            raise InputError(f"rng must be a numpy.random.Generator; got {brief(rng)}.")
        if not self.steps:
            raise InputError(
                "The replay buffer holds no finished episode yet. Check len(buffer) first."
            )
        rows = self.draw(rng, _whole_number("batch_size", batch_size, 1))
        following, goes_on = self.after(rows), self.goes_on(rows)
        names = *WITH_LAST, "actions", "behaviour", *(each.name for each in REPLAYED_INFO_FIELDS)
        return Batch(
            **{name: self.arrays[name][rows] for name in names},
            rewards=self.rewards(rows).astype(np.float64),
            times=np.zeros(len(rows), np.int64),
            life_lost=np.zeros(len(rows), bool),
            lengths=np.ones(len(rows), np.int64),
            endings=np.where(goes_on, Ending.CUT, Ending.TERMINATED).astype(np.int8),
            last_observations=self.observations[following],
            last_states=self.states[following],
            streams=np.arange(len(rows)),
            starts_episode=self.is_first(rows),
            episode_returns=np.zeros(0),
        )

    def add_episode(self, episode: Episode) -> int:
        """Store an episode, evicting the oldest until it fits. Returns the rows that it takes."""
        count = episode.length + (not episode["stops"][-1])
        if self.used + count > self.size:
            self._evict(self.used + count - self.size)
        self.used, self.steps = self.used + count, self.steps + episode.length
        self._rows_taken += count
        rows = self.newest(count)
        steps = rows[: episode.length]
        for name in episode.keys() & self.arrays.keys():
            self.arrays[name][rows if name in WITH_LAST else steps] = episode[name][:count]
        self.numbers[rows] = 0
        self.numbers[steps, REWARD] = episode["rewards"]
        self.flags[steps] = IS_STEP | episode["stops"] * ENDS_RETURN
        self.flags[rows[0]] |= IS_FIRST
        self.flags[rows[-1]] |= IS_LAST
        return count

    def flush(self) -> None:
        """Store the episodes under way as truncated ones."""
        for episode in self.open_episodes.cut():
            self.add_episode(episode)

    def keep(self, steps: int) -> None:
        """Evict the oldest episodes, as long as the rest hold that many steps."""
        while self.steps > steps:
            count = _oldest_episodes(self.flags, self.head, self.used, 1)
            is_truncated = self.is_tail(np.array((self.head + count - 1) % self.size))
            if self.steps - count + is_truncated < steps:
                return
            self._evict(count)

    def draw(self, rng: np.random.Generator, count: int, run_length: int = 1) -> np.ndarray:
        """Return the rows of `count` steps, drawn uniformly in runs of consecutive rows."""
        return _draw(rng, self.flags, self.head, self.used, count, run_length)

    def draw_recent(self, rng: np.random.Generator, count: int, least: int) -> np.ndarray:
        """Return the rows of `count` steps, with a preference for the newer ones.

        Each is drawn uniformly from the newest n rows, for an n of its own. That n is uniform over
        the rows in use, and is then raised to `least`.
        """
        rows = np.zeros(0, np.int64)
        while missing := count - len(rows):
            windows = np.maximum(self.used * rng.random(missing), min(least, self.used))
            ages = (windows * rng.random(missing)).astype(np.int64)
            drawn = (self.head + self.used - 1 - ages) % self.size
            rows = np.concatenate([rows, drawn[~self.is_tail(drawn)]])
        return rows

    def read(self, rows: np.ndarray) -> ReplaySample:
        """Return copies of what a gradient step needs of these rows."""
        first_rows = None
        if self.states.shape[1]:
            jumps = np.diff(rows, prepend=rows[0]) != 1
            first_rows = np.flatnonzero(jumps | self.is_first(rows))
        arrays = self.observations, self.states, self.actions, self.behaviour
        observations, states, actions, behaviour = (array.take(rows, 0) for array in arrays)
        info = {each.name: self.arrays[each.name][rows] for each in REPLAYED_INFO_FIELDS}
        return ReplaySample(observations, states, actions, behaviour, first_rows, info)

    def newest(self, count: int) -> np.ndarray:
        """Return the last `count` rows in use, oldest first."""
        return (self.head + np.arange(max(self.used - count, 0), self.used)) % self.size

    def newest_steps(self, count: int) -> np.ndarray:
        """Return those of the last `count` rows that are steps, and not tails."""
        rows = self.newest(count)
        return rows[~self.is_tail(rows)]

    def is_tail(self, rows: np.ndarray) -> np.ndarray:
        return self.flags[rows] & IS_STEP == 0

    def is_first(self, rows: np.ndarray) -> np.ndarray:
        return self.flags[rows] & IS_FIRST > 0

    def rewards(self, rows: np.ndarray) -> np.ndarray:
        return self.numbers[rows, REWARD]

    def goes_on(self, rows: np.ndarray) -> np.ndarray:
        """Return whether each step's return bootstraps from the next observation."""
        return self.flags[rows] & ENDS_RETURN == 0

    def discounts(self, rows: np.ndarray, gamma: float) -> np.ndarray:
        """Return the factor on the next observation's value: gamma^duration, or 0 at an end."""
        return self.goes_on(rows) * np.float32(gamma) ** self.durations[rows]

    def after(self, rows: np.ndarray) -> np.ndarray:
        """Return the rows of the next observations. A step that ends its return gets its own."""
        return (rows + self.goes_on(rows)) % self.size

    def look_ahead(
        self, rows: np.ndarray, steps: np.ndarray, gamma: float, avoids_tails: bool = False
    ) -> LookAhead:
        """Sum the discounted rewards of up to `steps` [batch] steps from each row on.

        A sum stops at its episode's end. With `avoids_tails`, it stops one step before a tail if
        it can, since a tail has no action mask.
        """
        arrays = self.numbers, self.flags, self.durations
        return LookAhead(*_look_ahead(*arrays, rows, steps, gamma, avoids_tails))

    def costs_ahead(
        self, cost: int, rows: np.ndarray, steps: np.ndarray, gamma: float, avoids_tails: bool
    ) -> np.ndarray:
        """Return the sums [batch] that `look_ahead` would, of one cost in place of the reward."""
        arrays = self.arrays["costs"][:, cost:], self.flags, self.durations
        return _look_ahead(*arrays, rows, steps, gamma, avoids_tails)[0]

    def rows_after(self, rows: np.ndarray) -> np.ndarray:
        """Return how many further rows each row's episode has, a tail included."""
        return _rows_after(self.flags, rows)

    def clear(self) -> None:
        """Drop every step, those of the episodes under way included."""
        self.flags[:] = 0
        self.open_episodes = OpenEpisodes(self.size, self.states.shape[1])
        self.head = self.used = self.steps = 0
        self._rows_taken += -self._rows_taken % self.size

    def save_to(self, archive: Archive, prefix: str = "") -> None:
        """Add the arrays to a checkpoint, without the rows that were never used."""
        ring, changing = self._arrays_to_save()
        archive.rings[prefix] = ring
        archive.bulk.update({prefix + name: array for name, array in changing.items()})

    def restore(self, head: int, used: int, archive: Archive, prefix: str = "") -> None:
        """Load what `save_to` added to a checkpoint."""
        if not (0 <= head < self.size and 0 <= used <= self.size):  # the kernels check nothing
            raise ValueError("its replay buffer does not fit its settings")
        self.head, self.used, self._rows_taken = head, used, head + used
        ring, changing = self._arrays_to_save()
        for each in REPLAYED_INFO_FIELDS:  # a file may be older than the field
            ring.arrays[each.name][:] = each.default
        self._rows_taken = archive.fill_ring(ring, [x.name for x in REPLAYED_INFO_FIELDS], prefix)
        archive.fill(changing, prefix=prefix)
        self.steps = len(self.newest_steps(used))
        if used and not self.steps:
            raise ValueError("its replay buffer holds no step")

    def _arrays_to_save(self) -> tuple[Ring, dict[str, np.ndarray]]:
        """Return views of the arrays whose rows are written once, and of any that change later."""
        arrays = {name: array[: self.head + self.used] for name, array in self.arrays.items()}
        changing = {"numbers": arrays.pop("numbers")} if self.numbers.shape[1] > 1 else {}
        return Ring(arrays, self.size, self._rows_taken, self.used), changing

    def _evict(self, wanted: int) -> None:
        count = _oldest_episodes(self.flags, self.head, self.used, wanted)
        rows = (self.head + np.arange(count)) % self.size
        self._on_evict(rows)
        self.steps -= count - int(np.count_nonzero(self.is_tail(rows)))
        self.flags[rows] = 0
        self.head, self.used = (self.head + count) % self.size, self.used - count


def _whole_number(name: str, value: Any, least: int) -> int:
    is_number = isinstance(value, int | float | np.number)
    if not (is_number and value >= least and float(value).is_integer()):
        raise InputError(f"{name} must be a whole number, at least {least}; got {brief(value)}.")
    return int(value)


@compiled
def _draw(
    rng: np.random.Generator, flags: np.ndarray, head: int, used: int, count: int, run_length: int
) -> np.ndarray:
    rows, filled = np.empty(count, np.int64), 0
    while filled < count:
        start = int(rng.random() * used)
        for place in range(start, start + run_length):
            row = head + (place if place < used else place % used)
            row = row if row < len(flags) else row - len(flags)
            if filled < count and flags[row] & IS_STEP:
                rows[filled] = row
                filled += 1
    return rows


@compiled
def _look_ahead(
    numbers: np.ndarray,
    flags: np.ndarray,
    durations: np.ndarray,
    rows: np.ndarray,
    steps: np.ndarray,
    gamma: float,
    avoids_tails: bool,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    rewards, discounts, next_rows = np.zeros(len(rows)), np.ones(len(rows)), rows.copy()
    for index, row in enumerate(rows):
        for step in range(steps[index]):
            ends, following = flags[row] & ENDS_RETURN, (row + 1) % len(flags)
            meets_tail = not ends and not flags[following] & IS_STEP
            if meets_tail and avoids_tails and step:
                break
            rewards[index] += discounts[index] * numbers[row, REWARD]
            discounts[index] *= 0.0 if ends else gamma ** durations[row]
            next_rows[index] = row = row if ends else following
            if ends or meets_tail:
                break
    return rewards, discounts, next_rows


@compiled
def _rows_after(flags: np.ndarray, rows: np.ndarray) -> np.ndarray:
    counts = np.zeros(len(rows), np.int64)
    for index, row in enumerate(rows):
        while not flags[row] & IS_LAST and counts[index] < LONGEST_EPISODE:
            row = row + 1 if row + 1 < len(flags) else 0
            counts[index] += 1
    return counts


@compiled
def _oldest_episodes(flags: np.ndarray, head: int, used: int, wanted: int) -> int:
    """Return how many rows the fewest oldest episodes have that hold `wanted` rows."""
    count = wanted
    while count < used and not flags[(head + count - 1) % len(flags)] & IS_LAST:
        count += 1
    return count
