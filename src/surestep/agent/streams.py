"""The episodes of a user's own loop, each stream with its memory and its pending action."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from surestep.data.trajectories import Decision, TrajectoryBuilder
from surestep.errors import InputError, brief, log
from surestep.nets.actor import Actor, Present


@dataclass
class _Stream:
    state: np.ndarray | None = None
    pending: Decision | None = None
    expected: np.ndarray | None = None  # the observation that the episode goes on from
    is_reset: bool = False


class Streams:
    def __init__(self) -> None:
        self.trajectories = TrajectoryBuilder()
        self._exploring: dict[Hashable, _Stream] = {}
        # Apart, so that predicting has no effect on learning.
        self._predicting: dict[Hashable, np.ndarray] = {}
        self._has_warned = False

    def act(
        self, key: Hashable, actor: Actor, present: Present, random: np.random.Generator
    ) -> Any:
        stream, observation = self._exploring.get(key) or _Stream(), present.observations[0]
        if stream.pending and not stream.is_reset:
            raise InputError(
                f"act was called twice for stream {brief(key)}. Call observe in between, or "
                "give each environment a stream of its own. reset(stream) drops the first action, "
                "and predict acts without learning."
            )
        goes_on = stream.expected is None or stream.expected.tobytes() == observation.tobytes()
        if stream.is_reset and (actor.state_size or stream.pending or not goes_on):
            self.trajectories.abandon(key)
            stream = _Stream()
        elif not goes_on:
            self._warn_of_a_jump(key)
        if stream.state is not None:
            present.states[0] = stream.state
        state = present.states[0]
        actions, samples, parameters = actor.act(present, actor.noise(random))
        stream.pending = Decision(observation, state, samples[0], parameters[0], present.states[0])
        stream.is_reset = False
        self._exploring[key] = stream
        return actions[0]

    def expect_observe(self, key: Hashable) -> None:
        if key not in self._exploring or self._exploring[key].pending is None:
            raise InputError(
                f"observe was called for stream {brief(key)}, which has no action pending. "
                "Each observe follows one act with the same stream; predict does not count."
            )

    def observe(
        self,
        key: Hashable,
        reward: float,
        row: np.ndarray,
        terminated: bool,
        truncated: bool,
        life_lost: bool,
    ) -> None:
        stream = self._exploring[key]
        assert stream.pending is not None
        self.trajectories.record(key, stream.pending, reward, row, terminated, truncated, life_lost)
        stream.state, stream.pending, stream.expected = stream.pending.next_state, None, row
        if terminated or truncated:
            del self._exploring[key]

    def predict(
        self, key: Hashable, actor: Actor, present: Present, random: np.random.Generator | None
    ) -> Any:
        self.recall(key, present)
        action = actor.act(present, actor.noise(random))[0][0]
        if actor.state_size:
            self._predicting[key] = present.states[0]
        return action

    def recall(self, key: Hashable, present: Present) -> None:
        """Give `present` the memory that the stream's predictions have left."""
        if key in self._predicting:
            present.states[0] = self._predicting[key]

    def reset(self, key: Hashable | None) -> None:
        for each in [*self._predicting, *self._exploring] if key is None else [key]:
            self._predicting.pop(each, None)
            if each in self._exploring:
                self._exploring[each].is_reset = True

    def _warn_of_a_jump(self, key: Hashable) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                f"On stream {brief(key)}, act got another observation than the last observe did. "
                "The episode counts as going on. If it is a new one, pass truncated=True at the "
                "end of the old one, or call reset(stream)."
            )
