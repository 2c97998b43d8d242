"""Building batches from single transitions, for episodes that do not move in lockstep.

A user's own loop and `serve` both record through the `TrajectoryBuilder`.
"""

import itertools
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from surestep.data.batch import INFO_FIELDS, STEP_FIELDS, Batch, Ending
from surestep.nets.actor import ActorOutput
from surestep.rollout.sampler import Rollout


class Decision(NamedTuple):
    """The first half of a transition: an action, and what it was chosen from.

    All but `next_state` are one step's entries of the `Batch` fields of the same name.
    """

    observations: np.ndarray
    states: np.ndarray
    actions: np.ndarray
    behaviour: np.ndarray
    next_state: np.ndarray

    @classmethod
    def of_row(
        cls, row: int, observations: np.ndarray, states: np.ndarray, output: ActorOutput
    ) -> "Decision":
        """Return one row of what an actor was given and chose."""
        chosen = output.samples[row], output.behaviour[row], output.next_states[row]
        return cls(observations[row], states[row], *chosen)


@dataclass
class _Segment:
    """The steps of one episode since the last batch."""

    stream: int
    first_time: int
    last_observation: np.ndarray
    ending: Ending = Ending.CUT
    decisions: list[Decision] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    infos: list[Mapping[str, Any]] = field(default_factory=list)


@dataclass
class _Episode:
    """An episode under way. Its `stream` is its entry in `Batch.streams`."""

    stream: int
    length: int = 0
    reward: float = 0.0
    segment: _Segment | None = None


class TrajectoryBuilder:
    """Collects transitions under any hashable keys, one for each episode under way.

    The builder keeps the arrays that it is given, so they must not be changed afterwards.
    """

    def __init__(self) -> None:
        self.steps = 0  # since the last batch
        self._episodes: dict[Hashable, _Episode] = {}
        self._new_streams = itertools.count()
        self._abandoned_streams: list[int] = []
        self._segments: list[_Segment] = []
        self._finished: list[_Episode] = []

    def record(
        self,
        key: Hashable,
        decision: Decision,
        reward: float,
        next_observation: np.ndarray,
        terminated: bool,
        truncated: bool,
        info: Mapping[str, Any] | None = None,
    ) -> None:
        """Add a transition. `info` holds any values of the schema's fields that come from it."""
        episode = self._episodes.get(key)
        if episode is None:
            abandoned = self._abandoned_streams
            stream = abandoned.pop() if abandoned else next(self._new_streams)
            episode = self._episodes[key] = _Episode(stream)
        if episode.segment is None:
            episode.segment = _Segment(episode.stream, episode.length, next_observation)
            self._segments.append(episode.segment)
        segment = episode.segment
        segment.decisions.append(decision)
        segment.rewards.append(reward)
        segment.infos.append(info or {})
        segment.last_observation = next_observation
        episode.length += 1
        episode.reward += reward
        self.steps += 1
        if terminated or truncated:
            segment.ending = Ending.TERMINATED if terminated else Ending.TRUNCATED
            self._finished.append(self._episodes.pop(key))

    def abandon(self, key: Hashable) -> None:
        """End an episode early. Its steps count as truncated, and its return is not reported."""
        episode = self._episodes.pop(key, None)
        if episode and episode.segment:
            episode.segment.ending = Ending.TRUNCATED
        elif episode:
            # Its last segment has been handed out. A new episode on its stream ends it as well.
            self._abandoned_streams.append(episode.stream)

    def drain(self) -> Rollout:
        """Return the transitions since the last call as a rollout."""
        segments, self._segments = self._segments, []
        finished, self._finished = self._finished, []
        self.steps = 0
        for episode in self._episodes.values():
            episode.segment = None
        decisions = [decision for segment in segments for decision in segment.decisions]
        columns: dict[str, Any] = dict(
            zip(Decision._fields, zip(*decisions, strict=True), strict=True)
        )
        columns["rewards"] = [reward for segment in segments for reward in segment.rewards]
        infos = [info for segment in segments for info in segment.infos]
        for each in INFO_FIELDS:
            default = () if each.width else each.default
            columns[each.name] = [info.get(each.name, default) for info in infos]
        batch = Batch.from_segments(
            {each.name: np.array(columns[each.name], each.dtype) for each in STEP_FIELDS},
            first_times=np.array([segment.first_time for segment in segments]),
            lengths=np.array([len(segment.rewards) for segment in segments]),
            endings=np.array([segment.ending for segment in segments], np.int8),
            last_observations=np.array([segment.last_observation for segment in segments]),
            last_states=np.array([segment.decisions[-1].next_state for segment in segments]),
            streams=np.array([segment.stream for segment in segments]),
            episode_returns=np.array([episode.reward for episode in finished]),
        )
        return Rollout(batch, len(batch), np.array([episode.length for episode in finished]))
