"""Joining the segments of batches into episodes."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from surestep.rollout.batch import Batch, Ending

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
        facts = batch.streams.tolist(), batch.starts_episode, batch.endings != Ending.CUT
        for episode, stream, starts, ends in zip(self._segments(batch), *facts, strict=True):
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

    def state(self) -> dict[str, np.ndarray]:
        state = {"streams": np.array(list(self._open), np.int64)}
        for index, episode in enumerate(self._open.values()):
            state |= {f"{index}/{name}": each for name, each in zip(_KEYS, episode, strict=True)}
        return state

    def load_state(self, state: dict[str, np.ndarray]) -> None:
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
