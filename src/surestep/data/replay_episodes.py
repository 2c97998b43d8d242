"""Joining the segments of batches into whole episodes, on their way into the replay buffer."""

from collections.abc import Iterator

import numpy as np

from surestep.data.batch import INFO_FIELDS, Batch, Ending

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
        self._longest = min(LONGEST_EPISODE, replay_size // 4)
        self._most_waiting = min(MOST_WAITING, replay_size // 4)
        self._state_size = state_size
        self._open: dict[int, Episode] = {}  # oldest first

    def take(self, batch: Batch) -> list[Episode]:
        """Add a batch's segments, and return the episodes that are now ready to be stored."""
        ready = []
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
            while episode.length > self._longest:
                ready.append(episode.part(0, self._longest))
                episode = episode.part(self._longest, episode.length)
            self._open[stream] = episode
            if ending != Ending.CUT or episode.length == self._longest:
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
                missing = np.full(episode.length, each.default, each.dtype)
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
