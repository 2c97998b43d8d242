"""Where an environment stands between batches, and how a new copy gets there.

Pickling an environment is no way to save it: a MuJoCo one comes back silently reset. So a copy
is restored by its own `get_state` and `set_state`, or else by replaying its episode.
"""

import inspect
import pickle
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import cloudpickle
import gymnasium as gym
import numpy as np

from surestep.envs import contract
from surestep.envs.heartbeat import HeartbeatWrapper
from surestep.spaces.actions import ActionCodec
from surestep.spaces.observations import ObservationCodec

MAX_REPLAY_SECONDS = 60.0
# Keeps memory flat where episodes never end.
MAX_ACTION_LOG_BYTES = 2**20
_UNDERSTOOD_WRAPPERS = (
    HeartbeatWrapper,
    gym.wrappers.TimeLimit,
    gym.wrappers.OrderEnforcing,
    gym.wrappers.PassiveEnvChecker,
)


class NotRestored(Exception):
    """Its text says why."""


@dataclass(frozen=True)
class Snapshot:
    """What can be read of an environment's state at one moment."""

    random_state: dict[str, Any] | None = None
    own_state: bytes | None = None


@dataclass(frozen=True)
class Bookmark:
    """What a copy reports of itself after a batch."""

    seed: int  # of its first reset
    before_reset: Snapshot | None  # None while it is in its first episode
    now: Snapshot | None  # only where `get_state` covers all of it
    observation: np.ndarray
    state: np.ndarray  # the policy's memory
    invalid: np.ndarray | None  # by its action mask


@dataclass(frozen=True)
class Position:
    bookmark: Bookmark | None  # None for an agent of a team, which cannot be restored
    # The episode so far. Its actions are None once there are too many to keep.
    actions: np.ndarray | None
    length: int
    reward: float


class StateAccess:
    """Reads and writes the state of one environment."""

    def __init__(self, env: gym.Env) -> None:
        self._env, self._core = env, env.unwrapped
        self._keeper: Any = None
        self._outside: list[Any] = []
        for layer in _layers(env):
            if _takes(layer, "get_state") and _takes(layer, "set_state", "state"):
                self._keeper = layer
                break
            self._outside.append(layer)
        # Other wrappers may hold state of their own, which only a replay rebuilds.
        understood = all(type(layer) in _UNDERSTOOD_WRAPPERS for layer in self._outside)
        self._is_covered = self._keeper is not None and understood

    def before_reset(self) -> Snapshot:
        return Snapshot() if self._is_covered else self._snapshot()

    def now(self) -> Snapshot | None:
        return self._snapshot() if self._is_covered else None

    def restore(
        self,
        position: Position,
        observations: ObservationCodec,
        actions: ActionCodec,
        deadline: float,
    ) -> None:
        bookmark = position.bookmark
        assert bookmark is not None
        observation, _ = contract.reset(self._env, bookmark.seed)
        if bookmark.now is not None:
            self._apply(bookmark.now)
            for layer in self._outside:
                if isinstance(layer, gym.wrappers.TimeLimit):
                    vars(layer)["_elapsed_steps"] = position.length
            return
        if position.actions is None:
            raise NotRestored(f"its episode of {position.length:,} steps is too long to replay")
        if bookmark.before_reset is not None:
            self._apply(bookmark.before_reset)
            observation, _ = contract.reset(self._env, None)
        start = time.monotonic()
        for done, action in enumerate(actions.decode(position.actions), 1):
            observation, _, terminated, truncated, _ = self._env.step(action)
            if terminated or truncated:
                raise NotRestored("replaying its actions ended the episode early")
            spent = time.monotonic() - start
            if spent > 1 and start + spent / done * position.length > deadline:
                raise NotRestored("replaying its actions would take over a minute")
        if observations.encode(observation).tobytes() != bookmark.observation.tobytes():
            raise NotRestored("replaying its actions did not reach the saved observation")

    def _snapshot(self) -> Snapshot:
        generator = getattr(self._core.np_random, "bit_generator", None)
        own_state = None if self._keeper is None else cloudpickle.dumps(self._keeper.get_state())
        return Snapshot(None if generator is None else dict(generator.state), own_state)

    def _apply(self, snapshot: Snapshot) -> None:
        if snapshot.own_state is not None:
            self._keeper.set_state(pickle.loads(snapshot.own_state))
        if snapshot.random_state is not None:
            self._core.np_random.bit_generator.state = snapshot.random_state


def _takes(env: gym.Env, method: str, *arguments: str) -> bool:
    """MuJoCo's environments have a set_state of another meaning, with two arguments."""
    try:
        inspect.signature(getattr(env, method)).bind(*arguments)
    except (AttributeError, TypeError):
        return False
    except ValueError:  # native code, whose signature is unknown
        pass
    return True


def _layers(env: gym.Env) -> Iterator[gym.Env]:
    yield env
    if isinstance(env, gym.Wrapper):
        yield from _layers(env.env)
