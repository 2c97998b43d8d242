"""Playing whole episodes, for evaluation."""

from collections.abc import Callable
from dataclasses import dataclass

import gymnasium as gym

from surestep.envs import contract
from surestep.errors import USER_ERRORS
from surestep.rollout.actor import Actor
from surestep.seeds import Purpose, draw_reset_seed, random_stream

# Where an episode stops if its environment declares no time limit.
EPISODE_CAP = 10_000


@dataclass(frozen=True)
class Match:
    """Episodes to play. Each has its own seed, so it does not matter which copy plays it."""

    actor: Actor
    episodes: range
    seed: int
    stochastic: bool = False


@dataclass(frozen=True)
class Episode:
    number: int
    reward: float
    length: int
    capped: bool


def play(
    env: gym.Env, match: Match, label: str, show: Callable[[], None] = lambda: None
) -> list[Episode]:
    codec = contract.spaces_of(env, label).observations
    cap = None if _has_time_limit(env) else EPISODE_CAP
    episodes = []
    for number in match.episodes:
        stream = random_stream(match.seed, Purpose.EVALUATION, number)
        total, length, ended = 0.0, 0, False
        while not (ended or length == cap):
            try:
                if length == 0:
                    row = codec.encode(contract.reset(env, draw_reset_seed(stream)))
                action = match.actor.act_once(row, stream if match.stochastic else None)
                observation, reward, terminated, truncated, _ = env.step(action)
                row = codec.encode(observation)
                total += contract.as_reward(reward)
                ended = bool(terminated or truncated)
            except USER_ERRORS as error:
                when = f"at step {length + 1:,} of evaluation episode {number}"
                failure = contract.failure(error, label, when)
                raise failure from failure.__cause__
            length += 1
            show()
        episodes.append(Episode(number, total, length, capped=not ended))
    return episodes


def _has_time_limit(env: gym.Env) -> bool:
    return isinstance(env, gym.wrappers.TimeLimit) or (
        isinstance(env, gym.Wrapper) and _has_time_limit(env.env)
    )
