"""The episodes of a user's own loop: each stream's recurrent state and its pending action."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from surestep.errors import InputError, brief, log
from surestep.nets.actor import Actor
from surestep.rollout.trajectories import Decision, TrajectoryBuilder


@dataclass
class _Stream:
    """One environment's episode under way."""

    state: np.ndarray | None = None
    pending: Decision | None = None  # what `act` chose, until `observe` follows
    expected: np.ndarray | None = None  # the observation that the episode goes on from
    is_reset: bool = False


class Streams:
    """Checks that `act` and `observe` alternate in each stream, and records their transitions.

    An `observation` here is one flattened row, and `invalid` is its action mask or None.
    """

    def __init__(self) -> None:
        self.trajectories = TrajectoryBuilder()
        self._exploring: dict[Hashable, _Stream] = {}
        # Kept apart, so that predicting has no effect on learning.
        self._prediction_states: dict[Hashable, np.ndarray] = {}
        self._has_warned = False

    def act(
        self,
        key: Hashable,
        actor: Actor,
        observation: np.ndarray,
        invalid: np.ndarray | None,
        rng: np.random.Generator,
    ) -> Any:
        """Sample an action for a stream, and keep it until `observe`."""
        stream = self._exploring.get(key) or _Stream()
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
        states = actor.initial_states(1) if stream.state is None else stream.state[None]
        # It acts as the first environment in `train` does, so that the two agree in every bit.
        noise = actor.exploration_noise(rng)
        output = actor.act(observation[None], states, invalid, noise, first_row=0)
        stream.pending = Decision.of_row(0, observation[None], states, output)
        stream.is_reset = False
        self._exploring[key] = stream
        return output.actions[0]

    def check_pending(self, key: Hashable) -> None:
        """Raise unless the stream has an action that waits for `observe`."""
        if key not in self._exploring or self._exploring[key].pending is None:
            raise InputError(
                f"observe was called for stream {brief(key)}, which has no action pending. "
                "Each observe follows one act with the same stream; predict does not count."
            )

    def observe(
        self,
        key: Hashable,
        reward: float,
        observation: np.ndarray,
        terminated: bool,
        truncated: bool,
        info: Mapping[str, Any],
    ) -> None:
        """Record what the stream's pending action led to."""
        stream = self._exploring[key]
        decision = stream.pending
        assert decision is not None
        self.trajectories.record(key, decision, reward, observation, terminated, truncated, info)
        stream.state, stream.pending, stream.expected = decision.next_state, None, observation
        if terminated or truncated:
            del self._exploring[key]

    def predict(
        self,
        key: Hashable,
        actor: Actor,
        observations: np.ndarray,
        invalid: np.ndarray | None,
        rng: np.random.Generator | None,
    ) -> Any:
        """Choose an action for each row without recording it. Without `rng`, the likeliest."""
        rows = len(observations)
        states = self.prediction_states(key, rows, actor.state_size)
        output = actor.act(observations, states, invalid, actor.noise(rng, rows))
        if actor.state_size and (output.next_states != states).any():
            self._prediction_states[key] = output.next_states
        return output.actions

    def prediction_states(self, key: Hashable, rows: int, size: int) -> np.ndarray:
        """Return [rows, size], the recurrent states that the stream's predictions have left."""
        states = self._prediction_states.get(key, np.zeros((rows, size), np.float32))
        if len(states) != rows:
            raise InputError(
                f"Stream {brief(key)} remembers {len(states):,} episodes, and got {rows:,} "
                "observations. Call reset(stream) first, or use another stream."
            )
        return states

    def reset(self, key: Hashable | None) -> None:
        """Let one stream, or with None every stream, start a new episode."""
        for each in [*self._prediction_states, *self._exploring] if key is None else [key]:
            self._prediction_states.pop(each, None)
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
