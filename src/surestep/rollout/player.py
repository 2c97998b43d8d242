"""Playing whole episodes, for evaluation."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np

from surestep.envs import contract
from surestep.rollout.actor import Actor, Present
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
    level: int | None = None  # of a curriculum


@dataclass(frozen=True)
class Episode:
    number: int
    reward: float
    length: int
    capped: bool
    level: int | None


def play(
    env: gym.Env, match: Match, label: str, show: Callable[[int], None] = lambda _: None
) -> list[Episode]:
    """`show` is told the episode's steps so far, after its reset and after each step."""
    spaces, actor, episodes = contract.spaces_of(env, label), match.actor, []
    cap = None if contract.has_time_limit(env) else EPISODE_CAP
    mask_method = contract.mask_method(env)

    def see(present: Present, observation: Any, info: Any, ended: bool) -> None:
        present.observations[0] = spaces.observations.encode(observation)
        if spaces.actions.options and not ended:
            present.set_mask(0, contract.mask_of(info, mask_method), spaces.actions)

    for number in match.episodes:
        stream = random_stream(match.seed, Purpose.EVALUATION, number)
        present = Present(np.zeros((1, spaces.observations.size), np.float32), actor.state_size)
        total, length, ended = 0.0, 0, False
        with contract.blamed(label, f"in its reset for evaluation episode {number}"):
            contract.set_level(env, match.level)
            see(present, *contract.reset(env, draw_reset_seed(stream)), ended)
            level = contract.level_of(env)
        show(length)
        while not (ended or length == cap):
            actions, _, _ = actor.act(present, actor.noise(stream if match.stochastic else None))
            length += 1
            with contract.blamed(label, f"at step {length:,} of evaluation episode {number}"):
                observation, reward, terminated, truncated, info = env.step(actions[0])
                ended = bool(terminated or truncated)
                see(present, observation, info, ended)
                total += contract.as_reward(reward)
            show(length)
        episodes.append(Episode(number, total, length, not ended, level))
    return episodes
