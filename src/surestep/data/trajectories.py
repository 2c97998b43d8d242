"""Building batches from single steps, for streams that do not move in lockstep."""

import itertools
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from surestep.data.batch import Batch, Ending
from surestep.rollout.sampler import Rollout


class Decision(NamedTuple):
    """An action, what it was chosen from, and the memory that it left."""

    observation: np.ndarray
    state: np.ndarray
    action: np.ndarray
    behaviour: np.ndarray
    next_state: np.ndarray


@dataclass
class _Episode:
    number: int
    length: int = 0
    reward: float = 0.0
    segment: "_Segment | None" = None


@dataclass
class _Segment:
    episode: int
    first_time: int
    last_observation: np.ndarray
    ending: Ending = Ending.CUT
    moves: list[Decision] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    life_lost: list[bool] = field(default_factory=list)


class TrajectoryBuilder:
    """It keeps the arrays that it is given, so they must not be changed afterwards."""

    def __init__(self) -> None:
        self.steps = 0
        self._episodes: dict[Hashable, _Episode] = {}
        self._numbers = itertools.count()
        self._unended: list[int] = []
        self._segments: list[_Segment] = []
        self._finished: list[_Episode] = []

    def record(
        self,
        stream: Hashable,
        move: Decision,
        reward: float,
        next_observation: np.ndarray,
        terminated: bool,
        truncated: bool,
        life_lost: bool = False,
    ) -> None:
        episode = self._episodes.get(stream)
        if episode is None:
            number = self._unended.pop() if self._unended else next(self._numbers)
            episode = self._episodes[stream] = _Episode(number)
        if episode.segment is None:
            episode.segment = _Segment(episode.number, episode.length, next_observation)
            self._segments.append(episode.segment)
        segment = episode.segment
        segment.moves.append(move)
        segment.rewards.append(reward)
        segment.life_lost.append(life_lost)
        segment.last_observation = next_observation
        episode.length += 1
        episode.reward += reward
        self.steps += 1
        if terminated or truncated:
            segment.ending = Ending.TERMINATED if terminated else Ending.TRUNCATED
            self._finished.append(self._episodes.pop(stream))

    def abandon(self, stream: Hashable) -> None:
        """Its steps count as a truncated episode's, but its return is no whole episode's."""
        episode = self._episodes.pop(stream, None)
        if episode and episode.segment:
            episode.segment.ending = Ending.TRUNCATED
        elif episode:  # its last segment is gone, but a new start under its number also ends it
            self._unended.append(episode.number)

    def drain(self) -> Rollout:
        segments, self._segments = self._segments, []
        finished, self._finished = self._finished, []
        self.steps = 0
        for episode in self._episodes.values():
            episode.segment = None
        moves = [move for segment in segments for move in segment.moves]
        observations, states, actions, behaviour, _ = zip(*moves, strict=True)
        batch = Batch(
            observations=np.array(observations),
            states=np.array(states),
            actions=np.array(actions, np.float32),
            behaviour=np.array(behaviour),
            rewards=np.array([reward for segment in segments for reward in segment.rewards]),
            times=np.concatenate(
                [each.first_time + np.arange(len(each.moves)) for each in segments]
            ),
            life_lost=np.array([lost for segment in segments for lost in segment.life_lost], bool),
            lengths=np.array([len(segment.moves) for segment in segments]),
            endings=np.array([segment.ending for segment in segments], np.int8),
            last_observations=np.array([segment.last_observation for segment in segments]),
            last_states=np.array([segment.moves[-1].next_state for segment in segments]),
            streams=np.array([segment.episode for segment in segments]),
            starts_episode=np.array([not segment.first_time for segment in segments]),
            episode_returns=np.array([episode.reward for episode in finished]),
        )
        return Rollout(batch, len(batch), np.array([episode.length for episode in finished]))
