"""Saving where an environment stands between batches, and bringing a new one there.

Pickling an environment is no way to save it: a MuJoCo environment comes back silently reset. So an
environment is restored by its own `get_state` and `set_state`, or else by replaying its episode.
"""

import inspect
import pickle
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import cloudpickle
import gymnasium as gym
import numpy as np

from surestep.envs import attributes, contract
from surestep.envs.attributes import Attributes
from surestep.envs.heartbeat import HeartbeatWrapper
from surestep.spaces.actions import ActionCodec
from surestep.spaces.observations import ObservationCodec

MAX_REPLAY_SECONDS = 60.0
# The log of an episode's actions is dropped at this size, since some episodes never end.
MAX_ACTION_LOG_BYTES = 2**20
# These wrappers hold no state, or state that `restore` sets.
_UNDERSTOOD_WRAPPERS = (
    HeartbeatWrapper,
    contract.ResetOptions,
    gym.wrappers.TimeLimit,
    gym.wrappers.OrderEnforcing,
    gym.wrappers.PassiveEnvChecker,
)


class NotRestored(Exception):
    """An environment could not be brought to its checkpoint. The text says why."""


@dataclass(frozen=True)
class EnvState:
    """What can be read of an environment at one moment: its generator, and its `get_state()`."""

    random_state: dict[str, Any] | None = None
    own_state: bytes | None = None


@dataclass(frozen=True)
class EnvCheckpoint:
    """Where one environment stands between two batches.

    Attributes:
        seed: That of its first reset.
        before_reset: Its state before this episode's reset. None in its first episode.
        now: Its present state. None unless `get_state` covers all of it.
        observation: What its next action is chosen from.
        policy_state: The recurrent state that goes with that observation.
        invalid: The options that its action mask rules out, or None.
        actions: The episode's samples so far. None once there are too many to keep.
        length: The episode's steps so far.
        reward: The episode's return so far.
        attributes: What `set_env_attr` had set, by the episode's steps before each change. Those
            from before its reset are under -1.
        info_totals: The episode's statistics of `info` so far, if `log_info` asks for any.
    """

    seed: int
    before_reset: EnvState | None
    now: EnvState | None
    observation: np.ndarray
    policy_state: np.ndarray
    invalid: np.ndarray | None
    actions: np.ndarray | None = None
    length: int = 0
    reward: float = 0.0
    attributes: dict[int, Attributes] = field(default_factory=dict)
    info_totals: np.ndarray | None = None

    @property
    def latest_attributes(self) -> Attributes:
        return self.attributes[max(self.attributes)] if self.attributes else {}


class EnvCheckpointer:
    """Saves and restores one environment."""

    def __init__(self, env: gym.Env) -> None:
        self._env, self._core = env, env.unwrapped
        self._seed = 0
        self._before_reset: EnvState | None = None
        self._stateful: Any = None  # the outermost layer that has get_state and set_state
        self._outer_wrappers: list[Any] = []
        for layer in _layers(env):
            if _accepts(layer, "get_state") and _accepts(layer, "set_state", "state"):
                self._stateful = layer
                break
            self._outer_wrappers.append(layer)
        # Other wrappers may hold state of their own, which only a replay rebuilds.
        understood = all(type(layer) in _UNDERSTOOD_WRAPPERS for layer in self._outer_wrappers)
        self._is_covered = self._stateful is not None and understood

    def before_reset(self, seed: int | None) -> None:
        """Note what a replay of the coming episode would start from."""
        if seed is None:
            self._before_reset = EnvState() if self._is_covered else self._read_state()
        else:
            self._seed, self._before_reset = seed, None

    def save(
        self, observation: np.ndarray, policy_state: np.ndarray, invalid: np.ndarray | None
    ) -> EnvCheckpoint:
        """Return a checkpoint, to which the sampler adds the episode so far."""
        now = self._read_state() if self._is_covered else None
        return EnvCheckpoint(
            self._seed, self._before_reset, now, observation, policy_state, invalid
        )

    def restore(
        self,
        checkpoint: EnvCheckpoint,
        observations: ObservationCodec,
        actions: ActionCodec,
        deadline: float,
    ) -> None:
        """Bring the environment to a checkpoint by `time.monotonic()`'s deadline.

        Raises:
            NotRestored: If its episode cannot be replayed, or the replay goes another way.
        """
        first = (
            checkpoint.latest_attributes if checkpoint.now else checkpoint.attributes.get(-1, {})
        )
        attributes.apply(self._env, first, {})
        observation, _ = contract.reset(self._env, checkpoint.seed)
        if checkpoint.now is None:
            observation = self._replay(checkpoint, observation, actions, deadline)
            if observations.encode(observation).tobytes() != checkpoint.observation.tobytes():
                raise NotRestored("replaying its actions did not reach the saved observation")
        else:
            self._write_state(checkpoint.now)
            for layer in self._outer_wrappers:
                if isinstance(layer, gym.wrappers.TimeLimit):
                    vars(layer)["_elapsed_steps"] = checkpoint.length
        self._seed, self._before_reset = checkpoint.seed, checkpoint.before_reset

    def _replay(
        self, checkpoint: EnvCheckpoint, observation: Any, codec: ActionCodec, deadline: float
    ) -> Any:
        """Take the episode's actions again, and return the observation that they lead to."""
        if checkpoint.actions is None:
            raise NotRestored(f"its episode of {checkpoint.length:,} steps is too long to replay")
        if checkpoint.before_reset is not None:
            self._write_state(checkpoint.before_reset)
            observation, _ = contract.reset(self._env, None)
        start, applied = time.monotonic(), checkpoint.attributes.get(-1, {})
        for done, action in enumerate(codec.decode(checkpoint.actions), 1):
            if changed := checkpoint.attributes.get(done - 1):
                attributes.apply(self._env, changed, applied)
                applied = changed
            observation, _, terminated, truncated, _ = self._env.step(action)
            if terminated or truncated:
                raise NotRestored("replaying its actions ended the episode early")
            spent = time.monotonic() - start
            if spent > 1 and start + spent / done * checkpoint.length > deadline:
                raise NotRestored("replaying its actions would take over a minute")
        return observation

    def _read_state(self) -> EnvState:
        generator = getattr(self._core.np_random, "bit_generator", None)
        own = None if self._stateful is None else cloudpickle.dumps(self._stateful.get_state())
        return EnvState(None if generator is None else dict(generator.state), own)

    def _write_state(self, state: EnvState) -> None:
        if state.own_state is not None:
            self._stateful.set_state(pickle.loads(state.own_state))
        if state.random_state is not None:
            self._core.np_random.bit_generator.state = state.random_state


def _accepts(env: gym.Env, method: str, *arguments: str) -> bool:
    """Return whether the environment has a method that takes these arguments.

    MuJoCo's environments have a `set_state` of another meaning, with two arguments.
    """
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
